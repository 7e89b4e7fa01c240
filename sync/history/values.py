"""Reading a flow's values when the large ones may not be here."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from ...proto.errors import Corrupted
from ...proto.importing import load
from ...proto.records import read_reference
from ...proto.tensors import STREAMED_BYTES, layout
from ...proto.values import encode
from ..document.reading import Unfetched
from ..storage.chunks import Absent
from ..storage.state_cache import StateCache
from .open_flow import OpenFlow


class IfAbsent(Enum):
    FETCH = auto()
    """Raise Absent, on which `Host.fetching` fetches it and tries again."""
    COLLECT = auto()
    """Note it and go on, so that all that is missing can be fetched at once, or reported."""
    SKIP = auto()
    """For a write, which never waits for a value or loads the whole of a large one.

    What is absent or damaged counts as changed, and the start of a streamed array stands for all of it.
    """


class Values:
    """The document's `ValueSource`, with a policy for what is absent."""

    def __init__(self, flow: OpenFlow, if_absent: IfAbsent) -> None:
        self.flow, self.graph, self.if_absent = flow, flow.graph, if_absent
        self.absent: dict[tuple[bytes, ...], list[bytes]] = {}
        """For each collected value, by its chunks, those that are not here."""

    @property
    def state_cache(self) -> StateCache:
        return self.flow.state_cache

    def id_of(self, position: int) -> bytes:
        return self.flow.id_of(position)

    def value(self, stored: bytes) -> bytes | None:
        try:
            return self.flow.value(stored)
        except (Absent, Corrupted):
            if self.if_absent is IfAbsent.SKIP:
                return None
            raise

    def head(self, stored: bytes) -> bytes:
        """Even a write waits for it: a patch cannot be checked without the array's shape."""
        try:
            return self.flow.head(stored)
        except Absent as absent:
            if self.if_absent is IfAbsent.SKIP:
                raise
            self._collect(read_reference(stored).chunks[:1], absent)
            return b""

    def large(self, stored: bytes, unreadable: Any, whole: bool = False) -> Any:
        if self.if_absent is IfAbsent.SKIP:
            return self._sample(stored, unreadable)
        try:
            return self.flow.large(stored, unreadable, whole)
        except Absent as absent:
            self._collect(read_reference(stored).chunks, absent)
            return Unfetched(stored)

    def join(self, chunks: Sequence[bytes]) -> bytes:
        """A large value, still encoded. One that is collected reads as None."""
        try:
            return self.flow.chunks.join(chunks)
        except Absent as absent:
            self._collect(chunks, absent)
            return encode(None)

    def _collect(self, chunks: Sequence[bytes], absent: Absent) -> None:
        if self.if_absent is IfAbsent.FETCH:
            raise absent
        self.absent[tuple(chunks)] = absent.chunks

    def _sample(self, stored: bytes, unreadable: Any) -> Any:
        reference, chunks = read_reference(stored), self.flow.chunks
        try:
            if not reference.is_bulk or reference.size <= STREAMED_BYTES:
                return self.flow.large(stored, unreadable)
            found = layout(bytes(chunks.content(reference.chunks[0])), reference.size)
            if found is None:
                return reference.chunks[-1]
            data = chunks.content(reference.chunks[1])
        except (Absent, Corrupted):
            return unreadable
        return load("numpy").frombuffer(data, found[1], len(data) // found[1].itemsize)
