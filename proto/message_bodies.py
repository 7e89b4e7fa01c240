"""The body of each message, as a typed record. On the wire a record is an array of its fields, in order.

`read` checks types and limits, and raises MalformedMessage. Whether a reply fits its request is for the asker to check.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from .claims import ClaimReply, ClaimRequest
from .errors import MalformedMessage
from .limits import MAX_BASE_STATES, MAX_FLOWS_PER_MESSAGE, MAX_FOLLOWS, MAX_GENERATION, MAX_SYNC_TIPS, MAX_WANTS
from .names import is_name
from .packing import array_of, fields
from .parcels import Parcel, Piece, Want, read_pieces, read_wants

TRAIL_MARKS, MARK_BYTES = 4, 8
CHUNK_HELD, CHUNK_NOT_NEEDED = -1, -2
"""In place of the offset at which an offered chunk should go on."""
NO_LISTING = -1

_LIST_OR_NONE = list, type(None)


class Refusal(NamedTuple):
    cause: str
    text: str
    wait_ms: int

    @classmethod
    def read(cls, item: Any) -> Refusal:
        return cls(*fields(item, "a refusal", str, str, int))


class EnrolRequest(NamedTuple):
    grant: bytes
    name: str
    proof: bytes
    """The invitation's signature over the new key and the name."""
    succession: bytes
    """The key that is replaced under this name, followed by its signature. Or empty."""

    @classmethod
    def read(cls, item: Any) -> EnrolRequest:
        return cls(*fields(item, "an enrolment", bytes, str, bytes, bytes))


class EnrolReply(NamedTuple):
    certificate: bytes

    @classmethod
    def read(cls, item: Any) -> EnrolReply:
        return cls(*fields(item, "an enrolment", bytes))


class Follow(NamedTuple):
    is_pattern: bool
    text: str


def read_follows(item: Any) -> list[Follow]:
    entries = array_of(item, "the flows to follow", list, MAX_FOLLOWS)
    follows = [Follow(*fields(entry, "a flow to follow", bool, str)) for entry in entries]
    if not all(is_name(follow.text) for follow in follows):
        raise MalformedMessage("a flow to follow has an impossible name")
    return follows


class FollowRequest(NamedTuple):
    scope: bytes
    """The id of the list of follows to add to."""
    live: bool
    """Whether the sender wants notices."""
    added: list[Follow]

    @classmethod
    def read(cls, item: Any) -> FollowRequest:
        scope, live, added = fields(item, "a request to follow", bytes, bool, list)
        return cls(scope, live, read_follows(added))


class FollowReply(NamedTuple):
    knows_scope: bool

    @classmethod
    def read(cls, item: Any) -> FollowReply:
        return cls(*fields(item, "a reply", bool))


class DeviceReport(NamedTuple):
    backlog: int
    """Nodes that the aggregator has not acknowledged."""
    trail: list[bytes]
    """Random marks, which fork if the device was cloned."""

    @classmethod
    def read(cls, item: Any) -> DeviceReport:
        backlog, trail = fields(item, "a report", int, list)
        return cls(backlog, array_of(trail, "a trail", bytes, TRAIL_MARKS, MARK_BYTES))


class RangeDigest(NamedTuple):
    """Of the flows whose name's hash starts with the prefix."""

    prefix: bytes
    digest: bytes


class CompareRequest(NamedTuple):
    scope: bytes
    live: bool
    room_bytes: int
    """For the reply."""
    ranges: list[RangeDigest]
    report: DeviceReport | None = None

    @classmethod
    def read(cls, item: Any) -> CompareRequest:
        scope, live, room_bytes, ranges, report = fields(item, "a comparison", bytes, bool, int, list, _LIST_OR_NONE)
        array_of(ranges, "the ranges", list, MAX_FLOWS_PER_MESSAGE)
        digests = [RangeDigest(*fields(one, "a range", bytes, bytes)) for one in ranges]
        return cls(scope, live, room_bytes, digests, None if report is None else DeviceReport.read(report))


class RangeContent(NamedTuple):
    """A range that differs: the name and digest of each of its flows, or if it has many, the digests of its parts."""

    flows: list[tuple[str, bytes]]
    parts: list[bytes]

    @classmethod
    def read(cls, item: Any) -> RangeContent:
        listed, parts = fields(item, "a range", list, list)
        flows = [(name, digest) for name, digest in (fields(one, "a listed flow", str, bytes) for one in listed)]
        if not all(is_name(name) for name, _ in flows):
            raise MalformedMessage("a listed flow has an impossible name")
        return cls(flows, array_of(parts, "a range's parts", bytes, 256))


class CompareReply(NamedTuple):
    knows_scope: bool
    ranges: list[RangeContent | None]
    """For the request's first ranges. None where the digests are equal."""
    cloned: bool

    @classmethod
    def read(cls, item: Any) -> CompareReply:
        knows_scope, ranges, cloned = fields(item, "a reply", bool, list, bool)
        return cls(knows_scope, [None if one is None else RangeContent.read(one) for one in ranges], cloned)


class Page(NamedTuple):
    """A stretch of the nodes that the asker lacks, counted in the order of sending."""

    start: int
    end: int


def _read_page(item: Any) -> Page | None:
    if item is None:
        return None
    page = Page(*fields(item, "a page", int, int))
    if not 0 <= page.start <= page.end:
        raise MalformedMessage("a page ends before its start")
    return page


class FlowRequest(NamedTuple):
    flow: str
    shared: list[bytes]
    """The tips of what the asker believes both sides to hold."""
    hints: list[bytes]
    """Further nodes that it holds, when that belief was wrong."""
    pulls: bool
    wants: list[Want]
    parcel: Parcel
    after: bytes | None = None
    """In a sweep, the last node that the asker was given. From here on, unused last fields are left off the wire."""
    page: Page | None = None
    asks_tips: bool = False

    @classmethod
    def read(cls, item: list[Any]) -> FlowRequest:
        kinds = str, list, list, bool, list, list, (bytes, type(None)), _LIST_OR_NONE, bool
        flow, shared, hints, pulls, wants, parcel, after, page, asks_tips = _padded(cls, item, "an exchange", kinds)
        if not is_name(flow):
            raise MalformedMessage("an exchange names an impossible flow")
        _node_ids(shared, hints, [] if after is None else [after])
        parcel, page = Parcel.read(parcel), _read_page(page)
        return cls(flow, shared, hints, pulls, read_wants(wants), parcel, after, page, asks_tips)


class ExchangeRequest(NamedTuple):
    room_bytes: int
    flows: list[FlowRequest]
    columns: bool = False
    """Whether the reply's runs may come in columns. Left off the wire otherwise."""

    @classmethod
    def read(cls, item: Any) -> ExchangeRequest:
        kinds = (int, list, bool) if type(item) is list and len(item) == 3 else (int, list)
        room_bytes, flows, *columns = fields(item, "an exchange", *kinds)
        return cls(room_bytes, list(map(FlowRequest.read, _flow_entries(flows, FlowRequest._fields))), *columns)


class FlowReply(NamedTuple):
    known: list[bool]
    """For each of the request's shared tips and then its hints, whether the answering side holds it."""
    held_runs: int
    """How many of the request's first runs are committed."""
    wants: list[Want]
    parcel: Parcel
    more: bool
    receipt: bytes
    """The aggregator's signature over its tips, if the asker now has them all."""
    lacking: int
    """A hash of the bulk chunks that the answering side lacks; 0 for none."""
    refusal: Refusal | None
    page: Page | None = None
    """What follows the page that was asked for, up to the last node. Unused last fields are left off the wire."""
    tips: list[bytes] | None = None
    """The answering side's, if they were asked for and fit."""

    @classmethod
    def read(cls, item: Any) -> FlowReply:
        kinds = list, int, list, list, bool, bytes, int, _LIST_OR_NONE, _LIST_OR_NONE, _LIST_OR_NONE
        known, held_runs, wants, parcel, more, receipt, lacking, refusal, page, tips = _padded(
            cls, item, "a reply", kinds
        )
        _node_ids(tips or [])
        array_of(known, "a reply", bool, 2 * MAX_SYNC_TIPS)
        rest = more, receipt, lacking, _refusal(refusal), _read_page(page), tips
        return cls(known, held_runs, read_wants(wants), Parcel.read(parcel), *rest)


class ExchangeReply(NamedTuple):
    flows: list[FlowReply]
    """On the wire this array is the whole body."""

    @classmethod
    def read(cls, item: Any) -> ExchangeReply:
        return cls(list(map(FlowReply.read, _flow_entries(item, FlowReply._fields))))


class ChunksRequest(NamedTuple):
    flow: str
    room_bytes: int
    offers: list[bytes]
    pieces: list[Piece]
    wants: list[Want]
    list_after: int
    """Where to go on in the list of the chunks that the answering side lacks, or NO_LISTING."""

    @classmethod
    def read(cls, item: Any) -> ChunksRequest:
        kinds = str, int, list, list, list, int
        flow, room_bytes, offers, pieces, wants, list_after = fields(item, "a request for chunks", *kinds)
        if not is_name(flow):
            raise MalformedMessage("a request names an impossible flow")
        array_of(offers, "the offered chunks", bytes, MAX_WANTS, 32)
        return cls(flow, room_bytes, offers, read_pieces(pieces), read_wants(wants), list_after)


class ChunksReply(NamedTuple):
    offsets: list[int]
    """For each offered chunk: how much of it has arrived, CHUNK_HELD or CHUNK_NOT_NEEDED."""
    pieces: list[Piece]
    settled: int
    """How many of the first wants are sent to their end, or not to be had."""
    listed: list[bytes]
    listed_to: int
    lacking: int
    refusal: Refusal | None = None

    @classmethod
    def read(cls, item: Any) -> ChunksReply:
        kinds = list, list, int, list, int, int, _LIST_OR_NONE
        offsets, pieces, settled, listed, listed_to, lacking, refusal = fields(item, "a reply", *kinds)
        array_of(offsets, "a reply", int, MAX_WANTS)
        array_of(listed, "a list of chunks", bytes, MAX_WANTS, 32)
        return cls(offsets, read_pieces(pieces), settled, listed, listed_to, lacking, _refusal(refusal))


class Depth(IntEnum):
    """Where a base should lie. A device asks for the next if one did not do."""

    KEPT = 0
    """Below the history that the device keeps."""
    PRESENT = 1
    BELOW_ALL = 2
    """Below all that the device holds, reads or writes on."""
    WHOLE = 3
    """At the root."""


class BaseRequest(NamedTuple):
    flow: str
    room_bytes: int
    depth: int
    is_optional: bool
    """Whether the asker would rather have none than one that spares it little."""
    keep_ms: int
    holds: list[bytes]
    """The tips of what it would drop for the base."""
    outside: list[bytes]
    """Its first nodes after those, which the base must not include."""
    reads: list[str]
    """The ids of states that it must be able to read, and to write on."""
    writes: list[str]
    pinned: Sequence[tuple[str, str]] = ()
    """Branches and last reads. The base must not include what one has not seen there."""
    generation: int = MAX_GENERATION
    """The highest that the base may include."""
    base: bytes = b""
    """The name of the base of which it has `offset` bytes."""
    offset: int = 0

    @classmethod
    def read(cls, item: Any) -> BaseRequest:
        body = cls(
            *fields(item, what := "a request for a base", str, int, int, bool, int, *[list] * 5, int, bytes, int)
        )
        for pair in array_of(body.pinned, what, list, MAX_BASE_STATES):
            fields(pair, what, str, str)
        if not (
            is_name(body.flow) and 0 <= body.depth < len(Depth) and min(body.keep_ms, body.generation, body.offset) >= 0
        ):
            raise MalformedMessage("a request for a base has an impossible flow, depth, time, generation or offset")
        _node_ids(body.holds, body.outside)
        for states in body.reads, body.writes:
            array_of(states, "the states of a base", str, MAX_BASE_STATES)
        return body


class BaseReply(NamedTuple):
    """With `offset` 0 it starts a base, whichever was asked for. With `size` 0 the history starts at the root.

    With no `base` and `offset` 1 it is not ready, and must be asked for again.
    """

    knows_states: bool
    base: bytes = b""
    size: int = 0
    offset: int = 0
    data: bytes = b""
    floor: Sequence[bytes] = ()
    """The newest trimmed nodes."""
    target: Sequence[bytes] = ()
    """The nodes up to these must come before the base can be used."""
    refusal: Refusal | None = None

    @classmethod
    def read(cls, item: Any) -> BaseReply:
        body = cls(*fields(item, "a reply", bool, bytes, int, int, bytes, list, list, _LIST_OR_NONE))
        _node_ids(body.floor, body.target)
        return body._replace(refusal=_refusal(body.refusal))


class PastRequest(NamedTuple):
    """For pieces of the `wants` if there are any, and otherwise for the next nodes between `floor` and `target`."""

    flow: str
    room_bytes: int
    floor: list[bytes]
    target: list[bytes]
    after: bytes
    """The last node that came, or empty."""
    wants: list[Want]

    @classmethod
    def read(cls, item: Any) -> PastRequest:
        body = cls(*fields(item, "a request for history", str, int, list, list, bytes, list))
        if not is_name(body.flow):
            raise MalformedMessage("a request names an impossible flow")
        _node_ids(body.floor, body.target)
        return body._replace(wants=read_wants(body.wants))


class PastReply(NamedTuple):
    parcel: Parcel
    more: bool
    refusal: Refusal | None = None

    @classmethod
    def read(cls, item: Any) -> PastReply:
        parcel, more, refusal = fields(item, "a reply", list, bool, _LIST_OR_NONE)
        return cls(Parcel.read(parcel), more, _refusal(refusal))


class RestoreReport(NamedTuple):
    """The sender has given a restored aggregator all that it holds."""

    restore: bytes

    @classmethod
    def read(cls, item: Any) -> RestoreReport:
        return cls(*fields(item, "a report after a restore", bytes))


class Notice(NamedTuple):
    flows: list[str]
    """They have moved."""
    parcel: Parcel | None = None

    @classmethod
    def read(cls, item: Any) -> Notice:
        listed, parcel = fields(item, "a notice", list, _LIST_OR_NONE)
        flows = list(filter(is_name, array_of(listed, "a notice's flows", str, MAX_FLOWS_PER_MESSAGE)))
        return cls(flows, Parcel.read(parcel) if parcel is not None and len(flows) == 1 else None)


class Hello(NamedTuple):
    certain: bool
    """Whether the sender was told that the aggregator is away, rather than left without an answer."""

    @classmethod
    def read(cls, item: Any) -> Hello:
        return cls(*fields(item, "a greeting", bool))


class Empty(NamedTuple):
    """An announcement, or the reply to a RestoreReport."""


RequestBody = (
    EnrolRequest
    | FollowRequest
    | CompareRequest
    | ExchangeRequest
    | ChunksRequest
    | RestoreReport
    | ClaimRequest
    | BaseRequest
    | PastRequest
)
ReplyBody = (
    EnrolReply | FollowReply | CompareReply | ExchangeReply | ChunksReply | BaseReply | PastReply | ClaimReply | Empty
)
MessageBody = RequestBody | ReplyBody | Refusal | Notice | Hello


def on_wire(body: Any) -> Any:
    if type(body) is ExchangeRequest:
        flows = list(map(_shortened, body.flows))
        return [body.room_bytes, flows, True] if body.columns else [body.room_bytes, flows]
    return list(map(_shortened, body.flows)) if type(body) is ExchangeReply else body


def _shortened(record: FlowRequest | FlowReply) -> tuple[Any, ...]:
    """Without the last fields that hold their defaults, which the first release does not know."""
    end, defaults = len(record), record._field_defaults
    while (name := record._fields[end - 1]) in defaults and record[end - 1] is defaults[name]:
        end -= 1
    return record[:end]


def _padded(record: type[FlowRequest | FlowReply], item: list[Any], what: str, kinds: tuple[Any, ...]) -> list[Any]:
    """The fields of a `_shortened` record."""
    defaults = record._field_defaults
    return fields([*item, *(defaults[name] for name in record._fields[len(item) :] if name in defaults)], what, *kinds)


def _node_ids(*lists: Any) -> None:
    for ids in lists:
        array_of(ids, "the nodes that a message names", bytes, MAX_SYNC_TIPS, 32)


def _refusal(item: Any) -> Refusal | None:
    return None if item is None else Refusal.read(item)


def _flow_entries(item: Any, names: tuple[str, ...]) -> list[Any]:
    """Only one parcel may have packed runs, since each expands. That is checked before any is read."""
    entries, place = array_of(item, "the exchanges", list, MAX_FLOWS_PER_MESSAGE), names.index("parcel")
    parcels = [entry[place] for entry in entries if len(entry) > place]
    if sum(type(parcel) is list and bytes in map(type, parcel) for parcel in parcels) > 1:
        raise MalformedMessage("a message has several parcels with packed runs")
    return entries
