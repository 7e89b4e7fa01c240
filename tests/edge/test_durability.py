"""An update that has returned is kept, and one that failed leaves no trace, whatever befalls the process or disk."""

import random
import resource
import signal
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest
from programs import program, run_program

from flowstate.edge import (
    Append,
    Corrupted,
    DiskFull,
    FlowStateError,
    Increment,
    Replica,
    StorageError,
    UpgradeRequired,
    UsageError,
)
from flowstate.sync.environment import Environment


def blob(n, size):
    return random.Random(n).randbytes(size)


def step(flow, n, size):
    """One update whose three parts must stand or fall together."""
    return flow.update({"count": Increment(1), "log": Append(n), "last": blob(n, size)})


def steps_held(flow):
    state = flow.get().to_dict()
    count = state.get("count", 0)
    assert state.get("log", []) == list(range(count)) and len(flow.history()) == count
    assert not count or state["last"] == blob(count - 1, len(state["last"])) != b""
    return count


def recording(connections):
    def connect(path):
        connections.append(Environment().connect(path))
        return connections[-1]

    return Environment(connect=connect)


WRITER = """
    import itertools, random
    flow = Replica(sys.argv[1], durability=sys.argv[2]).flow("f")
    for n in itertools.count(flow.get().get("count", 0)):
        last = random.Random(n).randbytes(150_000 if n % 7 == 0 else 100)
        print(flow.update({"count": Increment(1), "log": Append(n), "last": last}) + "\\n", end="")
"""


@pytest.mark.parametrize("durability", ["full", "normal"])
def test_kill_9_during_updates_loses_none_that_returned(tmp_path, durability):
    rng, held = random.Random(1), 0
    for _ in range(5):
        with program(WRITER, tmp_path, durability) as writer:
            first = writer.stdout.readline()
            time.sleep(rng.uniform(0, 0.1))
            writer.kill()
            returned = (first + writer.stdout.read()).split()
            assert writer.wait() == -signal.SIGKILL
        with Replica(tmp_path) as replica:
            flow = replica.flow("f")
            assert [node.id for node in flow.history()][held : held + len(returned)] == returned
            before, held = held, steps_held(flow)
            assert held - before - len(returned) in (0, 1)
            assert replica.verify() == held


KILLED_AT_EACH_STATEMENT = """
    import itertools, random, signal
    from flowstate.sync.environment import Environment

    def live(folder, statements):
        countdown = itertools.count(statements, -1)
        def connect(path):
            connection = Environment().connect(path)
            connection.set_trace_callback(lambda _: next(countdown) or os.kill(os.getpid(), signal.SIGKILL))
            return connection
        with Replica(folder, environment=Environment(connect=connect)) as replica:
            flow = replica.flow("f")
            for n, size in enumerate([100, 150_000]):
                flow.update({"count": Increment(1), "log": Append(n), "last": random.Random(n).randbytes(size)})
                print("+", end="")

    for statements in range(1000):
        if not os.fork():
            live(f"{sys.argv[1]}/{statements}", statements)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        print()
        if status != -signal.SIGKILL:
            sys.exit(status)
"""


def test_kill_9_before_any_sql_statement_from_the_first_open_on_leaves_a_usable_folder(tmp_path):
    returned = [len(line) for line in run_program(KILLED_AT_EACH_STATEMENT, tmp_path)]
    assert set(returned) == {0, 1, 2}
    for statements, updates in enumerate(returned):
        with Replica(tmp_path / str(statements)) as replica:
            flow = replica.flow("f")
            held = steps_held(flow)
            assert held - updates in (0, 1)
            step(flow, held, 100)
            assert replica.verify() == held + 1


INTERRUPTED = """
    import random, signal
    armed = False
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt
    signal.signal(signal.SIGALRM, interrupt)
    rng = random.Random(1)
    with Replica(sys.argv[1], durability="normal") as replica:
        flow = replica.flow("f")
        for _ in range(300):
            n = flow.get().get("count", 0)
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                flow.update({"count": Increment(1), "log": Append(n), "last": random.Random(n).randbytes(100)})
                armed = False
                print("returned")
            except KeyboardInterrupt:
                armed = False
                print("interrupted")
        print(flow.get().id)
"""


def test_ctrl_c_during_an_update_leaves_the_replica_usable(tmp_path):
    *outcomes, last_seen = run_program(INTERRUPTED, tmp_path)
    assert "interrupted" in outcomes
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        assert flow.get().id == last_seen
        assert replica.verify() == steps_held(flow) >= outcomes.count("returned")


@pytest.mark.parametrize(("options", "synchronous"), [({}, 2), ({"durability": "normal"}, 1)])
def test_commits_wait_for_the_disk_unless_told_otherwise(tmp_path, options, synchronous):
    connections = []
    with Replica(tmp_path, environment=recording(connections), **options) as replica:
        step(replica.flow("f"), 0, 100)
        assert {c.execute("PRAGMA synchronous").fetchone()[0] for c in connections} == {synchronous}


@contextmanager
def file_size_limit(_, size):
    """The kernel refuses to write past `size` in any file. Python ignores the signal that comes with that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def page_limit(connections, size):
    """SQLite fails as it does on ENOSPC."""
    for connection in connections:
        connection.execute(f"PRAGMA max_page_count = {size // connection.execute('PRAGMA page_size').fetchone()[0]}")
    yield
    for connection in connections:
        connection.execute("PRAGMA max_page_count = 1000000")


@pytest.mark.parametrize("size", [3000, 200_000], ids=["inline", "chunks"])
@pytest.mark.parametrize("limit", [file_size_limit, page_limit])
def test_a_full_disk_refuses_the_update_whole_and_the_replica_recovers(tmp_path, limit, size):
    connections = []
    with Replica(tmp_path, environment=recording(connections)) as replica:
        flow, returned = replica.flow("f"), []
        with limit(connections, 1 << 20):
            with pytest.raises(DiskFull):
                for n in range(1000):
                    returned.append(step(flow, n, size))
            assert flow.base == returned[-1]
            with pytest.raises(DiskFull):
                step(flow, len(returned), 2 << 20)
            assert steps_held(flow) == replica.verify() == len(returned)
        # The very value that was refused: nothing may remember it as stored.
        returned.append(step(flow, len(returned), size))
    with Replica(tmp_path) as replica:
        assert [node.id for node in replica.flow("f").history()] == returned
        assert steps_held(replica.flow("f")) == replica.verify() == len(returned)


@pytest.mark.parametrize("size", [0, 10, 5000, 40_000])
def test_a_disk_that_fills_while_a_folder_is_made_leaves_one_that_opens_later(tmp_path, size):
    with file_size_limit(None, size), pytest.raises(DiskFull), Replica(tmp_path) as replica:
        step(replica.flow("f"), 0, 50_000)
    with Replica(tmp_path) as replica:
        step(replica.flow("f"), 0, 100)
        assert replica.verify() == 1


def test_a_full_disk_still_lets_an_open_replica_read_and_close(tmp_path):
    replica = Replica(tmp_path)
    for n in range(20):
        step(replica.flow("f"), n, 3000)
    with file_size_limit(None, 0):
        assert steps_held(replica.flow("f")) == replica.status().nodes == replica.verify() == 20
        replica.close()
    with Replica(tmp_path) as replica:
        assert steps_held(replica.flow("f")) == 20


@pytest.fixture
def folder(tmp_path):
    with Replica(tmp_path) as replica:
        for n in range(40):
            step(replica.flow("f"), n, 3000)
    return tmp_path


def precious_files(folder):
    return {path.name: path.read_bytes() for path in (folder / "device.key", folder / "flowstate.db") if path.exists()}


def test_a_folder_from_a_newer_format_is_refused_and_left_untouched(folder):
    with closing(sqlite3.connect(folder / "flowstate.db")) as database:
        database.execute(f"PRAGMA user_version = {database.execute('PRAGMA user_version').fetchone()[0] + 1}")
    before = precious_files(folder)
    with pytest.raises(UpgradeRequired, match=r"(?i)upgrade"):
        Replica(folder)
    assert precious_files(folder) == before


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("flowstate.db", lambda data: b"not a database" * 100),
        ("flowstate.db", lambda data: data[: len(data) // 2]),
        ("flowstate.db", lambda data: data[:4096] + blob(1, len(data) - 4096)),
        ("device.key", lambda data: b""),
        ("device.key", lambda data: data[:-7]),
    ],
    ids=["other-file", "cut-database", "scrambled-database", "empty-key", "cut-key"],
)
def test_a_damaged_file_is_reported_and_never_replaced(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    before = precious_files(folder)
    with pytest.raises(Corrupted), Replica(folder) as replica:
        replica.verify()
    assert precious_files(folder) == before


def test_a_lost_key_is_not_silently_replaced_by_a_new_identity(folder):
    (folder / "device.key").unlink()
    with pytest.raises(StorageError, match=r"device\.key"):
        Replica(folder)
    assert not (folder / "device.key").exists()


def test_another_programs_database_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database:
        database.execute("CREATE TABLE theirs (x)")
    with pytest.raises(FlowStateError):
        Replica(tmp_path)
    with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database:
        assert database.execute("SELECT name FROM sqlite_master").fetchall() == [("theirs",)]


@pytest.mark.parametrize("path", ["file", "file/below"])
def test_a_file_where_the_folder_should_be_is_a_typed_error(tmp_path, path):
    (tmp_path / "file").touch()
    with pytest.raises((UsageError, StorageError), match="file"):
        Replica(tmp_path / path)


def test_only_the_owner_can_read_the_key(folder):
    assert (folder / "device.key").stat().st_mode & 0o077 == 0


def test_a_program_that_never_closes_exits_and_keeps_its_updates(tmp_path):
    source = "flow = Replica(sys.argv[1]).flow('f'); flow.watch(lambda _: None); print(flow.update({'x': 1}))"
    (node,) = run_program(source, tmp_path)
    with Replica(tmp_path) as replica:
        assert replica.flow("f").get().id == node
