"""The checkpointer and the store after erasure, under redaction and under a secret."""

import operator
import random
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from direct_network import DirectFleet
from graphs import CHANNELS, FLOW, THREAD, echo, one_node, say, texts
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langchain_script import Scripted, calls
from langgraph.func import entrypoint, task
from langgraph.types import Command, Overwrite, interrupt
from traces import traces

from flowstate.edge import Erasure, Redaction, Replica
from flowstate.integrations.langgraph import FlowStateSaver, FlowStateStore

MAIL = "jane.quillzebrowski@example.com"


@dataclass
class Guest:
    mail: str


@pytest.fixture
def pair(tmp_path):
    fleet = DirectFleet(tmp_path)
    replicas = fleet.device("a", may_erase=True), fleet.device("b")
    yield *map(FlowStateSaver, replicas), lambda: [replica.sync() for replica in replicas * 2]
    fleet.close()


@pytest.mark.parametrize("channel", CHANNELS)
def test_an_erased_message_keeps_its_place_in_every_checkpoint(replica, channel, tmp_path):
    graph = echo(FlowStateSaver(replica), channel)
    said = [HumanMessage(MAIL), calls("find", {"q": MAIL}), ToolMessage("ok", tool_call_id="c0")]
    said += [calls("find", {}), ToolMessage(f"It is {MAIL}", tool_call_id="c0")]
    graph.invoke({"messages": said}, THREAD)
    for text in "abc":
        before = say(graph, text)["messages"]
    history = len(list(graph.get_state_history(THREAD)))
    assert traces(tmp_path, "quillzebrowski")

    replica.flow(FLOW).erase(MAIL)

    states = list(graph.get_state_history(THREAD))
    assert len(states) == history and "quillzebrowski" not in str(states) and not traces(tmp_path, "quillzebrowski")
    after = say(graph, "d")["messages"]
    assert (
        texts({"messages": after[:5]}) == ["[erased]", "[erased]", "ok", "", "[erased]"] and after[5:-2] == before[5:]
    )
    assert [(type(m), m.id) for m in after[:-2]] == [(type(m), m.id) for m in before]
    assert after[1].tool_calls[0]["id"] == after[4].tool_call_id == "c0"


def test_the_saver_reports_what_an_erasure_may_have_left(tmp_path):
    with (
        Replica(tmp_path, durability="normal") as replica,
        closing(sqlite3.connect(tmp_path / "flowstate.db")) as reader,
    ):
        saver = FlowStateSaver(replica)
        say(echo(saver), MAIL)
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM nodes").fetchall()
        thread = THREAD["configurable"]["thread_id"]
        assert saver.erase(thread, MAIL).traces
        reader.rollback()
        assert not saver.erase(thread, MAIL).traces and not traces(tmp_path, "quillzebrowski")


def test_erasure_finds_text_in_every_kind_of_value_and_takes_nothing_else(replica, tmp_path):
    saver = FlowStateSaver(replica, allow=[Guest])
    fields = {"to": str, "guest": Guest, "list": list, "dict": dict, "page": str, "log": Annotated[str, operator.add]}
    graph = one_node(fields | {"kept": Annotated[list, operator.add], "n": int}, lambda _: {}, saver)
    config = {**THREAD, "metadata": {"user": MAIL, "plan": "gold"}}
    given = {
        "to": "quillzebrowski",
        "guest": Guest(MAIL),
        "list": ["a", "quillzebrowski", {"role": "user", "content": MAIL}],
    }
    given |= {
        "dict": {"quillzebrowski": 1, "who": "quillzebrowski", "tel": 5550100123, "seat": 3},
        "page": "x" * 2062 + MAIL + "x" * 9000,
    }
    graph.invoke(given | {"log": "y" * 2000 + "wom", "n": 7, "kept": ["old"]}, config)
    graph.invoke({"log": "bat", "kept": Overwrite(["new", MAIL])}, config)

    assert saver.erase("t", "quillzebrowski", dry_run=True).records and traces(tmp_path, "quillzebrowski")
    for text in "quillzebrowski", "5550100123", "wombat":
        saver.erase("t", text)

    state = graph.get_state(THREAD)
    assert state.values == {
        "to": "[erased]",
        "list": ["a", "[erased]", {"role": "user", "content": "[erased]"}],
        "dict": {"who": "[erased]", "seat": 3},
        "page": "[erased]",
        "log": "[erased]",
        "kept": ["new", "[erased]"],
        "n": 7,
    }
    assert (state.metadata["user"], state.metadata["plan"], state.metadata["step"]) == ("[erased]", "gold", 4)
    assert len(saver.heads(THREAD)) == 1 and not traces(tmp_path, "quillzebrowski")
    assert graph.invoke({"log": "!"}, THREAD)["log"].endswith("[erased]!")


def test_a_waiting_tool_call_that_was_erased_is_answered_but_not_made(replica):
    sent = []

    @tool
    def send(to: str = "everyone") -> str:
        """Send a mail."""
        sent.append(to)
        return "sent"

    model, saver = Scripted(script=[calls("send", {"to": MAIL}, {"to": "ada"}), "Done."]), FlowStateSaver(replica)
    agent = create_agent(model, [send], checkpointer=saver, interrupt_before=["tools"])
    agent.invoke({"messages": ["Go."]}, THREAD)
    saver.erase("t", MAIL)
    _, asked, *answers, _ = agent.invoke(None, THREAD)["messages"]
    assert sent == ["ada"] and [call["id"] for call in asked.tool_calls] == ["c0", "c1"]
    assert [(answer.tool_call_id, answer.status) for answer in answers] == [("c0", "error"), ("c1", "success")]


def test_a_finished_task_is_not_run_again_and_an_erased_answer_is_asked_again(replica):
    saver, ran = FlowStateSaver(replica), []

    @task
    def look_up():
        ran.append(1)
        return {"mail": MAIL, "seat": 3}

    @entrypoint(checkpointer=saver)
    def work(_):
        return look_up().result(), interrupt("Who?"), interrupt("Sure?")

    work.invoke(1, THREAD)
    assert work.invoke(Command(resume=MAIL), THREAD)["__interrupt__"][0].value == "Sure?"
    saver.erase("t", MAIL)
    assert work.invoke(None, THREAD)["__interrupt__"][0].value == "Who?"
    work.invoke(Command(resume="ada"), THREAD)
    assert work.invoke(Command(resume="yes"), THREAD) == ("[erased]", "ada", "yes") and ran == [1]


def test_an_erasure_reaches_the_other_device_and_its_heads_still_merge(pair, tmp_path):
    a, b, sync = pair
    one, other = echo(a), echo(b)
    first = say(one, MAIL)["messages"][0]
    sync()
    say(one, "a"), say(other, f"b, {MAIL}")
    sync()
    assert "quillzebrowski" in str(other.get_state(THREAD))
    assert not a.erase("t", MAIL).refused
    sync()
    b.merge(other, THREAD)
    assert not traces(tmp_path, "quillzebrowski") and "quillzebrowski" not in str(
        vars(*b._threads._open["t"].values.values())["_refs"]
    )
    state = other.invoke({"messages": [RemoveMessage(first.id)]}, THREAD)
    assert texts(state) == ["re 1", "[erased]", "re 3", "a", "re 3", "re 5"]


def test_erasing_the_question_does_not_hide_an_approval_conflict(pair):
    a, b, sync = pair
    graphs = [one_node({"answer": str}, lambda _: {"answer": interrupt(f"Pay {MAIL}?")}, saver) for saver in (a, b)]
    graphs[0].invoke({"answer": ""}, THREAD)
    sync()
    graphs[0].invoke(Command(resume="approve"), THREAD), graphs[1].invoke(Command(resume="deny"), THREAD)
    sync()
    a.erase("t", MAIL)
    [conflict] = a.conflicts(THREAD)
    assert (conflict.interrupt.value, {one.value for one in conflict.answers}) == ("[erased]", {"approve", "deny"})


@pytest.mark.parametrize("by_right", [True, False])
@pytest.mark.parametrize("thread", ["t", "long " * 60])
def test_a_deleted_thread_goes_from_every_folder_and_so_does_a_late_write(pair, tmp_path, by_right, thread):
    a, b, sync = pair
    deleter, writer = (a, b) if by_right else (b, a)
    config = {"configurable": {"thread_id": thread}}
    say(echo(writer), MAIL, config)
    sync()
    assert deleter.erase(thread, dry_run=True) != Erasure((), ()) and traces(tmp_path, "quillzebrowski")
    deleter.delete_thread(thread)
    say(echo(writer), "tardyzebrafish", config)
    late = writer.get_tuple(config)
    sync()
    assert bool(traces(tmp_path, "quillzebrowski")) != by_right

    say(echo(writer), "in another thread", {"configurable": {"thread_id": "other"}})
    writer.put(late.config, late.checkpoint | {"id": "of a run that is still going on"}, late.metadata, {})
    sync()
    assert not traces(tmp_path, "quillzebrowski") and not traces(tmp_path, "tardyzebrafish")
    assert a.get_tuple(config) is b.get_tuple(config) is None
    assert texts(say(echo(writer), "anew", config)) == ["anew", "re 1"]
    sync()
    assert {listed.config["configurable"]["thread_id"] for listed in deleter.list(None)} == {thread, "other"}
    assert a.erase("never used").records == ()


def test_one_call_deletes_a_users_threads_and_gives_their_disk_back(tmp_path):
    rng = random.Random(1)
    with Replica(tmp_path, durability="normal") as replica:
        saver = FlowStateSaver(replica)
        for number in range(6):
            config = {"configurable": {"thread_id": number, "user_id": "quillzebrowski" if number else "bob"}}
            say(echo(saver), rng.randbytes(100_000).hex(), config)
        saver.prune(["1"])
        assert len(list(saver.list(None))) == 16
        before = replica.compact().bytes_after

        erased = saver.delete_threads(filter={"user_id": "quillzebrowski"})

        assert sorted(erased) == list("12345") and not any(one.refused or one.traces for one in erased.values())
        assert {listed.metadata["user_id"] for listed in saver.list(None)} == {"bob"}
        assert not traces(tmp_path, "quillzebrowski")
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < before - 5 * 80_000


@pytest.mark.parametrize("lost", ["everything", "messages", "node", "msgpack", "list", "branch:to"])
def test_a_thread_goes_on_when_its_own_records_were_erased(replica, lost):
    graph = echo(FlowStateSaver(replica))
    for text in "abcdef":
        say(graph, text)
    flow = replica.flow(FLOW)
    assert (flow.erase(everything=True) if lost == "everything" else flow.erase(lost)).records
    list(graph.get_state_history(THREAD))
    assert texts(say(graph, "g"))[-2] == "g" and texts(say(graph, "h"))[-4::2] == ["g", "h"]


@pytest.mark.parametrize("channel", CHANNELS)
def test_redaction_reaches_the_messages_once_and_spares_their_ids(tmp_path, channel):
    policy, sizes = Redaction(["**.id", "**.pin"], custom={"digits": r"\d{4}"}), []
    for _ in range(3):
        with Replica(tmp_path, durability="normal", redact=policy) as replica:
            graph = echo(FlowStateSaver(replica), channel)
            asked = calls("find", {"q": MAIL, "pin": "opensesame"})
            given = [HumanMessage(f"{n}: {MAIL}") for n in range(8)] + [asked, ToolMessage(MAIL, tool_call_id="c0")]
            graph.invoke({"messages": given}, THREAD)
            sizes.append(str(replica.flow(FLOW).get()["values"]).count("7: [email]"))
            kept = graph.get_state(THREAD).values["messages"]
    assert len(kept) == 33 and (kept[0].content, kept[9].content, kept[9].tool_call_id) == (
        "0: [email]",
        "[email]",
        "c0",
    )
    assert kept[8].tool_calls == calls("find", {"q": "[email]", "pin": "[redacted]"}).tool_calls
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] <= 2  # each turn's own, as input and with an id
    assert not traces(tmp_path, "quillzebrowski") and not traces(tmp_path, "opensesame")


def test_redaction_follows_channel_paths_and_reaches_every_kind_of_value(tmp_path):
    class State(TypedDict):
        pin: str
        user: dict
        guest: Guest
        page: str

    with Replica(tmp_path, durability="normal", redact=Redaction(["pin", "user.vault"], key=b"k" * 16)) as replica:
        tag = replica.redaction.key(MAIL)
        saver = FlowStateSaver(replica, allow=[Guest])
        graph = one_node(State.__annotations__, lambda _: interrupt({"to": MAIL}), saver)
        user = {MAIL: 1, "bob@example.com": 2, "vault": {"opensesame": 1}, "raw": MAIL.encode(), "seat": "12A"}
        given = {"pin": "opensesame", "user": user, "guest": Guest(MAIL), "page": "word " * 500 + MAIL}
        graph.invoke(given, {**THREAD, "metadata": {"user": MAIL}})
        state = graph.get_state(THREAD)
        assert (state.values["pin"], state.values["guest"]) == ("[redacted]", Guest(tag))
        assert list(state.values["user"].values()) == [1, 2, {}, b"*" * len(MAIL), "12A"]
        assert state.interrupts[0].value == {"to": tag} and state.metadata["user"] == tag
        assert not traces(tmp_path, "quillzebrowski") and not traces(tmp_path, "opensesame")


def test_the_store_finds_what_it_redacted_and_forgets_what_was_erased(tmp_path):
    embedded = []

    def embed(texts):
        embedded.extend(texts)
        return [[1.0, len(text)] for text in texts]

    with Replica(tmp_path, durability="normal", redact=Redaction(["**.created_at"], key=b"k" * 16)) as replica:
        store = FlowStateStore(replica, index={"dims": 2, "embed": embed})
        store.put(("users", "a"), MAIL, {"note": f"Write to {MAIL}"})
        note = f"Write to {replica.redaction.key(MAIL)}"
        store.put(("users", "a"), "home", {"street": "Inkwellington Lane"})
        assert store.get(("users", "a"), MAIL).value == {"note": note} and "quillzebrowski" not in str(embedded)
        replica.flow("langgraph/store").erase("Inkwellington")
        assert [item.value for item in store.search(("users",), query="street")] == [{"note": note}]
        assert not traces(tmp_path, "quillzebrowski") and not traces(tmp_path, "Inkwellington")


def test_under_a_secret_no_word_reaches_the_disk(tmp_path):
    for expected in [MAIL, "re 1"], [MAIL, "re 1", MAIL, "re 3"]:
        with Replica(tmp_path, durability="normal", secret=bytes(range(32))) as replica:
            assert texts(say(echo(FlowStateSaver(replica)), MAIL)) == expected
            FlowStateStore(replica).put(("quillzebrowski",), "quillzebrowski", {"to": MAIL})
            assert not traces(tmp_path, "quillzebrowski")
