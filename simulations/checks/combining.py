"""Checks stock, progress and patches against their live writes, without using the code that combined them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...proto.combining import cell_bytes, patched_cells
from ..violations import COUNTERS, NO_SILENT_LOSS

KINDS = frozenset({"allot", "spend", "give", "max", "min", "advance", "patch"})
Write = tuple[int, str, Any]
"""A node's number, and a record's kind and value."""


def broken_combination(
    writes: Sequence[Write], assigned: Sequence[Any], shown: Sequence[Any], follows: Callable[[int, int], bool]
) -> Iterator[tuple[str, str]]:
    """`writes` and `assigned` are all that is live at a path, and `shown` all that a reader finds there."""
    kinds, written = {kind for _, kind, _ in writes}, [value for _, _, value in writes]
    plain = [value for value in shown if not hasattr(value, "shape")]
    if kinds <= {"allot", "spend", "give"}:
        shares: Counter[str] = Counter()
        for _, kind, (amount, device, *receiver) in writes:
            shares.update({device: amount if kind == "allot" else -amount, **dict.fromkeys(receiver, amount)})
        if max(shares.total(), 0) not in plain or (min(shares.values()) < 0) != (dict(shares) in plain):
            yield COUNTERS, f"the shares are {dict(shares)}, but the stock shows {shown!r:.80}"
    elif kinds == {"patch"}:
        yield from _lost_cells(writes, assigned, shown, follows)
    elif kinds == {"advance"} and not assigned and len({repr(order) for _, order in written}) == 1:
        if plain != [stage := max((stage for stage, _ in written), key=written[0][1].index)]:
            yield NO_SILENT_LOSS, f"it had advanced to {stage!r}, but shows {shown!r:.80}"
    elif kinds in ({"max"}, {"min"}) and not assigned and {*map(type, written)} <= {int, float}:
        furthest = (max if "max" in kinds else min)(written)
        if plain != [furthest]:
            yield NO_SILENT_LOSS, f"it had reached {furthest!r}, but shows {shown!r:.80}"


def _cell_of(values: Sequence[Any], dtype: str, shape: tuple[int, ...], cell: int) -> set[bytes]:
    arrays = (value for value in values if hasattr(value, "shape"))
    return {one.ravel()[cell : cell + 1].tobytes() for one in arrays if (one.dtype.str, one.shape) == (dtype, shape)}


def _lost_cells(
    writes: Sequence[Write], assigned: Sequence[Any], shown: Sequence[Any], follows: Callable[[int, int], bool]
) -> Iterator[tuple[str, str]]:
    cells: dict[tuple[str, tuple[int, ...], int], list[tuple[int, bytes]]] = {}
    for node, _, (dtype, shape, triples, data, _) in writes:
        width = cell_bytes(dtype)
        for n, cell in enumerate(at for start, length in patched_cells(triples) for at in range(start, start + length)):
            cells.setdefault((dtype, tuple(shape), cell), []).append((node, data[n * width : (n + 1) * width]))
    for (dtype, shape, cell), each in cells.items():
        wanted = {value for node, value in each if not any(other != node and follows(other, node) for other, _ in each)}
        found, unpatched = (_cell_of(arrays, dtype, shape, cell) for arrays in (shown, assigned))
        if found and not wanted <= found <= wanted | unpatched:
            yield NO_SILENT_LOSS, f"cell {cell} was patched to {sorted(wanted)}, but shows {sorted(found)}"
