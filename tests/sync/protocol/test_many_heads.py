"""Flows with more tips than a request can name. The limit is lowered, so that they are quick to make."""

import random
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from direct_network import DirectFleet

from flowstate.cloud import Aggregator
from flowstate.edge import Increment, Replica
from flowstate.simulations import Simulation
from flowstate.sync.environment import Environment, Tuning

FEW_TIPS = Tuning(max_tips=10)


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path, Environment(tuning=FEW_TIPS))) as fleet:
        yield fleet


def write_siblings(replica, count, seed=0):
    """Together they fill several messages, and every tenth needs chunks."""
    flow, rng = replica.flow("f"), random.Random(seed)
    for n in range(count):
        flow.update("root", {"n": Increment(1), (seed, n): rng.randbytes(8000 if n % 10 else 70_000).hex()})


def counts(*replicas):
    for replica in replicas:
        replica.sync(timeout=3000)
        replica.verify()
        assert not replica.status().unacknowledged
    return [replica.flow("f").get()["n"] for replica in replicas]


def test_everybody_receives_before_and_after_the_heads_are_merged(fleet):
    writer, follower, late = map(fleet.device, ("writer", "follower", "late"))
    follower.follow("f"), late.follow("f")
    write_siblings(writer, 50)
    assert counts(writer, follower) == [50, 50]
    write_siblings(follower, 1, seed=1)
    assert counts(follower, writer) == [51, 51]
    writer.flow("f").update({"n": Increment(1)})
    assert counts(writer, follower, late) == [52, 52, 52]
    assert len({replica.flow("f").get().id for replica in (writer, follower, late)}) == 1


def test_branches_that_nobody_merges_block_nothing(fleet):
    writer, follower = fleet.device("writer"), fleet.device("follower")
    flow = writer.flow("f")
    flow.update({"n": 0})
    follower.follow("f")
    for n in range(1, 4):
        for name in range(15):
            flow.branch(f"b{name}").update({"n": Increment(1)})
        counts(writer, follower)
        assert {follower.flow("f").branch(f"b{name}").get()["n"] for name in range(15)} == {n}


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("when", [4, 7, 10])
def test_nodes_that_arrive_in_the_middle_of_a_sweep_are_not_missed(fleet, when, merge):
    writer, follower = fleet.device("writer"), fleet.device("follower")
    follower.follow("f")
    write_siblings(writer, 40)
    writer.flow("f").update(writer.flow("f").history()[0].id, {"n": Increment(1)})
    counts(writer)
    start = len(fleet.requests)

    def interrupt(data):
        if len(fleet.requests) == start + when:
            write_siblings(writer, 1, seed=1)
            writer.flow("f").update(*(() if merge else ["root"]), {"n": Increment(1)})
            writer.sync(timeout=3000)
        return data

    fleet.on_reply = interrupt
    counts(follower)
    assert counts(follower) == [43]


@pytest.mark.parametrize("kept", [5, 25])
def test_a_restored_aggregator_gets_back_tips_that_were_not_named(fleet, kept):
    writer = fleet.device("writer")
    flow = writer.flow("f")
    for _ in range(kept):  # the newest, and so the ones that are named
        flow.update(flow.update("root", {"n": Increment(1)}), {"long": True})
    counts(writer)
    with closing(sqlite3.connect(fleet.cloud.database_path)) as database:
        database.execute("VACUUM INTO ?", [str(fleet.folder / "backup")])
    write_siblings(writer, 20)
    counts(writer)
    fleet.cloud.close()
    shutil.move(fleet.folder / "backup", fleet.cloud.database_path)
    fleet.cloud = Aggregator(fleet.folder / "cloud")
    assert counts(writer) == [fleet.cloud.flow("f").get()["n"]] == [kept + 20]


def test_a_simulated_fleet_converges_after_many_siblings():
    with Simulation(["writer", "follower", "late"], tuning=FEW_TIPS) as sim:
        sim.shape(loss=0.05, duplication=0.05)
        sim.cut("late")
        flows = [sim[name].flow("f") for name in sim.devices]
        for flow in flows[1:]:
            flow.update({"n": Increment(1)})
        for n in range(40):
            flows[0].update("root", {"n": Increment(1), ("b", n): sim.random.randbytes(9000)})
        sim.run(55)
        assert flows[1].get()["n"] == 41
        flows[0].update({"merged": True})
        sim.run(30)
        sim.heal()
        sim.check()
        assert [flow.get()["n"] for flow in flows] == [42] * 3


def test_a_sibling_costs_the_same_however_many_there_are(tmp_path):
    steps = []

    def connect(path):
        connection = Environment().connect(path)
        connection.set_progress_handler(lambda: steps.append(None), 10)
        return connection

    with Replica(tmp_path, durability="normal", environment=replace(Environment(), connect=connect)) as replica:
        flow, costs = replica.flow("f"), []
        parent = flow.update({"n": 0})
        for _ in range(4):
            steps.clear()
            for _ in range(150):
                flow.update(parent, {"n": Increment(1)})
            costs.append(len(steps))
        assert costs[-1] < 1.2 * costs[0]
        assert flow.get()["n"] == 600 and replica.verify() == 601
