"""Cells: what is live at one path. They are immutable, so every cached state shares what it did not change."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from ...proto import values
from ...proto.records import Kind, holds_list, is_amount
from ...proto.values import Path
from ..graph.ancestry import GENERATION
from .children import Children, updated
from .combining.patches import Patches
from .combining.totals import Total
from .items import Items
from .members import Members

DICTS = (Kind.DICT, Kind.KEEP, Kind.LIST)
"""These supersede everything at their path, and nothing below."""
KEEPS = (Kind.KEEP, Kind.LIST)
OF_ITEMS = (Kind.PLACE, Kind.ITEM)
TEXTS = (Kind.TEXT, Kind.EDIT)
EMPTY_SET = values.encode(set())
UNWRITTEN = (1 << 63) - 1
"""The position of the node being planned: after every other."""

_OF_LISTS = frozenset({Kind.LIST, *OF_ITEMS})
_NO_CHILDREN: Children[Any] = {}


class Write(NamedTuple):
    """An assignment that nothing has superseded. A deletion is kept only while it is in conflict."""

    position: int
    kind: Kind
    value: bytes | None
    """None reads as absent. Concurrent versions of one text all hold their merged text, if they have one."""
    first: bytes = b""
    """Of a text: the id of the node that assigned it."""
    hidden: tuple[int, ...] = ()
    """Of a text: the versions in its past that are undone."""
    unmerged: bool = False
    """Of a text: its versions conflict, so this is one of several whole texts. A version may have two."""
    orphan: bool = False
    """Of an edit by words: it has no text, as when a version that it edits was erased. A conflict shows it."""


class Shape(Enum):
    DICT = "dict"
    VALUE = "value"
    NUMBER = "number"
    LIST = "list"
    SET = "set"
    STOCK = "stock"
    PROGRESS = "Max, Min or Advance"
    DELETED = "deletion"
    UNREADABLE = "unreadable edit"


class Option(NamedTuple):
    """One reading of a cell: an assignment, with the increments, items or members that fit on top of it."""

    shape: Shape
    write: Write | None
    """Of a stock or of progress: the result, as if one node had assigned it."""


class Cell:
    __slots__ = (
        "_options",
        "children",
        "items",
        "members",
        "shown",
        "suspect",
        "suspects",
        "total",
        "visible",
        "writes",
    )

    def __init__(
        self,
        writes: tuple[Write, ...] = (),
        total: Total | None = None,
        items: Items | None = None,
        members: Members | None = None,
        children: Children[Cell] = _NO_CHILDREN,
        shown: int = 0,
        suspects: Children[None] = _NO_CHILDREN,
        options: list[Option] | None = None,
    ) -> None:
        self._options = options
        self.writes = writes  # oldest first
        self.total = total
        self.items = items
        self.members = members
        self.children = children
        self.shown = shown  # how many of the children are visible
        self.suspects = suspects  # the keys of the children with a possible conflict at or below them
        kinds = (total is not None) + (items is not None) + (members is not None) + (shown > 0)
        disputed = False
        if not writes:
            readings = kinds if total is None or total.is_counter else len(self.options())
        elif writes[-1].kind in _OF_LISTS or writes[0].kind in _OF_LISTS:
            readings, disputed = len(self.options()), len(writes) > 2  # an item has two records
        elif len(writes) == 1 and kinds == (shown > 0 and writes[0].kind in DICTS):
            readings = int(shown > 0 or (writes[0].value is not None and writes[0].kind is not Kind.DELETE))
        else:
            readings, disputed = len(self.options()), any(write.kind in OF_ITEMS for write in writes)
        if total is not None and total.patches:
            disputed = True  # only a read tells whether they fit the array
        self.visible = readings > 0
        self.suspect = readings > 1 or disputed or (suspects is not _NO_CHILDREN and len(suspects) > 0)

    @property
    def empty(self) -> bool:
        return not (self.visible or self.writes or self.total or len(self.children))

    def with_own(
        self,
        writes: tuple[Write, ...],
        total: Total | None,
        items: Items | None,
        members: Members | None,
    ) -> Cell:
        return Cell(writes, total, items, members, self.children, self.shown, self.suspects)

    def with_items(self, items: Items) -> Cell:
        options = None if self.items is None else self._options
        return Cell(self.writes, self.total, items, self.members, self.children, self.shown, self.suspects, options)

    def with_writes(self, writes: tuple[Write, ...]) -> Cell:
        return self.with_own(writes, self.total, self.items, self.members)

    def with_children(self, changed: Mapping[Any, Cell]) -> Cell:
        children, suspects, shown, emptied = self.children, self.suspects, self.shown, []
        for key, child in changed.items():
            old = children.get(key, EMPTY)
            shown += child.visible - old.visible
            if not child.visible and child.empty:
                emptied.append(key)
            if child.suspect != old.suspect:
                suspects = updated(suspects, {key: None}, ()) if child.suspect else updated(suspects, {}, [key])
        children = updated(children, changed, emptied)
        options = self._options if (shown > 0) == (self.shown > 0) else None
        return Cell(self.writes, self.total, self.items, self.members, children, shown, suspects, options)

    def at(self, path: Path) -> Cell:
        cell = self
        for key in path:
            cell = cell.children.get(key, EMPTY)
        return cell

    def changed(self, path: Path, change: Callable[[Cell], Cell], depth: int = 0) -> Cell:
        if depth == len(path):
            return change(self)
        old = self.children.get(path[depth], EMPTY)
        new = old.changed(path, change, depth + 1)
        return self if new is old else self.with_children({path[depth]: new})

    def was_replaced(self, patches: Patches) -> bool:
        """Whether a patch was made on an older array than those here, whose writers had then not seen it."""
        assigned = (write for write in self.writes if write.kind is Kind.SET and write.value is not None)
        return all(patches.made_on < write.position & GENERATION for write in assigned)

    def options(self) -> list[Option]:
        """The provisional reading first. Two of them may still turn out to hold equal values."""
        if self._options is None:
            self._options = self._find_options()
        return self._options

    def _find_options(self) -> list[Option]:
        live = [write for write in reversed(self.writes) if write.value is not None]
        mark = next((write for write in live if write.kind in (Kind.DICT, Kind.KEEP)), None)
        options = [Option(Shape.DICT, mark)] if mark or self.shown else []
        texts, origins = set(), set()
        for write in live:
            if write.kind is Kind.SET:
                options += _on_top(write, self.total)
            elif write.kind is Kind.LIST and origin_of(write) not in origins:
                origins.add(origin_of(write))
                options.append(Option(Shape.LIST, write))
            elif write.kind in TEXTS and (write.unmerged or write.first not in texts):
                texts.add(write.first)
                options.append(Option(Shape.VALUE, write))
        deletions = [Option(Shape.DELETED, write) for write in live if write.kind is Kind.DELETE]
        is_assigned = bool(options)
        orphans = [Option(Shape.UNREADABLE, write) for write in reversed(self.writes) if write.orphan]
        for shape, extra in (
            (Shape.NUMBER, self.total and self.total.counter),
            (Shape.LIST, self.items),
            (Shape.SET, self.members),
        ):
            if extra is not None and all(option.shape is not shape for option in options):
                options.append(Option(shape, None))
        if self.total and not self.total.is_counter:
            options += _unassigned(self.total, live)
        if not options and self.total and self.total.patches and all(one.kind is not Kind.SET for one in self.writes):
            # The array is gone, and not by an erasure, which leaves its write.
            newest = self.total.patches[min(self.total.patches)].newest
            return [Option(Shape.UNREADABLE, Write(newest, Kind.PATCH, None)), *deletions]
        return options + deletions + orphans if is_assigned else options


def _on_top(write: Write, total: Total | None) -> list[Option]:
    """An assignment, as a counter's start if increments fit it, and as the start of each progress that does."""
    value = write.value or b""
    plain = Option(shape_of(value), write)
    if total is None or not total.progress:
        return [plain]
    options = [plain] if total.counter and plain.shape is Shape.NUMBER else []
    for scale, (furthest, position) in sorted(total.progress.items()):
        if scale.place(value):
            start = write if scale.is_beyond(value, furthest) else Write(position, scale.kind, furthest)
            options.append(Option(Shape.PROGRESS, start._replace(kind=scale.kind)))
    return options or [plain]


def _unassigned(total: Total, live: list[Write]) -> Iterator[Option]:
    if stock := total.stock:
        for reading in stock.readings():
            yield Option(Shape.STOCK, Write(stock.newest, Kind.ALLOT, values.encode(reading)))
    for scale, (furthest, position) in sorted(total.progress.items()):
        if not any(write.kind is Kind.SET and scale.place(write.value or b"") for write in live):
            yield Option(Shape.PROGRESS, Write(position, scale.kind, furthest))


EMPTY = Cell()


class Assigned(Cell):
    """Equal to `Cell((write,))` for a SET. Most cells are such, and it is made in a third of the time."""

    __slots__ = ()
    total = items = members = None
    children = suspects = _NO_CHILDREN
    shown, suspect = 0, False

    def __init__(self, position: int, value: bytes | None) -> None:
        self.writes = (tuple.__new__(Write, (position, _SET, value, *_WRITE_DEFAULTS)),)
        self.visible, self._options = value is not None, None


_SET, _WRITE_DEFAULTS = Kind.SET, tuple(Write._field_defaults.values())


def origin_of(mark: Write) -> int:
    """Of a LIST record. Concurrent ones stand for the same list if it is equal."""
    origin: int = values.decode(mark.value or b"")[0]
    return origin


def shape_of(value: bytes) -> Shape:
    lead = value[0]
    if lead < 0x80 or lead >= 0xE0 or 0xCC <= lead <= 0xD3:  # msgpack's integers
        return Shape.NUMBER
    if holds_list(value):
        return Shape.LIST
    if value == EMPTY_SET:
        return Shape.SET
    maybe_number = 0xC7 <= lead <= 0xD8  # floats and extensions
    return Shape.NUMBER if maybe_number and is_amount(values.decode(value)) else Shape.VALUE
