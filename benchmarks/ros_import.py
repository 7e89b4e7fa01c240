"""The time and memory that importing a bag takes, at two lengths.

    python benchmarks/ros_import.py [SECONDS]

The bag is generated: poses at 100 Hz, and a cloud of 20,000 points each second.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from flowstate.edge import Replica
from flowstate.integrations.ros import import_bag, to_message

POSE, CLOUD = "geometry_msgs/msg/Pose", "std_msgs/msg/Float32MultiArray"


def write(bag: Path, seconds: int) -> None:
    store, rng = get_typestore(Stores.ROS2_HUMBLE), np.random.default_rng(1)
    with Writer(bag, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        topics = {kind: writer.add_connection(f"/{n}", kind, typestore=store) for n, kind in enumerate([POSE, CLOUD])}
        for tick in range(100 * seconds):
            x, y, z, w = rng.random(4).tolist()
            values = {POSE: {"position": {"x": x, "y": y, "z": z}, "orientation": {"x": y, "y": z, "z": x, "w": w}}}
            if tick % 100 == 0:
                values[CLOUD] = {"layout": {"dim": [], "data_offset": 0}, "data": rng.random(80_000, "f4")}
            for kind, value in values.items():
                writer.write(topics[kind], tick * 10**7, store.serialize_cdr(to_message(value, kind, store), kind))


def measure(bag: Path) -> str:
    start_s = time.process_time()
    with Replica(bag.with_name("device")) as replica:
        count = import_bag(replica, "run", bag).added
    cpu_s, peak_kib = time.process_time() - start_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    size_bytes = sum(file.stat().st_size for file in bag.iterdir())
    return f"| {count:,} | {size_bytes / 1e6:.0f} MB | {cpu_s:.1f} s | {peak_kib * 1024 / 1e6:.0f} MB |"


if __name__ == "__main__":
    longest_s = int(sys.argv[1]) if sys.argv[1:] else 1200
    print("| Messages | Bag | CPU time | Peak memory |\n|---|---|---|---|")
    for seconds in longest_s // 4, longest_s:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            write(Path(folder, "bag"), seconds)
            print(fresh.submit(measure, Path(folder, "bag")).result(), flush=True)
