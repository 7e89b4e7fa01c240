"""The connection and the lock files of a SQLite database, and what happens to them at a fork.

A forked child inherits SQLite's memory of the locks that it holds, but not the locks, and a connection that it opens
then is unprotected. So connections are closed before a fork, and open again when they are next used.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from contextlib import suppress

from ..connection import SharedConnection


class Handles:
    """They are closed even if `database` is only forgotten."""

    def __init__(self, database: SharedConnection, on_disk: bool) -> None:
        self.connection: sqlite3.Connection | None = None
        self.descriptors: list[int] = []
        self.on_disk = on_disk
        weakref.finalize(database, self.release)
        with _forking:
            _open[database] = self

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            with suppress(sqlite3.Error):
                connection.close()

    def release(self) -> None:
        self.disconnect()
        while self.descriptors:
            os.close(self.descriptors.pop())


_open: weakref.WeakKeyDictionary[SharedConnection, Handles] = weakref.WeakKeyDictionary()
_paused: list[tuple[SharedConnection, Handles]] = []
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    for database, handles in list(_open.items()):
        database.lock.acquire()
        _paused.append((database, handles))
        if handles.on_disk and not database.writing:
            handles.disconnect()


def _after_fork(in_child: bool) -> None:
    while _paused:
        database, handles = _paused.pop()
        if in_child and handles.on_disk:
            handles.release()  # its copy of the lock file would keep the lock alive if the parent died
        database.lock.release()
    _forking.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)
