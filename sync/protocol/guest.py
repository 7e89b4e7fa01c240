"""What a guest remembers of its hub, which takes only some flows and says when to ask again about the others."""

from __future__ import annotations

from math import inf

from ...proto.limits import CARRY_AFTER_S


class GuestState:
    def __init__(self, now: float) -> None:
        self._now, self._carry_at = now, now + CARRY_AFTER_S
        self.accepted: set[str] = set()
        self.deferred: dict[str, float] = {}
        """Each with when to ask again."""
        self.next_retry_at = inf

    def asks_first(self, name: str) -> bool:
        """No node is sent before the hub has accepted the flow, unless it is time to have it carried up."""
        return name not in self.accepted and self._now < self._carry_at

    def defer(self, name: str, wait_s: float, now: float) -> None:
        self.accepted.discard(name)
        self.deferred[name] = at = now + min(max(wait_s, 1), CARRY_AFTER_S)
        self.next_retry_at = min(self.next_retry_at, at)

    def take_due(self, now: float) -> list[str]:
        self._now = now
        if now < self.next_retry_at:
            return []
        due = [name for name, at in self.deferred.items() if at <= now + 1]
        self.deferred = {name: at for name, at in self.deferred.items() if at > now + 1}
        self.next_retry_at = min(self.deferred.values(), default=inf)
        return due
