"""Updates for a loop that must not wait for the disk: they are copied at once, and a thread commits them in groups."""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from ..proto.errors import (
    Evicted,
    FlowStateError,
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
from ..sync.flow.writable import Delta, UpdateOptions, WritableBranch
from ..sync.flow.writer import FlowWriter
from ..sync.graph.ancestry import Heads
from .device import Device
from .queued_write import QueuedWrite, log
from .redaction.policy import Redacted

MAX_QUEUED_WRITES = 10_000
MAX_QUEUED_BYTES = 64 << 20
COMMIT_INTERVAL_S = 0.01
"""Between the starts of two commits, unless a group is full or somebody waits. A fast loop then shares its flushes."""
_GROUP_WRITES, _GROUP_BYTES = 512, 4 << 20  # the replica's other threads wait for a group


class _Write(NamedTuple):
    delta: Delta
    options: UpdateOptions
    read: str
    """The handle's last read when it was put."""
    size_bytes: int
    outcome: QueuedWrite


class WriteQueue:
    """Made by `Flow.queue`. Threads may share it.

    Each write becomes a node, in the order of the calls. It builds on the writes before it, and on what the flow's
    handle had read when it was put. Once it is committed, it is part of that handle's base.
    """

    def __init__(self, device: Device, flow: FlowWriter, max_writes: int, max_bytes: int) -> None:
        for name, limit in ("max_writes", max_writes), ("max_bytes", max_bytes):
            if type(limit) is not int or limit < 1:
                raise InvalidValue(f"{name} must be a whole number from 1 up, not {show(limit)}")
        self._device, self._flow, self._max_writes, self._max_bytes = device, flow, max_writes, max_bytes
        handle, self._host = flow.internal, device.host
        self._branch = WritableBranch(self._host, handle.flow, handle.name, handle.policy)
        self._branch.note_read(())
        self._changed = threading.Condition()
        self._waiting: deque[_Write] = deque()
        self._put = self._done = self._held_bytes = self._hurrying = self._lost = 0
        self._cause: Exception | None = None
        self._closed, self._process = False, os.getpid()
        self._thread = threading.Thread(target=self._run, name="flowstate-queue", daemon=True)
        if self._host.environment.defer is None:
            self._thread.start()
            atexit.register(self.close)
        device.queues[self] = self.close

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
        options = self._branch.options(checkpoint, meta, origin, non_deterministic, time)
        copy, size_bytes = copy_delta(delta, self._max_bytes)
        delta = Redacted(copy) if type(delta) is Redacted else copy
        for record in options.meta:
            size_bytes += len(record.value or b"")
        read = self._flow.internal.last_read_id
        write = _Write(delta, options, read, min(size_bytes, self._max_bytes), QueuedWrite())
        with self._changed:
            if not (self._has_room(write) or (timeout != 0 and self._wait(partial(self._has_room, write), timeout))):
                raise QueueFull(
                    f"{self.pending} writes of {self._held_bytes} bytes wait for the disk, so this one was not queued: "
                    "write less often, or raise max_writes or max_bytes"
                )
            if self._closed:
                raise UsageError("the queue is closed")
            if self._lost:
                self._report_losses()
            self._waiting.append(write)
            self._put += 1
            self._held_bytes += write.size_bytes
            if len(self._waiting) in (1, _GROUP_WRITES):
                self._changed.notify_all()
                if defer := self._host.environment.defer:
                    defer(self._commit_waiting)
        return write.outcome

    def flush(self) -> None:
        """Wait until all that was put is on disk. Raises WritesLost if some of it failed."""
        with self._changed:
            put = self._put
            if self._done < put:
                self._wait(lambda: self._done >= put, None)
            self._report_losses()

    def close(self) -> None:
        """Flush, and take no more writes. Closing the replica does this too, as does a normal exit of the program."""
        if os.getpid() != self._process:  # the writes are the parent's
            return
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        try:
            self.flush()
        finally:
            if not self.pending:
                atexit.unregister(self.close)
                self._device.queues.pop(self, None)

    def __enter__(self) -> WriteQueue:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _has_room(self, write: _Write) -> bool:
        return self._put - self._done < self._max_writes and self._held_bytes + write.size_bytes <= self._max_bytes

    def _wait(self, done: Callable[[], bool], timeout_s: float | None) -> bool:
        self._host.database.check_open()
        if self._host.database.is_locked() or threading.current_thread() is self._thread:
            raise UsageError("a queue cannot be waited for inside a transaction, or in a callback of its own writes")
        if self._host.environment.defer:
            self._commit_waiting()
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
            with self._changed:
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
        while self._waiting and len(group) < _GROUP_WRITES and size_bytes < _GROUP_BYTES:
            group.append(write := self._waiting.popleft())
            size_bytes += write.size_bytes
        self._commit(group)
        with self._changed:
            self._done += len(group)
            self._held_bytes -= size_bytes
            self._changed.notify_all()

    def _commit(self, group: list[_Write]) -> None:
        try:
            states = self._branch.run(partial(self._store, group), writes=True)
        except (Exception, SystemExit) as failure:  # a detector of the user's may exit
            error = failure if isinstance(failure, Exception) else UsageError(f"a write raised {failure!r}")
            if len(group) > 1 and not isinstance(error, StorageError):  # one bad write must not take the others along
                self._commit(group[: len(group) // 2])
                self._commit(group[len(group) // 2 :])
                return
            with self._changed:
                self._lost, self._cause = self._lost + len(group), self._cause or error
            log.error("%d of the writes queued for flow %r failed: %s", len(group), self._flow.name, error)
            for write in group:
                write.outcome.settle(error)
        else:
            if self._device.redaction:
                with suppress(FlowStateError):  # the next sync, erasure or opening tries again
                    self._host.cleanup.finish()
            for write, state in zip(group, states, strict=True):
                write.outcome.settle(state)

    def _store(self, group: list[_Write]) -> list[str]:
        branch, handle, states = self._branch, self._flow.internal, []
        with branch.transaction():
            branch.catch_up()
            handle.catch_up()
            reads = {read: self._heads_of(read) for read in dict.fromkeys(write.read for write in group)}
            reduce = branch.flow.graph.reduce
            # A redaction may look at the heads, and erase, between two writes.
            with nullcontext() if self._device.redaction else branch.author.line(branch.flow):
                for delta, options, read, size_bytes, _ in group:
                    if heads := reads.pop(read, ()):
                        branch.note_read(reduce([*branch.last_read, *heads]))
                    if size_bytes < INLINE_VALUE_BYTES and not self._device.redaction:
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
