"""The records of a list that is edited in place. Each item has a path of its own: the list's, and then its id."""

from __future__ import annotations

from typing import Any, NamedTuple

ITEM_PREFIX, ITEM_ID_BYTES = b"\xff\xfe\x00\x01", 12
VERBS = "keep", "insert", "remove", "move"
MAX_PLACE = 1 << 320
MAX_NUMBER = 1 << 62


class ListEdit(NamedTuple):
    """The value of a LIST record. All but the origin is for display alone."""

    origin: int
    """Tells apart the assignments that lists come from. 0 for a list that was only appended to."""
    verb: int
    start: int
    other: int
    """The number of items, or the index that one was moved to."""


class Place(NamedTuple):
    """The value of a PLACE record."""

    origin: int
    rank: int
    """Items are in the order of these."""
    moves: int
    """How often the item has been moved."""
    is_move: bool
    """Otherwise the record inserts the item, or only repeats it."""


def is_item(step: Any) -> bool:
    return type(step) is bytes and len(step) == len(ITEM_PREFIX) + ITEM_ID_BYTES and step.startswith(ITEM_PREFIX)


def _is_number(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_NUMBER


def is_list_edit(value: Any) -> bool:
    return type(value) is list and len(value) == 4 and all(map(_is_number, value)) and value[1] < len(VERBS)


def is_place(value: Any) -> bool:
    if type(value) is not list or list(map(type, value)) != [int, int, int, bool]:
        return False
    return _is_number(value[0]) and abs(value[1]) <= MAX_PLACE and _is_number(value[2])
