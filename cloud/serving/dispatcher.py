"""A service's event loop: requests come from NATS, and answers go back after the commit.

The event loop moves bytes, checks who sent them, and refuses at once what there is no room for. One worker thread runs
the aggregator, so a slow disk delays neither those refusals nor the broker's pings. Anything that is dropped on the way
is asked for again by its device.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from ...proto.errors import FlowStateError, PeerError
from ...proto.messages import Busy, MessageKind
from ...sync.nats.address import MAX_ADDRESSES, parse_url
from ...sync.nats.connection import Connection, stay_connected
from ...sync.nats.credentials import CredentialFiles
from ...sync.nats.login import Login
from ...sync.protocol.responder import Outgoing
from ..aggregator import Aggregator
from ..broker.process import LocalBroker
from ..feed import Committed
from ..gate import Gate, RateLimit, Request
from ..restores import HELD_UNTIL
from .fair_queue import FairQueue, Waiting
from .health import OK, database_check
from .metrics import OUTCOMES, Metrics
from .pacing import Pacing, is_small_exchange
from .tuning import ServiceTuning

QUEUE_GROUP = "aggregators"
POLL_S = 0.1
"""How often it asks the database what other processes have written."""
MAX_GROUP = 32
"""Small requests that go to the worker together. Exchanges among them share a commit."""
_HEARTBEAT_BYTES = 2 << 10
_GATHERING_SHARE = 1 / 16

_log = logging.getLogger("flowstate.cloud")
_T = TypeVar("_T")


class Dispatcher:
    def __init__(
        self, aggregator: Aggregator, url: str, broker: LocalBroker | None, rates: RateLimit, tuning: ServiceTuning
    ) -> None:
        self._core, self._tuning = aggregator.internal, tuning
        self._aggregator, self._addresses, self._broker, self._rates = aggregator, parse_url(url), broker, rates
        self._files = CredentialFiles.from_environment()
        self._database = database_check(aggregator, tuning.min_free_bytes)
        self._gate = Gate(bytes.fromhex(aggregator.fleet))
        self._queue = FairQueue(tuning.max_queued_requests)
        self._pacing = Pacing(time.monotonic())
        self._connection: Connection | None = None
        self.connected = threading.Event()
        self._away = "not connected yet"
        self._logged_reasons: deque[str] = deque(maxlen=MAX_ADDRESSES)
        self._due = asyncio.Event()
        self._announcement_due = self._poll_due = self._stopping = False
        self._working_since: float | None = None
        self._metrics = Metrics()
        self._metrics.gauge("queued_requests", "Requests that wait", lambda: len(self._queue))
        self._metrics.gauge("queued_bytes", "Their size", lambda: self._queue.size_bytes)
        self._metrics.gauge("broker_connected", "1 while subscribed at a broker", self.connected.is_set)
        self._metrics.gauge("live_gap_seconds", "Asked of live writers", lambda: self._pacing.gap_s)
        self._metrics.gauge("listeners", "Live devices that were last heard here", lambda: len(self._core.listeners))
        self._metrics.total("committed_nodes", "New nodes from devices", lambda: self._core.counts["nodes"])
        self._metrics.total("refusals", "Requests and flows refused", lambda: self._core.counts["refusals"])
        self._metrics.total("notices", "Notices to live devices", lambda: self._core.counts["notices"])

    # For the HTTP port, on its loop.

    async def liveness(self) -> dict[str, str]:
        """Only what a restart would cure."""
        since = self._working_since
        stuck = since is not None and time.monotonic() - since > 4 * self._tuning.stuck_s
        return {"worker": f"one request has taken over {4 * self._tuning.stuck_s:g} s" if stuck else OK}

    async def readiness(self) -> dict[str, str]:
        database, since = await self._database(), self._working_since
        if database == OK and since is not None and time.monotonic() - since > self._tuning.stuck_s:
            database = f"a request has been waiting for it for over {self._tuning.stuck_s:g} s"
        elif database == OK and (error := self._core.storage_error) is not None:
            database = f"the last write failed with {type(error).__name__}"
        broker = "the service is stopping" if self._stopping else OK if self.connected.is_set() else self._away
        restore = {"restore": HELD_UNTIL} if self._core.is_holding else {}
        return {"broker": broker, "database": database, **restore}

    def metrics(self) -> bytes:
        return self._metrics.render()

    def changes(self, after: str | None, limit: int) -> list[Committed]:
        return self._aggregator.changes(after, limit=limit)

    # The Listener, on the loop.

    def on_connected(self, connection: Connection) -> None:
        _log.info("serving fleet %s at %s", self._aggregator.fleet[:16], connection.address)
        self._connection = connection
        self.connected.set()
        self._logged_reasons.clear()
        self._announcement_due = True
        self._due.set()

    def on_lost(self, reason: str) -> None:
        if reason not in self._logged_reasons:  # one line an outage and cause, not one an attempt
            self._logged_reasons.append(reason)
            _log.warning("%s; trying again", reason)
        self._connection, self._away = None, reason
        self.connected.clear()

    def on_message(self, subject: str, data: bytes) -> None:
        self._metrics.received_bytes.inc(len(data))
        try:
            request = self._gate.open(data)
        except PeerError as error:
            self._metrics.count("rejected")
            _log.warning("rejected a message: %s", error)
            return
        now = time.monotonic()
        if wait_s := self._rates.spend(request.account, request.size_bytes, now):
            _log.warning("%r is over its rate limit", request.name, extra={"device": request.name})
            self._refuse(request, "limited", "this device is over its rate limit", wait_s)
        elif not self._queue.put(request, now):
            _log.warning("overloaded: asked a device to come back later")
            self._refuse(request, "busy", "it is busy", self._queue.reserve(request.account, now))
        else:
            self._due.set()

    def on_no_responders(self) -> None:
        """The service makes no requests."""

    def _refuse(self, request: Request, outcome: str, reason: str, wait_s: float) -> None:
        self._metrics.count(outcome)
        if self._rates.may_tell(request.account, time.monotonic()):
            self._publish([self._core.refuse(request.message, Busy(reason, wait_s))])

    def begin_stop(self) -> None:
        self._stopping = True
        self._due.set()

    async def run(self) -> None:
        signer = self._core.host.signer
        subjects, login = [self._core.subject], Login(signer, signer.key, self._files)
        connecting = stay_connected(
            self._addresses,
            subjects,
            self,
            login,
            self._tuning.nats,
            queue=QUEUE_GROUP,
            probe_every_s=self._tuning.probe_every_s,
        )
        tasks = [asyncio.create_task(work) for work in (connecting, self._tick(), self._follow_logins())]
        try:
            with ThreadPoolExecutor(1, "flowstate-aggregator") as worker:
                await self._work(worker)
            if self._connection is not None:
                with contextlib.suppress(Exception):  # the commit is safe, whatever becomes of its answer
                    await asyncio.wait_for(self._connection.flush(), self._tuning.flush_s)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self.connected.clear()
            first, *others = (f"{self._metrics.outcomes[outcome]} {outcome}" for outcome in OUTCOMES)
            _log.info("stopped: %s, %s", first.replace(" ", " requests "), ", ".join(others))

    async def _tick(self) -> None:
        while True:
            self._poll_due = True
            self._due.set()
            await asyncio.sleep(POLL_S)

    async def _follow_logins(self) -> None:
        while self._broker is not None:
            await asyncio.sleep(self._tuning.logins_s)
            await asyncio.to_thread(self._broker.refresh)

    async def _work(self, worker: ThreadPoolExecutor) -> None:
        while not self._stopping:
            self._due.clear()
            if self._announcement_due:
                self._announcement_due = False
                self._publish(self._core.announce())
            if self._poll_due:
                outgoing = await self._call(worker, self._core.poll)
                self._poll_due = False
                if self._connection is not None:  # otherwise the announcement that follows stands for them
                    self._publish(outgoing or [])
            self._core.responder.gap_s = gap_s = self._pacing.update(time.monotonic())
            if not self._stopping and (group := self._take_group()):
                await self._answer(worker, group)
                if gap_s and not self._queue and is_small_exchange(group[0].request):
                    await asyncio.sleep(gap_s * _GATHERING_SHARE)  # so that the next commit has more to share it
            elif self._core.ahead.is_due:
                await self._call(worker, self._core.ahead.step)
            else:
                await self._due.wait()

    def _take_group(self) -> list[Waiting]:
        """The next request, and if it is small, those like it whose turns follow.

        Waking the worker costs more than a heartbeat does, so a group is handed over at once.
        """
        group = [first] if (first := self._queue.take()) else []
        for is_like in is_small_exchange, _is_small_comparison:
            if first and is_like(first.request):
                while len(group) < MAX_GROUP and (waiting := self._queue.take(is_like)):
                    group.append(waiting)
        return group

    async def _answer(self, worker: ThreadPoolExecutor, group: list[Waiting]) -> None:
        requests, started_at = [waiting.request for waiting in group], time.monotonic()
        first, apart = requests[0], requests
        if len(group) > 1 and is_small_exchange(first):
            together, apart = await self._call(worker, partial(self._core.answer_together, apart)) or ([], apart)
            self._metrics.count("answered", len(group) - len(apart))
            self._publish(together)
        answers = await asyncio.wrap_future(worker.submit(self._answer_each, apart)) if apart else {}
        work_s = time.monotonic() - started_at
        shared_s, size_bytes = work_s - sum(s for _, s in answers.values()), sum(one.size_bytes for one in requests)
        costs_s = [answers.get(one, (None, 0.0))[1] + shared_s * one.size_bytes / size_bytes for one in requests]
        self._queue.done(*costs_s)
        if is_small_exchange(first):
            self._pacing.worked(work_s)
        for waiting, cost_s in zip(group, costs_s, strict=True):
            self._metrics.timed(first.message.kind, started_at - waiting.since, cost_s)
        for outgoing, _ in answers.values():
            self._metrics.count("failed" if outgoing is None else "answered")
        if self._broker is not None and first.message.kind == MessageKind.ENROL and not self._queue:
            await asyncio.to_thread(self._broker.refresh)  # so that the new device's first login works
        self._publish([message for outgoing, _ in answers.values() for message in outgoing or ()])

    def _answer_each(self, requests: list[Request]) -> dict[Request, tuple[list[Outgoing] | None, float]]:
        """On the worker. For each request: what to publish, or None if it failed, and the time that it took."""
        answers = {}
        for request in requests:
            started_at = time.monotonic()
            answers[request] = self._attempt(partial(self._core.answer, request)), time.monotonic() - started_at
            if self._stopping:
                break
        return answers

    async def _call(self, worker: ThreadPoolExecutor, work: Callable[[], _T]) -> _T | None:
        return await asyncio.wrap_future(worker.submit(self._attempt, work))

    def _attempt(self, work: Callable[[], _T]) -> _T | None:
        self._working_since = time.monotonic()
        try:
            return work()
        except FlowStateError as error:
            _log.error("a request failed: %s", error)
        except Exception:  # one device's request must not end the service for the others
            _log.exception("a request failed unexpectedly")
        finally:
            self._working_since = None
        return None

    def _publish(self, outgoing: list[Outgoing]) -> None:
        sent = self._connection.send_all(outgoing) if self._connection and outgoing else []
        self._metrics.sent_bytes.inc(sum(map(len, sent)))
        if len(sent) < len(outgoing):
            self._metrics.unsent.inc(len(outgoing) - len(sent))
            _log.warning("dropped an answer: the broker is away or too slow")


def _is_small_comparison(request: Request) -> bool:
    return request.message.kind in (MessageKind.FOLLOW, MessageKind.COMPARE) and request.size_bytes <= _HEARTBEAT_BYTES
