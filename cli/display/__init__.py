"""Turns states, histories and values into terminal text and JSON. Opens nothing."""
