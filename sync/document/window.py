"""The window of a merge: the incoming nodes, and the nodes already applied that some incoming node has not seen.

Everything older is an ancestor of every incoming node. A window holds all its own descendants, so whether an
operation inside it is still live can be told from the window alone.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from ...proto.records import Kind, Operation
from ...proto.values import Path
from ..graph import GENERATION, Graph, Heads, Spans, size, within
from ..rewinds import Undone
from .cells import DICTS
from .source import Source

KILLS = (Kind.SET, Kind.DELETE, Kind.TEXT, Kind.EDIT)
"""These supersede everything below their path as well."""


class Group(Enum):
    ASSIGNS = auto()
    KILLS = auto()
    KEEPS = auto()
    DELETES = auto()
    INCREMENTS = auto()
    CONTESTS = auto()
    """Operations that are in conflict with a concurrent deletion of the path."""
    ANY_BELOW = auto()


class Record(NamedTuple):
    position: int
    number: int
    value: bytes | None


class Index:
    """The operations of recent windows, by path. It outlives a merge, since the next window is mostly the same."""

    def __init__(self) -> None:
        self.records: dict[tuple[Group, Path], dict[int, list[Record]]] = {}
        self.keeps_below: dict[Path, set[Path]] = {}
        self._covered: Spans = {}
        self._nodes = 0

    def outgrown(self, spans: Spans) -> bool:
        return len(self._covered) > 2 * len(spans) + 64 or self._nodes > 2 * size(spans) + 4096

    def cover(self, spans: Spans, source: Source) -> None:
        for number, (first, last) in spans.items():
            low, high = self._covered.get(number, (first, first - 1))
            for start, stop in ((first, low - 1), (high + 1, last)):
                if start <= stop:
                    for position, operations, _ in source.operations(start, stop):
                        self._add(position, operations)
            self._covered[number] = min(first, low), max(last, high)

    def _add(self, position: int, operations: Iterable[Operation]) -> None:
        self._nodes += 1
        for number, (kind, path, value) in enumerate(operations):
            prefixes = [path[:depth] for depth in range(1, len(path) + 1)]
            keys = [(Group.ANY_BELOW, prefix) for prefix in prefixes]
            if kind in KILLS or kind in DICTS:
                keys.append((Group.ASSIGNS, path))
                keys.append((Group.DELETES if kind is Kind.DELETE else Group.CONTESTS, path))
            if kind not in (Kind.DELETE, Kind.DISCARD):
                keys += [(Group.CONTESTS, prefix) for prefix in prefixes[:-1]]
            if kind in KILLS:
                keys.append((Group.KILLS, path))
            elif kind is Kind.INCREMENT and value is not None:
                keys.append((Group.INCREMENTS, path))
            elif kind is Kind.KEEP:
                keys.append((Group.KEEPS, path))
                for prefix in prefixes:
                    self.keeps_below.setdefault(prefix, set()).add(path)
            record = Record(position, number, value if kind in (Kind.INCREMENT, Kind.DELETE) else None)
            for key in keys:
                line = self.records.setdefault(key, {}).setdefault(position >> 32, [])
                if line and line[-1].position > position:
                    insort(line, record)
                else:
                    line.append(record)


class Window:
    def __init__(self, graph: Graph, heads: Heads, incoming: Spans, index: Index, source: Source) -> None:
        self.incoming = incoming
        roots = {
            tuple(parents)
            for parents in (graph.parents(first) for first, _ in incoming.values())
            if not any(within(incoming, parent) for parent in parents)
        }
        self.spans = graph.unseen(heads, *roots)
        self.floor = min(first & GENERATION for first, _ in self.spans.values()) - 1
        self.undone = Undone(graph, heads, self.spans)
        self.index = Index() if index.outgrown(self.spans) else index
        self.index.cover(self.spans, source)
        self._lines: dict[tuple[Group, Path], list[list[Record]]] = {}
        self._make_clocks(graph)

    def _make_clocks(self, graph: Graph) -> None:
        """String the spans into as few chains as come easily, and give each span a vector clock over the chains."""
        self._chain: dict[int, int] = {}
        self._clock: dict[int, dict[int, int]] = {}
        ends: list[int] = []
        for first, last in graph.in_order(self.spans):
            clock: dict[int, int] = {}
            for parent in graph.parents(first):
                if within(self.spans, parent):
                    own = self._chain[parent >> 32], parent & GENERATION
                    for chain, generation in (*self._clock[parent >> 32].items(), own):
                        if clock.get(chain, 0) < generation:
                            clock[chain] = generation
            chain = next((chain for chain, generation in clock.items() if ends[chain] == generation), len(ends))
            ends[chain : chain + 1] = [last & GENERATION]
            self._chain[first >> 32], self._clock[first >> 32] = chain, clock

    def sees(self, node: int, other: int) -> bool:
        """Whether `other` is `node` or its ancestor. Only an incoming node may ask about one outside the window."""
        number = other >> 32
        if number == node >> 32:
            return other <= node
        span = self.spans.get(number)
        if span is None or other < span[0]:
            return True
        return self._clock[node >> 32].get(self._chain[number], 0) >= other & GENERATION

    def follows(self, record: Record, other: Record) -> bool:
        if record.position == other.position:
            return record.number > other.number
        return self.sees(record.position, other.position)

    def lines(self, group: Group, path: Path) -> list[list[Record]]:
        """The window's records of this group that are in effect, in one ordered list for each segment."""
        lines = self._lines.get((group, path))
        if lines is None:
            lines = self._lines[group, path] = []
            for number, line in self.index.records.get((group, path), {}).items():
                if span := self.spans.get(number):
                    line = line[bisect_left(line, (span[0],)) : bisect_left(line, (span[1] + 1,))]
                    if self.undone:
                        line = [record for record in line if record.position not in self.undone]
                    if line:
                        lines.append(line)
        return lines

    def concurrent(self, lines: Iterable[list[Record]], node: int) -> Iterable[int]:
        """From each line, the last node that is concurrent with `node`."""
        for line in lines:
            at = bisect_left(line, True, key=lambda record: self.sees(record.position, node))
            if at and not self.sees(node, line[at - 1].position):
                yield line[at - 1].position
