"""The patched cells of an array: for each, the writes that no later patch has replaced. Immutable.

So what is kept is bounded by the array's size, however many patches there were.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cmp_to_key
from itertools import pairwise
from typing import Any, NamedTuple

from rpds import HashTrieMap, HashTrieSet

from ....proto.combining import cell_bytes, patched_cells
from ....proto.tensors import Layout
from ...graph.ancestry import NEVER

TILE_CELLS = 256

Run = tuple[int, int, bytes]
"""Neighbouring cells: the first one's number in its tile, the position of the node that wrote them, and their bytes."""
Before = Callable[[int, int], bool]
"""Whether one node comes before another."""


class Patches(NamedTuple):
    layout: Layout
    tiles: HashTrieMap[int, tuple[Run, ...]] = HashTrieMap()
    overlapping: HashTrieSet[int] = HashTrieSet()
    """The tiles in which a cell has several writes."""
    contested: HashTrieSet[int] = HashTrieSet()
    """The tiles in which a cell has different values."""
    newest: int = 0
    made_on: int = NEVER
    """The generation of the oldest assignment that one of the patches was made on."""

    @property
    def width(self) -> int:
        return cell_bytes(self.layout[0])

    def with_tile(self, number: int, runs: Iterable[Run], place: slice = slice(None)) -> Patches:
        """`runs` replace this part of the tile's. None of the rest overlaps any other."""
        new, tile = sorted(runs), list(self.tiles.get(number, ()))
        tile[place], overlaps = new, self._overlaps(new)
        overlapping, contested = self.overlapping, self.contested
        if overlaps or number in overlapping:
            overlapping = overlapping.insert(number) if overlaps else overlapping.discard(number)
            is_contested = any(len({value for _, value in found}) > 1 for found in overlaps.values())
            contested = contested.insert(number) if is_contested else contested.discard(number)
        tiles = self.tiles.insert(number, tuple(tile))
        return Patches(self.layout, tiles, overlapping, contested, self.newest, self.made_on)

    def patched(self, position: int, triples: list[int], data: bytes, is_ancestor: Before) -> Patches:
        width, patches, offset = self.width, self, 0
        written: dict[int, list[Run]] = {}
        for start, length in patched_cells(triples):
            while length:
                number, first = divmod(start, TILE_CELLS)
                count = min(length, TILE_CELLS - first)
                written.setdefault(number, []).append((first, position, data[offset : offset + count * width]))
                start, length, offset = start + count, length - count, offset + count * width
        is_ancestor = cache(is_ancestor)
        for number, new in written.items():
            covered, replaced = sum(_mask(run, width) for run in new), 0
            runs: list[Run] = []
            tile, place = self.tiles.get(number, ()), slice(None)
            if number not in self.overlapping:  # so only the neighbours matter, however full the tile is
                place = slice(max(bisect_left(tile, new[0][:1]) - 1, 0), bisect_left(tile, (covered.bit_length(),)))
            for run in tile[place]:
                overlaps = _mask(run, width) & covered and run[1] != position
                if overlaps and is_ancestor(run[1], position):
                    runs += _without(run, covered, width)
                    continue
                if overlaps and is_ancestor(position, run[1]):
                    replaced |= _mask(run, width)
                runs.append(run)
            runs += (part for run in new for part in _without(run, replaced, width))
            patches = patches.with_tile(number, runs, place)
        return patches

    def _overlaps(self, runs: Sequence[Run]) -> dict[int, list[tuple[int, bytes]]]:
        """Each cell's writes, unless no two of the runs overlap."""
        width = self.width
        found: dict[int, list[tuple[int, bytes]]] = {}
        if any(one[0] + len(one[2]) // width > other[0] for one, other in pairwise(runs)):
            for first, position, data in runs:
                for at in range(0, len(data), width):
                    found.setdefault(first + at // width, []).append((position, data[at : at + width]))
        return found

    def disputes(self, is_older: Before) -> dict[int, list[tuple[bytes, int]]]:
        """Each cell that has different values: those, newest first, each with the position of a node that wrote it."""

        def compare(one: int, other: int) -> int:
            return 0 if one == other else -1 if is_older(one, other) else 1

        age, found = cmp_to_key(compare), {}
        for number in sorted(self.contested):
            for cell, writes in sorted(self._overlaps(self.tiles[number]).items()):
                distinct: dict[bytes, int] = {}
                for position, value in sorted(writes, key=lambda write: (age(write[0]), write[1]), reverse=True):
                    distinct.setdefault(value, position)
                if len(distinct) > 1:
                    found[number * TILE_CELLS + cell] = list(distinct.items())
        return found

    def value_at(self, cell: int) -> bytes | None:
        """One of the cell's values, if it is patched."""
        (number, at), width = divmod(cell, TILE_CELLS), self.width
        tile = self.tiles.get(number, ())
        end = bisect_left(tile, (at + 1,))
        for first, _, data in tile[0 if number in self.overlapping else max(end - 1, 0) : end]:
            if value := data[(at - first) * width : (at - first + 1) * width]:
                return value
        return None

    def onto(self, array: Any, disputes: dict[int, list[tuple[bytes, int]]], side: int = 0) -> Any:
        """Changes the array, which has this layout. A disputed cell takes its value of that number, or its first."""
        width, space = self.width, array.reshape(-1).view("u1").data
        for number, runs in self.tiles.items():
            for first, _, data in runs:
                at = (number * TILE_CELLS + first) * width
                space[at : at + len(data)] = data
        for cell, found in disputes.items():
            space[cell * width : (cell + 1) * width] = found[side if side < len(found) else 0][0]
        return array


def _mask(run: Run, width: int) -> int:
    return ((1 << len(run[2]) // width) - 1) << run[0]


def _without(run: Run, cells: int, width: int) -> Iterator[Run]:
    first, position, data = run
    left = _mask(run, width) & ~cells
    while left:
        lowest = left & -left
        start, stop = lowest.bit_length() - 1, ((left + lowest) & ~left).bit_length() - 1
        yield start, position, data[(start - first) * width : (stop - first) * width]
        left = left >> stop << stop
