"""Takes personal data out of an update before it is stored, and finds what was stored without that.

`edge/write_policy.py` applies it. It may import `sync`, and nothing else of `edge`.
"""
