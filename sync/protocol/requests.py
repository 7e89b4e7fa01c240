"""Asking the aggregator, or a peer, with a window of requests, over a network that loses, repeats and reorders.

- Every request is idempotent. One that goes unanswered is not repeated: the next is built afresh from what is known.
- Each ends in its `on_reply`, or in `on_lost` if there is none or that raises. A later answer is marked as late.
- While requests fail, only one is in flight.
- An answer is progress if its request was new. A long run of the same requests is a failure.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from ...proto import messages
from ...proto.errors import (
    FlowStateError,
    ForgedMessage,
    MalformedMessage,
    NetworkError,
    PeerError,
    ReplayedMessage,
    Revoked,
)
from ...proto.identity import Signer
from ...proto.limits import MAX_REQUESTS_IN_FLIGHT
from ...proto.message_bodies import Refusal, RequestBody
from ...proto.messages import REQUEST_ID_BYTES, Message, MessageKind
from .election import Peer
from .pace import Pace

log = logging.getLogger("flowstate.sync")

MAX_TIMEOUT_S = 60.0
MAX_BACKOFF_S = 5.0
MAX_LARGE_IN_FLIGHT = MAX_REQUESTS_IN_FLIGHT * 3 // 4
"""The rest of the window is kept for small changes, as is a share of its bytes."""
_SMALL_SHARE = 1 / 8
_MAX_REPEATS, _REMEMBERED = 32, 256
_FIRST_KINDS = (MessageKind.ENROL, *messages.REQUESTS)
_UPGRADE = "if it runs FlowState 0.1.0, upgrade it"
_STALE_S = 10.0
"""A wide window that has not been used for so long says nothing of the link."""


class Reply(NamedTuple):
    body: Any
    """Still to be read as the record that the request expects."""
    now: float
    late: bool
    """Whether its request had been given up. What it brings may be kept, but it says nothing of the present."""
    size_bytes: int


class Request(NamedTuple):
    kind: MessageKind
    body: RequestBody
    on_reply: Callable[[Reply], bool | None]
    """Returns True if there was more to send than fitted."""
    on_lost: Callable[[], None] = lambda: None
    reply_bytes: int = 0
    """What a large reply is expected to take."""
    urgent: bool = False
    """Whether it is a small change, which need not wait for room in the window."""
    revocations: bytes = b""


@dataclass(slots=True)
class _Flight:
    request: Request
    digest: int
    size_bytes: int
    sent_at: float
    delivered_bytes: int
    """The count when it was sent."""
    waits_since: float
    """When it was sent, or the last request ahead of it was answered."""
    overtaken: bool = False
    """Whether a later request was answered. Then the other side is there, and only this one may be lost."""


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
        self.partner_reads_columns = False
        """Peers are not asked, and an aggregator of the first release does not."""
        self._most_in_flight = MAX_REQUESTS_IN_FLIGHT
        self.unanswered = self.bytes_sent = self.bytes_received = 0
        self.parts_moved = 0
        """Answers to requests that were not the same as an earlier one."""
        self._answered: deque[int] = deque(maxlen=_REMEMBERED)
        self._repeats = 0
        self.failures = 0
        """Requests in a row that were refused or lost."""
        self.error: FlowStateError | None = None
        """Why the latest request failed."""
        self.rejected: PeerError | None = None
        """Why a message was last ignored."""
        self._resume_at = -inf
        self._hurried_at = self._widened_at = inf
        self._flights: dict[bytes, _Flight] = {}  # in the order of sending
        self._given_up: dict[bytes, _Flight] = {}
        self._delivered_bytes = 0

    @property
    def in_flight(self) -> bool:
        """Whether a request is under way, and none has timed out since the last answer."""
        return bool(self._flights) and not self.unanswered

    @property
    def may_be_moving(self) -> bool:
        """Whether a request is under way, with no failure since the last answer but for one timeout."""
        return bool(self._flights) and self.unanswered <= 1 and not self.failures

    @property
    def idle(self) -> bool:
        return not self._flights and self.error is None

    @property
    def has_room(self) -> bool:
        """Whether a request of any size may go."""
        flights = self._flights.values()
        if all(flight.request.urgent for flight in flights):
            return True
        return len(flights) < MAX_LARGE_IN_FLIGHT and self._bytes_in_flight() < self.pace.window_bytes

    @property
    def has_room_for_urgent(self) -> bool:
        urgent_bytes = sum(flight.size_bytes for flight in self._flights.values() if flight.request.urgent)
        return urgent_bytes < _SMALL_SHARE * self.pace.window_bytes or self._bytes_in_flight() < self.pace.window_bytes

    @property
    def times_out_at(self) -> float:
        """When the other side will have been silent for too long."""
        first = next((flight for flight in self._flights.values() if not flight.overtaken), None)
        if first is None:
            return inf
        patience_s = min(self.pace.timeout_s * 1.5 ** min(self.unanswered, 16), MAX_TIMEOUT_S)
        return min(first.waits_since + patience_s, self._hurried_at + self.pace.timeout_s)

    def is_asking(self, kind: MessageKind) -> bool:
        return any(flight.request.kind == kind for flight in self._flights.values())

    def awaits(self, message: Message) -> bool:
        return message.sender == self.partner and (
            message.request in self._flights or message.request in self._given_up
        )

    def forget_all(self) -> None:
        """Take no answer to any request that has been made so far."""
        self._give_up(list(self._flights))
        self._given_up.clear()

    def _bytes_in_flight(self) -> int:
        return sum(flight.size_bytes + flight.request.reply_bytes for flight in self._flights.values())

    @property
    def _is_closed(self) -> bool:
        return len(self._flights) >= (self._most_in_flight if self.error is None else 1)

    def _lost_at(self, flight: _Flight) -> float:
        return flight.waits_since + min(self.pace.timeout_s, MAX_TIMEOUT_S) if flight.overtaken else inf

    def _give_up(self, ids: list[bytes]) -> None:
        self._hurried_at = inf
        for request_id in ids:
            self._given_up[request_id] = flight = self._flights.pop(request_id)
            flight.request.on_lost()
        for request_id in list(self._given_up)[:-MAX_REQUESTS_IN_FLIGHT]:
            del self._given_up[request_id]

    def _expire(self, now: float) -> None:
        if now >= self.times_out_at:
            error = self._silence()
            self._give_up(list(self._flights))
            self.pace.timed_out(is_first=not self.unanswered)
            self.unanswered += 1
            self._fail(error)
        elif lost := [request_id for request_id, flight in self._flights.items() if now >= self._lost_at(flight)]:
            self._give_up(lost)
            self.pace.window_bytes /= 2
        elif now > self._widened_at + _STALE_S and all(flight.request.urgent for flight in self._flights.values()):
            self._widened_at = inf
            self.pace.restart()

    def poll(self, now: float) -> bytes | None:
        self._expire(now)
        if self._is_closed:
            return None
        if self.pace.free_at > now:
            self._resume_at = max(self._resume_at, self.pace.free_at)
        if now < self._resume_at:
            return None
        self._resume_at, request = -inf, None
        try:
            request = self._next_request(now)
            if request is None:
                self._repeats *= bool(self._flights)
                return None
            request_id, payload = self._random(REQUEST_ID_BYTES), messages.payload(request.body)
        except FlowStateError as error:
            if request:
                request.on_lost()
            self._back_off(error, now)
            return None
        own = self.identity
        route = own.signer.key, self.partner, own.link, request_id
        data = Message(request.kind, *route, own.certificate, payload, request.revocations).seal(own.signer, self.fleet)
        if self.pace.cap_bytes_per_s < inf:
            self.pace.free_at = now + len(data) / self.pace.cap_bytes_per_s
        self._flights[request_id] = _Flight(request, hash(payload), len(data), now, self._delivered_bytes, now)
        self.bytes_sent += len(data)
        self.pace.moved(len(data))
        return data

    def poll_peers(self, now: float) -> list[tuple[str, bytes]]:
        return []

    def deadline(self, idle_until: float = inf) -> float:
        next_at = inf if self._is_closed else idle_until if self._resume_at == -inf else self._resume_at
        return min(next_at, self.times_out_at, *map(self._lost_at, self._flights.values()))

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
            if not self.awaits(message):
                raise ReplayedMessage("a reply came late, twice, or was replayed")
        except PeerError as error:
            self.reject(error)
            return
        self._take_answer(message, size_bytes, now)

    def _take_answer(self, message: Message, size_bytes: int, now: float) -> None:
        late, ahead = message.request not in self._flights, message.request in self._flights
        for request_id, other in self._flights.items():
            ahead &= request_id != message.request
            other.overtaken |= ahead
            if not other.overtaken and request_id != message.request:
                other.waits_since = now
        flight = (self._given_up if late else self._flights).pop(message.request)
        self.unanswered, self._hurried_at, request = 0, inf, flight.request
        try:
            if message.kind != MessageKind.REPLY:
                if not late:
                    request.on_lost()
                self._on_refusal(self._refusal(message))
                return
            self.partner_reads_columns = self.partner == self.fleet and bool(message.certificate)
            # An aggregator of the first release drops a request that waits when the next one comes.
            self._most_in_flight = MAX_REQUESTS_IN_FLIGHT if message.certificate else 1
            self._delivered_bytes += (own_bytes := flight.size_bytes + size_bytes)
            self.pace.delivered(now - flight.sent_at, self._delivered_bytes - flight.delivered_bytes, own_bytes)
            full = bool(request.on_reply(Reply(message.body(), now, late, size_bytes)))
            self.pace.measured(now - flight.sent_at, now - flight.waits_since, full)
            if full or (self._widened_at == inf and self.pace.is_wide):
                self._widened_at = now
            self._note_progress(flight, now)
        except FlowStateError as error:
            if message.kind == MessageKind.REPLY and not late:
                request.on_lost()
            self.pace.window_bytes /= 2
            self._back_off(error, now)

    def _note_progress(self, flight: _Flight, now: float) -> None:
        if flight.digest not in self._answered:
            self._answered.append(flight.digest)
            self.parts_moved, self._repeats = self.parts_moved + 1, 0
        elif flight.request.kind != MessageKind.COMPARE:  # every round begins with the same one
            self._repeats += 1
        if self._repeats > _MAX_REPEATS:
            self._back_off(NetworkError(f"{self.partner_name}'s answers bring nothing new"), now)
        else:
            self.error, self.failures = None, 0

    def _refusal(self, message: Message) -> FlowStateError:
        error = messages.error_of(Refusal.read(message.body()), self.partner_name)
        if isinstance(error, MalformedMessage) and not self.partner_reads_columns:
            return MalformedMessage(f"{error}; {_UPGRADE}")
        return error

    def _silence(self) -> NetworkError:
        """The first release drops a kind of request that it does not know."""
        may_be_unknown = any(flight.request.kind not in _FIRST_KINDS for flight in self._flights.values())
        hint = f"; {_UPGRADE}" if may_be_unknown and not self.partner_reads_columns else ""
        return NetworkError(f"{self.partner_name} does not answer{hint}")

    def connected(self, now: float) -> None:
        self._give_up(list(self._flights))
        self.pace.restart()
        self._resume_at = now

    def unreachable(self, reason: str, now: float) -> None:
        if self._flights and not self.failures:
            self.pace.cut()
        self._give_up(list(self._flights))
        self.pace.restart()
        self._back_off(NetworkError(reason), now)

    def hurry(self, now: float) -> None:
        """There is reason to think that the other side is back, so cut a long wait short."""
        self._resume_at = min(self._resume_at, now)
        if self._flights and self.unanswered:
            self._hurried_at = min(self._hurried_at, now)

    def jitter(self) -> float:
        return self._random(1)[0] / 255

    def _back_off(self, error: FlowStateError, now: float) -> None:
        self.failures += not self.failures or now >= self._resume_at  # a whole window that fails counts once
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
