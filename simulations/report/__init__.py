"""The result of a run, as data and as an HTML page.

It reads world/ and ledger/, and changes neither.

It may import `world` and `ledger`.
"""
