"""Which nodes each machine holds, and the violations found so far. The other parts of the ledger judge by these."""

from __future__ import annotations

from collections import defaultdict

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
        """By machine and by flow."""

    def violate(self, invariant: str, detail: str) -> None:
        earlier = [one.detail for one in self.violations if one.invariant == invariant]
        if len(earlier) < MAX_VIOLATIONS and detail not in earlier:
            self.violations.append(Violation(invariant, self._scheduler.now, detail))

    def nodes_of(self, machine: str) -> set[bytes]:
        return set().union(*self.held[machine].values())
