"""The invariants that a simulated fleet must keep.

They read world/ and ledger/, let time pass, and record violations. They share no code with the merge.

Each takes a `World`. They may import `world` and `ledger`.
"""
