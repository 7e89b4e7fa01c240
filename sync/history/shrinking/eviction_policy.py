"""Which tensors, flows and history a device evicts, and in what order. Only what the aggregator has confirmed may go.

Each step is a small transaction of its own, so writers get their turns and a crash loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from ....proto.errors import DiskFull
from ....proto.records import is_reference, read_reference
from ...document.cells import Cell
from ...graph.ancestry import NEVER, size
from ...storage.chunks import Held, last_chunk_number
from ...storage.folder.flow_use import FlowUse
from ...storage.relayed import relayed_names
from ..bases.cuts import Cut
from ..bases.keeping import trim_acknowledged
from ..open_flow import OpenFlow
from .compaction import Compactor, is_acknowledged
from .eviction import evict_flow, finish_evictions

_CHUNKS_AT_ONCE = 32
_LEAST_TRIMMED_BYTES = 256 << 10
"""A smaller flow keeps its history, which would free next to nothing."""
_SPARED_STATES = 16
"""One cached state in so many stays until history is trimmed, since writers wait while a cut's state is worked out."""
_SMALL_FLOWS_SHARE = 0.1
"""Of the limit, for the smallest flows that a program has ever opened. Evicting a device's settings gains nothing."""


class Evictor:
    def __init__(self, compactor: Compactor, use: FlowUse, now_s: float) -> None:
        self._compactor, self.host, self.use, self.now_s = compactor, compactor.host, use, now_s
        self.evicted_chunks = self.trimmed_nodes = 0
        self.evicted_flows: list[str] = []

    def evict(self, max_bytes: int, idle_s: float) -> None:
        """Until the database fits: old cached states, past tensors, idle flows, history, then tensors not in use."""
        self._until_it_fits(
            max_bytes,
            self._thin_state_cache(_SPARED_STATES),
            self._chunks(lambda flow: True),
            self._idle_flows(max_bytes, idle_s),
            self._history(),
            self._thin_state_cache(NEVER),
            self._chunks(lambda flow: self._is_in_use(flow, idle_s)),
        )

    def evict_to_write(self, max_bytes: int) -> None:
        """For a disk on which writes are about to fail: flows with no handle, history, any tensor, and any history."""
        self._until_it_fits(
            max_bytes,
            self._idle_flows(max_bytes, 0),
            self._history(),
            self._chunks(lambda flow: False),
            self._history(heeds_pins=False),
        )

    def kept(self, idle_s: float) -> tuple[tuple[str, ...], ...]:
        """The flows that could not be evicted: those unacknowledged, those open, and those used or changed lately."""
        unacknowledged, opened, recent = list[str](), list[str](), list[str]()
        for name in self.host.store.names():
            with self._compactor.flow(name) as flow, self.host.database.lock:
                if flow.evicted or not flow.tips():
                    continue
                if not is_acknowledged(flow, self.host.fleet):
                    unacknowledged.append(name)
                elif self._is_open(flow):
                    opened.append(name)
                elif self._idle_s(flow) < idle_s:
                    recent.append(name)
        return tuple(unacknowledged), tuple(opened), tuple(recent)

    def _fits(self, max_bytes: int) -> bool:
        return self.host.database.used_bytes() <= max_bytes

    def _until_it_fits(self, max_bytes: int, *steps: Iterator[bool]) -> None:
        for step in steps:
            while not self._fits(max_bytes) and next(step, False):
                pass

    def _thin_state_cache(self, one_in: int) -> Iterator[bool]:
        """Above a base, the present may depend on the steps, and on those of them that are cached."""
        with suppress(DiskFull), self.host.database.write(durable=False):
            self.host.database.skip_zeroing()
            self.host.database.run(
                """DELETE FROM snapshots WHERE rowid % ? AND generation <
                   (SELECT max(generation) FROM snapshots AS others WHERE others.flow = snapshots.flow)
                   AND generation >= 0 AND heads NOT IN (SELECT data FROM snapshots WHERE generation < 0)""",
                one_in,
            )
        yield True

    def _history(self, heeds_pins: bool = True) -> Iterator[bool]:
        """The older half of each large flow, twice, and then all but the present. The largest go first."""
        sizes = {}
        for (name,) in self.host.database.rows("SELECT name FROM flows WHERE pinned = 0 ORDER BY id"):
            with self._compactor.flow(name) as flow, self.host.database.lock:
                sizes[name] = _stored_bytes(flow, Held.PINNED)  # tensors can go by themselves
        large = sorted((name for name in sizes if sizes[name] >= _LEAST_TRIMMED_BYTES), key=lambda name: -sizes[name])
        for share, slack in (0.5, True), (0.5, True), (1, True), (1, False):
            for name in large:
                with self._compactor.flow(name) as flow:
                    self.trimmed_nodes += trim_acknowledged(self.host, flow, Cut(slack=slack), 1, share, heeds_pins)
                yield True

    def _chunks(self, keeps_present: Callable[[OpenFlow], bool]) -> Iterator[bool]:
        """The oldest first, but for those in the present state of some flows."""
        database, spared = self.host.database, set[bytes]()
        after, last = 0, last_chunk_number(database)  # a later one may be in a present state that was not looked at
        sql = "SELECT name FROM flows WHERE id IN (SELECT DISTINCT flow FROM chunks WHERE state IN (?, ?, ?))"
        for (name,) in database.rows(sql, int(Held.SENT), int(Held.UNSENT), int(Held.WANTED)):
            with self._compactor.flow(name) as flow, database.lock:
                for branch in flow.branches() if keeps_present(flow) else ():
                    spared.update(_present_chunks(flow, flow.engine.root(flow.heads(branch))))
        sql = """SELECT number, name, chunks.id FROM chunks JOIN flows ON flows.id = flow
                 WHERE +state = ? AND number > ? AND number <= ? ORDER BY number LIMIT ?"""
        while rows := database.rows(sql, int(Held.SENT), after, last, self._chunks_at_once()):
            after = rows[-1][0]
            with database.write(durable=False):
                database.skip_zeroing()
                reading = {chunk for read in list(self.host.being_read.values()) for some in read for chunk in some}
                for number, name, chunk in rows:
                    if chunk not in spared and chunk not in reading:
                        self.evicted_chunks += self.host.ensure(name).chunks.evict(number)
            yield True

    def _chunks_at_once(self) -> int:
        return min(self.host.database.rows_at_once() or _CHUNKS_AT_ONCE, _CHUNKS_AT_ONCE)

    def _idle_flows(self, max_bytes: int, idle_s: float) -> Iterator[bool]:
        """The longest idle first."""
        database, relayed = self.host.database, relayed_names(self.host.database)
        idle, sizes = {}, {}
        for name in self.host.store.names():
            with self._compactor.flow(name) as flow, database.lock:
                if flow.tips() and name not in relayed and (found_s := self._idle_s(flow)) >= idle_s:
                    idle[name] = found_s
                    if self.use.last_use(flow.number) is not None:
                        sizes[name] = _stored_bytes(flow)
        spare_bytes = max_bytes * _SMALL_FLOWS_SHARE
        for name in sorted(sizes, key=lambda name: (sizes[name], idle[name])):
            if (spare_bytes := spare_bytes - sizes[name]) >= 0:
                del idle[name]
        for name in sorted(idle, key=lambda name: -idle[name]):
            with self._compactor.flow(name) as flow:
                self._evict_if_idle(flow, idle_s)
            yield True

    def _evict_if_idle(self, flow: OpenFlow, idle_s: float) -> None:
        database = self.host.database
        with database.lock:
            if self._is_open(flow) or not is_acknowledged(flow, self.host.fleet):
                return
        # No erasure reaches an evicted flow, so the indexes are cleared first, which needs the lock free.
        self.host.listener.clear_indexes()
        with ExitStack() as until_committed, database.write():
            self.host.refresh(flow)
            unopened = until_committed.enter_context(self.use.unless_open(flow.number))
            if not (unopened and is_acknowledged(flow, self.host.fleet) and self._idle_s(flow) >= idle_s):
                return
            evict_flow(self.host, flow)
        self.evicted_flows.append(flow.name)
        finish_evictions(self.host)

    def _is_open(self, flow: OpenFlow) -> bool:
        with self.use.unless_open(flow.number) as unopened:
            return not unopened

    def _is_in_use(self, flow: OpenFlow, idle_s: float) -> bool:
        if self._is_open(flow):
            self.use.note_use(flow.number, self.now_s)  # a program that loses power cannot note it
            return True
        used_s = self.use.last_use(flow.number)
        return used_s is not None and abs(self.now_s - used_s) < idle_s

    def _idle_s(self, flow: OpenFlow) -> float:
        """Since it last changed, or a program last had it open. A clock may have been years ahead."""
        times_s = [*(flow.header(tip).time_ms / 1000 for tip in flow.tips()), self.use.last_use(flow.number)]
        return min((abs(self.now_s - time_s) for time_s in times_s if time_s is not None), default=0)


def _stored_bytes(flow: OpenFlow, up_to: Held = Held.SENT) -> int:
    """With the chunks `up_to` that state. Roughly, with 100 bytes for a node's id, signature and entries in indexes."""
    database, lines = flow.database, flow.held(flow.graph.unseen(flow.tips()))
    sql = "SELECT total(length(header) + length(body)) FROM nodes WHERE position BETWEEN ? AND ?"
    total = 100 * size(lines) + sum(database.value(sql, *line) for line in lines.values())
    total += database.value("SELECT total(length(data)) FROM packs WHERE flow = ?", flow.number)
    sql = "SELECT total(length(data)) FROM chunks JOIN chunk_data USING (number) WHERE chunks.flow = ? AND state <= ?"
    return int(total + database.value(sql, flow.number, int(up_to)))


def _present_chunks(flow: OpenFlow, cell: Cell) -> Iterator[bytes]:
    """Of what is assigned, and of the last item of each list. Earlier items are a log, which must not pin the disk."""
    values = [write.value for write in cell.writes]
    if cell.items and (length := cell.items.length):
        values += (value for page in cell.items.values(flow, length - 1, length) for value in page)
    for value in values:
        if value and is_reference(value):
            yield from read_reference(value).chunks
    for child in cell.children.values():
        yield from _present_chunks(flow, child)
