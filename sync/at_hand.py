"""A flow as a write sees it. No write waits for a bulk value, or loads the whole of a large one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..proto.records import read_reference
from ..proto.tensors import STREAMED_BYTES, layout
from .chunks import Absent

if TYPE_CHECKING:
    from .flow_store import FlowStore


class AtHand:
    """What is not here counts as changed, and a streamed array is stood for by the start of its data."""

    def __init__(self, flow: FlowStore) -> None:
        self._flow = flow

    def value(self, stored: bytes) -> bytes | None:
        try:
            return self._flow.value(stored)
        except Absent:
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
        except Absent:
            return unreadable
        import numpy

        return numpy.frombuffer(data, found[1], len(data) // found[1].itemsize)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow, name)
