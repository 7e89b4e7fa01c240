"""The warrants that a flow's nodes were shortened by, and which of them are in force.

A warrant is in force unless its signer is revoked. Then it takes an erase node that the aggregator knew or readmitted.
"""

from __future__ import annotations

from functools import lru_cache, partial

from ....proto.nodes import NodeKind, SealedNode
from ....proto.records import Body, Kind
from ....proto.warrants import Warrant, read_warrant
from ..host import Host
from ..open_flow import OpenFlow

_CACHED = 64


class Warrants:
    """For one flow and one transaction. A warrant goes by the id of its chunk."""

    def __init__(self, host: Host, flow: OpenFlow) -> None:
        self._host, self._flow, self._database = host, flow, host.database
        self.get = lru_cache(_CACHED)(partial(_read, host, flow))
        """Raises PeerError unless it is genuine."""

    def parts(self, chunk: bytes, node: SealedNode, body: Body) -> set[int]:
        """Those that it erases from this node."""
        if node.header.kind == NodeKind.ERASE:
            return set()
        parts = self.get(chunk).parts(node.id, node.header.author, len(body.parts))
        return parts - {0, 1} if parts & {0, 1} and self._starts_with_lease(node, body) else parts

    def _starts_with_lease(self, node: SealedNode, body: Body) -> bool:
        """Without that record a path could have two holders, or a stale write would count. It holds no user's text."""
        first = body._replace(parts=body.parts[:2]).operations()[0]
        kinds = (Kind.LEASE, Kind.CLAIM) if node.header.author == self._host.fleet else (Kind.LEASE,)
        return any(one.kind in kinds and one.value for one in first)

    def note(self, chunk: bytes, erase_node: int = 0) -> None:
        """List it under its signer, with the position of the erase node by which it was carried out, if any."""
        sql = "INSERT INTO warrants VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
        self._database.run(sql, self._flow.number, chunk, erase_node, self.get(chunk).key)

    def in_force(self, chunk: bytes) -> bool:
        sql = "SELECT 1 FROM warrants WHERE flow = ? AND id = ? AND erase_node != 0 LIMIT 1"
        revoked = self.get(chunk).key in self._host.trust.revoked
        applied = (base := self._flow.base) is not None and chunk in base.warrants
        return not revoked or applied or bool(self._database.value(sql, self._flow.number, chunk))

    def missing(self, node: SealedNode, body: Body) -> set[int]:
        """The parts that the body lacks, and that no warrant in force erases."""
        return body.erased().difference(*(self.parts(one, node, body) for one in body.warrants if self.in_force(one)))


def _read(host: Host, flow: OpenFlow, chunk: bytes) -> Warrant:
    return read_warrant(bytes(flow.chunks.content(chunk)), host.fleet, flow.name)
