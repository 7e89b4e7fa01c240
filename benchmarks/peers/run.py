"""FlowState beside LangGraph's SqliteSaver, Loro, pycrdt, Automerge and the floor, in one run at equal durability.

It needs Linux, nats-server, the extra `bench`, `make build/automerge`, and an otherwise idle machine. It writes
results.md, results.json and results.png. The exit status is 1 if a contender fails or reads back other values; a missed
target is only reported.
"""

import argparse
import compileall
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import plot
import report
import rows_ageing
import rows_fleet
import rows_link
import rows_live
import rows_reading
import rows_starting
import rows_syncing
import rows_writing
import workers
from bench import AUTOMERGE, DELTA, LORO, PYCRDT, SAVER, Bench
from workers import BenchmarkError

ROWS = {
    "update": rows_writing.update,
    "queue": rows_writing.queue,
    "growth": rows_writing.growth,
    "past": rows_reading.past,
    "catch-up": rows_syncing.catch_up,
    "disk": rows_writing.disk,
    "merge": rows_reading.merge,
    "lagging": rows_reading.lagging,
    "ageing": rows_ageing.ageing,
    "siblings": rows_ageing.siblings,
    "live": rows_live.live,
    "busy": rows_live.busy,
    "reconnect": rows_live.reconnect,
    "link-bulk": rows_link.bulk,
    "link-catch-up": rows_link.catch_up,
    "link-live": rows_link.live,
    "live-fleet": rows_fleet.live_fleet,
    "idle-fleet": rows_fleet.idle_fleet,
    "import": rows_starting.start_up,
}
TRIAL_SCALE = 0.005
PEERS = {"loro": LORO, "pycrdt": PYCRDT, "automerge": AUTOMERGE, "delta": DELTA, "saver": SAVER}


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).absolute()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="holds booking.jsonl, coding.jsonl and robot/*.tum.txt; what it lacks is generated")
    add("--out", type=Path, default=Path("build/bench"), help="for the results (default: %(default)s)")
    add(
        "--scale",
        type=positive,
        nargs="+",
        default=[1],
        help="multiplies every size, as in --scale 1 10; the first is plotted",
    )
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=f"some of: {' '.join(ROWS)}")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), metavar="PEER", help=f"some of: {' '.join(PEERS)}")
    add("--repeats", type=int, default=3, help="of what is timed as a whole (default: %(default)s)")
    add("--patience", type=positive, default=40, help="a peer's seconds for a history, times the scale (default: 40)")
    add("--folder", type=folder, help="on the disk to measure (default: --out)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return options


def measure(options: argparse.Namespace, scratch: Path) -> None:
    setting, scales = report.describe_machine(scratch), {}
    if workers.is_trial:
        setting["Trial"] = "at this scale processes are forked, so the figures say nothing"
    for scale in options.scale:
        with tempfile.TemporaryDirectory(dir=scratch, prefix="scratch-") as root:
            peers = [PEERS[name] for name in options.peers]
            bench = Bench(Path(root), options.data, scale, peers, options.repeats, options.patience)
            for kind, workload in bench.workloads.items():
                try:
                    setting[f"Data, {kind}"] = workload.describe()
                except (ValueError, LookupError, TypeError) as error:
                    raise BenchmarkError(f"cannot read the {kind} data in {options.data}: {error!r}") from error
            rows = scales[scale] = {}
            for name in options.rows:
                start = time.monotonic()
                rows[name] = ROWS[name](bench)
                bench.tidy()
                print(*map(report.details, rows[name]), sep="\n\n")
                print(f"\n({name} took {time.monotonic() - start:.0f} s)\n", flush=True)
                # After each row, so that a long run that is interrupted keeps what it has.
                (options.out / "results.md").write_text(report.markdown(setting, scales), encoding="utf-8")
                (options.out / "results.json").write_text(report.as_json(setting, scales), encoding="utf-8")
        tables = [table for row in rows.values() for table in row]
        print(report.targets(tables), end="\n\n")
        if len(scales) == 1:
            plot.draw(tables, setting["Hardware"], options.out / "results.png")
    print(f"The results are in {options.out}.")


def compile_sources() -> None:
    """As pip has for the peers. If Python is told to write no bytecode, each process would compile the checkout."""
    here = Path(__file__).absolute().parent
    for package in (here, *(path.parent for path in here.parents[1].glob("*/__init__.py"))):
        compileall.compile_dir(package, quiet=2)


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are stopped
    os.environ["PATH"] += ":/usr/sbin"  # where Debian puts nats-server
    workers.is_trial = max(options.scale) < TRIAL_SCALE
    compile_sources()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        measure(options, (options.folder or options.out).absolute())
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
