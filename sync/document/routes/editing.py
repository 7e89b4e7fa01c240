"""From Insert, Remove and Move to records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from ....proto import values
from ....proto.errors import Evicted, InvalidValue, UsageError
from ....proto.records import Kind, Operation
from ....proto.routes import (
    ITEM_ID_BYTES,
    ITEM_PREFIX,
    MAX_NUMBER,
    MAX_PLACE,
    MAX_RANK_PARTS,
    VERBS,
    Place,
    Rank,
    is_item,
)
from ....proto.values import Path, plain_scalar, show, show_path
from ...graph.ancestry import GENERATION
from .. import reading
from ..cells import UNWRITTEN, Cell, Shape, origin_of
from ..deltas import Atomic, Insert, Move, Remove, Stored
from ..source import Source
from .order import Entry, appends_present, items_of, versions

_GAP = 1 << 192
"""Between the ranks of neighbours at first."""
_LEAST_GAP = 1 << 48
_RUN_BITS = 24
"""The items of one Insert take so little of their gap that a concurrent one does not land among them."""


def assigned_origin(node: bytes) -> int:
    """Of a list that the node with this id assigned."""
    return int.from_bytes(node[:7], "big") + 1


def is_contested(cell: Cell, source: Source) -> bool:
    """Whether it has several values, apart from any conflicts over single items."""
    return len(cell.options()) > 1 and len(reading.candidates(cell, source, of_items=False)) > 1


def _room(before: Rank, after: Rank, count: int) -> tuple[Rank, int, int]:
    """For new ranks between two, which are empty at the list's ends: their first parts, and the range of their last.

    No other item's rank ever changes, since a concurrent edit may rely on it.
    """
    depth, wide = 0, _GAP * (count + 1)
    while depth < len(before) and depth < len(after):
        low, high = before[depth], after[depth]
        if high - low >= _LEAST_GAP * (count + 1):
            return before[:depth], low, high
        depth, after = depth + 1, after if low == high else ()
    low = before[depth] if depth < len(before) else (after[depth] if depth < len(after) else 0) - wide
    return before[:depth], low, low + wide


class ListEditor:
    """Plans one edit. The cell holds a list, or nothing."""

    def __init__(
        self, cell: Cell, path: Path, source: Source, random: Callable[[int], bytes], may_lapse: Callable[[int], bool]
    ) -> None:
        """`may_lapse` tells whether a node may yet prove stale while the edit stands."""
        self._may_lapse, self._builds_on = may_lapse, {write.position for write in cell.writes}
        self._cell, self._path, self._source, self._random = cell, path, source, random
        self._entries: list[Entry] = []
        self._repeated: set[bytes] = set()  # the items that must be written though the edit is not about them
        self._origin = 0
        options = cell.options()
        if is_contested(cell, source):
            raise InvalidValue(f"cannot edit {show_path(path)}: it is in conflict with another value. Resolve it first")
        write = options[0].write if options and options[0].shape is Shape.LIST else None
        if write and write.kind is Kind.LIST:
            self._origin, items = origin_of(write), items_of(cell, write)
            self._entries = [entries[0] for entries in items]
            if len({tuple(listed) for listed, _ in versions(items)}) == 1:  # equal moves, which must stay agreed
                self._repeated = {entries[0].step for entries in items if len(entries) > 1}
        elif write and write.value:
            self._take_assigned(write.position, write.value)
        self._take_appended()
        ends = [entry.rank[0] for entry in (*self._entries[:1], *self._entries[-1:])]
        if any(abs(rank) > MAX_PLACE // 2 for rank in ends):  # a faulty member's
            self._spread(0, len(self._entries), (), 0, _GAP)

    def _node(self, position: int) -> bytes:
        try:
            return self._random(32) if position == UNWRITTEN else self._source.id_of(position)
        except Evicted as error:
            remedy = f"The first edit of {show_path(self._path)} needs it. Where it cannot be fetched, assign the list"
            error.args = (f"{error}. {remedy}", *error.args[1:])
            raise

    def _take(self, rank: int, node: bytes, number: int, value: bytes) -> None:
        """Whoever takes an item first gives it the same id, so concurrent first edits do not double it."""
        step = ITEM_PREFIX + sha256(node + number.to_bytes(4, "big", signed=True)).digest()[:ITEM_ID_BYTES]
        if self._entries and rank <= self._entries[-1].rank[0]:  # the id keeps concurrent copies from tying
            rank = self._entries[-1].rank[0] + _GAP + int.from_bytes(step[-ITEM_ID_BYTES:], "big")
        self._entries.append(Entry((rank,), step, value, 0, 0))
        self._repeated.add(step)

    def _take_assigned(self, position: int, stored: bytes) -> None:
        listed, node = reading.stored_value(stored, self._source), self._node(position)
        if type(listed) is not list:
            raise InvalidValue(f"cannot edit {show_path(self._path)}: its list is unreadable. Assign it first")
        self._origin = assigned_origin(node)
        for number, item in enumerate(listed):
            self._take((number - len(listed)) * _GAP, node, number, values.encode(item, self._path))

    def _take_appended(self) -> None:
        items = self._cell.items
        parts = [*(page.items(self._source) for page in items.pages), items.tail] if items else []
        appended = [item for part in parts for item in part]
        start = 0
        for position, count in Counter(position for position, _ in appended).items():
            self._builds_on.add(position)
            node = self._node(position)
            rank = ((position & GENERATION) << 24 | int.from_bytes(node[:3], "big")) << 20
            for number, (_, value) in zip(self._numbers(position, count), appended[start : start + count], strict=True):
                self._take((rank + number) * _GAP, node, number, value)
            start += count

    def _numbers(self, position: int, count: int) -> list[int]:
        """Of a node's live appends, counted back from its last. Erased ones count, as they did for earlier editors."""
        present = b"\1" * count
        if position != UNWRITTEN and self._source.is_trimmed(position):
            with suppress(Evicted):  # a base notes them only if some are erased
                present = self._source.kept_edit(position, (*self._path, ITEM_PREFIX))
        elif position != UNWRITTEN:
            ((_, operations, _),) = self._source.operations(position, position)
            present = appends_present(operations, self._path)
        return [number for number, is_there in enumerate(present, -len(present)) if is_there][-count:]

    def unchanged(self) -> list[Operation]:
        """The records that put the list's assigned and appended items into their edited form, if it has any."""
        return list(self._records("keep", 0, 0, [])) if self._repeated else []

    def edit(self, change: Insert | Remove | Move) -> Iterator[Operation]:
        entries, length = self._entries, len(self._entries)
        if isinstance(change, Insert):
            index = self._index(change, change.index, length)
            new = [
                Entry((), ITEM_PREFIX + self._random(ITEM_ID_BYTES), self._encoded(one), 0, 0) for one in change.items
            ]
            if new or not self._cell.visible:
                yield from self._records("insert", index, len(new), self._put(index, new))
        elif isinstance(change, Remove):
            index, count = self._index(change, change.index, length - 1), plain_scalar(change.count)
            if type(count) is not int or not 0 <= count <= length - index:
                raise self._refusal(change, f"the count must be from 0 to {length - index}, not {show(count)}")
            if count:
                gone = [entry.step for entry in entries[index : index + count]]
                del entries[index : index + count]
                yield from self._records("remove", index, count, [], gone)
        else:
            index, to = self._index(change, change.index, length - 1), self._index(change, change.to, length - 1)
            if index != to:
                entry = entries.pop(index)
                entry = entry._replace(moves=min(entry.moves + 1, MAX_NUMBER))
                yield from self._records("move", index, to, self._put(to, [entry]))

    def _encoded(self, item: Any) -> bytes:
        if type(item) is Stored:
            return item.reference
        return values.encode(item.value if type(item) is Atomic else item, self._path)

    def _index(self, change: Insert | Remove | Move, index: Any, highest: int) -> int:
        index, length = plain_scalar(index), len(self._entries)
        if type(index) is not int:
            raise self._refusal(change, f"an index must be an int, not {show(index)}")
        if not -length <= index <= highest:
            raise self._refusal(change, f"the index {show(index)} is out of range for a list of {length}")
        return index + length if index < 0 else index

    def _refusal(self, change: Insert | Remove | Move, reason: str) -> InvalidValue:
        return InvalidValue(f"cannot apply {type(change).__name__} to {show_path(self._path)}: {reason}")

    def _spread(self, start: int, stop: int, prefix: Rank, first: int, step: int) -> None:
        for number in range(start, stop):
            self._entries[number] = self._entries[number]._replace(rank=(*prefix, first + (number - start) * step))
            self._repeated.add(self._entries[number].step)

    def _put(self, index: int, new: list[Entry]) -> list[Entry]:
        """Returns them with their ranks."""
        entries, stop = self._entries, index + len(new)
        entries[index:index] = new
        before = entries[index - 1].rank if index else ()
        while stop < len(entries) and entries[stop].rank == before:  # nothing fits between equal ranks
            stop += 1
        prefix, low, high = _room(before, entries[stop].rank if stop < len(entries) else (), stop - index)
        if len(prefix) >= MAX_RANK_PARTS or max(-low, high) > MAX_PLACE:
            raise InvalidValue(
                f"cannot edit {show_path(self._path)}: thousands of edits have used up the room at index {index}. "
                "Assign the list anew, with its present items"
            )
        quarter = (high - low) // 4
        first = low + quarter + (2 * quarter * int.from_bytes(self._random(8), "big") >> 64)
        self._spread(index, stop, prefix, first, (quarter >> _RUN_BITS) // (stop - index + 1))
        return entries[index : index + len(new)]

    def _records(
        self, verb: str, index: int, other: int, edited: list[Entry], gone: list[bytes] | None = None
    ) -> Iterator[Operation]:
        if any(map(self._may_lapse, self._builds_on - {UNWRITTEN})):  # the edit would carry its result on
            raise UsageError(
                f"cannot edit {show_path(self._path)}: it was written under a lease, and the aggregator has not "
                "accepted that write. Sync first and call get(), or edit it with that lease's update"
            )
        yield Operation(Kind.LIST, self._path, values.encode([self._origin, VERBS.index(verb), index, other]))
        own = {entry.step for entry in edited}
        for entry in [*edited, *(one for one in self._entries if one.step in self._repeated and one.step not in own)]:
            path, is_move = (*self._path, entry.step), verb == "move" and entry.step in own
            yield Operation(
                Kind.PLACE, path, values.encode(Place(self._origin, entry.rank, entry.moves, is_move).as_value())
            )
            yield Operation(Kind.ITEM, path, entry.value)
        # What is left of items that concurrent edits removed goes too.
        left = {*self._cell.children, *(gone or ())}.difference([entry.step for entry in self._entries])
        for step in sorted(filter(is_item, left)):
            yield Operation(Kind.DELETE, (*self._path, step), b"")


Editors = Callable[[Cell, Path], ListEditor]
