"""Progress that never goes back: the furthest of a path's live MAX, MIN or ADVANCE records."""

from __future__ import annotations

from typing import Any, NamedTuple

from ....proto import values
from ....proto.combining import is_stage, rank
from ....proto.records import Kind, is_reference


class Scale(NamedTuple):
    """Records on one scale combine. Those on different scales are in conflict."""

    kind: Kind
    order: bytes
    """Encoded: the family of a MAX or MIN, or the stages of an ADVANCE."""

    def place(self, stored: bytes) -> tuple[Any, bytes] | None:
        """None if the value is not on this scale. Its bytes decide between 1 and 1.0."""
        if is_reference(stored):
            return None
        value, order = values.decode(stored), values.decode(self.order)
        if self.kind is Kind.ADVANCE:
            return (order.index(value), b"") if is_stage(value) and value in order else None
        found = rank(value)
        return (found[1], stored) if found and found[0] == order else None

    def is_beyond(self, one: bytes, other: bytes) -> bool:
        """Of two values on this scale."""
        mine, theirs = self.place(one) or (), self.place(other) or ()
        return mine < theirs if self.kind is Kind.MIN else mine > theirs


class Furthest(NamedTuple):
    value: bytes
    position: int


def scale_of(kind: Kind, stored: bytes) -> tuple[Scale, bytes]:
    """A record's scale, and its value on it."""
    value = values.decode(stored)
    if kind is Kind.ADVANCE:
        return Scale(kind, values.encode(value[1])), values.encode(value[0])
    family, _ = rank(value) or ("", None)
    return Scale(kind, values.encode(family)), stored
