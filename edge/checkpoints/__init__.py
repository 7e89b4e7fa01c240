"""Decides which updates are checkpoints, by how far the state has moved since the last one.

It only reads flows. It may import `sync`, and nothing else of `edge`.
"""
