"""Texts: finding the edits between two, and merging concurrent ones. Pure."""
