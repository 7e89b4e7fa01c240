"""Pages of a flow's graph, and how a number changes along it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy

from ..sync.flow.reader import FlowReader
from ..sync.flow.state import State
from ..sync.flow.threads.view import root_for, view_of
from ..sync.graph.ancestry import GENERATION, within
from .models import Edge, Graph, Lane, Point, Row, Series
from .nodes import NodeStatus, describe
from .previews import UnknownPath, as_number, descend
from .source import Source, version
from .text import path_text, read_path

MAX_LANES = 200
"""Only the list of lanes is cut at this. Every node has its row."""


def graph(
    source: Source, reader: FlowReader, start: int, limit: int, find: str | None, unfolded: Sequence[str] | None
) -> Graph:
    flow = reader.internal.flow
    with source.lock:
        # Looked up first: another process may add a node at any moment, and the outline must have these.
        sought = None if find is None else reader.internal.position_of(find)
        opened = None if unfolded is None else [reader.internal.position_of(node) for node in unfolded]
        opened = opened and [position for position in opened if not flow.is_trimmed(position)]
        mark, outline = version(flow), source.outline(flow)
        rows, found = outline.rows(opened), None
        if sought is not None:
            if flow.is_trimmed(sought):
                raise flow.trimmed()
            found = int(rows.row_of[outline.index(sought)])
            start = found - found % limit
        indexes = rows.indexes[start : start + limit]
        lines = rows.lines(start, start + len(indexes)) if len(indexes) else []
        status = NodeStatus(flow, int(outline.generations[indexes[-1]]) if len(indexes) else GENERATION)

        def undone(row: int) -> bool:
            index = rows.indexes[row]
            position, branch = int(outline.nodes["position"][index]), outline.lane_keys[outline.lanes[index]][1]
            return status.undone(position, branch) or within(status.set_aside, position)

        counts = numpy.bincount(outline.lanes).tolist()
        return Graph(
            total=len(rows.indexes),
            start=start,
            found=found,
            version=mark,
            columns=int(outline.columns.max(initial=-1)) + 1,
            lanes=[
                Lane(
                    author=source.host.store.author_name(key),
                    author_key=key.hex(),
                    branch=branch,
                    nodes=counts[number],
                )
                for number, (key, branch) in enumerate(outline.lane_keys[:MAX_LANES])
            ],
            rows=[
                Row(
                    node=describe(reader, int(outline.nodes["position"][index]), status),
                    lane=int(outline.lanes[index]),
                    column=int(outline.columns[index]),
                    folded=int(outline.folded[index]),
                    unfolded=bool(outline.folded[index] and rows.shown[index + 1]),
                )
                for index in indexes
            ],
            edges=[
                Edge.model_validate(
                    {
                        **line._asdict(),
                        "lane": int(outline.lanes[rows.indexes[line.parent if line.via == "parent" else line.child]]),
                        "child_column": int(rows.columns[line.child]),
                        "parent_column": int(rows.columns[line.parent]),
                        "undone": undone(line.child) or (line.kind != "restore" and undone(line.parent)),
                    }
                )
                for line in lines
            ],
        )


def series(source: Source, reader: FlowReader, path: str, first: int, last: int, limit: int) -> Series:
    """The value after each node of a generation from `first` to `last`, as that node's author saw it."""
    flow, keys = reader.internal.flow, read_path(path)
    with source.lock:
        outline = source.outline(flow)
        order = outline.oldest_first
        inside = order[(outline.generations[order] >= first) & (outline.generations[order] <= last)]
        picked = inside
        if len(inside) > limit:
            by_lane = inside[numpy.argsort(outline.lanes[inside], kind="stable")]
            picked = inside[numpy.isin(inside, by_lane[numpy.linspace(0, len(inside) - 1, limit).astype(int)])]
        status, points = NodeStatus(flow, first), []
        for position, lane in zip(
            outline.nodes["position"][picked].tolist(), outline.lanes[picked].tolist(), strict=True
        ):
            key, branch = outline.lane_keys[lane]
            point = Point(
                node=flow.id_of(position).hex(),
                generation=position & GENERATION,
                lane=lane,
                author=source.host.store.author_name(key),
                undone=status.undone(position, branch) or within(status.set_aside, position),
                value=None,
            )
            points.append((position, point))
    for position, point in points:
        with source.lock:  # taken for each state, so that other requests and sync get their turns
            state = State(reader.internal, (position,))
        try:
            point.value = as_number(descend(root_for(keys, state, view_of(state)), keys))
        except UnknownPath:
            continue
    return Series(path=path_text(keys), nodes=len(inside), points=[point for _, point in points])
