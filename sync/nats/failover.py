"""Two ways round a broker that answers and is still of no use. Each sends the machine's latest request once more, over
a short connection of its own, which is harmless because every request is idempotent.

- A server that is cut off from its cluster has no aggregator. The device looks at another, and moves only if that one
  has: until then it keeps its peers.
- A broker whose fleet has lost its list of devices refuses them. A request shows the device's certificate, so it is
  sent through the recovery login, if that is open, and the aggregator lists the device again.
"""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from ..environment import Machine
from .address import Address
from .connection import Connection
from .login import Login
from .tuning import NatsTuning

_EPISODE_GAP_S = 120.0
"""After so long without a failure, the delays start afresh."""

_log = logging.getLogger("flowstate.sync")


class Failover:
    """Use it from the connection's loop only."""

    def __init__(self, machine: Machine, addresses: Sequence[Address], login: Login, tuning: NatsTuning) -> None:
        self._tuning = tuning
        self.request: bytes | None = None
        self._machine, self._addresses, self._login = machine, addresses, login
        self._task: asyncio.Task[None] | None = None
        self._turn = random.SystemRandom().randrange(len(addresses))
        self._failed_at = self._due_at = -float("inf")
        self._delay_s = self._tuning.first_failover_s

    def reset(self) -> None:
        self._failed_at = -float("inf")

    def cut_off(self, connection: Connection) -> None:
        async def look_elsewhere(request: bytes) -> None:
            self._turn += 1
            address = others[self._turn % len(others)]
            if await self._send(address, self._login, request, self._machine.inbox_subject):
                connection.leave_for(address)

        if others := [address for address in self._addresses if address != connection.address]:
            self._when_due(look_elsewhere)

    def refused(self, address: Address) -> None:
        async def show_certificate(request: bytes) -> None:
            await self._send(address, Login.for_recovery(self._login.fleet, self._login.files), request, "")

        if self._machine.broadcast_subject:  # an enrolment would use up its invitation, and never hear the answer
            self._when_due(show_certificate)

    def _when_due(self, attempt: Callable[[bytes], Coroutine[Any, Any, None]]) -> None:
        now = time.monotonic()
        is_new, self._failed_at = now - self._failed_at > _EPISODE_GAP_S, now
        if is_new:
            self._delay_s = self._tuning.first_failover_s
        elif now < self._due_at or self.request is None or not (self._task is None or self._task.done()):
            return
        else:
            self._task = asyncio.create_task(attempt(self.request))
            self._delay_s = min(self._delay_s * 2, self._tuning.max_failover_s)
        self._due_at = now + self._delay_s * random.SystemRandom().uniform(0.5, 1)

    async def _send(self, address: Address, login: Login, request: bytes, inbox: str) -> bool:
        """Whether the request went out and nobody was said to be missing."""
        listener = _Outcome()
        connection = Connection(address, listener, self._tuning, login, 2 * self._tuning.silence_s)
        try:
            await connection.open([inbox] if inbox else [], "")
            sent = connection.send(self._machine.request_subject, request, inbox)
            await connection.flush()
        except Exception as error:  # the device's own connection reports what the user needs to know
            _log.debug("an attempt through %s failed with %s", address, type(error).__name__)
            return False
        finally:
            connection.abort()
        return sent and listener.heard


class _Outcome:
    heard = True

    def on_no_responders(self) -> None:
        self.heard = False

    def on_connected(self, connection: Connection) -> None: ...

    def on_lost(self, reason: str) -> None: ...

    def on_message(self, subject: str, data: bytes) -> None: ...
