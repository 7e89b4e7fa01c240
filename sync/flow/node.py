"""A node as users see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from ...proto import values
from ...proto.claims import Decision
from ...proto.combining import without_certificate
from ...proto.nodes import ORIGINS, Flag, NodeKind, SealedNode, time_of
from ...proto.records import CLAIM_KINDS, LOWERING, Kind, Operation
from ...proto.values import Path, show_path
from ..document.claims import stale_nodes
from ..document.reading import stored_value
from ..document.routes.display import as_written, described
from ..graph.ancestry import Heads
from .branch import ROOT, Branch

T = TypeVar("T")


class NodeRecords:
    """A node's records, which are read again if an erasure may have changed them."""

    def __init__(self, branch: Branch, node: bytes, records: list[Operation]) -> None:
        self.branch, self.flow = branch, branch.flow
        self._node, self._records, self._revision = node, records, branch.flow.revision
        self._read: dict[object, Any] = {}

    def once(self, read: Callable[[NodeRecords], T]) -> T:
        """Not `cached_property`: before Python 3.12 all nodes share its lock, which deadlocks with the database's."""
        if read not in self._read:
            self._read.setdefault(read, self.branch.fetching(lambda: read(self)))
        value: T = self._read[read]
        return value

    @property
    def records(self) -> list[Operation]:
        flow = self.flow
        if self._revision == flow.revision:
            return self._records
        with flow.database.late_read():
            return flow.readable(flow.node(flow.positions([self._node])[0]))[0].operations()[0]

    def meta(self) -> dict[Any, Any]:
        self.branch.host.refresh_if_open(self.flow)
        stored = next((value for kind, _, value in self.records if kind is Kind.META), None)
        meta = stored_value(stored, self.flow) if stored else None
        return self.branch.host.loaded(meta) if type(meta) is dict else {}

    def operations(self) -> list[tuple[str, Path, Any]]:
        self.branch.host.refresh_if_open(self.flow)
        listed = []
        for kind, path, stored in as_written(self.records):
            if path and stored is not None:
                value = stored_value(stored, self.flow) if stored else None
                name = "dict" if kind is Kind.KEEP else kind.name.lower()
                if kind is Kind.LIST and value:
                    name, value = described(value)
                elif kind in LOWERING:
                    value = without_certificate(value or [])
                listed.append((name, path, value[2] if kind is Kind.EDIT and value else value))
        return self.branch.host.loaded(listed)


@dataclass(frozen=True)
class Node:
    """One signed step of a flow's history."""

    id: str
    parents: tuple[str, ...]
    generation: int
    author: str
    author_key: str
    time: datetime
    """By the author's clock, for display alone."""
    kind: str
    """update, rewind, join, branch, merge or erase."""
    branch: str
    target: str | None
    """The state that a rewind restores."""
    checkpoint: bool
    non_deterministic: bool
    origin: str
    undone: bool
    """Whether a rewind has abandoned it, in the state whose history lists it."""
    skipped: tuple[str, ...]
    """Why any of its records make no sense. Every replica skips those alike."""
    erased: int
    """How many of its records are erased, wholly or in their value."""
    revoked: bool
    """Whether a revoked key wrote it, unknown to the aggregator at the time. It counts if a member built on it."""
    _records: NodeRecords = field(repr=False, compare=False)
    lease: int | None = None
    """The token of the lease that it was written under."""
    stale: bool = False
    """Whether it came too late for that lease, in the state whose history lists it."""
    claim: str | None = None
    """What the aggregator decided in it about a lease, in words."""

    @property
    def internal(self) -> NodeRecords:
        """For FlowState's own tools. It is no part of the API."""
        return self._records

    @property
    def meta(self) -> dict[Any, Any]:
        """What was passed as `meta=`."""
        return self._records.once(NodeRecords.meta)

    @property
    def paths(self) -> list[Path]:
        """Those that it writes. No value is read, so none is fetched."""
        return list(dict.fromkeys(path for _, path, _ in as_written(self._records.records) if path))

    @property
    def operations(self) -> list[tuple[str, Path, Any]]:
        """(kind, path, value) for each record. An edit's value is its splices: [position, removed, inserted].

        That of an "insert" or "remove" is [index, count], and of a "move" [index, to]. Each "item" that was inserted
        follows its "insert". Erased records are left out.
        """
        return self._records.once(NodeRecords.operations)


def describe(branch: Branch, node: SealedNode, undone: bool, heads: Heads | None = None) -> Node:
    """`heads` is the state that lists it, by default the present."""
    header = node.header
    flow, trust = branch.flow, branch.host.trust
    body = flow.readable(node)[0]
    records, skipped = body.operations()
    claims = {kind: values.decode(value) for kind, _, value in reversed(records) if value and kind in CLAIM_KINDS}
    claim, lease = None, claims.get(Kind.LEASE)
    if Kind.CLAIM in claims and header.author == branch.host.fleet:
        claim, lease = _in_words(Decision(*claims[Kind.CLAIM]), claims.get(Kind.CLAIMED)), None
    elif Kind.CLAIM in claims:
        skipped.append("only the aggregator decides a claim")
    stale = stale_nodes(flow.engine.root(flow.heads(branch.name) if heads is None else heads)) if lease else {}
    is_rewind = header.kind == NodeKind.REWIND
    return Node(
        id=node.id.hex(),
        parents=tuple(parent.hex() for parent in header.parents),
        generation=header.generation,
        author=branch.host.store.author_name(header.author),
        author_key=header.author.hex(),
        time=time_of(header.time_ms),
        kind=NodeKind(header.kind).name.lower(),
        branch=header.branch,
        target=("+".join(head.hex() for head in header.target_ids()) or ROOT) if is_rewind else None,
        checkpoint=bool(header.flags & Flag.CHECKPOINT),
        non_deterministic=bool(header.flags & Flag.NON_DETERMINISTIC),
        origin=ORIGINS[header.origin],
        undone=undone,
        skipped=tuple(skipped),
        erased=len({part // 2 for part in body.erased()}),
        revoked=header.author in trust.revoked
        and not trust.covers(flow, flow.position_of(node.id) or 0, header.author),
        _records=NodeRecords(branch, node.id, records),
        lease=lease,
        stale=bool(stale) and flow.position_of(node.id) in stale,
        claim=claim,
    )


def _in_words(decision: Decision, path: list[Any] | None) -> str:
    holder, ends = decision.name, ", ".join(map(str, decision.ends[:3]))
    if not decision.token:
        return f"ended lease {ends} of {holder}" if ends else f"withdrew a claim of {holder}"
    if decision.token < decision.number:
        return f"renewed lease {decision.token} of {holder}"
    claimed = show_path(tuple(path)) if path else "(erased)"
    return f"leased {claimed} to {holder} as {decision.token}" + f", ending {ends}" * bool(ends)
