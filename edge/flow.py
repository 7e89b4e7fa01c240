"""A device's handle on one branch of a flow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..proto.names import check_name
from ..proto.nodes import Flag, NodeKind
from ..proto.records import Operation
from ..sync.flow.reader import FlowReader, fetching
from ..sync.flow.writer import Delta, FlowWriter
from ..sync.graph.ancestry import Heads
from ..sync.history.authoring import Draft
from ..sync.history.verification import Progress, verify_flow
from ..sync.storage.flow_log import FlowStore
from .watching import Change, Watch

if TYPE_CHECKING:
    from .replica import Replica


class Flow(FlowWriter):
    """Made by `Replica.flow`.

    A write replaces only what its writer had read, so each handle has a base: the state that `update(delta)` builds on.
    Only opening the handle, `get()` and the handle's own writes move it. Threads may share a handle, and then name the
    state that they read: `update(state.id, delta)`.
    """

    def __init__(self, replica: Replica, flow: FlowStore, branch: str) -> None:
        super().__init__(replica._store, replica._author, flow, branch)
        self._replica = replica
        replica._handles.add(self)

    @property
    def replica(self) -> Replica:
        return self._replica

    @fetching
    def branch(self, name: str, at: str | None = None) -> Flow:
        """A handle on the branch of this name. A new branch starts from the state `at`, or else from the base."""
        handle = Flow(self._replica, self._flow, check_name(name, "branch name"))
        self._start_branch(handle, at)
        return handle

    @fetching
    def watch(self, callback: Callable[[Change], object]) -> Watch:
        """Call `callback` from a background thread whenever this branch changes, whoever changed it.

        Changes that come quickly are reported as one. Watching does not move the base.
        """
        reader = FlowReader(self._store, self._flow, self._branch)
        self._replica._handles.add(reader)
        return self._replica._watchers.add(reader, callback)

    def verify(self, *, progress: Progress | None = None) -> int:
        """Check all that is stored for the flow. Returns the number of nodes; raises Corrupted, naming the node."""
        self._replica._syncer.membership()
        return verify_flow(self._store, self._flow, progress)

    def _redacted(self, delta: Delta) -> Delta:
        policy = self._replica.redaction
        return delta if policy is None else policy._delta(delta)

    def _meta(self, meta: dict[Any, Any] | None) -> list[Operation]:
        policy = self._replica.redaction
        return super()._meta(policy._meta(meta) if policy is not None and type(meta) is dict else meta)

    def _is_checkpoint(self, base: Heads, operations: list[Operation], given: bool | None) -> bool:
        return self._replica._checkpoints.decide(self, self._flow.at_hand, base, operations, given)

    def _check_writable(self) -> None:
        self._replica._check_writable(self._flow.name)

    def _wrote(self, draft: Draft) -> None:
        if draft.kind is NodeKind.UPDATE:
            self._replica._checkpoints.wrote(self, self._base, bool(draft.flags & Flag.CHECKPOINT))
        elif draft.kind is NodeKind.REWIND:
            self._replica._checkpoints.forget(self)
        self._replica._wrote()
