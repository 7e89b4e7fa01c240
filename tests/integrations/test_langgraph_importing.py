"""A thread that was moved in reads, and goes on, as it would have in the saver that it came from."""

import json
import operator
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt

from flowstate.cli import main
from flowstate.edge import Redaction, Replica
from flowstate.integrations.langgraph import FlowStateSaver, ThreadsNotImported, import_threads


class Size(Enum):
    LARGE = "large"


@dataclass
class Order:
    size: Size
    toppings: set[str]


def extended(items, writes):
    return [*items, *(item for write in writes for item in write)]


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    order: Order
    trail: Annotated[list, DeltaChannel(extended, snapshot_frequency=7)]
    answers: Annotated[list, operator.add]


class Approval(TypedDict, total=False):
    order: Order
    answers: Annotated[list, operator.add]


def shop(saver):
    def take(state):
        reply = AIMessage(f"Order {len(state['messages'])}", id=f"reply-{len(state['messages'])}")
        return {"messages": [reply], "order": Order(Size.LARGE, {"olives", "basil", "egg"})}

    inner = StateGraph(Approval)
    inner.add_node("ask", lambda state: {"answers": [interrupt(state["order"]), interrupt("Sure?")]})
    inner.add_edge(START, "ask")
    graph = StateGraph(State)
    graph.add_node("take", take).add_node("cook", lambda sent: {"trail": [sent["oven"]]})
    graph.add_node("approve", inner.compile()).add_edge(START, "take").add_edge("cook", "approve")
    graph.add_conditional_edges("take", lambda state: [Send("cook", {"oven": oven}) for oven in range(5)])
    return graph.compile(checkpointer=saver)


def on(thread):
    return {"configurable": {"thread_id": thread, "user_id": "ada"}}


def order(graph, thread, words, *answers):
    graph.invoke({"messages": [HumanMessage(words, id=f"asked-{len(words)}")]}, on(thread))
    for answer in answers:
        graph.invoke(Command(resume=answer), on(thread))


def trade(graph):
    order(graph, "done", "one pizza", "yes", "sure")
    order(graph, "done", "another", "no", "sure")
    order(graph, "waiting", "a secret pizza for ada@example.com", "yes")
    order(graph, "forked", "one pizza", "yes", "sure")
    earlier = list(graph.get_state_history(on("forked")))[-2]
    graph.invoke(None, graph.update_state(earlier.config, {"messages": [HumanMessage("two", id="two")]}))


def seen(graph, thread):
    history = [
        (s.values, s.next, s.metadata, s.interrupts, s.parent_config) for s in graph.get_state_history(on(thread))
    ]
    now = graph.get_state(on(thread), subgraphs=True)
    return now.values, now.interrupts, [(task.state.values, task.state.next) for task in now.tasks], history


def sqlite_saver(path):
    serde = JsonPlusSerializer(allowed_msgpack_modules=[Order, Size])
    return SqliteSaver(sqlite3.connect(path, check_same_thread=False), serde=serde)


@pytest.fixture(scope="module")
def traded(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "shop.sqlite"
    with closing((saver := sqlite_saver(path)).conn):
        trade(shop(saver))
    return path


@pytest.fixture
def source(traded, tmp_path):
    with closing((saver := sqlite_saver(shutil.copy(traded, tmp_path / "shop.sqlite"))).conn):
        yield saver


@pytest.fixture
def saver():
    with Replica(":memory:") as replica:
        yield FlowStateSaver(replica, allow=[State])


def assert_alike(source, saver):
    for thread in ("done", "waiting", "forked"):
        assert seen(shop(saver), thread) == seen(shop(source), thread)
        assert len(saver.heads(on(thread))) == 1
    resumed = [shop(each).invoke(Command(resume="sure"), on("waiting")) for each in (source, saver)]
    assert resumed[0] == resumed[1]
    assert resumed[1]["answers"] == ["yes", "sure"]


def test_the_command_moves_a_file_in_without_the_applications_classes(source, tmp_path):
    before = (tmp_path / "shop.sqlite").read_bytes()
    command = [sys.executable, "-m", "flowstate.cli", "import-threads", "device", "shop.sqlite", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert sum(thread["added"] for thread in json.loads(done.stdout)) == len(list(source.list(None)))
    assert (tmp_path / "shop.sqlite").read_bytes() == before
    with Replica(tmp_path / "device") as replica:
        assert_alike(source, FlowStateSaver(replica, allow=[State]))


def test_an_import_that_was_stopped_is_finished_by_the_next_and_a_third_writes_nothing(source):
    def stop(done, total):
        if done == 9:
            raise KeyboardInterrupt

    with Replica(":memory:") as replica:
        saver, steps = FlowStateSaver(replica, allow=[State]), []
        with pytest.raises(KeyboardInterrupt):
            import_threads(source, saver, progress=stop)
        threads = import_threads(source, saver, progress=lambda *step: steps.append(step))
        total = sum(thread.checkpoints for thread in threads)
        assert steps == [(done, total) for done in range(1, total + 1)]
        states = [replica.flow(name).get().id for name in replica.flows()]
        assert [thread.added for thread in import_threads(source, saver)] == [0, 0, 0]
        assert [replica.flow(name).get().id for name in replica.flows()] == states
        assert_alike(source, saver)


def test_a_later_run_adds_what_the_source_gained_and_undoes_nothing_that_was_done_here(source, saver):
    import_threads(source, saver)
    shop(source).invoke(Command(resume="sure"), on("waiting"))
    order(shop(saver), "forked", "from here")
    saver.delete_thread("done")
    ours = seen(shop(saver), "forked")
    outcomes = {thread.thread_id: (thread.added > 0, bool(thread.skipped)) for thread in import_threads(source, saver)}
    assert outcomes == {"done": (False, True), "forked": (False, False), "waiting": (True, False)}
    assert seen(shop(saver), "waiting") == seen(shop(source), "waiting")
    assert saver.get_tuple(on("done")) is None
    order(shop(source), "forked", "from there")
    with pytest.raises(ThreadsNotImported, match=r"1 of 3 .* 'forked': the source has new checkpoints"):
        import_threads(source, saver)
    assert seen(shop(saver), "forked") == ours


def test_the_comparison_names_what_differs(source, saver):
    import_threads(source, saver, thread_ids=["waiting"])
    latest = source.get_tuple(on("waiting"))
    latest.checkpoint["channel_values"]["order"].toppings.add("ham")
    source.put(latest.parent_config, latest.checkpoint, latest.metadata, {})
    with pytest.raises(ThreadsNotImported, match="differs here in the channel 'order'"):
        import_threads(source, saver, thread_ids=["waiting"])


def test_erased_words_do_not_come_back(source, saver):
    import_threads(source, saver, thread_ids=["waiting"])
    saver.erase("waiting", "secret")
    assert "stays erased" in import_threads(source, saver, thread_ids=["waiting"])[0].skipped
    assert "secret" not in repr(list(saver.list(on("waiting"))))


def test_redaction_applies_to_what_is_imported(source):
    with Replica(":memory:", redact=Redaction()) as replica:
        saver = FlowStateSaver(replica, allow=[State])
        import_threads(source, saver, thread_ids=["waiting"])
        assert "pizza" in (kept := repr(list(saver.list(on("waiting")))))
        assert "ada@example.com" not in kept


def test_transcripts_and_a_history_that_lost_its_start_are_copied(saver):
    class Chat(TypedDict):
        messages: Annotated[list, TranscriptChannel(list)]

    graph = StateGraph(Chat).add_node("say", lambda state: {"messages": [AIMessage("Hi")]}).add_edge(START, "say")
    there, here = graph.compile(checkpointer=(source := InMemorySaver())), graph.compile(checkpointer=saver)
    for words in ("a", "b"):
        order(there, "chat", words)
    there.invoke({"messages": [HumanMessage("c")]}, list(there.get_state_history(on("chat")))[3].config)
    del source.storage["chat"][""][min(source.storage["chat"][""])]
    import_threads(source, saver)
    assert [message.content for message in here.get_state(on("chat")).values["messages"]] == ["a", "Hi", "c", "Hi"]


def test_a_thread_that_cannot_be_read_is_named_and_the_others_come_in(source, tmp_path, capsys):
    with source.conn:
        source.conn.execute("UPDATE checkpoints SET type = 'pickle' WHERE thread_id = 'done'")
        source.conn.execute("ALTER TABLE writes DROP COLUMN task_path")
    assert main(["import-threads", str(tmp_path / "device"), str(tmp_path / "shop.sqlite")]) == 2
    out, err = capsys.readouterr()
    assert "2 of 3 threads compared equal" in out
    assert "done: a value is in the format 'pickle'" in err
    assert main(["import-threads", str(tmp_path / "other"), __file__]) == 2
    assert "file is not a database" in capsys.readouterr().err
    assert not (tmp_path / "other").exists()
