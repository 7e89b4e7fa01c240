"""A device's side of exchanging nodes, flow by flow. No I/O but the store.

For each flow the device remembers the tips of what it shares with the other side. It sends what lies beyond them, and
names them in every request. They are only a guess: the reply says which of them are really there, so a
restored or emptied aggregator is noticed and refilled.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...proto.errors import DiskFull, FlowStateError, MalformedMessage, PeerError
from ...proto.identity import RECEIPT, check_signature, flow_digest
from ...proto.limits import MAX_SYNC_TIPS
from ...proto.messages import read_refusal
from ...proto.packing import fields
from ...proto.parcels import Parcel, Want, read_wants
from ..graph.ancestry import GENERATION, Heads, top_generation
from ..history.admission import Arrival
from ..history.host import Host
from ..history.open_flow import OpenFlow
from ..history.parcels import Offer, offer_pieces, still_wanted
from ..storage.relayed import is_relayed
from ..storage.sync_state import Book
from ..history.read_ahead import ReadAhead
from .sweep import Sweep

_MAX_HINTS = 256
_MAX_MISSES = 4


@dataclass
class Errand:
    """One flow that may differ from the other side's copy, until an exchange shows that it does not."""

    name: str
    round: int
    probing: bool = False
    """The guess was wrong, so look for a common past before sending anything."""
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
    """The round that needs another errand, since it asked when the sweep had begun."""

    @property
    def mid_chunk(self) -> bool:
        return any(wants and wants[0].offset for wants in (self.owed, self.wanted))


class Exchange:
    """One errand's part of one request and its reply."""

    def __init__(self, host: Host, book: Book, ahead: ReadAhead, errand: Errand, room_bytes: int) -> None:
        self.errand = errand
        self._host, self._book = host, book
        self.offer = Offer()
        self._shared: Heads = ()
        self._named: list[int] = []
        self._pulls = True
        self._sweep: Sweep | None = None
        self._sends_only = errand.no_room is not None or is_relayed(host.database, errand.name)
        shared_ids: list[bytes] = []
        hint_ids: list[bytes] = []
        after: list[bytes] = []
        with host.database.lock:
            if flow := host.find(errand.name):
                tips, self._shared = flow.tips(), book.shared(flow)
                self._pulls = len(self._shared) <= MAX_SYNC_TIPS
                may_sweep = not (self._pulls or self._sends_only or errand.probing)
                shared = sorted(self._shared) if self._pulls else []
                hints = _samples(flow, tuple(tips)) if errand.probing else []
                if not may_sweep or errand.sweep is None:
                    errand.sweep = None
                    named_bytes = 34 * len(shared + hints) + 40 * len(errand.wanted)
                    self._fill_offer(flow, tips, ahead, max(room_bytes - named_bytes, 1))
                if may_sweep and not self.offer.size_bytes:
                    self._sweep = errand.sweep = errand.sweep or Sweep(self._shared, MAX_SYNC_TIPS)
                    self._pulls, shared = True, self._sweep.named
                    after = [flow.id_of(self._sweep.last)] if self._sweep.last else []
                self._named = shared + hints
                shared_ids, hint_ids = list(map(flow.id_of, shared)), list(map(flow.id_of, hints))
        pulls = self._pulls and not self._sends_only
        self.request = [errand.name, shared_ids, hint_ids, pulls, errand.wanted, self.offer.on_wire(), *after]
        self.size_bytes = self.offer.size_bytes + 34 * len(self._named) + 40 * len(errand.wanted) + 4 * len(errand.name)

    def _fill_offer(self, flow: OpenFlow, tips: Iterable[int], ahead: ReadAhead, room_bytes: int) -> None:
        errand = self.errand
        if errand.probing:
            self.offer.more = True
        elif errand.owed:
            self.offer = offer_pieces(flow, errand.owed, max(room_bytes, 1024))
            if not self.offer.size_bytes:
                errand.owed = self._missed(errand.owed)
        if not errand.probing and not errand.owed:
            self.offer = ahead.offer(flow, flow.graph.unseen(tips, self._shared), room_bytes)

    def read_reply(self, item: Any, by: str) -> Arrival:
        item = fields(item, "a reply", list, int, list, list, bool, bytes, int, (list, type(None)))
        self._known, self._held, wants, parcel, self._more, self._receipt, self.lacking, refusal = item
        if refusal is None and (len(self._known) != len(self._named) or not 0 <= self._held <= len(self.offer.ends)):
            raise MalformedMessage("a reply does not fit its request")
        self._more &= not self._sends_only
        self._asked = read_wants(wants)
        self._refusal = None if refusal is None else read_refusal(refusal, by)
        self.arrival = Arrival(self.errand.name, Parcel.read(parcel))
        self._served = bool(self.arrival.parcel.runs) or not self._more
        return self.arrival

    def discard_arrival(self, error: DiskFull) -> None:
        """There is no room for what the reply brought. What it acknowledged still counts."""
        if self.arrival.parcel.runs or self.arrival.parcel.pieces:
            self.arrival, self._receipt = Arrival(self.errand.name, Parcel.empty()), b""
            self.errand.no_room, self.errand.wanted = error, []

    @property
    def sent_nodes(self) -> int:
        return sum(len(run.steps) for run in self.offer.parcel.runs[: self._held])

    @property
    def carried(self) -> bool:
        return self.offer.size_bytes > 0 or self.arrival.parcel != Parcel.empty()

    @property
    def tips(self) -> int:
        """How many the request had to name."""
        return len(self._shared)

    def conclude(self) -> bool:
        """Note what the reply showed, in a transaction, once its nodes are committed. True if the flow was level."""
        errand, arrival = self.errand, self.arrival
        flow = self._host.find(errand.name)
        if flow and self._was_evicted(flow):
            return True
        if flow and len(self._known) == len(self._named):
            self._note_shared(flow)
        if error := self._refusal or arrival.error:
            raise error
        errand.probing = not all(self._known[: len(self._shared) if self._pulls else 0])
        if flow and errand.probing and self._book.confirms:
            flow.chunks.doubt()
        errand.owed = still_wanted(errand.owed, self.offer.parcel.pieces, self._asked)
        if errand.wanted and not errand.probing and self._served and not arrival.parcel.pieces:
            errand.wanted = self._missed(errand.wanted)
        if arrival.ends or self._held:
            errand.misses = 0
        errand.wanted = still_wanted(errand.wanted, arrival.parcel.pieces, arrival.wants)
        all_sent = self._held == len(self.offer.ends)
        all_taken = len(arrival.ends) == len(arrival.parcel.runs)
        if flow and self._sweep:
            return self._conclude_sweep(flow, self._sweep, all_taken)
        if not all_taken and not errand.wanted:
            raise self._stuck("nodes came without their parents")
        if not all_sent and not errand.owed and not errand.probing:
            if self._pulls:
                raise self._stuck("the other side neither took the nodes nor asked for anything")
            self._book.note(self._host.ensure(errand.name), (), b"")
        sent = all_sent and not (self.offer.more or errand.probing)
        if sent and not self._pulls and not self._sends_only and flow:
            errand.sweep = Sweep(self._book.shared(flow), MAX_SYNC_TIPS)  # now, or a busy writer would never receive
        return sent and (self._pulls or self._sends_only) and all_taken and not self._more

    def _conclude_sweep(self, flow: OpenFlow, sweep: Sweep, all_taken: bool) -> bool:
        errand = self.errand
        if errand.sweep is not sweep:  # the answer is late
            return False
        sweep.advance(self.arrival.ends)
        errand.idle_sweeps *= not self.arrival.new_nodes
        if errand.probing or not (all_taken or errand.wanted):  # the other side has lost nodes, or gained parents
            errand.sweep, errand.idle_sweeps = None, errand.idle_sweeps + 1
            if errand.idle_sweeps > _MAX_MISSES:
                raise self._stuck("nodes came without their parents")
            return False
        if self._more or not all_taken:
            return False
        errand.sweep = None
        if flow.graph.includes(sweep.held, sweep.shared):
            return True
        self._book.note(flow, flow.graph.reduce(sweep.held, flow.tips()), b"")  # so that the rest is sent again
        return False

    def _was_evicted(self, flow: OpenFlow) -> bool:
        """Since the request. The revision cannot tell, since an erasure raises it too, as when the flow comes back."""
        positions = *self._named[:1], *self.offer.ends[:1], *self.arrival.ends[:1]
        sql = "SELECT 1 FROM segments WHERE id = ?"
        return bool(flow.revision) and not all(flow.database.value(sql, position >> 32) for position in positions)

    def _missed(self, wants: list[Want]) -> list[Want]:
        """The nodes are sent again, and say afresh what they need."""
        self.errand.misses += 1
        if self.errand.misses > _MAX_MISSES:
            raise self._stuck(f"chunk {wants[0].chunk.hex()[:12]} is needed, and its sender does not have it")
        return []

    def _stuck(self, reason: str) -> FlowStateError:
        return PeerError(f"flow {self.errand.name!r}: {reason}")

    def _note_shared(self, flow: OpenFlow) -> None:
        confirmed = [position for position, known in zip(self._named, self._known, strict=True) if known]
        unchecked = self._shared if not self._pulls or (self._sweep and all(self._known)) else ()
        confirmed += [*self.offer.ends[: self._held], *self.arrival.ends, *unchecked]
        shared = flow.graph.reduce(confirmed, flow.tips())
        complete = len(self.arrival.ends) == len(self.arrival.parcel.runs)
        if complete and self._sweep and self._receipt:
            try:  # a sweep may have missed nodes that the receipt covers
                digest = flow_digest(flow.name, map(flow.id_of, shared))
                check_signature(self._host.fleet or b"", self._receipt, RECEIPT, digest, "a receipt")
            except PeerError:
                complete = False
        self._book.note(flow, shared, self._receipt if complete else b"")


def _samples(flow: OpenFlow, tips: Heads) -> list[int]:
    """The nodes at distances 0, 1, 2, 4, 8… below the top. Whatever the depth, one of them is near the common past."""
    top = top_generation(tips)
    spans = flow.graph.unseen(tips)
    levels = sorted({top, 1, *(top - (1 << power) for power in range(32) if 1 << power < top)})
    samples = sorted(tips, key=lambda tip: -(tip & GENERATION))[: _MAX_HINTS // 4]
    per_level = dict.fromkeys(levels, 0)
    for number, (first, last) in spans.items():
        for level in levels:
            if first & GENERATION <= level <= last & GENERATION and per_level[level] < 5:
                per_level[level] += 1
                samples.append(number << 32 | level)
    return list(dict.fromkeys(samples))[:_MAX_HINTS]
