"""Making, signing and storing new nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from ...proto.errors import Evicted, LimitExceeded, Revoked, StorageError
from ...proto.limits import INLINE_BODY_BYTES, INLINE_VALUE_BYTES, MAX_GENERATION, MAX_PARENTS
from ...proto.nodes import NODE, ORIGINS, Header, NodeKind, SealedNode, node_id
from ...proto.parcels import wrap
from ...proto.records import (
    SEED_BYTES,
    Body,
    Form,
    Kind,
    Operation,
    Reference,
    can_grow,
    extends,
    is_reference,
    node_version,
    read_reference,
    split,
    split_growing,
)
from ...proto.tensors import form_of
from ..graph.ancestry import Heads, top_generation
from ..storage.flow_log import chunks_of
from ..storage.folder.room import Purpose
from .erasing.erasure import Eraser
from .host import Host
from .open_flow import OpenFlow
from .own_line import OwnLine
from .shrinking.removal import kept_error

_AS_IT_IS = nullcontext()
_ERASE = Kind.ERASE
_REVISING = NodeKind.REWIND, NodeKind.ERASE


class Draft(NamedTuple):
    kind: NodeKind
    operations: Sequence[Operation] = ()
    flags: int = 0
    origin: int = ORIGINS.index("agent")
    time_s: float | None = None
    """None is now."""
    check: Callable[[], None] | None = None
    """May refuse the node. It runs in the node's transaction, so no other process can write meanwhile."""


def _referring(flow: OpenFlow, operation: Operation, parts: list[bytes]) -> Operation:
    """Store the parts of its value, and name them in its place."""
    form = form_of(operation.value or b"") if operation.kind in (Kind.SET, Kind.APPEND, Kind.ITEM) else Form.OTHER
    return operation._replace(value=Reference(sum(map(len, parts)), form, flow.chunks.add(parts)).encode())


class Outdated(Exception):
    """Another process has revised the flow since the node was planned."""


class Unstaged(Exception):
    """An erasure or a compaction has swept away chunks that were stored ahead of their node."""


class Author:
    def __init__(self, host: Host) -> None:
        self._host, self._signer = host, host.signer
        self._environment = host.environment
        self._line: OwnLine | None = None

    def write(self, flow: OpenFlow, branch: str, base: Heads, draft: Draft, target: Heads = ()) -> int:
        """Commit a node on `base`, with join nodes before it where needed. `target` is for a rewind."""
        operations = draft.operations
        large: dict[int, list[bytes]] = {}
        staged: list[bytes] = []
        for n, (kind, _, value) in enumerate(operations):
            if value and is_reference(value):
                staged += read_reference(value).chunks
            elif kind is _ERASE or (value and len(value) > INLINE_VALUE_BYTES and kind is not Kind.EDIT):
                large[n] = self._parts(flow, base, operations[n])
        if self._line and base == (self._line.end,) and not (large or staged or target or draft.check):
            position, size_bytes = self._add(flow, branch, base, draft, operations, ())  # the line's first was checked
        else:
            with self._undone_alone(flow) if flow.trims else _AS_IT_IS:
                position, size_bytes, operations = self._commit(flow, branch, base, draft, target, large, staged)
        if draft.kind not in _REVISING:
            try:
                flow.engine.wrote(base, position, operations, size_bytes)
            except StorageError:
                return position  # the node is committed, and the next read reports whatever is wrong
        return position

    def _commit(
        self,
        flow: OpenFlow,
        branch: str,
        base: Heads,
        draft: Draft,
        target: Heads,
        large: dict[int, list[bytes]],
        staged: list[bytes],
    ) -> tuple[int, int, Sequence[Operation]]:
        """Returns the node's position and size, and its operations as they are stored."""
        operations, revision = draft.operations, flow.revision
        with flow.database.write(flows=[flow.name]):
            self._host.refresh(flow)
            if flow.revision != revision:
                raise Outdated
            if flow.deleted:
                raise kept_error(flow.name)
            if self._signer.key in self._host.trust.revoked:
                raise Revoked("this device's key is revoked: give it a new one with `flowstate rekey`")
            if staged and None in map(flow.chunks.state, staged):  # a moved item's may be evicted
                raise Unstaged
            if draft.check:
                draft.check()
            parents = base
            if target or len(base) > MAX_PARENTS:
                room = MAX_PARENTS // 2 if target else MAX_PARENTS
                parents, target = self._fold(flow, branch, base, room), self._fold(flow, branch, target, room)
            if large:
                operations = [
                    _referring(flow, one, large[n]) if n in large else one for n, one in enumerate(operations)
                ]
            flow.database.spend_on(Purpose.UPKEEP if draft.kind is NodeKind.ERASE else Purpose.OWN)
            self._host.listener.writing(flow.name)
            if not flow.written_here:
                flow.database.run(
                    "INSERT INTO writers VALUES (?, ?) ON CONFLICT DO NOTHING", self._signer.key, flow.number
                )
                flow.written_here = True
            position, size_bytes = self._add(flow, branch, {*parents, *target}, draft, operations, target)
            is_checked = flow.trims and draft.kind is not NodeKind.ERASE  # which is, once it is carried out
            if is_checked and (draft.kind is not NodeKind.UPDATE or flow.heads(branch) != (position,)):
                flow.check_present()
            return position, size_bytes, operations

    @contextmanager
    def _undone_alone(self, flow: OpenFlow) -> Iterator[None]:
        """Above a base a write can fail once its node is stored, and a transaction's block may catch that and go on."""
        if self._line or not flow.database.is_writing():
            yield
            return
        flow.database.run("SAVEPOINT node")
        try:
            yield
        except Evicted:
            flow.database.run("ROLLBACK TO node")
            flow.database.run("RELEASE node")
            self._host.drop_caches()
            raise
        flow.database.run("RELEASE node")

    @property
    def is_in_line(self) -> bool:
        return self._line is not None

    @contextmanager
    def line(self, flow: OpenFlow) -> Iterator[None]:
        """Inside a transaction that a failure rolls back: store the block's updates together, under few signatures."""
        self._line = line = OwnLine(flow, self._signer, self._environment.random)
        flow.before_read = line.store
        try:
            yield
            line.store()
            if flow.trims:
                flow.check_present()
        finally:
            self._line = flow.before_read = None

    def erase(self, flow: OpenFlow, branch: str, base: Heads, warrants: Sequence[bytes]) -> int:
        """Commit an erase node and carry it out, in one transaction."""
        with self._undone_alone(flow), flow.database.write(flows=[flow.name]):
            draft = Draft(NodeKind.ERASE, [Operation(Kind.ERASE, (), warrant) for warrant in warrants])
            position, eraser = self.write(flow, branch, base, draft), Eraser(self._host, flow)
            eraser.honour(position)
            eraser.finish()
        return position

    def _fold(self, flow: OpenFlow, branch: str, heads: Heads, room: int) -> Heads:
        while len(heads) > room:
            groups = (set(heads[start : start + MAX_PARENTS]) for start in range(0, len(heads), MAX_PARENTS))
            heads = tuple(self._add(flow, branch, group, Draft(NodeKind.JOIN), (), ())[0] for group in groups)
        return heads

    def _parts(self, flow: OpenFlow, base: Heads, operation: Operation) -> list[bytes]:
        """Assigning an ever longer list or text is common, and must not store all of it each time."""
        value = operation.value or b""
        writes = flow.engine.root(base).at(operation.path).writes if operation.kind is Kind.SET else ()
        stored = writes[-1].value if writes else None
        if stored and is_reference(stored) and can_grow(value):
            with suppress(StorageError, Evicted):  # a damaged value can still be replaced
                if extends(value, flow.value(stored) or stored):
                    return split_growing(value)
        return split(value)

    def _add(
        self,
        flow: OpenFlow,
        branch: str,
        parents: Collection[int],
        draft: Draft,
        operations: Sequence[Operation],
        target: Heads,
    ) -> tuple[int, int]:
        ordered = sorted(parents, key=flow.id_of) if len(parents) > 1 else list(parents)
        generation = top_generation(ordered) + 1
        if generation > MAX_GENERATION:
            raise LimitExceeded(f"flow {flow.name!r} has reached {MAX_GENERATION} generations")
        body = Body.build((self._line or self._environment).random(SEED_BYTES), operations)
        data = body.encode()
        header = Header(
            node_version(draft.operations),  # in which large values are still whole
            flow.name,
            branch,
            list(map(flow.id_of, ordered)),
            generation,
            self._signer.key,
            wrap(int((self._environment.clock() if draft.time_s is None else draft.time_s) * 1000)),
            int(draft.kind),
            sum(1 << n for n, parent in enumerate(ordered) if parent in target) if target else 0,
            int(draft.flags),
            draft.origin,
            body.digest(),
        )
        node = node_id(header.encode())
        if not operations and (known := flow.position_of(node)):  # it has no salt, so it repeats under a still clock
            return known, len(data)
        stored = data if len(data) <= INLINE_BODY_BYTES else flow.chunks.add(split(data))
        if chunks := chunks_of(stored, body):
            flow.chunks.use(chunks)
        if line := self._line:
            if ordered == [line.end] and not chunks:
                return line.append(SealedNode(node, header, stored, None)), len(data)
            line.store()
        position = flow.add([SealedNode(node, header, stored, self._signer.sign(NODE, node))], ordered)
        if line:
            line.end = position
        return position, len(data)
