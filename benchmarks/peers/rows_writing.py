"""What a write costs, in time and on disk."""

from statistics import mean, median

from bench import DELTA, FLOOR, PEERS, SAVER, Allowance, Bench, OutOfReach, blocks, started
from results import BYTES, OURS, RATIO, SECONDS, Table, Target, percentile
from stores import DOCUMENT, disk_bytes, timed
from workloads import json_bytes

STEPS_A_TURN = 50
QUEUE_RATE_HZ = 1000


def update(bench: Bench) -> list[Table]:
    chat = _update(bench, "chat", bench.chosen(OURS, FLOOR, *PEERS))
    quick = [name for name in chat.lines if name not in (DELTA, SAVER)]
    # One stall of the disk can double a mean, and so meet the target or miss it.
    runs = [chat, *(_update(bench, "chat", quick) for _ in range(bench.repeats - 1))]
    middle = sorted(runs, key=lambda run: run.lines[OURS]["mean"] / run.lines[FLOOR]["mean"])[len(runs) // 2]
    chat.lines.update(middle.lines)
    chat.samples.update(middle.samples)
    chat.method += f" Of {len(runs)} runs, this is the one with the median ratio; `SqliteSaver` runs once."
    ours, floor = (chat.lines[name]["mean"] for name in (OURS, FLOOR))
    chat.targets.append(Target("Durable signed `update`, mean", ours, "the floor", floor, SECONDS, 1.5))
    return [chat, _update(bench, "flight", quick)]


def _update(bench: Bench, kind: str, names: list[str]) -> Table:
    steps, folders = range(bench.size(1000)), {name: bench.folder() for name in names}
    table = Table(
        f"Durable update, {len(steps):,} {kind} steps",
        "From an empty document, once SQLite's log has its full size. The floor packs, hashes, signs and commits. "
        "Only it and FlowState sign.",
        {"mean": SECONDS, "median": SECONDS, "99th percentile": SECONDS, "CPU": SECONDS, "peak memory": BYTES},
        {},
    )
    allowances = {name: Allowance(name, folders[name], len(steps), bench.patience_s) for name in names}
    costs = {name: [] for name in names}
    with started((name, bench.worker(name, folders[name], kind)) for name in names) as workers:
        for worker in workers.values():
            worker.warm_up(bench.count(1500))
        for block in blocks(steps, STEPS_A_TURN):
            for name in bench.turns(costs):
                try:
                    with allowances[name].spend(len(block)):
                        costs[name] += workers[name].write_steps(block)
                except OutOfReach as error:
                    table.unreached[name] = str(error)
                    del costs[name]
        for name in costs:
            wall, cpu = zip(*costs[name], strict=True)
            figures = mean(wall), median(wall), percentile(wall, 0.99), mean(cpu), workers[name].peak_bytes()
            table.lines[name], table.samples[name] = dict(zip(table.units, figures, strict=True)), wall
            workers[name].check_stored({DOCUMENT: steps})
    return table


def queue(bench: Bench) -> list[Table]:
    paced, flood = bench.count(2000), bench.size(50_000)
    with bench.worker(OURS, kind="flight") as worker:
        puts, delays = worker.put_paced(paced, QUEUE_RATE_HZ)
        wall, cpu = worker.put_flood(flood)
        figures = median(puts), percentile(puts, 0.99), median(delays), wall / flood, cpu / flood, worker.peak_bytes()
    units = dict.fromkeys(("`put`", "its 99th percentile", "until durable", "a pose", "its CPU"), SECONDS)
    units["peak memory"] = BYTES
    table = Table(
        f"The write queue, {flood:,} poses",
        f"Each write assigns a pose, as a numpy array, and its number. First {paced:,} at {QUEUE_RATE_HZ:,} Hz, for "
        "the medians of the call and of the wait until it is durable. Then as fast as they are taken, with the process "
        "held to one core, until the last is durable. All are then verified.",
        units,
        {OURS: dict(zip(units, figures, strict=True))},
    )
    table.targets.append(Target("A queued write's call", figures[0], "the aim", 50e-6, SECONDS, 1))
    table.targets.append(Target("A durable pose, on one core", figures[3], "10,000 a second", 100e-6, SECONDS, 1))
    return [table]


def growth(bench: Bench) -> list[Table]:
    short, long, more = bench.size(1000), bench.size(100_000), bench.count(1000)
    columns = {"update": SECONDS, "open and read": SECONDS, "disk a step": BYTES, "peak memory": BYTES}
    table = Table(
        f"Update after {long:,} steps, and after {short:,}",
        f"A fresh process opens the history and reads its variables and last message (the median of "
        f"{bench.repeats}), then writes {more:,} durable steps (their mean). Disk is before any `compact`, but with "
        "the CRDTs' snapshots. A peer that cannot reach the long history is left out.",
        {f"{column}, {age}": unit for column, unit in columns.items() for age in ("long", "short")},
        {},
    )
    names = list(bench.histories(bench.chosen(OURS, *PEERS), long, table.unreached))
    names = list(bench.histories(names, short, table.unreached))
    sizes = {(name, age): size for name in names for age, size in (("long", long), ("short", short))}
    folders = {key: bench.folder(bench.history(key[0], size).folder) for key, size in sizes.items()}
    openings, costs = {key: [] for key in sizes}, {key: [] for key in sizes}
    with started((key, bench.worker(key[0], folder)) for key, folder in folders.items()) as workers:
        for _ in range(bench.repeats):
            for key in bench.turns(sizes):
                openings[key].append(workers[key].time_opening(range(sizes[key])))
        for key, worker in workers.items():
            worker.warm_up(bench.count(1500))
            worker.write_steps(range(sizes[key], sizes[key] + 1))  # it loads what the rest need
        for block in blocks(range(1, more + 1), STEPS_A_TURN):
            for key in bench.turns(sizes):
                steps = range(sizes[key] + block.start, sizes[key] + block.stop)
                costs[key] += [wall for wall, _ in workers[key].write_steps(steps)]
        for (name, age), size in sizes.items():
            key, disk = (name, age), disk_bytes(bench.history(name, size).folder) / size
            figures = mean(costs[key]), median(openings[key]), disk, workers[key].peak_bytes()
            line = {f"{column}, {age}": figure for column, figure in zip(columns, figures, strict=True)}
            table.lines.setdefault(name, {}).update(line)
            table.samples[f"{name}, {age}"] = costs[key]
            workers[key].check_stored({DOCUMENT: range(size + more + 1)})
    late, early = (table.lines[OURS][f"update, {age}"] for age in ("long", "short"))
    table.targets.append(Target(f"`update` after {long:,} steps", late, f"after {short:,}", early, SECONDS, 1.25))
    return [table]


def disk(bench: Bench) -> list[Table]:
    workload, documents, start = bench.workloads["coding"], {}, 0
    for n in range(bench.size(len(workload.runs))):
        documents[f"run/{n}"] = range(start, start := start + len(workload.runs[n % len(workload.runs)]))
    plain = sum(json_bytes([workload.item(n) for n in steps]) for steps in documents.values())
    table = Table(
        f"Disk for {len(documents):,} coding runs",
        f"A document for each run and a step for each of the {start:,} messages, with every past state still readable. "
        "FlowState compacts, the CRDTs keep one snapshot a run, and the peers' files are vacuumed. "
        "The JSON has no spaces, and only the messages. Writes are not flushed here.",
        {"disk": BYTES, "of the JSON": RATIO, "writing": SECONDS, "compacting": SECONDS, "peak memory": BYTES},
        {"JSON": {"disk": plain}},
    )
    folders = {name: bench.folder() for name in bench.chosen(OURS, *PEERS)}
    with started((name, bench.worker(name, folder, "coding", False)) for name, folder in folders.items()) as workers:
        for name, worker in workers.items():
            allowance, writing, resting = Allowance(name, folders[name], start, bench.patience_s), 0, 0
            worker.open()
            try:
                for document, steps in documents.items():
                    with allowance.spend(len(steps)):
                        worker.select(document)
                        writing += sum(wall for wall, _ in worker.write_steps(steps))
                        resting += timed(worker.rest)[0]
            except OutOfReach as error:
                table.unreached[name] = str(error)
                continue
            compacting, peak = resting + timed(worker.compact)[0], worker.peak_bytes()
            worker.close()
            size = disk_bytes(folders[name])
            table.lines[name] = dict(zip(table.units, (size, size / plain, writing, compacting, peak), strict=True))
            worker.check_stored(documents)
    ours = table.lines[OURS]["disk"]
    table.targets.append(Target("Disk for the coding runs, after `compact`", ours, "their JSON", plain, BYTES, 1))
    return [table]
