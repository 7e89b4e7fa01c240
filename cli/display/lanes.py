"""Draws a history as lanes of text, newest first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

_UP, _DOWN, _LEFT, _RIGHT = 1, 2, 4, 8
_BOX = " ╵╷│╴╯╮┤╶╰╭├─┴┬┼"
"""Indexed by the sides that a cell's line touches."""
_MARK = "●"
_ASCII = str.maketrans(_BOX + _MARK, " |||-'.+-'.+-+++*")


def draw(parents: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, str | None]]:
    """Rows of (drawing, the row's node or None), for nodes given oldest first. A first parent keeps its child's lane.

    An edge to a node that is not given is left out.
    """
    lanes: list[str | None] = []
    ended = None  # the lane whose line stopped in the row above
    for node in _newest_first(parents):
        waiting = [n for n, awaited in enumerate(lanes) if awaited == node] or [_free_lane(lanes)]
        here, *others = waiting
        if here == ended:  # without a gap, the two nodes would look like child and parent
            yield _connect(lanes, lanes, [here]), None
        if others:
            above = list(lanes)
            lanes = [None if n in others else awaited for n, awaited in enumerate(lanes)]
            yield _connect(above, lanes, waiting), None
        while len(lanes) > here + 1 and lanes[-1] is None:
            lanes.pop()
        yield " ".join(_MARK if n == here else "│" if awaited else " " for n, awaited in enumerate(lanes)), node

        first, *rest = [parent for parent in parents[node] if parent in parents] or [""]
        lanes[here], ended = (first, None) if first else (None, here)
        if rest:
            above, forks = list(lanes), [here]
            for parent in rest:
                forks.append(_free_lane(lanes))
                lanes[forks[-1]] = parent
            yield _connect(above + [None] * (len(lanes) - len(above)), lanes, forks), None


def for_encoding(drawing: str, encoding: str) -> str:
    try:
        (_BOX + _MARK).encode(encoding)
    except UnicodeEncodeError:
        return drawing.translate(_ASCII)
    return drawing


def _newest_first(parents: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Children before parents, and each unbroken run of nodes together."""
    children = Counter(parent for listed in parents.values() for parent in listed)
    ready = [node for node in parents if not children[node]]
    while ready:
        node = ready.pop()
        yield node
        for parent in parents[node]:
            children[parent] -= 1
            if not children[parent] and parent in parents:
                ready.append(parent)


def _free_lane(lanes: list[str | None]) -> int:
    if None not in lanes:
        lanes.append(None)
    return lanes.index(None)


def _connect(above: Sequence[str | None], below: Sequence[str | None], joined: Sequence[int]) -> str:
    """A row whose horizontal line ties the lanes `joined` together, and passes behind the others."""
    left, right = min(joined), max(joined)
    row = ""
    for n, (up, down) in enumerate(zip(above, below, strict=True)):
        sides = (_UP if up else 0) | (_DOWN if down else 0)
        if n in joined or not sides:
            sides |= (_LEFT if left < n <= right else 0) | (_RIGHT if left <= n < right else 0)
        row += _BOX[sides] + ("─" if left <= n < right else " ")
    return row.rstrip()
