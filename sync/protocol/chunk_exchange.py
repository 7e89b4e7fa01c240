"""Both sides of moving bulk chunks, which travel after their nodes so that small changes overtake them.

The asker offers the chunks that it has not had confirmed, and names those that it wants. If the other side still lacks
some, the asker audits that list too, in case it has them: so a restored aggregator is refilled.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...proto.errors import Corrupted, DiskFull, FlowStateError, MalformedMessage, PeerError, UsageError
from ...proto.limits import MAX_WANTS
from ...proto.message_bodies import CHUNK_HELD, CHUNK_NOT_NEEDED, NO_LISTING, ChunksReply, ChunksRequest
from ...proto.messages import error_of
from ...proto.parcels import Piece, Want
from ..history.port import SyncPort

_OFFERS = 16
_ID_BYTES = 40


def _ids_in(room_bytes: int) -> int:
    return min(max(room_bytes // (8 * _ID_BYTES), 4), MAX_WANTS)


def _is_last(piece: Piece) -> bool:
    return piece.offset + len(piece.data) == piece.size


class SentRequest(NamedTuple):
    body: ChunksRequest
    numbers: list[int]
    """Of the wanted chunks."""
    exhaustive: bool
    """Whether this side had no more to offer or to want."""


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
        self._again = 0  # the round that needs another pass
        self._audit_after: int | None = None  # how far the other side's list has been read; None if it need not be
        self._owed: dict[bytes, int | None] = {}  # with the offset to go on from, once the other side has given it
        self._bodies_sent: set[bytes] = set()  # sent once only: a body with the same gaps stays wanted there
        self._offered_to = self._wanted_to = 0
        self._last: int | None = None  # a pass ends there, however fast new chunks are written

    def renew(self, round_number: int, audit: bool) -> None:
        """Nodes or chunks have moved, so what was passed over may be due now."""
        self.round = min(self.round, round_number)
        if self._last is not None:
            self._again = min(self._again or round_number, round_number)
        if audit and self._audit_after is None:
            self._audit_after = 0

    def request(self, port: SyncPort, partner: bytes, send_bytes: int, room_bytes: int) -> SentRequest:
        name, chunks = self.name, port.chunks
        self._last = last = chunks.last_number() if self._last is None else self._last
        self._owed = {chunk: self._owed[chunk] for chunk in chunks.available(name, self._owed)}
        all_offered = self.only is not None or not port.confirms
        if not all_offered and len(self._owed) < _OFFERS:
            fresh = _up_to(chunks.unsent(name, self._offered_to, _OFFERS), last)
            self._offered_to, all_offered = max(fresh, default=self._offered_to), len(fresh) < _OFFERS
            for chunk in fresh.values():
                self._owed.setdefault(chunk, None)
        asked = [Want(chunk, offset) for chunk, offset in self._owed.items() if offset is not None]
        try:
            pieces = port.offer_pieces(name, asked[: MAX_WANTS // 2], send_bytes).parcel.pieces if asked else []
        except Corrupted as error:
            pieces, self.error = [], error
        unasked = [chunk for chunk, offset in self._owed.items() if offset is None]
        offers = [*(piece.chunk for piece in pieces), *unasked[: min(_OFFERS, _ids_in(send_bytes))]]
        most = min(_OFFERS if self.moved else MAX_WANTS, _ids_in(send_bytes))
        if self.no_room:
            wanted = {}
        elif self.only is None:
            wanted = _up_to(chunks.wanted(name, self._wanted_to, most), last)
        else:
            wanted = dict(enumerate(self.only[self._wanted_to : self._wanted_to + most], self._wanted_to + 1))
        after = NO_LISTING if self._audit_after is None or self._owed else self._audit_after
        body = ChunksRequest(name, room_bytes, offers, pieces, chunks.wants(name, partner, wanted.values()), after)
        return SentRequest(body, list(wanted), len(wanted) < most and all_offered)

    def take_reply(self, port: SyncPort, partner: bytes, sent: SentRequest, body: Any) -> bool:
        """Returns whether any data moved. A failure of this flow alone is left in `error`."""
        try:
            reply = ChunksReply.read(body)
            if reply.refusal:
                raise error_of(reply.refusal, "the other side")
            _check_fit(sent.body, reply)
            if reply.pieces:
                self._store_pieces(port, partner, reply.pieces)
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
                self.renew(self.round, audit=False)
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
        self._owed.update(dict.fromkeys(found))
        self._wanted_to = sent.numbers[reply.settled - 1] if reply.settled else self._wanted_to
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
        if sent.exhaustive and reply.settled == len(sent.numbers) and not self._owed and self._audit_after is None:
            self.done, self.round = self.done or not self._again, self._again or self.round
            self._offered_to, self._wanted_to, self._again, self._last = 0, 0, 0, None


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
