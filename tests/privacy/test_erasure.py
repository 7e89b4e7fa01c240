"""Erasure on one device: what states read afterwards, and what is left on the disk."""

import os
import queue
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from raw_nodes import seeded_replica
from traces import amid_noise, marker, traces

from flowstate.edge import DELETE, Add, Append, Atomic, Increment, InvalidValue, Replica, Text, UsageError
from flowstate.memory import Memory
from flowstate.sync.flow.writable import WritableBranch

MAIL = "ada@example.org"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "device"


@pytest.fixture
def replica(folder):
    with seeded_replica("device", folder) as replica:
        yield replica


@pytest.fixture
def flow(replica):
    return replica.flow("trip")


def said(flow):
    return repr([(node.operations, node.meta) for node in flow.history()])


def test_a_text_leaves_every_state_and_all_else_stays(replica, flow):
    old = flow.update({"to": "old", "log": Append("a"), "seen": Add("x"), "users": {"bob": 1}, "n": Increment(2)})
    holding = flow.update(
        {"to": MAIL, "log": Append(f"mail {MAIL}", "b"), "seen": Add(MAIL), ("users", MAIL): {"age": 36}, "n": 5},
        meta={"by": MAIL},
    )
    side = flow.branch("side")
    side.update({"draft": Text(f"Dear {MAIL}")})
    other = replica.flow("other")
    other.update({"to": MAIL})
    before = flow.get(old).to_dict()

    erasure = flow.erase(MAIL)

    left = {"log": ["a", "b"], "seen": {"x"}, "users": {"bob": 1}, "n": 5}
    assert flow.get().to_dict() == flow.get(holding).to_dict() == side.get().to_dict() == left
    assert flow.get(old).to_dict() == before
    assert other.get()["to"] == MAIL
    assert (len(erasure.records), erasure.refused) == (7, ())
    assert [(node.kind, node.erased) for node in flow.history()] == [("update", 0), ("update", 6), ("erase", 0)]
    assert MAIL not in said(flow) + said(side)
    assert flow.verify() >= 5


def test_a_dry_run_lists_the_same_records_and_changes_nothing(flow):
    node = flow.update({"to": MAIL, "other": 1})
    planned = flow.erase(MAIL, dry_run=True)
    assert (flow.get().id, flow.get()["to"]) == (node, MAIL)
    assert [(record.node, record.path) for record in planned.records] == [(node, ("to",))]
    assert flow.erase(MAIL).records == planned.records
    present = flow.get().id
    assert flow.erase(MAIL).records == ()
    assert flow.get().id == present


@pytest.mark.parametrize(
    "arguments",
    [{}, {"text": ""}, {"text": "a"}, {"text": b"ada"}, {"text": MAIL, "everything": True}, {"path": ()}],
    ids=repr,
)
def test_an_unclear_request_erases_nothing(flow, arguments):
    node = flow.update({"to": MAIL})
    with pytest.raises((InvalidValue, UsageError)):
        flow.erase(**arguments)
    assert (flow.get().id, flow.get()["to"]) == (node, MAIL)


def test_a_path_is_absent_in_every_state_and_can_be_written_again(flow):
    changes = [
        {"user": Atomic({"card": "1111"})},
        {"user": {"card": "2222", "name": "Ada"}},
        {("user", "card"): {"number": "3333", "uses": Increment(1), "notes": Append("4444")}},
        {"user": {"card": {"number": "3333"}, "name": "Ada"}},
        {("user", "card"): Text("5555")},
        {("user", "card"): Text("5555 6666")},
    ]
    states = [flow.update(change) for change in changes]
    flow.erase(path=("user", "card"))
    assert [flow.get(state).to_dict() for state in states] == [{}] + [{"user": {"name": "Ada"}}] * 5
    assert "number" not in said(flow)
    flow.get()
    flow.update({("user", "card"): Text("new")})
    assert flow.get()["user"] == {"name": "Ada", "card": "new"}


def test_everything_leaves_an_empty_flow_that_verifies(folder, flow, rng):
    secret = marker(rng)
    first = flow.update({secret: {"a": Append(1)}}, meta={"m": secret})
    flow.rewind("root", meta={"why": secret})
    flow.erase(everything=True)
    assert flow.get(first).to_dict() == flow.get().to_dict() == {}
    assert (traces(folder, secret), flow.verify()) == ([], 3)


def test_a_second_erasure_takes_more_from_the_same_node(flow):
    flow.update({"one": "first", "two": "second", "three": "third"})
    flow.erase("first")
    flow.erase("second")
    assert (flow.get().to_dict(), flow.verify()) == ({"three": "third"}, 3)


def test_no_rewind_brings_it_back(flow):
    flow.update({"to": "old"})
    holding = flow.update({"to": MAIL, "n": 1})
    flow.erase(MAIL)
    flow.rewind(holding)
    assert flow.get().to_dict() == {"n": 1}
    flow.rewind("root")
    flow.rewind(holding)
    assert flow.get().to_dict() == {"n": 1}


def test_states_views_and_nodes_that_were_read_before_lose_it_too(flow):
    node = flow.node(flow.update({"user": {"to": MAIL, "n": 1}, "log": Append(MAIL, "b")}, meta={"by": MAIL}))
    state = flow.get()
    user, log = state.view("user"), state.view("log")
    assert (user["to"], log[0]) == (MAIL, MAIL)
    flow.erase(MAIL)
    assert (state.to_dict(), dict(user), list(log)) == ({"user": {"n": 1}, "log": ["b"]}, {"n": 1}, ["b"])
    assert MAIL not in repr((node.operations, node.meta))


def test_watchers_hear_of_it(flow):
    flow.update({"to": MAIL})
    changes = queue.Queue()
    with flow.watch(changes.put):
        flow.erase(MAIL)
        change = changes.get(timeout=30)
    assert change.state.to_dict() == {}
    assert MAIL not in repr(change)


# With the first two seeds, SQLite 3.40 leaves copies of moved rows in the unused middle of live pages.
@pytest.mark.parametrize("seed", [18, 21, *range(100, 100 + int(os.environ.get("FLOWSTATE_TEST_SEEDS", 0)))])
def test_no_byte_of_it_stays_in_pages_snapshots_or_the_log(folder, replica, seed):
    rng = random.Random(seed)
    secret, flows = marker(rng), [replica.flow(f"flow {n}") for n in range(3)]
    # Each branch adds rows at a different place of the same table, so SQLite moves cells between pages.
    writers = [flow.branch(f"branch {n}") for flow in flows for n in range(3)]
    kept = {writer: [] for writer in writers}
    for _ in range(500):
        writer = rng.choice(writers)
        holds = writer.name == "flow 0" and rng.random() < 0.4
        item = amid_noise(rng, secret if holds else "", rng.choice([60, 300, 300, 900, 2500, 5000]))
        writer.update({"log": Append(item), "last": item})
        kept[writer] += [] if holds else [item]
    assert replica.host.database.value("SELECT count(*) FROM snapshots")
    assert traces(folder, secret)

    flows[0].erase(secret)

    assert traces(folder, secret) == []
    assert {writer: writer.get()["log"] for writer in writers} == kept
    assert replica.verify() > 500
    replica.close()
    assert traces(folder, secret) == []


def test_chunks_go_unless_another_value_needs_them(folder, flow, rng):
    secret, photo = marker(rng), rng.randbytes(300_000)
    flow.update({"photo": photo, "copy": photo, "tagged": photo + secret.encode()})
    many = {f"k{n}": rng.randbytes(1000) for n in range(50)}
    flow.update({**many, "in a large node": secret, "compressed": "word " * 9000 + secret})
    assert traces(folder, secret)
    flow.erase(secret)
    flow.erase(path="copy")
    assert traces(folder, secret) == []
    assert flow.get().to_dict() == {"photo": photo, **many}
    assert flow.verify() == 4


def test_a_growing_list_keeps_its_versions_from_before(folder, flow, rng):
    secret, items, states = marker(rng), [], []
    for number in range(12):
        items.append(amid_noise(rng, secret if number == 8 else "", 9000))
        states.append(flow.update({"all": items}))
    flow.erase(secret)
    assert [flow.get(state).get("all") for state in states] == [items[:n] for n in range(1, 9)] + [None] * 4
    assert traces(folder, secret) == []


def test_a_text_that_was_typed_in_pieces_leaves_no_piece(folder, flow, rng):
    secret = marker(rng)
    states = [flow.update({"note": Text(f"To: {secret[:n]}")}) for n in (0, 16, 32)]
    states.append(flow.update({"note": Text("To: nobody")}))
    flow.erase(secret)
    assert [flow.get(state).get("note") for state in states] == ["To: ", None, None, None]
    assert traces(folder, secret) == []


def test_it_leaves_a_memory_with_its_summaries_and_its_index(folder, flow, rng):
    secret, memory = marker(rng), Memory(flow)
    memory.begin("identify the guest")
    memory.add({"role": "user", "content": f"My passport is {secret}."})
    memory.add({"role": "assistant", "content": "The hotel is booked."})
    assert secret in memory.compress().text
    memory.add({"role": "user", "content": "Now find a train."})
    assert memory.recall(secret)
    assert len(traces(folder, secret)) > 1

    flow.erase(secret)

    assert traces(folder, secret) == []
    assert secret not in repr([memory.context(), memory.tree(), memory.recall(secret), memory.recall("passport")])
    said = [message["content"] for message in memory.messages()]
    assert said == ["[erased]", "The hotel is booked.", "Now find a train."]
    memory.add({"role": "assistant", "content": "There is one at nine."})
    assert memory.recall("hotel")
    assert traces(folder, secret) == []


def python(program, *arguments):
    return subprocess.run([sys.executable, "-Pc", program, *map(str, arguments)], capture_output=True, text=True)


def test_a_process_that_has_it_cached_forgets_it_and_does_not_store_it_again(folder, flow, rng):
    secret = marker(rng)
    for number in range(60):
        flow.update({"log": Append(number), "to": amid_noise(rng, secret, 500), "note": Text(f"{secret} {number}")})
    state, revision = flow.get(), flow.revision
    erase = "import sys; from flowstate.edge import Replica; Replica(sys.argv[1]).flow('trip').erase(sys.argv[2])"
    assert python(erase, folder, secret).stderr == ""
    assert flow.revision != revision
    assert state.to_dict() == {"log": list(range(60))}
    for _ in range(200):  # enough for new snapshots
        flow.update({"filler": rng.randbytes(2000)})
    flow.update({"filler": DELETE})
    assert flow.get().to_dict() == {"log": list(range(60))}
    assert traces(folder, secret) == []


def test_a_reader_that_holds_old_pages_delays_their_removal_only_until_it_lets_go(folder, replica, flow, rng, caplog):
    secret = marker(rng)
    flow.update({"to": amid_noise(rng, secret, 300)})
    with closing(sqlite3.connect(folder / "flowstate.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM nodes").fetchall()
        flow.erase(secret)
        assert flow.get().to_dict() == {}
        assert "erased data may still be in" in caplog.text and secret not in caplog.text
        assert traces(folder, secret)
    flow.erase(secret)
    assert traces(folder, secret) == []


def test_an_encrypted_folder_is_searched_and_erased_alike(folder):
    with Replica(folder, secret=b"s" * 32) as replica:
        replica.flow("trip").update({"small": MAIL, "large": "word " * 9000 + MAIL, "other": 1})
        assert len(replica.flow("trip").erase(MAIL).records) == 2
    with Replica(folder, secret=b"s" * 32) as replica:
        assert (replica.flow("trip").get().to_dict(), replica.verify()) == ({"other": 1}, 2)


CRASHING = """
import os, shutil, sqlite3, sys
from flowstate.edge import Replica
from flowstate.sync.environment import Environment

original, secret = sys.argv[1:]
left = None

def trace(statement):
    global left
    if left is not None and not statement.lstrip().startswith("SELECT") and (left := left - 1) < 0:
        os._exit(9)

def connect(path):
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    db.set_trace_callback(trace)
    return db

for statements in range(1000):
    folder = shutil.copytree(original, f"{original}-{statements}")
    if not os.fork():
        flow = Replica(folder, durability="normal", environment=Environment(connect=connect)).flow("trip")
        left = statements
        flow.erase(secret)
        os._exit(0)
    if not os.wait()[1]:
        break
"""


def test_a_crash_before_any_statement_leaves_all_of_it_or_none(folder, replica, flow, rng):
    secret = marker(rng)
    flow.update({"small": amid_noise(rng, secret, 300), "other": 1})
    flow.update({"large": amid_noise(rng, secret, 20_000)})
    with replica.index("words") as index:
        index.execute("CREATE TABLE words AS SELECT ?", [secret])
    replica.close()
    assert python(CRASHING, folder, secret).stderr == ""
    outcomes = []
    for crashed in folder.parent.glob("device-*"):
        with Replica(crashed, durability="normal") as reopened:
            outcomes.append(sorted(reopened.flow("trip").get()))
            assert reopened.verify() == (3 if outcomes[-1] == ["other"] else 2)
            assert outcomes[-1] == ["large", "other", "small"] or traces(crashed, secret) == []
        shutil.rmtree(crashed)
    assert outcomes.count(["other"]) > 1
    assert outcomes.count(["large", "other", "small"]) > 3


@pytest.mark.parametrize("midway", [False, True])
def test_an_update_is_planned_again_after_an_erasure_by_another_process(folder, monkeypatch, midway):
    with Replica(folder) as one, Replica(folder) as other:
        eraser = other.flow("f")
        eraser.update({"user": {"name": "Ann", "city": "Oslo"}})
        flow, plan = one.flow("f"), WritableBranch.plan

        def erase():
            monkeypatch.undo()
            eraser.erase(path=("user", "city"))

        monkeypatch.setattr(WritableBranch, "plan", lambda *given: (plan(*given), erase())[0]) if midway else erase()
        flow.update({"user": {"name": "Bob", "city": "Oslo"}})
        assert flow.get()["user"] == {"name": "Bob", "city": "Oslo"}
