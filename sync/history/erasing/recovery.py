"""Getting back the records that a key erased before this replica heard that it was revoked.

A node that lacks such records is incomplete, and no state that needs it can be read. Its body is wanted like a bulk
chunk, under the node's id, so the exchange of chunks brings it from whoever has it, either way or in a bundle.
A body that has come waits in the table `incomplete` until its own chunks are here too.

Whatever changes something runs in the caller's transaction.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ....proto.errors import PeerError
from ....proto.limits import INLINE_ERASED_BODY_BYTES, MAX_BODY_BYTES
from ....proto.nodes import SealedNode
from ....proto.parcels import Piece
from ....proto.records import Body, split
from ...storage.chunks import Held
from ...storage.flow_log import chunks_of
from ...storage.nodes import StoredBody
from ..host import Host
from ..open_flow import OpenFlow
from .warrants import Warrants


def can_supply(flow: OpenFlow, wanted: bytes) -> bool:
    """`wanted` is the id of a chunk, or of a node whose body somebody lacks records of."""
    return flow.chunks.has(wanted) or _whole_node(flow, wanted) is not None


def supply(flow: OpenFlow, wanted: bytes) -> bytes | None:
    if flow.chunks.has(wanted):
        return flow.chunks.get(wanted)
    position = _whole_node(flow, wanted)
    return None if position is None else flow.body(flow.node(position))[0].encode()


def _whole_node(flow: OpenFlow, node: bytes) -> int | None:
    position = flow.position_of(node)
    return None if position is None or position in flow.incomplete or flow.is_trimmed(position) else position


def store_body(flow: OpenFlow, before: StoredBody, body: Body) -> StoredBody:
    """A changed body stays inline only if that cannot make its run outgrow a message."""
    data = body.encode()
    if len(data) <= max(INLINE_ERASED_BODY_BYTES, len(before) if isinstance(before, bytes) else 0):
        return data
    return flow.chunks.add(split(data))


def missing_parts(host: Host, flow: OpenFlow, positions: Iterable[int]) -> Iterator[tuple[int, set[int]]]:
    """What each of these incomplete nodes lacks."""
    warrants = Warrants(host, flow)
    for position in positions:
        node = flow.node(position)
        yield position, warrants.missing(node, flow.body(node)[0])


def take_pieces(host: Host, flow: OpenFlow, sender: bytes, pieces: Iterable[Piece], state: Held) -> bool:
    """Store the pieces of bulk chunks and of wanted bodies. Returns whether any of those is now whole."""
    recovery, whole = Recovery(host, flow), False
    for piece in pieces:
        if not flow.incomplete or not flow.chunks.is_needed(piece.chunk):
            whole |= flow.chunks.receive(sender, piece, state) is None
        elif (position := flow.position_of(piece.chunk)) is None:
            whole |= flow.chunks.receive(sender, piece, Held.PINNED) is None
        elif type(data := flow.chunks.assemble(sender, piece)) is bytes:
            whole |= recovery.take_body(position, data, in_pieces=piece.offset > 0)
    if recovery.restore_ready():
        flow.revise()
        host.listener.revised()
    return whole


class Recovery:
    """For one flow and one transaction. Where a method returns True, its caller must revise the flow."""

    def __init__(self, host: Host, flow: OpenFlow) -> None:
        self._host, self._flow, self._database = host, flow, host.database
        self._warrants = Warrants(host, flow)

    def review(self, nodes: Iterable[bytes]) -> bool:
        """Decide afresh which of these nodes are incomplete. Returns whether any was, or is."""
        flow, changed = self._flow, False
        for position in sorted(filter(None, map(flow.position_of, nodes))):
            node = flow.node(position)
            changed |= self._forget(position, node)  # a body that is waiting may hold what has been erased since
            if self._warrants.missing(node, flow.body(node)[0]):
                self._database.run("INSERT INTO incomplete VALUES (?, ?, NULL)", flow.number, position)
                flow.chunks.need(node.id)
                changed = True
        return changed

    def take_body(self, position: int, data: bytes, in_pieces: bool) -> bool:
        """False unless it is the node's, and has all that is missing. Then the node stays wanted."""
        flow, node = self._flow, self._flow.node(position)
        try:
            given = Body.decode(data)
            if given.digest() != node.header.records or (given.seed is not None and len(data) > MAX_BODY_BYTES):
                return False
        except PeerError:
            return False
        held = flow.body(node)[0]
        missing = self._warrants.missing(node, held)
        if in_pieces and held.erased() - missing - given.erased():
            self._host.cleanup.schedule()  # the sender has not heard of an erasure, and its pieces were on disk
        if missing & given.erased():
            return False
        if given.seed is None or missing != held.erased():
            theirs = given.without(()).parts
            given = held._replace(parts=[theirs[n] if n in missing else part for n, part in enumerate(held.parts)])
        self._forget(position, node)
        sealed = self._database.vault.seal(b"incomplete" + node.id, given.encode())
        self._database.run("INSERT INTO incomplete VALUES (?, ?, ?)", flow.number, position, sealed)
        for chunk in _essential(given):
            flow.chunks.need(chunk)
        return True

    def restore_ready(self) -> bool:
        """Put in place the bodies that have all their chunks. Returns whether there were any."""
        flow, bodies = self._flow, {}
        sql = "SELECT position FROM incomplete WHERE flow = ? AND body IS NOT NULL ORDER BY position"
        for (position,) in self._database.rows(sql, flow.number) if flow.incomplete else ():
            node = flow.node(position)
            body = self._waiting(position, node)
            if body and all(map(flow.chunks.has, _essential(body))):
                bodies[position] = store_body(flow, node.body, body)
                flow.chunks.use(chunks_of(bodies[position], body))
                flow.chunks.release(chunks_of(node.body, flow.body(node)[0]))
                self._forget(position, node)
        flow.nodes.rewrite(bodies)
        return bool(bodies)

    def _waiting(self, position: int, node: SealedNode) -> Body | None:
        sql = "SELECT body FROM incomplete WHERE flow = ? AND position = ?"
        if (sealed := self._database.value(sql, self._flow.number, position)) is None:
            return None
        if (data := self._database.vault.open(b"incomplete" + node.id, sealed)) is None:
            raise self._flow.altered(node.id)
        return Body.decode(data)

    def _forget(self, position: int, node: SealedNode) -> bool:
        flow, body = self._flow, self._waiting(position, node)
        if not self._database.run("DELETE FROM incomplete WHERE flow = ? AND position = ?", flow.number, position):
            return False
        needed = _essential(body) if body else [node.id]
        flow.chunks.release(needed)
        flow.chunks.drop_unused(needed)
        return True


def _essential(body: Body) -> list[bytes]:
    return [chunk for chunk, bulk in body.chunks().items() if not bulk]
