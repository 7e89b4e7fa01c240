"""One flow's nodes, heads, chunks and caches.

Nodes are only ever added, parents first. A node without a signature is always followed, in its own segment, by the run
that covers it. What is cached stays true until the flow's revision changes: by an erasure, by nodes being set aside,
by the flow's eviction, or by a node's becoming incomplete or whole again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from ...proto import values
from ...proto.errors import Corrupted, PeerError
from ...proto.importing import load
from ...proto.nodes import Header, NodeKind, SealedNode
from ...proto.packing import pack, unpack
from ...proto.records import Body, Operation, Reference, holds_list, is_reference, may_refer, read_reference
from ...proto.tensors import layout
from ...proto.versions import NODES
from ..document.engine import Engine
from ..flow.values import AtHand
from ..graph.ancestry import Graph, Heads, Segment, Spans
from .chunks import Absent, Chunks, Incomplete
from .heads import ASIDE, HeadTable
from .nodes import NodeTable, StoredBody
from .sqlite import Database
from .state_cache import SnapshotStore
from .vault import TAG_BYTES

if TYPE_CHECKING:
    from ..history.parcels import Offer

_CACHED_IDS = 4096
_CACHED_NODE_BYTES = 512 << 10


def chunks_of(stored: StoredBody, body: Body) -> dict[bytes, bool]:
    """All that a node uses, each with whether it is bulk alone."""
    if isinstance(stored, list):
        return {**body.chunks(), **dict.fromkeys(stored, False)}
    return body.chunks() if body.seed is None or may_refer(stored) else {}


class FlowStore:
    """Callers hold the database's lock."""

    def __init__(self, database: Database, number: int, name: str) -> None:
        self.database = database
        self.number = number
        self.name = name
        self.graph = Graph(self._segment, self.id_of)
        self.chunks = Chunks(database, number)
        self.at_hand = cast("FlowStore", AtHand(self))
        self.stamp: object = None
        """What the database said of others' commits when the revision was last read."""
        self.forget()

    def forget(self) -> None:
        rows = self.database.rows("SELECT revision, evicted FROM flows WHERE id = ?", self.number)
        ((revision, evicted),) = rows or [(0, None)]
        self.revision: int = revision
        self.evicted = evicted is not None
        """True until all that it held when it was evicted is back."""
        self.written_here = False
        """Whether this store's own key is known to be listed among the flow's writers."""
        self.graph.forget()
        self.head_table = HeadTable(self.database, self.number, self.name)
        self.nodes = NodeTable(self.database, self.number, self.name)
        self.snapshots = SnapshotStore(self.database, self.number, self.name, revision)
        self.engine = Engine(self)
        self.next_offer: tuple[Spans, Offer] | None = None
        """What was read ahead, for whoever asks for these nodes."""
        self._ids: dict[int, bytes] = {}
        self._positions: dict[bytes, int] = {}
        self._decoded: dict[int, tuple[int, Sequence[Operation], int]] = {}  # a merge reads its nodes twice
        self._decoded_bytes = 0
        self._incomplete: dict[int, None] | None = None

    @property
    def incomplete(self) -> Collection[int]:
        """The nodes that lack records which a revoked key erased, in order. Replaying one raises."""
        if self._incomplete is None:
            sql = "SELECT position FROM incomplete WHERE flow = ? ORDER BY position"
            self._incomplete = {position: None for (position,) in self.database.rows(sql, self.number)}
        return self._incomplete

    def lacks_records(self, position: int) -> Incomplete:
        return Incomplete(
            f"node {self.id_of(position).hex()[:12]} of flow {self.name!r} lacks records that a revoked key erased. "
            "Sync brings them back from whoever has them. If nobody does, give them up with "
            "`flowstate erase --missing` on the aggregator",
            self.chunks.needed(),
        )

    def revise(self) -> None:
        """In the caller's transaction: past states may read differently from now on, in every process."""
        self.database.run("UPDATE flows SET revision = revision + 1 WHERE id = ?", self.number)
        self.snapshots.delete_all()
        self.forget()

    def heads(self, branch: str) -> Heads:
        return self.head_table.of(branch)

    def tips(self) -> dict[int, bytes]:
        """The childless nodes, whatever their branch, set aside or not: position and id."""
        return self.head_table.tips()

    def branches(self) -> list[str]:
        return sorted(set(self.head_table.admitted().values()))

    def rewound_since(self, generation: int) -> bool:
        sql = "SELECT 1 FROM segments WHERE flow = ? AND rewind > ? LIMIT 1"
        return bool(self.database.value(sql, self.number, generation))

    def id_of(self, position: int) -> bytes:
        node = self._ids.get(position)
        if node is None:
            node = self.node(position).id
            self._note_id(position, node)
        return node

    def position_of(self, node: bytes) -> int | None:
        position = self._positions.get(node)
        return position or next((at for at, found in self.search(node[:6], node[:6]) if found == node), None)

    def positions(self, nodes: Sequence[bytes]) -> Heads:
        """Of nodes that were held before the last revision."""
        self.check_here()
        positions = [self.position_of(node) for node in nodes]
        for node in (node for node, position in zip(nodes, positions, strict=True) if position is None):
            raise self.altered(node, "is missing")
        return tuple(sorted(filter(None, positions)))

    def check_here(self) -> None:
        if self.evicted:
            raise Absent(f"flow {self.name!r} was evicted from this device")

    def search(self, lowest: bytes, highest: bytes) -> list[tuple[int, bytes]]:
        """The nodes whose first six bytes lie in this range."""
        return self.nodes.search(lowest, highest)

    def add(self, run: Sequence[SealedNode], parents: Sequence[int], aside: bool = False) -> int:
        """Store a line of new, checked nodes in the caller's transaction. Returns the position of the last."""
        header, end = run[0].header, run[-1].id
        branch = ASIDE if aside else header.branch
        first = parents[0] + 1 if len(parents) == 1 and header.kind != NodeKind.REWIND else 0
        if first and aside and self.header(first - 1).branch != header.branch:
            first = 0  # a segment has one branch
        if not first or not self.head_table.advance(first - 1, first + len(run) - 1, end, branch):
            first = self._start_segment(header, parents)
            self.head_table.start_line(first + len(run) - 1, end, branch, self._retired(branch, parents), parents)
        self.nodes.insert(first, run)
        self._note_id(first + len(run) - 1, end)
        return first + len(run) - 1

    def _start_segment(self, header: Header, parents: Sequence[int]) -> int:
        number = self.database.next_number("segments")
        segment = self.shape(number << 32 | header.generation, header, parents)
        rewind = 0 if segment.target is None else header.generation
        shape = pack(segment)
        stored = shape + self.database.vault.tag(b"segment %d" % number, shape)
        self.database.run("INSERT INTO segments VALUES (?, ?, ?, ?)", number, self.number, rewind, stored)
        return segment.start

    def shape(self, start: int, header: Header, parents: Sequence[int]) -> Segment:
        """The segment that a node starts, given its parents' positions in the header's order."""
        target = [parent for n, parent in enumerate(parents) if header.target >> n & 1]
        return self.graph.new_segment(start, list(parents), target if header.kind == NodeKind.REWIND else None)

    def _retired(self, branch: str, parents: Sequence[int]) -> list[int]:
        retired = self.head_table.among(branch, parents)
        # Only through another branch can a head be an ancestor without being a parent.
        if len(retired) < len(parents) and any(self.header(parent).branch != branch for parent in parents):
            return [head for head in self.heads(branch) if self.graph.includes(parents, [head])]
        return retired

    def node(self, position: int) -> SealedNode:
        return next(self.sealed(position, position))[1]

    def header(self, position: int) -> Header:
        return self.node(position).header

    def headers(self, first: int, last: int) -> Iterator[tuple[int, bytes, Header]]:
        return ((position, node.id, node.header) for position, node in self.sealed(first, last))

    def sealed(self, first: int, last: int) -> Iterator[tuple[int, SealedNode]]:
        """The nodes of a span, each checked against its tag."""
        return self.nodes.read(first, last)

    def body(self, node: SealedNode, by_tag: bool = False) -> tuple[Body, int]:
        """A node's records, checked against its header, and their size. `by_tag` trusts an inline body's tag."""
        try:
            data = node.body if isinstance(node.body, bytes) else self.chunks.join(node.body)
            body = Body.decode(data, node.header.version)
            if (by_tag and data is node.body) or body.digest() == node.header.records:
                return body, len(data)
        except (PeerError, Corrupted, TypeError):
            pass
        raise self.altered(node.id)

    def readable(self, node: SealedNode) -> tuple[Body, int]:
        if node.header.version > NODES.newest:
            NODES.check(node.header.version, f"node {node.id.hex()[:12]} of {self.name!r}")
        return self.body(node, by_tag=True)

    def operations(self, first: int, last: int) -> Iterator[tuple[int, Sequence[Operation], int]]:
        while first <= last and (known := self._decoded.get(first)):
            yield known
            first += 1
        incomplete = self.incomplete
        for position, node in self.sealed(first, last):
            if position in incomplete:
                raise self.lacks_records(position)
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
        data = self._joined(read_reference(stored))
        try:
            values.decode_checked(data)
        except PeerError:
            return None
        return data

    def large(self, stored: bytes, unreadable: Any) -> Any:
        """The value that a reference stands for. A large array takes no more memory than its own."""
        reference = read_reference(stored)
        parts = self.chunks.contents(reference.chunks)
        found = layout(bytes(next(parts)), reference.size) if reference.is_bulk else None
        if found is None:
            try:
                return values.decode_checked(self._joined(reference))
            except PeerError:
                return unreadable
        numpy = load("numpy")
        array = numpy.empty(*found)
        space, filled = array.reshape(-1).view("u1").data, 0
        for part in parts:
            if filled + len(part) > len(space):
                return unreadable
            space[filled : filled + len(part)] = part
            filled += len(part)
        return array if filled == len(space) else unreadable

    def _joined(self, reference: Reference) -> bytes:
        """Empty if the chunks are not what the reference says."""
        data = self.chunks.join(reference.chunks)
        return data if len(data) == reference.size and holds_list(data) == reference.is_list else b""

    def altered(self, node: bytes, how: str = "was altered") -> Corrupted:
        return self.nodes.altered(node, how)

    def _segment(self, number: int) -> Segment:
        stored = self.database.value("SELECT shape FROM segments WHERE id = ? AND flow = ?", number, self.number)
        shape = stored[:-TAG_BYTES] if type(stored) is bytes else b""
        if stored != shape + self.database.vault.tag(b"segment %d" % number, shape):
            raise Corrupted(f"the graph index of flow {self.name!r} was altered")
        return Segment(*unpack(shape, "a segment"))

    def _note_id(self, position: int, node: bytes) -> None:
        if len(self._ids) >= _CACHED_IDS:
            self._ids, self._positions = {}, {}
        self._ids[position], self._positions[node] = node, position
