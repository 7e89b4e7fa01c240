"""A device that has trimmed its history still reads, writes and erases without the network."""

from contextlib import nullcontext, suppress

import pytest
from long_flows import drive, joined, offline, robot_with, same, still_fleet

from flowstate.cloud import Aggregator
from flowstate.edge import DELETE, Evicted, FlowStateError, Increment, Replica, Text


@pytest.fixture
def fleet(tmp_path):
    with still_fleet(tmp_path) as fleet:
        yield fleet


def test_a_large_present_that_merged_a_little_at_a_time_reads_after_a_restart(fleet):
    sensor, controller = fleet.device("sensor").flow("f"), fleet.device("controller").flow("f", keep_s=0)

    def exchange():
        sensor.replica.sync()
        controller.replica.sync()

    sensor.update({"map": {str(n): "x" * 40 for n in range(900)}})
    for count in 100, 300:
        last = drive(sensor, 40)[-1]
        exchange()
        controller.get()
        with controller.transaction():
            for n in range(count):
                controller.update({"command": n}, checkpoint=False)
    exchange()
    assert controller.replica.compact().trimmed_nodes
    for n in range(4):
        before, last = last, drive(sensor, 3)[-1]
        if n == 2:
            sensor.update(before, {"fork": 1})  # merged at once, this has no backlog
        exchange()
        controller.update({"command": n})
    exchange()
    exchange()
    assert controller.revision == 0

    controller.replica.close()
    offline(fleet)
    assert same(fleet.device("controller", join=False).flow("f"), sensor)


def test_erasing_takes_what_is_held_and_refuses_what_lies_in_the_base(fleet):
    robot = fleet.device("robot").flow("f", keep_s=0)
    robot.update({"old": "4111-secret", "note": Text("call\n")})
    drive(robot, 100)
    robot.update({"n": 1}, meta={"by": "Ada Lovelace"})
    robot.replica.sync()
    robot.replica.compact()
    offline(fleet)
    robot.update({"new": "5500-secret"})
    erasure = robot.erase("5500-secret")
    assert ([one.path for one in erasure.records], erasure.unsearched) == ([("new",)], 1)
    assert not any(b"5500-secret" in path.read_bytes() for path in (fleet.folder / "robot").iterdir())
    for text in "4111-secret", "Lovelace":
        with pytest.raises(Evicted, match="lies in the trimmed history"):
            robot.erase(text)
    offline(fleet, False)
    robot.replica.sync()
    assert "new" not in robot.get()
    assert same(robot, fleet.cloud.flow("f"))


def go_on_without(fleet, robot):
    """Changes that no backlog can stand for."""
    robot.get()
    robot.update({"mode": DELETE, "plan": Text("fly south\nland\n")})
    drive(robot, 1200)
    robot.replica.sync()


def started(fleet):
    robot, ids = robot_with(fleet, 100)
    robot.update({"mode": "idle", "plan": Text("fly north\nland\n")})
    robot.update(ids[-1], {"side": 1})
    robot.replica.sync()
    return robot, joined(fleet)


@pytest.mark.parametrize("trimmer", ["itself", "another replica"])
def test_what_a_handle_has_not_read_stays_until_it_reads_or_goes(fleet, trimmer):
    robot, tablet = started(fleet)
    tablet.get()
    go_on_without(fleet, robot)
    tablet.replica.sync()  # far behind, and so offered a base
    with Replica(fleet.folder / "tablet") as other:
        tool = tablet.replica if trimmer == "itself" else other
        tool.compact(max_bytes=0)
        offline(fleet)
        tablet.update({"mode": "land", "steps": 0, "plan": Text("fly north\nland softly\n")})
        state = tablet.peek()
        assert (state["steps"], state["plan"], list(state.conflicts)) == (1200, "fly south\nland softly\n", [("mode",)])
        offline(fleet, False)
        (replica := tablet.replica).sync()
        assert tool.compact().trimmed_nodes == 0
        if trimmer == "itself":
            tablet.get()
        else:
            del tablet, state
        assert tool.compact().trimmed_nodes > 900
    replica.close()
    assert not list((fleet.folder / "tablet").glob("*pins*"))


def test_a_handle_that_has_stopped_reading_does_not_hold_up_trimming(fleet):
    robot, tablet = started(fleet)
    tablet.get()
    robot.get()
    drive(robot, 600)
    for count, goes in (60, False), (4, True):
        for n in range(count):
            tablet.update({"beat": n})
        for flow in robot, tablet:
            flow.replica.sync()
        assert (tablet.replica.compact().trimmed_nodes > 300) == goes


def test_the_pins_of_a_process_that_died_count_for_nothing(fleet):
    robot, tablet = started(fleet)
    tablet.get()
    (pins,) = (fleet.folder / "tablet").glob("*pins*")
    left = pins.read_bytes()
    go_on_without(fleet, robot)
    tablet.replica.sync()
    tablet.replica.close()
    pins.write_bytes(left)
    assert fleet.device("tablet", join=False).compact().trimmed_nodes > 900
    assert not pins.exists()


@pytest.mark.parametrize("way", ["update", "transaction", "queue"])
def test_a_handle_that_does_not_read_writes_on_above_the_base(fleet, way, caplog):
    robot, tablet = started(fleet)
    go_on_without(fleet, robot)
    tablet.replica.sync()
    tablet.replica.compact()
    robot.update({"mode": "hover"})
    for flow in robot, tablet:
        flow.replica.sync()
    offline(fleet)
    delta = {"mode": "land", "count": Increment()}
    if way == "queue":
        with tablet.queue() as queue:
            queue.put(delta)
    else:
        with tablet.transaction() if way == "transaction" else nullcontext():
            tablet.update(delta)
    assert "now builds on its trimmed history" in caplog.text
    state = tablet.get()
    assert (state["count"], {one.value for one in state.conflicts["mode",]}) == (1, {"hover", "land"})
    offline(fleet, False)
    for flow in tablet, robot:
        flow.replica.sync()
    assert same(tablet, robot)
    assert tablet.replica.verify()


def test_a_write_that_needs_trimmed_history_leaves_nothing_in_a_transaction_that_goes_on(fleet):
    robot = fleet.device("robot").flow("f", keep_s=0)
    ids = drive(robot, 100)
    idle = robot.replica.flow("f")
    drive(robot, 100)
    robot.replica.sync()
    robot.replica.compact()
    offline(fleet)
    with robot.transaction():
        robot.update({"before": 1})
        with pytest.raises(Evicted):
            idle.update(ids[-1], {"steps": 0})
        robot.update({"after": 1})
    assert (robot.get()["steps"], robot.verify()) == (200, 2)


def test_a_device_keeps_its_nodes_when_the_aggregator_has_lost_them(fleet, tmp_path):
    robot = fleet.device("robot").flow("f", keep_s=0)
    drive(robot, 100)
    robot.replica.sync()
    robot.replica.compact()
    kept = drive(robot, 5)
    robot.replica.sync()
    fleet.cloud.close()
    for path in (tmp_path / "cloud").glob("flowstate.db*"):
        path.unlink()
    fleet.cloud = Aggregator(tmp_path / "cloud")
    other = fleet.device("other").flow("f")
    drive(other, 600)
    for flow in other, robot, robot:
        with suppress(FlowStateError):
            flow.replica.sync()
        with suppress(Evicted):
            flow.history()
    assert [robot.get(one)["steps"] for one in kept] == [101, 102, 103, 104, 105]
