"""The fields of a report, which its page is drawn from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Facts:
    scenario: str
    story: str
    seed: int
    checked: bool
    """False until `Simulation.check` has run: most invariants can be judged only at the end."""
    passed: bool
    invariants: list[str]
    violations: list[dict[str, Any]]
    end_s: float
    writes: int
    writes_destroyed: int
    """Writes whose only copy was on a disk that the scenario restored from a backup or emptied."""
    converged_after_s: float
    """From the last write or repair before it, to the arrival of the last node anywhere."""
    upload_delay_s: dict[str, float]
    """From a write to its commit at the aggregator: the median and the longest."""
    faults: dict[str, int]
    machines: list[dict[str, Any]]
    conflicts: list[dict[str, Any]]
    lost_to_last_write_wins: list[dict[str, Any]]
    results: dict[str, str]
    """The scenario's own invariants, each with what was measured."""
