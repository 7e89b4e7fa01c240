"""The values of the records for stock, progress and patches: which of them make sense."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime
from typing import Any

from .errors import PeerError
from .identity import read_certificate
from .limits import MAX_TENSOR_BYTES
from .names import is_name
from .value_types.typed_value import TypedValue

MAX_DIMENSIONS = 32
_NUMBER_TYPE = re.compile(r"\|[biu]1|[<>](?:[iuf][248]|c8|c16)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def is_share_change(value: Any, names: int) -> bool:
    """An amount, and then the names of this many different devices."""
    if type(value) is not list or len(value) != names + 1 or type(value[0]) is not int:
        return False
    return 0 <= value[0] < 1 << 63 and all(map(is_name, value[1:])) and len({*value[1:]}) == names


def is_spending(value: Any, names: int) -> bool:
    """The same, and then perhaps the writer's certificate."""
    return type(value) is list and is_share_change(without_certificate(value), names)


def without_certificate(value: list[Any]) -> list[Any]:
    return value[:-1] if value and type(value[-1]) is bytes else value


def owns_share(author: bytes, fleet: Callable[[], bytes | None], value: list[Any]) -> bool:
    """Whether this key may write this spend or give.

    The record brings its own proof, since replicas that know different certificates must still agree. Until a device
    joins, its name is the start of its key. The aggregator writes devices' late work anew.
    """
    name, fleet_key = value[1], fleet()
    if author == fleet_key or name == author.hex()[:12]:
        return True
    if not fleet_key or type(value[-1]) is not bytes:
        return False
    try:
        certificate = read_certificate(fleet_key, value[-1])
    except PeerError:
        return False
    return (certificate.key, certificate.name) == (author, name)


def rank(value: Any) -> tuple[str, Any] | None:
    """For MAX and MIN: the family of values that it can be compared with, and its place among them."""
    kind = type(value)
    if kind is int or (kind is float and not math.isnan(value)):
        return "number", value
    if kind is datetime:
        return ("local time", value) if value.utcoffset() is None else ("time", value - _EPOCH)
    return ("text", value) if kind is str else ("date", value) if kind is date else None


def is_stage(value: Any) -> bool:
    """A str, an int or an enum's member."""
    return type(value.data if type(value) is TypedValue else value) in (str, int)


def is_advance(value: Any) -> bool:
    """A stage, and all the stages in their order."""
    if type(value) is not list or len(value) != 2 or type(order := value[1]) is not list:
        return False
    return all(map(is_stage, [value[0], *order])) and value[0] in order and len({*order}) == len(order)


def cell_bytes(dtype: Any) -> int:
    """The size of an array's cell, from numpy's name for its type. 0 if such an array cannot be patched."""
    return int(dtype[2:]) if type(dtype) is str and _NUMBER_TYPE.fullmatch(dtype) else 0


def is_patch(value: Any) -> bool:
    """The array's type and shape, the cells as triples for `patched_cells`, their bytes, and the array's generation."""
    if (
        type(value) is not list
        or list(map(type, value)) != [str, list, list, bytes, int]
        or not 0 <= value[4] < 1 << 32
    ):
        return False
    dtype, shape, triples, data, _ = value
    if len(shape) > MAX_DIMENSIONS or len(triples) % 3 or not all(type(n) is int and n >= 0 for n in shape + triples):
        return False
    gaps, lengths, repeats = triples[::3], triples[1::3], triples[2::3]
    written = sum(length * times for length, times in zip(lengths, repeats, strict=True))
    end = written + sum(gap * times for gap, times in zip(gaps, repeats, strict=True))
    fits = end <= math.prod(shape) <= MAX_TENSOR_BYTES and all(lengths) and all(repeats)
    return fits and 0 < len(data) == written * cell_bytes(dtype)


def patched_cells(triples: list[int]) -> Iterator[tuple[int, int]]:
    """The start and length of each run of cells, in C order. A triple says: skip this many, write so many, so often."""
    at = 0
    for gap, length, times in zip(triples[::3], triples[1::3], triples[2::3], strict=True):
        for _ in range(times):
            yield at + gap, length
            at += gap + length
