"""LangGraph on FlowState: a checkpointer and a store that work offline and sync."""

from .._extras import needs_extra

with needs_extra("langgraph"):
    from .approvals import Answer, ApprovalConflict
    from .heads import Head
    from .merging import ChannelConflict, MergeConflict
    from .saver import FlowStateSaver
    from .serializer import TypeNotAllowed
    from .store import FlowStateStore

__all__ = [
    "Answer",
    "ApprovalConflict",
    "ChannelConflict",
    "FlowStateSaver",
    "FlowStateStore",
    "Head",
    "MergeConflict",
    "TypeNotAllowed",
]
