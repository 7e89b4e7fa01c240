"""The warehouse under partitions and crashes that are drawn from the seed, judged by what happens on its floor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from ...edge import Replica
from .. import warehouse
from ..ledger.record import CLOUD
from ..observing import observed
from ..simulation import Simulation
from .scenario import Scenario

ROBOTS = [f"robot-{n}" for n in range(1, 5)]
TASKS = 12
FAULTS_S = 90.0
DURATION_S = 300.0
_BUSY_S = 25.0
"""Faults start within the time that the work would take without them."""
ONCE, STOCK, FINISHED = "no task is done twice", "the stock never goes below zero", "every task gets done"


def dispatch() -> Scenario:
    story = (
        f"A dispatcher in the cloud posts {TASKS} tasks and shares a stock of {TASKS} among four robots, which claim "
        f"the tasks. For {FAULTS_S:g} s links are cut, the fleet is split, and robots and the aggregator crash."
    )
    return Scenario("dispatch", story, ROBOTS, DURATION_S, [lambda sim: _Floor(sim).schedule()], [], [])


class _Floor:
    """What really happens. A robot knows only what it has delivered itself."""

    def __init__(self, sim: Simulation) -> None:
        self._sim, self._ledger = sim, sim.internal.ledger
        self._delivered: set[tuple[int, str]] = set()
        self._lowest_stock, self._last_s = TASKS, 0.0

    def schedule(self) -> None:
        sim, random = self._sim, self._sim.random

        def run(replica: Replica) -> Iterator[float]:
            return warehouse.robot(replica, partial(self._deliver, replica.name or ""))

        sim.shape(delay_s=0.02, loss=random.choice((0, 0.02, 0.1)), duplication=0.02, reordering=0.05)
        sim.spawn(CLOUD, partial(warehouse.dispatcher, robots=ROBOTS, tasks=TASKS))
        for name in ROBOTS:
            sim.spawn(name, run)
        for _ in range(2):
            away, start_s = random.sample(ROBOTS, random.randint(1, 3)), random.uniform(0, _BUSY_S)
            sim.at(start_s, partial(sim.partition, away))
            sim.at(min(start_s + random.uniform(5, 60), FAULTS_S), partial(sim.heal, *away))
        for name in [CLOUD, *random.choices([CLOUD, *ROBOTS], k=3)]:
            crash = partial(sim.crash, name, down_s=random.uniform(0, 8), boundary=random.choice((None, *range(6))))
            sim.at(random.uniform(0, _BUSY_S), crash)
        sim.every(10, self._count_stock, until_s=FAULTS_S)
        sim.at(FAULTS_S, partial(sim.shape, loss=0))
        sim.at(DURATION_S, self._judge)

    def _deliver(self, name: str, task: int) -> Iterator[float]:
        if (task, name) not in self._delivered:
            yield self._sim.random.uniform(4, 12)
            if any(task == done for done, _ in self._delivered):
                self._ledger.violate(ONCE, f"{name} did task {task} again")
            self._delivered.add((task, name))
            self._last_s = self._sim.now
            self._note_stock("the shelf", TASKS - len(self._delivered))

    def _count_stock(self) -> None:
        for name, host in self._sim.internal.hosts.items():
            if host.up and host.store.find(warehouse.FLOW):
                with observed(host.store, warehouse.FLOW) as reader:
                    self._note_stock(name, reader.get().get("stock", TASKS))

    def _note_stock(self, where: str, stock: int) -> None:
        if stock < min(self._lowest_stock, 0):
            self._ledger.violate(STOCK, f"{where} has a stock of {stock}")
        self._lowest_stock = min(self._lowest_stock, stock)

    def _judge(self) -> None:
        self._count_stock()
        times = Counter(task for task, _ in self._delivered)
        if len(times) < TASKS:
            self._ledger.violate(FINISHED, f"nobody did the tasks {sorted(set(range(TASKS)) - set(times))}")
        if self._sim.is_up(CLOUD):
            state = self._sim.cloud.flow(warehouse.FLOW).get()
            if {task for task, stage in state["tasks"].items() if stage == "done"} != set(times):
                self._ledger.violate(FINISHED, "the flow does not list the tasks that were done")
            if state["stock"] != TASKS - times.total():
                self._ledger.violate(STOCK, f"the flow has {state['stock']}, and the shelf {TASKS - times.total()}")
        self._sim.internal.results = {
            ONCE: f"{sum(count > 1 for count in times.values())} done twice",
            STOCK: f"{self._lowest_stock} at the lowest",
            FINISHED: f"{len(times)} of {TASKS} in {self._last_s:.0f} s",
        }
