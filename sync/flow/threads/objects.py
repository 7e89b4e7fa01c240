"""LangGraph's packed objects as plain data: a message is a dict with a role, and any other object names its class."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import msgpack

CLASS = "__class__"
MAX_DEPTH = 64
NONSENSE = ValueError, TypeError, LookupError, AttributeError, RecursionError

_NAMED = (0, 1, 2, 3, 4, 5, 32)  # the extension types that hold (module, class, content)
_ARRAY, _SNAPSHOT, _BIG_INT, _SCALAR = 6, 7, 33, 34
_ROLES = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "tool",
    "remove": "remove",
}
_CHAT_ROLES = ("user", "assistant", "developer", *_ROLES)
_PLAIN = ("builtins.tuple", "datetime.datetime", "decimal.Decimal", "uuid.UUID")


def unpack(data: bytes, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    return msgpack.unpackb(
        data,
        strict_map_key=False,
        unicode_errors="surrogatepass",
        ext_hook=lambda code, packed: _object(code, unpack(packed, depth + 1)),
        object_pairs_hook=lambda pairs: {key if type(key) in (str, int) else repr(key): item for key, item in pairs},
    )


def _object(code: int, content: Any) -> Any:
    if code == _SNAPSHOT:
        return content
    if code == _BIG_INT:
        return int(content[0])
    if code in (_ARRAY, _SCALAR):
        dtype, shape, order, data = content
        if type(dtype) is not str:  # records
            return {CLASS: "numpy.ndarray", "dtype": dtype, "shape": shape, "data": data}
        import numpy  # only here, so that `flowstate show` starts without it

        array = numpy.frombuffer(data, dtype).reshape(shape, order=order)
        return array if code == _ARRAY and array.dtype.kind in "biufc" else _as_lists(array)
    if code not in _NAMED:
        return {CLASS: f"extension {code}", "value": content}
    module, name, fields, *_ = content
    if f"{module}.{name}" in _PLAIN:
        return fields
    if type(fields) is not dict:
        return {CLASS: f"{module}.{name}", "value": fields}
    if (module, name) == ("langgraph.types", "Interrupt"):
        return {key: value for key, value in fields.items() if key == "value" or value is not None}
    if {"type", "content", "additional_kwargs"} <= fields.keys():  # an application may subclass the messages
        return _message(fields)
    return {CLASS: f"{module}.{name}", **fields}


def _as_lists(array: Any) -> Any:
    """Dates, texts and complex numbers become text, which any reader can show."""
    return (array if array.dtype.kind in "biuf" else array.astype(str)).tolist()


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    kind = str(fields.pop("type")).removesuffix("MessageChunk").lower()
    said = {"role": _ROLES.get(kind, kind), "content": fields.pop("content")}
    return said | {key: value for key, value in fields.items() if not _is_empty(value)}


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (dict, list) and not value)


def is_message(value: Any) -> bool:
    return type(value) is dict and type(value.get("role")) is str and "content" in value


def as_messages(value: Any) -> list[dict[str, Any]] | None:
    """The messages that a channel or a write holds, in any form that LangGraph takes. None for other things."""
    items = value if type(value) is list and not _is_pair(value) else [value]
    messages = [
        {"role": _ROLES.get(item[0], item[0]), "content": item[1]} if _is_pair(item) else item for item in items
    ]
    return messages if all(map(is_message, messages)) else None


def _is_pair(value: Any) -> bool:
    return type(value) is list and list(map(type, value)) == [str, str] and value[0] in _CHAT_ROLES


def speaker(message: dict[str, Any]) -> str:
    """The role, with the name of the agent or tool if it has one."""
    name, status = message.get("name"), message.get("status")
    failed = " (error)" if type(status) is str and status == "error" else ""
    return f"{message['role']} {name}{failed}" if type(name) is str else f"{message['role']}{failed}"


def text_of(message: dict[str, Any]) -> str:
    """A block that is not text is written out, unless it repeats a tool call."""
    content = message["content"]
    blocks = content if type(content) is list else [] if content is None else [content]
    texts = []
    for block in blocks:
        kind = block.get("type") if type(block) is dict else None
        if type(kind) is str and kind == "text" and type(block.get("text")) is str:
            texts.append(block["text"])
        elif not (type(kind) is str and kind in ("tool_use", "tool_call") and calls_of(message)):
            texts.append(block if type(block) is str else as_json(block))
    return "\n".join(texts)


def calls_of(message: dict[str, Any]) -> list[tuple[str, str]]:
    """Each tool call's name and arguments."""
    calls = []
    for key in ("tool_calls", "invalid_tool_calls"):
        for made in message[key] if type(message.get(key)) is list else ():
            with suppress(*NONSENSE):
                stated = made.get("function", made)
                arguments = stated.get("args", stated.get("arguments"))
                calls.append((str(stated["name"]), arguments if type(arguments) is str else as_json(arguments)))
    return calls


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)
