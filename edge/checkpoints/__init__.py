"""Decides which updates are checkpoints."""
