"""Which notices carry the nodes that they announce, and so spare their receiver a round trip.

Nobody asked for those bytes, and they must not fill a slow link. So a device gets no more between two of its requests
than the last one had room for.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...proto.limits import MAX_PUSHED_BYTES
from ...proto.messages import Message
from ...proto.names import FLEET_FLOW
from ...proto.records import may_refer
from ..history.port import Arrival, Offer, SyncPort
from .listeners import MAX_LISTENERS, Key


def offer_to_push(port: SyncPort, arrivals: Sequence[Arrival], flows: Sequence[str]) -> Offer | None:
    """The nodes that have just arrived, if they are few, of the one flow to announce, and need no chunk."""
    moved = [arrival for arrival in arrivals if arrival.new_nodes]
    if len(moved) != 1 or list(flows) != [moved[0].flow] or FLEET_FLOW in flows:
        return None
    offer = port.offer_arrived(moved[0], MAX_PUSHED_BYTES)
    if offer is None or offer.more or offer.size_bytes > MAX_PUSHED_BYTES:
        return None
    bodies = (step.body for run in offer.parcel.runs for step in run.steps)
    return offer if all(isinstance(body, bytes) and not may_refer(body) for body in bodies) else None


class PushBudgets:
    def __init__(self) -> None:
        self._room_bytes: dict[Key, int] = {}

    def renew(self, request: Message, room_bytes: int) -> None:
        if len(self._room_bytes) >= MAX_LISTENERS:
            self._room_bytes.clear()
        self._room_bytes[request.sender, request.link] = room_bytes

    def spend(self, key: Key, size_bytes: int) -> bool:
        """False if the device has no room for that much."""
        if self._room_bytes.get(key, 0) < size_bytes:
            return False
        self._room_bytes[key] -= size_bytes
        return True
