"""Where a session stands, in one record."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from math import inf

from .chunk_exchange import ChunkTask

FIRST_HEARTBEAT_S = 2.0


@dataclass(slots=True)
class SessionState:
    # What the program asks for. Other threads touch only these.
    live: bool = False
    demanded_round: int = 1
    written: bool = True
    """Whether there may be unsent nodes that no task covers."""
    program_writes: bool = False
    """Whether it has written since the last exchange."""
    fetches: deque[ChunkTask] = field(default_factory=deque)
    """Chunks that a read waits for."""
    evicted_wanted: deque[str] = field(default_factory=deque)

    # Rounds, by number.
    round: int = 0
    compared_round: int = 0
    """The last whose nodes have all moved."""
    finished_round: int = 0
    """The last whose bulk chunks have moved too."""
    hurried_round: int = 0
    """The last demand for which a back-off was cut short."""
    heartbeat_s: float = FIRST_HEARTBEAT_S
    next_round_at: float = inf

    # Changes that no task covers yet.
    noticed: set[str] = field(default_factory=set)
    quiet_until: float = -inf
    """Noticed flows wait until then."""
    pushed: set[str] = field(default_factory=set)
    """Flows whose nodes came with a notice. They still need an exchange, for the receipt."""
    confirm_at: float = inf
    writes_due_at: float = -inf
    """Local writes gather until then, or until the last ones are acknowledged."""
    gap_s: float = 0.0
    """As the aggregator's latest reply has it. Writes and notices gather for so long after `exchanged_at`."""
    exchanged_at: float = -inf
    unsent_follows: bool = True
    foreign_commits: object = None

    # Follows and chunks take turns with the rest, or a device that keeps busy would never get to one of them.
    followed_last: bool = False
    chunks_last: bool = True

    mismatches: int = 0
    """Refusals in a row because the two sides knew different revocations."""
    nodes_sent: int = 0
    nodes_received: int = 0
    reported_nodes_sent: int = 0
    cloned: bool = False

    # Ids of the aggregator's restores, or empty.
    restore: bytes = b""
    """As its latest reply has it."""
    restore_to_report: bytes = b""
    restore_reported: bytes = b""

    def wrote(self) -> None:
        self.written = self.program_writes = True

    def demand_round(self) -> int:
        """Ask for a round that starts after this call. Returns its number."""
        self.demanded_round = number = self.round + 1
        return number

    def start_round_by(self, time: float) -> None:
        self.next_round_at = min(self.next_round_at, time)

    def reset_heartbeat(self, now: float) -> None:
        """Data has moved, so more is likely."""
        self.heartbeat_s = FIRST_HEARTBEAT_S
        self.start_round_by(now + FIRST_HEARTBEAT_S)
