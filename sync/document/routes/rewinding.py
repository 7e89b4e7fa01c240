"""A rewind undoes the copies that a list's first edit made, on which a concurrent edit relies. So it repeats them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from ....proto import values
from ....proto.errors import Evicted, InvalidValue
from ....proto.limits import INLINE_VALUE_BYTES, MAX_BODY_BYTES, MAX_RECORDS
from ....proto.records import Kind, Operation
from ....proto.values import Path, show_path
from ...graph.ancestry import Heads
from ..cells import Cell, Shape, origin_of
from ..source import Source
from .editing import Editors, assigned_origin, is_contested


def after_rewind(
    source: Source, root: Callable[[Heads], Cell], base: Heads, target: Heads, editors: Editors
) -> list[Operation]:
    """The records for the rewind's node. They change no value."""
    records: list[Operation] = []
    for path, origins in sorted(_edited(source, root, base, target).items(), key=lambda one: repr(one[0])):
        cell = root(target).at(path)
        if not any(option.shape is Shape.LIST for option in cell.options()):
            continue
        if not is_contested(cell, source):
            with suppress(InvalidValue):  # an unreadable list has no items to lose
                records += editors(cell, path).unchanged()
        elif origins.intersection(_to_copy(cell, source)):
            raise InvalidValue(
                f"cannot rewind: {show_path(path)} is in conflict there, and a concurrent edit of that list would lose "
                "its items. Rewind to a state from before the conflict, or from after the list's next edit"
            )
    size_bytes = sum(min(len(one.value or b""), INLINE_VALUE_BYTES) + len(repr(one.path[:-1])) + 32 for one in records)
    if len(records) >= MAX_RECORDS or size_bytes >= MAX_BODY_BYTES - (1 << 20):
        raise InvalidValue(
            "cannot rewind: the lists whose first edits it undoes have more than one node holds. "
            "Rewind to a state from after those edits, or assign the earlier values"
        )
    return records


def _to_copy(cell: Cell, source: Source) -> Iterator[int]:
    """The origins of the cell's lists that have assigned or appended items."""
    for write in (option.write for option in cell.options() if option.shape is Shape.LIST):
        if write and write.kind is not Kind.LIST:
            yield assigned_origin(source.id_of(write.position))
        elif cell.items:
            yield origin_of(write) if write else 0


def _edited(source: Source, root: Callable[[Heads], Cell], base: Heads, target: Heads) -> dict[Path, set[int]]:
    """The lists that the undone nodes edit, with their origins."""
    found: dict[Path, set[int]] = defaultdict(set)
    replaced = list(_replaced(root(target), root(base), (), source))
    if not replaced:  # so that a rewind seldom costs what it undoes
        return found
    try:
        spans = source.graph.unseen(base, target).values()
        for operations in (operations for span in spans for _, operations, _ in source.operations(*span)):
            for path, value in ((path, value) for kind, path, value in operations if kind is Kind.LIST):
                found[path].update(values.decode(value)[:1] if value else ())
    except Evicted:  # the trimmed nodes may have edited any of them
        return {path: set(_to_copy(root(target).at(path), source)) for path in replaced}
    return found


def _replaced(then: Cell, now: Cell, path: Path, source: Source) -> Iterator[Path]:
    """The lists of `then` with items that an edit would copy, unless `now` shows that they were only appended to."""
    if then is now:
        return
    is_same = then.writes == now.writes and (
        not then.items or (now.items is not None and then.items.first(source) == now.items.first(source))
    )
    if not is_same and any(True for _ in _to_copy(then, source)):
        yield path
    for key, child in then.children.items() if then.shown else ():
        yield from _replaced(child, now.at((key,)), (*path, key), source)
