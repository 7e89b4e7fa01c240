"""A flow's cached states (the table `snapshots`) and their pages. Damage is noticed; a failed save is no error.

A row with a negative generation is a step: it holds only the key of a state that was once a branch's present.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ...proto.errors import DamagedCache, PeerError, StorageError, UsageError
from ...proto.packing import compress, decompress, pack, unpack
from ..graph.ancestry import GENERATION, Heads, top_generation
from .database import Database
from .folder.room import Purpose
from .vault import TAG_BYTES

_MAX_BYTES = 900 << 20  # below SQLite's limit for one value
_CANDIDATES = 32


class StateCache:
    def __init__(self, database: Database, flow: int, name: str, revision: int) -> None:
        self._database = database
        self._vault = database.vault
        self._flow, self._name, self._revision = flow, name, revision
        self._trusted = True  # False while damaged rows could not be removed

    def between(self, lowest: int, highest: int) -> list[Heads]:
        sql = (
            "SELECT heads FROM snapshots WHERE flow = ? AND generation BETWEEN ? AND ? ORDER BY generation DESC LIMIT ?"
        )
        rows = self._database.rows(sql, self._flow, max(lowest, 0), highest, _CANDIDATES) if self._trusted else []
        return [self._read_heads(heads) for (heads,) in rows]

    def last_on(self, first: int, last: int) -> int | None:
        sql = """SELECT position FROM snapshots WHERE flow = ? AND generation BETWEEN ? AND ?
                 AND position BETWEEN ? AND ? ORDER BY generation DESC LIMIT 1"""
        bounds = first & GENERATION, last & GENERATION, first, last
        position: int | None = self._database.value(sql, self._flow, *bounds) if self._trusted else None
        return position

    def get(self, heads: Heads) -> bytes | None:
        key = self._key(heads)
        stored = self._database.value("SELECT data FROM snapshots WHERE flow = ? AND heads = ?", self._flow, key)
        if stored is None or not self._trusted:
            return None
        return _expand(self._vault.open(b"snapshot" + key, stored))

    def has(self, heads: Heads) -> bool:
        sql = "SELECT 1 FROM snapshots WHERE flow = ? AND heads = ?"
        return self._trusted and bool(self._database.value(sql, self._flow, self._key(heads)))

    def steps(self) -> list[Heads]:
        """Oldest first."""
        sql = "SELECT data FROM snapshots WHERE flow = ? AND generation < 0 ORDER BY generation DESC"
        return [self._read_heads(key) for (key,) in self._database.rows(sql, self._flow)] if self._trusted else []

    def count_steps(self) -> int:
        lowest = self._database.value("SELECT min(generation) FROM snapshots WHERE flow = ?", self._flow)
        return max(-(lowest or 0), 0)

    def add_steps(self, states: Iterable[Heads]) -> None:
        """In the caller's transaction."""
        rows = [(self._flow, pack(n), -n, self._key(heads)) for n, heads in enumerate(states, self.count_steps() + 1)]
        self._database.run_many("INSERT INTO snapshots VALUES (?, ?, ?, NULL, ?)", rows)

    def restart_steps(self, saved: list[Heads]) -> None:
        """In the caller's transaction: begin again from these, and remove what was saved of the earlier steps."""
        keys, sql = set(map(self._key, saved)), "SELECT data FROM snapshots WHERE flow = ? AND generation < 0"
        earlier = [(self._flow, key) for (key,) in self._database.rows(sql, self._flow) if key not in keys]
        self._database.run_many("DELETE FROM snapshots WHERE flow = ? AND heads = ?", earlier)
        self._database.run("DELETE FROM snapshots WHERE flow = ? AND generation < 0", self._flow)
        self.add_steps(saved)

    def page(self, page: bytes) -> bytes:
        with self._database.late_read():
            return self._page(self._vault.tag(b"page", page))

    def _page(self, key: bytes) -> bytes:
        stored = self._database.value("SELECT data FROM pages WHERE flow = ? AND id = ?", self._flow, key)
        return _expand(self._vault.open(b"page" + key, stored) if type(key) is bytes else None)

    def save(self, heads: Heads, data: bytes, pages: dict[bytes, bytes]) -> bool:
        if not self._trusted or len(data) > _MAX_BYTES:
            return False
        database, vault, key = self._database, self._vault, self._key(heads)
        stored = vault.seal(b"snapshot" + key, compress(data))
        row = key, top_generation(heads), heads[0] if len(heads) == 1 else None, stored
        try:
            space, size_bytes = database.space(), len(stored) + sum(map(len, pages.values()))
            if space and space.used + size_bytes > space.limit(Purpose.RECEIVED):
                return False  # a cache must not take the room for the device's own writes
            with database.optional_write(self._name):
                if database.value("SELECT revision FROM flows WHERE id = ?", self._flow) != self._revision:
                    return False  # another process has erased something that it may hold
                for page, content in pages.items():
                    name = vault.tag(b"page", page)
                    sql = "INSERT INTO pages VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
                    database.run(sql, self._flow, name, vault.seal(b"page" + name, compress(content)))
                database.run("DELETE FROM snapshots WHERE flow = ? AND heads = ?", self._flow, key)
                database.run("INSERT INTO snapshots VALUES (?, ?, ?, ?, ?)", self._flow, *row)
        except (StorageError, UsageError):
            return False
        return True

    def drop(self) -> None:
        try:
            with self._database.optional_write(self._name):
                self.delete_all()
            self._trusted = True
        except (StorageError, UsageError):
            self._trusted = False

    def delete_all(self) -> None:
        """In the caller's transaction."""
        self._database.run("DELETE FROM snapshots WHERE flow = ?", self._flow)
        self._database.run("DELETE FROM pages WHERE flow = ?", self._flow)

    def check(self) -> None:
        """Raises DamagedCache if any row was altered."""
        self.steps()
        for (heads,) in self._database.rows(
            "SELECT heads FROM snapshots WHERE flow = ? AND generation >= 0", self._flow
        ):
            self.get(self._read_heads(heads))
        for (key,) in self._database.rows("SELECT id FROM pages WHERE flow = ?", self._flow):
            self._page(key)

    def _key(self, heads: Heads) -> bytes:
        """It names the revision, so that a state from before an erasure cannot be put back."""
        data = pack(heads)
        return data + self._vault.tag(pack(["heads", self._name, self._revision]), data)

    def _read_heads(self, key: bytes) -> Heads:
        with suppress(PeerError, TypeError):
            heads = tuple(unpack(key[:-TAG_BYTES], "a cached state's heads"))
            if self._key(heads) == key:
                return heads
        raise DamagedCache("a cached state was altered")


def _expand(stored: object) -> bytes:
    try:
        if type(stored) is bytes:
            return decompress(stored, _MAX_BYTES, "it")
    except PeerError:
        pass
    raise DamagedCache("a cached state or page is missing or altered")
