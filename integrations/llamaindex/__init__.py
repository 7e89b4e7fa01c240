"""For LlamaIndex's `Memory`: a chat store for the recent messages, and a memory block for those that it lets go."""

from .._extras import needs_extra

with needs_extra("llamaindex"):
    from .block import FlowStateMemoryBlock
    from .store import FlowStateChatStore

__all__ = ["FlowStateChatStore", "FlowStateMemoryBlock"]
