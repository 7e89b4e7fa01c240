"""A handle on one branch of a flow, for reading and writing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

from ..proto import values
from ..proto.errors import InvalidValue, UnknownFlow, UnknownState, UsageError
from ..proto.names import check_name
from ..proto.nodes import ORIGINS, Flag, NodeKind
from ..proto.records import Kind, Operation
from ..sync.authoring import Draft
from ..sync.document.source import DamagedCache
from ..sync.flow_store import FlowStore
from ..sync.graph import Heads
from ..sync.planning import as_path, plan
from ..sync.reader import FlowReader
from ..sync.state import State, state_id_of
from .watching import Change, Watch

if TYPE_CHECKING:
    from .replica import Replica

Delta = Mapping[Any, Any]


class Flow(FlowReader):
    """Made by `Replica.flow`.

    A write replaces only what its writer had read, so each handle has a base: the state that `update(delta)` builds on.
    Only opening the handle, `get()` and the handle's own writes move it. Threads may share a handle, and then name the
    state that they read: `update(state.id, delta)`.
    """

    def __init__(self, replica: Replica, flow: FlowStore, branch: str) -> None:
        super().__init__(replica._store, flow, branch)
        self._replica = replica
        self._move_base(flow.heads(branch))

    @property
    def replica(self) -> Replica:
        return self._replica

    @property
    def base(self) -> str:
        """The id of the state that `update(delta)` builds on."""
        return self._base_id

    def _move_base(self, heads: Heads) -> None:
        self._base, self._base_id = heads, state_id_of(self._flow, heads)

    def get(self, state_id: str | None = None) -> State:
        """The state with this id, or else the merged present, which then becomes the base.

        Raises UnknownState for an id that is not held here.
        """
        with self._lock:
            heads = self._state(state_id)
            state = State(self._store, self._flow, heads)
            if state_id is None:
                self._base, self._base_id = heads, state.id
            return state

    def peek(self) -> State:
        """The merged present, without moving the base."""
        return super().get()

    @overload
    def update(
        self,
        delta: Delta,
        /,
        *,
        checkpoint: bool | None = None,
        meta: dict[Any, Any] | None = None,
        origin: str = "agent",
        non_deterministic: bool = False,
    ) -> str: ...
    @overload
    def update(
        self,
        state_id: str,
        delta: Delta,
        /,
        *,
        checkpoint: bool | None = None,
        meta: dict[Any, Any] | None = None,
        origin: str = "agent",
        non_deterministic: bool = False,
    ) -> str: ...
    def update(
        self,
        first: Any,
        second: Any = None,
        /,
        *,
        checkpoint: bool | None = None,
        meta: dict[Any, Any] | None = None,
        origin: str = "agent",
        non_deterministic: bool = False,
    ) -> str:
        """Write a delta on the base, or on a named state, and return the new state's id once it is on disk.

        `checkpoint` overrides the automatic choice, which never falls on a `non_deterministic` update.
        `meta` is signed with the node but is no part of the state. Raises InvalidValue, UnknownState, NotAllowed or
        StorageError, and then has written nothing.
        """
        state_id, delta = (None, first) if second is None else (first, second)
        if origin not in ORIGINS:
            raise InvalidValue(f"origin must be one of {', '.join(ORIGINS)}, not {origin!r:.80}")
        with self._lock:
            base = self._base if state_id is None else self._own_state(state_id)
            operations = self._plan(base, delta) + _meta(meta)
            checkpoints = self._replica._checkpoints
            given = False if checkpoint is None and non_deterministic else checkpoint
            checkpoint = checkpoints.decide(self, self._flow, base, operations, given)
            flags = (Flag.CHECKPOINT if checkpoint else 0) + (Flag.NON_DETERMINISTIC if non_deterministic else 0)
            node = self._write(base, Draft(NodeKind.UPDATE, operations, flags, ORIGINS.index(origin)))
            checkpoints.wrote(self, self._base, checkpoint)
            return node

    def rewind(self, state_id: str, *, meta: dict[Any, Any] | None = None) -> str:
        """Write a node whose values are those of an earlier state. It undoes only what the base holds."""
        with self._lock:
            self._replica._checkpoints.forget(self)
            return self._write(self._base, Draft(NodeKind.REWIND, _meta(meta)), self._own_state(state_id))

    def resolve(self, path: Any, choice: Callable[[list[Any]], Any] | Any) -> str:
        """End a conflict by writing `choice`, or what it returns for the list of the candidates' values.

        It settles the conflict as the base has it. If the base has none at `path`, it reads the present first.
        Raises UsageError if that has none either.
        """
        path = as_path(path)
        state = self.get(self.base)
        candidates = state.conflicts.get(path)
        if candidates is None:
            state = self.peek()
            candidates = state.conflicts.get(path)
        if candidates is None:
            raise UsageError(f"flow {self.name!r} has no conflict at {values.show_path(path)}")
        value = choice([candidate.value for candidate in candidates]) if callable(choice) else choice
        return self.update(state.id, {path: value})

    def branch(self, name: str, at: str | None = None) -> Flow:
        """A handle on the branch of this name. A new branch starts from the state `at`, or else from the base."""
        with self._lock:
            handle = Flow(self._replica, self._flow, check_name(name, "branch name"))
            start = self._base if at is None else self._state(at)
            if not handle._base and name != self._branch:
                handle._write(start, Draft(NodeKind.BRANCH))
            elif at is not None and not self._flow.graph.includes(handle._base, start):
                raise UsageError(f"the branch {name!r} exists already, and does not come from the state {at}")
            return handle

    def merge(self, branch: str) -> str:
        """Bring a branch's nodes, its rewinds included, into the base. Returns the id of the resulting state."""
        with self._lock:
            other = self._flow.heads(check_name(branch, "branch name"))
            if not other:
                raise UnknownFlow(f"flow {self.name!r} has no branch {branch!r} here")
            if self._flow.graph.includes(self._base, other):
                return self.base
            return self._write(self._flow.graph.reduce([*self._base, *other]), Draft(NodeKind.MERGE))

    def watch(self, callback: Callable[[Change], object]) -> Watch:
        """Call `callback` from a background thread whenever this branch changes, whoever changed it.

        Changes that come quickly are reported as one. Watching does not move the base.
        """
        return self._replica._watchers.add(FlowReader(self._store, self._flow, self._branch), callback)

    def verify(self) -> int:
        """Check all that is stored for the flow. Returns the number of nodes; raises Corrupted, naming the node."""
        return self._replica._verify(self._flow)

    def _own_state(self, state_id: str) -> Heads:
        if state_id is None:
            raise UnknownState("a state id is a str, not None")
        heads = self._state(state_id)
        if heads != self._base and not self._flow.graph.includes(self._flow.heads(self._branch), heads):
            raise UnknownState(
                f"the state {state_id} is not part of the branch {self._branch!r}: merge its branch first"
            )
        return heads

    def _plan(self, base: Heads, delta: Delta) -> list[Operation]:
        self._store.database.check_open()
        with suppress(DamagedCache):
            return plan(self._flow.engine.root(base), delta, self._flow)
        return plan(self._flow.engine.rebuild(base), delta, self._flow)

    def _write(self, base: Heads, draft: Draft, target: Heads = ()) -> str:
        self._replica._check_writable(self._flow.name)
        position = self._replica._author.write(self._flow, self._branch, base, draft, target)
        self._move_base((position,))
        self._replica._wrote()
        return self._base_id

    def __repr__(self) -> str:
        return f"<Flow {self.name!r} on branch {self._branch!r}>"


def _meta(meta: dict[Any, Any] | None) -> list[Operation]:
    if meta is None:
        return []
    if type(meta) is not dict:
        raise InvalidValue(f"meta must be a dict, not a {type(meta).__name__}")
    return [Operation(Kind.META, (), values.encode(meta, ("meta",)))]
