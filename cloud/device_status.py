"""When each device was last heard from, what it had left to send, and whether its key is in use in two places."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ..proto.errors import PeerError, StorageError
from ..proto.message_bodies import DeviceReport
from ..proto.packing import fields, pack, unpack
from ..sync.storage.database import Database

DEVICE_STATUS_TABLE = """CREATE TABLE contacts (
    key BLOB PRIMARY KEY, heard INTEGER NOT NULL, backlog INTEGER NOT NULL, cloned INTEGER NOT NULL,
    trails BLOB NOT NULL) WITHOUT ROWID"""
SYNCED_COLUMN = "ALTER TABLE contacts ADD synced INTEGER"
"""When the last round began whose backlog has all arrived."""
CLONE_WARNING_S = 7 * 86400
_KEPT_MARKS = 64
"""A report that was delayed must still be recognised."""
_KEPT_ENDS = 16


class DeviceStatus(NamedTuple):
    heard_s: int
    backlog: int
    cloned: bool


class DeviceStatuses:
    """For display, warnings and retention's patience alone, so failing to store any of it is no error."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self, now: float) -> dict[bytes, DeviceStatus]:
        rows = self._database.rows("SELECT key, heard, backlog, cloned FROM contacts")
        sound = (row for row in rows if all(type(number) is int and 0 <= number < 1 << 37 for number in row[1:]))
        return {key: DeviceStatus(heard, backlog, _is_recent(cloned, now)) for key, heard, backlog, cloned in sound}

    def last_synced(self) -> dict[bytes, int]:
        sql = "SELECT key, CASE WHEN backlog = 0 THEN heard ELSE coalesce(synced, heard) END FROM contacts"
        return dict(self._database.rows(sql))

    def report(self, key: bytes, report: DeviceReport, now: float) -> tuple[bool, bool]:
        """Whether the key counts as cloned, and whether this report shows it."""
        backlog, marks = report.backlog, report.trail
        database, cloned_s, shown = self._database, 0, False
        with suppress(StorageError), database.write(durable=False, flows=[f"\0{key.hex()}"]):
            trail, ends = [], []
            for cloned_s, stored in database.rows("SELECT cloned, trails FROM contacts WHERE key = ?", key):  # noqa: B007
                with suppress(PeerError, TypeError):
                    trail, ends = fields(unpack(stored, "it"), "it", list, list)
            if marks and marks[-1] not in trail:
                # A trail forks once when a folder is restored. If the abandoned one goes on too, there are two folders.
                shown = any(end in marks for end in ends)
                if trail and trail[-1] not in marks:
                    trail, ends = [], [*(end for end in ends if end not in marks), trail[-1]][-_KEPT_ENDS:]
                trail = [*trail, *(mark for mark in marks if mark not in trail)][-_KEPT_MARKS:]
            heard_s = max(int(now), 1)
            cloned_s = heard_s if shown else cloned_s if type(cloned_s) is int else 0
            sql = """INSERT INTO contacts VALUES (?, ?, ?, ?, ?, NULL) ON CONFLICT (key) DO UPDATE SET
                     synced = CASE WHEN contacts.backlog = 0 THEN contacts.heard ELSE contacts.synced END,
                     heard = excluded.heard,
                     backlog = excluded.backlog, cloned = excluded.cloned, trails = excluded.trails"""
            database.run(sql, key, heard_s, min(max(backlog, 0), 1 << 36), cloned_s, pack([trail, ends]))
        return _is_recent(cloned_s, now), shown

    def delivered(self, key: bytes, nodes: int) -> None:
        if nodes and self._database.value("SELECT 1 FROM contacts WHERE key = ? AND backlog > 0", key):
            sql = "UPDATE contacts SET backlog = CASE WHEN backlog > ?1 THEN backlog - ?1 ELSE 0 END WHERE key = ?2"
            with suppress(StorageError), self._database.write(durable=False):
                self._database.run(sql, nodes, key)


def _is_recent(cloned_s: int, now: float) -> bool:
    return cloned_s > 0 and now - cloned_s < CLONE_WARNING_S
