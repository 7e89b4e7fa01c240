"""Timing a write from one process to another. On Linux, `perf_counter` is one clock for all."""

import time
from queue import Queue

PAUSE_S = 0.01


class Arrivals:
    def listen(self) -> None:
        self._arrivals = Queue()

    def arrived(self, n: int) -> None:
        self._arrivals.put((n, time.perf_counter()))

    def seen_at(self, n: int) -> float:
        while (arrival := self._arrivals.get(timeout=120))[0] != n:
            pass
        return arrival[1]
