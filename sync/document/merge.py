"""Applying nodes that are concurrent with some of the document, or with each other.

Each path is rebuilt once: what the incoming nodes leave of its cell, and those of their records that stay live.
A document keeps no tombstones and no single combining records. Where a merge needs them, it reads them from its window.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable
from functools import cmp_to_key
from itertools import groupby
from typing import Any

from ...proto.records import Kind, Operation
from ...proto.values import Path
from ..graph.ancestry import GENERATION, NEVER
from .cells import DICTS, EMPTY, KEEPS, OF_ITEMS, TEXTS, Cell, Write
from .combining.totals import COMBINING, Total, combined
from .items import NO_ITEMS, Items
from .liveness import Liveness, Resets, Scope
from .members import IS_SET, NO_MEMBERS, Members
from .replay import Unwoven, edited, text_write
from .source import Source
from .window import KILLS, Group, Record, Window, new_record

_ASSIGNMENTS = Kind.SET, *DICTS, *OF_ITEMS
_Records = list[tuple[Kind, Record]]
_APPEND = Kind.APPEND  # Python 3.11 is slow to look up an enum's members


class _Changes:
    """The incoming records at a path, parents before children, and those below it."""

    __slots__ = ("below", "records")

    def __init__(self) -> None:
        self.records: _Records = []
        self.below: defaultdict[Any, _Changes] = defaultdict(_Changes)


_UNCHANGED = _Changes()


def _applied(position: int) -> Record:
    """Stands for something in the starting document, which no record of its own node has superseded."""
    return Record(position, NEVER, None, Kind.SET)


class Merge:
    def __init__(self, source: Source, window: Window) -> None:
        self.unwoven: Unwoven = set()
        self._source = source
        self._window = window
        self._liveness = Liveness(window)
        self._changes = _Changes()
        self._kept: set[Path] = set()
        self._killed: set[Path] = set()

    def take(self, position: int, operations: Iterable[Operation]) -> None:
        for number, (kind, path, value) in enumerate(operations):
            if path and (value is not None or kind in KILLS or kind in DICTS):
                changes = self._changes
                for key in path:
                    changes = changes.below[key]
                changes.records.append((kind, new_record((position, number, value, kind))))
                if kind in KEEPS:
                    self._kept.add(path)
                elif kind in KILLS:
                    self._killed.add(path)

    def ceiling(self) -> int:
        """NEVER, or the generation below which the merge must start instead."""
        keeps_below = self._window.index.keeps_below
        paths = self._kept.union(*(keeps_below.get(path, ()) for path in self._killed))
        return min(map(self._liveness.ceiling, paths), default=NEVER)

    def onto(self, root: Cell) -> Cell:
        return self._with_children(root, self._changes, Scope())

    def _with_children(self, cell: Cell, changes: _Changes, scope: Scope) -> Cell:
        keys = list(changes.below)
        if any(kills.incoming for kills in scope.kills):
            keys += [key for key in cell.children if key not in changes.below]
        changed = {}
        for key in keys:
            child, below = cell.children.get(key, EMPTY), changes.below.get(key, _UNCHANGED)
            inner = self._liveness.below(scope, key)
            if (new := self._with_children(self._own(child, below, inner), below, inner)) is not child:
                changed[key] = new
        return cell.with_children(changed) if changed else cell

    def _own(self, cell: Cell, changes: _Changes, scope: Scope) -> Cell:
        liveness = self._liveness
        resets = scope.kills + liveness.resets(Group.MARKS, scope.path)
        new_resets = [one for one in resets if one.incoming]  # the others have had their effect
        live = changes.records if scope.shields else _not_overwritten(changes.records)
        if new_resets:
            live = [one for one in live if liveness.is_live(one[1], new_resets, scope)]
        kinds = {kind for kind, _ in changes.records}

        def stays(position: int) -> bool:
            return liveness.is_live(_applied(position), new_resets, scope)

        writes = [write for write in cell.writes if stays(write.position)] if new_resets else list(cell.writes)
        kept = len(writes)
        writes += (Write(at, kind, value) for kind, (at, _, value, _) in live if kind in _ASSIGNMENTS)
        if any(write.first for write in cell.writes) or not kinds.isdisjoint(TEXTS):
            writes += self._texts(cell, writes, changes.records, live, scope.path)
        if changes is not _UNCHANGED:
            writes += self._contested(writes, resets, scope)
        if len(writes) > max(kept, 1):
            by_age = cmp_to_key(self._compare_ages)
            writes, new = writes[:kept], writes[kept:]
            for write in sorted(new, key=by_age):
                insort(writes, write, key=by_age)

        total = cell.total
        combining: Iterable[Record] = (record for kind, record in live if kind in COMBINING)
        # Position 0 stands for whatever is older than the window.
        if total is not None and not stays(0) and self._window.has_seen_total(scope.path):
            total, combining = None, liveness.live(Group.INCREMENTS, resets, scope)
        total = self._total(total, combining)

        items, members = cell.items, cell.members
        if new_resets:
            items = items and items.keep(stays, 0 if stays(0) else self._window.floor, self._source)
            members = members and Members.of((one, tuple(filter(stays, adders))) for one, adders in members.items())
        items = self._items(items, [record for kind, record in live if kind is _APPEND])
        if Kind.ADD in kinds or Kind.DISCARD in kinds:
            members = self._members(members, changes.records, new_resets, scope)
        return cell.with_own(tuple(writes), total, items, members or None)

    def _compare_ages(self, one: Write, other: Write) -> int:
        return -1 if self._source.graph.older(one.position, other.position) else 1

    def _texts(self, cell: Cell, left: list[Write], records: _Records, live: _Records, path: Path) -> list[Write]:
        """The live incoming versions. While each edit is made on all before it, its splices give its text."""
        source, sees = self._source, self._window.sees
        latest = _versions(cell.writes)
        made: dict[int, Write] = {}
        for kind, (position, _, value, _) in {one[1].position: one for one in records if one[0] in TEXTS}.values():
            write = text_write(source, position, kind, value)
            if kind is Kind.EDIT and value is not None:
                versions = latest.pop(write.first, [])
                if all(sees(position, version.position) for version in versions):
                    write = edited(source, write, versions, value)
            if write.value:
                latest[write.first] = [write]
            made[position] = write
        new = [made[record.position] for kind, record in live if kind in TEXTS]
        self.unwoven.update((path, write.first) for write in new if write.first and not write.value)
        for first, versions in _versions([*left, *new]).items():
            if versions != latest.get(first):
                self.unwoven.add((path, first))
        return new

    def _contested(self, writes: list[Write], resets: tuple[Resets, ...], scope: Scope) -> list[Write]:
        """The deletions that have come into conflict."""
        window = self._window
        if not window.lines(Group.DELETES, scope.path):
            return []
        known = {write.position for write in writes if write.kind is Kind.DELETE}
        return [
            Write(position, Kind.DELETE, value)
            for position, _, value, _ in self._liveness.live(Group.DELETES, resets, scope)
            if position not in known and window.is_contested(scope.path, position)
        ]

    def _total(self, total: Total | None, records: Iterable[Record]) -> Total | None:
        graph = self._source.graph
        for position, _, value, kind in records:
            total = combined(total, kind, [(position, value or b"")], graph, self._is_ancestor)
        return total

    def _is_ancestor(self, one: int, other: int) -> bool:
        return one & GENERATION < other & GENERATION and self._source.graph.includes((other,), (one,))

    def _items(self, items: Items | None, appends: list[Record]) -> Items | None:
        """A segment's items stay together: only their nodes' descendants could come between, and those are later."""
        for _, records in groupby(appends, lambda record: record.position >> 32):
            run = [(position, value or b"") for position, _, value, _ in records]
            if items is None or self._window.sees(run[0][0], items.last):
                items = (items or NO_ITEMS).extend(run)
            else:
                items = items.insert(run, self._source)
        return items

    def _members(
        self, members: Members | None, records: _Records, resets: list[Resets], scope: Scope
    ) -> Members | None:
        adds: dict[bytes, list[Record]] = {}
        for kind, record in records:
            if kind is Kind.ADD:
                adds.setdefault(record.value or b"", []).append(record)
                adds.setdefault(IS_SET, []).append(record)
            elif kind is Kind.DISCARD:
                adds.setdefault(record.value or b"", [])
        members = members or NO_MEMBERS
        for member, new in adds.items():
            over = [*self._liveness.resets(Group.MEMBERS, (*scope.path, member)), *resets]
            each = (*map(_applied, members.adders(member)), *new)
            adders = tuple(record.position for record in each if self._liveness.is_live(record, over, scope))
            members = members.with_adders(member, adders)
        return members or None


def _not_overwritten(records: _Records) -> _Records:
    """Less those that a later kill of their own segment supersedes, which is most of a variable's."""
    left, killed = [], -1
    for one in reversed(records):
        if (segment := one[1][0] >> 32) != killed:
            left.append(one)
            killed = segment if one[0] in KILLS else -1
    return left[::-1]


def _versions(writes: Iterable[Write]) -> dict[bytes, list[Write]]:
    """The readable versions of each text."""
    found: dict[bytes, list[Write]] = {}
    for write in writes:
        if write.first and write.value:
            found.setdefault(write.first, []).append(write)
    return found
