"""Recognising the pieces that a finding was put together from. Pure."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

Replacement = tuple[int, int, str]
"""The start and stop of a finding, and what takes its place."""

LEAST_CHARS = 3
"""Less of a finding than this is left where it is."""
JOINED_CHARS = 256
"""How far back a list's items are read together with a new one."""
_CONTEXT_CHARS = 8
_PLACEHOLDER = re.compile(r"\[([a-z][a-z_]{0,31})(?::[a-z]{12})?\]")
_NUMBER = re.compile(r"[+(]*(?:[0-9][ \u00a0().-]{0,2}){6,}")
_SHAPES = {"card": _NUMBER, "phone": _NUMBER, "email": re.compile(r"[^\s@]+@[^\s@]*")}
_OWN_SPACE = re.compile(r"\A (?! )|(?<! ) \Z")  # one, since more are an indent
_LAST_PIECE_CHARS = 4
_NUMERIC = re.compile(r"[-+]?[0-9.]+")
_TOKEN_DIGITS = 3
_WORD = re.compile(r"(?=\S*[0-9])\S{6,}")


class Finding(NamedTuple):
    """With the text around it, by which its place is known in other versions. NUL stands for either end of a text."""

    before: str
    data: str
    after: str

    def grew_from(self, version: str, redacted: str) -> bool:
        """Whether `version` is the step before, rather than a text that happens to start or end alike."""
        before, data, after = self
        if not self.is_partly_in(version, redacted):
            return False
        version = _marked(version)
        head = max(n for n in range(len(data) + 1) if n == 0 or before + data[:n] in version)
        tail = max(n for n in range(len(data) - head + 1) if n == 0 or data[-n:] + after in version)
        start = before + data[:head]
        is_inserted = start + data[len(data) - tail :] + after in version
        return start + "\0" in version or is_inserted or head + tail >= max(0.75 * len(data), 8)

    def is_partly_in(self, version: str, redacted: str) -> bool:
        """Whether `version` has the start or the end of it, in a form that the `redacted` text does not keep."""
        before, data, after = self
        version, redacted = _marked(version), _marked(redacted)
        sizes = range(LEAST_CHARS, len(data) + 1)
        starts, ends = (before + data[:n] for n in sizes), (data[-n:] + after for n in sizes)
        shortest = (next((one for one in forms if one not in redacted), None) for forms in (starts, ends))
        return any(one is not None and one in version for one in shortest)


def _marked(text: str) -> str:
    return f"\0{text}\0"


def in_context(text: str, replacements: Sequence[Replacement]) -> list[Finding]:
    """The context stops at a neighbour, which stored versions have only as its placeholder."""
    findings = []
    for n, (start, stop, _) in enumerate(replacements):
        first, last = n == 0, n == len(replacements) - 1
        low = max(start - _CONTEXT_CHARS, 0 if first else replacements[n - 1][1])
        high = min(stop + _CONTEXT_CHARS, len(text) if last else replacements[n + 1][0])
        before = "\0" * (first and start < _CONTEXT_CHARS) + text[low:start]
        after = text[stop:high] + "\0" * (last and len(text) - stop < _CONTEXT_CHARS)
        findings.append(Finding(before or "]", text[start:stop], after or "["))
    return findings


def crossing(items: Sequence[str], found: Sequence[Replacement]) -> list[Replacement]:
    """Of the findings in the joined items, those that no one item holds."""
    ends = list(accumulate(map(len, items)))
    return [one for one in found if any(one[0] < end < one[1] for end in ends)]


def is_streamed(items: Sequence[str], start: int, stop: int) -> bool:
    """Whether the items that a finding spans are pieces of one text, rather than values that happen to join into it.

    A model's tokens bring their own spaces. Without those, two lines or a run of numbers are most likely just that.
    A list of nothing but numbers counts only if it is cut into threes and a rest, as tokenizers cut a long one.
    """
    if any(map(_OWN_SPACE.search, items)):
        return True
    ends = list(accumulate(map(len, items)))
    spanned = [(item, end - len(item)) for item, end in zip(items, ends, strict=True) if item and end > start]
    spanned = [(item, at) for item, at in spanned if at < stop]
    if all(_NUMERIC.fullmatch(item) for item in items if item):
        return all(len(item) == _TOKEN_DIGITS for item, _ in spanned[:-1]) and len(spanned[-1][0]) < _TOKEN_DIGITS
    if all(_NUMERIC.fullmatch(item) for item, _ in spanned):
        return all(len(item) <= _TOKEN_DIGITS for item, _ in spanned)
    return len(spanned) > 2 or stop - spanned[-1][1] <= _LAST_PIECE_CHARS


def without(items: Sequence[str], replacements: Sequence[Replacement]) -> list[str]:
    """As many items, with the replacements made in their joined text. Each goes where its finding began."""
    result, offset = [], 0
    for item in items:
        end, kept = offset + len(item), item
        for start, stop, placeholder in reversed(replacements):
            if start < end and stop > offset:
                kept = kept[: max(start - offset, 0)] + placeholder * (start >= offset) + kept[stop - offset :]
        result.append(kept)
        offset = end
    return result


def _shared_start(one: str, other: str) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda n: one[: n + 1] != other[: n + 1])


def replaced_piece(earlier: str, later: str) -> tuple[str, str] | None:
    """A detector's name and the text in `earlier`, if `later` has a placeholder where the start of a finding stood."""
    start = _shared_start(earlier, later)
    if not (match := _PLACEHOLDER.match(later, start)):
        return None
    kept = _shared_start(earlier[start:][::-1], later[match.end() :][::-1])
    piece = earlier[start : len(earlier) - kept]
    return (match[1], piece.strip()) if _SHAPES.get(match[1], _WORD).fullmatch(piece) else None
