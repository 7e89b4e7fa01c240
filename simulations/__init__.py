"""The partition simulator: the production code on real SQLite, with a simulated network, clock and disk.

Each line imports only from the lines above it:

    files, scheduler, violations, observing    users' files, virtual time, the invariants' names, reading a machine
    ledger/                                    what was written and committed, as seen from outside
    world/                                     the machines, disks and network
    checks/, report/                           the invariants, and a run's result
    fleet, simulation                          the public `Simulation`
    scenarios/, runner                         scenario files and `chaos`, and running them
"""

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
