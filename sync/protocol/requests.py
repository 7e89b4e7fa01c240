"""Asking the aggregator, or a peer, one thing at a time, over a pipe that loses, repeats and reorders. No I/O.

Every request is idempotent. One that goes unanswered is not repeated: the next is built afresh from what is known.
The first answer to any of them counts, since on a slow link it may only have been late.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from ...proto import messages
from ...proto.errors import FlowStateError, ForgedMessage, NetworkError, PeerError, ReplayedMessage, Revoked
from ...proto.identity import Signer
from ...proto.limits import MAX_BATCH_BYTES, MIN_BATCH_BYTES
from ...proto.messages import LINK_BYTES, REQUEST_ID_BYTES, Message, MessageKind

log = logging.getLogger("flowstate.sync")

MIN_TIMEOUT_S = 2.0
MAX_TIMEOUT_S = 60.0
MAX_BACKOFF_S = 5.0
_GOOD_TRIP_S = 2.0
_FIRST_ROOM_BYTES = 16 << 10
_MESSAGES_PER_CUT = 32
_REMEMBERED_REQUESTS = 8


class Request(NamedTuple):
    kind: MessageKind
    body: Any
    on_reply: Callable[[Any, float], bool | None]
    """Returns True if there was more to send than fitted."""


@dataclass
class Pace:
    """What has been learnt about the link. It outlives a requester, so that each `sync` need not learn it again."""

    room_bytes: int = _FIRST_ROOM_BYTES
    round_trip_s: float = 0.0
    cap_bytes_per_s: float = inf
    free_at: float = -inf
    """When the cap allows the next request."""

    unbroken_bytes: int = 0
    """Moved since a request was last lost with its connection."""
    ceiling_bytes: int = MAX_BATCH_BYTES

    @property
    def send_bytes(self) -> int:
        """Under a cap, no message takes more than half a second's worth."""
        return int(max(min(self.room_bytes, self.cap_bytes_per_s / 2), MIN_BATCH_BYTES))

    @property
    def timeout_s(self) -> float:
        return max(MIN_TIMEOUT_S, 4 * self.round_trip_s)

    def for_bulk(self, size_bytes: int) -> int:
        """Tensors are in no hurry, so their messages grow only as the link proves itself."""
        return min(size_bytes, max(self.unbroken_bytes // 8, _FIRST_ROOM_BYTES))

    def scale(self, factor: float) -> None:
        self.room_bytes = min(max(int(self.room_bytes * factor), MIN_BATCH_BYTES), self.ceiling_bytes)

    def moved(self, size_bytes: int) -> None:
        self.unbroken_bytes += size_bytes
        self.ceiling_bytes = min(max(self.ceiling_bytes, self.unbroken_bytes // _MESSAGES_PER_CUT), MAX_BATCH_BYTES)

    def cut(self) -> None:
        """A cut wastes the message in flight, so messages stay a small share of what passes between cuts."""
        if self.unbroken_bytes > _MESSAGES_PER_CUT * MIN_BATCH_BYTES:
            self.ceiling_bytes = max(min(self.ceiling_bytes, self.unbroken_bytes // _MESSAGES_PER_CUT), MIN_BATCH_BYTES)
            self.unbroken_bytes = 0
            self.scale(1)

    def measured(self, round_trip_s: float, full: bool) -> None:
        """A quick round trip says something about bandwidth only if the message was `full`."""
        self.round_trip_s = max(round_trip_s, 0.75 * self.round_trip_s)
        if round_trip_s > 2 * _GOOD_TRIP_S:
            self.scale(2 * _GOOD_TRIP_S / round_trip_s)
        elif full:
            self.scale(min(4, max(1.125, _GOOD_TRIP_S / 2 / max(round_trip_s, 0.001))))


class Requester(ABC):
    """Implements `Machine`."""

    def __init__(
        self, signer: Signer, fleet: bytes, certificate: bytes, random: Callable[[int], bytes], link: bytes = b""
    ) -> None:
        self._signer, self.fleet, self._certificate, self._random = signer, fleet, certificate, random
        self.login = signer
        self.link = link or random(LINK_BYTES)
        self._partner, self._partner_name = fleet, "the aggregator"
        self.request_subject = messages.request_subject(fleet)
        self.inbox_subject = messages.inbox_subject(fleet, signer.key, self.link)
        self.broadcast_subject = messages.broadcast_subject(fleet)
        self.unanswered = 0
        self.bytes_sent = self.bytes_received = 0
        self.error: FlowStateError | None = None
        """Why the latest request failed."""
        self.rejected: PeerError | None = None
        """Why the latest message that was thrown away was."""
        self.pace = Pace()
        self.failures = 0
        """Requests in a row that were refused or lost."""
        self._resume_at = -inf
        self._expires_at: float | None = None  # of the request in flight
        self._asked: dict[bytes, tuple[Request, float]] = {}  # since the last answer, with the time of each
        self._late = False  # whether the answer in hand is to a request that had been given up

    @abstractmethod
    def _next_request(self, now: float) -> Request | None: ...

    def _idle_until(self) -> float:
        return inf

    def _notice(self, message: Message, now: float) -> None:  # noqa: B027 (only a live link listens)
        """Take a message that answers no request."""

    def _trust(self) -> bytes:
        return b""

    def _refused(self, error: FlowStateError) -> None:
        """Raises, unless the refusal only says what to do first."""
        raise error

    def poll_peers(self, now: float) -> list[tuple[str, bytes]]:
        return []

    def _failed(self, error: FlowStateError) -> None:
        self.error = error

    def poll(self, now: float) -> bytes | None:
        if self._expires_at is not None:
            if now < self._expires_at:
                return None
            self._expires_at = None
            self.unanswered += 1
            self.pace.scale(0.5)
            self._failed(NetworkError(f"{self._partner_name} does not answer"))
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
        route = self._signer.key, self._partner, self.link, request_id
        data = Message(request.kind, *route, self._certificate, payload, self._trust()).seal(self._signer, self.fleet)
        if self.pace.cap_bytes_per_s < inf:
            self.pace.free_at = now + len(data) / self.pace.cap_bytes_per_s
        self._expires_at = now + min(self.pace.timeout_s * 1.5 ** min(self.unanswered, 16), MAX_TIMEOUT_S)
        self._asked[request_id] = request, now
        if len(self._asked) > _REMEMBERED_REQUESTS:
            del self._asked[next(iter(self._asked))]
        self.bytes_sent += len(data)
        self.pace.moved(len(data))
        return data

    @property
    def in_flight(self) -> bool:
        """Whether a request is under way, and none has timed out since the last answer."""
        return self._expires_at is not None and not self.unanswered

    def deadline(self) -> float:
        if self._expires_at is not None:
            return self._expires_at
        return self._idle_until() if self._resume_at == -inf else self._resume_at

    def receive(self, data: bytes, now: float) -> None:
        try:
            message = messages.open_message(data, self.fleet, self._signer.key)
        except PeerError as error:
            self.reject(error)
        else:
            self.take(message, len(data), now)

    def reject(self, error: PeerError) -> None:
        self.rejected = error
        log.log(logging.DEBUG if isinstance(error, ReplayedMessage) else logging.WARNING, "ignored: %s", error)

    def take(self, message: Message, size_bytes: int, now: float) -> None:
        """Take a message whose signature and address have been checked."""
        if message.kind == MessageKind.HELLO:
            return
        self.bytes_received += size_bytes
        self.pace.moved(size_bytes)
        try:
            if message.sender != self._partner:
                raise ForgedMessage(f"a message was not signed by {self._partner_name}")
            if message.kind in (MessageKind.NOTICE, MessageKind.ANNOUNCE):
                self._notice(message, now)
                return
            if message.request not in self._asked:
                raise ReplayedMessage("a reply came late, twice, or was replayed")
        except PeerError as error:
            self.reject(error)
            return
        answered, sent_at = self._asked[message.request]
        self._late = self._expires_at is None or message.request != next(reversed(self._asked))
        self._asked, self._expires_at, self.unanswered = {}, None, 0
        try:
            if message.kind != MessageKind.REPLY:
                self._refused(messages.read_refusal(message.body(), self._partner_name))
                return
            self.pace.measured(now - sent_at, bool(answered.on_reply(message.body(), now)))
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

    def _hurry(self, now: float) -> None:
        """There is reason to think that the aggregator is back, so do not sit out a long wait."""
        self._resume_at = min(self._resume_at, now)
        if self._expires_at is not None and self.unanswered:
            self._expires_at = min(self._expires_at, now + self.pace.timeout_s)

    def _back_off(self, error: FlowStateError, now: float) -> None:
        self.failures += 1
        wait_s = min(MAX_BACKOFF_S, 0.05 * 2 ** min(self.failures, 10))
        if isinstance(error, messages.Busy):
            wait_s = min(max(wait_s, error.wait_s), MAX_TIMEOUT_S)
        elif isinstance(error, Revoked):
            wait_s = MAX_TIMEOUT_S
        self._resume_at = now + wait_s * (0.5 + self._jitter() / 2)
        self._failed(error)

    def _jitter(self) -> float:
        return self._random(1)[0] / 255


def is_passing(error: FlowStateError) -> bool:
    """Whether waiting may cure it."""
    return isinstance(error, NetworkError | messages.Unavailable)
