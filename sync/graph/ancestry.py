"""Ancestry. No I/O: segments are handed in.

A replica files its nodes in segments: unbranched lines, each node the only parent of the next. A node's position is
its segment's number and its generation in one integer. Walks step from segment to segment, so they cost what
diverged, and a long line costs one step. Positions differ between replicas: no result may depend on their order.
A segment's number is higher than its parents', so a node's ancestors have lower positions as well as lower generations.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

GENERATION = (1 << 32) - 1
NEVER = 1 << 32
_CACHED_SEGMENTS = 100_000
_MAX_SAMPLES = 256
_PATIENCE = 8
"""How many segments that are seen anyway a walk goes through before it tries another order."""
_POSITION = -1

Heads = tuple[int, ...]
"""Sorted positions, none an ancestor of another."""
Spans = dict[int, tuple[int, int]]
"""For each segment, the first and last position of a stretch of it."""


class Segment(NamedTuple):
    start: int
    """The position of the first node. The other fields describe that node."""
    parents: Sequence[int]
    target: Sequence[int] | None
    """The heads that it restores, if it is a rewind."""
    reach: int
    """No node of a lower generation is undone or restored by it."""
    anchor: int
    """The parent that comes last in list order, or 0."""
    depth: int
    """In the tree that the anchors form."""
    jump: int
    """A segment further up that tree, for finding common ancestors in logarithmic time."""


_ROOT = Segment(0, (), None, NEVER, 0, 0, 0)


def top_generation(heads: Iterable[int]) -> int:
    return max(map(GENERATION.__and__, heads), default=0)


def size(spans: Spans) -> int:
    return sum(last - first + 1 for first, last in spans.values())


def within(spans: Spans, position: int) -> bool:
    span = spans.get(position >> 32)
    return span is not None and span[0] <= position <= span[1]


class Graph:
    """`trimmed` gives the last trimmed node of each segment that has any. See contraction.py."""

    def __init__(
        self,
        load_segment: Callable[[int], Segment],
        id_of: Callable[[int], bytes],
        trimmed: Callable[[], Mapping[int, int]] = dict,
    ) -> None:
        self._load = load_segment
        self._id_of = id_of
        self._trimmed = trimmed
        self.forget()

    def segment(self, number: int) -> Segment:
        segment = self._segments.get(number)
        if segment is None:
            if len(self._segments) > _CACHED_SEGMENTS:
                self.forget()
            segment = self._segments[number] = self._load(number)
        return segment

    def forget(self) -> None:
        self._segments = {0: _ROOT}
        self._tied: dict[int, bytes] = {}  # the ids that have decided an order; sorting siblings asks for each often

    def parents(self, position: int) -> Sequence[int]:
        segment = self.segment(position >> 32)
        return segment.parents if position == segment.start else (position - 1,)

    def is_rewind(self, position: int) -> bool:
        segment = self.segment(position >> 32)
        return position == segment.start and segment.target is not None

    def built_on(self, position: int) -> Sequence[int]:
        """The nodes whose state a node's records change: its parents, or a rewind's target."""
        segment = self.segment(position >> 32)
        if position != segment.start:
            return (position - 1,)
        return segment.parents if segment.target is None else segment.target

    def line_start(self, position: int, floor: int) -> int:
        """Follows single parents back, until a node has none or several, or is of generation `floor` or lower."""
        while len((segment := self.segment(position >> 32)).parents) == 1 and segment.start & GENERATION > floor:
            if position >> 32 in self._trimmed():
                break
            position = segment.parents[0]
        return segment.start

    def is_contracted(self, spans: Spans) -> bool:
        """Whether they reach into a base, and so stand for more nodes than they list."""
        lasts = self._trimmed()
        return bool(lasts) and any(first <= lasts.get(number, 0) for number, (first, _) in spans.items())

    def unseen(self, heads: Iterable[int], *views: Iterable[int], floor: int = 0) -> Spans:
        """The ancestors of `heads`, above generation `floor`, that at least one of the `views` does not include.

        With no view, that is all of them. With several, each must be part of `heads`' ancestry.
        """
        return self._walk(tuple(heads), [tuple(view) for view in views], floor, GENERATION, NEVER) or {}

    def unseen_if_few(self, heads: Heads, view: Heads, most_spans: int) -> Spans | None:
        """Like `unseen`, but it gives up once it has met more spans than this."""
        return self._walk(heads, [view], 0, GENERATION, most_spans)

    def _walk(
        self, heads: Heads, views: list[Heads], floor: int, order: int, most_spans: int, patience: int = _PATIENCE
    ) -> Spans | None:
        """Highest first, by the bits of a position in `order`.

        A slow writer's new node has a low generation, far below much that is seen. By position it comes first. So a
        walk by generation that is out of patience tries one by position, which then gives up as soon.
        """
        everyone = (1 << len(views)) - 1 or 1
        queue: list[tuple[int, bool, int]] = []  # (-rank, whether it ends its segment, position)
        waiting: dict[int, int] = {}  # for each queued position, the views that include it

        def mark(positions: Iterable[int], seen_by: int) -> int:
            """Returns the change in the number of positions that some view lacks."""
            change = 0
            for position in positions:
                if position & GENERATION <= floor:
                    continue
                before = waiting.get(position)
                if before is None:
                    heappush(queue, (-(position & order), False, position))
                after = waiting[position] = (before or 0) | seen_by
                change += (after != everyone) - (before not in (None, everyone))
            return change

        open_count = mark(heads, 0) + sum(mark(view, 1 << n) for n, view in enumerate(views))
        active: dict[int, int] = {}
        spans: Spans = {}
        needless = -len(waiting)
        while open_count:
            if len(spans) > most_spans:
                return None
            if needless > patience + len(spans):
                if order == _POSITION:
                    return None
                if (found := self._walk(heads, views, floor, _POSITION, most_spans, patience)) is not None:
                    return found
                patience = 4 * needless
            _, ends, position = heappop(queue)
            number = position >> 32
            if ends:
                seen_by = active.pop(number)
                open_count += mark(self.segment(number).parents, seen_by) - (seen_by != everyone)
                needless += seen_by == everyone
                continue
            seen_by = waiting.pop(position)
            open_count -= seen_by != everyone
            before = active.get(number)
            if before is None:
                start = self.segment(number).start
                heappush(queue, (-(start & order), True, start))
                active[number] = seen_by
                if seen_by != everyone:
                    spans[number] = (max(start, (number << 32) + floor + 1), position)
                    open_count += 1
            elif before != everyone:
                active[number] = before | seen_by
                if active[number] == everyone:
                    open_count -= 1
                    last = spans.pop(number)[1]
                    if last > position:
                        spans[number] = (position + 1, last)
        return spans

    def includes(self, heads: Collection[int], others: Iterable[int]) -> bool:
        """Whether all of `others` are among `heads` and their ancestors."""
        return not self._outside(set(others).difference(heads), heads)

    def reduce(self, positions: Iterable[int], childless: Collection[int] = ()) -> Heads:
        """Those of `positions` that are no other's ancestor. Naming the `childless` ones spares walking to them."""
        unique = set(positions)
        if len(unique) < 2:
            return tuple(unique)
        doubtful = unique.difference(childless)
        if doubtful:
            below = {parent for position in unique for parent in self.parents(position)}
            unique -= doubtful - self._outside(doubtful, below)
        return tuple(sorted(unique))

    def _outside(self, positions: set[int], heads: Iterable[int]) -> set[int]:
        """Those that are not among `heads` and their ancestors. The walk ends as soon as it has met them all."""
        sought: dict[int, set[int]] = {}
        for position in positions:
            sought.setdefault(position >> 32, set()).add(position)
        left = set(positions)
        if left:
            for met in self._descent(heads, min(position & GENERATION for position in left), min(left)):
                if met >> 32 in sought:
                    left.difference_update(position for position in sought[met >> 32] if position <= met)
                    if not left:
                        break
        return left

    def _descent(self, heads: Iterable[int], lowest: int, first: int = 0) -> Iterator[int]:
        """The heads, then the parents of each segment that they lead to, highest first.

        It goes down to generation `lowest` and to position `first`.
        """
        queue: list[tuple[int, int]] = []
        entered: dict[int, int] = {}  # the highest position that was met in each segment
        met = heads
        while True:
            for position in met:
                before = entered.get(number := position >> 32, 0)
                if position > before and position & GENERATION >= lowest and position >= first:
                    yield position
                    entered[number] = position
                    if not before:
                        heappush(queue, (-(self.segment(number).start & GENERATION), number))
            if not queue or -queue[0][0] <= lowest:
                return
            met = self.segment(heappop(queue)[1]).parents

    def without(self, heads: Heads, spans: Spans) -> Heads:
        """The state that is left when `spans`, which must hold all their own descendants, are taken from `heads`."""
        edge = [*heads, *(parent for first, _ in spans.values() for parent in self.parents(first))]
        return self.reduce(position for position in edge if not within(spans, position))

    def in_order(self, spans: Spans) -> list[tuple[int, int]]:
        """The spans, parents before children."""
        return sorted(spans.values(), key=lambda span: (self.segment(span[0] >> 32).start & GENERATION, span[0]))

    def rewinds(self, spans: Spans) -> list[Segment]:
        starts = ((first, self.segment(number)) for number, (first, _) in spans.items())
        return [segment for first, segment in starts if first == segment.start and segment.target is not None]

    def reach(self, spans: Spans) -> int:
        """The lowest generation that a rewind in `spans` may undo or restore."""
        return min((segment.reach for segment in self.rewinds(spans)), default=NEVER)

    def clear_cut(self, heads: Heads, generation: int) -> int:
        """The highest generation, up to this one, below which no rewind from there on reaches."""
        queue: list[tuple[int, int]] = []
        entered: set[int] = set()
        met: Sequence[int] = heads
        while True:
            for number in {position >> 32 for position in met} - entered:
                entered.add(number)
                heappush(queue, (-(self.segment(number).start & GENERATION), number))
            if not queue or -queue[0][0] < generation:
                return generation
            segment = self.segment(heappop(queue)[1])
            generation, met = min(generation, segment.reach), segment.parents

    def landing(self, parents: Sequence[int], target: Sequence[int]) -> Heads:
        """The nearest state with the records of a rewind's target in effect: an earlier rewind to it, or itself."""
        for position in self._descent(parents, top_generation(target) + 1):
            segment = self.segment(position >> 32)
            if segment.target is not None and set(segment.target) == set(target):
                return (segment.start,)
        return tuple(sorted(target))

    def new_segment(self, start: int, parents: Sequence[int], target: Sequence[int] | None) -> Segment:
        reach = NEVER if target is None else self._reach_of(parents, target)
        anchor = 0
        for parent in parents:
            if not anchor or self.listed_before(anchor, parent):
                anchor = parent
        return self.placed(start, parents, target, reach, anchor)

    def placed(
        self, start: int, parents: Sequence[int], target: Sequence[int] | None, reach: int, anchor: int
    ) -> Segment:
        up = self.segment(anchor >> 32)
        far = self.segment(up.jump)
        jump = far.jump if up.depth - far.depth == far.depth - self.segment(far.jump).depth else anchor >> 32
        return Segment(start, parents, target, reach, anchor, up.depth + 1, jump)

    def _reach_of(self, parents: Sequence[int], target: Sequence[int]) -> int:
        if self._trimmed():  # the shortcuts below follow earlier rewinds, which a base has forgotten
            spans = self.unseen(parents, target)
            firsts = [first & GENERATION for first, _ in spans.values()]
            return 1 if self.is_contracted(spans) else min([self.reach(spans), *firsts])
        left = [one for one in parents if not any(self.descends(other, one) for other in target)] or target
        if len(left) <= 1 and len(target) <= 1 and all(self.descends(left[0], one) for one in target):
            reach = self._parting(max(left, default=0), max(target, default=0))
            if reach is not None:
                return reach
        landing = self.landing(parents, target)
        spans = self.unseen(parents, landing)
        firsts = [*(set(landing) - set(target)), *(first for first, _ in spans.values())]
        return min([self.reach(spans), *(first & GENERATION for first in firsts)])

    def _parting(self, one: int, other: int) -> int | None:
        """The lowest generation in effect at only one of two nodes. None if a merge lies on the way there.

        It follows each rewind to its target, so it costs what differs, however much was abandoned meanwhile.
        """
        lowest = NEVER
        while one >> 32 != other >> 32:
            start, other_start = self.segment(one >> 32).start, self.segment(other >> 32).start
            if start & GENERATION < other_start & GENERATION:
                start, other = other_start, one
            if len(below := self.built_on(start)) > 1:
                return None
            one, lowest = max(below, default=0), min(lowest, start & GENERATION)
        return lowest if one == other else min(lowest, (min(one, other) & GENERATION) + 1)

    def descends(self, position: int, other: int) -> bool:
        """Whether following anchors from `position` leads to `other`. That takes logarithmic time."""
        if position >> 32 != other >> 32 and position > other:
            position = self._ancestor(self.segment(position >> 32), self.segment(other >> 32).depth + 1).anchor
        return position >> 32 == other >> 32 and position >= other

    def older(self, one: int, other: int) -> bool:
        """Replay order: by generation, then by id."""
        if (one ^ other) & GENERATION:
            return one & GENERATION < other & GENERATION
        return one != other and self._tied_id(one) < self._tied_id(other)

    def _tied_id(self, position: int) -> bytes:
        node = self._tied.get(position)
        if node is None:
            if len(self._tied) > _CACHED_SEGMENTS:
                self._tied = {}
            node = self._tied[position] = self._id_of(position)
        return node

    def listed_before(self, one: int, other: int) -> bool:
        """List order: depth first through the tree of anchors, older siblings first.

        A node comes after all its ancestors, and each side of a fork stays in one piece.
        """
        # Climb to a common segment, remembering the first node of the segment that each side came from.
        one_from = other_from = 0
        while one >> 32 != other >> 32:
            first, second = self.segment(one >> 32), self.segment(other >> 32)
            if first.depth > second.depth:
                first = self._ancestor(first, second.depth + 1)
                one, one_from = first.anchor, first.start
            elif second.depth > first.depth:
                second = self._ancestor(second, first.depth + 1)
                other, other_from = second.anchor, second.start
            elif first.jump != second.jump:
                one, other = self.segment(first.jump).start, self.segment(second.jump).start
            else:
                one, one_from, other, other_from = first.anchor, first.start, second.anchor, second.start
        if one < other:
            other_from = one + 1
        elif other < one:
            one_from = other + 1
        if not one_from or not other_from:
            return bool(other_from)
        return self.older(one_from, other_from)

    def _ancestor(self, segment: Segment, depth: int) -> Segment:
        while segment.depth > depth:
            far = self.segment(segment.jump)
            segment = far if far.depth >= depth else self.segment(segment.anchor >> 32)
        return segment


def sample(graph: Graph, tips: Heads) -> list[int]:
    """The nodes at distances 0, 1, 2, 4, 8… below the top. Whatever the depth, one of them is near the common past."""
    top = top_generation(tips)
    spans = graph.unseen(tips)
    levels = sorted({top, 1, *(top - (1 << power) for power in range(32) if 1 << power < top)})
    samples = sorted(tips, key=lambda tip: -(tip & GENERATION))[: _MAX_SAMPLES // 4]
    per_level = dict.fromkeys(levels, 0)
    for number, (first, last) in spans.items():
        for level in levels:
            if first & GENERATION <= level <= last & GENERATION and per_level[level] < 5:
                per_level[level] += 1
                samples.append(number << 32 | level)
    return list(dict.fromkeys(samples))[:_MAX_SAMPLES]


def spans_after(graph: Graph, spans: Spans, position: int) -> Spans:
    """What `Graph.in_order` puts after the node at `position`."""

    def rank(number: int) -> tuple[int, int]:
        return graph.segment(number).start & GENERATION, number

    own = position >> 32
    reached = rank(own)
    later = {number: span for number, span in spans.items() if rank(number) > reached}
    if own in spans and spans[own][1] > position:
        later[own] = max(spans[own][0], position + 1), spans[own][1]
    return later
