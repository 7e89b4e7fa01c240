"""Live sync: its latency, what it does to a writer, and what it costs to come back with no news."""

from statistics import median

from bench import CRDTS, STORES, Bench, blocks, started
from fleets import running_fleet
from results import BYTES, OURS, SECONDS, Table, Target, percentile
from stores import DOCUMENT
from workers import Worker

DEVICE = "live_flowstate:Device"
BARE, BARE_PACED = "bare round trip", "bare round trip, paced"
WARM_UP_WRITES = 3
WRITES_A_TURN = 20


def _spread(samples: list[float]) -> dict[str, float]:
    return {"median": median(samples), "99th percentile": percentile(samples, 0.99)}


def _device(bench: Bench, copy_of=None) -> Worker:
    return Worker(DEVICE, bench.folder(copy_of), bench.workloads["chat"])


def live(bench: Bench) -> list[Table]:
    steps, crdts = range(WARM_UP_WRITES + max(bench.size(200), 3)), bench.chosen(*CRDTS)
    table = Table(
        f"A write seen on another device, {len(steps) - WARM_UP_WRITES:,} times",
        "From the start of a write until another process has committed and read it, with a pause of 10 ms before the "
        "next. FlowState goes through the aggregator, so it commits three times and checks signatures twice. Loro and "
        "pycrdt publish the update straight to the reader. The bare round trip is a request and its reply between "
        "two processes, with nats-py: back to back, and with the same pauses.",
        {"median": SECONDS, "99th percentile": SECONDS, "peak memory": BYTES},
        {},
    )
    with running_fleet(bench.folder()) as fleet:

        def end(name: str) -> Worker:
            if name == BARE:
                return Worker("live_peers:Bare", fleet.broker.url)
            if name == OURS:
                return _device(bench)
            return Worker("live_peers:Relayed", fleet.broker.url, STORES[name], bench.folder(), bench.workloads["chat"])

        with started(((name, side), end(name)) for name in (OURS, *crdts, BARE) for side in ("from", "to")) as ends:
            for side in ("from", "to"):
                ends[OURS, side].go_live(fleet.token, side)
            for name in (OURS, *crdts, BARE):
                ends[name, "to"].listen()

            def deliver(name: str, block: range) -> list[float]:
                if name in (BARE, BARE_PACED):
                    return ends[BARE, "from"].ask(len(block), name == BARE_PACED)
                return [-ends[name, "from"].write_after_pause(n) + ends[name, "to"].seen_at(n) for n in block]

            table.samples = {name: [] for name in (OURS, *crdts, BARE, BARE_PACED)}
            for name in table.samples:
                deliver(name, steps[:WARM_UP_WRITES])
            for block in blocks(steps[WARM_UP_WRITES:], WRITES_A_TURN):
                for name in bench.turns(table.samples):
                    table.samples[name] += deliver(name, block)
            table.lines = {name: _spread(samples) for name, samples in table.samples.items()}
            for name in (OURS, *crdts):
                table.lines[name]["peak memory"] = ends[name, "to"].peak()
                ends[name, "to"].check_stored({DOCUMENT: steps})
    ours, bare = (table.lines[name]["median"] for name in (OURS, BARE))
    table.targets.append(Target("A write seen on another device, median", ours, "a bare round trip", bare, SECONDS, 8))
    return [table]


def busy(bench: Bench) -> list[Table]:
    bulk, idle, during, late, peaks = range(bench.size(10_000)), [], [], [], []
    with running_fleet(bench.folder()) as fleet:
        with _device(bench, bench.history(OURS, len(bulk)).folder) as source:
            source.join(fleet.token, "source")
            source.catch_up(len(bulk), 0)
        for repeat in range(bench.repeats):
            with started([(OURS, _device(bench))]) as devices:
                device, own = devices[OURS], f"own/{repeat}"
                device.warm_up(bench.count(1500), own)
                device.close()
                idle += [took for took, _ in device.write_idle(own, bench.count(150))]
                costs = device.write_catching_up(fleet.token, f"robot-{repeat}", len(bulk))
                during += [took for took, _ in costs]
                late += [since_due for _, since_due in costs]
                peaks.append(device.peak())
                device.check_own_and({DOCUMENT: bulk})
    table = Table(
        f"Update at 100 Hz during a catch-up of {len(bulk):,} nodes",
        f"A device writes a flow of its own: {len(idle):,} times with sync off, and {len(during):,} times while "
        f"live sync brings it another flow, over {bench.repeats} catch-ups. The last line counts from when each "
        "write was due, so it includes waiting for the interpreter and for earlier writes. "
        "The peers have no sync of their own.",
        {"99th percentile": SECONDS, "median": SECONDS, "peak memory": BYTES},
        {
            OURS: _spread(during) | {"peak memory": max(peaks)},
            f"{OURS}, idle": _spread(idle),
            f"{OURS}, from when due": _spread(late),
        },
        samples={"idle": idle, "during": during, "from when due": late},
    )
    measure, worst = "`update` at 100 Hz during a catch-up, 99th percentile", percentile(during, 0.99)
    table.targets.append(Target(measure, worst, "the idle median", median(idle), SECONDS, 10))
    return [table]


def reconnect(bench: Bench) -> list[Table]:
    flows, folder = bench.size(10_000), bench.folder()
    table = Table(
        f"Idle reconnect with {flows:,} flows",
        "A device that is level opens its folder, starts live sync and waits until it is known to be level. The bytes "
        "are all that its connection carries, both ways, with the handshake of NATS.",
        {"bytes": BYTES, "time": SECONDS, "peak memory": BYTES},
        {},
    )
    with running_fleet(bench.folder()) as fleet:
        with Worker(DEVICE, folder, bench.workloads["chat"], False) as device:
            device.fill(fleet.token, flows)
        for name in (OURS, f"{OURS}, after the aggregator restarted"):
            if name != OURS:
                fleet.restart()
            with Worker(DEVICE, folder, bench.workloads["chat"]) as device:
                before = fleet.counted_bytes
                seconds = device.reconnect(fleet.proxy.url, flows)
                table.lines[name] = {
                    "bytes": fleet.counted_bytes - before,
                    "time": seconds,
                    "peak memory": device.peak(),
                }
    table.targets.append(Target(table.title, table.lines[OURS]["bytes"], "the limit", 2000, BYTES, 1))
    return [table]
