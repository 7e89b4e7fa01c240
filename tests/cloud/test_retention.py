"""The aggregator trims old history by a policy, and keeps what arrives from below the cut."""

import json
import os
import time
from dataclasses import replace

import numpy
import pytest
from fastapi.testclient import TestClient
from shared_fleet import SharedFleet

from flowstate import audit
from flowstate.cli import main
from flowstate.cloud import Service, backup, service
from flowstate.edge import (
    Add,
    Append,
    Evicted,
    Increment,
    Insert,
    InvalidValue,
    NotAllowed,
    PeerError,
    Remove,
    Replica,
    Text,
    UsageError,
)
from flowstate.inspector import create_app
from flowstate.proto import bases, limits
from flowstate.proto.packing import compress, decompress, pack
from flowstate.sync.history.admission import Arrival, accept
from flowstate.sync.history.bases import port, serving
from flowstate.sync.history.carrying import runs_of

DAY = 86400
TOKEN = "x" * 32


def device(shared, name, clock=None):
    """With the fleet's clock."""
    environment = replace(shared.environment, network=shared, clock=clock or shared.environment.clock)
    replica = shared.enter_context(Replica(shared.root / name, durability="normal", environment=environment))
    replica.join(shared.first.invite(may_erase=True), name=name)
    replica.follow("*")
    return replica


def work(replica, count, **more):
    flow = replica.flow("f")
    with flow.transaction():
        ids = [flow.update({"n": Increment(), "log": Append(f"{replica.name}{n}"), **more}) for n in range(count)]
    replica.sync()
    return ids


def feed(aggregator, after=None):
    changes = []
    while page := aggregator.changes(after, limit=70):
        changes, after = changes + page, page[-1].cursor
    return changes


def same(*holders):
    states = [holder.flow("f").get() for holder in holders]
    assert len({state.id for state in states}) == 1
    assert all(repr(state.to_dict()) == repr(states[0].to_dict()) for state in states)
    assert sum(holder.verify() for holder in holders)
    return states[0]


def left_behind(shared, **policy):
    """A robot that works on, and a rover that stopped at the 10th node and is no longer waited for."""
    robot, rover = device(shared, "robot"), device(shared, "rover")
    work(robot, 10, mode="start", note=Text("one two"))
    rover.sync()
    work(robot, 100, scan=numpy.arange(9000.0))
    shared.now += 10 * DAY
    work(robot, 100, mode="later")
    assert [(one.nodes, one.waits_for) for one in shared.first.retain("f", DAY, **policy)] == [(110, ())]
    return robot, rover


def test_old_history_goes_and_the_present_stays(shared):
    robot = device(shared, "robot")
    old = work(robot, 100)
    robot.flow("other").update({"n": 1})
    shared.now += 10 * DAY
    new = work(robot, 20)
    assert shared.first.apply_retention() == []
    assert shared.first.retain("f*", DAY, dry_run=True)[0].nodes == 100 and shared.second.verify() == 121
    assert shared.first.retention() == [] and shared.first.retain("f*", DAY)[0].nodes == 100
    assert shared.second.verify() == 21 and shared.second.flow("f").get(new[0])["n"] == 101
    with pytest.raises(Evicted, match="not kept here"):
        shared.second.flow("f").get(old[50])
    work(robot, 1)
    (tablet := device(shared, "tablet")).sync()
    assert same(robot, tablet, shared.first, shared.second)["n"] == 121
    assert tablet.flow("f").get(new[0])["n"] == 101 and robot.flow("f").get(old[50])["n"] == 51
    shared.first.retain("f*", None)
    shared.now += 10 * DAY
    assert shared.second.apply_retention() == []


@pytest.mark.parametrize("keep_s", [-1, float("nan"), "30d", True])
def test_a_policy_that_makes_no_sense_is_refused(tmp_path, keep_s):
    with SharedFleet(tmp_path, None) as fleet, pytest.raises(InvalidValue):
        fleet.first.retain("*", keep_s)


def test_age_counts_from_the_arrival_whatever_the_writers_clock_says(shared):
    robot = device(shared, "robot", clock=lambda: 5.0)
    robot.flow("f").update({"n": 0}), robot.sync()
    shared.first.retain("f", 2 * DAY)
    work(robot, 50)
    for expected in 0, 0, 50:
        shared.now += DAY
        robot.sync()
        assert shared.first.apply_retention()[0].nodes == expected


def test_it_waits_for_a_member_that_is_somewhat_behind(shared):
    robot, rover = device(shared, "robot"), device(shared, "rover")
    work(robot, 100)
    shared.now += 1
    rover.sync()
    rover.flow("f").update({"n": Increment(1000)})
    shared.now += 1
    work(robot, 100)
    shared.now += 1.5 * DAY
    robot.sync()
    assert [(one.nodes, one.waits_for) for one in shared.first.retain("f", DAY)] == [(100, ("rover",))]
    rover.sync(), robot.sync()
    assert same(robot, rover, shared.first)["n"] == 1200 and shared.first.late_work() == []


def test_a_member_that_is_far_behind_goes_on_from_the_base_and_a_new_line_merges(shared):
    robot, rover = left_behind(shared)
    assert rover.sync().sent == 0
    (fresh := device(shared, "fresh")).flow("f").update({"n": Increment(5), "own": 1})
    fresh.sync(), robot.sync(), rover.sync()
    assert same(robot, rover, fresh, shared.first)["n"] == 215 and shared.first.late_work() == []


@pytest.mark.parametrize("source", ["archive", "export"])
def test_late_work_is_kept_listed_and_merged_with_the_history(shared, source):
    robot, rover = left_behind(shared, archive=shared.root / "cold" if source == "archive" else None)
    audit.export_history(robot, shared.root / "all.fsb")
    flow = rover.flow("f")
    flow.update({"mode": "late", "n": Increment(1000), "text": (text := os.urandom(50_000).hex())})
    flow.update({"note": Text("zero one two"), "map": numpy.ones(9000)})
    for _ in range(2):
        with pytest.raises(NotAllowed, match="cloud late"):
            rover.sync()
    assert [(one.flow, one.author, one.nodes) for one in shared.second.late_work()] == [("f", "rover", 2)]
    assert flow.get()["mode"] == "late" and shared.second.flow("f").get()["n"] == 210
    cursor = feed(shared.first)[-1].cursor
    if source == "export":
        with pytest.raises(UsageError, match="is missing"):
            shared.first.bring_in("f")
    assert shared.first.bring_in("f", [shared.root / "all.fsb"] * (source == "export")) == 2
    rover.sync(), robot.sync()
    state = same(robot, rover, shared.first, shared.second)
    assert (state["n"], state["text"], state["map"].sum()) == (1210, text, 9000)
    assert {side.value for side in state.conflicts["mode",]} == {"late", "later"}
    assert shared.second.late_work() == [] and shared.second.verify() == 212
    changes = feed(shared.second, cursor)
    assert [change.author for change in changes] == ["rover"] * 2 and changes[-1].state == state.id
    assert shared.first.apply_retention()[0].nodes and shared.second.flow("f").get()["n"] == 1210


def test_without_the_history_late_updates_can_be_written_anew(shared):
    robot, rover = left_behind(shared)
    rover.flow("f").update({"mode": "late", "n": Increment(1000), "text": (text := os.urandom(50_000).hex())})
    with pytest.raises(NotAllowed):
        rover.sync()
    assert shared.first.bring_in("f", rewrite=True) == 1
    rover.sync(), robot.sync()
    state = same(robot, rover, shared.second)
    assert (state["n"], state["text"]) == (1210, text)
    assert {side.value for side in state.conflicts["mode",]} == {"late", "later"}


def test_a_late_erasure_reaches_the_late_work_at_once_and_the_rest_when_it_is_brought_in(shared):
    robot, rover = left_behind(shared, archive=shared.root / "cold")
    secret = os.urandom(12).hex()
    for step in lambda flow: flow.update({"mail": secret}), lambda flow: (flow.erase(secret), flow.erase(path="note")):
        step(rover.flow("f"))
        with pytest.raises(NotAllowed):
            rover.sync()
    backup(shared.first, shared.root / "copy")
    assert not any(secret.encode() in path.read_bytes() for path in (shared.root / "copy").iterdir())
    with pytest.raises(UsageError, match="only with the trimmed history"):
        shared.first.bring_in("f", rewrite=True)
    assert shared.first.bring_in("f") == 3
    rover.sync(), robot.sync()
    assert {"mail", "note"}.isdisjoint(same(robot, rover, shared.second))


def test_the_archive_verifies_and_nothing_goes_unless_it_is_written(shared):
    robot, _ = left_behind(shared, archive=(cold := shared.root / "cold"))
    shared.now += 10 * DAY
    work(robot, 1)
    cold.rename(shared.root / "unmounted")
    (done,) = shared.first.apply_retention()
    assert done.nodes == 0 and "cannot create" in done.error
    (shared.root / "unmounted").rename(cold)
    assert shared.first.apply_retention()[0].nodes == 100
    files, nodes = sorted(cold.rglob("*.fsb")), 0
    reader = device(shared, "reader")
    for file in files:
        with audit.check(file, shared.first.fleet) as bundle:
            nodes += bundle.nodes
        audit.load(reader, file)
    assert len(files) == 2 and nodes >= 210 and reader.flow("f").get()["scan"].sum() == numpy.arange(9000.0).sum()
    files[1].write_bytes(files[1].read_bytes()[:-1])
    with pytest.raises(audit.InvalidBundle, match="cut short"):
        shared.first.bring_in("f")
    assert shared.second.verify() == 1


def test_a_new_policy_does_not_drop_the_archive_unasked(tmp_path):
    with SharedFleet(tmp_path, None) as fleet:
        left_behind(fleet, archive=tmp_path / "cold")
        with pytest.raises(UsageError, match="is archived in"):
            fleet.first.retain("f", 0)
        assert fleet.first.verify() == 100


def test_a_node_stays_until_the_archive_can_have_its_tensor(tmp_path):
    with SharedFleet(tmp_path, None) as fleet:
        robot = device(fleet, "robot")
        work(robot, 5)
        robot.flow("f").update({"scan": numpy.arange(9000.0)})
        with robot.host.database.lock:  # the node arrives ahead of its tensor, as over a slow link
            flow = robot.host.existing("f")
            (parcel,) = runs_of(robot.host, flow, robot.host.fleet, flow.graph.unseen(flow.tips()))
        accept(fleet.first.host, robot.host.fleet, robot.host.signer.key, [Arrival("f", parcel._replace(pieces=[]))])
        fleet.now += 1.5 * DAY
        assert fleet.first.retain("f", DAY, wait_s=DAY, archive=tmp_path / "cold")[0].nodes == 5


def test_the_feed_tells_a_reader_that_missed_trimmed_nodes_and_every_cursor_still_works(shared):
    robot, rover = device(shared, "robot"), device(shared, "rover")
    for writer in robot, rover, robot:
        work(writer, 40)
        shared.first.changes()
    shared.now += 10 * DAY
    for writer in rover, robot:
        work(writer, 40)
    before = feed(shared.first)
    trimmed = shared.first.retain("f", DAY)[0].nodes
    marker, *rest = feed(shared.second)
    assert trimmed and (marker.kind, marker.flow) == ("trimmed", "f") and len(rest) >= 80
    assert [one.node for one in rest] == [one.node for one in before[-len(rest) :]]
    counts = [shared.second.flow("f").get(one.state)["n"] for one in (marker, *rest)]
    assert counts == list(range(200 - len(rest), 201)) and rest[-1].state == before[-1].state
    assert feed(shared.second, before[3].cursor) == [marker, *rest]
    assert feed(shared.second, rest[0].cursor) == rest[1:]


def test_proofs_revocation_and_deletion_of_a_trimmed_flow(shared):
    _, rover = left_behind(shared)
    flow, file = shared.first.flow("f"), shared.root / "proof.fsb"
    with pytest.raises(Evicted, match="whole history"):
        audit.export_state(flow, file)
    assert audit.export_nodes(flow, file, [flow.get().id]).nodes == 1
    assert audit.export_history(shared.first, file).nodes == 100
    with audit.check(file, shared.first.fleet) as bundle, pytest.raises(UsageError, match="no state"):
        bundle.proof()
    shared.first.revoke("robot")
    rover.sync()
    assert same(rover, shared.second)["n"] == 210
    assert shared.first.delete_flows("f") == {"f": 100}
    rover.sync()
    assert rover.flows() == []


def test_the_commands(tmp_path, capsys):
    def run(*words):
        code = main(["cloud", words[0], str(fleet.folder), *words[1:]])
        return code, capsys.readouterr().out

    with SharedFleet(tmp_path, None) as fleet:
        fleet.now = 1e9
        _, rover = left_behind(fleet, archive=tmp_path / "cold")
        rover.flow("f").update({"late": 1})
        with pytest.raises(NotAllowed):
            rover.sync()
        assert json.loads(run("late", "--json")[1])["late"][0]["author"] == "rover" and "rover" in run("late")[1]
        assert "Brought in 1 late node" in run("late", "--bring-in", "f")[1]
        assert run("retain", "f", "--off") == (0, "All history is kept.\n")
        assert "Would trim" in run("retain", "f", "--keep", "30d", "--dry-run")[1] and fleet.first.verify() == 211
        assert "30d" in run("retain", "f", "--keep", "30d")[1] and fleet.first.verify() < 211
        assert run("retain", "f")[0] != 0 and run("late", "--rewrite")[0] != 0


def holds(holder, secret):
    """In its base, which is stored compressed, or in any record."""
    with holder.host.database.lock:
        holder.host.refresh(flow := holder.host.existing("f"))
        in_base = bool(flow.base) and secret.encode() in pack(flow.base.content)
    return in_base or bool(holder.flow("f").erase(secret, dry_run=True).records)


@pytest.mark.parametrize("archive", [None, "cold"])
def test_the_operator_erases_from_the_trimmed_history_of_every_replica(shared, archive):
    robot, secret = device(shared, "robot"), os.urandom(12).hex()
    work(robot, 1, overwritten=secret, note=Text("call"), story=Text("once"), big=secret + os.urandom(20_000).hex())
    work(robot, 1, overwritten=1, note=Text(f"call {secret}"), tags=Add(secret, "b"), people={secret: 1, "bob": 2})
    robot.flow("f").update({"log": Append(secret), "old": secret, "path": {"a": Increment()}}), robot.sync()
    shared.now += 10 * DAY
    work(robot, 1, mail=secret, note=Text(f"call {secret} now"), story=Text("once upon"))
    kept = work(robot, 1100)
    assert shared.first.retain("f", DAY, archive=archive and shared.root / archive)[0].nodes == 3
    (tablet := device(shared, "tablet")).sync()
    with pytest.raises(Evicted):
        tablet.flow("f").erase(secret)
    robot.flow("f").update({"unsent": 1, "note": Text(f"call {secret} now or never")})
    assert shared.first.flow("f").erase(secret, dry_run=True).records and holds(shared.second, secret)
    erasure = shared.first.flow("f").erase(secret)
    assert {"old", "log", "tags", "people", "note", "big", "mail"} <= {one.path[0] for one in erasure.records}
    assert not erasure.unsearched and shared.second.flow("f").erase(path="path").records
    robot.sync(), tablet.sync(), shared.first.apply_retention()
    (newcomer := device(shared, "newcomer")).sync()
    state = same(robot, tablet, newcomer, shared.first, shared.second).to_dict()
    assert state.pop("log") == ["robot0"] * 3 + [f"robot{n}" for n in range(1100)]
    assert state == {
        "n": 1103,
        "overwritten": 1,
        "story": "once upon",
        "tags": {"b"},
        "people": {"bob": 2},
        "unsent": 1,
    }
    for holder in shared.second, robot, tablet, newcomer:
        assert holder.flow("f").get(kept[0])["n"] == 4 and not holds(holder, secret)
        assert holder.host.database.value("SELECT sum(length(data)) FROM chunk_data") < 3000
    shared.first.flow("f").erase(everything=True), robot.sync()
    assert same(robot, shared.second).to_dict() == {}


def test_an_edit_of_a_list_finds_its_item_after_another_is_erased_from_the_base(shared):
    robot = device(shared, "robot")
    work(robot, 1, route=Append("a", "b", "secret", "c"))
    shared.now += 10 * DAY
    work(robot, 1)
    assert shared.first.retain("f", DAY)[0].nodes == 1
    robot.flow("f").update({"route": Remove(0)})
    (flow := shared.first.flow("f")).erase("secret")
    flow.get(), flow.update({"route": Insert(3, "d")}), robot.sync()
    flow.erase("secret"), robot.sync()  # the robot's edit had made a copy
    assert same(robot, shared.second)["route"] == ["b", "c", "d"]


def test_an_erasure_reaches_late_work_and_no_export_brings_it_back(shared):
    (robot, rover), secret = left_behind(shared), os.urandom(12).hex()
    audit.export_history(robot, shared.root / "all.fsb")
    rover.flow("f").update({"mail": secret, "n": Increment(1000)})
    with pytest.raises(NotAllowed):
        rover.sync()
    assert [one.author for one in shared.first.flow("f").erase(secret).records] == ["rover"]
    backup(shared.first, shared.root / "copy")
    assert not any(secret.encode() in path.read_bytes() for path in (shared.root / "copy").iterdir())
    with pytest.raises(UsageError, match="erased since"):
        shared.first.bring_in("f", shared.root / "all.fsb")
    assert shared.first.bring_in("f", rewrite=True) == 1
    rover.sync(), robot.sync()
    assert same(robot, rover, shared.second)["n"] == 1210 and not holds(rover, secret)


def test_an_idle_aggregator_works_a_long_flow_out_before_a_newcomer_asks(tmp_path):
    with SharedFleet(tmp_path, None) as fleet:
        work(device(fleet, "robot"), 1600)
        for ahead in fleet.first.internal.ahead, fleet.second.internal.ahead:
            while ahead.is_due:
                ahead.step()
        assert fleet.first.host.database.value("SELECT max(generation) FROM snapshots") > 1000


def test_the_log_the_inspector_and_repair_take_a_trimmed_flow(tmp_path, capsys):
    with SharedFleet(tmp_path, None) as fleet:
        left_behind(fleet)
        assert main(["log", str(fleet.folder), "f", "--json", "-n", "500"]) == 0
        said = capsys.readouterr()
        assert len(json.loads(said.out)) == 100 and "left out" in said.err
        assert audit.export_json(fleet.first.flow("f"), tmp_path / "graph.json") == 100
        with TestClient(create_app(fleet.first, TOKEN), headers={"Authorization": f"Bearer {TOKEN}"}) as client:
            graph = client.get("/api/graph", params={"flow": "f", "fold": False})
            assert graph.status_code == 200 and sum(lane["nodes"] for lane in graph.json()["lanes"]) == 100
        (tablet := device(fleet, "tablet")).follow("*", keep_s=0)
        tablet.sync(), tablet.flow("f").update({"n": Increment()}), tablet.close()
        environment = replace(fleet.environment, network=fleet)
        done = audit.repair(tmp_path / "tablet", environment=environment)
        assert (done.salvaged, done.lost) == (1, 0)
        with Replica(tmp_path / "tablet", environment=environment) as tablet:
            assert tablet.sync().sent == 1 and tablet.compact().trimmed_nodes and tablet.flow("f").get()["n"] == 211


@pytest.mark.parametrize("fault", ["forged", "cut short", "claims too much", "expands too far", "another flow's"])
def test_a_device_refuses_a_bad_base_and_takes_the_next_good_one(tmp_path, monkeypatch, fault):
    def answer_base(host, request, room_bytes):
        monkeypatch.setattr(bases, "MAX_BASE_BYTES", limits.MAX_BASE_BYTES)
        reply = serving.answer_base(host, request, room_bytes)
        content = reply.data[:-64]
        if fault == "expands too far":
            monkeypatch.setattr(bases, "MAX_BASE_BYTES", 1000)
        elif fault == "another flow's":
            content = compress(decompress(content, 1 << 20, "it").replace(b"\xa1f", b"\xa1g", 1))
        signed = content + (robot.host if fault == "forged" else host).signer.sign(bases.BASE, content)
        data = signed[:-1] if fault == "cut short" else signed
        return reply._replace(data=data, size=1 << 40 if fault == "claims too much" else len(data))

    with SharedFleet(tmp_path, None) as fleet:
        robot, _ = left_behind(fleet)
        tablet = device(fleet, "tablet")
        monkeypatch.setattr(port, "answer_base", answer_base)
        with pytest.raises(PeerError, match="base"):
            tablet.sync()
        assert tablet.verify() == 0
        monkeypatch.undo()
        tablet.sync()
        assert same(tablet, robot)["n"] == 210


def test_a_service_goes_on_trimming(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "LEAST_PASS_GAP_S", 0.01)
    with SharedFleet(tmp_path, None) as fleet:
        fleet.first.retain("f", 0, wait_s=0)
        work(device(fleet, "robot"), 10)
        with Service(fleet.first):
            deadline = time.monotonic() + 30
            while fleet.second.verify():
                assert time.monotonic() < deadline
                time.sleep(0.02)
        assert fleet.second.flow("f").get()["n"] == 10
