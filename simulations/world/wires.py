"""The wire between one device and the broker, and what it does to each message."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from random import Random

from ...proto.errors import UsageError
from .traces import Trace

UP, DOWN = "up", "down"
DIRECTIONS = {"both": frozenset({UP, DOWN}), UP: frozenset({UP}), DOWN: frozenset({DOWN})}
MAX_QUEUE_S = 600.0
"""A message that would wait longer than this for a slow link is dropped."""
MAX_HELD_BACK_S = 8.0
"""How late a reordered or repeated message can be. It is longer than a request's time-out."""


@dataclass(frozen=True)
class Conditions:
    """The four rates are chances for each message, in each direction."""

    loss: float = 0.0
    duplication: float = 0.0
    reordering: float = 0.0
    corruption: float = 0.0
    delay_s: float = 0.01
    bandwidth_kbps: float = math.inf

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if name == "delay_s":
                fits, wanted = number and 0 <= value <= 3600, "between 0 and 3600 seconds"
            elif name == "bandwidth_kbps":
                fits, wanted = number and value > 0, "more than 0"
            else:
                fits, wanted = number and 0 <= value <= 1, "between 0 and 1"
            if not fits:
                raise UsageError(f"{name} must be {wanted}, not {value!r}")


class Wire:
    def __init__(self, random: Random, faults: Counter[str]) -> None:
        self.conditions = Conditions()
        self.blocked: frozenset[str] = frozenset()
        self.trace: Trace | None = None
        self.trace_offset_s = 0.0
        """The trace's time less the simulation's."""
        self.out = False
        """The trace is in an outage."""
        self.bytes = {UP: 0, DOWN: 0}
        self.messages = {UP: 0, DOWN: 0}
        self.moving_until_s = -math.inf
        """When the last slow transfer will be over."""
        self._random = random
        self._faults = faults
        self._busy_until_s = {UP: -math.inf, DOWN: -math.inf}

    @property
    def dead(self) -> bool:
        """No connection can be made or kept. A one-way cut is subtler: the connection seems fine."""
        return self.out or len(self.blocked) == 2

    @property
    def unusable(self) -> bool:
        """No round trip will succeed until somebody changes something."""
        never = self.trace is not None and self.trace.change(0) == (True, math.inf)
        return bool(self.blocked) or never or 1 in (self.conditions.loss, self.conditions.corruption)

    def flush(self) -> None:
        self.moving_until_s = -math.inf
        self._busy_until_s = {UP: -math.inf, DOWN: -math.inf}

    def carry(self, direction: str, data: bytes, now: float) -> list[tuple[float, bytes]]:
        """When, and as what, the message arrives: never, once or twice."""
        self.bytes[direction] += len(data)
        self.messages[direction] += 1
        if direction in self.blocked:
            self._faults["message cut off" if len(self.blocked) == 2 else "message cut off one way"] += 1
            return []
        conditions = self.conditions
        loss, delay_s = conditions.loss, conditions.delay_s
        if self.trace:
            sample = self.trace.sample(now + self.trace_offset_s)
            loss = 1 - (1 - loss) * math.sqrt(1 - sample.loss)
            delay_s = delay_s if sample.latency_s is None else sample.latency_s / 2
        sent_s = self._send(direction, len(data), now)
        if sent_s == math.inf or self._happens(loss, "message lost"):
            return []
        # Time must pass, or two machines could exchange messages without end within one instant.
        arrival_s = sent_s + max(delay_s, 1e-4)
        if self._happens(conditions.reordering, "message held back"):
            arrival_s += self._lateness()
        if data and self._happens(conditions.corruption, "message corrupted"):
            data = self._corrupt(data)
        arrivals = [(arrival_s, data)]
        if self._happens(conditions.duplication, "message duplicated"):
            arrivals.append((arrival_s + self._lateness(), data))
        return arrivals

    def _send(self, direction: str, size_bytes: int, now: float) -> float:
        start_s = max(now, self._busy_until_s[direction])
        end_s = start_s + size_bytes / 125 / self.conditions.bandwidth_kbps
        if self.trace:
            offset_s = self.trace_offset_s
            end_s = max(end_s, self.trace.sent(start_s + offset_s, size_bytes, MAX_QUEUE_S) - offset_s)
        if end_s - now > MAX_QUEUE_S:
            return math.inf
        if end_s - now > 0.1:
            self._faults["message slowed by bandwidth"] += 1
            self.moving_until_s = max(self.moving_until_s, end_s)
        self._busy_until_s[direction] = end_s
        return end_s

    def _happens(self, chance: float, fault: str) -> bool:
        if chance and self._random.random() < chance:
            self._faults[fault] += 1
            return True
        return False

    def _lateness(self) -> float:
        fraction = self._random.random()
        return MAX_HELD_BACK_S * fraction * fraction * fraction

    def _corrupt(self, data: bytes) -> bytes:
        at = self._random.randrange(len(data))
        if self._random.random() < 0.25:
            return data[:at]
        return data[:at] + bytes([data[at] ^ 1 << self._random.randrange(8)]) + data[at + 1 :]
