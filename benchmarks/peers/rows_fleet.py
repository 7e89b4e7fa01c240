"""What a fleet costs its aggregator, in the CPU time of `flowstate cloud serve` on SQLite."""

import heapq
import os
import queue
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from statistics import median

from bench import FLOOR, Bench, blocks
from fleets import BareClient, NatsServer, Served
from results import BYTES, OURS, SECONDS, Table, Target, percentile
from scripted_devices import Device, Writer, read_reply
from workers import BenchmarkError, cpu_s, peak_bytes

from flowstate.cloud import Aggregator
from flowstate.proto import messages
from flowstate.proto.identity import Signer, check_signature
from flowstate.proto.message_bodies import CompareReply
from flowstate.sync.environment import Tuning

RATE_HZ, WRITING_S = 50, 6
HEARTBEAT_S = Tuning.max_heartbeat_s * 15 / 16
"""The mean, with its jitter."""
IN_FLIGHT = 32


class Service:
    """The aggregator's process, and one connection that carries every device's messages."""

    def __init__(self, pid: int, client: BareClient, fleet: bytes) -> None:
        self.pid, self.client, self._subject = pid, client, messages.request_subject(fleet)

    def send(self, request: bytes) -> None:
        self.client.publish(self._subject, request)

    def ask(self, requests: list[bytes], in_flight: int = IN_FLIGHT, pause_s: float = 0) -> list:
        """The bodies of the replies."""
        replies, start = [], time.monotonic()
        for n, request in enumerate(requests):
            time.sleep(max(start + n * pause_s - time.monotonic(), 0))
            self.send(request)
            if n + 1 >= in_flight:
                replies.append(self.client.next())
        replies += [self.client.next() for _ in requests[len(replies) :]]
        return [read_reply(reply).body() for reply in replies]

    def cost_of_heartbeats(self, requests: list[bytes], **pace) -> float:
        """CPU time for each. All must find their device level."""
        before = cpu_s(self.pid)
        if any(CompareReply.read(body).ranges != [None] for body in self.ask(requests, **pace)):
            raise BenchmarkError("a device that is level was told of a difference")
        return (cpu_s(self.pid) - before) / len(requests)


@contextmanager
def prepared(folder: Path) -> Iterator[Aggregator]:
    """A new fleet, to be filled in one transaction."""
    with Aggregator.create(folder, nats="127.0.0.1") as cloud, cloud.host.database.write():
        yield cloud


@contextmanager
def serving(folder: Path, fleet: str) -> Iterator[Service]:
    key = bytes.fromhex(fleet)
    inboxes = messages.request_subject(key).removesuffix("cloud") + "device.>"
    with (
        NatsServer() as broker,
        Served(folder, folder.with_suffix(".log"), "--nats", broker.url) as served,
        BareClient(broker.port, inboxes) as client,
    ):
        yield Service(served.process.pid, client, key)


def _signatures_s(checked: int, made: int) -> float:
    signer, start = Signer(os.urandom(32)), time.process_time()
    for _ in range(200):
        for _ in range(made):
            signature = signer.sign(b"", bytes(64))
        for _ in range(checked):
            check_signature(signer.key, signature, b"", bytes(64), "it")
    return (time.process_time() - start) / 200


def _floor_s(folder: Path, writers: list[Writer], requests: int) -> float:
    """For each node: the same requests' signatures, a hash of each node, and one commit of plain rows for each."""
    folder.mkdir()
    nodes = [node.header.encode() + node.body for writer in writers for node in writer.nodes]
    with closing(sqlite3.connect(folder / "floor.db")) as database:
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE nodes (id, data)")
        start = time.process_time()
        for block in blocks(nodes, max(round(len(nodes) / requests), 1)):
            with database:
                database.executemany("INSERT INTO nodes VALUES (?, ?)", [(sha256(one).digest(), one) for one in block])
        return (time.process_time() - start + requests * _signatures_s(2, 2)) / len(nodes)


def _write_live(service: Service, writers: list[Writer]) -> int:
    """Until every node is acknowledged. Returns the number of exchanges."""
    by_key, due, start = {one.signer.key: one for one in writers}, [], time.monotonic()
    for n, writer in enumerate(writers):
        writer.start(start + n / len(writers) / 2)
        heapq.heappush(due, (writer.due_at, writer.signer.key))
    left, exchanges, heard_at = len(writers), 0, start
    while left:
        while due and due[0][0] <= time.monotonic():
            service.send(by_key[heapq.heappop(due)[1]].next_request())
        if time.monotonic() > heard_at + 60:
            raise BenchmarkError("the aggregator stopped answering")
        with suppress(queue.Empty):
            reply = read_reply(service.client.messages.get(timeout=max(due[0][0] - time.monotonic(), 0) if due else 1))
            writer, heard_at = by_key[reply.receiver], time.monotonic()
            before = len(writer.lags_s)
            writer.take(reply, heard_at)
            exchanges += len(writer.lags_s) > before
            if writer.due_at is None:
                left -= 1
            else:
                heapq.heappush(due, (writer.due_at, reply.receiver))
    return exchanges


def live_fleet(bench: Bench) -> list[Table]:
    folder, each = bench.folder(), bench.count(RATE_HZ * WRITING_S)
    with prepared(folder) as cloud:
        writers = [
            Writer(cloud, f"robot/{n}", bench.workloads["flight"], each, RATE_HZ) for n in range(bench.size(100))
        ]
    with serving(folder, cloud.fleet) as service:
        service.ask([request for writer in writers for request in writer.follow()])
        before = cpu_s(service.pid)
        exchanges = _write_live(service, writers)
        cost_s, peak = (cpu_s(service.pid) - before) / (each * len(writers)), peak_bytes(service.pid)
    with Aggregator(folder) as cloud:
        if any(
            cloud.flow(one.name).get()["log"] != bench.workloads["flight"].state(range(each))["log"] for one in writers
        ):
            raise BenchmarkError("the aggregator did not read back what it acknowledged")
    lags = [lag for writer in writers for lag in writer.lags_s]
    lag = {"median lag": median(lags), "99th percentile": percentile(lags, 0.99)}
    table = Table(
        f"{len(writers):,} devices that write live at {RATE_HZ} Hz",
        f"{len(lags):,} poses in {exchanges:,} exchanges, with heartbeats: {1 / cost_s:,.0f} nodes a second for each "
        "core. The devices are scripted: they send real requests with nodes that were signed beforehand, as far apart "
        "as the aggregator asks. Lag is from when a node was due until it was acknowledged. The floor checks and makes "
        "the same signatures, hashes each node, and commits each exchange's as plain rows.",
        {"CPU for a node": SECONDS, "median lag": SECONDS, "99th percentile": SECONDS, "peak memory": BYTES},
        {
            OURS: {"CPU for a node": cost_s, **lag, "peak memory": peak},
            FLOOR: {"CPU for a node": _floor_s(bench.folder(), writers, exchanges)},
        },
    )
    table.targets += [
        Target("An aggregator's CPU for a live node", cost_s, "5,000 a second", 1 / 5000, SECONDS, 1),
        Target("Their lag, 99th percentile", lag["99th percentile"], "the limit", 1, SECONDS, 1),
    ]
    return [table]


def idle_fleet(bench: Bench) -> list[Table]:
    folder, size = bench.folder(), bench.size(10_000)
    names = [f"device/{n}" for n in range(size)]
    with prepared(folder) as cloud:
        for name in ["settings", *names]:
            cloud.host.ensure(name)
            cloud.flow(name).update({"name": name})
        followers = [Device(cloud, f"follower-{n}", names[:n]) for n in (size, size // 10)]
        devices = [Device(cloud, f"device-{n}", [name, "settings"]) for n, name in enumerate(names)]
    with serving(folder, cloud.fleet) as service:
        costs: list[list[float]] = [[], []]
        for follower in followers:
            service.ask([*follower.follow(), follower.heartbeat()], in_flight=1)
        for _ in range(bench.repeats):
            for follower, found in zip(followers, costs, strict=True):
                requests = [follower.heartbeat() for _ in range(bench.count(50))]
                found.append(service.cost_of_heartbeats(requests, in_flight=1))
        empty = peak_bytes(service.pid)
        service.ask([request for device in devices for request in device.follow()])
        flat_out_s = service.cost_of_heartbeats([device.heartbeat() for device in devices])
        requests = [device.heartbeat() for device in devices[: max(size // 5, 2)]]
        heartbeat_s = service.cost_of_heartbeats(requests, pause_s=min(HEARTBEAT_S / size, 0.01))
        peak = peak_bytes(service.pid)
    many, few, floor_s = median(costs[0]), median(costs[1]), _signatures_s(1, 1)
    syncs = Table(
        f"An idle sync of {size:,} followed flows",
        "The aggregator's CPU time for a comparison that finds nothing, other than the first since it started. The "
        "floor checks one signature and makes one.",
        {"CPU": SECONDS},
        {OURS: {"CPU": many}, f"{OURS}, {size // 10:,} flows": {"CPU": few}, FLOOR: {"CPU": floor_s}},
        [Target(f"An idle sync of {size:,} flows, to the aggregator", many, "a tenth as many", few, SECONDS, 1.5)],
    )
    cores, each_bytes = heartbeat_s / HEARTBEAT_S, (peak - empty) / size
    heartbeats = Table(
        f"{size:,} idle live devices",
        f"All are listening, each to two flows. Their scripted heartbeats come at the real pace, one in "
        f"{HEARTBEAT_S:.0f} s from each, for a fifth of that time. The service's own upkeep is counted too. They take "
        f"{cores * size:.2f} of a core. A busy aggregator takes heartbeats in groups. At that cost, 100,000 would "
        f"take {flat_out_s / HEARTBEAT_S * 1e5:.1f} cores and {(empty + each_bytes * 1e5) / 1e6:,.0f} MB.",
        {"CPU for a heartbeat": SECONDS, "peak memory": BYTES},
        {
            OURS: {"CPU for a heartbeat": heartbeat_s, "peak memory": peak},
            f"{OURS}, busy": {"CPU for a heartbeat": flat_out_s},
            FLOOR: {"CPU for a heartbeat": floor_s},
        },
        [Target("An idle device's heartbeat", heartbeat_s, "10,000 devices a core", HEARTBEAT_S / 10_000, SECONDS, 1)],
    )
    return [syncs, heartbeats]
