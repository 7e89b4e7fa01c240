"""The aggregator as a service: its broker, its HTTP port and its event loop, started and stopped together."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Self

from ..proto.errors import FlowStateError, UsageError
from ..proto.importing import load
from ..proto.limits import MAX_BYTES_PER_S, MAX_REQUESTS_PER_S
from ..sync.nats.address import redact
from ..sync.nats.loop import call_soon, new_loop, run_loop
from .aggregator import Aggregator
from .broker.process import own_broker
from .gate import RateLimit
from .retention import LEAST_PASS_GAP_S, pass_gap_s
from .serving.dispatcher import Dispatcher
from .serving.log_limit import LogLimit
from .serving.tuning import ServiceTuning

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT

_log = logging.getLogger("flowstate.cloud")


class Service:
    """Serves an aggregator from background threads, once. It does not close the aggregator.

    Without `nats` it uses the fleet's own address, and runs a local nats-server there if the fleet was made so.
    `listen` asks for one in any case, with TLS and logins, and says where it listens.
    At the address `http`, health is open, /changes needs `token`, /metrics that or `metrics_token`, and `app` gets the
    other paths.
    `requests_per_s` and `bytes_per_s` are each device's allowance.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        *,
        nats: str | None = None,
        listen: str | None = None,
        http: str | None = None,
        token: str | None = None,
        metrics_token: str | None = None,
        app: ASGIApp | None = None,
        requests_per_s: float = MAX_REQUESTS_PER_S,
        bytes_per_s: float = MAX_BYTES_PER_S,
        tuning: ServiceTuning | None = None,
    ) -> None:
        self._broker = own_broker(aggregator, nats=nats, listen=listen)
        url = self._broker.url if self._broker else aggregator.nats if nats is None else nats
        rates = RateLimit(requests_per_s, bytes_per_s)
        self._dispatcher = Dispatcher(aggregator, url, self._broker, rates, tuning or ServiceTuning())
        self._aggregator = aggregator
        self._http, self._tokens, self._app = http, (token, metrics_token), app
        self._running: contextlib.ExitStack | None = None
        self.nats = redact(url)
        """The broker's address, without its login."""
        self.http_address: tuple[str, int] | None = None

    @property
    def connected(self) -> bool:
        return self._dispatcher.connected.is_set()

    def wait_connected(self, timeout: float) -> bool:
        return self._dispatcher.connected.wait(timeout)

    def start(self) -> Self:
        """Does not wait for the broker. Raises UsageError or NetworkError if a port or nats-server is not to be had."""
        if self._running is not None:
            raise UsageError("a service runs once: make a new one")
        with contextlib.ExitStack() as stack:
            _log.addFilter(limit := LogLimit())
            stack.callback(_log.removeFilter, limit)
            if self._http is not None:
                load("fastapi")
                load("uvicorn")
                from .serving import http

                listener = stack.enter_context(http.listen(self._http))
                self.http_address = host, port = listener.getsockname()[:2]
                app = http.create_app(self._dispatcher, *self._tokens, self._app)
                stack.enter_context(http.serving(app, listener))
                _log.info("health check at http://%s:%d/healthz", f"[{host}]" if ":" in host else host, port)
            if self._broker is not None:
                stack.enter_context(self._broker)
            loop, work = new_loop(), self._dispatcher.run()
            thread = threading.Thread(target=run_loop, args=[loop, work], name="flowstate-service", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(call_soon, loop, self._dispatcher.begin_stop)
            stopping = threading.Event()
            retainer = threading.Thread(target=self._retain, args=[stopping], name="flowstate-retention", daemon=True)
            retainer.start()
            stack.callback(retainer.join)
            stack.callback(stopping.set)
            self._running = stack.pop_all()
        return self

    def _retain(self, stopping: threading.Event) -> None:
        last_s = -math.inf
        while not stopping.wait(LEAST_PASS_GAP_S):
            try:
                if time.monotonic() - last_s >= pass_gap_s(self._aggregator.retention()):
                    last_s = time.monotonic()
                    self._aggregator.apply_retention(stopped=stopping.is_set)
            except FlowStateError as error:
                _log.warning("retention has to wait: %s", error)

    def stop(self) -> None:
        """Finish and answer the request in hand, and leave the rest for their devices to send again."""
        if self._running is not None:
            self._running.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(aggregator: Aggregator, **options: Any) -> None:
    """Run a Service until SIGTERM or SIGINT. Call it from the main thread; a second signal ends the process at once.

    `options` are the Service's.
    """
    received: list[int] = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)  # no lock and no logging in a handler: the interrupted code may hold them
        for either in _STOP_SIGNALS:
            signal.signal(either, signal.SIG_DFL)

    previous = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(0.0005)  # after each statement the worker waits this long for a loop that is busy refusing
    try:
        with Service(aggregator, **options):
            gc.freeze()  # or every full collection walks all that was imported, and stops the service for 60 ms
            while not received:
                time.sleep(0.1)
            _log.info("stopping on %s", signal.Signals(received[0]).name)
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval_s)
        for number, handler in previous.items():
            signal.signal(number, handler)
