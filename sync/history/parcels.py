"""Filling parcels, the same in every direction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from ...proto.limits import INLINE_BODY_BYTES, MAX_BATCH_BYTES, MAX_PACKED_RUNS_BYTES, MAX_RUN_NODES
from ...proto.message_bodies import Page
from ...proto.nodes import SealedNode
from ...proto.packing import compress, pack
from ...proto.parcels import Parcel, Piece, Run, Want, body_bytes, continues, runs_in_columns
from ...proto.records import may_refer
from ..graph.ancestry import Spans
from .erasing.recovery import supply
from .host import Host
from .open_flow import OpenFlow

_EAGER_BYTES = 64 << 10
"""A value up to this size goes with its node unasked. A larger one may be there already, so the receiver asks."""
NODE_OVERHEAD_BYTES, _RUN_BYTES, _PIECE_BYTES = 50, 128, 64
WHOLE_MESSAGE_BYTES = MAX_BATCH_BYTES - (4 << 10)
PACKED_NODES = 1024
"""Each message costs its receiver a commit, during which its own writers wait. So: few messages, but no long one."""
_PLAIN_PARCELS = 8
"""After nodes that would not compress, so many parcels are filled without trying."""


@dataclass
class Offer:
    parcel: Parcel = field(default_factory=Parcel.empty)
    ends: list[bytes] = field(default_factory=list)
    """The id of each run's last node."""
    positions: list[int] = field(default_factory=list)
    """Of the same nodes. They hold only under the lock, so the protocol must not use them."""
    size_bytes: int = 0
    more: bool = False
    needs_chunks: bool = False
    """Whether the receiver may have to ask for chunks before it can take the nodes."""
    packed_runs: bytes | None = None

    def on_wire(self, columns: bool = False) -> Parcel:
        """Only for sending: packed runs stand in the place of the list, and `Parcel.read` expands them."""
        packed = self.packed_runs
        if columns and self.size_bytes > MAX_BATCH_BYTES - WHOLE_MESSAGE_BYTES:  # so no later parcel is packed
            packed = runs_in_columns(self.parcel.runs, packed) or packed
        return self.parcel._replace(runs=cast(Any, packed)) if packed else self.parcel


class Packer:
    """Fills parcels, and packs one that has the largest message to itself if more nodes then fit."""

    def __init__(self, host: Host, fleet: bytes) -> None:
        self._host, self._fleet = host, fleet
        self._plain_left = 0

    def offer(self, flow: OpenFlow, spans: Spans, room_bytes: int, most_nodes: int = PACKED_NODES) -> Offer:
        if room_bytes >= WHOLE_MESSAGE_BYTES:
            if not self._plain_left and (offer := self._packed(flow, spans, room_bytes, most_nodes)):
                return offer
            self._plain_left = (self._plain_left or _PLAIN_PARCELS) - 1
        return offer_nodes(self._host, flow, self._fleet, spans, room_bytes, most_nodes)

    def _packed(self, flow: OpenFlow, spans: Spans, room_bytes: int, most_nodes: int) -> Offer | None:
        offer = offer_nodes(self._host, flow, self._fleet, spans, MAX_PACKED_RUNS_BYTES, most_nodes)
        if offer.size_bytes <= room_bytes:
            return offer
        runs = pack(offer.parcel.runs)
        offer.packed_runs, offer.size_bytes = compress(runs), room_bytes
        return offer if len(runs) <= MAX_PACKED_RUNS_BYTES and len(pack(offer.on_wire())) <= room_bytes else None


def page_of(flow: OpenFlow, spans: Spans, page: Page) -> tuple[Spans, int]:
    """The page's part of `spans`, and the count before it. Both its ends move on to just after a signature."""
    found, passed, before = {}, 0, 0
    for first, last in flow.graph.in_order(spans):
        start, end = (_after_signature(flow, first, last, first + edge - passed) for edge in page)
        passed, before = passed + last - first + 1, before + start - first
        if start < end:
            found[first >> 32] = start, end - 1
    return found, before


def _after_signature(flow: OpenFlow, first: int, last: int, position: int) -> int:
    if not first < position <= last:
        return min(max(position, first), last + 1)
    return next((at for at, node in flow.sealed(position - 1, last) if node.signature is not None), last) + 1


def offer_nodes(
    host: Host, flow: OpenFlow, fleet: bytes, spans: Spans, room_bytes: int, most_nodes: float = math.inf
) -> Offer:
    """The first of the nodes in `spans` that fit; if there is any room, at least one run."""
    offer = Offer(more=bool(spans) and room_bytes <= 0)
    runs: list[list[SealedNode]] = []
    authors: set[bytes] = set()
    attached: set[bytes] = set()
    run: list[SealedNode] = []  # the last, while it may grow
    run_bytes = count = 0
    for end, unit, bodies_bytes, refers in () if offer.more else _signed_units(flow, spans):
        header, cost = unit[0].header, bodies_bytes + NODE_OVERHEAD_BYTES * len(unit)
        extends = (
            0 < len(run) <= MAX_RUN_NODES - len(unit)
            and run_bytes + bodies_bytes <= INLINE_BODY_BYTES
            and continues(run[-1], unit[0])
            and not (refers and _goes_alone(unit[0]))
        )
        sealed: list[bytes] = []
        if not extends:
            certificates = [] if header.author in authors else host.store.certificates(fleet, header.author)
            sealed = [one.sealed for one in certificates if one.may_write(flow.name)][:1]
            cost += _RUN_BYTES + len(header.branch.encode()) + 34 * len(header.parents) + sum(map(len, sealed))
        eager, eager_bytes = [], 0
        if refers:
            eager = [piece for node in unit for piece in _eager_pieces(flow, node) if piece.chunk not in attached]
            eager_bytes = sum(len(piece.data) + _PIECE_BYTES for piece in eager)
        count += len(unit)
        if offer.size_bytes + cost + eager_bytes > room_bytes or count > most_nodes:
            if runs:
                offer.more = True
                break
            eager, eager_bytes = [], 0
        offer.size_bytes += cost + eager_bytes
        if extends:
            run += unit
            run_bytes += bodies_bytes
            offer.positions[-1] = end
        else:
            run, run_bytes = unit, bodies_bytes
            runs.append(run)
            offer.positions.append(end)
            offer.parcel.certificates.extend(sealed)
            authors.add(header.author)
        if refers:
            offer.parcel.pieces.extend(eager)
            attached.update(piece.chunk for piece in eager)
            offer.needs_chunks |= not all(attached.issuperset(_essential(flow, node)) for node in unit)
            run = [] if _goes_alone(unit[-1]) else run
    offer.parcel.runs.extend(map(Run.of, runs))
    offer.ends = [nodes[-1].id for nodes in runs]
    return offer


def _goes_alone(node: SealedNode) -> bool:
    """Erasure can make a large body larger, and a run cannot be split later."""
    return isinstance(node.body, list) and len(node.body) > 1


def _signed_units(flow: OpenFlow, spans: Spans) -> Iterator[tuple[int, list[SealedNode], int, bool]]:
    """The shortest stretches that end in a signature, parents first.

    Each with its last position, the size of its bodies, and whether any of them may need a chunk.
    """
    for first, last in flow.graph.in_order(spans):
        unit, size_bytes, refers = [], 0, False
        for position, node in flow.sealed(first, last):
            _, _, body, signature = node
            unit.append(node)
            if isinstance(body, bytes) and not may_refer(body):
                size_bytes += len(body)
            else:
                size_bytes, refers = size_bytes + body_bytes(body), True
            if signature is not None:
                yield position, unit, size_bytes, refers
                unit, size_bytes, refers = [], 0, False
        if unit:
            raise flow.altered(unit[-1].id, "has lost its signature")


def _essential(flow: OpenFlow, node: SealedNode) -> list[bytes]:
    """Some of the chunks without which it is not admitted, if there are any."""
    if isinstance(node.body, list):
        return node.body
    return [chunk for chunk, bulk in flow.body(node)[0].chunks().items() if not bulk] if may_refer(node.body) else []


def _eager_pieces(flow: OpenFlow, node: SealedNode) -> Iterator[Piece]:
    if isinstance(node.body, bytes) and may_refer(node.body):
        room_bytes = 2 * _EAGER_BYTES
        for reference in flow.body(node)[0].references():
            small = len(reference.chunks) == 1 and reference.size <= min(_EAGER_BYTES, room_bytes)
            if small and not reference.is_bulk:
                data = flow.chunks.get(reference.chunks[0])
                room_bytes -= len(data)
                yield Piece(reference.chunks[0], len(data), 0, data)


def offer_pieces(flow: OpenFlow, wants: Sequence[Want], room_bytes: int) -> Offer:
    """Those that are not here are passed over: they may have been erased since they were asked for."""
    offer = Offer(more=True)
    for chunk, offset in wants:
        if offer.size_bytes >= room_bytes:
            break
        if (data := supply(flow, chunk)) is None:
            continue
        offset = offset if offset < len(data) else 0
        piece = Piece(chunk, len(data), offset, data[offset : offset + room_bytes - offer.size_bytes])
        offer.parcel.pieces.append(piece)
        offer.size_bytes += len(piece.data) + _PIECE_BYTES
    return offer
