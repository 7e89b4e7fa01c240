"""Records tool calls, so that an action is neither repeated nor skipped.

Of memory's subfolders it may import `messages`.
"""
