"""Carrying out warrants: taking parts out of stored nodes, and out of those that arrive later.

Everything here runs in the caller's transaction.
"""

from __future__ import annotations

from contextlib import suppress

from ...proto.errors import ForgedMessage, PeerError
from ...proto.limits import INLINE_ERASED_BODY_BYTES
from ...proto.nodes import NodeKind, SealedNode
from ...proto.records import Body, Kind, read_reference, split
from ...proto.versions import NODES
from ...proto.warrants import Warrant, read_warrant
from ..storage.flow_log import FlowStore, chunks_of
from ..storage.nodes import StoredBody
from ..storage.store import Store

_CACHED_WARRANTS = 64
_NODES_AT_ONCE = 256


class Eraser:
    """For one flow and one transaction, which `finish` ends."""

    def __init__(self, store: Store, flow: FlowStore) -> None:
        self._store, self._flow, self._database = store, flow, store.database
        self._warrants: dict[bytes, Warrant] = {}
        self._honoured = self._struck_any = False

    def check(self, node: SealedNode, body: Body) -> None:
        """Raise PeerError unless the body's warrants allow all that it leaves out."""
        allowed = [self._parts(chunk, node, body) for chunk in body.warrants]
        if not body.warrants or body.erased().difference(*allowed):
            raise ForgedMessage(f"node {node.id.hex()[:12]} has records left out that no warrant erases")

    def expects_any(self) -> bool:
        return bool(self._database.value("SELECT 1 FROM erasures WHERE flow = ? LIMIT 1", self._flow.number))

    def on_arrival(self, node: SealedNode, body: Body) -> Body:
        """A new node's body, less what was erased before it came."""
        sql = "SELECT warrant FROM erasures WHERE flow = ? AND node = ? ORDER BY warrant"
        for (chunk,) in self._database.rows(sql, self._flow.number, node.id):
            body = self._struck(chunk, node, body)
        return body

    def arrived(self, node: SealedNode) -> None:
        self._database.run("DELETE FROM erasures WHERE flow = ? AND node = ?", self._flow.number, node.id)

    def stored(self, before: StoredBody, body: Body) -> StoredBody:
        """An erased body stays inline only if that cannot make its run outgrow a message."""
        data = body.encode()
        if len(data) <= max(INLINE_ERASED_BODY_BYTES, len(before) if isinstance(before, bytes) else 0):
            return data
        return self._flow.chunks.add(split(data))

    def honour(self, position: int) -> None:
        """Carry out the erase node at `position`. A revoked key's waits until the operator readmits it."""
        flow, node = self._flow, self._flow.node(position)
        if node.header.version > NODES.newest:
            return
        if not self._store.trust.covers(flow, position, node.header.author):
            sql = "INSERT INTO deferred_erasures VALUES (?, ?) ON CONFLICT DO NOTHING"
            self._database.run(sql, flow.number, position)
            return
        self._database.run("DELETE FROM deferred_erasures WHERE flow = ? AND position = ?", flow.number, position)
        self._honoured = True
        for kind, _, value in flow.body(node)[0].operations()[0]:
            if kind is Kind.ERASE and value:
                chunk, warrant = read_reference(value).chunks[0], None
                with suppress(PeerError):  # nonsense, which every replica skips alike
                    warrant = self._warrant(chunk)
                if warrant and warrant.key == node.header.author:
                    self._carry_out(chunk, list(warrant.bounds))

    def honour_deferred(self) -> None:
        sql = "SELECT position FROM deferred_erasures WHERE flow = ? ORDER BY position"
        for (position,) in self._database.rows(sql, self._flow.number):
            self.honour(position)

    def finish(self) -> None:
        if self._honoured:
            if self._flow.chunks.drop_unused() or self._struck_any:
                self._store.erased()
            self._flow.revise()
            self._store.on_revised()

    def _carry_out(self, chunk: bytes, targets: list[bytes]) -> None:
        flow, positions = self._flow, []
        for target in targets:
            if position := flow.position_of(target):
                positions.append(position)
            else:
                sql = "INSERT INTO erasures VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
                self._database.run(sql, flow.number, target, chunk)
        positions.sort()
        for start in range(0, len(positions), _NODES_AT_ONCE):
            bodies = {}
            for position in positions[start : start + _NODES_AT_ONCE]:
                node = flow.node(position)
                body = flow.body(node)[0]
                if (left := self._struck(chunk, node, body)) is not body:
                    bodies[position] = self.stored(node.body, left)
                    flow.chunks.use(chunks_of(bodies[position], left), acknowledged=True)
                    flow.chunks.release(chunks_of(node.body, body))
                    self._struck_any = True
            flow.nodes.rewrite(bodies)

    def _struck(self, chunk: bytes, node: SealedNode, body: Body) -> Body:
        parts = self._parts(chunk, node, body)
        return body if parts <= body.erased() else body.without(parts, chunk)

    def _parts(self, chunk: bytes, node: SealedNode, body: Body) -> set[int]:
        if node.header.kind == NodeKind.ERASE:
            return set()
        return self._warrant(chunk).parts(node.id, node.header.author, len(body.parts))

    def _warrant(self, chunk: bytes) -> Warrant:
        if chunk not in self._warrants:
            if len(self._warrants) >= _CACHED_WARRANTS:
                self._warrants.clear()
            sealed = bytes(self._flow.chunks.content(chunk))
            self._warrants[chunk] = read_warrant(sealed, self._store.fleet, self._flow.name)
        return self._warrants[chunk]


def apply_revocations(store: Store) -> list[str]:
    """After the fleet's flow has grown. Returns the flows whose heads changed."""
    store.trust.reload()
    sql = "SELECT name FROM writers JOIN flows ON flows.id = flow WHERE key = ?"
    names = {name for key in store.trust.settle() for (name,) in store.database.rows(sql, key)}
    changed = []
    for flow in map(store.ensure, sorted(names)):
        before = flow.head_table.admitted()
        if store.trust.reconsider(flow, before):
            flow.revise()
            store.on_revised()
        eraser = Eraser(store, flow)
        eraser.honour_deferred()
        eraser.finish()
        if flow.head_table.admitted() != before:
            changed.append(flow.name)
    return changed
