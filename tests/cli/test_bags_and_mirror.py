"""The commands around the ROS 2 and Redis integrations, which have their own tests."""

import json
import subprocess
from pathlib import Path

from commands import attempt, refused, run, run_json
from redis_server import RedisServer
from ros_bags import drive, expected, recorded, write_bag, write_mcap
from servers import FLOWSTATE, free_port, wait_until

from flowstate.cloud import Aggregator
from flowstate.edge import Replica

DRIVE = list(drive(12))


def test_a_bag_is_imported_once_with_the_chosen_topics():
    bag = write_bag(Path("drive"), DRIVE)
    result = run_json("import", "robot", "drive", bag, "--exclude", "/lidar/*")
    assert result == {"flow": "drive", "topics": {"pose": 12}, "added": 12}
    assert run("import", "robot", "drive", bag, "--topic", "/pose") == "imported 0 messages of 1 topic into drive\n"
    with Replica("robot") as replica:
        assert recorded(replica.flow("drive")) == expected([one for one in DRIVE if one[0] == "/pose"])


def test_a_cut_off_bag_and_flags_for_another_kind_of_file_leave_no_flow():
    bag = write_mcap(Path("drive.mcap"), DRIVE)
    Path("run.json").write_text('[{"role": "user", "content": "hi"}]')
    assert "--run" in refused("import", "robot", "drive", bag, "--run", 1)
    assert "--topic" in refused("import", "robot", "drive", "run.json", "--topic", "/pose")
    bag.write_bytes(bag.read_bytes()[:-200])
    assert "drive.mcap" in refused("import", "robot", "drive", bag)
    assert run_json("flows", "robot") == []


def test_the_mirror_catches_up_then_follows_until_it_is_stopped(ids):
    def values(name):
        return json.loads(redis.client.hget("flowstate:flows", name))["values"]

    with RedisServer() as redis:
        assert "cloud confirm" in attempt("cloud", "mirror", "cloud", "--to", redis.url, "--once").err  # it is a copy
        run("cloud", "confirm", "cloud")
        assert run_json("cloud", "mirror", "cloud", "--to", redis.url, "--once")["flows"] == 2
        assert values("quiet") == {"x": 1}
        with subprocess.Popen([*FLOWSTATE, "cloud", "mirror", "cloud", "--to", redis.url]) as process:
            try:
                with Aggregator("cloud") as aggregator:
                    aggregator.flow("quiet").update({"x": 2})
                wait_until(lambda: values("quiet") == {"x": 2}, what="the mirror")
            finally:
                process.terminate()
        assert process.returncode == 0


def test_an_unreachable_redis_is_named_without_its_password(ids):
    address = f"127.0.0.1:{free_port()}"
    error = refused("cloud", "mirror", "cloud", "--to", f"redis://:tr0ub4dor@{address}", status=3)
    assert address in error and "tr0ub4dor" not in error
