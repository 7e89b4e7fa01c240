"""How large messages may be, how many bytes may be in flight, and how long to wait, from measurements of the link.

The window is what the link carries in one round trip and a little more. It is steered by delay, not by loss: a round
trip that grows shows a queue, on the link or in the aggregator, and a small change would have to wait in it.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from ...proto.limits import MAX_BATCH_BYTES, MAX_WINDOW_BYTES, MIN_BATCH_BYTES
from ..environment import Tuning

_GOOD_TRIP_S = 2.0
_FIRST_ROOM_BYTES = 16 << 10
_MESSAGES_PER_CUT = 32
_MESSAGES_PER_WINDOW = 4
_QUEUE_SHARE, _MIN_QUEUE_S = 0.3, 0.1
"""The queue that keeps a link busy, as a share of its empty round trip."""
_MIN_GAP_S = 0.05
_GROWING_QUEUE = 8
"""Messages. Neither jitter nor a passing delay makes each of so many slower than the last."""
_LONE_MESSAGES = 512
"""On a link that live writes have filled, so many go one at a time before it is tried again."""
_FIRST_GROWTH = 16
"""The most by which the window grows in a round trip, until a queue has been seen."""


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

    window_bytes: float = _FIRST_ROOM_BYTES
    """Of requests and the replies that they expect."""
    base_s: float = inf
    """The round trip with no queue."""
    base_bytes: int = 0
    """What moved during it."""
    large_bytes: int = _FIRST_ROOM_BYTES
    """Of the last large request and its reply, on the wire."""
    starting: bool = True
    queued_in_a_row: int = 0
    """Small messages that each met a longer queue than the last, with no large one between them."""
    last_queue_s: float = 0.0
    lone_messages: int = 0

    @property
    def is_wide(self) -> bool:
        """Whether it takes several full messages to fill the link."""
        return self.window_bytes >= 1.5 * self.large_bytes

    @property
    def write_gap_s(self) -> float:
        """Between exchanges of live writes while one is unanswered, so that their envelopes cannot fill the link."""
        if self.lone_messages:
            return 2 * self.round_trip_s  # so they wait for the answer
        base_s = self.base_s if self.base_s < inf else self.round_trip_s
        return max(base_s * max(1 / 8, MIN_BATCH_BYTES / max(self.window_bytes, MIN_BATCH_BYTES)), _MIN_GAP_S)

    @property
    def send_bytes(self) -> int:
        """Under a cap, no message takes more than half a second's worth."""
        return int(max(min(self.room_bytes, self.cap_bytes_per_s / 2), MIN_BATCH_BYTES))

    @property
    def timeout_s(self) -> float:
        return max(self.min_timeout_s, 4 * self.round_trip_s)

    def for_bulk(self, size_bytes: int) -> int:
        """Tensors are in no hurry, so their messages grow only as the link proves itself."""
        return min(size_bytes, max(self.unbroken_bytes // 8, self._share_bytes, _FIRST_ROOM_BYTES))

    @property
    def _share_bytes(self) -> int:
        return int(self.window_bytes / _MESSAGES_PER_WINDOW)

    def room_for(self, compression: float) -> int:
        """The room that gives a message its share of the window, if it shrinks by this factor on the wire."""
        return max(self.room_bytes, min(int(self._share_bytes * compression), self.ceiling_bytes))

    def restart(self) -> None:
        """It may be another link now, on which the old window would be a queue of minutes."""
        self.window_bytes, self.base_s, self.starting = min(self.room_bytes, _FIRST_ROOM_BYTES), inf, True
        self.large_bytes = _FIRST_ROOM_BYTES

    def timed_out(self, is_first: bool) -> None:
        """The next message is half the size, so at first it also gets less time: a cut is likelier than a slowdown."""
        self.round_trip_s /= 2 if is_first else 1
        self.scale(0.5)
        self.restart()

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

    def measured(self, round_trip_s: float, own_s: float, full: bool) -> None:
        """`own_s` leaves out the wait for earlier replies. A quick trip shows bandwidth only if it was `full`."""
        self.round_trip_s = max(round_trip_s, 0.75 * self.round_trip_s)
        if own_s > 2 * _GOOD_TRIP_S:
            self.scale(2 * _GOOD_TRIP_S / own_s)
        elif full and round_trip_s <= 2 * _GOOD_TRIP_S:
            self.scale(min(4, max(1.125, _GOOD_TRIP_S / 2 / max(round_trip_s, 0.001))))

    def delivered(self, round_trip_s: float, moved_bytes: int, own_bytes: int) -> None:
        """Size the window. `moved_bytes` are of all requests answered during this round trip, and of their replies."""
        round_trip_s, small = max(round_trip_s, 0.001), own_bytes < MIN_BATCH_BYTES
        self.large_bytes = self.large_bytes if small else own_bytes
        if round_trip_s < self.base_s:
            self.base_s, self.base_bytes = round_trip_s, moved_bytes
        elif small and moved_bytes == own_bytes:  # it met no queue of this device's making
            self.base_s += (round_trip_s - self.base_s) / 8
        queue_s, wanted_s = round_trip_s - self.base_s, max(_QUEUE_SHARE * self.base_s, _MIN_QUEUE_S)
        target_s = self.base_s + wanted_s
        estimate = moved_bytes * target_s / round_trip_s  # exact if the link was busy throughout, and otherwise low
        self.starting &= small or queue_s < 2 * wanted_s
        if not small and (self.starting or queue_s < wanted_s / 2):
            burst = (moved_bytes - self.base_bytes) * target_s / max(queue_s, 0.001)  # exact if the link was idle
            estimate = max(estimate, min(burst, moved_bytes * (_FIRST_GROWTH if self.starting else 2)))
        elif queue_s < wanted_s / 2:  # small messages prove little, but must undo what a passing delay did
            estimate = max(estimate, min(self.window_bytes + own_bytes / 4, _FIRST_ROOM_BYTES))
        kept = 1 if queue_s <= wanted_s else max(target_s / round_trip_s, 0.5) ** (own_bytes / moved_bytes)
        self.window_bytes = min(max(estimate, kept * self.window_bytes), MAX_WINDOW_BYTES)
        grows, self.last_queue_s = small and queue_s > max(wanted_s / 8, self.last_queue_s), queue_s
        self.queued_in_a_row = self.queued_in_a_row + 1 if grows else 0
        self.lone_messages = 0 if self.window_bytes > 2 * _FIRST_ROOM_BYTES else max(self.lone_messages - 1, 0)
        if self.queued_in_a_row == _GROWING_QUEUE:  # live writes fill the link with their envelopes
            self.lone_messages, self.queued_in_a_row = _LONE_MESSAGES, 0
        self.room_bytes = self.room_for(1)
