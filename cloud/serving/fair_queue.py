"""The requests that wait for the one worker, and whose turn it is. No I/O.

Accounts share the worker's time, not its turns: one whose requests cost ten times as much is served a tenth as often.
A device has one request in flight and takes an answer to any attempt, so a repeat replaces the attempt that waits.
The queue is kept within a device's time-out, since a longer one fills with repeats.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from typing import NamedTuple

from ..gate import Request

MAX_REQUESTS = 4096
MAX_BYTES = 32 << 20
MAX_PER_ACCOUNT = 8
"""Processes and clones of one device, or devices that enrol with one invitation."""
MAX_WAIT_S = 1.0
MIN_REQUESTS = 32
"""There is room for these however slow the last requests were."""
MAX_RETRY_S = 30.0
_MAX_REFUSALS = 8
"""Each refusal in a row lets an account into a longer queue, up to twice the length, so none stays out by bad luck."""
_REMEMBERED_REFUSED = 100_000
_MAX_CHARGE = 8
"""In average requests. Whoever was in hand when the database stalled must not pay for that for minutes."""


class Waiting(NamedTuple):
    request: Request
    since: float


class FairQueue:
    def __init__(self, max_requests: int = MAX_REQUESTS) -> None:
        self._max_requests = max_requests
        self.size_bytes = 0
        self._count = 0
        self._accounts: dict[bytes, dict[bytes, Waiting]] = {}
        self._turns: list[tuple[float, int, bytes]] = []
        self._order = itertools.count()
        self._share_s = 0.0  # the time that an account would have had, if it had always been waiting
        self._had_s: dict[bytes, float] = {}
        self._sweep_at = MAX_REQUESTS
        self._being_served: bytes | None = None
        self._mean_s = 0.005
        self._reserved_until = 0.0
        self._refusals: OrderedDict[bytes, int] = OrderedDict()

    def __len__(self) -> int:
        return self._count

    def put(self, request: Request, now: float) -> bool:
        """False if there is no room."""
        waiting = self._accounts.get(request.account, {})
        link = request.message.sender + request.message.link
        earlier = waiting.get(link)
        added_bytes = request.size_bytes - (earlier.request.size_bytes if earlier else 0)
        if self.size_bytes + added_bytes > MAX_BYTES:
            return False
        if earlier is None:
            owed = 1 + self._refusals.get(request.account, 0) / _MAX_REFUSALS
            most = min(max(MAX_WAIT_S / self._mean_s, MIN_REQUESTS) * owed, self._max_requests)
            if self._count >= most or len(waiting) >= MAX_PER_ACCOUNT:
                return False
            self._count += 1
            self._refusals.pop(request.account, None)
        if not waiting:
            self._accounts[request.account] = waiting
            if request.account != self._being_served:
                self._enqueue(request.account)
        waiting[link] = Waiting(request, earlier.since if earlier else now)
        self.size_bytes += added_bytes
        return True

    def reserve(self, account: bytes, now: float) -> float:
        """When a request that found no room should come back. Each is told a later time, so a storm spreads out."""
        if account in self._accounts:  # it is being served already, and must not use up the others' times
            return min(self._count * self._mean_s, MAX_RETRY_S)
        self._refusals[account] = min(self._refusals.pop(account, 0) + 1, _MAX_REFUSALS)
        if len(self._refusals) > _REMEMBERED_REFUSED:
            self._refusals.popitem(last=False)
        self._reserved_until = min(max(self._reserved_until, now + MAX_WAIT_S / 2) + self._mean_s, now + MAX_RETRY_S)
        return self._reserved_until - now

    def take(self) -> Waiting | None:
        """The next request. Call `done` before taking another."""
        if not self._turns:
            return None
        had_s, _, account = heapq.heappop(self._turns)
        self._share_s = max(self._share_s, had_s)
        self._had_s[account], self._being_served = had_s, account
        waiting = self._accounts[account]
        taken = waiting.pop(next(iter(waiting)))
        if not waiting:
            del self._accounts[account]
        self._count -= 1
        self.size_bytes -= taken.request.size_bytes
        return taken

    def done(self, cost_s: float) -> None:
        account, self._being_served = self._being_served, None
        assert account is not None
        self._mean_s += (min(max(cost_s, 1e-6), MAX_WAIT_S) - self._mean_s) / 32
        charge_s = min(cost_s, _MAX_CHARGE * self._mean_s)
        self._had_s[account] += charge_s
        self._share_s += charge_s / (len(self._turns) + 1)
        if account in self._accounts:
            self._enqueue(account)
        if len(self._had_s) > self._sweep_at:
            self._had_s = {one: had_s for one, had_s in self._had_s.items() if had_s > self._floor_s}
            self._sweep_at = max(2 * len(self._had_s), MAX_REQUESTS)

    def _enqueue(self, account: bytes) -> None:
        had_s = max(self._had_s.get(account, 0.0), self._floor_s)
        heapq.heappush(self._turns, (had_s, next(self._order), account))

    @property
    def _floor_s(self) -> float:
        """Between two requests an account keeps what it is owed, but it saves up no more than a few turns."""
        return self._share_s - _MAX_CHARGE * self._mean_s
