"""Checks everything stored for a flow against hashes, signatures, certificates, its manifest and its receipt."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from ...proto.errors import Corrupted, DamagedCache, PeerError
from ...proto.identity import RECEIPT, check_signature, flow_digest
from ...proto.names import FLEET_FLOW
from ...proto.nodes import NODE, NodeKind, SealedNode, node_id
from ...proto.packing import array_of, fields, unpack
from ...proto.parcels import continues
from ...proto.versions import NODES
from ..graph.ancestry import size
from ..storage.chunks import Absent, Held, Trimmed
from ..storage.flow_log import chunks_of
from ..storage.heads import ASIDE, Eviction
from .host import Host
from .open_flow import REMOVED, OpenFlow

log = logging.getLogger("flowstate.verify")
_NODES_AT_ONCE = 256


Progress = Callable[[int, int], object]
"""Told how much is done, and how much there is."""


def count_nodes(host: Host) -> int:
    """In the flows that are listed."""
    sql = "SELECT count(*) FROM {} WHERE flow NOT IN (SELECT id FROM flows WHERE name = ?)"
    return sum(host.database.value(sql.format(table), FLEET_FLOW) for table in ("nodes", "packed"))


def verify_store(host: Host, progress: Progress | None = None) -> int:
    host.database.check_integrity()
    for (name,) in host.database.rows("SELECT name FROM settings"):
        host.store.setting(str(name))
    for (key,) in host.database.rows("SELECT DISTINCT key FROM certificates") if host.fleet else ():
        host.store.certificates(host.fleet or b"", key if type(key) is bytes else b"")
    if revocations := host.find(FLEET_FLOW):
        verify_flow(host, revocations)
    done, total = 0, count_nodes(host) if progress else 0
    for name in host.store.names():
        report = progress and partial(_offset, progress, done, total)
        if flow := host.find(name):  # unless it has just been dropped
            done += verify_flow(host, flow, report)
    return done


def _offset(progress: Progress, before: int, total: int, done: int, _: int) -> None:
    progress(before + done, max(total, before + done))


def verify_flow(host: Host, flow: OpenFlow, progress: Progress | None = None) -> int:
    """Returns the number of nodes checked. Writers go on meanwhile; what they add is left for the next time."""
    while True:
        with host.database.lock:
            host.refresh(flow)  # or `forget` would take in a new revision, and nobody would be told
            flow.forget()
            revision, trims = flow.revision, flow.trims
        if revision == REMOVED:
            return 0
        try:
            return _verify_flow(host, flow, progress)
        except (Corrupted, Trimmed):
            with host.database.lock:
                host.refresh(flow)
            if (flow.revision, flow.trims) == (revision, trims):  # or it was erased from or shortened meanwhile
                raise


def _verify_flow(host: Host, flow: OpenFlow, progress: Progress | None) -> int:
    fleet, database = host.fleet, host.database

    def is_member(key: bytes) -> bool:
        certificates = host.store.certificates(fleet, key) if fleet else []
        return key in (host.signer.key, fleet, *(host.store.setting("former keys") or ())) or any(
            one.may_write(flow.name) for one in certificates
        )

    with database.moment(flow.name):
        host.refresh(flow)
        segments = database.rows("SELECT id, rewind FROM segments WHERE flow = ? ORDER BY id", flow.number)
        if len(segments) != flow.head_table.segments():
            raise Corrupted(f"flow {flow.name!r} has lost a line of nodes that its manifest counts")
        if flow.evicted:
            Eviction.open(
                database.vault, flow.name, database.value("SELECT evicted FROM flows WHERE id = ?", flow.number)
            )
        tips = flow.tips()
        heads = {**dict.fromkeys(flow.heads(ASIDE), ASIDE), **flow.head_table.admitted()}
        for position, node in database.rows("SELECT position, id FROM heads WHERE flow = ?", flow.number):
            if flow.position_of(node) != position:
                raise flow.altered(node, "is a head, and is missing")
        lasts = flow.base.lasts if flow.base else {}
        ends = {number: max(flow.nodes.last(number), lasts.get(number, 0)) for number, _ in segments}
        for position, _ in heads.items() ^ host.trust.heads(flow, tips, {}).items():
            raise flow.altered(flow.id_of(position), "is wrongly listed among the heads, or left out of them")
        total = size(flow.held(flow.graph.unseen(tips)))
    check = _Check(flow, is_member, lambda done: progress and progress(done, total))
    for number, rewind in segments:
        check.segment(number, ends[number], rewind)
    with database.lock:
        for position in (set(ends.values()) - check.parents) ^ tips.keys():
            raise flow.altered(flow.id_of(position), "is wrongly listed among the heads, or left out of them")
        check.uses()
        for tip in acknowledged_tips(flow, fleet):
            if flow.position_of(tip) is None:
                raise flow.altered(tip, "is named in the aggregator's receipt, and is missing")
        try:
            flow.state_cache.check()
        except DamagedCache as error:
            flow.engine.rebuild(())
            raise Corrupted(
                f"flow {flow.name!r}: {error}; its nodes are intact, and the cache is now cleared"
            ) from None
        if flow.incomplete:
            raise Corrupted(str(flow.lacks_records(min(flow.incomplete))))
    return check.count


class _Check:
    def __init__(self, flow: OpenFlow, is_member: Callable[[bytes], bool], on_nodes: Callable[[int], object]) -> None:
        self._on_nodes = on_nodes
        self.count = 0
        self._flow = flow
        self._is_member = is_member
        self._members: set[bytes] = set()
        self._chunks: Counter[bytes] = Counter()
        self.parents: set[int] = set()

    def segment(self, number: int, last: int, rewind: int) -> None:
        flow, previous = self._flow, None
        with flow.database.lock:
            start = flow.graph.segment(number).start
            if trimmed := flow.base and flow.base.lasts.get(number):  # the base's tag covers these
                self.parents.update(flow.graph.parents(start))
                if trimmed == last:
                    return
                start = trimmed + 1
                previous = SealedNode(flow.id_of(trimmed), flow.header(trimmed), b"", b"")
        last = max(last, start)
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
            self._on_nodes(self.count)
        assert previous is not None
        if previous.signature is None:
            raise flow.altered(previous.id, "has lost its signature")

    def _first(self, position: int, node: SealedNode, rewind: int) -> None:
        flow, parents = self._flow, []
        for parent in node.header.parents:
            found = flow.position_of(parent)
            if found is None:
                raise flow.altered(parent, "is missing")
            parents.append(found)
        self.parents.update(parents)
        wanted_rewind = node.header.generation if node.header.kind == NodeKind.REWIND else 0
        wanted, stored = flow.shape(position, node.header, parents), flow.graph.segment(position >> 32)
        # A rewind's reach is a bound. Release 0.1.0 stored lower ones, which cost time and change no state.
        # Above a base it can no longer be worked out.
        reach = stored.reach if flow.trims else min(wanted.reach, stored.reach)
        if wanted._replace(reach=reach) != stored or rewind != wanted_rewind:
            raise flow.altered(node.id, "is filed in the wrong place")

    def _node(self, node: SealedNode) -> None:
        flow, author = self._flow, node.header.author
        if author not in self._members:
            if not self._is_member(author):
                raise flow.altered(node.id, "has an author without a certificate")
            self._members.add(author)
        body, _ = flow.body(node)
        if node_id(node.header.encode()) != node.id:
            raise flow.altered(node.id)
        try:
            if node.signature is not None:
                check_signature(author, node.signature, NODE, node.id, "it")
            for chunk, bulk in chunks_of(node.body, body).items():
                if chunk not in self._chunks and not (
                    bulk and flow.chunks.state(chunk) in (Held.WANTED, Held.ELSEWHERE)
                ):
                    flow.chunks.get(chunk)
                self._chunks[chunk] += 1
        except (PeerError, Corrupted, Absent, TypeError) as error:
            raise flow.altered(node.id, f"was altered: {error}") from None
        if node.header.version <= NODES.newest and (skipped := body.operations()[1]):
            log.warning(
                "node %s of flow %r is genuine, but every replica skips %s", node.id.hex(), flow.name, skipped[0]
            )
        self.count += 1

    def uses(self) -> None:
        """A count that is too low would let an erasure drop a chunk that another node needs."""
        flow = self._flow
        for chunk, bulk in flow.base.content.chunks if flow.base else ():
            if not bulk and chunk not in self._chunks:
                flow.chunks.get(chunk)
            self._chunks[chunk] += 1
        for chunk, uses in flow.database.rows("SELECT id, uses FROM chunks WHERE flow = ?", flow.number):
            if type(uses) is not int or uses < self._chunks.get(chunk, 0):
                raise Corrupted(f"the list of the chunks of flow {flow.name!r} was altered")


def acknowledged_tips(flow: OpenFlow, fleet: bytes | None) -> list[bytes]:
    """Those of the aggregator's latest receipt, in order."""
    stored = flow.database.value("SELECT receipt FROM flows WHERE id = ?", flow.number)
    if stored is None:
        return []
    try:
        tips, signature = fields(unpack(stored, "it"), "it", list, bytes)
        array_of(tips, "it", bytes, len(stored), 32)
        check_signature(fleet or b"", signature, RECEIPT, flow_digest(flow.name, tips), "it")
    except (PeerError, TypeError):
        raise Corrupted(f"the aggregator's receipt for flow {flow.name!r} was altered") from None
    return sorted(tips)
