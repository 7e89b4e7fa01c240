"""`SyncPort.chunks`: the port's calls for bulk chunks, under the same rules.

Chunks are numbered in the order in which they were listed here. The protocol uses the numbers only as cursors.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...proto.bodies import CHUNK_HELD, CHUNK_NOT_NEEDED
from ...proto.parcels import Piece, Want
from ..storage import sync_state
from ..storage.chunks import Held, last_chunk_number
from ..storage.room import Purpose
from .host import Host
from .recovery import can_supply, take_pieces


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
            return dict(self._host.ensure(name).chunks.listed(Held.UNSENT, after, most))

    def wanted(self, name: str, after: int, most: int) -> dict[int, bytes]:
        with self._database.lock:
            return dict(self._host.ensure(name).chunks.listed(Held.WANTED, after, most))

    def wants(self, name: str, sender: bytes, chunks: Iterable[bytes]) -> list[Want]:
        """Each with how much of it has come from this sender."""
        with self._database.lock:
            table = self._host.ensure(name).chunks
            return [Want(chunk, len(table.partial(sender, chunk))) for chunk in chunks]

    def offsets(self, name: str, sender: bytes, offered: Iterable[bytes]) -> list[int]:
        with self._database.lock:
            table, offsets = self._host.ensure(name).chunks, []
            for chunk in offered:
                if table.state(chunk) == Held.WANTED:
                    offsets.append(len(table.partial(sender, chunk)))
                else:
                    offsets.append(CHUNK_HELD if table.is_kept(chunk) else CHUNK_NOT_NEEDED)
            return offsets

    def available(self, name: str, ids: Iterable[bytes]) -> list[bytes]:
        """Those that can be sent. An id is a chunk's, or that of a node whose body the other side wants."""
        with self._database.lock:
            flow = self._host.ensure(name)
            return [one for one in ids if can_supply(flow, one)]

    def bodies_among(self, name: str, ids: Iterable[bytes]) -> set[bytes]:
        with self._database.lock:
            table = self._host.ensure(name).chunks
            return {one for one in ids if not table.has(one)}

    def confirm(self, name: str, held: list[bytes], lacked: list[bytes]) -> None:
        """Note which chunks the other side has said that it holds, and which it lacks after all."""
        if self._confirms and (held or lacked):
            with self._database.write(durable=False):
                table = self._host.ensure(name).chunks
                for chunk in lacked:
                    table.move(chunk, Held.SENT, Held.UNSENT)
                for chunk in held:
                    table.move(chunk, Held.UNSENT, Held.SENT)

    def admit_fetched(self, name: str, sender: bytes, pieces: list[Piece], for_a_read: bool) -> bool:
        """Store the pieces of a reply. True if an incomplete node has got something back, and may need more now."""
        with self._database.write(durable=False):  # the other side has them too
            self._database.spend_on(Purpose.OWN if for_a_read else Purpose.RECEIVED)
            flow = self._host.ensure(name)
            absent = (one for one in pieces if flow.chunks.state(one.chunk) in (Held.WANTED, Held.ELSEWHERE))
            recovering, state = bool(flow.incomplete), Held.SENT if self._confirms else Held.UNSENT
            return take_pieces(self._host, flow, sender, absent, state) and recovering

    def admit_offered(self, name: str, sender: bytes, pieces: list[Piece]) -> bool:
        """Store the pieces of a request. True if one of them completed its chunk."""
        with self._database.write(flows=[name]):
            self._database.spend_on(Purpose.RECEIVED)
            flow = self._host.ensure(name)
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
            if sync_state.is_on_demand(flow := self._host.ensure(name)):
                flow.chunks.set_on_demand(True)
