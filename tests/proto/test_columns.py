import math
import random
from contextlib import closing, suppress

import pytest
from direct_network import DirectFleet

from flowstate.edge import Append, MalformedMessage
from flowstate.proto.columns import from_columns, to_columns
from flowstate.proto.packing import compress, pack

ODD = [math.nan, math.inf, -math.inf, -0.0, 5e-324, 1.7e308, 2.0**44, -(2.0**43), math.pi]


def readings(rng, count):
    pose, rows = [0.0] * 4, []
    for n in range(count):
        pose = [round(value + rng.gauss(0, 0.01), digits) for value, digits in zip(pose, (0, 3, 6, 20), strict=True)]
        row = [n, *(rng.choice(ODD) if rng.random() < 0.02 else value for value in pose)]
        rows.append(rng.randbytes(rng.randrange(1, 60)) if rng.random() < 0.05 else pack(row))
    return rows


@pytest.mark.parametrize("seed", range(10))
def test_rows_come_back_bit_for_bit_and_readings_compress_better(seed):
    rng = random.Random(seed)
    rows = readings(rng, rng.randrange(300, 600))
    columns = to_columns(rows)
    assert from_columns(columns, "it") == b"".join(rows)
    assert len(compress(columns)) < 0.95 * len(compress(b"".join(rows)))


def test_rows_of_many_lengths_stay_as_they_are():
    assert to_columns([bytes(n) for n in range(1, 100)]) is None and to_columns([]) is None


def test_damaged_columns_are_refused_or_give_no_more_than_they_hold():
    rng = random.Random(0)
    columns = to_columns(readings(rng, 40))
    for _ in range(2000):
        data = bytearray(columns)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, 0x90, 0xC0, rng.randrange(256)])
        with suppress(MalformedMessage):
            assert len(from_columns(bytes(data), "it")) <= len(data)
    for item in [[-1], [[b"", []]]], [[1 << 40], [[b"x", []]]], [[8] * 16, [[bytes(128), [[1, 0, bytes(128)]]]]]:
        with pytest.raises(MalformedMessage):
            from_columns(pack(item), "it")


@pytest.mark.parametrize("flows", [["f"], ["f", "g", "h"]])
def test_poses_cross_the_wire_in_fewer_bytes_than_their_floats_and_arrive_whole(tmp_path, flows):
    rng, poses = random.Random(0), [[0.0] * 14]
    while len(poses) < 1500 // len(flows) ** 2:
        poses.append([round(value + rng.gauss(0, 0.001), 6) for value in poses[-1]])
    with closing(DirectFleet(tmp_path)) as fleet:
        a, b = fleet.device("a"), fleet.device("b")
        for name in flows:
            with a.flow(name).queue() as queue:
                for pose in poses:
                    queue.put({"poses": Append(pose)})
        b.follow("*")
        sizes = a.sync().bytes_sent, b.sync().bytes_received
        assert len(flows) > 1 or max(sizes) < 0.6 * len(poses) * 14 * 8
        assert all(b.flow(name).get()["poses"] == poses for name in flows) and b.verify() == len(flows) * len(poses)
