"""Applies a replica's redaction to what people and tools said, and never to the ids that hold a conversation together.

It happens before a step is made, so that no summariser or embedder sees the original, and no excerpt cuts it in two.
"""

from collections.abc import Mapping
from typing import Any

from ..edge import Redaction, Replica

Path = tuple[Any, ...]

_STRUCTURE = ("role", "type", "id", "tool_call_id")
_CALLS = ("tool_calls", "invalid_tool_calls")


def redact_call(policy: Redaction, call: Any, path: Path) -> Any:
    """A tool call as it would be stored at `path`, with its id and its name left alone."""
    if not isinstance(call, Mapping):
        return policy.value(call, path)
    redacted = {}
    for name, value in call.items():
        redact = redact_call if name == "function" else Redaction.value
        redacted[name] = value if name in (*_STRUCTURE, "name") else redact(policy, value, (*path, name))
    return redacted


def redact_message(policy: Redaction, message: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A chat message as it would be stored at `path`, with its role and its ids left alone."""
    redacted = {}
    for name, value in message.items():
        if name in _CALLS and isinstance(value, list | tuple):
            value = [redact_call(policy, call, (*path, name)) for call in value]
        elif name == "langchain" and isinstance(value, Mapping):  # the same message in that framework's form
            value = redact_message(policy, value, path)
        elif name not in _STRUCTURE and value:
            value = policy.value(value, (*path, name))
        redacted[name] = value
    return redacted


def as_stored(replica: Replica, key: str, message: dict[str, Any]) -> dict[str, Any]:
    """The message as the memory under `key` would keep it."""
    policy = replica.redaction
    return redact_message(policy, message, (key, "log", "says")) if policy else message
