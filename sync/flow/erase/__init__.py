"""Finding what an erasure must remove, and signing the warrants for it.

It only reads the flow: `history/erasure.py` removes the records.
"""
