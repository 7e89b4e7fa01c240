import asyncio
import random
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from flowstate.edge import (
    DELETE,
    Add,
    Append,
    Atomic,
    Increment,
    InvalidValue,
    LimitExceeded,
    QueueFull,
    Redaction,
    Replica,
    Text,
    UsageError,
    WritesLost,
)
from flowstate.sync.history.bases.cuts import Cut
from flowstate.sync.history.bases.trimming import trim


@pytest.fixture
def replica(tmp_path):
    with Replica(tmp_path / "robot", durability="normal") as replica:
        yield replica


def random_delta(rng, n):
    return rng.choice(
        [
            *[{"tick": n, "pose": [rng.random() for _ in range(7)]}] * 6,
            {"log": Append({"n": n, "text": "word " * rng.randrange(900)})},
            {"count": Increment(2), "seen": Add(n % 7)},
            {"plan": Text(f"go to {n % 5} and wait"), ("arm", "grip"): n % 3},
            {"arm": {"grip": 1, "tool": Atomic({"id": n})}},
            {"tick": DELETE},
            {},
            {"blob": rng.randbytes(20_000)} if n % 9 == 0 else {"tick": n},
        ]
    )


@pytest.mark.parametrize("seed", range(2))
def test_queued_writes_give_the_states_and_checkpoints_that_updates_do(replica, tmp_path, seed):
    rng, queued, plain = random.Random(seed), replica.flow("queued"), replica.flow("plain")
    deltas = [(random_delta(rng, n), False if n < 20 else None) for n in range(600)]
    with queued.queue() as queue, plain.transaction():  # which holds the thread up, so that groups are full
        futures = [queue.put(delta, checkpoint=checkpoint) for delta, checkpoint in deltas]
        expected = [plain.update(delta, checkpoint=checkpoint) for delta, checkpoint in deltas]
    replica.close()
    with Replica(tmp_path / "robot") as again:
        queued, plain = again.flow("queued"), again.flow("plain")
        assert again.verify() == 1200
        assert [node.id for node in queued.history()] == [future.result(0) for future in futures]
        assert [node.checkpoint for node in queued.history()] == [node.checkpoint for node in plain.history()]
        for n in [*rng.sample(range(600), 15), 599]:
            assert queued.get(futures[n].result()).to_dict() == plain.get(expected[n]).to_dict()


def test_a_loop_may_reuse_its_buffers(replica):
    flow, pose, path, scan = replica.flow("f"), np.zeros(3), [], np.zeros(300_000)
    with flow.queue() as queue, flow.transaction():
        futures = []
        for n in range(3):
            pose[:], scan[:] = n, n
            path.append([n])
            futures.append(queue.put({"pose": pose, "path": path, "log": Append({"at": path}), "scan": scan}, time=n))
    for n, future in enumerate(futures):
        state = flow.get(future.result(0))
        assert state["pose"].tolist() == [n] * 3 and set(state["scan"][::1000]) == {n}
        assert state["path"] == state["log"][-1]["at"] == [[k] for k in range(n + 1)]
        assert flow.node(state.id).time.timestamp() == n


@pytest.mark.parametrize("limit", [{"max_writes": 3}, {"max_bytes": 3500}])
def test_a_full_queue_refuses_and_loses_nothing_that_it_took(replica, limit):
    flow = replica.flow("f")
    with flow.queue(**limit) as queue:
        with flow.transaction():
            futures = [queue.put({"log": Append(str(n) * 1000)}) for n in range(3)]
            with pytest.raises(QueueFull, match="3 writes"):
                queue.put({"log": Append("x" * 1000)})
            assert queue.pending == 3 and not any(future.done() for future in futures)
            with pytest.raises(UsageError, match="inside a transaction"):
                queue.flush()
        for n in range(3, 10):
            queue.put({"log": Append(str(n) * 1000)}, timeout=None)
    assert [item[0] for item in flow.get()["log"]] == list("0123456789")
    with pytest.raises(UsageError, match="closed"):
        queue.put({"a": 1})


def test_a_bad_write_fails_alone_and_is_reported_once(replica):
    flow = replica.flow("f")
    queue = flow.queue()
    with flow.transaction():
        futures = [queue.put({"name": Increment() if n == 40 else "x", "log": Append(n)}) for n in range(80)]
    assert isinstance(futures[40].exception(30), InvalidValue)
    with pytest.raises(WritesLost, match=r"1 of the writes.*cannot apply Increment"):
        queue.put({"refused": True})
    queue.flush()
    assert flow.get().to_dict() == {"name": "x", "log": [n for n in range(80) if n != 40]}
    queue.put({"name": Append(1)})
    with pytest.raises(WritesLost):
        replica.close()
    with pytest.raises(UsageError, match="closed"):
        flow.get()


def test_what_can_never_be_stored_is_refused_at_once(replica):
    queue, loop, huge = replica.flow("f").queue(max_bytes=100_000), [], [0]
    loop.append(loop)
    for _ in range(50):
        huge = [huge, huge]
    for delta, error in ({"a": object()}, InvalidValue), ({"a": loop}, LimitExceeded), ({"a": huge}, LimitExceeded):
        with pytest.raises(error):
            queue.put(delta)
    with pytest.raises(InvalidValue, match="time"):
        queue.put({}, time=float("nan"))
    assert queue.pending == 0


def test_a_queued_write_replaces_only_what_had_been_read_when_it_was_put(replica):
    flow, other = replica.flow("f"), replica.flow("f")
    with flow.queue() as queue, flow.transaction():
        other.update({"read": "theirs"})
        flow.get()
        queue.put({"read": "ours", "unread": "ours"})
        other.update({"unread": "theirs"})
        flow.get()
    assert flow.peek()["read"] == "ours" and list(flow.peek().conflicts) == [("unread",)]
    flow.update({"unread": "last"})  # the handle has read the one, and written the other
    assert not flow.peek().conflicts


def test_threads_share_a_queue_and_each_keeps_its_order(replica):
    flow = replica.flow("f")
    with flow.queue(max_writes=50) as queue:

        def write(name):
            for n in range(200):
                queue.put({name: Append(n)}, timeout=None)

        threads = [threading.Thread(target=write, args=(name,)) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert flow.get().to_dict() == {name: list(range(200)) for name in "abc"}


def test_a_queue_goes_on_while_its_flow_is_trimmed(replica):
    flow, host = replica.flow("f"), replica.host
    with flow.queue() as queue:
        for n in range(900):
            written = queue.put({"count": Increment(), "tick": n})
            if n % 300 == 150:
                queue.put({}).result(30), queue.put({})
                assert trim(host, host.find("f"), Cut(generation=n - 20))
    assert flow.get(written.result()).to_dict() == {"count": 900, "tick": 899} and 0 < replica.verify() < 300


def test_a_write_can_be_awaited_and_is_kept_if_its_waiter_gives_up(replica):
    async def main(queue):
        with flow.transaction():
            written = queue.put({"a": 1})
            written.add_done_callback(called.append)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(written, 0.01)
        return written, await written

    flow, called = replica.flow("f"), []
    with flow.queue() as queue:
        written, state = asyncio.run(main(queue))
    assert flow.get(state)["a"] == 1 and called == [written] and written.exception(0) is None


def test_queued_writes_are_redacted(tmp_path):
    with Replica(tmp_path, redact=Redaction()) as replica, (flow := replica.flow("f")).queue() as queue:
        state = queue.put({"to": "ada@example.com"}, meta={"by": "ada@example.com"}).result(30)
        assert flow.get(state)["to"] == flow.node(state).meta["by"] == "[email]"


@pytest.mark.parametrize("end", ["pass", "futures[-1].result(); os.kill(os.getpid(), 9)"])
def test_writes_survive_an_exit_without_close_and_a_kill_once_they_are_durable(tmp_path, end):
    program = f"""
import os, sys
from flowstate.edge import Append, Replica
queue = Replica(sys.argv[1]).flow("f").queue()
futures = [queue.put(dict(log=Append(n))) for n in range(700)]
{end}"""
    subprocess.run([sys.executable, "-c", program, tmp_path], timeout=120)
    with Replica(tmp_path) as replica:
        assert replica.verify() == 700 and replica.flow("f").get()["log"] == list(range(700))


def test_writes_survive_the_end_of_a_multiprocessing_child(tmp_path):
    (tmp_path / "program.py").write_text("""
import multiprocessing, sys
from flowstate.edge import Append, Replica
def record(folder):
    queue = Replica(folder).flow("f").queue()
    for n in range(700):
        queue.put(dict(log=Append(n)))
if __name__ == "__main__":
    multiprocessing.get_context("fork").Process(target=record, args=[sys.argv[1]]).start()""")
    subprocess.run([sys.executable, tmp_path / "program.py", tmp_path / "robot"], timeout=120, check=True)
    with Replica(tmp_path / "robot") as replica:
        assert replica.flow("f").get().get("log") == list(range(700))


def test_other_writes_to_the_flow_come_after_what_was_put_before_them(replica):
    flow = replica.flow("f")
    with flow.queue() as queue:

        def drive(**more):
            for n in range(50):
                queue.put({"speed": n + 1, **more})

        drive()
        stopped = flow.update({"speed": 0})
        queue.flush()
        assert flow.peek()["speed"] == 0 and not flow.peek().conflicts
        drive()
        flow.rewind(stopped)
        queue.flush()
        assert flow.peek()["speed"] == 0
        drive(note="a secret")
        replica.flow("f").erase("a secret")
    assert "note" not in flow.peek()


def test_callbacks_of_two_queues_may_write_to_their_flow(replica):
    flow = replica.flow("f")
    with flow.queue() as one, flow.queue() as other, flow.transaction():
        for queue in [one, other] * 20:
            queue.put({}).add_done_callback(lambda _: flow.update({"called": Increment()}))
    assert flow.get()["called"] == 40


def test_a_write_that_is_done_has_left_its_room(replica):
    flow, later = replica.flow("f"), []
    with flow.queue(max_writes=1) as queue:
        with flow.transaction():
            queue.put({"a": 1}).add_done_callback(lambda _: later.append(queue.put({"a": 2})))
        queue.flush()
        assert flow.get(later[0].result(30))["a"] == 2 and queue.pending == 0


def test_waiting_for_a_write_inside_a_transaction_is_refused_since_it_would_never_end(replica):
    flow = replica.flow("f")
    with flow.queue() as queue, flow.transaction(), pytest.raises(UsageError, match="inside a transaction"):
        queue.put({"a": 1}).result(2)


@pytest.mark.parametrize("delta", [{"k" * 200_000: 1}, {("a", "k" * 200_000): 1}, {"a": "🤖" * 50_000}])
def test_keys_and_wide_characters_count_towards_the_bytes(replica, delta):
    with replica.flow("f").queue(max_bytes=100_000) as queue, pytest.raises(LimitExceeded, match="max_bytes"):
        queue.put(delta)


def test_ctrl_c_anywhere_in_put_loses_no_later_write(replica):
    flow, calls, limit = replica.flow("f"), 0, 0

    def interrupt(frame, event, _):
        """Python looks for signals after each call."""
        nonlocal calls
        calls += event == "c_return" and frame.f_code.co_name == "put"
        if calls > limit:
            raise KeyboardInterrupt

    with flow.queue() as queue:
        while calls >= limit:
            calls, limit = 0, limit + 1
            sys.setprofile(interrupt)
            with suppress(KeyboardInterrupt):
                queue.put({"moving": True})
            sys.setprofile(None)
            last = queue.put({"moving": False})
            last.result(5)
            queue.flush()
            assert queue.pending == 0


def test_a_secret_in_pieces_is_redacted_whole_when_its_group_is_tried_again(tmp_path):
    with Replica(tmp_path, redact=Redaction()) as replica, (flow := replica.flow("f")).queue() as queue:
        for piece in "write to ada", "@exam", "ple.com":
            queue.put({"said": Append(piece), "name": "x"}).result(30)
        with flow.transaction():
            queue.put({}), time.sleep(0.1)  # the thread takes this one and waits, so the rest are one group
            written = [queue.put({"said": Append(piece)}) for piece in (".au", " or bob@exa", "mple.org", " soon")]
            queue.put({"name": Increment()})
        with pytest.raises(WritesLost):
            queue.flush()
        assert "".join(flow.get(written[-1].result())["said"]) == "write to [email] or [email] soon"
