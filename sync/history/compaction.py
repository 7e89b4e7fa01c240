"""Giving disk back: packing history, and evicting what the aggregator has confirmed.

Each step is a small transaction of its own, so writers get their turns and a crash loses nothing. No step changes what
any state reads as.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from ...proto.errors import Corrupted, DiskFull, Evicted, NotAllowed, UnknownFlow, UpgradeRequired
from ...proto.nodes import NodeKind, SealedNode
from ...proto.parcels import body_bytes
from ...proto.records import is_reference, read_reference
from ..document.cells import Cell
from ..document.reading import conflicts
from ..graph.ancestry import Heads, size
from ..storage.chunks import Held, Incomplete, last_chunk_number
from ..storage.flow_use import FlowUse
from ..storage.nodes import PACK_BYTES, PACK_NODES
from ..storage.relayed import is_relayed, relayed_names
from ..storage.sync_state import shared_tips
from .authoring import Author, Draft, Outdated
from .eviction import evict_flow, finish_evictions
from .host import Host
from .open_flow import OpenFlow
from .values import IfAbsent, Values
from .verification import Progress, acknowledged_tips

log = logging.getLogger("flowstate.compact")

_LEAST_PACK_NODES = 4
_QUICK_REPLAY_NODES = 512
"""A flow with at most this many nodes replays quickly, and needs no state cache."""
_CHUNKS_AT_ONCE = 32
_SMALL_FLOWS_SHARE = 0.1
"""Of the limit, for the smallest flows that a program has ever opened. Evicting a device's settings gains nothing."""


@dataclass
class Compactor:
    host: Host
    may_write: Callable[[str], bool]
    use: FlowUse
    now_s: float
    joined: int = 0
    packed_nodes: int = 0
    evicted_chunks: int = 0
    evicted_flows: list[str] = field(default_factory=list)
    skipped: set[str] = field(default_factory=set)

    @contextmanager
    def _flow(self, name: str) -> Iterator[OpenFlow]:
        """One flow that is damaged, too new or just dropped must not keep the others from shrinking."""
        flow = self.host.find(name) or OpenFlow(self.host.database, 0, name)
        try:
            yield flow
        except (Corrupted, Incomplete, UpgradeRequired, UnknownFlow) as error:
            if self.host.find(name) is None:
                return
            log.warning("flow %r is left as it is: %s", name, error)
            self.skipped.add(name)
        except DiskFull as error:  # the next flow may need less room, and makes some
            log.info("flow %r is left for later: %s", name, error)

    def drop_orphans(self, last_number: int) -> None:
        """Old chunks whose node never came, as when a process died while it stored an array."""
        sql = "SELECT name, chunks.id FROM chunks JOIN flows ON flows.id = flow WHERE uses < 1 AND number <= ?"
        with self.host.database.write(durable=False):
            self.host.database.skip_zeroing()
            for name, chunk in self.host.database.rows(sql, last_number):
                self.host.ensure(name).chunks.drop_unused([chunk])

    def tidy(self, thorough: bool, progress: Progress | None) -> None:
        """Free what never has to be fetched again. Only if `thorough` does it make small packs or disturb transfers."""
        names, database = self.host.store.names(), self.host.database
        finish_evictions(self.host)
        for done, name in enumerate(names, 1):
            with self._flow(name) as flow:
                self._pack(flow, _LEAST_PACK_NODES if thorough else PACK_NODES)
                if thorough:
                    with database.write(durable=False):
                        self.host.refresh(flow)
                        database.skip_zeroing()
                        flow.chunks.drop_unused()
                        if size(flow.graph.unseen(flow.tips())) <= _QUICK_REPLAY_NODES:
                            flow.state_cache.delete_all()
                            flow.forget()
            if progress:
                progress(done, len(names))

    def evict(self, max_bytes: int, idle_s: float) -> None:
        """Until the database fits: old cached states, past tensors, idle flows, then the other tensors not in use."""
        if not self._fits(max_bytes):
            self._thin_state_cache()
        self._until_it_fits(
            max_bytes,
            self._chunks(lambda flow: True),
            self._idle_flows(max_bytes, idle_s),
            self._chunks(lambda flow: self._is_in_use(flow, idle_s)),
        )

    def evict_to_write(self, max_bytes: int) -> None:
        """For a disk on which writes are about to fail: any flow with no handle, and then any tensor."""
        self._until_it_fits(max_bytes, self._idle_flows(max_bytes, 0), self._chunks(lambda flow: False))

    def kept(self, idle_s: float) -> tuple[tuple[str, ...], ...]:
        """The flows that could not be evicted: those unacknowledged, those open, and those used or changed lately."""
        unacknowledged, opened, recent = list[str](), list[str](), list[str]()
        for name in self.host.store.names():
            with self._flow(name) as flow, self.host.database.lock:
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

    def join(self) -> None:
        """After evicting, since a flow with a new node is neither idle nor acknowledged."""
        for name in self.host.store.names():
            with self._flow(name) as flow:
                if not is_relayed(self.host.database, name):
                    self._join(flow)

    def _join(self, flow: OpenFlow) -> None:
        with suppress(Evicted, NotAllowed, Outdated), self.host.database.lock:
            self.host.refresh(flow)
            for branch in flow.branches() if self.may_write(flow.name) and not flow.evicted else ():
                heads = flow.heads(branch)
                # If everyone joined everyone's joins, a fleet would never fall silent.
                if len(heads) > 1 and any(flow.header(head).kind != NodeKind.JOIN for head in heads):
                    settled = flow.graph.includes(shared_tips(flow), heads) or self.host.fleet is None
                    if settled and not _has_conflicts(flow, heads):
                        Author(self.host).write(flow, branch, heads, Draft(NodeKind.JOIN))
                        self.joined += 1

    def _pack(self, flow: OpenFlow, least_nodes: int) -> None:
        database = self.host.database
        with database.lock:
            self.host.refresh(flow)
            revision, spans = flow.revision, sorted(flow.graph.unseen(flow.tips()).values())[::-1]
        while spans:
            with database.write(durable=False):
                self.host.refresh(flow)
                if flow.revision != revision:
                    return
                nodes, full = self._next_pack(flow, spans, min(database.rows_at_once() or PACK_NODES, PACK_NODES))
                if full or len(nodes) >= least_nodes:
                    flow.nodes.pack(nodes)
                    self.packed_nodes += len(nodes)

    @staticmethod
    def _next_pack(flow: OpenFlow, spans: list[tuple[int, int]], most: int) -> tuple[dict[int, SealedNode], bool]:
        nodes, size_bytes = {}, 0
        while spans:
            for position, node in flow.nodes.warm(*spans[-1]):
                nodes[position] = node
                size_bytes += body_bytes(node.body)
                if len(nodes) >= most or size_bytes >= PACK_BYTES:
                    return nodes, True
            spans.pop()
        return nodes, False

    def _thin_state_cache(self) -> None:
        with suppress(DiskFull), self.host.database.write(durable=False):
            self.host.database.skip_zeroing()
            self.host.database.run(
                """DELETE FROM snapshots WHERE generation <
                   (SELECT max(generation) FROM snapshots AS others WHERE others.flow = snapshots.flow)"""
            )

    def _chunks(self, keeps_present: Callable[[OpenFlow], bool]) -> Iterator[bool]:
        """The oldest first, but for those in the present state of some flows."""
        database, spared = self.host.database, set[bytes]()
        after, last = 0, last_chunk_number(database)  # a later one may be in a present state that was not looked at
        sql = "SELECT name FROM flows WHERE id IN (SELECT DISTINCT flow FROM chunks WHERE state IN (?, ?, ?))"
        for (name,) in database.rows(sql, int(Held.SENT), int(Held.UNSENT), int(Held.WANTED)):
            with self._flow(name) as flow, database.lock:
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
            with self._flow(name) as flow, database.lock:
                if flow.tips() and name not in relayed and (found_s := self._idle_s(flow)) >= idle_s:
                    idle[name] = found_s
                    if self.use.last_use(flow.number) is not None:
                        sizes[name] = _stored_bytes(flow)
        spare_bytes = max_bytes * _SMALL_FLOWS_SHARE
        for name in sorted(sizes, key=lambda name: (sizes[name], idle[name])):
            if (spare_bytes := spare_bytes - sizes[name]) >= 0:
                del idle[name]
        for name in sorted(idle, key=lambda name: -idle[name]):
            with self._flow(name) as flow:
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


def is_acknowledged(flow: OpenFlow, fleet: bytes | None) -> bool:
    if flow.evicted or flow.chunks.listed(Held.UNSENT, 0, 1):
        return False
    # The receipt is the aggregator's signed word. Since then, it may have been found to have lost something.
    confirmed = sorted(flow.tips().values()) == acknowledged_tips(flow, fleet)
    return confirmed and not flow.graph.unseen(flow.tips(), shared_tips(flow))


def _stored_bytes(flow: OpenFlow) -> int:
    """Roughly, with 100 bytes for a node's id, signature and entries in indexes."""
    database, lines = flow.database, flow.graph.unseen(flow.tips())
    sql = "SELECT total(length(header) + length(body)) FROM nodes WHERE position BETWEEN ? AND ?"
    total = 100 * size(lines) + sum(database.value(sql, *line) for line in lines.values())
    total += database.value("SELECT total(length(data)) FROM packs WHERE flow = ?", flow.number)
    sql = "SELECT total(length(data)) FROM chunks JOIN chunk_data USING (number) WHERE chunks.flow = ?"
    return int(total + database.value(sql, flow.number))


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


def _has_conflicts(flow: OpenFlow, heads: Heads) -> bool:
    return flow.with_state(heads, lambda root: any(conflicts(root, Values(flow, IfAbsent.COLLECT))))
