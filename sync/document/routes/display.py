"""The records of list edits as people read them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ....proto import values
from ....proto.records import Kind, Operation
from ....proto.routes import VERBS, ListEdit, is_item


def is_of_item(record: Operation) -> bool:
    return record.kind in (Kind.PLACE, Kind.ITEM, Kind.DELETE) and len(record.path) > 1 and is_item(record.path[-1])


def as_written(records: Iterable[Operation]) -> Iterator[Operation]:
    """Less the places, removals and repeats that carry an edit out. An inserted item gets its list's path."""
    inserted = 0
    for record in records:
        if record.kind is Kind.LIST and record.value:
            edit = ListEdit(*values.decode(record.value))
            inserted = edit.other if VERBS[edit.verb] == "insert" else 0
            if VERBS[edit.verb] != "keep":
                yield record
        elif not is_of_item(record):
            yield record
        elif record.kind is Kind.ITEM and inserted:
            inserted -= 1
            yield record._replace(path=record.path[:-1])


def described(value: list[int]) -> tuple[str, Any]:
    """Of a LIST record: the edit's name, and [index, count] or [index, to]."""
    return VERBS[value[1]], value[2:]
