"""Copies runs of nodes from one store to another, with the checks of sync but no network."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ...proto.errors import MalformedMessage
from ...proto.limits import MAX_BATCH_BYTES, MAX_WANTS
from ...proto.parcels import Parcel, Piece, Run
from ...proto.records import Body
from ..graph.ancestry import Spans
from ..storage.chunks import Held
from ..storage.flow_log import chunks_of
from .admission import Arrival, accept
from .erasing.recovery import take_pieces
from .host import Host
from .open_flow import OpenFlow
from .parcels import offer_nodes

_CHUNKS_AT_ONCE = 16

Supply = Callable[[bytes], bytes | None]
"""From a chunk's id to the chunk, if it can be had."""


def runs_of(host: Host, flow: OpenFlow, fleet: bytes, spans: Spans) -> Iterator[Parcel]:
    """Parents first. Each span must end at a signature. The lock is held for one parcel at a time."""
    with host.database.lock:
        ordered = flow.graph.in_order(spans)
    for first, last in ordered:
        while first <= last:
            with host.database.lock:
                offer = offer_nodes(host, flow, fleet, {first >> 32: (first, last)}, MAX_BATCH_BYTES)
            yield offer.parcel
            first = offer.positions[-1] + 1


def history_items(host: Host, flow: OpenFlow, fleet: bytes, spans: Spans) -> Iterator[tuple[Run, list[bytes]]]:
    """For a bundle: the runs that cover the spans, each with the chunks that go with it."""
    with host.database.lock:
        spans = {number: (first, signed_end(flow, last)) for number, (first, last) in spans.items()}
    for run in (run for parcel in runs_of(host, flow, fleet, spans) for run in parcel.runs):
        chunks: list[bytes] = []
        for *_, stored in run.steps:
            used = chunks_of(stored, Body.decode(stored if isinstance(stored, bytes) else flow.chunks.join(stored)))
            # A tensor that is only at the aggregator stays there, as it would in a sync.
            chunks += (one for one, bulk in used.items() if not bulk or flow.chunks.has(one))
        yield run, chunks


def signed_end(flow: OpenFlow, position: int) -> int:
    """The first node from `position` on that has a signature, which covers those before it."""
    while flow.node(position).signature is None:
        position += 1
    return position


def deliver(
    host: Host, fleet: bytes, name: str, runs: Sequence[Run], certificates: Sequence[bytes], supply: Supply
) -> int:
    """Admit the runs, with the chunks that the store asks for and no others. Returns how many nodes were new."""
    new_nodes = 0
    pieces: list[Piece] = []
    while runs:
        arrival = Arrival(name, Parcel(list(certificates), pieces, list(runs)))
        accept(host, fleet, host.signer.key, [arrival])
        if arrival.error:
            raise arrival.error
        new_nodes, runs = new_nodes + arrival.new_nodes, runs[len(arrival.ends) :]
        sent = {piece.chunk for piece in pieces} if not arrival.ends else set()
        wanted = [
            (want.chunk, supply(want.chunk)) for want in arrival.wants[:_CHUNKS_AT_ONCE] if want.chunk not in sent
        ]
        pieces = [Piece(chunk, len(data), 0, data) for chunk, data in wanted if data]
        if runs and not pieces:
            raise MalformedMessage(f"a node of {name!r} lacks {'a chunk' if arrival.wants else 'a parent'}")
    return new_nodes


def deliver_tensors(host: Host, flow: OpenFlow, supply: Supply, state: Held = Held.WANTED) -> None:
    """A node is admitted without the chunks of its tensors, so those follow. So do missing records."""
    after = 0
    while wanted := flow.chunks.listed(state, after, MAX_WANTS):
        with host.database.write(flows=[flow.name]):
            pieces = (Piece(chunk, len(data), 0, data) for _, chunk in wanted if (data := supply(chunk)))
            take_pieces(host, flow, host.signer.key, pieces, Held.UNSENT)
        after = wanted[-1][0]
