"""Sync over a link of 20 Mbit/s with a round trip of 600 ms, beside bare TCP through the same proxy."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from bench import Bench
from fleets import Fleet, running_fleet
from results import BYTES, OURS, SECONDS, Table, Target, percentile
from stores import DOCUMENT
from workers import Worker

BYTES_PER_S, DELAY_S = 2.5e6, 0.3
BARE = "bare TCP"


class _Ends:
    def __init__(self, bench: Bench, fleet: Fleet, link: Worker, delay_s: float) -> None:
        self._bench, self._fleet, self.link, self.delay_s = bench, fleet, link, delay_s
        self._far_url = f"nats://127.0.0.1:{link.forward(fleet.broker.port)}"
        self._devices = 0
        self.describe = f"Through a proxy at 20 Mbit/s with a round trip of {2000 * delay_s:.0f} ms."

    @contextmanager
    def device(self, *follows: str, far: bool = True, copy_of=None) -> Iterator[Worker]:
        self._devices += 1
        with Worker("link_flowstate:FarDevice", self._bench.folder(copy_of), self._bench.workloads["chat"]) as device:
            device.join(self._fleet.token, f"device-{self._devices}")
            device.move_to(self._far_url if far else self._fleet.broker.url, *follows)
            yield device

    def time_sync(self, device: Worker, sent: int, received: int, connecting: bool) -> dict[str, float]:
        start, end = device.time_sync(sent, received)
        connected_at, carried_bytes = self.link.last_connection()
        return {
            "time": end - (start if connecting else connected_at),
            "bytes": carried_bytes,
            "peak memory": device.peak(),
        }


@contextmanager
def _ends(bench: Bench) -> Iterator[_Ends]:
    delay_s = DELAY_S if bench.scale >= 0.1 else 0.01  # a trial run need not wait
    with running_fleet(bench.folder()) as fleet, Worker("slow_link:SlowLink", BYTES_PER_S, delay_s) as link:
        yield _Ends(bench, fleet, link, delay_s)


def _table(title: str, method: str) -> Table:
    return Table(title, method, {"time": SECONDS, "bytes": BYTES, "peak memory": BYTES}, {})


def bulk(bench: Bench) -> list[Table]:
    size_bytes = bench.size(20_000_000)
    with _ends(bench) as ends:
        method = f"{ends.describe} One value of random bytes, from a connection's first request to the end of `sync`."
        table = _table(f"{size_bytes / 1e6:g} MB over a slow link", method)
        with ends.device() as device:
            device.write_blob("blob", size_bytes)
            table.lines[OURS] = ends.time_sync(device, 1, 0, connecting=False)
        with ends.device("blob") as device:
            table.lines[f"{OURS}, down"] = ends.time_sync(device, 0, 1, connecting=False)
            device.check_blob("blob", size_bytes)
        bare = ends.link.time_bare(size_bytes, False)
    for way, line in zip(("up", "down"), table.lines.values(), strict=True):
        table.targets.append(Target(f"{table.title}, {way}", line["time"], BARE, bare, SECONDS, 1.4))
    table.lines[BARE] = {"time": bare, "bytes": size_bytes}
    return [table]


def catch_up(bench: Bench) -> list[Table]:
    steps, flows = bench.size(10_000), bench.size(1000)
    with _ends(bench) as ends:
        method = (
            f"{ends.describe} One `sync`, connecting included: first of the device that wrote them, then of one that "
            "has none. Bare TCP connects, sends as many bytes and gets a reply."
        )
        history = _table(f"{steps:,} steps over a slow link", method)
        with ends.device(copy_of=bench.history(OURS, steps).folder) as device:
            history.lines[f"{OURS}, up"] = ends.time_sync(device, steps, 0, connecting=True)
        with ends.device(DOCUMENT) as device:
            history.lines[OURS] = ends.time_sync(device, 0, steps, connecting=True)
            device.check_stored({DOCUMENT: range(steps)})
        many = _table(f"{flows:,} small flows over a slow link", method)
        with ends.device() as device:
            device.write_flows(flows)
            many.lines[f"{OURS}, up"] = ends.time_sync(device, flows, 0, connecting=True)
        with ends.device("run/*") as device:
            many.lines[OURS] = ends.time_sync(device, 0, flows, connecting=True)
            device.check_stored({f"run/{n}": range(n, n + 1) for n in range(flows)})
        round_trip = ends.link.time_bare(1, False) * 2
        for table in history, many:
            for way, line in zip(("up", "down"), table.lines.values(), strict=True):
                table.targets.append(
                    Target(f"{table.title}, {way}", line["time"], "a round trip", round_trip, SECONDS, 10)
                )
            size_bytes = table.lines[OURS]["bytes"]
            table.lines[BARE] = {"time": ends.link.time_bare(size_bytes, True), "bytes": size_bytes}
    return [history, many]


def live(bench: Bench) -> list[Table]:
    count, upload_bytes, samples = bench.count(50), bench.size(20_000_000), {}
    with _ends(bench) as ends, ends.device() as writer, ends.device(far=False) as reader:
        for device in writer, reader:
            device.stay_live(DOCUMENT)
        reader.listen()
        for name, size_bytes in (OURS, 0), (f"{OURS}, beside an upload", upload_bytes):
            first = sum(map(len, samples.values()))
            starts = writer.write_live(first, count, size_bytes)
            seen = reader.all_seen_at(range(first, first + len(starts)))
            samples[name] = [end - start for start, end in zip(starts, seen, strict=True)]
        samples[BARE] = [ends.link.time_bare(500, False) for _ in range(3)]
    table = Table(
        "Live writes at 10 Hz over a slow link",
        f"{ends.describe} From the start of a write until a device beside the broker has committed and read it: alone, "
        f"and while the writer uploads {upload_bytes / 1e6:g} MB. Bare TCP carries 500 bytes one way.",
        {"median": SECONDS, "99th percentile": SECONDS},
        {name: {"median": median(one), "99th percentile": percentile(one, 0.99)} for name, one in samples.items()},
        samples=samples,
    )
    alone, beside, bare = (line["median"] for line in table.lines.values())
    for measure, value, most in ("median", alone, 1.3), ("beside an upload", beside, 2):
        table.targets.append(Target(f"{table.title}, {measure}", value, "the one-way delay", bare, SECONDS, most))
    return [table]
