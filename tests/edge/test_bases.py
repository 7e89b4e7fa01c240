"""Devices that keep only part of a history: they read what the whole history gives, and lose no late work."""

import math
import random
from contextlib import suppress

import numpy as np
import pytest
from direct_network import sql
from long_flows import drive, joined, nodes, offline, robot_with, same, still_fleet
from oracle import Oracle, canonical
from random_changes import CHANGES, FIRST_SEED, MIXES, PATHS, SEEDS, assert_matches, shrink_caches, value_at

from flowstate.edge import (
    Append,
    Corrupted,
    Evicted,
    Increment,
    InvalidValue,
    PeerError,
    Replica,
    Text,
    UnknownState,
)
from flowstate.proto.bases import read_base
from flowstate.proto.message_bodies import BaseRequest
from flowstate.proto.messages import MessageKind
from flowstate.simulations import Simulation
from flowstate.sync.document import engine
from flowstate.sync.environment import Environment
from flowstate.sync.history.bases import cuts, serving


@pytest.fixture
def fleet(tmp_path):
    with still_fleet(tmp_path) as fleet:
        yield fleet


def test_a_newcomer_starts_at_the_present_with_its_conflicts_and_large_values(fleet):
    robot, ids = robot_with(fleet, 100)
    document = random.Random(1).randbytes(300_000)
    robot.update({"mode": "land", "map": document, "scan": np.arange(9000.0), "log": Append(*range(300))})
    robot.update(ids[-1], {"mode": "hover"})
    robot.get()
    drive(robot, 400, 100)
    robot.replica.sync()
    tablet = joined(fleet)
    offline(fleet)
    state = tablet.get()
    assert nodes(tablet) == 0
    assert (state.id, state["map"], state["log"], state["steps"]) == (robot.get().id, document, [*range(300)], 500)
    assert state["scan"][-1] == 8999
    assert state.conflicts == robot.get().conflicts != {}
    tablet.resolve("mode", "return")
    offline(fleet, False)
    drive(robot, 3)
    for flow in tablet, robot, tablet:
        flow.replica.sync()
    assert tablet.get().id == robot.get().id
    assert (tablet.get()["mode"], tablet.get()["steps"], tablet.replica.verify()) == ("return", 503, 4)


def test_keep_s_is_remembered_and_trims_only_what_is_old_and_acknowledged(fleet):
    robot = fleet.device("robot").flow("f", keep_s=100)
    old = drive(robot, 100)
    fleet.now[0] += 200
    assert robot.replica.compact().trimmed_nodes == 0
    recent = drive(robot, 100, 100)
    fleet.now[0] += 20
    robot.replica.sync()
    unsent = drive(robot, 5, 200)
    assert nodes(robot) == 105
    assert nodes(joined(fleet, keep_s=100)) == 100
    assert nodes(joined(fleet, "archive", math.inf)) == 200
    offline(fleet)
    assert robot.get(recent[0])["steps"] == 101
    with pytest.raises(Evicted, match="not kept here"):
        robot.get(old[50])
    robot.replica.close()
    fleet.now[0] += 200
    robot = fleet.device("robot", join=False).flow("f")
    assert robot.replica.compact().trimmed_nodes == 100
    assert [node.id for node in robot.history(limit=5)] == unsent
    assert (robot.get()["steps"], robot.verify()) == (205, 5)


def test_what_was_trimmed_is_fetched_as_far_as_it_is_needed(fleet):
    robot, ids = robot_with(fleet, 200)
    tablet = joined(fleet)
    assert tablet.get(ids[20][:10])["steps"] == 21
    with pytest.raises(UnknownState):
        tablet.get("ab" * 32)
    tablet.rewind(ids[30])
    assert (tablet.get()["steps"], nodes(tablet)) == (31, 1)
    assert [node.id for node in tablet.history()[:200]] == ids  # with the rewind still unsent
    tablet.replica.sync()
    robot.replica.sync()
    assert same(robot, tablet)
    assert tablet.replica.verify() == 201


def test_the_newest_of_a_history_are_fetched_without_the_rest(fleet):
    _, ids = robot_with(fleet, 400)
    tablet = joined(fleet)
    assert [node.id for node in tablet.history(limit=5)] == ids[-5:]
    assert 5 <= nodes(tablet) < 50
    assert len(tablet.history()) == 400
    offline(fleet)
    assert tablet.replica.compact().trimmed_nodes == 400


def test_the_aggregator_works_out_a_first_base_over_several_requests(fleet, monkeypatch):
    monkeypatch.setattr(engine, "ADVANCE_GENERATIONS", 10)
    robot, _ = robot_with(fleet, 200)
    tablet = joined(fleet)
    assert len(fleet.request_ids(MessageKind.BASE)) == 5
    assert (same(tablet, robot), nodes(tablet)) == (True, 0)


@pytest.mark.parametrize("late", ["update", "rewind"])
def test_late_work_from_below_every_base_merges(fleet, late):
    robot, ids = robot_with(fleet, 100)
    away = joined(fleet, "away", None)
    away.rewind(ids[10]) if late == "rewind" else away.update({"pose": {"x": -1, "y": 0}, "steps": Increment(1000)})
    drive(robot, 400, 100)
    robot.replica.sync()
    tablet = joined(fleet)
    robot.replica.flow("f", keep_s=0).replica.compact()
    drive(robot, 2, 500)
    for flow in away, robot, tablet, away:
        flow.replica.sync()
    offline(fleet)
    for flow in robot, tablet:
        assert same(flow, away)
        assert_matches(Oracle(away), flow.get())
        assert flow.replica.status().held_back == ()
        assert flow.replica.verify() < 100


def test_a_sensor_and_its_controller_stay_trimmed_without_fetching(fleet):
    sensor, controller = (fleet.device(name).flow("f", keep_s=0) for name in ("sensor", "controller"))
    for n in range(8):
        for _ in range(3):
            drive(sensor, 25)
            sensor.replica.sync()
            controller.replica.sync()
            controller.update(controller.get().id, {"command": {"speed": n}, "decisions": Append(n)})
            controller.replica.sync()
        for flow in sensor, controller:
            flow.replica.compact()
    assert max(nodes(sensor), nodes(controller)) < 350
    assert sensor.revision == controller.revision == 0  # neither needed a new base
    offline(fleet)
    drive(sensor, 1)
    assert (sensor.peek()["steps"], controller.get()["steps"], len(controller.get()["decisions"])) == (601, 600, 24)


def test_concurrent_edits_of_a_text_whose_past_is_trimmed_merge_in_place(fleet):
    robot = fleet.device("robot").flow("f")
    robot.update({"plan": Text("fly north\nland\n")})
    robot.update({"plan": Text("fly north\nwait\nland\n")})
    drive(robot, 100)
    robot.replica.sync()
    tablet = joined(fleet)
    revision = tablet.revision
    robot.update({"plan": Text("fly south\nwait\nland\n")})
    tablet.update({"plan": Text("fly north\nwait\nland softly\n")})
    for flow in robot, tablet:
        flow.replica.sync()
    assert (tablet.get()["plan"], tablet.revision) == ("fly south\nwait\nland softly\n", revision)


def test_an_erasure_below_the_base_leaves_nothing_in_the_folder(fleet):
    robot = fleet.device("robot", may_erase=True).flow("f")
    robot.update({"card": "4111-secret", "kept": 1})
    drive(robot, 100)
    robot.replica.sync()
    tablet = joined(fleet)
    assert (state := tablet.get())["card"] == "4111-secret"
    robot.erase("4111-secret")
    robot.replica.sync()
    tablet.replica.sync()
    assert same(tablet, robot)
    assert "card" not in state
    assert "card" not in joined(fleet, "later").get()
    assert sql(fleet.folder / "tablet", "SELECT count(*) FROM staged") == 0
    assert not any(b"4111-secret" in path.read_bytes() for path in (fleet.folder / "tablet").glob("flowstate.db*"))


def test_a_revocation_keeps_acknowledged_work_in_a_base_and_sets_the_rest_aside(fleet):
    robot, _ = robot_with(fleet, 100)
    tablet = joined(fleet)
    drive(robot, 5)
    robot.replica.sync()
    fleet.cloud.revoke("robot")
    tablet.replica.sync()
    later = joined(fleet, "later")
    assert tablet.get()["steps"] == later.get()["steps"] == 105
    assert (tablet.replica.verify(), later.replica.verify()) == (0, 0)


def test_max_bytes_shortens_a_flow_that_another_process_has_open(fleet):
    robot, rng = fleet.device("robot").flow("f"), random.Random(1)
    with robot.transaction():
        for n in range(400):
            robot.update({"frame": rng.randbytes(20_000 if n % 10 == 0 else 3000), "n": n}, checkpoint=False)
    state = robot.get()
    with Replica(fleet.folder / "robot") as tool:
        assert tool.compact(max_bytes=600_000).trimmed_nodes == 0
        robot.replica.sync()
        done = tool.compact(max_bytes=600_000)
    assert done.excess_bytes == 0 < done.trimmed_nodes
    offline(fleet)
    assert state["n"] == 399
    robot.update({"n": 400})
    assert robot.get()["n"] == 400
    assert robot.verify() == 401 - done.trimmed_nodes


def test_a_write_on_a_trimmed_last_read_fetches_what_the_merge_needs(fleet):
    robot_with(fleet, 100)
    tablet = fleet.device("tablet").flow("f", keep_s=0)
    tablet.replica.sync()
    tablet.update({"pose": None})
    assert (list(tablet.get().conflicts), tablet.get()["steps"], nodes(tablet)) == ([("pose",)], 100, 1)


def test_a_base_that_is_forged_cut_short_or_altered_on_disk_is_refused(fleet):
    robot_with(fleet, 100)
    host = fleet.cloud.host
    sealed = serving.answer_base(host, BaseRequest("f", 0, 0, False, 0, [], [], [], []), 1 << 20).data
    assert read_base(host.signer.key, "f", sealed)[0].states
    for key, name, data in (
        (host.signer.key, "g", sealed),
        (host.signer.key, "f", sealed[:-1]),
        (bytes(32), "f", sealed),
    ):
        with pytest.raises(PeerError):
            read_base(key, name, data)
    tablet = joined(fleet)
    sql(fleet.folder / "tablet", "UPDATE bases SET data = substr(data, 2)")
    with pytest.raises(Corrupted, match="base of flow 'f' was altered"):
        tablet.verify()


def test_a_device_that_is_far_behind_skips_to_the_present_and_so_does_an_evicted_flow(fleet):
    robot, _ = robot_with(fleet, 100)
    tablet = joined(fleet).replica
    drive(robot, 1500)
    robot.replica.sync()
    assert tablet.sync().received < 1000
    assert tablet.compact(max_bytes=0, idle_s=0).evicted_flows == ("f",)
    assert same(tablet.flow("f"), robot)
    assert tablet.verify() == 0


def test_late_work_from_a_peer_is_held_back_until_the_aggregator_returns():
    with Simulation(["away", "tablet"], live=False) as sim:
        away = sim["away"].flow("f")
        ids = drive(away, 100)
        sim["away"].sync()
        sim["tablet"].follow("*", keep_s=0)
        sim["tablet"].sync()
        for name in sim.devices:
            sim[name].start_sync()
        sim.run(30)
        sim.partition(["away", "tablet"], ["cloud"])
        away.update({"mode": "land"})
        sim.run(30)
        assert sim["tablet"].flow("f").get()["mode"] == "land"
        away.update(ids[10], {"steps": Increment(1000)})
        sim.run(30)
        assert (sim["tablet"].status().held_back, sim["tablet"].flow("f").get()["steps"]) == (("f",), 100)
        sim.heal()
        sim.run(30)
        assert (sim["tablet"].status().held_back, sim["tablet"].flow("f").get()["steps"]) == ((), 1100)


def test_an_erasure_reaches_a_device_that_fetches_the_whole_history(fleet):
    robot = fleet.device("robot", may_erase=True).flow("f")
    rng = random.Random(1)
    for n in range(80):
        robot.update({"n": n, "big": rng.randbytes(20_000), "name": "Ada Lovelace" if n < 5 else None})
        if n == 10:
            robot.erase("Lovelace")
    robot.replica.sync()
    tablet = joined(fleet)
    assert [(node.id, node.erased) for node in tablet.history()] == [(one.id, one.erased) for one in robot.history()]
    assert (tablet.verify(), sql(fleet.folder / "tablet", "SELECT count(*) FROM staged")) == (81, 0)


@pytest.mark.parametrize("keep_s", [-1, math.nan, "1h", True])
def test_a_keep_s_that_is_no_duration_is_refused(keep_s):
    with Replica(":memory:") as replica, pytest.raises(InvalidValue, match="keep_s"):
        replica.flow("f", keep_s=keep_s)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEEDS))
def test_every_device_reads_what_the_whole_history_gives(fleet, seed, monkeypatch):
    rng = random.Random(seed)
    shrink_caches(monkeypatch)
    monkeypatch.setitem(vars(Environment.tuning), "base_slack", rng.choice([0, 3]))
    monkeypatch.setattr(cuts, "WINDOW_NODES", rng.choice([0, 4, 100]))
    mix = list(MIXES)[seed % len(MIXES)]
    paths = PATHS if mix in ("everything", "dicts", "counters", "sets") else PATHS[1:3]
    flows, seen, erases, based = [], [], seed % 4 == 3, 0
    for step in range(60):
        fleet.now[0] += 1
        if step % 18 == 0:
            flows.append(fleet.device(f"d{step}", may_erase=True).flow("f", keep_s=rng.choice([0, 0, 8])))
            flows[-1].replica.sync()
        flow, roll = rng.choice(flows), rng.random()
        offline(fleet)
        if step % 5 == 0:
            flow.internal.flow.forget()  # as after a restart
        present = flow.get() if rng.random() < 0.8 else flow.peek()
        based += bool(flow.internal.flow.base)
        seen.append((present.id, present.to_dict(), present.conflicts))
        offline(fleet, False)
        if roll < 0.05:
            with suppress(UnknownState):
                flow.rewind(rng.choice(seen)[0])
        elif roll < 0.1 and erases:
            flow.erase(path=rng.choice(paths))
        elif roll < 0.15:
            flows[flows.index(flow)] = flow.branch(rng.choice(["main", "b"]))
        else:
            path = rng.choice(paths)
            offline(fleet, step % 2)
            with suppress(InvalidValue):
                flow.update({path: CHANGES[rng.choice(MIXES[mix])](rng, value_at(present, path))})
            offline(fleet, False)
        if rng.random() < 0.5:
            flow.replica.sync()
        if rng.random() < 0.3:
            flow.replica.compact()
    for flow in flows * 2:
        flow.replica.sync()
    whole = fleet.cloud.flow("f")
    oracle = Oracle(whole)
    offline(fleet)
    for flow in flows:
        assert flow.branches() == whole.branches()
        for branch in whole.branches():
            state = flow.branch(branch).get()
            assert state.id == fleet.cloud.flow("f", branch).get().id
            assert_matches(oracle, state)
        flow.replica.verify()
    offline(fleet, False)
    for state_id, value, conflicts in seen if not erases else ():
        assert canonical(value) == canonical(whole.get(state_id).to_dict())
        assert canonical(conflicts) == canonical(whole.get(state_id).conflicts)
    for state_id, _, _ in rng.sample(seen, 4):
        assert_matches(oracle, flows[0].get(state_id))
    assert based
