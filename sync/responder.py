"""The answering side of COMPARE and EXCHANGE. It keeps nothing between requests, and commits before it answers."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..proto.errors import Corrupted, FlowStateError, MalformedMessage, NotAllowed, PeerError
from ..proto.identity import RECEIPT, Certificate, Signer, flow_digest
from ..proto.limits import MAX_BATCH_BYTES, MAX_FLOWS_PER_MESSAGE, MAX_SYNC_TIPS, MAX_WANTS, MIN_BATCH_BYTES
from ..proto.messages import refusal
from ..proto.names import is_name
from ..proto.packing import array_of, fields, pack
from ..proto.parcels import Parcel, Want, read_wants
from .inventory import Inventory
from .store import Store
from .transfer import Arrival, Offer, accept, offer_nodes, offer_pieces


def _room(asked_bytes: int) -> int:
    return min(max(asked_bytes, MIN_BATCH_BYTES), MAX_BATCH_BYTES)


def answer_compare(inventory: Inventory, room_bytes: int, ranges: Any) -> list[Any]:
    answers, room_bytes = [], _room(room_bytes)
    for item in array_of(ranges, "the ranges", list, MAX_FLOWS_PER_MESSAGE):
        if room_bytes <= 0:
            break
        answers.append(inventory.answer(*fields(item, "a range", bytes, bytes)))
        room_bytes -= len(pack(answers[-1]))
    return answers


class _Entry(NamedTuple):
    shared: list[bytes]
    hints: list[bytes]
    pulls: bool
    wants: list[Want]
    arrival: Arrival


def _read_entry(item: Any) -> _Entry:
    name, shared, hints, pulls, wants, parcel = fields(item, "an exchange", str, list, list, bool, list, list)
    if not is_name(name):
        raise MalformedMessage("an exchange names an impossible flow")
    for ids in shared, hints:
        array_of(ids, "the nodes named in an exchange", bytes, MAX_SYNC_TIPS, 32)
    return _Entry(shared, hints, pulls, read_wants(wants), Arrival(name, Parcel.read(parcel)))


def answer_exchange(store: Store, signer: Signer, asker: Certificate, body: Any) -> tuple[list[Any], list[Arrival]]:
    """The reply, and what came of each parcel."""
    room_bytes, items = fields(body, "an exchange", int, list)
    entries = [_read_entry(item) for item in array_of(items, "the exchanges", list, MAX_FLOWS_PER_MESSAGE)]
    arrivals = [entry.arrival for entry in entries]
    for arrival in arrivals:
        if not asker.may_read(arrival.flow):
            arrival.error = NotAllowed(f"{asker.name!r} may not use the flow {arrival.flow!r}")
    accept(store, signer.key, asker.key, [arrival for arrival in arrivals if arrival.error is None])
    replies, room_bytes, spare_wants = [], _room(room_bytes), MAX_WANTS
    for entry in entries:
        arrival = entry.arrival
        known: list[bool] = []
        offer, receipt = Offer(more=True), b""
        error: FlowStateError | None = arrival.error
        if asker.may_read(arrival.flow):
            try:
                # A refused parcel does not stop the asker from receiving.
                known, offer, receipt = _answer(store, signer, entry, room_bytes)
            except (Corrupted, PeerError) as failure:
                arrival.error = error = failure
        if offer.size_bytes > room_bytes and room_bytes < _room(body[0]):
            offer, receipt = Offer(more=True), b""  # it goes first in a later reply
        room_bytes -= offer.size_bytes
        wants = arrival.wants[: max(spare_wants, 1)]
        spare_wants -= len(wants)
        replies.append([known, len(arrival.ends), wants, offer.parcel, offer.more, receipt, error and refusal(error)])
    return replies, arrivals


def _answer(store: Store, signer: Signer, entry: _Entry, room_bytes: int) -> tuple[list[bool], Offer, bytes]:
    named = entry.shared + entry.hints
    with store.database.lock:
        flow = store.find(entry.arrival.flow)
        if flow is None:
            return [False] * len(named), Offer(), b""
        positions = [flow.position_of(node) for node in named]
        known = [position is not None for position in positions]
        if not entry.pulls or not all(known[: len(entry.shared)]):
            return known, Offer(more=True), b""
        if entry.wants:
            return known, offer_pieces(flow, entry.wants, room_bytes), b""
        tips = flow.tips()
        lacking = flow.graph.unseen(tips, [*filter(None, positions), *entry.arrival.ends])
        offer = offer_nodes(store, flow, signer.key, lacking, room_bytes)
    return known, offer, b"" if offer.more or not tips else signer.sign(RECEIPT, flow_digest(flow.name, tips.values()))
