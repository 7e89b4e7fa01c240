"""A device whose disk fills can always open, read, send, evict and go on."""

import os
import random
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from direct_network import DirectFleet

from flowstate.edge import Append, DiskFull, Evicted, Increment, Replica, WritesLost
from flowstate.sync.environment import Environment

DISK_BYTES = 4 << 20


class SmallDisk:
    """It tells the replica what is left of DISK_BYTES, and fails a test in which a commit or a checkpoint took more."""

    def __init__(self, fleet):
        self.fleet, self.folder = fleet, fleet.folder / "robot"
        self.others_bytes = 0
        self.on_commit = lambda: None

    def free(self, _=None):
        return DISK_BYTES - self.others_bytes - sum(entry.stat().st_size for entry in os.scandir(self.folder))

    def open(self):
        disk = self

        class Watched(sqlite3.Connection):
            def execute(self, sql, *rest):
                if sql == "COMMIT":
                    disk.on_commit()
                checkpoints = "wal_checkpoint" in sql
                if checkpoints:
                    growth = super().execute("PRAGMA page_count").fetchone()[0] * 4096
                    assert growth - (disk.folder / "flowstate.db").stat().st_size <= max(disk.free(), 0)
                cursor = super().execute(sql, *rest)
                assert sql != "COMMIT" or disk.free() >= 0
                return cursor

        environment = replace(
            Environment(network=self.fleet, free_bytes=self.free),
            connect=lambda path: sqlite3.connect(path, isolation_level=None, factory=Watched),
            defer=lambda callback: None,  # so that nothing happens in the background
        )
        robot = Replica(self.folder, durability="normal", environment=environment)
        if robot.name is None:
            robot.join(self.fleet.cloud.invite(), name="robot")
        return robot


@pytest.fixture
def disk(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield SmallDisk(fleet)


def scan(seed, size=30_000):
    return np.random.default_rng(seed).integers(256, size=size, dtype="u1")


def fill(write):
    """How many writes fit."""
    for count in range(10_000):
        try:
            write(count)
        except DiskFull:
            return count
    raise AssertionError("the disk never filled")


@pytest.mark.parametrize(
    "delta",
    [lambda n: {"scan": scan(n)}, lambda n: {"scans": Append(scan(n))}, lambda n: {("scans", n): scan(n)}],
    ids=["assigned", "appended", "all in the present"],
)
def test_a_device_that_filled_its_disk_offline_sends_evicts_and_goes_on(disk, delta):
    with disk.open() as robot:
        flow = robot.flow("f")
        written = fill(lambda n: flow.update({"n": Increment(), **delta(n)}))
        assert written * 30_000 > 0.6 * DISK_BYTES
    with disk.open() as robot:
        flow = robot.flow("f")
        assert flow.get()["n"] == robot.verify() == written
        assert robot.compact().evicted_chunks == 0
        robot.sync()
        assert (robot.status().unsent_chunks, disk.fleet.cloud.flow("f").get()["n"]) == (0, written)
        assert fill(lambda n: flow.update(delta(written + n))) > 15
        robot.sync()
        first = flow.get(flow.history()[0].id).to_dict()
    assert scan(0).tobytes() in [np.asarray(leaf).tobytes() for leaf in leaves(first)]


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


def test_it_still_opens_and_sends_when_another_program_has_taken_all_the_rest(disk):
    with disk.open() as robot:
        for n in range(50):
            robot.flow("f").update({"scan": scan(n)})
    disk.others_bytes = disk.free()
    with disk.open() as robot:
        with pytest.raises(DiskFull, match="Sync"):
            robot.flow("f").update({"scan": scan(99)})
        robot.sync()
        assert disk.fleet.cloud.flow("f").get()["scan"].tobytes() == scan(49).tobytes()
        robot.flow("f").update({"scan": scan(99)})


def test_an_array_that_does_not_fit_leaves_the_room_as_it_was(disk):
    with disk.open() as robot:
        with pytest.raises(DiskFull):
            robot.flow("f").update({"map": scan(0, 2 * DISK_BYTES)})
        robot.flow("f").update({"map": scan(1, DISK_BYTES // 2)})
        assert robot.verify() == 1


def test_received_data_leaves_room_to_write_and_does_not_hold_up_sending(disk):
    other, rng = disk.fleet.device("other"), random.Random(0)
    for _ in range(250):
        other.flow("shared").update({"note": rng.randbytes(12_000)})
    other.sync()
    with disk.open() as robot:
        flow = robot.flow("shared")
        with pytest.raises(DiskFull, match="own writes"):
            robot.sync()
        written = fill(lambda n: flow.update({"scan": scan(n)}))
        assert written * 30_000 > 0.15 * DISK_BYTES
        with pytest.raises(DiskFull, match="own writes"):
            robot.sync()
        assert (robot.status().unacknowledged, robot.status().unsent_chunks) == ({}, 0)
        assert disk.fleet.cloud.flow("shared").get()["scan"].tobytes() == scan(written - 1).tobytes()
        flow.update({"scan": scan(999)})
        disk.others_bytes = -DISK_BYTES  # it is given more
        robot.sync()
        assert robot.verify() == 250 + written + 1


def test_a_follower_of_more_tensors_than_fit_keeps_the_newest(disk):
    other = disk.fleet.device("other")
    for n in range(20):
        other.flow("f").update({"scan": scan(n, 250_000)})
    other.sync()
    with disk.open() as robot:
        flow = robot.flow("f")
        robot.sync()
        disk.fleet.on_request = lambda data: b""
        assert flow.get()["scan"].tobytes() == scan(19, 250_000).tobytes()


@pytest.mark.parametrize("crash_at", [None, 2])
def test_a_flow_of_small_values_that_fills_the_disk_is_evicted_in_steps_and_comes_back_whole(disk, crash_at):
    class Crash(BaseException):
        pass

    def crash():
        with closing(sqlite3.connect(disk.folder / "flowstate.db")) as database:
            commits.extend(database.execute("SELECT 1 FROM flows WHERE evicted IS NOT NULL"))
        if len(commits) == crash_at:
            raise Crash

    rng, commits = random.Random(0), []
    with disk.open() as robot:
        robot.flow("config").update({"speed": 2})
        robot.flow("old").pin_history()  # or trimming would make the room
        written = 0
        for _ in range(2):  # packing makes room for more
            robot.compact()
            written += fill(lambda n: robot.flow("old").update({"n": Increment(), "note": rng.randbytes(15_000)}))
        disk.on_commit = crash
        with suppress(Crash):
            robot.sync()
        assert len(commits) >= 2
    disk.on_commit = lambda: None
    with disk.open() as robot:
        robot.verify()
        disk.fleet.on_request = lambda data: b""
        assert robot.flow("config").get()["speed"] == 2
        with pytest.raises(Evicted):
            robot.flow("old")
        if crash_at is None:
            assert fill(lambda n: robot.flow("new").update({"scan": scan(n)})) > 60
        disk.fleet.on_request, disk.others_bytes = lambda data: data, -3 * DISK_BYTES
        assert robot.flow("old").get()["n"] == robot.flow("old").verify() == written


@pytest.mark.parametrize("how", ["drop", "discard", "delete"])
def test_a_flow_that_fills_the_disk_can_leave_it(disk, how):
    rng = random.Random(0)
    with disk.open() as robot:
        flow = robot.flow("mission")
        written = fill(lambda n: flow.update({"note": rng.randbytes(1500), "n": n}))
        if how != "discard":
            robot.sync()
        if how == "delete":
            disk.fleet.cloud.delete_flows("mission")
            robot.sync()
        else:
            robot.drop("mission", discard=how == "discard")
        assert robot.flows() == [] and robot.verify() == 0
        assert fill(lambda n: robot.flow("next").update({"note": rng.randbytes(1500), "n": n})) > 0.9 * written


def test_a_queue_stores_as_much_of_a_group_as_fits_and_reports_the_rest(disk):
    rng = random.Random(0)
    with disk.open() as robot:
        flow = robot.flow("f")
        queue = flow.queue()
        written = [queue.put({"n": Increment(), "note": rng.randbytes(100_000)}) for _ in range(40)]
        with pytest.raises(WritesLost, match="disk"):
            queue.close()
        stored = sum(one.exception() is None for one in written)
        assert 10 < stored == flow.get()["n"] == robot.verify()
        assert all(isinstance(one.exception(), DiskFull) for one in written[stored:])
