"""The order of an edited list, from the live records of its items."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ....proto import values
from ....proto.records import Kind
from ....proto.routes import Place, is_item
from ..cells import Cell, Write, origin_of


class Entry(NamedTuple):
    """One reading of an item. Entries sort in list order."""

    rank: int
    step: bytes
    value: bytes | None
    """None if it is removed."""
    moves: int
    position: int


@lru_cache(maxsize=1 << 15)
def _place(data: bytes) -> Place:
    return Place(*values.decode(data))


def readings(step: bytes, item: Cell, origin: int) -> list[Entry]:
    """The provisional one first. A record that only repeats an item gives way to any move, and to a removal."""
    moved, repeated, removed = list[Entry](), list[Entry](), list[Entry]()
    for position, kind, data, *_ in reversed(item.writes):
        if kind is Kind.DELETE and data is not None:
            removed.append(Entry(0, step, None, 0, position))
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
