"""Finds a state's last checkpoint, and the variables written since, after a restart or a rewind.

It follows each rewind to its target, so abandoned nodes are never read, and it remembers the states on its way.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ...proto.nodes import Flag, SealedNode
from ...proto.records import Kind, Operation
from ...proto.values import Path
from ...sync.graph.ancestry import Heads, top_generation
from ...sync.graph.rewinds import Undone
from ...sync.history.open_flow import OpenFlow

MAX_VARIABLES = 1024  # whose features are kept, for each branch
LOOK_BACK = (16, 512)  # nodes searched for the last checkpoint; failing that, the oldest of them stands in
_CACHED_STATES = 4096
OF_SETS = Kind.ADD, Kind.DISCARD

Variable = tuple[Path, bytes | None]  # with an element, if it is one of a set


def is_variable(path: Path) -> bool:
    for key in path:
        if type(key) is str and key[:1] == "_":
            return False
    return bool(path)


def variables_of(operations: Iterable[Operation]) -> Iterator[Variable]:
    return ((path, data if kind in OF_SETS else None) for kind, path, data in operations if is_variable(path))


class SinceCheckpoint(NamedTuple):
    checkpoint: Heads
    written: dict[Variable, None]
    """Shared between states, so never changed."""


class Recovery:
    def __init__(self, flow: OpenFlow) -> None:
        self.flow = flow
        self.engine = flow.engine  # replaced whenever past states may read differently
        self._known: dict[Heads, SinceCheckpoint] = {}

    def at(self, heads: Heads) -> SinceCheckpoint:
        graph = self.flow.graph
        line: list[tuple[Heads, SealedNode]] = []
        while (found := self._known.get(heads)) is None:
            if len(heads) != 1:
                found = self._at_merge(heads) if heads else SinceCheckpoint((), {})
                break
            node = self.flow.node(heads[0])
            if node.header.flags & Flag.CHECKPOINT or len(line) + 1 >= LOOK_BACK[-1]:
                found = SinceCheckpoint(heads, {})
                break
            line.append((heads, node))
            heads = graph.reduce(graph.built_on(heads[0]))
        self._remember(heads, found)
        for heads, node in reversed(line):
            self._remember(heads, found := self._with(found, node))
        return found

    def _at_merge(self, heads: Heads) -> SinceCheckpoint:
        """Among the newest nodes in replay order. A rewind on one side may have undone some of the other's."""
        flow, top = self.flow, top_generation(heads)
        for limit in LOOK_BACK:
            spans = flow.graph.unseen(heads, floor=max(top - limit, 0))
            listed = [one for first, last in spans.values() for one in flow.sealed(first, last)]
            listed.sort(key=lambda one: (one[1].header.generation, one[1].id))
            undone = Undone(flow.graph, heads, spans)
            nodes = [(position, node) for position, node in listed[-limit:] if position not in undone]
            marked = [at for at, (_, node) in enumerate(nodes) if node.header.flags & Flag.CHECKPOINT]
            if marked or len(listed) < limit:
                break
        else:
            marked = [0]
        found = SinceCheckpoint((nodes[marked[-1]][0],) if marked else (), {})
        for _, node in nodes[marked[-1] + 1 if marked else 0 :]:
            found = self._with(found, node)
        return found

    def _with(self, before: SinceCheckpoint, node: SealedNode) -> SinceCheckpoint:
        written = variables_of(self.flow.readable(node)[0].operations()[0])
        new = islice((one for one in written if one not in before.written), MAX_VARIABLES - len(before.written))
        added = dict.fromkeys(new)
        return SinceCheckpoint(before.checkpoint, before.written | added) if added else before

    def _remember(self, heads: Heads, found: SinceCheckpoint) -> None:
        self._known.pop(heads, None)
        self._known[heads] = found
        if len(self._known) > _CACHED_STATES:
            self._known = dict(islice(self._known.items(), _CACHED_STATES // 2, None))
