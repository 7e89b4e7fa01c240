"""Listing across threads, and copying what another saver lists. LangGraph's SqliteSaver is the oracle."""

import random

import pytest
from graphs import THREAD, echo, one_node, say, texts
from langchain_core.messages import AIMessage
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from flowstate.edge import InvalidValue, Replica
from flowstate.integrations.langgraph import FlowStateSaver


@pytest.fixture
def reference():
    with SqliteSaver.from_conn_string(":memory:") as saver:
        yield saver


def ids(saver, config=None, **options):
    return [listed.checkpoint["id"] for listed in saver.list(config, **options)]


def test_threads_are_listed_newest_first_whatever_has_changed_since_the_last_listing(replica, reference):
    rng, saver, latest = random.Random(1), FlowStateSaver(replica), {}
    for step in range(150):
        thread = str(rng.randrange(45))
        config = latest.get(thread, {"configurable": {"thread_id": thread, "checkpoint_ns": ""}})
        checkpoint, metadata = generate_checkpoint(), {"user": f"u{rng.randrange(4)}", "plan": {"level": step % 3}}
        for each in rng.choice([saver, FlowStateSaver(replica)]), reference:
            latest[thread] = each.put(config, checkpoint, metadata, {})
        if step % 40 == 39:
            saver.delete_thread(thread), reference.delete_thread(thread), latest.pop(thread)
        if step % 15 == 14:
            wanted = rng.choice([None, {"user": "u1"}, {"user": "u2", "plan.level": 1.0}, {"plan": {"level": 0}}])
            options = {"filter": wanted, "limit": rng.choice([None, 7]), "before": rng.choice([None, config])}
            options["before"] = options["before"] if "checkpoint_id" in config["configurable"] else None
            assert ids(rng.choice([saver, FlowStateSaver(replica)]), **options) == ids(reference, **options)


def test_a_listing_opens_only_the_threads_that_it_returns_also_after_a_deletion(replica, monkeypatch):
    saver, opened, open_flow = FlowStateSaver(replica), [], Replica.flow
    for number in range(10):
        saver.put({"configurable": {"thread_id": number}}, generate_checkpoint(), {"user": number}, {})
    saver.delete_threads(filter={"user": 0})
    list(saver.list(None))
    monkeypatch.setattr(Replica, "flow", lambda self, name, **k: opened.append(name[-1]) or open_flow(self, name, **k))
    again = FlowStateSaver(replica)
    assert len(ids(again, filter={"user": 4})) == 1 and len(ids(again, limit=2)) == 2
    assert set(opened) - {"0"} == {"4", "8", "9"}


def copy(listed, saver, config_of=lambda one: one.parent_config):
    for one in listed:
        start = {"configurable": {"thread_id": "t", "checkpoint_ns": one.config["configurable"]["checkpoint_ns"]}}
        saver.put(config_of(one) or start, one.checkpoint, one.metadata, one.checkpoint["channel_versions"])
        for task in dict.fromkeys(task for task, _, _ in one.pending_writes):
            saver.put_writes(one.config, [write[1:] for write in one.pending_writes if write[0] == task], task)


def history(graph):
    return [(state.config, texts(state.values), state.next) for state in graph.get_state_history(THREAD)]


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("channel", ["add_messages", "delta"])
def test_a_thread_is_copied_in_the_order_of_list_or_oldest_first(replica, reference, channel, order):
    source, target = echo(reference, channel), echo(FlowStateSaver(replica), channel)
    say(source, "a")
    fork = source.get_state(THREAD).config
    say(source, "given up")
    say(source, "b", fork)
    copy(order(list(reference.list(None))), target.checkpointer)
    assert history(target) == history(source) and len(target.checkpointer.heads(THREAD)) == 1
    assert texts(say(target, "c")) == ["a", "re 1", "b", "re 3", "c", "re 5"]


@pytest.mark.parametrize("remembers", [None, True])
@pytest.mark.parametrize("in_memory", [False, True])  # that saver lists namespace by namespace
def test_a_copied_thread_resumes_inside_its_subgraph(replica, reference, remembers, in_memory):
    reference = InMemorySaver() if in_memory else reference
    inner = one_node({"messages": list}, lambda _: {"messages": [AIMessage(interrupt("Pay?"))]}, remembers)
    source, target = (one_node({"messages": list}, inner, saver) for saver in (reference, FlowStateSaver(replica)))
    say(source, "a"), source.invoke(Command(resume="no"), THREAD), say(source, "b")
    copy(list(reference.list(None)), target.checkpointer)
    assert sorted(ids(target.checkpointer)) == sorted(ids(reference)) and history(target) == history(source)
    assert texts(target.invoke(Command(resume="yes"), THREAD)) == ["yes"]
    assert len(target.checkpointer.heads(THREAD)) == 1


@pytest.mark.parametrize("config_of", [lambda one: one.config, lambda one: None])
def test_a_copy_that_leaves_out_the_parents_is_refused(replica, reference, config_of):
    say(echo(reference), "a")
    with pytest.raises(InvalidValue, match="parent_config"):
        copy(list(reference.list(None)), FlowStateSaver(replica), config_of)
