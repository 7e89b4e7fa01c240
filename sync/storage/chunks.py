"""A flow's chunks: the parts of large values and bodies, stored once for equal content.

Each counts the nodes that use it, so that erasure can tell which are unshared. A bulk chunk can be listed without its
data: it has not arrived yet, or is left with the aggregator.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from hashlib import sha256

from ...proto.errors import Corrupted, Evicted, ForgedMessage, MalformedMessage, PeerError
from ...proto.limits import CHUNK_BYTES, MAX_GENERATION
from ...proto.packing import compress, decompress
from ...proto.parcels import Piece
from ...proto.records import SALT_BYTES, chunk_id
from .database import Database
from .folder.room import Purpose

MAX_PARTIAL_CHUNKS = 512
"""For each sender. Past it, that sender's oldest unfinished chunk starts again."""
_MARKS = 1 << 61


class Held(IntEnum):
    PINNED = 0
    """Here, and never evicted."""
    UNSENT = 1
    SENT = 2
    """Here, and the aggregator has confirmed its own copy."""
    WANTED = 3
    ELSEWHERE = 4
    """Not here, and fetched only when it is read."""


_NEEDED = b""
"""In place of the content's key, for a chunk that is wanted even in a flow that fetches on demand."""
_PIN = f", state = {Held.PINNED.value}"


class Absent(Evicted):
    """What must be fetched before a read can go on: these chunks, or with none named, the flow."""

    def __init__(self, message: str, chunks: Iterable[bytes] = ()) -> None:
        super().__init__(message)
        self.chunks = list(chunks)


class Incomplete(Absent):
    """A node lacks records that a revoked key erased. `chunks` is what would bring them back."""


class Trimmed(Absent):
    """What was needed lies below the flow's base. Whoever knows which states it was needed for notes their ids."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.reads: list[str] = []
        self.writes: list[str] = []
        self.generation = MAX_GENERATION
        """The nodes above this one were needed."""


def last_chunk_number(database: Database) -> int:
    return int(database.value("SELECT value FROM counters WHERE name = 'chunks'") or 0)


class Chunks:
    """Methods that change something run in the caller's transaction."""

    def __init__(self, database: Database, flow: int) -> None:
        self._database = database
        self._vault = database.vault
        self._flow = flow

    def add(self, parts: Iterable[bytes]) -> list[bytes]:
        """Store the parts, unused so far, and return their chunks' ids.

        Outside a transaction it takes one for each, and hashes and compresses between them, so other writers go on.
        """
        ids, sql = [], "SELECT id FROM chunks WHERE flow = ? AND content = ?"
        for part in parts:
            content = self._content_key(part)
            chunk = self._database.value(sql, self._flow, content)
            if chunk is None:
                chunk = chunk_id(data := self._database.random(SALT_BYTES) + part)
                stored = self._vault.conceal(chunk, compress(data))
                with self._database.write(durable=False):  # the node's own commit flushes it
                    self._database.spend_on(Purpose.OWN)
                    self._insert(chunk, content, stored, Held.UNSENT)
            ids.append(chunk)
        return ids

    def get(self, chunk: bytes) -> bytes:
        """The chunk with its salt."""
        sql = """SELECT state, data FROM chunks LEFT JOIN chunk_data USING (flow, number)
                 WHERE chunks.flow = ? AND id = ?"""
        ((state, stored),) = self._database.rows(sql, self._flow, chunk) or [(None, None)]
        if stored is None and state in (Held.WANTED, Held.ELSEWHERE):
            raise Absent(f"chunk {chunk.hex()[:12]} of a large value is not here", [chunk])
        if state is None and self._database.value("SELECT trims FROM flows WHERE id = ?", self._flow):
            raise Trimmed(f"chunk {chunk.hex()[:12]} of a large value was trimmed")
        try:
            data = decompress(self._vault.reveal(chunk, stored) or b"", CHUNK_BYTES + SALT_BYTES, "a chunk")
        except PeerError:
            data = b""
        if chunk_id(data) != chunk:
            raise Corrupted(f"chunk {chunk.hex()[:12]} is {'missing' if stored is None else 'altered'}")
        return data

    def content(self, chunk: bytes) -> memoryview:
        with self._database.late_read():
            return memoryview(self.get(chunk))[SALT_BYTES:]

    def contents(self, chunks: Sequence[bytes]) -> Iterator[memoryview]:
        try:
            yield from map(self.content, chunks)
        except Absent as absent:
            with self._database.late_read():
                absent.chunks = [chunk for chunk in dict.fromkeys(chunks) if not self.has(chunk)]
            raise

    def join(self, chunks: Sequence[bytes]) -> bytes:
        return b"".join(self.contents(chunks))

    def state(self, chunk: bytes) -> int | None:
        state: int | None = self._database.value(
            "SELECT state FROM chunks WHERE flow = ? AND id = ?", self._flow, chunk
        )
        return state

    def has(self, chunk: bytes) -> bool:
        return self.state(chunk) in (Held.PINNED, Held.UNSENT, Held.SENT)

    def is_kept(self, chunk: bytes) -> bool:
        """Whether it is here and a node uses it."""
        sql = "SELECT 1 FROM chunks WHERE flow = ? AND id = ? AND uses > 0 AND state <= ?"
        return bool(self._database.value(sql, self._flow, chunk, int(Held.SENT)))

    def is_unsent_after(self, chunk: bytes, number: int) -> bool:
        sql = "SELECT 1 FROM chunks WHERE flow = ? AND id = ? AND state = ? AND number > ? AND uses > 0"
        return bool(self._database.value(sql, self._flow, chunk, int(Held.UNSENT), number))

    def listed(self, state: Held, after: int, most: int) -> list[tuple[int, bytes]]:
        """The numbers and ids of the used chunks in one state, oldest first."""
        sql = """SELECT number, id FROM chunks WHERE state = ? AND flow = ? AND number > ? AND uses > 0
                 ORDER BY number LIMIT ?"""
        return self._database.rows(sql, int(state), self._flow, after, most)

    def lacking(self) -> int:
        """A fingerprint of the wanted chunks; 0 if there are none."""
        mark: int = self._database.value("SELECT lacking FROM flows WHERE id = ?", self._flow)
        return mark

    def _content_key(self, part: bytes | memoryview) -> bytes:
        return self._vault.tag(b"content", sha256(part).digest())  # most processors do SHA-256 faster than a tag

    def use(self, chunks: Mapping[bytes, bool], acknowledged: bool = False) -> None:
        """Count a node's chunks, each with whether it is bulk. The others must be here.

        Unless the node is `acknowledged`, they must be confirmed anew: the aggregator may have erased its own copy.
        """
        database = self._database
        for chunk, bulk in chunks.items():
            sql = f"UPDATE chunks SET uses = uses + 1{'' if bulk else _PIN} WHERE flow = ? AND id = ?"
            if database.run(sql, self._flow, chunk):
                if bulk and not acknowledged:
                    self.move(chunk, Held.SENT, Held.UNSENT)
            else:
                row = database.next_number("chunks"), self._flow, chunk, int(Held.ELSEWHERE)
                database.run("INSERT INTO chunks VALUES (?, ?, ?, NULL, 1, ?)", *row)
                if database.value("SELECT 1 FROM flows WHERE id = ? AND on_demand = 0 AND evicted IS NULL", self._flow):
                    self.move(chunk, Held.ELSEWHERE, Held.WANTED)

    def need(self, chunk: bytes) -> None:
        """Count one more use of it, and want it, even if the flow fetches its bulk chunks on demand."""
        here = self.has(chunk)
        self.use({chunk: not here}, acknowledged=True)
        if not here:
            self.move(chunk, Held.ELSEWHERE, Held.WANTED)
            self._database.run("UPDATE chunks SET content = ? WHERE flow = ? AND id = ?", _NEEDED, self._flow, chunk)

    def needed(self) -> list[bytes]:
        sql = "SELECT id FROM chunks WHERE flow = ? AND content = ? ORDER BY number"
        return [chunk for (chunk,) in self._database.rows(sql, self._flow, _NEEDED)]

    def is_needed(self, chunk: bytes) -> bool:
        sql = "SELECT 1 FROM chunks WHERE flow = ? AND id = ? AND content = ?"
        return bool(self._database.value(sql, self._flow, chunk, _NEEDED))

    def release(self, chunks: Iterable[bytes]) -> None:
        sql = "UPDATE chunks SET uses = uses - 1 WHERE flow = ? AND id = ?"
        self._database.run_many(sql, [(self._flow, chunk) for chunk in chunks])

    def move(self, chunk: bytes, before: Held, after: Held) -> None:
        sql = "UPDATE chunks SET state = ? WHERE flow = ? AND id = ? AND state = ?"
        if self._database.run(sql, int(after), self._flow, chunk, int(before)) and Held.WANTED in (before, after):
            mark = int.from_bytes(chunk[:7]) + 1
            sql = f"UPDATE flows SET lacking = (lacking + ?) % {_MARKS} WHERE id = ?"
            self._database.run(sql, mark if after is Held.WANTED else _MARKS - mark, self._flow)

    def doubt(self) -> None:
        """The aggregator has lost nodes, so none of its confirmations holds."""
        sql = "UPDATE chunks SET state = ? WHERE state = ? AND flow = ?"
        self._database.run(sql, int(Held.UNSENT), int(Held.SENT), self._flow)

    def evict(self, number: int) -> bool:
        sql = "UPDATE chunks SET state = ?, content = NULL WHERE flow = ? AND number = ? AND state = ?"
        if evicted := bool(self._database.run(sql, int(Held.ELSEWHERE), self._flow, number, int(Held.SENT))):
            self._database.run("DELETE FROM chunk_data WHERE flow = ? AND number = ?", self._flow, number)
        return evicted

    def set_on_demand(self, on_demand: bool) -> None:
        """Whether bulk chunks that are not here are fetched only when they are read."""
        before, after = (Held.WANTED, Held.ELSEWHERE) if on_demand else (Held.ELSEWHERE, Held.WANTED)
        self._database.run("UPDATE flows SET on_demand = ? WHERE id = ?", int(on_demand), self._flow)
        while listed := self.listed(before, 0, 1024):
            for _, chunk in listed:
                self.move(chunk, before, after)
        for chunk in self.needed():
            self.move(chunk, Held.ELSEWHERE, Held.WANTED)

    def drop_unused(self, among: Iterable[bytes] | None = None) -> bool:
        """Of all chunks, unfinished ones too, or of those `among`. Returns whether there were any."""
        database, sql = self._database, "SELECT number, id FROM chunks WHERE flow = ? AND uses < 1"
        partial = 0
        if among is None:
            rows = database.rows(sql, self._flow)
            partial = database.run("DELETE FROM partial_chunks WHERE flow = ?", self._flow)
        else:
            rows = [row for chunk in among for row in database.rows(f"{sql} AND id = ?", self._flow, chunk)]
        for number, chunk in rows:
            self.move(chunk, Held.WANTED, Held.ELSEWHERE)
            for table in "chunks", "chunk_data":
                database.run(f"DELETE FROM {table} WHERE flow = ? AND number = ?", self._flow, number)
        return bool(rows or partial)

    def partial(self, sender: bytes, chunk: bytes) -> bytes:
        sql = "SELECT data FROM partial_chunks WHERE sender = ? AND flow = ? AND id = ?"
        return self._vault.open(b"partial" + chunk, self._database.value(sql, sender, self._flow, chunk)) or b""

    def is_expected(self, sender: bytes, chunk: bytes) -> bool:
        sql = "SELECT 1 FROM partial_chunks WHERE sender = ? AND flow = ? AND id = ?"
        return bool(self._database.value(sql, sender, self._flow, chunk)) or self.state(chunk) is not None

    def expect(self, sender: bytes, chunk: bytes) -> None:
        if not self.is_expected(sender, chunk):
            self._keep_partial(sender, chunk, b"")

    def _keep_partial(self, sender: bytes, chunk: bytes, data: bytes) -> None:
        database = self._database
        ((count, oldest),) = database.rows("SELECT count(*), min(number) FROM partial_chunks WHERE sender = ?", sender)
        if count >= MAX_PARTIAL_CHUNKS:
            database.run("DELETE FROM partial_chunks WHERE sender = ? AND number = ?", sender, oldest)
        row = (
            sender,
            self._flow,
            chunk,
            database.next_number("partial_chunks"),
            self._vault.seal(b"partial" + chunk, data),
        )
        database.run("INSERT INTO partial_chunks VALUES (?, ?, ?, ?, ?)", *row)

    def receive(self, sender: bytes, piece: Piece, state: Held = Held.UNSENT) -> int | None:
        """Take a piece. Returns how much of its chunk is here, or None once all is."""
        if self.has(piece.chunk):
            return None
        if piece.size > CHUNK_BYTES + SALT_BYTES:
            raise MalformedMessage("a piece lies outside its chunk")
        data = self.assemble(sender, piece)
        if isinstance(data, int):
            return data
        if chunk_id(data) != piece.chunk:
            raise ForgedMessage(f"chunk {piece.chunk.hex()[:12]} does not match its id")
        content = self._content_key(memoryview(data)[SALT_BYTES:])
        self._insert(piece.chunk, content, self._vault.conceal(piece.chunk, compress(data)), state)
        return None

    def assemble(self, sender: bytes, piece: Piece) -> bytes | int:
        """The whole of what the piece is part of, unchecked, or else how much of it is here."""
        database, data = self._database, self.partial(sender, piece.chunk)
        if not piece.offset <= len(data) < piece.offset + len(piece.data):
            return len(data)
        key = sender, self._flow, piece.chunk
        database.run("DELETE FROM partial_chunks WHERE sender = ? AND flow = ? AND id = ?", *key)
        data = data[: piece.offset] + piece.data
        if len(data) < piece.size:
            self._keep_partial(sender, piece.chunk, data)
            return len(data)
        return data

    def _insert(self, chunk: bytes, content: bytes, stored: bytes, state: Held) -> None:
        database = self._database
        number = database.value("SELECT number FROM chunks WHERE flow = ? AND id = ?", self._flow, chunk)
        if number is None:
            number = database.next_number("chunks")
            database.run("INSERT INTO chunks VALUES (?, ?, ?, ?, 0, ?)", number, self._flow, chunk, content, int(state))
        else:
            self.move(chunk, Held.WANTED, Held.ELSEWHERE)
            sql = "UPDATE chunks SET content = ?, state = ? WHERE flow = ? AND number = ?"
            database.run(sql, content, int(state), self._flow, number)
            database.run("DELETE FROM chunk_data WHERE flow = ? AND number = ?", self._flow, number)
        database.run("INSERT INTO chunk_data VALUES (?, ?, ?)", number, self._flow, stored)
