"""Scenarios: a fleet, what it does and what goes wrong, read from TOML."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from ...proto.errors import UsageError
from ..files import InvalidScenario, suggest
from ..fleet import MAX_DEVICES, check_device_names
from ..ledger.record import CLOUD
from ..simulation import Simulation
from .faults import CONDITIONS, KINDS, read_conditions, read_fault
from .tables import Table
from .work import read_agent, read_work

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

    def start(self, seed: int) -> Simulation:
        return Simulation(self.devices, seed, encrypted=self.encrypted, may_erase=self.may_erase)


def read_scenario(path: Path) -> Scenario:
    """Raises InvalidScenario, with the place and the cause, before anything runs."""
    top = Table.read(path)
    top.allow("name", "story", "devices", "encrypted", "may_erase", "duration", "network", "work", "agent", "fault")
    duration_s = top.seconds("duration", least=0.001)
    devices = [name for pattern in top.texts("devices") for name in _expand(top, pattern)]
    try:
        check_device_names(devices)
    except UsageError as error:
        top.fail("devices", str(error))
    if not devices:
        top.fail("devices", "must name at least one device")
    network = top.table("network")
    network.allow(*CONDITIONS)
    conditions = read_conditions(network)
    steps: list[Step] = [lambda sim: sim.shape(**conditions)]
    faults = top.tables("fault")
    # A clone can be named by any table, though it exists only from its own time on.
    born_s = dict.fromkeys(devices, 0.0)
    for table in faults:
        if table.items.get("kind") == "clone":
            try:
                check_device_names([*born_s, table.text("as")])
            except InvalidScenario:
                raise
            except UsageError as error:
                table.fail("as", str(error))
            born_s[table.text("as")] = table.seconds("at", 0)
    for table in top.tables("work"):
        steps.append(read_work(table, _select(table, list(born_s), cloud=True), duration_s))
    for table in top.tables("agent"):
        steps.append(read_agent(table, _select(table, devices)))
    for table in faults:
        steps.append(_read_fault(table, born_s, duration_s))
    encrypted, may_erase = (
        _select(top, devices, True, key) if top.texts(key, []) else [] for key in ("encrypted", "may_erase")
    )
    story = " ".join(top.text("story", "").split())
    return Scenario(top.text("name", path.stem), story, devices, duration_s, steps, encrypted, may_erase)


def _expand(top: Table, pattern: str) -> list[str]:
    """drone-{1..3} is three names."""
    match = _RANGE.search(pattern)
    if not match:
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= MAX_DEVICES:
        top.fail("devices", f"{pattern!r} must count upwards, through at most {MAX_DEVICES} devices")
    return [f"{pattern[: match.start()]}{n:0{len(match[1])}}{pattern[match.end() :]}" for n in numbers]


def _select(table: Table, devices: list[str], cloud: bool = False, key: str = "devices") -> list[str]:
    chosen: list[str] = []
    for pattern in table.texts(key, ["*"]):
        if pattern == CLOUD and not cloud:
            table.fail(key, "this applies to devices, and not to the aggregator")
        for word in _expand(table, pattern):
            found = [word] if word in (CLOUD, *devices) else [name for name in devices if fnmatchcase(name, word)]
            if not found:
                table.fail(key, f"{word!r} matches no device that exists then; {suggest(word, devices)}")
            chosen += found
    if not chosen:
        table.fail(key, "must name at least one device")
    return list(dict.fromkeys(chosen))


def _read_fault(table: Table, born_s: dict[str, float], duration_s: float) -> Step:
    kind = table.choice("kind", KINDS)
    keys, strikes = KINDS[kind]
    table.allow("kind", "at", *keys, *(() if strikes == "the fleet" else ("devices",)))
    at_s = table.seconds("at", 0)
    if at_s > duration_s:
        table.fail("at", f"is after the scenario's end at {duration_s:g} s")
    since_s = table.seconds("backup_at", most=at_s) if kind == "restore" else at_s
    born = [name for name, time_s in born_s.items() if time_s == 0 or time_s < since_s]
    begin = read_fault(table, kind, _select(table, born, strikes == "machines"), at_s)
    return lambda sim: sim.at(since_s, partial(begin, sim))
