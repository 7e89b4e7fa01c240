"""The saver's serializer, held to an allow-list whatever the environment says."""

import copy
from collections.abc import Iterable
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ....edge import FlowStateError, InvalidValue, MalformedMessage
from .classes import Classes, TypeNotAllowed, name_of
from .packing import Packer
from .unpacking import Unpacker


class AllowListSerializer(JsonPlusSerializer):
    """Raises where LangGraph's hands back plain data, which the next step would save in the value's place.

    It derives from that one because LangGraph's strict mode gives a graph's schemas to no other.
    """

    def __init__(self, allow: Iterable[type | tuple[str, str]]) -> None:
        super().__init__(allowed_msgpack_modules=None)
        self.classes = Classes()
        self.classes.allow(allow)

    def with_msgpack_allowlist(self, extra_allowlist: Iterable[Any]) -> "AllowListSerializer":
        wider = copy.copy(self)
        wider.classes = self.classes.widened(name_of(one) if isinstance(one, type) else one for one in extra_allowlist)
        return wider

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        if obj is None or type(obj) in (bytes, bytearray):
            return super().dumps_typed(obj)
        try:
            return "msgpack", Packer(self.classes).pack(obj)
        except FlowStateError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidValue(f"this value cannot be stored: {error}") from error

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] in ("null", "bytes", "bytearray"):
            return super().loads_typed(data)
        if data[0] != "msgpack":  # "pickle" runs what the data says, and "json" has a second reviver and its own list
            raise TypeNotAllowed(f"a stored value is in the format {data[0]!r}, which is never loaded")
        try:
            return Unpacker(self.classes).unpack(data[1])
        except FlowStateError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise MalformedMessage(f"a stored value cannot be decoded: {error}") from error
