"""Filling the next parcel of a long transfer while the other side checks and stores the last."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ...proto.errors import FlowStateError
from ..graph.ancestry import Spans
from .host import Host
from .open_flow import OpenFlow
from .parcels import WHOLE_MESSAGE_BYTES, Offer, offer_nodes, offer_packed

_PLAIN_PARCELS = 8
"""After nodes that would not compress, so many parcels are filled without trying."""


class _Guess(NamedTuple):
    flow: OpenFlow
    spans: Spans
    room_bytes: int


class ReadAhead:
    """It guesses one request ahead, and a wrong guess costs only the work. Callers hold the database's lock.

    The parcel waits among its flow's caches, so whatever outdates those drops it too.
    """

    def __init__(self, host: Host, fleet: bytes) -> None:
        self._host, self._fleet = host, fleet
        self._guess: _Guess | None = None
        self._plain_left = 0
        self.due = False

    def offer(self, flow: OpenFlow, spans: Spans, room_bytes: int) -> Offer:
        """The first of the nodes in `spans` that fit, packed if that lets more of them."""
        guessed, offer = flow.next_offer or (None, None)
        flow.next_offer = None
        if offer is None or guessed != spans or offer.size_bytes > room_bytes:
            offer = self._fill(flow, spans, room_bytes)
        if offer.more and offer.positions:
            if self._guess:
                self._guess.flow.next_offer = None
            self._guess, self.due = _Guess(flow, _beyond(spans, offer.positions), room_bytes), True
        elif self._guess and self._guess.flow is flow:
            self._guess, self.due = None, False
        return offer

    def work(self) -> None:
        due, self.due = self.due, False
        if due and (guess := self._guess):
            with suppress(FlowStateError):  # the request meets it again
                guess.flow.next_offer = guess.spans, self._fill(*guess)

    def _fill(self, flow: OpenFlow, spans: Spans, room_bytes: int) -> Offer:
        if room_bytes >= WHOLE_MESSAGE_BYTES:
            if not self._plain_left and (offer := offer_packed(self._host, flow, self._fleet, spans, room_bytes)):
                return offer
            self._plain_left = (self._plain_left or _PLAIN_PARCELS) - 1
        return offer_nodes(self._host, flow, self._fleet, spans, room_bytes)


def _beyond(spans: Spans, ends: list[int]) -> Spans:
    sent = {end >> 32: end for end in ends}
    left = {number: (sent.get(number, first - 1) + 1, last) for number, (first, last) in spans.items()}
    return {number: (first, last) for number, (first, last) in left.items() if first <= last}
