"""A device's handle on one branch of a flow."""

from __future__ import annotations

import hmac
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from ..proto.errors import DiskFull, InvalidValue
from ..proto.nodes import NodeKind
from ..proto.records import Kind, Operation
from ..proto.values import encode
from ..sync.document.planning import as_path
from ..sync.flow.branch import Branch
from ..sync.flow.erase.derived import SALT, SALT_BYTES
from ..sync.flow.leases import Claim, Lease, claim, list_claims
from ..sync.flow.node import describe
from ..sync.flow.reader import FlowReader, fetching, writing
from ..sync.flow.state import State
from ..sync.flow.watching import Change, Watch
from ..sync.flow.writable import WritableBranch
from ..sync.flow.writer import FlowWriter
from ..sync.graph.ancestry import Heads
from ..sync.history.authoring import Draft
from ..sync.history.open_flow import OpenFlow
from ..sync.history.verification import Progress, verify_flow
from .device import Device
from .write_queue import MAX_QUEUED_BYTES, MAX_QUEUED_WRITES, WriteQueue

_salt_nodes: WeakKeyDictionary[OpenFlow, bytes] = WeakKeyDictionary()  # one serves all of a process's handles


class DeviceFlow(FlowWriter):
    """All of `Flow` that does not lead back to its replica."""

    def __init__(self, device: Device, flow: OpenFlow, branch: str) -> None:
        super().__init__(WritableBranch(device.host, flow, branch, device.write_policy))
        self._device = device
        device.handles.add(self)

    @fetching
    def watch(self, callback: Callable[[Change], object]) -> Watch:
        """Call `callback` from a background thread whenever this branch changes, whoever changed it.

        Changes that come quickly are reported as one. Watching does not move the base.
        """
        reader = FlowReader(Branch(self.internal.host, self.internal.flow, self.internal.name))
        self._device.handles.add(reader)
        return self._device.watchers.add(reader, callback)

    @fetching
    def queue(self, *, max_writes: int = MAX_QUEUED_WRITES, max_bytes: int = MAX_QUEUED_BYTES) -> WriteQueue:
        """A queue whose `put` is an `update` that does not wait for the disk. It holds at most this much."""
        return WriteQueue(self._device, self, max_writes, max_bytes)

    def claim(self, path: Any, ttl_s: float | None = None, *, take_over: bool = False) -> Lease:
        """Become the only holder of `path` and all below it, for `ttl_s` seconds or else until released.

        It reads the present, as `get()` does. Raises Claimed if the path is held, and NetworkError offline.
        `take_over` ends a lease of this device's own that is in the way, as one from before a crash.
        """
        if redaction := self._device.redaction:
            path = tuple(map(redaction.key, as_path(path)))
        return claim(self, self._device.syncer.arbiter, path, ttl_s, take_over)

    def claims(self) -> list[Claim]:
        """The flow's leases that have not been ended, as far as this replica has heard, oldest first."""
        return list_claims(self)

    def pin_history(self) -> None:
        """From now on no limit on the folder's size trims this flow's history, because the program reads it.

        `Memory` and the LangGraph classes do this. `keep_s` still applies, and an idle flow may be evicted whole.
        """
        database, number = self.internal.host.database, self.internal.flow.number
        if database.value("SELECT 1 FROM flows WHERE id = ? AND pinned = 0", number):
            with suppress(DiskFull), database.write(durable=False):
                database.run("UPDATE flows SET pinned = 1 WHERE id = ?", number)

    def verify(self, *, progress: Progress | None = None) -> int:
        """Check all that is stored for the flow. Returns the number of nodes; raises Corrupted, naming the node."""
        self._device.syncer.membership()
        return verify_flow(self.internal.host, self.internal.flow, progress)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes to the replica together, or none of them.

        The whole replica waits for the block, so do nothing in it but read and write: no network, and no other lock.
        """
        with self.internal.transaction():
            yield

    @writing
    def undo(self, node_ids: Iterable[str]) -> str:
        """Abandon these updates as a rewind would, and let all else stand, in one transaction. Returns the new base.

        The result is the same as if the others' writes had arrived only after the rewind.
        """
        if isinstance(node_ids, str):
            raise InvalidValue("undo takes a list of node ids, not one")
        branch, flow = self.internal, self.internal.flow
        runs: dict[int, Heads] = {}  # by the last node of each, the parents of its first
        headers = {position: flow.header(position) for position in map(branch.position_of, node_ids)}
        for position, header in sorted(headers.items(), key=lambda pair: pair[1].generation):
            if header.kind != NodeKind.UPDATE or not flow.graph.includes(flow.heads(branch.name), (position,)):
                raise InvalidValue(f"the node {flow.id_of(position).hex()} is no update of this branch")
            parents = tuple(flow.graph.parents(position))
            runs[position] = runs.pop(parents[0], parents) if len(parents) == 1 else parents
        with branch.transaction():
            # A rewind undoes only what it has seen. So each unbroken run gets one of its own, on the run's last node.
            heads = list(branch.last_read)
            for last, before in runs.items():
                branch.write((last,), Draft(NodeKind.REWIND), flow.graph.reduce(before))
                heads += branch.last_read
            branch.note_read(flow.graph.reduce(heads))
        return self.base

    @writing
    def digest(self, data: bytes) -> list[int]:
        """A salted hash of `data` to store in this flow, for `matches`. Every erasure takes the salts, so that no
        digest can confirm a guess afterwards. A new salt is written as a node without changes.
        """
        branch = self.internal
        node = _salt_nodes.get(branch.flow, b"")
        if (secret := self._secret(node)) is None:
            meta = [Operation(Kind.META, (), encode({SALT: secrets.token_bytes(SALT_BYTES)}))]  # never redacted
            node = _salt_nodes[branch.flow] = bytes.fromhex(
                branch.write(branch.last_read, Draft(NodeKind.UPDATE, meta))
            )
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
        flow = self.internal.flow
        if not (position := node and flow.position_of(node)) or flow.is_trimmed(position):
            return None
        salt = describe(self.internal, flow.node(position), False).meta.get(SALT)
        if type(salt) is not bytes:
            return None
        return salt if self._device.redaction is None else self._device.redaction.keyed(salt)


def _mac(secret: bytes, data: bytes) -> bytes:
    return hmac.digest(secret, data, "sha256")[:8]


class CancellableGet:
    """A `get()` that leaves the last read alone if its caller gives up, or a write would replace what nobody saw."""

    def __init__(self, flow: FlowWriter) -> None:
        self._flow = flow
        self._deciding = threading.Lock()
        self._cancelled = False
        self._moved: tuple[tuple[Heads, str, int], str] | None = None  # the last read before, and the id of the new one

    def run(self) -> State:
        flow, branch = self._flow, self._flow.internal
        with branch.lock:
            state = flow.peek()  # the slow part, during which `cancel` does not wait
            with self._deciding:
                if not self._cancelled:
                    before, state = (branch.last_read, branch.last_read_id, branch.read_revision), flow.get()
                    self._moved = before, state.id
        return state

    def cancel(self) -> None:
        branch = self._flow.internal
        with self._deciding:
            self._cancelled = True
        if self._moved:
            with branch.lock:
                if branch.last_read_id == self._moved[1]:
                    branch.last_read, branch.last_read_id, branch.read_revision = self._moved[0]
