"""Carrying out warrants, cleaning up after them, and undoing those of a revoked key."""
