"""A flow's chunks: the parts of large values and bodies, stored once for equal content."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from hashlib import sha256

from ..proto.errors import Corrupted, ForgedMessage, PeerError
from ..proto.limits import CHUNK_BYTES
from ..proto.packing import compress, decompress
from ..proto.parcels import Piece
from ..proto.records import SALT_BYTES, chunk_id
from .database import Database

MAX_PARTIAL_CHUNKS = 256
"""For each sender. Past it, that sender's unfinished chunks start again."""


class Chunks:
    def __init__(self, database: Database, flow: int) -> None:
        self._database = database
        self._flow = flow

    def add(self, parts: Iterable[bytes], random: Callable[[int], bytes]) -> list[bytes]:
        """Store the parts in the caller's transaction, and return their chunks' ids."""
        ids = []
        for content in parts:
            sql = "SELECT id FROM chunks WHERE flow = ? AND content = ?"
            known = self._database.value(sql, self._flow, sha256(content).digest())
            ids.append(known or self._insert(random(SALT_BYTES) + content))
        return ids

    def get(self, chunk: bytes) -> bytes:
        """The chunk with its salt."""
        stored = self._database.value("SELECT data FROM chunks WHERE flow = ? AND id = ?", self._flow, chunk)
        try:
            data = decompress(stored, CHUNK_BYTES + SALT_BYTES, "a chunk") if type(stored) is bytes else b""
        except PeerError:
            data = b""
        if chunk_id(data) != chunk:
            raise Corrupted(f"chunk {chunk.hex()[:12]} is {'missing' if stored is None else 'altered'}")
        return data

    def join(self, chunks: Iterable[bytes]) -> bytes:
        parts = []
        for chunk in chunks:
            with self._database.late_read():
                parts.append(memoryview(self.get(chunk))[SALT_BYTES:])
        return b"".join(parts)

    def has(self, chunk: bytes) -> bool:
        return bool(self._database.value("SELECT 1 FROM chunks WHERE flow = ? AND id = ?", self._flow, chunk))

    def partial(self, sender: bytes, chunk: bytes) -> bytes:
        sql = "SELECT data FROM partial_chunks WHERE sender = ? AND flow = ? AND id = ?"
        return self._database.value(sql, sender, self._flow, chunk) or b""

    def receive(self, sender: bytes, piece: Piece) -> int | None:
        """Take a piece in the caller's transaction. Returns how much of its chunk is here, or None once all is."""
        if self.has(piece.chunk):
            return None
        data = self.partial(sender, piece.chunk)
        if not piece.offset <= len(data) < piece.offset + len(piece.data):
            return len(data)
        data = data[: piece.offset] + piece.data
        key = sender, self._flow, piece.chunk
        self._database.run("DELETE FROM partial_chunks WHERE sender = ? AND flow = ? AND id = ?", *key)
        if len(data) < piece.size:
            if (
                self._database.value("SELECT count(*) FROM partial_chunks WHERE sender = ?", sender)
                >= MAX_PARTIAL_CHUNKS
            ):
                self._database.run("DELETE FROM partial_chunks WHERE sender = ?", sender)
            self._database.run("INSERT INTO partial_chunks VALUES (?, ?, ?, ?)", *key, data)
            return len(data)
        if chunk_id(data) != piece.chunk:
            raise ForgedMessage(f"chunk {piece.chunk.hex()[:12]} does not match its id")
        self._insert(data)
        return None

    def _insert(self, data: bytes) -> bytes:
        chunk, content = chunk_id(data), sha256(memoryview(data)[SALT_BYTES:]).digest()
        self._database.run("INSERT INTO chunks VALUES (?, ?, ?, ?)", self._flow, chunk, content, compress(data))
        return chunk
