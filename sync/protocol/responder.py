"""The answering side of sync: the aggregator, or a device that stands in for it. It commits before it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from ...proto import messages
from ...proto.errors import (
    Corrupted,
    FlowStateError,
    ForgedMessage,
    MalformedMessage,
    NotAllowed,
    PeerError,
    ReplayedMessage,
    Revoked,
)
from ...proto.identity import RECEIPT, Certificate, flow_digest, read_certificate
from ...proto.limits import MAX_BATCH_BYTES, MAX_FLOWS_PER_MESSAGE, MAX_SYNC_TIPS, MAX_WANTS, MIN_BATCH_BYTES
from ...proto.messages import REQUEST_ID_BYTES, Message, MessageKind, OtherRevocations, Withheld, refusal
from ...proto.names import FLEET_FLOW, is_name, literal_start
from ...proto.packing import array_of, fields, pack
from ...proto.parcels import Parcel, Want, check_one_packed, read_wants
from ..history.admission import Arrival, accept
from ..history.host import Host
from ..history.parcels import Offer, offer_pieces
from .chunk_exchange import answer_chunks
from .followers import Followers, Listener, Scope
from .push import Pushing
from .range_digests import Inventory, marked
from ..history.read_ahead import ReadAhead
from .relay import Relay
from .sweep import spans_after

Outgoing = tuple[str, bytes]
"""A subject, and the message to publish there."""

_REMEMBERED_REQUESTS = 65_536


class Hold(NamedTuple):
    """After a restore the aggregator takes work in, and hands out only the revocations."""

    restore: bytes
    refusal: Withheld


class _Entry(NamedTuple):
    shared: list[bytes]
    hints: list[bytes]
    pulls: bool
    wants: list[Want]
    arrival: Arrival
    after: bytes | None
    """In a sweep, the last node that the asker was given."""


class Responder:
    """`own` is the certificate of a device that answers; the aggregator has none. Callers hold the database's lock."""

    def __init__(self, host: Host, fleet: bytes, own: Certificate | None, clock: Callable[[], float]) -> None:
        self._host, self._fleet, self._own, self._clock = host, fleet, own, clock
        self.followers = Followers(host.database)
        self.relay = Relay(host, self.followers) if own else None
        """Decides which flows a device takes. The aggregator takes all."""
        self.hold: Hold | None = None
        self.read_ahead = ReadAhead(host, fleet)
        self._pushing = Pushing(host, fleet)
        self._answered: dict[bytes, None] = {}
        self.on_report: Callable[[Certificate, Any], bool] = lambda device, report: False
        """Takes a device's report on itself, and says whether its key is in use in two places."""
        self.on_arrivals: Callable[[Certificate, list[Arrival]], None] = lambda device, arrivals: None

    def refuse_replay(self, request: Message) -> None:
        """Requests are idempotent, so one too old to be remembered does no harm."""
        key = request.sender[:8] + request.request
        if key in self._answered:
            raise ReplayedMessage(f"a request from {request.sender.hex()[:12]} came twice, or was replayed")
        self._answered[key] = None
        if len(self._answered) > _REMEMBERED_REQUESTS:
            self._answered = dict.fromkeys(list(self._answered)[_REMEMBERED_REQUESTS // 2 :])

    def member(self, request: Message) -> Certificate:
        certificate = read_certificate(self._fleet, request.certificate)
        if certificate.key != request.sender:
            raise ForgedMessage("the certificate belongs to another key")
        self._host.refresh()
        if certificate.key in self._host.trust.revoked:
            raise Revoked(f"the key of {certificate.name!r} is revoked; its work stays on the device")
        self._host.store.add_certificate(certificate)
        return certificate

    def serve(self, request: Message, device: Certificate) -> tuple[list[Any], list[str]]:
        """The reply's body, and the flows that have moved."""
        if request.kind == MessageKind.EXCHANGE:
            return self._exchange(request, device)
        self.check_trust(request)
        if request.kind == MessageKind.FOLLOW:
            scope_id, live, added = fields(request.body(), "a request to follow", bytes, bool, list)
            scope = self.followers.extend(device.key, scope_id, added)
            self._listen(request, device, scope, live)
            return [scope is not None], self.relay.newly_needed(self._clock(), request) if self.relay else []
        if request.kind == MessageKind.COMPARE:
            return self._compare(request, device), []
        body = fields(request.body(), "a request for chunks", str, int, list, list, list, int)
        if self.hold and body[4]:
            return self._take_chunks_only(device, body, self.hold.refusal)
        usable = is_name(body[0]) and self._may_use(device, body[0])
        wanted = usable and self.relay is not None and self.relay.pass_on(body[0], read_wants(body[4]))
        reply, complete = answer_chunks(self._host, device, _room(body[1]), body)
        return reply, body[:1] if complete or wanted else []

    def _take_chunks_only(self, device: Certificate, body: list[Any], why: Withheld) -> tuple[list[Any], list[str]]:
        """A refusal ends the device's turn, so it comes only once the device has no more to send."""
        name, room_bytes, offers, pieces, wants, after = body
        if not offers and not pieces and after < 0:
            return [[], [], 0, [], 0, 0, refusal(why)], []
        reply, complete = answer_chunks(self._host, device, _room(room_bytes), [*body[:4], [], after])
        return [*reply[:2], len(wants), *reply[3:]], [name] if complete else []

    def answer(self, request: Message, outcome: list[Any] | FlowStateError) -> Outgoing:
        refused = isinstance(outcome, FlowStateError)
        body = refusal(outcome) if isinstance(outcome, FlowStateError) else outcome
        inbox = request.certificate if request.kind == MessageKind.ENROL else request.sender
        kind = MessageKind.REFUSAL if refused else MessageKind.REPLY
        data = self.seal(kind, request.sender, request.link, body, request.request)
        return messages.inbox_subject(self._fleet, inbox, request.link), data

    def notices(self, flows: Sequence[str], cause: Message | None = None) -> list[Outgoing]:
        """For those who listen to these flows, but for the sender of `cause`."""
        notices, offers = [], cache(lambda: self._pushing.offer(cause, flows))
        for start in range(0, len(flows), MAX_FLOWS_PER_MESSAGE):
            for listener, moved in self.followers.to_tell(flows[start : start + MAX_FLOWS_PER_MESSAGE], self._clock()):
                key, link = listener.certificate.key, listener.link
                if key not in self._host.trust.revoked and not (cause and (key, link) == (cause.sender, cause.link)):
                    offer = offers()
                    fits = offer is not None and self._pushing.spend(key, link, offer.size_bytes)
                    notices.append(self.notice(listener, moved, offer.parcel if offer and fits else None))
        return notices

    def notice(self, listener: Listener, flows: list[str], parcel: Parcel | None = None) -> Outgoing:
        key, link = listener.certificate.key, listener.link
        return messages.inbox_subject(self._fleet, key, link), self.seal(MessageKind.NOTICE, key, link, [flows, parcel])

    def seal(
        self, kind: MessageKind, receiver: bytes, link: bytes, body: Any, request: bytes = bytes(REQUEST_ID_BYTES)
    ) -> bytes:
        signer, certificate = self._host.signer, self._own.sealed if self._own else b""
        message = Message(kind, signer.key, receiver, link, request, certificate, messages.payload(body))
        if kind in (MessageKind.HELLO, MessageKind.NOTICE):
            message = message._replace(trust=self._host.trust.digest)
        elif kind == MessageKind.REPLY and self.hold:
            message = message._replace(trust=self.hold.restore)
        return message.seal(signer, self._fleet)

    def check_trust(self, request: Message) -> None:
        if request.trust != self._host.trust.digest:
            raise OtherRevocations("the two sides know different revocations")

    def _listen(self, request: Message, device: Certificate, scope: Scope | None, live: bool) -> None:
        if live and scope is not None:
            self.followers.listen(Listener(device, request.link, scope, self._clock()))

    def _may_use(self, device: Certificate, flow: str) -> bool:
        return device.may_read(flow) and (self._own is None or self._own.may_read(flow))

    def _compare(self, request: Message, device: Certificate) -> list[Any]:
        kinds = bytes, bool, int, list, (list, type(None))
        scope_id, live, room_bytes, ranges, report = fields(request.body(), "a comparison", *kinds)
        scope = self.followers.scope(device.key, scope_id)
        self._listen(request, device, scope, live)
        if scope is None:
            return [False, [], False]
        prefixes = set(map(literal_start, scope.patterns))
        summaries = self._host.store.summaries(
            scope.names, set(map(literal_start, device.read)) if "" in prefixes else prefixes
        )
        inventory = Inventory(
            {
                name: marked(summary.digest, summary.lacking)
                for name, summary in summaries.items()
                if scope.covers(name) and self._may_use(device, name)
            }
        )
        answers, room_bytes = [], _room(room_bytes)
        self._pushing.asked(request, room_bytes)
        for item in array_of(ranges, "the ranges", list, MAX_FLOWS_PER_MESSAGE):
            if room_bytes <= 0:
                break
            answers.append(inventory.answer(*fields(item, "a range", bytes, bytes)))
            room_bytes -= len(pack(answers[-1]))
        return [True, answers, report is not None and self.on_report(device, report)]

    def _exchange(self, request: Message, device: Certificate) -> tuple[list[Any], list[str]]:
        asked_bytes, items = fields(request.body(), "an exchange", int, list)
        check_one_packed(array_of(items, "the exchanges", list, MAX_FLOWS_PER_MESSAGE), 5)
        entries = [_read_entry(item) for item in items]
        arrivals = [entry.arrival for entry in entries]
        if [arrival.flow for arrival in arrivals] != [FLEET_FLOW]:
            self.check_trust(request)
        for arrival in arrivals:
            if not self._may_use(device, arrival.flow):
                arrival.error = NotAllowed(f"{device.name!r} may not use the flow {arrival.flow!r}")
            elif self.relay:
                share_bytes = len(request.payload) // len(arrivals)
                arrival.error = self.relay.refusal(request, arrival.flow, arrival.parcel, share_bytes, self._clock())
        refused = {arrival.flow for arrival in arrivals if arrival.error}
        accept(self._host, self._fleet, device.key, [arrival for arrival in arrivals if arrival.error is None])
        replies, room_bytes, spare_wants = [], _room(asked_bytes), MAX_WANTS
        for entry in entries:
            arrival = entry.arrival
            known: list[bool] = []
            offer, receipt, lacking = Offer(more=True), b"", 0
            if arrival.flow not in refused:
                try:
                    # A refused parcel does not stop the asker from receiving.
                    known, offer, receipt, lacking = self._offer(entry, room_bytes)
                except (Corrupted, PeerError) as failure:
                    arrival.error = failure
            if offer.size_bytes > room_bytes and room_bytes < _room(asked_bytes):
                offer, receipt = Offer(more=True), b""  # it goes first in a later reply
            room_bytes -= offer.size_bytes
            wants = arrival.wants[: max(spare_wants, 1)]
            spare_wants -= len(wants)
            error = arrival.error and refusal(arrival.error)
            replies.append([known, len(arrival.ends), wants, offer.on_wire(), offer.more, receipt, lacking, error])
        self.on_arrivals(device, arrivals)
        self._pushing.asked(request, room_bytes)
        self._pushing.arrived(request, arrivals)
        return replies, [arrival.flow for arrival in arrivals if arrival.new_nodes]

    def _offer(self, entry: _Entry, room_bytes: int) -> tuple[list[bool], Offer, bytes, int]:
        named, flow = entry.shared + entry.hints, self._host.find(entry.arrival.flow)
        if flow is None:
            return [False] * len(named), Offer(), b"", 0
        positions = [flow.position_of(node) for node in named]
        known, lacking = [position is not None for position in positions], flow.chunks.lacking()
        if not entry.pulls or not all(known[: len(entry.shared)]) or room_bytes <= 0:
            return known, Offer(more=True), b"", lacking
        hold = None if flow.name == FLEET_FLOW else self.hold
        if not hold and (pieces := offer_pieces(flow, entry.wants, room_bytes)).size_bytes:
            return known, pieces, b"", lacking
        tips = flow.tips()
        spans = flow.graph.unseen(tips, [*filter(None, positions), *entry.arrival.ends])
        if entry.after and (reached := flow.position_of(entry.after)):
            spans = spans_after(flow.graph, spans, reached)
        if hold and spans:
            if entry.arrival.parcel == Parcel.empty() and not entry.hints:  # only now, as a refusal ends its turn
                entry.arrival.error = hold.refusal
            return known, Offer(more=True), b"", lacking
        offer = self.read_ahead.offer(flow, spans, room_bytes)
        level = tips and not offer.more and self._own is None
        return (
            known,
            offer,
            self._host.signer.sign(RECEIPT, flow_digest(flow.name, tips.values())) if level else b"",
            lacking,
        )


def _room(asked_bytes: int) -> int:
    return min(max(asked_bytes, MIN_BATCH_BYTES), MAX_BATCH_BYTES)


def _read_entry(item: Any) -> _Entry:
    name, shared, hints, pulls, wants, parcel = fields(item[:6], "an exchange", str, list, list, bool, list, list)
    (after,) = array_of(item[6:], "the place in a sweep", bytes, 1, 32) or [None]
    if not is_name(name):
        raise MalformedMessage("an exchange names an impossible flow")
    for ids in shared, hints:
        array_of(ids, "the nodes named in an exchange", bytes, MAX_SYNC_TIPS, 32)
    return _Entry(shared, hints, pulls, read_wants(wants), Arrival(name, Parcel.read(parcel)), after)
