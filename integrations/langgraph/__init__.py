"""LangGraph on FlowState: a checkpointer and a store that work offline and sync."""

from .._extras import needs_extra

with needs_extra("langgraph"):
    from .approvals import Answer, ApprovalConflict
    from .classes import TypeNotAllowed
    from .heads import Head
    from .importing import ImportedThread, ThreadsNotImported, import_threads
    from .merging import ChannelConflict, MergeConflict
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
