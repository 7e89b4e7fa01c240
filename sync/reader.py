"""Reading one branch of a flow: its states, its nodes and their differences. Devices and the aggregator share it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from ..proto.errors import InvalidValue, UnknownState
from ..proto.nodes import ORIGINS, Flag, NodeKind, SealedNode
from ..proto.records import Kind, Operation
from ..proto.values import Path
from .document import reading
from .document.source import DamagedCache
from .flow_store import FlowStore
from .graph import GENERATION, Heads, Spans, size, top_generation
from .rewinds import Undone
from .state import ROOT, State
from .store import Store

_ID = re.compile(r"[0-9a-f]{6,64}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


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
    """update, rewind, join, branch or merge."""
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
    _records: list[Operation] = field(repr=False, compare=False)
    _flow: FlowStore = field(repr=False, compare=False)

    @cached_property
    def meta(self) -> dict[Any, Any]:
        """What was passed as `meta=`."""
        stored = next((value for kind, _, value in self._records if kind is Kind.META), None)
        meta = reading.stored_value(stored, self._flow) if stored else None
        return meta if type(meta) is dict else {}

    @cached_property
    def operations(self) -> list[tuple[str, Path, Any]]:
        """(kind, path, value) for each record. An edit's value is its splices: [position, removed, inserted]."""
        listed = []
        for kind, path, stored in self._records:
            if path:
                value = reading.stored_value(stored, self._flow) if stored else None
                name = "dict" if kind is Kind.KEEP else kind.name.lower()
                listed.append((name, path, value[2] if kind is Kind.EDIT and value else value))
        return listed


class FlowReader:
    def __init__(self, store: Store, flow: FlowStore, branch: str) -> None:
        self._store = store
        self._flow = flow
        self._branch = branch
        self._lock = store.database.lock

    @property
    def name(self) -> str:
        return self._flow.name

    @property
    def branch_name(self) -> str:
        return self._branch

    def get(self, state_id: str | None = None) -> State:
        """The state with this id, or the merged present. Raises UnknownState for an id that is not held here."""
        with self._lock:
            return State(self._store, self._flow, self._state(state_id))

    def branches(self) -> list[str]:
        """The names of the flow's branches that have nodes."""
        return self._flow.branches()

    def history(self, state_id: str | None = None, *, since: str | None = None, limit: int | None = None) -> list[Node]:
        """The nodes of a state, by default the present, oldest first and in the same order on every replica.

        `since` leaves out that state's own nodes; `limit` keeps only the newest.
        """
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidValue(f"limit must be a whole number from 0 up, not {limit!r}")
        with self._lock:
            heads, graph = self._state(state_id), self._flow.graph
            known = () if since is None else self._state(since)
            # Every generation up to the top has a node, so the newest `limit` lie within that many.
            spans = graph.unseen(heads, known, floor=0 if limit is None else max(top_generation(heads) - limit, 0))
            if limit is not None and size(spans) < limit:
                spans = graph.unseen(heads, known)
            listed = self._listed(heads, spans, limit)
            return [self._describe(node, undone) for node, undone in listed]

    def checkpoints(self, state_id: str | None = None) -> list[Node]:
        """The checkpoints among a state's nodes that no rewind has abandoned, oldest first."""
        with self._lock:
            heads = self._state(state_id)
            listed = self._listed(heads, self._flow.graph.unseen(heads), None, Flag.CHECKPOINT)
            return [self._describe(node, False) for node, undone in listed if not undone]

    def node(self, node_id: str) -> Node:
        """One node. `undone` refers to the present."""
        with self._lock:
            position = self._position(node_id)
            flow, heads = self._flow, self._state(None)
            floor = (position & GENERATION) - 1
            spans = flow.graph.unseen(heads, floor=floor) if flow.rewound_since(floor) else {}
            return self._describe(
                next(flow.sealed(position, position))[1], position in Undone(flow.graph, heads, spans)
            )

    def diff(self, before: str, after: str | None = None) -> dict[Path, Difference]:
        """The paths whose values differ between two states. `after` is the present by default."""
        with self._lock:
            flow, states = self._flow, (self._state(before), self._state(after))
            with suppress(DamagedCache):
                return self._differences(*states)
            flow.engine.rebuild(())
            return self._differences(*states)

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
        records, skipped = self._flow.readable(node)[0].operations()
        is_rewind = header.kind == NodeKind.REWIND
        return Node(
            id=node.id.hex(),
            parents=tuple(parent.hex() for parent in header.parents),
            generation=header.generation,
            author=self._store.author_name(header.author),
            author_key=header.author.hex(),
            time=_EPOCH
            + timedelta(milliseconds=min(max(header.time_ms, -6 * 10**13), 25 * 10**13)),  # years 68 to 9892
            kind=NodeKind(header.kind).name.lower(),
            branch=header.branch,
            target=("+".join(head.hex() for head in header.target_ids()) or ROOT) if is_rewind else None,
            checkpoint=bool(header.flags & Flag.CHECKPOINT),
            non_deterministic=bool(header.flags & Flag.NON_DETERMINISTIC),
            origin=ORIGINS[header.origin],
            undone=undone,
            skipped=tuple(skipped),
            _records=records,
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
            raise UnknownState(f"{node_id!r:.80} is not a state id: those have 6 to 64 hexadecimal digits")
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
