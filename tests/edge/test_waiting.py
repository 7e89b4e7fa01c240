"""What goes on while another process holds the folder's write lock."""

import asyncio
import fcntl
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from flowstate.edge import Append, AsyncReplica, Increment, Replica, UsageError

PATIENCE_S = 20  # a read that waits for the lock takes a minute


@contextmanager
def locked(folder):
    with open(folder / "flowstate.lock") as file:  # a second descriptor counts as another process
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def locked_by_sql(folder):
    with closing(sqlite3.connect(folder / "flowstate.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


class Planning:
    """An embedder, which tells that an update has been planned and is about to wait for its turn."""

    def __init__(self, folder):
        self._called = threading.Event()
        self.replica = Replica(folder, checkpoint_threshold=0.1, checkpoint_embedder=self._embed)
        self.flow = self.replica.flow("f")
        self.flow.update({"n": 1, "plan": "go north"}, checkpoint=True)

    def _embed(self, texts):
        self._called.set()
        return [[1.0]]

    def start_update(self, pool):
        future = pool.submit(self.flow.update, {"n": 2, "plan": "go south"})
        assert self._called.wait(PATIENCE_S)
        return future


def read_everything(replica, flow):
    state = flow.peek()
    with replica.index("notes"):
        pass
    assert not state.conflicts and replica.flows() == ["f"] and replica.status().nodes == replica.verify()
    assert flow.diff("root")[("n",)].after == replica.flow("f").get()["n"] == len(flow.history())
    return state["n"]


@pytest.mark.parametrize("locked", [locked, locked_by_sql])
def test_reads_go_on_while_updates_wait(tmp_path, locked):
    planning = Planning(tmp_path)
    with planning.replica as replica, ThreadPoolExecutor() as pool:
        flow = planning.flow
        with locked(tmp_path):
            updates = [planning.start_update(pool), pool.submit(flow.update, {"n": 3})]
            following = pool.submit(replica.follow, "other/*")
            assert pool.submit(read_everything, replica, flow).result(PATIENCE_S) == 1
            assert not any(one.done() for one in [*updates, following])
        following.result()
        written = [one.result() for one in updates]
        # One after the other, as without the wait: the second update does not conflict with the first.
        assert [node.id for node in flow.history()[1:]] == written
        assert read_everything(replica, flow) == 3


def test_awaited_reads_go_on_while_more_updates_wait_than_the_loop_has_threads(tmp_path):
    async def main():
        async with AsyncReplica(tmp_path, durability="normal") as replica:
            flow = await replica.flow("f")
            with locked(tmp_path):
                updates = asyncio.gather(*(flow.update({"n": Increment(1)}) for _ in range(40)))
                await asyncio.sleep(0)
                assert await asyncio.wait_for(flow.peek(), PATIENCE_S) == {}
            await updates
            assert await flow.get() == {"n": 40}

    asyncio.run(main())


@pytest.mark.parametrize("locked", [locked, locked_by_sql])
def test_a_read_does_not_wait_to_fill_the_cache_of_states(tmp_path, locked):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        for _ in range(40):
            flow.update({"n": Increment(1), "log": Append("x" * 10_000)})
    with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database:
        database.executescript("DELETE FROM snapshots; DELETE FROM pages")
    with Replica(tmp_path) as replica, ThreadPoolExecutor() as pool, locked(tmp_path):
        state = pool.submit(lambda: replica.flow("f").get().to_dict()).result(PATIENCE_S)
        assert state == {"n": 40, "log": ["x" * 10_000] * 40}


def test_closing_ends_a_waiting_update_and_writes_nothing(tmp_path):
    planning = Planning(tmp_path)
    with ThreadPoolExecutor() as pool, locked(tmp_path):
        update = planning.start_update(pool)
        pool.submit(planning.replica.close).result(PATIENCE_S)
        with pytest.raises(UsageError, match="is closed"):
            update.result(PATIENCE_S)
    with Replica(tmp_path) as replica:
        assert replica.flow("f").get()["n"] == 1
