"""A session's requests to grant, renew and release leases, one at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...proto.claims import ClaimReply, ClaimRequest
from ...proto.messages import MessageKind
from .requests import Reply, Request, Requests


@dataclass(eq=False)
class Ask:
    """What another thread waits for."""

    body: ClaimRequest
    after_writes: bool = False
    """It may end a lease of this device's, whose writes must go up first or be stale."""
    reply: ClaimReply | None = None
    sent: int = 0
    given_up: bool = False


class ClaimExchange:
    """Releases are stored, and each round tries them once its nodes have gone up. Claims wait behind them."""

    def __init__(self, requests: Requests, on_decided: Callable[[str], None]) -> None:
        self._requests, self._on_decided = requests, on_decided
        self.asks: deque[Ask] = deque()
        self.releases: list[Ask] = []
        self.stored_releases: Callable[[], list[ClaimRequest]] = list
        self.on_released: Callable[[ClaimRequest, ClaimReply], None] = lambda body, reply: None

    def start_round(self) -> None:
        self.releases = list(map(Ask, self.stored_releases()))

    def request(self, is_compared: bool) -> Request | None:
        while self.asks and (self.asks[0].reply or self.asks[0].given_up):
            self.asks.popleft()
        ready = self.releases[:is_compared] if self.releases else self.asks
        if not ready or self._requests.is_asking(MessageKind.CLAIM):
            return None
        if ready[0].after_writes and not is_compared:
            return None
        ready[0].sent += 1
        return Request(MessageKind.CLAIM, ready[0].body, partial(self._on_reply, ready[0]), urgent=True)

    def _on_reply(self, ask: Ask, reply: Reply) -> None:
        answer = ClaimReply.read(reply.body)
        if ask in self.releases:
            self.on_released(ask.body, answer)
            self.releases.remove(ask)
        self._on_decided(ask.body.flow)
        ask.reply = ask.reply or answer
