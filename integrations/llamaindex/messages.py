"""LlamaIndex's messages as plain data. A stored message never names a local file.

A path would mean nothing on another device, or worse, would have that device send its own file to the model. So a
file is stored by its content, and a path in what is read is ignored.
"""

import weakref
from base64 import b64encode
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, CitableBlock, CitationBlock, TextBlock, ToolCallBlock
from llama_index.core.utils import resolve_binary
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from ...edge import InvalidValue, LimitExceeded, Redaction
from ...memory import ERASED, redact_message
from .._chat import Message, tool_call

MAX_FILE_BYTES = 64 << 20
_CONTENT_FIELDS = {"image": "image", "audio": "audio", "video": "video", "document": "data"}
_ROLES = {"model": "assistant", "chatbot": "assistant", "function": "tool"}
_BLOCK_STRUCTURE = ("block_type", "tool_call_id", "tool_name")

# A message has no field for an id that would not also be sent to the model, so the object itself is remembered.
_entry_ids: dict[int, str] = {}


def with_id(message: ChatMessage, entry_id: str) -> ChatMessage:
    _entry_ids[id(message)] = entry_id
    weakref.finalize(message, _entry_ids.pop, id(message), None)
    return message


def id_of(message: ChatMessage) -> str | None:
    """The id of its entry, if this very object came from a FlowStateChatStore."""
    return _entry_ids.get(id(message))


def outline(message: ChatMessage) -> dict[str, Any]:
    """What stands in for the message once it is erased: its role, and the ids that tie a call to its result."""
    chat = to_chat(message)
    calls = [
        {"block_type": "tool_call", "tool_call_id": call["id"], "tool_name": call["function"]["name"]}
        for call in chat.get("tool_calls", ())
    ]
    answers = {"tool_call_id": chat["tool_call_id"]} if "tool_call_id" in chat else {}
    blocks = [{"block_type": "text", "text": ERASED}, *calls]
    return {"role": message.role.value, "blocks": blocks, "additional_kwargs": answers}


def redact(policy: Redaction, data: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Leaves ids alone, and the bytes of attachments, which a detector could only damage."""
    blocks = []
    for block in data["blocks"]:
        kept = (*_BLOCK_STRUCTURE, _CONTENT_FIELDS.get(block["block_type"]))
        blocks.append({k: v if k in kept else policy.value(v, (*path, "blocks", k)) for k, v in block.items()})
    extras = redact_message(policy, data["additional_kwargs"], (*path, "additional_kwargs"))
    return {**data, "blocks": blocks, "additional_kwargs": extras}


def to_data(message: ChatMessage) -> dict[str, Any]:
    if not isinstance(message, ChatMessage):
        raise InvalidValue(f"expected a ChatMessage, not {type(message).__name__}")
    try:
        data = message.model_dump(exclude_none=True)
        for block in _attachments(data["blocks"]):
            field = _CONTENT_FIELDS[block["block_type"]]
            path = block.pop("path", None)
            if block.get(field):  # an open file gives raw bytes, and not base64
                block[field] = resolve_binary(block[field], as_base64=True).read()
            elif path:
                if Path(path).stat().st_size > MAX_FILE_BYTES:
                    raise LimitExceeded(f"{path} is over {MAX_FILE_BYTES >> 20} MB; attach it by URL")
                block[field] = b64encode(Path(path).read_bytes())
        return dict(to_jsonable_python(data))
    except (PydanticSerializationError, UnicodeError, OSError) as error:
        raise InvalidValue(f"the message cannot be stored: {error}") from None


def from_data(data: dict[str, Any]) -> ChatMessage:
    for block in _attachments(data.get("blocks")):
        block.pop("path", None)
        if str(block.get("url")).strip().lower().startswith("file:"):
            del block["url"]
    try:
        return ChatMessage.model_validate(data)
    except ValidationError:
        return ChatMessage.model_validate({**data, "blocks": [_readable(block) for block in data.get("blocks", ())]})


def _readable(block: dict[str, Any]) -> dict[str, Any]:
    """The block, or else its name. A redacted URL is no URL, and must not make the whole chat unreadable."""
    try:
        ChatMessage.model_validate({"blocks": [block]})
    except ValidationError:
        return {"block_type": "text", "text": f"[{block.get('block_type')}]"}
    return block


def _attachments(blocks: object) -> Iterator[dict[str, Any]]:
    for block in blocks if isinstance(blocks, list) else [blocks]:
        if isinstance(block, dict):
            if block.get("block_type") in _CONTENT_FIELDS:
                yield block
            yield from _attachments(block.get("content") or block.get("cited_content"))


def to_chat(message: ChatMessage) -> Message:
    """The message's words and tool calls, in the form that the memory takes."""
    words = _words(message.blocks)
    chat: Message = {"role": _ROLES.get(message.role.value, message.role.value), "content": "\n".join(words)}
    if isinstance(call_id := message.additional_kwargs.get("tool_call_id"), str):
        chat["tool_call_id"] = call_id
    calls = [
        tool_call(block.tool_call_id, block.tool_name, block.tool_kwargs)
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ] or list(_legacy_calls(message))
    return chat | ({"tool_calls": calls} if calls else {})


def _words(blocks: Iterable[Any]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, TextBlock):
            yield block.text
        elif isinstance(block, CitableBlock | CitationBlock):
            yield from _words(block.nested_blocks)
        elif block.block_type in _CONTENT_FIELDS:
            yield f"[{block.block_type}]"


def _legacy_calls(message: ChatMessage) -> Iterator[Message]:
    """Some of LlamaIndex's model adapters still put their calls among the additional arguments."""
    for call in message.additional_kwargs.get("tool_calls") or ():
        match call.model_dump() if hasattr(call, "model_dump") else call:
            case {"id": call_id, "function": {"name": str(name), "arguments": arguments}}:
                yield tool_call(call_id, name, arguments)
            case {"tool_id": call_id, "tool_name": str(name), "tool_kwargs": arguments}:
                yield tool_call(call_id, name, arguments)
