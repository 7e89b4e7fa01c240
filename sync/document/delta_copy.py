"""Copying a delta that will be written later, since its caller may go on to change the lists and arrays in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...proto import values
from ...proto.errors import InvalidValue, LimitExceeded
from ...proto.limits import MAX_DEPTH
from ...proto.value_types.sizes import BUFFERS
from ...proto.value_types.typed_value import TypedValue
from .deltas import (
    DELETE,
    Add,
    Advance,
    Allot,
    Append,
    Atomic,
    Discard,
    Give,
    Increment,
    Insert,
    Max,
    Min,
    Move,
    Patch,
    Remove,
    Spend,
    Text,
)

_OBJECT_BYTES = 32
_FIXED = frozenset({float, bool, type(None)})


def copy_delta(delta: Mapping[Any, Any], most_bytes: int) -> tuple[dict[Any, Any], int]:
    """The copy, and about the memory that it holds. Raises InvalidValue for a type that cannot be stored."""
    if type(delta) is not dict and not isinstance(delta, Mapping):
        raise InvalidValue(f"a delta is a dict of changes, not a {type(delta).__name__}")
    copier = _Copier(most_bytes)
    copy = copier.copy(delta if type(delta) is dict else dict(delta), 0)
    return copy, copier.size_bytes


class _Copier:
    __slots__ = ("_most_bytes", "size_bytes")

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self.size_bytes = most_bytes, 0

    def _count(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        if self.size_bytes > self._most_bytes:
            raise LimitExceeded(f"the delta is larger than the queue's max_bytes, {self._most_bytes}: use update")

    def copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is bytes:
            self._count(len(value) if kind is bytes or value.isascii() else value.__sizeof__())
            return value
        if kind is int:
            self._count(value.bit_length() >> 3)
            return value
        if depth > 2 * MAX_DEPTH + 2:  # a path, and then a value
            raise LimitExceeded(f"the delta is nested more than {MAX_DEPTH} levels deep, or holds itself")
        depth += 1
        if kind is dict:
            size_bytes = _OBJECT_BYTES * (2 * len(value) + 1)
            for key in value:
                if type(key) is str and key.isascii():
                    size_bytes += len(key)
                else:
                    self.copy(key, depth)  # only to count it
            self._count(size_bytes)
            return {key: item if type(item) in _FIXED else self.copy(item, depth) for key, item in value.items()}
        if kind is list or kind is tuple or kind is set or kind is frozenset:
            self._count(_OBJECT_BYTES * (len(value) + 1))
            if _FIXED.issuperset(map(type, value)):
                return kind(value)
            return kind([self.copy(item, depth) for item in value])
        if kind is Append or kind is Add or kind is Discard:
            return kind(*[self.copy(item, depth) for item in value.items])
        if kind is Insert:
            return Insert(*[self.copy(item, depth) for item in (value.index, *value.items)])
        if kind is Allot and isinstance(value.shares, Mapping):
            return Allot(self.copy(dict(value.shares), depth))
        if kind is slice or kind is range or value is Ellipsis:  # in a patch's index
            return value
        if kind in (Atomic, Text, Increment, Remove, Move, Allot, Spend, Give, Max, Min, Advance, Patch):
            return kind(*[self.copy(field, depth) for field in vars(value).values()])
        if kind is TypedValue:
            return TypedValue(value.name, self.copy(value.data, depth))
        if kind in BUFFERS:
            self._count(memoryview(value).nbytes)
            return values.decode(values.encode(value))
        if kind.__module__ == "numpy" and hasattr(value, "nbytes") and not value.dtype.hasobject:
            self._count(value.nbytes)
            return value.copy() if value.dtype.kind == "V" or kind.__name__ == "ndarray" else value
        if kind not in _FIXED and value is not DELETE:
            self._count(len(values.encode(value)))  # the other types that it takes never change
        return value
