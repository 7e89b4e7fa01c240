"""The faults of the chaos scenario. Each draws its victim, its time and its size from the seed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ..ledger.record import CLOUD
from ..simulation import Simulation
from ..world.traces import Sample, Trace

DURATION_S = 30.0
YEAR_S = 365 * 86400.0
_SATELLITE = {"bandwidth_kbps": 20_000, "delay_s": 0.3}
FAULTS = (
    *("shape_links", "partition", "cut_one_way", "flap", "cascade", "trace", "stop_broker"),
    *("crash", "crash_at_a_commit", "fill_disk", "skew_clock", "restore", "clone", "empty_aggregator", "go_rogue"),
    "revoke",
)


class RandomFaults:
    def __init__(self, sim: Simulation) -> None:
        self.sim, self.random = sim, sim.random

    def device(self) -> str:
        return self.random.choice(self.sim.devices)

    def host(self) -> str:
        return CLOUD if self.random.random() < 0.4 else self.device()

    def _later(self, action: Callable[[], object]) -> None:
        self.sim.at(self.sim.now + self.random.uniform(0.5, DURATION_S / 2), action)

    def shape_links(self) -> None:
        random = self.random
        limits = {"loss": 0.3, "duplication": 0.5, "reordering": 0.3, "corruption": 0.1, "delay_s": 0.8}
        conditions = {name: random.uniform(0, most) for name, most in limits.items() if random.random() < 0.5}
        links = ({"bandwidth_kbps": math.inf}, _SATELLITE, {"bandwidth_kbps": 2000}, {"bandwidth_kbps": 64})
        self.sim.shape(**random.choice(links) | conditions)

    def partition(self) -> None:
        away = self.random.sample(self.sim.devices, self.random.randint(1, len(self.sim.devices)))
        self.sim.partition(away)
        self._later(partial(self.sim.heal, *away))

    def cut_one_way(self) -> None:
        name = self.device()
        self.sim.cut(name, direction=self.random.choice(("up", "down")))
        self._later(partial(self.sim.heal, name))

    def flap(self) -> None:
        self.sim.flap(self.device(), up_s=self.random.uniform(0.2, 6), down_s=self.random.uniform(0.2, 12))

    def cascade(self) -> None:
        self.sim.cascade(gap_s=self.random.uniform(0.1, 4), for_s=self.random.uniform(0, 10))

    def trace(self) -> None:
        rates = [self.random.choice((0, 2, 30, 1000)) for _ in range(6)]
        self.sim.replay(self.device(), Trace([Sample(self.random.uniform(1, 8), rate, 0, None) for rate in rates]))

    def stop_broker(self) -> None:
        self.sim.stop_broker()
        self._later(self.sim.start_broker)

    def crash(self) -> None:
        self.sim.crash(self.host(), down_s=self.random.uniform(0, 10))

    def crash_at_a_commit(self) -> None:
        for name in (CLOUD, self.device()):
            self.sim.crash(name, down_s=self.random.uniform(0, 5), boundary=self.random.randrange(8))

    def fill_disk(self) -> None:
        name = self.host()
        self.sim.fill_disk(name)
        self._later(partial(self.sim.free_disk, name))

    def skew_clock(self) -> None:
        offset_s = self.random.choice((-20 * YEAR_S, -70 * YEAR_S, 30 * YEAR_S, self.random.uniform(-60, 60)))
        self.sim.set_clock(self.host(), offset_s=offset_s, rate=self.random.choice((0, 1, 1, 1.3)))

    def restore(self) -> None:
        name = self.host()
        self._later(partial(self.sim.restore, name, self.sim.backup(name)))

    def clone(self) -> None:
        name = self.device()
        self.sim.clone(name, f"{name}-clone")

    def empty_aggregator(self) -> None:
        self.sim.empty_aggregator()

    def go_rogue(self) -> None:
        self.sim.go_rogue(self.device())

    def revoke(self) -> None:
        name = self.device()
        self.sim.revoke(name)
        if self.random.random() < 0.6:
            self._later(partial(self.sim.readmit, name))
