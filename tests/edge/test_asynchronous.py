"""The same API with `await`."""

import asyncio
import inspect
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from programs import run_program
from servers import wait_until
from tallies import assert_all_there, tally

from flowstate.cloud import Service
from flowstate.cloud.aggregator import Aggregator
from flowstate.edge import (
    AsyncFlow,
    AsyncReplica,
    Flow,
    InvalidValue,
    NetworkError,
    Replica,
    UsageError,
)


@pytest.mark.parametrize(("blocking", "awaiting"), [(Replica, AsyncReplica), (Flow, AsyncFlow)])
def test_the_async_api_has_all_of_the_blocking_one(blocking, awaiting):
    apart = "index", "transaction", "open_internal"
    for name in (name for name in dir(blocking) if not name.startswith("_") and name not in apart):
        assert hasattr(awaiting, name), name
        assert inspect.iscoroutinefunction(getattr(awaiting, name)) == callable(getattr(blocking, name)), name


def test_an_async_update_passes_on_its_options(tmp_path):
    async def main():
        async with AsyncReplica(tmp_path) as replica:
            flow = await replica.flow("f")
            options = {"checkpoint": True, "meta": {"why": 1}, "origin": "user", "non_deterministic": True}
            node = await flow.node(await flow.update("root", {"x": 1}, **options))
            assert {name: getattr(node, name) for name in options} == options

    asyncio.run(main())


def test_tasks_write_together_and_get_the_same_errors(tmp_path):
    async def main():
        async with AsyncReplica(tmp_path, durability="normal") as replica:

            async def write(writer):
                flow = await replica.flow("f")
                for n in range(10):
                    await flow.update(tally(writer, n))

            await asyncio.gather(*map(write, range(40)))
            flow = await replica.flow("f")
            assert_all_there(await flow.get(), range(40), 10)
            with pytest.raises(InvalidValue):
                await flow.update({"x": object()})
        with pytest.raises(UsageError, match="closed"):
            await flow.get()

    asyncio.run(main())


def test_the_loop_runs_on_while_a_write_waits_and_a_cancelled_write_is_whole_or_absent(tmp_path):
    async def main():
        async with AsyncReplica(tmp_path) as replica:
            flow = await replica.flow("f")
            await flow.update(tally("a", 0))
            with closing(sqlite3.connect(tmp_path / "flowstate.db", check_same_thread=False)) as other:
                other.execute("BEGIN IMMEDIATE")
                rescue = threading.Timer(5, other.rollback)
                rescue.start()
                write = asyncio.create_task(flow.update(tally("a", 1)))
                await asyncio.sleep(0.1)
                assert flow.base and not write.done()
                assert other.in_transaction, "the loop stood still until the database was free"
                write.cancel()
                await asyncio.wait([write])
                reading = asyncio.create_task(flow.get())
                await asyncio.sleep(0.1)
                rescue.cancel()
            state = await reading
            assert_all_there(state, ["a"], await replica.verify())

    asyncio.run(main())


def test_an_async_watcher_runs_on_the_loop_and_may_await_the_flow(tmp_path):
    async def main():
        async with AsyncReplica(tmp_path) as replica:
            flow, heard = await replica.flow("f"), asyncio.Queue()

            async def callback(change):
                await heard.put((threading.current_thread(), await flow.diff(change.previous, change.state.id)))

            await flow.watch(callback)
            await asyncio.to_thread(run_program, "Replica(sys.argv[1]).flow('f').update({'x': 1})", tmp_path)
            thread, differences = await asyncio.wait_for(heard.get(), 20)
            assert thread is threading.current_thread() and differences[("x",)].after == 1

    asyncio.run(main())


def test_an_async_replica_that_was_closed_unused_stays_closed(tmp_path):
    async def main():
        replica = AsyncReplica(tmp_path)
        await replica.close()
        with pytest.raises(UsageError, match="closed"):
            await replica.flow("f")

    asyncio.run(main())


def test_syncs_that_wait_for_the_network_hold_up_no_async_write(tmp_path, nats_server):
    async def main(token):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        async with AsyncReplica(tmp_path / "a") as replica:
            await replica.join(token, name="a")
            flow = await replica.flow("f")
            nats_server.kill()
            for _ in range(2):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(replica.sync(timeout=8), 0.1)
            await asyncio.wait_for(flow.update({"x": 1}), 5)
            with pytest.raises(NetworkError):
                await replica.sync(timeout=0.1)

    with Aggregator.create(tmp_path / "fleet", nats=nats_server.url) as aggregator, Service(aggregator) as service:
        assert service.wait_connected(20)
        asyncio.run(main(aggregator.invite()))


def test_a_write_after_a_cancelled_read_does_not_replace_what_nobody_saw():
    async def main():
        async with AsyncReplica(":memory:") as replica:
            flow = await replica.flow("f")
            await (await replica.flow("f")).update({"dose": 10})
            reading = asyncio.ensure_future(flow.get())
            await asyncio.sleep(0)
            wait_until(lambda: flow.base != "root")  # the read is over, and the loop has yet to hear of it
            reading.cancel()
            await asyncio.wait([reading])
            assert reading.cancelled()
            await flow.update({"dose": 20})
            assert sorted(side.value for side in (await flow.get()).conflicts["dose",]) == [10, 20]

    asyncio.run(main())
