"""Users' values and paths as JSON, and back.

A value that JSON lacks becomes an object with one key that starts with `$`. A user's own dict of that shape is written
as `$dict`, so the form is never ambiguous.
"""

from __future__ import annotations

import json
import math
import re
import struct
from array import array as typed_array
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from ...proto.importing import load
from ...proto.value_types.buffers import buffer_fields, make_buffer
from ...proto.value_types.typed_value import TypedValue
from ...proto.value_types.zones import in_zone, zone_name
from ...proto.values import Path, is_users_class
from .classes import as_data
from .reading import Marker

_BARE_KEY = re.compile(r"\w[\w\-/:@]*")
_FUSES = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")  # JSON reads two such surrogates as one character
_NAN = struct.pack(">d", math.nan)


def to_json(value: Any) -> Any:
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is str:
        return {"$str": _FUSES.split(value)} if _fuses(value) else value
    if kind is int:
        # Python refuses to write, or read, more than 4,300 decimal digits.
        return value if -(1 << 63) <= value < 1 << 64 else {"$int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"$float": _float_to_text(value)}
    if kind is list:
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and not _fuses(key) for key in value) and _tag(value) is None:
            return {key: to_json(item) for key, item in value.items()}
        return {"$dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if kind is tuple:
        return {"$tuple": [to_json(item) for item in value]}
    if kind is set or kind is frozenset:
        return {f"${kind.__name__}": sorted(map(to_json, value), key=json.dumps)}
    if kind is bytes or kind is bytearray:
        return {f"${kind.__name__}": b64encode(value).decode()}
    if kind is memoryview or kind is typed_array:
        code, shape, data = buffer_fields(value)
        return {"$memoryview" if kind is memoryview else "$typed_array": [code, shape, b64encode(data).decode()]}
    if kind is timedelta:
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if kind is TypedValue:
        return {"$typed": [to_json(value.name), to_json(value.data)]}
    if is_users_class(kind):
        return to_json(as_data(value))
    if kind is datetime and (zone := zone_name(value)):
        return {"$zoned": [value.isoformat() + " fold" * value.fold, to_json(zone[0]), zone[1]]}
    if kind in (datetime, date):
        return {f"${kind.__name__}": value.isoformat() + " fold" * getattr(value, "fold", 0)}
    if kind in (Decimal, UUID):
        return {f"${kind.__name__.lower()}": str(value)}
    if value is Marker.UNREADABLE:
        return {"$unreadable": True}
    return {"$absent": True} if value is Marker.DELETE else _numpy_to_json(value)


def _fuses(text: str) -> bool:
    return not text.isascii() and _FUSES.search(text) is not None


def _float_to_text(value: float) -> str:
    bits = struct.pack(">d", value)
    return f"nan:{bits.hex()}" if math.isnan(value) and bits != _NAN else repr(value)


def _float_from_text(text: str) -> float:
    if re.fullmatch("nan:[0-9a-f]{16}", str(text)):
        return float(struct.unpack(">d", bytes.fromhex(text[4:]))[0])
    return float(text)


def _numpy_to_json(value: Any) -> Any:
    numpy = load("numpy")
    array = numpy.asarray(value)
    dtype = array.dtype
    form: dict[str, Any] = {"dtype": to_json(dtype.descr) if dtype.names else dtype.str, "shape": list(array.shape)}
    numbers = array.ravel().tolist() if dtype.kind in "biuf" and dtype.itemsize <= 8 else None
    if numbers is not None and numpy.array(numbers, dtype).tobytes() == array.tobytes():  # a NaN's bits may differ
        form["data"] = to_json(numbers)
    else:
        form["bytes"] = b64encode(array.tobytes()).decode()
    return {"$array" if isinstance(value, numpy.ndarray) else "$scalar": form}


def _array_from_json(form: Any) -> Any:
    numpy = load("numpy")
    dtype = numpy.lib.format.descr_to_dtype(from_json(form["dtype"]))
    if "data" in form:
        if dtype.kind not in "biuf":  # an item of any other type can take gigabytes, whatever its text
            raise ValueError('only numbers can be given as "data": use "bytes"')
        return numpy.array(from_json(form["data"]), dtype).reshape(form["shape"])
    return numpy.frombuffer(b64decode(form["bytes"], validate=True), dtype).reshape(form["shape"])


def _items(form: Any) -> list[Any]:
    if type(form) is not list:
        raise ValueError("expected an array")
    return [from_json(item) for item in form]


_READERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda form: int(form, 0),
    "$float": _float_from_text,
    "$str": lambda form: "".join(_items(form)),
    "$dict": lambda form: dict(_items(form)),
    "$tuple": lambda form: tuple(_items(form)),
    "$set": lambda form: set(_items(form)),
    "$bytes": lambda form: b64decode(form, validate=True),
    "$datetime": lambda form: datetime.fromisoformat(form.removesuffix(" fold")).replace(fold=form.endswith(" fold")),
    "$zoned": lambda form: in_zone(from_json({"$datetime": form[0]}), *_items(form[1:])),
    "$timedelta": lambda form: timedelta(*_items(form)),
    "$frozenset": lambda form: frozenset(_items(form)),
    "$bytearray": lambda form: bytearray(b64decode(form, validate=True)),
    "$memoryview": lambda form: make_buffer(True, form[0], form[1], b64decode(form[2], validate=True)),
    "$typed_array": lambda form: make_buffer(False, form[0], form[1], b64decode(form[2], validate=True)),
    "$typed": lambda form: TypedValue(*_items(form)),
    "$date": date.fromisoformat,
    "$decimal": Decimal,
    "$uuid": UUID,
    "$array": _array_from_json,
    "$scalar": lambda form: _array_from_json(form)[()],
}


def _tag(mapping: Mapping[str, Any]) -> str | None:
    return next((key for key in mapping if key.startswith("$")), None) if len(mapping) == 1 else None


def from_json(form: Any) -> Any:
    if type(form) is list:
        return _items(form)
    if type(form) is not dict:
        return form
    tag = _tag(form)
    if tag is None:
        return {key: from_json(item) for key, item in form.items()}
    if tag not in _READERS:
        raise ValueError(f"{tag} is not a type of value")
    return _READERS[tag](form[tag])


def is_bare(key: Any) -> bool:
    return type(key) is str and _BARE_KEY.fullmatch(key) is not None


def format_path(path: Path) -> str:
    """`hotel.id`, or a JSON array where dots would mislead."""
    return ".".join(path) if path and all(map(is_bare, path)) else json.dumps(path_to_json(path), ensure_ascii=False)


def path_to_json(path: Path) -> list[Any]:
    return [to_json(key) for key in path]
