"""Giving disk back: packing history, and evicting what the aggregator has confirmed.

Each step is a small transaction of its own, so writers get their turns and a crash loses nothing. No step changes what
any state reads as.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ...proto.errors import Corrupted, Evicted, NotAllowed, UpgradeRequired
from ...proto.nodes import NodeKind, SealedNode
from ...proto.parcels import body_bytes
from ...proto.records import is_reference, read_reference
from ..document.cells import Cell
from ..flow.state import State
from ..graph.ancestry import size
from ..protocol.peer_state import shared_tips
from ..storage.chunks import Held
from ..storage.flow_log import FlowStore
from ..storage.nodes import PACK_BYTES, PACK_NODES
from ..storage.relayed import is_relayed
from ..storage.store import Store
from .authoring import Author, Draft, Outdated
from .eviction import evict_flow
from .verification import Progress, acknowledged_tips

log = logging.getLogger("flowstate.compact")

_LEAST_PACK_NODES = 4
_QUICK_REPLAY_NODES = 512
"""A flow of no more needs no snapshots."""
_CHUNKS_AT_ONCE = 32


@dataclass
class Compactor:
    store: Store
    author: Author
    may_write: Callable[[str], bool]
    is_open: Callable[[FlowStore], bool]
    now_s: float
    joined: int = 0
    packed_nodes: int = 0
    evicted_chunks: int = 0
    evicted_flows: list[str] = field(default_factory=list)
    skipped: set[str] = field(default_factory=set)

    @contextmanager
    def _flow(self, name: str) -> Iterator[FlowStore]:
        """One flow that is damaged, or too new, must not keep the others from shrinking."""
        flow = self.store.ensure(name)
        try:
            yield flow
        except (Corrupted, UpgradeRequired) as error:
            log.warning("flow %r is left as it is: %s", name, error)
            self.skipped.add(name)

    def drop_orphans(self, last_number: int) -> None:
        """Old chunks whose node never came, as when a process died while it stored an array."""
        sql = "SELECT name, chunks.id FROM chunks JOIN flows ON flows.id = flow WHERE uses < 1 AND number <= ?"
        with self.store.database.write(durable=False):
            for name, chunk in self.store.database.rows(sql, last_number):
                self.store.ensure(name).chunks.drop_unused([chunk])

    def tidy(self, thorough: bool, progress: Progress | None) -> None:
        """What costs nothing later. Only if `thorough` does it make small packs, or disturb transfers."""
        names, database = self.store.names(), self.store.database
        for done, name in enumerate(names, 1):
            with self._flow(name) as flow:
                self._pack(flow, _LEAST_PACK_NODES if thorough else PACK_NODES)
                if thorough:
                    with database.write(durable=False):
                        self.store.refresh(flow)
                        flow.chunks.drop_unused()
                        if size(flow.graph.unseen(flow.tips())) <= _QUICK_REPLAY_NODES:
                            flow.snapshots.delete_all()
                            flow.forget()
            if progress:
                progress(done, len(names))

    def evict(self, max_bytes: int, idle_s: float) -> None:
        """Until the database fits: old snapshots, tensors of the past, idle flows, and then tensors of the present."""

        def fits() -> bool:
            return self.store.database.used_bytes() <= max_bytes

        if not fits():
            self._thin_snapshots()
        for step in (self._past_chunks(), self._idle_flows(idle_s), self._chunks(set())):
            while not fits() and next(step, False):
                pass

    def join(self) -> None:
        """After evicting, since a flow with a new node is neither idle nor acknowledged."""
        for name in self.store.names():
            with self._flow(name) as flow:
                if not is_relayed(self.store.database, name):
                    self._join(flow)

    def _join(self, flow: FlowStore) -> None:
        with suppress(Evicted, NotAllowed, Outdated), self.store.database.lock:
            self.store.refresh(flow)
            for branch in flow.branches() if self.may_write(flow.name) and not flow.evicted else ():
                heads = flow.heads(branch)
                # If everyone joined everyone's joins, a fleet would never fall silent.
                if len(heads) > 1 and any(flow.header(head).kind != NodeKind.JOIN for head in heads):
                    settled = flow.graph.includes(shared_tips(flow), heads) or self.store.fleet is None
                    if settled and not State(self.store, flow, heads)._conflicts(fetch=False):
                        self.author.write(flow, branch, heads, Draft(NodeKind.JOIN))
                        self.joined += 1

    def _pack(self, flow: FlowStore, least_nodes: int) -> None:
        database = self.store.database
        with database.lock:
            self.store.refresh(flow)
            revision, spans = flow.revision, sorted(flow.graph.unseen(flow.tips()).values())[::-1]
        while spans:
            with database.write(durable=False):
                self.store.refresh(flow)
                if flow.revision != revision:
                    return
                nodes, full = self._next_pack(flow, spans)
                if full or len(nodes) >= least_nodes:
                    flow.nodes.pack(nodes)
                    self.packed_nodes += len(nodes)

    @staticmethod
    def _next_pack(flow: FlowStore, spans: list[tuple[int, int]]) -> tuple[dict[int, SealedNode], bool]:
        nodes, size_bytes = {}, 0
        while spans:
            for position, node in flow.nodes.warm(*spans[-1]):
                nodes[position] = node
                size_bytes += body_bytes(node.body)
                if len(nodes) >= PACK_NODES or size_bytes >= PACK_BYTES:
                    return nodes, True
            spans.pop()
        return nodes, False

    def _thin_snapshots(self) -> None:
        with self.store.database.write(durable=False):
            self.store.database.run(
                """DELETE FROM snapshots WHERE generation <
                   (SELECT max(generation) FROM snapshots AS others WHERE others.flow = snapshots.flow)"""
            )

    def _past_chunks(self) -> Iterator[bool]:
        present: set[bytes] = set()
        sql = "SELECT name FROM flows WHERE id IN (SELECT DISTINCT flow FROM chunks WHERE state = ?)"
        for (name,) in self.store.database.rows(sql, int(Held.SENT)):
            with self._flow(name) as flow, self.store.database.lock:
                for branch in flow.branches():
                    present.update(_assigned_chunks(flow.engine.root(flow.heads(branch))))
        yield from self._chunks(present)

    def _chunks(self, spared: set[bytes]) -> Iterator[bool]:
        """The oldest first."""
        database = self.store.database
        sql = """SELECT number, name, chunks.id FROM chunks JOIN flows ON flows.id = flow
                 WHERE +state = ? AND number > ? ORDER BY number LIMIT ?"""
        after = 0
        while rows := database.rows(sql, int(Held.SENT), after, _CHUNKS_AT_ONCE):
            after = rows[-1][0]
            with database.write(durable=False):
                reading = {chunk for read in list(self.store.being_read.values()) for some in read for chunk in some}
                for number, name, chunk in rows:
                    if chunk not in spared and chunk not in reading:
                        self.evicted_chunks += self.store.ensure(name).chunks.evict(number)
            yield True

    def _idle_flows(self, idle_s: float) -> Iterator[bool]:
        """The longest idle first."""
        database, idle = self.store.database, []
        for name in self.store.names():
            with self._flow(name) as flow, database.lock:
                ages_s = [self.now_s - flow.header(tip).time_ms / 1000 for tip in flow.tips()]
                if ages_s and all(abs(age_s) >= idle_s for age_s in ages_s):  # a writer's clock may be years ahead
                    idle.append((-min(ages_s), name))
        for _, name in sorted(idle):
            with self._flow(name) as flow:
                with database.lock:
                    if not self._may_evict(flow):
                        continue
                # No erasure reaches an evicted flow, so its words must go first. This cannot be done under the lock.
                self.store.clear_indexes()
                with database.write():
                    if self._may_evict(flow):
                        evict_flow(self.store, flow)
                        self.evicted_flows.append(name)
            yield True

    def _may_evict(self, flow: FlowStore) -> bool:
        if self.is_open(flow) or not self.store.database.is_alone():
            return False
        if flow.evicted or flow.chunks.listed(Held.UNSENT, 0, 1):
            return False
        # The receipt is the aggregator's signed word. Since then, it may have been found to have lost something.
        confirmed = sorted(flow.tips().values()) == acknowledged_tips(flow, self.store.fleet)
        return confirmed and not flow.graph.unseen(flow.tips(), shared_tips(flow))


def _assigned_chunks(cell: Cell) -> Iterator[bytes]:
    for write in cell.writes:
        if write.value and is_reference(write.value):
            yield from read_reference(write.value).chunks
    for child in cell.children.values():
        yield from _assigned_chunks(child)
