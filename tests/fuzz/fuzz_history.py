"""A small fleet with every kind of node and value, the same on each run, and quick ways back to a known state."""

import random
import sqlite3
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import numpy
from direct_network import DirectFleet

from flowstate.edge import DELETE, Add, Append, Atomic, Discard, FlowStateError, Increment, Text
from flowstate.sync.environment import Environment

VALUES = [2**70, (1, "é"), {1, 2}, datetime(2026, 1, 2, tzinfo=UTC), date(2026, 1, 2), Decimal("1.5"), UUID(int=7)]
VALUES += [numpy.arange(4.0).reshape(2, 2), numpy.int16(3), numpy.zeros(1, [("a", "u1"), ("b", "U2")]), {1.5: b"x"}]


def environment(**more):
    return Environment(clock=lambda: 1.8e9, random=random.Random(1).randbytes, **more)


def populated(folder):
    """The fleet and its devices ann and bob. Bob has not synced since their common start."""
    fleet = DirectFleet(folder, environment())
    ann, bob = fleet.device("ann"), fleet.device("bob")
    flow = ann.flow("trip")
    flow.update({"hotel": {"id": 1, "nights": 2}, "n": Increment(1), "log": Append("a"), "note": Text("one two")})
    bob.flow("trip"), ann.sync(), bob.sync()
    flow.update({"tags": Add("x", "y"), "values": Atomic(VALUES), "mail": "jane@example.com"}, meta={"tool": "book"})
    kept = flow.update({"hotel": {"id": 2, "nights": 2}, "note": Text("one 2 two"), "tags": Discard("x")})
    flow.update({"hotel": DELETE, "n": 5})
    flow.rewind(kept)
    flow.branch("plan-b").update({"boat": True})
    flow.merge("plan-b"), flow.erase("jane@example.com")
    ann.flow("large").update({"text": "x" * 16_400, "tensor": numpy.zeros(2100)})
    ann.sync()
    bob.flow("trip").update({("hotel", "id"): 3, "n": Increment(0.5), "log": Append("b"), "note": Text("one two 3")})
    bob.flow("other").update({"tensor": numpy.ones(2100)})
    bob.flow("other").update({"mail": "joe@example.com"}), bob.flow("other").erase("joe@example.com")
    bob.follow("*")
    gone = fleet.device("gone")
    gone.flow("trip").update({"z": 1}), gone.sync(), fleet.cloud.revoke("gone")
    return fleet, ann, bob


def frozen(holder):
    """For `Environment(connect=…)`: each call gives the holder's database as it is now, in memory."""
    data = bytearray(holder.host.database._connection.serialize())
    data[18:20] = b"\x01\x01"  # no write-ahead log

    def connect(path):
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        connection.deserialize(data)
        return connection

    return connect


def read_all(flow):
    with suppress(FlowStateError):
        state = flow.get()
        return state.to_dict(), state.conflicts, [(node.operations, node.meta) for node in flow.history()]
