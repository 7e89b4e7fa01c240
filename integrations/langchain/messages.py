"""LangChain's messages as the memory's, and back. Only LangChain's own message classes are ever constructed.

A message is kept as a chat message with its own content, and with LangChain's other fields under `langchain`.
"""

import copy
import json
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from ...memory import Memory
from .._chat import Message, text_of, tool_call

_ORIGINAL = "langchain"
_CLASSES: dict[str, type[BaseMessage]] = {
    "user": HumanMessage,
    "assistant": AIMessage,
    "system": SystemMessage,
    "developer": SystemMessage,
    "tool": ToolMessage,
}


def to_stored(message: BaseMessage) -> Message:
    role = next((role for role, kind in _CLASSES.items() if isinstance(message, kind)), "user")
    if isinstance(message, ChatMessage) and message.role in ("assistant", "system", "developer"):
        role = message.role
    elif isinstance(message, FunctionMessage) or getattr(message, "role", None) in ("tool", "function"):
        return {"role": "function", "content": text_of(message.content), _ORIGINAL: {"id": message.id}}
    stored: Message = {"role": role, "content": as_data(message.content)}
    if isinstance(message, ToolMessage):
        stored["tool_call_id"] = message.tool_call_id
    if isinstance(message, AIMessage):
        calls = [tool_call(call["id"], call["name"], call["args"]) for call in message.tool_calls]
        calls += [tool_call(call["id"], call["name"] or "", call["args"] or "") for call in message.invalid_tool_calls]
        stored |= {"tool_calls": calls} if calls else {}
        if isinstance(reasoning := message.additional_kwargs.get("reasoning_content"), str):  # so that it is counted
            stored["reasoning_content"] = reasoning
    # The model never sees an artifact, and it can be any object.
    fields = {name: value for name, value in message if value and name in _CLASSES[role].model_fields}
    for name in ("type", "artifact", "content"):
        fields.pop(name, None)
    return stored | {_ORIGINAL: as_data(fields)}


def as_data(value: Any) -> Any:
    """JSON data, but for bytes: some providers take attachments and reasoning so, and a flow can hold them."""
    if isinstance(value, dict):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    return value if type(value) is bytes else to_jsonable_python(value, bytes_mode="base64", fallback=repr)


def stored_id(stored: Message) -> str | None:
    original = stored.get(_ORIGINAL)
    return found if isinstance(original, dict) and isinstance(found := original.get("id"), str) else None


def bounded_messages(memory: Memory, budget: int) -> list[BaseMessage]:
    """The memory's context. What it shows of a message's content and calls counts, and the other fields come back."""
    context, messages, compacted = memory.context(budget, format="chat"), [], False
    for shown, step in zip(context.messages, context.steps, strict=True):
        stored = step.message if step and step.message else {}
        original = stored.get(_ORIGINAL)
        fields = copy.deepcopy(original) if isinstance(original, dict) and shown["role"] == stored["role"] else {}
        if any(shown.get(name) != stored.get(name) for name in ("tool_calls", "tool_call_id")):
            fields = {name: fields[name] for name in ("id", "name", "status") if name in fields}
        # Release 0.1 kept blocks here, where the memory does not see that their signed thinking has gone stale.
        if shown.get("content") != stored.get("content"):
            fields.pop("content", None)
            compacted = True
        elif compacted and isinstance(fields.get("content"), list):
            fields["content"] = [block for block in fields["content"] if not _is_signed(block)]
        messages.append(from_stored({**shown, _ORIGINAL: fields} if fields else shown))
    return messages


def _is_signed(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") in ("thinking", "redacted_thinking")


def from_stored(stored: Message) -> BaseMessage:
    kind = _CLASSES.get(stored["role"], HumanMessage)
    fields: dict[str, Any] = {"content": stored.get("content") or ""}
    if kind is ToolMessage:
        fields["tool_call_id"] = stored.get("tool_call_id") or ""
    if kind is AIMessage:
        fields["tool_calls"] = [_tool_call(call) for call in stored.get("tool_calls") or ()]
    if isinstance(original := stored.get(_ORIGINAL), dict):
        try:  # calls with broken arguments are among the plain ones, and LangChain lists them apart
            return kind.model_validate(
                fields | ({"tool_calls": []} if "invalid_tool_calls" in original else {}) | original
            )
        except (ValidationError, TypeError):
            pass  # written by another release of LangChain; the plain form still holds what was said
    return kind(**fields)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    tool = call.get("function") or call["custom"]
    return {"id": call.get("id"), "name": tool["name"], "args": _arguments(tool)}


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("arguments") or function.get("input") or {}
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        parsed = given
    return parsed if isinstance(parsed, dict) else {"input": given}
