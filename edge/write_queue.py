"""Updates for a loop that must not wait for the disk: they are copied at once, and a thread commits them in groups."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from ..proto.errors import (
    DiskFull,
    Evicted,
    InvalidValue,
    QueueFull,
    StorageError,
    UnknownState,
    UsageError,
    WritesLost,
)
from ..proto.limits import INLINE_VALUE_BYTES
from ..proto.values import show
from ..sync.document.delta_copy import copy_delta
from ..sync.flow.retries import check_key, write_once
from ..sync.flow.writable import Delta, UpdateOptions, WritableBranch
from ..sync.flow.writer import FlowWriter
from ..sync.graph.ancestry import Heads
from ..sync.history.open_flow import OpenFlow
from .device import Device
from .queued_write import QueuedWrite, log
from .redaction.policy import Redacted

MAX_QUEUED_WRITES = 10_000
MAX_QUEUED_BYTES = 64 << 20
COMMIT_INTERVAL_S = 0.01
"""Between the starts of two commits, unless a group is full or somebody waits. A fast loop then shares its flushes."""
_GROUP_WRITES, _GROUP_BYTES = 512, 4 << 20  # the replica's other threads wait for a group


class _Committing(threading.local):
    """Whether this thread is storing a group or running its callbacks. If it waited, two queues could deadlock."""

    active = False


_committing = _Committing()


class _Write(NamedTuple):
    delta: Delta
    options: UpdateOptions
    read: str
    """The handle's last read when it was put."""
    size_bytes: int
    outcome: QueuedWrite
    key: str | None
    skips_read: int


class WriteQueue:
    """Made by `Flow.queue`. Threads may share it.

    Each write becomes a node, in the order of the calls. It builds on the writes before it, and on what the flow's
    handle had read when it was put. Once it is committed, it is part of that handle's base. Any other write to
    the flow through this replica waits for those that were put before it, unless it is inside a transaction.
    """

    def __init__(self, device: Device, flow: FlowWriter, max_writes: int, max_bytes: int) -> None:
        for name, limit in ("max_writes", max_writes), ("max_bytes", max_bytes):
            if type(limit) is not int or limit < 1:
                raise InvalidValue(f"{name} must be a whole number from 1 up, not {show(limit)}")
        self._device, self._flow, self._max_writes, self._max_bytes = device, flow, max_writes, max_bytes
        handle, self._host = flow.internal, device.host
        self._branch = WritableBranch(self._host, handle.flow, handle.name, handle.policy)
        self._branch.note_read(())
        self._branch.unread = handle.unread  # each builds on what the other has skipped
        self._lock = threading.RLock()  # taken directly: Ctrl-C can leave a Condition's `with` holding it
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[_Write] = deque()
        self._put = self._done = self._settled = self._held_bytes = self._hurrying = self._lost = 0
        self._cause: Exception | None = None
        self._closed, self._process = False, os.getpid()
        if self._host.environment.defer is None:
            threading.Thread(target=self._run, name="flowstate-queue", daemon=True).start()
            atexit.register(self.close)
        self._host.queues[self] = self._before_write
        util = sys.modules.get("multiprocessing.util")  # its forked children end without running `atexit`
        is_child = util and sys.modules["multiprocessing"].parent_process()
        self._finalizer = util.Finalize(None, self.flush, exitpriority=0) if util and is_child else None

    @property
    def pending(self) -> int:
        """How many writes are not yet on disk."""
        return self._put - self._done

    def put(
        self,
        delta: Delta,
        *,
        checkpoint: bool | None = None,
        meta: dict[Any, Any] | None = None,
        origin: str = "agent",
        non_deterministic: bool = False,
        key: str | None = None,
        time: float | None = None,
        timeout: float | None = 0,
    ) -> QueuedWrite:
        """Copy an update into the queue. What it returns gives the state's id once it is on disk, or its error.

        `time` is the node's, in seconds since 1970, and by default now. The other options are those of `update`.
        Raises QueueFull if no room comes within `timeout` seconds; None waits for as long as it takes.
        Raises WritesLost if earlier writes have failed. Whenever it raises, it has queued nothing.
        """
        self._host.database.check_open()
        if time is None:
            time = self._host.environment.clock()
        elif isinstance(time, bool) or not isinstance(time, int | float) or not abs(time) < 1e11:
            raise InvalidValue(f"time must be a number of seconds since 1970, not {show(time)}")
        if key is not None:
            check_key(key)
        options = self._branch.options(checkpoint, meta, origin, non_deterministic, time)
        copy, size_bytes = copy_delta(self._host.lowered(delta), self._max_bytes)
        delta = Redacted(copy) if type(delta) is Redacted else copy
        for record in options.meta:
            size_bytes += len(record.value or b"")
        skips, read = self._flow.internal.skips_read, self._flow.internal.last_read_id  # `get` sets `skips` last
        outcome = QueuedWrite(self._prepare_wait)
        write = _Write(delta, options, read, min(size_bytes, self._max_bytes), outcome, key, skips)
        with self._lock:
            if not (self._has_room(write) or (timeout != 0 and self._wait(partial(self._has_room, write), timeout))):
                raise QueueFull(
                    f"{self.pending} writes of {self._held_bytes} bytes wait for the disk, so this one was not queued: "
                    "write less often, or raise max_writes or max_bytes"
                )
            if self._closed:
                raise UsageError("the queue is closed")
            if self._lost:
                self._report_losses()
            if len(self._waiting) in (0, _GROUP_WRITES - 1):
                self._changed.notify_all()
                if defer := self._host.environment.defer:
                    defer(self._commit_waiting)
            self._put += 1  # Ctrl-C strikes after a call, so none comes between these three
            self._held_bytes += write.size_bytes
            self._waiting.append(write)
        return write.outcome

    def flush(self) -> None:
        """Wait until all that was put is on disk. Raises WritesLost if some of it failed."""
        with self._lock:
            put = self._put
            if self._settled < put:
                self._wait(lambda: self._settled >= put, None)
            self._report_losses()

    def _before_write(self, flow: OpenFlow) -> None:
        """Without it an earlier `put` would outlive a later update, rewind or erasure."""
        put = self._put
        if self._done < put and flow is self._branch.flow and self._may_wait():
            self._host.database.check_open()
            with self._lock:
                self._wait(lambda: self._done >= put, None)

    def close(self) -> None:
        """Flush, and take no more writes. Closing the replica does this too, as does a normal exit of the program."""
        if os.getpid() != self._process:  # the writes are the parent's
            return
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        try:
            self.flush()
        finally:
            if not self.pending:
                atexit.unregister(self.close)
                self._host.queues.pop(self, None)
                if self._finalizer:
                    self._finalizer.cancel()

    def __enter__(self) -> WriteQueue:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _has_room(self, write: _Write) -> bool:
        return self._put - self._done < self._max_writes and self._held_bytes + write.size_bytes <= self._max_bytes

    def _may_wait(self) -> bool:
        return not (_committing.active or self._host.database.is_locked())

    def _prepare_wait(self) -> None:
        self._host.database.check_open()
        if not self._may_wait():
            raise UsageError("a queue cannot be waited for inside a transaction, or in a queued write's callback")
        if self._host.environment.defer:
            self._commit_waiting()

    def _wait(self, done: Callable[[], bool], timeout_s: float | None) -> bool:
        self._prepare_wait()
        if self._host.environment.defer:
            return done()
        self._hurrying += 1
        try:
            self._changed.notify_all()
            return self._changed.wait_for(done, timeout_s)
        finally:
            self._hurrying -= 1

    def _report_losses(self) -> None:
        lost, cause, self._lost, self._cause = self._lost, self._cause, 0, None
        if lost:
            raise WritesLost(f"{lost} of the writes queued for flow {self._flow.name!r} failed: {cause}") from cause

    def _run(self) -> None:
        due = 0.0
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                self._changed.wait_for(lambda: self._hurrying or len(self._waiting) >= _GROUP_WRITES, due - monotonic())
            due = monotonic() + COMMIT_INTERVAL_S
            self._commit_next()

    def _commit_waiting(self) -> None:
        while self._waiting:
            self._commit_next()

    def _commit_next(self) -> None:
        group: list[_Write] = []
        size_bytes = 0
        with self._lock:  # or `put` could see a write waiting, wake nobody, and add its own after that one has gone
            while self._waiting and len(group) < _GROUP_WRITES and size_bytes < _GROUP_BYTES:
                group.append(write := self._waiting.popleft())
                size_bytes += write.size_bytes
        _committing.active = True
        try:
            outcomes = self._commit(group)
            errors = [outcome for outcome in outcomes if not isinstance(outcome, str)]
            if errors:
                log.error("%d of the writes queued for flow %r failed: %s", len(errors), self._flow.name, errors[0])
            with self._lock:  # first, so that whoever sees a write done finds its room free
                self._done += len(group)
                self._held_bytes -= size_bytes
                if errors:
                    self._lost, self._cause = self._lost + len(errors), self._cause or errors[0]
            for write, outcome in zip(group, outcomes, strict=True):
                write.outcome.settle(outcome)
        finally:
            _committing.active = False
        with self._lock:
            self._settled += len(group)
            self._changed.notify_all()

    def _commit(self, group: list[_Write]) -> Sequence[str | Exception]:
        """Each write's state, or its error."""
        try:
            states = self._branch.run_on_last_read(partial(self._store, group), group[0].read)
        except (Exception, SystemExit) as failure:  # a detector of the user's may exit
            error = failure if isinstance(failure, Exception) else UsageError(f"a write raised {failure!r}")
        else:
            if self._device.redaction:
                with suppress(Exception):  # the next sync, erasure or opening tries again
                    self._host.cleanup.finish()
            return states
        half = len(group) // 2
        if not half or (isinstance(error, StorageError) and not isinstance(error, DiskFull)):
            return [error] * len(group)
        first = self._commit(group[:half])  # one bad write must not take the others along, and a part may still fit
        is_full = isinstance(first[-1], DiskFull) and half > 1
        return [*first, *([first[-1]] * (len(group) - half) if is_full else self._commit(group[half:]))]

    def _store(self, group: list[_Write]) -> list[str]:
        branch, handle, states = self._branch, self._flow.internal, []
        with branch.transaction():
            branch.catch_up()
            handle.catch_up()
            reads = {read: self._heads_of(read) for read in dict.fromkeys(write.read for write in group)}
            reduce = branch.flow.graph.reduce
            # A redaction may look at the heads, and erase, between two writes.
            with nullcontext() if self._device.redaction else branch.author.line(branch.flow):
                for delta, options, read, size_bytes, _, key, skips_read in group:
                    branch.skips_read = skips_read
                    if heads := reads.pop(read, ()):
                        branch.note_read(reduce([*branch.last_read, *heads]))
                    if key is not None:
                        states.append(write_once(branch, key, delta, partial(branch.submit, None, delta, options)))
                    elif size_bytes < INLINE_VALUE_BYTES and not self._device.redaction:
                        states.append(branch.write_update(None, delta, options))
                    else:
                        states.append(branch.submit(None, delta, options))
            handle.note_read(reduce([*handle.last_read, *branch.last_read]))
        return states

    def _heads_of(self, read: str) -> Heads:
        try:
            return self._branch.own_heads(read)
        except (UnknownState, Evicted):  # rolled back or set aside since. A write that builds on less replaces less
            return ()
