"""What two aggregators on one database must do, on SQLite and on PostgreSQL alike."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from members import Member
from shared_fleet import SharedFleet

from flowstate.cloud import backup, notices
from flowstate.cloud import cluster_events as news
from flowstate.edge import Append, Increment, InvalidToken, InvalidValue, Revoked, Text
from flowstate.proto.message_bodies import Notice, Refusal
from flowstate.proto.messages import MessageKind, error_of
from flowstate.proto.names import FLEET_FLOW

SCAN = random.Random(1).randbytes(400_000)


def together(*actions):
    barrier = threading.Barrier(len(actions))
    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(lambda action: (barrier.wait(), action())[1], actions))


def feed(aggregator, after=None, limit=7):
    changes = []
    while page := aggregator.changes(after, limit=limit):
        assert len(page) <= limit
        changes, after = changes + page, page[-1].cursor
    return changes


def told(fleet, member):
    """What a few polls of each aggregator have for this member: the flows of each notice."""
    outgoing = [one for _ in range(2) for aggregator in fleet.serving for one in aggregator.internal.poll()]
    return [Notice.read(member.open(data).body()).flows for subject, data in outgoing if subject == member.inbox]


def test_a_history_that_came_in_bulk_is_read_and_erased_from_at_either(shared):
    a, b = map(shared.device, "ab")
    flow, items = a.flow("f"), [f"item {n}." for n in range(150)]
    for item in items:
        flow.update({"log": Append(item)})
    a.sync()
    assert shared.first.host.database.value("SELECT count(*) FROM packed") > 100
    assert shared.second.flow("f").get()["log"] == items
    shared.first.flow("f").erase(items.pop(70))
    b.flow("f"), b.sync()
    assert shared.second.flow("f").get()["log"] == b.flow("f").get()["log"] == items
    assert shared.second.verify() == len(feed(shared.second, limit=100)) == 151


def test_every_kind_of_history_comes_back_from_an_encrypted_fleet_as_it_was_written(tmp_path, database):
    names = ["trip/é", "trip/Z", "trip/\U0001f916", "100%_'?\\$1"]
    with SharedFleet(tmp_path, database, bytes(range(32))) as fleet:
        a, b, late = map(fleet.device, "abc")
        for name in names:
            for replica in (a, b):
                flow = replica.flow(name)
                start = flow.update({"n": Increment(1), "who": replica is a, "note": Text("one two")})
                flow.update({"log": Append(*range(200)), "scan": SCAN[: 400_000 if name == names[0] else 20_000]})
                flow.branch("other").update({"n": Increment(10)})
                flow.rewind(start) if replica is b else flow.merge("other")
        for replica in (a, b, a):
            replica.sync()
        late.follow("trip/*"), late.follow("100%*")
        late.sync()
        for name in names:
            state = a.flow(name).get()
            assert state["n"] == 12 and state.conflicts
            for holder in (fleet.first, fleet.second, late):
                found = holder.flow(name).get()
                assert (found.id, found.to_dict()) == (state.id, state.to_dict())
        assert fleet.second.flows() == sorted(names)
        assert fleet.first.verify() == late.verify() == a.verify()
        assert fleet.first.flow(names[0]).get()["scan"] == SCAN


def test_the_same_nodes_arriving_at_both_at_once_are_stored_once(shared):
    a, b = shared.device("a"), shared.device("b")
    shared.handle = lambda data: together(
        lambda: shared.first.internal.handle(data), lambda: shared.second.internal.handle(data)
    )[0]
    for number in range(5):
        for replica in (a, b):
            for name in (f"new/{number}", "busy") if replica is a else ("busy", f"new/{number}"):
                replica.flow(name).update({"n": Increment(1), "large": os.urandom(20_000)})
        together(a.sync, b.sync)
    assert shared.first.flow("busy").get()["n"] == 10
    assert shared.second.verify() == len(feed(shared.first)) == 20
    assert not shared.first.internal.counts["refusals"] and not shared.second.internal.counts["refusals"]


def test_an_invitations_last_use_and_a_name_go_to_one_device(shared):
    def enrol(aggregator, name, token):
        member = Member(aggregator)
        answer = member.open(aggregator.internal.handle(member.enrolment(name, token))[-1][1])
        return type(error_of(Refusal.read(answer.body()))) if answer.kind == MessageKind.REFUSAL else None

    for number in range(5):
        for uses, names, refusal in [(1, "xy", InvalidToken), (2, "zz", InvalidValue)]:
            token = shared.first.invite(uses=uses)
            attempts = [(one, f"{name}{number}", token) for one, name in zip(shared.serving, names, strict=True)]
            assert set(together(*(lambda one=one: enrol(*one) for one in attempts))) == {None, refusal}
    assert len(shared.second.devices()) == 10


def test_a_commit_at_one_is_told_once_to_a_device_that_listens_at_either(shared):
    writer, listener = shared.device("writer"), Member(shared.first).enrol("listener", allow=["site/*", "own"])
    told(shared, listener)
    shared.first.internal.handle(listener.follow("own"))
    shared.second.internal.handle(listener.follow("*"))
    assert told(shared, listener) == []
    assert (len(shared.first.internal.listeners), len(shared.second.internal.listeners)) == (0, 1)
    for name in ("site/1", "secret"):
        writer.flow(name).update({"x": 1})
    shared.sync_at(shared.first, writer)
    assert told(shared, listener) == [["site/1"]]
    shared.open().flow("site/1").update({"x": 2})  # as the command line does
    assert told(shared, listener) == [["site/1"]]


def test_devices_are_asked_to_register_again_when_an_aggregator_falls_silent(shared):
    def announced():
        shared.now += news.PRESENCE_S
        return [len(aggregator.internal.poll()) for aggregator in shared.serving]

    assert not any(any(announced()) for _ in range(20))
    shared.serving.pop()
    assert sum(announced()[0] for _ in range(20)) == 1
    database = shared.first.host.database
    rows = database.value("SELECT count(*) FROM news")
    assert not any(announced()[0] for _ in range(10))
    assert database.value("SELECT count(*) FROM news") <= rows + 1  # alone, it hardly writes


def test_a_crowd_is_told_in_parts_and_of_many_commits_at_once(shared, monkeypatch):
    monkeypatch.setattr(notices, "CROWD", 2)
    monkeypatch.setattr(notices, "NOTICES_PER_POLL", 3)
    cloud, writer = shared.first, shared.device("writer")
    crowd = [Member(cloud).enrol(f"m{number}") for number in range(5)]
    cloud.internal.poll()
    for member in crowd:
        cloud.internal.handle(member.follow("all"))
    for number in range(4):
        writer.flow("all").update({"n": number})
        shared.sync_at(cloud, writer)
    parts = [[subject for subject, _ in cloud.internal.poll()] for _ in range(3)]
    assert [len(part) for part in parts] == [3, 2, 0]
    assert {*parts[0], *parts[1]} == {member.inbox for member in crowd}


def test_an_erasure_at_one_takes_effect_at_the_other_whatever_it_had_cached(shared):
    a, stale = shared.device("a"), shared.device("stale")
    flow = a.flow("crm")
    for number in range(12):
        flow.update({"log": Append(f"call {number}"), "mail": "jane@example.com", "scan": b"jane@example.com" + SCAN})
    stale.flow("crm")
    a.sync(), stale.sync()
    held = shared.second.flow("crm")
    assert held.get()["mail"] == "jane@example.com"
    assert shared.first.flow("crm").erase("jane@example.com").records
    late = shared.device("late")
    late.flow("crm")
    for replica in (stale, late):
        shared.sync_at(shared.second, replica)
    for reader in (held, shared.second.flow("crm"), stale.flow("crm"), late.flow("crm")):
        assert list(reader.get()) == ["log"] and len(reader.get()["log"]) == 12
    shared.first.compact()
    assert shared.second.verify() == late.verify()
    assert shared.second.host.database.value("SELECT sum(length(data)) FROM chunk_data") < 20_000


def test_a_revocation_at_one_takes_effect_at_the_other(shared):
    stolen, listener = shared.device("stolen"), Member(shared.first).enrol("listener")
    stolen.flow("trip").update({"x": "before"})
    shared.sync_at(shared.second, stolen)
    told(shared, listener)
    shared.second.internal.handle(listener.follow("other"))
    shared.first.revoke("stolen")
    stolen.flow("trip").update({"x": "after"})
    with pytest.raises(Revoked):
        shared.sync_at(shared.second, stolen)
    assert shared.second.flow("trip").get()["x"] == "before"
    assert [device.revoked for device in shared.second.devices()] == [False, True]
    assert len(shared.second.internal.logins().revoked) == 1
    assert told(shared, listener) == [[FLEET_FLOW]]


def test_a_failed_transaction_leaves_nothing_behind(shared):
    a, store = shared.device("a"), shared.first.host
    with pytest.raises(ZeroDivisionError), store.database.write(flows=["trip"]):
        store.ensure("trip")
        shared.first.flow("trip").update({"x": "lost"})
        raise ZeroDivisionError
    assert shared.first.flows() == shared.second.flows() == []
    a.flow("other").update({"x": 1}), a.flow("trip").update({"x": 2})
    shared.sync_at(shared.second, a)
    assert (shared.first.flow("trip").get()["x"], shared.first.verify()) == (2, 2)


def test_the_feed_has_every_node_once_parents_first_and_is_the_same_for_every_reader(shared):
    rng, devices, written, read = random.Random(1), [shared.device(name) for name in "ab"], set(), []
    for _ in range(12):
        for replica in devices:
            flow = replica.flow(f"flow/{rng.randrange(3)}")
            written |= {flow.update({"n": Increment(1)}) for _ in range(rng.randint(1, 9))}
        cursor = read[-1].cursor if read else None
        *_, one, other = together(
            *(replica.sync for replica in devices), *(lambda c=c, at=cursor: feed(c, at) for c in shared.serving)
        )
        shorter, longer = sorted([one, other], key=len)
        assert longer[: len(shorter)] == shorter
        read += shorter
    written.add(shared.second.flow("flow/0").update({"by": "the operator"}))
    read += feed(shared.first, read[-1].cursor if read else None)
    assert sorted(change.node for change in read) == sorted(written)
    assert feed(shared.open(), limit=1000) == read and {change.author for change in read} == {"a", "b", "cloud"}
    places = {change.node: place for place, change in enumerate(read)}
    assert all(places[parent] < places[change.node] for change in read for parent in change.parents)


def test_a_backup_during_writes_is_whole_and_a_cursor_from_after_it_is_refused(shared, tmp_path):
    a, done = shared.device("a"), threading.Event()

    def write():
        while not done.is_set():
            for name in ("left", "right"):
                a.flow(name).update({"n": Increment(1), "large": os.urandom(20_000)})
            a.sync()

    def copy():
        try:
            while not shared.first.changes():
                pass
            return [backup(shared.first, tmp_path / "backups" / str(number)) for number in range(3)]
        finally:
            done.set()

    for number, copied in enumerate(together(write, copy)[1]):
        restored = shared.open(tmp_path / "backups" / str(number))
        assert restored.verify() == copied.nodes == len(feed(restored)) > 0
        assert (restored.fleet, copied.devices) == (shared.first.fleet, 1)
    a.flow("left").update({"n": Increment(1)})
    a.sync()
    with pytest.raises(InvalidValue, match="restored"):
        restored.changes(feed(shared.first, limit=1000)[-1].cursor)
    shared.serving = [restored]
    a.flow("new").update({"large": os.urandom(20_000)})
    a.sync()
    assert restored.verify() == a.verify()


@pytest.mark.parametrize("options", [{"after": "x"}, {"after": 3}, {"after": "0-" + "0" * 12}, {"limit": 0}])
def test_a_bad_cursor_or_limit_is_refused(tmp_path, options):
    with SharedFleet(tmp_path, None) as fleet, pytest.raises(InvalidValue):
        fleet.first.changes(**options)
