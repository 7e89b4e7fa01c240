"""A device's link to its hub, which takes only some flows. No I/O but the store."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from ...proto.errors import FlowStateError
from ...proto.identity import Certificate
from ...proto.limits import CARRY_AFTER_S
from ...proto.messages import Busy
from ..history.host import Host
from .election import Peer
from .exchange import Exchange
from .session import Link


class GuestLink(Link):
    """It sends no node of a flow before the hub has said that it takes it, unless it is time to have it carried up."""

    def __init__(
        self,
        host: Host,
        fleet: bytes,
        certificate: Certificate,
        random: Callable[[int], bytes],
        hub: Peer,
        link: bytes,
        now: float,
    ) -> None:
        super().__init__(host, fleet, certificate, random, hub, link)
        self._now, self._carry_at = now, now + CARRY_AFTER_S
        self._taken: set[str] = set()
        self._ask_again_at: dict[str, float] = {}
        self._next_ask_at = inf

    def _idle_until(self) -> float:
        return min(super()._idle_until(), self._next_ask_at)

    def _note_moved(self, names: list[str]) -> None:
        for name in names:
            self._ask_again_at.pop(name, None)
        super()._note_moved(names)

    def _gather_errands(self, now: float) -> None:
        self._now = now
        if now >= self._next_ask_at:
            self._note_moved([name for name, at in self._ask_again_at.items() if at <= now + 1])
            self._next_ask_at = min(self._ask_again_at.values(), default=inf)
        super()._gather_errands(now)

    def _add_errand(self, name: str, round_number: int) -> None:
        if name not in self._ask_again_at:
            super()._add_errand(name, round_number)

    def _add_bulk(self, name: str, round_number: int, theirs: int | None, now: float) -> None:
        if name not in self._ask_again_at:
            super()._add_bulk(name, round_number, theirs, now)

    def _asks_first(self, name: str) -> bool:
        return name not in self._taken and self._now < self._carry_at

    def _conclude(self, exchange: Exchange, now: float) -> bool | FlowStateError:
        outcome = super()._conclude(exchange, now)
        if not isinstance(outcome, FlowStateError):
            self._taken.add(exchange.errand.name)
        return outcome

    def _refused_flow(self, name: str, error: FlowStateError, now: float) -> None:
        if not isinstance(error, Busy):
            super()._refused_flow(name, error, now)
            return
        self._errands.pop(name, None)
        self._taken.discard(name)
        self._ask_again_at[name] = at = now + min(max(error.wait_s, 1), CARRY_AFTER_S)
        self._next_ask_at = min(self._next_ask_at, at)
