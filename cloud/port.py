"""The aggregator's `SyncPort`, which also answers for the nodes that it has trimmed or keeps as late work."""

from __future__ import annotations

from collections.abc import Sequence

from ..proto.errors import PeerError
from ..proto.message_bodies import FlowRequest
from ..proto.parcels import Parcel
from ..sync.history.host import Host
from ..sync.history.port import Arrival, FlowOffer, Offer, SyncPort
from ..sync.storage.chunks import Trimmed
from .trimmed.late_work import LateNodes, late_error


class AggregatorPort(SyncPort):
    def __init__(self, host: Host) -> None:
        super().__init__(host, host.signer.key)
        self.host = host

    def admit(self, sender: bytes, arrivals: Sequence[Arrival]) -> None:
        super().admit(sender, arrivals)
        for arrival in arrivals:
            has_stopped = len(arrival.ends) < len(arrival.parcel.runs) and isinstance(arrival.error, Trimmed | None)
            if has_stopped and (flow := self.host.find(arrival.flow)) and flow.trims:
                try:
                    LateNodes(self.host, flow).take_rest(sender, arrival)
                except PeerError as error:
                    arrival.error = error

    def offer(self, request: FlowRequest, arrival: Arrival, room_bytes: int, withhold: bool) -> FlowOffer:
        with self.host.database.lock:
            if (flow := self.host.find(request.flow)) is None or not flow.trims:
                return super().offer(request, arrival, room_bytes, withhold)
            late = LateNodes(self.host, flow)
            known = list(map(late.knows, request.shared + request.hints))
            is_late = any(late.is_late(node) for node in [*request.shared, *arrival.ends] if not flow.position_of(node))
            try:
                if not is_late and all(map(flow.position_of, request.shared)):
                    return super().offer(request, arrival, room_bytes, withhold)._replace(known=known)
            except Trimmed:
                pass
            # A refusal ends the device's turn, so it comes only once the device has no more to send.
            if request.parcel == Parcel.empty() and not request.hints and all(known) and (request.pulls or is_late):
                arrival.error = late_error(flow.name) if is_late else flow.trimmed()
            return FlowOffer(known, Offer(more=True), flow.chunks.lacking())
