"""What the aggregators of one database tell each other through it, several times a second.

A row says which flows its sender has moved and which devices it has heard from. A device is listed only where it was
last heard, so it gets one notice however many aggregators there are. When a sender falls silent its list is lost,
and the devices must register again. None of this is needed for correctness: a heartbeat finds whatever was missed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from ..proto.errors import PeerError
from ..proto.packing import pack, unpack
from ..sync.protocol.listeners import Listeners
from ..sync.storage.database import Database

EVENT_TABLES = (
    "CREATE TABLE news (number INTEGER PRIMARY KEY, sender BLOB NOT NULL, said BLOB NOT NULL)",
    "CREATE TABLE moves (number INTEGER PRIMARY KEY, name TEXT NOT NULL)",
)
PRESENCE_S = 2.0
ALONE_PRESENCE_S = 60.0
SILENT_S = 10.0
KEPT_ROWS = 4096
MAX_UNPUBLISHED = 65_536
_LOCK = "\0news"


class ClusterUpdate(NamedTuple):
    flows: list[str]
    """Moved elsewhere, or written with the fleet key."""
    missed: bool
    """Whether some devices may have gone without a notice."""


class ClusterEvents:
    """The rows of the table `news`. Callers hold the database's lock."""

    def __init__(self, database: Database, listeners: Listeners, random: Callable[[int], bytes]) -> None:
        self._database, self._listeners, self._random = database, listeners, random
        self._sender = b""
        self._read_to: int | None = None
        self._others: dict[bytes, float] = {}
        self._unpublished: set[str] = set()
        self._alone_at = self._published_at = -math.inf

    @property
    def polled(self) -> bool:
        return bool(self._sender)

    def moved(self, flows: Collection[str]) -> None:
        if self.polled and len(self._unpublished) < MAX_UNPUBLISHED:
            self._unpublished.update(flows)

    def wrote(self, flow: str) -> None:
        """In the transaction of a write with the fleet key, whose process may not be serving."""
        number = self._database.next_number("moves")
        self._database.run("INSERT INTO moves VALUES (?, ?)", number, flow)
        self._database.run("DELETE FROM moves WHERE number <= ?", number - KEPT_ROWS)

    def forget(self, flow: str) -> None:
        """In the transaction that deletes a flow. What the rows said of others, a heartbeat finds."""
        self._unpublished.discard(flow)
        self._database.run("DELETE FROM moves WHERE name = ?", flow)
        self._database.run("UPDATE news SET said = ?1 WHERE said != ?1", pack([[], []]))

    def reset(self) -> None:
        """The database may have come back without its last rows."""
        self._read_to = None

    def exchange(self, now: float) -> ClusterUpdate:
        database, missed = self._database, False
        newest, has_moves = database.rows("SELECT (SELECT max(number) FROM news), (SELECT max(number) FROM moves)")[0]
        if self._read_to is None or (newest or 0) < self._read_to:
            missed, self._sender = self.polled, self._sender or self._random(8)
            self._read_to, self._others = newest or 0, {}
            self._published_at, self._alone_at = -math.inf, now + SILENT_S
        has_others = now < self._alone_at
        due = not 0 <= now - self._published_at < (PRESENCE_S if has_others else ALONE_PRESENCE_S)
        if due or has_moves or (has_others and (self._unpublished or self._listeners.heard)):
            heard = self._publish(now)
        else:
            heard = self._read(now) if (newest or 0) > self._read_to else ClusterUpdate([], False)
        if now >= self._alone_at:  # alone, with nobody to tell
            self._unpublished, self._listeners.heard = set(), {}
        silent = [sender for sender, heard_at in self._others.items() if now - heard_at > SILENT_S]
        for sender in silent:
            del self._others[sender]
        return ClusterUpdate(heard.flows, missed or heard.missed or bool(silent))

    def _publish(self, now: float) -> ClusterUpdate:
        database = self._database
        try:
            with database.write(durable=False, flows=[_LOCK]):  # so rows are committed in the order of their numbers
                heard = self._read(now)
                moves = database.rows("SELECT number, name FROM moves")
                database.run_many("DELETE FROM moves WHERE number = ?", [row[:1] for row in moves])
                written = {name for _, name in moves}
                devices = [[*key, size] for key, size in self._listeners.heard.items()]
                number = (self._read_to or 0) + 1
                said = pack([sorted(self._unpublished | written), devices])
                database.run("INSERT INTO news VALUES (?, ?, ?)", number, self._sender, said)
                if number % 64 == 0:
                    database.run("DELETE FROM news WHERE number <= ?", number - KEPT_ROWS)
        except BaseException:
            self.reset()
            raise
        self._read_to, self._published_at = number, now
        self._unpublished, self._listeners.heard = set(), {}
        return ClusterUpdate(sorted({*heard.flows, *written}), heard.missed)

    def _read(self, now: float) -> ClusterUpdate:
        flows, missed, after = set[str](), False, self._read_to or 0
        sql = "SELECT number, sender, said FROM news WHERE number > ? ORDER BY number"
        for number, sender, said in self._database.rows(sql, after):
            missed |= number != after + 1
            self._read_to = after = number
            self._others[sender], self._alone_at = now, now + SILENT_S
            with suppress(PeerError, TypeError, ValueError):  # a damaged row costs a notice at most
                moved, devices = unpack(said, "news")
                flows.update(flow for flow in moved if type(flow) is str)
                for key, link, size in devices:
                    self._listeners.hand_over((key, link), size)
        return ClusterUpdate(sorted(flows), missed)
