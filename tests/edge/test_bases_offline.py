"""A device that has trimmed its history still reads, writes and erases without the network."""

import random
import shutil
from contextlib import nullcontext, suppress

import pytest
from long_flows import drive, joined, offline, robot_with, same, still_fleet
from oracle import Oracle
from random_changes import SEEDS

from flowstate.cloud import Aggregator
from flowstate.edge import DELETE, Add, Append, Discard, Evicted, FlowStateError, Increment, InvalidValue, Replica, Text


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
def test_a_handle_that_does_not_read_writes_on_above_the_base(fleet, way):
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
    state = tablet.get()
    assert (state["count"], {one.value for one in state.conflicts["mode",]}) == (1, {"hover", "land"})
    offline(fleet, False)
    for flow in tablet, robot:
        flow.replica.sync()
    assert same(tablet, robot)
    assert tablet.replica.verify()


def write(flow, way, delta):
    if way == "queue":
        with suppress(FlowStateError), flow.queue() as queue:
            outcome = queue.put(delta)
        return outcome.result()
    with flow.transaction() if way == "transaction" else nullcontext():
        return flow.update(delta)


def trim_and_go_offline(fleet, flow):
    offline(fleet, False)
    flow.replica.sync()
    flow.replica.compact()
    offline(fleet)


@pytest.mark.parametrize("way", ["update", "transaction", "queue"])
def test_a_sensor_writes_its_own_values_offline_and_never_replaces_an_unread_one(fleet, way):
    other = fleet.device("robot").flow("f", keep_s=0)
    sensor = other.replica.flow("f")
    first = sensor.update({"heat": 0, "mode": "idle", "alarm": 0})
    other.get()
    other.update({"mode": "stop", "alarm": DELETE})  # to contest a deletion, a merge needs the history since
    drive(other, 40)
    trim_and_go_offline(fleet, other)
    for heat in range(1, 4):
        with pytest.raises(Evicted, match=r"has not read .*mode.*`get\(\)` first"):
            write(sensor, way, {"heat": -1, "alarm": 1, "mode": "go"})
        assert heat > 1 or sensor.base == first
        write(sensor, way, {"heat": heat, "alarm": 1, "steps": Increment()})
        with pytest.raises(Evicted, match="has not read"):
            sensor.update({"mode": DELETE})
        state = other.get()
        assert (state["heat"], state["mode"], state["steps"], state.conflicts) == (heat, "stop", 41 * heat, {})
        other.update({"alarm": DELETE})
        drive(other, 40)
        trim_and_go_offline(fleet, other)
        assert other.replica.status().nodes < 10
    with pytest.raises(Evicted, match="has not read"):
        sensor.rewind(sensor.base)
    sensor.get()
    write(sensor, way, {"mode": "go"})
    assert (other.get()["mode"], other.get().conflicts) == ("go", {})


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_write_replaces_a_record_that_its_handle_had_not_read(fleet, seed):
    rng, other = random.Random(seed), fleet.device("robot").flow("f", keep_s=0)
    sensor, read, written = other.replica.flow("f"), [], []

    def change():
        n = rng.randrange(3)
        values = n, None, DELETE, {"x": n}, {}, {n}, Text(f"line {n}"), Increment(), Append(n), Add(n), Discard(n)
        return {rng.choice(["a", "b", "c", ("a", "x"), ("a", "y"), ("b", "x", "z")]): rng.choice(values)}

    for _ in range(5):
        other.get()
        for _ in range(6):
            with suppress(InvalidValue):
                other.update(change())
        trim_and_go_offline(fleet, other)
        for _ in range(8):
            if rng.random() < 0.04:
                read += sensor.get().id.split("+")
            with suppress(InvalidValue, Evicted):
                node = write(sensor, rng.choice(["update", "transaction", "queue"]), change())
                written.append((bytes.fromhex(node), list(map(bytes.fromhex, read))))
        sensor.update({"beats": Increment()})
    offline(fleet, False)
    other.replica.sync()
    assert written and same(other, fleet.cloud.flow("f"))
    oracle, own = Oracle(fleet.cloud.flow("f")), {node for node, _ in written}
    for node, heads in written:
        oracle.state("+".join(parent.hex() for parent in oracle.headers[node].parents) or "root")
        unread = {op for op in oracle.live if op.node not in own | oracle.closure(heads)}
        oracle.state(node.hex())
        again = {(op.kind, op.path, op.data) for op in oracle.live if op.kind.name == "ADD"}
        marks = {op.path for op in oracle.live if op.kind.name in ("DICT", "KEEP")}
        lost = {op for op in unread - set(oracle.live) if (op.kind, op.path, op.data) not in again}
        assert not [op for op in lost if not (op.kind.name in ("DICT", "KEEP") and op.path in marks)]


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


def test_a_device_that_has_trimmed_what_a_backup_lacks_gets_going_as_its_error_says(fleet, tmp_path):
    robot, other = fleet.device("robot").flow("f", keep_s=0), fleet.device("other").flow("f")
    for count, source, target in (10, "cloud", "backup"), (100, "backup", "restored"):
        drive(robot, count)
        robot.replica.sync()
        robot.replica.compact()
        fleet.cloud.close()
        shutil.copytree(tmp_path / source, tmp_path / target)
        fleet.cloud = Aggregator(tmp_path / ("cloud" if source == "cloud" else target))
    other.update({"theirs": 1})
    with suppress(FlowStateError):  # a restored aggregator takes work in before it hands any out
        other.replica.sync()
    drive(robot, 5)
    with pytest.raises(Evicted, match="copy the present to a new flow and `flowstate drop --discard`"):
        robot.replica.sync()
    robot.replica.flow("g").update(robot.get().to_dict())
    robot.replica.drop("f", discard=True)
    again = robot.replica.flow("f")
    again.replica.sync()
    assert (fleet.cloud.flow("g").get()["steps"], again.get()["steps"], again.get()["theirs"]) == (115, 10, 1)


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
