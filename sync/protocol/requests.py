"""Asking the aggregator, or a peer, one thing at a time, over a network that loses, repeats and reorders.

Every request is idempotent. One that goes unanswered is not repeated: the next is built afresh from what is known.
The first answer to any of them counts, since on a slow link it may only have been late.
Only this module knows how many requests are in flight: each carries the handler of its own reply.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from ...proto import messages
from ...proto.errors import FlowStateError, ForgedMessage, NetworkError, PeerError, ReplayedMessage, Revoked
from ...proto.identity import Signer
from ...proto.message_bodies import Refusal, RequestBody
from ...proto.messages import REQUEST_ID_BYTES, Message, MessageKind
from .election import Peer
from .pace import Pace

log = logging.getLogger("flowstate.sync")

MAX_TIMEOUT_S = 60.0
MAX_BACKOFF_S = 5.0
_REMEMBERED_REQUESTS = 8


class Reply(NamedTuple):
    body: Any
    """Still to be read as the record that the request expects."""
    now: float
    late: bool
    """Whether its request had been given up."""


class Request(NamedTuple):
    kind: MessageKind
    body: RequestBody
    on_reply: Callable[[Reply], bool | None]
    """Returns True if there was more to send than fitted."""
    revocations: bytes = b""


class Identity(NamedTuple):
    """Who asks."""

    signer: Signer
    fleet: bytes
    certificate: bytes
    link: bytes
    """Tells apart the processes that share a key."""
    invitation: Signer | None = None
    """While enrolling, the key that logs in to the broker and owns the inbox."""


def _raise(error: FlowStateError) -> None:
    raise error


class Requests:
    """A `Machine` that asks whatever `next_request` gives it, of `peer` or else of the aggregator.

    `on_refusal` raises, unless the refusal only says what to do first. `on_notice` gets what answers no request.
    """

    def __init__(
        self,
        identity: Identity,
        random: Callable[[int], bytes],
        pace: Pace,
        next_request: Callable[[float], Request | None],
        *,
        peer: Peer | None = None,
        on_notice: Callable[[Message, float], None] = lambda message, now: None,
        on_refusal: Callable[[FlowStateError], None] = _raise,
        on_failure: Callable[[FlowStateError], None] = lambda error: None,
    ) -> None:
        self.identity, self._random, self.pace, self._next_request = identity, random, pace, next_request
        self._on_notice, self._on_refusal, self._on_failure = on_notice, on_refusal, on_failure
        self.fleet = fleet = identity.fleet
        self.login = identity.invitation or identity.signer
        self.partner, self.partner_name = fleet, "the aggregator"
        self.request_subject = messages.request_subject(fleet)
        if peer:
            self.partner, self.partner_name = peer.certificate.key, f"the peer {peer.certificate.name!r}"
            self.request_subject = messages.inbox_subject(fleet, self.partner, peer.link)
        self.inbox_subject = messages.inbox_subject(fleet, self.login.key, identity.link)
        self.broadcast_subject = "" if identity.invitation else messages.broadcast_subject(fleet)
        self.unanswered = self.bytes_sent = self.bytes_received = 0
        self.failures = 0
        """Requests in a row that were refused or lost."""
        self.error: FlowStateError | None = None
        """Why the latest request failed."""
        self.rejected: PeerError | None = None
        """Why a message was last ignored."""
        self._resume_at = -inf
        self._expires_at: float | None = None  # of the request in flight
        self._asked: dict[bytes, tuple[Request, float]] = {}  # since the last answer, with the time of each

    @property
    def in_flight(self) -> bool:
        """Whether a request is under way, and none has timed out since the last answer."""
        return self._expires_at is not None and not self.unanswered

    @property
    def idle(self) -> bool:
        return self._expires_at is None and self.error is None

    def awaits(self, message: Message) -> bool:
        return message.sender == self.partner and message.request in self._asked

    def forget_earlier(self) -> None:
        """Take no answer to any request that has been made so far."""
        self._asked.clear()

    def poll(self, now: float) -> bytes | None:
        if self._expires_at is not None:
            if now < self._expires_at:
                return None
            self._expires_at = None
            self.unanswered += 1
            self.pace.scale(0.5)
            self._fail(NetworkError(f"{self.partner_name} does not answer"))
        if self.pace.free_at > now:
            self._resume_at = max(self._resume_at, self.pace.free_at)
        if now < self._resume_at:
            return None
        self._resume_at = -inf
        try:
            request = self._next_request(now)
            if request is None:
                return None
            request_id, payload = self._random(REQUEST_ID_BYTES), messages.payload(request.body)
        except FlowStateError as error:
            self._back_off(error, now)
            return None
        own = self.identity
        route = own.signer.key, self.partner, own.link, request_id
        data = Message(request.kind, *route, own.certificate, payload, request.revocations).seal(own.signer, self.fleet)
        if self.pace.cap_bytes_per_s < inf:
            self.pace.free_at = now + len(data) / self.pace.cap_bytes_per_s
        self._expires_at = now + min(self.pace.timeout_s * 1.5 ** min(self.unanswered, 16), MAX_TIMEOUT_S)
        self._asked[request_id] = request, now
        if len(self._asked) > _REMEMBERED_REQUESTS:
            del self._asked[next(iter(self._asked))]
        self.bytes_sent += len(data)
        self.pace.moved(len(data))
        return data

    def poll_peers(self, now: float) -> list[tuple[str, bytes]]:
        return []

    def deadline(self, idle_until: float = inf) -> float:
        if self._expires_at is not None:
            return self._expires_at
        return idle_until if self._resume_at == -inf else self._resume_at

    def receive(self, data: bytes, now: float) -> None:
        if message := self.open(data):
            self.take(message, len(data), now)

    def open(self, data: bytes) -> Message | None:
        """None unless its signature and address are right."""
        try:
            return messages.open_message(data, self.fleet, self.identity.signer.key)
        except PeerError as error:
            self.reject(error)
            return None

    def reject(self, error: PeerError) -> None:
        self.rejected = error
        log.log(logging.DEBUG if isinstance(error, ReplayedMessage) else logging.WARNING, "ignored: %s", error)

    def take(self, message: Message, size_bytes: int, now: float) -> None:
        """Take a message that has been opened."""
        if message.kind == MessageKind.HELLO:
            return
        self.bytes_received += size_bytes
        self.pace.moved(size_bytes)
        try:
            if message.sender != self.partner:
                raise ForgedMessage(f"a message was not signed by {self.partner_name}")
            if message.kind in (MessageKind.NOTICE, MessageKind.ANNOUNCE):
                self._on_notice(message, now)
                return
            if message.request not in self._asked:
                raise ReplayedMessage("a reply came late, twice, or was replayed")
        except PeerError as error:
            self.reject(error)
            return
        answered, sent_at = self._asked[message.request]
        late = self._expires_at is None or message.request != next(reversed(self._asked))
        self._asked, self._expires_at, self.unanswered = {}, None, 0
        try:
            if message.kind != MessageKind.REPLY:
                self._on_refusal(messages.error_of(Refusal.read(message.body()), self.partner_name))
                return
            self.pace.measured(now - sent_at, bool(answered.on_reply(Reply(message.body(), now, late))))
            self.error, self.failures = None, 0
        except FlowStateError as error:
            self._back_off(error, now)

    def connected(self, now: float) -> None:
        self._expires_at = None
        self._resume_at = now

    def unreachable(self, reason: str, now: float) -> None:
        if self._expires_at is not None and not self.failures:
            self.pace.cut()
        self._expires_at = None
        self._back_off(NetworkError(reason), now)

    def hurry(self, now: float) -> None:
        """There is reason to think that the other side is back, so cut a long wait short."""
        self._resume_at = min(self._resume_at, now)
        if self._expires_at is not None and self.unanswered:
            self._expires_at = min(self._expires_at, now + self.pace.timeout_s)

    def jitter(self) -> float:
        return self._random(1)[0] / 255

    def _back_off(self, error: FlowStateError, now: float) -> None:
        self.failures += 1
        wait_s = min(MAX_BACKOFF_S, 0.05 * 2 ** min(self.failures, 10))
        if isinstance(error, messages.Busy):
            wait_s = min(max(wait_s, error.wait_s), MAX_TIMEOUT_S)
        elif isinstance(error, Revoked):
            wait_s = MAX_TIMEOUT_S
        self._resume_at = now + wait_s * (0.5 + self.jitter() / 2)
        self._fail(error)

    def _fail(self, error: FlowStateError) -> None:
        self.error = error
        self._on_failure(error)


def is_transient(error: FlowStateError) -> bool:
    """Whether waiting may cure it."""
    return isinstance(error, NetworkError | messages.Unavailable)
