"""A record of stock, progress or a patch in a few words, for the log and the inspector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....proto.combining import cell_bytes


def phrase(kind: str, place: str, value: Any, shown: Callable[[Any], str]) -> str | None:
    """`kind` and `value` are as in `Node.operations`, and `shown` makes a value safe to show. None for other kinds."""
    if kind == "allot":
        return f"{place}: allot {value[0]} to {shown(value[1])}"
    if kind in ("spend", "give"):
        return f"{place}: {kind} {value[0]}" + (f" to {shown(value[2])}" if kind == "give" else "")
    if kind in ("max", "min"):
        return f"{place}: {kind} {shown(value)}"
    if kind == "advance":
        return f"{place}: advance to {shown(value[0])}"
    if kind == "patch":
        cells = len(value[3]) // cell_bytes(value[0])
        return f"{place}: patch {cells:,} cell{'s' * (cells > 1)}"
    return None
