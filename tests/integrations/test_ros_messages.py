"""Messages as values, and the recorder. `rclpy` is not installed, so its node and one of its classes are stand-ins."""

import array
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from ros_bags import POSE, STORE, cdr, drive, exactly, expected, pose, recorded
from servers import wait_until

from flowstate.edge import Atomic, InvalidValue, Replica, UsageError
from flowstate.integrations.ros import Recorder, to_message, to_value


def random_field(rng, form, detail):
    if form.name == "NAME":
        fields = STORE.fielddefs[detail][1]
        return {name: random_field(rng, *kind) for name, kind in fields if not name.startswith("structure_needs")}
    if form.name != "BASE":
        count = detail[1] if form.name == "ARRAY" else rng.randint(0, detail[1] or 2)
        items = [random_field(rng, *detail[0]) for _ in range(count)]
        base = detail[0][1][0]
        is_numeric = detail[0][0].name == "BASE" and base != "string"
        return np.array(items, "u1" if base in ("byte", "char") else base) if is_numeric else items
    match detail[0]:
        case "string":
            return rng.choice(["", "é😀"])
        case "bool":
            return rng.random() < 0.5
        case "float32" | "float64":
            return rng.choice([0.5, -0.0, float("inf"), float("nan")])
    limits = np.iinfo("u1" if detail[0] in ("byte", "char") else detail[0])
    return rng.choice([limits.min, limits.max, 1])


def test_every_standard_message_comes_back_from_its_bytes_and_from_a_flow(replica):
    rng, flow = random.Random(1), replica.flow("all")
    assert len(STORE.types) > 140
    for name in STORE.types:
        value = random_field(rng, SimpleNamespace(name="NAME"), name)
        data = cdr(name, value)
        assert exactly(to_value(STORE.deserialize_cdr(data, name), STORE)) == exactly(value), name
        flow.update({"message": Atomic(value)}, checkpoint=False)
        assert cdr(name, flow.get()["message"]) == data, name


class Sample(SimpleNamespace):
    """It describes itself, and holds its fields, as a class that ROS generates does."""

    @classmethod
    def get_fields_and_field_types(cls):
        return {
            "level": "octet",
            "raw": "sequence<octet>",
            "flags": "boolean[2]",
            "ranges": "sequence<float, 3>",
            "ids": "sequence<uint64>",
            "covariance": "double[2]",
            "names": "sequence<string<5>, 2>",
        }


def test_the_forms_of_rclpy_become_numpy_and_come_back():
    message = Sample(level=b"\xff", raw=[b"\0", b"\x80"], flags=[True, False], ranges=array.array("f", [1.5]))
    vars(message).update(ids=array.array("Q", [2**64 - 1]), covariance=np.array([1.0, 2.0]), names=["a"])
    value = {"level": 255, "raw": np.array([0, 128], "u1"), "flags": np.array([True, False])}
    value |= {"ranges": np.array([1.5], "f4"), "ids": np.array([2**64 - 1], "u8"), "covariance": np.array([1.0, 2.0])}
    value |= {"names": ["a"]}
    assert repr(to_message(value, Sample)) == repr(message)
    copy = to_value(message)
    message.ranges[0] = message.covariance[0] = 0
    assert exactly(copy) == exactly(value)
    for wrong, cause in [
        ({"level": 256}, "level does not fit the type uint8"),
        ({"level": 1.5}, "level does not fit"),
        ({"level": "1"}, "level does not fit"),
        ({"raw": np.array([-1])}, "raw does not fit"),
        ({"flags": [2, 0]}, "flags does not fit"),
        ({"ranges": [1e300]}, "ranges does not fit"),
        ({"ranges": np.zeros((1, 1))}, "one dimension"),
        ({"ranges": [0] * 4}, "4 items, and takes at most 3"),
        ({"covariance": [1]}, "1 items, and takes 2"),
        ({"names": [1]}, "names must be text"),
        ({"name": 1}, "unknown field 'name'"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            to_message(value | wrong, Sample)


def test_a_missing_field_is_named_and_never_made_up():
    value = pose(1, [0.0] * 7)
    del value["pose"]["position"]["z"]
    with pytest.raises(InvalidValue, match=r"pose\.position lacks the field 'z'"):
        to_message(value, POSE, STORE)
    with pytest.raises(InvalidValue, match="needs its typestore"):
        to_value(to_message(pose(1, [0.0] * 7), POSE, STORE))


class Node:
    def __init__(self):
        self.callbacks, self.nanoseconds = {}, 0

    def resolve_topic_name(self, topic):
        return topic if topic.startswith("/") else f"/lidar/{topic}"

    def create_subscription(self, kind, topic, callback, qos):
        self.callbacks[self.resolve_topic_name(topic)] = callback
        return self.resolve_topic_name(topic)

    def destroy_subscription(self, subscription):
        del self.callbacks[subscription]

    def get_clock(self):
        return SimpleNamespace(now=lambda: self)


def test_the_recorder_writes_each_message_of_its_topics_in_order(replica):
    node, flow = Node(), replica.flow("run")
    with Recorder(flow, typestore=STORE) as recorder:
        recorder.subscribe(node, None, "/pose", 10)
        recorder.subscribe(node, None, "points", 10)
        with pytest.raises(UsageError, match="/lidar/points is being recorded already"):
            recorder.subscribe(node, None, "/lidar/points", 10)
        for topic, name, node.nanoseconds, value in drive():
            node.callbacks[topic](to_message(value, name, STORE))
    assert recorded(flow) == expected(drive())
    assert (node.callbacks, recorder.dropped, list(flow.get())) == ({}, {}, ["lidar/points", "pose"])


def test_while_the_disk_is_busy_a_callback_does_not_wait_and_what_is_dropped_is_counted(replica, caplog):
    flow, message = replica.flow("run"), to_message(pose(1, [0.0] * 7), POSE, STORE)
    with Recorder(flow, typestore=STORE, max_writes=3) as recorder:
        with replica.flow("other").transaction():
            assert [recorder.record("/pose", message) for _ in range(5)] == [True] * 3 + [False] * 2
            assert not recorder.record("/odd", object())
        tries = 1
        while not recorder.record("/pose", message):
            tries += 1
    assert flow.get()["_dropped"] == recorder.dropped == {"pose": 1 + tries, "odd": 1}
    assert len(recorded(flow)) == 4 and "dropped a message of pose" in caplog.text


def test_a_write_that_fails_later_is_counted_too(tmp_path):
    def embed(texts):
        if any("broken" in text for text in texts):
            raise RuntimeError("no model")
        return np.ones((len(texts), 2))

    with Replica(tmp_path, checkpoint_embedder=embed) as replica:
        flow = replica.flow("run")
        with Recorder(flow, typestore=STORE) as recorder:
            for text in "first", "broken", "last":
                assert recorder.record("/say", to_message({"data": text}, "std_msgs/msg/String", STORE))
                wait_until(lambda text=text: recorder.dropped if text == "broken" else flow.peek())
        assert flow.get().to_dict() == {"say": {"data": "last"}, "_dropped": {"say": 1}}


def test_only_the_import_of_bags_needs_the_extra():
    source = """
import sys
sys.modules.update(rosbags=None, mcap=None, redis=None)
from flowstate.integrations.ros import import_bag
for attempt in lambda: import_bag(None, "a", "b"), lambda: __import__("flowstate.integrations.redis"):
    try:
        attempt()
    except ImportError as error:
        print(str(error).partition("pip install ")[2])
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True).split() == ["'.[ros]'", "'.[redis]'"]
