import asyncio
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flowstate.edge import InvalidValue, Replica, UsageError
from flowstate.memory import Memory, OutcomeUnknown


@pytest.fixture
def made():
    return []


@pytest.fixture
def book(made):
    def book(city, nights=1):
        made.append(city)
        if city == "Atlantis" and len(made) == 1:
            raise LookupError("no such city")
        return {"booking_id": f"HB-{len(made)}00", "rooms": (1, 2)}

    return book


def test_a_call_is_recorded_whole(memory, book):
    tool = memory.tool(book)
    output = tool("Kyoto")
    (call,) = memory.calls()
    assert (call.name, call.arguments, call.status) == ("book", {"city": "Kyoto", "nights": 1}, "ok")
    assert (call.output, call.error) == (output, None)
    assert call.duration_s > 0
    assert "HB-100" in memory.context().text
    assert memory.flow.history()[-1].meta["tool"]["name"] == "book"
    assert inspect.signature(tool) == inspect.signature(book)


def test_a_resumed_run_gets_each_recorded_output_in_turn_and_then_goes_on(flow, book, made):
    first = Memory(flow).tool(book)
    outputs = [first("Kyoto"), first("Kyoto"), first("Nara")]
    again = Memory(flow).tool(book)
    assert [again(city="Kyoto"), again("Kyoto", 1), again("Nara")] == outputs
    assert len(made) == 3
    assert again("Kyoto")["booking_id"] == "HB-400"


def test_a_key_makes_a_call_happen_once(flow, book, made):
    tool = Memory(flow).tool(book)
    assert tool.with_key("a")("Kyoto") == tool.with_key("a")("Kyoto") != tool.with_key("b")("Kyoto")
    assert Memory(flow).tool(book).with_key("b")("Kyoto")["booking_id"] == "HB-200"
    assert len(made) == 2


def test_a_failure_is_recorded_and_tried_again(flow, book):
    with pytest.raises(LookupError):
        Memory(flow).tool(book)("Atlantis")
    assert Memory(flow).tool(book)("Atlantis") == Memory(flow).tool(book)("Atlantis")
    outcomes = [(call.status, call.error) for call in Memory(flow).calls()]
    assert outcomes == [("error", "LookupError: no such city"), ("ok", None)]


CRASH = """
import os, sys
from flowstate.edge import Replica
from flowstate.memory import Memory
Memory(Replica(sys.argv[1]).flow("x")).tool(name="book")(lambda city, nights=1: os._exit(7))("Kyoto")
"""


def test_a_crash_halfway_leaves_an_unknown_outcome_that_is_not_repeated_until_settled(tmp_path, book, made):
    assert subprocess.run([sys.executable, "-c", CRASH, tmp_path]).returncode == 7
    with Replica(tmp_path) as replica:
        memory = Memory(replica.flow("x"))
        assert [call.status for call in memory.calls()] == ["outcome unknown"]
        assert "outcome unknown" in memory.context().text
        with pytest.raises(OutcomeUnknown) as caught:
            memory.tool(book)("Kyoto")
        memory.settle(caught.value.call_id, output="HB-777")
        assert memory.tool(book)("Kyoto") == "HB-777"
        with pytest.raises(UsageError):
            memory.settle(caught.value.call_id, output="twice")
    assert made == []


def test_an_interrupted_call_without_side_effects_is_simply_made_again(flow):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Memory(flow).tool(name="look", side_effects=False)(interrupted)()
    assert Memory(flow).tool(name="look", side_effects=False)(lambda: "seen")() == "seen"
    assert [(call.status, call.repeatable) for call in Memory(flow).calls()] == [
        ("outcome unknown", False),
        ("ok", True),
    ]


def test_a_non_deterministic_call_is_no_checkpoint_and_never_repeatable(memory, book):
    tool = memory.tool(non_deterministic=True, side_effects=False)(book)
    for city in ("Kyoto", "Lisbon", "Quito", "Accra"):
        tool(city)
    assert memory.flow.checkpoints() == []
    assert all(node.non_deterministic for node in memory.flow.history())
    assert not any(call.repeatable for call in memory.calls())
    assert "non-deterministic" in memory.context().text
    memory.compress()
    assert "non-deterministic" in memory.context().text


def test_replay_can_be_turned_off_and_a_call_kept_out_of_the_context(flow, book, made):
    for _ in range(2):
        Memory(flow).tool(replay=False, in_context=False)(book)("Kyoto")
    assert len(made) == len(Memory(flow).calls()) == 2
    assert Memory(flow).context().messages == Memory(flow).messages() == []


def test_a_rewind_lists_the_side_effects_that_it_abandons(memory, book, made):
    tool, look = memory.tool(book), memory.tool(name="look", side_effects=False)(book)
    tool("Lisbon")
    state = memory.flow.get().id
    tool("Kyoto"), look("Nara")
    assert [call.arguments["city"] for call in memory.rewind(state)] == ["Kyoto"]
    assert Memory(memory.flow).tool(book)("Kyoto")["booking_id"] == "HB-400"


def test_async_tools_and_threads_are_recorded(flow, book, made):
    async def double(array):
        made.append(array)
        return array * 2

    big, other = np.zeros(5000), np.zeros(5000)
    other[2500] = 1  # their reprs are equal
    for array in (big, other, other):
        assert np.array_equal(asyncio.run(Memory(flow).tool(double)(array)), array * 2)
    assert len(made) == 2
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Memory(flow).tool(book), ["Kyoto"] * 12))
    assert [call.status for call in Memory(flow).calls()] == ["ok"] * 14


def test_an_async_tool_does_not_write_on_the_event_loop(memory, monkeypatch):
    async def look():
        return "seen"

    update, writers = memory.flow.update, []
    monkeypatch.setattr(memory.flow, "update", lambda *a, **k: writers.append(threading.get_ident()) or update(*a, **k))
    assert asyncio.run(memory.tool(look)()) == "seen"
    assert len(writers) == 2
    assert threading.get_ident() not in writers


def test_an_array_in_an_output_does_not_trouble_the_context(memory):
    memory.tool(name="scan")(lambda: {"ranges": np.arange(3)})()
    before = memory.context()
    memory.flow.update({"elsewhere": 1})
    assert memory.context() == before
    assert "[0 1 2]" in before.text


def test_what_cannot_be_stored_never_leads_to_a_second_call(flow, book, made):
    with pytest.raises(InvalidValue):
        Memory(flow).tool(book)(object())
    assert made == []
    assert Memory(flow).tool(name="odd")(lambda: sys)() is sys
    with pytest.raises(InvalidValue, match="could not be stored"):
        Memory(flow).tool(name="odd")(lambda: made.append("again"))()
    assert made == []
