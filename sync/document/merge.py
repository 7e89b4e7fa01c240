"""Applying nodes that are concurrent with some of the document, or with each other.

A document keeps no tombstones and no single increments. Where a merge needs them, it reads them from its window.

A dict assignment does not rewrite the leaves that it keeps. So that it survives a concurrent deletion whole, it
shields them: from the deletion, and from whatever the deleting side did to them first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from rpds import HashTrieMap

from ...proto.records import Kind, Operation
from ...proto.values import Path
from ..graph import GENERATION, NEVER, within
from .cells import TEXTS, Cell, Total, Write
from .items import Items
from .replay import Replay
from .source import Source
from .window import KILLS, Group, Record, Window


def _prefixes(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(1, len(path) + 1)]


class Merge(Replay):
    def __init__(self, source: Source, root: Cell, window: Window) -> None:
        super().__init__(source, root)
        self._window = window
        self._start = root
        self._touched: set[Path] = set()
        self._kept: set[Path] = set()  # dict assignments that an incoming node makes, or deletes over
        self._killed: set[Path] = set()
        self._reset: set[Path] = set()  # counters
        self._shields: dict[Path, list[tuple[int, list[int]]]] = {}

    def apply(self, position: int, operations: Iterable[Operation]) -> None:
        for kind, path, _ in operations:
            self._touched.add(path)
            if kind is Kind.KEEP:
                self._kept.add(path)
            elif kind in KILLS and path not in self._killed:
                self._killed.add(path)
                self._kept |= self._window.index.keeps_below.get(path, set())
        super().apply(position, operations)

    def ceiling(self) -> int:
        """NEVER, unless a new shield protects something that the starting document has already dropped.

        The merge must then start again, from a state whose generations are all below the result.
        """
        window, lowest = self._window, NEVER
        for path in self._kept:
            for keep, kills in self._shields_at(path):
                if not within(window.incoming, keep):
                    if any(within(window.incoming, kill) for kill in kills):
                        lowest = min(lowest, keep & GENERATION)
                    continue
                for line in window.lines(Group.ANY_BELOW, path) + self._kills_over(path):
                    missed = next((record.position for record in line if not window.sees(keep, record.position)), 0)
                    if missed and not within(window.incoming, missed):
                        lowest = min(lowest, missed & GENERATION)
        return lowest

    def finish(self) -> None:
        for path in self._reset:
            self._recount(path)
        for path in {prefix for touched in self._touched for prefix in _prefixes(touched)}:
            for deletion in self._live(Group.DELETES, path):
                contests = self._window.concurrent(self._window.lines(Group.CONTESTS, path), deletion.position)
                write = Write(deletion.position, Kind.DELETE, deletion.value)
                if any(contests) and write not in self.root.at(path).writes:
                    self._replace(path, self._with_write(self.root.at(path), write))

    def _replace(self, path: Path, cell: Cell) -> None:
        self.root = self.root.changed(path, lambda _: cell)

    def _recount(self, path: Path) -> None:
        window = self._window
        resets = [record.position for line in self._resets(path) for record in line[-1:]]
        if self._shields_over(path):
            resets = [record.position for line in self._resets(path) for record in line]
        # Position 0 stands for whatever is older than the window.
        old_stays = all(self._spared(path, 0, reset) for reset in resets if within(window.incoming, reset))
        total: Total | None = self._start.at(path).total if old_stays else None
        for record in self._live(Group.INCREMENTS, path):
            if not old_stays or within(window.incoming, record.position):
                total = self._added(total, record.position, record.value or b"")
        cell = self.root.at(path)
        self._replace(path, cell.with_own(cell.writes, total, cell.items, cell.members))

    def _live(self, group: Group, path: Path) -> Iterator[Record]:
        window = self._window
        if not window.lines(group, path):
            return
        shielded = bool(self._shields_over(path))
        resets = [record for line in self._resets(path) for record in (line if shielded else line[-1:])]
        resets.sort(key=lambda record: -(record.position & GENERATION))  # the likeliest to follow come first
        for line in window.lines(group, path):
            for record in reversed(line):
                if not any(
                    window.follows(reset, record)
                    and not (shielded and self._spared(path, record.position, reset.position))
                    for reset in resets
                ):
                    yield record
                elif not shielded:
                    break

    def _resets(self, path: Path) -> list[list[Record]]:
        return self._window.lines(Group.ASSIGNS, path) + self._kills_over(path[:-1])

    def _kills_over(self, path: Path) -> list[list[Record]]:
        return [line for prefix in _prefixes(path) for line in self._window.lines(Group.KILLS, prefix)]

    def _shields_at(self, path: Path) -> list[tuple[int, list[int]]]:
        """Each dict assignment at `path` that has concurrent kills over it, with the last of them in each segment."""
        shields = self._shields.get(path)
        if shields is None:
            shields = self._shields[path] = []
            for line in self._window.lines(Group.KEEPS, path):
                others = [
                    kills for kills in self._kills_over(path) if kills[0].position >> 32 != line[0].position >> 32
                ]
                for keep in line if others else ():
                    if kills := list(self._window.concurrent(others, keep.position)):
                        shields.append((keep.position, kills))
        return shields

    def _shields_over(self, path: Path) -> list[tuple[int, list[int]]]:
        return [shield for prefix in _prefixes(path) for shield in self._shields_at(prefix)]

    def _spared(self, path: Path, entry: int, by: int) -> bool:
        sees = self._window.sees
        return any(
            sees(keep, entry) and not sees(keep, by) and not sees(by, keep) and any(sees(kill, by) for kill in kills)
            for keep, kills in self._shields_over(path)
        )

    def _survivors(self, path: Path) -> Callable[[int], bool]:
        sees, node = self._window.sees, self._position
        if self._shields_over(path):
            return lambda entry: not sees(node, entry) or self._spared(path, entry, node)
        return lambda entry: not sees(node, entry)

    def _cleared(self, cell: Cell, path: Path, below: bool) -> Cell:
        if cell.empty:
            return cell
        survives = self._survivors(path)
        writes = tuple(write for write in cell.writes if survives(write.position))
        if len(writes) < len(cell.writes) and any(write.kind in TEXTS for write in writes):
            self.unwoven.add(path)
        if cell.total is not None:
            self._reset.add(path)
        floor = 0 if self._shields_over(path) else self._window.floor
        items = cell.items and cell.items.keep(survives, floor, self.source)
        members = None
        if cell.members is not None:
            kept = {member: tuple(filter(survives, adders)) for member, adders in cell.members.items()}
            kept = {member: adders for member, adders in kept.items() if adders}
            members = HashTrieMap(kept) if kept else None
        left = cell.with_own(writes, None, items, members)
        for key, child in cell.children.items() if below else ():
            left = left.with_child(key, self._cleared(child, (*path, key), True))
        return left

    def _listed(self, items: Items, value: bytes) -> Items:
        if not items.length or self._window.sees(self._position, items.last):
            return super()._listed(items, value)
        return items.insert((self._position, value), self.source)
