"""Which nodes each machine holds, and the violations found so far. The other parts of the ledger judge by these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ...proto.nodes import Header
from ..scheduler import Scheduler
from ..violations import Violation

MAX_VIOLATIONS = 3
"""Kept for each invariant. One fault tends to repeat itself."""


class Holdings:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.violations: list[Violation] = []
        self.headers: dict[bytes, Header] = {}
        self.keys: dict[str, bytes] = {}
        self.held: defaultdict[str, defaultdict[str, set[bytes]]] = defaultdict(lambda: defaultdict(set))
        """By machine and by flow. It includes what a base stands for."""
        self.trimmed: defaultdict[str, set[bytes]] = defaultdict(set)
        """What each machine holds only in a base."""
        self.late: set[bytes] = set()
        """What the aggregator keeps, but could not merge."""

    def violate(self, invariant: str, detail: str) -> None:
        earlier = [one.detail for one in self.violations if one.invariant == invariant]
        if len(earlier) < MAX_VIOLATIONS and detail not in earlier:
            self.violations.append(Violation(invariant, self._scheduler.now, detail))

    def nodes_of(self, machine: str) -> set[bytes]:
        return set().union(*self.held[machine].values())

    def stored(self, machine: str, flow: str) -> set[bytes]:
        return self.held[machine][flow] - self.trimmed[machine]

    def has_base(self, machine: str, flow: str) -> bool:
        return not self.trimmed[machine].isdisjoint(self.held[machine][flow])

    def with_ancestors(self, nodes: Iterable[bytes]) -> set[bytes]:
        found, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += self.headers[node].parents
        return found
