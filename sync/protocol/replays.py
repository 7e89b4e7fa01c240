"""Refusing a request that has been seen before."""

from __future__ import annotations

from ...proto.errors import ReplayedMessage
from ...proto.messages import Message


class SeenRequests:
    """It remembers at least the last `most`. Requests are idempotent, so one too old for that changes nothing."""

    def __init__(self, most: int) -> None:
        self._most, self._recent, self._older = most, set[bytes](), set[bytes]()

    def refuse_replay(self, request: Message) -> None:
        key = request.sender[:8] + request.request
        if key in self._recent or key in self._older:
            raise ReplayedMessage(f"a request from {request.sender.hex()[:12]} came twice, or was replayed")
        if len(self._recent) >= self._most:
            self._recent, self._older = set(), self._recent
        self._recent.add(key)
