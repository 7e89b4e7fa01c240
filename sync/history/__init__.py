"""The rules for changing the log: write, admit, revoke, erase, compact and verify.

A `Host` holds the store, its open flows and the revocations. `SyncPort` is all that the protocol sees of it.
It may import `proto`, `graph`, `document` and `storage`.
"""
