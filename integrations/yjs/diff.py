"""Where two texts differ, by lines and then by words."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from itertools import accumulate

Splice = tuple[int, int, str]
"""Where to start and stop in the old text, and what to put there."""

_LINES, _WORDS = re.compile(r"[^\n]*\n|[^\n]+"), re.compile(r"\w+\s?|.", re.DOTALL)
_STEPS_PER_TOKEN = 100


class _Matcher(SequenceMatcher[str]):
    """Matching is cubic at worst. Once its steps are spent it finds no more, and what is left is replaced whole."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        places = vars(self)["b2j"]  # documented, but missing from the type stubs
        self._costs = list(accumulate((1 + len(places.get(token, ())) for token in old), initial=0))
        self._steps = _STEPS_PER_TOKEN * (len(old) + len(new))

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        self._steps -= self._costs[-1 if ahi is None else ahi] - self._costs[alo]
        return super().find_longest_match(alo, ahi, blo, bhi) if self._steps >= 0 else Match(alo, blo, 0)


def splices(old: str, new: str, offset: int = 0, tokens: re.Pattern[str] = _LINES) -> Iterator[Splice]:
    """In ascending order, and of whole words."""
    before, after = tokens.findall(old), tokens.findall(new)
    head = _common(before, after)
    tail = _common(before[head:][::-1], after[head:][::-1])
    starts = list(accumulate(map(len, before), initial=offset))[head:]
    before, after = before[head : len(before) - tail], after[head : len(after) - tail]
    for kind, i, j, k, m in _Matcher(before, after).get_opcodes():
        if kind == "equal":
            continue
        if tokens is _LINES:
            yield from splices("".join(before[i:j]), "".join(after[k:m]), starts[i], _WORDS)
        else:
            yield starts[i], starts[j], "".join(after[k:m])


def trimmed(old: str, splice: Splice) -> Splice:
    """Without the characters that it would put back."""
    start, stop, inserted = splice
    head = _common(old[start:stop], inserted)
    tail = _common(old[start + head : stop][::-1], inserted[head:][::-1])
    return start + head, stop - tail, inserted[head : len(inserted) - tail]


def _common(one: Sequence[str], other: Sequence[str]) -> int:
    """The length of the start that they share."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
