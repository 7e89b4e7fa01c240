"""Local indexes: SQLite databases that hold only what can be worked out again from the flows.

They are never synced or signed. The replica may clear them at any time, as it must when data is erased. The indexes
of a replica that keeps no plain text on disk live in memory, and are rebuilt by their users after each start.
"""

import hashlib
import os
import sqlite3
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..proto.errors import DiskFull, InvalidValue, StorageError

MAX_OPEN = 32  # beyond this the least recently used is closed; one that lives in memory is lost with it
BUSY_TIMEOUT_S = 120


class Indexes:
    """`folder` is where the files go, or None to keep every index off the disk."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._users, self._stale = 0, False
        self._open: OrderedDict[str, tuple[sqlite3.Connection, int]] = OrderedDict()  # with the file's inode

    @contextmanager
    def open(self, name: str) -> Iterator[sqlite3.Connection]:
        """One write transaction on the index called `name`, which may be empty at the start of any."""
        if not isinstance(name, str) or not name:
            raise InvalidValue("an index's name must be a string that is not empty")
        # A name may hold a flow's, and is no safe file name.
        stem = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:32]
        with self._using():
            try:
                try:
                    db = self._begin(stem)
                except sqlite3.DatabaseError as error:
                    if not _is_damage(error):
                        raise
                    self._drop(stem)
                    db = self._begin(stem)
                try:
                    yield db
                    self._commit(stem, db)
                except BaseException:
                    with suppress(sqlite3.Error):
                        db.rollback()
                    raise
            except sqlite3.Error as error:
                if _is_damage(error):
                    self._drop(stem)
                    raise StorageError(f"the index {name!r} was damaged and has been cleared; try again") from error
                full = _code(error) == sqlite3.SQLITE_FULL
                raise (DiskFull if full else StorageError)(f"the index {name!r} failed: {error}") from error

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                self._sweep()
                self._users += 1
                try:
                    yield
                finally:
                    self._users -= 1
        finally:
            self._sweep()

    def _sweep(self) -> None:
        if self._stale and self._lock.acquire(blocking=False):
            try:
                if not self._users:
                    self._stale = False
                    self.close()
                    self._unlink("*.db*")
            finally:
                self._lock.release()

    def _begin(self, stem: str) -> sqlite3.Connection:
        path = self._folder / f"{stem}.db" if self._folder else None
        if path and stem in self._open and self._open[stem][1] != _inode(path):  # another process cleared it
            self._open.pop(stem)[0].close()
        if stem not in self._open:
            if len(self._open) >= MAX_OPEN:
                self._open.popitem(last=False)[1][0].close()
            if path:
                try:
                    path.parent.mkdir(mode=0o700, exist_ok=True)
                except OSError as error:
                    raise StorageError(f"cannot make {path.parent}: {error.strerror}") from error
            db = sqlite3.connect(
                path or ":memory:", timeout=BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
            self._open[stem] = db, _inode(path) if path else 0
            db.execute("PRAGMA temp_store = MEMORY")  # or a large sort would spill words to a temporary file
            db.execute("PRAGMA secure_delete = ON")
        self._open.move_to_end(stem)
        db = self._open[stem][0]
        db.execute("BEGIN IMMEDIATE")
        return db

    def _commit(self, stem: str, db: sqlite3.Connection) -> None:
        inode = self._open[stem][1] if stem in self._open else 0
        try:
            db.commit()
        except sqlite3.OperationalError:
            if not self._folder or inode == _inode(self._folder / f"{stem}.db"):
                raise
            self._drop(stem)  # it was cleared meanwhile, so nothing was to be kept

    def _drop(self, stem: str) -> None:
        if stem in self._open:
            self._open.pop(stem)[0].close()
        self._unlink(f"{stem}.db*")

    def _unlink(self, pattern: str) -> None:
        try:
            for path in sorted(self._folder.glob(pattern), reverse=True) if self._folder else ():  # journals first
                path.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"cannot remove {error.filename}: {error.strerror}") from error

    def clear(self) -> None:
        """Removes every index, those that other processes made included.

        It never waits, since an index's user may be waiting for the caller. What that user still writes goes after it.
        """
        self._stale = True
        self._sweep()
        if self._stale:
            self._unlink("*.db*")

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1][0].close()


def _inode(path: Path) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return -1


def _code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_damage(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
