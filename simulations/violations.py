"""The invariants by name, and what breaking one raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..proto.errors import FlowStateError

CONVERGENCE = "connected replicas converge"
SILENCE = "converged replicas fall silent"
DURABILITY = "every write that returned is there"
ACKNOWLEDGEMENT = "acknowledged means committed"
CAUSALITY = "no node is visible before its parents"
AUTHENTICITY = "every node is its author's"
COUNTERS = "counters add up"
NO_SILENT_LOSS = "no concurrent write disappears without a conflict"
ONLY_COPY = "compaction never drops the only copy"
ONLY_ITS_OWN = "a device keeps only the flows that it asked for"
ERASURE = "what was erased is gone, and stays gone"
NOTHING_ELSE = "an erasure takes nothing else"
DELETION = "a deleted flow stays away, but for unacknowledged work on its device"
REVOCATION = "a revocation sets aside the same nodes everywhere, and no member's"
RESTORE = "a restored aggregator hands nothing out before it has caught up"
ONE_VALUE = "one state id has one value everywhere"
ONE_OWNER = "a path has one holder, and a former holder's write is shown but is no value"
NO_ERROR = "nothing raises an unexpected error"
INVARIANTS = (
    CONVERGENCE,
    SILENCE,
    DURABILITY,
    ACKNOWLEDGEMENT,
    CAUSALITY,
    AUTHENTICITY,
    COUNTERS,
    NO_SILENT_LOSS,
    ONLY_COPY,
    ONLY_ITS_OWN,
    ERASURE,
    NOTHING_ELSE,
    DELETION,
    REVOCATION,
    RESTORE,
    ONE_VALUE,
    ONE_OWNER,
    NO_ERROR,
)


class Violation(NamedTuple):
    invariant: str
    time_s: float
    detail: str

    def __str__(self) -> str:
        return f"{self.invariant}: broken at {self.time_s:.1f} s: {self.detail}"


class BrokenInvariant(FlowStateError, AssertionError):
    """The simulated fleet did something that FlowState promises it never does."""

    def __init__(self, seed: int, violations: Sequence[Violation]) -> None:
        super().__init__("\n".join([f"with seed {seed}:", *(f"  {violation}" for violation in violations)]))
        self.violations = list(violations)
