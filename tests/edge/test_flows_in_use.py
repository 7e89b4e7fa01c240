"""Eviction goes on beside other processes, and leaves the present state of what a program uses."""

import random
import subprocess
import sys
from contextlib import closing

import pytest
from commands import attempt
from direct_network import DirectFleet
from servers import wait_until

from flowstate.edge import Append, Evicted, Replica
from flowstate.sync.environment import Environment

HOLDER = """
import sys
from flowstate.edge import Replica
replica = Replica(sys.argv[1])
flow = replica.flow("held")
print(flush=True)
input()
"""


@pytest.fixture
def fleet(tmp_path):
    now = [1.8e9]
    with closing(DirectFleet(tmp_path, Environment(clock=lambda: now[0]))) as fleet:
        fleet.now = now
        yield fleet


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def go_offline(fleet):
    fleet.on_request = lambda data: b""


def test_only_a_flow_that_another_process_has_open_is_kept_and_only_while_it_lives(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        robot, folder = fleet.device("robot"), str(tmp_path / "robot")
        for name in "held", "idle":
            robot.flow(name).update({"map": noise(name, 100_000)})
        robot.sync()
        robot.flow("unsent").update({"k": 1})
        with subprocess.Popen([sys.executable, "-c", HOLDER, folder], stdin=-1, stdout=-1) as holder:
            holder.stdout.readline()
            done = robot.compact(max_bytes=0, idle_s=0)
            said = attempt("compact", folder, "--max-bytes", "0").err
            holder.kill()
        assert (done.evicted_flows, done.open_flows, done.unacknowledged_flows) == (("idle",), ("held",), ("unsent",))
        assert "Unacknowledged: unsent; sync first. Open in a program: held;" in said
        assert "Used or changed lately: held; lower --idle" in attempt("compact", folder, "--max-bytes", "0").err
        go_offline(fleet)
        assert robot.flow("held").get()["map"] == noise("held", 100_000)
        assert robot.compact(max_bytes=0, idle_s=0).evicted_flows == ("held",)


def test_closing_one_replica_frees_its_flows_and_no_others(fleet):
    robot = fleet.device("robot")
    for name in "ab":
        robot.flow(name).update({"k": 1})
    robot.sync()
    with Replica(fleet.folder / "robot") as other:
        handles = other.flow("a"), other.flow("b"), robot.flow("b")
        assert robot.compact(max_bytes=0, idle_s=0).open_flows == ("a", "b")
    assert robot.compact(max_bytes=0, idle_s=0).evicted_flows == ("a",)
    assert handles[2].get()["k"] == 1


def test_a_quota_holds_beside_another_replica_and_keeps_what_is_used(fleet):
    service = fleet.device("robot")
    service.flow("config").update({"speed": 2})
    for name in ["plan", *(f"task/{n}" for n in range(20))]:
        for n in range(10):
            service.flow(name).update({"note": noise(f"{name} {n}", 10_000)})
    service.flow("plan").update({"map": noise(0, 70_000)})
    service.sync()
    fleet.now[0] += 2 * 3600
    service.flow("plan").get()
    go_offline(fleet)
    robot = fleet.device("robot", join=False, options={"quota_bytes": 600_000})
    wait_until(lambda: sum(path.stat().st_size for path in (fleet.folder / "robot").glob("flowstate.*")) < 600_000)
    assert (robot.flow("config").get()["speed"], robot.flow("plan").get()["map"]) == (2, noise(0, 70_000))
    with pytest.raises(Evicted):
        robot.flow("task/0")


def test_the_present_tensors_of_a_flow_stay_until_it_has_been_unused_for_long(fleet):
    robot = fleet.device("robot")
    for n in range(3):
        robot.flow("f").update({"map": noise(n, 70_000), "scans": Append(noise(10 + n, 70_000))})
    robot.sync()
    fleet.now[0] += 2 * 3600
    flow = robot.flow("f")
    fleet.now[0] += 2 * 3600
    del flow  # it was in use until now
    done = robot.compact(max_bytes=0)
    assert (done.evicted_chunks, done.recent_flows) == (4, ("f",))
    go_offline(fleet)
    state = robot.flow("f").get()
    assert (state["map"], state.view("scans")[-1]) == (noise(2, 70_000), noise(12, 70_000))
    del state
    fleet.now[0] += 2 * 3600
    assert robot.compact(max_bytes=0).evicted_flows == ("f",)
