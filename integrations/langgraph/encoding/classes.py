"""The classes that a stored value may name. Checkpoints come from other devices, so nothing else is imported."""

import dataclasses
import importlib
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import Any, get_args, get_origin, get_type_hints

from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES
from pydantic import BaseModel

from ....edge import InvalidValue, UsageError

Name = tuple[str, str]

_CONTAINERS = {("builtins", "tuple"), *(("collections", name) for name in ("Counter", "OrderedDict", "defaultdict"))}
_SAFE = SAFE_MSGPACK_TYPES | _CONTAINERS
_PLAIN = (str, bytes, int, float, list, tuple, dict, set, frozenset)


class TypeNotAllowed(UsageError):
    """A value names a class outside the allow-list, or one that cannot be had here. Nothing was written or called."""


def name_of(cls: type) -> Name:
    return cls.__module__, cls.__name__


class Classes:
    """`extra` is for a copy of the saver that LangGraph has given more names. The rest is shared with it."""

    def __init__(self, known: dict[Name, Any] | None = None, extra: frozenset[Name] = frozenset()) -> None:
        self._known = {} if known is None else known  # None for a class that is still to be imported
        self._extra = extra

    def widened(self, names: Iterable[Name]) -> "Classes":
        return Classes(self._known, self._extra.union(names))

    def allow(self, entries: Iterable[Any]) -> None:
        for entry in entries:
            if isinstance(entry, type):
                self._known[name_of(entry)] = entry
                self.allow_mentioned([entry])
            elif isinstance(entry, tuple) and [type(part) for part in entry] == [str, str]:
                self._known.setdefault(entry, None)
            else:
                raise InvalidValue(f"allow takes classes and (module, name) pairs, not {entry!r}")

    def allow_mentioned(self, annotations: Iterable[Any]) -> None:
        """The data classes in these annotations, and in their own annotations."""
        waiting, seen = list(annotations), {}
        while waiting:
            if id(found := waiting.pop()) in seen:
                continue
            seen[id(found)] = found
            if origin := get_origin(found):
                waiting += [origin, *get_args(found)]
            elif not isinstance(found, type):  # a NewType, or an alias
                waiting += [getattr(found, name, None) for name in ("__supertype__", "__value__")]
            elif _holds_data(found):
                self._known[name_of(found)] = found
                waiting += _annotations(found)

    def find(self, module: str, name: str) -> Any:
        """Raises TypeNotAllowed."""
        key = module, name
        if (known := self._known.get(key)) is not None:
            return known
        if key not in self._known and key not in _SAFE and key not in self._extra:
            raise TypeNotAllowed(
                f"the class {module}.{name} is not on the allow-list. If it is yours, call saver.attach(graph), or "
                "pass it, or the state schema that mentions it, as FlowStateSaver(replica, allow=[...])"
            )
        try:
            found = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise TypeNotAllowed(f"the class {module}.{name} is allowed, but cannot be imported: {error}") from error
        if key in _SAFE:
            self._known[key] = found
        return found

    def check(self, cls: type) -> Name:
        """The name under which a reader finds this class. Raises TypeNotAllowed."""
        name = name_of(cls)
        if self.find(*name).__qualname__ != cls.__qualname__:
            raise TypeNotAllowed(f"two classes are called {'.'.join(name)}: rename {cls.__qualname__}")
        return name


def _holds_data(cls: type) -> bool:
    if cls.__module__ == "builtins":
        return False
    is_model = issubclass(cls, BaseModel) or hasattr(cls, "__fields__") or hasattr(cls, "get_secret_value")
    return is_model or dataclasses.is_dataclass(cls) or issubclass(cls, (Enum, *_PLAIN))


def _annotations(cls: type) -> list[Any]:
    if issubclass(cls, BaseModel):
        return [field.annotation for field in cls.model_fields.values()]
    with suppress(NameError, TypeError, AttributeError):  # a name that is only in a function's scope
        return list(get_type_hints(cls).values())
    return list(getattr(cls, "__annotations__", {}).values())
