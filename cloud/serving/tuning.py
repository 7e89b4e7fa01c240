"""A service's waits and sizes."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...sync.nats.tuning import NatsTuning
from .fair_queue import MAX_REQUESTS


@dataclass(frozen=True)
class ServiceTuning:
    nats: NatsTuning = field(default_factory=NatsTuning)
    probe_every_s: float = 2.0
    """How often the broker must prove that it is still there."""
    stuck_s: float = 30.0
    """One request that takes this long makes the service unhealthy."""
    flush_s: float = 1.0
    """How long a stop waits for the last answer to reach the broker."""
    logins_s: float = 1.0
    """How often the logins of its own broker are brought up to date."""
    max_queued_requests: int = MAX_REQUESTS
    min_free_bytes: int = 1 << 20
    """With less, the health check calls the disk full."""
