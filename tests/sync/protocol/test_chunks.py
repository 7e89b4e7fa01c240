"""Tensors: they travel after their nodes, on demand if asked, and can be evicted."""

import shutil
import tracemalloc
from contextlib import closing
from queue import Queue

import numpy as np
import pytest
from direct_network import DirectFleet, sql

from flowstate.cloud import Aggregator
from flowstate.edge import UNREADABLE, Append, Atomic, Evicted, InvalidValue, LimitExceeded, NetworkError, Replica
from flowstate.proto import values
from flowstate.proto.message_bodies import ChunksRequest
from flowstate.proto.messages import MessageKind
from flowstate.proto.tensors import array_parts, is_streamed
from flowstate.sync.history.staging import Staging


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def scan(seed, rows=50_000):
    return np.random.default_rng(seed).random((rows, 4), dtype="f4")


def sent_bytes(fleet):
    return sum(map(len, fleet.requests))


def cut_after(fleet, requests):
    left = iter(range(requests))
    fleet.on_request = lambda data: data if next(left, None) is not None else b""


def mend(fleet):
    fleet.on_request = lambda data: data


def test_a_small_change_overtakes_a_tensor_of_the_same_flow(fleet):
    robot = fleet.device("robot")
    flow = robot.flow("f")
    flow.update({"scan": scan(1, 500_000)})
    flow.update({"battery": 12})
    cut_after(fleet, 6)
    with pytest.raises(NetworkError):
        robot.sync(timeout=5)
    state = fleet.cloud.flow("f").get()
    assert state["battery"] == 12
    with pytest.raises(Evicted, match="has not arrived"):
        state["scan"]
    assert (robot.status().unacknowledged, robot.status().unsent_chunks > 0) == ({}, True)
    assert fleet.cloud.verify() == 2
    mend(fleet)
    robot.sync()
    assert robot.status().unsent_chunks == 0
    assert state["scan"].tobytes() == scan(1, 500_000).tobytes()


def test_a_transfer_that_is_cut_again_and_again_sends_little_twice(fleet):
    robot, array = fleet.device("robot"), scan(2, 400_000)
    robot.flow("f").update({"scan": array})
    delivered = []
    while robot.status().unsent_chunks:
        left = iter(range(12))
        fleet.on_request = lambda data, left=left: b"" if next(left, None) is None else delivered.append(data) or data
        try:
            robot.sync(timeout=1)
        except NetworkError:
            continue
    assert len(delivered) > 36
    assert sum(map(len, delivered)) < 1.02 * array.nbytes
    assert fleet.cloud.flow("f").get()["scan"].tobytes() == array.tobytes()


def test_a_repeated_tensor_is_stored_and_sent_once(fleet):
    robot = fleet.device("robot")
    for _ in range(5):
        robot.flow("f").update({"scans": Append(scan(3))})
        robot.sync()
    assert sent_bytes(fleet) < 1.1 * scan(3).nbytes
    assert [one.tobytes() for one in fleet.cloud.flow("f").get()["scans"]] == [scan(3).tobytes()] * 5


def test_the_later_of_two_patterns_decides_for_a_new_flow(fleet):
    robot, viewer = fleet.device("robot"), fleet.device("viewer")
    viewer.follow("*", tensors="on-demand")
    viewer.follow("cam/*", tensors="all")
    for name in ("cam/1", "lidar/1"):
        robot.flow(name).update({"scan": scan(1)})
    robot.sync()
    viewer.sync()
    cut_after(fleet, 0)
    assert viewer.flow("cam/1").get()["scan"].tobytes() == scan(1).tobytes()
    with pytest.raises(Evicted):
        viewer.flow("lidar/1").get()["scan"]


def test_a_follower_fetches_only_the_tensors_that_it_reads(fleet):
    robot, viewer = fleet.device("robot"), fleet.device("viewer")
    states = [robot.flow("site/f").update({"n": n, "frame": {"scan": scan(n)}}) for n in range(4)]
    robot.sync()
    viewer.follow("site/*", tensors="on-demand")
    assert viewer.sync().bytes_received < 10_000
    flow, before = viewer.flow("site/f"), sum(map(len, fleet.replies))
    assert flow.get(states[1])["frame"]["scan"].tobytes() == scan(1).tobytes()
    assert sum(map(len, fleet.replies)) - before < 1.1 * scan(1).nbytes
    cut_after(fleet, 0)
    assert flow.get(states[1])["frame"]["scan"].tobytes() == scan(1).tobytes()
    assert (flow.get()["n"], viewer.verify()) == (3, 4)
    with pytest.raises(Evicted, match="cannot be fetched"):
        flow.get()["frame"]
    flow.update({"frame": {"scan": scan(9)}})  # a write never needs the old value
    mend(fleet)
    viewer.flow("site/f", tensors="all")
    viewer.sync()
    cut_after(fleet, 0)
    assert [node.operations[-1][2].tobytes() for node in flow.history()] == [scan(n).tobytes() for n in (0, 1, 2, 3, 9)]
    with pytest.raises(InvalidValue, match="on-demand"):
        viewer.flow("site/f", tensors="lazy")


def test_a_follower_that_was_too_early_gets_the_tensor_once_it_is_there(fleet):
    robot, other = fleet.device("robot"), fleet.device("other")
    robot.flow("f").update({"scan": scan(4)})
    cut_after(fleet, 5)
    with pytest.raises(NetworkError):
        robot.sync(timeout=5)
    mend(fleet)
    flow = other.flow("f")
    other.sync()
    assert other.status().awaited_chunks > 0
    with pytest.raises(Evicted, match="does not have it"):
        flow.get()["scan"]
    other.sync()
    asked = len(fleet.requests)
    other.sync()
    assert len(fleet.requests) == asked + 1  # it does not keep asking for what nobody can give
    robot.sync()
    other.sync()
    cut_after(fleet, 0)
    assert flow.get()["scan"].tobytes() == scan(4).tobytes()


def test_an_aggregator_restored_between_a_node_and_its_tensor_is_refilled(fleet):
    robot = fleet.device("robot")
    robot.flow("f").update({"scan": scan(5)})
    cut_after(fleet, 5)
    with pytest.raises(NetworkError):
        robot.sync(timeout=5)
    shutil.copytree(fleet.folder / "cloud", fleet.folder / "backup")
    mend(fleet)
    robot.sync()
    fleet.cloud.close()
    fleet.cloud = Aggregator(fleet.folder / "backup")
    with pytest.raises(Evicted):
        fleet.cloud.flow("f").get()["scan"]
    robot.sync()
    assert fleet.cloud.flow("f").get()["scan"].tobytes() == scan(5).tobytes()


def test_the_uplink_cap_holds(fleet):
    robot = fleet.device("robot", options={"uplink_bytes_per_s": 20_000})
    robot.flow("f").update({"scan": scan(6)})
    before = sent_bytes(fleet)
    with pytest.raises(NetworkError):
        robot.sync(timeout=10)  # of the test network's own clock
    assert 150_000 < sent_bytes(fleet) - before < 215_000


ODD_ARRAYS = {
    "strided": lambda: scan(1, 200_000)[::2, 1:],
    "fortran": lambda: np.asfortranarray(scan(2, 70_000)),
    "big-endian": lambda: scan(3, 70_000).astype(">f8"),
    "records": lambda: scan(4, 90_000)[:, :3].copy().view([("x", "f4"), ("rest", "f4", (2,))]),
    "times": lambda: np.arange(200_000).astype("datetime64[ms]"),
    "text": lambda: np.array(["a", "é😀"] * 100_000),
    "wide items": lambda: np.array([b"x" * 400_000, b"y", b"z"]),
}


@pytest.mark.parametrize("kind", ODD_ARRAYS)
def test_a_streamed_array_has_the_bytes_of_a_plain_one_and_comes_back_exactly(kind):
    array = ODD_ARRAYS[kind]()
    assert is_streamed(array)
    assert b"".join(array_parts(array, ())) == values.encode(array)
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        flow.update({"a": array, "list": Append(1, array), "d": {"a": Atomic(array), "n": 1}})
        last = flow.update({"d": {"a": array, "n": 2}})
        assert [path for _, path, _ in flow.node(last).operations] == [("d",), ("d", "n")]
        state = flow.get()
        for found in (state["a"], state["list"][1], state["d"]["a"]):
            assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_a_large_array_is_never_copied_whole(tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f4", (8, 1 << 20))
    array[:] = scan(1, 1 << 18).ravel()
    array[:, ::1000] += np.arange(8)[:, None]
    with Replica(tmp_path / "r", durability="normal") as replica:
        flow = replica.flow("f")
        flow.update({"warm": scan(0)})
        tracemalloc.start()
        try:
            flow.update({"a": array})
            flow.update({"a": array[1:]})
            written = tracemalloc.get_traced_memory()[1]
            found = flow.get()["a"]
            read = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (written < array.nbytes / 8, read < array.nbytes) == (True, True)
    assert np.array_equal(found, array[1:])


def test_a_refused_update_leaves_none_of_its_array_behind(tmp_path):
    with Replica(tmp_path) as replica:
        with pytest.raises(InvalidValue, match="object"):
            replica.flow("f").update({"a": scan(1, 100_000), "b": object()})
        with pytest.raises(LimitExceeded, match="limit"):
            replica.flow("f").update({"a": np.broadcast_to(np.zeros(1), 1 << 29)})
        assert sql(tmp_path, "SELECT count(*) FROM chunk_data") == 0


def test_conflicts_and_watchers_work_without_the_tensors(fleet):
    a, b, viewer = (fleet.device(name) for name in ("a", "b", "viewer"))
    for n, device in enumerate((a, b)):
        device.flow("f").update({"scan": scan(n), "stop": bool(n)})
        device.sync()
    flow, changes = viewer.flow("f", tensors="on-demand"), Queue()
    with flow.watch(changes.put):
        viewer.sync()
        assert set(changes.get(timeout=20).new_conflicts) == {("scan",), ("stop",)}
    cut_after(fleet, 0)
    assert [one.value for one in flow.get().conflicts["scan",]] == [UNREADABLE] * 2
    flow.resolve("stop", max)
    with pytest.raises(Evicted):
        flow.resolve("scan", lambda scans: scans[0])
    mend(fleet)
    assert {one.value.tobytes() for one in flow.get().conflicts["scan",]} == {scan(n).tobytes() for n in (0, 1)}


def test_a_list_of_absent_tensors_is_fetched_at_once(fleet):
    robot, viewer = fleet.device("robot"), fleet.device("viewer")
    robot.flow("f").update({"scans": Append(*(scan(n, 2000) for n in range(20)))})
    robot.sync()
    flow = viewer.flow("f", tensors="on-demand")
    viewer.sync()
    fleet.requests.clear()
    assert [one.tobytes() for one in flow.get()["scans"]] == [scan(n, 2000).tobytes() for n in range(20)]
    first = next(request for request in map(fleet.opened, fleet.requests) if request.kind == MessageKind.CHUNKS)
    assert len(ChunksRequest.read(first.body()).wants) >= 20


def test_sync_returns_although_tensors_keep_being_written(fleet):
    robot = fleet.device("robot")
    flow = robot.flow("f")
    first = flow.update({"scan": scan(0)})
    fleet.on_reply = lambda data: (
        (len(fleet.replies) % 3 or flow.update({"scan": scan(len(fleet.replies), 1200)})) and data
    )
    robot.sync(timeout=4)
    assert fleet.cloud.flow("f").get(first)["scan"].tobytes() == scan(0).tobytes()


def test_an_erasure_does_not_make_later_values_travel_twice(fleet):
    robot = fleet.device("robot")
    flow = robot.flow("f")
    flow.update({"mail": "jane@example.com"})
    flow.erase("jane@example.com")
    robot.sync()
    before = sent_bytes(fleet)
    for n in range(20):
        flow.update({"value": np.random.default_rng(n).bytes(30_000)})
    robot.sync()
    assert sent_bytes(fleet) - before < 1.15 * 20 * 30_000


def test_a_tensor_that_never_arrives_does_not_block_an_erasure(fleet):
    robot = fleet.device("robot")
    robot.flow("f").update({"mail": "jane@example.com", "photo": scan(1).tobytes()})
    fleet.on_request = lambda data: b"" if fleet.cloud.flows() else data
    with pytest.raises(NetworkError):
        robot.sync(timeout=5)
    erasure = fleet.cloud.flow("f").erase("jane@example.com")
    assert ([record.path for record in erasure.records], erasure.unsearched) == ([("mail",)], 1)


def test_an_array_is_stored_again_if_a_compaction_sweeps_it_away(monkeypatch):
    with Replica(":memory:") as replica:
        stage, sweeps = Staging.staged, [replica.compact]

        def staged(self, delta):
            found = stage(self, delta)
            while sweeps:
                sweeps.pop()()
            return found

        monkeypatch.setattr(Staging, "staged", staged)
        replica.flow("f").update({"scan": scan(1, 100_000)})
        assert (replica.flow("f").get()["scan"].tobytes(), replica.verify()) == (scan(1, 100_000).tobytes(), 1)
