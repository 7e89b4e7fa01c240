"""A flow's heads, and its manifest.

A row is a head of a branch, a tip (a childless node), or both. Tips that a revocation has set aside are filed under a
branch without a name. Each row carries a tag, and the manifest counts the flow's segments under another. So nobody
without the folder's key can move a head back or remove a line of nodes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from ..proto.errors import Corrupted
from .database import Database
from .graph import Heads
from .vault import Vault

ASIDE = ""


def manifest(vault: Vault, flow: str, segments: int) -> bytes:
    count = segments.to_bytes(8)
    return count + vault.tag(b"manifest" + flow.encode(), count)


class HeadTable:
    """Methods that change something run in the caller's transaction."""

    def __init__(self, database: Database, flow: int, name: str) -> None:
        self._database, self._flow, self._name = database, flow, name
        self._place = b"head" + name.encode()

    def of(self, branch: str) -> Heads:
        sql = "SELECT position, id, branch, tag FROM heads WHERE flow = ? AND branch = ? ORDER BY position"
        return tuple(self._checked(*row) for row in self._database.rows(sql, self._flow, branch))

    def among(self, branch: str, positions: Iterable[int]) -> list[int]:
        sql = "SELECT 1 FROM heads WHERE flow = ? AND position = ? AND branch = ?"
        return [position for position in positions if self._database.value(sql, self._flow, position, branch)]

    def admitted(self) -> dict[int, str]:
        """The heads of every branch."""
        sql = "SELECT position, id, branch, tag FROM heads WHERE flow = ? AND branch != ? ORDER BY position"
        return {self._checked(*row): row[2] for row in self._database.rows(sql, self._flow, ASIDE)}

    def tips(self) -> dict[int, bytes]:
        sql = "SELECT position, id FROM heads WHERE flow = ? AND tip = 1 ORDER BY position"
        tips = dict(self._database.rows(sql, self._flow))
        if not all(type(position) is int and type(node) is bytes for position, node in tips.items()):
            raise self._altered()
        return tips

    def advance(self, old: int, new: int, node: bytes, branch: str) -> bool:
        """False unless `old` was a tip, and filed under this branch."""
        sql = """UPDATE heads SET position = ?, id = ?, tag = ?, unsent = 1
                 WHERE flow = ? AND position = ? AND tip = 1 AND branch = ?"""
        return bool(self._database.run(sql, new, node, self._tag(new, node, branch), self._flow, old, branch))

    def start_line(self, end: int, node: bytes, branch: str, retired: Iterable[int], parents: Iterable[int]) -> None:
        database, flow = self._database, self._flow
        database.run_many("DELETE FROM heads WHERE flow = ? AND position = ?", [(flow, head) for head in retired])
        sql = "UPDATE heads SET tip = 0, unsent = 0 WHERE flow = ? AND position = ?"
        database.run_many(sql, [(flow, parent) for parent in parents])
        self._insert(end, node, branch, tip=True, unsent=True)
        counted = manifest(database.vault, self._name, self.segments() + 1)
        database.run("UPDATE flows SET manifest = ? WHERE id = ?", counted, flow)

    def replace(self, heads: Mapping[int, tuple[bytes, str]], tips: Collection[int]) -> None:
        """`heads` gives each row's id and branch."""
        database = self._database
        sent = {at for (at,) in database.rows("SELECT position FROM heads WHERE flow = ? AND unsent = 0", self._flow)}
        database.run("DELETE FROM heads WHERE flow = ?", self._flow)
        for position, (node, branch) in heads.items():
            self._insert(position, node, branch, position in tips, position in tips and position not in sent)

    def segments(self) -> int:
        """How many the manifest says there are."""
        stored = self._database.value("SELECT manifest FROM flows WHERE id = ?", self._flow)
        count = int.from_bytes(stored[:8]) if type(stored) is bytes else 0
        if stored != manifest(self._database.vault, self._name, count):
            raise Corrupted(f"the manifest of flow {self._name!r} was altered")
        return count

    def _insert(self, position: int, node: bytes, branch: str, tip: bool, unsent: bool) -> None:
        row = self._flow, position, node, branch, int(tip), int(unsent), self._tag(position, node, branch)
        self._database.run("INSERT INTO heads VALUES (?, ?, ?, ?, ?, ?, ?)", *row)

    def _tag(self, position: int, node: bytes, branch: str) -> bytes:
        return self._database.vault.tag(self._place, position.to_bytes(8, signed=True) + node + branch.encode())

    def _checked(self, position: int, node: bytes, branch: str, tag: bytes) -> int:
        if (type(position), type(node), type(branch)) != (int, bytes, str) or tag != self._tag(position, node, branch):
            raise self._altered()
        return position

    def _altered(self) -> Corrupted:
        return Corrupted(f"the heads of flow {self._name!r} were altered, or its newest nodes cut off")
