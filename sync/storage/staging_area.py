"""Where a base, and the nodes that come with it, wait until all have arrived. And the aggregator's, to go."""

from __future__ import annotations

from collections.abc import Iterator

from ...proto.errors import Corrupted
from ...proto.packing import compress, decompress, pack
from .database import Database

_MAX_PART_BYTES = 4 << 20
WISH = b""
"""The name of the one part that holds no values, and so outlives an erasure."""


class StagingArea:
    """One flow's numbered parts, by name. Methods that change something run in the caller's transaction."""

    def __init__(self, database: Database, flow: int) -> None:
        self._database, self._flow = database, flow

    def put(self, name: bytes, number: int, data: bytes) -> None:
        stored = self._database.vault.seal(self._place(name, number), compress(data))
        sql = (
            "INSERT INTO staged VALUES (?, ?, ?, ?) ON CONFLICT (flow, name, number) DO UPDATE SET data = excluded.data"
        )
        self._database.run(sql, self._flow, name, number, stored)

    def get(self, name: bytes, number: int) -> bytes | None:
        sql = "SELECT data FROM staged WHERE flow = ? AND name = ? AND number = ?"
        if (stored := self._database.value(sql, self._flow, name, number)) is None:
            return None
        if (data := self._database.vault.open(self._place(name, number), stored)) is None:
            raise Corrupted("a base that was on its way was altered")
        return decompress(data, _MAX_PART_BYTES, "a part of a base")

    def parts(self, name: bytes) -> Iterator[bytes]:
        sql = "SELECT number FROM staged WHERE flow = ? AND name = ? ORDER BY number"
        return (self.get(name, number) or b"" for (number,) in self._database.rows(sql, self._flow, name))

    def taken(self, name: bytes) -> Iterator[bytes]:
        """The parts, one at a time. `remove_values` no longer reaches them, and all must be read."""
        self._database.run("UPDATE staged SET flow = -flow WHERE flow = ? AND name = ?", self._flow, name)
        aside = StagingArea(self._database, -self._flow)

        def drained() -> Iterator[bytes]:
            yield from aside.parts(name)
            aside.remove(name)

        return drained()

    def names(self) -> list[bytes]:
        sql = "SELECT DISTINCT name FROM staged WHERE flow = ? ORDER BY name"
        return [name for (name,) in self._database.rows(sql, self._flow)]

    def remove(self, name: bytes) -> None:
        self._database.run("DELETE FROM staged WHERE flow = ? AND name = ?", self._flow, name)

    def remove_values(self) -> None:
        self._database.run("DELETE FROM staged WHERE flow = ? AND name != ?", self._flow, WISH)

    def _place(self, name: bytes, number: int) -> bytes:
        return pack(["staged", abs(self._flow), name, number])
