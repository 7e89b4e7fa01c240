"""The aggregator as a service: requests come from NATS, and answers go back after the commit.

The event loop only moves bytes. One worker thread runs the aggregator, so a slow disk delays neither the broker's
pings nor the health check. Anything that is dropped on the way is asked for again by its device.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from ..proto.errors import FlowStateError, PeerError, UsageError
from ..proto.limits import MAX_MESSAGE_BYTES
from ..sync.broker_address import MAX_ADDRESSES, parse_url, redact
from ..sync.broker_client import Connection, call_soon, new_loop, run_loop, stay_connected
from .aggregator import Aggregator
from .broker import LocalBroker
from .http import OK, DatabaseCheck, HealthServer, listen
from .log_limit import LogLimit

__all__ = ["Service", "serve"]

QUEUE_GROUP = "aggregators"
MAX_QUEUED_REQUESTS = 4096
MAX_QUEUED_BYTES = 32 << 20
PROBE_EVERY_S = 2.0
STUCK_S = 30.0
"""One request that takes this long makes the service unhealthy."""
FLUSH_S = 1.0
"""How long a stop waits for the last answer to reach the broker."""

_log = logging.getLogger("flowstate.cloud")

_Outgoing = list[tuple[str, bytes]]


class Service:
    """Serves an aggregator from background threads, once. It does not close the aggregator.

    Without `nats` it uses the fleet's own address, and runs a local nats-server there if the fleet was made so.
    """

    def __init__(self, aggregator: Aggregator, *, nats: str | None = None, http: str | None = None) -> None:
        url = aggregator.nats if nats is None else nats
        self._addresses = parse_url(url)
        self.url = redact(url)
        self.http_address: tuple[str, int] | None = None
        self._aggregator = aggregator
        self._broker = LocalBroker(url) if nats is None and aggregator.managed else None
        self._http = http
        self._database = DatabaseCheck(aggregator.database_path)
        self._connection: Connection | None = None
        self._connected = threading.Event()
        self._away = "not connected yet"
        self._logged_reasons: deque[str] = deque(maxlen=MAX_ADDRESSES)
        self._requests: asyncio.Queue[bytes | None] = asyncio.Queue()  # None only wakes the worker
        self._queued_bytes = 0
        self._announcement_due = False
        self._stopping = asyncio.Event()
        self._working_since: float | None = None
        self._counts: Counter[str] = Counter()
        self._running: contextlib.ExitStack | None = None

    @property
    def connected(self) -> bool:
        return self._connected.is_set()

    def wait_connected(self, timeout_s: float) -> bool:
        return self._connected.wait(timeout_s)

    def start(self) -> Self:
        """Does not wait for the broker. Raises UsageError or NetworkError if a port or nats-server is not to be had."""
        if self._running is not None:
            raise UsageError("a service runs once: make a new one")
        with contextlib.ExitStack() as stack:
            _log.addFilter(limit := LogLimit())
            stack.callback(_log.removeFilter, limit)
            listener = None
            if self._http is not None:
                listener = stack.enter_context(listen(self._http))
                self.http_address = host, port = listener.getsockname()[:2]
                _log.info("health check at http://%s:%d/healthz", f"[{host}]" if ":" in host else host, port)
            if self._broker is not None:
                stack.enter_context(self._broker)
            loop = new_loop()
            thread = threading.Thread(target=run_loop, args=[loop, self._run(listener)], name="flowstate-service")
            thread.daemon = True
            thread.start()
            stack.callback(thread.join)
            stack.callback(call_soon, loop, self._begin_stop)
            self._running = stack.pop_all()
        return self

    def stop(self) -> None:
        """Finish and answer the request in hand, and leave the rest for their devices to send again."""
        if self._running is not None:
            self._running.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    # The Listener, on the loop.

    def on_connected(self, connection: Connection) -> None:
        _log.info("serving fleet %s at %s", self._aggregator.fleet[:16], connection.address)
        self._connection = connection
        self._connected.set()
        self._logged_reasons.clear()
        if not self._announcement_due:
            self._announcement_due = True
            self._requests.put_nowait(None)

    def on_lost(self, reason: str) -> None:
        if reason not in self._logged_reasons:  # one line an outage and cause, not one an attempt
            self._logged_reasons.append(reason)
            _log.warning("%s; trying again", reason)
        self._connection, self._away = None, reason
        self._connected.clear()

    def on_message(self, subject: str, data: bytes) -> None:
        if len(data) > MAX_MESSAGE_BYTES:
            self._counts["rejected"] += 1
            _log.warning("rejected a message of %d bytes: the limit is %d", len(data), MAX_MESSAGE_BYTES)
        elif self._requests.qsize() >= MAX_QUEUED_REQUESTS or self._queued_bytes + len(data) > MAX_QUEUED_BYTES:
            self._counts["dropped"] += 1
            _log.warning("overloaded: dropped a request, which its device will repeat")
        else:
            self._queued_bytes += len(data)
            self._requests.put_nowait(data)

    def on_no_responders(self) -> None:
        """The service makes no requests."""

    def _begin_stop(self) -> None:
        self._stopping.set()
        self._requests.put_nowait(None)

    async def _run(self, listener: socket.socket | None) -> None:
        subjects = [self._aggregator.subject]
        connecting = stay_connected(self._addresses, subjects, self, queue=QUEUE_GROUP, probe_every_s=PROBE_EVERY_S)
        tasks = [asyncio.create_task(connecting)]
        if listener is not None:
            tasks.append(asyncio.create_task(HealthServer(self._health).serve(listener)))
        try:
            with ThreadPoolExecutor(1, "flowstate-aggregator") as worker:
                await self._work(worker)
            if self._connection is not None:
                with contextlib.suppress(Exception):  # the commit is safe, whatever becomes of its answer
                    await asyncio.wait_for(self._connection.flush(), FLUSH_S)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._connected.clear()
            counts = (self._counts[kind] for kind in ("answered", "rejected", "dropped", "failed"))
            _log.info("stopped: %d requests answered, %d rejected, %d dropped, %d failed", *counts)

    async def _work(self, worker: ThreadPoolExecutor) -> None:
        while True:
            request = await self._requests.get()
            if self._stopping.is_set():
                return
            if request is None:
                self._announcement_due = False
            else:
                self._queued_bytes -= len(request)
            for subject, data in await self._answer(worker, request):
                if self._connection is None or not await self._connection.publish(subject, data):
                    _log.warning("dropped an answer: the broker is away or too slow")

    async def _answer(self, worker: ThreadPoolExecutor, request: bytes | None) -> _Outgoing:
        run = asyncio.get_running_loop().run_in_executor
        self._working_since = time.monotonic()
        try:
            if request is None:
                return await run(worker, self._aggregator.announce)
            outgoing: _Outgoing = await run(worker, self._aggregator.handle, request)
            self._counts["answered"] += 1
            return outgoing
        except PeerError as error:
            self._counts["rejected"] += 1
            _log.warning("rejected a message: %s", error)
        except FlowStateError as error:
            self._counts["failed"] += 1
            _log.error("a request failed: %s", error)
        except Exception:  # one device's request must not end the service for the others
            self._counts["failed"] += 1
            _log.exception("a request failed unexpectedly")
        finally:
            self._working_since = None
        return []

    async def _health(self) -> dict[str, str]:
        database = await self._database()
        if database == OK and self._working_since is not None and time.monotonic() - self._working_since > STUCK_S:
            database = f"a request has been waiting for it for over {STUCK_S:g} s"
        elif database == OK and (error := self._aggregator.storage_error) is not None:
            database = f"the last write failed with {type(error).__name__}"
        return {"broker": OK if self.connected else self._away, "database": database}


def serve(
    aggregator: Aggregator,
    *,
    nats: str | None = None,
    http: str | None = None,
    ready: Callable[[Service], None] | None = None,
) -> None:
    """Run a Service until SIGTERM or SIGINT. Call it from the main thread; a second signal ends the process at once.

    `ready` is called when the service is first subscribed at the broker.
    """
    received: list[int] = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)  # no lock and no logging in a handler: the interrupted code may hold them
        signal.signal(number, signal.SIG_DFL)

    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with Service(aggregator, nats=nats, http=http) as service:
            while not received and not service.wait_connected(0.1):
                pass
            if ready is not None and not received:
                ready(service)
            while not received:
                time.sleep(0.1)
            _log.info("stopping on %s", signal.Signals(received[0]).name)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
