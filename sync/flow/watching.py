"""Telling the application that a flow has changed."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic, sleep
from typing import NamedTuple

from ...proto.errors import Evicted, FlowStateError, UnknownFlow, UnknownState, UsageError
from ...proto.values import Path
from ..environment import Environment
from ..history.host import Host
from ..storage.database import Database
from ..storage.versions import MainHeads, main_heads
from .branch import ROOT
from .reader import FlowReader
from .state import Candidate, State

log = logging.getLogger("flowstate.watch")

POLL_S = 0.1
"""How soon another process's write is noticed."""
_REST, _LEAST_REST_S, _MOST_REST_S = 4, 0.005, 0.5
"""Looking through many flows holds the database, so a long look is followed by a rest of so many times its length."""


@dataclass(frozen=True)
class Change:
    flow: str
    previous: str
    """The id of the state last reported, for `diff` and `history(since=…)`."""
    state: State
    new_conflicts: dict[Path, list[Candidate]]
    """The conflicts that the previous state did not have, or that gained a side. No tensor is fetched for it."""


class _Seen(NamedTuple):
    state: str
    revision: int
    sides: dict[Path, set[str]] | None
    """The nodes of each conflict. None if the state was never read."""


class Watch:
    """Returned by `watch`. It lasts until it is cancelled, its `with` block ends, or its owner closes."""

    def __init__(self, callback: Callable[[Change], object], on_cancel: Callable[[Watch], None]) -> None:
        self._callback, self._on_cancel = callback, on_cancel
        self.cancelled = False

    def cancel(self) -> None:
        """It does not wait for a call that is under way."""
        self.cancelled = True
        self._on_cancel(self)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _reports(self) -> list[tuple[str, Callable[[], None]]]:
        """The flows that may have changed, each with how to report it."""
        raise NotImplementedError

    def _tell(self, reader: FlowReader, seen: _Seen, note: Callable[[_Seen], None]) -> None:
        revision, state = reader.revision, reader.get()
        if (state.id, revision) != seen[:2] and not self.cancelled:
            conflicts, before = state.internal.conflicts(fetch=False), seen.sides or {}
            if conflicts and seen.sides is None:
                with suppress(Evicted, UnknownState):  # then all count as new
                    before = _sides(reader.get(seen.state).internal.conflicts(fetch=False))
            sides = _sides(conflicts)
            new = {path: found for path, found in conflicts.items() if not sides[path] <= before.get(path, set())}
            note(_Seen(state.id, revision, sides))
            self._callback(Change(reader.name, seen.state, state, new))


class _BranchWatch(Watch):
    def __init__(self, reader: FlowReader, callback: Callable[[Change], object], on_cancel: Callable[[Watch], None]):
        super().__init__(callback, on_cancel)
        self._reader, state = reader, reader.get()
        self._seen = _Seen(state.id, reader.revision, _sides(state.internal.conflicts(fetch=False)))

    def _reports(self) -> list[tuple[str, Callable[[], None]]]:
        return [(self._reader.name, partial(self._tell, self._reader, self._seen, self._note))]

    def _note(self, seen: _Seen) -> None:
        self._seen = seen


class _PatternWatch(Watch):
    """It reads no flow until that changes."""

    def __init__(
        self,
        host: Host,
        pattern: str,
        open_reader: Callable[[str], FlowReader],
        callback: Callable[[Change], object],
        on_cancel: Callable[[Watch], None],
    ) -> None:
        super().__init__(callback, on_cancel)
        self._host, self._pattern, self._open_reader = host, pattern, open_reader
        self._heads = main_heads(host.database, pattern)
        self._seen = {number: _Seen(one.state or ROOT, one.revision, None) for number, one in self._heads.items()}
        self._kept: dict[int, FlowReader] = {}
        if not host.is_aggregator:  # a device may evict a flow that has no handle, and then hears no more of it
            self._kept = {number: open_reader(one.name) for number, one in self._heads.items()}

    def _reports(self) -> list[tuple[str, Callable[[], None]]]:
        now = main_heads(self._host.database, self._pattern)
        for gone in self._heads.keys() - now.keys():
            for table in self._heads, self._seen, self._kept:
                table.pop(gone, None)
        changed = ((number, one) for number, one in now.items() if one != self._heads.get(number))
        return [(one.name, partial(self._report, number, one)) for number, one in changed]

    def _report(self, number: int, heads: MainHeads) -> None:
        try:
            reader = self._kept.get(number) or self._open_reader(heads.name)
        except UnknownFlow:  # it has just been removed
            return
        if not self._host.is_aggregator:
            self._kept[number] = reader
        seen = self._seen.setdefault(number, _Seen(ROOT, heads.revision, {}))
        self._tell(reader, seen, partial(self._seen.__setitem__, number))
        self._heads[number] = heads  # only now, so that a read that failed is tried again


def _sides(conflicts: dict[Path, list[Candidate]]) -> dict[Path, set[str]]:
    return {path: {candidate.node for candidate in candidates} for path, candidates in conflicts.items()}


class Watchers:
    """Runs callbacks one at a time, holding no lock, so that they may read and write. None runs while `paused()`."""

    def __init__(self, database: Database, environment: Environment, paused: Callable[[], bool] = bool) -> None:
        self._database, self._paused = database, paused
        self._defer, self._wait = environment.defer, environment.wait
        self._watches: dict[Watch, None] = {}
        self._waiting: set[threading.Event] = set()
        self._due = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = self._was_paused = False

    def add(self, reader: FlowReader, callback: Callable[[Change], object]) -> Watch:
        return self._add(partial(_BranchWatch, reader), callback)

    def add_pattern(
        self, host: Host, pattern: str, open_reader: Callable[[str], FlowReader], callback: Callable[[Change], object]
    ) -> Watch:
        return self._add(partial(_PatternWatch, host, pattern, open_reader), callback)

    def _add(self, make: Callable[..., Watch], callback: Callable[[Change], object]) -> Watch:
        check_callback(callback)
        with self._database.lock:
            watch = make(callback, lambda watch: self._watches.pop(watch, None))
            self._watches[watch] = None
            if self._defer is None and self._thread is None:
                self._thread = threading.Thread(target=self._run, name="flowstate-watch", daemon=True)
                self._thread.start()
        return watch

    def wake(self) -> None:
        for woken in list(self._waiting) if self._waiting else ():
            woken.set()
        if self._watches and not self._due.is_set():
            self._due.set()
            if self._defer is not None:
                self._defer(self._report)

    def wait(self, done: Callable[[], bool], timeout_s: float) -> None:
        """Block until `done()`, which is asked again whenever a flow may have changed."""
        if self._database.is_locked():
            raise UsageError("nothing can change while a transaction waits: wait outside it")
        if self._wait is not None:
            self._wait(done, timeout_s)
            return
        end_s, woken = monotonic() + timeout_s, threading.Event()
        self._waiting.add(woken)
        try:
            while not done() and (left_s := end_s - monotonic()) > 0:
                woken.wait(min(left_s, POLL_S))
                woken.clear()
        finally:
            self._waiting.discard(woken)

    def close(self) -> None:
        self._closed = True
        for watch in list(self._watches):
            watch.cancel()
        self._due.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout=1)  # a callback that blocks must not hold up `close`

    def _run(self) -> None:
        seen = None
        while not self._closed:
            due = self._due.wait(POLL_S)
            try:
                version = self._database.foreign_commits()
            except FlowStateError:
                version = None
            if due or version != seen or self._was_paused:  # nothing tells when a pause ends
                seen = version
                self._report()

    def _report(self) -> None:
        self._due.clear()
        self._was_paused = False
        due: list[tuple[str, Callable[[], None]]] = []
        started_s = monotonic()
        try:
            self._was_paused = bool(self._watches) and self._paused()
            if not self._was_paused:
                due = [report for watch in list(self._watches) for report in watch._reports()]
        except FlowStateError as error:
            if not self._closed:
                log.warning("watchers have to wait: %s", error)
        rest_s = _REST * (monotonic() - started_s)
        for name, report in due:
            try:
                report()
            except BaseException as error:  # or one callback's CancelledError would end the thread for all
                if self._defer is not None and not isinstance(error, Exception | SystemExit):
                    raise  # the thread is the simulator's
                if not self._closed:
                    log.exception("a watcher of flow %r failed", name)
        if self._defer is None and rest_s > _LEAST_REST_S:
            sleep(min(rest_s, _MOST_REST_S))


def check_callback(callback: object) -> None:
    if not callable(callback):
        raise UsageError(f"watch takes a function, not a {type(callback).__name__}")
    if inspect.iscoroutinefunction(callback):
        raise UsageError("nothing would await this callback: use the `watch` of AsyncFlow or AsyncReplica")
