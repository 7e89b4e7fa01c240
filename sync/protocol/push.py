"""Which notices carry the nodes that they announce, and so spare their receiver a round trip.

Nobody asked for those bytes, and they must not fill a slow link. So a device gets no more between two of its requests
than the last one had room for.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ...proto.errors import FlowStateError
from ...proto.limits import MAX_PUSHED_BYTES
from ...proto.messages import Message
from ...proto.names import FLEET_FLOW
from ...proto.records import may_refer
from ..history.admission import Arrival
from ..history.host import Host
from ..history.parcels import Offer, offer_nodes
from .followers import MAX_LISTENERS


class _Arrived(NamedTuple):
    cause: bytes
    flow: str
    parents: list[bytes]
    ends: list[int]


class Pushing:
    def __init__(self, host: Host, fleet: bytes) -> None:
        self._host, self._fleet = host, fleet
        self._room_bytes: dict[tuple[bytes, bytes], int] = {}
        self._arrived: _Arrived | None = None

    def asked(self, request: Message, room_bytes: int) -> None:
        if len(self._room_bytes) >= MAX_LISTENERS:
            self._room_bytes.clear()
        self._room_bytes[request.sender, request.link] = room_bytes

    def arrived(self, request: Message, arrivals: list[Arrival]) -> None:
        moved = [arrival for arrival in arrivals if arrival.new_nodes]
        self._arrived = None
        if len(moved) == 1 and (one := moved[0]).flow != FLEET_FLOW:
            self._arrived = _Arrived(request.sender + request.request, one.flow, one.parcel.runs[0].parents, one.ends)

    def offer(self, cause: Message | None, flows: Sequence[str]) -> Offer | None:
        """The nodes that `cause` has just brought, if they are few, of one flow, and need no chunk."""
        arrival, self._arrived = self._arrived, None
        if not (cause and arrival and arrival.cause == cause.sender + cause.request and list(flows) == [arrival.flow]):
            return None
        with suppress(FlowStateError):  # the request that follows a plain notice reports it
            flow = self._host.ensure(arrival.flow)
            below = filter(None, map(flow.position_of, arrival.parents))
            # Read back from the store, since an erasure may have overtaken what was sent.
            offer = offer_nodes(self._host, flow, self._fleet, flow.graph.unseen(arrival.ends, below), MAX_PUSHED_BYTES)
            bodies = (step.body for run in offer.parcel.runs for step in run.steps)
            plain = all(isinstance(body, bytes) and not may_refer(body) for body in bodies)
            return offer if plain and not offer.more and offer.size_bytes <= MAX_PUSHED_BYTES else None
        return None

    def spend(self, key: bytes, link: bytes, size_bytes: int) -> bool:
        """False if the device has no room for that much."""
        if self._room_bytes.get((key, link), 0) < size_bytes:
            return False
        self._room_bytes[key, link] -= size_bytes
        return True
