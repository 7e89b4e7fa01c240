"""Threads and processes that share one folder."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from queue import Empty, Queue

import pytest
from programs import finish, program, run_program
from servers import wait_until
from tallies import assert_all_there, tally

from flowstate.cloud import Service
from flowstate.cloud.aggregator import Aggregator
from flowstate.edge import (
    Increment,
    Replica,
    UnknownFlow,
    UsageError,
)


@pytest.fixture(autouse=True)
def _threads_switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def in_threads(work, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(work, arguments))


def tell(processes, line):
    for process in processes:
        print(line, file=process.stdin, flush=True)


OPENER = """
    print("ready")
    for folder in sys.stdin:
        with Replica(folder.strip()) as replica:
            replica.flow("f").update({"count": Increment(1)})
            print(replica.key)
"""


def test_eight_processes_open_one_new_folder_at_once(tmp_path):
    with ExitStack() as stack:
        processes = [stack.enter_context(program(OPENER)) for _ in range(8)]
        assert {process.stdout.readline() for process in processes} == {"ready\n"}
        for attempt in range(5):
            folder = tmp_path / str(attempt) / "new"
            tell(processes, folder)
            keys = {process.stdout.readline().strip() for process in processes}
            with Replica(folder) as replica:
                assert keys == {replica.key}
                assert replica.flow("f").get()["count"] == replica.verify() == 8
            assert not list(folder.glob(".*"))


WRITER = """
    from concurrent.futures import ThreadPoolExecutor
    with Replica(sys.argv[1], durability="normal") as replica:
        def write(writer):
            flow = replica.flow("f")
            for n in range(int(sys.argv[3])):
                if n % 3 == 0:
                    flow.get()
                flow.update({"count": Increment(1), "log": Append((writer, n)), ("last", writer): n})
        print("ready")
        sys.stdin.readline()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(write, [sys.argv[2] + "1", sys.argv[2] + "2"]))
"""


def test_threads_of_several_processes_write_one_flow_while_a_reader_sees_only_whole_updates(tmp_path):
    with ExitStack() as stack:
        replica = stack.enter_context(Replica(tmp_path))
        flow, seen = replica.flow("f"), {}
        processes = [stack.enter_context(program(WRITER, tmp_path, name, 60)) for name in "abc"]
        assert {process.stdout.readline() for process in processes} == {"ready\n"}
        tell(processes, "go")
        count = 0
        while any(process.poll() is None for process in processes):
            state = flow.get()
            assert count <= state.get("count", 0) == len(state.get("log", []))
            count, seen[state.id] = state.get("count", 0), state.to_dict()
            # Nothing is wrong with the folder, so a check that runs beside the writers must say so.
            assert count <= replica.verify() and count <= replica.status().nodes
            time.sleep(0.005)
        assert [process.returncode for process in processes] == [0, 0, 0]
        assert_all_there(flow.get(), ["a1", "a2", "b1", "b2", "c1", "c2"], 60)
    with Replica(tmp_path) as replica:
        assert {state_id: replica.flow("f").get(state_id).to_dict() for state_id in seen} == seen


@pytest.mark.parametrize("shared", ["handle", "replica", "folder", "memory"])
def test_threads_lose_no_update_whatever_they_share(tmp_path, shared):
    with Replica(":memory:" if shared == "memory" else tmp_path, durability="normal") as replica:
        handle = replica.flow("f")

        def write(writer):
            with ExitStack() as stack:
                own = stack.enter_context(Replica(tmp_path, durability="normal")) if shared == "folder" else replica
                flow = handle if shared == "handle" else own.flow("f")
                for n in range(40):
                    state = flow.get()
                    assert state.get("count", 0) == len(state.get("log", []))
                    flow.update(state.id, tally(writer, n))

        in_threads(write, range(6))
        assert_all_there(handle.get(), range(6), 40)
        assert len(handle.history()) == 240 == replica.verify()


def test_what_another_process_wrote_unread_is_a_conflict_and_not_overwritten(tmp_path):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        flow.update({"k": "first"})
        run_program("Replica(sys.argv[1]).flow('f').update({'k': 'theirs'})", tmp_path)
        assert flow.peek()["k"] == "theirs"
        flow.update({"k": "ours"})
        assert sorted(side.value for side in flow.get().conflicts[("k",)]) == ["ours", "theirs"]


def test_another_processes_flows_branches_and_rewinds_are_seen_without_reopening(tmp_path):
    source = """
        replica = Replica(sys.argv[1])
        replica.flow("new").update({"big": bytes(range(256)) * 1000})
        flow = replica.flow("f")
        flow.branch("side").update({"y": 1})
        flow.rewind(sys.argv[2])
    """
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        first, _ = flow.update({"x": 1}), flow.update({"x": 2})
        with pytest.raises(UnknownFlow):
            replica.flow("new", create=False)
        assert flow.branches() == ["main"]
        run_program(source, tmp_path, first)
        assert replica.flow("new", create=False).get()["big"] == bytes(range(256)) * 1000
        assert flow.get().to_dict() == {"x": 1}
        assert flow.branch("side").get().to_dict() == {"x": 2, "y": 1}


def test_a_writer_that_is_stuck_blocks_no_reader_and_once_killed_no_writer(tmp_path):
    source = """
        import time
        from flowstate.sync.environment import Environment
        def connect(path):
            global connection
            connection = Environment().connect(path)
            return connection
        flow = Replica(sys.argv[1], environment=Environment(connect=connect)).flow("f")
        connection.set_trace_callback(lambda sql: sql == "COMMIT" and (print("stuck"), time.sleep(600)))
        flow.update({"x": "never"})
    """
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        flow.update({"x": 1})

        def open_and_read():
            with Replica(tmp_path, create=False) as other:
                return other.flow("f", create=False).get()["x"]

        with ThreadPoolExecutor(1) as pool, program(source, tmp_path) as writer:
            assert writer.stdout.readline() == "stuck\n"
            assert pool.submit(lambda: flow.get()["x"]).result(10) == 1
            assert pool.submit(open_and_read).result(10) == 1
        flow.update({"x": 2})
        assert flow.get().to_dict() == {"x": 2} and replica.verify() == 2


def test_a_forked_child_is_told_to_reopen_and_then_can(tmp_path):
    source = """
        with Replica(sys.argv[1]) as replica:
            flow = replica.flow("f")
            flow.update({"count": Increment(1)})
            if not os.fork():
                try:
                    flow.update({"count": Increment(100)})
                except UsageError as error:
                    print(error)
                with Replica(sys.argv[1]) as own:
                    own.flow("f").update({"count": Increment(1)})
                sys.exit()
            os.wait()
            flow.update({"count": Increment(1)})
            print(flow.get()["count"], replica.verify())
    """
    refusal, outcome = run_program(source, tmp_path)
    assert "fork" in refusal and outcome == "3 3"


def test_a_forked_child_keeps_its_updates_when_the_parent_closes_first(tmp_path):
    source = """
        replica = Replica(sys.argv[1])
        replica.flow("f").update({"count": Increment(1)})
        (opened, has_opened), (closed, has_closed) = os.pipe(), os.pipe()
        if not os.fork():
            flow = Replica(sys.argv[1]).flow("f")
            os.write(has_opened, b".")
            os.read(closed, 1)
            print(flow.update({"count": Increment(1)}))
            os._exit(0)
        os.close(has_opened)
        os.read(opened, 1)
        replica.close()
        os.write(has_closed, b".")
        os.wait()
    """
    (returned,) = run_program(source, tmp_path)
    with Replica(tmp_path) as replica:
        assert replica.flow("f").get().id == returned


def test_closing_under_busy_threads_gives_each_a_typed_error_and_keeps_what_returned(tmp_path):
    replica, returned = Replica(tmp_path, durability="normal"), []

    def work(writer):
        with pytest.raises(UsageError, match="closed"):
            while True:
                flow = replica.flow("f")
                returned.append(flow.update({"count": Increment(1)}))
                flow.history(limit=2), replica.status(), replica.flows()

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(work, range(4))
        try:
            wait_until(lambda: len(returned) > 40)
        finally:
            replica.close()
        list(results)
    replica.close()
    with Replica(tmp_path) as replica:
        assert {node.id for node in replica.flow("f").history()} == set(returned)


def test_a_watcher_hears_of_another_processes_write_and_of_the_conflict_it_makes(tmp_path):
    with Replica(tmp_path) as replica:
        flow, changes = replica.flow("f"), Queue()
        ours = flow.update({"k": "ours"})
        flow.watch(changes.put)
        source = """
            replica = Replica(sys.argv[1])
            replica.flow("other").update({"k": 1})
            replica.flow("f").update("root", {"k": "theirs"})
        """
        run_program(source, tmp_path)
        change = changes.get(timeout=20)
        assert (change.flow, change.previous, flow.base) == ("f", ours, ours)
        assert sorted(side.value for side in change.new_conflicts[("k",)]) == ["ours", "theirs"]
        flow.update({"unrelated": 1})
        later = changes.get(timeout=20)
        assert (later.previous, later.new_conflicts) == (change.state.id, {})


def test_a_watcher_can_account_for_every_node_of_a_burst_exactly_once(tmp_path):
    with Replica(tmp_path) as replica, program(WRITER, tmp_path, "a", 50) as writer:
        flow, heard = replica.flow("f"), []
        flow.watch(lambda change: heard.extend(flow.history(change.state.id, since=change.previous)))
        assert writer.stdout.readline() == "ready\n"
        tell([writer], "go")
        for n in range(50):
            flow.update(tally("here", n))
        finish(writer)
        wait_until(lambda: len(heard) >= 150)
        assert sorted(node.id for node in heard) == sorted(node.id for node in flow.history())


def test_a_watcher_may_fail_write_and_cancel_without_harm_to_the_others(tmp_path, caplog):
    with Replica(tmp_path) as replica:
        flow, once, sentinel = replica.flow("f"), [], Queue()
        flow.watch(lambda change: 1 / 0)
        flow.watch(lambda change: sys.exit())
        single = flow.watch(lambda change: (once.append(change), single.cancel()))
        flow.watch(lambda change: "echo" in change.state or replica.flow("f").update({"echo": True}))
        flow.watch(lambda change: sentinel.put(change.state))
        flow.update({"x": 1})
        while "echo" not in sentinel.get(timeout=5):
            pass
        flow.update({"x": 2})
        while sentinel.get(timeout=5)["x"] != 2:
            pass
        assert len(once) == 1 and "ZeroDivisionError" in caplog.text


def test_a_blocked_watcher_holds_up_neither_writes_nor_close(tmp_path):
    entered, release = threading.Event(), threading.Event()
    before = set(threading.enumerate())
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        flow.watch(lambda change: (entered.set(), release.wait()))
        flow.update({"x": 1})
        assert entered.wait(20)
        flow.update({"x": 2})
    release.set()
    wait_until(lambda: set(threading.enumerate()) <= before, what="the replica's threads to end")


def test_a_coroutine_function_is_refused_by_the_blocking_watch(tmp_path):
    async def callback(change):
        pass

    with Replica(tmp_path) as replica, pytest.raises(UsageError, match="Async"):
        replica.flow("f").watch(callback)


@pytest.fixture
def fleet(tmp_path, nats_server):
    with Aggregator.create(tmp_path / "fleet", nats=nats_server.url) as aggregator, Service(aggregator) as service:
        assert service.wait_connected(20)
        yield aggregator


def test_two_processes_sync_one_folder_live_while_both_write(tmp_path, fleet):
    source = """
        with Replica(sys.argv[1]) as replica:
            replica.start_sync()
            flow = replica.flow("f")
            print("ready")
            for n in range(40):
                flow.update({"count": Increment(1), "log": Append(("there", n)), ("last", "there"): n})
            replica.sync()
    """
    with Replica(tmp_path / "a") as replica, Replica(tmp_path / "b") as far:
        replica.join(fleet.invite(), name="a")
        far.join(fleet.invite(), name="b")
        flows, changes = {"here": replica.flow("f"), "far": far.flow("f")}, Queue()
        flows["here"].watch(changes.put)
        replica.start_sync()
        far.start_sync()
        with program(source, tmp_path / "a") as other:
            assert other.stdout.readline() == "ready\n"
            in_threads(lambda writer: [flows[writer].update(tally(writer, n)) for n in range(40)], flows)
            finish(other)
        with suppress(Empty):
            while (state := changes.get(timeout=20).state)["count"] < 120:
                pass
        assert_all_there(state, ["here", "there", "far"], 40)
        wait_until(lambda: flows["far"].get().id == state.id and not replica.status().unacknowledged)
        assert replica.verify() == far.verify() == fleet.verify() == 120


def test_a_transaction_reads_a_nodes_metadata_while_another_thread_waits_to_read_some():
    with Replica(":memory:") as replica, ThreadPoolExecutor(1) as pool:
        flow = replica.flow("f")
        ours, theirs = (flow.node(flow.update({"n": n}, meta={"n": n})) for n in range(2))
        with flow.transaction():
            waiting = pool.submit(lambda: theirs.meta)
            assert not wait([waiting], timeout=0.1).done
            assert ours.meta == {"n": 0}
        assert waiting.result() == {"n": 1}
