"""Which flows a hub takes from its guests, beyond those that it follows itself. No I/O but the store.

It takes a flow that another guest follows, to pass it on, and later one with unacknowledged work, to carry it up.
Both wait until the aggregator has been away for longer than a restart takes. A flow that it does not take is refused
as busy, with the time after which the guest may ask again.
"""

from __future__ import annotations

from math import inf

from ...proto.limits import CARRY_AFTER_S, MAX_CARRIED_BYTES, MAX_FOLLOWS, RELAY_AFTER_S
from ...proto.messages import Busy, Message
from ...proto.names import FLEET_FLOW, matches
from ...proto.parcels import Parcel, Want
from ..history.host import Host
from ..storage.chunks import Held
from ..storage.relayed import is_relayed, mark_relayed
from .followers import Followers


class Relay:
    """For one outage. Callers hold the database's lock."""

    def __init__(self, host: Host, followers: Followers, away_since: float = inf) -> None:
        self._host, self._database, self._followers, self._away_since = host, host.database, followers, away_since
        self._carried: set[str] = set()
        self._carried_bytes = 0
        self._refused: set[str] = set()
        self._fetching: set[str] = set()

    def refusal(self, request: Message, name: str, parcel: Parcel, share_bytes: int, now: float) -> Busy | None:
        """None if the hub serves this flow to the request's sender. The parcel takes `share_bytes` of the request."""
        if name == FLEET_FLOW or self._follows(name):
            return None
        away_s, brings = now - self._away_since, bool(parcel.runs or parcel.pieces)
        if away_s >= RELAY_AFTER_S and self._takes(request, name, share_bytes if brings else 0, now):
            if brings and self._host.find(name) is None:
                with self._database.write(durable=False):
                    if not self._follows(name):  # another process may just have opened it
                        mark_relayed(self._database, name)
                        self._host.ensure(name)
            return None
        if len(self._refused) < MAX_FOLLOWS:
            self._refused.add(name)
        wait_s = RELAY_AFTER_S - max(away_s, 0) if away_s < RELAY_AFTER_S else min(away_s, CARRY_AFTER_S / 4)
        return Busy(f"it does not hold the flow {name!r} for others yet", wait_s)

    def _follows(self, name: str) -> bool:
        if self._host.find(name) is not None:
            return not is_relayed(self._database, name)
        return matches(name, [text for (text,) in self._database.rows("SELECT text FROM follows WHERE is_pattern")])

    def _takes(self, request: Message, name: str, brought_bytes: int, now: float) -> bool:
        listeners = (listener for listener, _ in self._followers.to_tell([name], now))
        if any((one.certificate.key, one.link) != (request.sender, request.link) for one in listeners):
            return True
        flow = self._host.find(name)
        held = name in self._carried or bool(flow and flow.tips())
        if not brought_bytes:
            return held
        if self._carried_bytes >= MAX_CARRIED_BYTES or not (held or now - self._away_since >= CARRY_AFTER_S):
            return False
        if (space := self._database.space()) and space.is_crowded:
            return False
        self._carried.add(name)
        self._carried_bytes += brought_bytes
        return True

    def newly_needed(self, now: float, request: Message | None = None) -> list[str]:
        """The refused flows that the sender of `request` has come to follow, or with none, the hub itself."""
        if request is None:
            needed = set(filter(self._follows, self._refused))
        else:
            scope = self._followers.scope_of(request.sender, request.link)
            relaying = now - self._away_since >= RELAY_AFTER_S
            needed = set(filter(scope.covers, self._refused)) if scope and relaying else set()
        self._refused -= needed
        return sorted(needed)

    def pass_on(self, name: str, wants: list[Want]) -> bool:
        """Want the chunks that a guest asks for and that the hub leaves on demand. Returns whether there were any."""
        flow = self._host.find(name)
        if flow is None or not self._database.value("SELECT on_demand FROM flows WHERE id = ?", flow.number):
            return False
        missing = [want.chunk for want in wants if flow.chunks.state(want.chunk) == Held.ELSEWHERE]
        if missing:
            self._fetching.add(name)
            with self._database.write(durable=False):
                for chunk in missing:
                    flow.chunks.move(chunk, Held.ELSEWHERE, Held.WANTED)
        return bool(missing)

    def end(self) -> None:
        """The aggregator is back: want nothing more for the guests, and forget what they follow."""
        if self._fetching or self._database.value("SELECT 1 FROM scopes LIMIT 1"):
            with self._database.write(durable=False):
                self._database.run("DELETE FROM scopes")
                for flow in map(self._host.ensure, sorted(self._fetching)):
                    if self._database.value("SELECT on_demand FROM flows WHERE id = ?", flow.number):
                        flow.chunks.set_on_demand(True)
