"""A record of what was written, committed, erased and revoked, kept outside the library.

It reads machines through `observing` and changes none. It shares no code with what it checks.

It imports none of the simulator's other subfolders.
"""
