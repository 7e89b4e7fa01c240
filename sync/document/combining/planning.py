"""From Allot, Spend, Give, Max, Min, Advance and Patch to their records. Wrong arguments are refused here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from ....proto import combining, values
from ....proto.errors import InvalidValue, LimitExceeded
from ....proto.importing import load
from ....proto.limits import INLINE_VALUE_BYTES, MAX_BODY_BYTES
from ....proto.names import check_name
from ....proto.records import Kind
from ....proto.tensors import Layout
from ....proto.values import Path, plain_scalar, show, show_path
from ..deltas import Advance, Allot, Give, Max, Min, Patch, Spend

Owner = Callable[[], tuple[str, bytes]]
"""Gives the writer's name, and its certificate if it has one."""


def stock_records(change: Allot | Spend | Give, path: Path, owner: Owner) -> list[tuple[Kind, bytes]]:
    def record(kind: Kind, amount: Any, *names: Any, certificate: bytes = b"") -> tuple[Kind, bytes]:
        value = [plain_scalar(amount), *(check_name(plain_scalar(name), "device name") for name in names)]
        if len({*value[1:]}) < len(names):
            raise InvalidValue(f"cannot give from the stock at {show_path(path)} to {names[0]!r}, which is this device")
        if not combining.is_share_change(value, len(names)):
            raise InvalidValue(
                f"cannot {kind.name.lower()} {show(amount)} at {show_path(path)}: use an int from 0 to 2**63 - 1"
            )
        if len(data := values.encode([*value, certificate] if certificate else value)) > INLINE_VALUE_BYTES:
            raise LimitExceeded("this device's certificate is too long to spend with: invite it with fewer patterns")
        return kind, data

    if not isinstance(change, Allot):
        name, certificate = owner()
        kind, receivers = (Kind.GIVE, [change.to]) if isinstance(change, Give) else (Kind.SPEND, [])
        return [record(kind, change.amount, name, *receivers, certificate=certificate)]
    if not isinstance(change.shares, Mapping) or not change.shares:
        raise InvalidValue(f'Allot at {show_path(path)} takes amounts by device name, as in Allot({{"robot-1": 10}})')
    return [record(Kind.ALLOT, amount, name) for name, amount in change.shares.items()]


def progress_record(change: Max | Min | Advance, path: Path) -> tuple[Kind, bytes]:
    if isinstance(change, Advance):
        is_ordered = isinstance(change.order, Sequence) and not isinstance(change.order, str | bytes)
        kind, value = Kind.ADVANCE, [plain_scalar(change.stage), is_ordered and list(map(plain_scalar, change.order))]
        if not combining.is_advance(value):
            raise InvalidValue(
                f"cannot advance {show_path(path)} to {show(change.stage)}: "
                "`order` must be a list or tuple of different strs, ints or members of an enum in `types=`, "
                "and the stage one of them"
            )
    else:
        kind, value = Kind.MAX if isinstance(change, Max) else Kind.MIN, plain_scalar(change.value)
        if combining.rank(value) is None:
            raise InvalidValue(
                f"{type(change).__name__} at {show_path(path)} takes an int, a float other than NaN, a str, a date or "
                f"a datetime, not {show(value)}"
            )
    if len(data := values.encode(value, path)) > INLINE_VALUE_BYTES:
        raise LimitExceeded(f"the {type(change).__name__} at {show_path(path)} is over {INLINE_VALUE_BYTES} bytes")
    return kind, data


def patch_records(change: Patch, path: Path, layout: Layout, made_on: int) -> Iterator[bytes]:
    """Its cost follows the patch and the array's sides, not the array's size."""
    numpy, (dtype, shape) = load("numpy"), layout
    try:
        places = [numpy.broadcast_to(axis, shape)[change.index] for axis in numpy.indices(shape, sparse=True)]
        if places[0].size * combining.cell_bytes(dtype) > MAX_BODY_BYTES:
            raise LimitExceeded(f"the patch of {show_path(path)} is over {MAX_BODY_BYTES} bytes. Split it")
        parts = change.index if type(change.index) is tuple else (change.index,)
        if not places[0].size and not any(isinstance(part, list | numpy.ndarray) for part in parts):
            raise IndexError("the index takes in no cell")
        data = _cast(numpy, change.values, dtype)
        if data.shape != places[0].shape:
            data = _broadcast(numpy, data, places[0].shape)
    except (IndexError, OverflowError, TypeError, ValueError) as error:
        raise InvalidValue(f"cannot patch the array of shape {shape} at {show_path(path)}: {error}") from None
    # Backwards, since of two values for one cell numpy keeps the last.
    cells, chosen = numpy.unique(numpy.ravel(numpy.ravel_multi_index(places, shape))[::-1], return_index=True)
    data, step = data.ravel()[::-1][chosen], INLINE_VALUE_BYTES * 3 // 4 // data.itemsize
    for start in range(0, len(cells), step):
        yield from _encoded(numpy, layout, made_on, cells[start : start + step], data[start : start + step])


def _broadcast(numpy: Any, data: Any, shape: tuple[int, ...]) -> Any:
    try:
        return numpy.broadcast_to(data, shape)
    except ValueError:
        raise ValueError(f"the index takes in cells of shape {shape}, and the values have shape {data.shape}") from None


def _cast(numpy: Any, given: Any, dtype: str) -> Any:
    """Floats may be rounded. Nothing else may change."""
    array, wanted = numpy.asarray(given), numpy.dtype(dtype)
    if array.dtype.kind in ("biufc" if wanted.kind == "c" else "biuf") and not numpy.ma.is_masked(given):
        with numpy.errstate(all="ignore"):
            cast = array.astype(wanted)
        if (numpy.isfinite(cast) == numpy.isfinite(array) if wanted.kind in "fc" else cast == array).all():
            return cast
    raise ValueError(f"its type, {wanted.name}, cannot hold all the values")


def _encoded(numpy: Any, layout: Layout, made_on: int, cells: Any, data: Any) -> Iterator[bytes]:
    gaps = numpy.diff(cells, prepend=-1) - 1
    firsts = numpy.union1d([0], numpy.flatnonzero(gaps))
    runs = zip(gaps[firsts].tolist(), numpy.diff(firsts, append=len(cells)).tolist(), strict=True)
    triples = [number for run, alike in groupby(runs) for number in (*run, len(list(alike)))]
    value = values.encode([layout[0], list(layout[1]), triples, data.tobytes(), made_on])
    if len(value) <= INLINE_VALUE_BYTES:
        yield value
    else:
        for half in slice(len(cells) // 2), slice(len(cells) // 2, None):
            yield from _encoded(numpy, layout, made_on, cells[half], data[half])
