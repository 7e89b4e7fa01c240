"""A robot that writes under a quota, and newcomers that want only its present state, beside Loro's snapshots.

    python benchmarks/peers/long_flow.py [DATA] [--updates 100000] [--quota 20000000]

DATA holds robot/*.tum.txt; without it the flight is generated. One run measures at a tenth of the updates and at all.
It needs Linux and nats-server. The exit status is 1 if anybody reads another state than the one that was written.
"""

import argparse
import os
import tempfile
import threading
import time
from array import array
from pathlib import Path
from statistics import median

from fleets import Fleet, running_fleet
from loro import ExportMode, LoroDoc
from results import percentile
from stores import disk_bytes, timed
from workloads import Workload

from flowstate.edge import Flow, Replica

FLOW = "flight"
BLOCK = 500
"""After so many updates the robot's disk is measured, and it waits if sync is more than two blocks behind."""
PACE_S = 0.002
NEWCOMERS = 5
TIMEOUT_S = 3600


def reading(flight: Workload, n: int) -> dict:
    return {"pose": flight.item(n)[1:], "battery": round(100 - n % 100_000 / 1000, 3)}


def expect(found: dict, flight: Workload, updates: int) -> None:
    if found != reading(flight, updates - 1):
        raise SystemExit(f"after {updates:,} updates the state was read as {found}")


def memory_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Robot:
    def __init__(self, flow: Flow, folder: Path, flight: Workload) -> None:
        self.flow, self.replica, self._folder, self._flight = flow, flow.replica, folder, flight
        self.updates = self.most_disk_bytes = 0

    def update(self) -> float:
        self.updates += 1
        return timed(self.flow.update, reading(self._flight, self.updates - 1))[0]

    def paced(self) -> float:
        time.sleep(PACE_S)
        return self.update()

    def fly(self, until: int) -> dict[str, float]:
        """As fast as the aggregator acknowledges. One block in ten is timed, and the others go through a queue."""
        costs = array("f")
        while self.updates < until:
            block = range(self.updates, min(self.updates + BLOCK, until))
            if not costs or self.updates // BLOCK % 10 == 0:
                costs.extend(self.update() for _ in block)
            else:
                with self.flow.queue() as queue:
                    for n in block:
                        queue.put(reading(self._flight, n))
                self.updates = block.stop
            self.most_disk_bytes = max(self.most_disk_bytes, disk_bytes(self._folder))
            while self.replica.status().unacknowledged.get(FLOW, 0) > 2 * BLOCK:
                time.sleep(0.01)
        self.replica.sync(TIMEOUT_S)
        return {
            "Robot: most disk so far, MB": self.most_disk_bytes / 1e6,
            "Robot: memory, MB": memory_bytes() / 1e6,
            "`update` at full speed, 99th percentile, ms": 1e3 * percentile(costs, 0.99),
        }

    def write_while_trimming(self) -> list[float]:
        trimming, costs = threading.Thread(target=self.replica.compact, args=[1]), []
        trimming.start()
        while trimming.is_alive() or not costs:
            costs.append(self.paced())
        return costs


def newcomers(fleet: Fleet, root: Path, flight: Workload, updates: int) -> dict[str, float]:
    times, sizes = [], []
    for n in range(NEWCOMERS):
        with Replica(root / (name := f"tablet-{updates}-{n}")) as tablet:
            tablet.join(fleet.counted_token, name, timeout=120)
            before, start = fleet.counted_bytes, time.perf_counter()
            flow = tablet.flow(FLOW, keep_s=0)
            tablet.sync(TIMEOUT_S)
            state = flow.get().to_dict()
            times.append(time.perf_counter() - start)
            sizes.append(fleet.counted_bytes - before)
        expect(state, flight, updates)
    return {
        "Newcomer: all traffic, kB": max(sizes) / 1e3,
        "Newcomer: connect, sync and read, the first, ms": 1e3 * times[0],
        "Newcomer: the same, median of the later ones, ms": 1e3 * median(times[1:]),
    }


def loro(flight: Workload, sizes: list[int]) -> dict[int, dict[str, float]]:
    def first_read(snapshot: bytes) -> dict:
        (doc := LoroDoc()).import_(snapshot)
        return doc.get_map(FLOW).get_value()

    doc, found = LoroDoc(), {size: {} for size in sizes}
    variables = doc.get_map(FLOW)
    for n in range(sizes[-1]):
        for key, value in reading(flight, n).items():
            variables.insert(key, value)
        doc.commit()
        if n + 1 in found:
            for kind, mode in (
                ("full", ExportMode.Snapshot()),
                ("shallow", ExportMode.ShallowSnapshot(doc.oplog_frontiers)),
            ):
                snapshot = doc.export(mode)
                runs = [timed(first_read, snapshot) for _ in range(NEWCOMERS)]
                expect(runs[0][1], flight, n + 1)
                found[n + 1][f"Loro's {kind} snapshot: size, kB"] = len(snapshot) / 1e3
                found[n + 1][f"Loro's {kind} snapshot: import and read, ms"] = 1e3 * median(s for s, _ in runs)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--updates", type=int, default=100_000)
    parser.add_argument("--quota", type=int, default=20_000_000, help="in bytes")
    options = parser.parse_args()
    flight, sizes = Workload("flight", options.data), [options.updates // 10, options.updates]
    with (
        tempfile.TemporaryDirectory() as folder,
        running_fleet((root := Path(folder)) / "fleet") as fleet,
        Replica(root / "robot", durability="normal", quota_bytes=options.quota) as replica,
    ):
        replica.join(fleet.token, "robot", timeout=120)
        robot = Robot(replica.flow(FLOW), root / "robot", flight)
        idle_s = median(robot.paced() for _ in range(min(BLOCK, sizes[0] // 2)))
        replica.start_sync()
        columns = {size: robot.fly(size) | newcomers(fleet, root, flight, size) for size in sizes}
        costs = robot.write_while_trimming()
        expect(robot.flow.get().to_dict(), flight, robot.updates)
    for size, figures in loro(flight, sizes).items():
        columns[size] |= figures
    print(f"{flight.describe()}\n\n| Updates | {sizes[0]:,} | {sizes[1]:,} |\n|---|---|---|")
    for measure in columns[sizes[0]]:
        print(f"| {measure} |", " | ".join(f"{columns[size][measure]:,.2f}" for size in sizes), "|")
    slow_s = percentile(costs, 0.99)
    print(
        f"\nWhile `compact` trims, the 99th percentile of {len(costs):,} updates is {1e3 * slow_s:.2f} ms: "
        f"{slow_s / idle_s:.1f} times the idle median of {1e3 * idle_s:.2f} ms."
    )


if __name__ == "__main__":
    main()
