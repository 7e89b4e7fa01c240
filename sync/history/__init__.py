"""The rules for changing the log: write, admit, revoke, erase, compact and verify."""
