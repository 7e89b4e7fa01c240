"""The node store: a database's flows, certificates and settings."""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby
from typing import Any
from weakref import WeakValueDictionary

from ..proto.errors import Corrupted, PeerError
from ..proto.identity import Certificate, flow_digest, read_certificate
from ..proto.packing import pack, unpack
from .database import Database
from .flow_store import FlowStore

CACHED_FLOWS = 64


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._open: WeakValueDictionary[str, FlowStore] = WeakValueDictionary()
        self._recent: dict[str, FlowStore] = {}
        self._first_new = 1 << 62  # the lowest number of a flow that was made here
        database.on_rollback = self._forget

    def _forget(self) -> None:
        """The numbers of flows and segments that were rolled back will be given out again."""
        for name, flow in list(self._open.items()):
            flow.forget()
            if flow.number >= self._first_new and self._number(name) != flow.number:
                del self._open[name]
                self._recent.pop(name, None)

    def _number(self, name: str) -> int | None:
        number: int | None = self.database.value("SELECT id FROM flows WHERE name = ?", name)
        return number

    def find(self, name: str) -> FlowStore | None:
        with self.database.lock:
            flow = self._open.get(name)
            if flow is None:
                number = self._number(name)
                if number is None:
                    return None
                flow = self._open[name] = FlowStore(self.database, number, name)
            self._recent.pop(name, None)
            self._recent[name] = flow
            if len(self._recent) > CACHED_FLOWS:
                del self._recent[next(iter(self._recent))]
            return flow

    def ensure(self, name: str) -> FlowStore:
        flow = self.find(name)
        if flow is None:
            with self.database.write():
                self.database.run("INSERT OR IGNORE INTO flows (name) VALUES (?)", name)
                self._first_new = min(self._first_new, self._number(name) or 0)
                flow = self.find(name)
        assert flow is not None
        return flow

    def names(self) -> list[str]:
        return [name for (name,) in self.database.rows("SELECT name FROM flows ORDER BY name")]

    def unsent(self) -> list[str]:
        """The flows with a node that the aggregator has not acknowledged."""
        sql = "SELECT name FROM flows WHERE id IN (SELECT flow FROM heads WHERE unsent) ORDER BY id"
        return [name for (name,) in self.database.rows(sql)]

    def digests(self, names: Collection[str] | None = None) -> dict[str, bytes]:
        """Of the named flows, or of all; a flow without nodes has none."""
        sql = "SELECT name, heads.id FROM flows JOIN heads ON flow = flows.id WHERE tip {} ORDER BY flows.id"
        if names is None:
            rows = self.database.rows(sql.format(""))
        else:
            rows, listed = [], list(names)
            for start in range(0, len(listed), 500):
                some = listed[start : start + 500]
                rows += self.database.rows(sql.format(f"AND name IN ({','.join('?' * len(some))})"), *some)
        return {name: flow_digest(name, (row[1] for row in tips)) for name, tips in groupby(rows, lambda row: row[0])}

    def setting(self, name: str) -> Any:
        value = self.database.value("SELECT value FROM settings WHERE name = ?", name)
        try:
            return None if value is None else unpack(value, "it")
        except (PeerError, TypeError) as error:
            raise Corrupted(f"the setting {name!r} was altered") from error

    def set_setting(self, name: str, value: Any, durable: bool = True) -> None:
        with self.database.write(durable):
            self.database.run("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, pack(value))

    def certificates(self, fleet: bytes, key: bytes) -> list[Certificate]:
        """A key's certificates, the newest first."""
        rows = self.database.rows("SELECT sealed FROM certificates WHERE key = ? ORDER BY serial DESC, sealed", key)
        try:
            return [read_certificate(fleet, sealed) for (sealed,) in rows]
        except PeerError as error:
            raise Corrupted(f"the stored certificate of the key {key.hex()[:12]} was altered") from error

    def add_certificate(self, certificate: Certificate) -> None:
        key, sealed = certificate.key, certificate.sealed
        if not self.database.value("SELECT 1 FROM certificates WHERE key = ? AND sealed = ?", key, sealed):
            with self.database.write():
                sql = "INSERT OR IGNORE INTO certificates VALUES (?, ?, ?, ?)"
                self.database.run(sql, key, sealed, certificate.serial, certificate.name)

    def author_name(self, key: bytes) -> str:
        """The name on the key's newest certificate, or the start of the key until it has one."""
        sql = "SELECT name FROM certificates WHERE key = ? ORDER BY serial DESC, sealed LIMIT 1"
        return self.database.value(sql, key) or key.hex()[:12]
