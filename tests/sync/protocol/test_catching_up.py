"""Long histories: packed parcels, reading ahead, and nodes that are stored in packs as they arrive."""

import random
from contextlib import closing

import pytest
from direct_network import DirectFleet
from raw_nodes import resigned

from flowstate.edge import Append, ForgedMessage, MalformedMessage
from flowstate.proto.limits import MAX_BATCH_BYTES, MAX_MESSAGE_BYTES, MAX_PACKED_RUNS_BYTES
from flowstate.proto.packing import compress, pack
from flowstate.proto.parcels import Step
from flowstate.sync.history import parcels as transfer
from flowstate.sync.history import read_ahead


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def write(device, items, name="f"):
    flow = device.flow(name)
    return [flow.update({"log": Append(item)}, checkpoint=False) for item in items]


def prose(count):
    return [f"item {n} " + "of some length " * 200 for n in range(count)]


def reading_ahead(fleet, then=lambda: None):
    def hook(data):
        fleet.cloud._read_ahead()
        then()
        return data

    return hook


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


def test_each_parcel_that_was_read_ahead_is_used(fleet, monkeypatch):
    a, b, read = fleet.device("a"), fleet.device("b"), []
    write(a, prose(700)), a.sync(), b.flow("f")
    offer_packed, fleet.on_reply = read_ahead.offer_packed, reading_ahead(fleet)
    monkeypatch.setattr(read_ahead, "offer_packed", lambda *given: read.append(given[3]) or offer_packed(*given))
    assert b.sync().received == 700
    filled = [str(spans) for spans in read if spans]
    assert len(filled) == len(set(filled)) > 2


def test_what_was_read_ahead_of_an_erasure_is_not_sent(fleet):
    a, b, items = fleet.device("a"), fleet.device("b"), prose(60)
    write(a, [*items, "a secret"], "f"), a.sync(), b.flow("f")
    flow = fleet.cloud.flow("f")

    def erase_once_it_is_read():
        spans, offer = flow._flow.next_offer or (None, None)
        if offer and b"a secret" in pack(offer.parcel):
            flow.erase("a secret")
            assert flow._flow.next_offer is None
            erased.append(spans)

    erased = []
    fleet.on_reply = reading_ahead(fleet, erase_once_it_is_read)
    stored, insert = [], type(flow._flow.nodes).insert
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(flow._flow.nodes), "insert", lambda *given: stored.append(given[2]) or insert(*given))
        b.sync()
    assert erased and b.flow("f").get()["log"] == items and b"a secret" not in pack(stored)


def test_rows_and_packs_mix_in_one_line_and_compact_together(fleet):
    a, b, ids = fleet.device("a"), fleet.device("b"), []
    for count in 5, 80, 5, 600, 5:
        ids += write(a, range(len(ids), len(ids) + count))
        a.sync(), b.flow("f"), b.sync()
    warm = b._store.database.value("SELECT count(*) FROM nodes")
    assert 15 <= warm < 100 and b.verify() == len(ids)
    assert (b.compact().packed_nodes, b.verify()) == (warm, len(ids))
    assert [b.flow("f").get(ids[n])["log"] for n in (4, 50, 87, -1)] == [[*range(n)] for n in (5, 51, 88, 695)]


def test_a_line_of_which_the_start_is_held_adds_only_the_rest(fleet):
    a = fleet.device("a")
    write(a, range(70)), a.sync()
    a._store.database.run("UPDATE flows SET shared = NULL")
    last = write(a, range(70, 150))[-1]
    a.sync()
    assert (fleet.cloud.flow("f").get().id, fleet.cloud.verify()) == (last, 150)


def test_nodes_with_the_largest_headers_still_fit_their_parcel():
    step = Step(*[(1 << 63) - 1] * 3, 0, *[(1 << 63) - 1] * 2, bytes(300))
    assert len(pack(step)) <= len(step.body) + transfer._NODE_BYTES


def steps_of(body):
    return body[1][0][5][2][0][5]


def packed(runs):
    def change(body):
        body[1][0][5][2] = runs(body[1][0][5][2])

    return change


def packed_twice(body):
    packed(lambda runs: compress(pack(runs)))(body)
    body[1].append(["g", *body[1][0][1:]])


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (packed_twice, MalformedMessage, "several parcels"),
        (packed(lambda runs: compress(bytes(MAX_PACKED_RUNS_BYTES + 1))), MalformedMessage, "expands"),
        (packed(lambda runs: compress(pack(7))), MalformedMessage, "array"),
        (lambda body: steps_of(body)[20].__setitem__(4, 99), MalformedMessage, "impossible"),
        (lambda body: steps_of(body)[20].__setitem__(4, True), MalformedMessage, "wrong type"),
        (lambda body: steps_of(body)[20].__setitem__(6, pack([bytes(16), ["k", b"v"]])), MalformedMessage, "type"),
        (lambda body: steps_of(body)[20].__setitem__(6, pack([bytes(16), [b"k"]])), MalformedMessage, "half"),
        (lambda body: steps_of(body)[20].__setitem__(6, pack([bytes(16), []])), ForgedMessage, "signature"),
    ],
)
def test_a_bad_parcel_is_refused_whole(fleet, change, error, cause):
    a = fleet.device("a")
    write(a, range(40))
    fleet.on_request = resigned(fleet, "a", change)
    with pytest.raises(error, match=cause):
        a.sync()
    assert fleet.cloud.verify() == 0
