"""Counters: the exact sum of a path's live increments."""

from __future__ import annotations

from fractions import Fraction
from math import inf
from typing import NamedTuple


class Sum(NamedTuple):
    amount: int | Fraction
    """A Fraction if any increment was a float, so that their order makes no difference."""
    newest: int

    def on(self, base: float) -> float:
        exact = self.amount + (Fraction(base) if type(base) is float else int(base))
        if isinstance(exact, int):
            return exact
        try:
            return float(exact)
        except OverflowError:
            return inf if exact > 0 else -inf


def incremented(before: Sum | None, amount: float, times: int, newest: int) -> Sum:
    exact = (amount if type(amount) is int else Fraction(amount)) * times
    return Sum(before.amount + exact if before else exact, newest)
