"""The checkpointer on one device, inside real graphs, with LangGraph's InMemorySaver as the oracle."""

import asyncio
import operator
import random
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, TypedDict

import msgpack
import numpy as np
import pytest
from graphs import CHANNELS, FLOW, THREAD, builder_of, echo, one_node, say, texts
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import _TranscriptEntry, _TranscriptRef, _TranscriptWrite
from langgraph.func import entrypoint, task
from langgraph.graph import START, add_messages
from langgraph.types import Command, Send, interrupt
from servers import wait_until

from flowstate.edge import Append, AsyncReplica, FlowStateError, InvalidValue, LimitExceeded, Replica
from flowstate.integrations.langgraph import FlowStateSaver, TypeNotAllowed
from flowstate.integrations.langgraph.encoding import values


@pytest.fixture
def saver(replica):
    return FlowStateSaver(replica)


def store_values(saver, channel_values, config=THREAD):
    versions = dict.fromkeys(channel_values, 1)
    checkpoint = generate_checkpoint(channel_values=channel_values, channel_versions=versions)
    return saver.put(config, checkpoint, {"source": "loop", "step": 0}, versions)


def test_passes_all_81_conformance_tests(replica):
    @checkpointer_test(name="FlowStateSaver")
    async def factory():
        yield FlowStateSaver(replica)

    results = asyncio.run(validate(factory)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_skipped for result in results) == 0
    assert sum(result.tests_passed for result in results) == 81


def workflow(saver, channel):
    """Parallel tasks, then a subgraph that asks twice when told to."""
    schema = {"messages": Annotated[list, CHANNELS[channel]()], "ask": bool, "verdict": str}
    inner = {"ask": bool, "verdict": str}

    def review(state):
        return {"verdict": f"{interrupt('first?')}/{interrupt('second?')}" if state.get("ask") else "none"}

    builder = builder_of(schema)
    builder.add_node("work", lambda part: {"messages": [AIMessage(f"part {part}")]})
    builder.add_node("review", one_node(inner, review, None))
    builder.add_node("close", lambda state: {"messages": [AIMessage(f"{state['verdict']} {len(state['messages'])}")]})
    builder.add_conditional_edges(START, lambda _: [Send("work", 1), Send("work", 2)])
    return builder.add_edge("work", "review").add_edge("review", "close").compile(checkpointer=saver)


def play(graph, seed, durability):
    rng, seen = random.Random(seed), []
    for turn in range(9):
        history, action = list(graph.get_state_history(THREAD)), rng.random()
        past = rng.choice([state for state in history if texts(state.values)] or [None])
        turn_input = {"messages": [HumanMessage(f"turn {turn}")], "ask": rng.random() < 0.4}
        if graph.get_state(THREAD).interrupts and action < 0.8:
            graph.invoke(Command(resume=f"answer {turn}"), THREAD, durability=durability)
        elif past is None or action < 0.45:
            graph.invoke(turn_input, THREAD, durability=durability)
        elif action < 0.6:
            graph.invoke(None, past.config, durability=durability)
        elif action < 0.75:
            graph.invoke(turn_input, past.config, durability=durability)
        elif action < 0.9:
            graph.update_state(past.config, {"messages": [AIMessage(f"edit {turn}")]}, as_node="close")
        else:
            graph.update_state(past.config, None, as_node="__copy__")
        state = graph.get_state(THREAD)
        seen.append((texts(state.values), state.next, [each.value for each in state.interrupts]))
    return seen, [(texts(state.values), state.next, state.metadata) for state in graph.get_state_history(THREAD)]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("channel", CHANNELS)
def test_interrupts_subgraphs_and_time_travel_match_the_reference_saver(saver, channel, durability):
    seed = f"{channel} {durability}"
    assert play(workflow(saver, channel), seed, durability) == play(
        workflow(InMemorySaver(), channel), seed, durability
    )
    assert len(saver.heads(THREAD)) == 1


@pytest.mark.parametrize("channel", CHANNELS)
def test_an_async_graph_continues_after_a_restart(tmp_path, channel):
    async def turn(text):
        async with AsyncReplica(tmp_path) as replica:
            return await echo(FlowStateSaver(replica), channel).ainvoke({"messages": [HumanMessage(text)]}, THREAD)

    asyncio.run(turn("a"))
    assert texts(asyncio.run(turn("b"))) == ["a", "re 1", "b", "re 3"]


def test_the_functional_api_does_not_repeat_a_finished_task(saver):
    calls = []

    @task
    def book():
        calls.append(1)
        return "H-17"

    @entrypoint(checkpointer=saver)
    def trip(_):
        return book().result(), interrupt("pay?")

    trip.invoke("go", THREAD)
    assert trip.invoke(Command(resume="yes"), THREAD) == ("H-17", "yes")
    assert calls == [1]


def test_a_replayed_subgraph_starts_from_its_state_at_that_time(saver):
    count = {"calls": Annotated[int, operator.add]}
    inner = one_node(count, lambda _: {"calls": 1}, True)
    graph = one_node({"seen": int}, lambda _: {"seen": inner.invoke({"calls": 0})["calls"]}, saver)
    assert [graph.invoke({"seen": 0}, THREAD)["seen"] for _ in range(3)] == [1, 2, 3]
    second = [state for state in graph.get_state_history(THREAD) if state.next == ("node",)][1]
    assert graph.invoke(None, second.config) == {"seen": 2}


def test_threads_run_in_parallel_and_outnumber_the_cache(saver):
    graph = echo(saver)

    def talk(number):
        return [texts(say(graph, f"{number}", {"configurable": {"thread_id": number}})) for _ in range(2)][-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(talk, range(40))) == [[f"{n}", "re 1", f"{n}", "re 3"] for n in range(40)]
    assert texts(graph.get_state({"configurable": {"thread_id": "0"}}).values) == ["0", "re 1", "0", "re 3"]


def test_a_message_changed_in_place_is_saved_and_leaves_the_past_alone(saver):
    def shout(state):
        first = state["messages"][0]
        first.content += "!"
        first.additional_kwargs["n"] = True if "n" in first.additional_kwargs else 1
        return {"messages": [first, RemoveMessage(id=state["messages"][-1].id)] if state["messages"][1:] else [first]}

    graph = one_node({"messages": Annotated[list, add_messages]}, shout, saver)
    say(graph, "a", durability="sync")
    before = graph.get_state(THREAD).config
    say(graph, "b", durability="sync")
    [now], [then] = graph.get_state(THREAD).values["messages"], graph.get_state(before).values["messages"]
    assert (now.content, then.content) == ("a!!", "a!")
    assert now.additional_kwargs["n"] is True and then.additional_kwargs["n"] is not True


def test_a_long_list_is_stored_exactly_after_any_change(saver):
    rng, items = random.Random(4), [AIMessage(f"message {n}") for n in range(20)]
    for step in range(60):
        at = rng.randrange(len(items))
        match rng.randrange(6), items[at]:
            case 0, AIMessage() as message:
                message.additional_kwargs["n"] = rng.choice([1, True, 1.0, {1}])
            case 1, AIMessage() as message:
                items[at] = dict(vars(message))
            case 2, AIMessage() as message:
                message.note = step
            case 3, _:
                del items[at]
            case _:
                items.append(AIMessage(f"step {step}"))
        stored = saver.get_tuple(store_values(saver, {"x": items})).checkpoint["channel_values"]["x"]
        assert repr(stored) == repr(items)
        items = stored if step % 2 else items


def random_value(rng, depth=0):
    kind = rng.randrange(10 if depth < 3 else 7)
    if kind < 7:
        text = "é" * rng.choice([0, 3, 60, 5000])
        call = {"name": "f", "args": {"n": 1.0}, "id": "c"}
        return [None, rng.random(), text, rng.randbytes(70), {1, 2}, AIMessage(text, tool_calls=[call]), (1, "x")][kind]
    items = [random_value(rng, depth + 1) for _ in range(rng.choice([0, 2, 40 if depth == 0 else 4]))]
    return items if kind == 7 else {(f"k{-at}" if kind == 8 else at): item for at, item in enumerate(items)}


def test_random_values_come_back_as_they_were(saver):
    rng = random.Random(5)
    for _ in range(40):
        value = random_value(rng)
        config = store_values(saver, {"x": value})
        for _ in ("decoded", "cached"):
            stored = saver.get_tuple(config).checkpoint["channel_values"]["x"]
            assert repr(stored) == repr(value)


def test_a_value_larger_than_a_node_is_stored(saver):
    rng = random.Random(1)
    value = {"pages": [rng.randbytes(4000) for _ in range(4500)], "scan": np.arange(100_000.0)}
    stored = saver.get_tuple(store_values(saver, value)).checkpoint["channel_values"]
    assert stored["pages"] == value["pages"] and np.array_equal(stored["scan"], value["scan"])


@pytest.mark.parametrize(
    ("kind", "reducer", "item"),
    [
        (list, operator.add, lambda text: [{"content": text}]),
        (list, add_messages, lambda text: [AIMessage(text)]),
        (list, lambda old, new: (old + new)[-30:], lambda text: [text]),
        (dict, operator.or_, lambda text: {text[:8]: text}),
        (str, operator.add, lambda text: text),
    ],
)
def test_disk_grows_with_the_turns_not_their_square(tmp_path, kind, reducer, item):
    rng, sizes = random.Random(2), []
    for _ in range(2):
        with Replica(tmp_path, durability="normal") as replica:
            schema = {"log": Annotated[kind, reducer], "go": int}
            graph = one_node(schema, lambda _: {"log": item(rng.randbytes(1500).hex())}, FlowStateSaver(replica))
            for _ in range(30):
                graph.invoke({"go": 1}, THREAD)
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))
    # Storing the whole value even once a turn would add 45 KB a turn or more.
    assert (sizes[1] - sizes[0]) / 30 < 20_000


@pytest.mark.parametrize("channel", CHANNELS)
def test_pruning_and_copying_keep_the_state(saver, channel):
    graph, copy = echo(saver, channel), {"configurable": {"thread_id": "copy"}}
    for text in "ab":
        say(graph, text)
    saver.prune(["t"])
    saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    assert len(list(graph.get_state_history(copy))) == 1
    assert texts(say(graph, "c", copy)) == ["a", "re 1", "b", "re 3", "c", "re 5"]
    saver.copy_thread("copy", "t")
    assert texts(say(graph, "d"))[-3:] == ["re 5", "d", "re 7"]


@pytest.mark.parametrize("channel", CHANNELS)
def test_deleting_the_last_run_returns_to_the_one_before(saver, channel):
    graph = echo(saver, channel)
    for text in "ab":
        say(graph, text, {**THREAD, "metadata": {"run_id": text}})
    saver.delete_for_runs(["b"])
    assert texts(say(graph, "c")) == ["a", "re 1", "c", "re 3"]
    assert len(saver.heads(THREAD)) == 1


def test_a_run_in_progress_cannot_revive_a_deleted_thread(saver, replica):
    schema = {"secret": str}
    builder = builder_of(schema).add_node("delete", lambda _: saver.delete_thread("t"))
    builder.add_node("inner", one_node(schema, lambda _: {"secret": "late"}, None))
    graph = builder.add_edge(START, "delete").add_edge("delete", "inner").compile(checkpointer=saver)
    graph.invoke({"secret": "early"}, THREAD, durability="sync")
    assert list(FlowStateSaver(replica).list(THREAD)) == []
    assert texts(say(echo(saver), "new")) == ["new", "re 1"]


def test_any_text_names_a_thread(saver):
    names = ["", "a/b", "a%2Fb", "%%", "*", "x\0\n", "\ud800", "é" * 500, "é" * 501]
    for at, name in enumerate(names):
        store_values(saver, {"x": at}, {"configurable": {"thread_id": name}})
    found = {t.config["configurable"]["thread_id"]: t.checkpoint["channel_values"]["x"] for t in saver.list(None)}
    assert found == {name: at for at, name in enumerate(names)}


def test_writes_may_arrive_before_their_checkpoint_and_come_back_in_task_order(saver):
    checkpoint = generate_checkpoint()
    config = {"configurable": {"thread_id": "t", "checkpoint_id": checkpoint["id"]}}
    saver.put_writes(config, [("x", 2)], "a", "path 2")
    assert saver.get_tuple(THREAD) is None
    saver.put(THREAD, checkpoint, {}, {})
    saver.put_writes(config, [("x", 0), ("x", 1)], "b", "path 1")
    saver.put_writes(config, [("x", 9)], "a", "path 2")
    assert [value for _, _, value in saver.get_tuple(THREAD).pending_writes] == [0, 1, 2]
    assert len(saver.heads(THREAD)) == 1


@pytest.mark.parametrize("one_fails", [False, True])
def test_writes_that_wait_together_share_a_node_but_not_an_error(saver, replica, one_fails):
    config, written = store_values(saver, {}), [f"{n}" * 100 for n in range(6)]
    with ThreadPoolExecutor(7) as pool:
        with saver._threads.lock:
            calls = []
            for number, value in enumerate(written + [object()] * one_fails):
                calls.append(pool.submit(saver.put_writes, config, [("x", value)], f"{number}"))
                wait_until(lambda: len(saver._queue._waiting) == len(calls), 30)
        errors = [type(call.exception()) for call in calls if call.exception()]
    assert errors == [InvalidValue] * one_fails
    assert [value for _, _, value in FlowStateSaver(replica).get_tuple(THREAD).pending_writes] == written
    assert len(replica.flow(FLOW).history()) == (7 if one_fails else 2)


def entries(*seqs):
    return [_TranscriptEntry(seq, f"m{seq}", f"text {seq}") for seq in seqs]


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (_TranscriptWrite("one", 1, 2, entries(2)), TranscriptConflictError),
        (_TranscriptWrite("one", 2, 3, entries(3)), ValueError),
        (_TranscriptWrite("two", 0, 2, entries(2)), ValueError),
        (_TranscriptWrite("two", 1, 2, entries(2)), ValueError),
        (_TranscriptWrite("two", 2, 2, (), "one", 2), ValueError),
        (_TranscriptWrite("two", 0, 0, (), "one", None), ValueError),
        (_TranscriptWrite("two", 0, 1, [_TranscriptEntry(1, "", "x")]), ValueError),
    ],
)
def test_a_write_against_the_rules_of_transcripts_stores_nothing(saver, write, error):
    first = store_values(saver, {"log": _TranscriptWrite("one", 0, 1, entries(1))})
    second = store_values(saver, {"log": _TranscriptWrite("one", 1, 2, entries(2))}, first)
    with pytest.raises(error):
        store_values(saver, {"log": write}, first)
    assert len(list(saver.list(THREAD))) == 2
    assert saver.get_transcript(config=second, ref=_TranscriptRef("one", 1)) == ("one", entries(1), True)


class Room(Enum):
    SINGLE = 1


@dataclass
class Booking:
    room: Room


class Trip(TypedDict):
    booking: Booking


def test_own_classes_load_only_when_allowed(replica):
    store_values(FlowStateSaver(replica, allow=[Trip]), {"booking": Booking(Room.SINGLE)})
    with pytest.raises(TypeNotAllowed, match=r"Room.*allow="):
        FlowStateSaver(replica).get_tuple(THREAD)
    shared = FlowStateSaver(replica).with_allowlist([(Room.__module__, "Room"), (Room.__module__, "Booking")])
    for saver in (FlowStateSaver(replica, allow=[Trip]), FlowStateSaver(replica, allow=[Booking]), shared):
        assert saver.get_tuple(THREAD).checkpoint["channel_values"] == {"booking": Booking(Room.SINGLE)}


def test_a_refused_value_writes_nothing_and_spoils_nothing(saver, replica):
    good = ["x" * 100]
    with pytest.raises(InvalidValue, match="'bad'"):
        store_values(saver, {"good": good, "bad": object()})
    assert saver.get_tuple(THREAD) is None
    store_values(saver, {"good": good})
    assert FlowStateSaver(replica).get_tuple(THREAD).checkpoint["channel_values"] == {"good": good}


def test_a_value_beyond_the_limit_is_refused_both_ways(saver, monkeypatch):
    store_values(saver, {"x": [[1]] * 50})
    monkeypatch.setattr(values, "MAX_PARTS", 10)
    with pytest.raises(LimitExceeded):
        saver.get_tuple(THREAD)
    with pytest.raises(LimitExceeded):
        store_values(saver, {"x": [[1]] * 50})


def test_nonsense_in_the_flow_is_skipped(saver, replica, caplog):
    graph, flow = echo(saver), replica.flow(FLOW)
    say(graph, "a")
    [life] = flow.get()["events"]
    junk = Append(7, b"\xc1", msgpack.packb((1, [(0, [1, 2])])), msgpack.packb((1, [(9, [])])))
    flow.update({("events", life): junk, ("events", "other"): "text", "deleted": Append(None, ([1], []))})
    assert texts(say(graph, "b")) == ["a", "re 1", "b", "re 3"]
    assert caplog.text.count("Skipped an entry") == 4


def test_rewinding_the_flow_rewinds_the_thread(saver, replica):
    graph = echo(saver)
    say(graph, "a")
    before = replica.flow(FLOW).get().id
    say(graph, "b")
    replica.flow(FLOW).rewind(before)
    assert texts(say(graph, "c")) == ["a", "re 1", "c", "re 3"]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda saver, replica: FlowStateSaver("folder"),
        lambda saver, replica: FlowStateSaver(replica, prefix=""),
        lambda saver, replica: FlowStateSaver(replica, allow=["Booking"]),
        lambda saver, replica: saver.get_tuple({}),
        lambda saver, replica: saver.put_writes(THREAD, [("x", 1)], "task"),
        lambda saver, replica: saver.put_writes(store_values(saver, {}), [(1, 1)], "task"),
        lambda saver, replica: saver.prune("thread"),
        lambda saver, replica: saver.prune(["t"], strategy="oldest"),
        lambda saver, replica: saver.choose(THREAD),
        lambda saver, replica: saver.attach(echo(InMemorySaver())),
        lambda saver, replica: saver.delete_threads(filter={}),
        lambda saver, replica: saver.delete_threads(filter={"user_id": {"$in": ["ada"]}}),
        lambda saver, replica: saver.delete_threads(filter={"user_id": None}),
        lambda saver, replica: saver.merge(echo(InMemorySaver()), THREAD),
    ],
)
def test_misuse_raises_a_typed_error(saver, replica, misuse):
    with pytest.raises(FlowStateError):
        misuse(saver, replica)


def test_without_the_framework_the_import_gives_the_install_line():
    code = "import sys; sys.modules['langgraph'] = None; import flowstate.integrations.langgraph"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[langgraph]'" in done.stderr


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "langgraph_agent.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert "Window seat / Noted. / Vegan meals / Noted." in out
    assert "'approve' on phone" in out and "'deny' on laptop" in out
