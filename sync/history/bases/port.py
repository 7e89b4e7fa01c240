"""A device's side of getting a new base: what it asks for, and what it does with each reply.

All that it knows is in the database, as the flow's `Wish`. So a transfer goes on after a restart, any process may wish
and any may sync, and a reply that is late or repeated no longer fits and is passed over.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ....proto.bases import read_base
from ....proto.errors import DiskFull, FlowStateError, LimitExceeded, MalformedMessage, UnknownState
from ....proto.limits import MAX_BASE_BYTES, MAX_BASE_STATES, MAX_GENERATION, MAX_SYNC_TIPS, MAX_WANTS
from ....proto.message_bodies import BaseReply, BaseRequest, Depth, PastReply, PastRequest
from ....proto.messages import Unavailable, Withheld, error_of
from ....proto.names import FLEET_FLOW
from ....proto.packing import pack, unpack
from ....proto.parcels import Parcel, Want
from ...graph.ancestry import within
from ...storage import sync_state
from ...storage.chunks import Held, Trimmed
from ...storage.folder.room import Purpose
from ...storage.relayed import is_relayed
from ...storage.staging_area import WISH, StagingArea
from ..host import Host
from ..lines import Line
from ..open_flow import OpenFlow
from ..shrinking.eviction import delete_leftovers
from .cuts import pinned_reads
from .rebasing import install
from .serving import answer_base, answer_past

_BASE, _PARCELS = b"base", b"parcels"
_MAX_STATE_ID_CHARS = 16 * 65


class Wish(NamedTuple):
    depth: int = Depth.KEPT
    is_held_back: bool = False
    """The aggregator or a peer has nodes that the flow's base cannot take."""
    is_optional: bool = False
    """It would only spare the device some history."""
    reads: list[str] = []  # noqa: RUF012
    writes: list[str] = []  # noqa: RUF012
    generation: int = MAX_GENERATION
    revision: int = -1
    """The flow's, when the first reply came. The other fields count only while it lasts."""
    holds: list[bytes] = []  # noqa: RUF012
    base: bytes = b""
    size: int = 0
    offset: int = 0
    floor: list[bytes] = []  # noqa: RUF012
    target: list[bytes] = []  # noqa: RUF012
    parcels: int = 0
    after: bytes = b""
    wants: list[bytes] = []  # noqa: RUF012

    def afresh(self, depth: int) -> Wish:
        return Wish(depth, *self[1:6])


class BasePort:
    """Every call takes the lock and opens the transactions that it needs."""

    def __init__(self, host: Host) -> None:
        self._host, self._database = host, host.database
        self._offered: set[str] = set()  # the flows for which an optional base was asked for

    def answer(self, request: BaseRequest | PastRequest, room_bytes: int) -> BaseReply | PastReply:
        """On the aggregator."""
        if isinstance(request, BaseRequest):
            return answer_base(self._host, request, room_bytes)
        return answer_past(self._host, request, room_bytes)

    def wish_of(self, name: str) -> Wish | None:
        with self._database.lock:
            flow = self._host.find(name)
            data = flow and StagingArea(self._database, flow.number).get(WISH, 0)
        return Wish(*unpack(data, "a wish for a base")) if data else None

    def waiting(self) -> list[str]:
        sql = "SELECT flows.name FROM staged JOIN flows ON flows.id = flow WHERE staged.name = ? ORDER BY flow"
        return [name for (name,) in self._database.rows(sql, WISH)]

    def held_back(self) -> list[str]:
        return [name for name in self.waiting() if (wish := self.wish_of(name)) and wish.is_held_back]

    def has_base(self, name: str) -> bool:
        return bool((flow := self._host.find(name)) and flow.trims)

    def wish(self, name: str, new: Wish) -> None:
        """A transfer that is under way goes on, if it brings this too."""
        with self._database.write(durable=False):
            flow, old = self._host.ensure(name), self.wish_of(name)
            if old:
                wanted = sorted({*old.reads, *new.reads}), sorted({*old.writes, *new.writes})
                flags = old.is_held_back or new.is_held_back, old.is_optional and new.is_optional
                new = Wish(max(old.depth, new.depth), *flags, *wanted, min(old.generation, new.generation))
                new = old._replace(is_held_back=flags[0]) if (new.depth, *new[2:6]) == (old.depth, *old[2:6]) else new
            self._save(flow, new)

    def hold_back(self, name: str, depth: int) -> None:
        """A device that has all of the history, and wants it, asks for as much as there is."""
        wants_all = not self.has_base(name) and sync_state.keep_s(self._database, name) is None
        self.wish(name, Wish(Depth.WHOLE if wants_all else depth, is_held_back=True))

    def withdraw(self, name: str) -> None:
        """The read that wished for it has given up."""
        with self._database.write(durable=False):
            if (wish := self.wish_of(name)) and (flow := self._host.find(name)):
                self._save(flow, Wish(is_held_back=True) if wish.is_held_back else None)

    def is_waiting(self, name: str, is_far_behind: bool = False) -> bool:
        """Whether a base must come before more nodes. One is wished for if the device keeps only so much history."""
        if name == FLEET_FLOW or self.wish_of(name):
            return name != FLEET_FLOW
        with self._database.lock:
            flow = self._host.find(name)
            is_void = bool(flow and flow.trims and not flow.base_states)
            is_new = name not in self._offered and (is_far_behind or not (flow and sync_state.shared_tips(flow)))
            if is_void or (is_new and sync_state.keep_s(self._database, name) is not None):
                if is_relayed(self._database, name) or sync_state.is_dropped(self._database, name):
                    return False
                self._offered.add(name)
                self.wish(name, Wish(is_held_back=is_void, is_optional=not is_void))
                return True
        return False

    def caught_up(self, name: str) -> None:
        self._offered.discard(name)

    def request(self, name: str, room_bytes: int) -> tuple[Wish, BaseRequest | PastRequest] | None:
        """None if nothing is wished for any more."""
        with self._database.lock:
            if (wish := self.wish_of(name)) is None:
                return None
            flow = self._host.existing(name)
            if wish.revision != flow.revision:
                return wish, self._first_request(flow, wish, room_bytes)
            if wish.offset < wish.size:
                return wish, self._first_request(flow, wish, room_bytes)._replace(base=wish.base, offset=wish.offset)
            lacking = [chunk for chunk in wish.wants if not flow.chunks.has(chunk)][:MAX_WANTS]
            wants = [Want(chunk, len(flow.chunks.partial(self._fleet, chunk))) for chunk in lacking]
            return wish, PastRequest(name, room_bytes, wish.floor, wish.target, wish.after, wants)

    @property
    def _fleet(self) -> bytes:
        return self._host.fleet or b""

    def _first_request(self, flow: OpenFlow, wish: Wish, room_bytes: int) -> BaseRequest:
        graph, shared = flow.graph, sync_state.shared_tips(flow)
        holds, unsent = list(map(flow.id_of, shared)), graph.unseen(flow.tips(), shared)
        holds += sync_state.evictions(self._database)[flow.name].tips if flow.evicted else ()
        firsts = [first for first, _ in unsent.values() if not any(within(unsent, at) for at in graph.parents(first))]
        if len(holds) + len(firsts) > MAX_SYNC_TIPS:
            raise LimitExceeded(f"flow {flow.name!r} has too many heads to take a new base: write to it, to join them")

        def sent_part(state_id: str) -> str:
            parts = state_id.split("+")
            return "+".join(one for one in parts if not any(within(unsent, at) for at in flow.starting_with(one)))

        written_on = ["+".join(flow.id_of(at).hex() for at in graph.parents(first)) or "root" for first in firsts]
        last_reads = [one.last_read_id for one in self._host.writers if one.flow is flow and one.last_read]
        reads, writes = (
            [one for one in dict.fromkeys(ids) if 0 < len(one) <= _MAX_STATE_ID_CHARS][:MAX_BASE_STATES]
            for ids in (map(sent_part, wish.reads), [*wish.writes, *written_on, *sorted(last_reads)])
        )
        keep_ms = int(1000 * min(sync_state.keep_s(self._database, flow.name) or 0, 1 << 40))
        outside, is_optional = list(map(flow.id_of, firsts)), wish.is_optional and not flow.evicted
        # One that has read nothing yet must not make a newcomer fetch the whole history.
        sent = [(branch, graph.without(read, unsent)) for branch, read in pinned_reads(self._host, flow)]
        pinned = [(branch, "+".join(flow.id_of(at).hex() for at in read[:16])) for branch, read in sent if read]
        wanted = holds, outside, reads, writes, pinned[:MAX_BASE_STATES], wish.generation
        return BaseRequest(flow.name, room_bytes, wish.depth, is_optional, keep_ms, *wanted)

    def take(self, asked: Wish, request: BaseRequest | PastRequest, reply: BaseReply | PastReply) -> bool:
        """Returns whether the wish is now fulfilled. Raises if it cannot be; `Host.cleanup.finish` must follow."""
        name = request.flow
        try:
            with self._database.write(durable=False):
                flow = self._host.existing(name)
                if self.wish_of(name) != asked:
                    return False
                self._database.spend_on(Purpose.RECEIVED)
                if reply.refusal:
                    raise error_of(reply.refusal)
                if isinstance(request, BaseRequest) and isinstance(reply, BaseReply):
                    wish, is_whole = self._take_base(flow, asked, request, reply)
                else:
                    assert isinstance(request, PastRequest) and isinstance(reply, PastReply)
                    wish, is_whole = self._take_past(flow, asked, request, reply)
                self._save(flow, wish)
            if wish and is_whole:
                self._install(flow, wish)
            return is_whole
        except FlowStateError as error:
            may_help = isinstance(error, Trimmed) and asked.depth < Depth.WHOLE
            if not isinstance(error, Withheld | Unavailable | DiskFull):  # which pass
                with suppress(FlowStateError), self._database.write(durable=False):
                    self._save(self._host.existing(name), asked.afresh(asked.depth + 1) if may_help else None)
            if may_help:
                return False
            raise

    def _take_base(
        self, flow: OpenFlow, wish: Wish, request: BaseRequest, reply: BaseReply
    ) -> tuple[Wish | None, bool]:
        staged = StagingArea(self._database, flow.number)
        if not reply.knows_states:
            raise UnknownState(f"flow {flow.name!r} has no state {', '.join(request.reads)}, here or at the aggregator")
        if reply.offset and not reply.base:
            return wish.afresh(wish.depth), False
        if reply.offset == 0:
            if not reply.size and (wish.is_optional or not flow.trims):
                return None, True
            delete_leftovers(self._host, flow, None)
            staged.remove_values()
            start = flow.revision, request.holds, reply.base, reply.size, 0, list(reply.floor), list(reply.target)
            wish = Wish(
                wish.depth, wish.is_held_back, wish.is_optional, wish.reads, wish.writes, wish.generation, *start
            )
        elif wish.revision != flow.revision:
            return wish, False
        end = reply.offset + len(reply.data)
        fits = (reply.base, reply.offset) == (wish.base, wish.offset) and (reply.data or not wish.size)
        if not fits or not end <= wish.size <= MAX_BASE_BYTES + (1 << 10):
            raise MalformedMessage("a part of a base is out of place, or the base is too large")
        staged.put(_BASE, reply.offset, reply.data)
        wish = wish._replace(offset=end)
        if end < wish.size:
            return wish, False
        chunks = read_base(self._fleet, flow.name, b"".join(staged.parts(_BASE)))[0].chunks if wish.size else []
        wants = [chunk for chunk, bulk in chunks if not bulk and not flow.chunks.has(chunk)]
        return wish._replace(wants=wants), not wants and wish.target == wish.floor

    def _take_past(self, flow: OpenFlow, wish: Wish, request: PastRequest, reply: PastReply) -> tuple[Wish, bool]:
        if wish.revision != flow.revision:
            return wish, False
        if request.wants and not reply.parcel.pieces:
            raise flow.trimmed()  # an erasure has taken it since the base was made
        for piece in reply.parcel.pieces:
            flow.chunks.receive(self._fleet, piece, Held.SENT)
        if request.wants:
            return wish, False
        runs = reply.parcel.runs
        wants = [chunk for run in runs for step in run.steps if isinstance(step.body, list) for chunk in step.body]
        if all(map(flow.chunks.has, wants)):
            lines = [Line.of(flow.name, run, flow.chunks.join) for run in runs]
            used = (chunks for line in lines for _, chunks in line.unusual.values())
            wants = [chunk for chunks in used for chunk, bulk in chunks.items() if not bulk]
            if all(map(flow.chunks.has, wants)):
                StagingArea(self._database, flow.number).put(
                    _PARCELS, wish.parcels, pack(reply.parcel._replace(pieces=[]))
                )
                after = lines[-1].ends[0] if lines else wish.after
                return wish._replace(parcels=wish.parcels + 1, after=after, wants=[]), not (reply.more and lines)
        return wish._replace(wants=list(dict.fromkeys(wants))), False

    def _install(self, flow: OpenFlow, wish: Wish) -> None:
        staged = StagingArea(self._database, flow.number)
        with self._database.write():
            self._host.refresh(flow)
            if self.wish_of(flow.name) == wish and wish.revision == flow.revision:
                self._database.spend_on(Purpose.RECEIVED)
                sealed, parcels = b"".join(staged.parts(_BASE)), staged.taken(_PARCELS)
                read = (Parcel.read(unpack(data, "a parcel")) for data in parcels)
                install(self._host, flow, sealed, read, wish.holds, wish.target)

    def _save(self, flow: OpenFlow, wish: Wish | None) -> None:
        staged = StagingArea(self._database, flow.number)
        if wish is None or wish.revision < 0:
            staged.remove_values()
        if wish:
            staged.put(WISH, 0, pack(wish))
        else:
            staged.remove(WISH)
