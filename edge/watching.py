"""Telling the application that a flow has changed."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ..proto.errors import FlowStateError, UsageError
from ..proto.values import Path
from ..sync.environment import Environment
from ..sync.flow.reader import FlowReader
from ..sync.flow.state import Candidate, State
from ..sync.storage.database import Database

log = logging.getLogger("flowstate.watch")

POLL_S = 0.1
"""How soon another process's write is noticed."""


@dataclass(frozen=True)
class Change:
    flow: str
    previous: str
    """The id of the state last reported, for `diff` and `history(since=…)`."""
    state: State
    new_conflicts: dict[Path, list[Candidate]]
    """The conflicts that the previous state did not have, or that gained a side. No tensor is fetched for it."""


class Watch:
    """Returned by `Flow.watch`. It lasts until it is cancelled, its `with` block ends, or the replica closes."""

    def __init__(self, reader: FlowReader, callback: Callable[[Change], object], on_cancel: Callable[[Watch], None]):
        self._reader, self._callback, self._on_cancel = reader, callback, on_cancel
        self.cancelled = False
        state = reader.get()
        self._reported, self._sides, self._revision = (
            state.id,
            _sides(state.internal.conflicts(fetch=False)),
            reader.revision,
        )

    def cancel(self) -> None:
        """It does not wait for a call that is under way."""
        self.cancelled = True
        self._on_cancel(self)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _report(self) -> None:
        revision, state = self._reader.revision, self._reader.get()
        if (state.id, revision) != (self._reported, self._revision) and not self.cancelled:
            conflicts = state.internal.conflicts(fetch=False)
            sides = _sides(conflicts)
            new = {path: found for path, found in conflicts.items() if not sides[path] <= self._sides.get(path, set())}
            change = Change(self._reader.name, self._reported, state, new)
            self._reported, self._sides, self._revision = state.id, sides, revision
            self._callback(change)


def _sides(conflicts: dict[Path, list[Candidate]]) -> dict[Path, set[str]]:
    return {path: {candidate.node for candidate in candidates} for path, candidates in conflicts.items()}


class Watchers:
    """Runs a replica's callbacks one at a time, holding none of its locks, so that they may read and write."""

    def __init__(self, database: Database, environment: Environment) -> None:
        self._database = database
        self._defer = environment.defer
        self._watches: dict[Watch, None] = {}
        self._due = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, reader: FlowReader, callback: Callable[[Change], object]) -> Watch:
        if not callable(callback):
            raise UsageError(f"watch takes a function, not a {type(callback).__name__}")
        if inspect.iscoroutinefunction(callback):
            raise UsageError("nothing would await this callback: use AsyncFlow.watch")
        with self._database.lock:
            watch = Watch(reader, callback, lambda watch: self._watches.pop(watch, None))
            self._watches[watch] = None
            if self._defer is None and self._thread is None:
                self._thread = threading.Thread(target=self._run, name="flowstate-watch", daemon=True)
                self._thread.start()
        return watch

    def wake(self) -> None:
        if self._watches and not self._due.is_set():
            self._due.set()
            if self._defer is not None:
                self._defer(self._report)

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
            if due or version != seen:
                seen = version
                self._report()

    def _report(self) -> None:
        self._due.clear()
        for watch in list(self._watches):
            try:
                watch._report()
            except BaseException as error:  # or one callback's CancelledError would end the thread for all
                if self._defer is not None and not isinstance(error, Exception | SystemExit):
                    raise  # the thread is the simulator's
                if not self._closed:
                    log.exception("a watcher of flow %r failed", watch._reader.name)
