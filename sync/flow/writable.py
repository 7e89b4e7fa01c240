"""What a handle writes through: a branch, the state that it last read, and its owner's policy."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ...proto import values
from ...proto.errors import Evicted, InvalidValue, StorageError, UnknownState, UsageError
from ...proto.nodes import ORIGINS, Flag, NodeKind
from ...proto.records import LOWERING, Kind, Operation, claims_first
from ...proto.values import Path
from ..document.combining.spending import check_rewind, check_spending
from ..document.delta_checks import check_delta, is_small
from ..document.planning import plan
from ..document.routes.editing import Editors, ListEditor
from ..document.routes.rewinding import after_rewind
from ..graph.ancestry import Heads
from ..history.authoring import Author, Draft, Unstaged
from ..history.bases.keeping import known_nodes
from ..history.host import Host, Transaction
from ..history.lapsing import may_lapse
from ..history.open_flow import OpenFlow
from ..history.staging import Staging, has_large_array
from ..history.values import IfAbsent, Values
from ..storage.chunks import Trimmed
from .branch import ROOT, Branch, state_id_of
from .erase.plan import Erasure
from .unread import Unread, UnreadValue

PINNED_WRITES = 64
"""After so many writes without a read a handle counts as a sensor's, whose last read must not hold up trimming."""

T = TypeVar("T")
Delta = Mapping[Any, Any]
Write = Callable[[str | None, Delta], str]
"""Writes a delta on a state, or with None on the last read, and returns the new state's id."""

_STAGING_ATTEMPTS = 3
_BELOW_BASE = ((1 << 62) + 1,)
"""Stands for a last read whose nodes are no longer known here. No segment has that number, so using it raises."""
_UPDATE, _REWIND = NodeKind.UPDATE, NodeKind.REWIND


class UpdateOptions(NamedTuple):
    meta: list[Operation]
    checkpoint: bool | None
    origin: int
    flags: int
    time_s: float | None


class _Pin(NamedTuple):
    slot: int
    release: Callable[[], object]


Sought = tuple[str | None, set[Path] | None]
"""What an erasure looks for: a text, or paths, or with neither everything."""


class WritePolicy:
    """What a handle's owner adds to a write. This one adds nothing."""

    def check_writable(self, flow: str) -> None:
        """Raises NotAllowed."""

    def submit(self, branch: WritableBranch, state_id: str | None, delta: Delta, write: Write) -> str:
        """The whole of an update, without the lock. It may change the delta."""
        return write(state_id, delta)

    def redacted(self, delta: Delta) -> Delta:
        """By itself, whatever the flow holds."""
        return delta

    def meta(self, meta: dict[Any, Any]) -> dict[Any, Any]:
        return meta

    def is_checkpoint(self, branch: Branch, base: Heads, operations: list[Operation], given: bool | None) -> bool:
        return bool(given)

    def amend(self, flow: OpenFlow, base: Heads, draft: Draft) -> Draft:
        """The last step before a node is signed."""
        return draft

    def before_erasure(self, branch: WritableBranch) -> None:
        """Without the lock, and not in a dry run."""

    def erase(
        self, branch: WritableBranch, source: Values, sought: Sought, dry_run: bool, erase: Callable[[], Erasure]
    ) -> Erasure:
        """The whole of an erasure, under the lock."""
        return erase()

    def wrote(self, branch: WritableBranch, draft: Draft) -> None:
        """Once the node is stored and has become the last read."""

    def rolled_back(self) -> None:
        """A transaction has failed, and with it the writes that `wrote` was told of."""


class WritableBranch(Branch):
    last_read: Heads
    last_read_id: str

    def __init__(self, host: Host, flow: OpenFlow, name: str, policy: WritePolicy) -> None:
        super().__init__(host, flow, name)
        self.author, self.policy, self._values = Author(host), policy, Values(flow, IfAbsent.SKIP)
        self._pin: _Pin | None = None
        self._pinned_writes = 0
        self.unread, self.skips_read = Unread(), 0  # a read makes up for the skips before it
        self._restore((), ROOT, 0)
        self.note_read(flow.heads(name))
        host.writers.add(self)

    def run(self, action: Callable[[], T], writes: bool = False) -> T:
        if writes and self.host.queues:
            self._after_queued()
        return super().run(action, writes)

    def _after_queued(self) -> None:
        for wait in list(self.host.queues.values()):
            wait(self.flow)

    def note_read(self, heads: Heads, state_id: str | None = None) -> None:
        if (transaction := self.host.transaction) and self not in transaction.restore:
            transaction.restore[self] = partial(self._restore, self.last_read, self.last_read_id, self.skips_read)
        self.last_read, self.last_read_id = heads, state_id or state_id_of(self.flow, heads)
        self.read_revision = self.flow.revision
        if self._pin:
            self._pinned_writes -= 1
            self._move_pin(self._pin)

    def pin(self, heads: Heads, state_id: str) -> None:
        """Note a read whose values the user gets. No trim then takes what a write on it needs."""
        if self._pin is None:
            slot = self.host.pins.take()
            self._pin = _Pin(slot, weakref.finalize(self, self.host.pins.release, slot))
        self._pinned_writes = PINNED_WRITES + 1
        self.note_read(heads, state_id)
        self.skips_read = self.unread.skips

    def _move_pin(self, pin: _Pin) -> None:
        if self._pinned_writes > 0:
            self.host.pins.put(pin.slot, self.flow.number, self.name, self.last_read_id)
        else:
            pin.release()
            self._pin = None

    def _restore(self, heads: Heads, state_id: str, skips_read: int) -> None:
        self.skips_read = skips_read
        self.last_read, self.last_read_id, self.read_revision = heads, state_id, -1  # so the next use catches up
        if self._pin:
            self._move_pin(self._pin)

    @property
    def is_behind(self) -> bool:
        return self.read_revision != self.flow.revision

    def catch_up(self) -> None:
        super().catch_up()
        if self.is_behind:  # what a revocation has set aside leaves the last read
            flow, ids = self.flow, self.last_read_id.split("+") if self.last_read else []
            try:
                read = flow.positions([bytes.fromhex(node) for node in ids])
            except Trimmed:
                return self.note_read(_BELOW_BASE, self.last_read_id)
            self.note_read(flow.graph.without(read, flow.graph.unseen(read, flow.head_table.admitted())))

    def note_needs(self, error: Trimmed, asked: str | None, writes: bool) -> None:
        super().note_needs(error, asked, writes)
        if writes and self.last_read != self.flow.heads(self.name):
            error.writes.append(self.last_read_id)

    def own_heads(self, state_id: str) -> Heads:
        """Like `heads_of`, for a state that this branch may build on."""
        if state_id is None:
            raise UnknownState("a state id is a str, not None")
        heads = self.heads_of(state_id)
        if heads != self.last_read and not self._includes(heads):
            raise UnknownState(f"the state {state_id} is not part of the branch {self.name!r}: merge its branch first")
        return heads

    def _includes(self, heads: Heads) -> bool:
        """A member's node is part of the branch that it was written to, which spares reading all of its heads."""
        flow, revoked = self.flow, self.host.trust.revoked
        if all(header.branch == self.name and header.author not in revoked for header in map(flow.header, heads)):
            return True
        return flow.graph.includes(flow.heads(self.name), heads)

    def meta(self, meta: dict[Any, Any] | None) -> list[Operation]:
        if meta is None:
            return []
        if type(meta) is not dict:
            raise InvalidValue(f"meta must be a dict, not a {type(meta).__name__}")
        values.measure(meta := self.policy.meta(self.host.lowered(meta)), ("meta",))
        return [Operation(Kind.META, (), values.encode(meta, ("meta",)))]

    def plan(self, base: Heads, delta: Delta, lease: bytes | None = None) -> list[Operation]:
        editors = self._editors(lease)
        return self.flow.with_state(base, lambda root: plan(root, delta, self._values, self._owner, editors))

    def _editors(self, lease: bytes | None) -> Editors:
        random = self.host.environment.random
        return lambda cell, path: ListEditor(
            cell, path, self.flow, random, partial(may_lapse, self.host, self.flow, lease)
        )

    def _owner(self) -> tuple[str, bytes]:
        own = self.host.store.own_certificate()
        return (own.name, own.sealed) if own else (self.host.store.author_name(self.host.signer.key), b"")

    def _own_set_aside(self) -> list[Operation]:
        flow, trust = self.flow, self.host.trust
        former = (trust.revoked and self.host.store.setting("former keys")) or ()
        spans = trust.aside(flow).values() if former else ()
        own = (at for span in spans for at, _, header in flow.headers(*span) if header.author in former)
        return [one for at in own for _, operations, _ in flow.operations(at, at) for one in operations]

    def _guarded(self, draft: Draft, rule: Callable[..., None], *states: Heads) -> Draft:
        """`rule` takes the documents of these states and of the present, this device's name, and the branch."""

        def check() -> None:
            rule(*map(self.flow.engine.root, [*states, self.flow.heads(self.name)]), self._owner()[0], self.name)

        if self.flow.before_read:  # the present lacks a queue's writes until they are stored
            self.flow.before_read()
        self.flow.with_state(states[0], lambda _: check())  # now too, since a rollback empties the caches
        return draft._replace(check=check)

    def options(
        self,
        checkpoint: bool | None,
        meta: dict[Any, Any] | None,
        origin: str,
        non_deterministic: bool,
        time_s: float | None = None,
    ) -> UpdateOptions:
        """`update`'s arguments, checked."""
        if origin not in ORIGINS:
            raise InvalidValue(f"origin must be one of {', '.join(ORIGINS)}, not {values.show(origin)}")
        given = False if checkpoint is None and non_deterministic else checkpoint
        flags = Flag.NON_DETERMINISTIC if non_deterministic else 0
        return UpdateOptions(self.meta(meta), given, ORIGINS.index(origin), flags, time_s)

    def submit(self, state_id: str | None, delta: Delta, options: UpdateOptions) -> str:
        """The whole of an update."""
        if self.host.queues:  # already here, since a redaction reads before it writes
            self._after_queued()
        if is_small(delta):
            return self.policy.submit(self, state_id, delta, partial(self._update, options))
        check_delta(delta)
        return self.policy.submit(self, state_id, delta, partial(self._update_large, options))

    def _update(self, options: UpdateOptions, state_id: str | None, delta: Delta) -> str:
        write = partial(self.write_update, state_id, delta, options)
        return self.run_on_last_read(write) if state_id is None else self.run(write, writes=True)

    def run_on_last_read(self, write: Callable[[], T], also_read: str = ROOT) -> T:
        """A handle that does not read skips ahead if its write needs what cannot be fetched."""
        undo: list[Callable[[], None]] = []
        while True:
            try:
                return self.run(write, writes=True)
            except UnreadValue:
                for step in reversed(undo):  # so that the same write makes a conflict once the history is in reach
                    step()
                raise
            except Evicted as error:
                is_trimmed = isinstance(error, Trimmed) or isinstance(error.__context__, Trimmed)
                if not is_trimmed or (self._pin and self.last_read) or self.author.is_in_line:
                    raise
                if not (skipped := self._skip_ahead(also_read)):
                    raise
                undo.append(skipped)

    def _skip_ahead(self, also_read: str) -> Callable[[], None] | None:
        """Up to the base, so that newer writes still conflict, or else to the present. Returns what undoes it."""
        with self.lock:
            self.catch_up()
            flow, before = self.flow, (self.last_read, self.last_read_id)
            graph, present = flow.graph, flow.heads(self.name)
            if self.last_read == present:
                return None
            cut = next((state for state in flow.base_states if graph.includes(present, state)), present)
            own = known_nodes(flow, [self.last_read_id])  # only their ancestry is exact
            heads = graph.reduce([*own, *cut])
            heads = present if heads == self.last_read else heads
            self.unread.skip(flow, graph.reduce([*own, *known_nodes(flow, [also_read])]), heads)
            self.note_read(heads)
            after, skip = self.last_read_id, self.unread.skips

        def undo() -> None:
            with self.lock:
                if self.last_read_id == after:  # or another thread has built on it
                    self._restore(*before, skip if self.skips_read == skip - 1 else self.skips_read)

        return undo

    def _update_large(self, options: UpdateOptions, state_id: str | None, delta: Delta) -> str:
        """Large arrays are stored first, without the lock."""
        if "numpy" not in sys.modules or not has_large_array(delta):
            return self._update(options, state_id, delta)
        self.policy.check_writable(self.flow.name)
        staging = Staging(self.flow)
        try:
            for _ in range(_STAGING_ATTEMPTS):
                with suppress(Unstaged):
                    return self._update(options, state_id, staging.staged(delta))
            raise StorageError("erasures or compactions keep interrupting the storing of a large array")
        except BaseException:
            staging.abandon()
            raise

    def write_update(self, state_id: str | None, delta: Delta, options: UpdateOptions) -> str:
        """An update's last part, under the lock: its delta has been checked, redacted and staged."""
        meta, given, origin, flags, time_s = options
        base = self.last_read if state_id is None else self.own_heads(state_id)
        lease = meta[-1].value if meta and meta[-1].kind is Kind.LEASE else None
        operations = self.plan(base, delta, lease) + meta
        if lease:
            operations = claims_first(operations)
        if self.policy.is_checkpoint(self, base, operations, given):
            flags += Flag.CHECKPOINT
        return self.write(base, Draft(_UPDATE, operations, flags, origin, time_s))

    def write(self, base: Heads, draft: Draft, target: Heads = ()) -> str:
        if self.skips_read < self.unread.skips:
            if draft.kind is _REWIND and base == self.last_read:
                raise UnreadValue(self.flow.name, "all that the rewind may undo")
            self.unread.check(self.flow.name, draft.operations, self.skips_read)
        if target:
            records = after_rewind(self.flow, self.flow.engine.root, base, target, self._editors(None))
            draft = draft._replace(operations=[*records, *draft.operations])
        draft = self.policy.amend(self.flow, base, draft)
        self.policy.check_writable(self.flow.name)
        if draft.kind is _REWIND:
            draft = self._guarded(draft, check_rewind, base, target)
        for kind, _, _ in draft.operations:
            if kind in LOWERING:
                draft = self._guarded(draft, partial(check_spending, draft.operations, self._own_set_aside()), base)
                break
        self._wrote(self.author.write(self.flow, self.name, base, draft, target))
        self.policy.wrote(self, draft)
        return self.last_read_id

    def erase(self, base: Heads, warrants: Sequence[bytes]) -> None:
        self._wrote(self.author.erase(self.flow, self.name, base, warrants))

    def _wrote(self, position: int) -> None:
        self.note_read((position,), self.flow.id_of(position).hex())
        if self.host.transaction:
            self.host.transaction.writes += 1

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of it, and cannot be rolled back alone."""
        host = self.host
        self._after_queued()
        with host.database.update_lock(), self.lock:
            self.catch_up()
            if outer := host.transaction:
                writes = outer.writes
                try:
                    with host.database.write(flows=[self.flow.name]):
                        yield
                except BaseException:
                    outer.half_written |= outer.writes > writes
                    raise
                return
            host.transaction = transaction = Transaction()
            try:
                with host.database.write(flows=[self.flow.name]):
                    yield
                    if transaction.half_written:
                        raise UsageError("a transaction inside this one failed after writing, so nothing is committed")
            except BaseException:
                self.policy.rolled_back()
                for restore in transaction.restore.values():
                    restore()
                raise
            finally:
                host.transaction = None
