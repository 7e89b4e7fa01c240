"""Ancestry and rewinds: which nodes come before which, and which still count.

No I/O. It may import only `proto`.
"""
