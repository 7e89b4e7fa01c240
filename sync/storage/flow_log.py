"""One flow's log: its nodes, heads and chunks. It knows nothing of the states that they add up to.

Nodes are added parents first, and go only by being trimmed: the log then starts from a base, and whatever needs a
trimmed node raises `Trimmed`. A node without a signature is always followed, in its own segment, by the run
that covers it. What is cached stays true until the flow's revision changes: by an erasure, by nodes being set aside,
by the flow's eviction, or by a node's becoming incomplete or whole again.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from ...proto.combining import owns_share
from ...proto.errors import Corrupted, PeerError
from ...proto.nodes import Header, NodeKind, SealedNode, node_id
from ...proto.packing import pack, unpack
from ...proto.records import Body, may_refer
from ...proto.versions import NODES
from ..graph.ancestry import GENERATION, Graph, Heads, Segment, Spans
from .chunks import Absent, Chunks, Incomplete, Trimmed
from .database import Database
from .heads import ASIDE, HeadTable
from .held_base import HeldBase, load_base
from .nodes import NodeTable, StoredBody
from .vault import TAG_BYTES

NODE_ID = re.compile(r"[0-9a-f]{6,64}")
_CACHED_IDS = 4096
_MERGES_PER_SEGMENT = 8
"""After this many merges, lines go on in new segments. By position, a new node then lies above the old merges, and a
walk need not go through those to learn that they have not seen it."""


def chunks_of(stored: StoredBody, body: Body) -> dict[bytes, bool]:
    """All that a node uses, each with whether it is bulk alone."""
    if isinstance(stored, list):
        return {**body.chunks(), **dict.fromkeys(stored, False)}
    return body.chunks() if body.seed is None or may_refer(stored) else {}


class FlowLog:
    """Callers hold the database's lock. `OpenFlow` adds the states."""

    fleet: Callable[[], bytes | None] = bytes
    """Gives the fleet's key, which a device learns when it joins."""

    def __init__(self, database: Database, number: int, name: str) -> None:
        self.database = database
        self.number = number
        self.name = name
        self.graph = Graph(self._segment, self.id_of, lambda: base.lasts if (base := self.base) else {})
        self.chunks = Chunks(database, number)
        self.stamp: object = None
        """What the database said of others' commits when the revision was last read."""
        self.before_read: Callable[[], None] | None = None
        """While a writer holds new nodes back, to store them together: what makes it store them now."""
        self.forget()

    def forget(self) -> None:
        rows = self.database.rows("SELECT revision, evicted, trims FROM flows WHERE id = ?", self.number)
        ((revision, evicted, trims),) = rows or [(0, None, 0)]
        self.revision: int = revision
        self.trims: int = trims
        """It changes with the base, and is 0 without one."""
        self._base: HeldBase | None = None
        self.evicted = evicted is not None
        """True until all that it held when it was evicted is back."""
        self.written_here = False
        """Whether this store's own key is known to be listed among the flow's writers."""
        self.graph.forget()
        self.head_table = HeadTable(self.database, self.number, self.name)
        self.nodes = NodeTable(self.database, self.number, self.name)
        self._ids: dict[int, bytes] = {}
        self._positions: dict[bytes, int] = {}
        self._most_ids = _CACHED_IDS
        self._merges = self._lowest_open = 0
        self._incomplete: dict[int, None] | None = None

    @property
    def base(self) -> HeldBase | None:
        """None if the log starts at the root."""
        if self.trims and self._base is None:
            self._base = load_base(self.database, self.number, self.name)
        return self._base

    def is_trimmed(self, position: int) -> bool:
        if (base := self.base) is None:
            return False
        if position >> 32 in base.lasts:
            return position <= base.lasts[position >> 32]
        try:
            return not self.graph.segment(position >> 32)
        except Trimmed:
            return True

    def held(self, spans: Spans) -> Spans:
        """Less the trimmed nodes."""
        if (base := self.base) is None:
            return spans
        left = ((number, max(first, base.lasts.get(number, 0) + 1), last) for number, (first, last) in spans.items())
        return {number: (first, last) for number, first, last in left if first <= last}

    def trimmed(self) -> Trimmed:
        return Trimmed(f"that needs a part of the history of flow {self.name!r} that is not kept here")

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

    def heads(self, branch: str) -> Heads:
        heads = self.head_table.of(branch)
        self._most_ids = max(_CACHED_IDS, 2 * len(heads))  # a state's id names each head, and its merge orders them
        return heads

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
            named = self.base.named.get(position) if self.base else None
            node = node_id(named.header) if named else self.node(position).id
            self.note_id(position, node)
        return node

    def position_of(self, node: bytes) -> int | None:
        position = self._positions.get(node)
        return position or next((at for at, found in self.search(node[:6], node[:6]) if found == node), None)

    def positions(self, nodes: Sequence[bytes]) -> Heads:
        """Of nodes that were held before the last revision."""
        self.check_here()
        positions = [self.position_of(node) for node in nodes]
        for node in (node for node, position in zip(nodes, positions, strict=True) if position is None):
            raise self.trimmed() if self.trims else self.altered(node, "is missing")
        return tuple(sorted(filter(None, positions)))

    def check_here(self) -> None:
        if self.evicted:
            raise Absent(f"flow {self.name!r} was evicted from this device")
        if self.trims and self.base and not self.base.states:
            raise Trimmed(f"a revocation reaches into the trimmed history of flow {self.name!r}")

    def search(self, lowest: bytes, highest: bytes) -> list[tuple[int, bytes]]:
        """The nodes whose first six bytes lie in this range."""
        if self.before_read:
            self.before_read()
        found = self.nodes.search(lowest, highest)
        if base := self.base:  # the rows of trimmed nodes may not be swept yet
            return [one for one in found if not self.is_trimmed(one[0])] + base.search(lowest, highest)
        return found

    def starting_with(self, digits: str) -> list[int]:
        """The nodes whose ids start with these hexadecimal digits. None for any other text."""
        if not NODE_ID.fullmatch(digits):
            return []
        if len(digits) == 64:
            return list(filter(None, [self.position_of(bytes.fromhex(digits))]))
        bounds = (bytes.fromhex(digits.ljust(12, digit)[:12]) for digit in "0f")
        return [at for at, node in self.search(*bounds) if node.hex().startswith(digits)]

    def check_new(self, node: bytes, parents: Sequence[int]) -> None:
        """For a node whose id is not known here. Raises Trimmed if it may be a trimmed one that comes again."""
        is_low = parents and (base := self.base) and base.open.isdisjoint(parents) and node not in base.above
        if is_low and all(map(self.is_trimmed, parents)):
            raise self.trimmed()

    def add(self, run: Sequence[SealedNode], parents: Sequence[int], aside: bool = False) -> int:
        """Store a line of new, checked nodes in the caller's transaction. Returns the position of the last."""
        header, end = run[0].header, run[-1].id
        branch = ASIDE if aside else header.branch
        first = parents[0] + 1 if len(parents) == 1 and header.kind != NodeKind.REWIND else 0
        if first and aside and self.header(first - 1).branch != header.branch:
            first = 0  # a segment has one branch
        if first <= self._lowest_open or not self.head_table.advance(first - 1, first + len(run) - 1, end, branch):
            first = self._start_segment(header, parents)
            self.head_table.start_line(first + len(run) - 1, end, branch, self._retired(branch, parents), parents)
        self.nodes.insert(first, run)
        self.note_id(first + len(run) - 1, end)
        return first + len(run) - 1

    def _start_segment(self, header: Header, parents: Sequence[int]) -> int:
        number = self.database.next_number("segments")
        segment = self.shape(number << 32 | header.generation, header, parents)
        self.file_segment(segment, is_new=True)
        if len(parents) > 1:
            self._merges += 1
            if not self._merges % _MERGES_PER_SEGMENT:
                self._lowest_open = segment.start
        return segment.start

    def file_segment(self, segment: Segment, is_new: bool = False) -> None:
        number, shape = segment.start >> 32, pack(segment)
        rewind = 0 if segment.target is None else segment.start & GENERATION
        stored = shape + self.database.vault.tag(b"segment %d" % number, shape)
        if not is_new:
            self.database.run("DELETE FROM segments WHERE flow = ? AND id = ?", self.number, number)
        self.database.run("INSERT INTO segments VALUES (?, ?, ?, ?)", number, self.number, rewind, stored)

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
        named = self.base.named.get(position) if self.base else None
        return Header.decode(named.header) if named else self.node(position).header

    def headers(self, first: int, last: int) -> Iterator[tuple[int, bytes, Header]]:
        return ((position, node.id, node.header) for position, node in self.sealed(first, last))

    def sealed(self, first: int, last: int) -> Iterator[tuple[int, SealedNode]]:
        """The nodes of a span, each checked against its tag."""
        if self.before_read:
            self.before_read()
        if self.trims and first <= last and self.is_trimmed(first):
            raise self.trimmed()
        return self.nodes.read(first, last)

    def body(self, node: SealedNode, by_tag: bool = False) -> tuple[Body, int]:
        """A node's records, checked against its header, and their size. `by_tag` trusts an inline body's tag."""
        try:
            data = node.body if isinstance(node.body, bytes) else self.chunks.join(node.body)
            body = self.decode_body(node.header, data)
            if (by_tag and data is node.body) or body.digest() == node.header.records:
                return body, len(data)
        except (PeerError, Corrupted, TypeError):
            pass
        raise self.altered(node.id)

    def decode_body(self, header: Header, data: bytes) -> Body:
        body = Body.decode(data, header.version, header.kind == NodeKind.ERASE)
        return body if header.version == 1 else body._replace(owns=partial(owns_share, header.author, self.fleet))

    def readable(self, node: SealedNode) -> tuple[Body, int]:
        if node.header.version > NODES.newest:
            NODES.check(node.header.version, f"node {node.id.hex()[:12]} of {self.name!r}")
        return self.body(node, by_tag=True)

    def altered(self, node: bytes, how: str = "was altered") -> Corrupted:
        return self.nodes.altered(node, how)

    def _segment(self, number: int) -> Segment:
        stored = self.database.value("SELECT shape FROM segments WHERE id = ? AND flow = ?", number, self.number)
        if stored is None and self.trims:
            raise self.trimmed()
        shape = stored[:-TAG_BYTES] if type(stored) is bytes else b""
        if stored != shape + self.database.vault.tag(b"segment %d" % number, shape):
            raise Corrupted(f"the graph index of flow {self.name!r} was altered")
        return Segment(*unpack(shape, "a segment"))

    def note_id(self, position: int, node: bytes) -> None:
        if len(self._ids) >= self._most_ids:
            self._ids, self._positions = {}, {}
        self._ids[position], self._positions[node] = node, position
