"""Receiving a long history in pages, several of which are in flight.

The device cannot name nodes that it has not seen. So every request names the same shared tips, and a page is a stretch
of the nodes beyond them, counted in the order in which they are sent. Early pages wait here for their parents.
New nodes on the other side can shift the count. Then some come twice or not at all, and an exchange follows.
"""

from __future__ import annotations

from ...proto.errors import MalformedMessage
from ...proto.limits import MAX_PACKED_RUNS_BYTES, MAX_PAGES
from ...proto.message_bodies import FlowReply, FlowRequest, Page
from ...proto.parcels import Parcel, body_bytes
from ..history.port import NODE_OVERHEAD_BYTES, PACKED_NODES, WHOLE_MESSAGE_BYTES

_FILL = 0.8
"""Nodes differ in size, and a page that overflows costs a round trip."""


def parcel_size(parcel: Parcel) -> tuple[int, int]:
    """Its nodes, and about their bytes before compression."""
    sizes = [body_bytes(step.body) + NODE_OVERHEAD_BYTES for run in parcel.runs for step in run.steps]
    return len(sizes), sum(sizes) + sum(len(piece.data) for piece in parcel.pieces)


class Download:
    """`first` came in a message of `wire_bytes`, just before. `all_sent` says that nothing was then left to send."""

    def __init__(self, flow: str, shared: list[bytes], first: Parcel, wire_bytes: int, all_sent: bool) -> None:
        self._flow, self._shared = flow, shared
        self.is_exact = all_sent
        """Whether the two sides hold the same nodes once it is done."""
        self._total: int | None = None
        self._asked_to = self._admitted_to = 0
        self._gaps: list[Page] = []
        self._in_flight: set[Page] = set()
        self._waiting: dict[int, tuple[int, FlowReply]] = {}  # by their start, each with its end
        self._node_bytes = self._node_wire_bytes = 1.0
        self._measure(first, wire_bytes)

    @property
    def is_done(self) -> bool:
        return self._total is not None and self._admitted_to >= self._total

    @property
    def is_asking(self) -> bool:
        return bool(self._in_flight)

    @property
    def compression(self) -> float:
        return self._node_bytes / self._node_wire_bytes

    def ask(self, room_bytes: int) -> tuple[FlowRequest, int] | None:
        """The next request, and the size that its reply should have."""
        if self._gaps:
            self._gaps.sort(reverse=True)
            page = self._gaps.pop()
        elif self._asked_to == self._total or len(self._in_flight) + len(self._waiting) >= MAX_PAGES:
            return None
        else:
            most = room_bytes / self._node_bytes
            if room_bytes >= WHOLE_MESSAGE_BYTES:
                most = max(most, min(MAX_PACKED_RUNS_BYTES / self._node_bytes, room_bytes / self._node_wire_bytes))
            end = self._asked_to + max(int(_FILL * min(most, PACKED_NODES)), 1)
            page = Page(self._asked_to, end if self._total is None else min(end, self._total))
            self._asked_to = page.end
        self._in_flight.add(page)
        request = FlowRequest(self._flow, self._shared, [], True, [], Parcel.empty(), None, page)
        return request, min(int((page.end - page.start) * self._node_wire_bytes), room_bytes)

    def abandon(self, page: Page) -> None:
        if page in self._in_flight:
            self._in_flight.remove(page)
            self._gaps.append(page)

    def take(self, page: Page, reply: FlowReply, wire_bytes: int) -> bool:
        """False if pages will not do, and an exchange must find out why."""
        if reply.refusal or reply.page is None or not all(reply.known):
            return False
        reached, total = reply.page
        if reached <= page.start < total:
            raise MalformedMessage("a reply makes no progress")
        self._in_flight.remove(page)
        if self._total is None:
            self._total, self._asked_to = total, min(self._asked_to, total)
        self.is_exact &= total == self._total
        if page.start < self._total:
            self._measure(reply.parcel, wire_bytes)
            end = min(reached, page.end) if reached < total else page.end
            self._waiting[page.start] = end, reply
            if end < page.end:
                self._gaps.append(Page(end, page.end))
        return True

    def next_ready(self) -> FlowReply | None:
        """The reply whose nodes follow those that have been admitted."""
        return self._waiting[self._admitted_to][1] if self._admitted_to in self._waiting else None

    def admitted(self) -> None:
        self._admitted_to, _ = self._waiting.pop(self._admitted_to)

    def _measure(self, parcel: Parcel, wire_bytes: int) -> None:
        nodes, size_bytes = parcel_size(parcel)
        if nodes:
            weight = 1.0 if self._node_bytes == 1 else min(size_bytes / WHOLE_MESSAGE_BYTES, 0.5)
            self._node_bytes += weight * (size_bytes / nodes - self._node_bytes)
            self._node_wire_bytes += weight * (wire_bytes / nodes - self._node_wire_bytes)
