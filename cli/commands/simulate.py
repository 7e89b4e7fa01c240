"""`flowstate simulate`: a fleet on a bad network, in virtual time."""

from __future__ import annotations

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..arguments import Args, Commands, count
from ..display.output import Styled, format_bytes, plural, say, say_json, say_table
from ..display.progress import Progress
from ..mistakes import Mistake

if TYPE_CHECKING:
    from ...simulations import Report

_FAILURES_SHOWN = 10


def register(commands: Commands) -> None:
    parser = commands.add(
        "simulate",
        _simulate,
        "run a fleet on a simulated network and check that nothing is lost",
        details="The exit status is 1 when an invariant is broken, and the command that replays it is printed.",
        example="flowstate simulate drones --report drones.html\nflowstate simulate chaos --seeds 100",
    )
    parser.add_argument(
        "scenario",
        metavar="SCENARIO",
        nargs="?",
        default="drones",
        help="drones (the default), warehouse, travel, chaos, or a TOML file",
    )
    parser.add_argument("--seed", metavar="N", type=int, default=1, help="the first seed (default: 1)")
    parser.add_argument("--seeds", metavar="N", type=count, default=1, help="how many seeds to run (default: 1)")
    parser.add_argument("--jobs", metavar="N", type=count, help="how many processes to use (default: all cores)")
    parser.add_argument("--report", metavar="FILE", type=Path, help="write a .html or .json report")


def _simulate(args: Args) -> int:
    from ...simulations import simulate

    if args.report and args.report.suffix.lower() not in (".html", ".json"):
        raise Mistake(f"cannot tell the format of {args.report}", "end the name with .html or .json")
    if args.report and (args.report.is_dir() or not args.report.parent.is_dir()):
        raise Mistake(f"cannot write {args.report}", "name a file in a folder that exists")
    if args.seeds > 1:
        return _many(args)
    with Progress(f"simulating {args.scenario}"):
        report = simulate(args.scenario, args.seed)
    if args.report:
        _write(args.report, report.to_html() if _wants_page(args) else report.to_json())
    if args.json:
        say_json(json.loads(report.to_json()))
    else:
        _tell(report)
        _conclude(args, [{"seed": report.seed, "violations": report.violations}] * (not report.passed))
    return 0 if report.passed else 1


def _many(args: Args) -> int:
    from ...simulations import runner

    name = runner.find_scenario(args.scenario, args.seed).name
    faults: Counter[str] = Counter()
    failures: list[dict[str, Any]] = []
    writes = 0
    seeds = range(args.seed, args.seed + args.seeds)
    with Progress(f"simulating {name}", total=args.seeds) as progress:
        for done, outcome in enumerate(runner.run_seeds(args.scenario, seeds, args.jobs or runner.cores()), 1):
            faults.update(outcome.faults)
            writes += outcome.writes
            if outcome.violations:
                failures.append({"seed": outcome.seed, "violations": [one._asdict() for one in outcome.violations]})
            progress.update(done)
    summary = {
        "scenario": name,
        "first_seed": args.seed,
        "seeds": args.seeds,
        "passed": not failures,
        "writes": writes,
        "faults": dict(sorted(faults.items())),
        "failures": failures,
    }
    if args.report and _wants_page(args):
        _write(args.report, runner.simulate(args.scenario, failures[0]["seed"] if failures else args.seed).to_html())
    elif args.report:
        _write(args.report, json.dumps(summary, indent=1) + "\n")
    if args.json:
        say_json(summary)
    else:
        say(Styled(name, "bold"), f": {args.seeds - len(failures):,} of {args.seeds:,} seeds passed, {writes:,} writes")
        if faults:
            say_table([[fault, f"{n:>9,}"] for fault, n in sorted(faults.items())], indent="  ")
        _conclude(args, failures)
    return 1 if failures else 0


def _wants_page(args: Args) -> bool:
    return bool(args.report.suffix.lower() == ".html")


def _write(path: Path, text: str) -> None:
    path.write_bytes(text.encode())


def _tell(report: Report) -> None:
    import textwrap

    from ...simulations.report.units import show_time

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


def _conclude(args: Args, failures: list[dict[str, Any]]) -> None:
    for failure in failures[:_FAILURES_SHOWN]:
        for one in failure["violations"]:
            say(Styled("Broken: ", "red"), f"{one['invariant']}, at {one['time_s']:.1f} s: {one['detail']}")
        say(f"  replay: flowstate simulate {shlex.quote(args.scenario)} --seed {failure['seed']}")
    if failures[_FAILURES_SHOWN:]:
        say(f"And {plural(len(failures) - _FAILURES_SHOWN, 'more seed')}; --json lists them all.")
    if not failures:
        say(Styled("Every invariant held.", "green"))
    if args.report:
        say(f"The report is in {args.report}")
