"""LlamaIndex's `chat_store.json`, which holds a run under each key, and lists of its messages."""

from dataclasses import replace
from typing import Any

from . import chat
from .conversation import Conversation, Transcript, call
from .records import Record


def recognises(record: Record) -> bool:
    return _store(record) is not None or record.has("role", "blocks") or record.has("role", "additional_kwargs")


def read(records: list[Record]) -> list[Transcript]:
    if _store(records[0]) is None:
        return [_run(records)]
    runs = []
    for record in records:
        if (store := _store(record)) is None:
            raise record.expected("a LlamaIndex chat store")
        runs += [replace(_run(store.children(key, f"{key[:40]!r}, message")), name=key) for key in store.value]
    return runs


def _store(record: Record) -> Record | None:
    holder = record.child("chat_store") if isinstance(record.get("chat_store"), dict) else record  # a memory buffer
    return holder.child("store") if isinstance(holder.get("store"), dict) else None


def _run(messages: list[Record]) -> Transcript:
    conversation = Conversation()
    for message in messages:
        if not message.has("role"):
            raise message.expected("a LlamaIndex message with a role")
        plain = {**message.child("additional_kwargs").value, **message.without("blocks", "additional_kwargs")}
        if "tool_calls" in plain:  # in the shape of the provider that made them
            plain["tool_calls"] = [_call(made) for made in Record(message.where, plain).children("tool_calls", "call")]
        blocks = message.children("blocks", "block")
        if thoughts := [block.text("content") for block in blocks if block.get("block_type") == "thinking"]:
            plain["reasoning_content"] = "\n".join(thoughts)
        content = [_block(block) for block in blocks if block.get("block_type") not in ("thinking", "cache")]
        chat.add_message(conversation, Record(message.where, {**plain, "content": content or message.get("content")}))
    return conversation.transcript()


def _call(made: Record) -> Any:
    return made.value if made.has("function") else call(made.get("id"), made.get("name"), made.first("input", "args"))


def _block(block: Record) -> dict[str, Any]:
    if (kind := block.text("block_type")) == "tool_call":
        names = {"id": "tool_call_id", "name": "tool_name", "input": "tool_kwargs"}
        return {"type": kind, **{ours: block.get(theirs) for ours, theirs in names.items()}}
    return {**block.without("block_type"), "type": kind}
