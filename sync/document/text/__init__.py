"""Texts: finding the edits between two, and merging concurrent ones.

No I/O. It may import `proto`, `graph` and the rest of `document`.
"""
