"""Catching up through NATS, and the bytes that it takes."""

from collections import defaultdict
from statistics import median

import zstandard
from bench import FLOOR, LORO, MERGERS, Bench, History, started
from fleets import Fleet, running_fleet
from results import BYTES, OURS, RATIO, SECONDS, Table, Target
from stores import DOCUMENT
from workers import cpu_s, peak_bytes
from workloads import json_bytes

UP, BARE = f"{OURS}, sending", "bare loop"


def catch_up(bench: Bench) -> list[Table]:
    times, sizes = _catch_up(bench, "chat", bench.repeats)
    for name, way in ((OURS, "receiving"), (UP, "sending")):
        ours, bare = times.lines[name]["time"], times.lines[BARE]["time"]
        times.targets.append(
            Target(f"{times.title.replace(' chat', '')}, {way}", ours, "the bare loop", bare, SECONDS, 2)
        )
    ours, plain = (sizes.lines[name]["bytes"] for name in (OURS, "JSON"))
    sizes.targets.append(Target("Bytes on the wire in that catch-up", ours, "the deltas as JSON", plain, BYTES, 0.3))
    if LORO in times.lines:
        ours, theirs = (times.lines[name]["with the read"] for name in (OURS, LORO))
        times.targets.append(Target("That catch-up and its first read", ours, "Loro", theirs, SECONDS, 2))
    pose_times, poses = _catch_up(bench, "flight", 1)
    ours, plain = (poses.lines[name]["bytes"] for name in (OURS, "JSON"))
    poses.targets.append(Target("Poses on the wire", ours, "the deltas as JSON", plain, BYTES, 0.4))
    return [times, sizes, pose_times, poses]


def _catch_up(bench: Bench, kind: str, repeats: int) -> tuple[Table, Table]:
    steps = range(bench.size(10_000))
    times = Table(
        f"Catch-up of {len(steps):,} {kind} nodes",
        f"The median of {repeats}. FlowState: one `sync` of a new device, from connecting until all is verified and "
        "committed, and the same for the device that sent the nodes to the aggregator. The bare loop packs, "
        "compresses, unpacks, hashes each record and inserts, with a commit every 256 nodes. The peers export "
        "one update, import it and commit it as one row. Only FlowState uses a network or checks signatures.",
        dict.fromkeys(("time", "CPU", "aggregator's CPU", "import", "first read", "with the read"), SECONDS)
        | {"peak memory": BYTES, "aggregator's peak": BYTES},
        {},
    )
    histories = bench.histories(bench.chosen(OURS, *MERGERS), len(steps), times.unreached, kind)
    rounds = defaultdict(list)
    for repeat in range(repeats):
        for name in bench.turns([*histories, FLOOR]):
            if name == OURS:
                with running_fleet(bench.folder()) as fleet:
                    for line, figures in _through(fleet, bench, histories[OURS], steps, kind).items():
                        rounds[line].append(figures)
                    if repeat == 0:
                        counted = _count_bytes(fleet, bench, steps, kind)
                continue
            folder = bench.folder(histories[name].folder if name in histories else None)
            with started([(name, bench.worker(name, folder, kind))]) as workers:
                figures = workers[name].catch_up(steps) | {"peak memory": workers[name].peak_bytes()}
                rounds[BARE if name == FLOOR else name].append(figures)
                workers[name].check_stored({"received": steps})
    for name in filter(rounds.__contains__, (OURS, UP, BARE, *MERGERS)):
        for one in rounds[name]:
            one.update({"with the read": one["time"] + one["first read"]} if "first read" in one else {})
        times.lines[name] = {column: median(one[column] for one in rounds[name]) for column in rounds[name][0]}
        times.samples[name] = [one["time"] for one in rounds[name]]
    return times, _wire(bench, histories, steps, kind, counted)


def _through(fleet: Fleet, bench: Bench, history: History, steps: range, kind: str) -> dict[str, dict]:
    folders, found = {UP: bench.folder(history.folder), OURS: bench.folder()}, {}
    with started((name, bench.worker(OURS, folder, kind)) for name, folder in folders.items()) as devices:
        for name, moved in ((UP, (len(steps), 0)), (OURS, (0, len(steps)))):
            devices[name].join(fleet.token, "sender" if name == UP else "receiver")
            before = cpu_s(fleet.pid)
            found[name] = devices[name].catch_up(*moved) | {"aggregator's CPU": cpu_s(fleet.pid) - before}
            found[name]["aggregator's peak"] = peak_bytes(fleet.pid)
        found[OURS]["first read"] = devices[OURS].time_read(None, steps, False)
        for name, device in devices.items():
            found[name]["peak memory"] = device.peak_bytes()
        devices[OURS].check_stored({DOCUMENT: steps})
    return found


def _count_bytes(fleet: Fleet, bench: Bench, steps: range, kind: str) -> int:
    """Apart from the timed rounds, which the counting proxy would slow."""
    with bench.worker(OURS, kind=kind) as device:
        device.join(fleet.counted_token, "counted")
        before = fleet.counted_bytes
        device.catch_up(0, len(steps))
        return fleet.counted_bytes - before


def _wire(bench: Bench, histories: dict[str, History], steps: range, kind: str, counted: int) -> Table:
    sizes = {OURS: counted, "JSON": sum(json_bytes(bench.workloads[kind].step(n)) for n in steps)}
    for name in filter(histories.__contains__, MERGERS):
        update = bench.store(name, histories[name].folder, kind).export()
        sizes |= {name: len(update), f"{name} with zstd": len(zstandard.compress(update))}
    return Table(
        f"Bytes on the wire, {len(steps):,} {kind} nodes",
        "FlowState: all that the receiving device's connection carries, both ways, NATS's own framing included. "
        "The peers: their one update, as it is and as a user could compress it, whole. The JSON has no spaces.",
        {"bytes": BYTES, "of the JSON": RATIO},
        {name: {"bytes": size, "of the JSON": size / sizes["JSON"]} for name, size in sizes.items()},
    )
