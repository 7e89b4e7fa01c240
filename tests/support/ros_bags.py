"""Real ROS 2 messages and bags, written by `rosbags` and `mcap`."""

import numpy as np
from mcap.writer import Writer as McapWriter
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from flowstate.integrations.ros import to_message

STORE = get_typestore(Stores.ROS2_HUMBLE)
POSE, CLOUD = "geometry_msgs/msg/PoseStamped", "sensor_msgs/msg/PointCloud2"
START_NS = 1_700_000_000_999_999_999


def header(time_ns):
    return {"stamp": {"sec": time_ns // 10**9, "nanosec": time_ns % 10**9}, "frame_id": "map"}


def pose(time_ns, numbers):
    position, orientation = dict(zip("xyz", numbers, strict=False)), dict(zip("xyzw", numbers[3:], strict=True))
    return {"header": header(time_ns), "pose": {"position": position, "orientation": orientation}}


def cloud(time_ns, points):
    names = ["x", "y", "z", "intensity"]
    fields = [{"name": name, "offset": 4 * n, "datatype": 7, "count": 1} for n, name in enumerate(names)]
    shape = {"height": 1, "width": len(points), "fields": fields, "is_bigendian": False}
    steps = {"point_step": 16, "row_step": points.nbytes}
    return {"header": header(time_ns), **shape, **steps, "data": points.view("u1").ravel(), "is_dense": True}


def drive(count=30):
    """(topic, type, time, value) for poses at 100 Hz, and a cloud with every tenth."""
    rng = np.random.default_rng(1)
    for n in range(count):
        time_ns = START_NS + n * 10**7
        yield "/pose", POSE, time_ns, pose(time_ns, rng.random(7).tolist())
        if n % 10 == 0:
            yield "/lidar/points", CLOUD, time_ns + 1, cloud(time_ns, rng.random((1200, 4), "f4"))


def cdr(name, value, store=STORE):
    return bytes(store.serialize_cdr(to_message(value, name, store), name))


def write_bag(path, messages, storage="SQLITE3", compression="NONE", store=STORE):
    writer, connections = Writer(path, version=9, storage_plugin=StoragePlugin[storage]), {}
    writer.set_compression(CompressionMode[compression], CompressionFormat.ZSTD)
    with writer:
        for topic, name, time_ns, value in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=store)
            writer.write(connections[topic], time_ns, value if type(value) is bytes else cdr(name, value, store))
    return path


def write_mcap(path, messages, schema=None, encoding="cdr", **options):
    """`schema` is (encoding, text) for every channel, in place of the standard definitions."""
    with path.open("wb") as stream:
        writer, channels = McapWriter(stream, **{"chunk_size": 4096, **options}), {}
        writer.start()
        for topic, name, time_ns, value in messages:
            if topic not in channels:
                form, text = schema or ("ros2msg", STORE.generate_msgdef(name, ros_version=2)[0])
                channels[topic] = writer.register_channel(
                    topic, encoding, writer.register_schema(name, form, text.encode())
                )
            writer.add_message(channels[topic], time_ns, value if type(value) is bytes else cdr(name, value), time_ns)
        writer.finish()
    return path


def exactly(value):
    """A form in which `==` also compares types, and arrays bit for bit."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(exactly, value))
    return (value.dtype.str, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def recorded(flow):
    """(topic, type, time, value) for each message in a flow."""
    return [
        (f"/{path[0]}", node.meta["type"], node.meta["time_ns"], exactly(value))
        for node in flow.history()
        for _, path, value in node.operations
        if node.meta and not path[0].startswith("_")
    ]


def expected(messages):
    return [(*rest, exactly(value)) for *rest, value in messages]
