from datetime import date

import numpy as np
import pytest

from flowstate.edge import DELETE, Increment, InvalidValue, Redaction, Replica, Text


@pytest.fixture
def replica():
    with Replica(":memory:") as replica:
        yield replica


@pytest.mark.parametrize(
    ("start", "amount", "total"),
    [
        (np.linalg.norm([3, 4]), 1.0, 6.0),
        (np.float32(0.5), np.float16(1), 1.5),
        (np.uint8(255), np.uint8(1), 256),
        (np.int64(2**63 - 1), 1, 2**63),
        (np.array(2), np.array(0.5), 2.5),
        (np.longdouble(1), np.longdouble(2), 3.0),
    ],
)
def test_a_numpy_number_can_be_incremented(replica, start, amount, total):
    flow = replica.flow("f")
    assigned = flow.update({"n": start, "in": {"n": start}})
    flow.update({"n": Increment(amount), "in": {"n": Increment(amount)}})
    state = flow.get()
    assert state == {"n": total, "in": {"n": total}} and type(state["n"]) is type(total)
    assert type(flow.get(assigned)["n"]) is type(start)


def test_concurrent_increments_of_a_numpy_number_all_count(replica):
    replica.flow("f").update({"n": np.float64(5)})
    for n, flow in enumerate([replica.flow("f") for _ in range(3)], 1):
        flow.update({"n": Increment(n)})
        flow.update({"n": Increment(10)})
    flow.get()
    flow.update({"n": Increment(100)})
    assert flow.get() == {"n": 141.0} and not flow.get().conflicts


@pytest.mark.parametrize("other", [np.float64(7), 7, "seven"])
def test_an_increment_never_ends_a_conflict_of_a_numpy_number(replica, other):
    one, two = replica.flow("f"), replica.flow("f")
    one.update({"n": np.float64(5)})
    two.update({"n": other})
    one.get()
    with pytest.raises(InvalidValue, match="Resolve it first"):
        one.update({"n": Increment(1)})
    assert len(one.get().conflicts[("n",)]) == 2


@pytest.mark.parametrize(
    "value", [np.True_, np.float64("nan"), np.timedelta64(5, "ns"), np.datetime64(5, "ns"), np.complex64(1), np.ones(1)]
)
def test_other_numpy_values_are_not_numbers(replica, value):
    flow = replica.flow("f")
    flow.update({"n": value})
    for delta in {"n": Increment(1)}, {"m": Increment(value)}:
        with pytest.raises(InvalidValue, match=r"(?i)increment"):
            flow.update(delta)


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (np.argmax([0, 1]), 1),
        (np.uint8(7), 7),
        (np.str_("a\0"), "a\0"),
        (np.bytes_(b"a\0"), b"a\0"),
        ((np.int32(1), date(2026, 1, 1)), (1, date(2026, 1, 1))),
    ],
)
def test_a_numpy_key_is_the_python_key_that_it_equals(replica, given, plain):
    flow = replica.flow("f")
    flow.update({("cells", given, "hits"): 1})
    flow.update({("cells", plain, "hits"): Increment(1)})
    state = flow.get()
    assert repr(state["cells"]) == repr({plain: {"hits": 2}})
    assert given in state.view("cells") and state.view("cells")[given] == state.view("cells", given) == {"hits": 2}
    flow.update({("cells", given): DELETE})
    assert flow.get() == {"cells": {}}
    assert flow.erase(path=("cells", given)).records


def test_a_numpy_string_is_a_text(replica):
    flow = replica.flow("f")
    assert flow.get(flow.update({"t": Text(np.str_("north"))})) == {"t": "north"}


@pytest.mark.parametrize("pattern", ["pins.7", ("pins", 7), ("pins", np.int8(7))])
def test_a_redacted_path_covers_its_numpy_key(pattern):
    with Replica(":memory:", redact=Redaction([pattern])) as replica:
        flow = replica.flow("f")
        for delta in {("pins", np.int64(7)): 1234}, {"pins": {np.int64(7): 1234}}:
            assert flow.get(flow.update(delta)) == {"pins": {7: "[redacted]"}}


def test_a_dict_with_numpy_keys_merges_key_by_key(replica):
    replica.flow("f").update({"counts": dict(zip(*np.unique([3, 3, 8], return_counts=True), strict=True))})
    one, two = replica.flow("f"), replica.flow("f")
    one.update({("counts", np.int64(3)): Increment(1)})
    two.update({"counts": {np.int64(3): np.int64(2), np.int64(8): Increment(5)}})
    assert repr(one.get()["counts"]) == "{3: 3, 8: 6}" and not one.get().conflicts
