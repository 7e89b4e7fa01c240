"""What the logic is handed instead of reaching for it: clock, randomness, database and network.

Production uses the defaults. The simulator hands in its own, and so runs the same code.
"""

from __future__ import annotations

import os
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..proto.identity import Signer
from ..proto.limits import MAX_SYNC_TIPS, RELAY_AFTER_S


class Machine(Protocol):
    """One side of a conversation, without I/O. It owns its time-outs and retries.

    `now` is monotonic seconds. A network calls these methods from one thread, and none of them raises.
    """

    request_subject: str
    """Where the bytes from `poll` are published."""
    inbox_subject: str
    """Where replies and notices arrive. It is also the reply subject of every request."""
    broadcast_subject: str
    """Where messages for the whole fleet arrive. Empty if the machine must not listen to them."""
    fleet: bytes
    login: Signer
    """The key with which to log in to the broker: the device's, or while enrolling the invitation's."""

    @property
    def unanswered(self) -> int:
        """Requests in a row that timed out. When it rises, the connection may be a black hole."""

    @property
    def times_out_at(self) -> float:
        """When `poll` would give up on an answer. It may be called late while bytes are moving."""

    def poll(self, now: float) -> bytes | None:
        """The next request. Call it until there is none: after every other call, on waking, and at `deadline`."""

    def poll_peers(self, now: float) -> list[tuple[str, bytes]]:
        """Subjects and messages for other devices, to publish without a reply subject. Call it after every `poll`."""

    def deadline(self) -> float:
        """When `poll` must next be called. Infinite if nothing is awaited."""

    def receive(self, data: bytes, now: float) -> None:
        """Take a message from the inbox or the broadcast subject."""

    def connected(self, now: float) -> None:
        """The broker was reached, for the first time or again, and both subscriptions are in place."""

    def unreachable(self, reason: str, now: float) -> None:
        """The broker is away, or nobody listens on the request subject. The requests in flight are lost."""


class Attachment(Protocol):
    """A machine that a network is driving. Any thread may call these."""

    def wake(self) -> None:
        """Have the machine polled soon. Never blocks."""

    def wait(self, done: Callable[[], bool], timeout_s: float) -> bool:
        """Block until `done()`, which is asked again after each call to the machine. False on time-out or close."""

    def close(self) -> None:
        """Stop driving the machine, promptly, whatever state the network is in."""


class Network(Protocol):
    def attach(self, machine: Machine, url: str) -> Attachment:
        """Start to drive `machine` through the broker at `url`, without blocking."""


def _open_sqlite(path: str) -> sqlite3.Connection:
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)


def _uptime_s() -> float:
    """Unlike `time.monotonic`, it counts the time that the machine was suspended."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.clock_gettime(time.CLOCK_MONOTONIC)  # on macOS, this one does


_PLENTY_BYTES, _PLENTY_S = 4 << 30, 0.1
_plenty: tuple[Path | None, int, float] = None, 0, 0.0


def _free_bytes(folder: Path) -> int:
    """Every write asks, so an answer that is far from mattering is used for a moment."""
    global _plenty
    if _plenty[0] is folder and time.monotonic() < _plenty[2]:
        return _plenty[1]
    free = shutil.disk_usage(folder).free
    if free >= _PLENTY_BYTES:
        _plenty = folder, free, time.monotonic() + _PLENTY_S
    return free


@dataclass(frozen=True)
class Tuning:
    """The protocol's waits and sizes that may differ from device to device."""

    min_timeout_s: float = 2.0
    max_heartbeat_s: float = 60.0
    max_tips: int = MAX_SYNC_TIPS
    """That one request names of a flow. The other side refuses more than the default."""
    hello_delay_s: float = 1.5
    """The longest before a device offers itself as a hub. The aggregator may only be restarting."""
    relay_after_s: float = RELAY_AFTER_S
    base_slack: int = 64
    """With several writers a cut stays so many generations below the present, for the nodes on their way. A
    newcomer gets a base only if that spares it more nodes than this."""


@dataclass(frozen=True)
class Environment:
    clock: Callable[[], float] = time.time
    """Wall time, for display and for the expiry of invitations. It never decides a merge."""
    random: Callable[[int], bytes] = os.urandom
    connect: Callable[[str], sqlite3.Connection] = _open_sqlite
    network: Network | None = None
    """None means NATS."""
    defer: Callable[[Callable[[], None]], None] | None = None
    """Runs watchers' callbacks later, outside any call to the library. None means a thread."""
    free_bytes: Callable[[Path], int] = _free_bytes
    """What is left on the disk that holds a folder."""
    tuning: Tuning = Tuning()
    wait: Callable[[Callable[[], bool], float], object] | None = None
    """Blocks until a test holds, which it repeats after each commit, or for so many seconds. None means real time."""
    monotonic: Callable[[], float] = _uptime_s
    """By which a holder counts its lease down."""
