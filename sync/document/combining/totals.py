"""What a path's live combining records come to. It depends on which records they are, and not on their order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ....proto import values
from ....proto.records import Kind
from ....proto.tensors import Layout
from ...graph.ancestry import GENERATION, Graph
from .counters import Sum, incremented
from .patches import TILE_CELLS, Before, Patches
from .progress import Furthest, Scale, scale_of
from .stock import NO_STOCK, Stock

OF_STOCK = frozenset({Kind.ALLOT, Kind.SPEND, Kind.GIVE})
OF_PROGRESS = frozenset({Kind.MAX, Kind.MIN, Kind.ADVANCE})
COMBINING = frozenset({Kind.INCREMENT, Kind.PATCH, *OF_STOCK, *OF_PROGRESS})
"""They supersede nothing, and whatever supersedes one of them supersedes any."""

_INCREMENT = Kind.INCREMENT


class Total(NamedTuple):
    counter: Sum | None = None
    stock: Stock | None = None
    progress: Mapping[Scale, Furthest] = {}
    patches: Mapping[Layout, Patches] = {}

    @property
    def is_counter(self) -> bool:
        """And nothing else, as most are."""
        return not (self.stock or self.progress or self.patches)

    def writers(self) -> list[int]:
        """One node for each part."""
        newest = [part.newest for part in (self.counter, self.stock, *self.patches.values()) if part]
        return newest + [furthest.position for furthest in self.progress.values()]


NO_TOTAL = Total()


def combined(
    total: Total | None, kind: Kind, records: Sequence[tuple[int, bytes]], graph: Graph, is_ancestor: Before
) -> Total:
    """With more records of one kind, each as its node's position and its value. Their last node is their newest."""
    counter, stock, progress, patches = total or NO_TOTAL
    last = records[-1][0]

    def newest(other: int, position: int = last) -> int:
        return other if other and graph.older(position, other) else position

    if kind is _INCREMENT:
        for value, times in Counter([value for _, value in records]).items():
            counter = incremented(counter, values.decode(value), times, newest(counter.newest if counter else 0))
    elif kind in OF_STOCK:
        stock = (stock or NO_STOCK)._replace(newest=newest(stock.newest if stock else 0))
        for value, times in Counter([value for _, value in records]).items():
            stock = stock.changed(kind, values.decode(value), times)
    elif kind in OF_PROGRESS:
        progress = dict(progress)
        for position, stored in records:
            scale, value = scale_of(kind, stored)
            if (old := progress.get(scale)) is None or scale.is_beyond(value, old.value):
                progress[scale] = Furthest(value, position)
            elif value == old.value:
                progress[scale] = Furthest(value, newest(old.position, position))
    else:
        patches = dict(patches)
        for position, stored in records:
            dtype, shape, triples, data, made_on = values.decode(stored)
            layout = dtype, tuple(shape)
            new = (patches.get(layout) or Patches(layout)).patched(position, triples, data, is_ancestor)
            made_on = min(new.made_on, made_on or position & GENERATION)
            patches[layout] = new._replace(newest=newest(new.newest, position), made_on=made_on)
    return Total(counter, stock, progress, patches)


def lowered(total: Total) -> list[Any]:
    """For the state cache."""
    counter, stock, progress, patches = total
    amount = counter and values.encode([*counter.amount.as_integer_ratio(), type(counter.amount) is int])
    first = [amount, counter and counter.newest]
    if total.is_counter:
        return first
    return [
        *first,
        stock and [values.encode([[name, *one] for name, one in sorted(stock.accounts.items())]), stock.newest],
        sorted([*scale, *furthest] for scale, furthest in progress.items()),
        sorted([*layout, sorted(one.tiles.items()), one.newest, one.made_on] for layout, one in patches.items()),
    ]


def raised(item: list[Any], place: Callable[[int], int] = int) -> Total:
    """The reverse, with each position passed through `place`."""
    fields: list[Any] = item if len(item) > 2 else [*item, None, (), ()]
    amount, newest, accounts, scales, arrays = fields
    counter = stock = None
    if amount is not None:
        numerator, denominator, whole = values.decode(amount)
        counter = Sum(numerator if whole else Fraction(numerator, denominator), place(newest))
    if accounts is not None:
        stock = Stock(newest=place(accounts[1]))
        for account in values.decode(accounts[0]):
            stock = stock.booked(*account)
    progress = {Scale(Kind(kind), order): Furthest(value, place(at)) for kind, order, value, at in scales}
    patches = {}
    for dtype, shape, tiles, last, made_on in arrays:
        one = Patches((dtype, tuple(shape)), newest=place(last), made_on=made_on)
        for number, runs in tiles:
            one = one.with_tile(number, [(first, place(at), data) for first, at, data in runs])
        patches[one.layout] = one
    return Total(counter, stock, progress, patches)


def is_sound(total: Total) -> bool:
    """For one that came from elsewhere: what reading and combining take for granted."""
    counter, stock, progress, patches = total
    accounts = stock.accounts.items() if stock else ()
    return (
        bool(total.writers())
        and (counter is None or type(counter.amount) in (int, Fraction))
        and all([type(name), *map(type, account)] == [str, int, int] for name, account in accounts)
        and all(scale.kind in OF_PROGRESS and scale.place(one.value) for scale, one in progress.items())
        and all(type(one.made_on) is int for one in patches.values())
        and all(
            type(data) is bytes
            and not len(data) % one.width
            and {type(number), type(first), *map(type, one.layout[1])} == {int}
            and min(number, first) >= 0
            and first + len(data) // one.width <= min(TILE_CELLS, math.prod(one.layout[1]) - number * TILE_CELLS)
            for one in patches.values()
            for number, runs in one.tiles.items()
            for first, _, data in runs
        )
    )
