import asyncio
import itertools
import json
import random

import pytest
from agents import Agent, RunConfig, Runner, RunState, ShellTool, SQLiteSession, function_tool
from agents.memory import Session
from agents.testing import ScriptedModel, assistant_message, function_call

from flowstate.edge import InvalidValue, UsageError
from flowstate.integrations.openai import FlowStateSession, function_tools
from flowstate.integrations.tools import Toolbox
from flowstate.memory import Memory

QUIET = RunConfig(tracing_disabled=True)
NUMBERS = itertools.count()


@function_tool
def book(city: str) -> str:
    """Book a hotel."""
    return f"booked H-17 in {city}"


def says(text):
    return [assistant_message(text, item_id=f"msg_{next(NUMBERS)}")]


def run(session, asked, *script, tools=(book,)):
    model = ScriptedModel(script)
    agent = Agent(name="travel", model=model, tools=list(tools))
    result = asyncio.run(Runner.run(agent, asked, session=session, run_config=QUIET))
    model.assert_complete()
    return result, model


def random_item(rng, number):
    return rng.choice(
        [
            {"role": "user", "content": f"question {number} \0 é"},
            {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]},
            {"role": "developer", "content": "Be brief."},
            {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
            {"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": "gAAA"},
            {"type": "function_call", "call_id": "c", "name": "book", "arguments": "{broken"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "ok"}]},
            {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "select 1"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "1"},
            {"type": "web_search_call", "id": f"ws_{number}", "status": "completed", "action": {"query": "Rome"}},
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_it_behaves_as_the_sqlite_session_does(replica, seed):
    async def compare():
        rng, ours, oracle = random.Random(seed), FlowStateSession("chat", replica), SQLiteSession("chat")
        assert isinstance(ours, Session)
        for number in range(70):
            items = [random_item(rng, number) for _ in range(rng.randrange(6))]
            calls = [("add_items", items), ("pop_item",), ("get_items", rng.randint(1, 9)), ("clear_session",)]
            ((method, *arguments),) = rng.choices(calls, [20, 20, 5, 1])
            assert await getattr(ours, method)(*arguments) == await getattr(oracle, method)(*arguments)
            assert await ours.get_items() == await oracle.get_items()
        assert await ours.get_items(0) == []
        oracle.close()

    asyncio.run(compare())


def test_an_agent_stops_on_one_device_and_goes_on_from_another(fleet):
    there = FlowStateSession("trip", fleet["b"])
    booking = [function_call("book", {"city": "Rome"}, call_id="c1")]
    first, _ = run(FlowStateSession("trip", fleet["a"]), "Book Rome.", booking, says("Done."))
    fleet.settle()
    _, model = run(there, "Which hotel?", says("H-17."))
    assert model.last_call.input == [*first.to_input_list(), {"role": "user", "content": "Which hotel?"}]


@pytest.mark.parametrize("budget", [None, 500])
def test_a_run_that_waits_for_approval_is_approved_on_another_device(fleet, budget):
    paid = []

    @function_tool(needs_approval=True)
    def pay(amount: int) -> str:
        paid.append(amount)
        return "receipt R-5"

    here, there = (FlowStateSession("trip", fleet[name], budget=budget) for name in "ab")
    waiting, _ = run(here, "Pay.", [function_call("pay", {"amount": 120}, call_id="c1")], tools=[pay])
    here.flow.update({"run": waiting.to_state().to_string()})
    fleet.settle()

    async def resume():
        agent = Agent(name="travel", model=ScriptedModel([says("Paid.")]), tools=[pay])
        state = await RunState.from_string(agent, there.flow.get()["run"])
        state.approve(state.get_interruptions()[0])
        await Runner.run(agent, state, session=there, run_config=QUIET)
        return await there.get_items()

    kinds = [item.get("type") for item in asyncio.run(resume())]
    assert (paid, kinds) == ([120], [None, "function_call", "function_call_output", "message"])


def test_turns_taken_apart_are_both_kept_and_unbroken(fleet):
    sessions = {name: FlowStateSession("trip", fleet[name]) for name in "ab"}
    fleet.partition(["a"], ["b", "cloud"])
    for name, session in sessions.items():
        run(session, name, [function_call("book", {"city": name}, call_id=name)], says(name))
    fleet.heal()
    fleet.settle()
    here, there = (asyncio.run(session.get_items()) for session in sessions.values())
    assert here == there
    assert {here[0]["content"], here[4]["content"]} == {"a", "b"}
    assert [here[at]["call_id"] for at in (1, 2, 5, 6)] == [here[at]["content"] for at in (0, 0, 4, 4)]


def test_a_budget_bounds_the_input_and_keeps_reasoning_with_its_calls(replica):
    session = FlowStateSession("trip", replica, budget=300)
    run(session, "Book Rome.", [function_call("book", {"city": "Rome"}, call_id="c0")], says("Done."))
    for day in range(15):
        run(session, "And then?", says(f"On day {day} " + "you walk about the old town and " * 20))
    newest = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"},
        *({"type": "function_call", "id": f"fc_{c}", "call_id": c, "name": "book", "arguments": "{}"} for c in "xy"),
        *({"type": "function_call_output", "call_id": c, "output": "full"} for c in "xy"),
    ]
    asyncio.run(session.add_items(newest))
    _, model = run(session, "Which hotel?", says("H-17."))
    sent = json.dumps(model.last_call.input)
    assert "H-17" in sent
    assert len(sent) < 2500 < len(json.dumps(session.memory.messages())) / 4
    assert model.last_call.input[-6:-1] == newest


@pytest.mark.parametrize("lines", [1, 500])
def test_a_shells_output_is_a_tools_and_still_answers_its_call_when_cut(replica, lines):
    session = FlowStateSession("trip", replica, budget=300)
    shell = ShellTool(executor=lambda request: "booked H-17\n" * lines)
    call = {"type": "shell_call", "id": "sh_1", "call_id": "c", "status": "completed", "action": {"commands": ["book"]}}
    run(session, "Book Rome.", [call], says("Done."), tools=[shell])
    (output,) = (step for step in session.memory.steps() if "H-17" in step.text)
    assert (output.role, output.origin) == ("tool", "tool")
    asyncio.run(session.pop_item())
    *_, asked, answered = asyncio.run(session.get_items())
    assert (asked["type"], answered["type"], answered["call_id"]) == (
        "shell_call",
        "shell_call_output",
        asked["call_id"],
    )
    assert "book" in json.dumps(asked) and "H-17" in json.dumps(answered)


def test_a_picture_counts_as_a_picture_and_not_as_its_base64(replica):
    picture = "iVBORw0K" * 20_000
    screenshot = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{picture}"}
    items = [
        {"role": "user", "content": "Show me."},
        {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "c", "output": screenshot},
        {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": picture},
    ]
    session = FlowStateSession("trip", replica, budget=5000)
    asyncio.run(session.add_items(items))
    assert asyncio.run(session.get_items()) == items
    assert "iVBORw0K" not in str(asyncio.run(FlowStateSession("trip", replica, budget=300).get_items()))


def test_it_continues_a_conversation_that_plain_messages_began(replica):
    memory = Memory(replica.flow("trip"))
    memory.add({"role": "user", "content": "Book Rome."})
    memory.grow("book Rome", "H-17")
    _, model = run(FlowStateSession("trip", replica), "Which hotel?", says("H-17."))
    _, call, output, _ = model.last_call.input
    assert (call["type"], call["call_id"], output["output"]) == ("function_call", output["call_id"], "H-17")


def test_the_model_repairs_a_bad_call_and_rewinds_in_the_middle_of_a_run(replica):
    session = FlowStateSession("trip", replica)
    tools = function_tools(Toolbox(session.flow))

    def setting(key, call_id):
        changes = [{"op": "set", "path": [key], "value": 1}]
        return [function_call("flowstate_update", {"changes": changes}, call_id=call_id)]

    bad = [function_call("flowstate_update", {"hotel": 1}, call_id="c0")]
    _, model = run(session, "Book.", bad, setting("hotel", "c1"), setting("flight", "c2"), says("Done."), tools=tools)
    error, hotel, _ = (json.loads(item["output"]) for item in model.last_call.input if "output" in item)
    assert "changes is missing" in error["error"]
    run(session, "No flight.", [function_call("flowstate_rewind", hotel, call_id="c3")], says("Undone."), tools=tools)
    assert set(session.flow.get()) == {"hotel", "memory"}
    items = asyncio.run(session.get_items())
    assert [item["content"] for item in items if item.get("role") == "user"] == ["Book.", "No flight."]
    calls, outputs = (
        [i["call_id"] for i in items if i.get("type") == f"function_call{end}"] for end in ("", "_output")
    )
    assert calls == outputs == ["c0", "c3"]


def test_bad_input_is_refused_and_nothing_is_written(replica):
    session = FlowStateSession("trip", replica)
    for bad in ("hello", {"role": "user", "content": object()}):
        with pytest.raises(InvalidValue, match="items must be"):
            asyncio.run(session.add_items([{"role": "user", "content": "fine"}, bad]))
    assert session.flow.history() == []
    with pytest.raises(InvalidValue, match="needs a Replica"):
        FlowStateSession("trip", "chat.db")
    with pytest.raises(UsageError, match="budget"):
        FlowStateSession("trip", replica, budget=0)
