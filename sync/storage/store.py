"""The node store: a database's flows, certificates and settings."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from ...proto.errors import Corrupted, DiskFull, Evicted, PeerError, StorageError, UsageError
from ...proto.identity import Certificate, Signer, flow_digest, read_certificate
from ...proto.names import FLEET_FLOW, is_name
from ...proto.packing import pack, unpack
from ..history.revocations import Trust
from .chunks import Absent, Incomplete
from .flow_log import FlowStore
from .heads import manifest
from .sqlite import Database

log = logging.getLogger("flowstate.store")

CACHED_FLOWS = 64
MAX_REWRITTEN_BYTES = 256 << 20
"""Writers wait while the file is rewritten, and any member can erase."""
_FETCH_ATTEMPTS = 3
AGGREGATOR_NAME = "cloud"

T = TypeVar("T")


class Summary(NamedTuple):
    digest: bytes
    lacking: int
    """The fingerprint of the chunks that this store wants."""
    audited: int
    """The aggregator's, when this device last found that it had none of them."""


class Store:
    def __init__(self, database: Database, signer: Signer, fleet: bytes | None = None) -> None:
        self.database = database
        self.signer = signer
        self.fleet = fleet
        """None until a device has joined."""
        self.trust = Trust(lambda: self.find(FLEET_FLOW), lambda: bool(self.setting("revocations")))
        self.on_new_flow: Callable[[str], None] = lambda name: None
        """Called in the transaction that makes one."""
        self.on_revised: Callable[[], None] = lambda: None
        """Called under the lock when values that are held in memory may have been erased."""
        self.on_incomplete: Callable[[FlowStore], None] = lambda flow: None
        """Called in a transaction that leaves the flow with incomplete nodes."""
        self.clear_indexes: Callable[[], None] = lambda: None
        self.fetch: Callable[[FlowStore, list[bytes]], None] = _nobody_to_ask
        """Brings bulk chunks, or with none named, an evicted flow. Raises Evicted."""
        self.being_read: dict[int, list[list[bytes]]] = {}
        """The chunks that reads in progress have fetched, and that a quota must leave alone."""
        self._tried = self._rewritten = 0
        self._open: WeakValueDictionary[str, FlowStore] = WeakValueDictionary()
        self._recent: dict[str, FlowStore] = {}
        self._first_new = 1 << 62  # the lowest number of a flow that was made here
        self._stamp: object = None
        self._erasure_unfinished = True
        database.on_rollback = self._forget

    def _forget(self) -> None:
        """The numbers of flows and segments that were rolled back will be given out again."""
        self._stamp = None
        self.trust.unsettle()
        for name, flow in list(self._open.items()):
            flow.stamp = None
            try:
                flow.forget()
                gone = self._number(name) != flow.number
            except StorageError:
                flow.revision, gone = -1, flow.number >= self._first_new  # the next use looks again
            if gone:
                del self._open[name]
                self._recent.pop(name, None)

    def refresh(self, flow: FlowStore | None = None) -> None:
        """Notice the revocations that another process has stored, and what it has done to `flow`."""
        stamp = self.database.foreign_commits()
        if flow is not None and flow.stamp != stamp:
            sql = "SELECT revision, evicted FROM flows WHERE id = ?"
            ((revision, evicted),) = self.database.rows(sql, flow.number) or [(0, None)]
            flow.evicted, flow.head_table.checked = evicted is not None, False
            if revision != flow.revision:
                flow.forget()
                self.on_revised()
            flow.stamp = stamp
        if stamp != self._stamp:
            self.trust.reload()
            if not self.database.is_writing():
                self.trust.settle()  # whoever committed them has applied them
            self._stamp = stamp

    def refresh_if_open(self, flow: FlowStore) -> None:
        """For states and nodes, which outlive their replica."""
        with self.database.lock, suppress(UsageError):
            self.refresh(flow)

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
            elif name != FLEET_FLOW:
                self.refresh(flow)
            self._recent.pop(name, None)
            self._recent[name] = flow
            if len(self._recent) > CACHED_FLOWS:
                del self._recent[next(iter(self._recent))]
            return flow

    def ensure(self, name: str) -> FlowStore:
        flow = self.find(name)
        if flow is None:
            with self.database.write(flows=[name]):
                if self.database.run(
                    "INSERT INTO flows (name, manifest) VALUES (?, ?) ON CONFLICT DO NOTHING", name, b""
                ):
                    number = self._number(name) or 0
                    empty = manifest(self.database.vault, number, name, 0, 0)
                    self.database.run("UPDATE flows SET manifest = ? WHERE id = ?", empty, number)
                    self.on_new_flow(name)
                    if name == FLEET_FLOW:  # so that its disappearance is not taken for there being none
                        self.set_setting("revocations", True)
                self._first_new = min(self._first_new, self._number(name) or 0)
                flow = self.find(name)
        if flow is None:
            raise Corrupted(f"the list of flows in {self.database.path} was altered")
        return flow

    def names(self) -> list[str]:
        return _checked(self.database.rows("SELECT name FROM flows WHERE name != ? ORDER BY name", FLEET_FLOW))

    def unsent(self) -> list[str]:
        """The flows with a node that the aggregator has not acknowledged."""
        sql = "SELECT name FROM flows WHERE id IN (SELECT flow FROM heads WHERE unsent = 1) AND name != ? ORDER BY id"
        return _checked(self.database.rows(sql, FLEET_FLOW))

    def unsent_tips(self) -> list[tuple[str, int]]:
        """The flow and position of each childless node that the aggregator has not acknowledged."""
        sql = "SELECT name, position FROM heads JOIN flows ON flows.id = flow WHERE unsent = 1 ORDER BY flow"
        return self.database.rows(sql)

    def summaries(self, names: Collection[str] = (), prefixes: Iterable[str] = ("",)) -> dict[str, Summary]:
        """Of the named flows and those that start with a prefix. A flow without nodes has none."""
        sql = """SELECT name, lacking, audited, heads.id FROM flows JOIN heads ON flow = flows.id
                 WHERE tip = 1 AND {} ORDER BY name"""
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

    def fetching(self, flow: FlowStore, read: Callable[[], T]) -> T:
        """Run `read`, fetching what it finds missing. No network is waited for under the lock."""
        fetched: list[list[bytes]] = []
        try:
            while True:
                try:
                    return read()
                except Absent as absent:
                    if self.database.is_locked() or fetched.count(absent.chunks) >= _FETCH_ATTEMPTS:
                        raise
                    fetched.append(absent.chunks)
                    self.being_read[id(fetched)] = fetched
                    try:
                        self.fetch(flow, absent.chunks)
                    except Evicted as error:
                        if isinstance(absent, Incomplete):
                            raise absent from error
                        raise
        finally:
            if fetched:
                del self.being_read[id(fetched)]

    def erased(self) -> None:
        """In the transaction that removed something. `finish_erasure` must follow it, even after a crash."""
        self.set_setting("erasure", self.database.next_number("erasures"))
        self._erasure_unfinished = True

    def finish_erasure(self, look: bool = False) -> bool:
        """Clear the indexes and the files, holding no lock. With `look`, for another process's erasure too.

        False if it must be tried again, which costs little.
        """
        if not (self._erasure_unfinished or look):
            return True
        self._erasure_unfinished, first = False, False
        try:
            if (number := self.setting("erasure")) is not None:
                first, self._tried = self._tried != number, number
                if first:
                    self.clear_indexes()
                self._scrub(patient=first)
                if self._rewritten != number:
                    self._rewritten = number
                    self._rewrite(number)
                    self._scrub(patient=True)
                with self.database.write(durable=False):
                    if self.setting("erasure") == number:
                        self.database.run("DELETE FROM settings WHERE name = 'erasure'")
        except StorageError as error:
            if first:
                log.warning("erased data may still be in %s until the next try: %s", self.database.path, error)
            self._erasure_unfinished = True
            return False
        return True

    def _scrub(self, patient: bool) -> None:
        for attempts_left in range(20 if patient else 0, -1, -1):
            if self.database.scrub():
                return
            time.sleep(0.05 if attempts_left else 0)
        raise StorageError("a reader in another process holds on to the old pages")

    def _rewrite(self, number: int) -> None:
        with suppress(DiskFull):
            if self.database.used_bytes() <= MAX_REWRITTEN_BYTES:
                return self.database.rewrite()
        log.warning("fragments of erased data may stay in %s until it is compacted", self.database.path)
        self.set_setting("fragments", number)

    def clear_fragments(self) -> None:
        """Rewrite a database that was too large for that to be done unasked after an erasure."""
        if (number := self.setting("fragments")) is not None:
            self.database.rewrite()
            if self.database.scrub():
                with self.database.write():
                    if self.setting("fragments") == number:
                        self.database.run("DELETE FROM settings WHERE name = 'fragments'")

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

    def author_name(self, key: bytes) -> str:
        """The name on the key's newest certificate, or the start of the key until it has one."""
        if self.fleet is None:
            self.own_certificate()  # another process may have joined
        if key == self.fleet:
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


def _nobody_to_ask(flow: FlowStore, chunks: list[bytes]) -> None:
    raise Evicted(f"a large value of flow {flow.name!r} has not arrived here: its writer has yet to send it")
