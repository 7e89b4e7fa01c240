"""A storm of reconnects against two aggregators, PostgreSQL and a three-server NATS cluster, each of which fails.

    python benchmarks/load.py [--devices 1000] [--backlog 20] [--timeout 1800] [--json]

Everything runs on loopback, on Linux, with its files under TMPDIR, and is stopped at the end. The devices are real
replicas, each with its own folder and connection. Costs are CPU time, which other load on the machine changes far less
than it does the wall clock. The exit status is 1 if a node is lost or repeated, or an aggregator outgrows 500 MB.
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from flowstate.cloud import Aggregator
from flowstate.edge import Append, Increment, Replica
from flowstate.sync.nats import network as nats

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from postgres import PostgresServer
from process_fleet import Served, metrics
from servers import NatsCluster

MAX_MEMORY_MB = 500
DEVICES_PER_PROCESS = 250
DEVICES_PER_SITE = 10
LIVE_WRITES_PER_S = 10
LIVE_WRITERS_PER_PROCESS = 50
TOKEN = "only-for-this-benchmark"
WORDS = ["".join(random.Random(n).choices("etaoinshrdlu", k=2 + n % 8)) for n in range(2000)]


def share_one_loop():
    """Real devices have processors of their own. Here a thousand busy threads would leave the servers none."""
    loop = nats.new_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    nats.new_loop = lambda: loop
    nats.run_loop = lambda loop, main: asyncio.run_coroutine_threadsafe(main, loop).result()
    nats.POLL_S = 5.0  # it looks for other processes' writes, and there are none


class Devices:
    """Those of one process. Each has a flow of its own, and shares another with its site."""

    def __init__(self, root, numbers, timeout_s):
        share_one_loop()
        logging.getLogger("flowstate").addHandler(logging.NullHandler())
        self._timeout_s, self._random = timeout_s, random.Random(numbers[0])
        self._replicas = {n: Replica(root / f"device-{n}", durability="normal") for n in numbers}

    def _each(self, action):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(action, self._replicas, self._replicas.values()))

    def _step(self, flow):
        note = " ".join(self._random.choices(WORDS, k=30))
        return flow.update({"log": Append(note), "steps": Increment(1), "battery": self._random.random()})

    def enrol(self, token):
        return self._each(lambda n, replica: replica.join(token, name=f"device-{n}", timeout=self._timeout_s))

    def write_backlog(self, nodes):
        written = []
        for n, replica in self._replicas.items():
            own = replica.flow(f"device/{n}")
            written += [self._step(own) for _ in range(nodes - 1)]
            written.append(replica.flow(f"site/{n // DEVICES_PER_SITE}").update({"steps": Increment(1)}))
        return written

    def reconnect(self):
        for replica in self._replicas.values():
            replica.start_sync()
        return []

    def write_live(self, pause_s):
        written = []
        for n, replica in list(self._replicas.items())[:LIVE_WRITERS_PER_PROCESS]:
            written.append(self._step(replica.flow(f"device/{n}")))
            time.sleep(pause_s)
        return written

    def await_sites(self, sizes):
        """Until live sync has brought each device one write from everyone at its site. Returns the counters."""
        counters = []
        for n, replica in self._replicas.items():
            flow = replica.flow(f"site/{n // DEVICES_PER_SITE}")
            while (steps := flow.get()["steps"]) < sizes[n // DEVICES_PER_SITE]:
                time.sleep(0.2)
            counters.append(steps)
        return counters


def host(pipe, *arguments):
    devices = Devices(*arguments)
    while True:
        method, *values = pipe.recv()
        pipe.send(getattr(devices, method)(*values))


def cpu_s(pid, children=False):
    """With `children`, of the living ones too, and of those that it has waited for."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11 : 15 if children else 13]
        living = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() if children else []
    except (FileNotFoundError, ProcessLookupError):
        return 0.0
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_s, living))


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


class Run(ExitStack):
    def __init__(self, root, options):
        super().__init__()
        self.root, self.options = root, options
        self.deadline = time.monotonic() + options.timeout
        self.pipes, self.peaks_mb = [], {}
        self.readings = {}  # the last of each process, which stays when it is killed

    def open(self):
        os.environ["FLOWSTATE_INSPECTOR_TOKEN"] = TOKEN
        self.postgres = self.enter_context(PostgresServer(tempfile.gettempdir()))
        self.cluster = self.enter_context(NatsCluster(3))
        folder = self.root / "fleet"
        self.cloud = self.enter_context(Aggregator.create(folder, self.cluster.url, database=self.postgres.url))
        self.services = [self.enter_context(Served(folder, self.root / f"aggregator-{n}.log")) for n in range(2)]
        context = multiprocessing.get_context("spawn")
        for first in range(0, self.options.devices, DEVICES_PER_PROCESS):
            numbers = range(first, min(first + DEVICES_PER_PROCESS, self.options.devices))
            ours, theirs = context.Pipe()
            process = context.Process(target=host, args=[theirs, self.root, numbers, self.options.timeout], daemon=True)
            process.start()
            theirs.close()
            self.callback(process.join)
            self.callback(process.kill)
            self.pipes.append(ours)

    def wait(self, done, what):
        while not done():
            if time.monotonic() > self.deadline:
                logs = "".join(f"\n{service.log[-3000:]}" for service in self.services)
                raise SystemExit(f"gave up waiting for {what}; the aggregators' logs end:{logs}")
            time.sleep(min(0.05 + self.options.devices / 2000, 1))

    def tell(self, *call):
        for pipe in self.pipes:
            pipe.send(call)
        self.wait(lambda: all(pipe.poll() for pipe in self.pipes), call[0])
        return [item for pipe in self.pipes for item in pipe.recv()]

    def stored(self):
        return self.cloud.host.database.value("SELECT (SELECT count(*) FROM nodes) + (SELECT count(*) FROM packed)")

    def read(self):
        """Totals so far, over all processes."""
        for service in self.services:
            if service.process.poll() is None:
                pid, found = service.process.pid, metrics(service.address, TOKEN)
                outcomes = {
                    name.split('"')[1]: n for name, n in found.items() if name.startswith("flowstate_requests_t")
                }
                comparisons = found.get('flowstate_request_seconds_count{kind="compare"}', 0)
                self.readings[pid] = {"aggregator_s": cpu_s(pid), "comparisons": comparisons, **outcomes}
                self.peaks_mb[pid] = peak_mb(pid)
        self.readings[self.postgres.pid] = {"postgres_s": cpu_s(self.postgres.pid, children=True)}
        self.readings.update((one.pid, {"broker_s": cpu_s(one.pid)}) for one in self.cluster.servers if one.running)
        totals = Counter(wall_s=time.monotonic())
        for reading in self.readings.values():
            totals.update(reading)
        return totals

    def measure(self, action):
        before = self.read()
        action()
        used = {name: round(value - before[name], 2) for name, value in self.read().items()}
        say(f"{used}; peak MB {[round(peak) for peak in self.peaks_mb.values()]}")  # in case a later phase fails
        return used

    def kill_aggregator(self):
        self.services[0].kill()

    def kill_broker(self):
        """The one that the surviving aggregator is connected to."""
        port = int(re.findall(r"serving fleet \w+ at \S+:(\d+)", self.services[1].log)[-1])
        next(server for server in self.cluster.servers if server.port == port).kill()

    def crash_postgres(self):
        self.postgres.restart()
        self.cloud.close()
        self.cloud = self.enter_context(Aggregator(self.root / "fleet"))

    def storm(self, nodes, faults):
        self.tell("reconnect")
        for number, fault in enumerate([self.kill_aggregator, self.kill_broker, self.crash_postgres], 1):
            self.wait(lambda number=number: self.stored() >= nodes * number / 5, "the backlog")
            self.read()
            faults[fault.__name__] = round(self.stored() / nodes, 2)
            say(fault.__name__.replace("_", " "))
            fault()
        self.wait(lambda: self.stored() >= nodes, "the backlog")


def say(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def measure(run, options):
    say("enrolling")
    run.tell("enrol", run.cloud.invite(uses=options.devices))
    say("writing the backlog")
    written, faults = run.tell("write_backlog", options.backlog), {}
    say("the storm")
    storm = run.measure(lambda: run.storm(len(written), faults))
    storm["nodes"] = len(written)
    sites = Counter(n // DEVICES_PER_SITE for n in range(options.devices))
    site_counters = run.tell("await_sites", sites)
    say("idle")
    idle = run.measure(lambda: time.sleep(options.idle))
    say("live writes")

    def write_live():
        written.extend(run.tell("write_live", len(run.pipes) / LIVE_WRITES_PER_S))
        run.wait(lambda: run.stored() >= len(written), "the live writes")

    live = run.measure(write_live)
    live["nodes"] = len(written) - storm["nodes"]

    say("checking")
    fed, cursor = Counter(), None
    while page := run.cloud.changes(cursor, limit=1000):
        fed.update(change.node for change in page)
        cursor = page[-1].cursor
    size_sql = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
                  WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r'"""
    checks = {
        "every_fault_came_during_the_storm": max(faults.values()) < 1,
        "every_node_is_stored_once": run.stored() == run.cloud.verify() == len(set(written)) == len(written),
        "every_node_is_in_the_feed_once": fed == Counter(written),
        "every_counter_is_exact": all(
            run.cloud.flow(f"device/{n}").get()["steps"]
            == options.backlog - 1 + (n % DEVICES_PER_PROCESS < LIVE_WRITERS_PER_PROCESS)
            for n in range(options.devices)
        ),
        "every_device_has_its_sites_writes": site_counters
        == [sites[n // DEVICES_PER_SITE] for n in range(options.devices)],
        "aggregators_stay_under_500_mb": max(run.peaks_mb.values()) < MAX_MEMORY_MB,
        "no_traceback_or_password_is_logged": not any(
            word in service.log for service in run.services for word in ("Traceback", run.postgres.password)
        ),
    }
    return {
        "devices": options.devices,
        "faults_at": faults,
        "peak_mb": [round(peak) for peak in run.peaks_mb.values()],
        "bytes_per_node": round(int(run.cloud.host.database.value(size_sql)) / len(written)),
        "load_average": round(os.getloadavg()[1], 1),
        "phases": {"storm": storm, "idle": idle, "live": live},
        "checks": checks,
    }


def report(result):
    print(f"{result['devices']} devices; load average {result['load_average']}; faults at {result['faults_at']}")
    print(f"aggregators' peak memory: {result['peak_mb']} MB; {result['bytes_per_node']} bytes a node in PostgreSQL")
    for name, phase in result["phases"].items():
        counts = ", ".join(
            f"{phase[key]:,.0f} {key}" for key in ("nodes", "answered", "comparisons", "busy") if key in phase
        )
        print(f"{name}: {phase['wall_s']:.0f} s, {counts}")
        for part in ("aggregator", "postgres", "broker"):
            used_s = phase[f"{part}_s"]
            line = f"  {part:<10} {used_s:7.2f} CPU s  {used_s / max(phase['answered'], 1) * 1000:6.2f} ms a request"
            print(line + (f"  {used_s / phase['nodes'] * 1000:6.3f} ms a node" if "nodes" in phase else ""))
    for name, passed in result["checks"].items():
        print(f"{'ok    ' if passed else 'FAILED'} {name.replace('_', ' ')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--backlog", type=int, default=20, help="nodes on each device")
    parser.add_argument("--idle", type=float, default=20, help="seconds of heartbeats to measure")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds, for the whole run")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not (1 <= options.devices <= 10_000 and 2 <= options.backlog <= 10_000):
        parser.error("--devices is from 1, and --backlog from 2, to 10,000")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65_536),) * 2)
    with tempfile.TemporaryDirectory(prefix="flowstate-load-") as root, Run(Path(root), options) as run:
        run.open()
        result = measure(run, options)
    print(json.dumps(result)) if options.json else report(result)
    return int(not all(result["checks"].values()))


if __name__ == "__main__":
    sys.exit(main())
