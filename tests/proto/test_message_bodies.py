"""Each body's place on the wire, written out by hand, and what reading refuses."""

import pytest

from flowstate.proto import message_bodies as b
from flowstate.proto.errors import MalformedMessage
from flowstate.proto.packing import pack, unpack
from flowstate.proto.parcels import Parcel, Piece, Want

X, Y, EMPTY = b"x" * 32, b"y" * 32, [[], [], []]
FLOW = b.FlowRequest(flow="f", shared=[X], hints=[Y], pulls=True, wants=[Want(X, 3)], parcel=Parcel.empty())
LAYOUTS = [
    (b.EnrolRequest(grant=b"g", name="n", proof=b"p", succession=b"s"), [b"g", "n", b"p", b"s"]),
    (b.EnrolReply(certificate=b"c"), [b"c"]),
    (
        b.FollowRequest(scope=b"s", live=False, added=[b.Follow(is_pattern=True, text="*")]),
        [b"s", False, [[True, "*"]]],
    ),
    (b.FollowReply(knows_scope=True), [True]),
    (
        b.CompareRequest(b"s", True, 9, [b.RangeDigest(prefix=b"p", digest=b"d")], b.DeviceReport(2, [bytes(8)])),
        [b"s", True, 9, [[b"p", b"d"]], [2, [bytes(8)]]],
    ),
    (
        b.CompareReply(knows_scope=True, ranges=[None, b.RangeContent(flows=[("f", b"d")], parts=[])], cloned=False),
        [True, [None, [[["f", b"d"]], []]], False],
    ),
    (b.ExchangeRequest(9, [FLOW]), [9, [["f", [X], [Y], True, [[X, 3]], EMPTY]]]),
    (b.ExchangeRequest(9, [FLOW._replace(after=Y)]), [9, [["f", [X], [Y], True, [[X, 3]], EMPTY, Y]]]),
    (
        b.ExchangeReply([b.FlowReply([True], 1, [], Parcel.empty(), False, b"r", 2, b.Refusal("busy", "t", 5))]),
        [[[True], 1, [], EMPTY, False, b"r", 2, ["busy", "t", 5]]],
    ),
    (
        b.ChunksRequest(flow="f", room_bytes=9, offers=[X], pieces=[Piece(X, 2, 1, b"d")], wants=[], list_after=-1),
        ["f", 9, [X], [[X, 2, 1, b"d"]], [], -1],
    ),
    (b.ChunksReply([-1], [], settled=1, listed=[Y], listed_to=2, lacking=3), [[-1], [], 1, [Y], 2, 3, None]),
    (b.RestoreReport(restore=b"r"), [b"r"]),
    (b.Notice(flows=["f"], parcel=Parcel.empty()), [["f"], EMPTY]),
    (b.Hello(certain=True), [True]),
]
each_body = pytest.mark.parametrize(("body", "layout"), LAYOUTS, ids=[type(body).__name__ for body, _ in LAYOUTS])


def with_a_float(item):
    """Every copy of it in which one value, at any depth, is of a type that no body holds."""
    yield 1.5
    for at, inner in enumerate(item) if type(item) is list else ():
        yield from ([*item[:at], changed, *item[at + 1 :]] for changed in with_a_float(inner))


@each_body
def test_a_body_keeps_its_layout_and_reads_back(body, layout):
    assert unpack(pack(b.on_wire(body)), "it") == layout
    assert type(body).read(layout) == body


@each_body
def test_a_wrong_type_anywhere_or_a_further_field_is_malformed(body, layout):
    for changed in [*with_a_float(layout), [*layout, 0]]:
        with pytest.raises(MalformedMessage):
            type(body).read(changed)
