"""A device's handle on one branch of a flow."""

from __future__ import annotations

import hmac
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ..proto.errors import InvalidValue
from ..proto.names import check_name
from ..proto.nodes import Flag, NodeKind
from ..proto.records import Operation
from ..sync.flow.erase.derived import SALT, SALT_BYTES
from ..sync.flow.erase.plan import sign_warrants
from ..sync.flow.reader import FlowReader, fetching, writing
from ..sync.flow.state import State
from ..sync.flow.writer import Delta, FlowWriter
from ..sync.graph.ancestry import Heads
from ..sync.history.authoring import Draft
from ..sync.history.open_flow import OpenFlow
from ..sync.history.verification import Progress, verify_flow
from .redaction.policy import Redacted, Redaction
from .redaction.streams import Streams
from .redaction.tag_keys import with_fingerprint
from .watching import Change, Watch

if TYPE_CHECKING:
    from .replica import Replica

_salt_nodes: WeakKeyDictionary[OpenFlow, bytes] = WeakKeyDictionary()  # one serves all of a process's handles


class Flow(FlowWriter):
    """Made by `Replica.flow`.

    A write replaces only what its writer had read, so each handle has a base: the state that `update(delta)` builds on.
    Only opening the handle, `get()` and the handle's own writes move it. Threads may share a handle, and then name the
    state that they read: `update(state.id, delta)`.
    """

    def __init__(self, replica: Replica, flow: OpenFlow, branch: str) -> None:
        super().__init__(replica._store, replica._author, flow, branch)
        self._replica = replica
        replica._handles.add(self)

    @property
    def replica(self) -> Replica:
        return self._replica

    @writing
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

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes through this handle together, or none of them.

        The whole replica waits for the block, so do nothing in it but read and write: no network, and no other lock.
        """
        with self._store.database.update_lock(), self._lock:
            self._catch_up()
            base = self._base
            try:
                with self._flow.database.write(flows=[self.name]):
                    yield
            except BaseException:
                self._replica._checkpoints.forget()
                self._move_base(base)
                raise

    @writing
    def undo(self, node_ids: Iterable[str]) -> str:
        """Abandon these updates as a rewind would, and let all else stand, in one transaction. Returns the new base.

        The result is the same as if the others' writes had arrived only after the rewind.
        """
        if isinstance(node_ids, str):
            raise InvalidValue("undo takes a list of node ids, not one")
        graph = self._flow.graph
        runs: dict[int, Heads] = {}  # by the last node of each, the parents of its first
        headers = {position: self._flow.header(position) for position in map(self._position, node_ids)}
        for position, header in sorted(headers.items(), key=lambda pair: pair[1].generation):
            if header.kind != NodeKind.UPDATE or not graph.includes(self._flow.heads(self._branch), (position,)):
                raise InvalidValue(f"the node {self._flow.id_of(position).hex()} is no update of this branch")
            parents = tuple(graph.parents(position))
            runs[position] = runs.pop(parents[0], parents) if len(parents) == 1 else parents
        with self.transaction():
            # A rewind undoes only what it has seen. So each unbroken run gets one of its own, on the run's last node.
            heads = list(self._base)
            for last, before in runs.items():
                self._write((last,), Draft(NodeKind.REWIND), graph.reduce(before))
                heads += self._base
            self._move_base(graph.reduce(heads))
        return self.base

    @writing
    def digest(self, data: bytes) -> list[int]:
        """A salted hash of `data` to store in this flow, for `matches`. Every erasure takes the salts, so that no
        digest can confirm a guess afterwards. A new salt is written as a node without changes.
        """
        node = _salt_nodes.get(self._flow, b"")
        if (secret := self._secret(node)) is None:
            meta = super()._meta({SALT: secrets.token_bytes(SALT_BYTES)})
            node = _salt_nodes[self._flow] = bytes.fromhex(self._write(self._base, Draft(NodeKind.UPDATE, meta)))
            secret = self._secret(node)
        assert secret is not None
        # Numbers, which no redaction's detector reads.
        return [int.from_bytes(part, "big") for part in (node, _mac(secret, b""), _mac(secret, b"=" + data))]

    @fetching
    def matches(self, digest: Sequence[int], data: bytes) -> bool | None:
        """Whether `digest` is of `data`. None if nobody can tell: after an erasure, or under another redaction key."""
        match digest:
            case [int(node), int(check), int(expected)] if 0 <= node < 1 << 256:
                secret = self._secret(node.to_bytes(32, "big"))
                if secret is not None and int.from_bytes(_mac(secret, b""), "big") == check:
                    return int.from_bytes(_mac(secret, b"=" + data), "big") == expected
        return None

    def _secret(self, node: bytes) -> bytes | None:
        """Under a redaction the salt alone must not do: the data may be just what the flow was not to hold."""
        if not (position := node and self._flow.position_of(node)):
            return None
        salt = self._describe(self._flow.node(position), False).meta.get(SALT)
        if type(salt) is not bytes:
            return None
        return salt if self._replica.redaction is None else self._replica.redaction.keyed(salt)

    def _submit(self, state_id: str | None, delta: Delta, write: Callable[[str | None, Delta], str]) -> str:
        policy = self._replica.redaction
        if policy is None:
            return write(state_id, delta)
        if type(delta) is Redacted or not isinstance(delta, Mapping):
            return write(state_id, policy._delta(delta))
        streams, joined = self._join_pieces(policy, state_id, delta)
        if not streams.targets:
            node = write(state_id, policy._delta(joined))
        else:
            with self.transaction():
                streams, joined = self._join_pieces(policy, state_id, delta)  # another thread may have written
                if warrants := sign_warrants(self._store, self._flow, streams.targets):
                    self._check_writable()
                    self._move_base((self._author.erase(self._flow, self._branch, streams.base, warrants),))
                    state_id = None
                node = write(state_id, policy._delta(joined))
            self._wrote(Draft(NodeKind.ERASE))
            if not self._flow.database.is_writing():  # otherwise the next sync, erasure or opening does it
                self._store.cleanup.finish()
        with self._lock:
            streams.written()
        return node

    @fetching
    def _join_pieces(self, policy: Redaction, state_id: str | None, delta: Delta) -> tuple[Streams, Delta]:
        streams = Streams(
            policy, self._store, self._flow, self._base if state_id is None else self._own_state(state_id)
        )
        return streams, streams.joined(delta)

    def _meta(self, meta: dict[Any, Any] | None) -> list[Operation]:
        policy = self._replica.redaction
        return super()._meta(policy._meta(meta) if policy is not None and type(meta) is dict else meta)

    def _write(self, base: Heads, draft: Draft, target: Heads = ()) -> str:
        if (policy := self._replica.redaction) is not None:
            draft = draft._replace(operations=with_fingerprint(policy, self._flow, base, draft.operations))
        return super()._write(base, draft, target)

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


def _mac(secret: bytes, data: bytes) -> bytes:
    return hmac.digest(secret, data, "sha256")[:8]


class CancellableGet:
    """A `get()` that leaves the base alone if its caller gives up. A write must not replace what nobody has read."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._deciding = threading.Lock()
        self._cancelled = False
        self._moved: tuple[tuple[Heads, str, int], str] | None = None  # the base before, and the id of the new one

    def run(self) -> State:
        flow = self._flow
        with flow._store.database.lock:
            state = flow.peek()  # the slow part, during which `cancel` does not wait
            with self._deciding:
                if not self._cancelled:
                    before, state = (flow._base, flow._base_id, flow._base_revision), flow.get()
                    self._moved = before, state.id
        return state

    def cancel(self) -> None:
        flow = self._flow
        with self._deciding:
            self._cancelled = True
        if self._moved:
            with flow._store.database.lock:
                if flow._base_id == self._moved[1]:
                    flow._base, flow._base_id, flow._base_revision = self._moved[0]
