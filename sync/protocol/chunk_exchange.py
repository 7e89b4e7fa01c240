"""Moving bulk chunks, which travel after their nodes so that small changes overtake them. Both sides; no I/O.

The asker offers the chunks that it has not had confirmed, and names those that it wants. If the other side still lacks
some, the asker reads through that list too, in case it has them: so a restored aggregator is refilled.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...proto.errors import (
    Corrupted,
    DiskFull,
    FlowStateError,
    ForgedMessage,
    MalformedMessage,
    NotAllowed,
    PeerError,
    UsageError,
)
from ...proto.identity import Certificate
from ...proto.limits import MAX_WANTS
from ...proto.messages import read_refusal, refusal
from ...proto.names import is_name
from ...proto.packing import array_of, fields
from ...proto.parcels import Piece, Want, read_pieces, read_wants
from ..history.host import Host
from ..history.open_flow import OpenFlow
from ..history.parcels import offer_pieces
from ..history.recovery import can_supply, take_pieces
from ..storage.chunks import Held, last_chunk_number
from ..storage.room import Purpose
from ..storage.sync_state import Book

_THERE, _NOT_NEEDED = -1, -2
_OFFERS = 16
_ID_BYTES = 40


def _ids_in(room_bytes: int) -> int:
    return min(max(room_bytes // (8 * _ID_BYTES), 4), MAX_WANTS)


class Asked(NamedTuple):
    body: list[Any]
    numbers: list[int]
    """Of the wanted chunks."""
    exhaustive: bool
    """Whether no list of this side's had more to name."""


class BulkErrand:
    """One flow's bulk chunks. With `only`, it just fetches those, whether or not they were wanted before."""

    def __init__(self, name: str, round_number: int, only: list[bytes] | None = None) -> None:
        self.name, self.round, self.only = name, round_number, only
        self.done = self.mid_chunk = False
        self.error: FlowStateError | None = None
        self.no_room: DiskFull | None = None
        """Why wanted chunks cannot be stored. Sending goes on."""
        self.moved = 0
        """Pieces so far, in either direction."""
        self._again = 0  # the round that needs another pass
        self._audit_after: int | None = None  # how far the other side's list has been read; None if it need not be
        self._owed: dict[bytes, int | None] = {}  # with the offset to go on from, once the other side has given it
        self._bodies_sent: set[bytes] = set()  # one that lacks what the other side does stays wanted there
        self._offered_to = self._wanted_to = 0
        self._last: int | None = None  # a pass ends there, however fast new chunks are written

    def renew(self, round_number: int, audit: bool) -> None:
        """Nodes or chunks have moved, so what was passed over may be due now."""
        self.round = min(self.round, round_number)
        if self._last is not None:
            self._again = min(self._again or round_number, round_number)
        if audit and self._audit_after is None:
            self._audit_after = 0

    def request(self, host: Host, book: Book, partner: bytes, send_bytes: int, room_bytes: int) -> Asked:
        with host.database.lock:
            flow, fresh = host.ensure(self.name), []
            self._last = last = last_chunk_number(host.database) if self._last is None else self._last
            self._owed = {chunk: offset for chunk, offset in self._owed.items() if can_supply(flow, chunk)}
            offering = self.only is None and book.confirms
            topped_up = offering and len(self._owed) < _OFFERS
            if topped_up:
                fresh = [row for row in flow.chunks.listed(Held.UNSENT, self._offered_to, _OFFERS) if row[0] <= last]
            for number, chunk in fresh:
                self._offered_to = number
                self._owed.setdefault(chunk, None)
            known = [Want(chunk, offset) for chunk, offset in self._owed.items() if offset is not None]
            try:
                pieces = offer_pieces(flow, known[: MAX_WANTS // 2], send_bytes).parcel.pieces
            except Corrupted as error:
                pieces, self.error = [], error
            unasked = [chunk for chunk, offset in self._owed.items() if offset is None]
            offers = [*(piece.chunk for piece in pieces), *unasked[: min(_OFFERS, _ids_in(send_bytes))]]
            most = min(_OFFERS if self.moved else MAX_WANTS, _ids_in(send_bytes))
            wanted = self._wanted(flow, most)
            wants = [Want(chunk, len(flow.chunks.partial(partner, chunk))) for _, chunk in wanted]
        after = -1 if self._audit_after is None or self._owed else self._audit_after
        all_offered = not offering or (topped_up and len(fresh) < _OFFERS)
        body = [self.name, room_bytes, offers, pieces, wants, after]
        return Asked(body, [number for number, _ in wanted], len(wanted) < most and all_offered)

    def _wanted(self, flow: OpenFlow, most: int) -> list[tuple[int, bytes]]:
        if self.no_room:
            return []
        if self.only is None:
            return [
                row for row in flow.chunks.listed(Held.WANTED, self._wanted_to, most) if row[0] <= (self._last or 0)
            ]
        return list(enumerate(self.only[self._wanted_to : self._wanted_to + most], self._wanted_to + 1))

    def take(self, host: Host, book: Book, partner: bytes, asked: Asked, reply: Any) -> bool:
        """Returns whether any data moved. A failure of this flow alone is left in `error`."""
        *reply, refused = fields(reply, "a reply", list, list, int, list, int, int, (list, type(None)))
        try:
            if refused is not None:
                raise read_refusal(refused, "the other side")
            return self._take(host, book, partner, asked, reply)
        except (PeerError, UsageError) as error:
            self.error = error
            return False
        finally:
            self.done = self.done or self.error is not None

    def _take(self, host: Host, book: Book, partner: bytes, asked: Asked, reply: list[Any]) -> bool:
        _, room_bytes, offers, sent, _, after = asked.body
        offsets, pieces, settled, page, page_end, mark = reply
        if len(array_of(offsets, "a reply", int, len(offers))) != len(offers) or not 0 <= settled <= len(asked.numbers):
            raise MalformedMessage("a reply does not fit its request")
        array_of(page, "a list of chunks", bytes, MAX_WANTS, 32)
        pieces = read_pieces(pieces)
        if (asked.numbers and not settled and not pieces) or (page and page_end <= after) or not 0 <= mark < 1 << 62:
            raise MalformedMessage("a reply makes no progress")
        if pieces:
            self._keep(host, partner, pieces, Held.SENT if book.confirms else Held.UNSENT)
        with host.database.write(durable=False):
            flow = host.ensure(self.name)
            found = [chunk for chunk in page if can_supply(flow, chunk) and chunk not in self._bodies_sent]
            ends = (piece.chunk for piece in sent if piece.offset + len(piece.data) == piece.size)
            self._bodies_sent |= (bodies := {chunk for chunk in ends if not flow.chunks.has(chunk)})
            for chunk in found if book.confirms else ():
                flow.chunks.move(chunk, Held.SENT, Held.UNSENT)
            for chunk, offset in zip(offers, offsets, strict=True):
                if offset == _THERE and book.confirms:
                    flow.chunks.move(chunk, Held.UNSENT, Held.SENT)
            if after >= 0 and not found and len(page) < _ids_in(room_bytes):
                book.note_audited(flow, mark)
        for chunk, offset in zip(offers, offsets, strict=True):
            if offset < 0 or (not offset and chunk in self._bodies_sent):
                self._owed.pop(chunk, None)
            elif chunk in self._owed:
                self._owed[chunk] = offset
        self._owed.update(dict.fromkeys(found))
        self._wanted_to = asked.numbers[settled - 1] if settled else self._wanted_to
        if after >= 0:
            self._audit_after = page_end if len(page) >= _ids_in(room_bytes) else None
        elif not mark:
            self._audit_after = None
        if bodies and mark and self._audit_after is None:
            self._audit_after = 0  # the other side may now want their chunks
        self.moved += len(sent) + len(pieces)
        self.mid_chunk = any(self._owed.values()) or any(one.offset + len(one.data) < one.size for one in pieces)
        if asked.exhaustive and settled == len(asked.numbers) and not self._owed and self._audit_after is None:
            self.done, self.round = self.done or not self._again, self._again or self.round
            self._offered_to, self._wanted_to, self._again, self._last = 0, 0, 0, None
        return bool(sent or pieces)

    def _keep(self, host: Host, partner: bytes, pieces: list[Piece], state: Held) -> None:
        try:
            with host.database.write(durable=False):  # the other side has it too
                host.database.spend_on(Purpose.RECEIVED if self.only is None else Purpose.OWN)
                flow = host.ensure(self.name)
                absent = (one for one in pieces if flow.chunks.state(one.chunk) in (Held.WANTED, Held.ELSEWHERE))
                recovering = bool(flow.incomplete)
                if take_pieces(host, flow, partner, absent, state) and recovering:
                    self.renew(self.round, audit=False)  # a body that has come back may need chunks of its own
        except DiskFull as error:
            self.no_room, self.error = error, None if self.only is None else error


def answer_chunks(host: Host, asker: Certificate, room_bytes: int, body: list[Any]) -> tuple[list[Any], bool]:
    """The reply, and whether the flow has just become complete."""
    try:
        reply, complete = _answer(host, asker, room_bytes, body)
    except (NotAllowed, ForgedMessage, Corrupted) as error:
        return [[], [], 0, [], 0, 0, refusal(error)], False
    return [*reply, None], complete


def _answer(host: Host, asker: Certificate, room_bytes: int, body: list[Any]) -> tuple[list[Any], bool]:
    name, _, offers, pieces, wants, after = body
    if not is_name(name):
        raise MalformedMessage("a request names an impossible flow")
    if not asker.may_read(name):
        raise NotAllowed(f"{asker.name!r} may not use the flow {name!r}")
    array_of(offers, "the offered chunks", bytes, MAX_WANTS, 32)
    pieces, wants = read_pieces(pieces), read_wants(wants)
    flow = host.find(name)
    if flow is None:
        return [[_NOT_NEEDED] * len(offers), [], len(wants), [], 0, 0], False
    completed = False
    if pieces:
        with host.database.write(flows=[name]):
            host.database.spend_on(Purpose.RECEIVED)
            wanted = (piece for piece in pieces if flow.chunks.state(piece.chunk) == Held.WANTED)
            completed = take_pieces(host, flow, asker.key, wanted, Held.UNSENT)
    given, settled = _give(flow, wants, room_bytes)
    page = flow.chunks.listed(Held.WANTED, after, _ids_in(room_bytes)) if 0 <= after < 1 << 62 else []
    offsets, mark = [_offset(flow, asker.key, chunk) for chunk in offers], flow.chunks.lacking()
    return [
        offsets,
        given,
        settled,
        [chunk for _, chunk in page],
        page[-1][0] if page else 0,
        mark,
    ], completed and not mark


def _offset(flow: OpenFlow, sender: bytes, chunk: bytes) -> int:
    if flow.chunks.state(chunk) == Held.WANTED:
        return len(flow.chunks.partial(sender, chunk))
    return _THERE if flow.chunks.is_kept(chunk) else _NOT_NEEDED


def _give(flow: OpenFlow, wants: list[Want], room_bytes: int) -> tuple[list[Piece], int]:
    """The pieces, and how many of the wants are settled: sent to their end, or not here."""
    pieces: list[Piece] = []
    for settled, want in enumerate(wants):
        if room_bytes <= 0:
            return pieces, settled
        offer = offer_pieces(flow, [want], room_bytes)
        pieces += offer.parcel.pieces
        room_bytes -= offer.size_bytes
        if any(piece.offset + len(piece.data) < piece.size for piece in offer.parcel.pieces):
            return pieces, settled
    return pieces, len(wants)
