"""Serializes a value with the replica's redaction applied, which could not see into the stored bytes."""

from typing import Any

import msgpack
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Interrupt

from ....edge import Redaction
from ....memory import redact_call, redact_message
from .stand_ins import is_chat_message, is_tool_call

Path = tuple[Any, ...]


def hides(policy: Redaction, path: Path) -> bool:
    """Whether the policy takes out everything at this path."""
    return policy.value(True, path) is not True


def redact_key(policy: Redaction | None, key: str) -> str:
    """Different keys stay different, and equal ones equal after a restart."""
    return str(policy.key(key)) if policy else key


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, strict_map_key=False, unicode_errors="surrogatepass")


def _pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def dump(value: Any, serde: SerializerProtocol, policy: Redaction | None, path: Path) -> tuple[str, bytes]:
    if policy is None:
        return serde.dumps_typed(value)
    if isinstance(value, bytes | bytearray):
        return serde.dumps_typed(policy.value(bytes(value), path))
    form, data = serde.dumps_typed(value)
    if form != "msgpack":
        return form, data
    before = after = _unpack(data)
    if is_chat_message(value):
        after = redact_message(policy, before, path)
    elif is_tool_call(value):
        after = redact_call(policy, before, path)
    elif isinstance(value, BaseMessage | Interrupt):
        module, name, fields, *rest = _unpack(before.data)
        if (redacted := redact_message(policy, fields, path)) != fields:
            after = msgpack.ExtType(before.code, _pack((module, name, redacted, *rest)))
    else:
        after = policy.value(before, path)
    return form, data if after == before else _pack(after)
