"""Checks everything stored for a flow against hashes, signatures, certificates and the aggregator's receipt."""

from __future__ import annotations

import logging
from collections.abc import Callable

from ..proto.errors import Corrupted, PeerError
from ..proto.identity import RECEIPT, check_signature, flow_digest
from ..proto.limits import FORMAT_VERSION
from ..proto.nodes import NODE, NodeKind, SealedNode
from ..proto.packing import array_of, fields, unpack
from ..proto.parcels import continues
from .document.source import DamagedCache
from .flow_store import FlowStore
from .graph import GENERATION
from .store import Store

log = logging.getLogger("flowstate.verify")
_NODES_AT_ONCE = 256


def verify_store(store: Store, fleet: bytes | None, own_key: bytes | None) -> int:
    problem = store.database.value("PRAGMA integrity_check(1)")
    if problem != "ok":
        raise Corrupted(f"{store.database.path} is damaged: {problem}")
    return sum(verify_flow(store, store.ensure(name), fleet, own_key) for name in store.names())


def verify_flow(store: Store, flow: FlowStore, fleet: bytes | None, own_key: bytes | None) -> int:
    """Returns the number of nodes checked. Writers go on meanwhile; what they add is left for the next time."""

    def is_member(key: bytes) -> bool:
        certificates = store.certificates(fleet, key) if fleet else []
        return key == own_key or any(one.key == key and one.may_write(flow.name) for one in certificates)

    database = store.database
    with database.lock:
        flow.forget()
        # One statement, so that it is one moment even while another process writes.
        rows = database.rows(
            """SELECT id, (SELECT max(position) FROM nodes WHERE position BETWEEN segments.id << 32
                           AND (segments.id << 32) + ?2), rewind, NULL FROM segments WHERE flow = ?1
               UNION ALL SELECT position, id, tip, branch FROM heads WHERE flow = ?1""",
            flow.number,
            GENERATION,
        )
    check = _Check(flow, is_member)
    heads = [row for row in rows if row[3] is not None]
    for position, node, _, branch in heads:
        with database.lock:
            if flow.position_of(node) != position or flow.header(position).branch != branch:
                raise flow.altered(node, "is a head, and is missing")
    for number, last, rewind, _ in sorted(row for row in rows if row[3] is None):
        check.segment(number, last, rewind)
    with database.lock:
        check.heads(heads)
        _check_receipt(flow, fleet)
        try:
            flow.snapshots.check()
        except DamagedCache as error:
            flow.engine.rebuild(())
            raise Corrupted(
                f"flow {flow.name!r}: {error}; its nodes are intact, and the cache is now cleared"
            ) from None
    return check.count


class _Check:
    def __init__(self, flow: FlowStore, is_member: Callable[[bytes], bool]) -> None:
        self.count = 0
        self._flow = flow
        self._is_member = is_member
        self._members: set[bytes] = set()
        self._chunks: set[bytes] = set()
        self._ends: dict[int, str] = {}  # the last node of each segment, with its branch
        self._parents: set[int] = set()

    def segment(self, number: int, last: int | None, rewind: int) -> None:
        flow, previous = self._flow, None
        with flow.database.lock:
            start = flow.graph.segment(number).start
        last = last or start
        for first in range(start, last + 1, _NODES_AT_ONCE):
            with flow.database.lock:
                for position, node in flow.sealed(first, min(first + _NODES_AT_ONCE - 1, last)):
                    if previous is None:
                        self._first(position, node, rewind)
                    elif not continues(previous, node) and (
                        previous.signature is None or node.header.parents != [previous.id]
                    ):
                        raise flow.altered(previous.id, "is out of place, or has lost its signature")
                    self._node(node)
                    previous = node
        assert previous is not None
        if previous.signature is None:
            raise flow.altered(previous.id, "has lost its signature")
        self._ends[last] = previous.header.branch

    def _first(self, position: int, node: SealedNode, rewind: int) -> None:
        flow, parents = self._flow, []
        for parent in node.header.parents:
            found = flow.position_of(parent)
            if found is None:
                raise flow.altered(parent, "is missing")
            parents.append(found)
        self._parents.update(parents)
        wanted_rewind = node.header.generation if node.header.kind == NodeKind.REWIND else 0
        if flow.shape(position, node.header, parents) != flow.graph.segment(position >> 32) or rewind != wanted_rewind:
            raise flow.altered(node.id, "is filed in the wrong place")

    def _node(self, node: SealedNode) -> None:
        flow, author = self._flow, node.header.author
        if author not in self._members:
            if not self._is_member(author):
                raise flow.altered(node.id, "has an author without a certificate")
            self._members.add(author)
        body, _ = flow.body(node)
        try:
            if node.signature is not None:
                check_signature(author, node.signature, NODE, node.id, "it")
            for chunk in {chunk for reference in body.references() for chunk in reference.chunks} - self._chunks:
                flow.chunks.get(chunk)
                self._chunks.add(chunk)
        except (PeerError, Corrupted, TypeError) as error:
            raise flow.altered(node.id, f"was altered: {error}") from None
        if node.header.version <= FORMAT_VERSION and (skipped := body.operations()[1]):
            log.warning(
                "node %s of flow %r is genuine, but every replica skips %s", node.id.hex(), flow.name, skipped[0]
            )
        self.count += 1

    def heads(self, rows: list[tuple[int, bytes, int, str]]) -> None:
        """A segment has one branch, so a branch's heads are among the ends of its segments."""
        flow = self._flow
        tips = self._ends.keys() - self._parents
        by_branch: dict[str, list[int]] = {}
        for end, branch in self._ends.items():
            by_branch.setdefault(branch, []).append(end)
        wanted = {(head, head in tips) for ends in by_branch.values() for head in flow.graph.reduce(ends, tips)}
        for position, _ in wanted ^ {(position, bool(tip)) for position, _, tip, _ in rows}:
            raise flow.altered(flow.id_of(position), "is wrongly listed among the heads, or left out of them")


def _check_receipt(flow: FlowStore, fleet: bytes | None) -> None:
    stored = flow.database.value("SELECT receipt FROM flows WHERE id = ?", flow.number)
    if stored is None:
        return
    try:
        tips, signature = fields(unpack(stored, "it"), "it", list, bytes)
        array_of(tips, "it", bytes, len(stored), 32)
        check_signature(fleet or b"", signature, RECEIPT, flow_digest(flow.name, tips), "it")
    except (PeerError, TypeError):
        raise Corrupted(f"the aggregator's receipt for flow {flow.name!r} was altered") from None
    for tip in tips:
        if flow.position_of(tip) is None:
            raise flow.altered(tip, "is named in the aggregator's receipt, and is missing")
