"""A flow's rows of nodes. Warm ones have a row each; cold ones are compressed together, in packs.

Every read checks a header against its id, and the row against its place. Nodes only ever move into packs, so a reader
that looks at the rows first misses none.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..proto.errors import Corrupted, PeerError
from ..proto.limits import INLINE_BODY_BYTES
from ..proto.nodes import Header, SealedNode, node_id
from ..proto.packing import compress, decompress, pack, unpack
from .database import Database
from .graph import GENERATION

MAX_PACK_BYTES = 1 << 20
_CHUNKED = b"\x02"  # follows the methods of `compress`
_ROWS_AT_ONCE = 256
_CACHED_PACKS = 4
_PACK_LEVEL = 9
_SEARCH = " UNION ALL ".join(
    f"SELECT position, id FROM {table} WHERE flow = ?1 AND substr(id, 1, 6) BETWEEN ?2 AND ?3"
    for table in ("nodes", "packed")
)

StoredBody = bytes | list[bytes]
_Pack = dict[int, list[Any]]
"""For each position: header, body and signature."""


class NodeTable:
    """Methods that change something run in the caller's transaction."""

    def __init__(self, database: Database, flow: int, name: str) -> None:
        self._database, self._vault, self._flow, self._name = database, database.vault, flow, name
        self._packs: dict[int, _Pack] = {}

    def last(self, segment: int) -> int:
        """The position of a segment's last node, or 0."""
        sql = "SELECT max(position) FROM {} WHERE flow = ? AND position BETWEEN ? AND ?"
        bounds = self._flow, segment << 32, segment << 32 | GENERATION
        last = self._database.value(sql.format("nodes"), *bounds) or self._database.value(sql.format("packed"), *bounds)
        return int(last or 0)

    def search(self, lowest: bytes, highest: bytes) -> list[tuple[int, bytes]]:
        """The nodes whose first six bytes lie in this range."""
        return self._database.rows(_SEARCH, self._flow, lowest, highest)

    def insert(self, first: int, run: Sequence[SealedNode]) -> None:
        rows = [
            (first + n, self._flow, node, header.encode(), self._store(first + n, node, body), signature)
            for n, (node, header, body, signature) in enumerate(run)
        ]
        self._database.run_many("INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?)", rows)

    def read(self, first: int, last: int) -> Iterator[tuple[int, SealedNode]]:
        sql = """SELECT position, id, header, body, signature FROM nodes
                 WHERE flow = ? AND position BETWEEN ? AND ? ORDER BY position"""
        for start in range(first, last + 1, _ROWS_AT_ONCE):
            stop = min(last, start + _ROWS_AT_ONCE - 1)
            rows = {row[0]: row for row in self._database.rows(sql, self._flow, start, stop)}
            packed = self._packed(start, stop) if len(rows) <= stop - start else {}
            for position in range(start, stop + 1):
                if row := rows.get(position):
                    yield position, self._unstore(*row)
                elif position in packed:
                    yield position, self._from_pack(position, *packed[position])
                else:
                    raise self._missing(position)

    def rewrite(self, bodies: Mapping[int, StoredBody]) -> None:
        """Replace the bodies at these positions."""
        database, by_pack = self._database, dict[int, list[int]]()
        for position, body in bodies.items():
            if packed := self._packed(position, position):
                by_pack.setdefault(packed[position][1], []).append(position)
            else:
                stored = self._store(position, next(self.read(position, position))[1].id, body)
                database.run("UPDATE nodes SET body = ? WHERE flow = ? AND position = ?", stored, self._flow, position)
        for number, positions in by_pack.items():
            entries = self._pack(number)
            for position in positions:
                entries[position][1] = bodies[position]
            sql = "UPDATE packs SET data = ? WHERE flow = ? AND id = ?"
            database.run(sql, self._sealed_pack(entries), self._flow, number)

    def warm(self, first: int, last: int) -> int | None:
        """The first node of a span that is not in a pack. Those after it are not either."""
        sql = "SELECT min(position) FROM nodes WHERE flow = ? AND position BETWEEN ? AND ?"
        position: int | None = self._database.value(sql, self._flow, first, last)
        return position

    def pack(self, nodes: Mapping[int, SealedNode]) -> None:
        database, number = self._database, self._database.next_number("packs")
        entries = {at: [node.header.encode(), node.body, node.signature] for at, node in nodes.items()}
        database.run_many("DELETE FROM nodes WHERE flow = ? AND position = ?", [(self._flow, at) for at in nodes])
        database.run("INSERT INTO packs VALUES (?, ?, ?)", number, self._flow, self._sealed_pack(entries))
        rows = [(at, self._flow, node.id, number) for at, node in nodes.items()]
        database.run_many("INSERT INTO packed VALUES (?, ?, ?, ?)", rows)

    def altered(self, node: object, how: str = "was altered") -> Corrupted:
        return Corrupted(f"node {node.hex() if type(node) is bytes else '?'} of flow {self._name!r} {how}")

    def _missing(self, position: int) -> Corrupted:
        return Corrupted(f"a node of generation {position & GENERATION} is missing from flow {self._name!r}")

    def _store(self, position: int, node: bytes, body: StoredBody) -> bytes:
        return self._vault.seal(
            position.to_bytes(8) + node, compress(body) if type(body) is bytes else _CHUNKED + pack(body)
        )

    def _unstore(self, position: int, node: Any, header: Any, stored: Any, signature: Any) -> SealedNode:
        body = self._vault.open(position.to_bytes(8) + node, stored) if type(node) is bytes else None
        if body is None:
            raise self.altered(node)
        plain = unpack(body[1:], "") if body[:1] == _CHUNKED else decompress(body, INLINE_BODY_BYTES, "")
        return self._checked(position, node, header, plain, signature)

    def _checked(self, position: int, node: Any, data: Any, body: StoredBody, signature: Any) -> SealedNode:
        if type(data) is bytes and node_id(data) == node and (signature is None or type(signature) is bytes):
            header = Header.decode(data)
            if header.generation == position & GENERATION and header.flow == self._name:
                return SealedNode(node, header, body, signature)
        raise self.altered(node)

    def _packed(self, first: int, last: int) -> dict[int, tuple[bytes, int]]:
        sql = "SELECT position, id, pack FROM packed WHERE flow = ? AND position BETWEEN ? AND ?"
        return {at: (node, number) for at, node, number in self._database.rows(sql, self._flow, first, last)}

    def _from_pack(self, position: int, node: bytes, number: int) -> SealedNode:
        try:
            return self._checked(position, node, *self._pack(number)[position])
        except (KeyError, PeerError):
            raise self.altered(node, "is in a pack that was altered") from None

    def _pack(self, number: int) -> _Pack:
        entries = self._packs.pop(number, None)
        if entries is None:
            stored = self._database.value("SELECT data FROM packs WHERE flow = ? AND id = ?", self._flow, number)
            data = decompress(self._vault.open(b"pack", stored) or b"", 4 * MAX_PACK_BYTES, "a pack")
            entries = {entry[0]: entry[1:] for entry in unpack(data, "a pack")}
        self._packs[number] = entries
        if len(self._packs) > _CACHED_PACKS:
            del self._packs[next(iter(self._packs))]
        return entries

    def _sealed_pack(self, entries: _Pack) -> bytes:
        return self._vault.seal(b"pack", compress(pack([[at, *entry] for at, entry in entries.items()]), _PACK_LEVEL))
