"""Reading one branch of a flow: its states, its nodes and their differences. Devices and the aggregator share it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ...proto.errors import Corrupted, InvalidValue, UnknownState
from ...proto.nodes import ORIGINS, Flag, NodeKind, SealedNode, time_of
from ...proto.records import Kind, Operation
from ...proto.values import Path, show
from ..document import reading
from ..document.source import DamagedCache
from ..graph.ancestry import GENERATION, Heads, Spans, size, top_generation
from ..graph.rewinds import Undone
from ..history.authoring import Outdated
from ..history.host import Host
from ..history.open_flow import OpenFlow
from .state import ROOT, State

_NO_LOCK = nullcontext()
_ID = re.compile(r"[0-9a-f]{6,64}")

P = ParamSpec("P")
T = TypeVar("T")
Reader = TypeVar("Reader", bound="FlowReader")


class Difference(NamedTuple):
    """A path's value in two states; DELETE where it has none."""

    before: Any
    after: Any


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
    _read_records: list[Operation] = field(repr=False, compare=False)
    _revision: int = field(repr=False, compare=False)
    _store: Host = field(repr=False, compare=False)
    _flow: OpenFlow = field(repr=False, compare=False)

    @property
    def _records(self) -> list[Operation]:
        flow = self._flow
        if self._revision == flow.revision:
            return self._read_records
        with flow.database.late_read():
            return flow.readable(flow.node(flow.positions([bytes.fromhex(self.id)])[0]))[0].operations()[0]

    @cached_property
    def meta(self) -> dict[Any, Any]:
        """What was passed as `meta=`."""
        return self._store.fetching(self._flow, self._meta)

    def _meta(self) -> dict[Any, Any]:
        self._store.refresh_if_open(self._flow)
        stored = next((value for kind, _, value in self._records if kind is Kind.META), None)
        meta = reading.stored_value(stored, self._flow) if stored else None
        return meta if type(meta) is dict else {}

    @cached_property
    def operations(self) -> list[tuple[str, Path, Any]]:
        """(kind, path, value) for each record. An edit's value is its splices: [position, removed, inserted].

        Erased records are left out.
        """
        return self._store.fetching(self._flow, self._operations)

    def _operations(self) -> list[tuple[str, Path, Any]]:
        self._store.refresh_if_open(self._flow)
        listed = []
        for kind, path, stored in self._records:
            if path and stored is not None:
                value = reading.stored_value(stored, self._flow) if stored else None
                name = "dict" if kind is Kind.KEEP else kind.name.lower()
                listed.append((name, path, value[2] if kind is Kind.EDIT and value else value))
        return listed


def fetching(method: Callable[Concatenate[Reader, P], T]) -> Callable[Concatenate[Reader, P], T]:
    """Run a method under the lock, on the flow as it is now. What it finds evicted is fetched, without the lock."""
    return _guarded(method, writes=False)


def writing(method: Callable[Concatenate[Reader, P], T]) -> Callable[Concatenate[Reader, P], T]:
    """Like `fetching`, and one at a time from its first read to its commit."""
    return _guarded(method, writes=True)


def _guarded(method: Callable[Concatenate[Reader, P], T], writes: bool) -> Callable[Concatenate[Reader, P], T]:
    @wraps(method)
    def call(self: Reader, /, *args: P.args, **kwargs: P.kwargs) -> T:
        def attempt() -> T:
            with self._store.database.update_lock() if writes else _NO_LOCK, self._lock:
                while True:
                    self._catch_up()
                    revision = self._flow.revision
                    try:
                        return method(self, *args, **kwargs)
                    except (Corrupted, Outdated):
                        self._store.refresh(self._flow)  # another process may have erased or evicted meanwhile
                        if self._flow.revision == revision:
                            raise

        return self._store.fetching(self._flow, attempt)

    return call


class FlowReader:
    def __init__(self, host: Host, flow: OpenFlow, branch: str) -> None:
        self._store = host
        self._flow = flow
        self._branch = branch
        self._lock = host.database.lock

    @property
    def name(self) -> str:
        return self._flow.name

    @property
    def branch_name(self) -> str:
        return self._branch

    @property
    def revision(self) -> int:
        """It changes when past states may read differently, as after an erasure. Key caches by it."""
        with self._lock:
            self._store.refresh(self._flow)
            return self._flow.revision

    @fetching
    def get(self, state_id: str | None = None) -> State:
        """The state with this id, or the merged present. Raises UnknownState for an id that is not held here."""
        return State(self._store, self._flow, self._state(state_id))

    @fetching
    def branches(self) -> list[str]:
        """The names of the flow's branches that have nodes."""
        return self._flow.branches()

    @fetching
    def history(self, state_id: str | None = None, *, since: str | None = None, limit: int | None = None) -> list[Node]:
        """The nodes of a state, by default the present, oldest first and in the same order on every replica.

        `since` leaves out that state's own nodes; `limit` keeps only the newest.
        """
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidValue(f"limit must be a whole number from 0 up, not {show(limit)}")
        heads, graph = self._state(state_id), self._flow.graph
        known = () if since is None else self._state(since)
        # Every generation up to the top has a node, so the newest `limit` lie within that many.
        spans = graph.unseen(heads, known, floor=0 if limit is None else max(top_generation(heads) - limit, 0))
        if limit is not None and size(spans) < limit:
            spans = graph.unseen(heads, known)
        listed = self._listed(heads, spans, limit)
        return [self._describe(node, undone) for node, undone in listed]

    @fetching
    def checkpoints(self, state_id: str | None = None) -> list[Node]:
        """The checkpoints among a state's nodes that no rewind has abandoned, oldest first."""
        heads = self._state(state_id)
        listed = self._listed(heads, self._flow.graph.unseen(heads), None, Flag.CHECKPOINT)
        return [self._describe(node, False) for node, undone in listed if not undone]

    @fetching
    def node(self, node_id: str) -> Node:
        """One node. `undone` refers to the present."""
        position = self._position(node_id)
        flow, heads = self._flow, self._state(None)
        floor = (position & GENERATION) - 1
        spans = flow.graph.unseen(heads, floor=floor) if flow.rewound_since(floor) else {}
        return self._describe(next(flow.sealed(position, position))[1], position in Undone(flow.graph, heads, spans))

    @fetching
    def diff(self, before: str, after: str | None = None) -> dict[Path, Difference]:
        """The paths whose values differ between two states. `after` is the present by default."""
        flow, states = self._flow, (self._state(before), self._state(after))
        with suppress(DamagedCache):
            return self._differences(*states)
        flow.engine.rebuild(())
        return self._differences(*states)

    def _catch_up(self) -> None:
        self._store.refresh(self._flow)
        self._flow.check_here()

    def _differences(self, before: Heads, after: Heads) -> dict[Path, Difference]:
        roots = self._flow.engine.root(before), self._flow.engine.root(after)
        return {path: Difference(old, new) for path, old, new in reading.differences(*roots, self._flow)}

    def _listed(self, heads: Heads, spans: Spans, limit: int | None, flag: int = 0) -> list[tuple[SealedNode, bool]]:
        undone = Undone(self._flow.graph, heads, spans)

        def nodes() -> Iterator[tuple[SealedNode, bool]]:
            for first, last in spans.values():
                for position, node in self._flow.sealed(first if limit is None else max(first, last - limit + 1), last):
                    if node.header.flags & flag == flag:
                        yield node, position in undone

        listed = sorted(nodes(), key=lambda pair: (pair[0].header.generation, pair[0].id))
        return listed if limit is None else listed[max(len(listed) - limit, 0) :]

    def _describe(self, node: SealedNode, undone: bool) -> Node:
        header = node.header
        flow, trust = self._flow, self._store.trust
        body = flow.readable(node)[0]
        records, skipped = body.operations()
        is_rewind = header.kind == NodeKind.REWIND
        return Node(
            id=node.id.hex(),
            parents=tuple(parent.hex() for parent in header.parents),
            generation=header.generation,
            author=self._store.store.author_name(header.author),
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
            _read_records=records,
            _revision=flow.revision,
            _store=self._store,
            _flow=self._flow,
        )

    def _state(self, state_id: str | None) -> Heads:
        if state_id is None:
            return self._flow.heads(self._branch)
        self._store.database.check_open()
        if not isinstance(state_id, str):
            hint = ": pass the state's `id`" if hasattr(state_id, "id") else ""
            raise UnknownState(f"a state id is a str, not a {type(state_id).__name__}{hint}")
        return () if state_id == ROOT else self._flow.graph.reduce(map(self._position, state_id.split("+")))

    def _position(self, node_id: str) -> int:
        if not isinstance(node_id, str) or not _ID.fullmatch(node_id):
            raise UnknownState(f"{show(node_id)} is not a state id: those have 6 to 64 hexadecimal digits")
        if len(node_id) == 64:
            found = list(filter(None, [self._flow.position_of(bytes.fromhex(node_id))]))
        else:
            bounds = (bytes.fromhex(node_id.ljust(12, digit)[:12]) for digit in "0f")
            found = [at for at, node in self._flow.search(*bounds) if node.hex().startswith(node_id)]
        if len(found) > 1:
            raise UnknownState(f"several nodes of flow {self.name!r} start with {node_id}: give more digits")
        if not found:
            raise UnknownState(
                f"flow {self.name!r} has no state {node_id} here: it is another flow's, or not yet synced"
            )
        return found[0]
