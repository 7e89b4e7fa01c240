"""Which nodes the rewinds have undone.

A rewind undoes each node in effect at its parents but not at its target, and restores the reverse. A node stays
undone until every rewind that undid it is followed by one that restored it. Only a node's descendants can undo it,
so any part of a state that holds all its own descendants can be judged by itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .ancestry import NEVER, Graph, Spans, within


class _Rewind(NamedTuple):
    bit: int
    ancestors: int
    undid: int
    restored: int


class Undone:
    """The undone nodes among `spans`, at the state `heads`. Inside, sets of nodes are bit masks."""

    def __init__(self, graph: Graph, heads: Sequence[int], spans: Spans) -> None:
        self._spans = spans
        self._offsets: dict[int, int] = {}
        self._bits = ""
        if graph.reach(spans) == NEVER:
            return
        self._before: dict[int, tuple[int, int]] = {}  # each span's ancestors, and the undone ones among them
        self._rewinds: list[_Rewind] = []
        self._ever_restored = 0
        offset = 0
        for first, last in graph.in_order(spans):
            segment = graph.segment(first >> 32)
            ancestors, undone = self._at(graph.parents(first))
            if segment.target is not None and first == segment.start:
                at_target, undone_at_target = self._at(segment.target)
                wanted = at_target & ~undone_at_target
                self._rewinds.append(_Rewind(1 << offset, ancestors, ancestors & ~undone & ~wanted, undone & wanted))
                self._ever_restored |= undone & wanted
                undone = ancestors & ~wanted
            self._offsets[first >> 32] = offset
            self._before[first >> 32] = ancestors, undone
            offset += last - first + 1
        undone = self._at(heads)[1]
        self._bits = f"{undone:0{offset}b}"[::-1] if undone else ""
        self._before, self._rewinds = {}, []

    def include(self, positions: Iterable[int]) -> None:
        """Count these as undone too."""
        if inside := [position for position in positions if within(self._spans, position)]:
            if not self._bits:
                offset = 0
                for number, (first, last) in self._spans.items():
                    self._offsets[number], offset = offset, offset + last - first + 1
                self._bits = "0" * offset
            bits = bytearray(self._bits, "ascii")
            for position in inside:
                bits[self._offsets[position >> 32] + position - self._spans[position >> 32][0]] = ord("1")
            self._bits = bits.decode()

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __contains__(self, position: object) -> bool:
        if not self._bits or type(position) is not int or not within(self._spans, position):
            return False
        number = position >> 32
        return self._bits[self._offsets[number] + position - self._spans[number][0]] == "1"

    def __iter__(self) -> Iterator[int]:
        for first, last in self._spans.values() if self._bits else ():
            for start, stop in [*self.standing(first, last), (last + 1, last)]:
                yield from range(first, start)
                first = stop + 1

    def standing(self, first: int, last: int) -> Iterable[tuple[int, int]]:
        """The stretches from `first` to `last` that are in effect."""
        if not self._bits:
            yield first, last
            return
        shift = self._offsets[first >> 32] - self._spans[first >> 32][0]
        end = last + shift + 1
        start = self._bits.find("0", first + shift, end)
        while start >= 0:
            stop = self._bits.find("1", start, end)
            stop = end if stop < 0 else stop
            yield start - shift, stop - shift - 1
            start = self._bits.find("0", stop, end)

    def _at(self, heads: Sequence[int]) -> tuple[int, int]:
        ancestors = undone = 0
        for head in heads:
            if within(self._spans, head):
                number = head >> 32
                ancestors |= (
                    self._before[number][0] | ((2 << head - self._spans[number][0]) - 1) << self._offsets[number]
                )
                undone |= self._before[number][1]
        # Undone at one head, but another may have restored it since.
        doubtful = undone & self._ever_restored if len(heads) > 1 else 0
        if doubtful:
            rewinds = [one for one in self._rewinds if one.bit & ancestors and (one.undid | one.restored) & doubtful]
            undone &= ~doubtful
            for rewind in rewinds:
                left = rewind.undid & doubtful
                for later in rewinds:
                    if left & later.restored and later.ancestors & rewind.bit:
                        left &= ~later.restored
                undone |= left
        return ancestors, undone
