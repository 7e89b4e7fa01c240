"""For LangChain: middleware for `create_agent`, and a memory for the classic chains."""

from .._extras import needs_extra

with needs_extra("langchain"):
    from .classic import FlowStateMemory
    from .middleware import FlowStateMiddleware

__all__ = ["FlowStateMemory", "FlowStateMiddleware"]
