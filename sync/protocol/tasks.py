"""A session's state and its work: which flows need an exchange of nodes or of chunks, and which cannot be synced."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from ...proto.errors import DiskFull, FlowStateError, NotAllowed
from ...proto.identity import Certificate
from ...proto.limits import CARRY_AFTER_S
from ...proto.message_bodies import Depth
from ...proto.messages import Withheld
from ...proto.names import FLEET_FLOW
from ..history.port import SyncPort
from .chunk_exchange import ChunkTask
from .exchange import FlowSyncTask

_AUDIT_EVERY_S = 60.0
"""While somebody else uploads, reading through what the aggregator lacks finds nothing to do."""


FIRST_HEARTBEAT_S = 2.0


@dataclass(slots=True)
class SessionState:
    """Where a session stands, in one record."""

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


class GuestState:
    """What a guest remembers of its hub, which takes only some flows and says when to ask about the others."""

    def __init__(self, now: float) -> None:
        self._now, self._carry_at = now, now + CARRY_AFTER_S
        self.accepted: set[str] = set()
        self.deferred: dict[str, float] = {}
        """Each with when to ask again."""
        self.next_retry_at = inf

    def asks_first(self, name: str) -> bool:
        """No node is sent before the hub has accepted the flow, unless it is time to have it carried up."""
        return name not in self.accepted and self._now < self._carry_at

    def defer(self, name: str, wait_s: float, now: float) -> None:
        self.accepted.discard(name)
        self.deferred[name] = at = now + min(max(wait_s, 1), CARRY_AFTER_S)
        self.next_retry_at = min(self.next_retry_at, at)

    def take_due(self, now: float) -> list[str]:
        self._now = now
        if now < self.next_retry_at:
            return []
        due = [name for name, at in self.deferred.items() if at <= now + 1]
        self.deferred = {name: at for name, at in self.deferred.items() if at > now + 1}
        self.next_retry_at = min(self.deferred.values(), default=inf)
        return due


class Tasks:
    """Each task has the number of the first round that cannot end without it. They are served in turn."""

    def __init__(
        self, port: SyncPort, own: Certificate, may_use: Callable[[str], bool], guest: GuestState | None
    ) -> None:
        self._port, self._own, self._may_use, self.guest = port, own, may_use, guest
        self.revocations: FlowSyncTask | None = None
        """It goes before all others."""
        self.flows: dict[str, FlowSyncTask] = {}
        self.chunks: dict[str, ChunkTask] = {}
        self.bases: dict[str, int] = {}
        """The flows that have sent all that they had, and wait for a new base. Each with its round."""
        self.base_errors: dict[str, FlowStateError] = {}
        self.base_replies = 0
        self._depths: dict[str, int] = {}  # how often each flow was held back since it was last level
        self.blocked: dict[str, FlowStateError] = {}
        """The flows that cannot be synced. Each round tries them again."""
        self.no_room: dict[str, DiskFull] = {}
        """The flows that only send, for the rest of the round."""
        self.audit_at: dict[str, float] = {}
        self._carried_up: set[str] = set()  # relayed flows whose nodes the aggregator has acknowledged

    def __bool__(self) -> bool:
        return bool(self.flows or self.chunks or self.bases or self.revocations)

    def add_flow(self, name: str, round_number: int) -> None:
        port, guest = self._port, self.guest
        if guest and name in guest.deferred:
            return
        if name == FLEET_FLOW:
            self.add_revocations()
        elif not port.is_wanted(name):
            if guest is None and (error := port.why_kept(name)):
                self.blocked[name] = error
        elif not self._may_use(name):
            if guest is None and port.has_nodes(name):
                self.blocked[name] = NotAllowed(
                    f"the flow {name!r} stays on this device: its invitation allows only {list(self._own.write)}"
                )
        elif not self._is_blocked(name) and (not port.is_evicted(name) or port.has_nodes(name)):
            if name not in self.flows:
                # The aggregator has nearly all of a relayed flow, so find out what it lacks before sending.
                asks_first = guest.asks_first(name) if guest else port.is_relayed(name)
                self.flows[name] = FlowSyncTask(name, round_number, asks_first, no_room=self.no_room.get(name))
            task = self.flows[name]
            task.round = min(task.round, round_number)
            if task.sweep or task.is_under_way:
                task.again = round_number if task.again is None else min(task.again, round_number)

    def add_written(self, name: str, round_number: int, urgent: bool) -> None:
        """For a flow with unacknowledged nodes, which may all be in flight already."""
        task = self.flows.get(name)
        if task and task.in_flight and self._port.includes(name, task.sent_ends + task.shared, self._port.tips(name)):
            return
        self.add_flow(name, round_number)
        if task := self.flows.get(name):
            task.unsent, task.urgent = True, task.urgent or (urgent and not task.unsent)

    def add_revocations(self) -> None:
        self.revocations = self.revocations or FlowSyncTask(FLEET_FLOW, 0)

    def add_chunks(self, name: str, round_number: int, theirs: int | None, now: float) -> None:
        """`theirs` is the hash of what the other side lacks, if it has just said."""
        chunks, guest = self._port.chunks, self.guest
        if (guest and name in guest.deferred) or self._is_blocked(name) or not self._may_use(name):
            return
        if (lacking := chunks.lacking(name)) is None or not self._port.is_wanted(name):
            return
        audited = chunks.audited(name)
        if theirs == 0 and audited:
            chunks.note_audited(name, 0)
        audit = theirs not in (None, 0, audited) and (guest is not None or now >= self.audit_at.get(name, -inf))
        wanted = lacking not in (0, audited if theirs is None else theirs)
        if audit or wanted or (self._port.confirms and chunks.unsent(name, 0, 1)):
            self.chunks.setdefault(name, ChunkTask(name, round_number)).renew(round_number, chunks.last_number(), audit)
            if audit:
                self.audit_at[name] = now + _AUDIT_EVERY_S

    def add_unfinished_chunks(self, round_number: int, now: float) -> None:
        for name in self._port.chunks.unfinished_flows():
            self.add_chunks(name, round_number, None, now)

    def add_waiting(self, round_number: int) -> None:
        for name in self._port.bases.waiting() if self._port.confirms else ():
            self.add_flow(name, round_number)

    def hold_back(self, task: FlowSyncTask) -> bool:
        """After nodes that a base could not take. Returns whether a new base is on its way. A hub has none to give."""
        name, depth = task.name, self._depths.get(task.name, 0)
        if depth > Depth.WHOLE or name == FLEET_FLOW or self.guest:
            self._depths.pop(name, None)
            return False
        if not depth:
            self.base_errors.pop(name, None)
        self._port.bases.hold_back(name, depth)
        self._depths[name], self.flows[name] = depth + 1, FlowSyncTask(name, task.round)
        return True

    def end_base(self, name: str) -> None:
        """The nodes after it come by an exchange, which no reply from before it may speak for."""
        if (round_number := self.bases.pop(name, None)) is not None and self._port.is_wanted(name):
            before = self.flows.get(name)
            self.flows[name] = FlowSyncTask(name, min(round_number, before.round if before else round_number))

    def finish(self, task: FlowSyncTask) -> None:
        if self._port.confirms and self._port.bases.wish_of(task.name):
            self.bases.setdefault(task.name, task.round)
        else:
            self._depths.pop(task.name, None)
            self._port.bases.caught_up(task.name)
        if task.again is not None and (task.in_flight or task.unsent):
            task.round, task.again = task.again, None
            return
        self.flows.pop(task.name, None)
        if self._port.confirms and self._port.is_relayed(task.name):
            self._carried_up.add(task.name)
        if task.again is not None:
            self.add_flow(task.name, task.again)

    def block(self, name: str, error: FlowStateError) -> None:
        self.flows.pop(name, None)
        self.bases.pop(name, None)
        if not isinstance(error, Withheld):
            self.chunks.pop(name, None)
        self.blocked[name] = error

    def leave(self, name: str) -> bool:
        """End the work on a flow if it has been dropped or deleted. Returns whether it has."""
        if self._port.is_wanted(name) and (self._port.exists(name) or name not in self.chunks):
            return False
        for tasks in self.flows, self.chunks, self.bases, self.blocked, self.no_room:
            tasks.pop(name, None)
        if self.guest is None and (error := self._port.why_kept(name)):
            self.blocked[name] = error
        return True

    def retry_withheld(self, round_number: int) -> None:
        for name, error in list(self.blocked.items()):
            if isinstance(error, Withheld):
                del self.blocked[name]
                self.add_flow(name, round_number)

    def drop_carried_up(self) -> None:
        for name in sorted(self._carried_up.difference(self.flows, self.chunks)):
            self._carried_up.remove(name)
            if name not in self.blocked:
                self._port.drop_relayed(name)

    def _is_blocked(self, name: str) -> bool:
        """A flow that is only withheld can still be sent."""
        return name in self.blocked and not isinstance(self.blocked[name], Withheld)
