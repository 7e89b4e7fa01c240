"""ROS 2 messages as plain values, and back. A message from `rclpy` and the same one from `rosbags` give one value."""

from __future__ import annotations

import array
import re
from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ...edge import InvalidValue

_PADDING = "structure_needs_at_least_one_member"  # what an empty message holds on the wire
_RCLPY_TYPE = re.compile(r"(sequence<)?([\w/]+)(?:<\d+>)?(?:, ?(\d+))?>?(?:\[(\d+)\])?")
_RCLPY_NAMES = {"boolean": "bool", "octet": "byte", "float": "float32", "double": "float64", "char": "string"}
_NUMBERS = ["bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
_DTYPES = {name: np.dtype(name) for name in _NUMBERS} | {"byte": np.dtype("u1"), "char": np.dtype("u1")}


class _Field(NamedTuple):
    name: str
    type: str
    """Of the field, or of its items. A message's has a slash."""
    many: bool
    length: int
    """Of a fixed array; otherwise 0, as is `most` unless a sequence is bounded."""
    most: int


@lru_cache(maxsize=4096)
def _fields(kind: Any, typestore: Any) -> list[_Field]:
    fields = []
    if hasattr(kind, "get_fields_and_field_types"):
        for name, text in kind.get_fields_and_field_types().items():
            if not (found := _RCLPY_TYPE.fullmatch(text)):
                raise InvalidValue(f"{kind.__name__}.{name} has the type {text!r}, which cannot be stored")
            sequence, base, most, length = found.groups()
            many = bool(sequence or length)
            fields.append(_Field(name, _RCLPY_NAMES.get(base, base), many, int(length or 0), int(most or 0)))
    elif typestore is not None and hasattr(kind, "__msgtype__"):
        for name, (form, detail) in typestore.fielddefs[kind.__msgtype__][1]:
            length, most = (detail[1] if form.name == one else 0 for one in ("ARRAY", "SEQUENCE"))
            if many := form.name in ("ARRAY", "SEQUENCE"):
                form, detail = detail[0]
            fields.append(_Field(name, detail if form.name == "NAME" else detail[0], many, length, most))
    else:
        raise InvalidValue(f"{kind!r:.80} is no message class of rclpy; one of rosbags needs its typestore")
    return fields


def to_value(message: Any, typestore: Any = None) -> dict[str, Any]:
    """A dict of the message's fields, with arrays of numbers as numpy arrays. It shares no memory with the message.

    A message from `rosbags` needs its `typestore`.
    """
    value = {}
    for name, base, many, _, _ in _fields(message.__class__, typestore):
        item = getattr(message, name)
        if "/" in base:
            item = [to_value(one, typestore) for one in item] if many else to_value(item, typestore)
        elif base == "byte" and many:  # rclpy has a list of bytes objects, and rosbags signed numbers
            item = np.frombuffer(b"".join(item) if isinstance(item, list) else bytes(item), np.uint8).copy()
        elif base == "byte":
            item = item[0] if isinstance(item, bytes) else int(item) & 0xFF
        elif many:
            item = np.array(item, _DTYPES[base]) if base in _DTYPES else list(item)
        elif isinstance(item, np.generic):
            item = item.item()
        if name != _PADDING:
            value[name] = item
    return value


def to_message(value: Mapping[str, Any], kind: Any, typestore: Any = None) -> Any:
    """The message of class `kind` that has this value: `to_message(state["pose"], PoseStamped)`.

    For `rosbags`, give a type's name and the `typestore`. Raises InvalidValue, naming the field that does not fit.
    """
    if isinstance(kind, str):
        if typestore is None or kind not in typestore.types:
            raise InvalidValue(f"the type {kind!r:.80} needs a typestore of rosbags that defines it")
        kind = typestore.types[kind]
    return _build(value, kind, typestore, "the message")


def _build(value: Any, kind: Any, typestore: Any, where: str) -> Any:
    fields = _fields(kind, typestore)
    names = {field.name for field in fields} - {_PADDING}
    if not isinstance(value, Mapping):
        raise InvalidValue(f"{where} must be a dict, not a {type(value).__name__}")
    if odd := sorted(names ^ value.keys(), key=str):
        raise InvalidValue(f"{where} {'lacks the' if odd[0] in names else 'has an unknown'} field {odd[0]!r:.80}")
    given = {}
    for field in fields:
        place = f"{where}.{field.name}".removeprefix("the message.")
        given[field.name] = _field_value(value.get(field.name, 0), field, kind, typestore, place)
    return kind(**given)


def _field_value(value: Any, field: _Field, owner: Any, typestore: Any, where: str) -> Any:
    for_rosbags = hasattr(owner, "__msgtype__")
    if field.many:
        if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)):
            raise InvalidValue(f"{where} must be a list, or an array of one dimension")
        if len(value) != (field.length or len(value)) or len(value) > (field.most or len(value)):
            raise InvalidValue(f"{where} has {len(value)} items, and takes {field.length or f'at most {field.most}'}")
    items = value if field.many else [value]
    if "/" in field.type:
        package, *_, name = field.type.split("/")
        kind = typestore.types[field.type] if for_rosbags else _rclpy_class(package, name, owner)
        items = [_build(one, kind, typestore, where) for one in items]
    elif field.type not in _DTYPES:
        if not all(isinstance(one, str) for one in items):
            raise InvalidValue(f"{where} must be text")
        items = list(map(str, items))
    else:
        numbers = _numbers(items, _DTYPES[field.type], where)
        if field.type == "byte":
            numbers = numbers.view(np.int8) if for_rosbags else numbers.view("V1")  # whose items are bytes
        if field.many and (for_rosbags or (field.length and field.type not in ("byte", "bool"))):
            return numbers
        if field.many and field.type not in ("byte", "bool"):
            return array.array({"l": "q", "L": "Q"}.get(numbers.dtype.char, numbers.dtype.char), numbers.tobytes())
        items = numbers.tolist()
    return items if field.many else items[0]


def _rclpy_class(package: str, name: str, owner: Any) -> Any:
    """The parts of a service or an action are defined beside it, and not among the package's messages."""
    beside = owner.__module__.startswith(f"{package}.") and getattr(import_module(owner.__module__), name, None)
    return beside or getattr(import_module(f"{package}.msg"), name)


def _numbers(items: Any, dtype: np.dtype[Any], where: str) -> Any:
    """Floats are rounded to the field's size. Nothing else may change."""
    try:
        with np.errstate(over="raise", invalid="raise"):
            given, numbers = np.asarray(items), np.array(items, dtype)
        if given.ndim == 1 and given.dtype.kind in "biuf" and (dtype.kind == "f" or np.array_equal(given, numbers)):
            return numbers
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise InvalidValue(f"{where} does not fit the type {dtype.name}")


def type_name(kind: Any) -> str:
    """Such as `sensor_msgs/msg/Imu`."""
    return getattr(kind, "__msgtype__", None) or "/".join([*kind.__module__.split(".")[:2], kind.__name__])


def variable_of(topic: str) -> str:
    """The variable that holds a topic's last message: `/arm/joints` is `arm/joints`."""
    return topic.removeprefix("/")
