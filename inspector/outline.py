"""A flow's shape in a few arrays: enough to number its rows, fold its steps and route its lines.

It is read from the headers once and then extended by what is new, so a page of the graph reads only its own nodes.
It decides where things are drawn and nothing else: whatever a row says is read again, and checked.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from ..proto.names import MAIN
from ..proto.nodes import Flag, Header, NodeKind, node_id
from ..sync.graph.ancestry import GENERATION
from ..sync.history.open_flow import OpenFlow

MAX_COLUMNS = 10
"""Further lanes share these."""
MAX_EDGES = 2000
_TRACKS = 3
"""The columns of one lane, where its device wrote concurrently: with several handles, or as a clone."""
_HEADERS_AT_ONCE = 8192
_NODE = numpy.dtype([("position", "i8"), ("order", "u8"), ("lane", "i4"), ("landmark", "?")])

Numbers = NDArray[Any]


class Line(NamedTuple):
    child: int
    parent: int
    via: str
    kind: str


def headers(flow: OpenFlow, first: int, last: int) -> Iterator[tuple[int, bytes, Header]]:
    """As `flow.headers`, but where it can without the bodies, which take time and may be damaged."""
    sql = "SELECT position, id, header FROM nodes WHERE flow = ? AND position BETWEEN ? AND ? ORDER BY position"
    for start in range(first, last + 1, _HEADERS_AT_ONCE):
        stop = min(start + _HEADERS_AT_ONCE - 1, last)
        rows = flow.database.rows(sql, flow.number, start, stop)
        if len(rows) <= stop - start:  # some are in packs
            yield from flow.headers(start, stop)
            continue
        for position, node, data in rows:
            if type(data) is not bytes or node_id(data) != node:
                raise flow.altered(node)
            yield position, node, Header.decode(data)


class Outline:
    """Callers hold the database's lock. `nodes` is sorted by position, and an index is a place in it."""

    def __init__(self, flow: OpenFlow) -> None:
        self._flow = flow
        self._tips: list[int] = []
        self._authors: dict[tuple[bytes, str], int] = {}
        self._links: list[tuple[int, int, bool]] = []  # a segment's start, a parent, and whether it restores that
        self._arranged: dict[tuple[int, ...] | None, Rows] = {}
        self.nodes = numpy.zeros(0, _NODE)
        self._derive()

    def catch_up(self) -> None:
        tips = sorted(self._flow.tips())
        if tips == self._tips:
            return
        graph, nodes, links = self._flow.graph, [], []
        for number, (first, last) in self._flow.held(graph.unseen(tips, self._tips)).items():
            nodes += self._read(first, last)
            if first == (segment := graph.segment(number)).start:
                parents = (parent for parent in segment.parents if not self._flow.is_trimmed(parent))
                links += [(first, parent, parent in (segment.target or ())) for parent in parents]
        joined = numpy.concatenate([self.nodes, numpy.array(nodes, _NODE)])
        self.nodes = joined[numpy.argsort(joined["position"], kind="stable")]
        self._tips, self._links, self._arranged = tips, self._links + links, {}
        self._derive()

    def _read(self, first: int, last: int) -> list[tuple[int, int, int, bool]]:
        authors, checkpoint, update = self._authors, int(Flag.CHECKPOINT), int(NodeKind.UPDATE)
        return [
            (
                position,
                int.from_bytes(node[:8]),
                authors.setdefault((header.author, header.branch), len(authors)),
                bool(header.flags & checkpoint) or header.kind != update,
            )
            for position, node, header in headers(self._flow, first, last)
        ]

    def _derive(self) -> None:
        positions, lanes, count = self.nodes["position"], self.nodes["lane"], len(self.nodes)
        self.generations = positions & GENERATION
        self.oldest_first = numpy.lexsort((self.nodes["order"], self.generations))

        keys = list(self._authors)
        present, first_seen = numpy.unique(lanes[self.oldest_first], return_index=True)
        ranked = sorted(present[numpy.argsort(first_seen)].tolist(), key=lambda lane: keys[lane][1] != MAIN)
        rank = numpy.zeros(len(keys), int)
        rank[ranked] = numpy.arange(len(ranked))
        self.lane_keys = [keys[lane] for lane in ranked]
        """Each lane's author and branch: the main branch's first, then in order of appearance."""
        self.lanes = rank[lanes]

        links = numpy.array(self._links, "i8").reshape(-1, 3)
        continuing = numpy.flatnonzero(numpy.diff(positions) == 1) + 1
        self.children = numpy.concatenate([continuing, self.index(links[:, 0])])
        self.parents = numpy.concatenate([continuing - 1, self.index(links[:, 1])])
        self.restores = numpy.concatenate([numpy.zeros(len(continuing), bool), links[:, 2] == 1])

        inline = continuing[lanes[continuing] == lanes[continuing - 1]]
        follows, followed = numpy.zeros(count, bool), numpy.zeros(count, bool)
        follows[inline], followed[inline - 1] = True, True
        self.columns = self._columns(numpy.flatnonzero(~follows), numpy.flatnonzero(~followed)) % MAX_COLUMNS

        # A step folds if it is a plain link of a chain: one parent and one child, both in its own lane.
        self.folds = follows & followed & ~self.nodes["landmark"] & (numpy.bincount(self.parents, minlength=count) == 1)
        self.holders = numpy.maximum.accumulate(numpy.where(self.folds, 0, numpy.arange(count)))
        """For each node, the one that it folds into, or itself."""
        self.folded = numpy.bincount(self.holders[self.folds], minlength=count)

    def _columns(self, firsts: Numbers, lasts: Numbers) -> Numbers:
        """Each chain, from one of `firsts` to one of `lasts`, takes the first track of its lane that is free."""
        lanes, starts, ends = self.lanes[firsts], self.generations[firsts], self.generations[lasts]
        order = numpy.lexsort((self.nodes["order"][firsts], starts, lanes))
        overlaps = (lanes[order[1:]] == lanes[order[:-1]]) & (starts[order[1:]] <= ends[order[:-1]])
        tracks, taken_until = numpy.zeros(len(firsts), int), dict[int, list[int]]()
        for chain in order[numpy.isin(lanes[order], lanes[order[1:][overlaps]])].tolist():
            until = taken_until.setdefault(lanes[chain], [0] * _TRACKS)
            track = next((n for n in range(_TRACKS) if until[n] < starts[chain]), _TRACKS - 1)
            tracks[chain], until[track] = track, max(until[track], ends[chain])
        widths = numpy.zeros(len(self.lane_keys), int)
        numpy.maximum.at(widths, lanes, tracks + 1)
        return numpy.repeat((widths.cumsum() - widths)[lanes] + tracks, lasts - firsts + 1)

    def index(self, positions: Any) -> Numbers:
        return numpy.asarray(numpy.searchsorted(self.nodes["position"], positions))

    def rows(self, unfolded: Collection[int] | None) -> Rows:
        """With None every node has a row. Otherwise steps are folded, but for those around these positions."""
        key = None if unfolded is None else tuple(sorted(set(self.holders[self.index(list(unfolded))].tolist())))
        if key not in self._arranged:
            shown = numpy.ones(len(self.nodes), bool) if key is None else ~self.folds | numpy.isin(self.holders, key)
            self._arranged = {**dict(list(self._arranged.items())[-1:]), key: Rows(self, shown)}
        return self._arranged[key]


class Rows:
    """The nodes that are shown, newest first."""

    def __init__(self, outline: Outline, shown: Numbers) -> None:
        self.shown = shown
        self.indexes = outline.oldest_first[shown[outline.oldest_first]][::-1]
        count = len(self.indexes)
        row_of = numpy.zeros(len(shown), int)
        row_of[self.indexes] = numpy.arange(count)
        self.row_of = numpy.where(shown, row_of, row_of[outline.holders])
        """For each index, its row or that of the node which it is folded into."""
        self.columns = outline.columns[self.indexes]

        kept = shown[outline.children]
        self._children, self._parents = self.row_of[outline.children[kept]], self.row_of[outline.parents[kept]]
        self._restores, self._folded = outline.restores[kept], ~shown[outline.parents[kept]]
        self._merges = numpy.bincount(self._children, minlength=count) > 1

        by_column = numpy.argsort(self.columns, kind="stable")
        same = self.columns[by_column[1:]] == self.columns[by_column[:-1]]
        upper, lower = by_column[:-1][same], by_column[1:][same]
        self._above, self._below = numpy.full(count, -1), numpy.full(count, count)  # the next node in the same column
        self._above[lower], self._below[upper] = upper, lower

    def lines(self, start: int, stop: int) -> list[Line]:
        """The lines that touch or pass these rows. If there are too many, those that only pass are left out first."""
        children, parents = self._children, self._parents
        crossing = numpy.flatnonzero((children < stop) & (parents >= start))
        passing = (children[crossing] < start) & (parents[crossing] >= stop)
        lines = []
        for edge in crossing[numpy.argsort(passing, kind="stable")[:MAX_EDGES]]:
            child, parent = int(children[edge]), int(parents[edge])
            free = {"child": self._below[child] >= parent, "parent": self._above[parent] <= child}
            preferred = ("parent", "child") if self._merges[child] else ("child", "parent")
            kind = "restore" if self._restores[edge] else "folded" if self._folded[edge] else "step"
            lines.append(Line(child, parent, next((side for side in preferred if free[side]), "beside"), kind))
        return lines
