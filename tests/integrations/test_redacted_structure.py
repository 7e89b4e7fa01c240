"""Redaction takes out what was said, and leaves the ids and tools' names in every framework's form of a message."""

import asyncio

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from llama_index.core.base.llms.types import ChatMessage

from flowstate.edge import Redaction, Replica
from flowstate.integrations.langchain.messages import from_stored, to_stored
from flowstate.integrations.llamaindex import FlowStateChatStore
from flowstate.integrations.openai import FlowStateSession
from flowstate.memory import Memory

CALL = "call_123456x"


@pytest.fixture
def replica():
    with Replica(":memory:", redact=Redaction(["**.name", "**.type"], custom={"pin": r"\d{6}"})) as replica:
        yield replica


def test_an_openai_session_keeps_its_items_structure(replica):
    def items(name, pin):
        arguments = f'{{"name": "{name}"}}'
        return [
            {"role": "user", "name": name, "content": [{"type": "input_text", "text": f"It is {pin}."}]},
            {"type": "reasoning", "id": "rs_123456", "summary": [], "encrypted_content": "gAAA123456"},
            {"type": "mcp_call", "id": "mcp_123456", "name": "find", "arguments": arguments},
            {"type": "function_call", "call_id": CALL, "name": "lookup", "arguments": arguments},
            {"type": "function_call_output", "call_id": CALL, "output": f"Yes, {pin}."},
        ]

    session = FlowStateSession("s", replica)
    asyncio.run(session.add_items(items("Ada", "654321")))
    assert asyncio.run(session.get_items()) == items("[redacted]", "[pin]")
    assert "Ada" not in str(session.memory.messages())


def test_langchain_messages_keep_their_structure(replica):
    def messages(name):
        function = {"name": "lookup", "arguments": f'{{"name": "{name}"}}'}
        return [
            HumanMessage("Hello.", name=name),
            AIMessage(
                [{"type": "tool_use", "id": CALL, "name": "lookup", "input": {"name": name}}],
                tool_calls=[{"id": CALL, "name": "lookup", "args": {"name": name}}],
                additional_kwargs={"tool_calls": [{"id": CALL, "type": "function", "function": function}]},
            ),
            ToolMessage([{"type": name, "name": name}], tool_call_id=CALL, name="lookup"),
        ]

    memory = Memory(replica.flow("s"))
    memory.extend(map(to_stored, messages("Ada")))
    assert list(map(from_stored, memory.messages())) == messages("[redacted]")


@pytest.mark.parametrize("paths", [[], ["**.url", "**.base64"]])
def test_only_a_path_touches_an_attachments_bytes(paths):
    def content(prefix, data, pin):
        return [
            {"type": "image", "base64": data, "mime_type": "image/png"},
            {"type": "image_url", "image_url": {"url": prefix + data}},
            {"type": "file", "source_type": "text", "data": pin},
        ]

    given = "data:image/png;base64,", "iVBO123456Rw" * 40
    with Replica(":memory:", redact=Redaction(paths, custom={"pin": r"\d{6}"})) as replica:
        stored = Memory(replica.flow("s")).as_stored(to_stored(HumanMessage(content(*given, "654321"))))
    assert from_stored(stored).content == content(*(("", "[redacted]") if paths else given), "[pin]")


def test_llamaindex_messages_keep_their_structure(replica):
    def messages(name):
        calls = [{"tool_id": CALL, "tool_name": "lookup", "tool_kwargs": {"name": name}}]
        return [
            ChatMessage(role="assistant", content="", additional_kwargs={"tool_calls": calls}),
            ChatMessage(role="tool", content="Yes.", additional_kwargs={"tool_call_id": CALL, "name": "lookup"}),
        ]

    store = FlowStateChatStore(replica)
    asyncio.run(store.add_messages("s", messages("Ada")))
    assert asyncio.run(store.get_messages("s")) == messages("[redacted]")
