"""The last reads that handles may still write on, made known to every process that trims the folder.

A replica lists its own in a file, one slot for each, and holds a lock on it. So a read needs no transaction, and the
pins of a process that has died count for nothing.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .locks import take_lock

_PREFIX = "flowstate.pins."
_SLOT_BYTES = 512
_ID_DIGITS = 16


class Pins:
    """With no folder, or if its file cannot be written, they hold for this replica alone."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._process = folder, os.getpid()
        self._lock = threading.RLock()  # a handle may be collected, and so released, under it
        self._slots: list[bytes] = []
        self._free: list[int] = []
        self._file: BinaryIO | None = None
        self._remove: Callable[[], object] = lambda: None

    def take(self) -> int:
        """A slot, which `release` must give back."""
        with self._lock:
            if self._free:
                return self._free.pop()
            self._slots.append(b"")
            return len(self._slots) - 1

    def put(self, slot: int, flow: int, branch: str, state_id: str) -> None:
        """Heads for which the slot has no room are left out, which only keeps more history."""
        nodes = "+".join(node[:_ID_DIGITS] for node in state_id.split("+"))
        text = f"{flow}\0{branch}\0{nodes}+".encode()[:_SLOT_BYTES]
        self._write(slot, text[: text.rfind(b"+")])

    def release(self, slot: int) -> None:
        self._write(slot, b"")
        self._free.append(slot)

    def _write(self, slot: int, data: bytes) -> None:
        if self._process == os.getpid() and data != self._slots[slot]:
            with self._lock, suppress(OSError):
                self._slots[slot] = data
                if self._folder and self._file is None:
                    self._in_files()  # or a device that never trims would collect those of killed processes
                    descriptor, path = tempfile.mkstemp(prefix=_PREFIX, dir=self._folder)
                    self._file = os.fdopen(descriptor, "wb", 0)
                    self._remove = weakref.finalize(self, _remove, self._file, path, self._process)
                    fcntl.flock(self._file, fcntl.LOCK_EX)
                if self._file and not self._file.closed:
                    os.pwrite(self._file.fileno(), data.ljust(_SLOT_BYTES, b"\0"), slot * _SLOT_BYTES)

    def of(self, flow: int) -> list[tuple[str, str]]:
        """The branch and the shortened state id of each pin, in any process."""
        slots = {slot.rstrip(b"\0") for slot in [*self._slots, *self._in_files()]}
        parts = (slot.decode(errors="replace").split("\0") for slot in sorted(slots))
        return [(one[1], one[2]) for one in parts if len(one) == 3 and one[0] == str(flow)]

    def _in_files(self) -> list[bytes]:
        """It removes the files that nobody holds."""
        slots: list[bytes] = []
        for path in self._folder.glob(_PREFIX + "*") if self._folder else ():
            with suppress(FileNotFoundError), path.open("rb") as file:
                data = file.read()  # an empty one may be about to get its lock
                if data and take_lock(file.fileno(), 0, fcntl.LOCK_SH):
                    path.unlink()
                else:
                    slots += (data[at : at + _SLOT_BYTES] for at in range(0, len(data), _SLOT_BYTES))
        return slots

    def close(self) -> None:
        with self._lock:
            self._folder = None
            self._remove()


def _remove(file: BinaryIO, path: str, process: int) -> None:
    file.close()
    if process == os.getpid():
        with suppress(OSError):
            os.unlink(path)
