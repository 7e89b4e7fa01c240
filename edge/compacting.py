"""Keeping a device's folder within a size: on request, or by itself under a quota."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..proto.errors import FlowStateError, InvalidValue
from ..proto.values import show
from ..sync.environment import Environment
from ..sync.history.compaction import Compactor
from ..sync.history.verification import Progress
from ..sync.storage.chunks import Held
from ..sync.storage.sqlite import Database

log = logging.getLogger("flowstate.compact")

IDLE_S = 3600.0
QUOTA_TARGET = 0.8
"""The share of the quota that automatic compaction aims for, so that it need not run after every write."""
_CHECK_EVERY_S = 0.5
_RETRY_S = 30.0
_FAILED = 1 << 62


@dataclass(frozen=True)
class Compaction:
    """What `compact` did."""

    bytes_before: int
    bytes_after: int
    excess_bytes: int
    """How far the folder is still over `max_bytes`: the rest is unacknowledged, or belongs to flows in use."""
    joined: int
    packed_nodes: int
    evicted_chunks: int
    evicted_flows: tuple[str, ...]
    skipped_flows: tuple[str, ...]
    """Damaged, or of a newer format."""


def check_bytes(count: int | None, what: str) -> None:
    if count is not None and (type(count) is not int or count < 0):
        raise InvalidValue(f"{what} must be a whole number of bytes, not {show(count)}")


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # it may have gone meanwhile
            total += path.stat().st_size if path.is_file() else 0
    return total


def compact(
    compactor: Compactor,
    folder: Path | None,
    max_bytes: int | None,
    idle_s: float,
    progress: Progress | None,
    orphans_until: int | None,
) -> Compaction:
    """For a quota, `orphans_until` is the last chunk that cannot be part of a write in progress. Otherwise None."""
    thorough = orphans_until is None
    store, database = compactor.store, compactor.store.database

    def measure() -> int:
        return _bytes_in(folder) if folder else database.used_bytes()

    before = measure()
    if orphans_until is not None:
        compactor.drop_orphans(orphans_until)
    compactor.tidy(thorough, progress)
    if max_bytes is not None:
        database.shrink()
        compactor.evict(max_bytes - (measure() - database.used_bytes()), idle_s)
    if thorough:
        compactor.join()
        store.clear_fragments()
    database.shrink()
    if thorough and max_bytes is not None and measure() > max_bytes:
        store.clear_indexes()
    after = measure()
    excess = 0 if max_bytes is None else max(after - max_bytes, 0)
    done = compactor.joined, compactor.packed_nodes, compactor.evicted_chunks, tuple(compactor.evicted_flows)
    return Compaction(before, after, excess, *done, tuple(sorted(compactor.skipped)))


class Quota:
    """Compacts in the background when the database outgrows its quota. No write waits for it, and none is refused."""

    def __init__(
        self, database: Database, quota_bytes: int, run: Callable[[int], Compaction], environment: Environment
    ) -> None:
        self._database, self._quota_bytes, self._run, self._environment = database, quota_bytes, run, environment
        self._stuck: tuple[int, float] | None = None  # the size that could not be reduced, and when
        self._pending = False
        self._closed = threading.Event()
        self._thread = (
            None if environment.defer else threading.Thread(target=self._watch, name="flowstate-quota", daemon=True)
        )
        if self._thread:
            self._thread.start()

    def wake(self) -> None:
        if self._environment.defer and not self._pending:
            self._pending = True
            self._environment.defer(self._check)

    def close(self) -> None:
        """Its next step finds the database closed."""
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_CHECK_EVERY_S):
            self._check()

    def _is_worth_trying(self, used: int, now: float) -> bool:
        if self._stuck is None or used > 1.1 * self._stuck[0] or abs(now - self._stuck[1]) > _RETRY_S:
            return True
        sql = "SELECT 1 FROM chunks WHERE state = ? LIMIT 1"
        return self._stuck[0] < _FAILED and bool(self._database.value(sql, int(Held.SENT)))

    def _check(self) -> None:
        self._pending = False
        try:
            used, now = self._database.used_bytes(), self._environment.clock()
            if used <= self._quota_bytes:
                self._stuck = None
                if self._database.file_bytes() > self._quota_bytes:
                    self._database.shrink()
            elif self._is_worth_trying(used, now):
                after = self._run(int(self._quota_bytes * QUOTA_TARGET)).bytes_after
                if after > self._quota_bytes and self._stuck is None:
                    log.warning("%s is over its quota: the rest is unacknowledged or in use", self._database.path)
                self._stuck = (self._database.used_bytes(), now) if after > self._quota_bytes else None
        except FlowStateError as error:
            if not self._closed.is_set():
                log.warning("automatic compaction failed: %s", error)
                self._stuck = _FAILED, self._environment.clock()
