"""Filling the next parcel of a long transfer while the other side checks and stores the last."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ..proto.errors import FlowStateError
from .flow_store import FlowStore
from .graph import Spans
from .store import Store
from .transfer import WHOLE_MESSAGE_BYTES, Offer, offer_nodes, offer_packed

_PLAIN_PARCELS = 8
"""After nodes that would not compress, so many parcels are filled without trying."""


class _Guess(NamedTuple):
    flow: FlowStore
    nodes: object
    """The flow's table of nodes, which is replaced whenever what it has read may be out of date."""
    spans: Spans
    room_bytes: int


class ReadAhead:
    """It guesses one request ahead, and a wrong guess costs only the work. Callers hold the database's lock."""

    def __init__(self, store: Store, fleet: bytes) -> None:
        self._store, self._fleet = store, fleet
        self._guess: _Guess | None = None
        self._ready: Offer | None = None
        self._plain_left = 0

    @property
    def due(self) -> bool:
        return self._guess is not None and self._ready is None

    def offer(self, flow: FlowStore, spans: Spans, room_bytes: int) -> Offer:
        """The first of the nodes in `spans` that fit, packed if that lets more of them."""
        guess, offer = self._guess, self._ready
        if guess is not None and guess.flow is flow:
            self._guess = self._ready = None
        if not (guess and offer and guess[:3] == (flow, flow.nodes, spans) and offer.size_bytes <= room_bytes):
            offer = self._fill(flow, spans, room_bytes)
        if offer.more and offer.ends:
            self._guess, self._ready = _Guess(flow, flow.nodes, _beyond(spans, offer.ends), room_bytes), None
        return offer

    def work(self) -> None:
        if self._ready is None and (guess := self._guess):
            self._guess = None
            with suppress(FlowStateError):  # the request meets it again
                self._ready = self._fill(guess.flow, guess.spans, guess.room_bytes)
                self._guess = guess

    def _fill(self, flow: FlowStore, spans: Spans, room_bytes: int) -> Offer:
        if room_bytes >= WHOLE_MESSAGE_BYTES:
            if not self._plain_left and (offer := offer_packed(self._store, flow, self._fleet, spans, room_bytes)):
                return offer
            self._plain_left = (self._plain_left or _PLAIN_PARCELS) - 1
        return offer_nodes(self._store, flow, self._fleet, spans, room_bytes)


def _beyond(spans: Spans, ends: list[int]) -> Spans:
    sent = {end >> 32: end for end in ends}
    left = {number: (sent.get(number, first - 1) + 1, last) for number, (first, last) in spans.items()}
    return {number: (first, last) for number, (first, last) in left.items() if first <= last}
