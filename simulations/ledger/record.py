"""A record of a run, kept outside the library: which writes returned, and which nodes each disk has committed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ...proto.nodes import Header
from ..observing import Chunk, Nodes
from ..scheduler import Scheduler
from ..violations import AUTHENTICITY, CAUSALITY, ONLY_COPY
from .deletions import Deletions
from .erasures import Erasures
from .holdings import Holdings
from .restores import Restores
from .revocations import Revocations

CLOUD = "cloud"


class Write(NamedTuple):
    device: str
    flow: str
    time_s: float


class Ledger(Holdings):
    def __init__(self, scheduler: Scheduler, faults: Counter[str], note: Callable[[str, str], None]) -> None:
        super().__init__(scheduler)
        self.faults = faults
        self.writes: dict[bytes, Write] = {}
        self.never_uploaded: defaultdict[str, defaultdict[str, set[bytes]]] = defaultdict(lambda: defaultdict(set))
        """What a device holds that no aggregator has ever committed, by device and by flow."""
        self.authored: defaultdict[str, list[bytes]] = defaultdict(list)
        """The nodes that first appeared on each machine, in order."""
        self._destroyed: set[bytes] = set()
        self.wiped: defaultdict[str, set[bytes]] = defaultdict(set)
        """What a restore or an eviction took from each machine, whether or not another had a copy."""
        self.wiped_chunks: set[Chunk] = set()
        self.revocations, self.deletions = Revocations(self), Deletions(self, CLOUD)
        self.erasures, self.restores = Erasures(self, self.revocations), Restores(self, self.revocations, CLOUD)
        self.note = note
        """Puts an event on a machine's timeline."""
        self.backlog: dict[str, list[tuple[float, int]]] = {}
        """How many nodes each device holds that the aggregator lacks, and under "cloud" how many it lacks in all."""
        self.upload_delays_s: list[float] = []
        self.readings: dict[tuple[str, object, str], dict[Any, tuple[str, object]]] = {}
        """By flow, erasures in force and state id: for each key, who read it first, and what as."""
        self.arrivals = 0
        self.last_arrival_s = self.converged_after_s = 0.0
        self._scheduler = scheduler
        self._uploaded: set[bytes] = set()
        self._waiting: defaultdict[str, set[bytes]] = defaultdict(set)
        self._disturbed_s = 0.0

    def returned(self, device: str, flow: str, node: bytes) -> None:
        self.writes.setdefault(node, Write(device, flow, self._scheduler.now))

    def repaired(self) -> None:
        self._disturbed_s = self._scheduler.now

    def committed(self, machine: str, nodes: list[tuple[bytes, bytes]]) -> None:
        """One transaction has added these ids and headers."""
        now, held = self._scheduler.now, self.held[machine]
        self.deletions.arriving(machine, {node for node, _ in nodes})
        for node, data in nodes:
            if node in self.headers:
                self.arrivals += 1
                if machine != CLOUD and node not in self._uploaded:
                    self.faults["node passed between peers"] += 1
                self.last_arrival_s, self.converged_after_s = now, now - self._disturbed_s
            else:
                self.headers[node] = Header.decode(data)
                self.authored[machine].append(node)
                self._disturbed_s = now
                if self.headers[node].author != self.keys.get(machine):
                    self.violate(AUTHENTICITY, f"{machine} took node {node.hex()[:12]}, which its author never wrote")
            held[self.headers[node].flow].add(node)
        for node, _ in nodes:
            if not held[self.headers[node].flow].issuperset(self.headers[node].parents):
                self.violate(CAUSALITY, f"{machine} committed node {node.hex()[:12]} without a parent of it")
        ids = [node for node, _ in nodes]
        if machine == CLOUD:
            self._note_uploads(ids)
        else:
            self._note_waiting(machine, ids)

    def new_among(self, machine: str, added: list[tuple[bytes, bytes]], now: Nodes | None) -> list[tuple[bytes, bytes]]:
        """Packing and a new base store nodes again, and a base brings nodes without storing them."""
        if now is None:
            return added
        based = self.with_ancestors(now.based & self.headers.keys())
        listed = {node: self.headers[node].encode() for node in sorted(based)} | dict(added)
        held = self.nodes_of(machine)
        return [(node, header) for node, header in listed.items() if node not in held]

    def rearranged(self, machine: str, now: Nodes) -> None:
        """The machine has itself deleted nodes, changed a base, or kept late work."""
        if now.based - self.headers.keys():
            self.violate(AUTHENTICITY, f"{machine} has a base with a node that nobody wrote")
        before, left = self.trimmed[machine], self._note_contents(machine, now)
        if new := self.trimmed[machine] - before:
            self.faults["history trimmed by retention" if machine == CLOUD else "history replaced by a base"] += 1
            if unsafe := new - self._uploaded:
                self.violate(ONLY_COPY, f"{machine} trimmed node {min(unsafe).hex()[:12]}, which no aggregator had")
        if left & before - self.trimmed[machine]:
            self.faults["trimmed history loaded again"] += 1
        if gone := self.nodes_of(machine) - left:
            if unsafe := (gone if machine == CLOUD else gone - self._uploaded) - self.deletions.excused(machine, gone):
                self.violate(ONLY_COPY, f"{machine} dropped node {min(unsafe).hex()[:12]}, which no aggregator had")
            self._hold(machine, left)
            self._waiting[machine] -= gone
            for unsent in self.never_uploaded[machine].values():
                unsent -= gone
            self._note_backlog(machine)

    def _note_contents(self, machine: str, now: Nodes) -> set[bytes]:
        self.trimmed[machine] = self.with_ancestors(now.based & self.headers.keys())
        if machine == CLOUD:
            self.faults.update(["late node kept"] * len(now.late - self.late))
            self.late = now.late
            self._uploaded |= now.late
            for unsent in (unsent for flows in self.never_uploaded.values() for unsent in flows.values()):
                unsent -= now.late
        return now.stored | self.trimmed[machine]

    def _hold(self, machine: str, nodes: set[bytes]) -> None:
        gone = self.nodes_of(machine) - nodes
        held = self.held[machine] = defaultdict(set)
        for node in nodes:
            held[self.headers[node].flow].add(node)
        self.wiped[machine] |= gone
        self._destroyed |= gone.difference(*map(self.nodes_of, list(self.held)))

    def replaced(self, machine: str, nodes: Nodes, lost_chunks: set[Chunk]) -> None:
        """The machine's disk was exchanged for one that holds these nodes."""
        self._hold(machine, self._note_contents(machine, nodes))
        self.wiped_chunks |= lost_chunks
        self.repaired()
        for device in [name for name in self.held if name != CLOUD] if machine == CLOUD else [machine]:
            self._waiting[device], self.never_uploaded[device] = set(), defaultdict(set)
            self._note_waiting(device, list(self.nodes_of(device)))
        self._waiting[CLOUD] = set().union(*(nodes for name, nodes in self._waiting.items() if name != CLOUD))
        self._note_backlog(CLOUD)

    def destroyed_writes(self) -> set[bytes]:
        """A backup, or a message still on its way, can bring one back."""
        return (self._destroyed & self.writes.keys()).difference(*map(self.nodes_of, list(self.held)))

    def _note_waiting(self, device: str, nodes: list[bytes]) -> None:
        for node in nodes:
            flow = self.headers[node].flow
            if node not in self.held[CLOUD][flow]:
                self._waiting[device].add(node)
                self._waiting[CLOUD].add(node)
            if node not in self._uploaded:
                self.never_uploaded[device][flow].add(node)
        self._note_backlog(device)
        self._note_backlog(CLOUD)

    def _note_uploads(self, nodes: list[bytes]) -> None:
        for node in nodes:
            if node not in self._uploaded and node in self.writes:
                self.upload_delays_s.append(self._scheduler.now - self.writes[node].time_s)
        self._uploaded.update(nodes)
        for device, waiting in self._waiting.items():
            if not waiting.isdisjoint(nodes):
                waiting.difference_update(nodes)
                for unsent in self.never_uploaded[device].values():
                    unsent.difference_update(nodes)
                self._note_backlog(device)

    def _note_backlog(self, device: str) -> None:
        series, size = self.backlog.setdefault(device, []), len(self._waiting[device])
        if size != (series[-1][1] if series else 0):
            series.append((self._scheduler.now, size))
