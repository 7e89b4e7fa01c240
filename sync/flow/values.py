"""Ways to see a flow whose bulk values may not be here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...proto.errors import Corrupted
from ...proto.importing import load
from ...proto.records import read_reference
from ...proto.tensors import STREAMED_BYTES, layout
from ...proto.values import encode
from ..document.reading import Unfetched
from ..storage.chunks import Absent

if TYPE_CHECKING:
    from ..history.open_flow import OpenFlow


class _View:
    """Stands for a flow, and differs from it only in what a subclass defines."""

    def __init__(self, flow: OpenFlow) -> None:
        self._flow = flow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow, name)


class AtHand(_View):
    """For a write, which never waits for a value or loads the whole of a large one.

    What is not here, or is damaged, counts as changed. A streamed array is stood for by the start of its data.
    """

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
        numpy = load("numpy")
        return numpy.frombuffer(data, found[1], len(data) // found[1].itemsize)


class Gathering(_View):
    """For a read. It goes on past what is not here, so that all of that can be fetched at once."""

    def __init__(self, flow: OpenFlow) -> None:
        super().__init__(flow)
        self.absent: list[bytes] = []

    def large(self, stored: bytes, unreadable: Any) -> Any:
        try:
            return self._flow.large(stored, unreadable)
        except Absent as absent:
            self.absent += absent.chunks
            return Unfetched(stored)


class Offline(_View):
    """For an erasure's search with no network. It stands for the chunks too, and a value that is not here is None."""

    def __init__(self, flow: OpenFlow) -> None:
        super().__init__(flow)
        self.chunks = self
        self.missed: set[tuple[bytes, ...]] = set()

    def join(self, chunks: Sequence[bytes]) -> bytes:
        try:
            return self._flow.chunks.join(chunks)
        except Absent:
            self.missed.add(tuple(chunks))
            return encode(None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow if hasattr(self._flow, name) else self._flow.chunks, name)
