"""From cells to Python values and conflicts. Every read decodes afresh, so a caller may change what it gets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from typing import Any

from ...proto import values
from ...proto.names import key_order
from ...proto.records import is_reference
from ...proto.values import Path
from .cells import IS_SET, Cell, Option, Shape
from .source import Source


class Marker(Enum):
    DELETE = "DELETE"
    """Deletes a key in a delta. In a conflict or a difference, it stands for the key's absence."""
    UNREADABLE = "UNREADABLE"
    """Stands for a large value whose signed chunks are not a value. Only a faulty member can write one."""

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


def stored_value(stored: bytes, source: Source) -> Any:
    if not is_reference(stored):
        return values.decode(stored)
    data = source.value(stored)
    return Marker.UNREADABLE if data is None else values.decode(data)


def keys(cell: Cell) -> list[Any]:
    return sorted((key for key, child in cell.children.items() if child.visible), key=key_order)


def read(cell: Cell, source: Source) -> Any:
    """The provisional value of a visible cell."""
    return read_option(cell, cell.options()[0], source)


def read_option(cell: Cell, option: Option, source: Source) -> Any:
    shape, write = option
    if shape is Shape.DICT:
        return {key: read(cell.children[key], source) for key in keys(cell)}
    if shape is Shape.DELETED:
        return Marker.DELETE
    if shape is Shape.SET:
        elements = set()
        for member in sorted(_members(cell, option)):
            with suppress(TypeError):  # Decimal(1) and numpy's 1 hash alike, and then refuse to be compared
                elements.add(values.decode(member))
        return elements
    if shape is Shape.LIST:
        return assigned_list(option, source) + appended(cell, source, 0, cell.items.length if cell.items else 0)
    base = stored_value(write.value, source) if write and write.value else 0
    return cell.total.on(base) if shape is Shape.NUMBER and cell.total else base


def assigned_list(option: Option, source: Source) -> list[Any]:
    base = stored_value(option.write.value, source) if option.write and option.write.value else []
    return base if type(base) is list else [Marker.UNREADABLE]


def appended(cell: Cell, source: Source, start: int, stop: int) -> list[Any]:
    return [stored_value(item, source) for item in cell.items.values(source, start, stop)] if cell.items else []


def _members(cell: Cell, option: Option) -> Iterator[bytes]:
    """The elements of an assigned set belong to it alone; added ones belong to every set at the path."""
    rivals = {other.write.position for other in cell.options() if other.shape is Shape.SET and other.write}
    rivals.discard(option.write.position if option.write else 0)
    for member, adders in cell.members.items() if cell.members else ():
        if member != IS_SET and not rivals.issuperset(adders):
            yield member


def equal(one: Any, other: Any) -> bool:
    """Whether two values that were read have the same type and bits."""
    if type(one) is not type(other):
        return False
    if type(one) is Marker:
        return one is other
    if type(one) is list:
        return len(one) == len(other) and all(map(equal, one, other))
    if type(one) is dict and one.keys() == other.keys() and all(type(key) is str for key in one):
        return all(equal(value, other[key]) for key, value in one.items())
    return values.same(values.encode(one), values.encode(other))


def conflicts(cell: Cell, source: Source, path: Path = ()) -> Iterator[tuple[Path, list[tuple[Any, int]]]]:
    """Each path with several values: the provisional one first, each with the position of a node that wrote it."""
    options = cell.options()
    if len(options) > 1:
        candidates: list[tuple[Any, int]] = []
        for option in options:
            value = read_option(cell, option, source)
            if not any(equal(value, other) for other, _ in candidates):
                candidates.append((value, _writer(cell, option, source)))
        if len(candidates) > 1:
            yield path, candidates
    for key in sorted(cell.suspects, key=key_order):
        yield from conflicts(cell.children[key], source, (*path, key))


def _writer(cell: Cell, option: Option, source: Source) -> int:
    if option.write is not None:
        return option.write.position
    if option.shape is Shape.DICT:
        child = cell.children[keys(cell)[0]]
        return _writer(child, child.options()[0], source)
    if option.shape is Shape.NUMBER and cell.total:
        return cell.total.newest
    if option.shape is Shape.LIST and cell.items:
        return cell.items.last
    adders = [adder for adders in (cell.members or {}).values() for adder in adders]
    newest = adders[0]
    for adder in set(adders):
        newest = adder if source.graph.older(newest, adder) else newest
    return newest


def differences(before: Cell, after: Cell, source: Source, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """The innermost paths whose values differ. What two documents share is passed over unread."""
    if before is after:
        return
    if not path or all(cell.visible and cell.options()[0].shape is Shape.DICT for cell in (before, after)):
        for key in sorted({*before.children.keys(), *after.children.keys()}, key=key_order):
            yield from differences(before.at((key,)), after.at((key,)), source, (*path, key))
        return
    old, new = (read(cell, source) if cell.visible else Marker.DELETE for cell in (before, after))
    if not equal(old, new):
        yield path, old, new
