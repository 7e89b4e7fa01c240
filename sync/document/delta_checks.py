"""The first look at a delta, before it is redacted, staged or planned: all of which cost what it expands to."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ...proto.errors import LimitExceeded
from ...proto.limits import INLINE_VALUE_BYTES, MAX_DEPTH, MAX_RECORDS
from ...proto.names import with_plain_keys
from ...proto.tensors import check_streamed, is_streamed
from ...proto.value_types.sizes import Gauge
from ...proto.values import Path, measure, show_path
from .deltas import Add, Append, Atomic, Discard, Insert, Move, Remove, Text

MAX_UPDATE_BYTES = 1 << 30
"""All of an update's values are in memory at once, but for the arrays that are streamed."""
MAX_STREAMED_BYTES = 32 << 30
"""The ids of twice as many chunks would not fit into a node."""
_SMALL = frozenset({float, bool, type(None)})


class _Cost(NamedTuple):
    held_bytes: int
    streamed_bytes: int
    entries: int


def is_small(delta: Mapping[Any, Any]) -> bool:
    """Whether it is one of the usual deltas, which no limit is near and which has no array to stream."""
    if type(delta) is not dict:
        return False
    found: list[Collection[Any]] = [delta.values()]
    room = MAX_DEPTH
    for items in found:  # which grows
        if (room := room - len(items)) < 0:
            return False
        for item in items:
            if (kind := type(item)) is str:
                if len(item) > INLINE_VALUE_BYTES:
                    return False
            elif kind in _SMALL or (kind is int and item.bit_length() <= 64):
                pass
            elif kind is dict:
                found.append(item.values())
            elif kind is Append or kind is list or kind is tuple:
                found.append(item.items if kind is Append else item)
            elif not (kind.__name__ == "ndarray" and 0 < getattr(item, "nbytes", 0) <= INLINE_VALUE_BYTES):
                return False
    return True


def check_delta(delta: Mapping[Any, Any]) -> None:
    """Raises LimitExceeded for what is certain to be too large, in a time that follows the delta's size in memory."""
    if isinstance(delta, Mapping):
        check = _Check()
        for key, value in list(delta.items()):  # the list keeps alive what a Mapping makes on demand
            check.entry(value, key if type(key) is tuple else (key,))


class _Check:
    def __init__(self) -> None:
        self._gauge = Gauge()
        self._dicts: dict[int, _Cost] = {}
        self._held_bytes = self._streamed_bytes = self._entries = self._records = 0

    def entry(self, value: Any, path: Path) -> None:
        kind = type(value)
        self._entries += 1
        if kind is dict and (cost := self._dicts.get(id(value))):
            self._held_bytes += cost.held_bytes
            self._streamed_bytes += cost.streamed_bytes
            self._entries += cost.entries
            self._count_records(cost.entries)
        elif kind is dict and with_plain_keys(value) is not None:
            self._dict(value, path)
        elif kind in (Append, Add, Discard, Insert):
            self._count_records(len(value.items))
            for item in value.items:
                self._value(item, path, may_stream=kind in (Append, Insert))
        elif kind not in _SMALL and kind not in (Remove, Move):
            self._value(value.text if kind is Text else value, path, may_stream=kind is not Text)
        if self._held_bytes > MAX_UPDATE_BYTES:
            raise LimitExceeded(f"one update writes too many bytes; the limit is {MAX_UPDATE_BYTES}. Split it")
        if self._streamed_bytes > MAX_STREAMED_BYTES:
            raise LimitExceeded(f"one update writes too many large arrays; the limit is {MAX_STREAMED_BYTES} bytes")

    def _dict(self, value: dict[Any, Any], path: Path) -> None:
        if len(path) >= MAX_DEPTH:
            raise LimitExceeded(f"the dict at {show_path(path[:6])}… is over {MAX_DEPTH} levels deep, or holds itself")
        held, streamed, entries = self._held_bytes, self._streamed_bytes, self._entries
        for key, item in value.items():
            self.entry(item, (*path, key))
        self._dicts[id(value)] = _Cost(
            self._held_bytes - held, self._streamed_bytes - streamed, self._entries - entries
        )

    def _value(self, value: Any, path: Path, may_stream: bool) -> None:
        plain = value.value if type(value) is Atomic else value
        if may_stream and is_streamed(plain):
            self._streamed_bytes += check_streamed(plain, path)
        else:
            self._held_bytes += measure(plain, path, self._gauge)

    def _count_records(self, count: int) -> None:
        """Of items, and of dicts that were met before. The planner counts the rest, since it skips unchanged leaves."""
        self._records += count
        if self._records > MAX_RECORDS:
            raise too_many_records()


def too_many_records() -> LimitExceeded:
    return LimitExceeded(
        f"one update writes too many records; the limit is {MAX_RECORDS}. "
        "Split it, or wrap a large dict or set in Atomic"
    )
