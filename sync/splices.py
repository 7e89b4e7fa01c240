"""The splices that turn one text into another."""

from __future__ import annotations

import re
from difflib import SequenceMatcher
from itertools import accumulate

_WORDS = re.compile(r"\w+|\s+|.", re.DOTALL)
_MAX_TOKENS = 2000
"""Matching is quadratic at worst, so longer texts are compared by lines, and longer ones still replaced."""

Splice = tuple[int, int, str]


def splices(old: str, new: str) -> list[Splice]:
    """(position in `old`, characters removed, text inserted), ascending and never touching."""
    return _between(old, new, 0, by_lines=True)


def _between(old: str, new: str, offset: int, by_lines: bool) -> list[Splice]:
    offset, old, new = _trimmed(offset, old, new)
    if not old or not new:
        return [(offset, len(old), new)] if old or new else []
    before, after = _WORDS.findall(old), _WORDS.findall(new)
    by_words = max(len(before), len(after)) <= _MAX_TOKENS
    if not by_words:
        before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
        if not by_lines or max(len(before), len(after)) > 25 * _MAX_TOKENS:
            return [(offset, len(old), new)]
    starts = [0, *accumulate(map(len, before))]
    found: list[Splice] = []
    for tag, i, j, k, m in SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            at, removed, inserted = offset + starts[i], old[starts[i] : starts[j]], "".join(after[k:m])
            if by_words:
                at, removed, inserted = _trimmed(at, removed, inserted)
                found.append((at, len(removed), inserted))
            else:
                found += _between(removed, inserted, at, by_lines=False)
    return found


def _trimmed(offset: int, old: str, new: str) -> tuple[int, str, str]:
    head = _common_start(old, new)
    old, new = old[head:], new[head:]
    tail = _common_start(old[::-1], new[::-1])
    return offset + head, old[: len(old) - tail], new[: len(new) - tail]


def _common_start(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
