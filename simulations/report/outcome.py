"""What happened in one run, as plain data. Nothing in it depends on the process, the folder or the real time."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from ...edge import DELETE, UNREADABLE
from ..violations import INVARIANTS
from ..world.hosts import Host
from ..world.world import World
from .facts import Facts
from .last_write_wins import lost_to_last_write_wins
from .page import render

MAX_VALUE_CHARS = 120


@dataclass(frozen=True)
class Report(Facts):
    """The fields are the keys of the JSON report. Times are seconds of virtual time, and values are shown as text."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def to_html(self) -> str:
        """One page that loads nothing and runs no script."""
        return render(self)


def build_report(world: World, scenario: str, story: str) -> Report:
    ledger = world.ledger
    conflicts, lost = [], []
    for name in sorted(world.aggregator.flows()) if world.host("cloud").up else ():
        flow = world.aggregator.flow(name)
        for path, candidates in sorted(flow.get().conflicts.items(), key=lambda item: _path(item[0])):
            sides = [{"value": _show(one.value), "author": one.author} for one in candidates]
            conflicts.append({"flow": name, "path": _path(path), "candidates": sides})
        lost += [
            {**vars(write), "path": _path(write.path), "value": _show(write.value)}
            for write in ([] if ledger.has_base("cloud", name) else lost_to_last_write_wins(flow))
        ]
    delays = ledger.upload_delays_s or [0.0]
    end_s = max(world.faults_ended_s, ledger.last_arrival_s) if world.faults_ended_s is not None else world.now
    return Report(
        scenario=scenario,
        story=story,
        seed=world.seed,
        checked=world.faults_ended_s is not None,
        passed=world.faults_ended_s is not None and not ledger.violations,
        invariants=[*INVARIANTS, *world.results],
        violations=[{**one._asdict(), "time_s": round(one.time_s, 3)} for one in ledger.violations],
        end_s=round(end_s, 3),
        writes=len(ledger.writes),
        writes_destroyed=len(ledger.destroyed_writes()),
        converged_after_s=round(ledger.converged_after_s, 3),
        upload_delay_s={"median": round(statistics.median(delays), 3), "longest": round(max(delays), 3)},
        faults=dict(sorted(world.faults.items())),
        machines=[_machine(world, host, end_s) for host in world.hosts.values()],
        conflicts=conflicts,
        lost_to_last_write_wins=lost,
        results=world.results,
    )


def _machine(world: World, host: Host, end_s: float) -> dict[str, Any]:
    ends = [time_s for time_s, _ in host.timeline[1:]] + [end_s]
    return {
        "name": host.name,
        "writes": sum(write.device == host.name for write in world.ledger.writes.values()),
        "bytes_sent": world.bytes_sent(host.name),
        "bytes_received": world.bytes_received(host.name),
        "timeline": [
            [round(start_s, 3), round(min(until_s, end_s), 3), state]
            for (start_s, state), until_s in zip(host.timeline, ends, strict=True)
            if start_s < min(until_s, end_s)
        ],
        "events": [[round(time_s, 3), text] for time_s, text in host.events],
        "backlog": [[round(time_s, 3), nodes] for time_s, nodes in world.ledger.backlog.get(host.name, ())],
    }


def _path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _show(value: Any) -> str:
    text = _stable_repr(value)
    return text if len(text) <= MAX_VALUE_CHARS else text[: MAX_VALUE_CHARS - 1] + "…"


def _stable_repr(value: Any) -> str:
    """Like repr, but a set's order does not depend on the process."""
    if value is DELETE:
        return "(deleted)"
    if value is UNREADABLE:
        return "(unreadable)"
    if isinstance(value, bytes) and len(value) > 32:
        return f"({len(value):,} bytes)"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_stable_repr(key)}: {_stable_repr(item)}" for key, item in value.items()) + "}"
    if isinstance(value, set) and value:
        return "{" + ", ".join(sorted(map(_stable_repr, value))) + "}"
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(_stable_repr, value)))
    return f"({value.bit_length():,}-bit integer)" if type(value) is int and abs(value) >> 400 else repr(value)
