"""Asking the aggregator one thing at a time, over a pipe that loses, repeats and reorders. No I/O.

Every request is idempotent. One that goes unanswered is not repeated: the next is built afresh from what is known.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from ..proto import messages
from ..proto.errors import FlowStateError, ForgedMessage, NetworkError, PeerError, ReplayedMessage
from ..proto.identity import Signer
from ..proto.limits import MAX_BATCH_BYTES, MIN_BATCH_BYTES
from ..proto.messages import LINK_BYTES, REQUEST_ID_BYTES, Message, MessageKind

log = logging.getLogger("flowstate.sync")

MIN_TIMEOUT_S = 2.0
MAX_TIMEOUT_S = 60.0
MAX_BACKOFF_S = 5.0
_QUICK_S, _SLOW_S = 1.0, 4.0  # round trips after which batches grow, and shrink


class Request(NamedTuple):
    kind: MessageKind
    body: Any
    on_reply: Callable[[Any, float], None]


class _InFlight(NamedTuple):
    id: bytes
    on_reply: Callable[[Any, float], None]
    sent_at: float
    expires_at: float


class Requester(ABC):
    """Implements `Machine`."""

    def __init__(self, signer: Signer, fleet: bytes, certificate: bytes, random: Callable[[int], bytes]) -> None:
        self._signer, self._fleet, self._certificate, self._random = signer, fleet, certificate, random
        self._link = random(LINK_BYTES)
        self.request_subject = messages.request_subject(fleet)
        self.inbox_subject = messages.inbox_subject(fleet, signer.key, self._link)
        self.broadcast_subject = messages.broadcast_subject(fleet)
        self.unanswered = 0
        self.bytes_sent = self.bytes_received = 0
        self.error: FlowStateError | None = None
        """Why the latest request failed."""
        self.rejected: PeerError | None = None
        """Why the latest message that was thrown away was."""
        self._room_bytes = MAX_BATCH_BYTES // 4
        self._round_trip_s = 0.0
        self._failures = 0
        self._resume_at = -inf
        self._in_flight: _InFlight | None = None

    @abstractmethod
    def _next_request(self, now: float) -> Request | None: ...

    def _idle_until(self) -> float:
        return inf

    def _notice(self, message: Message, now: float) -> None:  # noqa: B027 (only a live link listens)
        """Take a message that answers no request."""

    def _failed(self, error: FlowStateError) -> None:
        self.error = error

    def poll(self, now: float) -> bytes | None:
        if self._in_flight is not None:
            if now < self._in_flight.expires_at:
                return None
            self._in_flight = None
            self.unanswered += 1
            self._room_bytes = max(MIN_BATCH_BYTES, self._room_bytes // 2)
            self._failed(NetworkError("the aggregator does not answer"))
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
        message = Message(
            request.kind, self._signer.key, self._fleet, self._link, request_id, self._certificate, payload
        )
        data = message.seal(self._signer, self._fleet)
        timeout_s = max(MIN_TIMEOUT_S, 4 * self._round_trip_s) * 1.5 ** min(self.unanswered, 16)
        self._in_flight = _InFlight(request_id, request.on_reply, now, now + min(timeout_s, MAX_TIMEOUT_S))
        self.bytes_sent += len(data)
        return data

    def deadline(self) -> float:
        if self._in_flight is not None:
            return self._in_flight.expires_at
        return self._idle_until() if self._resume_at == -inf else self._resume_at

    def receive(self, data: bytes, now: float) -> None:
        self.bytes_received += len(data)
        try:
            message = messages.open_message(data, self._fleet, self._signer.key)
            if message.sender != self._fleet:
                raise ForgedMessage("a message was not signed by the fleet's aggregator")
            if message.kind in (MessageKind.NOTICE, MessageKind.ANNOUNCE):
                self._notice(message, now)
                return
            if self._in_flight is None or message.request != self._in_flight.id:
                raise ReplayedMessage("a reply came late, twice, or was replayed")
        except PeerError as error:
            self.rejected = error
            log.log(logging.DEBUG if isinstance(error, ReplayedMessage) else logging.WARNING, "ignored: %s", error)
            return
        answered, self._in_flight, self.unanswered = self._in_flight, None, 0
        self._adapt(now - answered.sent_at)
        try:
            if message.kind != MessageKind.REPLY:
                raise messages.read_refusal(message.body())
            answered.on_reply(message.body(), now)
            self.error, self._failures = None, 0
        except FlowStateError as error:
            self._back_off(error, now)

    def connected(self, now: float) -> None:
        self._in_flight = None
        self._resume_at = now

    def unreachable(self, reason: str, now: float) -> None:
        self._in_flight = None
        self._back_off(NetworkError(reason), now)

    def _hurry(self, now: float) -> None:
        """There is reason to think that the aggregator is back, so do not sit out a long wait."""
        self._resume_at = min(self._resume_at, now)
        if self._in_flight is not None and self.unanswered:
            expires_at = min(self._in_flight.expires_at, now + max(MIN_TIMEOUT_S, 4 * self._round_trip_s))
            self._in_flight = self._in_flight._replace(expires_at=expires_at)

    def _adapt(self, round_trip_s: float) -> None:
        self._round_trip_s = max(round_trip_s, 0.75 * self._round_trip_s)
        if round_trip_s < _QUICK_S:
            self._room_bytes = min(MAX_BATCH_BYTES, 2 * self._room_bytes)
        elif round_trip_s > _SLOW_S:
            self._room_bytes = max(MIN_BATCH_BYTES, self._room_bytes // 2)
        else:
            self._room_bytes = min(MAX_BATCH_BYTES, self._room_bytes + self._room_bytes // 8)

    def _back_off(self, error: FlowStateError, now: float) -> None:
        self._failures += 1
        self._resume_at = now + min(MAX_BACKOFF_S, 0.05 * 2 ** min(self._failures, 10)) * (0.5 + self._jitter() / 2)
        self._failed(error)

    def _jitter(self) -> float:
        return self._random(1)[0] / 255


def is_passing(error: FlowStateError) -> bool:
    """Whether waiting may cure it."""
    return isinstance(error, NetworkError | messages.Unavailable)
