"""Which values the proof of a state may withhold, and how the checker knows that none affects the state. No I/O.

The exporter gives every record's kind and path, and only the values that the state is made of. The checker replays
the history with a decoy in place of each other value, one that is superseded exactly when the value would be. If no
decoy is left in the part that is claimed, no value that was withheld could have changed it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..proto import values
from ..proto.errors import MalformedMessage
from ..proto.names import key_order
from ..proto.records import CLAIM_KINDS, LOWERING, Body, Kind, Operation, claims_first
from ..proto.routes import is_item
from ..proto.values import Path
from ..sync.document.cells import OF_ITEMS, TEXTS, Cell, Shape
from ..sync.document.combining.totals import COMBINING
from ..sync.document.source import Source

_MEMBERS = (Kind.ADD, Kind.DISCARD)
_ALWAYS_GIVEN = (Kind.DELETE, Kind.DICT, Kind.KEEP, Kind.LIST, Kind.PLACE, *LOWERING)
"""Spending counts even in a stale node, where its decoy would not."""
_DECOY_KINDS = {
    Kind.ITEM: Kind.ITEM,
    **dict.fromkeys((Kind.SET, *TEXTS), Kind.SET),
    **dict.fromkeys((Kind.APPEND, Kind.ADD, *COMBINING), Kind.APPEND),
}


def records(body: Body) -> Iterator[tuple[int, Operation | None]]:
    """The index of each record's value, and its operation. None where that is invalid, or its key is erased."""
    for index in range(1, len(body.parts), 2):
        found = body._replace(parts=body.parts[index - 1 : index + 1]).operations()[0]
        yield index, found[0] if found else None


def touches(path: Path, chosen: Sequence[Path]) -> bool:
    """Whether `path` is at, above or below one of the `chosen`. Choosing none is choosing all."""
    return not chosen or (bool(path) and any(path[: len(one)] == one[: len(path)] for one in chosen))


def widen(root: Cell, path: Path) -> Path:
    """A value that is no plain dict, or is in conflict, can only be proved whole."""
    for depth in range(1, len(path)):
        if any(option.shape is not Shape.DICT for option in root.at(path[:depth]).options()):
            return path[:depth]
    return path


def outermost(paths: Iterable[Path]) -> list[Path]:
    unique = list(dict.fromkeys(paths))
    return [path for path in unique if not any(path[:depth] in unique for depth in range(1, len(path)))]


def cells(root: Cell, chosen: Sequence[Path]) -> Iterator[tuple[Path, Cell]]:
    """At and below the chosen paths."""
    waiting = [(path, root.at(path)) for path in reversed(chosen or [()])]
    while waiting:
        path, cell = waiting.pop()
        yield path, cell
        keys = sorted(cell.children.keys(), key=key_order, reverse=True)
        waiting += [((*path, key), cell.children[key]) for key in keys]


def items(cell: Cell, source: Source) -> Iterator[tuple[int, bytes]]:
    if cell.items:
        for page in cell.items.pages:
            yield from page.items(source)
        yield from cell.items.tail


def writers(cell: Cell, source: Source) -> list[int]:
    """The nodes whose records are live in the cell itself; of a counter or a text, the newest."""
    own = [write for write in cell.writes if write.kind not in (*OF_ITEMS, *CLAIM_KINDS)]
    placed = (one for step in sorted(filter(is_item, cell.children)) for one in cell.children[step].writes)
    found = [write.position for write in [*own, *(one for one in placed if one.kind is Kind.ITEM)] if write.value]
    found += cell.total.writers() if cell.total else []
    found += (position for position, _ in items(cell, source))
    found += sorted(adder for _, adders in cell.members.items() for adder in adders) if cell.members else ()
    if not found and not cell.shown:  # an empty dict
        found = [write.position for write in cell.writes if cell.visible and write.kind not in CLAIM_KINDS]
    return list(dict.fromkeys(found))


class Needs:
    """The exporter's side."""

    def __init__(self, source: Source, root: Cell, heads: Sequence[int], chosen: Sequence[Path]) -> None:
        self._source, self._root, self._heads, self._chosen = source, root, heads, chosen
        self._appenders: dict[Path, set[int]] = {}

    def withheld(self, position: int, body: Body) -> set[int]:
        return {index for index, one in records(body) if one and one.value and not self._needs(position, one)}

    def _needs(self, position: int, operation: Operation) -> bool:
        kind, path, value = operation
        if kind in CLAIM_KINDS:  # they decide which nodes count
            return True
        if not touches(path, self._chosen):
            return False
        if not path:
            return kind is Kind.META and position in self._heads
        cell = self._root.at(path)
        if kind in _ALWAYS_GIVEN:
            return True
        if kind in (Kind.SET, Kind.ITEM):
            return any(write.position == position and write.value == value for write in cell.writes)
        if kind is Kind.APPEND:
            if path not in self._appenders:
                self._appenders[path] = {appender for appender, _ in items(cell, self._source)}
            return position in self._appenders[path]
        if kind in TEXTS:
            return any(write.kind in TEXTS for write in cell.writes)
        return (cell.members if kind in _MEMBERS else cell.total) is not None


class Decoys:
    """The checker's side. `secret` must be unknown to the exporter."""

    def __init__(self, secret: bytes, chosen: Sequence[Path]) -> None:
        self._decoy, self._chosen = values.encode(secret), chosen
        self._whole: dict[tuple[Path, bool], bool] = {}

    def admit(self, body: Body, withheld: set[int]) -> None:
        """An edit builds on other edits and a discard on adds, so at one path those are given all or not at all."""
        if any(index % 2 == 0 for index in withheld):
            raise MalformedMessage("it withholds the path of a record")
        for index, one in records(body):
            if one and one.kind in CLAIM_KINDS and index in withheld:
                raise MalformedMessage("it withholds a record of a lease")
            if one is None or (one.value is None and index not in withheld) or not touches(one.path, self._chosen):
                continue
            given = index not in withheld
            related = one.kind in (*TEXTS, *_MEMBERS)
            if (one.kind in _ALWAYS_GIVEN and not given) or (
                related and self._whole.setdefault((one.path, one.kind in TEXTS), given) != given
            ):
                raise self._needed(one.path)

    def operations(self, body: Body, withheld: set[int]) -> list[Operation]:
        found = [
            Operation(_DECOY_KINDS[one.kind], one.path, self._decoy)
            if index in withheld and one.kind in _DECOY_KINDS
            else one
            for index, one in records(body)
            if one
        ]
        return claims_first(found)

    def check(self, root: Cell, source: Source) -> None:
        for path in self._chosen:
            if widen(root, path) != path:
                raise self._needed(widen(root, path))
        for path, cell in cells(root, self._chosen):
            assigned = (write.value for write in cell.writes)
            if self._decoy in assigned or any(value == self._decoy for _, value in items(cell, source)):
                raise self._needed(path)

    def _needed(self, path: Path) -> MalformedMessage:
        return MalformedMessage(f"it withholds a value that the state depends on, at {values.show_path(path)}")
