"""The records of a list that is edited in place. Each item has a path of its own: the list's, and then its id."""

from __future__ import annotations

from typing import Any, NamedTuple

ITEM_PREFIX, ITEM_ID_BYTES = b"\xff\xfe\x00\x01", 12
VERBS = "keep", "insert", "remove", "move"
MAX_PLACE = 1 << 320
MAX_RANK_PARTS = 64
MAX_NUMBER = 1 << 62

Rank = tuple[int, ...]
"""Compared part by part. Where two neighbours leave no room, the rank between them has one part more."""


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
    rank: Rank
    """Items are in the order of these."""
    moves: int
    """How often the item has been moved."""
    is_move: bool
    """Otherwise the record inserts the item, or only repeats it."""

    @classmethod
    def of(cls, value: list[Any]) -> Place:
        origin, first, moves, is_move, *finer = value
        return cls(origin, (first, *finer), moves, is_move)

    def as_value(self) -> list[int]:
        return [self.origin, self.rank[0], self.moves, self.is_move, *self.rank[1:]]


def is_item(step: Any) -> bool:
    return type(step) is bytes and len(step) == len(ITEM_PREFIX) + ITEM_ID_BYTES and step.startswith(ITEM_PREFIX)


def _is_number(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_NUMBER


def is_list_edit(value: Any) -> bool:
    return type(value) is list and len(value) == 4 and all(map(_is_number, value)) and value[1] < len(VERBS)


def is_place(value: Any) -> bool:
    if type(value) is not list or not 4 <= len(value) < 4 + MAX_RANK_PARTS:
        return False
    origin, rank, moves, is_move = Place.of(value)
    is_rank = all(type(part) is int and abs(part) <= MAX_PLACE for part in rank)
    return is_rank and _is_number(origin) and _is_number(moves) and type(is_move) is bool
