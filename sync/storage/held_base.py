"""The base that a flow's log starts from, as its store holds it: with this store's positions, and indexed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right

from ...proto.bases import Base
from ...proto.errors import Corrupted
from ...proto.limits import MAX_BASE_BYTES
from ...proto.nodes import node_id
from ...proto.packing import compress, decompress, pack, unpack
from .database import Database
from .vault import Vault


class HeldBase:
    def __init__(self, content: Base) -> None:
        self.content = content
        self.lasts = {line.start >> 32: line.last for line in content.lines}
        """For each segment that starts with trimmed nodes, the last of them."""
        self.named = {one.position: one for one in content.named}
        self.states = {tuple(state.heads): state for state in content.states}
        self.warrants = {one.chunk: one for one in content.warrants}
        self.open = frozenset(content.open)
        self.above = frozenset(node for _, node in content.above)
        self._ids: list[tuple[bytes, int]] | None = None

    def search(self, lowest: bytes, highest: bytes) -> list[tuple[int, bytes]]:
        """The named nodes whose first six bytes lie in this range."""
        if self._ids is None:
            self._ids = sorted((node_id(one.header), one.position) for one in self.content.named)
        found = self._ids[bisect_left(self._ids, (lowest,)) : bisect_right(self._ids, (highest + b"\xff" * 27,))]
        return [(position, node) for node, position in found]


def load_base(database: Database, flow: int, name: str) -> HeldBase | None:
    sql = "SELECT trims, data FROM flows LEFT JOIN bases ON flow = id WHERE id = ?"
    ((trims, stored),) = database.rows(sql, flow) or [(0, None)]
    return HeldBase(open_base(database.vault, name, trims, stored)) if trims else None


def open_base(vault: Vault, name: str, trims: int, stored: object) -> Base:
    if (data := vault.open(pack(["base", name, trims]), stored)) is None:
        raise Corrupted(f"the base of flow {name!r} was altered or removed")
    return Base.of(unpack(decompress(data, 3 * MAX_BASE_BYTES, "a base"), "a base"))


def save_base(database: Database, flow: int, name: str, base: Base | None) -> None:
    """In the caller's transaction. Every process then forgets what it has cached of the flow."""
    trims = database.next_number("bases") if base else 0
    database.run("DELETE FROM bases WHERE flow = ?", flow)
    database.run("UPDATE flows SET trims = ? WHERE id = ?", trims, flow)
    if base:
        stored = database.vault.seal(pack(["base", name, trims]), compress(pack(base)))
        database.run("INSERT INTO bases VALUES (?, ?)", flow, stored)
