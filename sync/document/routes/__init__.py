"""Lists that are edited by Insert, Remove and Move: reading their order, planning edits, and showing them.

An item is a hidden child of its list's cell, with a rank. So it merges as a dict's key does, and a removed one leaves
nothing behind. The first edit copies the assigned and appended items into that form.
"""
