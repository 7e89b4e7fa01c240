"""A scripted LlamaIndex agent."""

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import Memory

from flowstate.integrations.llamaindex import FlowStateChatStore


def book(city: str) -> str:
    """Book a hotel."""
    return f"booked H-17 in {city}"


def booking():
    call = ToolCallBlock(tool_call_id="c1", tool_name="book", tool_kwargs={"city": "Rome"})
    return ChatMessage(role="assistant", blocks=[call])


def run(memory, asked, *script):
    """Runs one turn, and returns what the model was last shown."""
    script, seen = list(script), []

    def answer(messages, **options):
        seen[:] = messages
        step = script.pop(0)
        return ChatMessage(role="assistant", content=step) if isinstance(step, str) else step

    async def turn():
        llm = MockFunctionCallingLLM(response_generator=answer, is_chat_model=True)
        await FunctionAgent(llm=llm, tools=[book], streaming=False).run(asked, memory=memory)

    asyncio.run(turn())
    assert not script
    return seen


def memory_on(replica, **options):
    return Memory.from_defaults("trip", chat_store=FlowStateChatStore(replica), tokenizer_fn=str.split, **options)


def texts(messages):
    return [message.content for message in messages]
