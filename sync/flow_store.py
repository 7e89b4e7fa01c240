"""One flow's nodes and heads.

Nodes are only ever added, parents first. Every read checks a node against its id. A node without a signature is
always followed, in its own segment, by the run that covers it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any

from ..proto import values
from ..proto.errors import Corrupted, PeerError, UpgradeRequired
from ..proto.limits import FORMAT_VERSION, INLINE_BODY_BYTES
from ..proto.nodes import Header, NodeKind, SealedNode, node_id
from ..proto.packing import compress, decompress, pack, unpack
from ..proto.records import Body, Operation, holds_list, is_reference, read_reference
from .chunks import Chunks
from .database import Database
from .document.engine import Engine
from .graph import GENERATION, Graph, Heads, Segment
from .snapshot_store import SnapshotStore

_CHUNKED = b"\x02"  # follows the methods of `compress`
_ROWS_AT_ONCE = 256
_CACHED_IDS = 4096
_CACHED_NODE_BYTES = 512 << 10


class FlowStore:
    """Callers hold the database's lock."""

    def __init__(self, database: Database, number: int, name: str) -> None:
        self.database = database
        self.number = number
        self.name = name
        self.graph = Graph(self._segment, self.id_of)
        self.chunks = Chunks(database, number)
        self.snapshots = SnapshotStore(database, number)
        self.engine = Engine(self)
        self.forget()

    def forget(self) -> None:
        self.graph.forget()
        self._ids: dict[int, bytes] = {}
        self._positions: dict[bytes, int] = {}
        self._decoded: dict[int, tuple[int, Sequence[Operation], int]] = {}  # a merge reads its nodes twice
        self._decoded_bytes = 0

    def heads(self, branch: str) -> Heads:
        sql = "SELECT position FROM heads WHERE flow = ? AND branch = ? ORDER BY position"
        return tuple(position for (position,) in self.database.rows(sql, self.number, branch))

    def tips(self) -> dict[int, bytes]:
        """The childless nodes, whatever their branch: position and id."""
        return dict(self.database.rows("SELECT position, id FROM heads WHERE flow = ? AND tip", self.number))

    def branches(self) -> list[str]:
        sql = "SELECT DISTINCT branch FROM heads WHERE flow = ? ORDER BY branch"
        return [branch for (branch,) in self.database.rows(sql, self.number)]

    def rewound_since(self, generation: int) -> bool:
        sql = "SELECT 1 FROM segments WHERE flow = ? AND rewind > ? LIMIT 1"
        return bool(self.database.value(sql, self.number, generation))

    def id_of(self, position: int) -> bytes:
        node = self._ids.get(position)
        if node is None:
            node = self.database.value("SELECT id FROM nodes WHERE position = ?", position)
            if node is None:
                raise self._missing(position)
            self._note_id(position, node)
        return node

    def position_of(self, node: bytes) -> int | None:
        position = self._positions.get(node)
        return position or next((at for at, found in self.search(node[:6], node[:6]) if found == node), None)

    def search(self, lowest: bytes, highest: bytes) -> list[tuple[int, bytes]]:
        """The nodes whose first six bytes lie in this range."""
        sql = """SELECT position, nodes.id FROM nodes CROSS JOIN segments ON segments.id = position >> 32
                 WHERE substr(nodes.id, 1, 6) BETWEEN ? AND ? AND flow = ?"""
        return self.database.rows(sql, lowest, highest, self.number)

    def add(self, run: Sequence[SealedNode], parents: Sequence[int]) -> int:
        """Store a run of new, checked nodes in the caller's transaction. Returns the position of the last."""
        database, header = self.database, run[0].header
        is_rewind = header.kind == NodeKind.REWIND
        first = parents[0] + 1 if len(parents) == 1 and not is_rewind else 0
        sql = "UPDATE heads SET position = ?, id = ?, unsent = 1 WHERE flow = ? AND position = ? AND tip AND branch = ?"
        if not first or not database.run(sql, first + len(run) - 1, run[-1].id, self.number, first - 1, header.branch):
            first = self._start_segment(header, parents)
            self._retire_heads(header.branch, parents)
            sql = "INSERT INTO heads VALUES (?, ?, ?, ?, 1, 1)"
            database.run(sql, self.number, first + len(run) - 1, run[-1].id, header.branch)
        rows = [
            (first + n, node, header.encode(), compress(body) if type(body) is bytes else _CHUNKED + pack(body), signed)
            for n, (node, header, body, signed) in enumerate(run)
        ]
        database.run_many("INSERT INTO nodes VALUES (?, ?, ?, ?, ?)", rows)
        self._note_id(first + len(run) - 1, run[-1].id)
        return first + len(run) - 1

    def _start_segment(self, header: Header, parents: Sequence[int]) -> int:
        number = (self.database.value("SELECT max(id) FROM segments") or 0) + 1
        segment = self.shape(number << 32 | header.generation, header, parents)
        rewind = 0 if segment.target is None else header.generation
        shape = pack(segment)
        sql = "INSERT INTO segments VALUES (?, ?, ?, ?)"
        self.database.run(sql, number, self.number, rewind, shape + sha256(shape).digest()[:8])
        return segment.start

    def shape(self, start: int, header: Header, parents: Sequence[int]) -> Segment:
        """The segment that a node starts, given its parents' positions in the header's order."""
        target = [parent for n, parent in enumerate(parents) if header.target >> n & 1]
        return self.graph.new_segment(start, list(parents), target if header.kind == NodeKind.REWIND else None)

    def _retire_heads(self, branch: str, parents: Sequence[int]) -> None:
        heads = self.heads(branch)
        retired = [head for head in heads if head in parents]
        # Only through another branch can a head be an ancestor without being a parent.
        if len(retired) < min(len(heads), len(parents)) and any(self.header(p).branch != branch for p in parents):
            retired = [head for head in heads if self.graph.includes(parents, [head])]
        self.database.run_many("DELETE FROM heads WHERE flow = ? AND position = ?", [(self.number, p) for p in retired])
        sql = "UPDATE heads SET tip = 0, unsent = 0 WHERE flow = ? AND position = ?"
        self.database.run_many(sql, [(self.number, parent) for parent in parents])

    def header(self, position: int) -> Header:
        return next(self.sealed(position, position))[1].header

    def sealed(self, first: int, last: int) -> Iterator[tuple[int, SealedNode]]:
        """The nodes of a span, each header checked against its id."""
        sql = "SELECT position, id, header, body, signature FROM nodes WHERE position BETWEEN ? AND ?"
        while first <= last:
            rows = self.database.rows(sql, first, min(last, first + _ROWS_AT_ONCE - 1))
            if not rows:
                raise self._missing(first)
            for row in rows:
                if row[0] != first:
                    raise self._missing(first)
                yield first, self._unstore(*row)
                first += 1

    def _unstore(self, position: int, node: Any, data: Any, body: Any, signature: Any) -> SealedNode:
        try:
            if node_id(data) == node:
                header = Header.decode(data)
                if header.generation == position & GENERATION and header.flow == self.name:
                    plain = unpack(body[1:], "") if body[:1] == _CHUNKED else decompress(body, INLINE_BODY_BYTES, "")
                    return SealedNode(node, header, plain, signature)
        except (PeerError, TypeError):
            pass
        raise self.altered(node if type(node) is bytes else b"")

    def body(self, node: SealedNode) -> tuple[Body, int]:
        """A node's records, checked against its header, and their size."""
        try:
            data = node.body if isinstance(node.body, bytes) else self.chunks.join(node.body)
            body = Body.decode(data)
            if body.seed is not None and body.digest() == node.header.records:
                return body, len(data)
        except (PeerError, Corrupted, TypeError):
            pass
        raise self.altered(node.id)

    def readable(self, node: SealedNode) -> tuple[Body, int]:
        if node.header.version > FORMAT_VERSION:
            raise UpgradeRequired(
                f"node {node.id.hex()[:12]} of {self.name!r} has format {node.header.version}: upgrade FlowState"
            )
        return self.body(node)

    def operations(self, first: int, last: int) -> Iterator[tuple[int, Sequence[Operation], int]]:
        while first <= last and (known := self._decoded.get(first)):
            yield known
            first += 1
        for position, node in self.sealed(first, last):
            body, size_bytes = self.readable(node)
            decoded = position, body.operations()[0], size_bytes
            self._decoded_bytes += size_bytes
            if self._decoded_bytes > _CACHED_NODE_BYTES:
                self._decoded, self._decoded_bytes = {}, 0
            else:
                self._decoded[position] = decoded
            yield decoded

    def value(self, stored: bytes) -> bytes | None:
        if not is_reference(stored):
            return stored
        reference = read_reference(stored)
        data = self.chunks.join(reference.chunks)
        try:
            values.decode_checked(data)
        except PeerError:
            return None
        return data if len(data) == reference.size and holds_list(data) == reference.is_list else None

    def altered(self, node: bytes, how: str = "was altered") -> Corrupted:
        return Corrupted(f"node {node.hex()} of flow {self.name!r} {how}")

    def _missing(self, position: int) -> Corrupted:
        return Corrupted(f"a node of generation {position & GENERATION} is missing from flow {self.name!r}")

    def _segment(self, number: int) -> Segment:
        stored = self.database.value("SELECT shape FROM segments WHERE id = ? AND flow = ?", number, self.number)
        if type(stored) is not bytes or stored[-8:] != sha256(stored[:-8]).digest()[:8]:
            raise Corrupted(f"the graph index of flow {self.name!r} was altered")
        return Segment(*unpack(stored[:-8], "a segment"))

    def _note_id(self, position: int, node: bytes) -> None:
        if len(self._ids) >= _CACHED_IDS:
            self._ids, self._positions = {}, {}
        self._ids[position], self._positions[node] = node, position
