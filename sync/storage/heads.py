"""A flow's heads, and its manifest.

A row is a head of a branch, a tip (a childless node), or both. Tips that a revocation has set aside are filed under a
branch without a name. Each row carries a tag, and the manifest counts rows and segments under another. So nobody
without the folder's key can move a head back or remove a line of nodes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from struct import Struct
from typing import NamedTuple

from ...proto.errors import Corrupted
from ...proto.packing import pack, unpack
from ..graph.ancestry import Heads
from .database import Database
from .vault import Vault

ASIDE = ""
_COUNTS = Struct(">QQ")


def manifest(vault: Vault, number: int, flow: str, segments: int, heads: int) -> bytes:
    counts = _COUNTS.pack(segments, heads)
    return counts + vault.tag(b"manifest %d %b" % (number, flow.encode()), counts)


class Eviction(NamedTuple):
    """All that is left of an evicted flow."""

    digest: bytes
    """As the aggregator last had it."""
    tips: list[bytes]
    first_nodes: Collection[bytes] = ()
    """By these it is known if the operator deletes it."""

    def seal(self, vault: Vault, flow: str) -> bytes:
        return vault.seal(b"evicted" + flow.encode(), pack(self))

    @classmethod
    def open(cls, vault: Vault, flow: str, stored: object) -> Eviction:
        data = vault.open(b"evicted" + str(flow).encode(), stored)
        if data is None:
            raise Corrupted(f"what is left of the evicted flow {flow!r} was altered")
        return cls(*unpack(data, "an eviction"))


class HeadTable:
    """Methods that change something run in the caller's transaction."""

    def __init__(self, database: Database, flow: int, name: str) -> None:
        self._database, self._flow, self._name = database, flow, name
        self._place = b"head %d %b" % (flow, name.encode())
        self.checked = False
        """Whether the rows were found to fit the manifest, since another process last wrote."""

    def check(self) -> None:
        """A row that was removed, or altered so that no query finds it, shows only here."""
        if not self.checked:
            sql = """SELECT manifest, position, heads.id, branch, tag FROM flows
                     LEFT JOIN heads ON flow = ?1 WHERE flows.id = ?1"""
            rows = self._database.rows(sql, self._flow) or [(None, None)]
            if self._counts(rows[0][0])[1] != len([self._checked(*row[1:]) for row in rows if row[1] is not None]):
                raise self._altered()
            self.checked = True

    def of(self, branch: str) -> Heads:
        self.check()
        sql = "SELECT position, id, branch, tag FROM heads WHERE flow = ? AND branch = ? ORDER BY position"
        return tuple(self._checked(*row) for row in self._database.rows(sql, self._flow, branch))

    def among(self, branch: str, positions: Iterable[int]) -> list[int]:
        sql = "SELECT 1 FROM heads WHERE flow = ? AND position = ? AND branch = ?"
        return [position for position in positions if self._database.value(sql, self._flow, position, branch)]

    def admitted(self) -> dict[int, str]:
        """The heads of every branch."""
        self.check()
        sql = "SELECT position, id, branch, tag FROM heads WHERE flow = ? AND branch != ? ORDER BY position"
        return {self._checked(*row): row[2] for row in self._database.rows(sql, self._flow, ASIDE)}

    def tips(self) -> dict[int, bytes]:
        self.check()
        sql = "SELECT position, id FROM heads WHERE flow = ? AND tip = 1 ORDER BY position"
        tips = dict(self._database.rows(sql, self._flow))
        if not all(type(position) is int and type(node) is bytes for position, node in tips.items()):
            raise self._altered()
        return tips

    def advance(self, old: int, new: int, node: bytes, branch: str) -> bool:
        """False unless `old` was a tip, and filed under this branch."""
        sql = """UPDATE heads SET position = ?, id = ?, tag = ?, unsent = 1
                 WHERE flow = ? AND position = ? AND tip = 1 AND branch = ?"""
        return bool(self._database.run(sql, new, node, self.tag(new, node, branch), self._flow, old, branch))

    def start_line(self, end: int, node: bytes, branch: str, retired: Collection[int], parents: Iterable[int]) -> None:
        """It reads no other row. The count in the manifest is carried on, so a removed row still shows."""
        database, flow = self._database, self._flow
        database.run_many("DELETE FROM heads WHERE flow = ? AND position = ?", [(flow, head) for head in retired])
        sql = "UPDATE heads SET tip = 0, unsent = 0 WHERE flow = ? AND position = ?"
        database.run_many(sql, [(flow, parent) for parent in parents])
        self._insert(end, node, branch, tip=True, unsent=True)
        segments, heads = self._stored_counts()
        self._set_counts(segments + 1, heads + 1 - len(retired))

    def replace(self, heads: Mapping[int, tuple[bytes, str]], tips: Collection[int]) -> None:
        """`heads` gives each row's id and branch."""
        self.check()
        database = self._database
        sent = {at for (at,) in database.rows("SELECT position FROM heads WHERE flow = ? AND unsent = 0", self._flow)}
        database.run("DELETE FROM heads WHERE flow = ?", self._flow)
        for position, (node, branch) in heads.items():
            self._insert(position, node, branch, position in tips, position in tips and position not in sent)
        self._set_counts(self.segments(), len(heads))

    def segments(self) -> int:
        """How many the manifest says there are."""
        return self._stored_counts()[0]

    def count_segments(self, segments: int) -> None:
        self._set_counts(segments, self._stored_counts()[1])

    def _stored_counts(self) -> tuple[int, int]:
        return self._counts(self._database.value("SELECT manifest FROM flows WHERE id = ?", self._flow))

    def _counts(self, stored: object) -> tuple[int, int]:
        segments, heads = (
            _COUNTS.unpack_from(stored) if isinstance(stored, bytes) and len(stored) > _COUNTS.size else (0, 0)
        )
        if stored != manifest(self._database.vault, self._flow, self._name, segments, heads):
            raise Corrupted(f"the manifest of flow {self._name!r} was altered")
        return segments, heads

    def _set_counts(self, segments: int, heads: int) -> None:
        database = self._database
        counted = manifest(database.vault, self._flow, self._name, segments, heads)
        database.run("UPDATE flows SET manifest = ? WHERE id = ?", counted, self._flow)

    def _insert(self, position: int, node: bytes, branch: str, tip: bool, unsent: bool) -> None:
        row = self._flow, position, node, branch, int(tip), int(unsent), self.tag(position, node, branch)
        self._database.run("INSERT INTO heads VALUES (?, ?, ?, ?, ?, ?, ?)", *row)

    def tag(self, position: int, node: bytes, branch: str) -> bytes:
        return self._database.vault.tag(self._place, position.to_bytes(8, signed=True) + node + branch.encode())

    def _checked(self, position: int, node: bytes, branch: str, tag: bytes) -> int:
        if (type(position), type(node), type(branch)) != (int, bytes, str) or tag != self.tag(position, node, branch):
            raise self._altered()
        return position

    def _altered(self) -> Corrupted:
        return Corrupted(f"the heads of flow {self._name!r} were altered, or its newest nodes cut off")
