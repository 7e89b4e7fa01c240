"""From Insert, Remove and Move to records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import Any

from ....proto import values
from ....proto.errors import InvalidValue
from ....proto.records import Kind, Operation
from ....proto.routes import ITEM_ID_BYTES, ITEM_PREFIX, MAX_NUMBER, MAX_PLACE, VERBS, is_item
from ....proto.values import Path, plain_scalar, show, show_path
from ...graph.ancestry import GENERATION
from .. import reading
from ..cells import UNWRITTEN, Cell, Shape, origin_of
from ..deltas import Atomic, Insert, Move, Remove, Stored
from ..source import Source
from .display import described
from .order import Entry, items_of, versions

_GAP = 1 << 192
"""Between the ranks of neighbours at first. Where edits have used it up, a few items get new ranks."""
_LEAST_GAP, _RENEWED_GAP = 1 << 48, 1 << 160
_RUN_BITS = 24
"""The items of one Insert take so little of their gap that a concurrent one does not land among them."""


class ListEditor:
    """Plans one edit. The cell holds a list, or nothing."""

    def __init__(
        self, cell: Cell, path: Path, source: Source, random: Callable[[int], bytes], lease: bytes | None = None
    ) -> None:
        """`lease` is the value of the LEASE record that the edit will be written with."""
        self._cell, self._path, self._source, self._random = cell, path, source, random
        self._entries: list[Entry] = []
        self._repeated: set[bytes] = set()  # the items that must be written though the edit is not about them
        self._origin = 0
        options = cell.options()
        if len(options) > 1 and len(reading.candidates(cell, source, of_items=False)) > 1:
            raise InvalidValue(f"cannot edit {show_path(path)}: it is in conflict with another value. Resolve it first")
        write = options[0].write if options and options[0].shape is Shape.LIST else None
        if write and write.kind is Kind.LIST:
            self._origin, items = origin_of(write), items_of(cell, write)
            self._entries = [entries[0] for entries in items]
            if len({tuple(listed) for listed, _ in versions(items)}) == 1:  # equal moves, which must stay agreed
                self._repeated = {entries[0].step for entries in items if len(entries) > 1}
            self._repeat_leased(lease)
        elif write and write.value:
            self._take_assigned(write.position, write.value)
        self._take_appended()
        if any(abs(entry.rank) > MAX_PLACE // 2 for entry in self._entries):  # a faulty member's
            self._spread(0, len(self._entries), 0, _GAP)

    def _repeat_leased(self, own: bytes | None) -> None:
        """A write under another lease may yet prove too late. The items that it copied must not go with it."""

        def leased(position: int) -> Sequence[Operation]:
            if position == UNWRITTEN or self._source.is_trimmed(position):
                return ()
            ((_, records, _),) = self._source.operations(position, position)
            return records if any(one.kind is Kind.LEASE and one.value != own for one in records) else ()

        def copies(records: Sequence[Operation]) -> bool:
            placed = sum(one.kind is Kind.PLACE for one in records)
            edits = [described(values.decode(one.value)) for one in records if one.kind is Kind.LIST and one.value]
            return placed > sum(count if verb == "insert" else int(verb == "move") for verb, (_, count) in edits)

        if any(leased(write.position) for write in self._cell.writes if write.kind is Kind.LIST):
            nodes = {position: leased(position) for position in {entry.position for entry in self._entries}}
            if any(map(copies, nodes.values())):
                self._repeated.update(entry.step for entry in self._entries if nodes[entry.position])

    def _node(self, position: int) -> bytes:
        return self._random(32) if position == UNWRITTEN else self._source.id_of(position)

    def _take(self, rank: int, node: bytes, number: int, value: bytes) -> None:
        """Whoever takes an item first gives it the same id, so concurrent first edits do not double it."""
        step = ITEM_PREFIX + sha256(node + number.to_bytes(4, "big", signed=True)).digest()[:ITEM_ID_BYTES]
        if self._entries and rank <= self._entries[-1].rank:
            rank = self._entries[-1].rank + _GAP
        self._entries.append(Entry(rank, step, value, 0, 0))
        self._repeated.add(step)

    def _take_assigned(self, position: int, stored: bytes) -> None:
        listed, node = reading.stored_value(stored, self._source), self._node(position)
        if type(listed) is not list:
            raise InvalidValue(f"cannot edit {show_path(self._path)}: its list is unreadable. Assign it first")
        self._origin = int.from_bytes(node[:7], "big") + 1
        for number, item in enumerate(listed):
            self._take((number - len(listed)) * _GAP, node, number, values.encode(item, self._path))

    def _take_appended(self) -> None:
        items = self._cell.items
        parts = [*(page.items(self._source) for page in items.pages), items.tail] if items else []
        appended = [item for part in parts for item in part]
        start = 0
        for position, count in Counter(position for position, _ in appended).items():
            node = self._node(position)
            rank = ((position & GENERATION) << 24 | int.from_bytes(node[:3], "big")) << 20
            for number, (_, value) in zip(self._numbers(position, count), appended[start : start + count], strict=True):
                self._take((rank + number) * _GAP, node, number, value)
            start += count

    def _numbers(self, position: int, count: int) -> list[int]:
        """Of a node's live appends, counted back from its last. Erased ones count, as they did for earlier editors."""
        if position != UNWRITTEN and not self._source.is_trimmed(position):
            ((_, operations, _),) = self._source.operations(position, position)
            own = [value for kind, path, value in operations if kind is Kind.APPEND and path == self._path]
            return [number for number, value in enumerate(own, -len(own)) if value is not None][-count:]
        return list(range(-count, 0))

    def unchanged(self) -> list[Operation]:
        """The records that put the list's assigned and appended items into their edited form, if it has any."""
        return list(self._records("keep", 0, 0, [])) if self._repeated else []

    def edit(self, change: Insert | Remove | Move) -> Iterator[Operation]:
        entries, length = self._entries, len(self._entries)
        if isinstance(change, Insert):
            index = self._index(change, change.index, length)
            new = [
                Entry(0, ITEM_PREFIX + self._random(ITEM_ID_BYTES), self._encoded(one), 0, 0) for one in change.items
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

    def _room(self, start: int, stop: int) -> tuple[int, int]:
        """The ranks on either side of these entries. At the list's ends there is always room."""
        entries, wide = self._entries, _GAP * (stop - start + 1)
        if stop == len(entries):
            low = entries[start - 1].rank if start else -wide
            return low, low + wide
        return entries[start - 1].rank if start else entries[stop].rank - wide, entries[stop].rank

    def _spread(self, start: int, stop: int, first: int, step: int) -> None:
        for number in range(start, stop):
            self._entries[number] = self._entries[number]._replace(rank=first + (number - start) * step)
            self._repeated.add(self._entries[number].step)

    def _put(self, index: int, new: list[Entry]) -> list[Entry]:
        """Returns them with their ranks."""
        start, stop = index, index + len(new)
        self._entries[index:index] = new
        low, high = self._room(start, stop)
        if high - low >= _LEAST_GAP * (len(new) + 1):
            quarter = (high - low) // 4
            first = low + quarter + (2 * quarter * int.from_bytes(self._random(8), "big") >> 64)
            self._spread(start, stop, first, (quarter >> _RUN_BITS) // (len(new) + 1))
        else:
            while high - low < _RENEWED_GAP * (stop - start + 1):
                start, stop = max(start - 1, 0), min(stop + 1, len(self._entries))
                low, high = self._room(start, stop)
            step = (high - low) // (stop - start + 1)
            self._spread(start, stop, low + step, step)
        return self._entries[index : index + len(new)]

    def _records(
        self, verb: str, index: int, other: int, edited: list[Entry], gone: list[bytes] | None = None
    ) -> Iterator[Operation]:
        yield Operation(Kind.LIST, self._path, values.encode([self._origin, VERBS.index(verb), index, other]))
        own = {entry.step for entry in edited}
        for entry in [*edited, *(one for one in self._entries if one.step in self._repeated and one.step not in own)]:
            path, is_move = (*self._path, entry.step), verb == "move" and entry.step in own
            yield Operation(Kind.PLACE, path, values.encode([self._origin, entry.rank, entry.moves, is_move]))
            yield Operation(Kind.ITEM, path, entry.value)
        # What is left of items that concurrent edits removed goes too.
        left = {step for step in self._cell.children if is_item(step)}.union(gone or ())
        for step in sorted(left.difference(entry.step for entry in self._entries)):
            yield Operation(Kind.DELETE, (*self._path, step), b"")


Editors = Callable[[Cell, Path], ListEditor]
