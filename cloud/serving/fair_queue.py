"""The requests that wait for the one worker, and whose turn it is. No I/O.

Accounts share the worker's time, not its turns: one whose requests cost ten times as much is served a tenth as often.
An account's requests are answered in order, and one with many in flight never takes the room of another's first.
The queue is kept within a device's time-out, since a longer one fills with repeats.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple

from ..gate import Request

MAX_REQUESTS = 4096
MAX_BYTES = 32 << 20
MAX_PER_ACCOUNT = 64
"""The requests in flight of one device's processes and clones, or of devices that enrol with one invitation."""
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
        self._accounts: dict[bytes, deque[Waiting]] = {}
        self._turns: list[tuple[float, int, bytes]] = []
        self._order = itertools.count()
        self._share_s = 0.0  # the time that an account would have had, if it had always been waiting
        self._had_s: dict[bytes, float] = {}
        self._sweep_at = MAX_REQUESTS
        self._being_served: dict[bytes, None] = {}
        self._mean_s = 0.005
        self._reserved_until = 0.0
        self._refusals: OrderedDict[bytes, int] = OrderedDict()

    def __len__(self) -> int:
        return self._count

    def put(self, request: Request, now: float) -> bool:
        """False if there is no room."""
        account = request.account
        waiting = self._accounts.get(account) or deque()
        owed = 1 + self._refusals.get(account, 0) / _MAX_REFUSALS
        most = max(MAX_WAIT_S / self._mean_s, MIN_REQUESTS) * owed
        # A first request waits for one turn of each account, however many others they have sent.
        ahead, share = (self._count, 0.5) if waiting else (len(self._accounts), 1)
        if ahead >= most or len(waiting) >= MAX_PER_ACCOUNT:
            return False
        if self._count >= self._max_requests * share or self.size_bytes + request.size_bytes > MAX_BYTES * share:
            return False
        self._refusals.pop(account, None)
        if not waiting:
            self._accounts[account] = waiting
            if account not in self._being_served:
                self._enqueue(account)
        waiting.append(Waiting(request, now))
        self._count += 1
        self.size_bytes += request.size_bytes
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

    def take(self, fits: Callable[[Request], bool] = lambda request: True) -> Waiting | None:
        """The next request, if it `fits`. An account has no further turn until `done`."""
        if not self._turns or not fits(self._accounts[self._turns[0][2]][0].request):
            return None
        had_s, _, account = heapq.heappop(self._turns)
        self._share_s = max(self._share_s, had_s)
        self._had_s[account], self._being_served[account] = had_s, None
        taken = self._accounts[account].popleft()
        if not self._accounts[account]:
            del self._accounts[account]
        self._count -= 1
        self.size_bytes -= taken.request.size_bytes
        return taken

    def done(self, *costs_s: float) -> None:
        """With the cost of each request that was taken, in order."""
        served, self._being_served = self._being_served, {}
        sharing = len(self._turns) + len(served)
        for account, cost_s in zip(served, costs_s, strict=True):
            self._mean_s += (min(max(cost_s, 1e-6), MAX_WAIT_S) - self._mean_s) / 32
            charge_s = min(cost_s, _MAX_CHARGE * self._mean_s)
            self._had_s[account] += charge_s
            self._share_s += charge_s / sharing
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
