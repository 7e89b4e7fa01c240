"""The [[fault]] tables of a scenario file: what each kind does when it begins and when it ends."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ...edge.compacting import IDLE_S
from ...proto.errors import DiskFull
from ..files import InvalidScenario
from ..ledger.record import CLOUD
from ..scheduler import Crashed
from ..simulation import MAX_CLOCK_OFFSET_S, Simulation
from ..world.traces import read_trace
from ..world.wires import DIRECTIONS
from .tables import Table

_RATES = ("loss", "duplication", "reordering", "corruption")
CONDITIONS = (*_RATES, "delay", "bandwidth_kbps")
_Action = Callable[[str], object]


class Kind(NamedTuple):
    keys: tuple[str, ...]
    strikes: str = "devices"
    """Or "machines", which include the aggregator, or "the fleet"."""


KINDS = {
    "cut": Kind(("for", "direction")),
    "partition": Kind(("for",)),
    "cascade": Kind(("for", "gap")),
    "flap": Kind(("for", "up", "down")),
    "shape": Kind(("for", *CONDITIONS)),
    "trace": Kind(("for", "file", "start")),
    "crash": Kind(("for", "boundary"), "machines"),
    "full-disk": Kind(("for",), "machines"),
    "clock": Kind(("for", "offset", "rate"), "machines"),
    "restore": Kind(("backup_at",), "machines"),
    "clone": Kind(("as",)),
    "rogue": Kind(("for",)),
    "compact": Kind(("max_bytes", "idle")),
    "revoke": Kind(()),
    "readmit": Kind(()),
    "empty-aggregator": Kind((), "the fleet"),
    "broker-down": Kind(("for",), "the fleet"),
}


def read_conditions(table: Table) -> dict[str, float]:
    conditions = {rate: table.number(rate, 0, 1) for rate in _RATES if rate in table.items}
    if "delay" in table.items:
        conditions["delay_s"] = table.seconds("delay", most=3600)
    if "bandwidth_kbps" in table.items:
        conditions["bandwidth_kbps"] = table.number("bandwidth_kbps", 0.001, math.inf)
    return conditions


def read_fault(table: Table, kind: str, names: list[str], at_s: float) -> Callable[[Simulation], None]:
    """Read a fault's own keys. The result begins the fault and plans its end."""
    for_s = table.seconds("for", 5 if kind == "crash" else math.inf)
    direction = table.choice("direction", DIRECTIONS, "both")
    gap_s, up_s, down_s = (table.seconds(key, 10, least=0.01) for key in ("gap", "up", "down"))
    boundary = table.whole("boundary", 0, 10**9) if "boundary" in table.items else None
    offset_s = table.seconds("offset", 0, -MAX_CLOCK_OFFSET_S, MAX_CLOCK_OFFSET_S)
    rate, start_s, conditions = table.number("rate", 0, 100, 1), table.seconds("start", 0), read_conditions(table)
    max_bytes = table.whole("max_bytes", 0, 1 << 62) if "max_bytes" in table.items else None
    idle_s = table.seconds("idle", IDLE_S)
    if kind == "shape" and not conditions:
        table.fail(None, f"needs one or more of {', '.join(CONDITIONS)}")
    if kind == "clone" and len(names) != 1:
        table.fail("devices", "must name the one device to copy")
    trace = None
    if kind == "trace":
        file = table.path.parent / table.text("file").replace("\\", "/")
        try:
            trace = read_trace(file)
        except InvalidScenario as error:
            table.fail("file", str(error))

    def begin(sim: Simulation) -> None:
        def each(action: Callable[..., object], *arguments: Any, **options: Any) -> None:
            for name in names:
                action(name, *arguments, **options)

        def hold(part: str, apply: _Action, repair: _Action) -> None:
            each(partial(_hold, sim, part, apply, repair), sim.now + for_s)

        match kind:
            case "partition" if len(names) > 1:
                hold("link", partial(sim._broker.move, site=sim._broker.new_site()), sim.heal)
            case "cut" | "partition":
                hold("link", partial(sim.cut, direction=direction), sim.heal)
            case "cascade":
                for name, from_s, until_s in sim._cascade(names, gap_s, for_s):
                    sim.at(from_s, partial(_hold, sim, "link", sim.cut, sim.heal, name, until_s))
            case "flap":
                hold("link", partial(sim.flap, up_s=up_s, down_s=down_s), sim.heal)
            case "shape":
                hold("conditions", partial(sim.shape, **conditions), partial(sim.shape, **vars(sim._conditions)))
            case "trace":
                hold(
                    "trace",
                    lambda name: sim.replay(name, trace, start_s=start_s + sim.now - at_s),
                    lambda name: sim.replay(name, None),
                )
            case "crash":
                each(sim.crash, down_s=for_s, boundary=boundary)
            case "full-disk":
                hold("disk", sim.fill_disk, sim.free_disk)
            case "clock":
                hold("clock", partial(sim.set_clock, offset_s=offset_s, rate=rate), sim.set_clock)
            case "restore":
                each(lambda name: sim.at(at_s, partial(sim.restore, name, sim.backup(name))))
            case "clone":
                each(sim.clone, table.text("as"))
            case "rogue":
                hold("key", sim.go_rogue, partial(sim.go_rogue, rogue=False))
            case "compact":
                each(partial(_compact, sim), max_bytes, idle_s)
            case "revoke":
                each(sim.revoke)
            case "readmit":
                each(sim.readmit)
            case "empty-aggregator":
                sim.empty_aggregator()
            case "broker-down":
                _hold(sim, "broker", lambda _: sim.stop_broker(), lambda _: sim.start_broker(), CLOUD, sim.now + for_s)

    return begin


def _compact(sim: Simulation, name: str, max_bytes: int | None, idle_s: float) -> None:
    with suppress(DiskFull, Crashed):  # one device's trouble must not keep the next from its turn
        if sim.is_up(name):
            sim[name].compact(max_bytes, idle_s=idle_s)


def _hold(sim: Simulation, part: str, apply: _Action, repair: _Action, name: str, until_s: float) -> None:
    """Faults can overlap on one part of a machine. When one ends, the others must go on."""
    faults = sim._lasting.setdefault((part, name), [])
    faults.append(fault := partial(apply, name))
    fault()

    def end() -> None:
        faults.remove(fault)
        repair(name)
        for other in faults:
            other()

    if until_s < math.inf:
        sim.at(until_s, end)
