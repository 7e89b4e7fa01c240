"""Which flows the programs on a folder have open, and when each was last used. It holds across processes.

A flow has eight bytes in one file, at its number. They hold the time of its last use, and a process that has a handle
on the flow holds a shared lock on them. Neither needs a transaction, so using a flow never waits for a writer, and the
locks of a process that dies go with it.

Such locks belong to the process, and closing any descriptor of the file ends them all. So the replicas of one process
share one descriptor, and count their handles.
"""

from __future__ import annotations

import fcntl
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from struct import Struct

from .files import disk_error

USE_FILE = "flowstate.use"
_TIME = Struct(">d")

_lock = threading.RLock()  # one for all folders: a handle may be collected, and so released, under it
_files: dict[tuple[int, int], FlowUse] = {}


class FlowUse:
    """From `open_flow_use`. With no descriptor it serves a replica in memory."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor, self._process = descriptor, os.getpid()
        self._handles: Counter[int] = Counter()
        self._times: dict[int, float] = {}
        self.replicas = 0

    def hold(self, flow: int) -> None:
        """It waits for an eviction of the flow that is under way."""
        with _lock:
            if not self._handles[flow]:
                self._lock_flow(flow, fcntl.LOCK_SH)
            self._handles[flow] += 1

    def release(self, flow: int) -> None:
        with _lock:
            self._handles[flow] -= 1
            if not self._handles[flow]:
                del self._handles[flow]
                self._lock_flow(flow, fcntl.LOCK_UN)

    @contextmanager
    def unless_open(self, flow: int) -> Iterator[bool]:
        """Yields whether no process has a handle on the flow. If none has, none gets one before the block ends."""
        with _lock:
            free = not self._handles[flow] and self._lock_flow(flow, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                yield free
            finally:
                if free:
                    self._lock_flow(flow, fcntl.LOCK_UN)

    def note_use(self, flow: int, time_s: float) -> None:
        with _lock, suppress(OSError):  # a full disk must not keep a flow from being read
            if self._descriptor is None:
                self._times[flow] = time_s
            elif self._process == os.getpid():
                os.pwrite(self._descriptor, _TIME.pack(time_s), flow * _TIME.size)

    def last_use(self, flow: int) -> float | None:
        with _lock, suppress(OSError):
            if self._descriptor is not None:
                data = os.pread(self._descriptor, _TIME.size, flow * _TIME.size)
                return _TIME.unpack(data.ljust(_TIME.size, b"\0"))[0] or None
        return self._times.get(flow)

    def close(self) -> None:
        with _lock:
            self.replicas -= 1
            if not self.replicas and self._descriptor is not None and self._process == os.getpid():
                del _files[_identity(os.fstat(self._descriptor))]
                descriptor, self._descriptor = self._descriptor, None
                os.close(descriptor)

    def _lock_flow(self, flow: int, how: int) -> bool:
        try:
            if self._descriptor is not None and self._process == os.getpid():
                fcntl.lockf(self._descriptor, how, _TIME.size, flow * _TIME.size)
        except (BlockingIOError, PermissionError):  # systems differ in how they say that it is taken
            return False
        except OSError as error:
            raise disk_error(error, f"lock {USE_FILE}") from error
        return True


def open_flow_use(folder: Path | None) -> FlowUse:
    """Each call needs one `close`."""
    if folder is None:
        return FlowUse(None)
    path = folder / USE_FILE
    with _lock:
        try:
            use = _files.get(_identity(path.stat())) if path.exists() else None
            if use is None:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                use = _files[_identity(os.fstat(descriptor))] = FlowUse(descriptor)
        except OSError as error:
            raise disk_error(error, f"open {path}") from error
        use.replicas += 1
        return use


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _start_afresh() -> None:
    """A forked child has none of its parent's locks."""
    global _lock
    _lock = threading.RLock()
    _files.clear()


os.register_at_fork(after_in_child=_start_afresh)
