"""A device's side of exchanging nodes, flow by flow.

For each flow the device remembers the tips of what it shares with the other side. It sends what lies beyond them, and
names them in every request. They are only a guess: the reply says which of them are really there, so a
restored or emptied aggregator is noticed and refilled.

Several exchanges of a flow may be in flight. Each sends what follows the last, or other chunks, and only one asks for
nodes. If one goes wrong no more are added, and an exchange that is alone in flight finds out why.

Writes may outrun the link, so that the two sides never become level. A round therefore waits only for a `Goal`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ...proto.errors import DiskFull, Evicted, FlowStateError, MalformedMessage, PeerError
from ...proto.limits import CHUNK_BYTES
from ...proto.message_bodies import FlowReply, FlowRequest
from ...proto.messages import error_of
from ...proto.parcels import Parcel, Want, still_wanted
from ..history.port import Arrival, Confirmation, Offer, SyncPort
from .pages import Download

_MAX_MISSES = 4
_ID_BYTES, _WANT_BYTES = 34, 40


@dataclass
class Sweep:
    """One pass over a flow that has more tips than a request can name.

    The device names the newest, which cover the most history. The other side then offers nodes that the device has as
    well as those that it lacks, always in one order, so the device also says how far it has got in that order. Nodes
    that reach the other side meanwhile may fall before that point: only the next sweep finds them.
    """

    shared: list[bytes]
    """What the other side was believed to hold at the start."""
    named: list[bytes]
    received: list[bytes] = field(default_factory=list)
    """The last node of each run that came."""


@dataclass
class Goal:
    """Both sides' tips at a time when the round had begun. Once they are shared, it has all that it waits for."""

    round: int
    tips: list[bytes]


@dataclass(eq=False)
class FlowSyncTask:
    """One flow that may differ from the other side's copy, until an exchange shows that it does not."""

    name: str
    round: int
    probing: bool = False
    """The guess was wrong, so look for a common past before sending anything."""
    is_new: bool = True
    owed: list[Want] = field(default_factory=list)
    wanted: list[Want] = field(default_factory=list)
    misses: int = 0
    """Times that a chunk was asked for in vain. An erasure or a restore explains a few."""
    no_room: DiskFull | None = None
    """Why what the other side has cannot be stored. Sending goes on."""
    sweep: Sweep | None = None
    """With too many tips to name, it first sends all that it has, and then receives in a sweep."""
    idle_sweeps: int = 0
    """Those that broke off since the last new node."""
    again: int | None = None
    """The round that needs another task, since it asked when the sweep, the download or an exchange had begun."""
    in_flight: list[Exchange] = field(default_factory=list)
    shared: list[bytes] = field(default_factory=list)
    """As the last exchange found them."""
    unsent: bool = False
    """Whether there are nodes beyond those in flight."""
    urgent: bool = False
    """Whether those are only a few live writes."""
    must_drain: bool = False
    """Nodes that followed those in flight would find their parents missing."""
    chunk_bytes: int = CHUNK_BYTES
    """The size of the last wanted chunk that came."""
    download: Download | None = None
    is_long: bool = False
    """Whether one exchange was not enough."""
    goal: Goal | None = None

    @property
    def is_under_way(self) -> bool:
        return bool(self.in_flight or self.download)

    @property
    def sent_ends(self) -> list[bytes]:
        return [end for exchange in self.in_flight for end in exchange.sent_tips]

    def unasked(self, wants: list[Want]) -> list[Want]:
        """Those of `owed` or `wanted` that no exchange in flight is moving."""
        moving = {chunk for exchange in self.in_flight for chunk in exchange.chunks}
        return [want for want in wants if want.chunk not in moving]

    def can_add_exchange(self, most_ahead: float, max_tips: int) -> bool:
        """While it is under way: whether there is more that need not wait for the replies."""
        if self.probing or self.sweep or len(self.shared) + len(self.sent_ends) > max_tips:
            return False
        return bool(self.unasked(self.owed) or self.unasked(self.wanted)) or self.can_send_on(most_ahead)

    def can_send_on(self, most_ahead: float) -> bool:
        ahead = sum(bool(exchange.offer.ends) for exchange in self.in_flight)
        return self.unsent and not self.owed and not (ahead and (self.must_drain or ahead >= most_ahead))

    @property
    def mid_chunk(self) -> bool:
        return any(wants and wants[0].offset for wants in (self.owed, self.wanted))


class Exchange:
    """One task's part of one request and its reply: `request`, `take_reply`, `confirmation`, then `conclude`.

    It changes the task only from `start` on. With `wants_bytes`, it asks only for the chunks that should fit in that.
    """

    def __init__(
        self, port: SyncPort, task: FlowSyncTask, room_bytes: int, max_tips: int, sends: bool, wants_bytes: int | None
    ) -> None:
        self.task, self._port, self._max_tips = task, port, max_tips
        self.offer = Offer()
        self.alone = not task.is_under_way
        """Whether nothing else of the flow has been in flight beside it."""
        self.sent_tips: list[bytes] = []
        self.follows = not self.alone
        self._goal: Goal | None = None
        self._sweep: Sweep | None = None
        self._sends_only = task.no_room is not None or port.is_relayed(task.name)
        self._sends_only |= port.confirms and port.bases.is_waiting(task.name)
        self._offers_nodes = False
        if task.is_new:  # what cannot be sent from here may have come from another device by now
            task.is_new, task.probing = False, task.probing or port.lacks_trimmed(task.name)
        shared = port.shared(task.name)
        self.shared = shared or []
        wants = task.unasked(task.wanted)[: wants_bytes and max(wants_bytes // task.chunk_bytes, 1)]
        others_pull = task.download or task.wanted or any(other.request.pulls for other in task.in_flight)
        self._pulls = len(self.shared) <= max_tips and (self.alone or bool(wants) or not others_pull)
        named, hints = self.shared if self._pulls else [], []
        if shared is not None:
            may_sweep = self.alone and not (self._pulls or self._sends_only or task.probing)
            hints = port.sample(task.name) if task.probing else task.sent_ends if self._pulls else []
            if not may_sweep or task.sweep is None:
                task.sweep = None
                self._fill_offer(max(room_bytes - _ID_BYTES * len(named + hints) - _WANT_BYTES * len(wants), 1), sends)
            if may_sweep and not self.offer.size_bytes:
                self._sweep = task.sweep = task.sweep or self._new_sweep(shared)
                self._pulls, named = True, self._sweep.named
        self._named = named + hints
        after = self._sweep.received[-1] if self._sweep and self._sweep.received else None
        pulls = self._pulls and not self._sends_only
        self.request: FlowRequest = FlowRequest(task.name, named, hints, pulls, wants, self.offer.parcel, after)
        names_bytes = _ID_BYTES * len(self._named) + _WANT_BYTES * len(wants) + 4 * len(task.name)
        self.size_bytes = self.offer.size_bytes + names_bytes
        self.chunks = [one.chunk for one in wants] + [one.chunk for one in self.offer.parcel.pieces]

    def seek_goal(self, round_number: int, asks_tips: bool) -> None:
        """Have the reply set the task's goal, if the round waits for one. The first release gives no tips."""
        task = self.task
        if task.is_long and task.round <= round_number and not (task.goal or any(one._goal for one in task.in_flight)):
            self._goal = Goal(round_number, self._port.tips(task.name))
            self.request = self.request._replace(asks_tips=asks_tips and not self._sends_only)

    def advance_goal(self) -> None:
        """After `conclude`, if the task is not done: let the round end without it, once it has reached its goal."""
        task, port = self.task, self._port
        got_all = not (self.reply.more or self._sweep or task.wanted or self.request.wants) and self._all_taken
        if task.probing:  # the other side may have lost its tips
            task.goal = None
        elif self._goal and (self.reply.tips or self._sends_only or got_all):
            task.goal = Goal(self._goal.round, self._goal.tips + (self.reply.tips or []))
        task.is_long = True
        if goal := task.goal:
            goal.tips = port.unshared(task.name, goal.tips)
            if not (goal.tips or (port.confirms and port.bases.wish_of(task.name))):
                task.goal, task.round = None, max(task.round, goal.round + 1)
                task.again = None if task.again is None else max(task.again, task.round)

    def pack(self, columns: bool) -> None:
        """Give the request's parcel the form in which it is sent."""
        self.request = self.request._replace(parcel=self.offer.on_wire(columns))

    def start(self) -> bool:
        """False if it would add nothing to those in flight."""
        task = self.task
        if self.follows and not self.offer.size_bytes and not self.request.wants:
            task.unsent, task.urgent = task.unsent and not self._offers_nodes, False
            return False
        if self.offer.ends:
            self.sent_tips = self._port.tips_among(task.name, self.offer.ends)
            ahead = any(other.offer.ends for other in task.in_flight)
            task.must_drain = self.offer.needs_chunks or (ahead and task.must_drain)
        if self._offers_nodes or self.alone:
            task.unsent, task.urgent = self.offer.more, False
        if not (task.sweep or task.download or task.unsent) and (self._pulls or self.alone):
            task.again = None  # its reply will speak for all that has happened so far
        for other in task.in_flight:
            other.alone = False
        task.shared = self.shared
        task.in_flight.append(self)
        return True

    def abandon(self) -> None:
        task = self.task
        if self in task.in_flight:
            task.in_flight.remove(self)
            if self.offer.ends:
                task.unsent = task.must_drain = True

    def _new_sweep(self, shared: list[bytes]) -> Sweep:
        return Sweep(shared, self._port.newest(self.task.name, shared, self._max_tips))

    def _fill_offer(self, room_bytes: int, sends: bool) -> None:
        task = self.task
        if task.probing:
            self.offer.more = True
        elif owed := task.unasked(task.owed):
            self.offer = self._port.offer_pieces(task.name, owed, max(room_bytes, 1024))
            if not self.offer.size_bytes and self.alone:
                task.owed = self._missed(task.owed)
        if not task.probing and not task.owed and sends:
            self.offer = self._port.offer_unshared(task.name, room_bytes, task.sent_ends)
            self._offers_nodes = True

    def take_reply(self, reply: FlowReply, by: str) -> Arrival:
        fits = len(reply.known) == len(self._named) and 0 <= reply.held_runs <= len(self.offer.ends)
        if reply.refusal is None and not fits:
            raise MalformedMessage("a reply does not fit its request")
        self.reply = reply = reply._replace(more=reply.more and not self._sends_only)
        self._refusal = error_of(reply.refusal, by) if reply.refusal else None
        self.arrival = Arrival(self.task.name, reply.parcel)
        return self.arrival

    def discard_arrival(self, error: DiskFull) -> None:
        """There is no room for what the reply brought. What it acknowledged still counts."""
        if self.arrival.parcel.runs or self.arrival.parcel.pieces:
            self.arrival, self.reply = Arrival(self.task.name, Parcel.empty()), self.reply._replace(receipt=b"")
            self.task.no_room, self.task.wanted = error, []

    @property
    def sent_nodes(self) -> int:
        return sum(len(run.steps) for run in self.offer.parcel.runs[: self.reply.held_runs])

    @property
    def carried_data(self) -> bool:
        return self.offer.size_bytes > 0 or self.arrival.parcel != Parcel.empty()

    @property
    def _all_taken(self) -> bool:
        return len(self.arrival.ends) == len(self.arrival.parcel.runs)

    @property
    def _guess_was_wrong(self) -> bool:
        return not all(self.reply.known[: len(self.shared) if self._pulls else 0])

    def confirmation(self) -> Confirmation | None:
        """What the reply showed the other side to hold, once its nodes are committed here."""
        reply, sent, arrived = self.reply, self.offer.ends, self.arrival.ends
        if len(reply.known) != len(self._named):
            return None
        known = [node for node, is_known in zip(self._named, reply.known, strict=True) if is_known]
        adds = not self.alone and not self._guess_was_wrong
        unchecked = self.shared if not adds and (not self._pulls or (self._sweep and all(reply.known))) else []
        return Confirmation(
            self.task.name,
            nodes=[*known, *sent[: reply.held_runs], *arrived, *unchecked],
            witnesses=[*self._named[:1], *sent[:1], *arrived[:1]],
            lost=self._guess_was_wrong,
            receipt=reply.receipt if self._all_taken else b"",
            receipt_in_doubt=self._sweep is not None or not self.alone,
            adds=adds,
        )

    @property
    def all_sent(self) -> bool:
        """Whether the other side holds every node that was here when the request was made."""
        held = self.reply.held_runs == len(self.offer.ends) and (not self.follows or all(self.reply.known))
        return held and not (self.offer.more or self.task.probing) and (self._offers_nodes or self.alone)

    @property
    def may_page(self) -> bool:
        """Whether it has shown that more nodes simply follow those that came."""
        plain = not (self._sweep or self.task.probing or self.task.wanted or self.task.download)
        return plain and self.reply.more and self._all_taken and bool(self.arrival.ends)

    def conclude(self) -> bool:
        """Move the task on. True if the two sides hold the same nodes."""
        task, reply, arrival, all_taken = self.task, self.reply, self.arrival, self._all_taken
        task.in_flight.remove(self)
        if error := self._refusal or arrival.error:
            raise error
        task.probing = self._guess_was_wrong or (task.probing and not self.alone)
        task.chunk_bytes = max((piece.size for piece in arrival.parcel.pieces), default=task.chunk_bytes)
        task.owed = still_wanted(task.owed, self.offer.parcel.pieces, reply.wants)
        served = bool(reply.parcel.runs) or not reply.more
        if task.wanted and self.request.wants and not task.probing and served and not arrival.parcel.pieces:
            task.wanted = self._missed(task.wanted)
        if arrival.ends or reply.held_runs:
            task.misses = 0
        task.wanted = still_wanted(task.wanted, arrival.parcel.pieces, arrival.wants)
        if self._sweep:
            return self._conclude_sweep(self._sweep)
        if not all_taken and not task.wanted and self.alone:
            if self._port.bases.has_base(task.name):
                raise Evicted(f"flow {task.name!r} has nodes whose parents are no longer kept here")
            raise self._stuck("nodes came without their parents")
        if reply.held_runs < len(self.offer.ends):
            task.unsent = task.must_drain = True
            if not task.owed and not task.probing and self.alone:
                if self._pulls:
                    raise self._stuck("the other side neither took the nodes nor asked for anything")
                self._port.set_shared(task.name, [])
        sent = self.all_sent
        if sent and not self._pulls and not self._sends_only and self.alone:
            task.sweep = self._new_sweep(self._port.shared(task.name) or [])  # now, or a busy writer never receives
        return sent and (self._pulls or (self._sends_only and self.alone)) and all_taken and not reply.more

    def _conclude_sweep(self, sweep: Sweep) -> bool:
        task = self.task
        sweep.received += self.arrival.ends
        task.idle_sweeps *= not self.arrival.new_nodes
        if task.probing or not (self._all_taken or task.wanted):  # the other side has lost nodes, or gained parents
            task.sweep, task.idle_sweeps = None, task.idle_sweeps + 1
            if task.idle_sweeps > _MAX_MISSES:
                raise self._stuck("nodes came without their parents")
            return False
        if self.reply.more or not self._all_taken:
            return False
        task.sweep, held = None, sweep.named + sweep.received
        if self._port.includes(task.name, held, sweep.shared):
            return True
        self._port.set_shared(task.name, held)  # so that the rest is sent again
        return False

    def _missed(self, wants: list[Want]) -> list[Want]:
        """The nodes are sent again, and say afresh what they need."""
        self.task.misses += 1
        if self.task.misses > _MAX_MISSES:
            raise self._stuck(f"chunk {wants[0].chunk.hex()[:12]} is needed, and its sender does not have it")
        return []

    def _stuck(self, reason: str) -> FlowStateError:
        return PeerError(f"flow {self.task.name!r}: {reason}")
