"""Between instances of users' classes and `TypedValue`s. Only listed classes are ever made, and none is imported.

pydantic decides whether data fits a class. Nested instances are marked one by one, so no union has to be guessed.
"""

from __future__ import annotations

import copy
import dataclasses
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, EnumMeta, Flag
from typing import Any

from ...proto import values
from ...proto.errors import InvalidValue, LimitExceeded, UsageError
from ...proto.importing import load
from ...proto.limits import MAX_DEPTH
from ...proto.value_types.typed_value import TypedValue
from ...proto.values import Path, is_model, is_users_class, show, show_path
from .deltas import Advance

_LEAVES = frozenset({str, int, float, bool, bytes, type(None)})
_COLLECTIONS = frozenset({list, tuple, set, frozenset})


class Classes:
    """The listed classes, and those that their fields name."""

    def __init__(self, listed: Iterable[type]) -> None:
        if isinstance(listed, str | type) or not isinstance(listed, Iterable):
            raise UsageError(f"types takes a list of classes, not {show(listed)}")
        self._named: dict[str, type] = {}
        self._makers: dict[type, Callable[[Any], Any]] = {}
        listed = list(listed)
        for kind in listed:
            if not is_users_class(kind):
                raise UsageError(f"{show(kind)} is no dataclass, enum, named tuple or pydantic model")
        self._local = {kind.__name__: kind for kind in listed}  # for annotations of classes made inside functions
        for kind in listed:
            self._add(kind)

    def __bool__(self) -> bool:
        return bool(self._named)

    def _add(self, kind: Any) -> None:
        if not is_users_class(kind):
            for part in typing.get_origin(kind), *typing.get_args(kind):
                if part is not None:
                    self._add(type(part) if isinstance(part, Enum) else part)
        elif (other := self._named.setdefault(kind.__name__, kind)) is not kind:
            raise UsageError(f"{other!r} and {kind!r} would both be stored as {kind.__name__!r}: rename one")
        elif kind not in self._makers:
            try:
                hints = _hints(kind, self._local)
                self._makers[kind] = _maker(kind, hints)
            except (NameError, TypeError, RuntimeError) as error:
                raise UsageError(f"cannot read the fields of {kind.__name__}: {error}") from error
            for hint in hints.values():
                self._add(hint)

    def lower(self, value: Any, path: Path = ()) -> Any:
        """A value or a delta with data for its instances. Raises InvalidValue for one that would not come back."""
        return _Lowering(self).lower(value, path)

    def make(self, name: str, data: Any) -> Any:
        """Raises whatever the class does."""
        return self._makers[self._named[name]](data)

    def is_listed(self, kind: type) -> bool:
        return kind in self._makers

    def load(self, value: Any) -> Any:
        """A value that was read, with an instance for each `TypedValue` that fits its class."""
        kind = type(value)
        if kind is TypedValue and value.name in self._named:
            with suppress(Exception):  # the class's own checks may raise anything
                return self.make(value.name, self.load(value.data))
        elif kind is dict:
            return dict(zip(self._distinct(value), map(self.load, value.values()), strict=True))
        elif kind in _COLLECTIONS and not _LEAVES.issuperset(map(type, value)):
            return kind(map(self.load, value) if kind in (list, tuple) else self._distinct(value))
        return value

    def _distinct(self, keys: Any) -> list[Any]:
        """They stay marked if their classes can no longer hash them, or tell them apart."""
        loaded = list(map(self.load, keys))
        with suppress(Exception):
            if len(set(loaded)) == len(loaded):
                return loaded
        return list(keys)


def as_data(value: Any) -> Any:
    """For showing an instance that was read."""
    return _Lowering(None).lower(value, ())


class _Lowering:
    def __init__(self, classes: Classes | None) -> None:
        self._classes = classes
        self._done: dict[int, tuple[Any, Any]] = {}  # or a value that holds one list many times would take for ever

    def lower(self, value: Any, path: Path) -> Any:
        if type(value) in _LEAVES:
            return value
        if len(path) > 2 * MAX_DEPTH:
            raise LimitExceeded(f"{show_path(path[:6])}… is nested more than {MAX_DEPTH} levels deep, or holds itself")
        if id(value) not in self._done:
            self._done[id(value)] = value, self._lowered(value, path)
        return self._done[id(value)][1]

    def _lowered(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind is dict or (not path and isinstance(value, Mapping)):
            entries = {self.lower(key, (*path, key)): self.lower(item, (*path, key)) for key, item in value.items()}
            if not _is_ours(kind) or not isinstance(value, dict):
                return entries
            if any(type(one) is not TypedValue and type(made) is TypedValue for one, made in self._done.values()):
                raise InvalidValue(
                    "a Redacted delta cannot hold your classes: `Redaction.value` does not look inside them"
                )
            return value
        if kind in _COLLECTIONS:
            if _LEAVES.issuperset(map(type, value)):
                return value
            return kind([self.lower(item, (*path, n)) for n, item in enumerate(value)])
        if kind is Advance and isinstance(value.order, EnumMeta):
            value = Advance(value.stage, list(value.order))
        if _is_ours(kind) and dataclasses.is_dataclass(kind):  # such as Append
            vars(lowered := copy.copy(value)).update(self.lower(vars(value), path or ("",)))
            return lowered
        if not (self._classes.is_listed(kind) if self._classes else is_users_class(kind)):
            return value  # encoding refuses what it does not know
        if isinstance(value, Enum):
            return TypedValue(kind.__name__, value.value if isinstance(value, Flag) else value.name)
        fields = _fields(value)
        data = {name: self.lower(item, (*path, name)) for name, item in fields.items()}
        dumped = [name for name in fields if not _can_encode(data[name])] if is_model(kind) else []
        for name in dumped:  # such as a Path or a URL, which the model knows how to write and to read
            with suppress(Exception):
                dump = value.model_dump(mode="json", include={name}, by_alias=False, round_trip=True, warnings=False)
                fields[name] = data[name] = dump if kind.__pydantic_root_model__ else dump[name]
        if self._classes:
            try:
                _check_same(value, self._classes.make(kind.__name__, fields), list(fields), dumped)
            except Exception as error:
                reason = f"this {kind.__name__} would not come back as it is ({_reason(error)})"
                raise InvalidValue(f"cannot store the value at {show_path(path[:12])}: {reason}") from error
        return TypedValue(kind.__name__, data)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith(("flowstate.sync.", "flowstate.edge.", "flowstate.proto."))


def _can_encode(value: Any) -> bool:
    values.measure(value)
    try:
        values.encode(value)
    except InvalidValue:
        return False
    return True


def _check_same(value: Any, back: Any, names: list[str], dumped: list[str]) -> None:
    """An attribute that is no field may differ only if it is a cached property or no data, such as a lock."""
    for name in names:
        given, made = getattr(value, name), getattr(back, name)
        if made is not given and not (_is_equal(given, made) and (name not in dumped or _has_same_types(given, made))):
            raise ValueError(f"reading changes {name}; if that holds a class of yours, list it in types")
    for name, given in getattr(value, "__dict__", {}).items():
        is_data = name not in names and not hasattr(getattr(type(value), name, None), "__get__") and _can_encode(given)
        if is_data and not (name in vars(back) and _is_equal(given, vars(back)[name])):
            raise ValueError(f"{name} is not stored: make it a field")
    if getattr(back, "__pydantic_private__", None) != getattr(value, "__pydantic_private__", None):
        raise ValueError("private attributes are not stored")


def _is_equal(given: Any, made: Any) -> bool:
    with suppress(ValueError):  # arrays have no one truth value
        if given == made:
            return True
    with suppress(Exception):  # a class may have no equality of its own
        return values.canonical(as_data(given)) == values.canonical(as_data(made))
    return False


def _has_same_types(given: Any, made: Any) -> bool:
    """Of equal values. An IntEnum's member equals its number."""
    if type(given) is not type(made):
        return False
    if isinstance(given, set | frozenset):
        return set(map(type, given)) == set(map(type, made))
    if isinstance(given, dict):
        given, made = list(given.items()), list(made.items())
    return not isinstance(given, list | tuple) or all(map(_has_same_types, given, made))


def _reason(error: Exception) -> str:
    """Without the values that pydantic quotes, which no redaction has seen."""
    if type(error).__name__ != "ValidationError" or not hasattr(error, "errors"):
        return str(error)
    return "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:3])


def _names(kind: Any) -> list[str]:
    return list(kind._fields) if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]


def _fields(value: Any) -> dict[str, Any]:
    return dict(iter(value)) if is_model(type(value)) else {name: getattr(value, name) for name in _names(type(value))}


def _hints(kind: Any, local: dict[str, type]) -> dict[str, Any]:
    if issubclass(kind, Enum):
        return {}
    if is_model(kind):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    hints = typing.get_type_hints(kind, localns={"typing": typing, **local, kind.__name__: kind})
    return {name: hints.get(name, Any) for name in _names(kind)}


def _maker(kind: Any, hints: dict[str, Any]) -> Callable[[Any], Any]:
    """Stored fields are put back after the class's own code has run, or one that converts them would do so twice."""
    if issubclass(kind, Enum):
        return lambda data: kind(data) if issubclass(kind, Flag) else kind[data]
    _refuse_imports(kind, getattr(kind, "__pydantic_core_schema__", None))
    if is_model(kind):
        return lambda data: _make_model(kind, data)
    pydantic = load("pydantic")
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, extra="forbid")
    shape = load("typing_extensions").TypedDict(kind.__name__, hints, total=False)
    adapter = pydantic.TypeAdapter(pydantic.with_config(config)(shape))
    _refuse_imports(kind, adapter.core_schema)
    late = set() if issubclass(kind, tuple) else {field.name for field in dataclasses.fields(kind) if not field.init}

    def make(data: Any) -> Any:
        adapter.validate_python(data, strict=True)
        made = kind(**{name: _copied(item) for name, item in data.items() if name not in late})
        if isinstance(made, tuple):
            return kind._make(data.get(name, item) for name, item in zip(hints, made, strict=True))
        for name, item in data.items():
            object.__setattr__(made, name, item)
        return made

    return make


def _refuse_imports(kind: type, schema: Any) -> None:
    if getattr(schema, "__name__", None) == "import_string":
        raise UsageError(f"an ImportString in {kind.__name__} would import what a peer's data names: make it a str")
    for part in schema.values() if isinstance(schema, Mapping) else schema if type(schema) in (list, tuple) else ():
        _refuse_imports(kind, part)


def _copied(value: Any) -> Any:
    """For a class's own code, which may change what it is given."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value if type(value) is memoryview else copy.copy(value)


def _make_model(kind: Any, data: Any) -> Any:
    if data.keys() - kind.model_fields.keys() and kind.model_config.get("extra") != "allow":
        raise ValueError("it has fields that the model would drop")
    given = data["root"] if kind.__pydantic_root_model__ else data
    made = kind.model_validate(_copied(given), strict=False, by_name=True, by_alias=False)
    for name, item in data.items():
        now = vars(made).get(name)
        if name in vars(made) and type(now) is type(item) and type(item) in _LEAVES:
            vars(made)[name] = item
    return made
