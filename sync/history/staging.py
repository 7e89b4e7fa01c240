"""Storing a delta's large arrays ahead of its node, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...proto.errors import FlowStateError
from ...proto.limits import MAX_DEPTH
from ...proto.names import with_plain_keys
from ...proto.records import Reference
from ...proto.tensors import array_parts, form_of, is_streamed
from ...proto.values import Path
from ..document.deltas import Append, Atomic, Insert, Stored
from .open_flow import OpenFlow


def has_large_array(value: Any, depth: int = 0) -> bool:
    """Among what becomes a record of its own."""
    kind = type(value)
    if kind in (Append, Insert) and depth:
        return any(map(is_streamed, value.items))
    if kind is not dict and (depth or not isinstance(value, Mapping)):
        return bool(depth) and is_streamed(value.value if kind is Atomic else value)
    for item in value.values() if depth < MAX_DEPTH else ():
        if type(item) not in (str, int, float) and has_large_array(item, depth + 1):
            return True
    return False


class Staging:
    def __init__(self, flow: OpenFlow) -> None:
        self._flow = flow
        self._chunks: list[bytes] = []

    def staged(self, delta: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: self._replaced(value, key if type(key) is tuple else (key,)) for key, value in delta.items()}

    def abandon(self) -> None:
        with suppress(FlowStateError), self._flow.database.write(durable=False, flows=[self._flow.name]):
            self._flow.database.skip_zeroing()
            self._flow.chunks.drop_unused(self._chunks)

    def _replaced(self, value: Any, path: Path) -> Any:
        if type(value) is dict and len(path) < MAX_DEPTH and with_plain_keys(value) is not None:
            return {key: self._replaced(item, (*path, key)) for key, item in value.items()}
        if type(value) in (Append, Insert):
            items = (self._store(item, path) if is_streamed(item) else item for item in value.items)
            return Append(*items) if type(value) is Append else Insert(value.index, *items)
        plain = value.value if type(value) is Atomic else value
        return self._store(plain, path) if is_streamed(plain) else value

    def _store(self, array: Any, path: Path) -> Stored:
        parts: Iterator[bytes] = array_parts(array, path)
        start, first = len(self._chunks), next(parts)
        self._chunks += self._flow.chunks.add([first])
        for part in parts:
            self._chunks += self._flow.chunks.add([part])
        return Stored(Reference(len(first) + array.nbytes, form_of(first), self._chunks[start:]).encode())
