"""One LangGraph thread on several devices."""

import asyncio
import operator
import pickle
import random
import sys
from itertools import count
from types import SimpleNamespace
from typing import Annotated, TypedDict
from uuid import UUID

import ormsgpack
import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Overwrite
from trip_agent import REDUCERS, TRIP, Device, start

from flowstate.edge import InvalidValue, UsageError
from flowstate.integrations.langgraph import FlowStateSaver, MergeConflict, TypeNotAllowed

every_channel = pytest.mark.parametrize("channel", REDUCERS)


def turns(*texts):
    return [line for text in texts for line in (text, f"re {text}")]


@every_channel
@pytest.mark.parametrize("nested", [False, True])
def test_an_agent_stopped_on_one_device_continues_on_another(sim, channel, nested):
    a, b = start(sim, "pay", channel=channel, nested=nested)
    assert [each.value for each in b.graph.get_state(TRIP).interrupts] == ["Pay 120?"]
    b.answer("approve")
    sim.settle()
    assert a.said == b.said == ["pay", "approve"]
    assert (a.heads, a.disputes) == (["b"], [])


def test_without_follow_only_opened_threads_arrive(sim):
    a, b = Device(sim["a"]), Device(sim["b"], follow=False)
    a.say("hi")
    a.say("private", config={"configurable": {"thread_id": "other"}})
    assert b.said == []
    sim.settle()
    assert b.said == turns("hi")
    assert sim["b"].flows() == ["langgraph/threads/trip"]


def test_latest_is_causal_when_clocks_run_backwards(sim, monkeypatch):
    falling = count(2**120, -1)
    monkeypatch.setattr("langgraph.pregel._checkpoint.uuid6", lambda clock_seq: UUID(int=next(falling)))
    a, b = start(sim)
    b.say("two")
    sim.settle()
    a.say("three")
    history = list(a.graph.get_state_history(TRIP))
    ids = [state.config["configurable"]["checkpoint_id"] for state in history]
    assert ids == sorted(ids)
    assert a.said == turns("hi", "two", "three")
    assert [state.metadata["step"] for state in history] == list(range(7, -2, -1))
    assert list(a.graph.get_state_history(TRIP, before=history[2].config)) == history[3:]


@every_channel
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_both_heads_are_kept_and_then_merged(sim, channel, durability, caplog):
    a, b = start(sim, channel=channel)
    a.say("a1", durability)
    b.say("b1", durability, hotel="H-9")
    b.say("b2", durability)
    sim.settle()
    assert (a.heads, b.heads) == (["a", "b"], ["b", "a"])
    a.say("a2", durability)
    assert caplog.text.count("has 2 heads") == 1
    assert (a.said, b.said) == (turns("hi", "a1", "a2"), turns("hi", "b1", "b2"))
    theirs = a.graph.get_state(a.saver.heads(TRIP)[1].config)
    assert [message.content for message in theirs.values["messages"]] == b.said

    asyncio.run(a.saver.amerge(a.graph, TRIP))
    sim.settle()
    assert (b.heads, b.graph.get_state(TRIP).next) == (["a"], ())
    b.say("more", durability)
    assert b.said == turns("hi", "a1", "a2", "b1", "b2", "more")
    assert (b.values["turns"], b.values["hotel"]) == (6, "H-9")


@every_channel
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_sync_in_the_middle_of_a_run_does_not_move_it(sim, channel, durability):
    a, b = start(sim, channel=channel)
    b.say("b1")
    a.during_reply = lambda: (sim.settle(), a.values, list(a.graph.get_state_history(TRIP)))
    a.say("a1", durability)
    assert (a.said, a.heads) == (turns("hi", "a1"), ["a", "b"])


def test_time_travel_leaves_a_head_that_was_seen_but_not_one_that_just_arrived(sim):
    a, b = start(sim)
    fork = a.graph.get_state(TRIP).config
    b.say("unseen")
    sim.settle()
    a.say("stale", config=fork)
    assert a.heads == ["a", "b"]
    a.merge()
    sim.settle()
    assert b.said == turns("hi", "stale", "unseen")
    b.say("instead", config=fork)
    sim.settle()
    assert (a.said, a.heads) == (turns("hi", "instead"), ["b"])


@every_channel
def test_every_turn_ends_up_in_the_thread_exactly_once(sim, channel):
    rng, devices, said = random.Random(channel), [Device(sim[name], channel) for name in "abc"], []
    for turn in range(14):
        said.append(f"turn {turn}")
        rng.choice(devices).say(said[-1], rng.choice(["sync", "async", "exit"]))
        if rng.random() < 0.5:
            sim.settle()
            for device in rng.sample(devices, rng.randrange(3)):
                device.merge()
    sim.settle()
    devices[0].merge()
    sim.settle()
    final = devices[0].said
    assert sorted(final[::2]) == sorted(said) and final == turns(*final[::2])
    assert all((device.said, device.values["turns"], len(device.heads)) == (final, 14, 1) for device in devices)


def test_a_plain_value_set_on_both_sides_needs_a_decision(sim):
    a, b = start(sim)
    a.say("a1", hotel="H-1", verdict="same")
    b.say("b1", hotel="H-2", verdict="same")
    sim.settle()
    with pytest.raises(MergeConflict, match="hotel") as raised:
        a.merge()
    [(name, conflict)] = raised.value.channels.items()
    assert (name, conflict.values, conflict.devices, a.heads) == ("hotel", ("H-1", "H-2"), ("a", "b"), ["a", "b"])
    with pytest.raises(InvalidValue, match="hostel"):
        a.merge(hostel=max)
    a.merge(hotel=max)
    b.merge(hotel="H-3")
    sim.settle()
    assert (a.values["hotel"], b.values["hotel"]) == ("H-2", "H-3")
    with pytest.raises(MergeConflict, match="hotel"):
        a.merge()
    a.merge(hotel=min)
    assert (a.said, a.values["hotel"]) == (turns("hi", "a1", "b1"), "H-2")


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("wipe", [Overwrite([]), [RemoveMessage(id="__remove_all__")]])
def test_clearing_a_list_never_takes_the_other_sides_turn_with_it(sim, wipe, durability):
    a, b = start(sim)
    a.say("a1")
    b.graph.update_state(TRIP, {"messages": wipe}, as_node="reply")
    b.say("b1", durability)
    sim.settle()
    a.merge()
    assert a.said == turns("a1", "b1")


@pytest.mark.parametrize("channel", ["add_messages", "transcript"])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_the_other_sides_summary_stays_ahead_of_what_it_kept(sim, channel, durability):
    a, b = start(sim, channel=channel)
    a.say("a1")
    summed = [RemoveMessage(id="__remove_all__"), HumanMessage("summary"), b.values["messages"][-1], HumanMessage("b1")]
    b.graph.invoke({"messages": summed}, TRIP, durability=durability)
    sim.settle()
    a.merge()
    assert a.said == ["summary", "re hi", *turns("a1", "b1")]


def test_what_a_subgraph_only_passed_on_undoes_nothing(sim):
    class State(MessagesState):
        seats: Annotated[dict, operator.or_]

    inner = StateGraph(State).add_node("n", lambda _: {"messages": [AIMessage("ok")]}).add_edge(START, "n").compile()
    builder = StateGraph(State).add_node("inner", inner).add_edge(START, "inner")
    a, b = (builder.compile(checkpointer=FlowStateSaver(sim[name])) for name in "ab")
    a.invoke({"messages": [HumanMessage("gone", id="1"), HumanMessage("typo", id="2")], "seats": {"ada": 1}}, TRIP)
    sim.settle()
    a.update_state(TRIP, {"messages": [RemoveMessage(id="1"), HumanMessage("mended", id="2")], "seats": {"ada": 2}})
    b.invoke({"messages": ["b1"], "seats": {"bob": 3}}, TRIP)
    sim.settle()
    a.checkpointer.merge(a, TRIP)
    values = a.get_state(TRIP).values
    assert [message.text for message in values["messages"]] == ["mended", "ok", "b1", "ok"]
    assert values["seats"] == {"ada": 2, "bob": 3}


class Mean(BaseChannel):
    ValueType = UpdateType = float
    samples = ()

    def from_checkpoint(self, checkpoint):
        channel = Mean(float)
        channel.samples = () if checkpoint is MISSING else tuple(checkpoint)
        return channel

    def checkpoint(self):
        return list(self.samples)

    def get(self):
        return sum(self.samples) / max(len(self.samples), 1)

    def update(self, values):
        self.samples += tuple(values)
        return bool(values)


def test_a_channel_of_the_users_own_class_loses_no_side(sim):
    class State(MessagesState):
        price: Annotated[float, Mean]

    builder = StateGraph(State).add_node("n", lambda _: {}).add_edge(START, "n")
    a, b = (builder.compile(checkpointer=FlowStateSaver(sim[name])) for name in "ab")

    def merge_after(ours, theirs):
        sim.settle()
        a.invoke(ours, TRIP)
        b.invoke(theirs, TRIP)
        sim.settle()
        a.checkpointer.merge(a, TRIP)

    a.invoke({"price": 10}, TRIP)
    merge_after({"messages": ["a1"]}, {"price": 20})
    assert a.get_state(TRIP).values["price"] == 15
    with pytest.raises(MergeConflict, match="price") as raised:
        merge_after({"price": 30}, {"price": 40})
    assert raised.value.channels["price"].values == ([10, 20, 30], [10, 20, 40])
    a.checkpointer.merge(a, TRIP, resolve={"price": [10, 20, 30, 40]})
    assert a.get_state(TRIP).values["price"] == 25


def test_a_counter_that_one_side_reset_needs_a_decision(sim):
    a, b = start(sim)
    a.say("a1")
    b.graph.update_state(TRIP, {"turns": Overwrite(0)}, as_node="reply")
    sim.settle()
    with pytest.raises(MergeConflict, match="turns"):
        a.merge()


def test_a_message_that_both_sides_removed_is_no_conflict(sim):
    a, b = start(sim)
    for device, text in ((a, "a1"), (b, "b1")):
        device.graph.update_state(TRIP, {"messages": [RemoveMessage(id=device.values["messages"][0].id)]}, "reply")
        device.say(text)
    sim.settle()
    a.merge()
    assert a.said == ["re hi", *turns("a1", "b1")]


@pytest.mark.parametrize("ours", [None, "booked", "full"])
def test_tool_results_stay_beside_their_calls(sim, ours):
    a, b = start(sim)
    a.graph.update_state(TRIP, {"messages": [AIMessage("call", tool_calls=[{"name": "f", "args": {}, "id": "1"}])]})
    sim.settle()
    for device, result, text in ((a, ours, "a1"), (b, "booked", "b1")):
        if result:
            device.graph.update_state(TRIP, {"messages": [ToolMessage(result, tool_call_id="1")]}, "reply")
        device.say(text)
    sim.settle()
    if ours == "full":
        with pytest.raises(MergeConflict, match="two different results"):
            a.merge()
    else:
        a.merge()
        assert a.said == [*turns("hi"), "call", "booked", *turns("a1", "b1")]


def test_a_head_with_steps_left_is_not_merged(sim):
    a, b = start(sim)
    a.say("a1")
    b.say("pay")
    sim.settle()
    with pytest.raises(MergeConflict, match="'b' still has steps"):
        a.merge()
    a.graph.invoke(Command(resume="approve"), a.saver.heads(TRIP)[1].config)
    a.merge()
    assert sorted(a.said) == sorted([*turns("hi", "a1"), "pay", "approve"])


@pytest.mark.parametrize("calls", [1, 2])
def test_a_subgraph_with_its_own_memory_is_merged_too(sim, calls):
    def build(replica):
        inner = StateGraph(TypedDict("Inner", {"notes": Annotated[list, operator.add]})).add_node("n", lambda _: None)
        notes = inner.add_edge(START, "n").compile(checkpointer=True)
        outer = StateGraph(TypedDict("Outer", {"note": str, "all": list}))

        def keep(state):
            for _ in range(calls):
                kept = notes.invoke({"notes": [state["note"]]})
            return {"all": kept["notes"]}

        return outer.add_node(keep).add_edge(START, "keep").compile(checkpointer=FlowStateSaver(replica))

    a, b = build(sim["a"]), build(sim["b"])
    a.invoke({"note": "a"}, TRIP)
    b.invoke({"note": "b"}, TRIP)
    sim.settle()
    a.checkpointer.merge(a, TRIP, resolve={"note": "", "all": []})
    sim.settle()
    assert b.invoke({"note": "c"}, TRIP)["all"] == ["a", "b", "c"]


def test_pruning_keeps_both_heads_mergeable(sim):
    a, b = start(sim, channel="delta")
    a.say("a1")
    b.say("b1")
    sim.settle()
    a.saver.prune(["trip"])
    assert len(list(a.saver.list(TRIP))) == 2
    a.merge()
    assert a.said == turns("hi", "a1", "b1")


@pytest.mark.parametrize("reused", [False, True])
def test_a_deleted_thread_stays_deleted_and_its_id_is_free(sim, reused):
    a, b = start(sim, nested=True)
    a.saver.delete_thread("trip")
    if reused:
        a.say("again")
    b.say("pay")
    sim.settle()
    assert a.said == b.said == (turns("again") if reused else [])
    assert len(list(a.saver.list(TRIP))) == len(list(b.saver.list(TRIP))) == 3 * reused
    b.say("new")
    sim.settle()
    assert (a.said, a.heads) == (turns(*["again"] * reused, "new"), ["b"])


def test_a_second_deletion_of_the_old_thread_spares_the_new_one(sim):
    a, b = start(sim)
    a.saver.delete_thread("trip")
    a.say("again")
    b.saver.delete_thread("trip")
    sim.settle()
    assert a.said == b.said == turns("again")


def naming(code, *fields):
    return "msgpack", ormsgpack.packb([ormsgpack.Ext(code, ormsgpack.packb(fields))])


@pytest.mark.parametrize(
    "stored",
    [
        *(naming(code, "unlisted_module", "Thing", argument) for code, argument in enumerate(["x", ["x"], {}])),
        naming(3, "unlisted_module", "Thing", "x", "make"),
        naming(3, "datetime", "datetime", None, "now"),
        naming(4, "unlisted_module", "Thing", {}),
        naming(5, "unlisted_module", "Thing", {}),
        ("json", b'{"lc": 2, "type": "constructor", "id": ["unlisted_module", "Thing"]}'),
        ("pickle", pickle.dumps([])),
    ],
)
def test_another_devices_data_imports_nothing_outside_the_allow_list(sim, stored, tmp_path, monkeypatch):
    (tmp_path / "unlisted_module.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    a, b = start(sim)
    config = b.graph.get_state(TRIP).config
    b.saver.serde = SimpleNamespace(dumps_typed=lambda _: stored)
    b.saver.put_writes(config, [("hotel", None)], "task")
    sim.settle()
    with pytest.raises(TypeNotAllowed):
        a.graph.get_state(TRIP)
    assert "unlisted_module" not in sys.modules


@every_channel
def test_an_attached_graph_has_its_idle_heads_merged(sim, channel, caplog):
    a, b = start(sim, channel=channel)
    for device, text in (a, "a1"), (b, "b1"):
        assert device.saver.attach(device.graph) is device.graph
        device.saver.attach(
            StateGraph(MessagesState).add_node("n", lambda _: {}).add_edge(START, "n").compile(device.saver)
        )
        device.say(text)
    sim.settle()
    a.say("a2")
    assert (a.said, b.said) == (turns("hi", "a1", "b1", "a2"), turns("hi", "b1", "a1"))
    for _ in range(2):
        sim.settle()
        assert sorted(b.said) == sorted(turns("hi", "a1", "b1", "a2")) and b.values["turns"] == 4
    assert a.said == b.said and len(a.heads) == 1 and not caplog.text


@every_channel
def test_devices_that_merge_at_once_come_to_rest_on_one_conversation(sim, channel):
    devices = [Device(sim[name], channel) for name in "abc"]
    for device, text in zip(devices, "abc", strict=True):
        device.saver.attach(device.graph)
        device.say(text)
    rounds = []
    for _ in range(4):
        sim.settle()
        rounds.append([(device.said, device.saver.heads(TRIP)[0].config) for device in devices])
    assert rounds[1] == rounds[3] == [rounds[1][0]] * 3
    assert len({sim[name].flow("langgraph/threads/trip").get().id for name in "abc"}) == 1
    devices[1].say("on")
    sim.settle()
    assert devices[0].said == rounds[1][0][0] + turns("on") and devices[2].values["turns"] == 4


def test_heads_that_need_a_decision_are_not_merged_by_themselves(sim, caplog):
    a, b = start(sim)
    a.saver.attach(a.graph)
    a.say("a1", hotel="H-1"), b.say("b1", hotel="H-2")
    sim.settle()
    assert (a.said, a.heads) == (turns("hi", "a1"), ["a", "b"]) and caplog.text.count("has 2 heads") == 1


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("awaited", [False, True])
def test_an_interrupt_on_the_other_head_is_resumed_by_its_id_and_never_by_accident(sim, nested, awaited):
    def answer(value):
        command = Command(resume=value)
        return asyncio.run(a.graph.ainvoke(command, TRIP)) if awaited else a.graph.invoke(command, TRIP)

    a, b = start(sim, nested=nested)
    a.saver.attach(a.graph)
    a.say("a1"), b.say("pay")
    sim.settle()
    [asked] = b.graph.get_state(TRIP).interrupts
    with pytest.raises(UsageError, match=f"head from 'b'.*{asked.id}"):
        answer("approve")
    answer({asked.id: "approve"})
    assert a.said == [*turns("hi"), "pay", "approve", *turns("a1")] and len(a.heads) == 1


@pytest.mark.parametrize("shared", [[], ["both"]])
@pytest.mark.parametrize(("chosen", "remembered"), [("a", []), ("b", ["b"]), (None, [])])
def test_a_subgraph_remembers_only_the_side_that_runs_it(sim, shared, chosen, remembered):
    def build(replica):
        inner = StateGraph(TypedDict("Inner", {"notes": Annotated[list, operator.add]})).add_node("n", lambda _: None)
        notes = inner.add_edge(START, "n").compile(checkpointer=True)

        def keep(state):
            return {"all": notes.invoke({"notes": [state["note"]]})["notes"]} if state["note"] else {}

        outer = StateGraph(TypedDict("Outer", {"note": str, "all": list}))
        return outer.add_node(keep).add_edge(START, "keep").compile(checkpointer=FlowStateSaver(replica))

    a, b = build(sim["a"]), build(sim["b"])
    a.invoke({"note": "".join(shared)}, TRIP)
    sim.settle()
    a.invoke({"note": ""}, TRIP), b.invoke({"note": "b"}, TRIP)
    sim.settle()
    if chosen:
        b.checkpointer.choose(next(head for head in b.checkpointer.heads(TRIP) if head.device == chosen))
        sim.settle()
    assert a.invoke({"note": "c"}, TRIP)["all"] == [*shared, *remembered, "c"]
    sim.settle()
    assert b.invoke({"note": "d"}, TRIP)["all"] == [*shared, *([*remembered, "c"] if chosen else ["b"]), "d"]
