"""Shows a LangGraph thread as plain data, for the commands and the inspector. It imports no class that a value names.

`integrations/langgraph` writes the layout. This reads it where LangGraph is not installed.
"""
