"""The window of a merge: the incoming nodes, and the nodes already applied that some incoming node has not seen.

Everything older is an ancestor of every incoming node. A window holds all its own descendants, so whether an
operation inside it is still live can be told from the window alone.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import IntEnum, auto
from functools import lru_cache, partial
from typing import NamedTuple

from ...proto.records import CLAIM_KINDS, LOWERING, Kind, Operation
from ...proto.values import Path
from ..graph.ancestry import GENERATION, Graph, Heads, Spans, size, within
from ..graph.rewinds import Undone
from .cells import DICTS, KEEPS
from .combining.totals import COMBINING
from .members import IS_SET
from .source import Source

KILLS = (Kind.SET, Kind.DELETE, Kind.TEXT, Kind.EDIT, Kind.PLACE)
"""These supersede everything below their path as well."""
_OF_MEMBERS = Kind.ADD, Kind.DISCARD
_READ_BACK = {*COMBINING, Kind.DELETE}  # a merge takes the other kinds' values from the incoming nodes alone


class Group(IntEnum):
    KILLS = auto()
    MARKS = auto()
    """Both kinds of dict record."""
    MEMBERS = auto()
    """Adds and discards. The element's bytes end their path."""
    KEEPS = auto()
    DELETES = auto()
    INCREMENTS = auto()
    """And the other combining records, which share a path's total with them."""
    CONTESTS = auto()
    """Operations that are in conflict with a concurrent deletion of the path."""
    ANY_BELOW = auto()
    CLAIMS = auto()
    """Decisions on leases, and the tokens of writes. Their path is empty."""


Key = tuple[Group, Path]


class Record(NamedTuple):
    position: int
    number: int
    value: bytes | None
    kind: Kind


new_record = partial(tuple.__new__, Record)  # at half the cost of `Record`
Node = tuple[int, Sequence[Operation], int]
"""As `Source.operations` gives it."""
Line = list[Record]
"""Records of which each has seen the one before."""


def spending_of(operations: Sequence[Operation]) -> list[Operation]:
    """What counts of a stale node: no lease gives a device its share, or the goods back. Records keep their numbers."""
    return [one if one.kind in LOWERING else Operation(Kind.META, (), None) for one in operations]


class Clock(dict[int, int]):
    """For each chain, the generation of the last node that was seen."""

    @classmethod
    def joined(cls, clocks: list[Clock]) -> Clock:
        largest = max(clocks, key=len)
        clock = cls(largest)
        for other in clocks:
            if other is not largest:
                for chain, generation in other.items():
                    if clock.get(chain, 0) < generation:
                        clock[chain] = generation
        return clock


def _generation(position: int) -> int:
    return position & GENERATION


@lru_cache(maxsize=4096)
def _groups(kind: Kind, path: Path) -> tuple[Key, ...]:
    if kind in CLAIM_KINDS:
        return ((Group.CLAIMS, ()),)
    prefixes = [path[:depth] for depth in range(1, len(path) + 1)]
    keys = [(Group.ANY_BELOW, prefix) for prefix in prefixes]
    if kind in KILLS or kind in DICTS:
        keys.append((Group.KILLS if kind in KILLS else Group.MARKS, path))
        keys.append((Group.DELETES if kind is Kind.DELETE else Group.CONTESTS, path))
    if kind not in (Kind.DELETE, Kind.DISCARD):
        keys += [(Group.CONTESTS, prefix) for prefix in prefixes[:-1]]
    if kind is Kind.PATCH:  # unlike an increment, it means nothing without what was assigned
        keys.append((Group.CONTESTS, path))
    if kind in COMBINING:
        keys.append((Group.INCREMENTS, path))
    elif kind in KEEPS:
        keys.append((Group.KEEPS, path))
    elif kind is Kind.ADD:
        keys.append((Group.MEMBERS, (*path, IS_SET)))
    return tuple(keys)


def groups_of(operation: Operation) -> tuple[Key, ...]:
    kind, path, value = operation
    if value is None and kind not in KILLS and kind not in DICTS:
        return ()  # erased, and it replaced nothing
    return _groups(kind, path)


class Index:
    """The operations of recent windows, by path. It outlives a merge, since the next window is mostly the same."""

    def __init__(self) -> None:
        self.records: dict[Key, dict[int, Line]] = {}
        self.keeps_below: dict[Path, set[Path]] = {}
        self.claims: dict[int, list[Operation]] = {}
        self._covered: Spans = {}
        self._nodes = 0

    def outgrown(self, spans: Spans) -> bool:
        return len(self._covered) > 2 * len(spans) + 64 or self._nodes > 2 * size(spans) + 4096

    def cover(self, spans: Spans, source: Source, incoming: Spans, kept: dict[int, Node]) -> int:
        """Returns how many nodes it had to read. The `incoming` among them go into `kept`."""
        before = self._nodes
        for number, (first, last) in spans.items():
            low, high = self._covered.get(number, (first, first - 1))
            new = incoming[number][0] if number in incoming else last + 1
            places: dict[tuple[Kind, Path], list[Line]] = {}  # the lines that such a record goes into
            for start, stop in ((first, low - 1), (high + 1, last)):
                for node in source.operations(start, stop) if start <= stop else ():
                    self._add(node[0], node[1], places, stop < low)
                    if node[0] >= new:
                        kept[node[0]] = node
            self._covered[number] = min(first, low), max(last, high)
        return self._nodes - before

    def _add(
        self, position: int, operations: Sequence[Operation], places: dict[tuple[Kind, Path], list[Line]], earlier: bool
    ) -> None:
        self._nodes += 1
        if operations and operations[0][0] in CLAIM_KINDS:
            self.claims[position] = [one for one in operations if one.kind in CLAIM_KINDS]
        for number, (kind, path, value) in enumerate(operations):
            if value is None and kind not in KILLS and kind not in DICTS:
                continue  # erased, and it replaced nothing
            if (lines := places.get((kind, path))) is None:
                lines = places[kind, path] = [self._line(key, position) for key in _groups(kind, path)]
                for depth in range(1, len(path) + 1) if kind in KEEPS else ():
                    self.keeps_below.setdefault(path[:depth], set()).add(path)
            if kind in _OF_MEMBERS:
                lines = [*lines, self._line((Group.MEMBERS, (*path, value)), position)]
            record = new_record((position, number, value if kind in _READ_BACK else None, kind))
            for line in lines:
                if earlier:
                    insort(line, record)
                else:
                    line.append(record)

    def _line(self, key: Key, position: int) -> Line:
        return self.records.setdefault(key, {}).setdefault(position >> 32, [])


def whole_window(graph: Graph, heads: Heads, incoming: Spans) -> Spans:
    roots = {
        tuple(parents)
        for parents in (graph.parents(first) for first, _ in incoming.values())
        if not any(within(incoming, parent) for parent in parents)
    }
    return graph.unseen(heads, *roots)


class Window:
    def __init__(self, source: Source, heads: Heads, incoming: Spans, spans: Spans, index: Index) -> None:
        graph = source.graph
        self.incoming, self.spans = incoming, spans
        self.floor = min(first & GENERATION for first, _ in self.spans.values()) - 1
        self.undone = Undone(graph, heads, self.spans)
        self.index = Index() if index.outgrown(self.spans) else index
        self._source, self._kept = source, dict[int, Node]()
        self.nodes_read = self.index.cover(self.spans, source, incoming, self._kept)
        self._lines: dict[Key, dict[int, Line]] = {}
        self._stale: set[int] = set()
        self._make_clocks(graph)

    def leave_out(self, stale: Iterable[int]) -> None:
        """Count these nodes as undone, but for their spending."""
        self._stale = {at for at in stale if within(self.spans, at) and at not in self.undone}
        self.undone.include(self._stale)

    def take_incoming(self) -> Iterator[Node]:
        """Those in effect, parents first."""
        stale: dict[int, list[tuple[int, int]]] = {}
        for at in self._stale:
            if within(self.incoming, at):
                stale.setdefault(at >> 32, []).append((at, at))
        for span in self._source.graph.in_order(self.incoming):
            for first, last in sorted([*self.undone.standing(*span), *stale.get(span[0] >> 32, ())]):
                nodes = self._read(first, last)
                yield from ((at, spending_of(found), n) for at, found, n in nodes) if first in self._stale else nodes

    def _read(self, first: int, last: int) -> Iterator[Node]:
        """Those that were just read for the index are not read again."""
        while first <= last and (node := self._kept.pop(first, None)):
            yield node
            first += 1
        if first <= last:
            yield from self._source.operations(first, last)

    def claim_records(self) -> list[tuple[int, list[Operation]]]:
        """Of each node that has any, undone or not. None at all unless an incoming node has."""
        lines = self.index.records.get((Group.CLAIMS, ()), {})

        def among(spans: Spans) -> Iterator[int]:
            for number in lines.keys() & spans.keys():
                line, (first, last) = lines[number], spans[number]
                yield from {one.position for one in line[bisect_left(line, (first,)) : bisect_left(line, (last + 1,))]}

        return [(at, self.index.claims[at]) for at in among(self.spans)] if any(among(self.incoming)) else []

    def _make_clocks(self, graph: Graph) -> None:
        """Link the spans greedily into chains, and give each span a vector clock over the chains."""
        self._chain: dict[int, int] = {}
        self._clock: dict[int, Clock] = {}
        shared: dict[tuple[int, ...], Clock] = {}
        ends: list[int] = []
        for first, last in graph.in_order(self.spans):
            parents = tuple(parent for parent in graph.parents(first) if within(self.spans, parent))
            own = Clock((self.chain(parent), parent & GENERATION) for parent in sorted(parents, key=_generation))
            clock = shared.get(parents)
            if clock is None:
                distinct = {id(one): one for one in map(self.clock, parents)}
                clock = shared[parents] = Clock.joined([own, *distinct.values()])
            free = (chain for one in (own, clock) for chain, generation in one.items() if ends[chain] == generation)
            chain = next(free, len(ends))
            ends[chain : chain + 1] = [last & GENERATION]
            self._chain[first >> 32], self._clock[first >> 32] = chain, clock

    def chain(self, node: int) -> int:
        return self._chain[node >> 32]

    def clock(self, node: int) -> Clock:
        """What the node has seen outside its own segment."""
        return self._clock[node >> 32]

    def sees(self, node: int, other: int) -> bool:
        """Whether `other` is `node` or its ancestor. Only an incoming node may ask about one outside the window."""
        number = other >> 32
        if number == node >> 32:
            return other <= node
        span = self.spans.get(number)
        if span is None or other < span[0]:
            return self.has_seen(other)
        return self._clock[node >> 32].get(self._chain[number], 0) >= other & GENERATION

    def has_seen(self, position: int) -> bool:
        """Whether the incoming nodes have seen this one, which is outside the window."""
        return True

    def has_seen_total(self, path: Path) -> bool:
        """Whether they have seen the increments at a path that are outside the window."""
        return True

    def is_contested(self, path: Path, deletion: int) -> bool:
        return any(self.concurrent(self.lines(Group.CONTESTS, path).values(), deletion))

    def follows(self, record: Record, other: Record) -> bool:
        """Whether `record` comes after `other`. Of one outside the window, only incoming records are known to."""
        if record.position == other.position:
            return record.number > other.number
        if not within(self.spans, other.position):
            return within(self.incoming, record.position)
        return self.sees(record.position, other.position)

    def seen(self, line: Line, node: int) -> int:
        """How many of the line's records the node has seen."""
        return bisect_left(line, True, key=lambda record: not self.sees(node, record.position))

    def lines(self, group: Group, path: Path) -> dict[int, Line]:
        """The window's records of this group that are in effect, by chain."""
        segments = self.index.records.get((group, path))
        if segments is None:
            return {}
        lines = self._lines.get((group, path))
        if lines is None:
            lines = self._lines[group, path] = {}
            spans = (self.spans[number] for number in segments.keys() & self.spans.keys())
            for first, last in sorted(spans, key=lambda span: span[0] & GENERATION):
                line = segments[first >> 32]
                line = line[bisect_left(line, (first,)) : bisect_left(line, (last + 1,))]
                if self.undone:
                    line = [
                        one
                        for one in line
                        if one.position not in self.undone or (one.kind in LOWERING and one.position in self._stale)
                    ]
                if line:
                    lines.setdefault(self.chain(first), []).extend(line)
        return lines

    def last_records(self, groups: Container[Group]) -> Iterator[tuple[Key, Iterable[int]]]:
        """For each path of these groups, the last node of each chain that has a record there, in effect or not."""
        for key, segments in self.index.records.items():
            last: dict[int, int] = {}
            for number, line in segments.items() if key[0] in groups else ():
                if (span := self.spans.get(number)) and (at := bisect_left(line, (span[1] + 1,))):
                    chain, position = self._chain[number], line[at - 1].position
                    if position >= span[0] and position > last.get(chain, 0):
                        last[chain] = position
            if last:
                yield key, last.values()

    def concurrent(self, lines: Iterable[Line], node: int) -> Iterable[int]:
        """From each line, the last node that is concurrent with `node`."""
        for line in lines:
            at = bisect_left(line, True, key=lambda record: self.sees(record.position, node))
            if at and not self.sees(node, line[at - 1].position):
                yield line[at - 1].position
