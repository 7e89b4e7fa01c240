"""Which flows a hub takes from its guests, beyond those that it follows itself.

It takes a flow that another guest follows, to pass it on, and later one with unacknowledged work, to carry it up.
Both wait until the aggregator has been away for longer than a restart takes. A flow that it does not take is refused
as busy, with the time after which the guest may ask again.
"""

from __future__ import annotations

from math import inf

from ...proto.limits import CARRY_AFTER_S, MAX_CARRIED_BYTES, MAX_FOLLOWS
from ...proto.messages import Busy, Message
from ...proto.parcels import Parcel, Want
from ..history.port import SyncPort
from .listeners import Listeners


class Relay:
    def __init__(self, port: SyncPort, listeners: Listeners, relay_after_s: float) -> None:
        self._port, self._listeners, self._after_s = port, listeners, relay_after_s
        self.begin(inf)

    def begin(self, away_since: float) -> None:
        """Start afresh, for an outage."""
        self._away_since, self._carried_bytes = away_since, 0
        self._carried, self._refused, self._fetching = set[str](), set[str](), set[str]()

    def end(self) -> None:
        """The aggregator is back, so want nothing more for the guests."""
        fetching = sorted(self._fetching)
        self.begin(inf)
        for name in fetching:
            self._port.chunks.stop_wanting_for_guests(name)

    def refusal(self, request: Message, name: str, parcel: Parcel, share_bytes: int, now: float) -> Busy | None:
        """None if the hub serves this flow to the request's sender. The parcel takes `share_bytes` of the request."""
        if self._port.is_followed(name):
            return None
        away_s, brings = now - self._away_since, bool(parcel.runs or parcel.pieces)
        if away_s >= self._after_s and self._takes(request, name, share_bytes if brings else 0, now):
            if brings:
                self._port.start_relaying(name)
            return None
        if len(self._refused) < MAX_FOLLOWS:
            self._refused.add(name)
        wait_s = self._after_s - max(away_s, 0) if away_s < self._after_s else min(away_s, CARRY_AFTER_S / 4)
        return Busy(f"it does not hold the flow {name!r} for others yet", wait_s)

    def _takes(self, request: Message, name: str, brought_bytes: int, now: float) -> bool:
        if any(listener.key != (request.sender, request.link) for listener, _ in self._listeners.to_tell([name], now)):
            return True
        held = name in self._carried or self._port.has_nodes(name)
        if not brought_bytes:
            return held
        due = held or now - self._away_since >= CARRY_AFTER_S
        if not due or self._carried_bytes >= MAX_CARRIED_BYTES or self._port.is_short_of_space():
            return False
        self._carried.add(name)
        self._carried_bytes += brought_bytes
        return True

    def newly_needed(self, now: float, request: Message | None = None) -> list[str]:
        """The refused flows that the sender of `request` has come to follow, or with none, the hub itself."""
        if request is None:
            needed = set(filter(self._port.is_followed, self._refused))
        else:
            listener = self._listeners.get((request.sender, request.link))
            relaying = now - self._away_since >= self._after_s
            needed = set(filter(listener.scope.covers, self._refused)) if listener and relaying else set()
        self._refused -= needed
        return sorted(needed)

    def pass_on(self, name: str, wants: list[Want]) -> bool:
        """Want the chunks that a guest asks for and that the hub leaves on demand. Returns whether there were any."""
        if wanted := self._port.chunks.want_for_guest(name, (want.chunk for want in wants)):
            self._fetching.add(name)
        return wanted
