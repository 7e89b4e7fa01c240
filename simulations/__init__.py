"""The partition simulator: the production code on real SQLite, with a simulated network, clock and disk."""

from .files import InvalidScenario
from .report.last_write_wins import LostWrite, lost_to_last_write_wins
from .report.outcome import Report
from .runner import simulate
from .scheduler import Crashed
from .simulation import Simulation
from .violations import BrokenInvariant

__all__ = [
    "BrokenInvariant",
    "Crashed",
    "InvalidScenario",
    "LostWrite",
    "Report",
    "Simulation",
    "lost_to_last_write_wins",
    "simulate",
]
