"""Reads recorded agent runs. `transcripts.py` holds the table of formats, and each format has a module of its own.

Of memory's subfolders it may import `messages`.
"""
