"""Working out the present of long flows while no request waits, so that a newcomer's base is ready at once."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from ..proto.errors import FlowStateError
from ..sync.graph.ancestry import top_generation
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow

SLICE_GENERATIONS = 512
"""A request that comes meanwhile waits for one slice. A flow is left alone until it is a whole slice behind."""
_COUNTED_FLOWS = 1 << 16


class WorkAhead:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._arrived: Counter[str] = Counter()
        self._moved: dict[str, None] = {}  # in the order of their turns
        self._reached: dict[int, tuple[int, int]] = {}  # of long flows by number: the revision, and the generation

    def note(self, flow: str, new_nodes: int) -> None:
        """Most arrivals are small, and cost only this count."""
        self._arrived[flow] += new_nodes
        if self._arrived[flow] >= SLICE_GENERATIONS:
            del self._arrived[flow]
            self._moved[flow] = None
        elif len(self._arrived) > _COUNTED_FLOWS:  # most are finished
            self._arrived = Counter(dict(self._arrived.most_common(_COUNTED_FLOWS // 2)))

    @property
    def is_due(self) -> bool:
        return bool(self._moved)

    def step(self) -> None:
        """One slice of one flow."""
        with self._host.database.lock, suppress(FlowStateError):  # a read meets it again, and reports it
            name = next(iter(self._moved))
            del self._moved[name]
            if (flow := self._host.find(name)) and self._advance(flow):
                self._moved[name] = None

    def _advance(self, flow: OpenFlow) -> bool:
        self._host.refresh(flow)
        heads = max(map(flow.heads, flow.branches()), key=top_generation, default=())
        revision, reached = self._reached.get(flow.number, (None, 0))
        known = [*flow.state_cache.between(0, top := top_generation(heads))[:1], *flow.base_states]
        goal = max([reached * (revision == flow.revision), *map(top_generation, known)]) + SLICE_GENERATIONS
        if goal <= top:
            self._reached[flow.number] = flow.revision, goal
            flow.engine.root(flow.graph.without(heads, flow.graph.unseen(heads, floor=goal)))
        return goal <= top
