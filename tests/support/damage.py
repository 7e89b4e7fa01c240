"""A device and an aggregator with a row in every table, and ways to damage their files."""

import random
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy
from bundles import history
from direct_network import DirectFleet
from oracle import canonical

from flowstate import audit
from flowstate.cloud import Aggregator
from flowstate.edge import Add, Append, Increment, Replica, Text
from flowstate.proto.parcels import Piece
from flowstate.sync.environment import Environment

SECRET = bytes(range(32))


class Site:
    """Folders that are built once. Bob's last three nodes are not acknowledged."""

    def __init__(self, folder, secret):
        self.folder, self.secret = folder, secret
        seeded = Environment(clock=lambda: 1.7e9, random=random.Random(1).randbytes)
        with closing(DirectFleet(folder, seeded)) as fleet:
            fleet.cloud.close()
            shutil.rmtree(folder / "cloud")
            fleet.cloud = Aggregator.create(
                folder / "cloud", "nats://127.0.0.1:1", secret=secret, durability="normal", environment=seeded
            )
            environment = replace(seeded, network=fleet)
            with Replica(folder / "bob", secret=secret, durability="normal", environment=environment) as bob:
                bob.join(fleet.cloud.invite(), "bob")
                self._fill(fleet, fleet.device("ann"), bob)
                self.truth = {"bob": everything(bob), "cloud": everything(fleet.cloud)}

    def _fill(self, fleet, ann, bob):
        flow = ann.flow("trip/1")
        first = flow.update({"mail": "jane@example.com", "n": Increment(1), "note": Text("one"), "tags": Add(1)})
        flow.update({"log": Append(*[f"{n:0400}" for n in range(130)])})  # a chunked body, a snapshot and a page
        flow.update({"scan": numpy.arange(40_000) % 7, "note": Text("one two")}, meta={"tool": "scan"})
        flow.branch("plan-b").rewind(first)
        flow.erase("jane@example.com")
        ann.flow("trip/2").update({"x": 1}), ann.flow("unfollowed").update({"y": 1})
        gone = fleet.device("gone")
        gone.flow("trip/2").update({"z": 1}), gone.sync(), fleet.cloud.revoke("gone")
        bob.follow("trip/*"), bob.flow("trip/1").update({"n": Increment(2)}, key="once")
        gone.flow("trip/2").erase(path="z"), audit.load(ann, history(gone))  # an erasure that waits
        for n in range(40):
            ann.flow("trip/2").update({"x": n})
        ann.sync(), bob.sync(), bob.flow("trip/1").update({"merged": True}), bob.sync(), bob.compact()
        early = ann.flow("trip/3")
        early.branch("side").update({"mail": "joe@example.com"}), early.erase("joe@example.com")
        for holder in fleet.cloud, bob:  # an erasure that comes before what it erases
            audit.load(holder, history(ann, "trip/3", state_id=early.get().id))
        self.unsent = [
            bob.flow("trip/1").update(delta)
            for delta in ({"n": Increment(4)}, {"photo": random.Random(2).randbytes(20_000)}, {"done": "last word"})
        ]
        for store in bob.host, fleet.cloud.host:
            with store.database.write():
                store.find("trip/1").chunks.receive(bytes(32), Piece(bytes(32), 9, 0, b"half"))

    def copy(self, name, target):
        shutil.rmtree(target, ignore_errors=True)
        return shutil.copytree(self.folder / name, target)

    def open(self, folder, environment=None):
        """By default it is offline."""
        kind = Aggregator if (folder / "fleet.key").exists() else Replica
        return kind(
            folder, secret=self.secret, durability="normal", environment=environment or Environment(network=Offline())
        )


class Offline:
    """A network, and its attachment, on which nothing ever arrives."""

    def attach(self, machine, url):
        return self

    def wait(self, done, timeout_s):
        return False

    wake = close = lambda self: None


class NetworkTo(DirectFleet):
    """Reaches an aggregator that exists already."""

    def __init__(self, cloud):
        self.cloud, self.requests, self.replies, self.dropped = cloud, [], [], []
        self.on_request = self.on_reply = lambda data: data


def handle(holder, name, branch):
    if isinstance(holder, Aggregator):
        return holder.flow(name, branch)
    flow = holder.flow(name, create=False)
    return flow if branch == "main" else flow.branch(branch)


def present(flow):
    state = flow.get()
    conflicts = {path: [(canonical(one.value), one.author) for one in sides] for path, sides in state.conflicts.items()}
    return state.id, canonical(state.to_dict()), conflicts


def past(flow):
    return [
        (node.id, node.author, node.undone, node.revoked, repr(node.operations), node.meta) for node in flow.history()
    ]


def everything(holder):
    """For each flow, branch and way of reading it, the result."""
    branches = [(name, branch) for name in holder.flows() for branch in handle(holder, name, "main").branches()]
    return {
        (name, branch, read): read(handle(holder, name, branch))
        for name, branch in branches
        for read in (present, past)
    }


def execute(folder, *statements):
    with closing(sqlite3.connect(folder / "flowstate.db")) as database, database:
        database.create_function("flip", 1, lambda data: flipped(data, len(data) // 2))
        for sql in statements:
            assert database.execute(sql).rowcount


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
