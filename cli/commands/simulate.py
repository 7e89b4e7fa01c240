"""`flowstate simulate`: a fleet on a bad network, in virtual time."""

from __future__ import annotations

import json
import shlex
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

import click

from ...simulations import Report, runner
from ...simulations.report.units import show_time
from ..arguments import (
    COUNT,
    FILE,
    FileName,
)
from ..command import command
from ..display.output import Styled, format_bytes, plural, say, say_json, say_table
from ..display.progress import Progress
from ..errors import CommandError

_FAILURES_SHOWN = 10


@command("flowstate simulate drones --report drones.html", "flowstate simulate chaos --seeds 100")
@click.argument(
    "scenario",
    type=FILE,
    default="drones",
    help="drones (the default), warehouse, dispatch, travel, chaos or a TOML file",
)
@click.option("--seed", metavar="N", default=1, help="the first seed")
@click.option("--seeds", metavar="N", type=COUNT, default=1, help="how many seeds to run")
@click.option("--jobs", metavar="N", type=COUNT, help="how many processes to use (default: all cores)")
@click.option("--report", "file", metavar="FILE", type=FileName(path_type=Path), help="write a .html or .json report")
def simulate(scenario: str, seed: int, seeds: int, jobs: int | None, file: Path | None, as_json: bool) -> int:
    """When an invariant is broken it exits with 1, and prints the command that replays the seed."""
    if file and file.suffix.lower() not in (".html", ".json"):
        raise CommandError(f"cannot tell the format of {file}", "end the name with .html or .json")
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise CommandError(f"cannot write {file}", "name a file in a folder that exists")
    if seeds > 1:
        return _run_seeds(scenario, range(seed, seed + seeds), jobs, file, as_json)
    with Progress(f"simulating {scenario}"):
        report = runner.simulate(scenario, seed)
    if file:
        file.write_bytes((report.to_html() if file.suffix.lower() == ".html" else report.to_json()).encode())
    if as_json:
        say_json(json.loads(report.to_json()))
    else:
        _say_report(report)
        _say_verdict(scenario, file, [{"seed": report.seed, "violations": report.violations}] * (not report.passed))
    return 0 if report.passed else 1


def _run_seeds(scenario: str, seeds: range, jobs: int | None, file: Path | None, as_json: bool) -> int:
    name = runner.find_scenario(scenario, seeds[0]).name
    faults: Counter[str] = Counter()
    failures: list[dict[str, Any]] = []
    writes = 0
    with Progress(f"simulating {name}", total=len(seeds)) as progress:
        for done, outcome in enumerate(runner.run_seeds(scenario, seeds, jobs or runner.cores()), 1):
            faults.update(outcome.faults)
            writes += outcome.writes
            if outcome.violations:
                failures.append({"seed": outcome.seed, "violations": [one._asdict() for one in outcome.violations]})
            progress.update(done)
    summary = {
        "scenario": name,
        "first_seed": seeds[0],
        "seeds": len(seeds),
        "passed": not failures,
        "writes": writes,
        "faults": dict(sorted(faults.items())),
        "failures": failures,
    }
    if file and file.suffix.lower() == ".html":
        file.write_bytes(runner.simulate(scenario, failures[0]["seed"] if failures else seeds[0]).to_html().encode())
    elif file:
        file.write_bytes(f"{json.dumps(summary, indent=1)}\n".encode())
    if as_json:
        say_json(summary)
    else:
        say(Styled(name, "bold"), f": {len(seeds) - len(failures):,} of {len(seeds):,} seeds passed, {writes:,} writes")
        if faults:
            say_table([[fault, f"{n:>9,}"] for fault, n in sorted(faults.items())], indent="  ")
        _say_verdict(scenario, file, failures)
    return 1 if failures else 0


def _say_report(report: Report) -> None:
    devices = [machine for machine in report.machines if machine["name"] != "cloud"]
    say(
        Styled(report.scenario, "bold"),
        f", seed {report.seed}: {plural(len(devices), 'device')}, ",
        show_time(report.end_s),
    )
    for line in textwrap.wrap(report.story, 100):
        say(Styled(line, "dim"))
    delays = {key: show_time(delay_s) for key, delay_s in report.upload_delay_s.items()}
    destroyed = f" ({report.writes_destroyed:,} destroyed with their only copy)" * bool(report.writes_destroyed)
    rows = [
        ["writes", f"{report.writes:,}{destroyed}"],
        ["wait to reach the aggregator", f"{delays['median']} median, {delays['longest']} longest"],
        ["time to converge", show_time(report.converged_after_s)],
        ["sent by devices", format_bytes(sum(device["bytes_sent"] for device in devices))],
        ["open conflicts", f"{len(report.conflicts):,}"],
        *(
            [f"  {one['flow']}: {one['path']}", " | ".join(f"{c['value']} by {c['author']}" for c in one["candidates"])]
            for one in report.conflicts[:5]
        ),
        ["last-write-wins would have lost", plural(len(report.lost_to_last_write_wins), "change")],
    ]
    say_table(rows, indent="  ")


def _say_verdict(scenario: str, file: Path | None, failures: list[dict[str, Any]]) -> None:
    for failure in failures[:_FAILURES_SHOWN]:
        for one in failure["violations"]:
            say(Styled("Broken: ", "red"), f"{one['invariant']}, at {one['time_s']:.1f} s: {one['detail']}")
        say(f"  replay: flowstate simulate {shlex.quote(scenario)} --seed {failure['seed']}")
    if failures[_FAILURES_SHOWN:]:
        say(f"And {plural(len(failures) - _FAILURES_SHOWN, 'more seed')}; --json lists them all.")
    if not failures:
        say(Styled("Every invariant held.", "green"))
    if file:
        say(f"The report is in {file}")
