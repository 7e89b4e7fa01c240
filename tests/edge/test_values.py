import random
from collections import OrderedDict
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

from flowstate.edge import DELETE, Add, Append, Atomic, Discard, Increment, InvalidValue, LimitExceeded, Replica, Text
from flowstate.proto import values
from flowstate.sync.document import cache_codec as snapshots
from flowstate.sync.document.text.diff import splices
from flowstate.sync.document.text.weave import spliced


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


VALUES = [
    *(None, True, 0, -(2**63), 2**64, -(10**400), float("nan"), float("-inf"), -0.0, "", "a\0b", "\udc80\ud83d\ude00"),
    *(b"\xc1\x93", [], (), set(), {}, [1, (2, {3})], {(1, "a"), None}, {1: "a", "b": 2, (1, 2): {}}, {True: 1, 0.5: 2}),
    *(datetime(2026, 1, 2, 3, 4, 5, 6), datetime(1, 1, 1, tzinfo=UTC), date(2026, 2, 28), Decimal("1.10"), UUID(int=5)),
    *(
        datetime(2026, 1, 2, fold=1, tzinfo=timezone(timedelta(hours=-3.5))),
        Decimal("-NaN"),
        nested(60, lambda v: (v,)),
    ),
    *(np.float32(1.5), np.float64(2), np.bool_(True), np.datetime64("2026-01-02"), np.array(3), np.zeros((0, 3))),
    *(np.arange(6, dtype=">i2").reshape(2, 3).T, np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]), np.str_("é")),
    *(np.arange(100_000.0), "é" * 200_000, list(range(20_000)), {f"k{n:05}": n for n in range(5000)}, {"x" * 20_000}),
]


def fingerprint(value):
    return type(value), repr(value), value.tobytes() if isinstance(value, np.ndarray) else None


def test_values_come_back_with_their_type_after_a_restart(tmp_path):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        for n, value in enumerate(VALUES):
            flow.update({n: value, "all": Append(value)}, meta={"v": [value]})
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        state, history = flow.get(), flow.history()
    for n, value in enumerate(VALUES):
        if type(value) is dict and 1 in value:
            assert state[n] == value
        elif type(value) is set:
            assert state[n] == state.view("all")[n] == value
        else:
            assert fingerprint(state[n]) == fingerprint(value)
            assert fingerprint(state.view("all")[n]) == fingerprint(history[n].meta["v"][0]) == fingerprint(value)


circular = []
circular.append(circular)


@pytest.mark.parametrize(
    ("delta", "message"),
    [
        ({"a": {"b": [1, object()]}}, r"\['a'\]\['b'\]\[1\]: object is not a supported"),
        ({"a": OrderedDict()}, "OrderedDict"),
        ({"a": [Increment(1)]}, "Increment"),
        ({"a": np.array([object()])}, "dtype object"),
        ({"a": circular}, "holds itself"),
        ({"a": nested(70, lambda v: {"k": v})}, "levels deep"),
        ({"k" * 5000: 1}, "longer than"),
        ({(): 1}, "cannot be a path"),
        ({1.5: 1}, "cannot be a path"),
        ({"n": Increment(float("inf"))}, "finite"),
        ({"n": Increment(True)}, "an int or"),
        ({"text": Increment(1)}, "holds a str, not a number"),
        ({"n": Append(1)}, "not a list"),
        ({("text", "below"): 1}, "not a dict"),
        ({("whole", "k"): 2}, "stored as one value"),
        ({"s": Add([1])}, "cannot be an element"),
        ({"s": Add(np.timedelta64(1, "s"))}, "cannot be an element"),
        ({"t": Text(5)}, "takes a str"),
        ([("k", 1)], "a delta is a dict"),
    ],
)
def test_an_impossible_delta_names_its_cause_and_writes_nothing(delta, message):
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        before = flow.update({"n": 1, "text": "x", "whole": Atomic({"k": 1})})
        with pytest.raises(InvalidValue, match=message):
            flow.update({"fine": 1, **delta} if type(delta) is dict else delta)
        assert flow.get().id == before


def test_an_oversized_value_is_refused(monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUE_BYTES", 1000)
    with Replica(":memory:") as replica, pytest.raises(LimitExceeded, match=r"\['a'\].*limit is 1000"):
        replica.flow("f").update({"a": np.zeros(1000)})


def test_changing_a_value_passed_in_or_read_out_changes_nothing():
    with Replica(":memory:") as replica:
        flow, given = replica.flow("f"), {"l": [1], "a": np.zeros(2)}
        state = flow.get(flow.update({"k": given}))
        for value in given, state["k"], state.to_dict()["k"]:
            value["l"].append(2)
            value["a"][0] = 9
        assert (state["k"]["l"], state["k"]["a"].tolist()) == ([1], [0, 0])


def test_entries_of_one_delta_apply_in_order():
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        flow.update({"a": {"t": Text("one"), "gone": 1}, "none": None})
        flow.update(
            {("a", "x"): 1, "a": {"n": 1, "t": Text("two")}, ("a", "n"): Increment(2), ("a", "t"): Text("three")}
        )
        flow.update({("none", "k"): 1, ("no", "such"): DELETE, "e": Append(), "f": Add(), "g": Discard(1)})
        assert flow.get() == {"a": {"n": 3, "t": "three"}, "none": {"k": 1}, "e": [], "f": set()}


def test_a_view_reads_a_long_list_like_a_list():
    with Replica(":memory:") as replica:
        flow, wanted = replica.flow("f"), list(range(-3, 700))
        flow.update({"a": {"l": wanted[:3]}})
        for start in range(0, 700, 7):
            flow.update({("a", "l"): Append(*range(start, start + 7)), "pad": "x" * 2000})
        view = flow.get().view("a", "l")
        assert (len(view), view[-1], list(view), list(reversed(view))) == (703, 699, wanted, wanted[::-1])
        for part in slice(1, 300), slice(-5, None), slice(400, 2, -7), slice(5, 5), slice(None, None, 130):
            assert view[part] == wanted[part]


def test_equal_large_values_are_stored_once(tmp_path):
    scan = np.random.default_rng(0).random(130_000)
    with Replica(tmp_path) as replica:
        for n in range(10):
            replica.flow("f").update({n: scan})
    assert (tmp_path / "flowstate.db").stat().st_size < 1.5 * scan.nbytes


@pytest.mark.parametrize("length", [0, 10, 3000])
def test_splices_turn_one_text_into_the_other(length):
    rng = random.Random(length)
    for _ in range(200 if length < 100 else 5):
        old = rng.choices(["a", "bb", " ", "\n", "😀", ".", "word "], k=length)
        new = list(old)
        for _ in range(rng.randrange(6)):
            at = rng.randint(0, len(new))
            new[at : at + rng.randrange(3)] = rng.choices(["a", " ", "z\n"], k=rng.randrange(3))
        found = splices("".join(old), "".join(new))
        assert spliced("".join(old), found) == "".join(new)
        assert all(at + removed < later[0] for (at, removed, _), later in zip(found, found[1:], strict=False))  # noqa: RUF007


def test_numbers_that_refuse_comparison_leave_a_set_readable():
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        flow.update({"s": Add(Decimal(1), np.int64(1), np.int64(2))})
        assert sorted(map(int, flow.get()["s"])) == [1, 2]


@pytest.mark.parametrize(
    "equals",
    [
        [1, True, 1.0, Decimal("1.00"), np.int8(1)],
        [0.0, -0.0],
        ["a", np.str_("a")],
        [(1, "a"), (1.0, "a")],
        [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, 2, tzinfo=timezone(timedelta(hours=2)))],
    ],
)
def test_discard_takes_out_whatever_equals_its_element(equals):
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        for element in equals[:3]:
            flow.update({"s": Add(*equals, "other")})
            assert flow.get(flow.update({"s": Discard(element)}))["s"] == {"other"}


def test_discards_do_not_read_the_whole_set_each_time(monkeypatch):
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        flow.update({"s": set(range(2000))}, checkpoint=False)
        flow.update({"s": Discard(0)}, checkpoint=False)
        decoded, decode = [], values.decode
        monkeypatch.setattr(values, "decode", lambda data: (decoded.append(data), decode(data))[1])
        for n in range(1, 11):
            flow.update({"s": Discard(float(n))}, checkpoint=False)
        assert len(decoded) < 200
        assert flow.get()["s"] == set(range(11, 2000))


@pytest.mark.parametrize("value", [np.str_("a\0"), np.bytes_(b"\0")])
def test_a_numpy_string_that_would_lose_its_last_nul_is_refused(value):
    with pytest.raises(InvalidValue, match="drops the NULs"):
        values.encode(value)


HUGE = 10**5000


@pytest.mark.parametrize(
    "delta",
    [{HUGE: object()}, {"k": {HUGE: object()}}, {(HUGE, 0.5): 1}, {"k": Increment([HUGE])}, {HUGE**2: 1}],
    ids=range(5),
)
def test_a_refusal_that_names_a_huge_int_is_still_typed(delta):
    with Replica(":memory:") as replica, pytest.raises(InvalidValue, match="too large to show"):
        replica.flow("f").update(delta)


@pytest.mark.parametrize("keys", [("", 0), ("a", b"a"), (1, UUID(int=1)), (b"", "")])
def test_keys_of_two_types_with_one_hash_stay_apart(keys):
    assert hash(keys[0]) == hash(keys[1])
    with Replica(":memory:") as replica:
        for n, flow in enumerate([replica.flow("f"), replica.flow("f")]):
            flow.update({"k": dict.fromkeys(keys, n)})
        state = flow.get()
        assert (set(state["k"]), set(state.conflicts)) == (set(keys), {("k", key) for key in keys})
        assert set(snapshots.decode(snapshots.encode(state.internal.root)[0])[0].at(("k",)).suspects) == set(keys)
