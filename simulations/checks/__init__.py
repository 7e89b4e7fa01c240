"""The invariants that a simulated fleet is held to."""
