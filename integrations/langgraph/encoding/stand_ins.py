"""What an erased part reads as.

A part's reference ends in its outline: the kind of message that it is and the ids that tie it to others, but nothing
that was said. So an erased message keeps its place, a tool call its result, and `RemoveMessage` its target.
"""

from typing import Any

import msgpack
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph._internal._typing import MISSING
from langgraph.types import Send

from ....memory import ERASED

# No tool has this name, so a call that had not run yet is refused instead of being made with other arguments.
_NO_TOOL = "erased"
_CLASSES = (HumanMessage, AIMessage, SystemMessage, ToolMessage, AIMessageChunk)  # a reducer adds to a chunk
_ROLES = ("user", "assistant", "system", "tool", "developer", "human", "ai")
_TEXT, _MESSAGE, _CHAT, _CALL, _SEND = range(5)


def is_tool_call(value: Any) -> bool:
    return type(value) is dict and type(value.get("type")) is str and value["type"] == "tool_call"


def is_chat_message(value: Any) -> bool:
    return type(value) is dict and type(value.get("role")) is str and value["role"] in _ROLES


def _id(found: Any) -> str | None:
    return found if isinstance(found, str) else None


def _ids(calls: Any) -> list[str | None]:
    return [_id(call.get("id")) for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def outline(value: Any) -> bytes:
    row: tuple[Any, ...]
    if type(value) is str:
        row = (_TEXT,)
    elif isinstance(value, BaseMessage) and not isinstance(value, RemoveMessage):
        kind = max((number for number, cls in enumerate(_CLASSES) if isinstance(value, cls)), default=0)
        calls = _ids(value.tool_calls) + _ids(value.invalid_tool_calls) if isinstance(value, AIMessage) else []
        row = _MESSAGE, kind, _id(value.id), value.tool_call_id if isinstance(value, ToolMessage) else None, calls
    elif is_chat_message(value):
        row = _CHAT, value["role"], _id(value.get("id")), _id(value.get("tool_call_id")), _ids(value.get("tool_calls"))
    elif is_tool_call(value):
        row = _CALL, _id(value.get("id"))
    elif type(value) is Send:
        row = (_SEND,)
    else:
        return b""
    return bytes(msgpack.packb(row, unicode_errors="surrogatepass"))


def stand_in(packed: bytes) -> Any:
    """MISSING for a part that is left out."""
    if not packed:
        return MISSING
    kind, *fields = msgpack.unpackb(packed, unicode_errors="surrogatepass")
    if kind == _TEXT:
        return ERASED
    if kind == _SEND:
        return None  # LangGraph skips it. Left out, it would renumber the other tasks, and they would run again
    if kind == _CALL:
        return _call(*fields)
    role, message_id, answers, calls = fields
    if kind == _CHAT:
        listed = [{"id": call, "type": "function", "function": {"name": _NO_TOOL, "arguments": "{}"}} for call in calls]
        more = {"id": message_id, "tool_call_id": answers, "tool_calls": listed}
        return {"role": role, "content": ERASED} | {name: value for name, value in more.items() if value}
    if role not in range(len(_CLASSES)):
        raise ValueError("unknown kind of message")
    cls: Any = _CLASSES[role]
    if cls is ToolMessage:
        return ToolMessage(ERASED, id=message_id, tool_call_id=answers)
    if cls in (AIMessage, AIMessageChunk):
        return cls(ERASED, id=message_id, tool_calls=list(map(_call, calls)))
    return cls(ERASED, id=message_id)


def _call(call_id: str | None) -> dict[str, Any]:
    return {"name": _NO_TOOL, "args": {}, "id": call_id, "type": "tool_call"}
