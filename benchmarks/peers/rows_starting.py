"""What it costs to import and open."""

import re
import subprocess
import sys
from importlib import metadata
from statistics import median

from bench import LORO, PYCRDT, SAVER, Bench
from results import BYTES, OURS, SECONDS, Table, Target
from workers import BenchmarkError

REQUIRED, LOADED = "required dependencies", "those that opening loads"
# A package alone would load too little of itself.
MODULES = {
    "cryptography": "cryptography.hazmat.primitives.asymmetric.ed25519, cryptography.hazmat.primitives.ciphers.aead",
    "nats-py": "nats",
    "rpds-py": "rpds",
}
OPEN = "from flowstate.edge import Replica; replica = Replica(sys.argv[1])"
UPDATES = "flow.update({'text': 'a first text'}); flow.update({'text': 'and another'})"
CONNECT = (
    "import sqlite3; database = sqlite3.connect(sys.argv[1] + '/peer.db'); database.execute('PRAGMA user_version')"
)
PEER_CODE = {
    LORO: f"{CONNECT}; import loro; loro.LoroDoc()",
    PYCRDT: f"{CONNECT}; import pycrdt; pycrdt.Doc()",
    SAVER: f"{CONNECT}; from langgraph.checkpoint.sqlite import SqliteSaver; SqliteSaver(database).setup()",
}


def _run(code: str, folder) -> tuple[float, int, set[str]]:
    program = f"""import sys, time
start = time.perf_counter()
{code}
print(time.perf_counter() - start, open('/proc/self/status').read().split('VmHWM:')[1].split()[0], *sys.modules)"""
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True, cwd=folder)
    if done.returncode:
        raise BenchmarkError(f"{code} failed: {done.stderr}")
    seconds, kilobytes, *modules = done.stdout.split()
    return float(seconds), int(kilobytes) * 1024, set(modules)


def start_up(bench: Bench) -> list[Table]:
    (folder := bench.folder()).mkdir()
    *_, present = _run(OPEN, folder)
    packages = [re.match(r"[\w-]+", line)[0] for line in metadata.requires("flowstate-sync") if "extra ==" not in line]
    modules = {package: MODULES.get(package, package.replace("-", "_")) for package in packages}
    loaded = [package for package, module in modules.items() if module.partition(".")[0] in present]
    programs = {
        OURS: OPEN,
        f"{OURS}, and two updates": f"{OPEN}; flow = replica.flow(str(time.time())); {UPDATES}",
        REQUIRED: f"import sqlite3, {', '.join(modules.values())}",
        LOADED: f"import sqlite3, {', '.join(modules[package] for package in loaded)}",
    } | {name: PEER_CODE[name] for name in bench.chosen(*PEER_CODE)}
    rounds, runs = bench.count(3 * bench.repeats, 1), {name: [] for name in programs}
    for _ in range(rounds):
        for name in bench.turns(programs):
            runs[name].append(_run(programs[name], folder))
    table = Table(
        "Import and open",
        f"The median of {rounds} fresh processes, which open a folder that exists. A plain install requires "
        f"{', '.join(packages)}; of those, opening a replica loads {', '.join(loaded)}.",
        {"time": SECONDS, "peak memory": BYTES},
        {
            name: {"time": median(run[0] for run in own), "peak memory": median(run[1] for run in own)}
            for name, own in runs.items()
        },
        samples={name: [run[0] for run in own] for name, own in runs.items()},
    )
    for column, unit in table.units.items():
        ours, theirs = (table.lines[name][column] for name in (OURS, REQUIRED))
        table.targets.append(Target(f"Import and open, {column}", ours, f"the {REQUIRED}", theirs, unit, 1.5))
    return [table]
