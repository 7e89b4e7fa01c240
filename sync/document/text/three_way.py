"""Whether two sides' changes to one text fit together, as in diff3.

All three readings are selections from one sequence, the weave, so nothing is compared to find what a side changed.
Where the changes fit, the merged text is what both sides left standing, less the second copy of what both wrote.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

Reading = bytes
"""One byte for each character of the weave: 1 if the reading has it, and otherwise 0."""
Places = frozenset[int]
"""Characters, by their index in the weave."""

_NONE: Places = frozenset()
_SPACE = " \t\r\n"  # fixed, since Python's own classes change with its version and states may not


class _Change(NamedTuple):
    start: int
    stop: int
    """Of what it removes from the text that both sides started from."""
    places: list[int]
    text: str
    """What it inserts."""


def read(chars: str, reading: Reading) -> str:
    return "".join([chars[found.start() : found.end()] for found in re.finditer(b"\1+", reading)])


def repeats(chars: str, before: Reading, one: Reading, other: Reading) -> Places | None:
    """The characters that the merged text leaves out because they repeat the other side's. None for a conflict."""
    text, found = read(chars, before), set[int]()
    for group in _meeting(sorted([*_changes(chars, before, one), *_changes(chars, before, other)])):
        left_out = _combined(chars, text, group)
        if left_out is None:
            return None
        found |= left_out
    return frozenset(found)


def _changes(chars: str, before: Reading, after: Reading) -> Iterator[_Change]:
    """Each is all that differs between two characters that both readings have."""
    codes = (int.from_bytes(before, "big") + 2 * int.from_bytes(after, "big")).to_bytes(len(chars), "big")
    done = stop = 0
    for found in re.finditer(b"[\1\2][\0\1\2]*", codes):
        start = stop + before.count(1, done, found.start())
        done, stop = found.end(), start + found[0].count(1)
        places = [at for at, code in enumerate(found[0], found.start()) if code == 2]
        yield _Change(start, stop, places, "".join([chars[at] for at in places]))


def _meeting(changes: list[_Change]) -> Iterator[list[_Change]]:
    """The groups of changes that overlap or touch. One side's own never do."""
    groups: list[list[_Change]] = []
    stop = -1
    for change in changes:
        if change.start > stop:
            groups.append([])
        groups[-1].append(change)
        stop = max(stop, change.stop)
    return (group for group in groups if len(group) > 1)


def _combined(chars: str, text: str, group: list[_Change]) -> Places | None:
    one, other = group[:2]
    if (one.start, one.stop, one.text) == (other.start, other.stop, other.text):
        return frozenset(other.places) - frozenset(one.places)
    if one.start == other.stop:
        return _lines_at_one_place(chars, text, one, other)
    void = [inner for inner, outer in _neighbours(group) if _changes_nothing_inside(text, inner, outer)]
    if _fit(text, [change for change in group if change not in void]):
        return frozenset(at for change in void for at in change.places)
    return None


def _neighbours(group: list[_Change]) -> Iterator[tuple[_Change, _Change]]:
    """Each pair that meets, in both orders."""
    for n, one in enumerate(group):
        for m in range(n + 1, len(group)):
            if group[m].start > one.stop:
                break
            yield from ((one, group[m]), (group[m], one))


def _changes_nothing_inside(text: str, inner: _Change, outer: _Change) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop and inner.text == text[inner.start : inner.stop]


def _lines_at_one_place(chars: str, text: str, one: _Change, other: _Change) -> Places | None:
    """Both are kept if they are whole lines. If one side's are part of the other's, they are kept once."""
    ours, theirs = _whole_lines(text, one.start, one.text), _whole_lines(text, one.start, other.text)
    if not ours or not theirs:
        return None
    shorter, longer = sorted(["\n".join(["", *lines, ""]) for lines in (ours, theirs)], key=len)
    # Always the later copy, so that two writers who each drop one cannot drop both.
    left_out = frozenset(other.places[: len(one.text)]) if shorter in longer else _NONE
    together = _whole_lines(
        text, one.start, "".join([chars[at] for at in sorted({*one.places, *other.places} - left_out)])
    )
    whole = together == max(ours, theirs, key=len) if left_out else sorted(together) == sorted(ours + theirs)
    return left_out if whole else None


def _whole_lines(text: str, at: int, inserted: str) -> list[str]:
    """Its lines, if inserting it at this place leaves every line of the text as it is."""
    if inserted.endswith("\n") and text[max(at - 1, 0) : at] in ("", "\n"):
        return inserted.split("\n")[:-1]
    if re.match("\r?\n", inserted) and text[at : at + 1] in ("", "\r", "\n"):
        return re.split("\r?\n", inserted)[1:]
    return []


def _fit(text: str, group: list[_Change]) -> bool:
    """Whether changes that meet can all be made, in the weave's order, without running words or lines together."""
    if any(_clash(text, one, other) for one, other in _neighbours(group)):
        return False
    places = [at for change in group for at in change.places]
    start, stop = group[0].start, max(change.stop for change in group)
    parts = [text[max(start - 1, 0) : start] or " ", *(change.text for change in group), text[stop : stop + 1] or " "]
    result, joints = "".join(parts), list(accumulate(map(len, parts)))[1:-2]
    return all(x < y for x, y in pairwise(places)) and all(
        result[at - 1] in _SPACE or result[at] in _SPACE for at in joints
    )


def _clash(text: str, one: _Change, other: _Change) -> bool:
    removed, theirs = text[one.start : one.stop], text[other.start : other.stop]
    if one.start < other.stop and other.start < one.stop:
        return bool(one.text or other.text)
    if not removed:  # words that were added to a line which is gone would end up on its neighbour
        return "\n" in theirs and not _whole_lines(text, one.start, one.text)
    return theirs.startswith(removed) and not other.text  # each may have removed its own copy of one repeat
