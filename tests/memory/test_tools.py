import asyncio
import functools
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flowstate.edge import InvalidValue, Redaction, Replica, UsageError
from flowstate.memory import Memory, OutcomeUnknown, OutputErased, OutputNotStored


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
    first = Memory(flow, run="r").tool(book)
    outputs = [first("Kyoto"), first("Kyoto"), first("Nara")]
    again = Memory(flow, run="r").tool(book)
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
        Memory(flow, run="r").tool(book)("Atlantis")
    assert Memory(flow, run="r").tool(book)("Atlantis") == Memory(flow, run="r").tool(book)("Atlantis")
    outcomes = [(call.status, call.error) for call in Memory(flow, run="r").calls()]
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
        Memory(flow, run="r").tool(name="look", side_effects=False)(interrupted)()
    assert Memory(flow, run="r").tool(name="look", side_effects=False)(lambda: "seen")() == "seen"
    assert [(call.status, call.repeatable) for call in Memory(flow, run="r").calls()] == [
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
        Memory(flow, run="r").tool(replay=False, in_context=False)(book)("Kyoto")
    assert len(made) == len(Memory(flow, run="r").calls()) == 2
    assert Memory(flow, run="r").context().messages == Memory(flow, run="r").messages() == []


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
        assert np.array_equal(asyncio.run(Memory(flow, run="r").tool(double)(array)), array * 2)
    assert len(made) == 2
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Memory(flow, run="r").tool(book), ["Kyoto"] * 12))
    assert [call.status for call in Memory(flow, run="r").calls()] == ["ok"] * 14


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
        Memory(flow, run="r").tool(book)(object())
    assert made == []
    assert Memory(flow, run="r").tool(name="odd")(lambda: sys)() is sys
    odd = Memory(flow, run="r").tool(name="odd")(lambda: made.append("again"))
    with pytest.raises(OutputNotStored) as caught:
        odd()
    assert [call.status for call in Memory(flow, run="r").calls()] == ["not stored"]
    Memory(flow, run="r").settle(caught.value.call_id, output="sys")
    assert odd() == "sys" and made == []


def test_a_call_without_side_effects_is_made_again_if_its_output_was_not_stored(flow):
    for _ in range(2):
        assert Memory(flow, run="r").tool(name="look", side_effects=False)(lambda: sys)() is sys


def test_an_output_that_cannot_be_stored_does_not_escape_redaction():
    with Replica(":memory:", redact=Redaction(["**.password"])) as replica:
        memory = Memory(replica.flow("x"))
        memory.tool(name="log_in")(lambda: {"password": "opensesame", "session": object()})()
        assert "opensesame" not in str(memory.flow.get()["memory"]) and memory.calls()[0].output == "<dict>"


def test_a_name_that_could_not_be_read_back_is_refused(memory):
    with pytest.raises(InvalidValue):
        memory.tool(name=7)


def test_only_a_methods_own_instance_or_class_is_left_out_of_its_arguments(flow):
    def run(wanted):
        memory = Memory(flow)

        class Airline:
            @memory.tool
            def book(self, cls):
                return cls

            @classmethod
            @memory.tool
            def look(cls, self):
                return self

            @staticmethod
            @memory.tool
            def price(cls):
                return cls

        class Budget(Airline):
            pass

        plain = memory.tool(name="plain")(lambda self, cls: cls)
        return {Budget().book(wanted), Budget.look(wanted), Budget.price(wanted), plain(1, cls=wanted)}

    assert (run("economy"), run("business")) == ({"economy"}, {"business"})
    assert [list(call.arguments) for call in Memory(flow).calls()[:4]] == [["cls"], ["self"], ["cls"], ["self", "cls"]]


def test_whatever_is_awaited_is_not_recorded_before_it_has_run(memory):
    class Card:
        async def __call__(self, amount):
            raise LookupError("declined")

    for function in (Card(), functools.partial(Card())):
        with pytest.raises(LookupError):
            asyncio.run(memory.tool(function)(1))
    with pytest.raises(UsageError, match="async def"):
        memory.tool(name="late")(lambda: Card()(1))()
    assert [(call.name, call.status) for call in memory.calls()] == [("Card", "error")] * 2 + [("late", "error")]


def test_a_key_refuses_other_arguments_unless_its_call_failed(memory, book, made):
    tool = memory.tool(book).with_key("a")
    with pytest.raises(LookupError):
        tool("Atlantis")
    tool("Kyoto", 1)
    with pytest.raises(UsageError, match="other arguments"):
        tool("Kyoto", 1.0)
    with pytest.raises(InvalidValue):
        memory.tool(book).with_key(None)
    assert made == ["Atlantis", "Kyoto"]


GOING_BACK = {
    "revise": lambda memory, state: memory.revise(),
    "rewind": lambda memory, state: memory.rewind(state),
    "clear": lambda memory, state: memory.clear(),
}


@pytest.mark.parametrize("go_back", GOING_BACK.values(), ids=GOING_BACK)
def test_a_key_outlives_the_steps_of_its_call(memory, book, made, go_back):
    def interrupted(city, nights=1):
        raise KeyboardInterrupt

    state = memory.flow.get().id
    memory.begin("Book")
    first = memory.tool(book).with_key("a")("Kyoto")
    with pytest.raises(KeyboardInterrupt):
        memory.tool(name="book")(interrupted).with_key("b")("Nara")
    go_back(memory, state), go_back(memory, state)
    tool = Memory(memory.flow).tool(book)
    assert tool.with_key("a")("Kyoto") == first and memory.calls() == []
    with pytest.raises(OutcomeUnknown) as caught:
        tool.with_key("b")("Nara")
    memory.settle(caught.value.call_id, output="HB-777")
    assert tool.with_key("b")("Nara") == "HB-777" and "HB-777" not in memory.context().text
    memory.flow.erase("HB-100")
    with pytest.raises(OutputErased):
        tool.with_key("a")("Kyoto")
    assert made == ["Kyoto"] and not memory.flow.get().conflicts


@pytest.mark.parametrize("go_back", GOING_BACK.values(), ids=GOING_BACK)
def test_a_run_that_went_back_resumes_without_acting_again(flow, book, made, go_back):
    def work():
        memory, state = Memory(flow, run="r"), flow.get().id
        memory.begin("Book")
        first = memory.tool(book)("Kyoto")
        go_back(memory, state)
        return first, memory.tool(book)("Kyoto")

    assert work() == work() and made == ["Kyoto", "Kyoto"]
