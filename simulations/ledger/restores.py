"""What an aggregator that was restored may do, judged by its messages and by the nodes on each disk."""

from __future__ import annotations

from ...proto.message_bodies import ChunksReply, ChunksRequest, ExchangeReply, ExchangeRequest, Notice
from ...proto.messages import Message, MessageKind
from ...proto.names import FLEET_FLOW
from ...proto.nodes import NodeKind
from ...proto.parcels import Parcel
from ..violations import RESTORE
from .holdings import Holdings
from .revocations import Revocations


class Restores:
    def __init__(self, ledger: Holdings, revocations: Revocations, cloud: str) -> None:
        self._ledger, self._cloud, self._revocations = ledger, cloud, revocations
        self.invitations: set[bytes] = set()
        """The keys of those that were made since the last restore."""
        self._enrolled: set[tuple[bytes, bytes]] = set()
        self._owed: dict[str, set[bytes]] = {}
        """The revocations and erasures that each device held, and that the restore took from the aggregator."""
        self._members: set[bytes] | None = None
        """Those that the restored database knew. None once it may hand data out."""
        self._heard: set[bytes] = set()

    def restored(self, before: set[bytes], members: set[bytes]) -> None:
        """The aggregator held the nodes `before`."""
        ledger = self._ledger
        headers = ((node, ledger.headers[node]) for node in before - ledger.nodes_of(self._cloud))
        lost = {node for node, header in headers if header.flow == FLEET_FLOW or header.kind == NodeKind.ERASE}
        self._owed = {name: ledger.nodes_of(name) & lost for name in ledger.keys if name != self._cloud}
        self.invitations, self._members, self._heard = set(), members, set()

    def confirmed(self) -> None:
        self._members = None

    def answered(self, request: Message, messages: list[Message]) -> None:
        ledger = self._ledger
        if request.kind == MessageKind.ENROL:
            enrolment = request.certificate, request.sender
            if messages[-1].kind == MessageKind.REPLY and enrolment not in self._enrolled:
                self._enrolled.add(enrolment)
                if request.certificate not in self.invitations:
                    ledger.violate(RESTORE, "a device enrolled with an invitation from before the restore")
        elif self._members is not None:
            self._heard.add(request.sender)
            members = self._members - self._revocations.revoked(self._cloud)
            reported = members & self._heard & {ledger.keys[name] for name in self._owed if self._has_sent_all(name)}
            if 2 * len(reported) > len(members):
                self._members = None
            elif flows := sorted(flow for message in messages for flow in _handed_out(request, message)):
                detail = f"it handed out {flows[0]!r} when {len(reported)} of {len(members)} members had reported"
                ledger.violate(RESTORE, detail)

    def _has_sent_all(self, device: str) -> bool:
        held, headers = self._ledger.held, self._ledger.headers
        owed = ((node, headers[node].flow) for node in self._owed[device])
        return all(node in held[self._cloud][flow] or node not in held[device][flow] for node, flow in owed)


def _handed_out(request: Message, message: Message) -> set[str]:
    """The flows of which the message carries nodes or large values."""
    parcels: list[tuple[str, Parcel]] = []
    if message.kind == MessageKind.NOTICE:
        notice = Notice.read(message.body())
        parcels = [(notice.flows[0], notice.parcel)] if notice.parcel else []
    elif message.kind == MessageKind.REPLY and request.kind == MessageKind.EXCHANGE:
        pairs = zip(ExchangeRequest.read(request.body()).flows, ExchangeReply.read(message.body()).flows, strict=True)
        parcels = [(asked.flow, given.parcel) for asked, given in pairs]
    elif message.kind == MessageKind.REPLY and request.kind == MessageKind.CHUNKS:
        return {ChunksRequest.read(request.body()).flow} if ChunksReply.read(message.body()).pieces else set()
    return {flow for flow, parcel in parcels if parcel != Parcel.empty()} - {FLEET_FLOW}
