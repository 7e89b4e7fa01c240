"""Real SQLite, on a disk that can fill up or lose power at either side of any commit."""

from __future__ import annotations

import sqlite3
from collections import Counter
from typing import Any, Protocol

from ...proto.packing import pack
from ...sync.storage.nodes import read_pack
from ...sync.storage.vault import Vault
from ..observing import Nodes, held_nodes
from ..scheduler import Crashed

_REARRANGING = ("DELETE FROM nodes", "DELETE FROM packed", "DELETE FROM bases", "INSERT INTO late", "DELETE FROM late")


class Owner(Protocol):
    """The machine that a disk is in."""

    role: str

    def vault(self) -> Vault: ...

    def committing(self) -> None:
        """Told of each attempt to commit a change."""

    def committed(self, added: list[tuple[bytes, bytes]], now: Nodes | None) -> None:
        """Told the id and header of each node that a commit has added, and if it did more, all that is there."""

    def crash(self) -> None: ...


_TASKS = {
    "INSERT INTO unswept": "trimming",
    "DELETE FROM unswept WHERE flow = ? AND": "trimming",
    "INSERT INTO staged": "getting a base",
    "UPDATE chunks SET uses = 0": "getting a base",
    "INSERT INTO marks": "applying retention",
    "INSERT INTO trimmed": "applying retention",
    "INSERT INTO late": "keeping late work",
}
_TASK_STARTS = tuple(_TASKS)


class Disk:
    def __init__(self, faults: Counter[str], owner: Owner) -> None:
        self.full = False
        self.task = ""
        """What the transaction does to a base, if anything."""
        self.boundaries_left: int | None = None
        """Commit boundaries until the power fails. Each commit that changes something has one before and one after."""
        self._faults, self.owner = faults, owner
        self._connections: list[_Connection] = []

    def connect(self, path: str) -> sqlite3.Connection:
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False, factory=_Connection)
        connection.disk = self
        self._connections.append(connection)
        return connection

    def cut_power(self) -> None:
        """Nothing that is open can commit again."""
        self.boundaries_left = None
        for connection in self._connections:
            connection.powered = False

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def _unpack(self, stored: bytes) -> list[tuple[bytes, bytes]]:
        entries = read_pack(self.owner.vault().open(b"pack", stored) or b"")
        return [(node, pack(header)) for node, header, _, _ in entries.values()]

    def _before_commit(self) -> None:
        self.owner.committing()
        if self.full:
            self._faults[f"write refused by a full disk, {self.owner.role}"] += 1
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode, error.sqlite_errorname = sqlite3.SQLITE_FULL, "SQLITE_FULL"
            raise error
        self._boundary("before")

    def _boundary(self, side: str) -> None:
        if self.boundaries_left == 0:
            self._faults[f"crash {side} a commit, {self.owner.role}"] += 1
            self._faults.update([f"crash while {self.task}"] if self.task else [])
            self.owner.crash()
            raise Crashed
        if self.boundaries_left is not None:
            self.boundaries_left -= 1


class _Connection(sqlite3.Connection):
    disk: Disk
    powered = True
    _changes_at_begin = 0
    _deleted = False
    _added: list[tuple[bytes, bytes]] | None = None

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        self._note_task(sql)
        if sql.startswith(_REARRANGING):
            self._deleted = True
        elif sql == "BEGIN IMMEDIATE":
            self._watch_nodes()
            self._changes_at_begin, self._deleted, self.disk.task = self.total_changes, False, ""
        elif sql == "COMMIT" and self.total_changes != self._changes_at_begin:
            if not self.powered:
                raise Crashed
            self.disk._before_commit()
            cursor = super().execute(sql)
            self._changes_at_begin = self.total_changes
            if self._added or self._deleted:
                now = held_nodes(super().execute, self.disk.owner.vault()) if self._deleted else None
                self._deleted = False
                self.disk.owner.committed(self._added or [], now)
            self.disk._boundary("after")
            return cursor
        return super().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> sqlite3.Cursor:
        self._note_task(sql)
        self._deleted |= sql.startswith(_REARRANGING)
        return super().executemany(sql, parameters)

    def _note_task(self, sql: str) -> None:
        if sql.startswith(_TASK_STARTS):
            self.disk.task = next(task for start, task in _TASKS.items() if sql.startswith(start))

    def _watch_nodes(self) -> None:
        """A trigger sees every insert, whichever code makes it. It is temporary, so the file stays as it would be."""
        if self._added is not None:
            self._added.clear()
        elif super().execute("SELECT 1 FROM sqlite_master WHERE name = 'nodes'").fetchall():
            added = self._added = []
            self.create_function("note_node", 2, lambda node, header: added.append((node, header)))
            self.create_function("note_pack", 1, lambda data: added.extend(self.disk._unpack(data)))
            super().execute("PRAGMA temp_store = MEMORY")
            super().execute("CREATE TEMP TRIGGER seen_pack AFTER INSERT ON packs BEGIN SELECT note_pack(new.data); END")
            super().execute(
                "CREATE TEMP TRIGGER seen AFTER INSERT ON nodes BEGIN SELECT note_node(new.id, new.header); END"
            )
