"""The answering side of sync: the aggregator, or a hub that stands in for it. It commits before it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from ...proto import message_bodies as bodies
from ...proto import messages
from ...proto.errors import (
    Corrupted,
    Evicted,
    FlowStateError,
    ForgedMessage,
    NotAllowed,
    PeerError,
    ReplayedMessage,
    Revoked,
    UsageError,
)
from ...proto.identity import RECEIPT, Certificate, flow_digest, read_certificate
from ...proto.limits import MAX_BATCH_BYTES, MAX_FLOWS_PER_MESSAGE, MAX_SYNC_TIPS, MAX_WANTS, MIN_BATCH_BYTES
from ...proto.messages import REQUEST_ID_BYTES, Message, MessageKind, OtherRevocations, Withheld, refusal_of
from ...proto.names import FLEET_FLOW, literal_start
from ...proto.packing import pack
from ...proto.parcels import Parcel
from ..history.port import Arrival, FlowOffer, Offer, SyncPort
from .chunk_exchange import answer_chunks
from .listeners import Listener, Listeners, PushBudgets, offer_to_push
from .range_digests import DigestCache, RangeDigests
from .relay import Relay
from .scopes import Scope, Scopes

Outgoing = tuple[str, bytes]
"""A subject, and the message to publish there."""


class Hold(NamedTuple):
    """After a restore the aggregator takes work in, and hands out only the revocations."""

    restore: bytes
    refusal: Withheld


class Served(NamedTuple):
    """What came of a request."""

    reply: bodies.ReplyBody | FlowStateError
    moved: Sequence[str] = ()
    """The flows of which listeners should be told."""
    arrivals: Sequence[Arrival] = ()


class SeenRequests:
    """Refuses a replay of at least the last `most`. Requests are idempotent, so an older one changes nothing."""

    def __init__(self, most: int) -> None:
        self._most, self._recent, self._older = most, set[bytes](), set[bytes]()

    def refuse_replay(self, request: Message) -> None:
        key = request.sender[:8] + request.request
        if key in self._recent or key in self._older:
            raise ReplayedMessage(f"a request from {request.sender.hex()[:12]} came twice, or was replayed")
        if len(self._recent) >= self._most:
            self._recent, self._older = set(), self._recent
        self._recent.add(key)


class Responder:
    """A hub has its `own` certificate and a `relay`, which decides what it takes. The aggregator has neither.

    `on_report` takes a device's report on itself, and says whether its key is in use in two places.
    """

    def __init__(
        self,
        port: SyncPort,
        listeners: Listeners,
        clock: Callable[[], float],
        *,
        own: Certificate | None = None,
        relay: Relay | None = None,
        on_report: Callable[[Certificate, bodies.DeviceReport], bool] = lambda device, report: False,
    ) -> None:
        self.port, self._listeners, self._clock = port, listeners, clock
        self._own, self._relay, self._on_report = own, relay, on_report
        self._push_budgets = PushBudgets()
        self.scopes = Scopes(port)
        self.hold: Hold | None = None
        self.digests: DigestCache | None = None
        self.gap_s = 0.0

    def member(self, request: Message) -> Certificate:
        certificate = read_certificate(self.port.fleet, request.certificate)
        if certificate.key != request.sender:
            raise ForgedMessage("the certificate belongs to another key")
        self.port.refresh()
        if self.port.is_revoked(certificate.key):
            raise Revoked(f"the key of {certificate.name!r} is revoked; its work stays on the device")
        self.port.add_certificate(certificate)
        return certificate

    def check_revocations(self, request: Message) -> None:
        if request.trust != self.port.revocations:
            raise OtherRevocations("the two sides know different revocations")

    def serve(self, request: Message, device: Certificate) -> Served:
        if request.kind == MessageKind.EXCHANGE:
            return self.exchange(request, device, bodies.ExchangeRequest.read(request.body()))
        self.check_revocations(request)
        if request.kind == MessageKind.FOLLOW:
            return self._follow(request, device, bodies.FollowRequest.read(request.body()))
        if request.kind == MessageKind.COMPARE:
            return Served(self._compare(request, device, bodies.CompareRequest.read(request.body())))
        if request.kind == MessageKind.BASE:
            return Served(self._base(device, bodies.BaseRequest.read(request.body())))
        if request.kind == MessageKind.PAST:
            return Served(self._base(device, bodies.PastRequest.read(request.body())))
        return self._chunks(device, bodies.ChunksRequest.read(request.body()))

    def answer(self, request: Message, reply: bodies.ReplyBody | FlowStateError) -> Outgoing:
        kind = MessageKind.REFUSAL if isinstance(reply, FlowStateError) else MessageKind.REPLY
        body = refusal_of(reply) if isinstance(reply, FlowStateError) else reply
        inbox = request.certificate if request.kind == MessageKind.ENROL else request.sender
        data = self.seal(kind, request.sender, request.link, body, request.request)
        return messages.inbox_subject(self.port.fleet, inbox, request.link), data

    def notices(
        self, flows: Sequence[str], cause: Message | None = None, arrivals: Sequence[Arrival] = ()
    ) -> list[Outgoing]:
        """For those who listen to these flows, but for the sender of `cause`, which brought the `arrivals`."""
        notices, pushed = [], cache(lambda: offer_to_push(self.port, arrivals, flows))
        sender = cause and (cause.sender, cause.link)
        for start in range(0, len(flows), MAX_FLOWS_PER_MESSAGE):
            for listener, moved in self._listeners.to_tell(flows[start : start + MAX_FLOWS_PER_MESSAGE], self._clock()):
                if listener.key != sender and not self.port.is_revoked(listener.certificate.key):
                    offer = pushed()
                    fits = offer is not None and self._push_budgets.spend(listener.key, offer.size_bytes)
                    notices.append(self.notice(listener, moved, offer.parcel if offer and fits else None))
        return notices

    def notice(self, listener: Listener, flows: list[str], parcel: Parcel | None = None) -> Outgoing:
        data = self.seal(MessageKind.NOTICE, *listener.key, bodies.Notice(flows, parcel))
        return messages.inbox_subject(self.port.fleet, *listener.key), data

    def seal(
        self,
        kind: MessageKind,
        receiver: bytes,
        link: bytes,
        body: bodies.MessageBody,
        request: bytes = bytes(REQUEST_ID_BYTES),
    ) -> bytes:
        signer, certificate = self.port.signer, self._own.sealed if self._own else b""
        message = Message(kind, signer.key, receiver, link, request, certificate, messages.payload(body))
        if kind in (MessageKind.HELLO, MessageKind.NOTICE):
            message = message._replace(trust=self.port.revocations)
        elif kind == MessageKind.REPLY and self.hold:
            message = message._replace(trust=self.hold.restore)
        if kind == MessageKind.REPLY and self._own is None:  # even 0, which tells devices that it reads columns
            message = message.with_gap(self.gap_s)
        return message.seal(signer, self.port.fleet)

    def _listen(self, request: Message, device: Certificate, scope: Scope | None, live: bool) -> None:
        if live and scope is not None:
            self._listeners.listen(Listener(device, request.link, scope, self._clock()))

    def _may_use(self, device: Certificate, flow: str) -> bool:
        return device.may_read(flow) and (self._own is None or self._own.may_read(flow))

    def _follow(self, request: Message, device: Certificate, body: bodies.FollowRequest) -> Served:
        scope = self.scopes.extend(device.key, body.scope, body.added)
        self._listen(request, device, scope, body.live)
        needed = self._relay.newly_needed(self._clock(), request) if self._relay else []
        return Served(bodies.FollowReply(scope is not None), needed)

    def _compare(self, request: Message, device: Certificate, body: bodies.CompareRequest) -> bodies.CompareReply:
        scope = self.scopes.get(device.key, body.scope)
        self._listen(request, device, scope, body.live)
        if scope is None:
            return bodies.CompareReply(False, [], False)
        read = partial(self._read_digests, device, scope)
        digests = self.digests.get((body.scope, device.read), read) if self.digests else read()
        answers, room_bytes = [], _room(body.room_bytes)
        self._push_budgets.renew(request, room_bytes)
        for asked in body.ranges:
            if room_bytes <= 0:
                break
            answers.append(answer := digests.answer(asked.prefix, asked.digest))
            room_bytes -= len(pack(answer))
        return bodies.CompareReply(True, answers, body.report is not None and self._on_report(device, body.report))

    def _read_digests(self, device: Certificate, scope: Scope) -> RangeDigests:
        prefixes = set(map(literal_start, scope.patterns))
        summaries = self.port.summaries(
            scope.names, set(map(literal_start, device.read)) if "" in prefixes else prefixes
        )
        return RangeDigests(summaries, lambda name: scope.covers(name) and self._may_use(device, name))

    def exchange(self, request: Message, device: Certificate, body: bodies.ExchangeRequest) -> Served:
        arrivals = [Arrival(asked.flow, asked.parcel) for asked in body.flows]
        if [arrival.flow for arrival in arrivals] != [FLEET_FLOW]:
            self.check_revocations(request)
        for arrival in arrivals:
            if not self._may_use(device, arrival.flow):
                arrival.error = _not_allowed(device, arrival.flow)
            elif self._relay:
                share_bytes = len(request.payload) // len(arrivals)
                arrival.error = self._relay.refusal(request, arrival.flow, arrival.parcel, share_bytes, self._clock())
        refused = {arrival.flow for arrival in arrivals if arrival.error}
        self.port.admit(device.key, [arrival for arrival in arrivals if arrival.error is None])
        replies: list[bodies.FlowReply] = []
        room_bytes, spare_wants, spare_tips = _room(body.room_bytes), MAX_WANTS, MAX_SYNC_TIPS
        for asked, arrival in zip(body.flows, arrivals, strict=True):
            found = FlowOffer([], Offer(more=True))
            if arrival.flow not in refused:  # a parcel that was not admitted does not stop the asker from receiving
                try:
                    found = self._offer(asked, arrival, room_bytes)
                except (Corrupted, Evicted, PeerError) as failure:
                    arrival.error = failure
            if found.offer.size_bytes > room_bytes and room_bytes < _room(body.room_bytes):
                found = found._replace(offer=Offer(more=True), tips=(), rest=None)  # it goes first in a later reply
            room_bytes -= found.offer.size_bytes
            wants = arrival.wants[: max(spare_wants, 1)]
            spare_wants -= len(wants)
            tips = self.port.tips(asked.flow) if asked.asks_tips and not (arrival.error or self.hold) else []
            tips = tips if len(tips) <= spare_tips else []
            spare_tips -= len(tips)
            signs = found.tips and self._own is None
            replies.append(
                bodies.FlowReply(
                    known=found.known,
                    held_runs=len(arrival.ends),
                    wants=wants,
                    parcel=found.offer.on_wire(body.columns and not any(one.parcel.is_packed for one in replies)),
                    more=found.offer.more,
                    receipt=self.port.signer.sign(RECEIPT, flow_digest(asked.flow, found.tips)) if signs else b"",
                    lacking=found.lacking,
                    refusal=refusal_of(arrival.error) if arrival.error else None,
                    page=found.rest,
                    tips=tips or None,
                )
            )
        self._push_budgets.renew(request, room_bytes)
        return Served(bodies.ExchangeReply(replies), [one.flow for one in arrivals if one.new_nodes], arrivals)

    def _offer(self, asked: bodies.FlowRequest, arrival: Arrival, room_bytes: int) -> FlowOffer:
        hold = None if asked.flow == FLEET_FLOW else self.hold
        found = self.port.offer(asked, arrival, room_bytes, withhold=hold is not None)
        # A refusal ends the device's turn, so it comes only once the device has no more to send.
        if hold and found.withheld and asked.parcel == Parcel.empty() and not asked.hints:
            arrival.error = hold.refusal
        return found

    def _base(self, device: Certificate, body: bodies.BaseRequest | bodies.PastRequest) -> bodies.ReplyBody:
        """Only the aggregator is asked. One flow's refusal must not end the device's whole round."""
        try:
            if not device.may_read(body.flow) or body.flow == FLEET_FLOW:
                raise _not_allowed(device, body.flow)
            if self.hold:
                raise self.hold.refusal
            return self.port.bases.answer(body, _room(body.room_bytes))
        except (Corrupted, Evicted, PeerError, UsageError) as error:
            if isinstance(body, bodies.BaseRequest):
                return bodies.BaseReply(False, refusal=refusal_of(error))
            return bodies.PastReply(Parcel.empty(), False, refusal_of(error))

    def _chunks(self, device: Certificate, body: bodies.ChunksRequest) -> Served:
        withheld = body.wants if self.hold else []
        if self.hold and withheld and not body.offers and not body.pieces and body.list_after < 0:
            return _chunks_refused(self.hold.refusal)  # as in `_offer`
        if not device.may_read(body.flow):
            return _chunks_refused(_not_allowed(device, body.flow))
        passed_on = self._relay and self._may_use(device, body.flow) and self._relay.pass_on(body.flow, body.wants)
        try:
            allowed = body._replace(wants=[]) if withheld else body
            reply, complete = answer_chunks(self.port, device.key, allowed, _room(body.room_bytes))
        except (NotAllowed, ForgedMessage, Corrupted) as error:
            return _chunks_refused(error)
        return Served(
            reply._replace(settled=len(withheld) or reply.settled), [body.flow] if complete or passed_on else []
        )


def _room(asked_bytes: int) -> int:
    return min(max(asked_bytes, MIN_BATCH_BYTES), MAX_BATCH_BYTES)


def _not_allowed(device: Certificate, flow: str) -> NotAllowed:
    return NotAllowed(f"{device.name!r} may not use the flow {flow!r}")


def _chunks_refused(error: FlowStateError) -> Served:
    return Served(bodies.ChunksReply([], [], 0, [], 0, 0, refusal_of(error)))
