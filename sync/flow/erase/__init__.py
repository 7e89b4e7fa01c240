"""Finding what an erasure must remove. `history/erasure.py` removes it."""
