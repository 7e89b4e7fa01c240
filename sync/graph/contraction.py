"""Shrinking the trimmed part of a graph to the lines that still matter.

Among the positions that are needed, ancestry, generations and list order stay exactly as they were. The result has at
most four lines for each line with a needed position, however long the history was.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ...proto.bases import BaseLine
from .ancestry import Graph, Spans

_FEW_PARENTS = 16


def contract(graph: Graph, spans: Spans, needed: Iterable[int]) -> list[BaseLine]:
    """`spans` must hold all their own ancestors, and their childless nodes must be among the `needed`."""
    kept = _kept(graph, spans, {position >> 32 for position in needed})
    lines = []
    nearest: dict[int, tuple[list[int], int]] = {}  # for each dropped segment, the parents and anchor that it passes on
    for number in sorted(spans):
        segment, highest = graph.segment(number), dict[int, int]()
        for parent in segment.parents:
            for position in [parent] if parent >> 32 in kept else nearest[parent >> 32][0]:
                highest[position >> 32] = max(position, highest.get(position >> 32, 0))
        parents = sorted(highest.values())
        if len(parents) > _FEW_PARENTS and all(nearest.get(at >> 32, [()])[0] != parents for at in segment.parents):
            parents = list(graph.reduce(parents))
        anchor = nearest[segment.anchor >> 32][1] if segment.anchor >> 32 in nearest else segment.anchor
        if number in kept:
            own = (parent for parent in segment.parents if parent >> 32 in kept)
            lines.append(BaseLine(segment.start, spans[number][1], sorted({*parents, *own}), anchor))
        else:
            nearest[number] = parents, anchor
    return lines


def _kept(graph: Graph, spans: Spans, needed: set[int]) -> set[int]:
    """List order is decided where two ways part in the tree of anchors, by the first node of each."""
    ways = Counter[int]()  # for each segment, how many of its children in that tree lead to a needed one
    for number in sorted(spans, reverse=True):
        if number in needed or ways[number]:
            ways[graph.segment(number).anchor >> 32] += 1
    deciding = {0, *needed, *(number for number, count in ways.items() if count > 1)}
    firsts = (number for number in spans if ways[number] and graph.segment(number).anchor >> 32 in deciding)
    return deciding.union(firsts) - {0}
