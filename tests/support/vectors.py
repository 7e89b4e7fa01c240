"""Makes the format's test vectors. Running it rewrites those of format 2; format 1's are frozen."""

import json
import random
import tempfile
from array import array
from contextlib import closing
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from direct_network import DirectFleet
from oracle import Oracle
from raw_nodes import copy_nodes, edits_of_version_1, seeded_replica

from flowstate.edge import (
    DELETE,
    Add,
    Advance,
    Allot,
    Append,
    Discard,
    Give,
    Increment,
    Insert,
    Max,
    Min,
    Move,
    Patch,
    Remove,
    Spend,
    Text,
)
from flowstate.proto import values
from flowstate.proto.value_types.typed_value import TypedValue
from flowstate.sync.document.json_form import to_json
from flowstate.sync.environment import Environment

FILE = Path(__file__).parents[2] / "docs" / "format-vectors.json"
VALUES = [
    *(2**64, -(2**70), -0.0, "\udc80", (1, "a"), {2, 1}, {1: None}, date(2026, 1, 2), Decimal("1.10"), UUID(int=1)),
    *(datetime(2026, 1, 2, 3, 4, 5, tzinfo=timezone(timedelta(hours=2))), np.array([[1, 2]], dtype="<i2")),
]


VALUES_2 = [
    *(
        frozenset({2, 1}),
        timedelta(-1, 2, 3),
        bytearray(b"hi"),
        memoryview(b"abcd").cast("H", [1, 2]),
        array("l", [-2]),
    ),
    datetime(2026, 1, 2, tzinfo=ZoneInfo("Europe/Rome")),
    TypedValue("Goal", {"x": 1.5, "mode": TypedValue("Mode", "BUSY")}),
]
FILE_2 = FILE.with_name("format-2-vectors.json")


@edits_of_version_1()
def history():
    """Two writers apart, a merge, and a rewind against a later write."""
    one, other = (seeded_replica(seed, clock=lambda: 1_767_225_600.0).flow("trip") for seed in "ab")
    start = {"hotel": {"id": "H-17", "nights": 2}, "note": Text("pack a coat"), "tags": {"work"}}
    one.update(start, meta={"tool": "book"}, origin="tool", checkpoint=True)
    copy_nodes(one, other)
    other.get()

    def write(flow, delta):
        return flow.update(delta, checkpoint=False)

    write(one, {"hotel": DELETE, "spent": Increment(0.1), "log": Append("a1"), "note": Text("pack a warm coat")})
    write(one, {"log": Append("a2"), "tags": Discard("work"), "seat": "12A"})
    write(other, {"hotel": {"id": "H-17", "nights": 3}, "spent": Increment(2), "log": Append("b1", "b2")})
    write(other, {"note": Text("pack a red coat, é😀"), "tags": Add("work", "rail"), "seat": "3C"})
    copy_nodes(other, one)
    merged = one.get().id
    write(one, {"spent": Increment(50), "note": Text("do not " + one.get()["note"])})
    copy_nodes(one, other)
    one.rewind(merged)
    write(other, {"spent": Increment(7), "note": Text(other.get()["note"] + "!")})
    copy_nodes(other, one)
    return one, [*(node.id for node in one.history()), merged, one.get().id]


def texts():
    """Equal edits, lines added at one place, an edit of their merge, a conflict, and a rewind against an edit."""
    flow, states = seeded_replica("c", clock=lambda: 1_767_225_600.0).flow("notes"), []

    def apart(*sides):
        start = flow.get().id
        for side in sides:
            flow.update(start, {"note": Text(side)}, checkpoint=False)
        states.append(flow.get().id)
        return flow.get()["note"]

    apart("dose 10 mg\n")
    merged = apart("give 100 mg\nat noon\n", "dose 100 mg\nwith food\n")
    apart(merged.replace("100", "150"), merged.replace("100", "200"))
    apart("pay 100")
    apart("pay 150")
    flow.rewind(states[-2])
    flow.update(states[-1], {"note": Text("pay 155")}, checkpoint=False)
    return flow, [*states, flow.get().id]


def combining():
    """Shares, progress and patches from two writers apart; then one cell patched twice, and an overdraft."""
    one, other = (seeded_replica(seed, clock=lambda: 1_767_225_600.0).flow("depot") for seed in "de")
    first, second = (flow.replica.key[:12] for flow in (one, other))  # their names until they join a fleet
    stages, states = ("open", "claimed", "done"), []

    def apart(*deltas):
        copy_nodes(one, other)
        for flow, delta in zip((one, other), deltas, strict=False):
            flow.update(flow.get().id, delta, checkpoint=False)
        copy_nodes(other, one)
        states.append(one.get().id)

    apart({"bolts": Allot({first: 10, second: 5}), "task": "open", "map": np.zeros((2, 3), "<i2")})
    apart(
        {"bolts": Give(3, second), "task": Advance("done", stages), "map": Patch(np.s_[:, 0], [1, 2]), "top": Max(2)},
        {"bolts": Spend(4), "task": Advance("claimed", stages), "map": Patch(np.s_[1, 1:], 3), "top": Max(2.5)},
    )
    apart(
        {"bolts": DELETE, "map": Patch((0, 0), 7), "low": Min(1)},
        {"bolts": Spend(2), "map": Patch(0, 8), "low": Min("a")},
    )
    return one, states


def claims():
    """A write that the next grant had seen, one that it had not, and a rewind that undoes no decision."""
    environment = Environment(clock=lambda: 1_767_225_600.0, random=random.Random(2).randbytes)
    with tempfile.TemporaryDirectory() as folder, closing(DirectFleet(Path(folder), environment)) as fleet:
        one, other = (fleet.device(name).flow("depot") for name in ("robot-1", "robot-2"))
        lease = one.claim("task", ttl_s=60)
        states = [lease.update({"task": "begun", "n": Increment(1)}, checkpoint=False)]
        lease.renew()
        one.replica.sync()
        states.append(lease.update({"task": "done by 1", "n": Increment(10)}, checkpoint=False))
        fleet.cloud.break_claim("depot", "task")
        other.claim("task").update({"task": "done by 2"}, checkpoint=False)
        for flow in other, one:
            flow.replica.sync()
        states += [one.get().id, one.rewind(states[1])]
        found = described(one, states)
        oracle = Oracle(one)
        for state in found["states"]:
            assert oracle.state(state["id"])[0] == state["values"]
            state |= {"stale": sorted(node.hex() for node in oracle.stale), "leases": sorted(oracle.leases)}
        return {"fleet_key": fleet.cloud.fleet, **found}


def lists():
    """Concurrent first edits, two moves of one item, a move against a removal, and an edit against an assignment."""
    flow, states = seeded_replica("e", clock=lambda: 1_767_225_600.0).flow("routes"), []
    for sides in (
        [["a", "b", "c"]],
        [Append("d")],
        [Insert(1, "x", "y"), Remove(2), Move(3, 0)],
        [Move(0, 1), Move(0, 4)],
        [["p", "q", "r"]],
        [Move(0, 2), Remove(0)],
        [Insert(0, "s"), ["t"]],
    ):
        start = flow.get().id
        for side in sides:
            flow.update(start, {"route": side}, checkpoint=False)
        states.append(flow.get().id)
    return flow, states


def format_2():
    encoded = [{"json": to_json(value), "hex": values.encode(value).hex()} for value in VALUES_2]
    return {
        "claims": claims(),
        "values": encoded,
        **described(*texts()),
        "combining": described(*combining()),
        "lists": described(*lists()),
    }


def conversation(folder):
    environment = Environment(clock=lambda: 1_767_225_600.0, random=random.Random(1).randbytes)
    with closing(DirectFleet(folder, environment)) as fleet:
        token, device = fleet.cloud.invite(), fleet.device("robot-1", join=False)
        device.join(token, name="robot-1")
        ids = [device.flow("trip").update({"n": Increment(n)}, checkpoint=False) for n in (1, 2)]
        device.sync()
    messages = [data.hex() for pair in zip(fleet.requests, fleet.replies, strict=True) for data in pair]
    return {"fleet_key": fleet.cloud.fleet, "token": token, "nodes": ids, "messages": messages}


def plain(value):
    if type(value) is np.ndarray:
        return value.tolist()
    return sorted(value) if type(value) is set else "DELETE" if value is DELETE else value


def make():
    with tempfile.TemporaryDirectory() as folder:
        talk = conversation(Path(folder))
    encoded = [{"python": ascii(value), "hex": values.encode(value).hex()} for value in VALUES]
    return {"values": encoded, **described(*history()), "conversation": talk}


def described(flow, states):
    nodes = [
        next(flow.internal.flow.sealed(at, at))[1]
        for at in (flow.internal.position_of(node.id) for node in flow.history())
    ]
    return {
        "nodes": [
            {
                "id": n.id.hex(),
                "header": n.header.encode().hex(),
                "body": n.body.hex(),
                "signature": n.signature and n.signature.hex(),
            }
            for n in nodes
        ],
        "states": [
            {
                "id": state.id,
                "values": {key: plain(value) for key, value in state.items()},
                "conflicts": {
                    ".".join(path): [plain(c.value) for c in found] for path, found in state.conflicts.items()
                },
            }
            for state in map(flow.get, states)
        ],
    }


if __name__ == "__main__":
    FILE_2.write_text(json.dumps(format_2(), indent=1) + "\n")
