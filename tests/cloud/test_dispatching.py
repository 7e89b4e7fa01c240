"""A program on the aggregator: it makes flows, watches them and waits on the feed. Its devices may only read."""

import asyncio
import queue
import threading

import pytest

from flowstate.cloud import Aggregator, backup
from flowstate.edge import AsyncReplica, InvalidValue, NotAllowed, Replica, UnknownFlow, UsageError
from flowstate.simulations import Simulation

NOWHERE = "nats://127.0.0.1:1"


def test_a_dispatcher_runs_on_the_cloud_and_again_after_a_crash():
    heard = []

    def dispatcher(cloud):
        tasks, cursor = cloud.flow("tasks"), None
        while True:
            for change in cloud.changes(cursor, wait_s=1000):
                cursor = change.cursor
                if change.flow.startswith("robots/"):
                    heard.append(sim.now)
                    tasks.get()
                    tasks.update({change.author: cloud.flow(change.flow).get(change.state)["wants"]})

    with Simulation(["a", "b"]) as sim:
        sim.spawn("cloud", dispatcher)
        sim.run(5)
        sim["a"].flow("robots/a").update({"wants": 1})
        sim.run(5)
        assert 5 < heard[0] < 6 and sim.cloud.flow("tasks").get().to_dict() == {"a": 1}
        sim.crash("cloud")
        sim["b"].flow("robots/b").update({"wants": 2})
        tasks = sim["b"].flow("tasks")
        sim.run(120)
        assert tasks.get().to_dict() == {"a": 1, "b": 2}
        sim.check()


def test_an_empty_flow_of_the_cloud_lets_devices_settle():
    with Simulation(["a"]) as sim:
        with pytest.raises(UnknownFlow):
            sim.cloud.flow("tasks", create=False)
        sim.cloud.flow("tasks")
        sim["a"].follow("*")
        sim["a"].sync()
        start = sim.now
        assert sim.cloud.changes(wait_s=7) == [] and sim.now == pytest.approx(start + 7)
        sim.check()


@pytest.mark.parametrize("watcher", ["cloud", "c"])
def test_a_pattern_reports_old_and_new_flows_and_only_new_conflicts(watcher):
    with Simulation(["a", "b", "c"]) as sim:
        sim["c"].follow("robots/*")
        a, b = sim["a"].flow("robots/a"), sim["b"].flow("robots/a")
        a.update({"x": 1}), b.update({"x": 2})
        sim.settle()
        before, seen = sim.cloud.flow("robots/a").get().id, []
        with sim[watcher].watch("robots/*", seen.append):
            sim["a"].flow("other").update({"n": 1})
            sim.settle()
            assert seen == []
            a.update({"y": 1})
            sim.settle()
            sim["b"].flow("robots/b").update({"n": 1})
            sim.settle()
            assert [(one.flow, one.previous, one.new_conflicts) for one in seen] == [
                ("robots/a", before, {}),
                ("robots/b", "root", {}),
            ]
            b.update({"y": 2})
            sim.settle()
            assert list(seen[-1].new_conflicts) == [("y",)]
        count = len(seen)
        a.update({"z": 1})
        sim.settle()
        assert len(seen) == count


def test_watchers_and_the_feed_notice_another_process(tmp_path, database):
    with (
        Aggregator.create(tmp_path / "fleet", NOWHERE, database=database) as one,
        Aggregator(tmp_path / "fleet") as other,
    ):
        by_name, by_pattern = queue.Queue(), queue.Queue()
        one.flow("tasks").watch(by_name.put)
        one.watch("t*", by_pattern.put)
        writer = threading.Timer(0.05, lambda: other.flow("tasks").update({"n": 1}, key="k"))
        writer.start()
        assert [change.flow for change in one.changes(wait_s=30)] == ["tasks"]
        assert by_name.get(timeout=30).state["n"] == by_pattern.get(timeout=30).state["n"] == 1
        writer.join()
        assert one.flow("tasks").update({"n": 1}, key="k") == other.flow("tasks").get().id
        backup(one, tmp_path / "copy")
        with Aggregator(tmp_path / "copy") as copy:
            assert copy.flow("tasks").update({"n": 1}, key="k") == other.flow("tasks").get().id
        with pytest.raises(InvalidValue, match="wait_s"):
            one.changes(wait_s=-1)


def test_watchers_hear_nothing_while_a_restore_is_held_and_everything_after_it(tmp_path):
    with Aggregator.create(tmp_path / "fleet", NOWHERE) as aggregator:
        backup(aggregator, tmp_path / "copy")
    with Aggregator(tmp_path / "copy") as copy:
        heard, tasks = queue.Queue(), copy.flow("tasks")
        tasks.watch(heard.put), copy.watch("*", heard.put)
        tasks.update({"n": 1})
        with pytest.raises(queue.Empty):
            heard.get(timeout=0.4)
        copy.confirm_restore()
        assert [heard.get(timeout=10).state["n"] for _ in range(2)] == [1, 1]


def test_a_pattern_is_watched_with_await():
    async def main():
        async with AsyncReplica(":memory:") as replica:
            seen = asyncio.Queue()
            await replica.watch("a/*", seen.put)
            await (await replica.flow("a/1")).update({"n": 1})
            return (await asyncio.wait_for(seen.get(), 30)).state["n"]

    assert asyncio.run(main()) == 1
    with Replica(":memory:") as replica, pytest.raises(UsageError, match="function"):
        replica.watch("a/*", None)


def test_a_device_that_may_only_read_changes_nothing():
    with Simulation([]) as sim:
        robot = sim.add_device("robot", allow=["robots/*"], read=["tasks"])
        viewer = sim.add_device("viewer", read=["*"])
        node = sim.cloud.flow("tasks").update({"t1": "open"})
        sim.cloud.flow("wages").update({"n": 1})
        robot.follow("*"), viewer.follow("*")
        robot.flow("robots/1").update({"at": 3})
        sim.settle()
        assert robot.flows() == ["robots/1", "tasks"] and viewer.flows() == ["robots/1", "tasks", "wages"]
        for tasks in robot.flow("tasks"), viewer.flow("tasks"):
            for write, given in (tasks.rewind, "root"), (tasks.update, {}), (tasks.erase, "open"), (tasks.branch, "b"):
                with pytest.raises(NotAllowed, match="only reading"):
                    write(given)
            assert tasks.get().id == node
        assert [(one.allow, one.read) for one in sim.cloud.devices()] == [(("robots/*",), ("tasks",)), ((), ("*",))]
        with pytest.raises(InvalidValue, match="erasing is writing"):
            sim.cloud.invite(read=["*"], may_erase=True)
        sim.check()


def test_the_aggregator_refuses_what_a_reader_wrote_before_it_joined():
    with Simulation([], live=False) as sim:
        robot = sim.add_device("robot", join=False)
        robot.flow("tasks").update({"t1": "mine"})
        node = sim.cloud.flow("tasks").update({"t1": "open"})
        robot.join(sim.cloud.invite(read=["tasks"]), "robot")
        with pytest.raises(NotAllowed):
            robot.sync()
        assert sim.cloud.flow("tasks").get().id == node
