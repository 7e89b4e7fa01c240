"""What an erasure must take from a thread beside the values that hold the text: their pieces, and their hashes."""

import hashlib
import operator
import random
import shutil
from pathlib import Path
from typing import Annotated

import msgpack
import pytest
from frozen_agents import NOTES, travel_graph
from frozen_agents import THREAD as TRIP
from graphs import FLOW, THREAD, echo, one_node, texts
from langchain_core.messages import AIMessage, AIMessageChunk
from langgraph.channels.delta import DeltaChannel
from langgraph.types import Command
from traces import traces

from flowstate.edge import Replica
from flowstate.integrations.langgraph import FlowStateSaver

RELEASED = Path(__file__).parents[1] / "frozen" / "format-1" / "plain"


def recorded(flow):
    """Every key and every value of bytes that the flow's history still shows."""
    operations = [operation for node in flow.history() for operation in node.operations]
    return b"".join(part for _, path, value in operations for part in (*path, value) if type(part) is bytes)


def grow_in_a_dict(old, new):
    return {"body": old.get("body", "") + new["body"]}


GROWING = {
    "text": (Annotated[str, operator.add], lambda piece: piece),
    "delta": (Annotated[str, DeltaChannel(lambda old, new: old + "".join(new))], lambda piece: piece),
    "in a dict": (Annotated[dict, grow_in_a_dict], lambda piece: {"body": piece}),
    "list": (Annotated[list, operator.add], lambda piece: [piece]),
    "chunks": (Annotated[list, lambda old, new: [sum(old + new, AIMessageChunk(""))]], lambda p: [AIMessageChunk(p)]),
}


@pytest.mark.parametrize(
    ("kind", "durability", "before", "pieces"),
    [
        ("text", "async", 2000, 2),
        ("text", "exit", 2000, 2),
        ("text", "sync", 0, 2),
        ("text", "async", 700, 8),
        ("delta", "sync", 2000, 4),
        ("in a dict", "async", 2000, 2),
        ("list", "sync", 20, 4),
        ("chunks", "sync", 20, 2),
    ],
)
def test_a_secret_that_was_added_in_pieces_goes_with_all_of_them(replica, tmp_path, kind, durability, before, pieces):
    channel, update = GROWING[kind]
    saver, secret = FlowStateSaver(replica), random.Random(1).randbytes(400).hex()
    graph = one_node({"log": channel, "other": str}, lambda _: {}, saver)
    parts = [secret[at : at + 800 // pieces] for at in range(0, 800, 800 // pieces)]
    for piece in "y" * before, *parts, "z" * 300:
        graph.invoke({"log": update(piece), "other": "kept"}, THREAD, durability=durability)

    erasure = saver.erase("t", secret) if pieces == 2 else replica.flow(FLOW).erase(secret)

    assert erasure.records and not (erasure.refused or erasure.traces or erasure.unsearched)
    assert [part for part in parts if traces(tmp_path, part)] == []
    state = graph.invoke({"log": update("!")}, THREAD)
    assert "[erased]" in str(state["log"]) and state["other"] == "kept"
    assert before < 1024 or "y" * before in str(state["log"])


def test_a_message_that_grew_goes_with_its_earlier_versions(replica, tmp_path):
    graph = echo(FlowStateSaver(replica))
    for text in "It is ", "It is quillzebrowski", "It is quillzebrowski@example.com":
        graph.update_state(THREAD, {"messages": [AIMessage(text, id="1")]}, "node")
    graph.checkpointer.erase("t", "quillzebrowski@example.com")
    assert [texts(state.values) for state in graph.get_state_history(THREAD)] == [["[erased]"]] * 2 + [["It is "]]
    assert not traces(tmp_path, "quillzebrowski")


def test_pieces_that_never_met_are_not_taken_for_the_text(replica):
    saver = FlowStateSaver(replica)
    graph = one_node({"a": Annotated[str, operator.add], "b": Annotated[str, operator.add]}, lambda _: {}, saver)
    for update in {"a": "quill", "b": "zebrowski"}, {"a": " and "}, {"a": "zebrowski"}:
        graph.invoke(update, THREAD)
    assert saver.erase("t", "quillzebrowski").records == ()


@pytest.mark.parametrize("pin", ["493817", 493817, 737])
def test_nothing_that_stays_follows_from_an_erased_value(pin):
    """Whatever followed from the value alone would be the same in two folders, and differ for another value."""

    def remains(value):
        with Replica(":memory:") as replica:
            saver = FlowStateSaver(replica)
            graph = one_node({"pin": object, "all": list}, lambda _: {}, saver)
            graph.invoke({"pin": value, "all": [{"pin": value}]}, THREAD)
            saver.erase("t", str(value))
            assert graph.get_state(THREAD).values.get("pin") == ("[erased]" if type(value) is str else None)
            return {path[2] for node in replica.flow(FLOW).history() for _, path, _ in node.operations if path[2:]}

    assert remains(pin) and not remains(pin) & remains(pin)


def test_an_erased_value_does_not_come_back_when_it_is_written_again(replica):
    saver = FlowStateSaver(replica)
    graph = one_node({"pin": str}, lambda _: {}, saver)
    graph.invoke({"pin": "493817"}, THREAD)
    past = graph.get_state(THREAD).config
    saver.erase("t", "493817")
    assert graph.invoke({"pin": "493817"}, THREAD) == {"pin": "493817"}
    assert graph.get_state(past).values == {"pin": "[erased]"}


def test_equal_values_are_stored_once_even_by_a_saver_that_has_not_read_them(replica):
    graph = one_node({"log": list}, lambda _: {}, FlowStateSaver(replica))
    graph.invoke({"log": ["quillzebrowski"]}, THREAD)
    config, checkpoint, *_ = graph.checkpointer.get_tuple(THREAD)
    checkpoint |= {"id": "next", "channel_values": {"log": ["quillzebrowski", "more"]}}
    FlowStateSaver(replica).put(config, checkpoint, {}, {"log": 9})
    assert recorded(replica.flow(FLOW)).count(b"quillzebrowski") == 1


@pytest.mark.parametrize("how", ["saver", "flow", "erased before", "continued first"])
def test_an_erasure_takes_the_hashes_that_the_release_stored(tmp_path, how):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    guess = hashlib.sha256(msgpack.packb(("item", msgpack.packb(["H-17"])))).digest()[:16]
    with Replica(folder, durability="normal") as replica:
        graph, flow = travel_graph(replica), replica.flow("langgraph/threads/trip")
        [(life, parts)] = flow.get()["values"].items()
        hashes = [guess]
        for known in hashes:  # the hash of a dict that holds the hash confirms a guess too
            hashes += [address[1:] for address, part in parts.items() if known in part]
        assert len(hashes) > 1 and all(each in recorded(flow) for each in hashes)
        if how == "continued first":
            graph.invoke(Command(resume="approve"), TRIP)
        if how == "erased before":
            flow.erase(path=("values", life, b"#" + guess))
        before = [(state.next, state.values["messages"]) for state in graph.get_state_history(TRIP)]
        heads = graph.checkpointer.heads(TRIP)

        erasure = graph.checkpointer.erase("trip", "H-17") if how == "saver" else flow.erase("H-17")

        assert not (erasure.refused or erasure.traces) and flow.erase("H-17").records == ()
        assert [(state.next, state.values["messages"]) for state in graph.get_state_history(TRIP)] == before
        assert graph.checkpointer.heads(TRIP) == heads
        values = graph.invoke(Command(resume="approve"), TRIP)
        assert (values["hotel"], values["notes"]) == ({"id": "[erased]"}, NOTES + "More.")
        assert [message.text for message in values["messages"]] == ["window seat", "noted", "pay", "approve"]
        assert not any(each in recorded(flow) for each in hashes) and replica.verify()
    assert not any(each in (folder / "flowstate.db").read_bytes() for each in hashes)
