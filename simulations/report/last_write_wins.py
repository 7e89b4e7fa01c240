"""What a last-write-wins store would have lost of the same writes.

The baseline is the best usual one: each path is a register of its own, and the newest wall-clock time wins. A
counter, list, set or text is one value, which the writer reads, changes and writes back.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

from ...proto import values
from ...sync.flow.reader import FlowReader
from ..ledger.ancestry import Ancestry
from ..observing import ELSEWHERE, ERASED, records

_ASSIGNMENTS = ("set", "delete", "text")


@dataclass(frozen=True)
class LostWrite:
    flow: str
    path: tuple[Any, ...]
    kind: str
    """As in `Node.operations`."""
    value: Any
    author: str
    node: str
    winner: str
    """The author of the write that would have replaced it without having read it."""


def lost_to_last_write_wins(flow: FlowReader) -> list[LostWrite]:
    """The writes in the flow's history that last-write-wins would have dropped without a trace, oldest first.

    Writes that a rewind undid are left out, and so is an assignment that lost to an equal one.
    """
    ancestry = Ancestry(flow.history())
    nodes = ancestry.nodes
    paths: dict[tuple[Any, ...], dict[int, list[tuple[str, Any]]]] = {}
    for n, node in enumerate(nodes):
        for kind, path, value, _ in () if node.undone else records(node):
            if kind not in ("dict", "meta", "place", "item") and value is not ERASED and value is not ELSEWHERE:
                paths.setdefault(tuple(path), {}).setdefault(n, []).append((kind, value))
    lost = []
    for path, writes in paths.items():
        for n, winner in _losers(ancestry, writes):
            if writes[n][0][0] not in _ASSIGNMENTS or not _equal(writes[n], writes[winner]):
                for kind, value in writes[n]:
                    write = LostWrite(flow.name, path, kind, value, nodes[n].author, nodes[n].id, nodes[winner].author)
                    lost.append((n, write))
    return [write for _, write in sorted(lost, key=lambda item: item[0])]


def _losers(ancestry: Ancestry, writes: dict[int, list[tuple[str, Any]]]) -> list[tuple[int, int]]:
    """Pairs of a lost write to one path and the write that replaced it."""
    by_clock: list[int] = []
    built_on: dict[int, int | None] = {}
    for n in writes:
        built_on[n] = next((other for other in reversed(by_clock) if ancestry.follows(n, other)), None)
        bisect.insort(by_clock, n, key=lambda index: (ancestry.nodes[index].time, index))
    surviving = set()
    last: int | None = by_clock[-1]
    while last is not None:
        surviving.add(last)
        last = built_on[last]
    # A write is also accounted for when somebody read its result and assigned over it on purpose.
    replaced = set()
    for n in reversed(writes):
        if n in replaced or writes[n][0][0] in _ASSIGNMENTS:
            replaced.add(built_on[n])
    losers, winner = [], by_clock[-1]
    for n in reversed(by_clock):
        if n in surviving:
            winner = n
        elif n not in replaced:
            losers.append((n, winner))
    return losers


def _equal(one: list[tuple[str, Any]], other: list[tuple[str, Any]]) -> bool:
    def encoded(writes: list[tuple[str, Any]]) -> list[bytes]:
        return [b"" if kind == "delete" else values.encode(value) for kind, value in writes]

    return encoded(one) == encoded(other)
