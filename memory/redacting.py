"""Applies a replica's redaction to what people and tools said, and never to the ids that hold a conversation together.

It happens before a step is made, so that no summariser or embedder sees the original, and no excerpt cuts it in two.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..edge import Redaction, Replica
from .messages import responses
from .messages.attachments import ATTACHMENTS
from .messages.parts import MAX_DEPTH, TEXTS, THINKING

Path = tuple[Any, ...]

_STRUCTURE = ("role", "type", "id", "tool_call_id")
_SEALED = ("signature", "encrypted_content", "encrypted_index")  # only the provider can read or check these
_CALL_STRUCTURE = (*_STRUCTURE, "name", "call_id", "tool_use_id", "tool_id", "tool_name", "extra_content")
_CALLS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks", "function_call")
# Only parts of known types: a tool's content may be a list of its own records, with a `type` and an `id` of theirs.
_CALL_PARTS = ("tool_use", "server_tool_use", "tool_result", "web_search_tool_result", "tool_call", "function_call")
_PARTS = (*TEXTS, *THINKING, *ATTACHMENTS, "web_search_result", "compaction")
_BASE64 = re.compile(r"(?:data:[\w.+/-]{1,128};base64,)?[A-Za-z0-9+/]{256,}+={0,2}")  # longer than a number or a key


def redact_call(policy: Redaction, call: Any, path: Path) -> Any:
    """A tool call as it would be stored at `path`, with its id and its name left alone."""
    if not isinstance(call, Mapping):
        return policy.value(call, path)
    redacted = {}
    for name, value in call.items():
        redact = redact_call if name in ("function", "custom") else Redaction.value
        redacted[name] = value if name in _CALL_STRUCTURE else redact(policy, value, (*path, name))
    return redacted


def redact_message(policy: Redaction, message: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A message as it would be stored at `path`, with its role, its ids and its tools' names left alone."""
    if responses.is_item(message):
        return _redact_item(policy, message, path)
    is_result = message.get("role") in ("tool", "function") or message.get("tool_call_id")
    kept = (*_STRUCTURE, "name") if is_result else _STRUCTURE  # any other message's name is a person's
    redacted = {}
    for name, value in message.items():
        if name in kept or (name not in _CALLS and not value):
            pass
        elif name in _CALLS:
            value = _redact_calls(policy, value, (*path, name))
        elif name == "langchain" and isinstance(value, Mapping):  # the same message in that framework's form
            value = redact_message(policy, value, path)
        elif name == "openai_agents" and isinstance(value, list):  # and as that one's items
            value = [(redact_message if isinstance(i, Mapping) else Redaction.value)(policy, i, path) for i in value]
        elif name == "additional_kwargs":
            value = _redact_extras(policy, value, (*path, name))
        elif name in ("content", "thinking_blocks"):
            value = _redact_content(policy, value, (*path, name))
        else:
            value = policy.value(value, (*path, name))
        redacted[name] = value
    return redacted


def _redact_calls(policy: Redaction, calls: Any, path: Path) -> Any:
    if isinstance(calls, list | tuple):
        return [redact_call(policy, call, path) for call in calls]
    return calls and redact_call(policy, calls, path)


def _redact_extras(policy: Redaction, extras: Any, path: Path) -> Any:
    """LangChain keeps the provider's own form of each call there."""
    redacted = policy.value(extras, path)
    if not isinstance(redacted, dict):
        return redacted
    return redacted | {name: _redact_calls(policy, extras[name], (*path, name)) for name in _CALLS if name in extras}


def _redact_content(policy: Redaction, content: Any, path: Path) -> Any:
    return _with_structure(content, policy.value(content, path), 0)


def _with_structure(part: Any, redacted: Any, depth: int) -> Any:
    if type(redacted) in (list, tuple) and depth <= MAX_DEPTH:
        return type(redacted)(_with_structure(*both, depth + 1) for both in zip(part, redacted, strict=False))
    if not isinstance(redacted, dict):
        return redacted
    kind = part.get("type")
    kept: Path = _CALL_STRUCTURE if kind in _CALL_PARTS else ("type", "id", *_SEALED) if kind in _PARTS else ()
    if kind == "redacted_thinking":
        kept = (*kept, "data")
    elif kind in ATTACHMENTS:
        redacted = _with_base64(part, redacted)
    elif kind in _CALL_PARTS and "content" in redacted:
        redacted = redacted | {"content": _with_structure(part["content"], redacted["content"], depth + 1)}
    return redacted | {name: part[name] for name in kept if name in part}


def _with_base64(original: Any, redacted: Any) -> Any:
    """A detector can only damage an attachment's bytes. A path still takes them out whole."""
    if isinstance(redacted, dict) and isinstance(original, Mapping):
        return {name: _with_base64(original.get(name), value) for name, value in redacted.items()}
    is_encoded = isinstance(original, str) and _BASE64.fullmatch(original)
    return original if is_encoded and redacted != "[redacted]" else redacted


def _redact_item(policy: Redaction, item: Mapping[str, Any], path: Path) -> dict[str, Any]:
    kept = (*responses.STRUCTURE, *_SEALED)
    redacted = {
        name: value if name in kept else _redact_content(policy, value, (*path, name)) for name, value in item.items()
    }
    if item.get("type") == "image_generation_call" and "result" in item:
        redacted["result"] = _with_base64(item["result"], redacted["result"])
    return redacted


def as_stored(replica: Replica, key: str, message: dict[str, Any]) -> dict[str, Any]:
    """The message as the memory under `key` would keep it."""
    policy = replica.redaction
    return redact_message(policy, message, (key, "log", "says")) if policy else message
