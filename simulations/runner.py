"""Running a scenario, for one seed or for many on all cores."""

from __future__ import annotations

import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .files import InvalidScenario, suggest
from .report.outcome import Report
from .scenarios.chaos import chaos
from .scenarios.dispatch import dispatch
from .scenarios.scenario import STORIES, Scenario, read_scenario
from .simulation import Simulation
from .violations import NO_ERROR, BrokenInvariant, Violation

_SEEDS_AT_ONCE = 1000


class Outcome(NamedTuple):
    """The part of a report that is added up over many seeds."""

    seed: int
    violations: list[Violation]
    writes: int
    faults: dict[str, int]


def built_in() -> list[str]:
    return sorted(["chaos", "dispatch", *(path.stem for path in STORIES.glob("*.toml"))])


def find_scenario(name: str | os.PathLike[str], seed: int) -> Scenario:
    if name == "chaos":
        return chaos(seed)
    if name == "dispatch":
        return dispatch()
    if name in built_in():
        return read_scenario(STORIES / f"{name}.toml")
    path = Path(name)
    if not path.suffix and not os.path.isfile(path):
        raise InvalidScenario(
            f"{str(name)!r} is neither a file nor a built-in scenario; {suggest(str(name), built_in())}"
        )
    return read_scenario(path)


def simulate(scenario: str | os.PathLike[str], seed: int = 1) -> Report:
    """Run a built-in scenario or a TOML file. A broken invariant is in the report, and does not raise."""
    found = find_scenario(scenario, seed)
    with found.start(seed) as sim:
        _run(sim, found)
        return sim.report(found.name, found.story)


def _outcome(scenario: str, seed: int) -> Outcome:
    found = find_scenario(scenario, seed)
    with found.start(seed) as sim:
        _run(sim, found)
        return Outcome(seed, sim.internal.ledger.violations, len(sim.internal.ledger.writes), dict(sim.faults))


def _run(sim: Simulation, scenario: Scenario) -> None:
    try:
        for step in scenario.steps:
            step(sim)
        sim.run(scenario.duration_s)
        with suppress(BrokenInvariant):
            sim.check()
    except Exception as error:  # the other seeds must go on, and this one must be named
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parent.parent)]
        frame = (own or frames)[-1]
        sim.internal.ledger.violate(
            NO_ERROR, f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
        )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_seeds(scenario: str, seeds: Sequence[int], jobs: int) -> Iterator[Outcome]:
    """The outcomes in the order of the seeds, whatever the number of processes."""
    run = partial(_outcome, scenario)
    if min(jobs, len(seeds)) <= 1:
        yield from map(run, seeds)
        return
    # Forking a process that has threads, such as a progress bar's, can deadlock. Ctrl-C is the parent's to handle.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(min(jobs, len(seeds)), context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        for start in range(0, len(seeds), _SEEDS_AT_ONCE):
            yield from pool.map(run, seeds[start : start + _SEEDS_AT_ONCE])
    finally:
        pool.shutdown(cancel_futures=True)
