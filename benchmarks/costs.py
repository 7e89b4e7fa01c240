"""How the costs of a flow grow with its history. Prints a table of ratios, each measured within this one run.

    python benchmarks/costs.py [--nodes 100000] [--folder DIR]

A step is one appended chat message and three changed variables. Use a folder on the disk that you care about.
"""

import argparse
import hashlib
import json
import os
import random
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from flowstate.edge import Append, Increment, Replica

SMALL = 1000
_rng = random.Random(0)
WORDS = ["".join(_rng.choices("etaoinshrdlu", k=_rng.randint(2, 9))) for _ in range(2000)]


def plain_step(n: int) -> dict[str, Any]:
    message = {"role": ("user", "assistant")[n % 2], "content": " ".join(_rng.choices(WORDS, k=50))}
    return {"messages": message, "turn": n, "intent": _rng.choice(WORDS), "tokens": 50}


def step(n: int) -> dict[str, Any]:
    plain = plain_step(n)
    return {**plain, "messages": Append(plain["messages"]), "tokens": Increment(plain["tokens"])}


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def floor_writer(path: Path) -> Callable[[dict[str, Any]], None]:
    """The least that a durable signed write can do: pack, hash, sign, and one commit."""
    key, database = Ed25519PrivateKey.generate(), sqlite3.connect(path, isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (id, body, signature)")

    def write(delta: dict[str, Any]) -> None:
        body = msgpack.packb(delta)
        digest = hashlib.sha256(body).digest()
        database.execute("INSERT INTO t VALUES (?, ?, ?)", (digest, body, key.sign(digest)))

    return write


def grow(folder: Path, nodes: int) -> list[str]:
    with Replica(folder, durability="normal") as replica:
        flow = replica.flow("f")
        return [flow.update(step(n)) for n in range(nodes)]


def open_and_read(folder: Path, state_id: str | None = None) -> None:
    with Replica(folder) as replica:
        replica.flow("f").get(state_id).view("messages")[-1]


def updates(root: Path) -> list[float]:
    """Mean seconds for the floor, the young flow and the old one. They take turns, so all meet the same disk."""
    with Replica(root / "young") as young, Replica(root / "large") as old:
        writers = [(floor_writer(root / "floor.db"), plain_step), *((r.flow("f").update, step) for r in (young, old))]
        for write, make in writers:
            write(make(0))
        rounds = [[seconds(write, make(n)) for write, make in writers] for n in range(1000)]
    return [statistics.mean(column) for column in zip(*rounds, strict=True)]


def merge(folder: Path) -> float:
    with Replica(folder, durability="normal") as replica:
        for flow in [replica.flow("f"), replica.flow("f")]:
            for n in range(1000):
                flow.update(step(n))
    with Replica(folder) as replica:
        return seconds(replica.flow("f").get)


def lagging_writers(rounds: int) -> tuple[float, float]:
    """Seconds a write, early and late, when each of three writers has always missed the others' last five."""
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        lines = [[flow.update(step(0))] * 6 for _ in range(3)]
        costs = []
        for n in range(rounds):
            for line in lines:
                state_id = "+".join(other[-1 if other is line else -6] for other in lines)
                start = time.perf_counter()
                line.append(flow.update(state_id, step(n)))
                costs.append(time.perf_counter() - start)
    return statistics.mean(costs[150:750]), statistics.mean(costs[-600:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--folder", default=None)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        root = Path(name)
        folders = root / "small", root / "large"
        grow(root / "young", 100)
        ids = [grow(folder, nodes) for folder, nodes in zip(folders, (SMALL, options.nodes), strict=True)]
        disk = [os.path.getsize(folder / "flowstate.db") / len(own) for folder, own in zip(folders, ids, strict=True)]
        json_bytes = statistics.mean(len(json.dumps(plain_step(n))) for n in range(1000))
        present = [statistics.median(seconds(open_and_read, folder) for _ in range(20)) for folder in folders]
        past = [
            statistics.mean(seconds(open_and_read, folder, state_id) for state_id in _rng.sample(own, 50))
            for folder, own in zip(folders, ids, strict=True)
        ]
        merges = [merge(folder) for folder in folders]
        open_and_read(root / "large")
        floor, young, old = updates(root)
    lagging_rounds = max(options.nodes // 30, 500)
    large = f"{options.nodes:,}"
    print("| Measure | Reference | Measured | Ratio |\n|---|---|---|---|")
    for title, reference, measured in [
        ("Durable `update`, against the floor", floor, young),
        (f"Durable `update` after {large} nodes, against 100", young, old),
        (f"Open and read the present after {large} nodes, against {SMALL:,}", *present),
        (f"Open and read a random past state after {large} nodes, against {SMALL:,}", *past),
        (f"Merge two sides of 1,000 nodes on {large} shared nodes, against {SMALL:,}", *merges),
        (
            f"Merge and write among three lagging writers after {3 * lagging_rounds:,} nodes, against 150",
            *lagging_writers(lagging_rounds),
        ),
    ]:
        print(f"| {title} | {reference * 1000:.2f} ms | {measured * 1000:.2f} ms | {measured / reference:.2f} |")
    for title, reference, measured in [
        (f"Disk for a step after {large} nodes, against {SMALL:,}", *disk),
        ("Disk for a step, against its JSON", json_bytes, disk[1]),
    ]:
        print(f"| {title} | {reference:,.0f} B | {measured:,.0f} B | {measured / reference:.2f} |")


if __name__ == "__main__":
    main()
