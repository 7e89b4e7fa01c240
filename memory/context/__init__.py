"""Builds what the model is shown within a budget.

Of memory's subfolders it may import `messages`.
"""
