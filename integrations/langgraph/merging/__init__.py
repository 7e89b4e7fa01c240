"""Threads that have several heads: choosing or merging them, and approvals that differ.

It may import `threads` and `encoding`.
"""
