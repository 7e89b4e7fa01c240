"""Compaction gives disk back, changes no state, and never drops the only copy."""

import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from direct_network import DirectFleet
from servers import wait_until

from flowstate.cloud import Aggregator
from flowstate.edge import Append, Corrupted, Evicted, Increment, InvalidValue, NetworkError, Replica, Text
from flowstate.sync.environment import Environment


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def scan(seed):
    return np.random.default_rng(seed).random((20_000, 4), dtype="f4")


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def offline(fleet, cut=True):
    fleet.on_request = lambda data: b"" if cut else data


def chatter(flow, count, rng):
    ids = []
    for n in range(count):
        words = " ".join(rng.choices(["book", "the", "hotel", "flight", "please", "confirm"], k=30))
        if n % 97 == 96:
            ids.append(flow.rewind(rng.choice(ids)))
        elif n % 41 == 40:
            ids += flow.update(rng.choice(ids), {"fork": n}), flow.get().id
        else:
            ids.append(flow.update({"log": Append(words), "n": Increment(), "note": Text(words[:40])}))
    return ids


def test_packing_shrinks_the_files_and_every_state_reads_as_before(tmp_path):
    rng, secret = random.Random(1), bytes(32)
    with Replica(tmp_path, durability="normal", secret=secret) as replica:
        flow = replica.flow("f")
        ids = rng.sample(chatter(flow, 1500, rng), 25)
        states, history = [flow.get(state).to_dict() for state in ids], flow.history()
    closed_bytes = folder_bytes(tmp_path)
    with Replica(tmp_path, secret=secret) as replica, Replica(tmp_path, secret=secret) as other:
        watching = other.flow("f")
        result = replica.compact()
        assert result.packed_nodes >= 1500
        assert result.bytes_after == folder_bytes(tmp_path) < 0.7 * closed_bytes
        for flow in (replica.flow("f"), watching):
            assert [flow.get(state).to_dict() for state in ids] == states
            assert flow.history()[:1500] == history
        flow.update({"n": Increment()})
        assert replica.verify() == len(flow.history())


def test_a_device_that_branched_long_ago_still_merges(fleet):
    a, b = fleet.device("a"), fleet.device("b")
    a.flow("f").update({"n": 0, "who": "nobody"})
    a.sync()
    b.flow("f")
    b.sync()
    b.flow("f").update({"n": Increment(1000), "who": "b"})
    flow = a.flow("f")
    for _ in range(600):
        flow.update({"n": Increment(), "who": "a"})
    a.sync()
    assert a.compact().packed_nodes == 601
    for device in (b, a):
        device.sync()
        state = device.flow("f").get()
        assert (state["n"], {one.value for one in state.conflicts["who",]}) == (1600, {"a", "b"})


def test_heads_are_joined_only_once_they_agree(fleet):
    devices = [fleet.device(name) for name in "abc"]
    for device in devices:
        device.flow("calm").update({"n": Increment()})
        device.flow("torn").update({"k": device.name})
    for device in devices * 2:
        device.sync()
    assert [device.compact().joined for device in devices] == [1, 1, 1]
    for device in devices * 2:
        device.sync()
    assert [device.compact().joined for device in devices] == [0, 0, 0]
    assert (devices[0].flow("calm").get()["n"], len(devices[0].flow("torn").get().conflicts["k",])) == (3, 3)


def test_only_acknowledged_tensors_go_and_they_come_back_when_read(fleet):
    robot = fleet.device("robot")
    flow = robot.flow("f")
    flow.update({"map": scan(99)})
    states = [flow.update({"scan": scan(n)}) for n in range(10)]
    assert robot.compact(max_bytes=0).evicted_chunks == 0
    robot.sync()
    states += [flow.update({"scan": scan(n)}) for n in (10, 11)]
    result = robot.compact(max_bytes=1_800_000)
    assert (result.excess_bytes, result.bytes_after) == (0, folder_bytes(fleet.folder / "robot"))
    assert result.bytes_after <= 1_800_000 < result.bytes_before
    offline(fleet)
    assert flow.get()["map"].tobytes() == scan(99).tobytes()  # the past goes first
    result = robot.compact(max_bytes=0)
    assert result.excess_bytes == result.bytes_after > 2 * scan(0).nbytes * 0.8
    assert [flow.get(state)["scan"].tobytes() for state in states[10:]] == [scan(n).tobytes() for n in (10, 11)]
    assert robot.verify() == 13
    with pytest.raises(Evicted):
        flow.get(states[0])["scan"]
    offline(fleet, False)
    assert [flow.get(state)["scan"].tobytes() for state in states] == [scan(n).tobytes() for n in range(12)]


def test_an_idle_flow_is_evicted_stays_away_and_returns_whole(fleet):
    a, b = fleet.device("a"), fleet.device("b")
    for name in ("idle", "open", "unsent"):
        a.flow(name).update({"log": Append(name), "scan": scan(1)})
    a.sync()
    a.flow("unsent").update({"n": 1})
    held, state = a.flow("open"), a.flow("idle").get()
    assert a.compact(max_bytes=0).evicted_flows == ()
    assert a.compact(max_bytes=0, idle_s=0).evicted_flows == ("idle",)
    b.flow("idle").update({"log": Append("more")})
    b.sync()
    assert a.sync().received == 0
    asked = len(fleet.requests)
    a.sync()
    assert (len(fleet.requests), a.verify(), a.flows()) == (asked + 1, 3, ["idle", "open", "unsent"])
    offline(fleet)
    for attempt in (lambda: a.flow("idle"), lambda: state["log"]):
        with pytest.raises(Evicted, match="idle"):
            attempt()
    offline(fleet, False)
    a.flow("idle").update({"log": Append("late")})
    assert (state["log"], state["scan"].tobytes()) == (["idle"], scan(1).tobytes())
    assert sorted(a.flow("idle").get()["log"]) == ["idle", "late", "more"]
    assert (held.get()["log"], a.verify()) == (["open"], 6)


def test_an_evicted_flow_returns_whole_when_an_erasure_comes_in_an_early_batch(fleet):
    a, rng = fleet.device("a"), random.Random(0)
    items = [rng.randbytes(10_000) for _ in range(40)]
    a.flow("f").update({"guest": "Ada Lovelace"})
    a.flow("f").erase("Lovelace")
    for item in items:
        a.flow("f").update({"log": Append(item)})
    a.sync()
    assert a.compact(max_bytes=0, idle_s=0).evicted_flows == ("f",)
    assert a.flow("f").get().to_dict() == {"log": items}


def test_a_crash_at_any_commit_of_a_compaction_loses_nothing(fleet):
    class Crash(BaseException):
        pass

    class Crashing(sqlite3.Connection):
        left = None

        def execute(self, sql, *rest):
            if sql == "COMMIT" and Crashing.left is not None:
                Crashing.left -= 1
                if Crashing.left < 0:
                    raise Crash
            return super().execute(sql, *rest)

    robot = fleet.device("robot")
    for name in "fg":
        flow = robot.flow(name)
        for n in range(300):
            flow.update({"n": Increment(), **({"scan": scan(n)} if n % 100 == 0 else {})})
    robot.sync()
    flow.update({"scan": scan(7)})
    robot.close()
    environment = Environment(
        connect=lambda path: sqlite3.connect(path, isolation_level=None, factory=Crashing), network=fleet
    )
    for commits in range(100):
        with Replica(fleet.folder / "robot", durability="normal", environment=environment) as robot:
            Crashing.left = commits
            try:
                robot.compact(max_bytes=0, idle_s=0)
                break
            except Crash:
                Crashing.left = None
                assert robot.verify() in (601, 301)
    Crashing.left = None
    assert 3 < commits < 99
    with Replica(fleet.folder / "robot", environment=environment) as robot:
        assert [robot.flow(name).get()["n"] for name in "fg"] == [300, 300]
        assert [robot.flow(name).get()["scan"].tobytes() for name in "fg"] == [scan(200).tobytes(), scan(7).tobytes()]


def test_a_quota_compacts_by_itself(fleet):
    robot = fleet.device("robot", options={"quota_bytes": 2_000_000})
    flow = robot.flow("f")
    states = [flow.update({"scan": scan(n)}) for n in range(20)]
    robot.sync()
    wait_until(lambda: folder_bytes(fleet.folder / "robot") < 2_000_000)
    assert flow.get(states[0])["scan"].tobytes() == scan(0).tobytes()


def test_erasure_reaches_into_packs_and_an_altered_pack_is_caught(tmp_path):
    with Replica(tmp_path, durability="normal") as replica:
        flow = replica.flow("f")
        for n in range(40):
            flow.update({"log": Append("jane@example.com" if n == 7 else n)})
        replica.compact()
        assert len(flow.erase("jane@example.com").records) == 1
        assert (flow.get()["log"], replica.verify()) == ([n for n in range(40) if n != 7], 41)
    with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database, database:
        database.execute("UPDATE packs SET data = CAST(x'00' || substr(data, 2) AS BLOB)")
    with Replica(tmp_path) as replica, pytest.raises(Corrupted, match=r"node [0-9a-f]{64} .* pack"):
        replica.flow("f").get()


@pytest.mark.parametrize("options", [{"max_bytes": -1}, {"max_bytes": "1GB"}, {"idle_s": float("nan")}])
def test_bad_arguments_are_named(options):
    with Replica(":memory:") as replica, pytest.raises(InvalidValue, match=next(iter(options))):
        replica.compact(**options)


def test_a_new_tensor_keeps_the_chunks_that_it_shares_with_an_acknowledged_one(fleet):
    robot = fleet.device("robot")
    flow = robot.flow("f")
    flow.update({"old": scan(1)})
    robot.sync()
    fleet.cloud.flow("f").erase(path="old")
    flow.update({"new": scan(1)})
    robot.compact(max_bytes=0)
    robot.sync()
    assert fleet.cloud.flow("f").get()["new"].tobytes() == scan(1).tobytes()


def test_nothing_is_evicted_once_the_aggregator_is_found_to_have_lost_it(fleet):
    robot = fleet.device("robot")
    robot.flow("f").update({"scan": scan(1)})
    robot.sync()
    fleet.cloud.close()
    (fleet.folder / "cloud" / "flowstate.db").unlink()
    fleet.cloud = Aggregator(fleet.folder / "cloud")
    fleet.on_request = lambda data: b"" if fleet.cloud.flows() else data  # the node gets through, and no chunk
    with pytest.raises(NetworkError):
        robot.sync(timeout=5)
    result = robot.compact(max_bytes=0, idle_s=0)
    assert (result.evicted_chunks, result.evicted_flows) == (0, ())
    offline(fleet, False)
    robot.sync()
    assert fleet.cloud.flow("f").get()["scan"].tobytes() == scan(1).tobytes()


def test_a_flow_with_two_heads_is_evicted_and_its_loss_is_named(fleet):
    robot = fleet.device("robot")
    for handle in robot.flow("f"), robot.flow("f"):
        handle.update({"n": Increment()})
    del handle
    robot.sync()
    assert robot.compact(max_bytes=0, idle_s=0).evicted_flows == ("f",)
    fleet.cloud.close()
    (fleet.folder / "cloud" / "flowstate.db").unlink()
    fleet.cloud = Aggregator(fleet.folder / "cloud")
    with pytest.raises(Evicted, match=r"has lost part .* repair"):
        robot.flow("f")


def test_what_a_read_has_fetched_is_not_evicted_under_it(fleet):
    robot = fleet.device("robot")
    flow = robot.flow("f")
    flow.update({"scans": Append(*map(scan, range(4)))})
    robot.sync()
    robot.compact(max_bytes=0)
    robot.host.listener.fetch = lambda *wanted: (robot.internal.syncer.fetch(*wanted), robot.compact(max_bytes=0))
    assert [one.tobytes() for one in flow.get()["scans"]] == [scan(n).tobytes() for n in range(4)]


def test_a_damaged_flow_is_skipped_and_named(tmp_path):
    with Replica(tmp_path, durability="normal") as replica:
        for name in ["bad", "good"] * 10:
            replica.flow(name).update({"n": Increment()})
        replica.host.database.run("UPDATE nodes SET body = x'00' WHERE flow = 1")
        result = replica.compact(max_bytes=0)
    assert (result.skipped_flows, result.packed_nodes) == (("bad",), 10)


def test_a_reader_in_the_way_of_an_erasure_causes_no_repeated_rewrites(tmp_path, monkeypatch):
    with (
        Replica(tmp_path, durability="normal") as replica,
        closing(sqlite3.connect(tmp_path / "flowstate.db")) as reader,
    ):
        replica.flow("f").update({"mail": "jane@example.com"})
        rewrites, store = [], replica.host
        monkeypatch.setattr(store.database, "rewrite", lambda: rewrites.append(1))
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM nodes").fetchall()
        assert replica.flow("f").erase("jane@example.com").traces
        assert [store.cleanup.finish() for _ in range(3)] == [False] * 3
        reader.rollback()
        assert (store.cleanup.finish(), rewrites) == (True, [1])


def test_a_quota_leaves_no_words_of_an_evicted_flow_where_no_erasure_would_reach_them(fleet):
    robot = fleet.device("robot")
    robot.flow("f").update({"guest": "porcupine"})
    with robot.index("words") as index:
        index.execute("CREATE TABLE words AS SELECT 'porcupine'")

    def holders():
        files = (path for path in (fleet.folder / "robot").rglob("*") if path.is_file())
        return [path for path in files if b"porcupine" in path.read_bytes() and "flowstate" not in path.name]

    assert robot.internal.compact(0, 0, None, orphans_until=0).evicted_flows == () and holders()
    robot.sync()
    assert robot.internal.compact(0, 0, None, orphans_until=0).evicted_flows == ("f",)
    assert not holders()
