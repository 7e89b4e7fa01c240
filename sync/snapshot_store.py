"""A flow's snapshots and their pages. They are a cache: damage is noticed, and failing to save is no error."""

from __future__ import annotations

from hashlib import sha256

from ..proto.errors import PeerError, StorageError, UsageError
from ..proto.packing import compress, decompress, pack, unpack
from .database import Database
from .document.source import DamagedCache
from .graph import GENERATION, Heads, top_generation

_MAX_BYTES = 900 << 20  # below SQLite's limit for one value
_CANDIDATES = 32


class SnapshotStore:
    def __init__(self, database: Database, flow: int) -> None:
        self._database = database
        self._flow = flow
        self._trusted = True  # False while damaged rows could not be removed

    def between(self, lowest: int, highest: int) -> list[Heads]:
        sql = (
            "SELECT heads FROM snapshots WHERE flow = ? AND generation BETWEEN ? AND ? ORDER BY generation DESC LIMIT ?"
        )
        rows = self._database.rows(sql, self._flow, lowest, highest, _CANDIDATES) if self._trusted else []
        return [_read_heads(heads) for (heads,) in rows]

    def last_on(self, first: int, last: int) -> int | None:
        sql = """SELECT position FROM snapshots WHERE flow = ? AND generation BETWEEN ? AND ?
                 AND position BETWEEN ? AND ? ORDER BY generation DESC LIMIT 1"""
        bounds = first & GENERATION, last & GENERATION, first, last
        position: int | None = self._database.value(sql, self._flow, *bounds) if self._trusted else None
        return position

    def get(self, heads: Heads) -> bytes | None:
        key = _key(heads)
        stored = self._database.value("SELECT data FROM snapshots WHERE flow = ? AND heads = ?", self._flow, key)
        if stored is None or not self._trusted:
            return None
        if type(stored) is not bytes or stored[:32] != sha256(key + stored[32:]).digest():
            raise DamagedCache("a cached snapshot was altered")
        return _expand(stored[32:])

    def page(self, page: bytes) -> bytes:
        with self._database.late_read():
            data = _expand(self._database.value("SELECT data FROM pages WHERE flow = ? AND id = ?", self._flow, page))
        if sha256(data).digest() != page:
            raise DamagedCache("a cached page was altered")
        return data

    def save(self, heads: Heads, data: bytes, pages: dict[bytes, bytes]) -> bool:
        if not self._trusted or len(data) > _MAX_BYTES:
            return False
        key, data = _key(heads), compress(data)
        row = key, top_generation(heads), heads[0] if len(heads) == 1 else None, sha256(key + data).digest() + data
        try:
            with self._database.write(durable=False):
                rows = ((self._flow, page, compress(content)) for page, content in pages.items())
                self._database.run_many("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", rows)
                self._database.run("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?, ?, ?)", self._flow, *row)
        except (StorageError, UsageError):
            return False
        return True

    def drop(self) -> None:
        try:
            with self._database.write(durable=False):
                self._database.run("DELETE FROM snapshots WHERE flow = ?", self._flow)
                self._database.run("DELETE FROM pages WHERE flow = ?", self._flow)
            self._trusted = True
        except (StorageError, UsageError):
            self._trusted = False

    def check(self) -> None:
        """Raises DamagedCache if any row was altered."""
        for (heads,) in self._database.rows("SELECT heads FROM snapshots WHERE flow = ?", self._flow):
            self.get(_read_heads(heads))
        for (page,) in self._database.rows("SELECT id FROM pages WHERE flow = ?", self._flow):
            self.page(page)


def _key(heads: Heads) -> bytes:
    data = pack(heads)
    return data + sha256(data).digest()[:8]


def _read_heads(key: bytes) -> Heads:
    if type(key) is not bytes or key[-8:] != sha256(key[:-8]).digest()[:8]:
        raise DamagedCache("a cached snapshot was altered")
    return tuple(unpack(key[:-8], "a snapshot's heads"))


def _expand(stored: object) -> bytes:
    try:
        if type(stored) is bytes:
            return decompress(stored, _MAX_BYTES, "it")
    except PeerError:
        pass
    raise DamagedCache("a cached page is missing or altered")
