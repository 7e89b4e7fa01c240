"""A rewind undoes the copies that a list's first edit made, on which a concurrent edit relies. So it repeats them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from ....proto.errors import Evicted, InvalidValue
from ....proto.limits import INLINE_VALUE_BYTES, MAX_BODY_BYTES, MAX_RECORDS
from ....proto.records import Kind, Operation
from ....proto.values import Path
from ...graph.ancestry import Heads, size
from ..cells import Cell, Shape
from ..source import Source
from .editing import Editors

_READ_NODES = 256
"""A longer rewind looks for the lists in the present, and not in the nodes that it undoes."""


def after_rewind(
    source: Source, root: Callable[[Heads], Cell], base: Heads, target: Heads, editors: Editors
) -> list[Operation]:
    """The records for the rewind's node. They change no value."""
    records: list[Operation] = []
    for path in _edited(source, root, base, target):
        cell = root(target).at(path)
        if cell.visible and cell.options()[0].shape is Shape.LIST:
            with suppress(InvalidValue):  # it is in conflict, and must come back so
                more = [*records, *editors(cell, path).unchanged()]
                size_bytes = sum(min(len(one.value or b""), INLINE_VALUE_BYTES) + len(repr(path)) + 32 for one in more)
                if len(more) < MAX_RECORDS and size_bytes < MAX_BODY_BYTES - (1 << 20):  # a rewind is never refused
                    records = more
    return records


def _edited(source: Source, root: Callable[[Heads], Cell], base: Heads, target: Heads) -> list[Path]:
    spans = source.graph.unseen(base, target)
    if size(spans) <= _READ_NODES:
        with suppress(Evicted):
            nodes = (operations for span in spans.values() for _, operations, _ in source.operations(*span))
            return sorted({path for one in nodes for kind, path, _ in one if kind is Kind.LIST}, key=repr)
    return sorted(_lists(root(base), ()), key=repr)


def _lists(cell: Cell, path: Path) -> Iterator[Path]:
    if any(write.kind is Kind.LIST for write in cell.writes):
        yield path
    for key, child in cell.children.items() if cell.shown else ():
        yield from _lists(child, (*path, key))
