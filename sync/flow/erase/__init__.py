"""Finding what an erasure must remove, and signing the warrants for it.

It only reads the flow: `history/erasing/` removes the records.
"""
