"""A device unfollows patterns and drops flows."""

import asyncio
import json
import os
import sqlite3
from contextlib import closing

import numpy
import pytest
from direct_network import DirectFleet

from flowstate.cli import main
from flowstate.edge import AsyncReplica, Replica, UnknownFlow, UsageError
from flowstate.proto.messages import MessageKind


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def folder_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def write(replica, name, **delta):
    replica.flow(name).update(delta)
    replica.sync()


def test_a_dropped_flow_leaves_no_row_and_gives_its_disk_back(fleet):
    robot = fleet.device("robot")
    write(robot, "kept", n=1)
    flow = robot.flow("mission-17")
    for n in range(40):
        flow.update({"n": n, "text": os.urandom(10_000).hex()})
    flow.update({"map": numpy.random.default_rng(1).random(100_000)})
    robot.sync()
    robot.compact()
    number, before = flow.internal.flow.number, len(folder_bytes(fleet.folder / "robot"))
    robot.drop("mission-17")
    assert robot.flows() == ["kept"] and robot.verify() == 1
    assert len(folder_bytes(fleet.folder / "robot")) < before - 1_000_000
    with closing(sqlite3.connect(fleet.folder / "robot" / "flowstate.db")) as database:
        sql = "SELECT one.name FROM sqlite_master AS one, pragma_table_info(one.name) AS own WHERE own.name = 'flow'"
        for (table,) in database.execute(sql).fetchall():
            assert not database.execute(f"SELECT 1 FROM {table} WHERE flow = ?", [number]).fetchall(), table
    assert robot.sync().received == 0 and robot.flows() == ["kept"]
    again = robot.flow("mission-17")
    robot.sync()
    assert again.get()["n"] == 39


def test_unacknowledged_work_is_dropped_only_when_it_is_given_up(fleet):
    robot = fleet.device("robot")
    write(robot, "mission", n=1)
    robot.flow("mission").update({"n": 2})
    with pytest.raises(UsageError, match="not acknowledged: sync first"):
        robot.drop("mission")
    assert robot.flow("mission").get()["n"] == 2
    robot.drop("mission", discard=True)
    robot.sync()
    assert fleet.cloud.flow("mission").get()["n"] == 1
    with pytest.raises(UnknownFlow):
        robot.drop("mission")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_handles_and_states_say_that_their_flow_was_dropped(fleet, elsewhere):
    robot = fleet.device("robot")
    write(robot, "mission", n=1)
    flow = robot.flow("mission")
    state = flow.get()
    dropper = fleet.device("robot", join=False) if elsewhere else robot
    dropper.drop("mission")
    dropper.flow("mission").update({"n": "another"})
    for use in flow.get, lambda: flow.update({"n": 2}), lambda: state["n"], lambda: list(flow.history()):
        with pytest.raises(UnknownFlow, match="'mission' was dropped"):
            use()
    assert robot.flow("mission").get()["n"] == "another" and robot.verify() == 1


@pytest.mark.parametrize("evicted", [False, True])
def test_a_pattern_does_not_bring_a_dropped_flow_back(fleet, evicted):
    robot, tablet = fleet.device("robot"), fleet.device("tablet")
    tablet.follow("missions/*")
    write(robot, "missions/1", n=1)
    tablet.sync()
    assert not evicted or tablet.compact(1, idle_s=0).evicted_flows
    tablet.drop("missions/1")
    write(robot, "missions/1", n=2)
    write(robot, "missions/2", n=1)
    tablet.follow("missions/*")
    tablet.sync()
    assert tablet.flows() == ["missions/2"]
    fleet.requests.clear(), fleet.replies.clear()
    tablet.sync()
    assert not fleet.request_ids(MessageKind.EXCHANGE)
    assert not any(b"missions/1" in reply for reply in fleet.replies)
    flow = tablet.flow("missions/1")
    tablet.sync()
    assert flow.get()["n"] == 2


def test_after_unfollow_no_new_flow_arrives_and_the_old_ones_stay_current(fleet):
    robot, tablet = fleet.device("robot"), fleet.device("tablet")
    tablet.follow("a/*", "b/*")
    write(robot, "a/1", n=1)
    tablet.sync()
    with pytest.raises(UsageError, match=r"follows no pattern 'c/\*'"):
        tablet.unfollow("b/*", "c/*")
    tablet.unfollow("a/*")
    for name in "a/1", "a/2", "b/1":
        write(robot, name, n=2)
    tablet.sync()
    assert tablet.flows() == ["a/1", "b/1"] and tablet.flow("a/1", create=False).get()["n"] == 2
    tablet.follow("a/*")
    tablet.sync()
    assert tablet.flows() == ["a/1", "a/2", "b/1"]


@pytest.mark.parametrize("after_replies", range(1, 8))
def test_another_process_drops_a_flow_in_the_middle_of_a_sync(fleet, after_replies):
    robot, tablet = fleet.device("robot"), fleet.device("tablet")
    other = fleet.device("tablet", join=False)
    tablet.follow("m/*")
    write(robot, "m/1", n=1)
    tablet.sync()
    write(robot, "m/1", text=os.urandom(30_000).hex(), map=numpy.random.default_rng(1).random(60_000))
    write(robot, "m/2", n=1)
    fleet.replies.clear()

    def drop(data):
        if len(fleet.replies) == after_replies:
            other.drop("m/1", discard=True)
        return data

    fleet.on_reply = drop
    tablet.sync()
    assert len(fleet.replies) >= after_replies
    tablet.sync()
    assert tablet.flows() == ["m/2"] and tablet.verify() == 1 and tablet.status().awaited_chunks == 0


def test_the_commands_and_the_async_twins(fleet, capsys):
    robot, folder = fleet.device("robot"), fleet.folder / "robot"
    robot.follow("a/*", "b/*")
    write(robot, "a/1", n=1)
    write(robot, "b/1", n=1)
    assert main(["unfollow", str(folder), "a/*"]) == 0
    capsys.readouterr()
    assert main(["drop", str(folder), "a/1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dropped"] == "a/1"

    async def leave():
        async with AsyncReplica(folder) as replica:
            await replica.unfollow("b/*")
            await replica.drop("b/1")

    asyncio.run(leave())
    robot.sync()
    with Replica(folder) as reopened:
        assert reopened.flows() == []
