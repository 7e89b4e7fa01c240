"""A handle on one branch of a flow, for reading and writing. Devices and the aggregator share it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, overload

from ...proto import values
from ...proto.errors import Evicted, InvalidValue, LimitExceeded, UnknownFlow, UsageError
from ...proto.names import check_name
from ...proto.nodes import NodeKind
from ...proto.records import Kind, Operation
from ...proto.values import Path
from ..document.cells import EMPTY_SET, TEXTS
from ..document.combining.spending import stock_of
from ..document.deltas import Atomic, Text
from ..document.planning import as_path
from ..history.authoring import Draft
from ..history.values import IfAbsent, Values
from .erase.plan import Erasure, erasable_authors, plan_erasure
from .reader import FlowReader, fetching, writing
from .retries import write_once
from .state import Candidate, State
from .writable import Delta, WritableBranch

MAX_SOUGHT_CHARS = 1 << 20


class FlowWriter(FlowReader):
    """A write replaces only what its writer had read, so each handle keeps its last read, whose id is `base`.

    Only opening the handle, `get()` and the handle's own writes move it. Threads may share a handle, and then name the
    state that they read: `update(state.id, delta)`.
    """

    internal: WritableBranch

    @property
    def base(self) -> str:
        """The id of the state that `update(delta)` builds on."""
        if self.internal.is_behind:
            self.branches()  # like any read, it catches up
        return self.internal.last_read_id

    @fetching
    def get(self, state_id: str | None = None) -> State:
        """The state with this id, or else the merged present, which then becomes the base.

        Raises UnknownState for an id that is not held here.
        """
        heads = self.internal.heads_of(state_id)
        state = State(self.internal, heads)
        if state_id is None:
            self.internal.pin(heads, state.id)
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
        key: str | None = None,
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
        key: str | None = None,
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
        key: str | None = None,
    ) -> str:
        """Write a delta on the base, or on a named state, and return the new state's id once it is on disk.

        `checkpoint` overrides the automatic choice, which never falls on a `non_deterministic` update.
        `meta` is signed with the node but is no part of the state. Raises InvalidValue, UnknownState, NotAllowed or
        StorageError, and then has written nothing.

        If this replica has used `key` on this branch before, it returns that node's id and writes nothing, also after a
        restart or a rewind. It raises UsageError if the delta was another.
        """
        state_id, delta = (None, first) if second is None else (first, second)
        branch = self.internal
        delta, options = branch.host.lowered(delta), branch.options(checkpoint, meta, origin, non_deterministic)
        if key is None:
            return branch.submit(state_id, delta, options)
        return write_once(branch, key, delta, partial(branch.submit, state_id, delta, options))

    @writing
    def rewind(self, state_id: str, *, meta: dict[Any, Any] | None = None) -> str:
        """Write a node whose values are those of an earlier state. It undoes only what the base holds."""
        branch = self.internal
        return branch.write(branch.last_read, Draft(NodeKind.REWIND, branch.meta(meta)), branch.own_heads(state_id))

    def resolve(self, path: Any, choice: Callable[[list[Any]], Any] | Any) -> str:
        """End a conflict by writing `choice`, or what it returns for the list of the candidates' values.

        It settles the conflict as the base has it. If the base has none at `path`, it reads the present first.
        Raises UsageError if that has none either.
        """
        path = as_path(path)
        state = self.get(self.base)
        if path not in state.internal.conflicts(False, path):
            state = self.peek()
        candidates = state.internal.conflicts(callable(choice), path).get(path)
        if candidates is None:
            raise UsageError(f"flow {self.name!r} has no conflict at {values.show_path(path)}")
        value = choice([candidate.value for candidate in candidates]) if callable(choice) else choice
        taken = next((one for one in candidates if one.value is value), None)
        return self.update(state.id, {path: as_written(state, path, taken) if taken else value})

    @writing
    def merge(self, branch: str) -> str:
        """Bring a branch's nodes, its rewinds included, into the base. Returns the id of the resulting state."""
        own, graph = self.internal, self.internal.flow.graph
        other = own.flow.heads(check_name(branch, "branch name"))
        if not other:
            raise UnknownFlow(f"flow {self.name!r} has no branch {branch!r} here")
        if graph.includes(own.last_read, other):
            return self.base
        return own.write(graph.reduce([*own.last_read, *other]), Draft(NodeKind.MERGE))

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
        if not dry_run:
            self.internal.policy.before_erasure(self.internal)
        try:
            erasure = self._erase(text, path, dry_run, IfAbsent.FETCH)
        except Evicted:
            erasure = self._erase(text, path, dry_run, IfAbsent.COLLECT)
        host = self.internal.host
        clean = finish and host.cleanup.finish() and host.store.setting("fragments") is None
        return replace(erasure, traces=not (clean or dry_run))

    @writing
    def _erase(self, text: str | None, paths: set[Path] | None, dry_run: bool, if_absent: IfAbsent) -> Erasure:
        branch = self.internal
        source = Values(branch.flow, if_absent)
        erase = partial(self._erase_from, source, text, paths, dry_run)
        return branch.policy.erase(branch, source, (text, paths), dry_run, erase)

    def _erase_from(self, source: Values, text: str | None, paths: set[Path] | None, dry_run: bool) -> Erasure:
        branch = self.internal
        erasure, warrants = plan_erasure(branch.host, source, text, paths, changes_base=not dry_run)
        if not dry_run:
            branch.policy.check_writable(self.name)
        if warrants and not dry_run:
            if text is not None and any(record.path[:1] in (("events",), ("values",)) for record in erasure.records):
                self._keep_threads_whole(source, text)
            branch.erase(branch.last_read, warrants)  # not on the present: the handle has not read that
            branch.policy.wrote(branch, Draft(NodeKind.ERASE))
        return erasure

    def _keep_threads_whole(self, source: Values, text: str) -> None:
        """Before the erasure, so that a crash loses nothing. On the present, and without moving the last read."""
        from .erase.search import thread_replacements

        branch, flow = self.internal, source.flow
        heads = flow.heads(branch.name)
        for delta in thread_replacements(source, text, erasable_authors(branch.host, flow), State(branch, heads)):
            operations = [*branch.plan(heads, delta), Operation(Kind.META, (), values.encode({"rewritten": True}))]
            heads = (branch.author.write(flow, branch.name, heads, Draft(NodeKind.UPDATE, operations)),)

    def __repr__(self) -> str:
        return f"<Flow {self.name!r} on branch {self.internal.name!r}>"


def as_written(state: State, path: Path, taken: Candidate) -> Any:
    """The value to write so that a conflict's chosen side goes on merging as its writer meant it to."""
    flow = state.internal.flow
    with flow.database.lock:
        position = flow.position_of(bytes.fromhex(taken.node))
        if stock_of(state.internal.root.at(path)).newest == position:
            raise UsageError(
                f"assigning its value would end the stock at {values.show_path(path)}: "
                "Allot what an overdrawn share lacks, or delete the stock and allot it anew"
            )
        for write in state.internal.root.at(path).writes:
            if write.position == position and write.kind in TEXTS and type(taken.value) is str:
                return Text(taken.value)
            if write.position == position and write.kind is Kind.SET and write.value != EMPTY_SET:
                return Atomic(taken.value) if type(taken.value) in (dict, set) else taken.value
    return taken.value
