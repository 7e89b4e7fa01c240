"""A lossless rearrangement of rows of bytes, after which sensor readings compress far better.

Rows of one length mostly have one layout, so they are stored byte column by byte column. A column of msgpack floats
that are short decimals becomes the steps between whole numbers, and whatever bits those get wrong.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

from .errors import MalformedMessage
from .packing import array_of, fields, pack, unpack

MAX_ROWS = 4096
_LEAST_ROWS, _MAX_WIDTH = 16, 1024  # fewer or longer rows stay as they are
_MAX_DIGITS = 15
_MAX_WHOLE = 1 << 44  # a larger one takes as many bytes as its float
_FLOAT = b"\xcb"
_SAMPLES = 16


def _is_table(width: int, count: int) -> bool:
    return count >= _LEAST_ROWS and width <= _MAX_WIDTH


def to_columns(rows: Sequence[bytes]) -> bytes | None:
    """None unless most of their bytes are in rows that have many of their length."""
    widths = list(map(len, rows))
    in_tables = sum(width * count for width, count in Counter(widths).items() if _is_table(width, count))
    if 2 * in_tables <= sum(widths) or len(rows) > MAX_ROWS:
        return None
    groups: dict[int, list[bytes]] = {}
    for row in rows:
        groups.setdefault(len(row), []).append(row)
    return pack([widths, [_group(b"".join(group), width, len(group)) for width, group in groups.items()]])


def _group(data: bytes, width: int, count: int) -> tuple[bytes, list[tuple[int, int, bytes]]]:
    if not _is_table(width, count):
        return data, []
    columns, decimals, at = [data[at::width] for at in range(width)], [], 1
    while at <= width - 8:
        if columns[at - 1] == _FLOAT * count:
            stored = _interleaved(columns[at : at + 8])
            floats = struct.unpack(f">{count}d", stored)
            if (digits := _digits(floats)) is not None:
                scale = 10**digits
                wholes = [round(scaled) if abs(scaled := one * scale) < _MAX_WHOLE else 0 for one in floats]
                steps = [(step := b - a) << 1 ^ step >> 63 for a, b in pairwise([0, *wholes])]  # the sign goes last
                columns[at : at + 8] = _split(struct.pack(f">{count}Q", *steps))
                decimals.append((at, digits, b"".join(_split(_corrected(wholes, digits, stored)))))
            at += 8
        at += 1
    return b"".join(columns), decimals


def _digits(floats: Sequence[float]) -> int | None:
    """How many decimal places nearly all of them have."""
    sample = floats[:: len(floats) // _SAMPLES]
    for digits in range(_MAX_DIGITS + 1):
        scale = 10**digits
        if (
            sum(abs(one * scale) < _MAX_WHOLE and round(one * scale) / scale == one for one in sample)
            >= len(sample) - 1
        ):
            return digits
    return None


def _corrected(wholes: Sequence[int], digits: int, bits: bytes) -> bytes:
    """The decimals as floats, exclusive-or `bits`."""
    scale = 10**digits
    floats = struct.pack(f">{len(wholes)}d", *[whole / scale for whole in wholes])
    return (int.from_bytes(floats, "big") ^ int.from_bytes(bits, "big")).to_bytes(len(bits), "big")


def _split(words: bytes) -> list[bytes]:
    return [words[at::8] for at in range(8)]


def _cut(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def _interleaved(columns: Sequence[bytes]) -> bytes:
    rows = bytearray(len(columns) * len(columns[0]))
    for at, column in enumerate(columns):
        rows[at :: len(columns)] = column
    return bytes(rows)


def from_columns(data: bytes, what: str) -> bytes:
    """The rows, joined. They are no longer than `data`. Raises MalformedMessage."""
    widths, groups = fields(unpack(data, what), what, list, list)
    counts = Counter(array_of(widths, what, int, MAX_ROWS))
    if len(groups) != len(counts):
        raise MalformedMessage(f"{what} has columns that do not fit its rows")
    rows = {}
    for (width, count), group in zip(counts.items(), groups, strict=True):
        stored, decimals = fields(group, what, bytes, list)
        if not stored or len(stored) != width * count or (decimals and not _is_table(width, count)):
            raise MalformedMessage(f"{what} has columns that do not fit its rows")
        if _is_table(width, count):
            columns = _cut(stored, count)
            for decimal in decimals:
                at, digits, wrong = fields(decimal, what, int, int, bytes)
                if not (0 <= at <= width - 8 and 0 <= digits <= _MAX_DIGITS and len(wrong) == 8 * count):
                    raise MalformedMessage(f"{what} has an impossible column of decimals")
                steps = struct.unpack(f">{count}Q", _interleaved(columns[at : at + 8]))
                wholes = list(accumulate([step >> 1 ^ -(step & 1) for step in steps]))
                columns[at : at + 8] = _split(_corrected(wholes, digits, _interleaved(_cut(wrong, count))))
            stored = _interleaved(columns)
        rows[width] = iter(_cut(stored, width))
    return b"".join([next(rows[width]) for width in widths])
