"""An instance of a user's class, as data. Below the API no other form of it exists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class TypedValue:
    """What a reader gets for an instance whose class it has not listed in `types`, or that the class no longer fits.

    Writing it stores the same value again.
    """

    name: str
    """The class's, without its module."""
    data: Any
    """A dict of the fields, or the name of an enum's member, or the number of a flag."""

    def __eq__(self, other: object) -> bool:
        return type(other) is TypedValue and _frozen(self) == _frozen(other)

    def __hash__(self) -> int:
        return hash(_frozen(self))


def _frozen(value: Any) -> object:
    """Any instance may be a set's element or a dict's key, whatever its fields hold."""
    kind = type(value)
    if kind is TypedValue:
        return kind, value.name, _frozen(value.data)
    if kind in (dict, set, frozenset):
        return kind, frozenset(map(_frozen, value.items() if kind is dict else value))
    if kind in (list, tuple):
        return kind, tuple(map(_frozen, value))
    if hasattr(value, "tobytes"):
        return kind, getattr(value, "shape", None), value.tobytes()
    return kind, value if kind in (str, bytes, int) else repr(value)
