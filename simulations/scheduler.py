"""Virtual time: a queue of events, and tasks that can block in it.

Exactly one thread runs at any moment, and the queue alone decides which. That is what makes a run repeatable.
"""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections.abc import Callable

from ..proto.errors import UsageError

MAX_EVENTS_AT_ONE_INSTANT = 200_000


class Crashed(BaseException):
    """The simulated machine lost power during this call.

    It is no Exception, so that code cannot handle what it could not handle in reality.
    """


class Event:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        self.action = None


class Scheduler:
    def __init__(self) -> None:
        self.now = 0.0
        self.task: Task | None = None
        """The task that is running, or None on the thread that drives the simulation."""
        self._queue: list[tuple[float, int, Event]] = []
        self._order = itertools.count()
        self._at_this_instant = 0

    def at(self, time_s: float, action: Callable[[], object]) -> Event:
        event = Event(action)
        heapq.heappush(self._queue, (max(time_s, self.now), next(self._order), event))
        return event

    def after(self, delay_s: float, action: Callable[[], object]) -> Event:
        return self.at(self.now + delay_s, action)

    def run(self, seconds: float) -> None:
        self.run_until(lambda: False, seconds, [])

    def run_until(
        self, done: Callable[[], bool], timeout_s: float, wakers: list[Callable[[], None]] | None = None
    ) -> bool:
        """Let time pass until `done()`. A task checks again only when its function in `wakers` is called."""
        end = self.now + timeout_s
        if self.task is not None:
            return self.task.block(done, end, wakers if wakers is not None else [])
        queue = self._queue
        while not done():
            if not queue or queue[0][0] > end:
                if end < math.inf:
                    self.now = max(self.now, end)
                return False
            time_s, _, event = heapq.heappop(queue)
            if event.action is None:
                continue
            self._at_this_instant = self._at_this_instant + 1 if time_s == self.now else 0
            if self._at_this_instant > MAX_EVENTS_AT_ONE_INSTANT:
                raise UsageError(f"time stands still at {time_s:.3f} s: something loops without ever waiting")
            self.now = time_s
            try:
                event.action()
            except Crashed:
                continue  # the machine has already scheduled its own shutdown
        return True


class Task:
    """Blocking code on a thread of its own, which runs only while the thread that resumed it waits."""

    def __init__(self, scheduler: Scheduler, body: Callable[[], object]) -> None:
        self.finished = False
        self._scheduler = scheduler
        self._body = body
        self._killed = False
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._turn, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._wake()

    def kill(self) -> None:
        """Unwind the task with Crashed."""
        self._killed = True
        if self._thread is None:
            self.finished = True
        elif self._scheduler.task is not self:
            self._resume()

    def block(self, done: Callable[[], bool], end: float, wakers: list[Callable[[], None]]) -> bool:
        timer = self._scheduler.at(end, self._resume) if end < math.inf else None
        wakers.append(self._wake)
        try:
            while not self._killed:
                if done():
                    return True
                self._paused.release()
                self._turn.acquire()
                if self._scheduler.now >= end and not self._killed:
                    return done()
            raise Crashed
        finally:
            wakers.remove(self._wake)
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        self._scheduler.after(0, self._resume)

    def _resume(self) -> None:
        if self.finished:
            return
        caller, self._scheduler.task = self._scheduler.task, self
        if self._thread is None:
            self._thread = threading.Thread(target=self._main, name="flowstate-agent", daemon=True)
            self._thread.start()
        else:
            self._turn.release()
        self._paused.acquire()
        self._scheduler.task = caller
        if self._error:
            error, self._error = self._error, None
            raise error

    def _main(self) -> None:
        try:
            self._body()
        except Crashed:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self.finished = True
            self._paused.release()
