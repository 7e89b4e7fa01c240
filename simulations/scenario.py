"""Scenarios: a fleet, what it does and what goes wrong, read from TOML."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from ..proto.errors import UsageError
from .files import InvalidScenario, suggest
from .fleet import MAX_DEVICES, check_device_names
from .ledger import CLOUD
from .simulation import MAX_CLOCK_OFFSET_S, Simulation
from .tables import Table
from .traces import read_trace
from .wires import DIRECTIONS
from .work import read_agent, read_work

STORIES = Path(__file__).parent / "stories"
Step = Callable[[Simulation], object]
_RATES = ("loss", "duplication", "reordering", "corruption")
_CONDITIONS = (*_RATES, "delay", "bandwidth_kbps")
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


@dataclass(frozen=True)
class Scenario:
    name: str
    story: str
    devices: list[str]
    duration_s: float
    steps: list[Step]
    """Each is called at time 0, and schedules what it needs."""


def read_scenario(path: Path) -> Scenario:
    """Raises InvalidScenario, with the place and the cause, before anything runs."""
    top = Table.read(path)
    top.allow("name", "story", "devices", "duration", "network", "work", "agent", "fault")
    duration_s = top.seconds("duration", least=0.001)
    devices = [name for pattern in top.texts("devices") for name in _expand(top, pattern)]
    try:
        check_device_names(devices)
    except UsageError as error:
        top.fail("devices", str(error))
    if not devices:
        top.fail("devices", "must name at least one device")
    network = top.table("network")
    network.allow(*_CONDITIONS)
    conditions = _conditions(network)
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
        steps.append(read_work(table, _select(table, list(born_s)), duration_s))
    for table in top.tables("agent"):
        steps.append(read_agent(table, _select(table, devices)))
    for table in faults:
        steps.append(_read_fault(table, born_s, duration_s))
    return Scenario(top.text("name", path.stem), " ".join(top.text("story", "").split()), devices, duration_s, steps)


def _expand(top: Table, pattern: str) -> list[str]:
    """drone-{1..3} is three names."""
    match = _RANGE.search(pattern)
    if not match:
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= MAX_DEVICES:
        top.fail("devices", f"{pattern!r} must count upwards, through at most {MAX_DEVICES} devices")
    return [f"{pattern[: match.start()]}{n:0{len(match[1])}}{pattern[match.end() :]}" for n in numbers]


def _select(table: Table, devices: list[str], cloud: bool = False) -> list[str]:
    chosen: list[str] = []
    for pattern in table.texts("devices", ["*"]):
        if pattern == CLOUD and not cloud:
            table.fail("devices", "this applies to devices, and not to the aggregator")
        for word in _expand(table, pattern):
            found = [word] if word in (CLOUD, *devices) else [name for name in devices if fnmatchcase(name, word)]
            if not found:
                table.fail("devices", f"{word!r} matches no device that exists then; {suggest(word, devices)}")
            chosen += found
    if not chosen:
        table.fail("devices", "must name at least one device")
    return list(dict.fromkeys(chosen))


def _conditions(table: Table) -> dict[str, float]:
    conditions = {rate: table.number(rate, 0, 1) for rate in _RATES if rate in table.items}
    if "delay" in table.items:
        conditions["delay_s"] = table.seconds("delay", most=3600)
    if "bandwidth_kbps" in table.items:
        conditions["bandwidth_kbps"] = table.number("bandwidth_kbps", 0.001, math.inf)
    return conditions


# For each kind: its own keys, and whether it can strike the aggregator.
_FAULTS: dict[str, tuple[tuple[str, ...], bool]] = {
    "cut": (("for", "direction"), False),
    "cascade": (("for", "gap"), False),
    "flap": (("for", "up", "down"), False),
    "shape": (("for", *_CONDITIONS), False),
    "trace": (("for", "file", "start"), False),
    "crash": (("for", "boundary"), True),
    "full-disk": (("for",), True),
    "clock": (("for", "offset", "rate"), True),
    "restore": (("backup_at",), True),
    "clone": (("as",), False),
    "rogue": (("for",), False),
    "empty-aggregator": ((), False),
    "broker-down": (("for",), False),
}
_WITHOUT_DEVICES = ("empty-aggregator", "broker-down")


def _read_fault(table: Table, born_s: dict[str, float], duration_s: float) -> Step:
    kind = table.choice("kind", _FAULTS)
    keys, cloud = _FAULTS[kind]
    table.allow("kind", "at", *keys, *(() if kind in _WITHOUT_DEVICES else ("devices",)))
    at_s = table.seconds("at", 0)
    if at_s > duration_s:
        table.fail("at", f"is after the scenario's end at {duration_s:g} s")
    since_s = table.seconds("backup_at", most=at_s) if kind == "restore" else at_s
    names = _select(table, [name for name, time_s in born_s.items() if time_s == 0 or time_s < since_s], cloud)
    for_s = table.seconds("for", 5 if kind == "crash" else math.inf)
    if kind == "restore":
        return lambda sim: sim.at(since_s, partial(_restore_later, sim, names, at_s))
    if kind == "clone" and len(names) != 1:
        table.fail("devices", "must name the one device to copy")
    begin = _beginning(table, kind, names, for_s)

    def strike(sim: Simulation) -> None:
        end = begin(sim)
        if end and for_s < math.inf:
            sim.at(sim.now + for_s, end)

    return lambda sim: sim.at(at_s, partial(strike, sim))


def _restore_later(sim: Simulation, names: list[str], at_s: float) -> None:
    for name in names:
        sim.at(at_s, partial(sim.restore, name, sim.backup(name)))


def _beginning(
    table: Table, kind: str, names: list[str], for_s: float
) -> Callable[[Simulation], Callable[[], object] | None]:
    """Read a fault's own keys. The result begins the fault, and returns what ends it."""
    direction = table.choice("direction", DIRECTIONS, "both")
    gap_s, up_s, down_s = (table.seconds(key, 10, least=0.01) for key in ("gap", "up", "down"))
    boundary = table.whole("boundary", 0, 10**9) if "boundary" in table.items else None
    offset_s = table.seconds("offset", 0, -MAX_CLOCK_OFFSET_S, MAX_CLOCK_OFFSET_S)
    rate, start_s, conditions = table.number("rate", 0, 100, 1), table.seconds("start", 0), _conditions(table)
    if kind == "shape" and not conditions:
        table.fail(None, f"needs one or more of {', '.join(_CONDITIONS)}")
    trace = None
    if kind == "trace":
        file = table.path.parent / table.text("file").replace("\\", "/")
        try:
            trace = read_trace(file)
        except InvalidScenario as error:
            table.fail("file", str(error))

    def begin(sim: Simulation) -> Callable[[], object] | None:
        def each(action: Callable[..., object], *arguments: Any, **options: Any) -> None:
            for name in names:
                action(name, *arguments, **options)

        match kind:
            case "cut":
                each(sim.cut, direction=direction)
                return partial(sim.heal, *names)
            case "cascade":
                sim.cascade(*names, gap_s=gap_s, for_s=for_s)
            case "flap":
                each(sim.flap, up_s=up_s, down_s=down_s)
                return partial(sim.heal, *names)
            case "shape":
                before = {name: {key: getattr(sim.conditions(name), key) for key in conditions} for name in names}
                sim.shape(*names, **conditions)
                return partial(each, lambda name: sim.shape(name, **before[name]))
            case "trace":
                each(sim.replay, trace, start_s=start_s)
                return partial(each, sim.replay, None)
            case "crash":
                each(sim.crash, down_s=for_s, boundary=boundary)
            case "full-disk":
                each(sim.fill_disk)
                return partial(each, sim.free_disk)
            case "clock":
                each(sim.set_clock, offset_s=offset_s, rate=rate)
                return partial(each, sim.set_clock)
            case "clone":
                each(sim.clone, table.text("as"))
            case "rogue":
                each(sim.go_rogue)
                return partial(each, sim.go_rogue, False)
            case "empty-aggregator":
                sim.empty_aggregator()
            case "broker-down":
                sim.stop_broker()
                return sim.start_broker
        return None

    return begin
