"""Reads a LangGraph thread as plain data, for the commands, the inspector and erasure, which run without LangGraph.

`integrations/langgraph` writes the layout:

    ("events", life)            appended entries, each a msgpack list of checkpoints and batches of writes
    ("values", life, address)   a part: a msgpack (kind, content), and after them a salt if it holds users' data

A reference is an address and an outline, or else a short part itself. No class that a value names is imported.
"""
