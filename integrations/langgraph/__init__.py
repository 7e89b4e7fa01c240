"""LangGraph on FlowState: a checkpointer and a store that work offline and sync."""

from .._extras import needs_extra

with needs_extra("langgraph"):
    from .encoding.classes import TypeNotAllowed
    from .importing import ImportedThread, ThreadsNotImported, import_threads
    from .merging.approvals import Answer, ApprovalConflict
    from .merging.heads import Head
    from .merging.joining import ChannelConflict, MergeConflict
    from .saver import FlowStateSaver
    from .store import FlowStateStore

__all__ = [
    "Answer",
    "ApprovalConflict",
    "ChannelConflict",
    "FlowStateSaver",
    "FlowStateStore",
    "Head",
    "ImportedThread",
    "MergeConflict",
    "ThreadsNotImported",
    "TypeNotAllowed",
    "import_threads",
]
