"""A device that has trimmed its history still reads, writes and erases without the network."""

import pytest
from long_flows import drive, offline, same, still_fleet

from flowstate.edge import Evicted, Text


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
