"""A device that answers others while the aggregator is away, by the aggregator's own code and rules.

It gives no receipts, so everything stays unacknowledged, and whichever device reaches the aggregator first carries up
all that it holds.
"""

from __future__ import annotations

from ...proto.errors import FlowStateError
from ...proto.identity import Certificate
from ...proto.limits import MAX_GUESTS
from ...proto.messages import Busy, Message
from ..history.port import SyncPort
from .listeners import LEASE_S, Key, Listeners
from .relay import Relay
from .responder import Outgoing, Responder, SeenRequests, Served

_REMEMBERED_REQUESTS = 32_768


class Hub:
    def __init__(self, port: SyncPort, own: Certificate, relay_after_s: float) -> None:
        self._port, self._now, self._listeners = port, 0.0, Listeners()
        self._relay = Relay(port, self._listeners, relay_after_s)
        self.responder = Responder(port, self._listeners, lambda: self._now, own=own, relay=self._relay)
        self.seen = SeenRequests(_REMEMBERED_REQUESTS)
        self.guests: dict[Key, tuple[str, float]] = {}
        """Each with its name, and when it was last heard."""
        self.written = False
        """Whether there may be nodes that the guests have not been told of."""
        self._told: set[tuple[str, bytes]] = set()
        self._foreign_commits: object = None
        self._last_follow = 0

    def begin_outage(self, now: float) -> None:
        self._relay.begin(now)

    def end_outage(self) -> None:
        self.guests.clear()
        self._listeners.clear()
        self._relay.end()
        self.responder.scopes.clear()

    def expire_guests(self, now: float) -> None:
        self.guests = {
            key: (name, heard_at) for key, (name, heard_at) in self.guests.items() if now - heard_at <= LEASE_S
        }

    def serve(self, request: Message, now: float) -> tuple[Served, list[Outgoing]]:
        self._now, key = now, (request.sender, request.link)
        try:
            device = self.responder.member(request)
            if key not in self.guests and len(self.guests) >= MAX_GUESTS:
                raise Busy(f"it serves {MAX_GUESTS} devices already", 0)
            self.guests[key] = device.name, now
            served = self.responder.serve(request, device)
        except FlowStateError as error:
            served = Served(error)
        self._told.update((one.flow, node) for one in served.arrivals if one.new_nodes for node in one.ends)
        notices = self.responder.notices(served.moved, request, served.arrivals)
        return served, [*notices, self.responder.answer(request, served.reply)]

    def notices(self, now: float) -> list[Outgoing]:
        """Of what this device wrote, or got from another hub, or has come to follow."""
        if not self.guests:
            return []
        self._now, foreign_commits = now, self._port.foreign_commits()
        if not self.written and foreign_commits == self._foreign_commits:
            return []
        self.written, self._foreign_commits = False, foreign_commits
        tips = self._port.unacknowledged_tips()
        notices = self.responder.notices(sorted({name for name, _ in tips - self._told}))
        self._told = tips
        if (last_follow := self._port.follows.last_number()) != self._last_follow:
            self._last_follow = last_follow
            notices += self.responder.notices(self._relay.newly_needed(now))
        return notices
