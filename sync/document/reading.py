"""From cells to Python values and conflicts. Every read decodes afresh, so a caller may change what it gets."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from ...proto import values
from ...proto.names import key_order
from ...proto.records import Kind, is_reference, may_refer
from ...proto.tensors import patchable
from ...proto.values import Path
from .cells import Cell, Option, Shape
from .combining.totals import Total
from .members import IS_SET, NO_MEMBERS
from .routes.order import items_of, versions
from .source import ValueSource


class Marker(Enum):
    DELETE = "DELETE"
    """Deletes a key in a delta. In a conflict or a difference, it stands for the key's absence."""
    UNREADABLE = "UNREADABLE"
    """Stands for a large value that a faulty member wrote. In a conflict it is also a tensor that is not here, or an
    edit of a text that was erased, or a patch of an array that was replaced by another shape. A patch that outlives
    the deletion of its array reads as this too."""

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


class Unfetched(NamedTuple):
    """Stands for a bulk value that is not here, while conflicts are worked out."""

    reference: bytes


def without_unfetched(value: Any) -> Any:
    if type(value) is dict:
        return {key: without_unfetched(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(without_unfetched, value))
    return Marker.UNREADABLE if type(value) is Unfetched else value


def stored_value(stored: bytes, source: ValueSource) -> Any:
    return source.large(stored, Marker.UNREADABLE) if is_reference(stored) else values.decode(stored)


def keys(cell: Cell) -> list[Any]:
    return sorted((key for key, child in cell.children.items() if child.visible), key=key_order)


def read(cell: Cell, source: ValueSource) -> Any:
    """The provisional value of a visible cell."""
    return read_option(cell, cell.options()[0], source)


def read_option(cell: Cell, option: Option, source: ValueSource) -> Any:
    shape, write = option
    if shape is Shape.DICT:
        return {key: read(cell.children[key], source) for key in keys(cell)}
    if shape is Shape.DELETED:
        return Marker.DELETE
    if shape is Shape.UNREADABLE:
        return Marker.UNREADABLE
    if shape is Shape.SET:
        shared, own = _members(cell)
        return _set_of(shared + own.get(write.position if write else 0, []))
    if shape is Shape.LIST:
        return first_items(cell, option, source) + _all_appended(cell, source)
    if shape is Shape.VALUE and write and write.value and cell.total and cell.total.patches:
        return _patched(cell.total, write.value, source)
    base = stored_value(write.value, source) if write and write.value else 0
    return cell.total.counter.on(base) if shape is Shape.NUMBER and cell.total and cell.total.counter else base


def _patched(total: Total, stored: bytes, source: ValueSource, side: int = 0) -> Any:
    value = source.large(stored, Marker.UNREADABLE, whole=True) if is_reference(stored) else values.decode(stored)
    if type(value) is Unfetched:
        return Unfetched(stored + values.encode(side))  # the sides differ, whatever the rest of the array holds
    if type(value).__name__ == "ndarray" and (patches := total.patches.get((value.dtype.str, value.shape))):
        array = value if value.flags.writeable and value.flags.c_contiguous else value.copy()
        return patches.onto(array, patches.disputes(source.graph.older), side)
    return value


def _patch_conflicts(cell: Cell, total: Total, source: ValueSource) -> tuple[dict[bytes, int], list[tuple[Any, int]]]:
    """Who won in each assigned array with disputed cells; and the other sides, then the patches that fit no array."""
    winners, sides, strays = {}, [], dict(total.patches)
    assigned: dict[bytes, int] = {}
    for _, write in cell.options():
        if write and write.value and write.kind is Kind.SET:
            assigned.setdefault(write.value, write.position)
    for stored, position in assigned.items():
        head = source.head(stored)
        for layout in total.patches.keys() & {patchable(head)} if head else total.patches:  # unknown, so any may fit
            strays.pop(layout, None)
            disputes = total.patches[layout].disputes(source.graph.older).values()
            writers = {side: at for found in reversed(disputes) for side, (_, at) in enumerate(found)}
            if writers:
                winners[stored] = writers.pop(0)
                sides += [(_patched(total, stored, source, side), at) for side, at in writers.items()]
            if cell.was_replaced(total.patches[layout]):
                winners.setdefault(stored, total.patches[layout].newest)
                sides.append((stored_value(stored, source), position))
    return winners, sides + [(Marker.UNREADABLE, strays[layout].newest) for layout in sorted(strays)]


def _all_appended(cell: Cell, source: ValueSource) -> list[Any]:
    return appended(cell, source, 0, cell.items.length if cell.items else 0)


def first_items(cell: Cell, option: Option, source: ValueSource) -> list[Any]:
    """Those of a list that come before its appended ones."""
    if option.write and option.write.kind is Kind.LIST:
        return [stored_value(entries[0].value or b"", source) for entries in items_of(cell, option.write)]
    return assigned_list(option, source)


def assigned_list(option: Option, source: ValueSource) -> list[Any]:
    base = stored_value(option.write.value, source) if option.write and option.write.value else []
    return base if type(base) is list else [Marker.UNREADABLE]


def appended(cell: Cell, source: ValueSource, start: int, stop: int) -> list[Any]:
    found: list[Any] = []
    for page in cell.items.values(source, start, stop) if cell.items else ():
        joined = b"".join([b"\xdd", len(page).to_bytes(4), *page])  # as one msgpack array
        large = may_refer(joined) and any(map(is_reference, page))
        found += [stored_value(item, source) for item in page] if large else values.decode(joined)
    return found


def _members(cell: Cell) -> tuple[list[bytes], dict[int, list[bytes]]]:
    """Added elements belong to every set at the path, and those of an assigned set to its node's alone."""
    shared: list[bytes] = []
    own: dict[int, list[bytes]] = {
        write.position: [] for shape, write in cell.options() if shape is Shape.SET and write
    }
    for member, adders in cell.members.items() if cell.members else ():
        if member == IS_SET:
            continue
        if all(adder in own for adder in adders):
            for adder in adders:
                own[adder].append(member)
        else:
            shared.append(member)
    return shared, own


def _set_of(members: Iterable[bytes]) -> set[Any]:
    elements = set()
    for member in sorted(members):
        with suppress(TypeError):  # Decimal(1) and numpy's 1 hash alike, and then refuse to be compared
            elements.add(values.decode(member))
    return elements


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, Marker | Unfetched):
        return value
    if type(value) is list:
        return tuple(map(_fingerprint, value))
    if type(value) is dict:
        return frozenset((values.encode(key), _fingerprint(item)) for key, item in value.items())
    return values.canonical(value)


def equal(one: Any, other: Any) -> bool:
    """Whether two values that were read have the same type and bits. The order of a dict's keys does not count."""
    if type(one) is not type(other) or (type(one) in (list, dict) and len(one) != len(other)):
        return False
    return _fingerprint(one) == _fingerprint(other)


def _disputed(cell: Cell, option: Option, source: ValueSource) -> list[tuple[Any, int]]:
    """The versions of an edited list in which concurrent edits of one item disagree."""
    if not (option.write and option.write.kind is Kind.LIST and len(cell.suspects)):
        return []
    return [
        ([stored_value(item, source) for item in listed] + _all_appended(cell, source), position)
        for listed, position in versions(items_of(cell, option.write))
    ]


def candidates(cell: Cell, source: ValueSource, of_items: bool = True) -> list[tuple[Any, int]]:
    """A cell's distinct values, if it may have several, each with a node that wrote it."""
    shared, own = _members(cell)
    winners, sides = _patch_conflicts(cell, cell.total, source) if cell.total and cell.total.patches else ({}, [])
    distinct: dict[Hashable, Option] = {}  # equal assignments are read once, with all that lies on top of them
    for option in cell.options():
        shape, write = option
        members = frozenset(own.get(write.position, ())) if write else None
        distinct.setdefault((shape, write and write.value, members), option)
    found: dict[Hashable, tuple[Any, int]] = {}
    for option in distinct.values():
        disputed = _disputed(cell, option, source) if of_items else []
        for value, position in disputed:
            found.setdefault(_fingerprint(value), (value, position))
        if disputed or (len(distinct) == 1 and not sides):
            continue
        if option.shape is Shape.SET and option.write:
            value = _set_of(shared + own[option.write.position])
        else:
            value = read_option(cell, option, source)
        if (key := _fingerprint(value)) not in found:
            stored = option.write and option.write.value
            found[key] = value, winners.get(stored or b"") or writer(cell, option, source)
    for side in sides if found else ():
        found.setdefault(_fingerprint(side[0]), side)
    return list(found.values())


def conflicts(cell: Cell, source: ValueSource, path: Path = ()) -> Iterator[tuple[Path, list[tuple[Any, int]]]]:
    """Each path with several values: the provisional one first, each with the position of a node that wrote it."""
    if cell.suspect and len(found := candidates(cell, source)) > 1:
        yield path, found
    for key in sorted(cell.suspects, key=key_order):
        yield from conflicts(cell.children[key], source, (*path, key))


def writer(cell: Cell, option: Option, source: ValueSource) -> int:
    """The position of a node that wrote this reading."""
    if option.write is not None:
        return option.write.position
    if option.shape is Shape.DICT:
        child = cell.children[keys(cell)[0]]
        return writer(child, child.options()[0], source)
    if option.shape is Shape.NUMBER and cell.total and cell.total.counter:
        return cell.total.counter.newest
    if option.shape is Shape.LIST and cell.items:
        return cell.items.last
    adders = [adder for _, adders in (cell.members or NO_MEMBERS).items() for adder in adders]
    newest = adders[0]
    for adder in set(adders):
        newest = adder if source.graph.older(newest, adder) else newest
    return newest


def differences(before: Cell, after: Cell, source: ValueSource, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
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
