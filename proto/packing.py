"""msgpack and zstd for bytes that cannot be trusted: every failure is a MalformedMessage."""

from __future__ import annotations

import threading
from typing import Any

import msgpack
import zstandard

from .errors import MalformedMessage

QUICK, THOROUGH = -1, 9
"""Levels of compression."""

# The codecs keep buffers and are not thread-safe, yet too costly to make for each call.
_local = threading.local()


def pack(item: Any) -> bytes:
    try:
        packer = _local.packer
    except AttributeError:
        packer = _local.packer = msgpack.Packer(unicode_errors="surrogatepass", buf_size=4096)
    try:
        packed: bytes = packer.pack(item)
    except BaseException:
        _local.__dict__.pop("packer", None)  # its buffer may have grown
        raise
    if len(packed) > 1 << 20:
        del _local.packer  # it would keep its grown buffer for ever
    return packed


def unpack(data: bytes, what: str) -> Any:
    """Decode structure: arrays and scalars. Maps and extensions are for users' values alone."""
    try:
        return msgpack.unpackb(data, unicode_errors="surrogatepass", max_map_len=0, max_ext_len=0)
    except (ValueError, msgpack.UnpackException) as error:
        raise MalformedMessage(f"{what} is truncated or is not valid msgpack") from error


def check_arrays(data: bytes, what: str, most: tuple[int, ...]) -> None:
    """Check the lengths of the arrays at each depth without building them: an empty one is a byte, and takes 72."""
    reader = msgpack.Unpacker(max_buffer_size=len(data))
    reader.feed(data)

    def check(depth: int) -> None:
        lead = data[reader.tell()]
        if 0x90 <= lead <= 0x9F or lead in (0xDC, 0xDD):
            count = reader.read_array_header()
            if depth == len(most) or count > most[depth]:
                raise MalformedMessage(f"{what} has an array that is too long, or nested too deeply")
            for _ in range(count):
                check(depth + 1)
        else:
            reader.skip()

    try:
        check(0)
    except (ValueError, IndexError, msgpack.UnpackException) as error:
        raise MalformedMessage(f"{what} is truncated or is not valid msgpack") from error


def fields(item: Any, what: str, *types: type | tuple[type, ...]) -> list[Any]:
    """Check that `item` is an array of exactly these types."""
    if type(item) is not list or len(item) != len(types):
        raise MalformedMessage(f"{what} must be an array of {len(types)} fields")
    for field, wanted in zip(item, types, strict=True) if tuple(map(type, item)) != types else ():
        if type(field) is not wanted and not (type(wanted) is tuple and type(field) in wanted):
            raise MalformedMessage(f"{what} has a field of the wrong type ({type(field).__name__})")
    return item


def array_of(item: Any, what: str, kind: type[Any], most: int, size: int | None = None) -> list[Any]:
    """Check that `item` is an array of at most `most` items of one type, each `size` long if that is given."""
    if type(item) is not list or len(item) > most:
        raise MalformedMessage(f"{what} must be an array of at most {most} items")
    if item and ({*map(type, item)} != {kind} or (size is not None and {*map(len, item)} != {size})):
        raise MalformedMessage(f"{what} holds an item of the wrong type or length")
    return item


def compress(data: bytes, level: int = 3, least_bytes: int = 256) -> bytes:
    """One byte that names the method, then the data: zstd where that pays."""
    if len(data) >= least_bytes:
        compressors = _local.__dict__.setdefault("compressors", {})
        compressor = compressors.get(level) or zstandard.ZstdCompressor(level=level)
        if level < THOROUGH:  # whose tables take megabytes
            compressors[level] = compressor
        small: bytes = compressor.compress(data)
        if len(small) < len(data):
            return b"\x01" + small
    return b"\x00" + data


def decompress(data: bytes, most_bytes: int, what: str) -> bytes:
    if data[:1] == b"\x00" and len(data) <= most_bytes + 1:
        return data[1:]
    try:
        if data[:1] == b"\x01" and 0 <= zstandard.frame_content_size(data[1:]) <= most_bytes:
            try:
                decompressor = _local.decompressor
            except AttributeError:
                decompressor = _local.decompressor = zstandard.ZstdDecompressor()
            plain: bytes = decompressor.decompress(data[1:])
            return plain
    except zstandard.ZstdError as error:
        raise MalformedMessage(f"{what} cannot be decompressed") from error
    raise MalformedMessage(f"{what} is badly compressed, or expands to more than {most_bytes} bytes")
