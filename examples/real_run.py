"""Real agent runs and drone flights, written by separate processes through a broker that is killed midway.

    python examples/real_run.py DATA_FOLDER

DATA_FOLDER holds booking.jsonl (a run a line, with "id" and "messages") and robot/*.tum.txt (a pose a line:
time x y z qx qy qz qw). Each message and each pose is one update. Afterwards a new device joins, and must read all
of them back exactly. The exit status is 1 if anything differs.
"""

import argparse
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from flowstate.cloud import Aggregator
from flowstate.cloud.broker.process import LocalBroker, free_port
from flowstate.edge import Append, FlowStateError, Increment, Replica

AGENTS = 3
SHARED = "operations"
SHARED_RUNS = 4
"""One run in this many goes into the shared flow, where all devices append to one list."""
SHARED_POSES = 20
TIMEOUT_S = 600


def read_input(folder, max_runs, max_poses):
    runs = {}
    for number, line in enumerate((folder / "booking.jsonl").read_bytes().splitlines(), 1):
        if not line.strip() or len(runs) == max_runs:
            continue
        try:
            run = json.loads(line)
            if not isinstance(run["id"], str) or run["id"] in runs or not isinstance(run["messages"], list):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise ValueError(f'booking.jsonl, line {number}: not JSON with a new "id" and a "messages" list') from None
        runs[run["id"]] = run["messages"]
    flights = {}
    for path in sorted(folder.glob("robot/*.tum.txt")):
        try:
            poses = np.loadtxt(path, encoding="utf-8-sig", ndmin=2)
            if poses.shape[1] != 8:
                raise ValueError("a pose is 8 numbers: time x y z qx qy qz qw")
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        flights[path.name.removesuffix(".tum.txt")] = list(poses[:max_poses])
    if not any(runs.values()) or not flights:
        raise ValueError(f"{folder} needs at least one run in booking.jsonl and one robot/*.tum.txt")
    return runs, flights


def plan(runs, flights):
    """For each device, its updates in order, as (flow, source, item)."""
    work = {f"agent-{number + 1}": [] for number in range(AGENTS)}
    for index, (run, messages) in enumerate(runs.items()):
        flow = SHARED if index % SHARED_RUNS == 0 else f"booking/{run}"
        work[f"agent-{index % AGENTS + 1}"] += [(flow, run, message) for message in messages]
    for number, (flight, poses) in enumerate(flights.items(), 1):
        steps = work[f"drone-{number}"] = []
        for index, pose in enumerate(poses):
            steps.append((f"flight/{flight}", flight, pose))
            if index % SHARED_POSES == 0:
                steps.append((SHARED, flight, pose))
    return work


def device(folder, token, steps, joined, written, killed, restarted):
    with Replica(folder) as replica:
        replica.join(token, name=folder.name)
        joined.wait(TIMEOUT_S)  # joining needs the broker, so nobody writes towards the outage until all have joined
        replica.start_sync()
        flows = {SHARED: replica.flow(SHARED)}
        for index, (name, source, item) in enumerate(steps):
            # However fast this device is, it writes during the outage and after it.
            if index == len(steps) // 2:
                killed.wait(TIMEOUT_S)
            if index == len(steps) * 5 // 6:
                restarted.wait(TIMEOUT_S)
            if name not in flows:
                flows[name] = replica.flow(name)
            flows[name].get()  # builds on what the others have written meanwhile
            flows[name].update({"log": Append((source, item)), "count": Increment(1)})
            with written.get_lock():
                written.value += 1
        replica.sync(timeout=TIMEOUT_S)


def write_through_an_outage(root, token, work, broker):
    context = multiprocessing.get_context("spawn")
    joined, written = context.Barrier(len(work)), context.Value("i", 0)
    killed, restarted = context.Event(), context.Event()
    processes = [
        context.Process(
            target=device, args=(root / name, token, steps, joined, written, killed, restarted), name=name, daemon=True
        )
        for name, steps in work.items()
    ]

    def wait_for(done):
        while True:
            finished = done()
            if failed := [process.name for process in processes if process.exitcode]:
                sys.exit(f"FAILED: {failed[0]} ended with an error")
            if finished:
                return
            time.sleep(0.01)

    try:
        for process in processes:
            process.start()
        wait_for(lambda: written.value >= sum(len(steps) // 3 for steps in work.values()))
        os.kill(broker.pid, signal.SIGKILL)
        broker.stop()
        killed.set()
        say(f"killed nats-server after {written.value:,} updates")
        wait_for(lambda: written.value >= sum(len(steps) * 2 // 3 for steps in work.values()))
        broker.start()
        restarted.set()
        say(f"restarted it after {written.value:,}")
        wait_for(lambda: not any(process.is_alive() for process in processes))
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def exact(item):
    """Equal only for the same types, order of keys and bits."""
    return (item.dtype, item.shape, item.tobytes()) if isinstance(item, np.ndarray) else repr(item)


def differences(replica, work):
    expected = {}
    for steps in work.values():
        for flow, source, item in steps:
            expected.setdefault(flow, {}).setdefault(source, []).append(exact(item))
    for flow, sources in expected.items():
        state, found = replica.flow(flow).get(), {}
        for source, item in state.get("log", []):
            found.setdefault(source, []).append(exact(item))
        if found != sources or state.get("count") != sum(map(len, sources.values())) or state.conflicts:
            yield f"{flow} is not what was written"


def state_ids(holder, flows):
    return {flow: holder.flow(flow).get().id for flow in flows}


def say(text):
    print(text, flush=True)


def run(root, work):
    url = f"nats://127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        broker = stack.enter_context(LocalBroker(url))
        aggregator = stack.enter_context(Aggregator.create(root / "cloud", nats=url))
        token = aggregator.invite(uses=len(work) + 1)
        log = stack.enter_context((root / "cloud.log").open("w"))
        command = [sys.executable, "-m", "flowstate.cli", "cloud", "serve", "cloud"]
        service = stack.enter_context(subprocess.Popen(command, cwd=root, stderr=log))
        stack.callback(service.terminate)

        started = time.monotonic()
        write_through_an_outage(root, token, work, broker)
        say(f"all written and acknowledged in {time.monotonic() - started:.1f} s")

        late = stack.enter_context(Replica(root / "late"))
        late.join(token, name="late")
        late.follow("*")
        started = time.monotonic()
        report = late.sync(timeout=TIMEOUT_S)
        elapsed_s, flows = time.monotonic() - started, late.flows()
        say(
            f"a new device received {report.received:,} nodes of {len(flows)} flows, "
            f"{report.bytes_received / 1e6:.1f} MB, in {elapsed_s:.1f} s"
        )
        problems = list(differences(late, work))
        if state_ids(aggregator, flows) != state_ids(late, flows):
            problems.append("the aggregator and the new device hold different states")
        verified = late.verify() + aggregator.verify()
        for name in work:
            with Replica(root / name) as replica:
                replica.sync(timeout=TIMEOUT_S)
                verified += replica.verify()
                if state_ids(replica, replica.flows()) != state_ids(late, replica.flows()):
                    problems.append(f"{name} and the new device hold different states")
        say(f"{len(work) + 2} replicas verified {verified:,} nodes")
        return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("--runs", type=int, metavar="N", help="only the first N runs")
    parser.add_argument("--poses", type=int, metavar="N", help="only the first N poses of each flight")
    arguments = parser.parse_args()
    try:
        runs, flights = read_input(arguments.data, arguments.runs, arguments.poses)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    work = plan(runs, flights)
    messages, poses = sum(map(len, runs.values())), sum(map(len, flights.values()))
    shared = sum(flow == SHARED for steps in work.values() for flow, _, _ in steps)
    say(f"{len(work)} devices write {len(runs)} runs and {len(flights)} flights; {shared:,} updates share one flow")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    try:
        with tempfile.TemporaryDirectory(prefix="flowstate-") as root:
            problems = run(Path(root), work)
    except FlowStateError as error:
        problems = [str(error)]
    if problems:
        sys.exit("\n".join(f"FAILED: {problem}" for problem in problems))
    say(f"OK: {messages:,} messages and {poses:,} poses were read back exactly")


if __name__ == "__main__":
    main()
