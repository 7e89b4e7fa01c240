"""Parcels: the nodes and pieces of chunks that one message carries for one flow.

Nodes travel in runs. Each node of a run is the only parent of the next, and all have one author and branch, so the
signature of the last covers them all. Ids, digests, and the later nodes' parents and generations are recomputed.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

from .columns import from_columns, to_columns
from .errors import MalformedMessage
from .limits import (
    CHUNK_BYTES,
    INLINE_BODY_BYTES,
    INLINE_ERASED_BODY_BYTES,
    MAX_ERASED_BODY_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_PACKED_RUNS_BYTES,
    MAX_RUN_NODES,
    MAX_WANTS,
)
from .nodes import NodeKind, SealedNode
from .packing import array_of, compress, decompress, fields, pack, unpack

_COLUMNS = b"\x02"  # follows the methods of `compress`
_MANY = MAX_MESSAGE_BYTES // 32
_REWIND = NodeKind.REWIND
_INLINE_STEP = int, int, int, int, int, int, bytes


class Step(NamedTuple):
    """What a node adds to its run."""

    version: int
    elapsed_ms: int
    """Since the node before, or since 1970 for the first, modulo 2**64."""
    kind: int
    target: int
    flags: int
    origin: int
    body: bytes | list[bytes]


class Run(NamedTuple):
    branch: str
    author: bytes
    parents: list[bytes]
    generation: int
    signature: bytes
    steps: list[Step]

    @classmethod
    def of(cls, nodes: Sequence[SealedNode]) -> Run:
        steps, before_ms = [], 0
        for _, (version, _, _, _, _, _, time_ms, kind, target, flags, origin, _), body, _ in nodes:
            steps.append(Step(version, wrap(time_ms - before_ms), kind, target, flags, origin, body))
            before_ms = time_ms
        first = nodes[0].header
        return cls(first.branch, first.author, first.parents, first.generation, nodes[-1].signature or b"", steps)


def wrap(milliseconds: int) -> int:
    if 0 <= milliseconds < 1 << 63:
        return milliseconds
    return (milliseconds + (1 << 63)) % (1 << 64) - (1 << 63)


def continues(earlier: SealedNode, later: SealedNode) -> bool:
    """Whether `later` can follow `earlier` in a run."""
    one, other = earlier.header, later.header
    same_line = one.author == other.author and one.branch == other.branch
    return same_line and other.parents == [earlier.id] and other.kind != _REWIND


def body_bytes(body: bytes | list[bytes]) -> int:
    return len(body) if isinstance(body, bytes) else 34 * len(body)


class Piece(NamedTuple):
    """Of a chunk, or of a node's body that is wanted under the node's id."""

    chunk: bytes
    size: int
    offset: int
    data: bytes


class Want(NamedTuple):
    """A chunk that the receiver lacks, and how much of it has arrived."""

    chunk: bytes
    offset: int


class Parcel(NamedTuple):
    certificates: list[bytes]
    pieces: list[Piece]
    runs: list[Run]

    @classmethod
    def empty(cls) -> Parcel:
        return cls([], [], [])

    @property
    def is_packed(self) -> bool:
        """Of one that is about to be sent. A message may have one such."""
        return not isinstance(self.runs, list)

    @classmethod
    def read(cls, item: Any) -> Parcel:
        certificates, pieces, runs = fields(item, "a parcel", list, list, (list, bytes))
        if type(runs) is bytes:
            in_columns = runs[:1] == _COLUMNS
            data = decompress(runs[in_columns:], MAX_PACKED_RUNS_BYTES, "a parcel")
            data = from_columns(data, "a parcel") if in_columns else data
            runs = array_of(unpack(data, "a parcel"), "a parcel", list, _MANY)
        array_of(certificates, "a parcel's certificates", bytes, _MANY)
        return cls(certificates, read_pieces(pieces), [_read_run(run) for run in runs])


def runs_in_columns(runs: Sequence[Run], packed: bytes | None) -> bytes | None:
    """The runs as `Parcel.read` takes them, if this form is shorter than `packed`, or than plain compression."""
    rows = [_array_header(len(runs))]
    for run in runs:
        rows += b"\x96" + pack(run[:5])[1:] + _array_header(len(run.steps)), *map(pack, run.steps)
    if (columns := to_columns(rows)) is None or len(columns) > MAX_PACKED_RUNS_BYTES:
        return None
    data = _COLUMNS + compress(columns)
    return data if len(data) < len(packed or compress(b"".join(rows))) else None


def _array_header(length: int) -> bytes:
    return pack([None] * length)[: -length or None]


def read_wants(item: Any) -> list[Want]:
    wants = [Want(*fields(want, "a want", bytes, int)) for want in array_of(item, "the wants", list, MAX_WANTS)]
    if any(len(chunk) != 32 or offset < 0 for chunk, offset in wants):
        raise MalformedMessage("a wanted chunk has an impossible id or offset")
    return wants


def read_pieces(item: Any) -> list[Piece]:
    return [_read_piece(piece) for piece in array_of(item, "the pieces", list, _MANY)]


def _read_piece(item: Any) -> Piece:
    piece = Piece(*fields(item, "a piece", bytes, int, int, bytes))
    end = piece.offset + len(piece.data)
    if len(piece.chunk) != 32 or not 0 <= piece.offset < end <= piece.size <= MAX_ERASED_BODY_BYTES:
        raise MalformedMessage("a piece lies outside its chunk")
    return piece


def _read_run(item: Any) -> Run:
    branch, author, parents, generation, signature, items = fields(item, "a run", str, bytes, list, int, bytes, list)
    array_of(items, "a run's nodes", list, MAX_RUN_NODES)
    for step in items:
        if tuple(map(type, step)) != _INLINE_STEP:
            chunks = fields(step, "a node", *_INLINE_STEP[:-1], list)[-1]
            array_of(chunks, "a body's chunks", bytes, MAX_ERASED_BODY_BYTES // CHUNK_BYTES, 32)
    steps = list(starmap(Step, items))
    sizes = [size for step in steps if (size := body_bytes(step.body)) > INLINE_ERASED_BODY_BYTES]
    if not steps or sum(sizes) > INLINE_BODY_BYTES:
        raise MalformedMessage(f"a run is empty, or its bodies take more than {INLINE_BODY_BYTES} bytes")
    if _REWIND in [step.kind for step in steps[1:]]:
        raise MalformedMessage("a rewind must start its run")
    return Run(branch, author, parents, generation, signature, steps)


def still_wanted(wants: Sequence[Want], pieces: Sequence[Piece], reported: Sequence[Want]) -> list[Want]:
    """What the receiver `reported` after `pieces` were sent, and then the earlier wants that no piece touched."""
    touched = {piece.chunk for piece in pieces} | {want.chunk for want in reported}
    return [*reported, *(want for want in wants if want.chunk not in touched)][:MAX_WANTS]
