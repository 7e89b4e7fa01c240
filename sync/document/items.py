"""The appended items of a list: immutable, in pages that versions share and that load when they are read."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ...proto.packing import pack, unpack
from ..graph.ancestry import GENERATION
from .source import ValueSource

Item = tuple[int, bytes]
"""The position of the node that appended it, and its value."""

_PAGE_ITEMS = 128
_PAGE_BYTES = 128 << 10


class Page:
    __slots__ = ("count", "held", "id", "last", "top")

    def __init__(self, count: int, last: int, top: int, id: bytes = b"", held: tuple[Item, ...] | None = None) -> None:
        self.count = count
        self.last = last
        self.top = top  # the highest generation among its items
        self.id = id
        self.held = held  # None once the store has it

    @classmethod
    def of(cls, items: tuple[Item, ...]) -> Page:
        return cls(len(items), items[-1][0], max([position & GENERATION for position, _ in items]), held=items)

    def items(self, source: ValueSource) -> tuple[Item, ...]:
        held = self.held
        return decode_page(source.state_cache.page(self.id)) if held is None else held

    def values(self, source: ValueSource) -> list[bytes]:
        if (held := self.held) is not None:
            return [value for _, value in held]
        found: list[bytes] = unpack(source.state_cache.page(self.id), "a page")[1]
        return found


def encode_page(items: tuple[Item, ...]) -> bytes:
    """The positions and then the values, since most reads want only those."""
    return pack(list(zip(*items, strict=True)))


@lru_cache(maxsize=16)
def decode_page(data: bytes) -> tuple[Item, ...]:
    return tuple(zip(*unpack(data, "a page"), strict=True))


class Items(NamedTuple):
    pages: tuple[Page, ...] = ()
    tail: tuple[Item, ...] = ()
    tail_bytes: int = 0
    length: int = 0
    hint: tuple[int, int] = (0, 0)
    """The page and index after the last inserted item, where its writer's next one belongs. The tail is a last page."""

    @property
    def last(self) -> int:
        return self.tail[-1][0] if self.tail else self.pages[-1].last

    def first(self, source: ValueSource) -> int:
        return self._part(0, source)[0][0]

    def extend(self, items: Iterable[Item]) -> Items:
        pages, tail, tail_bytes, length = self.pages, list(self.tail), self.tail_bytes, self.length
        for item in items:
            tail.append(item)
            tail_bytes, length = tail_bytes + len(item[1]), length + 1
            if len(tail) >= _PAGE_ITEMS or tail_bytes >= _PAGE_BYTES:
                pages, tail, tail_bytes = (*pages, Page.of(tuple(tail))), [], 0
        return Items(pages, tuple(tail), tail_bytes, length, self.hint)

    def insert(self, run: list[Item], source: ValueSource) -> Items:
        """Put items that follow each other where list order puts the first, after its node's earlier items."""
        number, at = self._place(lambda position: source.graph.listed_before(run[0][0], position), source)
        items = self._part(number, source)
        items, hint, length = (*items[:at], *run, *items[at:]), (number, at + len(run)), self.length + len(run)
        if number == len(self.pages):
            return Items(self.pages, (), 0, length - len(items), hint).extend(items)
        starts = range(0, max(len(items) - _PAGE_ITEMS, 0) + 1, _PAGE_ITEMS)  # the last page takes the rest
        parts = [Page.of(items[start:stop]) for start, stop in pairwise([*starts, len(items)])]
        skipped = min((hint[1] - 1) // _PAGE_ITEMS, len(parts) - 1)
        pages = (*self.pages[:number], *parts, *self.pages[number + 1 :])
        return Items(pages, self.tail, self.tail_bytes, length, (number + skipped, hint[1] - skipped * _PAGE_ITEMS))

    def _place(self, goes_before: Callable[[int], bool], source: ValueSource) -> tuple[int, int]:
        """A page and an index. Each comparison climbs through the history, so the hint is tried first."""
        number, at = self.hint
        items = self._part(number, source) if at else ()
        if 0 < at < len(items) and not goes_before(items[at - 1][0]) and goes_before(items[at][0]):
            return number, at
        number = len(self.pages)
        if self.pages and goes_before(self.pages[-1].last):
            number = bisect_left(self.pages, True, key=lambda page: goes_before(page.last))
        return number, bisect_left(self._part(number, source), True, key=lambda other: goes_before(other[0]))

    def _part(self, number: int, source: ValueSource) -> tuple[Item, ...]:
        return self.pages[number].items(source) if number < len(self.pages) else self.tail

    def keep(self, survives: Callable[[int], bool], floor: int, source: ValueSource) -> Items | None:
        """The items that survive a reset. None of generation `floor` or lower does, so their pages stay unread."""
        parts = [*(page.items(source) for page in self.pages if page.top > floor), self.tail]
        kept = Items().extend(item for part in parts for item in part if survives(item[0]))
        return self if kept.length == self.length else kept if kept.length else None

    def values(self, source: ValueSource, start: int, stop: int) -> Iterator[list[bytes]]:
        """Page by page."""
        offset = 0
        for page in self.pages:
            if offset + page.count > start and offset < stop:
                yield page.values(source)[max(start - offset, 0) : stop - offset]
            offset += page.count
        if offset < stop:
            yield [value for _, value in self.tail[max(start - offset, 0) : stop - offset]]


NO_ITEMS = Items()
