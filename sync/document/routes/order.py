"""The order of an edited list, from the live records of its items."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ....proto import values
from ....proto.records import Kind, Operation
from ....proto.routes import Place, Rank, is_item
from ....proto.values import Path
from ..cells import Cell, Write, origin_of

_PLACE, _ITEM = Kind.PLACE, Kind.ITEM


class Entry(NamedTuple):
    """One reading of an item. Entries sort in list order."""

    rank: Rank
    step: bytes
    value: bytes | None
    """None if it is removed."""
    moves: int
    position: int


@lru_cache(maxsize=1 << 15)
def _place(data: bytes) -> Place:
    return Place.of(values.decode(data))


def readings(step: bytes, item: Cell, origin: int) -> list[Entry]:
    """The provisional one first. A record that only repeats an item gives way to any move, and to a removal."""
    if len(item.writes) == 2:  # nearly every item, so a long list's time goes here
        placed, given = item.writes
        if placed.kind is _PLACE and given.kind is _ITEM and placed.position == given.position and placed.value:
            place = _place(placed.value)
            if place.origin == origin and given.value:
                return [Entry(place.rank, step, given.value, place.moves, placed.position)]
    moved, repeated, removed = list[Entry](), list[Entry](), list[Entry]()
    for position, kind, data, *_ in reversed(item.writes):
        if kind is Kind.DELETE and data is not None:
            removed.append(Entry((), step, None, 0, position))
        elif kind is Kind.PLACE and data and (place := _place(data)).origin == origin:
            own = [one.value for one in item.writes if one.kind is Kind.ITEM and one.position == position and one.value]
            if own:
                entry = Entry(place.rank, step, min(own), place.moves, position)
                (moved if place.is_move else repeated).append(entry)
    if repeated and not removed:
        best = min(repeated, key=lambda entry: (-entry.moves, entry.rank))
        if all(best.moves >= one.moves for one in moved):
            moved.append(best)
    return moved + removed[:1] if moved else []


def appends_present(records: Iterable[Operation], path: Path) -> bytes:
    """A byte for each of a node's appends to a list: 0 if it is erased."""
    return bytes(value is not None for kind, at, value in records if kind is Kind.APPEND and at == path)


def items_of(cell: Cell, mark: Write) -> list[list[Entry]]:
    """The readings of each item of the list that a LIST record stands for, in list order."""
    origin = origin_of(mark)
    found = (readings(step, item, origin) for step, item in cell.children.items() if is_item(step))
    return sorted(filter(None, found), key=lambda entries: entries[0][:2])


def versions(items: list[list[Entry]]) -> list[tuple[list[bytes], int]]:
    """If any item is disputed, the lists with each one's first reading, its second, and so on, and a node for each."""
    found = []
    disputed = [entries for entries in items if len(entries) > 1]
    for number in range(max(map(len, disputed), default=0)):
        chosen = sorted((entries[min(number, len(entries) - 1)] for entries in items), key=lambda entry: entry[:2])
        writer = next(entries[number].position for entries in disputed if number < len(entries))
        found.append(([entry.value for entry in chosen if entry.value], writer))
    return found
