"""Sharing out a device's disk when it runs low, so that the device can still recover from a full one.

Of what the database could take, a reserve is kept for upkeep: opening, noting acknowledgements and evicting. A share
beside it is kept for the device's own writes, so received data is refused first. Half of the reserve is held in a file,
out of reach of other programs, and is given up when upkeep needs it.

SQLite writes each page to its log and later to the database. No transaction may leave too little room for that copy,
since the log can never be emptied without it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ....proto.errors import DiskFull, StorageError
from ....proto.limits import MAX_OWN_ROOM_BYTES, MAX_RESERVE_BYTES, MIN_RESERVE_BYTES

RESERVE_FILE = "flowstate.reserve"
_AMPLE_BYTES = 1 << 30
"""With this much free, nothing more is measured."""
_OPENING_BYTES = 64 << 10
"""Left free for the index of SQLite's log, which a reader may have to make."""
_BYTES_PER_ROW = 48 << 10
"""Changing a row can put several pages of its table and indexes into the log."""


class Purpose(Enum):
    UPKEEP = "upkeep"
    OWN = "the device's own writes"
    RECEIVED = "received data"


class Space(NamedTuple):
    """In bytes."""

    free: int
    held: int
    """In the reserve's file."""
    file: int
    log: int
    pages: int
    """What the file takes once the log is copied into it."""
    used: int

    @property
    def capacity(self) -> int:
        return self.free + self.held + self.file + self.log

    @property
    def reserve(self) -> int:
        return min(max(self.capacity // 8, MIN_RESERVE_BYTES), MAX_RESERVE_BYTES)

    @property
    def own_room(self) -> int:
        return min(self.capacity // 4, MAX_OWN_ROOM_BYTES)

    def limit(self, purpose: Purpose) -> int:
        """How much of the database may be in use after a write for that purpose."""
        kept = {Purpose.UPKEEP: 0, Purpose.OWN: self.reserve, Purpose.RECEIVED: self.reserve + self.own_room}
        return self.capacity - kept[purpose]

    @property
    def is_crowded(self) -> bool:
        """Whether received data will soon be refused, so that it is time to evict."""
        return self.used > self.limit(Purpose.RECEIVED) - self.own_room // 4

    @property
    def rows_at_once(self) -> int:
        """How many rows one transaction can change."""
        return max(self.free // _BYTES_PER_ROW, 8)


class _Sql(Protocol):
    def value(self, sql: str, *parameters: Any) -> Any: ...


class Room:
    """The database enters it around each transaction, holding its write lock, and calls `check` before the commit."""

    def __init__(
        self, database: Path, free_bytes: Callable[[Path], int], sql: _Sql, on_crowded: Callable[[], None]
    ) -> None:
        self._database, self._free_bytes, self._sql = database, free_bytes, sql
        self._folder, self._reserve_file = database.parent, database.with_name(RESERVE_FILE)
        self._before: Space | None = None
        self._zeroing = True
        self.purpose = Purpose.UPKEEP
        """Of the transaction under way."""
        self._on_crowded = on_crowded
        self._held = _size(self._reserve_file) > 0
        if self._held and self._free() < MIN_RESERVE_BYTES // 4:
            self._hold(0)  # or the database could not be opened

    def measure(self) -> Space | None:
        """None while the disk has ample room."""
        if (free := self._free()) >= _AMPLE_BYTES:
            return None
        page_bytes, pages = self._pragma("page_size"), self._pragma("page_count")
        held, file, log = _size(self._reserve_file), _size(self._database), _size(f"{self._database}-wal")
        return Space(free, held, file, log, pages * page_bytes, (pages - self._pragma("freelist_count")) * page_bytes)

    def __enter__(self) -> None:
        self.purpose, space = Purpose.UPKEEP, self.measure()
        if space and space.log > (0 if space.free < space.reserve // 2 else space.reserve // 4):
            space = self._empty_log(space)
        if space and space.held and space.free < space.reserve // 4:
            self._hold(0)
            space = self.measure()
        self._before = space

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """It raises no error of the disk's, since the transaction may be committed."""
        before, self._before = self._before, None
        filled = failure is not None and issubclass(failure, DiskFull)
        if before or self._held or filled:
            with suppress(StorageError):
                if not self._zeroing:
                    self._pragma("secure_delete = ON")
                    self._zeroing = True
                space = self.measure()
                if space and space.log > (0 if filled else space.reserve // 2):
                    space = self._empty_log(space)
                self.keep_reserve(space)

    def skip_zeroing(self) -> None:
        """Until the transaction ends, if the disk is low. The freed pages are cut off the file when it next shrinks."""
        if self._before and self._zeroing:
            self._zeroing = False
            self._pragma("secure_delete = FAST")

    def check(self) -> None:
        """Before the commit."""
        if (before := self._before) and (after := self.measure()):
            grown = max(after.used - before.used, 0)
            log = max(after.log, before.log + grown)
            fits = after.pages <= before.pages or after.pages + log + _OPENING_BYTES <= after.capacity
            if self.purpose is Purpose.RECEIVED:  # one message may go over, so that a disk with any room takes it
                fits &= before.used <= after.limit(Purpose.RECEIVED)
            if not fits or (self.purpose is not Purpose.UPKEEP and after.used + grown > after.limit(Purpose.OWN)):
                raise self._refusal()

    def keep_reserve(self, space: Space | None) -> None:
        if space is None:
            if self._held:
                self._hold(0)
            return
        wanted = min(space.reserve // 2, space.used + MIN_RESERVE_BYTES // 2)
        spare = space.free + space.held - max(space.pages - space.file, 0) - _OPENING_BYTES
        if space.held < (size := min(wanted, spare)) * 0.9:
            self._hold(size)
        if space.is_crowded:
            self._on_crowded()

    def _refusal(self) -> DiskFull:
        full = f"the disk that holds {self._database} is"
        if self.purpose is Purpose.RECEIVED:
            return DiskFull(
                f"{full} too full to receive more: the rest is kept for this device's own writes. "
                "Sending goes on; free some space, or follow less"
            )
        return DiskFull(f"{full} full; nothing was written. Sync, so that what it holds can be evicted, or free space")

    def _empty_log(self, space: Space) -> Space | None:
        """It does not wait for a reader in another process. What it could not do shows in the new measurement."""
        if space.free < space.pages - space.file:
            self._hold(0)
        timeout_ms = self._pragma("busy_timeout")
        self._pragma("busy_timeout = 0")
        try:
            with suppress(DiskFull):
                self._pragma("wal_checkpoint(TRUNCATE)")
        finally:
            self._pragma(f"busy_timeout = {timeout_ms}")
        return self.measure()

    def _pragma(self, text: str) -> int:
        return int(self._sql.value(f"PRAGMA {text}"))

    def _free(self) -> int:
        try:
            return self._free_bytes(self._folder)
        except OSError:  # the write itself then says what is wrong
            return _AMPLE_BYTES

    def _hold(self, size: int) -> None:
        self._held = size > 0
        with suppress(OSError):
            if not size:
                self._reserve_file.unlink()
                return
            with open(os.open(self._reserve_file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                else:  # macOS
                    file.write(bytes(size))


def _size(path: Path | str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
