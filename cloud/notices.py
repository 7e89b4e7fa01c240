"""Telling live devices that a flow has moved. A few are told at once; a crowd is told a part at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from ..proto.limits import MAX_FLOWS_PER_MESSAGE
from ..proto.messages import Message
from ..sync.history.port import Arrival
from ..sync.protocol.listeners import Listener, Listeners
from ..sync.protocol.responder import Outgoing, Responder

CROWD = 32
NOTICES_PER_POLL = 200
"""Each takes a signature. What moves again while a crowd is being told waits for one further round."""


class Notices:
    """Callers hold the database's lock."""

    def __init__(self, responder: Responder, listeners: Listeners) -> None:
        self._responder, self._listeners = responder, listeners
        self._crowded: dict[str, None] = {}
        self._round: deque[tuple[Listener, list[str]]] = deque()

    def at_once(
        self, flows: Iterable[str], cause: Message | None = None, arrivals: Sequence[Arrival] = ()
    ) -> list[Outgoing]:
        """For the flows with few listeners. The others are left to `next_part`."""
        few = []
        for flow in flows:
            if self._listeners.at_most(flow) > CROWD:
                self._crowded[flow] = None
            else:
                few.append(flow)
        return self._responder.notices(few, cause, arrivals)

    def next_part(self, now: float) -> list[Outgoing]:
        if self._crowded and not self._round:
            flows = list(self._crowded)[:MAX_FLOWS_PER_MESSAGE]
            self._round.extend(self._listeners.to_tell(flows, now))
            for flow in flows:
                del self._crowded[flow]
        notices = []
        for _ in range(min(len(self._round), NOTICES_PER_POLL)):
            listener, flows = self._round.popleft()
            if not self._responder.port.is_revoked(listener.certificate.key):
                notices.append(self._responder.notice(listener, flows))
        return notices
