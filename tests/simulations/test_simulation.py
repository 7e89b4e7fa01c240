import math
import threading
from functools import partial
from pathlib import Path

import numpy
import pytest

from flowstate.edge import DELETE, Add, Append, Atomic, Increment, NetworkError, StorageError, Text, UsageError
from flowstate.simulations import Crashed, Simulation
from flowstate.simulations.world.traces import read_trace


@pytest.fixture
def sim():
    with Simulation(devices=["a", "b"], seed=1) as sim:
        sim["a"].flow("f"), sim["b"].flow("f")
        yield sim


def values(sim, name):
    return sim[name].flow("f").get().to_dict()


def test_a_partition_keeps_writes_apart_until_it_heals(sim):
    sim.partition(["a"], ["b", "cloud"])
    sim["a"].flow("f").update({"k": 1, "n": Increment(2)})
    sim["b"].flow("f").update({"k": 2, "n": Increment(3)})
    sim.settle()
    assert (values(sim, "a")["n"], values(sim, "b")["n"], values(sim, "cloud")["n"]) == (2, 3, 3)
    sim.heal()
    sim.settle()
    state = sim["a"].flow("f").get()
    assert state["n"] == 5
    assert state.id == sim["b"].flow("f").get().id
    assert {(one.author, one.value) for one in state.conflicts["k",]} == {("a", 1), ("b", 2)}


@pytest.mark.parametrize(("direction", "arrives"), [("up", False), ("down", True)])
def test_a_one_way_cut_loses_only_that_direction(sim, direction, arrives):
    sim.settle()
    sim.cut("a", direction=direction)
    sim["a"].flow("f").update({"k": 1})
    sim.run(30)
    assert (values(sim, "b") == {"k": 1}) == arrives
    assert sim["a"].status().unacknowledged == {"f": 1}
    sim.check()


def test_one_shot_sync_runs_and_times_out_in_virtual_time():
    with Simulation(["a", "b"], live=False) as sim:
        sim["a"].flow("f").update({"k": 1})
        sim.run(100)
        assert sim.cloud.flows() == []
        sim.cut("a")
        with pytest.raises(NetworkError):
            sim["a"].sync(timeout=600)
        assert sim.now == pytest.approx(700)
        sim.heal()
        assert sim["a"].sync().sent == 1


def test_a_late_device_joins_and_reads_everything(sim):
    sim["a"].flow("f").update({"k": 1})
    sim.add_device("c").follow("*")
    sim.settle()
    assert values(sim, "c") == {"k": 1}


def test_agents_run_side_by_side_and_restart_after_a_crash(sim):
    starts = []

    def count_to_ten(replica):
        starts.append(sim.now)
        flow = replica.flow("f")
        while flow.get().get("a", 0) < 10:
            flow.update({"a": Increment(1)})
            sim.run(1)

    def log(replica):
        for _ in range(3):
            yield 2
            replica.flow("f").update({"log": Append(sim.now)})

    sim.spawn("a", count_to_ten)
    sim.spawn("b", log)
    sim.at(4.5, lambda: sim.crash("a", down_s=20))
    sim.run(60)
    assert starts == [0, 24.5]
    assert values(sim, "cloud") == {"a": 10, "log": [2, 4, 6]}


def test_an_agents_error_reaches_the_test(sim):
    sim.spawn("a", lambda replica: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sim.run(1)


def test_closing_leaves_no_thread_and_no_folder():
    with Simulation(["a"]) as sim:
        sim.spawn("a", lambda replica: sim.run(1000))
        sim.run(1)
        folder = sim.folder("a")
        (agent,) = [thread for thread in threading.enumerate() if thread.name == "flowstate-agent"]
    agent.join(10)
    assert not agent.is_alive()
    assert not folder.parent.exists()
    with pytest.raises(UsageError, match="closed"):
        sim.run(1)


@pytest.mark.parametrize(("boundary", "kept"), [(0, {}), (1, {"k": 1})])
def test_a_crash_keeps_a_write_only_after_its_commit(sim, boundary, kept):
    flow = sim["a"].flow("f")
    sim.crash("a", boundary=boundary)
    with pytest.raises(Crashed):
        flow.update({"k": 1})
    assert not sim.is_up("a")
    sim.settle()
    assert values(sim, "a") == values(sim, "b") == kept
    sim.check()


def test_a_full_disk_refuses_a_write_whole_and_recovers(sim):
    flow = sim["a"].flow("f")
    sim.fill_disk("a")
    with pytest.raises(StorageError, match="is full"):
        flow.update({"k": 1})
    sim.free_disk("a")
    flow.update({"j": 2})
    sim.check()
    assert values(sim, "b") == {"j": 2}


def test_a_cascade_cuts_in_order_and_heals_in_another():
    with Simulation([f"d{n}" for n in range(5)]) as sim:
        sim.cascade(gap_s=1, for_s=10)
        sim.run(30)
        cuts = [next(span for span in one["timeline"] if span[2] == "cut off") for one in sim.report().machines[1:]]
    assert [span[0] for span in cuts] == [0, 1, 2, 3, 4]
    heals = [span[1] for span in cuts]
    assert heals != sorted(heals) == [14, 15, 16, 17, 18]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda sim: sim["c"], "no machine 'c'"),
        (lambda sim: sim.partition("a", "b"), "list of names"),
        (lambda sim: sim.partition(["a"], ["a", "cloud"]), "two groups"),
        (lambda sim: sim.cut("cloud"), "not to the aggregator"),
        (lambda sim: sim.cut("a", direction="left"), "both, up or down"),
        (lambda sim: sim.shape(loss=30), "between 0 and 1"),
        (lambda sim: sim.shape(delay=1), "did you mean 'delay_s'"),
        (lambda sim: sim.run(float("nan")), "number of seconds"),
        (lambda sim: sim.restore("a", sim.backup("b")), "backup of b"),
        (lambda sim: sim.clone("a", "b"), "two devices"),
        (lambda sim: Simulation(["cloud"]), "cannot name a device"),
    ],
)
def test_a_mistake_is_a_usage_error_that_names_it(sim, mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake(sim)


def test_a_quiet_night_costs_a_heartbeat_a_minute():
    with Simulation(["a"]) as sim:
        sim["a"].flow("f").update({"k": 1})
        sim.run(8 * 3600)
        assert 0 < sim.bytes_sent("a") < 500 * 500
        sim.check()


def test_a_hundred_devices_converge_after_an_hours_partition():
    def write(name, squad):
        sim[name].flow(squad).update({"n": Increment(1), name: True})

    squads = {f"d{n}": f"squad {n % 20}" for n in range(100)}
    with Simulation(squads) as sim:
        sim.partition(*([name] for name in sim.devices))
        for n, (name, squad) in enumerate(squads.items()):
            sim.at(n * 34, partial(write, name, squad))
        sim.run(3600)
        assert sim.cloud.flows() == []
        sim.check()
        states = [sim[name].flow(squad).get() for name, squad in squads.items()]
        assert {(state["n"], len(state)) for state in states} == {(5, 6)}


def test_honest_use_of_every_kind_of_value_breaks_no_invariant(sim):
    sim.partition(["a"], ["b"])
    one = {"box": Atomic({"k": 1}), "huge": 10**5000, "far": Increment(1e308), "nan": math.nan, "s": {1, 2}, "d": {}}
    sim["a"].flow("f").update({**one, "pose": numpy.arange(3.0), "log": [0], "big": bytes(50_000), 7: Text("é")})
    other = {("box", "k"): 2, "huge": 1, "far": Increment(1e308), "nan": -0.0, "s": Add(3), "d": 5}
    sim["b"].flow("f").update({**other, "pose": numpy.arange(3), "log": Append(1), "big": DELETE, 7: Text("x")})
    assert not sim.report().passed
    sim.check()
    report = sim.report()
    assert report.passed
    assert {"box", "huge", "nan", "d", "pose", "7"} <= {conflict["path"] for conflict in report.conflicts}


def test_what_a_device_may_not_share_stays_on_it_and_is_not_called_lost(sim):
    sim.add_device("loner", join=False).flow("f").update({"k": 1})
    guest = sim.add_device("guest", join=False)
    guest.flow("f").update({"k": 2})
    guest.join(sim.cloud.invite(allow=["public/*"]), name="guest")
    guest.flow("public/x").update({"k": 3})
    sim.check()
    assert sim.cloud.flows() == ["public/x"]


DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the shared data")
def test_a_real_flight_crosses_a_real_3g_trace_and_its_29_minute_outage():
    lines = (DATA / "robot" / "euroc_MH_01_vio_stereo.tum.txt").read_text().splitlines()
    poses = [[float(number) for number in line.split()] for line in lines if not line.startswith("#")]
    trace = read_trace(DATA / "links" / "3g_2011-04-21.csv")
    outages, time_s = [], 0
    while time_s < trace.length_s:
        out, until_s = trace.change(time_s + 1e-6)
        outages += [(until_s - time_s, time_s)] * out
        time_s = until_s
    length_s, start_s = max(outages)
    assert length_s == pytest.approx(29 * 60, abs=5)

    def fly(replica):
        flow = replica.flow("flight")
        for pose in poses:
            flow.update({"poses": Append(pose)})
            yield 0.05

    with Simulation(["drone"]) as sim:
        sim.replay("drone", trace, start_s=start_s - 60)
        sim.spawn("drone", fly)
        sim.run(length_s)
        assert 0 < len(sim.cloud.flow("flight").get()["poses"]) < len(poses) / 2
        sim.run(600)
        assert sim.cloud.flow("flight").get()["poses"] == poses
        sim.check()
