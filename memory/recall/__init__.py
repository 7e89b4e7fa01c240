"""Finds past steps by their words or their meaning.

Of memory's subfolders it may import `messages`.
"""
