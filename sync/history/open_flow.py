"""A flow's log together with the engine that works out its states, and the caches of both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from ...proto import values
from ...proto.bases import BaseState
from ...proto.errors import DamagedCache, PeerError, UnknownFlow, UpgradeRequired
from ...proto.importing import load
from ...proto.nodes import SealedNode
from ...proto.packing import pack
from ...proto.records import Body, Kind, Operation, Reference, holds_list, is_reference, read_reference
from ...proto.tensors import HEAD_BYTES, layout
from ...proto.values import Path
from ..document.cells import Cell
from ..document.engine import Engine
from ..document.source import Decoder
from ..graph.ancestry import Heads
from ..storage.chunks import Incomplete
from ..storage.flow_log import FlowLog
from ..storage.held_base import save_base
from ..storage.staging_area import WISH, StagingArea
from ..storage.state_cache import StateCache

_CACHED_NODE_BYTES = 512 << 10
_FOLDED_NODES = 256
REMOVED = -2
"""The revision of a flow that was dropped or deleted."""

T = TypeVar("T")


class OpenFlow(FlowLog):
    """The engine's `Source`. Callers hold the database's lock."""

    deleted = False
    """The operator has deleted it, and this device keeps it, to be read only, for its unacknowledged work."""

    def is_by_fleet(self, position: int) -> bool:
        return self.header(position).author == self.fleet()

    def may_have_claims(self) -> bool:
        sql = "SELECT 1 FROM writers WHERE key = ? AND flow = ?"
        return bool((fleet := self.fleet()) and self.database.value(sql, fleet, self.number))

    def check_here(self) -> None:
        if self.revision == REMOVED:
            raise UnknownFlow(f"the flow {self.name!r} was dropped from this replica, or deleted by the operator")
        super().check_here()

    def forget(self) -> None:
        super().forget()
        deleted = self.database.value("SELECT deleted FROM flows WHERE id = ?", self.number)
        if deleted is None:
            self.revision = REMOVED
        else:
            self.deleted = bool(deleted)
        self.state_cache = StateCache(self.database, self.number, self.name, self.revision)
        self.engine = Engine(self)
        self._decoded: dict[int, tuple[int, Sequence[Operation], int]] = {}  # a merge reads its nodes twice
        self._decoded_bytes = self._unfolded = 0
        self._arrived: dict[int, SealedNode] = {}

    def revise(self) -> None:
        """In the caller's transaction: past states may read differently from now on, in every process."""
        self.database.run("UPDATE flows SET revision = revision + 1 WHERE id = ?", self.number)
        self.state_cache.delete_all()
        StagingArea(self.database, self.number).remove_values()
        self.forget()

    def void_base(self) -> None:
        """In the caller's transaction, when its states may be wrong. The flow cannot be read until it has a new one."""
        if self.base:
            save_base(self.database, self.number, self.name, self.base.content._replace(states=[]))
            self.revise()
            self.wish_for_base()

    def wish_for_base(self) -> None:
        """In the caller's transaction. It is the start of a `Wish` of bases/port.py: at the usual depth, held back."""
        StagingArea(self.database, self.number).put(WISH, 0, pack([0, True]))

    @property
    def base_states(self) -> Mapping[Heads, BaseState]:
        return base.states if self.trims and (base := self.base) else {}

    def kept_edit(self, position: int, path: Path) -> bytes:
        if self.base and position in self.base.named:
            edits = self.base.named[position].edits
            found = dict(zip(edits[::2], edits[1::2], strict=True)).get(values.encode(path))
        else:
            ((_, operations, _),) = self.operations(position, position)
            found = {(kind, at): value for kind, at, value in operations}.get((Kind.EDIT, path))
        if found is None:
            raise self.trimmed()
        return found

    def check_present(self) -> None:
        """In the transaction that changed a flow with a base. Raises Trimmed unless each branch can still be read."""
        presents = {}
        for branch in self.branches() if self.base_states else ():
            with suppress(Incomplete, UpgradeRequired):  # a full history would be no better
                self.engine.root(heads := self.heads(branch))
                presents[branch] = heads
        if presents:
            self.engine.secure(presents)

    def with_state(self, heads: Heads, use: Callable[[Cell], T]) -> T:
        """Call `use` with the state's root, and again with a rebuilt one if the state cache turns out damaged."""
        try:
            return use(self.engine.root(heads))
        except DamagedCache:
            return use(self.engine.rebuild(heads))

    def fold(self, arrived: dict[int, SealedNode]) -> None:
        """Apply nodes that were just stored, by position, so that a read need not. A few wait until more have come.

        Only the branch that got the most is worked out: hundreds of branches would hold the lock for many seconds.
        """
        self._unfolded += len(arrived)
        if self._unfolded >= _FOLDED_NODES and not self.evicted:
            self._unfolded, self._arrived = 0, arrived
            try:
                ((branch, _),) = Counter(node.header.branch for node in arrived.values()).most_common(1)
                self.engine.advance(self.heads(branch))
            finally:
                self._arrived = {}

    def operations(self, first: int, last: int) -> Iterator[tuple[int, Sequence[Operation], int]]:
        while first <= last and (known := self._decoded.get(first)):
            yield known
            first += 1
        for position, body, size_bytes in self._bodies(first, last):
            decoded = position, body.operations()[0], size_bytes
            self._decoded_bytes += size_bytes
            if self._decoded_bytes > _CACHED_NODE_BYTES:
                self._decoded, self._decoded_bytes = {}, 0
            else:
                self._decoded[position] = decoded
            yield decoded

    def undecoded(self, first: int, last: int) -> Iterator[tuple[int, Decoder, int]]:
        return ((position, body.net_operations, size_bytes) for position, body, size_bytes in self._bodies(first, last))

    def _bodies(self, first: int, last: int) -> Iterator[tuple[int, Body, int]]:
        incomplete, arrived = self.incomplete, self._arrived
        held = last + 1  # from here on, the nodes are in memory
        while held > first and held - 1 in arrived:
            held -= 1
        for position, node in chain(self.sealed(first, held - 1), [(at, arrived[at]) for at in range(held, last + 1)]):
            if position in incomplete:
                raise self.lacks_records(position)
            body, size_bytes = self.readable(node)
            yield position, body, size_bytes

    def value(self, stored: bytes) -> bytes | None:
        if not is_reference(stored):
            return stored
        data = self._joined(read_reference(stored))
        try:
            values.decode_checked(data)
        except PeerError:
            return None
        return data

    def head(self, stored: bytes) -> bytes:
        if not is_reference(stored):
            return stored
        return bytes(next(self.chunks.contents(read_reference(stored).chunks[:1]))[:HEAD_BYTES])

    def large(self, stored: bytes, unreadable: Any, whole: bool = False) -> Any:
        """The value that a reference stands for. A large array takes no more memory than its own."""
        reference = read_reference(stored)
        parts = self.chunks.contents(reference.chunks)
        found = layout(bytes(next(parts)), reference.size) if reference.is_bulk else None
        if found is None:
            try:
                return values.decode_checked(self._joined(reference))
            except PeerError:
                return unreadable
        numpy = load("numpy")
        array = numpy.empty(*found)
        space, filled = array.reshape(-1).view("u1").data, 0
        for part in parts:
            if filled + len(part) > len(space):
                return unreadable
            space[filled : filled + len(part)] = part
            filled += len(part)
        return array if filled == len(space) else unreadable

    def _joined(self, reference: Reference) -> bytes:
        """Empty if the chunks are not what the reference says."""
        data = self.chunks.join(reference.chunks)
        return data if len(data) == reference.size and holds_list(data) == reference.is_list else b""
