"""What can still be found in a device's damaged database. Rows are recognised by their shape and their tags."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from ..proto.errors import Corrupted, PeerError
from ..proto.limits import CHUNK_BYTES
from ..proto.names import is_name
from ..proto.nodes import Header, SealedNode, node_id
from ..proto.packing import decompress, pack, unpack
from ..proto.records import SALT_BYTES, chunk_id
from ..sync.environment import Environment
from ..sync.storage.chunks import Held
from ..sync.storage.heads import Eviction, HeadTable, manifest
from ..sync.storage.nodes import read_body, read_pack
from ..sync.storage.schema import DEVICE_MIGRATIONS
from ..sync.storage.sqlite import SqliteDatabase
from ..sync.storage.vault import TAG_BYTES, Vault
from .sqlite_pages import Pages

_NOTES = (
    "CREATE TABLE nodes (flow TEXT, generation INTEGER, position INTEGER, id BLOB, data BLOB)",
    "CREATE INDEX nodes_in_order ON nodes (flow, generation)",
    "CREATE INDEX nodes_by_position ON nodes (position)",
    "CREATE TABLE named (flow INTEGER, id BLOB, head BLOB)",
    "CREATE TABLE listed (flow INTEGER, id BLOB, position INTEGER)",
    "CREATE TABLE chunk_ids (id BLOB, number INTEGER, flow INTEGER, unsent INTEGER)",
    "CREATE INDEX chunk_ids_by_id ON chunk_ids (id)",
    "CREATE TABLE chunk_data (number INTEGER, data BLOB)",
    "CREATE INDEX chunk_data_by_number ON chunk_data (number)",
)
_TABLES = (
    *("nodes", "heads", "flows", "chunks", "chunk_data", "packs", "packed"),
    *("settings", "certificates", "follows", "dropped"),
)
_ROWS_AT_ONCE = 256
Row = dict[str, Any]


class Found(NamedTuple):
    position: int
    node: SealedNode
    authentic: bool
    """Whether its row's tag verifies, which shows that this device once admitted it."""


class RecoveredRows:
    """The rows that were recovered. Nothing that was encrypted is written to disk in the clear."""

    def __init__(self, pages: Pages, vault: Vault) -> None:
        self._vault = vault
        self._connection = sqlite3.connect("", isolation_level=None)
        self._notes = SqliteDatabase(None, [_NOTES], "normal", Environment(connect=lambda _: self._connection), vault)
        self.memberships: list[list[Any]] = []
        self.certificates: set[bytes] = set()
        self.follows: dict[tuple[bool, str], float | None] = {}
        """Each with its `keep_s`."""
        self.on_demand: set[str] = set()
        self.tensor_choices: list[tuple[str, bool]] = []
        """Patterns, the newest first, each with whether its tensors are on demand."""
        self.dropped: dict[str, Eviction] = {}
        self.names: dict[int, str] = {}
        shapes = _shapes()
        with self._notes.write():
            for rowid, columns in pages.rows():
                for table, names in shapes.get((rowid is not None, len(columns)), ()):
                    row = dict(zip(names, columns if rowid is None else [rowid, *columns[1:]], strict=True))
                    # Most rows are another table's, and fail one way or another.
                    with suppress(PeerError, TypeError, ValueError, OverflowError):
                        getattr(self, f"_take_{table}")(row)

    def close(self) -> None:
        self._connection.close()

    def _take_nodes(self, row: Row) -> None:
        position, listed, header, stored = row["position"], row["id"], row["header"], row["body"]
        if type(stored) is int:  # a row of `chunks` has as many columns
            return
        computed = node_id(header) if type(header) is bytes else b""
        body = self._vault.open(position.to_bytes(8) + computed, stored)
        authentic = body is not None
        if not authentic and _is_id(listed) and type(row["flow"]) is int:
            self._notes.run("INSERT INTO named VALUES (?, ?, NULL)", row["flow"], listed)
        if not authentic and computed == listed and not self._vault.encrypts:
            body = stored[:-TAG_BYTES]  # its hash and signature are checked later
        if body is not None:
            self._note(position, row["flow"], header, read_body(body), row["signature"], authentic)

    def _take_packs(self, row: Row) -> None:
        data = self._vault.open(b"pack", row["data"])
        if not (authentic := data is not None) and not self._vault.encrypts:
            data = row["data"][:-TAG_BYTES]  # each node's hash and signature are checked later
        for position, (_, header, body, signature) in read_pack(data or b"").items():
            self._note(position, row["flow"], pack(header), body, signature, authentic)

    def _take_packed(self, row: Row) -> None:
        if _is_id(row["id"]) and type(row["flow"]) is type(row["pack"]) is int:
            self._notes.run("INSERT INTO listed VALUES (?, ?, ?)", row["flow"], row["id"], row["position"])

    def _note(self, position: int, flow: Any, data: bytes, body: Any, signature: Any, authentic: bool) -> None:
        header, node = Header.decode(data), node_id(data)
        if authentic:
            self.names.setdefault(flow, header.flow)
        kept = self._vault.conceal(node, pack([data, body, signature if type(signature) is bytes else None, authentic]))
        self._notes.run(
            "INSERT INTO nodes VALUES (?, ?, ?, ?, ?)", header.flow, header.generation, position, node, kept
        )

    def _take_heads(self, row: Row) -> None:
        if _is_id(row["id"]) and (type(row["flow"]), type(row["position"]), type(row["branch"])) == (int, int, str):
            head = pack([row["position"], row["branch"], row["tag"]])
            self._notes.run("INSERT INTO named VALUES (?, ?, ?)", row["flow"], row["id"], head)

    def _take_flows(self, row: Row) -> None:
        name, stored = row["name"], row["manifest"]
        counts = int.from_bytes(stored[:8]), int.from_bytes(stored[8:16])
        if is_name(name) and stored == manifest(self._vault, row["id"], name, *counts):
            self.names[row["id"]] = name
            self.on_demand |= {name} if row["on_demand"] == 1 else set()

    def _take_chunks(self, row: Row) -> None:
        if _is_id(row["id"]) and type(row["uses"]) is int:
            unsent = row["state"] == Held.UNSENT and row["uses"] > 0
            self._notes.run("INSERT INTO chunk_ids VALUES (?, ?, ?, ?)", row["id"], row["number"], _number(row), unsent)

    def _take_chunk_data(self, row: Row) -> None:
        if type(row["data"]) is bytes:
            self._notes.run("INSERT INTO chunk_data VALUES (?, ?)", row["number"], row["data"])
            if not self._vault.encrypts:
                self._notes.run(
                    "INSERT INTO chunk_ids VALUES (?, ?, 0, 0)", chunk_id(_expand(row["data"])), row["number"]
                )

    def _take_settings(self, row: Row) -> None:
        name = row["name"]
        value = self._vault.open(b"setting" + name.encode(), row["value"]) if type(name) is str else None
        if value and name in ("membership", "successor"):
            self.memberships.append(unpack(value, "it"))
        elif value and name == "on demand":
            self.tensor_choices = unpack(value, "it")

    def _take_certificates(self, row: Row) -> None:
        if _is_id(row["key"]) and type(row["sealed"]) is bytes and type(row["name"]) is str:
            self.certificates.add(row["sealed"])

    def _take_follows(self, row: Row) -> None:
        if row["is_pattern"] in (0, 1) and is_name(row["text"]):
            keep_s: Any = row.get("keep_s")
            self.follows[bool(row["is_pattern"]), row["text"]] = (
                keep_s if type(keep_s) in (int, float) and keep_s >= 0 else None
            )

    def _take_dropped(self, row: Row) -> None:
        with suppress(Corrupted):
            self.dropped[row["name"]] = Eviction.open(self._vault, row["name"], row["record"])

    def flows(self) -> list[str]:
        """Those of which a node was found."""
        return [name for (name,) in self._notes.rows("SELECT DISTINCT flow FROM nodes ORDER BY flow")]

    def nodes(self, flow: str) -> Iterator[Found]:
        """Parents first."""
        sql = """SELECT generation, rowid, position, id, data FROM nodes WHERE flow = ? AND (generation, rowid) > (?, ?)
                 ORDER BY generation, rowid LIMIT ?"""
        after = 0, 0
        while rows := self._notes.rows(sql, flow, *after, _ROWS_AT_ONCE):
            yield from (self._found(*row[2:]) for row in rows)
            after = rows[-1][:2]

    def at(self, position: int) -> list[Found]:
        rows = self._notes.rows("SELECT position, id, data FROM nodes WHERE position = ?", position)
        return [self._found(*row) for row in rows]

    def _found(self, position: int, node: bytes, kept: bytes) -> Found:
        header, body, signature, authentic = unpack(self._vault.reveal(node, kept) or b"", "a salvaged node")
        return Found(position, SealedNode(node, Header.decode(header), body, signature), authentic)

    def named(self) -> Iterator[tuple[str, bytes]]:
        """The flows and ids of nodes that are known to have been here: heads, and rows that no longer verify."""
        in_lost_packs = "SELECT flow, id, NULL FROM listed WHERE position NOT IN (SELECT position FROM nodes)"
        for flow, node, head in self._connection.execute(f"SELECT * FROM named UNION ALL {in_lost_packs}"):
            name = self.names.get(flow)
            if name and head:
                position, branch, tag = unpack(head, "a head")
                with suppress(ValueError):
                    if tag == HeadTable(self._notes, flow, name).tag(position, node, branch):
                        yield name, node
            elif name:
                yield name, node

    def chunk(self, chunk: bytes) -> bytes | None:
        sql = "SELECT data FROM chunk_ids JOIN chunk_data USING (number) WHERE id = ?"
        for (stored,) in self._notes.rows(sql, chunk):
            with suppress(PeerError):
                if chunk_id(data := _expand(self._vault.reveal(chunk, stored) or b"")) == chunk:
                    return data
        return None

    def unsent_chunks(self) -> Iterator[tuple[str, bytes]]:
        for flow, chunk in self._connection.execute("SELECT flow, id FROM chunk_ids WHERE unsent"):
            if flow in self.names:
                yield self.names[flow], chunk


def _is_id(value: object) -> bool:
    return type(value) is bytes and len(value) == 32


def _number(row: Row) -> int:
    return row["flow"] if type(row["flow"]) is int else 0


def _expand(data: bytes) -> bytes:
    return decompress(data, CHUNK_BYTES + SALT_BYTES, "a chunk")


def _shapes() -> dict[tuple[bool, int], list[tuple[str, list[str]]]]:
    """The tables and their columns as SQLite stores them, by whether they have rowids and by their width.

    A row keeps the width that its table had when it was written, so every version's counts.
    """
    shapes: dict[tuple[bool, int], list[tuple[str, list[str]]]] = {}
    with closing(sqlite3.connect(":memory:")) as model:
        for migration in DEVICE_MIGRATIONS:
            model.executescript(";".join(migration))
            for table in _TABLES:
                for (sql,) in model.execute("SELECT sql FROM sqlite_master WHERE name = ?", [table]).fetchall():
                    columns = sorted(model.execute(f"PRAGMA table_info({table})"), key=lambda one: (not one[5], one[5]))
                    alike = shapes.setdefault(("WITHOUT ROWID" not in sql, len(columns)), [])
                    if (shape := (table, [one[1] for one in columns])) not in alike:
                        alike.append(shape)
    return shapes
