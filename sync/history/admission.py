"""Accepting parcels, the same from the aggregator, a device or a bundle.

A node is committed only with a signature that covers it, a certificate that allows it, its parents, the warrants for
whatever it leaves out, and all its chunks but the bulk ones.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from ...proto.errors import (
    Corrupted,
    FlowStateError,
    ForgedMessage,
    MalformedMessage,
    NotAllowed,
    PeerError,
    UnknownFlow,
)
from ...proto.identity import Certificate, read_certificate
from ...proto.limits import MAX_WANTS
from ...proto.names import FLEET_FLOW
from ...proto.nodes import NodeKind, SealedNode
from ...proto.parcels import Parcel, Want
from ...proto.records import Body
from ..graph.ancestry import top_generation
from ..storage.chunks import Trimmed
from ..storage.database import Database
from ..storage.flow_log import chunks_of
from ..storage.folder.room import Purpose
from ..storage.heads import Eviction
from ..storage.relayed import is_relayed
from .erasing.erasure import Eraser, apply_revocations
from .host import Host
from .lines import Line, joined
from .open_flow import OpenFlow
from .shrinking.eviction import delete_leftovers
from .shrinking.removal import deleted_error, kept_error

_ERASE = NodeKind.ERASE


@dataclass
class Arrival:
    """A parcel, and what came of it."""

    flow: str
    parcel: Parcel
    ends: list[bytes] = field(default_factory=list)
    """The id of the last node of each run that is now held. Those are the parcel's first runs."""
    new_nodes: int = 0
    wants: list[Want] = field(default_factory=list)
    error: FlowStateError | None = None


def accept(
    host: Host,
    fleet: bytes,
    sender: bytes,
    arrivals: Sequence[Arrival],
    wanted: Callable[[str], bool] = lambda flow: True,
) -> None:
    """Commit what is sound. Signatures are checked outside the lock, so local writes go on meanwhile.

    `wanted` is asked in the transaction, since another process may drop a flow at any time.
    The caller then runs `store.cleanup.finish`.
    """
    database = host.database
    if with_pieces := [arrival for arrival in arrivals if arrival.parcel.pieces]:
        with database.write(flows=[arrival.flow for arrival in with_pieces]):
            for arrival in with_pieces:
                _spend(database, arrival)
                if flow := _destination(host, arrival, wanted):
                    _take_pieces(flow, sender, arrival)
    admissions = [_Admission(host, fleet, sender, one) for one in arrivals if one.parcel.runs and not one.error]
    ready = [admission for admission in admissions if admission.lines]
    _commit(database, ready, wanted)
    if host.listener.folds_arrivals and not database.is_writing():
        for admission in ready:
            admission.fold()
    asking = [(host.find(arrival.flow), arrival.wants) for arrival in arrivals if arrival.wants]
    for flow, wants in asking:
        if flow and flow.revision:
            with database.write(durable=False, flows=[flow.name]):
                for want in wants:
                    flow.chunks.expect(sender, want.chunk)


def _destination(host: Host, arrival: Arrival, wanted: Callable[[str], bool]) -> OpenFlow | None:
    """None if nothing may be stored, not even the name."""
    name, runs = arrival.flow, arrival.parcel.runs
    if (flow := host.find(name)) and flow.deleted:
        arrival.error = kept_error(name)
    elif flow is None and not wanted(name):
        arrival.error = UnknownFlow(f"this device no longer follows the flow {name!r}")
    elif flow or not runs or not runs[0].parents:  # otherwise their past is missing, which the reply tells the sender
        return flow or host.ensure(name)
    return None


def _spend(database: Database, arrival: Arrival) -> None:
    """Revocations are upkeep: until they have arrived, nothing can be sent."""
    if arrival.flow != FLEET_FLOW:
        database.spend_on(Purpose.RECEIVED)


def _commit(database: Database, ready: list[_Admission], wanted: Callable[[str], bool]) -> None:
    nested = database.is_writing()
    while ready:
        current = ready[0]
        try:
            with database.write(flows=[admission.arrival.flow for admission in ready]):
                for current in ready:
                    _spend(database, current.arrival)
                    current.commit(wanted)
            return
        except (Corrupted, Trimmed) as error:  # one flow must not hold up the others
            if nested:
                raise
            for admission in ready:
                admission.arrival.ends, admission.arrival.new_nodes = [], 0
            current.arrival.error = error
            ready.remove(current)


def _take_pieces(flow: OpenFlow, sender: bytes, arrival: Arrival) -> None:
    try:
        for piece in arrival.parcel.pieces:
            # After an erasure, a late or repeated message must not put a chunk back. A new node may still take it.
            if flow.revision and not flow.chunks.is_expected(sender, piece.chunk):
                continue
            held = flow.chunks.receive(sender, piece)
            if held is not None and len(arrival.wants) < MAX_WANTS:
                arrival.wants.append(Want(piece.chunk, held))
    except PeerError as error:
        arrival.error = error


class _Admission:
    def __init__(self, host: Host, fleet: bytes, sender: bytes, arrival: Arrival) -> None:
        self._host, self._fleet, self._sender, self.arrival = host, fleet, sender, arrival
        self._authors: dict[bytes, Certificate] = {}
        self._has_fleets = False
        self.lines: list[Line] = []
        self._added: dict[int, SealedNode] = {}
        try:
            self._flow = host.find(arrival.flow)
            self._offered = [read_certificate(fleet, sealed) for sealed in arrival.parcel.certificates]
            complete = True
            for run in arrival.parcel.runs:
                # The runs after an incomplete one are still looked at, so that their bodies are asked for at once.
                with host.database.lock:  # a local write that is under way ends first, and need not share the GIL
                    self._admit(run.author)
                complete &= self._has([one for step in run.steps if isinstance(step.body, list) for one in step.body])
                if complete:
                    self.lines.append(Line.of(arrival.flow, run, self._join))
            if self._flow is None and arrival.parcel.runs[0].parents:
                arrival.wants.clear()  # the flow may have been deleted, and then its chunks must not come
        except (PeerError, NotAllowed, Corrupted) as error:
            arrival.error = error

    def _join(self, chunks: list[bytes]) -> bytes:
        return self._flow.chunks.join(chunks) if self._flow else b""

    def _admit(self, author: bytes) -> None:
        self._has_fleets |= author == self._fleet
        if author != self._fleet and author not in self._authors:
            known = [one for one in self._offered if one.key == author] or self._host.store.certificates(
                self._fleet, author
            )
            if not known:
                raise ForgedMessage(f"the author {author.hex()[:12]} of a node is not a member of the fleet")
            allowed = next((one for one in known if one.may_write(self.arrival.flow)), None)
            if allowed is None:
                raise NotAllowed(f"{known[0].name!r} may not write to the flow {self.arrival.flow!r}")
            self._authors[author] = allowed

    def _has(self, chunks: Iterable[bytes]) -> bool:
        flow, wants, complete = self._flow, self.arrival.wants, True
        for chunk in dict.fromkeys(chunks):
            if flow is None or not flow.chunks.has(chunk):
                complete = False
                if len(wants) >= MAX_WANTS:
                    break
                if all(want.chunk != chunk for want in wants):
                    wants.append(Want(chunk, len(flow.chunks.partial(self._sender, chunk)) if flow else 0))
        return complete

    def commit(self, wanted: Callable[[str], bool]) -> None:
        host, arrival = self._host, self.arrival
        host.refresh()  # the flow may have been deleted while the signatures were checked
        if host.listener.applies_deletions and any(host.trust.is_deleted(line.nodes[0].id) for line in self.lines):
            arrival.error = deleted_error(arrival.flow)
            return
        if (flow := _destination(host, arrival, wanted)) is None:
            return
        self._flow = flow
        host.refresh(flow)
        self._added, self._revision = {}, flow.revision
        if flow.evicted:
            delete_leftovers(host, flow, None)
        for certificate in self._authors.values():
            host.store.add_certificate(certificate)
        self._eraser, self._doubtful = Eraser(host, flow), False
        self._erase_nodes: list[int] = []
        self._spare: list[bytes] = []
        self._expects = self._eraser.expects_any()
        before = flow.head_table.admitted() if host.trust.revoked else {}
        try:
            self._add_lines(flow)
        except PeerError as error:
            arrival.error = error
        if arrival.new_nodes:  # before any state is worked out, since `may_have_claims` reads it
            sql, authors = "INSERT INTO writers VALUES (?, ?) ON CONFLICT DO NOTHING", [self._fleet] * self._has_fleets
            host.database.run_many(sql, [(key, flow.number) for key in (*self._authors, *authors)])
        if self._doubtful:
            host.trust.reconsider(flow, before)
            self._eraser.honour_deferred()
        for position in self._erase_nodes:
            self._eraser.honour(position)
        if flow.chunks.drop_unused(self._spare):
            host.cleanup.schedule()
        self._eraser.finish()
        if arrival.new_nodes:
            flow.check_present()
            if flow.name == FLEET_FLOW:
                apply_revocations(host)
            elif flow.evicted:
                _end_eviction(host, flow)

    def fold(self) -> None:
        """After the commit. Whatever goes wrong here, a read meets again and reports."""
        host, flow = self._host, self._flow
        if flow and self._added:
            with host.database.lock, suppress(Exception):
                host.refresh(flow)
                if flow.revision == self._revision and not is_relayed(host.database, flow.name):
                    flow.fold(self._added)

    def _add_lines(self, flow: OpenFlow) -> None:
        complete = True
        passed_over = {piece.chunk: piece for piece in self.arrival.parcel.pieces} if flow.revision else {}
        for line in joined(self.lines):
            held = _count_held(flow, line.nodes)
            new = line.nodes[held:]
            struck = self._struck(line, new) if self._expects else {}
            needed = (
                {node.id: line.unusual[node.id][1] for node in new if node.id in line.unusual} if line.unusual else {}
            )
            needed |= {node: body.chunks() for node, body in struck.items()}
            essential = [chunk for chunks in needed.values() for chunk, bulk in chunks.items() if not bulk]
            for chunk in essential:
                if chunk in passed_over and complete:
                    flow.chunks.receive(self._sender, passed_over.pop(chunk))
            complete &= self._has(essential)
            if complete:
                if new and not self._add(flow, line, new, struck):
                    return  # the sender overestimated what is here; the reply tells it so
                self.arrival.ends += line.ends
                # A sender that has not heard of an erasure brings chunks that must not stay.
                for node, (_, chunks) in line.unusual.items():
                    self._spare += chunks if node in struck or node not in needed else ()

    def _struck(self, line: Line, new: list[SealedNode]) -> dict[bytes, Body]:
        """By id, what is left of the bodies that were erased from before they came."""
        struck = {}
        for node in new:
            sent = line.unusual[node.id][0] if node.id in line.unusual else Body.decode(cast(bytes, node.body))
            if (body := self._eraser.on_arrival(node, sent)) is not sent:
                struck[node.id] = body
        return struck

    def _add(self, flow: OpenFlow, line: Line, nodes: list[SealedNode], struck: dict[bytes, Body]) -> bool:
        """False if a parent is not here."""
        first = nodes[0]
        parents = [flow.position_of(parent) or 0 for parent in first.header.parents]
        if not all(parents):
            return False
        if first.header.generation != top_generation(parents) + 1:
            raise MalformedMessage(f"node {first.id.hex()[:12]} has the wrong generation")
        flow.check_new(first.id, parents)
        if line.unusual or self._expects:
            for node in nodes:
                if node.id in line.unusual and (sent := line.unusual[node.id][0]).seed is None:
                    self._eraser.check(node, sent)
            nodes = [self._as_stored(flow, line, node, struck.get(node.id)) for node in nodes]
        trust, author = self._host.trust, first.header.author
        if author in trust.revoked:
            self._doubtful |= not trust.named(author, flow.name).isdisjoint(node.id for node in nodes)
        elif trust.revoked and not self._doubtful:
            self._doubtful = any(flow.header(parent).author in trust.revoked for parent in parents)
        end = flow.add(nodes, parents, aside=author in trust.revoked)
        self._added.update(enumerate(nodes, end - len(nodes) + 1))
        self._erase_nodes += [end - n for n, node in enumerate(reversed(nodes)) if node.header.kind == _ERASE]
        self.arrival.new_nodes += len(nodes)
        return True

    def _as_stored(self, flow: OpenFlow, line: Line, node: SealedNode, struck: Body | None) -> SealedNode:
        chunks = line.unusual[node.id][1] if node.id in line.unusual else {}
        if struck is not None:
            node = node._replace(body=self._eraser.stored(node.body, struck))
            chunks = chunks_of(node.body, struck)
        if self._expects:
            self._eraser.arrived(node)
        flow.chunks.use(chunks, acknowledged=self._sender == self._fleet)
        return node


def _count_held(flow: OpenFlow, nodes: list[SealedNode]) -> int:
    """Parents come first, so those are the first of a line."""
    if flow.position_of(nodes[0].id) is None:
        return 0
    return bisect_left(nodes, True, 1, key=lambda node: flow.position_of(node.id) is None)


def _end_eviction(host: Host, flow: OpenFlow) -> None:
    stored = host.database.value("SELECT evicted FROM flows WHERE id = ?", flow.number)
    if all(map(flow.position_of, Eviction.open(host.database.vault, flow.name, stored).tips)):
        host.database.run("UPDATE flows SET evicted = NULL WHERE id = ?", flow.number)
        flow.evicted = False
