"""Applying nodes that have seen everything in the document, so that each operation supersedes all that it covers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ...proto import values
from ...proto.records import Kind, Operation, TextEdit
from ...proto.values import Path
from .cells import DICTS, EMPTY, TEXTS, Assigned, Cell, Write
from .combining.totals import COMBINING, combined
from .items import NO_ITEMS, Item
from .members import IS_SET, NO_MEMBERS
from .source import Decoder, ValueSource
from .text.weave import spliced

Step = tuple[int, Sequence[Operation]]
"""A node's position and operations."""
Unwoven = set[tuple[Path, bytes]]
"""The texts whose value must be worked out from their history: each one's path, and the id of its first version."""
_SET, _APPEND = Kind.SET, Kind.APPEND  # Python 3.11 is slow to look up an enum's members


class Replay:
    def __init__(self, source: ValueSource, root: Cell) -> None:
        self.unwoven: Unwoven = set()
        self._source, self._root = source, root
        self._changed: dict[Any, Cell] = {}  # top-level keys, so that the root is rebuilt only once
        # Appends and combining records by top-level key. They wait until another operation needs that key's cell.
        self._waiting: dict[Any, dict[tuple[Kind, Path], list[Item]]] = {}

    def root(self) -> Cell:
        for key in list(self._waiting):
            self._apply_waiting(key)
        return self._root.with_children(self._changed) if self._changed else self._root

    def apply(self, position: int, operations: Iterable[Operation]) -> None:
        self._position, changed, waiting = position, self._changed, self._waiting
        for operation in operations:
            kind, path, value = operation
            if not path:
                continue
            if kind is _APPEND or kind in COMBINING:
                if value is not None:
                    waiting.setdefault(path[0], {}).setdefault((kind, path), []).append((position, value))
                continue
            if path[0] in waiting:
                self._apply_waiting(path[0])
            if kind is _SET and len(path) == 1:
                changed[path[0]] = Assigned(position, value)
            else:
                self._operation = operation
                self._apply_at(path, self._change)

    def _apply_at(self, path: Path, change: Callable[[Cell], Cell]) -> None:
        cell = self._changed.get(path[0]) or self._root.children.get(path[0], EMPTY)
        self._changed[path[0]] = cell.changed(path, change, 1)

    def _apply_waiting(self, key: Any) -> None:
        for (kind, path), records in self._waiting.pop(key).items():
            change = partial(_extended, records) if kind is _APPEND else partial(self._combined, kind, records)
            self._apply_at(path, change)

    def _combined(self, kind: Kind, records: list[Item], cell: Cell) -> Cell:
        total = combined(cell.total, kind, records, self._source.graph, lambda earlier, later: True)
        return cell.with_own(cell.writes, total, cell.items, cell.members)

    def _change(self, cell: Cell) -> Cell:
        kind, path, value = self._operation
        position = self._position
        if kind is _SET:
            return Assigned(position, value)
        if kind is Kind.DELETE:
            return EMPTY
        if kind in DICTS:
            return cell.with_own((Write(position, kind, value),), None, None, None)
        if kind in TEXTS:
            write = text_write(self._source, position, kind, value)
            if kind is Kind.EDIT and value is not None:
                versions = [one for one in cell.writes if one.first == write.first and one.value]
                write = edited(self._source, write, versions, value)
                if write.value is None:
                    self.unwoven.add((path, write.first))
            return Cell((write,))
        if kind is Kind.PLACE:
            return Cell((Write(position, kind, value),))
        if value is None:
            return cell
        if kind is Kind.ITEM:
            return cell.with_writes((*cell.writes, Write(position, kind, value)))
        members = cell.members
        if kind is Kind.ADD:
            members = (members or NO_MEMBERS).with_adders(value, (position,)).with_adders(IS_SET, (position,))
        elif members:
            members = members.with_adders(value, ()) or None
        return cell.with_own(cell.writes, cell.total, cell.items, members)


def _extended(items: list[Item], cell: Cell) -> Cell:
    return cell.with_items((cell.items or NO_ITEMS).extend(items))


def without_overwritten(line: list[tuple[int, Decoder]]) -> list[Step]:
    """Consecutive nodes, less the assignments that a later one repeats, which are never decoded."""
    overwritten: set[bytes] = set()
    return [(position, found) for position, decode in reversed(line) if (found := decode(overwritten))][::-1]


def text_write(source: ValueSource, position: int, kind: Kind, value: bytes | None) -> Write:
    """An edit has no value yet."""
    if kind is Kind.TEXT:
        return Write(position, kind, value, source.id_of(position))
    if value is None:
        return Write(position, kind, None)
    edit = TextEdit(*values.decode(value))
    return Write(position, kind, None, edit.first, orphan=edit.by_words)


def edited(source: ValueSource, write: Write, versions: Sequence[Write], edit: bytes) -> Write:
    """`write` with its text, if the edit was made on exactly these versions, which its node must have seen."""
    _, ids, splices, hidden, _ = TextEdit(*values.decode(edit))
    if (
        len(versions) <= len(ids)
        and all(version.position != write.position and not version.unmerged for version in versions)
        and {source.id_of(version.position) for version in versions} == set(ids)
        and set(map(source.id_of, versions[0].hidden)) == set(hidden)
    ):
        text = values.decode(source.value(versions[0].value or b"") or values.encode(None))
        if type(text) is str and (text := spliced(text, splices)) is not None:
            return write._replace(value=values.encode(text), hidden=versions[0].hidden, orphan=False)
    return write
