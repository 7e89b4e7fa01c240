"""How commands that run until they are told to stop hear it."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stop:
    """A plain flag: a threading.Event can deadlock when a signal handler sets it."""

    asked = False

    def wait(self, pause_s: float) -> bool:
        if not self.asked:
            time.sleep(pause_s)
        return self.asked


@contextmanager
def on_stop(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` on Ctrl-C and on SIGTERM."""
    previous = {number: signal.signal(number, lambda *_: action()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def until_stopped() -> Iterator[Stop]:
    stop = Stop()
    with on_stop(lambda: setattr(stop, "asked", True)):
        yield stop
