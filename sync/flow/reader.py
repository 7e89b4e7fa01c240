"""Reading one branch of a flow: its states, its nodes and their differences. Devices and the aggregator share it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ...proto.errors import DamagedCache, InvalidValue
from ...proto.nodes import Flag, SealedNode
from ...proto.values import Path, show
from ..document import reading
from ..graph.ancestry import GENERATION, Heads, Spans, size, top_generation
from ..graph.rewinds import Undone
from ..storage.chunks import Trimmed
from .branch import Branch
from .node import Node, describe
from .state import State

P = ParamSpec("P")
T = TypeVar("T")
Reader = TypeVar("Reader", bound="FlowReader")


class Difference(NamedTuple):
    """A path's value in two states; DELETE where it has none."""

    before: Any
    after: Any


def fetching(method: Callable[Concatenate[Reader, P], T]) -> Callable[Concatenate[Reader, P], T]:
    """Make a handle's method go through `Branch.run`."""
    return _guarded(method, writes=False)


def writing(method: Callable[Concatenate[Reader, P], T]) -> Callable[Concatenate[Reader, P], T]:
    """Like `fetching`, and one at a time from its first read to its commit."""
    return _guarded(method, writes=True)


def _guarded(method: Callable[Concatenate[Reader, P], T], writes: bool) -> Callable[Concatenate[Reader, P], T]:
    @wraps(method)
    def call(self: Reader, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.internal.run(partial(method, self, *args, **kwargs), writes)

    return call


class FlowReader:
    def __init__(self, branch: Branch) -> None:
        self.internal = branch
        """For FlowState's own tools. It is no part of the API."""

    @property
    def name(self) -> str:
        return self.internal.flow.name

    @property
    def branch_name(self) -> str:
        return self.internal.name

    @property
    def revision(self) -> int:
        """It changes when past states may read differently, as after an erasure. Key caches by it."""
        with self.internal.lock:
            self.internal.host.refresh(self.internal.flow)
            return self.internal.flow.revision

    @fetching
    def get(self, state_id: str | None = None) -> State:
        """The state with this id, or the merged present. Raises UnknownState for an id that is not held here."""
        return State(self.internal, self.internal.heads_of(state_id))

    @fetching
    def branches(self) -> list[str]:
        """The names of the flow's branches that have nodes."""
        return self.internal.flow.branches()

    @fetching
    def history(self, state_id: str | None = None, *, since: str | None = None, limit: int | None = None) -> list[Node]:
        """The nodes of a state, by default the present, oldest first and in the same order on every replica.

        `since` leaves out that state's own nodes; `limit` keeps only the newest.
        """
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidValue(f"limit must be a whole number from 0 up, not {show(limit)}")
        heads, graph = self.internal.heads_of(state_id), self.internal.flow.graph
        known = () if since is None else self.internal.heads_of(since)
        # Every generation up to the top has a node, so the newest `limit` lie within that many.
        floor = 0 if limit is None else max(top_generation(heads) - limit, 0)
        try:
            spans = graph.unseen(heads, known, floor=floor)
            if limit is not None and size(spans) < limit:
                spans = graph.unseen(heads, known)
            listed = self._listed(heads, spans, limit)
        except Trimmed as error:
            error.generation = floor or error.generation
            raise
        return [describe(self.internal, node, undone, heads) for node, undone in listed]

    @fetching
    def checkpoints(self, state_id: str | None = None) -> list[Node]:
        """The checkpoints among a state's nodes that no rewind has abandoned, oldest first."""
        heads = self.internal.heads_of(state_id)
        listed = self._listed(heads, self.internal.flow.graph.unseen(heads), None, Flag.CHECKPOINT)
        nodes = (describe(self.internal, node, False, heads) for node, undone in listed if not undone)
        return [node for node in nodes if not node.stale]

    @fetching
    def node(self, node_id: str) -> Node:
        """One node. `undone` refers to the present."""
        position = self.internal.position_of(node_id)
        flow, heads = self.internal.flow, self.internal.heads_of(None)
        floor = (position & GENERATION) - 1
        spans = flow.graph.unseen(heads, floor=floor) if flow.rewound_since(floor) else {}
        return describe(
            self.internal, next(flow.sealed(position, position))[1], position in Undone(flow.graph, heads, spans)
        )

    @fetching
    def diff(self, before: str, after: str | None = None) -> dict[Path, Difference]:
        """The paths whose values differ between two states. `after` is the present by default."""
        flow, states = self.internal.flow, (self.internal.heads_of(before), self.internal.heads_of(after))
        with suppress(DamagedCache):
            return self._differences(*states)
        flow.engine.rebuild(())
        return self._differences(*states)

    def _differences(self, before: Heads, after: Heads) -> dict[Path, Difference]:
        roots = self.internal.flow.engine.root(before), self.internal.flow.engine.root(after)
        found, loaded = reading.differences(*roots, self.internal.flow), self.internal.host.loaded
        return {path: Difference(loaded(old), loaded(new)) for path, old, new in found}

    def _listed(self, heads: Heads, spans: Spans, limit: int | None, flag: int = 0) -> list[tuple[SealedNode, bool]]:
        undone = Undone(self.internal.flow.graph, heads, spans)

        def nodes() -> Iterator[tuple[SealedNode, bool]]:
            for first, last in spans.values():
                for position, node in self.internal.flow.sealed(
                    first if limit is None else max(first, last - limit + 1), last
                ):
                    if node.header.flags & flag == flag:
                        yield node, position in undone

        listed = sorted(nodes(), key=lambda pair: (pair[0].header.generation, pair[0].id))
        return listed if limit is None else listed[max(len(listed) - limit, 0) :]
