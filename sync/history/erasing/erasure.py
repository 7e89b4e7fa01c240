"""Carrying out warrants: taking parts out of stored nodes, and out of those that arrive later.

Everything here runs in the caller's transaction.
"""

from __future__ import annotations

from contextlib import suppress

from ....proto.bases import Base
from ....proto.errors import Corrupted, ForgedMessage, PeerError
from ....proto.nodes import NodeKind, SealedNode
from ....proto.records import Body, Kind, read_reference
from ....proto.versions import NODES
from ....proto.warrants import TRIMMED_PAST
from ...document.base import references_of
from ...graph.ancestry import within
from ...storage.chunks import Trimmed
from ...storage.flow_log import chunks_of
from ...storage.held_base import save_base
from ...storage.nodes import StoredBody
from ..host import Host
from ..open_flow import OpenFlow
from ..shrinking.removal import apply_deletions
from .recovery import Recovery, store_body
from .warrants import Warrants

_NODES_AT_ONCE = 256


class Eraser:
    """For one flow and one transaction, which `finish` ends."""

    def __init__(self, host: Host, flow: OpenFlow) -> None:
        self._host, self._flow, self._database = host, flow, host.database
        self._warrants = Warrants(host, flow)
        self._noted: set[bytes] = set()
        self._to_review: set[bytes] = set()  # nodes that may have become incomplete, or ceased to be
        self._honoured = self._struck_any = False

    def check(self, node: SealedNode, body: Body) -> None:
        """For a shortened node that arrives. Raise PeerError unless its warrants allow all that it leaves out."""
        allowed = [self._warrants.parts(chunk, node, body) for chunk in body.warrants]
        if not body.warrants or body.erased().difference(*allowed):
            raise ForgedMessage(f"node {node.id.hex()[:12]} has records left out that no warrant erases")
        for chunk in body.warrants:
            if chunk not in self._noted:
                self._noted.add(chunk)
                self._warrants.note(chunk)
            if self._warrants.get(chunk).key in self._host.trust.revoked:
                self._to_review.add(node.id)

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
        return store_body(self._flow, before, body)

    def honour(self, position: int) -> None:
        """Carry out the erase node at `position`. A revoked key's waits until the operator readmits it."""
        flow, node = self._flow, self._flow.node(position)
        if node.header.version > NODES.newest:
            return
        if not self._host.trust.covers(flow, position, node.header.author):
            self._defer(position)
            return
        self._database.run("DELETE FROM deferred_erasures WHERE flow = ? AND position = ?", flow.number, position)
        self._honoured = True
        for kind, _, value in flow.body(node)[0].operations()[0]:
            if kind is Kind.ERASE and value:
                chunk, warrant = read_reference(value).chunks[0], None
                with suppress(PeerError):  # nonsense, which every replica skips alike
                    warrant = self._warrants.get(chunk)
                if warrant and warrant.key == node.header.author:
                    self._warrants.note(chunk, position)
                    self._carry_out(chunk, list(warrant.bounds))

    def honour_deferred(self) -> None:
        sql = "SELECT position FROM deferred_erasures WHERE flow = ? ORDER BY position"
        for (position,) in self._database.rows(sql, self._flow.number):
            self.honour(position)

    def withdraw_revoked(self) -> None:
        """Take back the erasures that were carried out before their keys were known to be revoked."""
        flow, trust, database = self._flow, self._host.trust, self._database
        sql = "SELECT id, erase_node, key FROM warrants WHERE flow = ? ORDER BY id, erase_node"
        rows = database.rows(sql, flow.number)
        doubted = [row for row in rows if row[2] in trust.revoked and flow.chunks.has(row[0])]
        for chunk, position, key in doubted:
            if position and not trust.covers(flow, position, key):
                self._defer(position)
                sql = "DELETE FROM warrants WHERE flow = ? AND id = ? AND erase_node = ?"
                database.run(sql, flow.number, chunk, position)
                self._warrants.note(chunk)
        for chunk, _, _ in doubted:
            if not self._warrants.in_force(chunk):
                database.run("DELETE FROM erasures WHERE flow = ? AND warrant = ?", flow.number, chunk)
                self._to_review.update(self._warrants.get(chunk).bounds)

    def list_warrants(self) -> None:
        """Once, for a flow that was stored before warrants were listed."""
        flow = self._flow
        if self._database.run("DELETE FROM unlisted_warrants WHERE flow = ?", flow.number):
            for span in flow.graph.unseen(flow.tips()).values():
                for position, node in flow.sealed(*span):
                    if node.header.kind == NodeKind.ERASE:
                        self._defer(position)  # carrying it out again lists its warrants
                    else:
                        for chunk in flow.body(node, by_tag=True)[0].warrants:
                            self._warrants.note(chunk)

    def finish(self) -> None:
        host, flow = self._host, self._flow
        recovery, was_incomplete = Recovery(host, flow), bool(flow.incomplete)
        recovered = recovery.review(self._to_review) | recovery.restore_ready()
        if self._honoured and (flow.chunks.drop_unused() or self._struck_any or was_incomplete):
            host.cleanup.schedule()
        if self._honoured:
            forget_deltas(flow)
        if self._honoured or recovered:
            flow.revise()
            flow.check_present()
            host.listener.revised()
        if flow.incomplete:
            host.listener.incomplete(flow)

    def _defer(self, position: int) -> None:
        sql = "INSERT INTO deferred_erasures VALUES (?, ?) ON CONFLICT DO NOTHING"
        self._database.run(sql, self._flow.number, position)

    def _carry_out(self, chunk: bytes, targets: list[bytes]) -> None:
        flow, positions = self._flow, []
        if base := flow.base:
            if chunk in base.warrants:
                targets = base.warrants[chunk].waiting
            else:
                _take_out_of_base(flow, [flow.position_of(target) or 0 for target in targets])
        elif TRIMMED_PAST in targets and self._warrants.get(chunk).key == self._host.fleet:
            raise flow.trimmed()
        self._to_review.update(targets if flow.incomplete else ())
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
        """A second warrant for the same parts is named too, since the first one's signer may be revoked."""
        parts = self._warrants.parts(chunk, node, body)
        return body if not parts or (chunk in body.warrants and parts <= body.erased()) else body.without(parts, chunk)


def _take_out_of_base(flow: OpenFlow, positions: list[int]) -> None:
    """Drop the base's states that include one of these nodes. Raises Trimmed for a trimmed one, or the last state."""
    if not (base := flow.base) or not all(positions) or any(map(flow.is_trimmed, positions)):
        raise flow.trimmed()
    pasts = ((state, flow.graph.unseen(heads)) for heads, state in base.states.items())
    states = [state for state, past in pasts if not any(within(past, position) for position in positions)]
    if not states:
        raise flow.trimmed()
    if len(states) < len(base.states):
        replace_base(flow, base.content._replace(states=states))


def replace_base(flow: OpenFlow, new: Base) -> None:
    """By one that holds less. The large values that only the old one used are released."""
    before, after = (
        {chunk for state in some for one in references_of(state) for chunk in read_reference(one).chunks}
        for some in (flow.base_states.values(), new.states)
    )
    chunks = [one for one in new.chunks if one[0] not in before - after]
    flow.chunks.release({chunk for chunk, _ in new.chunks} & before - after)
    save_base(flow.database, flow.number, flow.name, new._replace(chunks=chunks))
    forget_deltas(flow)
    flow.revise()


def forget_deltas(flow: OpenFlow) -> None:
    """The hashes that tell a repeated update from another could confirm a guess at what was erased."""
    flow.database.run("UPDATE update_keys SET delta = NULL WHERE flow = ? AND delta IS NOT NULL", flow.number)


def apply_revocations(host: Host) -> list[str]:
    """After the fleet's flow has grown. Returns the flows whose heads changed."""
    host.trust.reload()
    apply_deletions(host)
    sql = """SELECT name FROM flows WHERE id IN (SELECT flow FROM writers WHERE key = ?1
             UNION SELECT flow FROM warrants WHERE key = ?1 UNION SELECT flow FROM unlisted_warrants)"""
    names = {name for key in host.trust.settle() for (name,) in host.database.rows(sql, key)}
    changed = []
    for flow in map(host.ensure, sorted(names)):
        before = flow.head_table.admitted()
        try:
            if host.trust.reconsider(flow, before):
                flow.revise()
                host.listener.revised()
            _review_erasures(host, flow)
            _check_base(host, flow)
        except Trimmed:
            flow.void_base()
            host.listener.revised()
        if flow.head_table.admitted() != before:
            changed.append(flow.name)
    return changed


def _check_base(host: Host, flow: OpenFlow) -> None:
    """Raises Trimmed if a key that has erased from the base is revoked since, or if the present now lies below it."""
    if base := flow.base:
        # The aggregator had the erase nodes that it trimmed, so a later revocation leaves them in force.
        doubted = () if host.is_aggregator else host.trust.revoked.difference(base.content.revoked)
        if any(one.signer in doubted for one in base.warrants.values()):
            raise flow.trimmed()
        flow.check_present()
        if host.trust.awaits_named(flow) and not host.is_aggregator:
            flow.wish_for_base()  # only the whole history tells which trimmed nodes stay admitted


def review_unlisted(host: Host) -> None:
    """On opening: find what revoked keys have erased from the flows that were stored before warrants were listed."""
    names = host.database.rows("SELECT name FROM flows WHERE id IN (SELECT flow FROM unlisted_warrants) ORDER BY id")
    for (name,) in names:
        with suppress(Corrupted), host.database.lock:  # `verify` must still be able to open it, and name the damage
            host.refresh()
            if not host.trust.revoked:
                return
            with host.database.write(flows=[name]):
                _review_erasures(host, host.ensure(name))


def _review_erasures(host: Host, flow: OpenFlow) -> None:
    eraser = Eraser(host, flow)
    eraser.list_warrants()
    eraser.honour_deferred()
    eraser.withdraw_revoked()
    eraser.finish()
