"""Function tools with which any model reads and changes its own flow: the schemas, and a dispatcher."""

from .toolbox import Toolbox, ToolResult

__all__ = ["ToolResult", "Toolbox"]
