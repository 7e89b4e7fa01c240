"""The settings of a run at one scale, and the histories that its rows share."""

import itertools
import os
import random
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import workers as processes
from results import OURS
from stores import Store, disk_bytes
from workers import Worker, load
from workloads import PATTERNS, Workload

FLOOR, LORO, PYCRDT, DELTA, SAVER = "floor", "Loro", "pycrdt", "SqliteSaver, DeltaChannel", "SqliteSaver"
AUTOMERGE = "Automerge"
STORES = {
    OURS: "store_flowstate:FlowState",
    FLOOR: "store_floor:Floor",
    LORO: "store_loro:Loro",
    PYCRDT: "store_pycrdt:Pycrdt",
    AUTOMERGE: "store_automerge:Automerge",
    DELTA: "store_langgraph:DeltaSaver",
    SAVER: "store_langgraph:Saver",
}
CRDTS = [LORO, PYCRDT]
"""Those that run inside Python."""
MERGERS = [*CRDTS, AUTOMERGE]
PEERS = [*MERGERS, DELTA, SAVER]
MAX_DISK_BYTES = 5e9
KEPT_VERSIONS = 64
BUILT_APART_STEPS = 2000
"""A shorter history is not worth a process of its own."""


class OutOfReach(Exception):
    pass


@dataclass(frozen=True)
class History:
    """A closed folder with one document."""

    folder: Path
    versions: dict[int, object]
    """Of the same random steps for every contender."""


class Allowance:
    """Stops a peer that is out of disk, or that at its pace so far would run out of time. Its pace only gets worse."""

    def __init__(self, name: str, folder: Path, steps: int, patience_s: float) -> None:
        self._limited, self._folder, self._steps, self._patience_s = name in PEERS, folder, steps, patience_s
        self._spent_s = self._done = 0

    @contextmanager
    def spend(self, steps: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._spent_s += time.perf_counter() - start
        self._done += steps
        if not self._limited or self._done >= self._steps:
            return
        needs_s, size = self._spent_s * self._steps / self._done, disk_bytes(self._folder)
        stopped = (
            f"stopped at {self._done:,} of {self._steps:,} steps, after {self._spent_s:.0f} s and {size / 1e6:,.0f} MB"
        )
        if size > MAX_DISK_BYTES:
            raise OutOfReach(f"{stopped}: over the {MAX_DISK_BYTES / 1e9:g} GB allowed")
        if needs_s > self._patience_s and self._spent_s > self._patience_s / 10:
            raise OutOfReach(f"{stopped}: at that pace it needs more than the {self._patience_s:g} s allowed")


class Bench:
    def __init__(
        self, root: Path, data: Path | None, scale: float, peers: list[str], repeats: int, patience_s: float
    ) -> None:
        self.scale, self.repeats, self.patience_s = scale, repeats, patience_s * max(scale, 1)
        self.workloads = {kind: Workload(kind, data) for kind in PATTERNS}
        self._root, self._peers, self._numbers = root, peers, itertools.count()
        self._histories: dict[tuple, History | OutOfReach] = {}
        self._random = random.Random(0)

    def size(self, at_scale_1: int) -> int:
        return max(round(at_scale_1 * self.scale), 2)

    def count(self, usual: int, least: int = 3) -> int:
        """A number of samples: fewer in a small run, but no more in a large one."""
        return max(round(usual * min(self.scale, 1)), least)

    def chosen(self, *names: str) -> list[str]:
        return [name for name in names if name not in PEERS or name in self._peers]

    def turns(self, contenders: Iterable) -> list:
        """In a new order each time, so that none always follows the one that leaves the disk busy."""
        return self._random.sample(order := list(contenders), len(order))

    def folder(self, copy_of: Path | None = None) -> Path:
        """It lasts until `tidy`."""
        folder = self._root / "row" / str(next(self._numbers))
        folder.parent.mkdir(exist_ok=True)
        return shutil.copytree(copy_of, folder) if copy_of else folder

    def tidy(self) -> None:
        shutil.rmtree(self._root / "row", ignore_errors=True)

    def worker(self, name: str, folder: Path | None = None, kind: str = "chat", durable: bool = True) -> Worker:
        return Worker(STORES[name], folder or self.folder(), self.workloads[kind], durable)

    def store(self, name: str, folder: Path, kind: str = "chat") -> Store:
        """In this process, for work that is not measured."""
        return load(STORES[name])(folder, self.workloads[kind], False)

    def history(self, name: str, steps: int, kind: str = "chat") -> History | OutOfReach:
        key = name, steps, kind
        if key not in self._histories:
            order = name, self._root / f"history-{next(self._numbers)}", self.workloads[kind], steps, self.patience_s
            if steps < BUILT_APART_STEPS:
                self._histories[key] = Builder(*order).build()
            else:
                with Worker("bench:Builder", *order) as builder:
                    self._histories[key] = builder.build()
        return self._histories[key]

    def histories(self, names: list[str], steps: int, unreached: dict, kind: str = "chat") -> dict[str, History]:
        """Those that can be built, two at a time. Why the others cannot goes into `unreached`."""
        with ThreadPoolExecutor(1 if steps < BUILT_APART_STEPS else 2) as pool:
            found = dict(zip(names, pool.map(lambda name: self.history(name, steps, kind), names), strict=True))
        unreached |= {name: str(one) for name, one in found.items() if isinstance(one, OutOfReach)}
        return {name: one for name, one in found.items() if isinstance(one, History)}


class Builder:
    def __init__(self, name: str, folder: Path, workload: Workload, steps: int, patience_s: float) -> None:
        self._store, self._steps = load(STORES[name])(folder, workload, False), range(steps)
        self._allowance = Allowance(name, folder, steps, patience_s)

    def build(self) -> History | OutOfReach:
        store, steps, versions = self._store, self._steps, {}
        marked = set(random.Random(0).sample(steps, min(len(steps), KEPT_VERSIONS)))
        store.start()
        try:
            for block in blocks(steps, 100):
                with self._allowance.spend(len(block)):
                    for n in block:
                        store.write(store.workload.item(n), store.workload.variables(n))
                        if n in marked:
                            versions[n] = store.version()
        except OutOfReach as error:
            store.close()
            shutil.rmtree(store.folder)
            return error
        store.rest()
        store.close()
        return History(store.folder, versions)


def blocks(steps: range, size: int) -> list[range]:
    return [steps[at : at + size] for at in range(0, len(steps), size)]


@contextmanager
def started(workers: Iterable[tuple[object, Worker]]) -> Iterator[dict]:
    """All have finished starting, and the disk has nothing left to write, before any is timed."""
    with ExitStack() as stack:
        found = {key: stack.enter_context(worker) for key, worker in workers}
        for worker in found.values():
            worker.ready()
        if not processes.is_trial:
            os.sync()
        yield found
