"""The values that a handle builds on without having read them, which its writes must leave alone.

A handle whose last read lies in trimmed history may have to go on from the base. Its nodes then descend from records
that it never saw, and would replace them with no conflict.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

from ...proto.errors import Evicted
from ...proto.records import Kind, Operation
from ...proto.values import Path, show_path
from ..document.cells import Cell
from ..document.combining.totals import COMBINING
from ..graph.ancestry import Heads
from ..history.open_flow import OpenFlow

_ADDING = (COMBINING - {Kind.PATCH}) | {Kind.APPEND, Kind.ADD}
_MARKS = Kind.DICT, Kind.KEEP


class UnreadValue(Evicted):
    def __init__(self, flow: str, what: str) -> None:
        super().__init__(
            f"nothing was written: this handle has not read {what} in flow {flow!r}, and the history that would keep "
            "both sides as a conflict is trimmed here. Call `get()` first"
        )


class Unread:
    """By path, since positions change with the base. Each has the number of the last skip that found it unread."""

    def __init__(self) -> None:
        self.skips = 0
        self._at: dict[Path, int] = {}  # where there is more than a dict's mark
        self._within: dict[Path, int] = {}

    def skip(self, flow: OpenFlow, read: Heads, heads: Heads) -> None:
        """Note what is live in `heads` and was not in `read`."""
        has_read = cache(lambda position: flow.graph.includes(read, (position,)))
        self.skips += 1
        for path, cell in _cells(flow.engine.root(heads), ()):
            unread = [write for write in cell.writes if not has_read(write.position)]
            # A total does not say which nodes it adds up.
            has_more = cell.total is not None or not all(map(has_read, _adders(flow, cell)))
            if has_more or any(write.kind not in _MARKS for write in unread):
                self._at[path] = self.skips
            if has_more or unread:
                self._within.update((path[:depth], self.skips) for depth in range(1, len(path) + 1))

    def check(self, flow: str, operations: Iterable[Operation], skips_read: int) -> None:
        for kind, path, _ in operations:
            if kind not in _ADDING and (self._at if kind in _MARKS else self._within).get(path, 0) > skips_read:
                raise UnreadValue(flow, f"what the write would replace at {show_path(path)}")


def _cells(cell: Cell, path: Path) -> Iterator[tuple[Path, Cell]]:
    for key, child in cell.children.items():
        yield (*path, key), child
        yield from _cells(child, (*path, key))


def _adders(flow: OpenFlow, cell: Cell) -> Iterator[int]:
    if cell.items:
        for part in [*(page.items(flow) for page in cell.items.pages), cell.items.tail]:
            yield from (position for position, _ in part)
    for _, adders in cell.members.items() if cell.members else ():
        yield from adders
