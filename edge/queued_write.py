"""What `WriteQueue.put` returns."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from ..proto.importing import load

log = logging.getLogger("flowstate.queue")
_deciding = threading.RLock()


class QueuedWrite:
    """Like a `concurrent.futures.Future` of the state's id, and it can be awaited. It is done once it is durable.

    It makes a real future only for whoever waits: one for each write would keep the garbage collector busy.
    """

    __slots__ = ("_future", "_outcome", "_prepare_wait")

    def __init__(self, prepare_wait: Callable[[], None]) -> None:
        self._prepare_wait = prepare_wait
        self._outcome: str | Exception | None = None
        self._future: Future[str] | None = None

    def done(self) -> bool:
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> str:
        """The id of its state. Raises its error, or TimeoutError, after which it is still queued."""
        return self._to_wait_for(timeout).result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._to_wait_for(timeout).exception(timeout)

    def add_done_callback(self, callback: Callable[[QueuedWrite], object]) -> None:
        """It runs on the queue's thread, or at once if the write is done."""
        self._as_future().add_done_callback(lambda _: callback(self))

    def __await__(self) -> Generator[Any, None, str]:
        state: str = yield from load("asyncio").wrap_future(self._as_future()).__await__()
        return state

    def _to_wait_for(self, timeout: float | None) -> Future[str]:
        if self._outcome is None and timeout != 0:
            self._prepare_wait()
        return self._as_future()

    def _as_future(self) -> Future[str]:
        with _deciding:
            if self._future is None:
                self._future = Future()
                self._future.set_running_or_notify_cancel()  # so that a waiter who gives up cannot take it back
                if self._outcome is not None:
                    _resolve(self._future, self._outcome)
            return self._future

    def settle(self, outcome: str | Exception) -> None:
        """For the queue alone."""
        with _deciding:
            self._outcome, future = outcome, self._future
        if future is not None:
            _resolve(future, outcome)


def _resolve(future: Future[str], outcome: str | Exception) -> None:
    try:
        if isinstance(outcome, str):
            future.set_result(outcome)
        else:
            future.set_exception(outcome)
    except BaseException:  # such as a callback's `sys.exit`, which would end the thread and leave the queue standing
        log.exception("a callback of a queued write failed")
