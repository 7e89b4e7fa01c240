"""`show`, `log` and `diff` on a LangGraph thread."""

import shutil
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
from commands import refused, run, run_json
from langchain_core.messages import HumanMessage, RemoveMessage
from shop_thread import CONFIG, FLOW, MENU, write_thread
from trip_agent import REDUCERS, TRIP, Device

from flowstate.edge import Append, Replica

WITHOUT_LANGGRAPH = """
import sys
sys.modules.update(dict.fromkeys(["langgraph", "langchain_core", "ormsgpack", "shop_thread"]))
from flowstate.cli import main
sys.exit(max(main([command, *sys.argv[1:], *more]) for command, *more in (["show"], ["log"], ["diff", "root"])))
"""


def said(thread):
    return [message["content"] for message in thread["channels"].get("messages", [])]


def test_a_thread_is_shown_where_neither_langgraph_nor_the_applications_classes_can_be_imported():
    with Replica("device") as replica:
        write_thread(replica)
    command = [sys.executable, "-c", WITHOUT_LANGGRAPH, "device", FLOW]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    turns = """
    # turn 1
    user: How much?
    assistant: calls price {"of": "margherita"}
    tool price: 9
    assistant: It is 9 euros.
    # turn 2
    user: Buy it <img src=x onerror=alert(1)>\\u001b[2J
  order:
    __class__: "shop_thread.Order"
    pizza: "margherita"
"""
    assert turns in out
    assert '{node: "confirm", channel: "interrupt", value: [{value: "Pay 9?"' in out
    assert 'agent: assistant calls price {"of": "margherita"}' in out
    assert '+ channels.messages[3]: {role: "assistant", content: "It is 9 euros."' in out
    notes = run_json("show", "device", FLOW, "--path", "channels.notes")
    assert notes["menu"] == MENU and "extension" not in str(notes)
    assert {"events", "values"} <= run_json("show", "device", FLOW)["values"].keys()


@pytest.mark.parametrize("channel", REDUCERS)
def test_every_checkpoint_shows_what_langgraph_reads_there(channel):
    with Replica("device") as replica:
        device = Device(replica, channel, nested=True)
        for words in ("one", "two", "pay"):
            device.say(words, hotel=words)
        device.answer("yes")
        device.say("again", config=list(device.graph.get_state_history(TRIP))[-6].config)
        if channel in ("add_messages", "transcript"):
            device.graph.update_state(TRIP, {"messages": [RemoveMessage(device.values["messages"][0].id)]})
        history, now = list(device.graph.get_state_history(TRIP)), device.said
    assert said(run_json("show", "device", "langgraph/threads/trip")["thread"]) == now
    for state in history:
        at = state.config["configurable"]["checkpoint_id"]
        thread = run_json("show", "device", "langgraph/threads/trip", at)["thread"]
        assert said(thread) == [message.content for message in state.values.get("messages", [])]
        assert (thread["step"], thread["channels"].get("hotel")) == (state.metadata["step"], state.values.get("hotel"))


def test_a_diff_takes_checkpoints_and_a_log_names_them():
    with Replica("device") as replica:
        ids = [
            state.config["configurable"]["checkpoint_id"] for state in write_thread(replica).get_state_history(CONFIG)
        ]
    lines = run("diff", "device", FLOW, ids[-3], ids[-4]).splitlines()
    assert [line[:52] for line in lines if "channels" in line] == [
        '+ channels.messages[2]: {role: "tool", content: "9",'
    ]
    log = run("log", "device", FLOW)
    assert all(f"checkpoint {checkpoint}" in log for checkpoint in ids)
    assert "no checkpoint" in refused("show", "device", FLOW, "00000000-0000")


def test_both_heads_are_shown_after_two_devices_went_on_apart():
    with Replica("device") as replica:
        Device(replica).say("hi")
        flow = replica.flow("langgraph/threads/trip")
        shared, turns = flow.get().id, []
        for words in ("left", "right"):
            Device(replica).say(words)
            turns += [node.operations for node in flow.history(since=shared) if not node.undone]
            flow.get()
            flow.rewind(shared)
        for kind, path, value in (operation for operations in turns for operation in operations):
            flow.update({path: Append(value) if kind == "append" else value})
    thread = run_json("show", "device", "langgraph/threads/trip")["thread"]
    assert sorted(said(head)[-1] for head in [thread, *thread["other_heads"]]) == ["re left", "re right"]
    assert "another head:" in run("show", "device", "langgraph/threads/trip")


def test_what_was_erased_or_makes_no_sense_is_marked_and_the_rest_is_shown():
    with Replica("device") as replica:
        device = Device(replica)
        device.graph.invoke({"messages": [HumanMessage("my secret"), HumanMessage("hello")]}, TRIP)
        device.saver.erase("trip", "secret")
        flow = replica.flow("langgraph/threads/trip")
        [life] = flow.get()["events"]
        flow.update({("events", life): Append(b"\xc1", 7, msgpack.packb((2, [(0, [1])]))), "owner": "ada"})
    thread = run_json("show", "device", flow.name)["thread"]
    assert (said(thread), thread["unread_entries"], thread["owner"]) == (["[erased]", "hello", "re hello"], 3, "ada")
    assert "secret" not in run("log", "device", flow.name)


def test_a_thread_that_the_first_release_stored_is_shown():
    shutil.copytree(Path(__file__).parents[1] / "frozen" / "format-1" / "plain", "device")
    thread = run_json("show", "device", "langgraph/threads/trip")["thread"]
    assert said(thread) == ["window seat", "noted", "pay"]
    assert (thread["channels"]["seats"], thread["pending"][0]["value"][0]["value"]) == ([12, 13], "Pay?")
