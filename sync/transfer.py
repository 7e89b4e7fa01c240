"""Filling parcels and accepting them, the same in both directions.

A node is committed only with a signature that covers it, a certificate that allows it, its parents and its chunks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..proto.errors import FlowStateError, ForgedMessage, MalformedMessage, NotAllowed, PeerError
from ..proto.identity import Certificate, check_signature, read_certificate
from ..proto.limits import INLINE_BODY_BYTES, MAX_BODY_BYTES, MAX_RUN_NODES, MAX_WANTS
from ..proto.nodes import NODE, Header, SealedNode, node_id
from ..proto.parcels import Parcel, Piece, Run, Want, body_bytes, continues, wrap
from ..proto.records import Body
from .flow_store import FlowStore
from .graph import Spans, top_generation
from .store import Store

_EAGER_BYTES = 64 << 10
"""A value up to this size goes with its node unasked. A larger one may be there already, so the receiver asks."""
_NODE_BYTES, _RUN_BYTES, _PIECE_BYTES = 40, 128, 64


@dataclass
class Offer:
    parcel: Parcel = field(default_factory=Parcel.empty)
    ends: list[int] = field(default_factory=list)
    """The position of each run's last node."""
    size_bytes: int = 0
    more: bool = False


def offer_nodes(store: Store, flow: FlowStore, fleet: bytes, spans: Spans, room_bytes: int) -> Offer:
    """The first of the nodes in `spans` that fit; if there is any room, at least one run."""
    offer = Offer(more=bool(spans) and room_bytes <= 0)
    runs: list[list[SealedNode]] = []
    authors: set[bytes] = set()
    attached: set[bytes] = set()
    run_bytes = 0
    for end, unit in () if offer.more else _signed_units(flow, spans):
        header = unit[0].header
        bodies_bytes = sum(body_bytes(node.body) for node in unit)
        extends = bool(runs) and continues(runs[-1][-1], unit[0])
        extends = (
            extends and len(runs[-1]) + len(unit) <= MAX_RUN_NODES and run_bytes + bodies_bytes <= INLINE_BODY_BYTES
        )
        cost = bodies_bytes + _NODE_BYTES * len(unit)
        cost += 0 if extends else _RUN_BYTES + len(header.branch.encode()) + 34 * len(header.parents)
        certificates = [] if header.author in authors else store.certificates(fleet, header.author)
        sealed = [one.sealed for one in certificates if one.may_write(flow.name)][:1]
        cost += sum(map(len, sealed))
        eager = [piece for node in unit for piece in _eager_pieces(flow, node) if piece.chunk not in attached]
        eager_bytes = sum(len(piece.data) + _PIECE_BYTES for piece in eager)
        if offer.size_bytes + cost + eager_bytes > room_bytes:
            if runs:
                offer.more = True
                break
            eager, eager_bytes = [], 0
        offer.size_bytes += cost + eager_bytes
        offer.parcel.certificates.extend(sealed)
        offer.parcel.pieces.extend(eager)
        authors.add(header.author)
        attached.update(piece.chunk for piece in eager)
        if extends:
            runs[-1] += unit
            offer.ends[-1] = end
        else:
            runs.append(unit)
            offer.ends.append(end)
        run_bytes = bodies_bytes + (run_bytes if extends else 0)
    offer.parcel.runs.extend(map(Run.of, runs))
    return offer


def _signed_units(flow: FlowStore, spans: Spans) -> Iterator[tuple[int, list[SealedNode]]]:
    """The shortest stretches that end in a signature, parents first."""
    for first, last in flow.graph.in_order(spans):
        unit: list[SealedNode] = []
        for position, node in flow.sealed(first, last):
            unit.append(node)
            if node.signature is not None:
                yield position, unit
                unit = []
        if unit:
            raise flow.altered(unit[-1].id, "has lost its signature")


def _eager_pieces(flow: FlowStore, node: SealedNode) -> Iterator[Piece]:
    if isinstance(node.body, bytes) and b"\xc1\x93" in node.body:  # how a reference starts
        room_bytes = 2 * _EAGER_BYTES
        for reference in flow.body(node)[0].references():
            if len(reference.chunks) == 1 and reference.size <= min(_EAGER_BYTES, room_bytes):
                data = flow.chunks.get(reference.chunks[0])
                room_bytes -= len(data)
                yield Piece(reference.chunks[0], len(data), 0, data)


def offer_pieces(flow: FlowStore, wants: Sequence[Want], room_bytes: int) -> Offer:
    offer = Offer(more=True)
    for chunk, offset in wants:
        if offer.size_bytes >= room_bytes:
            break
        if not flow.chunks.has(chunk):
            raise PeerError(f"chunk {chunk.hex()[:12]} of flow {flow.name!r} was asked for, and is not here")
        data = flow.chunks.get(chunk)
        offset = offset if offset < len(data) else 0
        piece = Piece(chunk, len(data), offset, data[offset : offset + room_bytes - offer.size_bytes])
        offer.parcel.pieces.append(piece)
        offer.size_bytes += len(piece.data) + _PIECE_BYTES
    return offer


def still_wanted(wants: Sequence[Want], pieces: Sequence[Piece], reported: Sequence[Want]) -> list[Want]:
    """What the receiver `reported` after `pieces` were sent, and then the earlier wants that no piece touched."""
    touched = {piece.chunk for piece in pieces} | {want.chunk for want in reported}
    return [*reported, *(want for want in wants if want.chunk not in touched)][:MAX_WANTS]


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


def accept(store: Store, fleet: bytes, sender: bytes, arrivals: Sequence[Arrival]) -> None:
    """Commit what is sound. Signatures are checked outside the lock, so local writes go on meanwhile."""
    if with_pieces := [arrival for arrival in arrivals if arrival.parcel.pieces]:
        with store.database.write():
            for arrival in with_pieces:
                _take_pieces(store.ensure(arrival.flow), sender, arrival)
    checks = [
        _Check(store, fleet, sender, arrival) for arrival in arrivals if arrival.parcel.runs and not arrival.error
    ]
    if ready := [check for check in checks if check.runs]:
        with store.database.write():
            for check in ready:
                check.commit()


def _take_pieces(flow: FlowStore, sender: bytes, arrival: Arrival) -> None:
    try:
        for piece in arrival.parcel.pieces:
            held = flow.chunks.receive(sender, piece)
            if held is not None and len(arrival.wants) < MAX_WANTS:
                arrival.wants.append(Want(piece.chunk, held))
    except PeerError as error:
        arrival.error = error


class _Check:
    def __init__(self, store: Store, fleet: bytes, sender: bytes, arrival: Arrival) -> None:
        self._store, self._fleet, self._sender, self._arrival = store, fleet, sender, arrival
        self._flow = store.find(arrival.flow)
        self._authors: dict[bytes, Certificate] = {}
        self.runs: list[list[SealedNode]] = []
        try:
            self._offered = [read_certificate(fleet, sealed) for sealed in arrival.parcel.certificates]
            complete = True
            for run in arrival.parcel.runs:
                # The runs after an incomplete one are still read, so that all their chunks are asked for at once.
                nodes = self._rebuild(run)
                complete = complete and nodes is not None
                if complete and nodes:
                    self.runs.append(nodes)
        except (PeerError, NotAllowed) as error:
            arrival.error = error

    def _rebuild(self, run: Run) -> list[SealedNode] | None:
        """The run's nodes, or None while chunks are missing."""
        self._admit(run.author)
        if not self._has([chunk for step in run.steps if isinstance(step.body, list) for chunk in step.body]):
            return None
        nodes: list[SealedNode] = []
        chunks: list[bytes] = []
        parents, time_ms = run.parents, 0
        for n, (version, elapsed_ms, kind, target, flags, origin, stored) in enumerate(run.steps):
            data = stored if isinstance(stored, bytes) else self._flow.chunks.join(stored) if self._flow else b""
            body = Body.decode(data)
            if body.seed is None or len(data) > MAX_BODY_BYTES:
                raise MalformedMessage("a node is too large, or has records left out")
            time_ms = wrap(time_ms + elapsed_ms)
            names = self._arrival.flow, run.branch
            header = Header(
                version,
                *names,
                parents,
                run.generation + n,
                run.author,
                time_ms,
                kind,
                target,
                flags,
                origin,
                body.digest(),
            )
            header.check()
            node = node_id(header.encode())
            nodes.append(SealedNode(node, header, stored, run.signature if n == len(run.steps) - 1 else None))
            if b"\xc1" in data:
                chunks += (chunk for reference in body.references() for chunk in reference.chunks)
            parents = [node]
        check_signature(run.author, run.signature, NODE, nodes[-1].id, f"node {nodes[-1].id.hex()[:12]}")
        return nodes if self._has(chunks) else None

    def _admit(self, author: bytes) -> None:
        if author not in self._authors:
            known = [one for one in self._offered if one.key == author] or self._store.certificates(self._fleet, author)
            if not known:
                raise ForgedMessage(f"the author {author.hex()[:12]} of a node is not a member of the fleet")
            allowed = next((one for one in known if one.may_write(self._arrival.flow)), None)
            if allowed is None:
                raise NotAllowed(f"{known[0].name!r} may not write to the flow {self._arrival.flow!r}")
            self._authors[author] = allowed

    def _has(self, chunks: list[bytes]) -> bool:
        flow, wants, complete = self._flow, self._arrival.wants, True
        for chunk in dict.fromkeys(chunks):
            if flow is None or not flow.chunks.has(chunk):
                complete = False
                if len(wants) >= MAX_WANTS:
                    break
                if all(want.chunk != chunk for want in wants):
                    wants.append(Want(chunk, len(flow.chunks.partial(self._sender, chunk)) if flow else 0))
        return complete

    def commit(self) -> None:
        arrival, flow = self._arrival, self._store.ensure(self._arrival.flow)
        for certificate in self._authors.values():
            self._store.add_certificate(certificate)
        for nodes in self.runs:
            end = flow.position_of(nodes[-1].id)
            if end is None:
                held = next(n for n, node in enumerate(nodes) if flow.position_of(node.id) is None)
                parents = [flow.position_of(parent) or 0 for parent in nodes[held].header.parents]
                if not all(parents):
                    return  # the sender overestimated what is here; the reply tells it so
                if nodes[held].header.generation != top_generation(parents) + 1:
                    arrival.error = MalformedMessage(f"node {nodes[held].id.hex()[:12]} has the wrong generation")
                    return
                end = flow.add(nodes[held:], parents)
                arrival.new_nodes += len(nodes) - held
            arrival.ends.append(end)
