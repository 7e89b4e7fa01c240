"""Scenarios: a fleet, what it does and what goes wrong, read from TOML."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field

from ...proto.errors import UsageError
from ...sync.environment import Tuning
from ..files import suggest
from ..ledger.record import CLOUD
from ..simulation import Simulation
from ..world.world import MAX_DEVICES, check_device_names
from .faults import KINDS, Conditions, Fault, check_keys, plan_fault
from .tables import Place, Seconds, Table, Texts, read_toml
from .work import Agent, Work, plan_agent, plan_work

STORIES = Path(__file__).parent / "stories"
Step = Callable[[Simulation], object]
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


@dataclass(frozen=True)
class Scenario:
    name: str
    story: str
    devices: list[str]
    duration_s: float
    steps: list[Step]
    """Each is called at time 0, and schedules what it needs."""
    encrypted: list[str]
    may_erase: list[str]
    tuning: Tuning | None = None

    def start(self, seed: int) -> Simulation:
        return Simulation(self.devices, seed, encrypted=self.encrypted, may_erase=self.may_erase, tuning=self.tuning)


class _File(Table):
    name: str = ""
    story: str = ""
    devices: Texts
    encrypted: Texts = Field([])
    may_erase: Texts = Field([])
    duration_s: Seconds = Field(alias="duration", ge=0.001)
    network: dict[str, Any] = Field({}, description="head the table [network]")
    work: list[dict[str, Any]] = Field([], description="head each table [[work]]")
    agent: list[dict[str, Any]] = Field([], description="head each table [[agent]]")
    fault: list[dict[str, Any]] = Field([], description="head each table [[fault]]")


def read_scenario(path: Path) -> Scenario:
    """Raises InvalidScenario, with the place and the cause, before anything runs."""
    top, items = read_toml(path)
    file = top.read(_File, items)
    devices = [name for pattern in file.devices for name in _expand(top, "devices", pattern)]
    _check_names(top, "devices", devices)
    conditions = replace(top, section="network").read(Conditions, file.network).conditions()
    steps: list[Step] = [lambda sim: sim.shape(**conditions)]
    faults = top.read_each("fault", Fault, file.fault)
    # A clone can be named by any table, though it exists only from its own time on.
    created_s = dict.fromkeys(devices, 0.0)
    for place, fault in faults:
        check_keys(place, fault)
        if fault.kind == "clone":
            _check_names(place, "as", [*created_s, fault.copy_name])
            created_s[fault.copy_name] = fault.at_s
    for place, work in top.read_each("work", Work, file.work):
        steps.append(plan_work(place, work, _select(place, work.devices, list(created_s), True), file.duration_s))
    for place, agent in top.read_each("agent", Agent, file.agent):
        steps.append(plan_agent(place, agent.run, _select(place, agent.devices, devices)))
    steps += [_fault_step(place, fault, created_s, file.duration_s) for place, fault in faults]
    encrypted = file.encrypted and _select(top, file.encrypted, devices, True, "encrypted")
    may_erase = file.may_erase and _select(top, file.may_erase, devices, True, "may_erase")
    story = " ".join(file.story.split())
    return Scenario(file.name or path.stem, story, devices, file.duration_s, steps, encrypted, may_erase)


def _check_names(place: Place, key: str, names: list[str]) -> None:
    if not names:
        place.fail(key, "must name at least one device")
    try:
        check_device_names(names)
    except UsageError as error:
        place.fail(key, str(error))


def _expand(place: Place, key: str, pattern: str) -> list[str]:
    """drone-{1..3} is three names."""
    match = _RANGE.search(pattern)
    if not match:
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= MAX_DEVICES:
        place.fail(key, f"{pattern!r} must count upwards, through at most {MAX_DEVICES} devices")
    return [f"{pattern[: match.start()]}{n:0{len(match[1])}}{pattern[match.end() :]}" for n in numbers]


def _select(
    place: Place, patterns: list[str], devices: list[str], cloud: bool = False, key: str = "devices"
) -> list[str]:
    chosen: list[str] = []
    for pattern in patterns:
        if pattern == CLOUD and not cloud:
            place.fail(key, "this applies to devices, and not to the aggregator")
        for word in _expand(place, key, pattern):
            found = [word] if word in (CLOUD, *devices) else [name for name in devices if fnmatchcase(name, word)]
            if not found:
                place.fail(key, f"{word!r} matches no device that exists then; {suggest(word, devices)}")
            chosen += found
    if not chosen:
        place.fail(key, "must name at least one device")
    return list(dict.fromkeys(chosen))


def _fault_step(place: Place, fault: Fault, created_s: dict[str, float], duration_s: float) -> Step:
    if fault.at_s > duration_s:
        place.fail("at", f"is after the scenario's end at {duration_s:g} s")
    if fault.backup_s > fault.at_s:
        place.fail("backup_at", f"is after the restore at {fault.at_s:g} s")
    since_s = fault.backup_s if fault.kind == "restore" else fault.at_s
    existing = [name for name, time_s in created_s.items() if time_s == 0 or time_s < since_s]
    names = _select(place, fault.devices, existing, KINDS[fault.kind].applies_to == "machines")
    begin = plan_fault(place, fault, names)
    return lambda sim: sim.at(since_s, partial(begin, sim))
