"""Tables and files: the `Database` protocol and SQLite, migrations, a flow's log and chunks, keys and locks.

It stores what it is given, and decides nothing about what may be written. It may import `proto` and `graph`.
"""
