"""Keeping a device's folder within a size: on request, or by itself under a quota or when its disk runs low."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import NamedTuple

from ..proto.errors import DiskFull, FlowStateError, InvalidValue, StorageError
from ..proto.values import show
from ..sync.environment import Environment
from ..sync.history.bases.keeping import Keeper
from ..sync.history.shrinking.compaction import Compactor
from ..sync.history.shrinking.eviction_policy import Evictor
from ..sync.history.verification import Progress
from ..sync.storage.chunks import Held
from ..sync.storage.database import Database
from ..sync.storage.folder.room import RESERVE_FILE, Purpose

log = logging.getLogger("flowstate.compact")

IDLE_S = 3600.0
QUOTA_TARGET = 0.8
"""Automatic compaction aims for this share of the size at which it starts, so that it need not run after each write."""
_HEADROOM_SHARE, _HEADROOM_BYTES = 0.4, 16 << 20
"""It starts this far below the quota, whichever is less, for SQLite's log and for what is written meanwhile."""
_CHECK_EVERY_S = 0.5
_PAUSE_S = 0.05
_RETRY_S = 30.0


@dataclass(frozen=True)
class Compaction:
    """What `compact` did."""

    bytes_before: int
    bytes_after: int
    excess_bytes: int
    """How far the folder is still over `max_bytes`. The last three lists then say which flows had to stay."""
    joined: int
    packed_nodes: int
    evicted_chunks: int
    evicted_flows: tuple[str, ...]
    skipped_flows: tuple[str, ...]
    """Damaged, or of a newer format."""
    unacknowledged_flows: tuple[str, ...] = ()
    open_flows: tuple[str, ...] = ()
    """A program has a handle on each, in this process or another."""
    recent_flows: tuple[str, ...] = ()
    """Used or changed within `idle_s`."""
    trimmed_nodes: int = 0


def check_bytes(count: int | None, what: str) -> None:
    if count is not None and (type(count) is not int or count < 0):
        raise InvalidValue(f"{what} must be a whole number of bytes, not {show(count)}")


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # it may have gone meanwhile
            total += path.stat().st_size if path.is_file() and path.name != RESERVE_FILE else 0
    return total


def compact(
    compactor: Compactor,
    evictor: Evictor,
    keeper: Keeper,
    folder: Path | None,
    max_bytes: int | None,
    idle_s: float,
    progress: Progress | None,
    orphans_until: int | None,
) -> Compaction:
    """For a quota, `orphans_until` is the last chunk that cannot be part of a write in progress. Otherwise None."""
    thorough = orphans_until is None
    host, database = compactor.host, compactor.host.database

    def measure() -> int:
        return _bytes_in(folder) if folder else database.used_bytes()

    before = measure()
    if orphans_until is not None:
        compactor.drop_orphans(orphans_until)
    trimmed = keeper.trim(compactor, at_once=thorough)
    compactor.tidy(thorough, progress)
    if max_bytes is not None:
        database.shrink()
        evictor.evict(max_bytes - (measure() - database.used_bytes()), idle_s)
    _relieve_disk(evictor, idle_s)
    if thorough:
        compactor.join()
        with suppress(DiskFull):  # it needs room for a second copy, and `traces` goes on saying so
            host.cleanup.clear_fragments()
    database.shrink()
    if thorough and max_bytes is not None and measure() > max_bytes:
        host.listener.clear_indexes()
    after = measure()
    excess = 0 if max_bytes is None else max(after - max_bytes, 0)
    done = compactor.joined, compactor.packed_nodes, evictor.evicted_chunks, tuple(evictor.evicted_flows)
    unacknowledged, opened, recent = evictor.kept(idle_s) if excess else ((), (), ())
    kept = tuple(sorted(compactor.skipped)), unacknowledged, opened, recent
    return Compaction(before, after, excess, *done, *kept, trimmed + evictor.trimmed_nodes)


def _relieve_disk(evictor: Evictor, idle_s: float) -> None:
    """What is in use goes only when the device's own writes would fail otherwise."""
    database = evictor.host.database
    if (space := database.space()) and space.is_crowded:
        evictor.evict(space.limit(Purpose.RECEIVED) - space.own_room * 3 // 4, idle_s)
        if database.used_bytes() > (writable := space.limit(Purpose.OWN) - space.own_room // 2):
            evictor.evict_to_write(writable - space.own_room // 4)


class _Stuck(NamedTuple):
    """How things stood after a compaction that freed too little."""

    used_bytes: int
    at_s: float
    sent_chunks: int
    unsent_flows: int


class AutoCompaction:
    """Compacts in the background when the database outgrows its quota or crowds its disk. No write waits for it.

    `run` takes the size to aim for, or None if only the disk is short. `trim` holds the flows to their `keep_s`.
    """

    def __init__(
        self,
        database: Database,
        quota_bytes: int | None,
        run: Callable[[int | None], Compaction],
        trim: Callable[[], object],
        environment: Environment,
    ) -> None:
        self._database, self._quota_bytes, self._run, self._environment = database, quota_bytes, run, environment
        self._stuck: _Stuck | None = None
        self._has_warned = False
        self._trim, self._pending, self._is_watching = trim, False, False
        self._closed, self._due = threading.Event(), threading.Event()
        self._running = threading.Lock()
        self._thread: threading.Thread | None = None
        if quota_bytes is not None:
            self.watch()

    def watch(self) -> None:
        self._is_watching = True
        self._start()

    def wake(self) -> None:
        """After a change. A thread would notice it by itself."""
        if self._environment.defer and self._is_watching and not self._pending:
            self._pending = True
            self._environment.defer(self._check)

    def make_room(self) -> bool:
        """Now, if the disk is crowded. Returns whether it is low but has room for received data again."""
        if self._is_crowded():
            self._check()
        elif self._is_watching:
            with self._running, suppress(StorageError):
                self._trim()
        return (space := self._database.space()) is not None and not space.is_crowded

    def close(self) -> None:
        """Its next step finds the database closed."""
        self._closed.set()
        self._due.set()

    def hurry(self) -> None:
        self._due.set()
        self._start()

    def _start(self) -> None:
        if self._thread is None and self._environment.defer is None:
            self._thread = threading.Thread(target=self._watch, name="flowstate-compact", daemon=True)
            self._thread.start()

    def _watch(self) -> None:
        while not self._closed.wait(_PAUSE_S):
            self._due.wait(_CHECK_EVERY_S)
            self._due.clear()
            self._check()

    def _is_crowded(self) -> bool:
        return (space := self._database.space()) is not None and space.is_crowded

    def _progress(self) -> _Stuck:
        value = self._database.value
        sent_chunks = value("SELECT count(*) FROM chunks WHERE state = ?", int(Held.SENT))
        unsent_flows = value("SELECT count(DISTINCT flow) FROM heads WHERE unsent = 1")
        return _Stuck(self._database.used_bytes(), self._environment.clock(), sent_chunks, unsent_flows)

    def _is_worth_trying(self) -> bool:
        if (then := self._stuck) is None:
            return True
        now = self._progress()
        confirmed = now.sent_chunks > then.sent_chunks or now.unsent_flows < then.unsent_flows
        self._stuck = then._replace(sent_chunks=now.sent_chunks, unsent_flows=now.unsent_flows)
        space = self._database.space()
        grown = now.used_bytes - then.used_bytes > min(then.used_bytes // 10, space.own_room // 4 if space else inf)
        return confirmed or grown or abs(now.at_s - then.at_s) > _RETRY_S

    def _check(self) -> None:
        self._pending = False
        with self._running, suppress(FlowStateError):  # it may be closed by now
            try:
                self._trim()
                self._compact_if_needed()
            except FlowStateError as error:
                if not self._closed.is_set():
                    log.warning("automatic compaction failed: %s", error)
                    self._stuck = self._progress()

    def _compact_if_needed(self) -> None:
        database, quota_bytes = self._database, self._quota_bytes
        limit = inf if quota_bytes is None else quota_bytes - min(quota_bytes * _HEADROOM_SHARE, _HEADROOM_BYTES)
        target = int(limit * QUOTA_TARGET) if database.used_bytes() > limit else None
        if target is None and not self._is_crowded():
            self._stuck, self._has_warned = None, False
            if quota_bytes is not None and database.file_bytes() > quota_bytes:
                database.shrink()
        elif self._is_worth_trying():
            before = self._progress()  # what is confirmed while it runs is worth another try
            done = self._run(target)
            is_short = (over_quota := quota_bytes is not None and done.bytes_after > quota_bytes) or self._is_crowded()
            if is_short and not self._has_warned:
                trouble = "is over its quota" if over_quota else "is running out of disk"
                log.warning("%s %s: the rest is unacknowledged or in use", database.path, trouble)
            self._has_warned = is_short
            if not is_short and database.used_bytes() <= limit:
                self._stuck = None
                return
            sent_chunks = before.sent_chunks - done.evicted_chunks
            self._stuck = before._replace(used_bytes=database.used_bytes(), sent_chunks=sent_chunks)
