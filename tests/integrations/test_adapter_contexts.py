"""Through each adapter and at every budget, a context is one that the provider accepts, with the request in it."""

import asyncio
import json
import random

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, convert_to_openai_messages
from langchain_core.tools import tool
from langchain_script import Scripted
from llama_index.core.llms import ChatMessage
from providers import check_chat, check_responses

from flowstate.integrations.langchain import FlowStateMemory, FlowStateMiddleware
from flowstate.integrations.llamaindex import FlowStateMemoryBlock
from flowstate.integrations.openai import FlowStateSession
from flowstate.memory import BudgetTooSmall, Memory
from flowstate.memory.messages.words import estimate_tokens

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainDeprecationWarning")
POLICY = " ".join(f"Rule {number}: never refund twice." for number in range(20))
PICTURE = {"type": "image_url", "image_url": {"url": "https://example.org/room.png"}}


def output(rng):
    return "row of results " * rng.choice([1, 30, 900])


def responses_turn(rng, n):
    """The batches in which one turn is added. Reasoning comes in one of its own."""
    call, answer = rng.choice(
        [
            (
                {"type": "function_call", "name": "book", "namespace": "hotels", "arguments": "{}"},
                {"type": "function_call_output", "output": output(rng)},
            ),
            (
                {"type": "custom_tool_call", "name": "sql", "input": "select 1"},
                {"type": "custom_tool_call_output", "output": output(rng)},
            ),
            ({"type": "program", "code": "book()"}, {"type": "program_output", "result": output(rng)}),
            ({"type": "tool_search_call", "arguments": {"q": "x"}}, {"type": "tool_search_output", "tools": []}),
        ]
    )
    said = {
        "type": "message",
        "id": f"msg_{n}",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "OK"}],
    }
    return [
        [{"role": "user", "content": f"Request {n}."}],
        [{"type": "reasoning", "id": f"rs_{n}a", "summary": [], "encrypted_content": "gAAA"}],
        [{**call, "id": f"fc_{n}", "call_id": f"c{n}"}],
        [{**answer, "call_id": f"c{n}"}],
        [{"type": "reasoning", "id": f"rs_{n}b", "summary": [], "encrypted_content": "gAAA"}],
        [said],
    ]


@pytest.mark.parametrize("budget", [400, 1000, 4000])
def test_an_openai_sessions_context_is_accepted_and_invents_nothing(replica, budget):
    async def main():
        rng, session = random.Random(budget), FlowStateSession("trip", replica, budget=budget)
        system, compaction = {"role": "developer", "content": POLICY}, {"type": "compaction", "encrypted_content": "gA"}
        await session.add_items(added := [system, compaction])
        for number in range(14):
            for batch in responses_turn(rng, number):
                await session.add_items(batch)
                added += batch
            items = await session.get_items()
            check_responses(items, added)
            assert system in items and compaction in items and added[-6] in items
            calls = [item for item in items if "call_id" in item and "output" not in item["type"]]
            assert all(item in added for item in calls)
        pending = {"type": "function_call", "call_id": "p", "name": "wait", "arguments": "{}", "async": True}
        await session.add_items([{"role": "user", "content": "Start it."}, pending])
        assert (await session.get_items())[-1] == pending

    asyncio.run(main())


def test_a_session_pops_one_item_of_a_message_that_is_several(replica):
    session = FlowStateSession("trip", replica)
    calls = [{"id": name, "type": "function", "function": {"name": "book", "arguments": "{}"}} for name in "ab"]
    session.memory.add({"role": "assistant", "content": "Booking.", "tool_calls": calls})
    *rest, last = asyncio.run(session.get_items())
    assert asyncio.run(session.pop_item()) == last and asyncio.run(session.get_items()) == rest and len(rest) == 2


def signature(messages):
    return json.dumps([(message.type, message.content) for message in messages])


class Thinking(Scripted):
    """Signs its thinking with the messages that it was given, and checks earlier signatures, as Anthropic does."""

    def _generate(self, messages, *arguments, **options):
        for at, message in enumerate(messages):
            for block in message.content if isinstance(message.content, list) else ():
                assert block["type"] != "thinking" or block["signature"] == str(hash(signature(messages[:at])))
        for message in reversed(messages):
            if message.type == "human":
                break
            assert message.type != "ai" or not message.tool_calls or message.content[0]["type"] == "thinking"
        result = super()._generate(messages, *arguments, **options)
        thought = {"type": "thinking", "thinking": "Hm.", "signature": str(hash(signature(messages)))}
        result.generations[0].message.content = [thought, {"type": "text", "text": "Right."}]
        return result


@pytest.mark.parametrize("budget", [400, 1000, 4000])
def test_a_langchain_agents_context_is_accepted_and_keeps_what_is_whole_exactly(replica, budget):
    rng, extras = random.Random(budget), {"reasoning_content": "Because.", "thought_signature": "c2ln"}

    @tool
    def search(day: int) -> str:
        """Search."""
        return output(rng)

    def asking(number):
        calls = [{"id": f"c{at}", "name": "search", "args": {"day": at}} for at in range(rng.choice([1, 1, 5]))]
        return AIMessage("", id=f"m{number}", tool_calls=calls, additional_kwargs=extras)

    model = Thinking(script=[reply for n in range(6) for reply in (asking(2 * n), asking(2 * n + 1), "Done.")])
    agent = create_agent(model, [search], middleware=[FlowStateMiddleware(replica.flow("trip"), budget=budget)])
    for number in range(6):
        agent.invoke({"messages": [SystemMessage(POLICY), HumanMessage(f"Request {number}.")]})
        for seen in model.seen[-3:]:
            check_chat(convert_to_openai_messages(seen))
            assert seen[0].content == POLICY and f"Request {number}." in [message.content for message in seen]
            assert all(m.additional_kwargs == extras for m in seen if m.type == "ai" and m.tool_calls)
            assert sum(estimate_tokens(message.text) for message in seen) <= budget
    assert any("thinking" in str(message.content) for seen in model.seen for message in seen)


def test_a_langchain_prompt_that_does_not_fit_is_refused(replica):
    agent = create_agent(Scripted(script=["Hi."]), middleware=[FlowStateMiddleware(replica.flow("trip"), budget=60)])
    with pytest.raises(BudgetTooSmall):
        agent.invoke({"messages": [SystemMessage(POLICY), HumanMessage("Hello.")]})


def test_pictures_count_in_langchain(replica):
    memory = FlowStateMemory(flow=replica.flow("trip"), budget=5000, return_messages=True)
    for number in range(30):
        memory.save_context({"input": [{"type": "text", "text": f"Room {number}?"}, PICTURE]}, {"output": "No."})
    history = memory.load_memory_variables({})["history"]
    assert 1 <= sum(PICTURE in message.content for message in history if isinstance(message.content, list)) <= 6


def test_a_llamaindex_block_fits_or_steps_aside(replica):
    async def main():
        rng, block = random.Random(1), FlowStateMemoryBlock(flow=replica.flow("trip"), budget=400)
        await block.aput([ChatMessage(POLICY, role="system")])
        for number in range(10):
            await block.aput([ChatMessage(f"Request {number}."), ChatMessage(output(rng), role="assistant")])
            (account,) = await block.aget([ChatMessage("Which results?")])
            assert estimate_tokens(account.content) <= 400
            assert POLICY in account.content and f"Request {number}." in account.content
        had = estimate_tokens(account.content)
        for cut in range(10, had, 25):
            for shorter in await block.atruncate([account], cut) or ():
                assert estimate_tokens(shorter.content) <= had - cut and POLICY in shorter.content

    asyncio.run(main())
    assert len(Memory(replica.flow("trip")).messages()) == 21
