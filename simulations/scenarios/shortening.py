"""The part of a storm in which devices trim and join from a base, and the aggregator applies retention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from random import Random

from ...proto.errors import DiskFull, Evicted, UsageError
from ..checks.one_value import check_states
from ..checks.settling import bring_in
from ..ledger.record import CLOUD
from ..simulation import Simulation


def plan_shortening(
    sim: Simulation, random: Random, flows: Sequence[str], write: Callable[[str], object], duration_s: float
) -> None:
    """`write` makes one random change on the named device."""
    devices, keep_s = sim.devices, random.choice((0, 0, 0, 4))

    def may_crash(name: str, boundaries: int) -> None:
        if random.random() < 0.3:
            sim.crash(name, down_s=random.uniform(0, 3), boundary=random.randrange(boundaries))

    def trim(name: str) -> None:
        for flow in flows:
            sim[name].flow(flow, keep_s=keep_s)
        may_crash(name, 6)
        sim[name].compact()

    def join(name: str) -> None:
        flow = random.choice(flows)
        if flow in sim[name].flows() and flow not in sim[name].status().unacknowledged:
            with suppress(UsageError):  # a tensor is still to be sent
                sim[name].drop(flow)
        sim[name].flow(flow, keep_s=keep_s)
        may_crash(name, 12)

    def retain(_: str) -> None:
        may_crash(CLOUD, 10)
        sim.cloud.retain("*", keep_s, wait_s=random.choice((0, 0, 10)), archive=sim.internal.archive)

    def merge_late_work(_: str) -> None:
        may_crash(CLOUD, 2)
        bring_in(sim.internal, {work.flow for work in sim.cloud.late_work()})

    def attempt(action: Callable[[str], object], name: str) -> None:
        with suppress(DiskFull, Evicted):
            if sim.is_up(name):
                action(name)

    def plan(action: Callable[[str], object], names: Sequence[str], times: int, from_s: float) -> None:
        for _ in range(times):
            sim.at(random.uniform(from_s, duration_s), partial(attempt, action, random.choice(names)))

    plan(write, devices, 16, 0)
    keepers = random.sample(devices, random.randint(1, len(devices)))
    plan(trim, keepers, random.choice((0, 3, 6)), 3)
    plan(join, keepers, random.choice((0, 1, 2)), 6)
    if random.random() < 0.45:
        plan(retain, [CLOUD], random.randint(1, 3), 6)
        plan(merge_late_work, [CLOUD], random.randrange(2), 15)
    if random.random() < 0.6:  # so that work comes from below the bases
        away, from_s = random.choice(devices), random.uniform(0, duration_s / 2)
        sim.at(from_s, partial(sim.cut, away))
        sim.at(from_s + random.uniform(8, 20), partial(sim.heal, away))
    sim.every(duration_s / 11, partial(check_states, sim.internal))
