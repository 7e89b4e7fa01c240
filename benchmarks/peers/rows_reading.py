"""Reading the past, and merging."""

from collections import defaultdict
from statistics import mean, median

from bench import LORO, MERGERS, PEERS, Bench, started
from results import BYTES, OURS, SECONDS, Table, Target

READS = {"variables and last message": False, "whole state": True}
WARM_UP_READS = 4


def past(bench: Bench) -> list[Table]:
    size = max(bench.size(10_000), 4 * WARM_UP_READS)
    table = Table(
        f"Read a random past state of {size:,} steps",
        "The mean over the same random states, each read once, in a process that has the document open and has made "
        f"{WARM_UP_READS} such reads. Loro checks out and reads, and is not charged for coming back. pycrdt restores a "
        "snapshot, which it must have taken at the time: that was done for these states only, and is not charged.",
        dict.fromkeys(READS, SECONDS) | {"peak memory": BYTES},
        {},
    )
    histories = bench.histories(bench.chosen(OURS, *PEERS), size, table.unreached)
    costs = {name: defaultdict(list) for name in histories}
    with started((name, bench.worker(name, bench.folder(one.folder))) for name, one in histories.items()) as workers:
        for worker in workers.values():
            worker.start()
        for at, step in enumerate(bench.turns(histories[OURS].versions)):
            column = list(READS)[at % len(READS)]
            for name in bench.turns(workers):
                seconds = workers[name].time_read(histories[name].versions[step], range(step + 1), READS[column])
                if at >= WARM_UP_READS:
                    costs[name][column].append(seconds)
        for name, worker in workers.items():
            table.lines[name] = {column: mean(costs[name][column]) for column in READS} | {
                "peak memory": worker.peak_bytes()
            }
            table.samples |= {f"{name}, {column}": costs[name][column] for column in READS}
    for column in READS if LORO in table.lines else ():
        ours, theirs = (table.lines[name][column] for name in (OURS, LORO))
        table.targets.append(Target(f"`get` of a past state, {column}", ours, "Loro", theirs, SECONDS, 1))
    return [table]


def merge(bench: Bench) -> list[Table]:
    side, shared = bench.size(1000), {"long": bench.size(100_000), "short": bench.size(1000)}
    table = Table(
        f"Merge two branches of {side:,} on {shared['long']:,} shared steps, and on {shared['short']:,}",
        f"The median of {bench.repeats}, each in a fresh process that has read one side, until it has read the merged "
        "variables and last message. FlowState takes the other side from its disk, and the peers from memory. "
        "FlowState keeps both sides' variables, as conflicts. `SqliteSaver` cannot merge.",
        {f"{column}, {age}": unit for column, unit in (("merge", SECONDS), ("peak memory", BYTES)) for age in shared},
        {},
    )
    diverged, rounds = {}, defaultdict(lambda: defaultdict(list))
    for age, size in shared.items():
        for name in bench.histories(bench.chosen(OURS, *MERGERS), size, table.unreached):
            parts = range(size), range(size, size + side), range(size + side, size + 2 * side)
            folder = bench.folder(bench.history(name, size).folder)
            diverged[name, age] = folder, parts, bench.store(name, folder).diverge(*parts[1:])
    for _ in range(bench.repeats):
        copies = {key: bench.folder(folder) for key, (folder, _, _) in diverged.items()}
        with started((key, bench.worker(key[0], folder)) for key, folder in copies.items()) as workers:
            for name, age in bench.turns(workers):
                worker, (_, parts, needed) = workers[name, age], diverged[name, age]
                rounds[name][f"merge, {age}"].append(worker.time_merge(needed))
                rounds[name][f"peak memory, {age}"].append(worker.peak_bytes())
                worker.check_merged(*parts)
    for name, age in diverged:
        table.lines[name] = {column: median(figures) for column, figures in rounds[name].items()}
        table.samples[f"{name}, {age}"] = rounds[name][f"merge, {age}"]
    late, early = (table.lines[OURS][f"merge, {age}"] for age in shared)
    measure, against = f"Merge on {shared['long']:,} shared nodes", f"on {shared['short']:,}"
    table.targets.append(Target(measure, late, against, early, SECONDS, 1.25))
    if theirs := table.lines.get(LORO, {}).get("merge, short"):
        table.targets.append(Target(f"Merging two sides of {side:,}", early, "Loro", theirs, SECONDS, 2.5))
    return [table]


def lagging(bench: Bench) -> list[Table]:
    rounds = max(bench.size(1000), 20)
    with bench.worker(OURS, durable=False) as worker:
        costs, peak = worker.write_lagging(rounds), worker.peak_bytes()
        worker.check_lagging(rounds)
    tenth = len(costs) // 10
    return [
        Table(
            f"Merge and write among three lagging writers, {len(costs):,} nodes",
            "Each writer has always missed the others' last five nodes, so every write is a new merge. The mean of the "
            "last tenth of the writes, and of the second tenth. They are not flushed.",
            {"late": SECONDS, "early": SECONDS, "peak memory": BYTES},
            {OURS: {"late": mean(costs[-tenth:]), "early": mean(costs[tenth : 2 * tenth]), "peak memory": peak}},
        )
    ]
