"""Reads a flow without fetching its tensors, and without loading them to print one line about each."""

from __future__ import annotations

from hashlib import sha256
from typing import Any

from ...proto.records import Reference, read_reference
from ...proto.tensors import STREAMED_BYTES, first_numbers
from ...sync.history.open_flow import OpenFlow
from ...sync.storage.chunks import Absent
from .output import format_bytes
from .states import SHOWN_NUMBERS, format_array, format_long_bytes, format_value
from .values import StandIn

MAX_LOADED_BYTES = 64 << 20
"""In all, of the values that must be read whole to be described. After that they are given by their size."""
_REMEMBERED = 100_000
_HEAD_BYTES = 1024


class PreviewFlow(OpenFlow):
    def __init__(self, flow: OpenFlow, *, whole: bool, fetch: bool) -> None:
        super().__init__(flow.database, flow.number, flow.name)
        self.fleet, self._whole, self._fetch = flow.fleet, whole, fetch
        self._texts: dict[bytes, str] = {}  # equal values must get equal stand-ins, however much was loaded between
        self._loaded_bytes = 0

    def large(self, stored: bytes, unreadable: Any, whole: bool = False) -> Any:
        reference = read_reference(stored)
        if not reference.is_bulk:
            return super().large(stored, unreadable)
        # Equal content has other chunk ids on each writer, but one tag in this folder. An absent chunk has no tag.
        sql = "SELECT content FROM chunks WHERE flow = ? AND id = ?"
        with self.database.late_read():
            tags = {chunk: self.database.value(sql, self.number, chunk) for chunk in reference.chunks}
        missing = [chunk for chunk, tag in tags.items() if type(tag) is not bytes and not self.chunks.has(chunk)]
        if missing and self._fetch:
            raise Absent(f"a large value of flow {self.name!r} is not here", missing)
        if (whole or self._whole) and not missing:
            return super().large(stored, unreadable)
        identity = sha256(repr([tags[chunk] or chunk for chunk in reference.chunks]).encode()).digest()
        if missing:
            return StandIn(f"(not here, {format_bytes(reference.size)})", reference.size, False, identity).wrap()
        if identity not in self._texts:
            if len(self._texts) >= _REMEMBERED:
                self._texts.clear()
            self._texts[identity] = self._describe(reference, stored, unreadable)
        return StandIn(self._texts[identity], reference.size, True, identity).wrap()

    def _describe(self, reference: Reference, stored: bytes, unreadable: Any) -> str:
        head = b""
        for part in self.chunks.contents(reference.chunks[:2]):
            if len(head := head + part[:_HEAD_BYTES]) >= _HEAD_BYTES:
                break
        if head[:1] == b"\xc6" and int.from_bytes(head[1:5]) == reference.size - 5:
            return format_long_bytes(head[5:], reference.size - 5)
        if found := first_numbers(head, reference.size, SHOWN_NUMBERS):
            return format_array(*found)
        if reference.size > STREAMED_BYTES or self._loaded_bytes > MAX_LOADED_BYTES:
            return f"(large value, {format_bytes(reference.size)})"
        self._loaded_bytes += reference.size
        return format_value(super().large(stored, unreadable))
