"""What a delta can hold besides plain values. A plain value assigns; these say how a change merges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from .reading import Marker

DELETE = Marker.DELETE
UNREADABLE = Marker.UNREADABLE


@dataclass(frozen=True)
class Increment:
    """Add to a number. Concurrent increments all count."""

    amount: float = 1


@dataclass(frozen=True)
class Allot:
    """Add to a stock, in shares by device name: `Allot({"robot-1": 10})`. Its value is what is left in all."""

    shares: Mapping[str, int]


@dataclass(frozen=True)
class Spend:
    """Take from this device's share of a stock, also offline. Beyond the share it raises InsufficientShare."""

    amount: int = 1


@dataclass(frozen=True)
class Give:
    """Hand a part of this device's share to another: `Give(3, to="robot-2")`. It can raise as `Spend` does."""

    amount: int
    to: str


@dataclass(frozen=True)
class Max:
    """Keep the highest value that was written: a number, a str, a date or a datetime."""

    value: Any


@dataclass(frozen=True)
class Min:
    """Keep the lowest value that was written: a number, a str, a date or a datetime."""

    value: Any


@dataclass(frozen=True)
class Advance:
    """Keep the furthest stage that was written: `Advance("done", order=("open", "claimed", "done"))`."""

    stage: str | int | Enum
    order: Sequence[str | int | Enum] | type[Enum]


@dataclass(frozen=True, eq=False)
class Patch:
    """Change part of an array, as `array[index] = values` does: `Patch(np.s_[10:20, 5], values)`.

    Only those cells are stored, and concurrent patches of different cells all apply.
    """

    index: Any
    values: Any


@dataclass(frozen=True)
class Text:
    """The new whole text. Only what changed is stored, and concurrent edits of it merge."""

    text: str


@dataclass(frozen=True)
class Atomic:
    """Assign a dict or set as one indivisible value, so that concurrent versions conflict rather than mix."""

    value: Any


@dataclass(frozen=True)
class Stored:
    """Not for users: a large array whose chunks are in the store already."""

    reference: bytes


@dataclass(frozen=True, init=False)
class _Several:
    items: tuple[Any, ...]

    def __init__(self, *items: Any) -> None:
        object.__setattr__(self, "items", items)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.items))})"


class Append(_Several):
    """Put items at the end of a list. Concurrent runs of appends are all kept, each in one piece."""


class Add(_Several):
    """Put elements into a set. An add wins over a concurrent discard."""


class Discard(_Several):
    """Take elements out of a set, if they are in it."""


@dataclass(frozen=True, init=False)
class Insert:
    """Put items into a list, before the one at `index`. Concurrent insertions are all kept."""

    index: int
    items: tuple[Any, ...]

    def __init__(self, index: int, *items: Any) -> None:
        object.__setattr__(self, "index", index)
        object.__setattr__(self, "items", items)

    def __repr__(self) -> str:
        return f"Insert({', '.join(map(repr, (self.index, *self.items)))})"


@dataclass(frozen=True)
class Remove:
    """Take items out of a list: those that the writer sees there, wherever concurrent edits put them."""

    index: int
    count: int = 1


@dataclass(frozen=True)
class Move:
    """Move an item of a list, so that its index is `to` afterwards."""

    index: int
    to: int
