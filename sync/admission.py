"""Accepting parcels, the same from the aggregator, a device or a bundle.

A node is committed only with a signature that covers it, a certificate that allows it, its parents, the warrants for
whatever it leaves out, and all its chunks but the bulk ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..proto.errors import Corrupted, FlowStateError, ForgedMessage, MalformedMessage, NotAllowed, PeerError
from ..proto.identity import Certificate, check_signature, read_certificate
from ..proto.limits import MAX_BODY_BYTES, MAX_WANTS
from ..proto.names import FLEET_FLOW
from ..proto.nodes import NODE, Header, NodeKind, SealedNode, node_id
from ..proto.parcels import Parcel, Run, Want, wrap
from ..proto.records import Body
from .database import Database
from .erasure import Eraser, apply_revocations
from .flow_store import FlowStore, chunks_of
from .graph import top_generation
from .heads import Eviction
from .store import Store


@dataclass
class Arrival:
    """A parcel, and what came of it."""

    flow: str
    parcel: Parcel
    ends: list[int] = field(default_factory=list)
    """The position of the last node of each run that is now held. Those are the parcel's first runs."""
    new_nodes: int = 0
    wants: list[Want] = field(default_factory=list)
    error: FlowStateError | None = None


class _Checked(NamedTuple):
    node: SealedNode
    body: Body
    chunks: dict[bytes, bool]


def accept(store: Store, fleet: bytes, sender: bytes, arrivals: Sequence[Arrival]) -> None:
    """Commit what is sound. Signatures are checked outside the lock, so local writes go on meanwhile.

    The caller then runs `store.finish_erasure`.
    """
    database = store.database
    if with_pieces := [arrival for arrival in arrivals if arrival.parcel.pieces]:
        with database.write(flows=[arrival.flow for arrival in with_pieces]):
            for arrival in with_pieces:
                _take_pieces(store.ensure(arrival.flow), sender, arrival)
    admissions = [_Admission(store, fleet, sender, one) for one in arrivals if one.parcel.runs and not one.error]
    ready = [admission for admission in admissions if admission.runs]
    _commit(database, ready)
    asking = [(store.find(arrival.flow), arrival.wants) for arrival in arrivals if arrival.wants]
    for flow, wants in asking:
        if flow and flow.revision:
            with database.write(durable=False, flows=[flow.name]):
                for want in wants:
                    flow.chunks.expect(sender, want.chunk)


def _commit(database: Database, ready: list[_Admission]) -> None:
    nested = database.is_writing()
    while ready:
        current = ready[0]
        try:
            with database.write(flows=[admission.arrival.flow for admission in ready]):
                for current in ready:
                    current.commit()
            return
        except Corrupted as error:  # one damaged flow must not hold up the others
            if nested:
                raise
            for admission in ready:
                admission.arrival.ends, admission.arrival.new_nodes = [], 0
            current.arrival.error = error
            ready.remove(current)


def _take_pieces(flow: FlowStore, sender: bytes, arrival: Arrival) -> None:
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
    def __init__(self, store: Store, fleet: bytes, sender: bytes, arrival: Arrival) -> None:
        self._store, self._fleet, self._sender, self.arrival = store, fleet, sender, arrival
        self._authors: dict[bytes, Certificate] = {}
        self.runs: list[list[_Checked]] = []
        try:
            self._flow = store.find(arrival.flow)
            self._offered = [read_certificate(fleet, sealed) for sealed in arrival.parcel.certificates]
            complete = True
            for run in arrival.parcel.runs:
                # The runs after an incomplete one are still looked at, so that their bodies are asked for at once.
                self._admit(run.author)
                complete &= self._has(chunk for step in run.steps if isinstance(step.body, list) for chunk in step.body)
                if complete:
                    self.runs.append(self._rebuild(run))
        except (PeerError, NotAllowed, Corrupted) as error:
            arrival.error = error

    def _rebuild(self, run: Run) -> list[_Checked]:
        nodes: list[_Checked] = []
        parents, time_ms, name = run.parents, 0, self.arrival.flow
        for n, (version, elapsed_ms, kind, target, flags, origin, stored) in enumerate(run.steps):
            data = stored if isinstance(stored, bytes) else self._flow.chunks.join(stored) if self._flow else b""
            body = Body.decode(data)
            if body.seed is not None and len(data) > MAX_BODY_BYTES:
                raise MalformedMessage("a node is too large")
            time_ms = wrap(time_ms + elapsed_ms)
            place = name, run.branch, parents, run.generation + n
            header = Header(version, *place, run.author, time_ms, kind, target, flags, origin, body.digest())
            header.check()
            node = node_id(header.encode())
            signature = run.signature if n == len(run.steps) - 1 else None
            nodes.append(_Checked(SealedNode(node, header, stored, signature), body, chunks_of(stored, body)))
            parents = [node]
        check_signature(run.author, run.signature, NODE, parents[0], f"node {parents[0].hex()[:12]}")
        return nodes

    def _admit(self, author: bytes) -> None:
        if author != self._fleet and author not in self._authors:
            known = [one for one in self._offered if one.key == author] or self._store.certificates(self._fleet, author)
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

    def commit(self) -> None:
        store, arrival = self._store, self.arrival
        self._flow = flow = store.ensure(arrival.flow)
        store.refresh(flow)
        for certificate in self._authors.values():
            store.add_certificate(certificate)
        self._eraser, self._doubtful = Eraser(store, flow), False
        self._erase_nodes: list[int] = []
        self._spare: list[bytes] = []
        self._expects = self._eraser.expects_any()
        before = flow.head_table.admitted() if store.trust.revoked else {}
        try:
            self._add_runs(flow)
        except PeerError as error:
            arrival.error = error
        if self._doubtful:
            store.trust.reconsider(flow, before)
            self._eraser.honour_deferred()
        for position in self._erase_nodes:
            self._eraser.honour(position)
        if flow.chunks.drop_unused(self._spare):
            store.erased()
        self._eraser.finish()
        if arrival.new_nodes:
            sql = "INSERT INTO writers VALUES (?, ?) ON CONFLICT DO NOTHING"
            store.database.run_many(sql, [(key, flow.number) for key in self._authors])
            if flow.name == FLEET_FLOW:
                apply_revocations(store)
            elif flow.evicted:
                _end_eviction(store, flow)

    def _add_runs(self, flow: FlowStore) -> None:
        complete = True
        passed_over = {piece.chunk: piece for piece in self.arrival.parcel.pieces} if flow.revision else {}
        for run in self.runs:
            end = flow.position_of(run[-1].node.id)
            held = len(run) if end else next(n for n, one in enumerate(run) if not flow.position_of(one.node.id))
            new = [
                (one, self._eraser.on_arrival(one.node, one.body) if self._expects else one.body) for one in run[held:]
            ]
            needed = (one.chunks if body is one.body else body.chunks() for one, body in new)
            essential = [chunk for chunks in needed for chunk, bulk in chunks.items() if not bulk]
            for chunk in essential:
                if chunk in passed_over and complete:
                    flow.chunks.receive(self._sender, passed_over.pop(chunk))
            complete &= self._has(essential)
            if complete:
                end = end or self._add(flow, new)
                if end is None:
                    return  # the sender overestimated what is here; the reply tells it so
                self.arrival.ends.append(end)
                # A sender that has not heard of an erasure brings chunks that must not stay.
                self._spare += (chunk for one in run[:held] for chunk in one.chunks)
                self._spare += (chunk for one, body in new if body is not one.body for chunk in one.chunks)

    def _add(self, flow: FlowStore, new: list[tuple[_Checked, Body]]) -> int | None:
        first = new[0][0].node
        parents = [flow.position_of(parent) or 0 for parent in first.header.parents]
        if not all(parents):
            return None
        if first.header.generation != top_generation(parents) + 1:
            raise MalformedMessage(f"node {first.id.hex()[:12]} has the wrong generation")
        for one, _ in new:
            if one.body.seed is None:
                self._eraser.check(one.node, one.body)
        nodes = []
        for (node, sent, chunks), body in new:
            if body is not sent:
                node = node._replace(body=self._eraser.stored(node.body, body))
                chunks = chunks_of(node.body, body)
            if self._expects:
                self._eraser.arrived(node)
            flow.chunks.use(chunks, acknowledged=self._sender == self._fleet)
            nodes.append(node)
        trust, author = self._store.trust, first.header.author
        if author in trust.revoked:
            self._doubtful |= not trust.named(author, flow.name).isdisjoint(node.id for node in nodes)
        elif trust.revoked and not self._doubtful:
            self._doubtful = any(flow.header(parent).author in trust.revoked for parent in parents)
        end = flow.add(nodes, parents, aside=author in trust.revoked)
        self._erase_nodes += (end - n for n, node in enumerate(reversed(nodes)) if node.header.kind == NodeKind.ERASE)
        self.arrival.new_nodes += len(nodes)
        return end


def _end_eviction(store: Store, flow: FlowStore) -> None:
    stored = store.database.value("SELECT evicted FROM flows WHERE id = ?", flow.number)
    if all(map(flow.position_of, Eviction.open(store.database.vault, flow.name, stored).tips)):
        store.database.run("UPDATE flows SET evicted = NULL WHERE id = ?", flow.number)
        flow.evicted = False
