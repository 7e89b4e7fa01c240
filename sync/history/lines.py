"""From a parcel's runs back to nodes: every id is recomputed, and every signature checked. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ...proto.errors import MalformedMessage
from ...proto.identity import check_signature
from ...proto.limits import MAX_BODY_BYTES
from ...proto.nodes import NODE, Header, SealedNode, node_id
from ...proto.packing import pack
from ...proto.parcels import Run, continues, wrap
from ...proto.records import Body, plain_digest
from ..storage.flow_log import chunks_of
from ..storage.nodes import PACK_BYTES, PACK_NODES


@dataclass
class Line:
    """One run, or several that continue each other and need no chunk. It is stored in one step."""

    nodes: list[SealedNode] = field(default_factory=list)
    ends: list[bytes] = field(default_factory=list)
    """The id of each run's last node."""
    unusual: dict[bytes, tuple[Body, dict[bytes, bool]]] = field(default_factory=dict)
    """By id, the body and chunks of each node that has chunks or is partly erased."""
    size_bytes: int = 0

    @classmethod
    def of(cls, flow: str, run: Run, join: Callable[[list[bytes]], bytes]) -> Line:
        """`join` gives the content of a body's chunks. Raises PeerError."""
        line, checked = cls(), set()
        branch, author, parents, generation, _, steps = run
        time_ms, last = 0, generation + len(steps) - 1
        for version, elapsed_ms, kind, target, flags, origin, stored in steps:
            data = stored if isinstance(stored, bytes) else join(stored)
            digest, body = plain_digest(data) if data is stored else None, None
            if digest is None:
                body = Body.decode(data)
                if body.seed is not None and len(data) > MAX_BODY_BYTES:
                    raise MalformedMessage("a node is too large")
                digest = body.digest()
            time_ms = wrap(time_ms + elapsed_ms)
            header = Header(
                version, flow, branch, parents, generation, author, time_ms, kind, target, flags, origin, digest
            )
            # Between the first and the last, only these fields can make a header impossible.
            if (varying := (version, kind, target, flags, origin)) not in checked or generation == last:
                header.check()
                checked.add(varying)
            node = node_id(pack(header))
            line.nodes.append(SealedNode(node, header, stored, run.signature if generation == last else None))
            line.size_bytes += len(data)
            if body is not None and ((chunks := chunks_of(stored, body)) or body.seed is None):
                line.unusual[node] = body, chunks
            parents, generation = [node], generation + 1
        line.ends = parents
        check_signature(author, run.signature, NODE, parents[0], f"node {parents[0].hex()[:12]}")
        return line

    def is_continued_by(self, other: Line) -> bool:
        last, first = self.nodes[-1], other.nodes[0]
        return (
            not (self.unusual or other.unusual)
            and len(self.nodes) + len(other.nodes) <= PACK_NODES
            and self.size_bytes + other.size_bytes <= PACK_BYTES
            and continues(last, first)
            and first.header.generation == last.header.generation + 1
        )


def joined(lines: Iterable[Line]) -> Iterator[Line]:
    """The same nodes in as few lines as can be."""
    current = None
    for line in lines:
        if current is not None and current.is_continued_by(line):
            size_bytes = current.size_bytes + line.size_bytes
            current = Line(current.nodes + line.nodes, current.ends + line.ends, {}, size_bytes)
        else:
            if current is not None:
                yield current
            current = line
    if current is not None:
        yield current
