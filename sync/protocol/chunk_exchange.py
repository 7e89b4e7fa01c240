"""Both sides of moving bulk chunks, which travel after their nodes so that small changes overtake them.

The asker offers the chunks that it has not had confirmed, and names those that it wants. If the other side still lacks
some, the asker audits that list too, in case it has them: so a restored aggregator is refilled.
Requests that are in flight together move different chunks, so their order does not matter.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...proto.errors import Corrupted, DiskFull, FlowStateError, MalformedMessage, PeerError, UsageError
from ...proto.limits import CHUNK_BYTES, MAX_WANTS
from ...proto.message_bodies import CHUNK_HELD, CHUNK_NOT_NEEDED, NO_LISTING, ChunksReply, ChunksRequest
from ...proto.messages import error_of
from ...proto.parcels import Piece, Want
from ..history.port import SyncPort
from .pace import Pace

_OFFERS = 16
_MAX_PASSES = 16
_ID_BYTES = 40


def _ids_in(room_bytes: int) -> int:
    return min(max(room_bytes // (8 * _ID_BYTES), 4), MAX_WANTS)


def _is_last(piece: Piece) -> bool:
    return piece.offset + len(piece.data) == piece.size


class SentRequest(NamedTuple):
    body: ChunksRequest
    numbers: list[int]
    """Of the wanted chunks."""


class ChunkTask:
    """One flow's bulk chunks. With `only`, it just fetches those, whether or not they were wanted before."""

    def __init__(self, name: str, round_number: int, only: list[bytes] | None = None) -> None:
        self.name, self.round, self.only = name, round_number, only
        self.done = self.mid_chunk = False
        self.error: FlowStateError | None = None
        self.no_room: DiskFull | None = None
        """Why wanted chunks cannot be stored. Sending goes on."""
        self.moved = 0
        """Pieces so far, in either direction."""
        self._passes: dict[int, int] = {}  # the rounds that need another pass, each with where that ends
        self._audit_after: int | None = None  # how far the other side's list has been read; None if it need not be
        self._owed: dict[bytes, int | None] = {}  # with the offset to go on from, once the other side has given it
        self._bodies_sent: set[bytes] = set()  # sent once only: a body with the same gaps stays wanted there
        self._offered_to = self._wanted_to = 0
        self._all_offered = self._all_wanted = False
        self._wanted: dict[int, bytes] = {}  # by number: those up to `_wanted_to` that are not settled
        self._chunk_bytes = CHUNK_BYTES  # of the last that came; 1 if none of those asked for did
        self._in_flight: list[SentRequest] = []
        self._last: int | None = None  # a pass ends there, however fast new chunks are written

    def renew(self, round_number: int, last: int, audit: bool) -> None:
        """Nodes or chunks have moved, so what was passed over may be due now, up to the chunk numbered `last`."""
        self.round = min(self.round, round_number)
        if self._last is not None and self.only is None:
            is_full = len(self._passes) >= _MAX_PASSES
            self._passes[min(round_number, max(self._passes)) if is_full else round_number] = last
        if audit and self._audit_after is None:
            self._audit_after = 0

    def request(self, port: SyncPort, partner: bytes, pace: Pace) -> SentRequest | None:
        """None if it must wait for a reply."""
        if self._in_flight and (self.done or not pace.is_wide):
            return None
        name, chunks = self.name, port.chunks
        send_bytes, room_bytes = pace.for_bulk(pace.send_bytes), pace.for_bulk(pace.room_bytes)
        self._last = last = chunks.last_number() if self._last is None else self._last
        offers, pieces = self._offer(port, last, send_bytes, MAX_WANTS if pace.is_wide else _OFFERS)
        most = min(_OFFERS if self.moved else MAX_WANTS, _ids_in(send_bytes))
        if pace.is_wide:  # what does not fit in the reply would be kept from the other requests
            most = min(max(room_bytes // self._chunk_bytes, 1), _ids_in(send_bytes))
        wanted = self._want(port, last, most)
        if self._in_flight and not offers and not wanted:
            return None
        after = NO_LISTING if self._audit_after is None or self._owed or self._lists else self._audit_after
        body = ChunksRequest(name, room_bytes, offers, pieces, chunks.wants(name, partner, wanted.values()), after)
        self._in_flight.append(sent := SentRequest(body, list(wanted)))
        return sent

    def reply_bytes(self, sent: SentRequest) -> int:
        return min(sent.body.room_bytes, len(sent.numbers) * self._chunk_bytes)

    def abandon(self, sent: SentRequest) -> None:
        self._in_flight = [other for other in self._in_flight if other is not sent]

    @property
    def _lists(self) -> bool:
        return any(sent.body.list_after != NO_LISTING for sent in self._in_flight)

    def _offer(self, port: SyncPort, last: int, send_bytes: int, most: int) -> tuple[list[bytes], list[Piece]]:
        name, chunks = self.name, port.chunks
        if not self._in_flight:
            self._owed = {chunk: self._owed[chunk] for chunk in chunks.available(name, self._owed)}
        self._all_offered |= self.only is not None or not port.confirms
        if not self._all_offered and len(self._owed) < most:
            fresh = _up_to(chunks.unsent(name, self._offered_to, most), last)
            self._offered_to, self._all_offered = max(fresh, default=self._offered_to), len(fresh) < most
            for chunk in fresh.values():
                self._owed.setdefault(chunk, None)
        moving = {chunk for sent in self._in_flight for chunk in sent.body.offers}
        free = {chunk: offset for chunk, offset in self._owed.items() if chunk not in moving}
        asked = [Want(chunk, offset) for chunk, offset in free.items() if offset is not None]
        try:
            pieces = port.offer_pieces(name, asked[: MAX_WANTS // 2], send_bytes).parcel.pieces if asked else []
        except Corrupted as error:
            pieces, self.error = [], error
        if most > _OFFERS and len(pieces) > 1 and not _is_last(pieces[-1]):
            pieces.pop()  # the next request takes it whole
        unasked = [chunk for chunk, offset in free.items() if offset is None]
        return [*(piece.chunk for piece in pieces), *unasked[: min(most, MAX_WANTS // 2, _ids_in(send_bytes))]], pieces

    def _want(self, port: SyncPort, last: int, most: int) -> dict[int, bytes]:
        if self.no_room:
            self._wanted, self._all_wanted = {}, True
        moving = {number for sent in self._in_flight for number in sent.numbers}
        if not self._all_wanted and len(self._wanted) <= len(moving) + most:
            start, count = self._wanted_to, max(most, _OFFERS)
            if self.only is None:
                fresh = _up_to(port.chunks.wanted(self.name, start, count), last)
            else:
                fresh = dict(enumerate(self.only[start : start + count], start + 1))
            self._wanted |= fresh
            self._wanted_to, self._all_wanted = max(fresh, default=start), len(fresh) < count
        return dict([one for one in self._wanted.items() if one[0] not in moving][:most])

    def take_reply(self, port: SyncPort, partner: bytes, sent: SentRequest, body: Any, late: bool) -> bool:
        """Returns whether any data moved. A failure of this flow alone is left in `error`."""
        self.abandon(sent)
        try:
            reply = ChunksReply.read(body)
            if reply.refusal:
                raise error_of(reply.refusal, "the other side")
            _check_fit(sent.body, reply)
            if reply.pieces:
                self._store_pieces(port, partner, reply.pieces)
            if not late:
                self._advance(port, sent, reply)
            return bool(sent.body.pieces or reply.pieces)
        except (PeerError, UsageError) as error:
            self.error = error
            return False
        finally:
            self.done = self.done or self.error is not None

    def _store_pieces(self, port: SyncPort, partner: bytes, pieces: list[Piece]) -> None:
        try:
            if port.chunks.admit_fetched(self.name, partner, pieces, for_a_read=self.only is not None):
                self.renew(self.round, port.chunks.last_number(), audit=False)
        except DiskFull as error:
            self.no_room, self.error = error, None if self.only is None else error

    def _advance(self, port: SyncPort, sent: SentRequest, reply: ChunksReply) -> None:
        name, chunks, request = self.name, port.chunks, sent.body
        offsets = list(zip(request.offers, reply.offsets, strict=True))
        found = [chunk for chunk in chunks.available(name, reply.listed) if chunk not in self._bodies_sent]
        bodies = chunks.bodies_among(name, [piece.chunk for piece in request.pieces if _is_last(piece)])
        self._bodies_sent |= bodies
        chunks.confirm(name, held=[chunk for chunk, offset in offsets if offset == CHUNK_HELD], lacked=found)
        for chunk, offset in offsets:
            if offset < 0 or (not offset and chunk in self._bodies_sent):
                self._owed.pop(chunk, None)
            elif chunk in self._owed:
                self._owed[chunk] = offset
        later = chunks.unsent_after(name, found, self._last or 0) if port.confirms else ()  # for a later pass
        self._owed.update(dict.fromkeys(chunk for chunk in found if chunk not in later))
        for number in sent.numbers[: reply.settled]:
            self._wanted.pop(number, None)
        if request.wants:
            self._chunk_bytes = max((piece.size for piece in reply.pieces), default=1)
        if request.list_after != NO_LISTING:
            list_ended = len(reply.listed) < _ids_in(request.room_bytes)
            if list_ended and not found:
                chunks.note_audited(name, reply.lacking)
            self._audit_after = None if list_ended else reply.listed_to
        elif not reply.lacking:
            self._audit_after = None
        if bodies and reply.lacking and self._audit_after is None:
            self._audit_after = 0  # the other side may now want their chunks
        self.moved += len(request.pieces) + len(reply.pieces)
        self.mid_chunk = any(self._owed.values()) or not all(map(_is_last, reply.pieces))
        left = self._in_flight or self._wanted or self._owed or self._audit_after is not None
        if self._all_offered and self._all_wanted and not left:
            self._all_offered = self._all_wanted = False
            self.done, self.round = self.done or not self._passes, min(self._passes, default=self.round)
            self._offered_to, self._wanted_to, self._last = 0, 0, self._passes.pop(self.round, None)


def _up_to(chunks: dict[int, bytes], last: int) -> dict[int, bytes]:
    return {number: chunk for number, chunk in chunks.items() if number <= last}


def _check_fit(request: ChunksRequest, reply: ChunksReply) -> None:
    if len(reply.offsets) != len(request.offers) or not 0 <= reply.settled <= len(request.wants):
        raise MalformedMessage("a reply does not fit its request")
    stalls = request.wants and not reply.settled and not reply.pieces
    if stalls or (reply.listed and reply.listed_to <= request.list_after) or not 0 <= reply.lacking < 1 << 62:
        raise MalformedMessage("a reply makes no progress")


def answer_chunks(port: SyncPort, asker: bytes, request: ChunksRequest, room_bytes: int) -> tuple[ChunksReply, bool]:
    """The reply, and whether the flow has just got its last missing chunk."""
    name, chunks = request.flow, port.chunks
    if not port.exists(name):
        return ChunksReply([CHUNK_NOT_NEEDED] * len(request.offers), [], len(request.wants), [], 0, 0), False
    completed = bool(request.pieces) and chunks.admit_offered(name, asker, request.pieces)
    pieces, settled = _give(port, request, room_bytes)
    listed = chunks.wanted(name, request.list_after, _ids_in(room_bytes)) if 0 <= request.list_after < 1 << 62 else {}
    offsets, lacking = chunks.offsets(name, asker, request.offers), chunks.lacking(name) or 0
    reply = ChunksReply(offsets, pieces, settled, list(listed.values()), max(listed, default=0), lacking)
    return reply, completed and not lacking


def _give(port: SyncPort, request: ChunksRequest, room_bytes: int) -> tuple[list[Piece], int]:
    """The pieces, and how many of the wants they settle."""
    pieces: list[Piece] = []
    for settled, want in enumerate(request.wants):
        if room_bytes <= 0:
            return pieces, settled
        offer = port.offer_pieces(request.flow, [want], room_bytes)
        pieces += offer.parcel.pieces
        room_bytes -= offer.size_bytes
        if not all(map(_is_last, offer.parcel.pieces)):
            return pieces, settled
    return pieces, len(request.wants)
