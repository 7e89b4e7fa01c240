"""The transport's waits and sizes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class NatsTuning:
    silence_s: float = 5.0
    """It ends a connection that owes an answer. Then it doubles, in case the link is only slower than that."""
    max_silence_s: float = 40.0
    first_reconnect_s: float = 0.05
    """The wait between attempts to connect. It grows by half with each failure."""
    max_reconnect_s: float = 5.0
    stable_s: float = 10.0
    """A connection that lasted this long resets that wait."""
    max_backlog_bytes: int = 16 << 20
    """Of what waits to be written. More is dropped."""
    poll_s: float = 0.1
    """Other processes write to the same folder, and cannot wake this one."""
    transfer_grace_s: float = 5.0
    """How long after a slow transfer last moved a request may still not time out. It grows with the transfer's age."""
    first_failover_s: float = 3.0
    """Longer than a broker takes to learn of a new device, or another aggregator to take over."""
    max_failover_s: float = 300.0
