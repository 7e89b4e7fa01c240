"""Yjs's version 1 updates, as far as a plain text and a map of strings need them. Anything else is refused.

A corrupt update can make pycrdt panic or go wrong silently, so it gets only what was read here and written anew.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...edge import InvalidValue, LimitExceeded, MalformedMessage

MAX_PARTS = 200_000
"""Items and deleted ranges in one update."""

DELETED, STRING, VALUES = 1, 4, 8
_SKIP, _STRING_VALUE = 10, 119
_HAS_LEFT, _HAS_RIGHT, _HAS_KEY = 0x80, 0x40, 0x20
NOT_PLAIN = "only plain text in getText('text'), and strings in getMap('flowstate'), can be kept"

Id = tuple[int, int]
"""A client and its clock, which counts UTF-16 code units."""
Range = tuple[int, int, int]
"""A client, and the clocks at which to start and stop."""


class Item(NamedTuple):
    client: int
    clock: int
    length: int
    left: Id | None
    right: Id | None
    root: str | None
    """Given, like `key`, only by an item without neighbours."""
    key: str | None
    kind: int
    content: bytes


class Update(NamedTuple):
    items: list[Item]
    deleted: list[Range]


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise MalformedMessage("a Yjs message is cut off")
        return self._data[start : self._at]

    def number(self) -> int:
        value = 0
        for shift in range(0, 56, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80 and value < 1 << 53:
                return value
        raise MalformedMessage("a number in a Yjs message is too large")

    def block(self) -> bytes:
        return self.take(self.number())

    def string(self) -> str:
        try:
            return self.block().decode()
        except UnicodeDecodeError:
            raise MalformedMessage("a string in a Yjs message is not UTF-8") from None

    def end(self) -> None:
        if self._at != len(self._data):
            raise MalformedMessage("a Yjs message goes on after its end")


def numbers(*values: int) -> bytes:
    data = bytearray()
    for value in values:
        while value > 0x7F:
            data.append(value & 0x7F | 0x80)
            value >>= 7
        data.append(value)
    return bytes(data)


def block(data: bytes) -> bytes:
    return numbers(len(data)) + data


def decode(data: bytes) -> Update:
    reader, update, parts = Reader(data), Update([], []), 0

    def count() -> range:
        nonlocal parts
        parts += (number := reader.number())
        if parts > MAX_PARTS:
            raise LimitExceeded(f"a Yjs update has over {MAX_PARTS} parts")
        return range(number)

    for _ in count():
        items, client, clock = count(), reader.number(), reader.number()
        for _ in items:
            if (info := reader.take(1)[0]) == _SKIP:
                clock += reader.number()
            else:
                update.items.append(item := _read_item(reader, info, client, clock))
                clock += item.length
    for _ in count():
        client = reader.number()
        for _ in count():
            start = reader.number()
            update.deleted.append((client, start, start + reader.number()))
    reader.end()
    return update


def _read_item(reader: Reader, info: int, client: int, clock: int) -> Item:
    if (kind := info & 0x1F) not in (DELETED, STRING, VALUES):
        raise InvalidValue(NOT_PLAIN)
    left = (reader.number(), reader.number()) if info & _HAS_LEFT else None
    right = (reader.number(), reader.number()) if info & _HAS_RIGHT else None
    root = key = None
    if left is None and right is None:
        if reader.number() != 1:  # its parent is a nested type
            raise InvalidValue(NOT_PLAIN)
        root, key = reader.string(), reader.string() if info & _HAS_KEY else None
    if kind == STRING:
        text = reader.string()
        length, content = len(text.encode("utf-16-le")) // 2, text.encode()
    elif kind == DELETED:
        length, content = reader.number(), b""
    elif reader.number() == 1 and reader.take(1)[0] == _STRING_VALUE:
        length, content = 1, reader.string().encode()
    else:
        raise InvalidValue(NOT_PLAIN)
    if not length:
        raise MalformedMessage("a Yjs update has an empty item")
    return Item(client, clock, length, left, right, root, key, kind, content)


def encode(items: Iterable[Item], deleted: Iterable[Range]) -> bytes:
    """Each client's items must follow one another without a gap."""
    runs: dict[int, list[Item]] = {}
    for item in items:
        runs.setdefault(item.client, []).append(item)
    ranges: dict[int, list[bytes]] = {}
    for client, start, stop in deleted:
        ranges.setdefault(client, []).append(numbers(start, stop - start))
    parts = [numbers(len(runs))]
    for client, run in sorted(runs.items(), reverse=True):
        parts += numbers(len(run), client, run[0].clock), *map(_written, run)
    parts.append(numbers(len(ranges)))
    for client, written in ranges.items():
        parts += numbers(client, len(written)), *written
    return b"".join(parts)


def _written(item: Item) -> bytes:
    info = item.kind | _HAS_LEFT * bool(item.left) | _HAS_RIGHT * bool(item.right) | _HAS_KEY * (item.key is not None)
    data = bytes([info]) + numbers(*item.left or (), *item.right or ())
    if item.root is not None:
        data += numbers(1) + block(item.root.encode()) + (b"" if item.key is None else block(item.key.encode()))
    if item.kind == DELETED:
        return data + numbers(item.length)
    return data + (numbers(1, _STRING_VALUE) if item.kind == VALUES else b"") + block(item.content)
