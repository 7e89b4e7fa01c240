"""`array.array` and `memoryview` as bytes that mean the same on every machine."""

from __future__ import annotations

import sys
from array import array
from typing import Any

_CODES = tuple("bBhHiIlLqQfd")
_LONG_IS_WIDE = array("l").itemsize == 8


def buffer_fields(value: Any) -> list[Any]:
    """Its type code, shape and little-endian bytes. Raises ValueError if it could not come back."""
    view = memoryview(value)
    code = view.format.removeprefix("@")
    if code not in _CODES or (view.ndim != 1 and 0 in (view.shape or ())):
        raise ValueError(f"of the format {code!r} and the shape {view.shape} is not supported: use bytes, str or numpy")
    return [
        code if _LONG_IS_WIDE else {"l": "i", "L": "I"}.get(code, code),
        list(view.shape or ()),
        _little(code, view.tobytes()),
    ]


def make_buffer(is_view: bool, code: str, shape: list[int], data: bytes) -> Any:
    if code not in _CODES or type(data) is not bytes or type(shape) is not list:
        raise ValueError("not a buffer")
    native: Any = code if _LONG_IS_WIDE else {"l": "q", "L": "Q"}.get(code, code)
    data = _little(native, data)
    if is_view and len(shape) != 1:
        return memoryview(bytearray(data)).cast(native, shape)
    made = memoryview(bytearray(data)).cast(native) if is_view else array(native, data)
    if [len(made)] != shape:
        raise ValueError("a buffer's shape does not fit its bytes")
    return made


def _little(code: str, data: bytes) -> bytes:
    if sys.byteorder == "little":
        return data
    (swapped := array(code, data)).byteswap()
    return swapped.tobytes()
