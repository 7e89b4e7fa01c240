"""One SQLite connection that threads share, and the lock that processes take turns on.

SQLite before 3.51.3 can corrupt a WAL database when one connection checkpoints while another writes. Checkpoints
happen at commits, so every write runs under a lock on a file beside the database. (The one at close needs the whole
database to itself anyway.)

A thread takes that turn only while it holds the threads' lock, and gives the threads' lock up while it waits, so that
reads go on. So at the start of a transaction, another thread may have acted since the last statement, as another
process may.
"""

from __future__ import annotations

import fcntl
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ....proto.errors import Corrupted, DiskFull, StorageError
from ...environment import Environment
from ..connection import SharedConnection
from ..folder.files import create_private, disk_error, out_of_room
from ..folder.locks import LOCK_TIMEOUT_S, claim_folder, take_lock
from ..folder.room import Purpose, Room, Space
from ..migrations import Migrations
from ..vault import Vault
from .handles import Handles
from .migration import migrate, migrate_alone, stored_version

FILE_NAME = "flowstate.db"
_OPTIONAL_WAIT_S = 0.05
_POLL_S = 0.0005
_PAGE_BYTES = 4096
_LOG_PAGES = 64, 1000
"""The log is copied into the database at a twentieth of a quota, within these bounds."""
_FAILURES = sqlite3.Error, OverflowError, UnicodeDecodeError  # the last two come of damaged numbers and names
_NO_ROOM_KEPT = nullcontext()


class SqliteDatabase(SharedConnection):
    """A `Database`. With `exclusive`, nobody else may have the folder open meanwhile.

    With `on_crowded` it never fills its disk, and calls that when it is time to evict.
    """

    def __init__(
        self,
        folder: Path | None,
        migrations: Migrations,
        durability: str,
        environment: Environment,
        vault: Vault,
        *,
        exclusive: bool = False,
        quota_bytes: int | None = None,
        on_crowded: Callable[[], None] | None = None,
        on_rollback: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(durability, "a replica", f"the replica at {folder or ':memory:'}")
        self.vault = vault
        self.random = environment.random
        self.path = ":memory:" if folder is None else str(folder / FILE_NAME)
        self._updating, self._pause = threading.Lock(), threading.Condition(self.lock)
        self._optional = self._crowded = False
        self.room: Room | None = None
        self._on_rollback = on_rollback
        least, most = _LOG_PAGES
        self._log_pages = most if quota_bytes is None else min(max(quota_bytes // 20 // _PAGE_BYTES, least), most)
        self._synchronous, self._current_synchronous = durability.upper(), ""
        self._connect = environment.connect
        self._lock_file: int | None = None
        self._epoch, self._patient, self._begun = 0, True, False
        self._stamp: tuple[int, int] | None = None
        self._handles = Handles(self, on_disk=folder is not None)
        try:
            if folder is not None:
                self._handles.descriptors.append(claim_folder(folder, exclusive))
                self._lock_file = os.open(folder / "flowstate.lock", os.O_RDWR | os.O_CREAT, 0o600)
                self._handles.descriptors.append(self._lock_file)
                if on_crowded:
                    self.room = Room(Path(self.path), environment.free_bytes, weakref.proxy(self), on_crowded)
                create_private(self.path)
            with self.lock:
                self._prepare(migrations, exclusive)
                if self.room:
                    self.room.keep_reserve(self.room.measure())
        except BaseException as error:
            self._handles.release()
            if isinstance(error, OSError):
                raise self.explain(error) from error
            raise

    @property
    def _connection(self) -> sqlite3.Connection:
        connection = self._handles.connection
        if connection is None:
            connection = self._handles.connection = self._connect(self.path)
            self._epoch += 1
            self._current_synchronous, self._patient = "", True
            connection.execute(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_S * 1000}")
            connection.execute("PRAGMA secure_delete = ON")  # what is erased later may have been copied by now
            connection.execute(f"PRAGMA wal_autocheckpoint = {self._log_pages}")
            connection.execute(f"PRAGMA journal_size_limit = {2 * self._log_pages * _PAGE_BYTES}")
            connection.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync leaves the data in the drive's cache
        return connection

    def _prepare(self, migrations: Migrations, exclusive: bool) -> None:
        # The turn shields a process that is creating the file, but a stuck writer must not keep readers out.
        turn = self._lock_file is None or take_lock(self._lock_file, 1)
        try:
            if not turn and not stored_version(self, migrations):
                self._take_turn()
                turn = True
            if not stored_version(self, migrations):
                self.run("PRAGMA auto_vacuum = INCREMENTAL")
                self.run("PRAGMA journal_mode = WAL")
                self.run(f"PRAGMA synchronous = {self._synchronous}")
                migrate(self, migrations)
            if turn:
                self.run("PRAGMA journal_mode = WAL")  # a copy made by VACUUM INTO has lost it
        finally:
            self._end_turn()
        if stored_version(self, migrations) < len(migrations):
            self.run(f"PRAGMA synchronous = {self._synchronous}")
            if exclusive:
                migrate(self, migrations)
            else:
                migrate_alone(self, migrations, self._handles.descriptors[0])

    def foreign_commits(self) -> tuple[int, int]:
        with self.lock:
            stamp = self._stamp or (self.rows("PRAGMA data_version")[0][0], self._epoch)
            if self._begun:  # nobody else can commit before it ends
                self._stamp = stamp
            return stamp

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        self.check_process()
        with self.lock:
            self.check_readable()
            try:
                return (self._handles.connection or self._connection).execute(sql, parameters).fetchall()
            except _FAILURES as error:
                if self._now_patient(error):
                    return self.rows(sql, *parameters)
                raise self.explain(error) from error

    def run(self, sql: str, *parameters: Any) -> int:
        try:
            return (self._handles.connection or self._connection).execute(sql, parameters).rowcount
        except _FAILURES as error:
            if self._now_patient(error):
                return self.run(sql, *parameters)
            raise self.explain(error) from error

    def _now_patient(self, error: Exception) -> bool:
        """Whether to try again. SQLite's own waiting is switched on only when a read needs it, which is rare."""
        if self._patient or not _is_busy(error):
            return False
        self._set_patient(True)
        return True

    def _set_patient(self, patient: bool) -> None:
        self.run(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_S * 1000 * patient}")
        self._patient = patient

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self._connection.executemany(sql, rows)
        except _FAILURES as error:
            raise self.explain(error) from error

    def next_number(self, table: str) -> int:
        self.run("INSERT INTO counters VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET value = value + 1", table)
        number: int = self.value("SELECT value FROM counters WHERE name = ?", table)
        return number

    def check_integrity(self) -> None:
        problem = self.value("PRAGMA integrity_check(1)")
        if problem != "ok":
            raise Corrupted(f"{self.path} is damaged: {problem}")

    def space(self) -> Space | None:
        with self.lock:
            return self.room.measure() if self.room else None

    def rows_at_once(self) -> int | None:
        return space.rows_at_once if (space := self.space()) else None

    def spend_on(self, purpose: Purpose) -> None:
        if self.room:
            self.room.purpose = purpose

    def skip_zeroing(self) -> None:
        if self.room:
            self.room.skip_zeroing()

    def scrub(self) -> bool:
        with self._maintenance():
            return not self.value("PRAGMA wal_checkpoint(TRUNCATE)") > 0

    def rewrite(self) -> None:
        """SQLite leaves copies of the rows that it has moved in the gaps of live pages. Only this removes them."""
        with self._maintenance():
            self.value("PRAGMA wal_checkpoint(TRUNCATE)")  # if the disk fills, nothing may be left to copy
            self.run("VACUUM")

    def shrink(self) -> None:
        """Give free pages back to the file system, a few at a time so that writers get their turns."""
        free = self.value("PRAGMA freelist_count")
        while free:
            with self._maintenance():
                self._script(
                    f"PRAGMA incremental_vacuum({min(self.rows_at_once() or self._log_pages, self._log_pages)})"
                )
            before, free = free, self.value("PRAGMA freelist_count")
            if free >= before:
                break
        self.scrub()

    def used_bytes(self) -> int:
        with self.lock:
            pages: int = self.value("PRAGMA page_count") - self.value("PRAGMA freelist_count")
            return pages * int(self.value("PRAGMA page_size"))

    def file_bytes(self) -> int:
        sizes = (os.path.getsize(name) for name in (self.path, self.path + "-wal") if os.path.exists(name))
        with suppress(OSError):
            return sum(sizes) if self._lock_file is not None else self.used_bytes()
        return self.used_bytes()

    def _script(self, sql: str) -> None:
        try:
            self._connection.executescript(sql)
        except sqlite3.Error as error:
            raise self.explain(error) from error

    @contextmanager
    def _maintenance(self) -> Iterator[None]:
        with self.lock:
            self.check_open()
            self._take_turn()
            try:
                self._set_patient(True)  # so that nothing is tried again
                self.run("PRAGMA busy_timeout = 0")
                with self.room or _NO_ROOM_KEPT:
                    yield
            finally:
                self._end_turn()
                self._set_patient(True)

    @contextmanager
    def write(self, durable: bool = True, flows: Collection[str] = ()) -> Iterator[None]:
        self.check_process()
        with self.lock:
            if self.writing:
                yield
                return
            if self.closed:
                raise self.closed_error()
            synchronous = self._synchronous if durable else "NORMAL"
            deadline = time.monotonic() + LOCK_TIMEOUT_S
            while True:
                self._take_turn()
                try:
                    self.writing = True
                    if synchronous != self._current_synchronous or self._handles.connection is None:
                        self.run(f"PRAGMA synchronous = {synchronous}")
                        self._current_synchronous = synchronous
                    with self.room or _NO_ROOM_KEPT:
                        try:
                            if self._begin():
                                self._begun = True
                                yield
                                if self.room:
                                    self.room.check()
                                self.run("COMMIT")
                                return
                        except BaseException:
                            self._begun, self._stamp = False, None
                            with suppress(sqlite3.Error):
                                self._connection.rollback()
                            self._on_rollback()
                            raise
                finally:
                    self.writing = self._begun = False
                    self._stamp = None
                    self._end_turn()
                self._wait_for_writer(0 if self._optional else deadline, _OPTIONAL_WAIT_S)

    def _begin(self) -> bool:
        """False if a program that takes no turns, like SQLite's shell, is writing. SQLite's wait would block reads."""
        if self._patient:
            self._set_patient(False)
        try:
            self._connection.execute("BEGIN IMMEDIATE")
        except _FAILURES as error:
            if not _is_busy(error):
                raise self.explain(error) from error
            return False
        return True

    @contextmanager
    def optional_write(self, flow: str) -> Iterator[None]:
        with self.lock:
            self._optional = True
            try:
                with self.write(durable=False, flows=[flow]):
                    yield
            finally:
                self._optional = False

    def update_lock(self) -> AbstractContextManager[object]:
        self.check_process()
        return nullcontext() if self.is_locked() else self._updating

    @contextmanager
    def moment(self, flow: str) -> Iterator[None]:
        with self.lock:
            self.check_open()
            if self.writing:
                yield
                return
            self.run("BEGIN")
            try:
                yield
            finally:
                with suppress(sqlite3.Error):
                    self._connection.rollback()

    @contextmanager
    def reopened(self) -> Iterator[None]:
        if not self._handles.on_disk:
            yield
            return
        try:
            uri = Path(self.path).as_uri() + "?mode=ro"
            self._handles.connection = sqlite3.connect(uri, uri=True, timeout=LOCK_TIMEOUT_S)
        except sqlite3.Error as error:
            raise self.explain(error) from error
        try:
            yield
        finally:
            self._handles.disconnect()

    def is_alone(self) -> bool:
        for descriptor in self._handles.descriptors[:1]:
            alone = take_lock(descriptor, 0)
            take_lock(descriptor, LOCK_TIMEOUT_S, fcntl.LOCK_SH)  # trying has given the shared lock up, either way
            return alone
        return True

    def close(self) -> None:
        with self.lock:
            if not self.closed:
                self.closed = True
                if self._lock_file is not None:  # in memory there is nothing to reopen, so it lasts until collected
                    self._handles.release()

    def _take_turn(self) -> None:
        if self._lock_file is None:
            return
        if self._optional:  # a long read comes here many times, and waits only once
            self._crowded = not take_lock(self._lock_file, 0 if self._crowded else _OPTIONAL_WAIT_S)
            if self._crowded:
                raise StorageError(f"another process holds the write lock of {self.path}")
            return
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while not take_lock(self._lock_file, 0):
            self._wait_for_writer(deadline, _POLL_S)

    def _wait_for_writer(self, deadline: float, pause_s: float) -> None:
        """Other threads have the lock meanwhile."""
        if time.monotonic() >= deadline:
            raise StorageError(f"another process has held the write lock of {self.path} for {LOCK_TIMEOUT_S} s")
        self._pause.wait(pause_s)
        if self.closed:
            raise self.closed_error()

    def _end_turn(self) -> None:
        if self._lock_file is not None:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)

    def explain(self, error: Exception) -> StorageError:
        if isinstance(error, OSError):
            return disk_error(error, f"open {self.path}")
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF == sqlite3.SQLITE_FULL or "disk is full" in str(error):
            return DiskFull(f"the disk that holds {self.path} is full; nothing was written")
        if code in (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE) and out_of_room(self.path):
            return DiskFull(f"{self.path} cannot grow: the disk is full or a size limit is reached")
        if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or not isinstance(error, sqlite3.Error):
            return Corrupted(f"{self.path} is damaged: {error}")
        return StorageError(f"cannot use {self.path}: {error}")


def _is_busy(error: Exception) -> bool:
    return bool(getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY)
