"""`SyncPort.chunks`: the port's calls for bulk chunks, under the same rules.

Chunks are numbered in the order in which they were listed here. The protocol uses the numbers only as cursors.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import compress
from typing import TypeVar

from ...proto.message_bodies import CHUNK_HELD, CHUNK_NOT_NEEDED
from ...proto.parcels import Piece, Want
from ..storage import sync_state
from ..storage.chunks import Held, last_chunk_number
from ..storage.folder.room import Purpose
from .erasing.recovery import can_supply, take_pieces
from .host import Host
from .open_flow import OpenFlow

T = TypeVar("T")


class ChunkPort:
    def __init__(self, host: Host, other: sync_state.AggregatorState | sync_state.PeerState, confirms: bool) -> None:
        self._host, self._database, self._confirms = host, host.database, confirms
        self.audited, self.note_audited = other.audited, other.note_audited

    def unfinished_flows(self) -> list[str]:
        return sync_state.flows_with_chunks(self._database, Held.UNSENT, Held.WANTED)

    def last_number(self) -> int:
        return last_chunk_number(self._database)

    def lacking(self, name: str) -> int | None:
        """A hash of the wanted chunks: 0 if there are none, and None if there is no such flow."""
        with self._database.lock:
            return flow.chunks.lacking() if (flow := self._host.find(name)) else None

    def unsent(self, name: str, after: int, most: int) -> dict[int, bytes]:
        """By number, in order."""
        with self._database.lock:
            return dict(self._host.existing(name).chunks.listed(Held.UNSENT, after, most))

    def wanted(self, name: str, after: int, most: int) -> dict[int, bytes]:
        with self._database.lock:
            return dict(self._host.existing(name).chunks.listed(Held.WANTED, after, most))

    def wants(self, name: str, sender: bytes, ids: Collection[bytes]) -> list[Want]:
        """Each with how much of it has come from this sender."""
        return self._each(name, ids, lambda flow, chunk: Want(chunk, len(flow.chunks.partial(sender, chunk))))

    def offsets(self, name: str, sender: bytes, offered: Collection[bytes]) -> list[int]:
        def offset(flow: OpenFlow, chunk: bytes) -> int:
            if flow.chunks.state(chunk) == Held.WANTED:
                return len(flow.chunks.partial(sender, chunk))
            return CHUNK_HELD if flow.chunks.is_kept(chunk) else CHUNK_NOT_NEEDED

        return self._each(name, offered, offset)

    def available(self, name: str, ids: Collection[bytes]) -> list[bytes]:
        """Those that can be sent. An id is a chunk's, or that of a node whose body the other side wants."""
        return list(compress(ids, self._each(name, ids, can_supply)))

    def unsent_after(self, name: str, ids: Collection[bytes], number: int) -> set[bytes]:
        """Those that are unsent, and newer than the chunk with this number."""
        return set(compress(ids, self._each(name, ids, lambda flow, one: flow.chunks.is_unsent_after(one, number))))

    def bodies_among(self, name: str, ids: Collection[bytes]) -> set[bytes]:
        return set(compress(ids, self._each(name, ids, lambda flow, one: not flow.chunks.has(one))))

    def _each(self, name: str, ids: Collection[bytes], look_up: Callable[[OpenFlow, bytes], T]) -> list[T]:
        with self._database.lock:
            return list(map(partial(look_up, self._host.existing(name)), ids)) if ids else []

    def confirm(self, name: str, held: list[bytes], lacked: list[bytes]) -> None:
        """Note which chunks the other side has said that it holds, and which it lacks after all."""
        if self._confirms and (held or lacked):
            with self._database.write(durable=False):
                table = self._host.existing(name).chunks
                for chunk in lacked:
                    table.move(chunk, Held.SENT, Held.UNSENT)
                for chunk in held:
                    table.move(chunk, Held.UNSENT, Held.SENT)

    def admit_fetched(self, name: str, sender: bytes, pieces: list[Piece], for_a_read: bool) -> bool:
        """Store the pieces of a reply. True if an incomplete node has got something back, and may need more now."""
        with self._database.write(durable=False):  # the other side has them too
            self._database.spend_on(Purpose.OWN if for_a_read else Purpose.RECEIVED)
            flow = self._host.existing(name)
            absent = (one for one in pieces if flow.chunks.state(one.chunk) in (Held.WANTED, Held.ELSEWHERE))
            recovering, state = bool(flow.incomplete), Held.SENT if self._confirms else Held.UNSENT
            return take_pieces(self._host, flow, sender, absent, state) and recovering

    def admit_offered(self, name: str, sender: bytes, pieces: list[Piece]) -> bool:
        """Store the pieces of a request. True if one of them completed its chunk."""
        with self._database.write(flows=[name]):
            self._database.spend_on(Purpose.RECEIVED)
            flow = self._host.existing(name)
            wanted = (piece for piece in pieces if flow.chunks.state(piece.chunk) == Held.WANTED)
            return take_pieces(self._host, flow, sender, wanted, Held.UNSENT)

    def want_for_guest(self, name: str, chunks: Iterable[bytes]) -> bool:
        """Want those that this device leaves on demand. Returns whether there were any."""
        with self._database.lock:
            flow = self._host.find(name)
            if flow is None or not sync_state.is_on_demand(flow):
                return False
            if missing := [chunk for chunk in chunks if flow.chunks.state(chunk) == Held.ELSEWHERE]:
                with self._database.write(durable=False):
                    for chunk in missing:
                        flow.chunks.move(chunk, Held.ELSEWHERE, Held.WANTED)
            return bool(missing)

    def stop_wanting_for_guests(self, name: str) -> None:
        with self._database.write(durable=False):
            if sync_state.is_on_demand(flow := self._host.existing(name)):
                flow.chunks.set_on_demand(True)
