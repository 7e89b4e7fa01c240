"""Rounds whose cost must not grow with a flow's age, for FlowState alone."""

import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median

from bench import Bench
from results import OURS, SECONDS, Table, Target
from workers import BenchmarkError

from flowstate.edge import Append, Increment, Replica

FLOW = "ageing"


class Rounds:
    """One flow, to which each `play` adds a round."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.played = folder, 0
        self.open()

    def open(self) -> None:
        self.replica = Replica(self.folder, durability="normal")
        self.flow = self.replica.flow(FLOW)

    def expect(self, found: object, wanted: object) -> None:
        if found != wanted:
            raise BenchmarkError(f"round {self.played} read back {found!r} and not {wanted!r}")


class Fleet(Rounds):
    """A sensor writes on its own last node. A controller reads, and writes to the same key."""

    def __init__(self, change: Callable[[int], object], folder: Path) -> None:
        super().__init__(folder)
        self._change, self._sensed = change, "root"

    def play(self) -> None:
        self.played += 1
        self._sensed = self.flow.update(self._sensed, {"shared": self._change(self.played), "sensed": self.played})
        self.expect(self.flow.get()["sensed"], self.played)
        self.flow.update({"shared": self._change(self.played), "commanded": self.played})


class Search(Rounds):
    """An update, a rewind and a read."""

    def __init__(self, at_random: bool, folder: Path) -> None:
        super().__init__(folder)
        self._random = random.Random(0) if at_random else None
        self._states = [self.flow.update({"depth": 0})]
        self._depths = {self.flow.base: 0}

    def play(self) -> None:
        self.played += 1
        before, depths = self.flow.base, self._depths
        self._states.append(self.flow.update({"depth": Increment(1), "moves": Append(self.played % 7)}))
        depths[self._states[-1]] = depths[before] + 1
        target = self._random.choice(self._states) if self._random else before
        depths[self.flow.rewind(target)] = depths[target]
        self.expect(self.flow.get()["depth"], depths[target])


SHAPES = {
    "sensor and controller, values": partial(Fleet, int),
    "sensor and controller, `Increment`": partial(Fleet, lambda _: Increment(1)),
    "sensor and controller, `Append`": partial(Fleet, Append),
    "rewind to a random state": partial(Search, True),
    "undoing one step": partial(Search, False),
}


def cpu_seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def round_after_restart(rounds: Fleet | Search) -> float:
    for _ in range(7):  # so that the restarts fall at all distances from a saved state
        rounds.play()
    rounds.replica.close()
    rounds.open()
    return cpu_seconds(rounds.play)


def ageing(bench: Bench) -> list[Table]:
    young, samples = bench.size(500), bench.count(100)
    ages, figures, targets = {"long": 10 * young, "short": young}, {}, []
    for shape, make in SHAPES.items():
        flows = {age: make(bench.folder()) for age in ages}
        for age, rounds in flows.items():
            while rounds.played < ages[age]:
                rounds.play()
        for name, measure, count in (
            (shape, lambda rounds: cpu_seconds(rounds.play), samples),
            (f"{shape}, after a restart", round_after_restart, max(samples // 4, 1)),
        ):
            costs = {age: [] for age in ages}
            for _ in range(count):
                for age in bench.turns(ages):
                    costs[age].append(measure(flows[age]))
            old, new = (figures.setdefault(f"{name}, {age}", mean(costs[age])) for age in ages)
            targets.append(Target(f"Round {10 * young:,}: {name}", old, f"round {young:,}", new, SECONDS, 1.5))
        for rounds in flows.values():
            rounds.replica.close()
    return [
        Table(
            f"A round after {10 * young:,} rounds, and after {young:,}",
            f"Mean CPU time over {samples} rounds, and over the first round after each of a quarter as many restarts. "
            "The old flow and the young one take turns. Nothing is flushed.",
            dict.fromkeys(figures, SECONDS),
            {OURS: figures},
            targets,
        )
    ]


def siblings(bench: Bench) -> list[Table]:
    sizes, folders = {"many": 3 * bench.size(5000), "few": bench.size(5000)}, {}
    for name, size in sizes.items():
        with Replica(folders.setdefault(name, bench.folder()), durability="normal") as replica:
            flow = replica.flow(FLOW)
            with flow.transaction():
                for n in range(size):
                    flow.update("root", {"key": n, "log": Append(n)}, checkpoint=False)
    costs = {name: [] for name in sizes}
    for _ in range(bench.repeats):
        for name in bench.turns(sizes):
            with Replica(bench.folder(folders[name]), durability="normal") as replica:
                costs[name].append(cpu_seconds(lambda: replica.flow(FLOW).get()) / sizes[name])
                if len(replica.flow(FLOW).get()["log"]) != sizes[name]:
                    raise BenchmarkError(f"the merge of {sizes[name]} siblings lost items")
    many, few = (median(costs[name]) for name in sizes)
    return [
        Table(
            f"The first read of {sizes['many']:,} siblings, and of {sizes['few']:,}",
            f"CPU time for each sibling, the median of {bench.repeats}. All assign one key and append to one list.",
            dict.fromkeys(sizes, SECONDS),
            {OURS: {"many": many, "few": few}},
            [
                Target(
                    f"First read, for each of {sizes['many']:,} siblings",
                    many,
                    f"of {sizes['few']:,}",
                    few,
                    SECONDS,
                    1.5,
                )
            ],
        )
    ]
