"""A database's list of flows, its settings and its certificates."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any, NamedTuple

from ...proto.errors import Corrupted, PeerError
from ...proto.identity import Certificate, Signer, flow_digest, read_certificate
from ...proto.names import FLEET_FLOW, is_name
from ...proto.nodes import node_id
from ...proto.packing import pack, unpack
from .database import Database
from .heads import manifest
from .held_base import load_base

AGGREGATOR_NAME = "cloud"
LAST_GENERATION = (1 << 32) - 1


class Summary(NamedTuple):
    digest: bytes
    lacking: int
    """The fingerprint of the chunks that this store wants."""
    audited: int
    """Fingerprint of the aggregator's missing chunks when this device last found that it could supply none."""


class Store:
    def __init__(self, database: Database, signer: Signer, fleet: bytes | None = None) -> None:
        self.database = database
        self.signer = signer
        self.fleet = fleet
        """None until a device has joined."""

    def number_of(self, name: str) -> int | None:
        number: int | None = self.database.value("SELECT id FROM flows WHERE name = ?", name)
        return number

    def add_flow(self, name: str) -> bool:
        """In the caller's transaction. False if it is listed already."""
        number = self._unused_number()
        sql = "INSERT INTO flows (id, name, manifest) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        if not self.database.run(sql, number, name, manifest(self.database.vault, number, name, 0, 0)):
            return False
        if name == FLEET_FLOW:  # so that its disappearance is not taken for there being none
            self.set_setting("revocations", True)
        return True

    def remove_flow(self, number: int) -> None:
        """In the caller's transaction. Its number is never used again, since another process may still know it."""
        self._unused_number()
        self.database.run("DELETE FROM flows WHERE id = ?", number)

    def _unused_number(self) -> int:
        highest = self.database.value("SELECT max(id) FROM flows") or 0
        while (number := self.database.next_number("flows")) <= highest:
            pass  # the counter catches up once with the flows of format 1
        return number

    def first_nodes(self) -> list[tuple[str, bytes]]:
        """Each node without parents, after the name of its flow."""
        sql = """SELECT flows.name, stored.id FROM segments JOIN flows ON flows.id = segments.flow JOIN {} AS stored
                 ON stored.position = segments.id * 4294967296 + 1 AND stored.flow = segments.flow"""
        found = [row for table in ("nodes", "packed") for row in self.database.rows(sql.format(table))]
        for number, name in self.database.rows("SELECT id, name FROM flows WHERE trims != 0"):
            named = base.named if (base := load_base(self.database, number, name)) else {}
            found += ((name, node_id(one.header)) for at, one in named.items() if at & LAST_GENERATION == 1)
        return found

    def names(self) -> list[str]:
        return _checked(self.database.rows("SELECT name FROM flows WHERE name != ? ORDER BY name", FLEET_FLOW))

    def unsent(self) -> list[str]:
        """The flows with a node that the aggregator has not acknowledged."""
        sql = "SELECT name FROM flows WHERE id IN (SELECT flow FROM heads WHERE unsent = 1) AND name != ? ORDER BY id"
        return _checked(self.database.rows(sql, FLEET_FLOW))

    def summaries(self, names: Collection[str] = (), prefixes: Iterable[str] = ("",)) -> dict[str, Summary]:
        """Of the named flows and those that start with a prefix. A flow without nodes has none."""
        sql = """SELECT name, lacking, audited, heads.id FROM flows JOIN heads ON flow = flows.id
                 WHERE tip = 1 AND deleted = 0 AND {} ORDER BY name"""
        listed = list(names)
        queries = [("name >= ? AND name < ?", [prefix, prefix + "\U0010ffff" * 65]) for prefix in prefixes]
        for start in range(0, len(listed), 500):
            some = listed[start : start + 500]
            queries.append((f"name IN ({','.join('?' * len(some))})", some))
        found = {}
        try:
            for condition, parameters in queries:
                rows = self.database.rows(sql.format(condition), *parameters)
                for (name, lacking, audited), tips in groupby(rows, lambda row: row[:3]):
                    found[name] = Summary(flow_digest(name, (row[3] for row in tips)), int(lacking), int(audited))
        except (TypeError, ValueError) as error:
            raise Corrupted(f"the list of flows in {self.database.path} was altered") from error
        found.pop(FLEET_FLOW, None)
        return found

    def setting(self, name: str) -> Any:
        stored = self.database.value("SELECT value FROM settings WHERE name = ?", name)
        if stored is None:
            return None
        value = self.database.vault.open(b"setting" + name.encode(), stored)
        if value is None:
            raise Corrupted(f"the setting {name!r} was altered, or the key file is not this database's")
        return unpack(value, "a setting")

    def set_setting(self, name: str, value: Any, durable: bool = True) -> None:
        stored = self.database.vault.seal(b"setting" + name.encode(), pack(value))
        with self.database.write(durable):
            sql = "INSERT INTO settings VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
            self.database.run(sql, name, stored)

    def drop_setting(self, name: str, if_value: Any, durable: bool = True) -> None:
        """Unless another process has changed it meanwhile."""
        with self.database.write(durable):
            if self.setting(name) == if_value:
                self.database.run("DELETE FROM settings WHERE name = ?", name)

    def certificates(self, fleet: bytes, key: bytes) -> list[Certificate]:
        """A key's certificates, the newest first."""
        rows = self.database.rows("SELECT sealed FROM certificates WHERE key = ? ORDER BY sealed", key)
        try:
            found = [read_certificate(fleet, sealed) for (sealed,) in rows]
            if all(certificate.key == key for certificate in found):
                return sorted(found, key=lambda certificate: -certificate.serial)
        except (PeerError, TypeError):
            pass
        raise Corrupted(f"the stored certificate of the key {key.hex()[:12]} was altered")

    def add_certificate(self, certificate: Certificate) -> None:
        key, sealed = certificate.key, certificate.sealed
        if not self.database.value("SELECT 1 FROM certificates WHERE key = ? AND sealed = ?", key, sealed):
            with self.database.write():
                sql = "INSERT INTO certificates VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
                self.database.run(sql, key, sealed, certificate.serial, certificate.name)

    def own_certificate(self) -> Certificate | None:
        """None on the aggregator, and on a device that has not joined."""
        membership = self.setting("membership")
        if membership is None:
            return None
        self.fleet = membership[0]
        return read_certificate(membership[0], membership[2])

    def current_fleet(self) -> bytes | None:
        if self.fleet is None:
            self.own_certificate()  # another process may have joined
        return self.fleet

    def author_name(self, key: bytes) -> str:
        """The name on the key's newest certificate, or the start of the key until it has one."""
        if key == self.current_fleet():
            return AGGREGATOR_NAME
        certificates = self.certificates(self.fleet, key) if self.fleet else []
        if self.fleet and not certificates and (key != self.signer.key or self.own_certificate()):
            raise Corrupted(f"the certificate of the key {key.hex()[:12]} is missing")
        return certificates[0].name if certificates else key.hex()[:12]


def _checked(rows: list[tuple[str]]) -> list[str]:
    names = [name for (name,) in rows]
    if not all(map(is_name, names)):
        raise Corrupted("the name of a flow was altered")
    return names
