"""How large a value will be once it is encoded, found without encoding it.

A value may hold one object many times, so a few bytes of memory can stand for terabytes. Each container is measured
once, however often it is met.
"""

from __future__ import annotations

import math
from array import array
from decimal import Decimal
from itertools import chain
from typing import Any

from ..limits import MAX_DEPTH, MAX_VALUE_BYTES
from .typed_value import TypedValue

MAX_REPEATED_CONTAINERS = 1 << 22
"""An empty list takes one byte to store and seventy to read, so sizes alone would let too many through."""
CONTAINERS = frozenset({list, dict, tuple, set, frozenset})
BUFFERS = frozenset({bytearray, memoryview, array})
_FIXED_BYTES = {float: 9, bool: 1, type(None): 1}
_LONG = 32  # from here on, looking at all items' types at once is quicker than a loop
_WINDOW_CHARS = 1 << 20


class TooLarge(Exception):
    """`keys` leads to the place, innermost first."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.keys: list[Any] = []


class Gauge:
    """Measures values that stay alive and unchanged for as long as it is used."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, int]] = {}  # by id: bytes, and containers
        self._containers = self._repeated = 0

    def measure(self, value: Any) -> int:
        """A lower bound of the encoded size, short only by headers. Raises TooLarge if one value cannot be so large."""
        size = self._size(value, 0)
        if size > MAX_VALUE_BYTES:
            raise TooLarge(f"it takes at least {size} bytes; the limit is {MAX_VALUE_BYTES}")
        return size

    def _size(self, value: Any, depth: int) -> int:
        kind = type(value)
        if kind is bytes or (kind is str and value.isascii()):
            return len(value) + 1
        if kind is int:
            return int(value.bit_length()) // 8 + 1
        if kind in _FIXED_BYTES:
            return _FIXED_BYTES[kind]
        if kind is TypedValue and depth < MAX_DEPTH:
            return self._size(value.data, depth + 1)
        if known := self._known.get(id(value)):
            self._repeat(known[1])
            return known[0]
        before = self._containers
        size = self._container(value, depth) if kind in CONTAINERS else self._leaf(value)
        if size > _LONG or self._containers > before + 1:  # the rest is quicker to measure than to remember
            self._known[id(value)] = size, self._containers - before
        return size

    def _repeat(self, containers: int) -> None:
        self._containers += containers
        self._repeated += containers
        if self._repeated > MAX_REPEATED_CONTAINERS:
            raise TooLarge(
                f"it holds the same containers again and again; the limit is {MAX_REPEATED_CONTAINERS} repeats"
            )

    def _container(self, value: Any, depth: int) -> int:
        if depth >= MAX_DEPTH:  # encoding refuses it, as soon as it gets here
            return 1
        self._containers += 1
        is_dict = type(value) is dict
        if len(value) >= _LONG and not is_dict:
            kinds = set(map(type, value))
            if kinds == {float}:
                return 9 * len(value)
            if kinds == {int}:
                return max(len(value), sum(map(int.bit_length, value)) // 8)
        size = 1
        for item in chain(value, value.values()) if is_dict else value:
            try:
                size += len(item) + 1 if type(item) is str and item.isascii() else self._size(item, depth + 1)
            except TooLarge as error:
                places = value.items() if is_dict else enumerate(value)
                error.keys += [key for key, one in places if one is item][:1]
                raise
        return size

    def _leaf(self, value: Any) -> int:
        kind = type(value)
        if kind is str:
            windows = (value[at : at + _WINDOW_CHARS] for at in range(0, len(value), _WINDOW_CHARS))
            return sum(len(window.encode(errors="surrogatepass")) for window in windows) + 1
        if kind in BUFFERS:
            return memoryview(value).nbytes + 1
        if kind is Decimal:
            return len(str(value))
        if kind.__module__ != "numpy" or not hasattr(value, "nbytes"):
            return 1
        if not value.size and value.dtype.kind in "SUV":  # a search makes a list of each row, even an empty one
            self._repeat(math.prod(filter(None, value.shape)))
        return int(value.nbytes) + 1
