"""Reconciliation between two replicas, as state machines that a network drives."""
