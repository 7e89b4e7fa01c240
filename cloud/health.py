"""Whether the database can do its job right now."""

from __future__ import annotations

import os
import shutil
import sqlite3
from pathlib import Path

import aiosqlite

OK = "ok"
MIN_FREE_BYTES = 1 << 20


class DatabaseCheck:
    """Reads through a connection of its own, so that it never queues behind the aggregator's writes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()
        self._inode = self._path.stat().st_ino

    async def __call__(self) -> str:
        """OK, or what is wrong. It names no path, since anyone who reaches the port may ask."""
        try:
            if self._path.stat().st_ino != self._inode:
                return "the file was replaced while in use: restart the aggregator"
            if shutil.disk_usage(self._path).free < MIN_FREE_BYTES:
                return "the disk is full"
            async with aiosqlite.connect(f"{self._path.as_uri()}?mode=ro", uri=True, timeout=1) as database:
                tables = await database.execute_fetchall("SELECT 1 FROM sqlite_master LIMIT 1")
            return OK if tables else "it is empty: restart the aggregator"
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        except sqlite3.Error as error:
            return f"cannot be read: {error}"
