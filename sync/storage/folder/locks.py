"""Locks that hold across processes, and end with them."""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path

from ....proto.errors import StorageError, UsageError

LOCK_TIMEOUT_S = 60


def take_lock(descriptor: int, timeout_s: float, kind: int = fcntl.LOCK_EX) -> bool:
    deadline = None
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            deadline = deadline or time.monotonic() + timeout_s
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.0005)


def claim_folder(folder: Path, exclusive: bool) -> int:
    """A descriptor that holds the folder until it is closed. Whoever swaps its files holds it alone."""
    descriptor = os.open(folder, os.O_RDONLY)
    if not (take_lock(descriptor, 0) if exclusive else take_lock(descriptor, 1, fcntl.LOCK_SH)):
        os.close(descriptor)
        if exclusive:
            raise UsageError(
                f"{folder} is open elsewhere: close every replica, and stop every command, that uses it first"
            )
        raise StorageError(f"{folder} is being upgraded, repaired or given a new key: try again afterwards")
    return descriptor
