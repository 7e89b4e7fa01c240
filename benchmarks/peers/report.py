"""The results as Markdown and as JSON."""

import json
import os
import platform
import sqlite3
import subprocess
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from bench import PEERS
from results import BYTES, OURS, SECONDS, Table
from store_automerge import PACKAGES as AUTOMERGE_PACKAGES

PACKAGES = "flowstate-sync loro pycrdt langgraph langgraph-checkpoint-sqlite nats-py cryptography msgpack zstandard"
METHOD = """\
A step appends one item to a list and changes three variables. Each contender runs in a fresh process, whose peak
memory includes Python, its imports and the data. They take turns, in a shuffled order. All use SQLite in WAL mode with
`synchronous=FULL`, unless a row says otherwise, and what each stored is read back and compared with what it was given.
Loro, pycrdt and Automerge hold the document in memory and commit each update as a row. Automerge runs in Node, whose
time and memory are the ones given. `SqliteSaver` runs under a looping graph
and is charged only for the time inside the saver when it writes. A history longer than the data repeats the data."""
_PREFIXES = {
    SECONDS: [(1, "s"), (1e-3, "ms"), (1e-6, "µs")],
    BYTES: [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")],
}
TIMES = "\N{MULTIPLICATION SIGN}"


def show(value: float, unit: str) -> str:
    choices = _PREFIXES.get(unit, [(1, TIMES)])
    size, name = next((choice for choice in choices if value >= 0.9995 * choice[0]), choices[-1])
    return f"{float(f'{value / size:.3g}'):,g}{' ' * (name != TIMES)}{name}"


def describe_machine(folder: Path) -> dict[str, str]:
    def field(path: str, name: str) -> str:
        lines = Path(path).read_text().splitlines()
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), platform.machine())

    versions = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
    for package in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError):
        package = AUTOMERGE_PACKAGES / "node_modules/@automerge/automerge/package.json"
        versions |= {"Automerge": json.loads(package.read_bytes())["version"], "Node": _output("node", "--version")}
    versions["nats-server"] = _output("nats-server", "--version").rpartition(" ")[2]
    memory = show(int(field("/proc/meminfo", "MemTotal").split()[0]) * 1024, BYTES)
    return {
        "Date": f"{datetime.now(UTC):%Y-%m-%d}",
        "Hardware": f"{field('/proc/cpuinfo', 'model name')}, {len(os.sched_getaffinity(0))} cores, {memory}",
        "System": f"Linux {platform.release()}, {_output('df', '--output=fstype', str(folder)).split()[-1]}",
        "Load average at the start": f"{os.getloadavg()[0]:.2f}",
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


def _grid(head: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))


def targets(tables: list[Table]) -> str:
    lines = [
        [
            one.measure,
            show(one.value, one.unit),
            f"{one.against}, {show(one.reference, one.unit)}",
            f"{one.ratio:.2f}{TIMES}",
            f"{one.most:g}{TIMES}",
            "yes" if one.met else "**no**",
        ]
        for table in tables
        for one in table.targets
    ]
    return _grid(["Measure", OURS, "Against", "Ratio", "At most", "Met"], lines)


def peer_wins(table: Table) -> list[list[str]]:
    """For each column in which a peer costs less than FlowState, the peer that costs least."""
    wins = []
    for column, ours in table.lines[OURS].items():
        peers = {name: line[column] for name, line in table.lines.items() if is_peer(name) and column in line}
        best, unit = min(peers, key=peers.get, default=None), table.units[column]
        if best and peers[best] < ours and unit in _PREFIXES:
            wins.append([table.title, column, show(ours, unit), f"{best}, {show(peers[best], unit)}"])
    return wins


def is_peer(name: str) -> bool:
    return name.startswith(tuple(PEERS))


def details(table: Table) -> str:
    lines = [
        [name, *(show(line[column], unit) if column in line else "" for column, unit in table.units.items())]
        for name, line in table.lines.items()
    ]
    notes = "\n".join(f"- {name}: {why}." for name, why in table.unreached.items())
    return "\n\n".join(filter(None, [f"### {table.title}", table.method, _grid(["", *table.units], lines), notes]))


def markdown(setting: dict[str, str], scales: dict[float, dict[str, list[Table]]]) -> str:
    parts = ["# FlowState beside its peers", "![The results](results.png)", METHOD]
    parts.append("\n".join(f"- {name}: {value}" for name, value in setting.items()))
    for scale, rows in scales.items():
        tables = [table for row in rows.values() for table in row]
        parts += [f"## Targets at scale {scale:g}", targets(tables)]
        if wins := [win for table in tables for win in peer_wins(table)]:
            parts += ["### Where a peer wins", _grid(["Measure", "Figure", OURS, "Best peer"], wins)]
        parts += map(details, tables)
    return "\n\n".join(parts) + "\n"


def as_json(setting: dict[str, str], scales: dict[float, dict[str, list[Table]]]) -> str:
    """Times are in seconds, and sizes in bytes."""
    tables = [
        {"scale": scale, "row": name, **asdict(table)}
        | {"targets": [asdict(one) | {"ratio": one.ratio, "met": one.met} for one in table.targets]}
        for scale, rows in scales.items()
        for name, row in rows.items()
        for table in row
    ]
    return json.dumps({"setting": setting, "tables": tables}) + "\n"
