"""LangChain's messages as the memory's, and back. Only LangChain's own message classes are ever constructed."""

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
    stored: Message = {"role": role, "content": text_of(message.content)}
    if isinstance(message, ToolMessage):
        stored["tool_call_id"] = message.tool_call_id
    if isinstance(message, AIMessage):
        calls = [tool_call(call["id"], call["name"], call["args"]) for call in message.tool_calls]
        calls += [tool_call(call["id"], call["name"] or "", call["args"] or "") for call in message.invalid_tool_calls]
        stored |= {"tool_calls": calls} if calls else {}
    # The model never sees an artifact, and it can be any object.
    fields = {name: value for name, value in message if value and name in _CLASSES[role].model_fields}
    for name in ("type", "artifact", *(["content"] if message.content == stored["content"] else [])):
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


def from_stored(stored: Message) -> BaseMessage:
    kind = _CLASSES.get(stored["role"], HumanMessage)
    fields: dict[str, Any] = {"content": stored.get("content") or ""}
    if kind is ToolMessage:
        fields["tool_call_id"] = stored.get("tool_call_id") or ""
    if isinstance(original := stored.get(_ORIGINAL), dict):
        try:
            return kind.model_validate(fields | original)
        except (ValidationError, TypeError):
            pass  # written by another release of LangChain; the plain form still holds what was said
    if kind is AIMessage:
        fields["tool_calls"] = [
            {"id": call.get("id"), "name": call["function"]["name"], "args": _arguments(call["function"])}
            for call in stored.get("tool_calls") or ()
        ]
    return kind(**fields)


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("arguments") or {}
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        parsed = given
    return parsed if isinstance(parsed, dict) else {"input": given}
