"""The protocol between a device and the aggregator, message by message."""

import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from direct_network import DirectFleet
from raw_nodes import in_first_run, in_step, resigned, write_raw

from flowstate.cloud import Aggregator
from flowstate.edge import (
    UNREADABLE,
    Append,
    ForgedMessage,
    Increment,
    InvalidToken,
    InvalidValue,
    MalformedMessage,
    NetworkError,
    NotAllowed,
    ReplayedMessage,
    UpgradeRequired,
    UsageError,
)
from flowstate.proto import messages, values
from flowstate.proto.identity import Signer
from flowstate.proto.limits import MAX_MESSAGE_BYTES
from flowstate.proto.records import Kind, Operation
from flowstate.sync.environment import Environment
from flowstate.sync.history import authoring
from flowstate.sync.storage.folder.key_file import read_keys


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def test_what_was_written_before_joining_syncs_and_is_acknowledged(fleet):
    a, b = fleet.device("a", join=False), fleet.device("b")
    for n in range(100):
        last = a.flow("f").update({"n": Increment(1), "log": Append(n)})
    with pytest.raises(UsageError, match="not joined"):
        a.sync()
    a.join(fleet.cloud.invite(), name="a")
    assert a.status().unacknowledged == {"f": 100}
    assert (a.sync().sent, a.status().unacknowledged, a.status().last_error) == (100, {}, None)
    assert b.sync().received == 0
    b.follow("?")
    assert b.sync().received == 100
    assert b.flow("f").get().id == fleet.cloud.flow("f").get().id == last
    assert {node.author for node in b.flow("f").history()} == {"a"}
    assert a.verify() == b.verify() == fleet.cloud.verify() == 100


def test_large_values_and_nodes_cross_a_lossy_link_once(fleet):
    a, b, rng = fleet.device("a"), fleet.device("b"), random.Random(1)
    delta = {"scan": rng.randbytes(1_500_000), "wide": {f"k{n}": rng.randbytes(20) for n in range(9000)}}
    a.flow("f").update({**delta, "output": rng.randbytes(30_000)})
    fleet.on_reply = lambda data: b"" if rng.random() < 0.2 else data
    b.flow("f")
    a.sync(timeout=3000), b.sync(timeout=3000)
    assert b.flow("f").get() == a.flow("f").get()
    assert max(map(len, fleet.requests + fleet.replies)) <= MAX_MESSAGE_BYTES
    a.flow("f").update({"again": delta["scan"]})
    assert a.sync(timeout=3000).bytes_sent < 10_000 and b.sync(timeout=3000).bytes_received < 10_000
    assert b.flow("f").get()["again"] == delta["scan"]


def test_an_idle_sync_costs_the_same_for_many_flows_and_one_difference_is_found(fleet):
    a, b = fleet.device("a"), fleet.device("b")
    for n in range(300):
        a.flow(f"flow/{n}").update({"n": n})
    b.follow("flow/*")
    assert a.sync().sent == b.sync().received == 300
    for replica in a, b:
        report = replica.sync()
        assert report.bytes_sent + report.bytes_received < 1000
    b.flow("flow/77").update({"n": -1})
    b.sync()
    fleet.requests.clear()
    assert (a.sync().received, len(fleet.requests), a.flow("flow/77").get()["n"]) == (1, 3, -1)


def test_a_restored_aggregator_gets_little_more_than_it_lost(fleet):
    a, b = fleet.device("a"), fleet.device("b")
    flow = a.flow("f")
    for n in range(500):
        flow.update({"log": Append(n)})
        if n == 479:
            a.sync()
            with closing(sqlite3.connect(fleet.cloud.database_path)) as database:
                database.execute("VACUUM INTO ?", [str(fleet.folder / "backup")])
    a.sync()
    fleet.cloud.close()
    shutil.move(fleet.folder / "backup", fleet.cloud.database_path)
    fleet.cloud = Aggregator(fleet.folder / "cloud")
    fleet.cloud.confirm_restore()
    b.flow("f").update({"log": Append("b")})
    b.sync()
    assert 20 <= a.sync().sent <= 40
    assert len(fleet.cloud.flow("f").get()["log"]) == len(flow.get()["log"]) == 501


def test_a_narrow_invitation_neither_reads_nor_writes_other_flows(fleet):
    wide, narrow = fleet.device("wide"), fleet.device("narrow", join=False)
    for name in "secret", "mine/1":
        wide.flow(name).update({"by": "wide"})
    wide.sync()
    narrow.flow("early").update({"k": 1})
    narrow.join(fleet.cloud.invite(["mine/*"]), name="narrow")
    narrow.follow("*")
    with pytest.raises(NotAllowed, match="'secret'"):
        narrow.flow("secret").update({"k": 1})
    with pytest.raises(NotAllowed, match="'early' stays on this device"):
        narrow.sync()
    assert (narrow.flow("mine/1").get(), narrow.flow("secret").get()) == ({"by": "wide"}, {})
    narrow.flow("mine/1").update({"k": 1})
    fleet.on_request = resigned(fleet, "narrow", lambda request: [request._replace(flow="secret")])
    with pytest.raises(NotAllowed):
        narrow.sync()
    assert fleet.cloud.flows() == ["mine/1", "secret"] and fleet.cloud.verify() == narrow.verify() - 1 == 2


def test_a_wrong_token_names_its_fault(fleet, tmp_path):
    token, late = fleet.cloud.invite(), fleet.device("late", join=False)
    first = fleet.device("first", join=False)
    first.join(f"\ufeff{token[:70]}\r\n{token[70:]}\n", name="first")
    first.join(token, name="first")
    with Aggregator(tmp_path / "cloud", environment=Environment(clock=lambda: 0)) as past:
        expired = past.invite()
    flipped = token[:50] + ("A" if token[50] != "A" else "B") + token[51:]
    for wrong, cause in (token, "used up"), (expired, "expired"), (token[:-9], "cut short"), (flipped, "damaged"):
        with pytest.raises(InvalidToken, match=cause):
            late.join(wrong, name="late")
    with pytest.raises(InvalidValue, match="already named"):
        late.join(fleet.cloud.invite(), name="first")
    with Aggregator.create(tmp_path / "other", "nats://127.0.0.1:1") as other:
        with pytest.raises(InvalidToken, match="another fleet"):
            first.join(other.invite(), name="first")
        with pytest.raises(NetworkError):
            late.join(other.invite(), name="late")
    assert late.name is None and [device.name for device in fleet.cloud.devices()] == ["first"]


def test_truncated_forged_and_replayed_requests_are_refused_and_service_goes_on(fleet):
    a = fleet.device("a")
    a.flow("f").update({"n": Increment(1)})
    a.sync()
    request = fleet.requests[-1]
    forged = request[:-70] + bytes([request[-70] ^ 1]) + request[-69:]
    for data, kind in (request[:-80], MalformedMessage), (forged, ForgedMessage), (request, ReplayedMessage):
        with pytest.raises(kind):
            fleet.cloud.internal.handle(data)
    with pytest.raises(ReplayedMessage, match="another receiver"):
        fleet.cloud.internal.handle(fleet.replies[-1])
    fleet.cloud.close()
    fleet.cloud = Aggregator(fleet.folder / "cloud")
    fleet.cloud.internal.handle(request)
    a.flow("f").update({"n": Increment(1)})
    a.sync()
    assert fleet.cloud.flow("f").get() == {"n": 2}


@pytest.mark.parametrize("cause", ["replayed", "signature", "truncated"])
def test_a_bad_reply_acknowledges_nothing(fleet, cause):
    a = fleet.device("a")
    a.sync()
    old = fleet.replies[-1]
    a.flow("f").update({"k": 1})
    hooks = {
        "replayed": lambda _: old,
        "signature": lambda data: data[:-64] + old[-64:],
        "truncated": lambda data: data[:-9],
    }
    fleet.on_reply = hooks[cause]
    with pytest.raises(NetworkError, match=cause):
        a.sync()
    assert a.status().unacknowledged == {"f": 1} and cause in a.status().last_error


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (in_step(0, lambda step: step._replace(body=step.body.replace(b"true", b"fake"))), "signature"),
        (in_first_run(lambda run: run._replace(author=Signer(bytes(32)).key)), "not a member"),
        (in_first_run(lambda run: run._replace(signature=b"")), "signature"),
    ],
)
def test_a_member_cannot_pass_off_an_altered_node(fleet, change, cause):
    a = fleet.device("a")
    for word in "true", "later":
        a.flow("f").update({"k": word})
    fleet.on_request = resigned(fleet, "a", change)
    with pytest.raises(ForgedMessage, match=cause):
        a.sync()
    assert fleet.cloud.flows() == []


def test_a_signed_but_wrong_generation_is_refused(fleet, monkeypatch):
    a = fleet.device("a")
    monkeypatch.setattr(authoring, "top_generation", lambda heads: 7)
    a.flow("f").update({"k": 1})
    with pytest.raises(MalformedMessage, match="wrong generation"):
        a.sync()


def test_a_members_random_nonsense_raises_only_typed_errors(fleet):
    a, rng = fleet.device("a"), random.Random(2)
    a.flow("f").update({"k": os.urandom(20_000)})
    a.flow("f").update({"j": 1})
    a.sync()
    request, junk = fleet.requests[-1], [None, -1, 2**63, True, "", "f", b"", bytes(32), [], [[]], [bytes(32)], 1.5]
    signer, key = Signer(read_keys(fleet.folder / "a" / "device.key", None).seed), bytes.fromhex(fleet.cloud.fleet)
    for _ in range(500):
        message = messages.open_message(rng.choice([request, request, *fleet.requests]), key, key)
        holder = body = message.body()
        while type(inner := holder[at := rng.randrange(len(holder))]) is list and inner and rng.random() < 0.9:
            holder = inner
        holder[at] = rng.choice(junk)
        message = message._replace(request=rng.randbytes(12), payload=messages.payload(body))
        assert fleet.cloud.internal.handle(message.seal(signer, key))
    assert fleet.cloud.flow("f").get() == a.flow("f").get() and fleet.cloud.verify() == 2


def test_signed_nonsense_is_skipped_and_reported_alike(fleet):
    a, b = fleet.device("a"), fleet.device("b")
    nonsense = [Operation(Kind.INCREMENT, ("n",), values.encode("x")), Operation(Kind.SET, ("big",), b"\xd4" * 20_000)]
    node = write_raw(a.flow("f"), [*nonsense, Operation(Kind.SET, ("k",), values.encode(1))])
    b.flow("f"), a.sync(), b.sync()
    for flow in a.flow("f"), b.flow("f"), fleet.cloud.flow("f"):
        assert flow.get() == {"k": 1, "big": UNREADABLE}
        assert flow.node(node).skipped == ("record 0: INCREMENT cannot take this value",)


def test_a_node_of_a_newer_format_is_relayed_but_not_read(fleet, monkeypatch):
    a, b = fleet.device("a"), fleet.device("b")
    old = a.flow("f").update({"k": 1})
    monkeypatch.setattr(authoring, "node_version", lambda operations: 99)
    a.flow("f").update({"k": 2})
    flow = b.flow("f")
    assert a.sync().sent == b.sync().received == b.verify() == 2
    with pytest.raises(UpgradeRequired, match="upgrade"):
        flow.get()
    assert flow.get(old) == {"k": 1}
