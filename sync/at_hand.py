"""Two ways to see a flow whose bulk values may not be here."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..proto.errors import Corrupted
from ..proto.records import read_reference
from ..proto.tensors import STREAMED_BYTES, layout
from .chunks import Absent
from .document.reading import Unfetched

if TYPE_CHECKING:
    from .flow_store import FlowStore


class AtHand:
    """For a write, which never waits for a value or loads the whole of a large one.

    What is not here, or is damaged, counts as changed. A streamed array is stood for by the start of its data.
    """

    def __init__(self, flow: FlowStore) -> None:
        self._flow = flow

    def value(self, stored: bytes) -> bytes | None:
        try:
            return self._flow.value(stored)
        except (Absent, Corrupted):
            return None

    def large(self, stored: bytes, unreadable: Any) -> Any:
        reference, chunks = read_reference(stored), self._flow.chunks
        try:
            if not reference.is_bulk or reference.size <= STREAMED_BYTES:
                return self._flow.large(stored, unreadable)
            found = layout(bytes(chunks.content(reference.chunks[0])), reference.size)
            if found is None:
                return reference.chunks[-1]
            data = chunks.content(reference.chunks[1])
        except (Absent, Corrupted):
            return unreadable
        import numpy

        return numpy.frombuffer(data, found[1], len(data) // found[1].itemsize)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow, name)


class Gathering:
    """For a read. It goes on past what is not here, so that all of that can be fetched at once."""

    def __init__(self, flow: FlowStore) -> None:
        self._flow = flow
        self.absent: list[bytes] = []

    def large(self, stored: bytes, unreadable: Any) -> Any:
        try:
            return self._flow.large(stored, unreadable)
        except Absent as absent:
            self.absent += absent.chunks
            return Unfetched(stored)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow, name)
