"""How large messages may be and how long to wait for them, from what has been measured of the link."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from ...proto.limits import MAX_BATCH_BYTES, MIN_BATCH_BYTES
from ..environment import Tuning

_GOOD_TRIP_S = 2.0
_FIRST_ROOM_BYTES = 16 << 10
_MESSAGES_PER_CUT = 32


@dataclass
class Pace:
    """It outlives a session, so that each `sync` need not learn it again."""

    min_timeout_s: float = Tuning.min_timeout_s
    cap_bytes_per_s: float = inf
    room_bytes: int = _FIRST_ROOM_BYTES
    round_trip_s: float = 0.0
    free_at: float = -inf
    """When the cap allows the next request."""

    unbroken_bytes: int = 0
    """Moved since a request was last lost with its connection."""
    ceiling_bytes: int = MAX_BATCH_BYTES

    @property
    def send_bytes(self) -> int:
        """Under a cap, no message takes more than half a second's worth."""
        return int(max(min(self.room_bytes, self.cap_bytes_per_s / 2), MIN_BATCH_BYTES))

    @property
    def timeout_s(self) -> float:
        return max(self.min_timeout_s, 4 * self.round_trip_s)

    def for_bulk(self, size_bytes: int) -> int:
        """Tensors are in no hurry, so their messages grow only as the link proves itself."""
        return min(size_bytes, max(self.unbroken_bytes // 8, _FIRST_ROOM_BYTES))

    def scale(self, factor: float) -> None:
        self.room_bytes = min(max(int(self.room_bytes * factor), MIN_BATCH_BYTES), self.ceiling_bytes)

    def moved(self, size_bytes: int) -> None:
        self.unbroken_bytes += size_bytes
        self.ceiling_bytes = min(max(self.ceiling_bytes, self.unbroken_bytes // _MESSAGES_PER_CUT), MAX_BATCH_BYTES)

    def cut(self) -> None:
        """A cut wastes the message in flight, so messages stay a small share of what passes between cuts."""
        if self.unbroken_bytes > _MESSAGES_PER_CUT * MIN_BATCH_BYTES:
            self.ceiling_bytes = max(min(self.ceiling_bytes, self.unbroken_bytes // _MESSAGES_PER_CUT), MIN_BATCH_BYTES)
            self.unbroken_bytes = 0
            self.scale(1)

    def measured(self, round_trip_s: float, full: bool) -> None:
        """A quick round trip says something about bandwidth only if the message was `full`."""
        self.round_trip_s = max(round_trip_s, 0.75 * self.round_trip_s)
        if round_trip_s > 2 * _GOOD_TRIP_S:
            self.scale(2 * _GOOD_TRIP_S / round_trip_s)
        elif full:
            self.scale(min(4, max(1.125, _GOOD_TRIP_S / 2 / max(round_trip_s, 0.001))))
