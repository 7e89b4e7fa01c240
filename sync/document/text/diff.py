"""The splices that turn one text into another.

A splice that removes and inserts again what its writer left alone would garble a concurrent edit there. So an edit is
close, or not made: Myers's shortest edit over words, cut at unique passages where the edit is long.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

# Scripts without spaces, and runs too long to be words, go by characters.
_LETTER = r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\U00020000-\U0003ffff]"
_TOKEN = rf"(?s)(?<!{_LETTER}){_LETTER}{{1,32}}(?!{_LETTER})|."  # slow to compile, so that is left to its first use
MAX_COMPARED_CHARS = 2_000_000
"""From the first change to the last."""
_STEPS, _STEPS_PER_TOKEN = 300_000, 12
_SHORT_EDIT = 128
"""Tokens removed and inserted. The shortest edit costs its square."""
_ANCHOR_TOKENS = (6, 24, 1)
_MOVED_TOKENS = 48

Splice = tuple[int, int, str]
_Change = tuple[int, int, int, int]
"""The start and end of some old tokens, and of the new ones that replace them."""


class _Spent(Exception):
    pass


def splices(old: str, new: str) -> list[Splice]:
    """(position in `old`, characters removed, text inserted), ascending and never touching. One, if none are close."""
    found = close_splices(old, new)
    if found is not None:
        return found
    at, removed, inserted = _trimmed(0, old, new)
    return [(at, len(removed), inserted)]


def close_splices(old: str, new: str) -> list[Splice] | None:
    """None if the texts differ too much to tell, in time proportional to their length, what was left alone."""
    offset, old, new = _trimmed(0, old, new)
    if not old or not new:
        return [(offset, len(old), new)] if old or new else []
    if max(len(old), len(new)) > MAX_COMPARED_CHARS:
        return None
    before, after = re.findall(_TOKEN, old), re.findall(_TOKEN, new)
    try:
        changes = _Comparison(before, after).changes()
    except _Spent:
        return None
    starts = [0, *accumulate(map(len, before))]
    found = (_trimmed(offset + starts[i], old[starts[i] : starts[j]], "".join(after[k:m])) for i, j, k, m in changes)
    return [(at, len(removed), inserted) for at, removed, inserted in found if removed or inserted]


class _Comparison:
    def __init__(self, old: list[str], new: list[str]) -> None:
        self._old, self._new = old, new
        self._steps = _STEPS + _STEPS_PER_TOKEN * (len(old) + len(new))

    def changes(self) -> list[_Change]:
        found: list[_Change] = []
        waiting = [(0, len(self._old), 0, len(self._new))]
        anchored = False
        while waiting:
            part = i, j, k, m = waiting.pop()
            changes = [part] if i == j or k == m else self._shortest(part, _SHORT_EDIT)
            if changes is None and (gaps := self._gaps(part)):
                waiting += reversed(gaps)
                anchored = True
            else:
                found += (self._shortest(part, j - i + m - k) or []) if changes is None else changes
        found = self._joined(found)
        if anchored and self._moves(found):
            raise _Spent  # the anchors may have been what moved
        return found

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _Spent

    def _shortest(self, part: _Change, most: int) -> list[_Change] | None:
        """The fewest single removals and insertions, unless they are more than `most`."""
        old, new = self._old, self._new
        i, j, k, m = part
        if abs((j - i) - (m - k)) > most:
            return None
        # rows[d][n]: how far into `old` a path gets with d changes, n of them removals.
        rows: list[list[int]] = []
        above = [i]
        for d in range(most + 1):
            row, steps = [], d + 1
            for n in range(d + 1):
                x = start = above[n] if n == 0 or (n < d and above[n - 1] < above[n]) else above[n - 1] + 1
                y = x - i + k + d - 2 * n
                while x < j and y < m and old[x] == new[y]:
                    x += 1
                    y += 1
                if x >= j and y >= m:
                    self._spend(steps + x - start)
                    return _traced(rows, n, k - i)
                steps += x - start
                row.append(x)
            self._spend(steps)
            rows.append(above := row)
        return None

    def _gaps(self, part: _Change) -> list[_Change]:
        """What lies between the passages that occur once on each side, and in the same order."""
        i, j, k, m = part
        for width in _ANCHOR_TOKENS:
            self._spend(j - i + m - k)
            theirs = _unique(self._new[k:m], width)
            pairs = [(at, theirs[run]) for run, at in _unique(self._old[i:j], width).items() if run in theirs]
            if pairs:
                gaps, x, y = [], i, k
                for one, other in _ascending(pairs):
                    gaps.append((x, i + one, y, k + other))
                    x, y = i + one + 1, k + other + 1
                gaps.append((x, j, y, m))
                return [gap for gap in gaps if gap[0] < gap[1] or gap[2] < gap[3]]
        return []

    def _joined(self, changes: list[_Change]) -> list[_Change]:
        """Equally short edits differ in how scattered they are. Slide each insertion or removal up to its neighbour."""
        old, new = self._old, self._new
        joined: list[_Change] = []
        for i, j, k, m in changes:
            while joined:
                a, b, c, d = joined[-1]
                gap = i - b
                if not gap:
                    i, k = a, c
                elif (i == j and new[d:k] == new[m - gap : m]) or (k == m and old[b:i] == old[j - gap : j]):
                    i, j, k, m = a, j - gap, c, m - gap
                elif (a == b and new[d:k] == new[c : c + gap]) or (c == d and old[b:i] == old[a : a + gap]):
                    i, k = a + gap, c + gap
                else:
                    break
                joined.pop()
            if i < j or k < m:
                joined.append((i, j, k, m))
        return joined

    def _moves(self, changes: list[_Change]) -> bool:
        """Whether a long passage is both removed and inserted."""
        removed = {run for i, j, _, _ in changes for run in _runs(self._old[i:j], _MOVED_TOKENS)}
        return any(run in removed for _, _, k, m in changes for run in _runs(self._new[k:m], _MOVED_TOKENS))


def _traced(rows: list[list[int]], removals: int, shift: int) -> list[_Change]:
    changes = []
    for d in reversed(range(len(rows))):
        above = rows[d]
        removes = removals > d or (removals > 0 and above[removals - 1] >= above[removals])
        removals -= removes
        x = above[removals]
        y = x + shift + d - 2 * removals
        changes.append((x, x + removes, y, y + (not removes)))
    return changes[::-1]


def _runs(tokens: list[str], width: int) -> Iterator[str]:
    return ("\0".join(tokens[at : at + width]) for at in range(len(tokens) - width + 1))


def _unique(tokens: list[str], width: int) -> dict[str, int]:
    runs = list(_runs(tokens, width))
    counts = Counter(runs)
    return {run: at for at, run in enumerate(runs) if counts[run] == 1}


def _ascending(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest selection whose second members ascend."""
    ends: list[int] = []
    lengths = []
    for _, other in pairs:
        at = bisect_left(ends, other)
        ends[at : at + 1] = [other]
        lengths.append(at)
    chosen: list[tuple[int, int]] = []
    for pair, at in zip(reversed(pairs), reversed(lengths), strict=True):
        if at == len(ends) - len(chosen) - 1:
            chosen.append(pair)
    return chosen[::-1]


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
