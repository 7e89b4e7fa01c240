"""Recognises and rebuilds the items of a conversation without LangGraph's serializer. Every turn handles them all."""

from collections.abc import Sequence
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic import BaseModel

MESSAGES = frozenset({AIMessage, HumanMessage, SystemMessage, ToolMessage})
_PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
# Pydantic's own slots, set directly: its `__setattr__` and `model_construct` cost several times as much.
_set_fields, _set_assigned, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


def likenesses(items: Sequence[Any]) -> list[bytes | None]:
    """Each item's content, packed, where it is plain data or a chat message made of plain data.

    With the item's class, that is as exact as serializing and hashing it, and far cheaper. Identity would
    not do: nodes change items in place.
    """
    pack = ormsgpack.packb
    try:
        return [
            pack(item.__dict__ if type(item) in MESSAGES and not item.__pydantic_extra__ else item, option=_PLAIN_ONLY)
            for item in items
        ]
    except TypeError:
        return [None] if len(items) == 1 else [likenesses([item])[0] for item in items]


def message_of(cls: Any, fields: dict[str, Any]) -> BaseModel:
    """A message with all of its fields, which were validated when it was first made."""
    message: BaseModel = cls.__new__(cls)
    _set_fields(message, fields)
    _set_assigned(message, set(fields))
    _set_extra(message, {})
    _set_private(message, None)
    return message


class Template:
    """Makes new copies of an item that was validated once. Every turn reads the whole conversation again."""

    __slots__ = ("_cls", "_rest", "_texts", "size")

    def __init__(self, item: Any, likeness: bytes) -> None:
        self._cls: Any = type(item)
        self.size = len(likeness)
        fields = {"": item} if self._cls is str else item if self._cls is dict else item.__dict__
        # Nothing can change a text, so the copies share it and only the rest is unpacked again.
        self._texts = {name: value for name, value in fields.items() if type(value) is str}
        self._rest = ormsgpack.packb({**fields, **dict.fromkeys(self._texts)})

    def copy(self) -> Any:
        if self._cls is str:
            return self._texts[""]
        fields = ormsgpack.unpackb(self._rest)
        fields.update(self._texts)
        return fields if self._cls is dict else message_of(self._cls, fields)
