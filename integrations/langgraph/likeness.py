"""Recognises and rebuilds the items of a conversation without LangGraph's serializer. Every turn handles them all."""

from collections.abc import Sequence
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

MESSAGES = frozenset({AIMessage, HumanMessage, SystemMessage, ToolMessage})
_PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_assign = object.__setattr__


def likenesses(items: Sequence[Any]) -> list[bytes | None]:
    """Each item's content, packed, where it is plain data or a chat message made of plain data.

    With the item's class, that is as exact as serializing and hashing it, and far cheaper. Identity would
    not do: nodes change items in place.
    """
    contents = [item.__dict__ if type(item) in MESSAGES and not item.__pydantic_extra__ else item for item in items]
    try:
        return [ormsgpack.packb(content, option=_PLAIN_ONLY) for content in contents]
    except TypeError:
        return [None] if len(items) == 1 else [likenesses([item])[0] for item in items]


def revive(cls: Any, packed: bytes, assigned: frozenset[str] | None) -> Any:
    """A new copy of an item that was validated once. Every turn reads the whole conversation again."""
    content = ormsgpack.unpackb(packed)
    if assigned is None:
        return content
    message = cls.__new__(cls)
    _assign(message, "__dict__", content)
    _assign(message, "__pydantic_fields_set__", set(assigned))
    _assign(message, "__pydantic_extra__", {})
    _assign(message, "__pydantic_private__", None)
    return message
