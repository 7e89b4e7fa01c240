"""Arrays in parts, so that a large one is never copied whole. The bytes are those of `values.encode`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import msgpack

from . import values
from .combining import MAX_DIMENSIONS, cell_bytes
from .errors import LimitExceeded, MalformedMessage
from .importing import load
from .limits import CHUNK_BYTES, MAX_TENSOR_BYTES
from .packing import pack
from .records import Form, holds_list

STREAMED_BYTES = 1 << 20
"""A larger array is written in parts."""
Layout = tuple[str, tuple[int, ...]]
"""Of an array of numbers: numpy's name for its type, and its shape."""
_BULK_BYTES = 64 << 10
_ARRAY = re.compile(rb"(?:\xc8..|\xc9....)\x08\x93", re.DOTALL)  # no text holds this
_NUMBERS = re.compile(_ARRAY.pattern + rb"[\xa0-\xbf][<>|][biufcmM]", re.DOTALL)
_NUMBER_TYPE = re.compile(r"[<>|][biufcmM][0-9]{1,2}(\[\w+\])?")
_ANY_ARRAY = re.compile(rb"(?:\xc7.|\xc8..|\xc9....|[\xd7\xd8])\x08\x93", re.DOTALL)
HEAD_BYTES = 1024
_ARRAY_START = re.compile(rb"\xc9(....)\x08\x93", re.DOTALL)


def form_of(value: bytes) -> Form:
    """Of an encoded value, or an array's first part, that is assigned or appended.

    Text and lists stay with their nodes.
    """
    if holds_list(value):
        return Form.LIST
    if _NUMBERS.match(value):
        return Form.NUMBERS
    is_long_binary = value[0] == 0xC6 and len(value) > _BULK_BYTES
    return Form.BULK if is_long_binary or _ARRAY.search(value) else Form.OTHER


def is_streamed(value: Any) -> bool:
    numpy = values.numpy_of(type(value))
    return numpy is not None and type(value) in (numpy.ndarray, numpy.memmap) and value.nbytes > STREAMED_BYTES


def check_streamed(array: Any, path: values.Path) -> int:
    """Returns the array's size."""
    if array.nbytes > (most := MAX_TENSOR_BYTES - CHUNK_BYTES):
        raise LimitExceeded(f"the array at {values.show_path(path)} takes {array.nbytes} bytes; the limit is {most}")
    return int(array.nbytes)


def array_parts(array: Any, path: values.Path) -> Iterator[bytes]:
    """The first part is the description alone, so that equal data shares chunks whatever its shape."""
    numpy = load("numpy")
    check_streamed(array, path)
    empty = msgpack.unpackb(values.encode(numpy.empty(0, array.dtype), path)).data  # which checks the dtype
    description = empty[1 : -len(pack([0]) + pack(b""))]
    head = b"\x93" + description + pack(list(array.shape)) + b"\xc6" + array.nbytes.to_bytes(4)
    yield b"\xc9" + (len(head) + array.nbytes).to_bytes(4) + b"\x08" + head
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step, rest = max(CHUNK_BYTES // array.itemsize, 1), b""
    for start in range(0, array.size, step):
        rest += values.array_bytes(flat[start : start + step])
        while len(rest) >= CHUNK_BYTES:
            yield rest[:CHUNK_BYTES]
            rest = rest[CHUNK_BYTES:]
    if rest:
        yield rest


def layout(first: bytes, size: int) -> tuple[list[int], Any] | None:
    """The shape and dtype of the array whose data follows, if `first` is from `array_parts`. `size` is all parts'."""
    start = _ARRAY_START.match(first)
    data_bytes = size - len(first)
    if not start or int.from_bytes(start[1]) != size - 6 or first[-5:] != b"\xc6" + max(data_bytes, 0).to_bytes(4):
        return None
    try:
        description, shape = values.decode_checked(b"\x92" + first[7:-5])
        dtype = values.decode_checked(
            pack(msgpack.ExtType(8, b"\x93" + values.encode(description) + b"\x91\x00\xc4\x00"))
        ).dtype
        # Characters must be checked, which the plain way does.
        if dtype.kind == "U" or len(shape) > MAX_DIMENSIONS or not all(type(n) is int and n > 0 for n in shape):
            return None
        return (shape, dtype) if math.prod(shape) * dtype.itemsize == data_bytes and not dtype.shape else None
    except (MalformedMessage, ValueError, TypeError):
        return None


def patchable(head: bytes) -> Layout | None:
    """The layout of the array whose encoding starts so, if it is one that a patch can change."""
    if not (start := _ANY_ARRAY.match(head)):
        return None
    unpacker = msgpack.Unpacker(max_buffer_size=HEAD_BYTES)
    unpacker.feed(head[start.end() : HEAD_BYTES])
    try:
        dtype, shape = unpacker.unpack(), unpacker.unpack()
    except (msgpack.UnpackException, ValueError, TypeError):
        return None
    fits = cell_bytes(dtype) and type(shape) is list and {*map(type, shape)} == {int}
    return (dtype, tuple(shape)) if fits else None


def first_numbers(head: bytes, size: int, count: int) -> tuple[Any, list[int]] | None:
    """The first `count` items and the shape, if `head` starts an encoded array of numbers that takes `size` bytes."""
    numpy = load("numpy")
    if not (start := _ARRAY.match(head)):
        return None
    unpacker = msgpack.Unpacker(max_buffer_size=len(head))
    unpacker.feed(head[start.end() :])
    try:
        description, shape = unpacker.unpack(), unpacker.unpack()
        if not _NUMBER_TYPE.fullmatch(description) or not all(type(n) is int and n > 0 for n in shape):
            return None
        dtype, at = numpy.dtype(description), start.end() + unpacker.tell()
        at += {0xC5: 3, 0xC6: 5}[head[at]]
        if math.prod(shape) * dtype.itemsize != size - at:
            return None
        return numpy.frombuffer(head, dtype, count, at), list(shape)
    except (msgpack.UnpackException, ValueError, TypeError, LookupError):
        return None
