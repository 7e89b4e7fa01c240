"""Users' values as bytes: msgpack, with an extension for each type that msgpack would blur.

Only exact types are accepted, so that every value comes back as what it was. Decoding never imports or calls
anything that the data names.
"""

from __future__ import annotations

import dataclasses
import re
import sys
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from typing import Any
from uuid import UUID

import msgpack
from msgpack import ExtType

from .errors import InvalidValue, LimitExceeded, MalformedMessage
from .importing import load
from .limits import INLINE_VALUE_BYTES, MAX_DEPTH, MAX_VALUE_BYTES
from .packing import pack
from .value_types.buffers import buffer_fields, make_buffer
from .value_types.sizes import BUFFERS, CONTAINERS, Gauge, TooLarge
from .value_types.typed_value import TypedValue
from .value_types.zones import in_zone, zone_name

Path = tuple[Any, ...]

_BIG_INT, _TUPLE, _SET, _DATETIME, _DATE, _DECIMAL, _UUID, _ARRAY, _NUMPY_SCALAR = range(1, 10)
_FROZENSET, _TIMEDELTA, _BYTEARRAY, _MEMORYVIEW, _TYPED_ARRAY, _ZONED, _TYPED = range(10, 17)  # from node version 2
_NEWER_HEADER = re.compile(rb"(?:[\xd4-\xd8]|\xc7.|\xc8..|\xc9....)[\x0a-\x10]", re.DOTALL)
_HOLDERS = frozenset({*range(0x80, 0xA0), *range(0xC7, 0xCA), *range(0xD4, 0xD9), *range(0xDC, 0xE0)})
"""The first bytes of maps, arrays and extensions."""
_SEARCHED_BYTES = 128
_PLAIN = frozenset({type(None), bool, float, str, bytes})
_LEAVES = _PLAIN | {int}
_UNMARKED = bytes({*range(255)} - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})
_SHOWN_BYTES = 1 << 16
_MICROSECOND = timedelta(microseconds=1)
_OWN_FAULTS = MemoryError, RecursionError, ImportError, OSError  # another machine would accept the value


def show(value: Any) -> str:
    """The start of a value's repr, for an error message."""
    if type(value) in (str, bytes):
        return repr(value[:80])[:80]
    with suppress(TooLarge, ValueError, RecursionError):  # Python refuses to print an int of thousands of digits
        if type(value) not in CONTAINERS or Gauge().measure(value) <= _SHOWN_BYTES:
            return repr(value)[:80]
    return f"<{type(value).__name__} too large to show>"


def show_path(path: Path) -> str:
    return "".join(f"[{show(key)}]" for key in path) or "the top level"


def measure(value: Any, path: Path = (), gauge: Gauge | None = None) -> int:
    """About the size that `encode` would give, at little cost. Raises LimitExceeded if that is certainly too much."""
    try:
        return (gauge or Gauge()).measure(value)
    except TooLarge as error:
        place = show_path((*path, *reversed(error.keys))[:12])
        raise LimitExceeded(f"cannot store the value at {place}: {error}") from None


def check_size(value: Any) -> None:
    """Raise LimitExceeded if the value is too large to store, quickly even if it holds one object many times.

    `update` does this itself. Call it before work of your own on a value, such as turning it into JSON.
    """
    measure(value)


def encode(value: Any, path: Path = ()) -> bytes:
    """Raises InvalidValue, naming the place below `path`, for anything that could not come back as it is.

    It finds a value too large only by encoding it, so `measure` what a user has passed first.
    """
    kind = type(value)
    try:
        data = pack(value if kind in _PLAIN or (kind is int and 0 <= value < 1 << 64) else _lower(value, 0, False))
    except _Refusal as refusal:
        place = show_path((*path, *reversed(refusal.keys))[:12])
        raise refusal.kind(f"cannot store the value at {place}: {refusal}") from None
    if len(data) > MAX_VALUE_BYTES:
        raise LimitExceeded(f"the value at {show_path(path)} takes {len(data)} bytes; the limit is {MAX_VALUE_BYTES}")
    return data


def decode(data: bytes) -> Any:
    """Decode bytes that `encode` made, or that `decode_checked` has accepted before."""
    return msgpack.unpackb(data, ext_hook=_HOOKS[0], strict_map_key=False, unicode_errors="surrogatepass")


def decode_checked(data: bytes) -> Any:
    """Decode a peer's bytes. Raises MalformedMessage unless they are a value within the limits."""
    try:
        value = decode(data)
        if type(value) not in _LEAVES and _may_fail_check(data):
            _check(value, 0)
    except _OWN_FAULTS:
        raise
    except Exception as error:
        if _is_valid(data):
            raise  # not the value's fault either: a signal handler raised it, such as a timeout's
        raise MalformedMessage(f"not a valid value: {error!s:.200}") from error
    return value


def _may_fail_check(data: bytes) -> bool:
    """Each level of nesting takes a byte that starts an array or a map, and a timestamp takes the byte 255."""
    marks = data[:INLINE_VALUE_BYTES].translate(None, _UNMARKED)
    return len(marks) >= MAX_DEPTH or 255 in marks or len(data) > INLINE_VALUE_BYTES


def _is_valid(data: bytes) -> bool:
    try:
        _check(decode(data), 0)
    except _OWN_FAULTS:
        raise
    except Exception:
        return False
    return True


def needs_version_2(data: bytes) -> bool:
    """Whether an encoded value has a type that node version 1 lacks."""
    if data[0] not in _HOLDERS or (len(data) <= _SEARCHED_BYTES and not _NEWER_HEADER.search(data)):
        return False
    try:
        _find_newer(_TUPLE, data)
    except _Newer:
        return True
    except (ValueError, TypeError):  # no value at all
        return False
    return False


class _Newer(Exception):
    pass


def _find_newer(code: int, data: bytes) -> None:
    if code >= _FROZENSET:
        raise _Newer
    if code in (_TUPLE, _SET):
        msgpack.unpackb(data, ext_hook=_find_newer, strict_map_key=False, raw=True)


def is_model(kind: type) -> bool:
    """Whether it is pydantic's, which this does not import."""
    return hasattr(kind, "__pydantic_root_model__")


def is_users_class(kind: Any) -> bool:
    """Whether `types=` takes it."""
    if not isinstance(kind, type) or kind.__module__.startswith("flowstate."):
        return False
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or issubclass(kind, Enum) or dataclasses.is_dataclass(kind) or is_model(kind)


def is_element(value: Any) -> bool:
    """Whether a set can hold it. Told by type, since what numpy can hash varies between its versions."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_element, value))
    if kind.__module__ == "numpy":
        return kind.__name__ != "ndarray" and value.dtype.kind in "biufcSU"
    return kind not in CONTAINERS and kind not in BUFFERS and not (kind is Decimal and value.is_snan())


def canonical(value: Any) -> bytes:
    """Equal for decoded values of the same type and bits. The order of a dict's keys does not count."""
    return pack(_lower(value, 0, True))


class _Refusal(Exception):
    """Collects the path on its way out, so that the usual case pays nothing for it."""

    def __init__(self, reason: str, kind: type[InvalidValue] = InvalidValue) -> None:
        super().__init__(reason)
        self.kind = kind
        self.keys: list[Any] = []


def _lower(value: Any, depth: int, sort: bool) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is int:
        if -(1 << 63) <= value < 1 << 64:
            return value
        return ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
    if kind not in CONTAINERS and kind is not TypedValue:
        return _lower_leaf(value)
    if depth >= MAX_DEPTH:
        raise _Refusal(f"it is nested more than {MAX_DEPTH} levels deep, or holds itself", LimitExceeded)
    if kind is TypedValue:
        if type(value.name) is not str:
            raise _Refusal("the name of a TypedValue must be a str")
        return ExtType(_TYPED, pack([value.name, _lower(value.data, depth + 1, sort)]))
    key = None
    try:
        if kind is dict:
            mapping = {}
            for key, item in value.items():
                mapping[key if type(key) is str else _lower(_hashable(key), depth + 1, sort)] = (
                    item if type(item) in _PLAIN else _lower(item, depth + 1, sort)
                )
            return dict(sorted(mapping.items(), key=lambda pair: pack(pair[0]))) if sort else mapping
        items = []
        for key, item in enumerate(value):  # noqa: B007 (the handler reads it)
            items.append(item if type(item) in _PLAIN else _lower(item, depth + 1, sort))
    except _Refusal as refusal:
        refusal.keys.append(key)
        raise
    if kind is list:
        return items
    if kind is tuple:
        return ExtType(_TUPLE, pack(items))
    _hashable(tuple(value))
    return ExtType(_SET if kind is set else _FROZENSET, pack(sorted(items, key=pack)))


def _hashable(key: Any, depth: int = 0) -> Any:
    """A memoryview comes back writable, and then has no hash."""
    if type(key) is memoryview:
        raise _Refusal("a memoryview cannot be a key, or an element of a set: use bytes")
    for part in key if type(key) is tuple and depth <= MAX_DEPTH else ():
        _hashable(part, depth + 1)
    return key


def _lower_leaf(value: Any) -> ExtType:
    kind = type(value)
    if kind is datetime:
        offset = value.utcoffset()
        since = (value.replace(tzinfo=None) - datetime.min) // _MICROSECOND
        fields = [since, None if offset is None else offset // _MICROSECOND, value.fold]
        return (
            ExtType(_ZONED, pack([*fields, *zone])) if (zone := zone_name(value)) else ExtType(_DATETIME, pack(fields))
        )
    if kind is date:
        return ExtType(_DATE, pack(value.toordinal()))
    if kind is Decimal:
        return ExtType(_DECIMAL, str(value).encode())
    if kind is UUID:
        return ExtType(_UUID, value.bytes)
    numpy = numpy_of(kind)
    if numpy is not None and (kind is numpy.ndarray or _is_numpy_scalar(numpy, value)):
        return _lower_numpy(numpy, value)
    if kind is timedelta:
        return ExtType(_TIMEDELTA, pack([value.days, value.seconds, value.microseconds]))
    if kind is bytearray:
        return ExtType(_BYTEARRAY, bytes(value))
    if kind in BUFFERS:
        try:
            return ExtType(_MEMORYVIEW if kind is memoryview else _TYPED_ARRAY, pack(buffer_fields(value)))
        except ValueError as error:
            raise _Refusal(f"the {kind.__name__} {error}") from None
    remedy = f": open the replica with types=[{kind.__name__}]" if is_users_class(kind) else ""
    raise _Refusal(f"{kind.__module__}.{kind.__qualname__} is not a supported type{remedy}".removeprefix("builtins."))


def numpy_of(kind: type) -> Any:
    """numpy if the type is one of its own, else None.

    Finding it in `sys.modules` is no test: it stands there half made while another thread imports it.
    """
    return load("numpy") if kind.__module__ == "numpy" else None


def plain_scalar(value: Any) -> Any:
    """The int, float, str or bytes that equals a numpy scalar or 0-d array. Anything else comes back as it is."""
    if numpy_of(type(value)) is None or getattr(value, "shape", None) != ():
        return value
    if isinstance(value, str | bytes):  # `item` would drop the NULs at its end
        return "".join(value) if isinstance(value, str) else b"".join([value, b""])
    if value.dtype.kind in "iu":
        return int(value)
    return float(value) if value.dtype.kind == "f" and float(value) == value else value


def _is_numpy_scalar(numpy: Any, value: Any) -> bool:
    """Not of a subclass, such as `numpy.record`."""
    return isinstance(value, numpy.generic) and type(value) is numpy.dtype(value.dtype.char).type


def _lower_numpy(numpy: Any, value: Any) -> ExtType:
    array = numpy.asarray(value)
    if isinstance(value, str | bytes) and len(array[()]) != len(value):
        raise _Refusal(f"numpy drops the NULs at the end of a {type(value).__name__}: use a plain str or bytes")
    if array.dtype.hasobject or array.dtype.kind not in "biufcmMSUV" or not array.dtype.itemsize:
        raise _Refusal(f"numpy's dtype {array.dtype} is not supported")
    if array.nbytes > MAX_VALUE_BYTES:
        raise _Refusal(f"it takes {array.nbytes} bytes; the limit is {MAX_VALUE_BYTES}", LimitExceeded)
    try:
        description = _lower(array.dtype.descr if array.dtype.names else array.dtype.str, MAX_DEPTH // 2, False)
    except ValueError:
        raise _Refusal(f"numpy's dtype {array.dtype} has overlapping or reordered fields") from None
    code = _ARRAY if type(value) is numpy.ndarray else _NUMPY_SCALAR
    return ExtType(code, pack([description, list(array.shape), array_bytes(array)]))


def array_bytes(array: Any) -> bytes:
    """With zeros between a record's fields. In a view such as `table[["age"]]`, the other fields lie there."""
    if not array.dtype.names:
        return bytes(array.tobytes())
    clean = load("numpy").zeros(array.shape, array.dtype)
    _copy_fields(array, clean)
    return bytes(clean.tobytes())


def _copy_fields(source: Any, target: Any) -> None:
    for name in source.dtype.names:
        if source[name].dtype.names:
            _copy_fields(source[name], target[name])
        else:
            target[name] = source[name]


def _unpack(data: bytes, depth: int) -> Any:
    if depth > MAX_DEPTH + 1:
        raise ValueError("nested too deeply")
    return msgpack.unpackb(data, ext_hook=_HOOKS[depth], strict_map_key=False, unicode_errors="surrogatepass")


@cache
def _whole_numpy() -> Any:
    """Whatever goes wrong here must not pass for a fault of the value that is being decoded."""
    try:
        numpy = load("numpy")
        numpy.lib.format.descr_to_dtype("u1")  # fails in a signal handler that runs inside `import numpy`
    except _OWN_FAULTS:
        raise
    except Exception as error:
        raise ImportError(f"numpy is needed to read an array, and did not load: {error!r}") from error
    return numpy


def _raise_extension(depth: int, code: int, data: bytes) -> Any:
    if code == _BIG_INT:
        return int.from_bytes(data, "big", signed=True)
    if code == _DECIMAL:
        return Decimal(data.decode("ascii"))
    if code == _UUID:
        return UUID(bytes=data)
    if code == _BYTEARRAY:
        return bytearray(data)
    inner = _unpack(data, depth + 1)
    if code == _DATE:
        return date.fromordinal(inner)
    if type(inner) is not list:
        raise ValueError(f"extension {code} must hold an array")
    if code == _TUPLE:
        return tuple(inner)
    if code == _SET:
        return set(inner)
    if code == _FROZENSET:
        return frozenset(inner)
    if code == _TYPED and len(inner) == 2 and type(inner[0]) is str:
        return TypedValue(*inner)
    if code == _TIMEDELTA and list(map(type, inner)) == [int] * 3:
        return timedelta(*inner)
    if code in (_MEMORYVIEW, _TYPED_ARRAY):
        return make_buffer(code == _MEMORYVIEW, *inner)
    if code in (_DATETIME, _ZONED):
        since, offset, fold = inner if code == _DATETIME else inner[:3]
        zone = None if offset is None else timezone(offset * _MICROSECOND)
        time = (datetime.min + since * _MICROSECOND).replace(tzinfo=zone, fold=fold)
        return time if code == _DATETIME else in_zone(time, *inner[3:])
    if code in (_ARRAY, _NUMPY_SCALAR):
        numpy = _whole_numpy()
        description, shape, raw = inner
        dtype = numpy.lib.format.descr_to_dtype(description)
        if dtype.hasobject or dtype.kind not in "biufcmMSUV" or not dtype.itemsize:
            raise ValueError("unsupported dtype")
        if dtype.kind == "U" and numpy.frombuffer(raw, dtype.str[0] + "u4").max(initial=0) > sys.maxunicode:
            raise ValueError("impossible character")
        array = numpy.frombuffer(raw, dtype).reshape(shape).copy()
        return array if code == _ARRAY else array[()]
    raise ValueError(f"unknown extension {code}")


_HOOKS = [partial(_raise_extension, depth) for depth in range(MAX_DEPTH + 2)]


def _check(value: Any, depth: int) -> None:
    kind = type(value)
    if kind in CONTAINERS:
        if depth >= MAX_DEPTH:
            raise ValueError("nested too deeply")
        for item in (*value, *value.values()) if kind is dict else value:
            if type(item) not in _LEAVES:
                _check(item, depth + 1)
    elif kind is TypedValue:
        _check([value.data], depth)
    elif kind is msgpack.Timestamp:  # msgpack decodes this one extension by itself
        raise ValueError("unknown extension -1")
