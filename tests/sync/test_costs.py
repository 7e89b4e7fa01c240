"""Costs, counted in nodes and segments read rather than timed."""

import random
from contextlib import closing
from functools import cmp_to_key

import pytest
from direct_network import DirectFleet
from raw_nodes import copy_nodes, seeded_replica

from flowstate.edge import DELETE, Append, Increment, Text
from flowstate.proto.values import decode
from flowstate.sync.graph.ancestry import Graph
from flowstate.sync.history.open_flow import OpenFlow


@pytest.fixture
def work(monkeypatch):
    """Counts each node decoded and each step through the graph."""
    steps, body, segment = [0], OpenFlow.body, Graph.segment

    def counted(function):
        def call(*arguments, **options):
            steps[0] += 1
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(OpenFlow, "body", counted(body))
    monkeypatch.setattr(Graph, "segment", counted(segment))

    def measure(action):
        before = steps[0]
        action()
        return steps[0] - before

    return measure


def step(n, who=0):
    return {"log": Append(n), "n": Increment(1), ("own", who): {"at": n, "same": 1}, f"t{n}": 1, f"t{n - 1}": DELETE}


def test_opening_a_flow_and_reading_its_past_replay_little_and_disk_grows_linearly(tmp_path, work):
    sizes, ids = [], []
    for _ in range(2):
        with seeded_replica(len(ids), tmp_path) as replica:
            flow = replica.flow("f")
            ids += [flow.update(step(n), checkpoint=False) for n in range(len(ids), len(ids) + 1000)]
        sizes.append((tmp_path / "flowstate.db").stat().st_size)
    assert sizes[1] < 2.1 * sizes[0]
    with seeded_replica(0, tmp_path) as replica:
        assert 0 < work(lambda: replica.flow("f").get()) < 200
        for n in random.Random(0).sample(range(2000), 5):
            assert 0 < work(lambda: replica.flow("f").get(ids[n])) < 200  # noqa: B023
            assert replica.flow("f").get(ids[n])["n"] == n + 1
        assert len(replica.flow("f").get().internal.root.children) == 4, "deleted keys leave nothing behind"


@pytest.mark.parametrize("reads", [True, False], ids=["lagging", "never reading"])
def test_a_merge_costs_no_more_as_three_writers_go_on(work, reads):
    flows = [seeded_replica(n).flow("f") for n in range(3)]
    costs = []
    for n in range(150):
        for who, flow in enumerate(flows):
            flow.update(step(n, who), checkpoint=False)
        if n % 3 == 0:
            for who, flow in enumerate(flows):
                copy_nodes(flows[who - 1], flow, most=5 if n < 10 else 6)
        costs.append(sum(work(flow.get if reads else flow.peek) for flow in flows))
    assert 0 < sum(costs[120:]) < 1.5 * sum(costs[30:60])


def test_editing_a_text_together_reads_only_the_new_edits(work):
    one, other = (seeded_replica(n).flow("f") for n in range(2))
    one.update({"t": Text("|")})
    costs = []
    for n in range(60):
        copy_nodes(one, other), copy_nodes(other, one)
        costs.append(work(one.get))
        one.update({"t": Text(f"{n} " + one.get()["t"])})
        other.update({"t": Text(other.get()["t"] + f" {n}")})
    assert one.get()["t"].split()[:2] == ["59", "58"] and one.get()["t"].endswith("57 58")
    assert 0 < sum(costs[50:]) < 1.5 * sum(costs[10:20])


def test_merging_a_long_edited_text_after_a_restart_reads_little(tmp_path, work):
    with seeded_replica(0, tmp_path) as replica:
        flow = replica.flow("f")
        for n in range(1500):
            fork = flow.update({"t": Text(f"a {n} z")}, checkpoint=False)
        for text in "A 1499 z", "a 1499 Z":
            flow.update(fork, {"t": Text(text)}, checkpoint=False)
    with seeded_replica(1, tmp_path) as replica:
        assert 0 < work(replica.flow("f").get) < 600
        assert replica.flow("f").get()["t"] == "A 1499 Z"


@pytest.mark.parametrize("join", [list, "".join])
def test_assigning_an_ever_longer_value_keeps_the_disk_linear(tmp_path, join):
    rng, items, ids = random.Random(0), [], []
    with seeded_replica(0, tmp_path) as replica:
        flow = replica.flow("f")
        for _ in range(200):
            items.append(rng.randbytes(1000).hex())
            ids.append(flow.update({"all": join(items)}, checkpoint=False))
        assert all(flow.get(ids[n])["all"] == join(items[: n + 1]) for n in range(0, 200, 13))
    assert (tmp_path / "flowstate.db").stat().st_size < 4 * 200 * 2000


def test_an_old_unmerged_branch_adds_nothing_to_finding_what_is_new(work):
    flow = seeded_replica(0).flow("f")
    flow.branch("old").update({"k": 1})
    for n in range(100):
        base = flow.get().id
        flow.update(base, {"a": n}), flow.update(base, {"b": n})
    store = flow.internal.flow
    before = store.tips()
    flow.update({"c": 1})
    assert 0 < work(lambda: store.graph.unseen(store.tips(), before)) < 10


def test_the_weave_of_writers_who_always_lag_stays_small():
    flow = seeded_replica(0).flow("f")
    lines = [[flow.update({"t": Text("[0] [1] [2]")})] * 3 for _ in range(3)]
    for n in range(100):
        for who, line in enumerate(lines):
            state = flow.get("+".join(other[-1 if other is line else -3] for other in lines))
            words = state["t"].split()
            words[who] = f"[{who}:{n}]"
            line.append(flow.update(state.id, {"t": Text(" ".join(words))}, checkpoint=False))
    assert flow.get()["t"] == "[0:99] [1:99] [2:99]"
    ((woven, _),) = flow.internal.flow.engine._weaver._weaves.values()
    assert len(woven.weave.views) < 100 and len(woven.weave._runs) < 150


def test_a_history_is_applied_as_it_arrives_so_its_first_read_replays_little(tmp_path, work):
    with closing(DirectFleet(tmp_path)) as fleet:
        a, b = fleet.device("a"), fleet.device("b")
        with (flow := a.flow("f")).queue() as queue:
            futures = [queue.put({"log": Append(n), "at": f"place-{n}-"}) for n in range(4000)]
        a.sync(), b.follow("*"), b.sync()
        b.host.drop_caches()  # as after a restart
        assert work(lambda: b.flow("f").get()) < 400
        assert b.flow("f").get().to_dict() == {"log": list(range(4000)), "at": "place-3999-"}
        assert b.flow("f").get(futures[1234].result())["at"] == "place-1234-"
        with flow.queue() as queue:
            for n in range(4000, 4300):
                queue.put({"log": Append(f"item-{n}-")})
        flow.erase("item-4100-")
        a.sync(), b.sync()
        assert b.flow("f").get()["log"][4000:] == [f"item-{n}-" for n in range(4000, 4300) if n != 4100]


def test_the_many_branches_that_one_member_sends_are_not_all_worked_out_on_arrival(tmp_path, work):
    with closing(DirectFleet(tmp_path)) as fleet:
        a, b = fleet.device("a"), fleet.device("b")
        with (flow := a.flow("f")).queue() as queue:
            written = [queue.put({"log": Append(n)}) for n in range(600)]
        a.sync(), b.follow("*"), b.sync()
        with flow.transaction():
            for n in range(150):
                flow.branch(f"b{n}", written[599 - 3 * n].result()).update({"n": n})
        a.sync()
        assert work(b.sync) < 2500
        assert b.flow("f").branch("b100").get().to_dict() == {"log": list(range(300)), "n": 100}


@pytest.mark.parametrize("seed", range(3))
def test_long_runs_of_appends_merge_in_one_order_however_often_they_were_read(seed):
    rng = random.Random(seed)
    with seeded_replica(seed) as replica:
        reader, writers = replica.flow("f"), [replica.flow("f") for _ in range(3)]
        for n in range(40):
            writer = rng.choice(writers)
            for _ in range(rng.choice([1, 3])):
                writer.update({"log": Append(*[(n, k) for k in range(rng.choice([1, 60, 127, 128, 300]))])})
            if rng.random() < 0.6:
                rng.choice([reader, reader, writer]).get()
        flow, items = replica.host.find("f"), []
        for first, last in flow.graph.unseen(flow.tips()).values():
            items += [(at, [decode(one.value) for one in found]) for at, found, _ in flow.operations(first, last)]
        items.sort(key=cmp_to_key(lambda one, other: -1 if flow.graph.listed_before(one[0], other[0]) else 1))
        assert reader.get()["log"] == [item for _, appended in items for item in appended]
