"""Whether the database can do its job right now."""

from __future__ import annotations

import asyncio
import math
import os
import shutil
import sqlite3
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiosqlite

from ..aggregator import Aggregator

OK = "ok"
FRESH_S = 1.0


def database_check(aggregator: Aggregator, min_free_bytes: int) -> Callable[[], Awaitable[str]]:
    """Its answer is OK, or what is wrong. That names no path, since anyone who reaches the port may ask."""
    server = aggregator.internal.server
    return _FileCheck(aggregator.database_path, min_free_bytes) if server is None else _ServerCheck(server.trouble)


class _ServerCheck:
    """However many ask, the server sees one connection at a time, and at most one a second."""

    def __init__(self, trouble: Callable[[], str | None]) -> None:
        self._trouble, self._turn = trouble, asyncio.Lock()
        self._answer, self._checked_at = OK, -math.inf

    async def __call__(self) -> str:
        async with self._turn:
            if time.monotonic() > self._checked_at + FRESH_S:
                trouble = await asyncio.to_thread(self._trouble)
                self._answer = trouble or OK
                self._checked_at = time.monotonic()
        return self._answer


class _FileCheck:
    """Reads through a connection of its own, so that it never queues behind the aggregator's writes."""

    def __init__(self, path: str | os.PathLike[str], min_free_bytes: int) -> None:
        self._path, self._min_free_bytes = Path(path).resolve(), min_free_bytes
        self._inode = self._path.stat().st_ino

    async def __call__(self) -> str:
        try:
            if self._path.stat().st_ino != self._inode:
                return "the file was replaced while in use: restart the aggregator"
            if shutil.disk_usage(self._path).free < self._min_free_bytes:
                return "the disk is full"
            async with aiosqlite.connect(f"{self._path.as_uri()}?mode=ro", uri=True, timeout=1) as database:
                tables = await database.execute_fetchall("SELECT 1 FROM sqlite_master LIMIT 1")
            return OK if tables else "it is empty: restart the aggregator"
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        except sqlite3.Error as error:
            return f"cannot be read: {error}"
