"""A flow's rows of nodes. Recent ones have a row each. Older ones, and long synced lines, are compressed in packs.

A tag ties every node that is read to its id and its place. Nodes only ever move into packs, so a reader that looks at
the rows first misses none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...proto.errors import Corrupted, PeerError
from ...proto.limits import INLINE_BODY_BYTES
from ...proto.nodes import Header, SealedNode, node_id
from ...proto.packing import QUICK, THOROUGH, compress, decompress, pack, unpack
from ..graph.ancestry import GENERATION
from .database import Database

PACK_NODES, PACK_BYTES = 512, 256 << 10
"""A pack is full with this many nodes, or bytes of bodies."""
_MAX_UNPACKED_BYTES = 4 << 20
_BULK_NODES = 32
_COMPRESSED_FROM_BYTES = 1 << 10  # a smaller body gains little until it is packed with its neighbours
_CHUNKED = b"\x02"  # follows the methods of `compress`
_ROWS_AT_ONCE = 128
_CACHED_PACKS = 16
_ROWS = """SELECT position, id, header, body, signature FROM nodes
           WHERE flow = ? AND position BETWEEN ? AND ? ORDER BY position LIMIT ?"""
_LIST_LINE = """INSERT INTO packed WITH RECURSIVE line (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM line WHERE n < ?1)
                SELECT ?2 + n, ?3, substr(?4, 32 * n + 1, 32), ?5 FROM line"""
_SEARCH = " UNION ALL ".join(
    f"SELECT position, id FROM {table} WHERE flow = ?1 AND substr(id, 1, 6) BETWEEN ?2 AND ?3"
    for table in ("nodes", "packed")
)

StoredBody = bytes | list[bytes]
Pack = dict[int, list[Any]]
"""For each position: id, the header's fields, body and signature."""


def read_pack(data: bytes) -> Pack:
    """From a pack's bytes, after the vault has checked them. Raises PeerError."""
    return dict(unpack(decompress(data, _MAX_UNPACKED_BYTES, "a pack"), "a pack"))


def read_body(data: bytes) -> StoredBody:
    """A row's body, after the vault has checked it."""
    body: StoredBody = unpack(data[1:], "") if data[:1] == _CHUNKED else decompress(data, INLINE_BODY_BYTES, "")
    return body


class NodeTable:
    """Methods that change something run in the caller's transaction."""

    def __init__(self, database: Database, flow: int, name: str) -> None:
        self._database, self._vault, self._flow, self._name = database, database.vault, flow, name
        self._packs = database.open_packs
        for key in [key for key in self._packs if key[0] == flow]:
            del self._packs[key]

    def last(self, segment: int) -> int:
        """The position of a segment's last node, or 0."""
        sql = "SELECT max(position) FROM {} WHERE flow = ? AND position BETWEEN ? AND ?"
        bounds = self._flow, segment << 32, segment << 32 | GENERATION
        return max(int(self._database.value(sql.format(table), *bounds) or 0) for table in ("nodes", "packed"))

    def search(self, lowest: bytes, highest: bytes) -> list[tuple[int, bytes]]:
        """The nodes whose first six bytes lie in this range."""
        return self._database.rows(_SEARCH, self._flow, lowest, highest)

    def insert(self, first: int, line: Sequence[SealedNode]) -> None:
        """A line must fit in one pack."""
        if len(line) >= _BULK_NODES:
            number, ids = self._insert_pack(enumerate(line, first), QUICK), b"".join([node.id for node in line])
            self._database.run(_LIST_LINE, len(line) - 1, first, self._flow, ids, number)
        else:
            rows = [
                (at, self._flow, node, header.encode(), self._store(at, node, body), signature)
                for at, (node, header, body, signature) in enumerate(line, first)
            ]
            self._database.run_many("INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?)", rows)

    def read(self, first: int, last: int) -> Iterator[tuple[int, SealedNode]]:
        for start in range(first, last + 1, _ROWS_AT_ONCE):
            stop, number, entries = min(last, start + _ROWS_AT_ONCE - 1), None, {}
            rows = {row[0]: row for row in self._database.rows(_ROWS, self._flow, start, stop, _ROWS_AT_ONCE)}
            packed = self._packed(start, stop) if len(rows) <= stop - start else {}
            for position in range(start, stop + 1):
                if position in rows:
                    yield position, self._unstore(*rows[position])
                    continue
                try:
                    _, listed, holder = packed[position]
                except KeyError:
                    raise self._missing(position) from None
                try:
                    if holder != number:
                        number, entries = holder, self._pack(holder)
                    node, header, body, signature = entries[position]
                except (KeyError, PeerError):
                    raise self.altered(listed, "is in a pack that was altered") from None
                if node != listed or header[1] != self._name:
                    raise self.altered(listed)
                yield position, SealedNode(node, Header(*header), body, signature)

    def warm(self, first: int, last: int) -> Iterator[tuple[int, SealedNode]]:
        """The first of a span's nodes that are not in a pack, and no more than fill one."""
        rows = self._database.rows(_ROWS, self._flow, first, last, PACK_NODES)
        return ((row[0], self._unstore(*row)) for row in rows)

    def pack(self, nodes: Mapping[int, SealedNode]) -> None:
        self._database.run_many("DELETE FROM nodes WHERE flow = ? AND position = ?", [(self._flow, at) for at in nodes])
        number = self._insert_pack(nodes.items(), THOROUGH)
        rows = [(at, self._flow, node.id, number) for at, node in nodes.items()]
        self._database.run_many("INSERT INTO packed VALUES (?, ?, ?, ?)", rows)

    def rewrite(self, bodies: Mapping[int, StoredBody]) -> None:
        """Replace the bodies at these positions."""
        database, by_pack = self._database, dict[int, list[int]]()
        for position, body in bodies.items():
            if packed := self._packed(position, position):
                by_pack.setdefault(packed[position][2], []).append(position)
            else:
                stored = self._store(position, next(self.read(position, position))[1].id, body)
                database.run("UPDATE nodes SET body = ? WHERE flow = ? AND position = ?", stored, self._flow, position)
        for number, positions in by_pack.items():
            entries = self._pack(number)
            for position in positions:
                entries[position][2] = bodies[position]
            sql = "UPDATE packs SET data = ? WHERE flow = ? AND id = ?"
            database.run(sql, self._sealed_pack(entries.items(), THOROUGH), self._flow, number)

    def remove(self, first: int, last: int, goes_too: Callable[[int], bool]) -> list[SealedNode]:
        """Delete what is left of a short span, and such other nodes as share its packs. Returns them all."""
        database, flow = self._database, self._flow
        removed = [node for _, node in self.warm(first, last)]
        database.run("DELETE FROM nodes WHERE flow = ? AND position BETWEEN ? AND ?", flow, first, last)
        for number in sorted({row[2] for row in self._packed(first, last).values()}):
            entries = self._pack(number)
            gone = [position for position in entries if goes_too(position)]
            removed += (SealedNode(node, Header(*header), *rest) for node, header, *rest in map(entries.pop, gone))
            database.run_many("DELETE FROM packed WHERE flow = ? AND position = ?", [(flow, at) for at in gone])
            if entries:
                sql = "UPDATE packs SET data = ? WHERE flow = ? AND id = ?"
                database.run(sql, self._sealed_pack(entries.items(), QUICK), flow, number)
            else:
                database.run("DELETE FROM packs WHERE flow = ? AND id = ?", flow, number)
        return removed

    def altered(self, node: object, how: str = "was altered") -> Corrupted:
        return Corrupted(f"node {node.hex() if type(node) is bytes else '?'} of flow {self._name!r} {how}")

    def _missing(self, position: int) -> Corrupted:
        return Corrupted(f"a node of generation {position & GENERATION} is missing from flow {self._name!r}")

    def _store(self, position: int, node: bytes, body: StoredBody) -> bytes:
        data = compress(body, least_bytes=_COMPRESSED_FROM_BYTES) if type(body) is bytes else _CHUNKED + pack(body)
        return self._vault.seal(position.to_bytes(8) + node, data)

    def _unstore(self, position: int, node: Any, data: Any, stored: Any, signature: Any) -> SealedNode:
        if type(data) is bytes and node_id(data) == node and (signature is None or type(signature) is bytes):
            header, body = Header.decode(data), self._vault.open(position.to_bytes(8) + node, stored)
            if body is not None and header.flow == self._name:
                return SealedNode(node, header, read_body(body), signature)
        raise self.altered(node)

    def _packed(self, first: int, last: int) -> dict[int, tuple[int, bytes, int]]:
        sql = "SELECT position, id, pack FROM packed WHERE flow = ? AND position BETWEEN ? AND ?"
        return {row[0]: row for row in self._database.rows(sql, self._flow, first, last)}

    def _pack(self, number: int) -> Pack:
        entries: Pack | None = self._packs.pop(key := (self._flow, number), None)
        if entries is None:
            stored = self._database.value("SELECT data FROM packs WHERE flow = ? AND id = ?", *key)
            entries = read_pack(self._vault.open(b"pack", stored) or b"")
        self._packs[key] = entries
        if len(self._packs) > _CACHED_PACKS:
            del self._packs[next(iter(self._packs))]
        return entries

    def _insert_pack(self, nodes: Iterable[tuple[int, SealedNode]], level: int) -> int:
        number = self._database.next_number("packs")
        self._database.run("INSERT INTO packs VALUES (?, ?, ?)", number, self._flow, self._sealed_pack(nodes, level))
        return number

    def _sealed_pack(self, entries: Iterable[tuple[int, Sequence[Any]]], level: int) -> bytes:
        return self._vault.seal(b"pack", compress(pack(list(entries)), level))
