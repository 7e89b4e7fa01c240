"""What is too large is refused before it is worked on. The work would break the cap on memory, or never end."""

import random
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest

from flowstate.edge import Append, Replica
from flowstate.proto import values
from flowstate.sync.document.json_form import from_json

PROGRAM = """
import resource
import numpy as np
from flowstate.edge import *
from flowstate.integrations.tools import Toolbox
from flowstate.memory import Memory

def doubled(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value

MIB = bytes(1 << 20)
huge = np.broadcast_to(np.uint8(0), 1 << 30)
VALUES = {
    "bytes": [MIB] * 1500,
    "characters of four bytes": ["\\U0001f600" * (1 << 18)] * 1000,
    "arrays": [np.zeros(1 << 17)] * 1500,
    "integers": [1 << (8 << 20)] * 1500,
    "lists": doubled(40, lambda v: [v, v]),
    "lists that would just fit in bytes": doubled(26, lambda v: [v, v]),
    "tuples": doubled(40, lambda v: (v, v)),
    "dicts": doubled(40, lambda v: {"a": v, "b": v}),
    "empty rows": np.empty((1 << 40, 0), "S1"),
    "a view": np.broadcast_to(0.0, 1 << 40),
}
WAYS = {
    "assigned": lambda flow, v: flow.update({"k": v}),
    "in a dict": lambda flow, v: flow.update({("a", "b"): {"k": v}}),
    "Atomic": lambda flow, v: flow.update({"k": Atomic(v)}),
    "Append": lambda flow, v: flow.update({"k": Append(1, v)}),
    "Add": lambda flow, v: flow.update({"k": Add(v)}),
    "Discard": lambda flow, v: flow.update({"k": Discard(v)}),
    "Text": lambda flow, v: flow.update({"k": Text(v)}),
    "meta": lambda flow, v: flow.update({}, meta={"k": v}),
    "meta of a rewind": lambda flow, v: flow.rewind("root", meta={"k": v}),
    "Redaction.value": lambda flow, v: Redaction().value(v),
    "a tool's argument": lambda flow, v: Memory(flow).tool(lambda given: None, name="t")(v),
    "a message": lambda flow, v: Memory(flow).add({"role": "user", "content": [{"type": "data", "data": v}]}),
}
DELTAS = {
    "many items": {"k": Append(*[MIB] * 1500)},
    "many keys": dict.fromkeys(range(1500), MIB),
    "many leaves": {"k": dict.fromkeys(range(1500), MIB)},
    "many records": {"k": Append(*[0] * 200_001)},
    "many small dicts": doubled(19, lambda v: {"a": v, "b": v}),
    "many inline bytes": {"k": Append(*[bytes(16_000)] * 60_000)},
    "many tensors": {"k": Append(*[huge] * 100)},
}

def refused(name, kind, work, *arguments):
    try:
        work(*arguments)
    except kind:
        return
    raise SystemExit(f"{name} was taken")

resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for redact in None, Redaction():
    with Replica(":memory:", redact=redact) as replica:
        flow = replica.flow("f")
        for name, value in VALUES.items():
            for way, write in WAYS.items():
                refused((name, way), LimitExceeded, write, flow, value)
            refused((name, "Increment"), InvalidValue, flow.update, {"k": Increment(value)})
            refused((name, "a name"), InvalidValue, replica.flow, value)
            assert "the limit is" in str(Toolbox(replica).call("flowstate_update", {"changes": value}))
        for name, delta in DELTAS.items():
            if not (redact and name == "many inline bytes"):  # redaction may shorten them, so it must read them
                refused(name, LimitExceeded, flow.update, delta)
        refused("a search", LimitExceeded, flow.erase, "x" * (2 << 20))
        assert flow.get().id == "root"
        memory = Memory(replica.flow("calls"))
        assert memory.tool(lambda: VALUES["lists"], name="t")() is VALUES["lists"]  # the call did happen
"""


def test_too_much_is_refused_under_a_cap_on_memory():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


def test_measuring_never_gives_more_than_encoding():
    rng = random.Random(5)
    leaves = [None, True, 0, 127, 128, -33, 2**64, -(10**50), 0.5, "", "ab", "é😀\ud800" * 20, b"xy", Decimal("1.5")]
    made = [*leaves, np.zeros(9), np.int8(1)]
    for _ in range(300):
        items = rng.choices(made, k=rng.randrange(4))
        value = rng.choice([items, tuple(items), dict(enumerate(items)), [rng.choice(leaves)] * 40])
        assert values.measure(value) <= len(values.encode(value))
        made.append(value)


def test_a_value_may_hold_one_object_many_times():
    row = [{"free": True}] * 100
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        flow.update({"grid": [row] * 100, "cells": dict.fromkeys(range(100), row[0]), "log": Append(row, row)})
        assert flow.get() == {"grid": [row] * 100, "cells": dict.fromkeys(range(100), row[0]), "log": [row, row]}


def test_a_huge_int_in_a_set_does_not_stop_the_test_for_a_checkpoint():
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        assert flow.get(flow.update({"k": [{10**5000}]})) == {"k": [{10**5000}]}


def test_a_short_json_form_cannot_stand_for_a_huge_array():
    with pytest.raises(ValueError, match="only numbers"):
        from_json({"$array": {"dtype": "S1000000000", "shape": [100], "data": ["a"] * 100}})
