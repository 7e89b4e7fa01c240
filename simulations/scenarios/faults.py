"""The [[fault]] tables of a scenario file: what each kind does when it begins and when it ends."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from ...edge.compacting import IDLE_S
from ...proto.errors import DiskFull
from ..files import InvalidScenario, suggest
from ..ledger.record import CLOUD
from ..scheduler import Crashed
from ..simulation import MAX_CLOCK_OFFSET_S, Simulation, cascade_times
from ..world.traces import read_trace
from ..world.wires import DIRECTIONS
from .tables import Chance, Number, Offset, Place, Seconds, Table, Texts, Whole, one_of

_Action = Callable[[str], object]


class Conditions(Table):
    """The [network] table, and the keys of a "shape" fault."""

    loss: Chance = 0
    duplication: Chance = 0
    reordering: Chance = 0
    corruption: Chance = 0
    delay_s: Seconds = Field(0, alias="delay", le=3600)
    bandwidth_kbps: Number = Field(math.inf, ge=0.001)

    def conditions(self) -> dict[str, float]:
        return self.model_dump(include=set(Conditions.model_fields), exclude_unset=True)


CONDITIONS = tuple(field.alias or name for name, field in Conditions.model_fields.items())


class Kind(NamedTuple):
    keys: tuple[str, ...]
    applies_to: str = "devices"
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


class Fault(Conditions):
    """The keys of all kinds. KINDS says which go with each."""

    kind: Annotated[str, one_of(KINDS)]
    devices: Texts = Field(["*"])
    at_s: Seconds = Field(0, alias="at")
    for_s: Seconds = Field(math.inf, alias="for")
    direction: Annotated[str, one_of(DIRECTIONS)] = "both"
    gap_s: Seconds = Field(10, alias="gap", ge=0.01)
    up_s: Seconds = Field(10, alias="up", ge=0.01)
    down_s: Seconds = Field(10, alias="down", ge=0.01)
    file: str = ""
    start_s: Seconds = Field(0, alias="start")
    boundary: Whole | None = None
    offset_s: Offset = Field(0, alias="offset", ge=-MAX_CLOCK_OFFSET_S, le=MAX_CLOCK_OFFSET_S)
    rate: Number = Field(1, ge=0, le=100)
    backup_s: Seconds = Field(0, alias="backup_at")
    copy_name: str = Field("", alias="as")
    max_bytes: Whole | None = Field(None, le=1 << 62)
    idle_s: Seconds = Field(IDLE_S, alias="idle")


def check_keys(place: Place, fault: Fault) -> None:
    keys, applies_to = KINDS[fault.kind]
    allowed = "kind", "at", *keys, *(() if applies_to == "the fleet" else ("devices",))
    given = fault.model_dump(by_alias=True, exclude_unset=True)
    for key in (key for key in given if key not in allowed):
        place.fail(key, f"is not a key of a {fault.kind!r} fault; {suggest(key, allowed)}")
    for key in {"file", "backup_at", "as"}.intersection(keys).difference(given):
        place.fail(None, f"needs the key {key!r}")
    if fault.kind == "shape" and not fault.conditions():
        place.fail(None, f"needs one or more of {', '.join(CONDITIONS)}")


def plan_fault(place: Place, fault: Fault, names: list[str]) -> Callable[[Simulation], None]:
    """The result begins the fault and plans its end."""
    if fault.kind == "clone" and len(names) != 1:
        place.fail("devices", "must name the one device to copy")
    try:
        trace = read_trace(place.path.parent / fault.file.replace("\\", "/")) if fault.kind == "trace" else None
    except InvalidScenario as error:
        place.fail("file", str(error))
    at_s, for_s = fault.at_s, fault.for_s

    def begin(sim: Simulation) -> None:
        def each(action: Callable[..., object], *arguments: Any, **options: Any) -> None:
            for name in names:
                action(name, *arguments, **options)

        def hold(part: str, apply: _Action, repair: _Action) -> None:
            each(partial(_hold, sim, part, apply, repair), sim.now + for_s)

        match fault.kind:
            case "partition" if len(names) > 1:
                hold("link", partial(sim.internal.broker.move, site=sim.internal.broker.new_site()), sim.heal)
            case "cut" | "partition":
                hold("link", partial(sim.cut, direction=fault.direction), sim.heal)
            case "cascade":
                for name, from_s, until_s in cascade_times(sim, names, fault.gap_s, for_s):
                    sim.at(from_s, partial(_hold, sim, "link", sim.cut, sim.heal, name, until_s))
            case "flap":
                hold("link", partial(sim.flap, up_s=fault.up_s, down_s=fault.down_s), sim.heal)
            case "shape":
                usual = vars(sim.internal.conditions)
                hold("conditions", partial(sim.shape, **fault.conditions()), partial(sim.shape, **usual))
            case "trace":
                hold(
                    "trace",
                    lambda name: sim.replay(name, trace, start_s=fault.start_s + sim.now - at_s),
                    lambda name: sim.replay(name, None),
                )
            case "crash":
                each(sim.crash, down_s=for_s if fault.has("for_s") else 5, boundary=fault.boundary)
            case "full-disk":
                hold("disk", sim.fill_disk, sim.free_disk)
            case "clock":
                hold("clock", partial(sim.set_clock, offset_s=fault.offset_s, rate=fault.rate), sim.set_clock)
            case "restore":
                each(lambda name: sim.at(at_s, partial(sim.restore, name, sim.backup(name))))
            case "clone":
                each(sim.clone, fault.copy_name)
            case "rogue":
                hold("key", sim.go_rogue, partial(sim.go_rogue, rogue=False))
            case "compact":
                each(partial(_compact, sim), fault.max_bytes, fault.idle_s)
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
    with suppress(DiskFull, Crashed):  # one device's failure must not stop the others
        if sim.is_up(name):
            sim[name].compact(max_bytes, idle_s=idle_s)


def _hold(sim: Simulation, part: str, apply: _Action, repair: _Action, name: str, until_s: float) -> None:
    """Faults can overlap on one part of a machine. When one ends, the others must go on."""
    faults = sim.internal.active_faults.setdefault((part, name), [])
    faults.append(fault := partial(apply, name))
    fault()

    def end() -> None:
        faults.remove(fault)
        repair(name)
        for other in faults:
            other()

    if until_s < math.inf:
        sim.at(until_s, end)
