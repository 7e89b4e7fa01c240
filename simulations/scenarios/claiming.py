"""The part of a storm in which machines claim paths, write under leases that may have passed on, and release them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from ...edge import Append, Increment, Lease
from ...proto.errors import Claimed, DiskFull, LeaseLost, NetworkError, NotAllowed, PeerError, UnknownFlow
from ..ledger.record import CLOUD
from ..simulation import Simulation

_PATHS = ("jobs",), ("jobs", 1), ("jobs", 1), ("jobs", 2)
_REFUSALS = Claimed, DiskFull, LeaseLost, NetworkError, NotAllowed, PeerError, UnknownFlow


def plan_claiming(sim: Simulation, random: Random, flows: Sequence[str], duration_s: float) -> None:
    def use(lease: Lease, name: str) -> None:
        roll = random.random()
        if roll < 0.15:
            lease.renew()
        else:
            lease.update({"owner": name, "jobs done": Increment(1), **({"by": Append(name)} if roll < 0.5 else {})})

    def agent(name: str, program: Any) -> Iterator[float]:
        while sim.now < duration_s:
            yield random.uniform(1, 8)
            with suppress(*_REFUSALS):
                ttl_s, take_over = random.choice((None, 0.5, 3)), random.random() < 0.5
                lease = program.flow(flows[0]).claim(random.choice(_PATHS), ttl_s, take_over=take_over)
                for _ in range(random.randint(1, 3)):
                    yield random.uniform(0, 4)
                    use(lease, name)
                if random.random() < 0.7:
                    lease.release()

    def break_claims() -> None:
        with suppress(*_REFUSALS):
            for claim in sim.cloud.claims()[:1] if sim.is_up(CLOUD) else ():
                if claim.path:
                    sim.cloud.break_claim(claim.flow, claim.path)

    for name in random.sample([CLOUD, *sim.devices], 3):
        sim.spawn(name, partial(agent, name))
    for _ in range(2):
        sim.at(random.uniform(0, duration_s), break_claims)
