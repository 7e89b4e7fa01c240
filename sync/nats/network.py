"""The Network on real NATS. Each attached machine has a thread, an event loop and a connection of its own.

A wake or a message polls the machine in the same turn of the loop. Each further turn would give up the GIL, and a busy
program then keeps it for 5 ms.
"""

from __future__ import annotations

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ..environment import Machine
from .address import Address, parse_url
from .connection import Connection, stay_connected
from .credentials import CredentialFiles
from .failover import Failover
from .login import Login
from .loop import call_soon, new_loop, run_loop
from .tuning import NatsTuning

MAX_TRANSFER_GRACE_S = 30.0
CLOSE_S = 2.0
_LONG_REQUEST_BYTES = 8 << 10

_log = logging.getLogger("flowstate.sync")
_T = TypeVar("_T")


@dataclass(frozen=True)
class NatsNetwork:
    tuning: NatsTuning = field(default_factory=NatsTuning)

    def attach(self, machine: Machine, url: str) -> NatsAttachment:
        """Start to drive `machine`, without blocking. Raises UsageError for a URL that is not valid."""
        return NatsAttachment(machine, parse_url(url), self.tuning)


@dataclass(eq=False)
class _Waiter:
    done: Callable[[], bool]
    woken: threading.Event = field(default_factory=threading.Event)
    satisfied: bool = False
    error: Exception | None = None

    def check(self) -> None:
        if self.woken.is_set():
            return
        try:
            self.satisfied = self.done()
        except Exception as error:
            self.error = error
        if self.satisfied or self.error is not None:
            self.woken.set()


class NatsAttachment:
    def __init__(self, machine: Machine, addresses: list[Address], tuning: NatsTuning) -> None:
        self._machine, self._tuning = machine, tuning
        self._addresses = addresses
        self._login = Login(machine.login, machine.fleet, CredentialFiles.from_environment())
        self._failover = Failover(machine, addresses, self._login, tuning)
        self._connection: Connection | None = None
        self._away: str | None = None  # why there is no connection; None during the first attempt
        self._asked_at = 0.0
        self._closed = False
        self._wake_pending = False
        self._waiters: set[_Waiter] = set()
        self._calling = threading.RLock()  # held during each call to the machine
        self._timer: asyncio.TimerHandle | None = None
        self._ended = asyncio.Event()
        self._loop = new_loop()
        self._thread = threading.Thread(target=lambda: run_loop(self._loop, self._run()), name="flowstate-nats")
        self._thread.daemon = True
        self._thread.start()

    # The Attachment, for any thread.

    @property
    def address(self) -> Address | None:
        """Of the broker that it is connected to."""
        return connection.address if (connection := self._connection) else None

    def wake(self) -> None:
        if not self._wake_pending:  # a burst of writes costs one system call
            self._wake_pending = True
            call_soon(self._loop, self._turn)

    def wait(self, done: Callable[[], bool], timeout_s: float) -> bool:
        waiter, give_up_at = _Waiter(done), time.monotonic() + timeout_s
        self._waiters.add(waiter)
        try:
            # If a call to the machine is under way, the check that follows it will do.
            if self._calling.acquire(timeout=max(0.0, min(timeout_s, self._tuning.poll_s))):
                try:
                    waiter.check()
                finally:
                    self._calling.release()
            if not self._closed:
                waiter.woken.wait(max(0.0, min(give_up_at - time.monotonic(), threading.TIMEOUT_MAX)))
        finally:
            self._waiters.discard(waiter)
        if waiter.error is not None:
            raise waiter.error
        return waiter.satisfied

    def close(self) -> None:
        self._closed = True
        for waiter in self._waiters.copy():
            waiter.woken.set()
        call_soon(self._loop, self._ended.set)
        if threading.current_thread() is not self._thread:
            with self._calling:  # the owner is about to close the machine's database
                pass
            self._thread.join(CLOSE_S)

    # The Listener, on the loop.

    def on_connected(self, connection: Connection) -> None:
        _log.debug("connected to the broker at %s", connection.address)
        self._connection = connection
        self._failover.reset()
        self._tell(self._machine.connected)

    def on_lost(self, reason: str) -> None:
        _log.debug("%s", reason)
        self._connection, self._away = None, reason
        self._unreachable(reason)

    def on_message(self, subject: str, data: bytes) -> None:
        self._tell(lambda now: self._machine.receive(data, now))

    def on_no_responders(self) -> None:
        if self._connection is not None:
            self._failover.cut_off(self._connection)
        where = "" if self._connection is None else f" at {self._connection.address}"
        self._unreachable(f"the broker{where} is up, but no aggregator of this fleet is connected to it")

    def _unreachable(self, reason: str) -> None:
        self._tell(lambda now: self._machine.unreachable(reason, now))

    def _tell(self, call: Callable[[float], None]) -> None:
        self._call(call)
        self._turn()

    def _call(self, call: Callable[[float], _T]) -> _T | None:
        with self._calling:
            if self._closed:
                return None
            try:
                return call(time.monotonic())
            except Exception:  # a machine promises not to raise; if one does, sync must not end in silence
                _log.exception("sync failed unexpectedly, and will try again")
                return None
            finally:
                for waiter in self._waiters.copy():
                    waiter.check()

    async def _run(self) -> None:
        machine = self._machine
        subjects = [subject for subject in (machine.inbox_subject, machine.broadcast_subject) if subject]
        connecting = asyncio.create_task(
            stay_connected(
                self._addresses, subjects, self, self._login, self._tuning, on_refused=self._failover.refused
            )
        )
        await self._ended.wait()
        connecting.cancel()

    def _turn(self) -> None:
        self._wake_pending = False
        if self._timer is not None:
            self._timer.cancel()
        pause_s = self._tuning.poll_s
        try:
            pause_s = self._step()
        finally:
            self._timer = None if self._closed else self._loop.call_later(pause_s, self._turn)

    def _step(self) -> float:
        """Poll once. Returns the seconds until the next time."""
        machine, connection = self._machine, self._connection
        if connection is None and self._away is None:
            return self._tuning.poll_s  # a request made now would be lost, and make the machine back off for nothing
        holding = connection is not None and self._would_time_out_too_soon(connection)
        asked_bytes = 0
        while not holding and asked_bytes < _LONG_REQUEST_BYTES and (size_bytes := self._ask(connection)):
            asked_bytes += size_bytes
        for subject, data in self._call(machine.poll_peers) or ():
            if connection is not None:
                connection.send(subject, data)
        if asked_bytes >= _LONG_REQUEST_BYTES:
            return 0  # the socket gets a turn before the next is built
        return (
            self._tuning.poll_s
            if holding
            else min(max(self._deadline() - time.monotonic(), 0.001), self._tuning.poll_s)
        )

    def _ask(self, connection: Connection | None) -> int:
        """Returns the size of the request, if there was one."""
        machine = self._machine
        unanswered = machine.unanswered
        request = self._call(machine.poll)
        if connection is not None and machine.unanswered > unanswered:
            connection.probe()
        if request is not None:
            self._failover.request = request
            self._asked_at = time.monotonic()
            if connection is None:
                self._call(lambda now: machine.unreachable(self._away or "", now))
            else:
                connection.send(machine.request_subject, request, machine.inbox_subject)
        return len(request or b"")

    def _would_time_out_too_soon(self, connection: Connection) -> bool:
        """Timing out mid-transfer would queue a second copy behind the first, and a slow link would never catch up."""
        with self._calling:
            now, deadline = time.monotonic(), self._machine.times_out_at
        if deadline == math.inf:
            return False
        # The slower the link, the longer its last bytes take, unseen, through the buffers along the way.
        grace_s = min(self._tuning.transfer_grace_s * (1 + (now - self._asked_at) / 15), MAX_TRANSFER_GRACE_S)
        return connection.transferring(grace_s) and deadline < now + self._tuning.poll_s

    def _deadline(self) -> float:
        with self._calling:
            return math.inf if self._closed else self._machine.deadline()
