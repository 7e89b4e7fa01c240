"""Each node's ancestors, worked out from nodes' parents alone. It shares no code with the merge that it checks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...edge import Node


class Ancestry:
    """Sets of nodes are integers: bit n stands for `nodes[n]`. Parents come before their children."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.index = {node.id: n for n, node in enumerate(nodes)}
        self.read: list[int] = []
        """For each node, its ancestors and itself."""
        for n, node in enumerate(nodes):
            self.read.append(self._below(node.parents) | 1 << n)

    def follows(self, later: int, earlier: int) -> bool:
        return bool(self.read[later] >> earlier & 1)

    def in_effect(self) -> int:
        """The nodes that no rewind keeps undone."""
        rewinds: list[tuple[int, int, int]] = []
        for n, node in enumerate(self.nodes):
            if node.kind == "rewind":
                before = self._not_undone(self._below(node.parents), rewinds)
                target = self._not_undone(self._below((node.target or "root").split("+")), rewinds)
                rewinds.append((n, before & ~target, target & ~before))
        return self._not_undone((1 << len(self.nodes)) - 1, rewinds)

    def _below(self, ids: Iterable[str]) -> int:
        found = 0
        for id in ids:
            if id != "root":
                found |= self.read[self.index[id]]
        return found

    def _not_undone(self, among: int, rewinds: list[tuple[int, int, int]]) -> int:
        known = [rewind for rewind in rewinds if among >> rewind[0] & 1]
        for n, undone, _ in known:
            for later, _, restored in known:
                if later != n and self.follows(later, n):
                    undone &= ~restored
            among &= ~undone
        return among
