"""LangGraph's serializer, held to an allow-list whatever the environment says."""

import threading
from collections.abc import Iterable
from typing import Any

from langgraph._internal._serde import collect_allowlist_from_schemas
from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ...edge import InvalidValue, MalformedMessage, UsageError

# "pickle" runs what the data says, and "json" goes through a second reviver with its own list.
_FORMATS = frozenset({"null", "bytes", "bytearray", "msgpack"})


class TypeNotAllowed(UsageError):
    """A stored value names a class outside the allow-list. It was neither imported nor called."""


class _Refusals(threading.local):
    names: list[str] | None = None


_refusals = _Refusals()


def _note_refusal(event: SerdeEvent) -> None:
    if _refusals.names is not None and event["kind"].endswith("_blocked"):
        _refusals.names.append(f"{event['module']}.{event['name']}")


register_serde_event_listener(_note_refusal)


class AllowListSerializer(JsonPlusSerializer):
    """Raises where LangGraph's strict mode hands back plain data, which the next step would save in its place."""

    def __init__(self, allow: Iterable[type | tuple[str, str]]) -> None:
        names: set[tuple[str, ...]] = set()
        for entry in allow:
            if isinstance(entry, type):
                names.add((entry.__module__, entry.__name__))
                names |= collect_allowlist_from_schemas(schemas=[entry])
            elif isinstance(entry, tuple) and [type(part) for part in entry] == [str, str]:
                names.add(entry)
            else:
                raise InvalidValue(f"allow takes classes and (module, name) pairs, not {entry!r}")
        super().__init__(allowed_msgpack_modules=names or None)

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        try:
            return super().dumps_typed(obj)
        except TypeError as error:
            raise InvalidValue(f"LangGraph cannot serialize this value: {error}") from error

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] not in _FORMATS:
            raise TypeNotAllowed(f"a stored value is in the format {data[0]!r}, which is never loaded")
        refused: list[str] = []
        _refusals.names = refused
        try:
            value = super().loads_typed(data)
        except (ValueError, TypeError) as error:
            raise MalformedMessage(f"a stored value cannot be decoded: {error}") from error
        finally:
            _refusals.names = None
        if refused:
            raise TypeNotAllowed(
                f"a stored value names {refused[0]!r}, which is not on the allow-list. If the class is yours, "
                "pass it, or the state schema that mentions it, as FlowStateSaver(replica, allow=[...])"
            )
        return value
