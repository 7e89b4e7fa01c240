"""`update(key=)`."""

import asyncio
import sqlite3
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from flowstate.edge import (
    Append,
    AsyncReplica,
    Increment,
    InvalidValue,
    LeaseLost,
    Patch,
    Redaction,
    Replica,
    UsageError,
)
from flowstate.simulations import Crashed, Simulation
from flowstate.sync.flow import retries

ONE = {"n": Increment(1)}


def test_a_repeat_writes_nothing_after_a_restart_and_a_rewind(tmp_path):
    with Replica(tmp_path) as replica:
        first = replica.flow("f").update({**ONE, "grid": np.zeros((600, 600)), "s": {"a", "b"}}, key="a")
    with Replica(tmp_path) as replica:
        flow, again = replica.flow("f"), {"s": {"b", "a"}, "grid": np.zeros((600, 600)), **ONE}
        assert flow.update(again, key="a") == first and flow.get()["n"] == 1
        with pytest.raises(UsageError, match="another update"):
            flow.update({**again, "grid": np.ones((600, 600))}, key="a")
        rewound = flow.rewind("root")
        assert flow.update(again, key="a") == first and flow.get().id == rewound
        assert first not in (flow.branch("b").update(ONE, key="a"), replica.flow("g").update(ONE, key="a"))


def test_replicas_of_one_folder_write_each_key_once(tmp_path):
    with Replica(tmp_path, durability="normal") as one, Replica(tmp_path, durability="normal") as other:
        flows = [replica.flow("f") for replica in (one, other, one)]
        with ThreadPoolExecutor(3) as pool:
            ids = list(pool.map(lambda flow: [flow.update(ONE, key=str(n)) for n in range(30)], flows))
        assert ids[0] == ids[1] == ids[2] and flows[0].get()["n"] == 30


def test_a_write_that_failed_leaves_its_key_free():
    flow = Replica(":memory:").flow("f")
    for delta, key in ({"n": object()}, "a"), (ONE, ""), (ONE, 5), (ONE, "x" * 5000):
        with pytest.raises(InvalidValue):
            flow.update(delta, key=key)
    with pytest.raises(KeyError), flow.transaction():
        flow.update(ONE, key="a")
        raise KeyError
    flow.update(ONE, key="a")
    assert len(flow.history()) == flow.get()["n"] == 1


@pytest.mark.parametrize("boundary", [0, 1])
@pytest.mark.parametrize("name", ["a", "cloud"])
def test_a_retry_after_a_crash_counts_once(name, boundary):
    with Simulation(["a"], live=False) as sim:
        flow = sim[name].flow("f")
        sim.crash(name, boundary=boundary)
        with pytest.raises(Crashed):
            flow.update(ONE, key="a")
        sim.run(10)
        sim[name].flow("f").update(ONE, key="a")
        assert sim[name].flow("f").get()["n"] == 1
        sim.check()


def test_a_key_outlives_a_trim_and_belongs_to_its_device():
    with Simulation(["a", "b"]) as sim:
        flow = sim["a"].flow("f", keep_s=0)
        ids = [flow.update(ONE, key=str(n)) for n in range(100)]
        sim.run(60)
        sim["a"].compact()
        assert sim["a"].status().nodes < 100
        assert flow.update(ONE, key="0") == ids[0]
        sim["b"].flow("f").update(ONE, key="0")
        sim.settle()
        assert flow.get()["n"] == 101


def test_only_the_newest_keys_are_kept(monkeypatch):
    monkeypatch.setattr(retries, "MAX_REMEMBERED_KEYS", 2)
    flow = Replica(":memory:").flow("f")
    for key in "abcbca":
        flow.update(ONE, key=key)
    assert flow.get()["n"] == 4


def test_an_erasure_leaves_no_hash_of_a_delta_and_a_repeat_brings_nothing_back(tmp_path):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        first = flow.update({"who": "Ada Byron"}, key="a")
        with closing(sqlite3.connect(tmp_path / "flowstate.db")) as other:
            ((digest,),) = other.execute("SELECT delta FROM update_keys").fetchall()
        flow.erase("Ada Byron")
        assert flow.update({"who": "Ada Byron"}, key="a") == first and "who" not in flow.get()
    assert not any(digest in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


@pytest.mark.parametrize("redact", [None, Redaction()])
def test_the_queue_and_await_take_keys(redact):
    async def main():
        async with AsyncReplica(":memory:", redact=redact) as replica:
            flow, delta = await replica.flow("f"), {"log": Append("to ada@example.com")}
            with await flow.queue() as queue:
                puts = [queue.put(delta, key=key) for key in ("a", None, "a", "b", "b")]
                first = await flow.update(delta, key="a")
            assert puts[0].result() == puts[2].result() == first
            return len((await flow.get())["log"])

    assert asyncio.run(main()) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [(Patch(range(2), 1), Patch(range(1), 1)), (Patch(np.s_[:2], deque([1, 2])), Patch(np.s_[:2], deque([1, 3])))],
)
def test_another_patch_does_not_pass_for_a_repeat(first, second):
    flow = Replica(":memory:").flow("f")
    flow.update({"map": np.zeros(3)})
    assert flow.update({"map": first}, key="a") == flow.update({"map": first}, key="a")
    with pytest.raises(UsageError, match="another update"):
        flow.update({"map": second}, key="a")


def test_a_repeat_under_a_lease_does_not_make_it_forget_its_later_writes():
    with Simulation(["a"], live=False) as sim:
        flow = sim["a"].flow("f")
        with flow.claim("task") as lease:
            first = lease.update({"task": "begun"}, key="begin")
            lease.update({"task": "done"})
            assert lease.update({"task": "begun"}, key="begin") == first
            flow.update(first, {"note": 1})
            lease.update({"task": "checked"})
        assert flow.get()["task"] == "checked" and not flow.get().conflicts


def test_a_repeat_of_a_stale_write_says_so_and_leaves_the_new_lease_alone():
    with Simulation(["a"], live=False) as sim:
        flow = sim["a"].flow("f")
        first = flow.claim("n").update(ONE, key="a")
        sim.cloud.break_claim("f", "n")
        with flow.claim("n") as lease:
            with pytest.raises(LeaseLost, match="earlier lease") as caught:
                lease.update(ONE, key="a")
            lease.update(ONE, key="b")
        assert caught.value.node == first and flow.get()["n"] == 1
