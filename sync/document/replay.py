"""Applying operations to cells.

An operation supersedes what its node had seen at its path. `Replay` is for a node that has seen everything in the
document; `Merge` extends it to nodes that have not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fractions import Fraction

from rpds import HashTrieMap

from ...proto import values
from ...proto.records import Kind, Operation
from ...proto.values import Path
from .cells import DICTS, EMPTY, IS_SET, TEXTS, Cell, Total, Write
from .items import Items
from .source import Source
from .weave import spliced

_NO_ITEMS = Items()


class Replay:
    def __init__(self, source: Source, root: Cell) -> None:
        self.source = source
        self.root = root
        self.unwoven: set[Path] = set()  # texts whose value must be worked out from their history
        self._position = 0

    def apply(self, position: int, operations: Iterable[Operation]) -> None:
        self._position = position
        for operation in operations:
            if operation.path:
                self._operation = operation
                self.root = self.root.changed(operation.path, self._change)

    def _survivors(self, path: Path) -> Callable[[int], bool] | None:
        """Tells, by its position, whether something at `path` outlives the current operation. None: nothing does."""
        return None

    def _cleared(self, cell: Cell, path: Path, below: bool) -> Cell:
        """What is left of `cell`, and of what is `below` it, under the current operation."""
        return EMPTY if below else cell.with_own((), None, None, None)

    def _listed(self, items: Items, value: bytes) -> Items:
        return items.append((self._position, value))

    def _change(self, cell: Cell) -> Cell:
        kind, path, value = self._operation
        if kind in (Kind.INCREMENT, Kind.APPEND, Kind.ADD, Kind.DISCARD):
            return cell if value is None else self._accumulate(cell, kind, path, value)
        left = self._cleared(cell, path, kind not in DICTS)
        if kind is Kind.DELETE:
            return left
        if kind is Kind.EDIT:
            write = self._edit(cell, left, path, value)
        else:
            write = Write(self._position, kind, value, self.source.id_of(self._position) if kind is Kind.TEXT else b"")
        return self._with_write(left, write)

    def _with_write(self, cell: Cell, write: Write) -> Cell:
        at = len(cell.writes)
        while at and self.source.graph.older(write.position, cell.writes[at - 1].position):
            at -= 1
        return cell.with_writes((*cell.writes[:at], write, *cell.writes[at:]))

    def _accumulate(self, cell: Cell, kind: Kind, path: Path, value: bytes) -> Cell:
        total, items, members = cell.total, cell.items, cell.members
        if kind is Kind.INCREMENT:
            total = self._added(total, self._position, value)
        elif kind is Kind.APPEND:
            items = self._listed(items or _NO_ITEMS, value)
        else:
            survives = self._survivors(path)
            members = HashTrieMap() if members is None else members
            for member in (value, IS_SET) if kind is Kind.ADD else (value,):
                adders = tuple(filter(survives, members.get(member, ()))) if survives else ()
                adders += (self._position,) if kind is Kind.ADD else ()
                members = members.insert(member, adders) if adders else members.discard(member)
            members = members if len(members) else None
        return cell.with_own(cell.writes, total, items, members)

    def _added(self, total: Total | None, position: int, value: bytes) -> Total:
        amount = values.decode(value)
        amount = amount if type(amount) is int else Fraction(amount)
        if total is None:
            return Total(amount, position)
        return Total(
            total.amount + amount, position if self.source.graph.older(total.newest, position) else total.newest
        )

    def _edit(self, before: Cell, left: Cell, path: Path, value: bytes | None) -> Write:
        if value is None:
            return Write(self._position, Kind.EDIT, None)
        first, edited, splices, hidden = values.decode(value)
        versions = [write for write in before.writes if write.kind in TEXTS and write.first == first]
        if (
            path not in self.unwoven
            and all(write.value and write not in left.writes for write in versions)
            and all(write.position != self._position for write in versions)
            and {self.source.id_of(write.position) for write in versions} == set(edited)
            and set(map(self.source.id_of, versions[0].hidden)) == set(hidden)
        ):
            text = values.decode(self.source.value(versions[0].value or b"") or values.encode(None))
            text = spliced(text, splices) if type(text) is str else None
            if text is None:
                return Write(self._position, Kind.EDIT, None, first)
            return Write(self._position, Kind.EDIT, values.encode(text), first, versions[0].hidden)
        self.unwoven.add(path)
        return Write(self._position, Kind.EDIT, None, first)
