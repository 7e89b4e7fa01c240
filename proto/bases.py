"""A base: where a shortened history starts. It holds the states at a cut, and what later merges need of the past.

A node's position is the number of its line and its generation in one integer. The numbers are the maker's own, rise
from parents to children, and mean nothing outside the base.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .errors import LimitExceeded, MalformedMessage
from .identity import SIGNATURE_BYTES, Signer, check_signature
from .limits import MAX_BASE_BYTES, MAX_GENERATION
from .nodes import Header
from .packing import array_of, compress, decompress, fields, pack, unpack
from .versions import BASES

BASE = b"flowstate base\x00"
_WHAT = "a base"
_GENERATION = (1 << 32) - 1
_HEADER = int, str, str, list, int, bytes, int, int, int, int, int, bytes


class BaseLine(NamedTuple):
    """Trimmed nodes of which each is the only parent of the next. Most lines between the kept ones are left out."""

    start: int
    last: int
    parents: list[int]
    """Positions whose ancestors, among the kept lines, are those of the first node."""
    anchor: int
    """The nearest such position above it in the tree of list order, or 0."""


class NamedNode(NamedTuple):
    """A trimmed node whose id, author or time may still be asked for."""

    position: int
    header: bytes
    edits: list[bytes]
    """The encoded path and then the value of each of its live edits."""
    note: bytes
    """Its last record, if that is short metadata."""


class BaseState(NamedTuple):
    heads: list[int]
    document: bytes
    pages: list[bytes]


class Applied(NamedTuple):
    """A warrant that was carried out on the base's states."""

    chunk: bytes
    signer: bytes
    waiting: list[bytes]
    """Those of its nodes that are not trimmed, and so may still come whole."""


class Base(NamedTuple):
    lines: list[BaseLine]
    named: list[NamedNode]
    above: list[tuple[int, bytes]]
    """The position and id of the untrimmed nodes that a state refers to, or that have a trimmed parent."""
    open: list[int]
    """Trimmed nodes whose trimmed children are all named, so that any other child is new."""
    states: list[BaseState]
    """Empty once a revocation has made the base void."""
    chunks: list[tuple[bytes, bool]]
    """Each with whether it is bulk alone."""
    warrants: list[Applied]
    revoked: list[bytes]
    """The writers that were revoked when it was made. Every trimmed node was admitted all the same."""
    writers: list[bytes]

    @classmethod
    def of(cls, item: Any) -> Base:
        """Checks types, but not what the positions refer to."""
        parts = fields(item, _WHAT, *[list] * len(cls._fields))
        lines, named, above, opened, states, chunks, warrants, revoked, writers = parts
        base = cls(
            [BaseLine(*fields(one, _WHAT, int, int, list, int)) for one in lines],
            [NamedNode(*fields(one, _WHAT, int, bytes, list, bytes)) for one in named],
            [(at, node) for at, node in (fields(one, _WHAT, int, bytes) for one in above)],
            _all(opened, int),
            [BaseState(*fields(one, _WHAT, list, bytes, list)) for one in states],
            [(chunk, bulk) for chunk, bulk in (fields(one, _WHAT, bytes, bool) for one in chunks)],
            [Applied(*fields(one, _WHAT, bytes, bytes, list)) for one in warrants],
            _all(revoked, bytes, 32),
            _all(writers, bytes, 32),
        )
        _all([at for line in base.lines for at in line.parents] + [at for one in base.states for at in one.heads], int)
        _all(
            [edit for one in base.named for edit in one.edits] + [page for *_, of in base.states for page in of], bytes
        )
        ids = [node for one in base.warrants for node in (one.chunk, one.signer, *one.waiting)]
        _all([*ids, *(node for _, node in base.above), *(chunk for chunk, _ in base.chunks)], bytes, 32)
        return base

    def seal(self, fleet: Signer, flow: str, certificates: list[bytes]) -> bytes:
        data = pack([BASES.newest, flow, certificates, self])
        if len(data) > MAX_BASE_BYTES:
            raise LimitExceeded(f"the base of flow {flow!r} takes {len(data)} bytes, over {MAX_BASE_BYTES}")
        return (small := compress(data)) + fleet.sign(BASE, small)


def read_base(fleet: bytes, flow: str, sealed: bytes) -> tuple[Base, list[bytes]]:
    """A base that the fleet key signed for this flow, and its writers' certificates. Raises PeerError."""
    data = sealed[:-SIGNATURE_BYTES]
    check_signature(fleet, sealed[-SIGNATURE_BYTES:], BASE, data, _WHAT)
    item = unpack(decompress(data, MAX_BASE_BYTES, _WHAT), _WHAT)
    version, name, certificates, content = fields(item, _WHAT, int, str, list, list)
    BASES.check(version, _WHAT, MalformedMessage)
    if name != flow:
        raise MalformedMessage("a base is another flow's")
    base = Base.of(content)
    _check(base, flow)
    return base, _all(certificates, bytes)


def _all(item: Any, kind: type, size: int | None = None) -> list[Any]:
    return array_of(item, _WHAT, kind, MAX_BASE_BYTES, size)


def _check(base: Base, flow: str) -> None:
    lines: dict[int, BaseLine] = {}

    def is_trimmed(position: int) -> bool:
        return (line := lines.get(position >> 32)) is not None and line.start <= position <= line.last

    before = 0
    for line in base.lines:
        start, last, parents, anchor = line
        is_placed = before < start >> 32 == last >> 32 and 0 < start & _GENERATION <= last & _GENERATION
        earlier = [*parents, anchor] if anchor or parents else []
        if not (is_placed and all(is_trimmed(at) and at & _GENERATION < start & _GENERATION for at in earlier)):
            raise MalformedMessage("a base has a line that is out of place")
        lines[before := start >> 32] = line
    for position, data, edits, _ in base.named:
        header = Header(*fields(unpack(data, _WHAT), _WHAT, *_HEADER))
        header.check()
        is_placed = is_trimmed(position) and header.generation == position & _GENERATION <= MAX_GENERATION
        if not is_placed or header.flow != flow or header.encode() != data or len(edits) % 2:
            raise MalformedMessage("a base names a node that is out of place")
    ends = {at for line in base.lines for at in line[:2]}
    if not (base.lines and base.states and ends.union(base.open) <= {one.position for one in base.named}):
        raise MalformedMessage("a base is empty, or lacks the header of a node that it needs")
