"""Receiving a flow that has more tips than a request can name.

The device names the newest, which cover the most history. The other side then offers nodes that the device has as well
as those that it lacks, always in one order, so the device also says how far it has got in that order. Nodes that reach
the other side meanwhile may fall before that point: only the next sweep finds them.
"""

from __future__ import annotations

from ..graph.ancestry import GENERATION, Graph, Heads, Spans


class Sweep:
    """One pass over all that the other side holds beyond the named tips."""

    def __init__(self, shared: Heads, most_tips: int) -> None:
        self.shared = shared
        """What the other side was believed to hold at the start."""
        self.named = sorted(sorted(shared, key=GENERATION.__and__)[-most_tips:])
        self.held = set(self.named)
        """What it has been seen to hold."""
        self.last = 0
        """The position of the last node that came."""

    def advance(self, ends: list[int]) -> None:
        self.held.update(ends)
        self.last = ends[-1] if ends else self.last


def spans_after(graph: Graph, spans: Spans, position: int) -> Spans:
    """What `Graph.in_order` puts after the node at `position`."""

    def rank(number: int) -> tuple[int, int]:
        return graph.segment(number).start & GENERATION, number

    own = position >> 32
    reached = rank(own)
    later = {number: span for number, span in spans.items() if rank(number) > reached}
    if own in spans and spans[own][1] > position:
        later[own] = max(spans[own][0], position + 1), spans[own][1]
    return later
