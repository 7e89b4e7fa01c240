"""Records that combine in any order: counters, stock, progress and patches of arrays.

A cell keeps one `Total` for all of them (`totals.py`), and no single record. `planning.py` is the writer's side.
"""
