"""The rows of a SQLite file, read page by page, for when SQLite itself gives up.

No index, schema or file header is trusted, so one bad page costs only its own rows. What comes out belongs to no
known table, and may be stale or garbage: the caller checks each row by its hash, tag or signature.
The layout is that of https://www.sqlite.org/fileformat2.html.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

PAGE_BYTES = 4096
"""SQLite's default, with which every replica is made."""
MAX_ROW_BYTES = 8 << 20
"""Only cached snapshots are larger."""
_TABLE_LEAF, _INDEX_LEAF, _INDEX_INTERIOR = 0x0D, 0x0A, 0x02
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_LOG_MAGIC = b"\x37\x7f\x06"
_INTEGER_BYTES = (0, 1, 2, 3, 4, 6, 8)


class Pages:
    """A database's pages, with what its write-ahead log has committed. A missing file has none."""

    def __init__(self, path: Path) -> None:
        self._path, self._log_path = path, path.with_name(f"{path.name}-wal")
        with ExitStack() as stack:
            self._file, self._log = (
                stack.enter_context(open(one if one.exists() else os.devnull, "rb")).fileno()
                for one in (path, self._log_path)
            )
            self._count = -(-os.fstat(self._file).st_size // PAGE_BYTES)
            self._logged: dict[int, int] = {}  # the offset in the log of each page's last version
            self.log_is_whole = True
            self._read_log()
            self.close = stack.pop_all().close

    def _read_log(self) -> None:
        """SQLite stops at the first bad checksum. The frames after it are as good as any other page here."""
        step = _FRAME_HEADER_BYTES + PAGE_BYTES
        offsets = range(_LOG_HEADER_BYTES, os.fstat(self._log).st_size - step + 1, step)
        # A log is reused from its start under new salts, so these are the salts of its latest use.
        salts = {_read(self._log, 8, 16), _read(self._log, 8, _LOG_HEADER_BYTES + 8)}
        most, uncommitted = self._count + len(offsets), {}
        if offsets and _read(self._log, 3, 0) != _LOG_MAGIC:  # one bad sector can destroy both copies
            self.log_is_whole = False
            frames = (_read(self._log, 16, offset) for offset in offsets)
            salts = {next((frame[8:] for frame in frames if 0 < int.from_bytes(frame[:4]) <= most), b"")}
        for offset in offsets:
            number, pages, salt = struct.unpack(">II8s", _read(self._log, 16, offset))
            self.log_is_whole &= number > 0
            if salt in salts and 0 < number <= most:
                uncommitted[number] = offset + _FRAME_HEADER_BYTES
                if pages:
                    self._logged |= uncommitted
                    uncommitted = {}
        self._count = max(self._count, *self._logged, 0)

    def _page(self, number: int) -> bytes:
        if number in self._logged:
            return _read(self._log, PAGE_BYTES, self._logged[number])
        return _read(self._file, PAGE_BYTES, (number - 1) * PAGE_BYTES)

    def rows(self) -> Iterator[tuple[int | None, list[Any]]]:
        """Each with its rowid; None for an entry of an index, or a row of a table without rowids."""
        for number in range(2, self._count + 1):
            page = self._page(number)
            if page[0] in (_TABLE_LEAF, _INDEX_LEAF, _INDEX_INTERIOR):
                start = 12 if page[0] == _INDEX_INTERIOR else 8
                count = min(int.from_bytes(page[3:5]), (PAGE_BYTES - start) // 2)
                for offset in dict.fromkeys(struct.unpack_from(f">{count}H", page, start)):
                    with suppress(IndexError, ValueError):
                        yield self._row(page, offset + 4 * (page[0] == _INDEX_INTERIOR))

    def _row(self, page: bytes, at: int) -> tuple[int | None, list[Any]]:
        rowid = None
        size, at = _varint(page, at)
        if page[0] == _TABLE_LEAF:
            rowid, at = _varint(page, at)
        if size > MAX_ROW_BYTES:
            raise ValueError("too large")
        most = PAGE_BYTES - 35 if page[0] == _TABLE_LEAF else (PAGE_BYTES - 12) * 64 // 255 - 23
        least = (PAGE_BYTES - 12) * 32 // 255 - 23
        local = size if size <= most else least + (size - least) % (PAGE_BYTES - 4)
        local = local if local <= most else least
        data, link = bytearray(page[at : at + local]), page[at + local : at + local + 4]
        while len(data) < size:
            if not 1 < int.from_bytes(link) <= self._count:
                raise ValueError("a broken chain of overflow pages")
            overflow = self._page(int.from_bytes(link))
            link = overflow[:4]
            data += overflow[4:]
        return rowid, _record(bytes(data[:size]))

    def checkpoint(self) -> None:
        """Move the log's pages into the file, so that one rename can replace it. A crash on the way loses nothing."""
        if self._logged:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                for number in self._logged:
                    os.pwrite(descriptor, self._page(number), (number - 1) * PAGE_BYTES)
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        self._path.with_name(f"{self._path.name}-shm").unlink(missing_ok=True)
        self._log_path.unlink(missing_ok=True)


def _read(descriptor: int, size: int, offset: int) -> bytes:
    """Bytes in a bad sector, or past the end of the file, read as zeros."""
    try:
        return os.pread(descriptor, size, offset).ljust(size, b"\x00")
    except OSError:
        return bytes(size)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for n in range(8):
        number = number << 7 | data[at + n] & 0x7F
        if data[at + n] < 0x80:
            return number, at + n + 1
    return number << 8 | data[at + 8], at + 9


def _record(data: bytes) -> list[Any]:
    end, at = _varint(data, 0)
    start, columns = end, list[Any]()
    while at < end:
        kind, at = _varint(data, at)
        size = (kind - 12) // 2 if kind >= 12 else 8 if kind == 7 else _INTEGER_BYTES[kind] if kind < 7 else 0
        content, start = data[start : start + size], start + size
        if start > len(data) or len(columns) > 32:
            raise ValueError("not a row")
        if kind >= 12:
            columns.append(content.decode(errors="surrogateescape") if kind % 2 else content)
        else:
            columns.append(int.from_bytes(content, signed=True) if 0 < kind < 7 else {8: 0, 9: 1}.get(kind))
    return columns
