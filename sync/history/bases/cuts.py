"""Choosing where a history can be cut, and making the base for that cut. Nothing here changes the log.

A base's states lie at the cut. The nodes after it may be concurrent with some before it. Where few are, those stay
untrimmed, as the window of the merge. A line that has missed many, as a sensor's has, gets a backlog instead.
Callers hold the database's lock.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from ....proto import values
from ....proto.bases import Applied, Base, BaseState, NamedNode
from ....proto.limits import MAX_BASE_STATES
from ....proto.records import Kind, is_reference, read_reference
from ....proto.routes import ITEM_PREFIX
from ....proto.values import Path
from ...document.backlog import Backlog
from ...document.base import Visitor, encode_state
from ...document.cells import Write
from ...document.routes.order import appends_present
from ...graph.ancestry import GENERATION, NEVER, Graph, Heads, Spans, size, top_generation, within
from ...graph.contraction import contract
from ...storage.chunks import Trimmed
from ..erasing.warrants import Warrants
from ..host import Host
from ..open_flow import OpenFlow

WINDOW_NODES = 256
"""A line that has missed more gets a backlog."""
_IDLE_LINES, _IDLE_LINE_MS = 16, 3_600_000
"""So many lines that have not gone on since the cut keep their backlogs, for so long."""
_NOTE_BYTES = 64


class Cut(NamedTuple):
    """What may be trimmed, and what must go on working. Nodes go by their positions."""

    before_ms: float | None = None
    """By their authors' clocks."""
    generation: int = NEVER
    within: Sequence[Collection[int]] = ()
    """Only what is among the ancestors of each of these."""
    outside: Collection[int] = ()
    """These stay, and so do their descendants."""
    reads: Sequence[Heads] = ()
    """States that must stay readable."""
    writes: Sequence[Heads] = ()
    """States that will be written on."""
    pinned: Sequence[tuple[str, Heads]] = ()
    """Last reads, with their branches. What each has not seen there stays, so that any write on it can be merged."""
    named: Collection[int] = ()
    """Nodes whose ids must stay known."""
    slack: bool = True


class Plan(NamedTuple):
    base: Base
    spans: Spans
    """All that lies in the base, what an earlier one has trimmed included."""
    cut: list[Heads]
    """The states from which the branches go on."""


def pinned_reads(host: Host, flow: OpenFlow) -> list[tuple[str, Heads]]:
    """Those of the handles on this folder, as far as their nodes are known here."""
    found = ((branch, state_of(flow, state_id)) for branch, state_id in host.pins.of(flow.number))
    return [(branch, read) for branch, read in found if read is not None]


def state_of(flow: OpenFlow, state_id: str) -> Heads | None:
    """None unless each part of the id names one node."""
    found = [flow.starting_with(part) for part in state_id.split("+") if part != "root"]
    return flow.graph.reduce(chain(*found)) if all(len(some) == 1 for some in found) else None


def plan(host: Host, flow: OpenFlow, cut: Cut, extra: Iterable[Heads] = ()) -> Plan | None:
    """None if no node can go. The `extra` states are included as they are. Raises Trimmed if it needs an older past."""
    graph = flow.graph
    flow.check_here()
    everything = graph.unseen(flow.tips())
    unread = [first for branch, read in cut.pinned for first, _ in graph.unseen(flow.heads(branch), read).values()]
    cut = cut._replace(outside=[*cut.outside, *unread], writes=[*(read for _, read in cut.pinned), *cut.writes])
    inside = _inside(flow, cut, everything, host.environment.tuning.base_slack)
    above = _less(everything, inside)
    lines: dict[Heads, set[int]] = {}  # for each state at the cut, the tips that need a backlog there
    staying = _deferred_erasures(flow)
    for branch in flow.branches():
        past = graph.unseen(flow.heads(branch))
        if heads := _heads(graph, _common(past, inside)):
            staying += _windows(flow, heads, _less(past, inside), inside, lines.setdefault(heads, set()))
    spans = _closed(flow, inside, staying)
    if not spans or (flow.incomplete and size(flow.held(spans))):
        return None
    views = [_heads(graph, _common(graph.unseen(view), inside)) for view in cut.writes[:MAX_BASE_STATES]]
    targets = [graph.reduce(rewind.target or ()) for rewind in graph.rewinds(above)]
    views += (target for target in [*cut.reads, *targets][:MAX_BASE_STATES] if all(within(inside, at) for at in target))
    maker = _Maker(host, flow, spans)
    for heads, tips in lines.items():
        writers = [view for view in views[: len(cut.writes)] if view != heads and len(view) < 2]
        tips.update(max(view, default=0) for view in writers if graph.includes(heads, view))
        backlogs = _backlogs(flow, heads, tips)
        maker.add_state(heads, backlogs)
        own = (one.tip for one in backlogs if one.tip and flow.header(one.tip).author == host.signer.key)
        views += [(tip,) for tip in own]  # another process may be writing there
    for view in [*views, *extra]:
        with suppress(Trimmed):
            maker.add_state(view, [one._replace(missed=NEVER) for one in flow.engine.document(view).backlogs])
    named = [*cut.named, *flow.head_table.admitted(), *(at for view in [*cut.reads, *cut.writes] for at in view)]
    return Plan(maker.base(_less(everything, spans), named), spans, list(lines))


def _inside(flow: OpenFlow, cut: Cut, everything: Spans, slack: int) -> Spans:
    """The nodes up to the cut. No later rewind reaches into them."""
    graph, allowed = flow.graph, everything
    for heads in [flow.head_table.admitted(), *cut.within]:
        allowed = _common(allowed, graph.unseen(heads))
    top = top_generation(last for _, last in allowed.values())
    generation = min(cut.generation, top)
    writers = flow.database.value("SELECT count(*) FROM writers WHERE flow = ?", flow.number)
    if cut.slack and (writers > 1 or sum(last & GENERATION > top - slack for _, last in allowed.values()) > 1):
        generation = min(generation, top - slack)
    while True:
        higher = [number << 32 | max(generation + 1, first & GENERATION) for number, (first, _) in allowed.items()]
        inside = _closed(flow, allowed, [*higher, *cut.outside], cut.before_ms)
        reach, top = graph.reach(_less(everything, inside)), top_generation(last for _, last in inside.values())
        if reach > min(top, generation):
            return inside
        generation = reach - 1


def _closed(flow: OpenFlow, spans: Spans, staying: Iterable[int], before_ms: float | None = None) -> Spans:
    """What is left of `spans` without the `staying` nodes, newer ones, and their descendants. The trimmed are left."""
    limits: dict[int, int] = {}
    for position in staying:
        limits[position >> 32] = min(position - 1, limits.get(position >> 32, position))
    lasts = flow.base.lasts if flow.base else {}
    left = {number: (flow.graph.segment(number).start, last) for number, last in lasts.items()}
    for number, (start, last) in sorted(spans.items()):
        first, last = lasts.get(number, start - 1) + 1, min(last, limits.get(number, last))
        if first <= last and (number in lasts or all(within(left, at) for at in flow.graph.parents(start))):
            if before_ms is not None and flow.header(last).time_ms > before_ms:
                newer = bisect_left(range(first, last), True, key=lambda at: flow.header(at).time_ms > before_ms)
                last = first + newer - 1
            if first <= last:
                left[number] = start, last
    return left


def _common(one: Spans, other: Spans) -> Spans:
    """Of two that start where their segments do."""
    return {number: (first, min(last, other[number][1])) for number, (first, last) in one.items() if number in other}


def _less(spans: Spans, lower: Spans) -> Spans:
    left = {number: (lower.get(number, (0, first - 1))[1] + 1, last) for number, (first, last) in spans.items()}
    return {number: (first, last) for number, (first, last) in left.items() if first <= last}


def _heads(graph: Graph, spans: Spans) -> Heads:
    """Of spans that hold all their own ancestors."""
    parents = {parent for first, _ in spans.values() for parent in graph.parents(first)}
    return tuple(sorted(last for _, last in spans.values() if last not in parents))


def _windows(flow: OpenFlow, heads: Heads, above: Spans, inside: Spans, tips: set[int]) -> Iterator[int]:
    """The first nodes of the windows by which `above` merges into `heads`. Lines that need a backlog go into `tips`."""
    graph = flow.graph
    for first, _ in above.values():
        parents = graph.parents(first)
        if not parents or any(within(inside, parent) for parent in parents):
            missed = graph.unseen(heads, parents)
            is_line = len(parents) < 2 and not graph.is_rewind(first)
            if is_line and (size(missed) > WINDOW_NODES or graph.is_contracted(missed)):
                tips.add(max(parents, default=0))
            else:
                yield from (start for start, _ in missed.values())


def _backlogs(flow: OpenFlow, heads: Heads, tips: set[int]) -> list[Backlog]:
    """For these tips, and for the other lines that may well go on."""
    known = {backlog.tip: backlog for backlog in flow.engine.document(heads).backlogs}
    newest_ms = max(flow.header(head).time_ms for head in heads)
    idle = {tip: newest_ms - flow.header(tip).time_ms for tip in known if tip and tip not in tips}
    lately = sorted((tip for tip in idle if idle[tip] < _IDLE_LINE_MS), key=idle.__getitem__)[:_IDLE_LINES]
    found = []
    for tip in sorted({*tips, *lately}):
        backlog = known.get(tip) or Backlog(tip, tip, tip & GENERATION, (tip,) if tip else (), 0, False)
        with suppress(Trimmed):
            # There is no window to fall back on, so it must never seem cheaper to drop it.
            found.append(backlog.caught_up(flow, heads)._replace(missed=NEVER))
    return found


def _deferred_erasures(flow: OpenFlow) -> list[int]:
    return [at for (at,) in flow.database.rows("SELECT position FROM deferred_erasures WHERE flow = ?", flow.number)]


class _Maker(Visitor):
    """Notes what the states refer to while it encodes them."""

    def __init__(self, host: Host, flow: OpenFlow, spans: Spans) -> None:
        super().__init__(lambda page: page.items(flow))
        self._host, self._flow, self._spans = host, flow, spans
        self._states: dict[Heads, BaseState] = {}
        self._placed: set[int] = set()
        self._named: set[int] = set()
        self._open: set[int] = set()
        self._edited: dict[int, set[Path]] = {}
        self._lists: set[Path] = set()
        self._chunks: dict[bytes, bool] = {}

    def place(self, position: int) -> int:
        self._placed.add(position)
        return position

    def name(self, position: int) -> int:
        self._named.add(position)
        return self.place(position)

    def value(self, stored: bytes) -> None:
        if is_reference(stored):
            reference = read_reference(stored)
            for chunk in reference.chunks:
                self._chunks[chunk] = reference.is_bulk and self._chunks.get(chunk, True)

    def text(self, path: Path, write: Write) -> None:
        self._edited.setdefault(write.position, set()).add(path)
        if origin := self._flow.position_of(write.first):
            self.name(origin)

    def appended(self, path: Path) -> None:
        self._lists.add(path)

    def add_state(self, heads: Heads, backlogs: Sequence[Backlog]) -> None:
        if heads and heads not in self._states:
            self._states[heads] = self._flow.with_state(heads, lambda root: encode_state(heads, root, backlogs, self))
            self._open.update(backlog.tip for backlog in backlogs)

    def base(self, above: Spans, named: Iterable[int]) -> Base:
        flow, graph, spans = self._flow, self._flow.graph, self._spans
        joints = {first: graph.parents(first) for first, _ in above.values()}
        joints = {first: parents for first, parents in joints.items() if any(within(spans, at) for at in parents)}
        opened = {at for at in self._open.union(_heads(graph, spans)) if within(spans, at)}
        opened = {at for at in opened if not flow.is_trimmed(at) or (flow.base and at in flow.base.open)}
        firsts = (first for first, _ in spans.values())
        children = [at for at in firsts if at & GENERATION == 1 or not opened.isdisjoint(graph.parents(at))]
        for position in [*named, *_heads(graph, spans), *children, *(at for some in joints.values() for at in some)]:
            self.name(position)
        lines = contract(graph, spans, (at for at in self._placed if within(spans, at)))
        forks = [*opened, *(line.anchor for line in lines), *(at for some in joints.values() for at in some)]
        ends = (at for line in lines for at in line[:2])
        shown = self._named.union(ends, (at + 1 for at in forks))  # the ids of siblings decide their order
        old = flow.base.named if flow.base else {}
        nodes = [old.get(at) or self._node(at) for at in sorted(shown) if within(spans, at) and self._is_known(at)]
        outer = sorted(at for at in self._placed.union(joints) if not within(spans, at))
        sql = "SELECT key FROM writers WHERE flow = ? ORDER BY key"
        writers = [key for (key,) in flow.database.rows(sql, flow.number)]
        warrants = self._warrants()
        chunks = self._chunks | {one.chunk: False for one in warrants if one.waiting}
        return Base(
            lines,
            nodes,
            [(at, flow.id_of(at)) for at in outer],
            sorted(opened),
            list(self._states.values()),
            sorted(chunks.items()),
            warrants,
            [key for key in writers if key in self._host.trust.revoked],
            writers,
        )

    def _is_known(self, position: int) -> bool:
        base = self._flow.base
        return base is None or position in base.named or not self._flow.is_trimmed(position)

    def _node(self, position: int) -> NamedNode:
        ((_, operations, _),) = self._flow.operations(position, position)
        paths, note = self._edited.get(position, ()), b""
        edits = {path: value for kind, path, value in operations if kind is Kind.EDIT and path in paths}
        for kind, path, value in operations:  # the ids that an edit gives a list's items count the erased ones
            if kind is Kind.APPEND and value is None and path in self._lists and (*path, ITEM_PREFIX) not in edits:
                edits[(*path, ITEM_PREFIX)] = appends_present(operations, path)
        for kind, _, value in operations[-1:]:
            note = value if kind is Kind.META and value and len(value) <= _NOTE_BYTES else b""
        listed = [part for path, value in edits.items() if value for part in (values.encode(path), value)]
        return NamedNode(position, self._flow.header(position).encode(), listed, note)

    def _warrants(self) -> list[Applied]:
        flow, warrants = self._flow, Warrants(self._host, self._flow)
        applied = dict(flow.base.warrants) if flow.base else {}
        sql = "SELECT id, key FROM warrants WHERE flow = ? AND erase_node != 0 ORDER BY id"
        for chunk, key in flow.database.rows(sql, flow.number):
            if chunk not in applied:
                applied[chunk] = Applied(chunk, key, sorted(warrants.get(chunk).bounds))
        pending = {node for (node,) in flow.database.rows("SELECT node FROM erasures WHERE flow = ?", flow.number)}

        def may_come(node: bytes) -> bool:
            return node in pending or bool((at := flow.position_of(node)) and not within(self._spans, at))

        return [one._replace(waiting=list(filter(may_come, one.waiting))) for one in applied.values()]
