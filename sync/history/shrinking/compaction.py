"""Giving disk back while keeping everything: packing history, joining heads, and dropping what nothing uses.

Each step is a small transaction of its own, so writers get their turns and a crash loses nothing. No step changes what
any state reads as.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ....proto.errors import Corrupted, DiskFull, Evicted, NotAllowed, UnknownFlow, UpgradeRequired
from ....proto.nodes import NodeKind, SealedNode
from ....proto.parcels import body_bytes
from ...document.reading import conflicts
from ...graph.ancestry import Heads, size
from ...storage.chunks import Held, Incomplete
from ...storage.nodes import PACK_BYTES, PACK_NODES
from ...storage.relayed import is_relayed
from ...storage.sync_state import shared_tips
from ..authoring import Author, Draft, Outdated
from ..host import Host
from ..open_flow import OpenFlow
from ..values import IfAbsent, Values
from ..verification import Progress, acknowledged_tips
from .eviction import finish_evictions

log = logging.getLogger("flowstate.compact")

_LEAST_PACK_NODES = 4
_QUICK_REPLAY_NODES = 512
"""A flow with at most this many nodes replays quickly, and needs no state cache."""


@dataclass
class Compactor:
    host: Host
    may_write: Callable[[str], bool]
    joined: int = 0
    packed_nodes: int = 0
    skipped: set[str] = field(default_factory=set)

    @contextmanager
    def flow(self, name: str) -> Iterator[OpenFlow]:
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
            with self.flow(name) as flow:
                self._pack(flow, _LEAST_PACK_NODES if thorough else PACK_NODES)
                if thorough:
                    with database.write(durable=False):
                        self.host.refresh(flow)
                        database.skip_zeroing()
                        flow.chunks.drop_unused()
                        if not flow.trims and size(flow.graph.unseen(flow.tips())) <= _QUICK_REPLAY_NODES:
                            flow.state_cache.delete_all()
                            flow.forget()
            if progress:
                progress(done, len(names))

    def join(self) -> None:
        """After evicting, since a flow with a new node is neither idle nor acknowledged."""
        for name in self.host.store.names():
            with self.flow(name) as flow:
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


def is_acknowledged(flow: OpenFlow, fleet: bytes | None) -> bool:
    if flow.evicted or flow.chunks.listed(Held.UNSENT, 0, 1):
        return False
    # The receipt is the aggregator's signed word. Since then, it may have been found to have lost something.
    confirmed = sorted(flow.tips().values()) == acknowledged_tips(flow, fleet)
    return confirmed and not flow.graph.unseen(flow.tips(), shared_tips(flow))


def _has_conflicts(flow: OpenFlow, heads: Heads) -> bool:
    return flow.with_state(heads, lambda root: any(conflicts(root, Values(flow, IfAbsent.COLLECT))))
