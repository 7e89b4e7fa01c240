"""Long histories: packed parcels, and nodes that are stored in packs as they arrive."""

import random
from contextlib import closing

import pytest
from direct_network import DirectFleet, sql
from raw_nodes import in_step, resigned

from flowstate.edge import Append, ForgedMessage, MalformedMessage
from flowstate.proto.limits import MAX_BATCH_BYTES, MAX_MESSAGE_BYTES, MAX_PACKED_RUNS_BYTES
from flowstate.proto.packing import compress, pack
from flowstate.proto.parcels import Step
from flowstate.sync.history.parcels import NODE_OVERHEAD_BYTES


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def write(device, items, name="f"):
    flow = device.flow(name)
    return [flow.update({"log": Append(item)}, checkpoint=False) for item in items]


def prose(count):
    return [f"item {n} " + "of some length " * 200 for n in range(count)]


@pytest.mark.parametrize("compresses", [True, False])
def test_messages_take_more_nodes_if_those_compress(fleet, compresses):
    a, b, rng = fleet.device("a"), fleet.device("b"), random.Random(0)
    items = prose(700) if compresses else [rng.randbytes(3000) for _ in range(700)]
    write(a, items), b.flow("f")
    for device in a, b:
        fleet.requests.clear()
        device.sync()
        assert (len(fleet.requests) < 700 * 3000 / MAX_BATCH_BYTES) == compresses
        assert max(map(len, fleet.requests + fleet.replies)) <= MAX_MESSAGE_BYTES
    assert b.flow("f").get()["log"] == items and b.verify() == fleet.cloud.verify() == 700


def test_rows_and_packs_mix_in_one_line_and_compact_together(fleet):
    a, b, ids = fleet.device("a"), fleet.device("b"), []
    for count in 5, 80, 5, 600, 5:
        ids += write(a, range(len(ids), len(ids) + count))
        a.sync(), b.flow("f"), b.sync()
    warm = sql(fleet.folder / "b", "SELECT count(*) FROM nodes")
    assert 15 <= warm < 100 and b.verify() == len(ids)
    assert (b.compact().packed_nodes, b.verify()) == (warm, len(ids))
    assert [b.flow("f").get(ids[n])["log"] for n in (4, 50, 87, -1)] == [[*range(n)] for n in (5, 51, 88, 695)]


def test_a_line_of_which_the_start_is_held_adds_only_the_rest(fleet):
    a = fleet.device("a")
    write(a, range(70)), a.sync()
    sql(fleet.folder / "a", "UPDATE flows SET shared = NULL")
    last = write(a, range(70, 150))[-1]
    a.sync()
    assert (fleet.cloud.flow("f").get().id, fleet.cloud.verify()) == (last, 150)


def test_nodes_with_the_largest_headers_still_fit_their_parcel():
    step = Step(*[(1 << 63) - 1] * 3, 0, *[(1 << 63) - 1] * 2, bytes(300))
    assert len(pack(step)) <= len(step.body) + NODE_OVERHEAD_BYTES


def packed(pack_runs, copies=1):
    def change(request):
        parcel = request.parcel._replace(runs=compress(pack_runs(request.parcel.runs)))
        return [request._replace(flow=name, parcel=parcel) for name in "fg"[:copies]]

    return change


def with_field(**field):
    return in_step(20, lambda step: step._replace(**field))


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (packed(pack, copies=2), MalformedMessage, "several parcels"),
        (packed(lambda runs: bytes(MAX_PACKED_RUNS_BYTES + 1)), MalformedMessage, "expands"),
        (packed(lambda runs: pack(7)), MalformedMessage, "array"),
        (with_field(flags=99), MalformedMessage, "impossible"),
        (with_field(flags=True), MalformedMessage, "wrong type"),
        (with_field(body=pack([bytes(16), ["k", b"v"]])), MalformedMessage, "type"),
        (with_field(body=pack([bytes(16), [b"k"]])), MalformedMessage, "half"),
        (with_field(body=pack([bytes(16), []])), ForgedMessage, "signature"),
    ],
)
def test_a_bad_parcel_is_refused_whole(fleet, change, error, cause):
    a = fleet.device("a")
    write(a, range(40))
    fleet.on_request = resigned(fleet, "a", change)
    with pytest.raises(error, match=cause):
        a.sync()
    assert fleet.cloud.verify() == 0
