"""Large tensors over a link that keeps being cut, a flow of a thousand writers, and a store of a million nodes.

    python benchmarks/robots.py [tensors] [writers] [million] [--data DIR] [--scale 1.0]

DIR holds robot/lidar_*.npy; without it the scans are generated. It needs Linux and nats-server.
Costs are CPU time. The exit status is 1 if anything arrives altered.
"""

import argparse
import logging
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from flowstate.cloud import Aggregator
from flowstate.edge import Append, Increment, NetworkError, Replica
from flowstate.proto.identity import SIGNATURE_BYTES
from flowstate.proto.message_bodies import ChunksRequest
from flowstate.proto.messages import Message, MessageKind
from flowstate.proto.packing import unpack
from flowstate.sync.nats.connection import Connection

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from direct_network import DirectFleet
from process_fleet import Served
from servers import NatsServer, Proxy

PEAK = "print(int(open('/proc/self/status').read().split('{}:')[1].split()[0]) // 1024)"


def in_new_process(code: str, folder: Path) -> list[str]:
    return subprocess.check_output([sys.executable, "-c", code, folder], text=True).split()


def cut_repeatedly(proxy: Proxy, replica: Replica, counter: str, mean_bytes: int) -> tuple[int, int]:
    """Sync, and reset the connection after every so many bytes. Returns the bytes that passed, and the cuts."""
    finished, cuts, start = threading.Event(), [], getattr(proxy, counter)

    def cutter() -> None:
        rng, due = random.Random(1), start + mean_bytes
        while not finished.wait(0.002):
            if getattr(proxy, counter) >= due:
                proxy.cut()
                cuts.append(due := getattr(proxy, counter) + rng.randrange(2 * mean_bytes))
                time.sleep(0.05)
                proxy.heal()

    threading.Thread(target=cutter, daemon=True).start()
    try:
        replica.sync(timeout=3600)
    finally:
        finished.set()
    return getattr(proxy, counter) - start, len(cuts)


def count_pieces(counts: list[int]) -> None:
    """Note the bytes of tensors in each request that this process hands to a connection."""
    send = Connection.send

    def counting(self: Connection, subject: str, data: bytes, *rest: str) -> bool:
        message = Message(*unpack(data[:-SIGNATURE_BYTES], "a request")[1:])
        if message.kind == MessageKind.CHUNKS:
            counts.append(sum(len(piece.data) for piece in ChunksRequest.read(message.body()).pieces))
        return send(self, subject, data, *rest)

    Connection.send = counting


def tensors(root: Path, data: Path | None, scale: float) -> bool:
    rng = np.random.default_rng(1)
    scans = [np.load(path) for path in sorted(data.glob("robot/lidar_*.npy"))] if data else []
    arrays = {
        f"{'real' if scans else 'generated'} scans": scans or [rng.random((70_000, 4), dtype="f4") for _ in "ab"],
        "random array": [rng.integers(0, 256, int(200e6 * scale), dtype="u1")],
    }
    exact, counts = True, []
    count_pieces(counts)
    with NatsServer() as broker, Proxy(broker.port) as proxy, Aggregator.create(root / "fleet", broker.url) as cloud:
        proxy._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)  # its own window stalls TCP
        with Served(root / "fleet", root / "log"):
            for name, values in arrays.items():
                with Replica(root / f"{name} a", nats=proxy.url) as a, Replica(root / f"{name} b", nats=proxy.url) as b:
                    for side, replica in (("a", a), ("b", b)):
                        replica.join(cloud.invite(), f"{name} {side}")
                    a.flow(name).update({"arrays": Append(*values)})
                    flow, plain = b.flow(name), sum(value.nbytes for value in values)
                    stored = a.host.database.value("SELECT sum(length(data)) FROM chunk_data")
                    up, down = (
                        cut_repeatedly(proxy, *way, plain // 50 + 300_000)
                        for way in ((a, "bytes_up"), (b, "bytes_down"))
                    )
                    same = all(
                        map(
                            np.array_equal,
                            (one.view("u1") for one in flow.get()["arrays"]),
                            (one.view("u1") for one in values),
                        )
                    )
                exact &= same
                print(f"{name}, {plain / 1e6:.1f} MB, {stored / 1e6:.1f} MB compressed: bit for bit {same}")
                for way, (passed, cuts) in (("up", up), ("down", down)):
                    print(f"  {way}: {cuts} cuts, {passed / stored - 1:.1%} more passed than the compressed size")
                print(f"  of the arrays' own bytes, {sum(counts) / plain - 1:.1%} were sent up twice")
                counts.clear()
    code = f"""import sys, numpy as np
from flowstate.edge import Replica
array = np.random.default_rng(1).integers(0, 256, {int(1e9 * scale)}, dtype="u1")
{PEAK.format("VmRSS")}
flow = Replica(sys.argv[1]).flow("f")
flow.update(dict(array=array))
{PEAK.format("VmHWM")}
total = array.sum()
del array
print(flow.get()["array"].sum() == total)
{PEAK.format("VmHWM")}"""
    held, written, same, read = in_new_process(code, root / "large")
    writing, reading = (int(peak) - int(held) for peak in (written, read))
    print(f"an array of {scale:g} GB: beside itself, {writing} MB to write it and {reading} MB to read it")
    return exact and same == "True"


def writers(root: Path, _: Path | None, scale: float) -> bool:
    """Each writes apart and delivers. Every fortieth then syncs to the end, which for all would take an hour."""
    count = int(1000 * scale)
    with closing(DirectFleet(root)) as fleet:
        token = fleet.cloud.invite(uses=count)
        for n in range(count):
            fleet.on_reply = lambda data: data
            with fleet.device(f"d{n}", join=False) as device, suppress(NetworkError):
                device.join(token, f"d{n}")
                for _ in range(3):
                    device.flow("f").update({"n": Increment(), "log": Append(n), ("seen", n): True, "last": n})
                fleet.replies.clear()
                fleet.on_reply = lambda data: (
                    data if len(fleet.replies) < 3 else b""
                )  # the link drops after it has sent
                device.sync(timeout=1)
        fleet.on_reply, reached = lambda data: data, set()
        for n in range(0, count, 40):
            with fleet.device(f"d{n}", join=False) as device:
                device.sync(timeout=600)
                reached.add(device.flow("f").base)
        final = fleet.cloud.flow("f").get()
        totals = final["n"], len(final["log"]), len(final["seen"]), len(final.conflicts["last",])
        exact = reached == {final.id} and totals == (3 * count, 3 * count, count, count)
        costs = []
        for action in (
            lambda flow: flow.get()["n"],
            lambda flow: flow.get()["n"],
            lambda flow: flow.update({"last": -1}),
        ):
            with fleet.device("d0", join=False) as device:
                start = time.process_time()
                action(device.flow("f"))
                costs.append(time.process_time() - start)
        with fleet.device("d0", join=False) as device:
            start = time.process_time()
            device.flow("f").get()["n"]
            costs.append(time.process_time() - start)
    first, again, folding, after = (f"{cost * 1000:.0f} ms" for cost in costs)
    print(f"{count} writers: converged {exact}. Opening and reading: first {first}, again {again}")
    print(f"  the write that folds their heads {folding}; opening and reading after it {after}")
    return exact


def million(root: Path, _: Path | None, scale: float) -> bool:
    count = int(1e6 * scale)
    with Replica(root / "robot", durability="normal", checkpoint_threshold=0) as replica:
        flow = replica.flow("f")
        for start in range(0, count, 1000):
            with replica.host.database.write():  # only to build it sooner
                for n in range(start, start + 1000):
                    flow.update({"tick": n, "poses": Append([n / 7, n / 11, 0.3]), "metres": Increment(0.5)})
    code = f"""import sys, time
from flowstate.edge import Replica
start = time.process_time()
state = Replica(sys.argv[1]).flow("f").get()
print(state["tick"], state["metres"], len(state.view("poses")), state.view("poses")[-1][2], time.process_time() - start)
{PEAK.format("VmHWM")}"""
    exact = True
    for how in "as written", "with its snapshots deleted":
        *values, seconds, megabytes = in_new_process(code, root / "robot")
        exact &= values == [str(count - 1), str(count / 2), str(count), "0.3"]
        print(f"{count:,} nodes, {how}: opened and read in {float(seconds) * 1000:.0f} ms, process peak {megabytes} MB")
        with Replica(root / "robot") as replica:
            replica.flow("f").internal.flow.state_cache.drop()
    return exact


def main() -> int:
    parts = {part.__name__: part for part in (tensors, writers, million)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    logging.getLogger("flowstate").addHandler(logging.NullHandler())
    exact = True
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            exact &= parts[name](Path(folder), options.data, options.scale)
    return 0 if exact else 1


if __name__ == "__main__":
    sys.exit(main())
