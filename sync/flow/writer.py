"""A handle on one branch of a flow, for reading and writing. Devices and the aggregator share it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast, overload

from ...proto import values
from ...proto.errors import Evicted, InvalidValue, LimitExceeded, StorageError, UnknownFlow, UnknownState, UsageError
from ...proto.names import MAIN, check_name
from ...proto.nodes import ORIGINS, Flag, NodeKind
from ...proto.records import Kind, Operation
from ...proto.values import Path
from ..document.cells import EMPTY_SET, TEXTS
from ..document.delta_checks import check_delta
from ..document.deltas import Atomic, Text
from ..document.planning import as_path, plan
from ..document.source import DamagedCache
from ..graph.ancestry import Heads
from ..history.authoring import Author, Draft, Outdated, Unstaged
from ..history.host import Host
from ..history.open_flow import OpenFlow
from ..history.staging import Staging, has_large_array
from .erase.plan import Erasure, erasable_authors, plan_erasure
from .reader import FlowReader, fetching, writing
from .state import Candidate, State, state_id_of
from .values import Offline

Delta = Mapping[Any, Any]
MAX_SOUGHT_CHARS = 1 << 20
_STAGING_ATTEMPTS = 3


class FlowWriter(FlowReader):
    """A write replaces only what its writer had read, so each handle has a base: the state that `update` builds on.

    Only opening the handle, `get()` and the handle's own writes move it. Threads may share a handle, and then name the
    state that they read: `update(state.id, delta)`.
    """

    def __init__(self, host: Host, author: Author, flow: OpenFlow, branch: str) -> None:
        super().__init__(host, flow, branch)
        self._author = author
        self._move_base(flow.heads(branch))

    @property
    def base(self) -> str:
        """The id of the state that `update(delta)` builds on."""
        if self._base_revision != self._flow.revision:
            self.branches()  # like any read, it catches up
        return self._base_id

    def _move_base(self, heads: Heads) -> None:
        self._base, self._base_id, self._base_revision = heads, state_id_of(self._flow, heads), self._flow.revision

    def _catch_up(self) -> None:
        super()._catch_up()
        flow = self._flow
        if self._base_revision != flow.revision:  # what a revocation has set aside leaves the base
            base = flow.positions([bytes.fromhex(node) for node in self._base_id.split("+")] if self._base else [])
            self._move_base(flow.graph.without(base, flow.graph.unseen(base, flow.head_table.admitted())))

    @fetching
    def get(self, state_id: str | None = None) -> State:
        """The state with this id, or else the merged present, which then becomes the base.

        Raises UnknownState for an id that is not held here.
        """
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
            raise InvalidValue(f"origin must be one of {', '.join(ORIGINS)}, not {values.show(origin)}")
        check_delta(delta)
        rest = self._meta(meta), checkpoint, ORIGINS.index(origin), non_deterministic
        return self._submit(state_id, delta, lambda state_id, delta: self._stage(state_id, delta, *rest))

    def _stage(self, state_id: str | None, delta: Delta, *rest: Any) -> str:
        if "numpy" not in sys.modules or not has_large_array(delta):
            return self._update(state_id, delta, *rest)
        self._check_writable()
        staging = Staging(self._flow)
        try:
            for _ in range(_STAGING_ATTEMPTS):
                with suppress(Unstaged):
                    return self._update(state_id, staging.staged(delta), *rest)
            raise StorageError("erasures or compactions keep interrupting the storing of a large array")
        except BaseException:
            staging.abandon()
            raise

    @writing
    def _update(
        self, state_id: str | None, delta: Delta, meta: list[Operation], checkpoint: bool | None, origin: int, odd: bool
    ) -> str:
        base, revision = self._base if state_id is None else self._own_state(state_id), self._flow.revision
        operations = self._plan(base, delta) + meta
        checkpoint = self._is_checkpoint(base, operations, False if checkpoint is None and odd else checkpoint)
        if self._flow.revision != revision:  # the test for a checkpoint can read history, and so catch up
            raise Outdated
        flags = (Flag.CHECKPOINT if checkpoint else 0) + (Flag.NON_DETERMINISTIC if odd else 0)
        return self._write(base, Draft(NodeKind.UPDATE, operations, flags, origin))

    @writing
    def rewind(self, state_id: str, *, meta: dict[Any, Any] | None = None) -> str:
        """Write a node whose values are those of an earlier state. It undoes only what the base holds."""
        return self._write(self._base, Draft(NodeKind.REWIND, self._meta(meta)), self._own_state(state_id))

    def resolve(self, path: Any, choice: Callable[[list[Any]], Any] | Any) -> str:
        """End a conflict by writing `choice`, or what it returns for the list of the candidates' values.

        It settles the conflict as the base has it. If the base has none at `path`, it reads the present first.
        Raises UsageError if that has none either.
        """
        path = as_path(path)
        state = self.get(self.base)
        if path not in state._conflicts(False, path):
            state = self.peek()
        candidates = state._conflicts(callable(choice), path).get(path)
        if candidates is None:
            raise UsageError(f"flow {self.name!r} has no conflict at {values.show_path(path)}")
        value = choice([candidate.value for candidate in candidates]) if callable(choice) else choice
        taken = next((one for one in candidates if one.value is value), None)
        return self.update(state.id, {path: self._as_written(state, path, taken) if taken else value})

    def _as_written(self, state: State, path: Path, taken: Candidate) -> Any:
        """A side that is taken goes on merging as its writer meant it to."""
        with self._lock:
            position = self._flow.position_of(bytes.fromhex(taken.node))
            for write in state._document.root.at(path).writes:
                if write.position == position and write.kind in TEXTS and type(taken.value) is str:
                    return Text(taken.value)
                if write.position == position and write.kind is Kind.SET and write.value != EMPTY_SET:
                    return Atomic(taken.value) if type(taken.value) in (dict, set) else taken.value
        return taken.value

    def _start_branch(self, handle: FlowWriter, at: str | None) -> None:
        start, name = self._base if at is None else self._state(at), handle._branch
        if not handle._base and name not in (self._branch, MAIN):
            if not self._flow.graph.includes(self._flow.head_table.admitted(), start):
                raise UnknownState(f"the state {at} was set aside by a revocation")
            handle._write(start, Draft(NodeKind.BRANCH))
        elif at is not None and not self._flow.graph.includes(handle._base, start):
            raise UsageError(f"the branch {name!r} exists already, and does not come from the state {at}")

    @writing
    def merge(self, branch: str) -> str:
        """Bring a branch's nodes, its rewinds included, into the base. Returns the id of the resulting state."""
        other = self._flow.heads(check_name(branch, "branch name"))
        if not other:
            raise UnknownFlow(f"flow {self.name!r} has no branch {branch!r} here")
        if self._flow.graph.includes(self._base, other):
            return self.base
        return self._write(self._flow.graph.reduce([*self._base, *other]), Draft(NodeKind.MERGE))

    def erase(
        self,
        text: str | None = None,
        *,
        path: Any = None,
        paths: Iterable[Any] | None = None,
        everything: bool = False,
        dry_run: bool = False,
        finish: bool = True,
    ) -> Erasure:
        """Remove records for good, from every state of every branch, on every replica.

        It takes those known here that hold `text`, those at and below `path` or any of `paths`, or `everything`.
        Records that this device may not erase stay, and are listed as refused. With `dry_run` nothing changes.
        `finish=False` leaves the rewriting of the folder's files to the next erasure, so that several share it.
        """
        if (text is not None) + (path is not None) + (paths is not None) + (everything is True) != 1:
            raise UsageError("erase takes exactly one of a text, path=, paths= and everything=True")
        if text is not None and (type(text) is not str or len(text.strip()) < 2):
            raise InvalidValue("the text to erase must be a str of at least two characters")
        if text is not None and len(text) > MAX_SOUGHT_CHARS:
            raise LimitExceeded(f"the text to erase is over {MAX_SOUGHT_CHARS} characters: give a part of it, or path=")
        if isinstance(paths, str | bytes | tuple):
            raise InvalidValue("paths takes a list of paths: pass one path as path=")
        path = {as_path(path)} if path is not None else None if paths is None else set(map(as_path, paths))
        try:
            erasure = self._erase(text, path, dry_run, fetch=True)
        except Evicted:
            erasure = self._erase(text, path, dry_run, fetch=False)
        clean = finish and self._store.cleanup.finish() and self._store.store.setting("fragments") is None
        return replace(erasure, traces=not (clean or dry_run))

    @writing
    def _erase(self, text: str | None, path: Any, dry_run: bool, fetch: bool) -> Erasure:
        erasure, warrants = plan_erasure(self._store, self._flow, text, path, fetch)
        if not dry_run:
            self._check_writable()
        if warrants and not dry_run:
            if text is not None and any(record.path[:1] in (("events",), ("values",)) for record in erasure.records):
                self._keep_threads_whole(text, fetch)
            # On the base, like any write: it must not make this handle seem to have read more than it has.
            position = self._author.erase(self._flow, self._branch, self._base, warrants)
            self._move_base((position,))
            self._wrote(Draft(NodeKind.ERASE))
        return erasure

    def _keep_threads_whole(self, text: str, fetch: bool) -> None:
        """Before the erasure, so that a crash loses nothing. On the present, and without moving the base."""
        from .erase.search import thread_replacements

        host, flow, heads = self._store, self._flow, self._flow.heads(self._branch)
        searched = flow if fetch else cast(OpenFlow, Offline(flow))
        for delta in thread_replacements(searched, text, erasable_authors(host, flow), State(host, flow, heads)):
            operations = [*self._plan(heads, delta), Operation(Kind.META, (), values.encode({"rewritten": True}))]
            heads = (self._author.write(flow, self._branch, heads, Draft(NodeKind.UPDATE, operations)),)

    def _submit(self, state_id: str | None, delta: Delta, write: Callable[[str | None, Delta], str]) -> str:
        """A device redacts the delta first."""
        return write(state_id, delta)

    def _meta(self, meta: dict[Any, Any] | None) -> list[Operation]:
        if meta is None:
            return []
        if type(meta) is not dict:
            raise InvalidValue(f"meta must be a dict, not a {type(meta).__name__}")
        values.measure(meta, ("meta",))
        return [Operation(Kind.META, (), values.encode(meta, ("meta",)))]

    def _is_checkpoint(self, base: Heads, operations: list[Operation], given: bool | None) -> bool:
        return bool(given)

    def _check_writable(self) -> None:
        """Raises NotAllowed."""

    def _wrote(self, draft: Draft) -> None:
        """Called once a node is committed and has become the base."""

    def _own_state(self, state_id: str) -> Heads:
        if state_id is None:
            raise UnknownState("a state id is a str, not None")
        heads = self._state(state_id)
        if heads != self._base and not self._in_branch(heads):
            raise UnknownState(
                f"the state {state_id} is not part of the branch {self._branch!r}: merge its branch first"
            )
        return heads

    def _in_branch(self, heads: Heads) -> bool:
        """A member's node is part of the branch that it was written to, which spares reading all of its heads."""
        flow, revoked = self._flow, self._store.trust.revoked
        if all(header.branch == self._branch and header.author not in revoked for header in map(flow.header, heads)):
            return True
        return flow.graph.includes(flow.heads(self._branch), heads)

    def _plan(self, base: Heads, delta: Delta) -> list[Operation]:
        source = self._flow.at_hand
        try:
            return plan(self._flow.engine.root(base), delta, source)
        except DamagedCache:
            return plan(self._flow.engine.rebuild(base), delta, source)

    def _write(self, base: Heads, draft: Draft, target: Heads = ()) -> str:
        self._check_writable()
        self._move_base((self._author.write(self._flow, self._branch, base, draft, target),))
        self._wrote(draft)
        return self._base_id

    def __repr__(self) -> str:
        return f"<Flow {self.name!r} on branch {self._branch!r}>"
