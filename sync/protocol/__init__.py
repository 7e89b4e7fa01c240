"""Reconciliation between two replicas, as state machines that a network drives.

A device runs a `DeviceSync`: a `Session` with the aggregator, and `Peers` while that is away. A `Responder` answers.
No I/O, SQL or locks: storage is reached through `history.port` alone, and time and randomness are handed in.
"""
