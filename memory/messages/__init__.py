"""Providers' messages, the neutral form that they are read through, steps, and how words and tokens are counted.

It imports none of memory's other subfolders.
"""
