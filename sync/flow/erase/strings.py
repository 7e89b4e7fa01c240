"""The text inside a value, and whether it holds the text that is sought."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from math import isfinite
from typing import Any
from urllib.parse import unquote, unquote_plus
from uuid import UUID

import msgpack

from ....proto.value_types.sizes import BUFFERS, CONTAINERS
from ....proto.value_types.typed_value import TypedValue

_ESCAPE = re.compile(
    r"(?:\\u[0-9a-fA-F]{4})+|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|(?:\\x[0-9a-fA-F]{2})+|\\[\\/\"'bfnrt]"
)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_LATIN = {0xDC00 + byte: byte for byte in range(128, 256)}
_ESCAPED_TIMES = 3
"""JSON inside JSON inside JSON: a tool's output in a message in a transcript."""
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")
_WINDOW = 1 << 20
_MAX_NUMBER_BITS = 4096
_MAX_PACKED_BYTES = 1 << 20  # unpacked, it can take seventy times as much
_MAX_PACKED_LEVELS = 32


def leaves(value: Any) -> Iterator[Any]:
    """Everything in a value that is no container, dict keys included. Arrays of numbers are left out."""
    kind = type(value)
    if kind in CONTAINERS:
        for item in (*value, *value.values()) if kind is dict else value:
            yield from leaves(item)
    elif kind is TypedValue:
        yield from leaves([value.name, value.data])
    elif kind in BUFFERS:
        if memoryview(value).itemsize == 1:
            yield bytes(value)
    elif kind.__module__ != "numpy":
        yield value
    elif value.dtype.names:
        for name in value.dtype.names:
            yield name
            yield from leaves(value[name])
    elif value.dtype.kind in "SUV" or (not value.ndim and value.dtype.kind in "iu"):
        yield from leaves(value.tolist())
    elif not value.ndim and value.dtype.kind == "f":
        yield float(str(value))  # as it prints: widening a float32 would add digits
    elif not value.ndim and value.dtype.kind == "M" and isinstance(time := value.tolist(), date):
        yield time


def unpacked(data: bytes, levels: int = _MAX_PACKED_LEVELS) -> Any:
    """Bytes that are a msgpack list or map, as frameworks store them, opened all the way down. Others as they are."""
    if not data or len(data) > _MAX_PACKED_BYTES or not (0x80 <= data[0] <= 0x9F or 0xC7 <= data[0] <= 0xDF):
        return data
    try:
        value = msgpack.unpackb(data, use_list=False, strict_map_key=False)
        return _opened(value, levels) if isinstance(value, tuple | dict) else data
    except (ValueError, TypeError):
        return data


def _opened(value: Any, levels: int) -> Any:
    if not levels:
        raise ValueError("nested too deeply")
    if type(value) is dict:
        return {_opened(key, levels - 1): _opened(item, levels - 1) for key, item in value.items()}
    if type(value) is msgpack.ExtType:
        return unpacked(value.data, levels - 1)
    if type(value) is tuple:
        return tuple(_opened(item, levels - 1) for item in value)
    return unpacked(value, levels - 1) if type(value) is bytes else value


def windows(leaf: str | bytes, overlap: int) -> Iterator[str]:
    """A long string in overlapping pieces, so that a search needs little memory. Bytes are read as UTF-8."""
    for start in range(0, max(len(leaf) - overlap, 1), _WINDOW):
        piece = leaf[start : start + _WINDOW + overlap]
        yield piece if isinstance(piece, str) else piece.decode(errors="replace")


def readings(text: str) -> Iterator[str]:
    """The text as it is, and with the escapes of JSON, of Python and of URLs undone."""
    for _ in range(_ESCAPED_TIMES + 1):
        yield text
        yield from _unquoted(text)
        if "\\" not in text or text == (text := _ESCAPE.sub(_unescaped, text)):
            return


def _unquoted(text: str) -> Iterator[str]:
    """A URL can be a parameter of another, and a form writes a space as a plus."""
    for _ in range(_ESCAPED_TIMES):
        if "+" in text:
            yield unquote_plus(text)
        if "%" not in text or text == (text := unquote(text)):
            return
        yield text


def _unescaped(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[1] == "u":
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "surrogatepass")
    if escape[1] == "x":  # the repr of bytes, or else of a str
        return bytes.fromhex(escape.replace("\\x", "")).decode(errors="surrogateescape").translate(_LATIN)
    return chr(int(escape[2:], 16)) if escape[1] == "U" else _CONTROLS.get(escape[1], escape[1])


class Sought:
    """Strings and bytes hold a text anywhere, in any case. A number, date or UUID must equal it as a whole."""

    def __init__(self, text: str) -> None:
        self._forms = {
            form.casefold() for form in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
        }
        self._number = Decimal(text) if _NUMBER.fullmatch(text) else None
        self.reach = 32 * max(map(len, self._forms))
        """No copy is longer, however it is escaped."""

    def in_text(self, text: str) -> bool:
        return any(form in folded for folded in map(str.casefold, readings(text)) for form in self._forms)

    def in_value(self, value: Any) -> bool:
        return any(map(self._in_leaf, leaves(value)))

    def _in_leaf(self, leaf: Any) -> bool:
        kind = type(leaf)
        if kind is str or kind is bytes:
            if any(map(self.in_text, windows(leaf, self.reach))):
                return True
            inner = unpacked(leaf) if kind is bytes else leaf
            return inner is not leaf and any(self._in_leaf(one) for one in leaves(inner) if type(one) is not bytes)
        if isinstance(leaf, date):
            return not self._forms.isdisjoint((str(leaf), leaf.isoformat().casefold()))
        if kind in (float, Decimal, UUID) or (kind is int and leaf.bit_length() <= _MAX_NUMBER_BITS):
            return str(leaf).casefold() in self._forms or self._equals(leaf)
        return False

    def _equals(self, leaf: float | Decimal | UUID) -> bool:
        """JSON and spreadsheets turn 483920 into 483920.0, and 12.50 into 12.5."""
        if self._number is None or (type(leaf) is Decimal and not leaf.is_finite()):
            return False
        return isfinite(leaf) and leaf == float(self._number) if type(leaf) is float else leaf == self._number

    def places(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each copy starts and stops. Escapes and case change lengths, so they are found by halving."""
        done = 0
        while done < len(text):
            piece = text[done : done + 2 * self.reach]
            if not self.in_text(piece):
                done += self.reach
                continue
            low, stop = 0, len(piece)
            while stop - low > 1:
                middle = (low + stop) // 2
                low, stop = (low, middle) if self.in_text(piece[:middle]) else (middle, stop)
            start, high = 0, stop
            while high - start > 1:
                middle = (start + high) // 2
                start, high = (middle, high) if self.in_text(piece[middle:stop]) else (start, middle)
            yield done + start, done + stop
            done += start + 1
