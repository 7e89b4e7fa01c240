import random
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pytest

from flowstate.edge import DELETE, Add, Append, Discard, Increment, InvalidValue, Replica, Text, UsageError

BACKGROUND = {f"setting_{number}": f"value {number}" for number in range(300)}


def marks(deltas, **options):
    """Whether each update after the first is a checkpoint."""
    with Replica(":memory:", **options) as replica:
        flow = replica.flow("x")
        return [flow.node(flow.update(delta)).checkpoint for delta in deltas][1:]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("H-17", "H-18"),
        ("The hotel is booked under HB-48213 for two guests", "The hotel is booked under HB-48214 for two guests"),
        ({"hotel": {"booking_id": 48213}}, {"hotel": {"booking_id": 48214}}),
        (100, 200),
        (5e9, 5e7),
        (3.0, -3.0),
        (1.0, float("nan")),
        (True, False),
        ("searching", "paying"),
        (None, 7),
        (7, DELETE),
        ([1.0, 20.0, 3.0], [1.0, 90.0, 3.0]),
        (np.ones(5000), np.ones(5000) * 10),
        (Text("go to gate B-12"), Text("go to gate C-40")),
    ],
)
def test_a_real_change_is_noticed_among_many_variables_and_beside_a_large_one(before, after):
    start = {**BACKGROUND, "page": "many words " * 5000, "scan": np.full(50_000, 1e9), "x": before}
    assert marks([start, {"x": after}]) == [True]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("H-17", "H-17"),
        (100, 104),
        (0.001, -0.002),
        (float("nan"), float("nan")),
        ("we are still waiting for the hotel to answer", "we are still waiting for the hotel to reply"),
        ("2027-04-03T10:00:00Z", "2027-04-03T10:00:05Z"),
        (np.ones(5000), np.ones(5000) * 1.01),
        ({"_request": "r-1001"}, {"_request": "r-1002"}),
    ],
)
def test_a_small_change_folds(before, after):
    assert marks([{"x": before}, {"x": after}]) == [False]


def test_no_changed_id_is_lost_to_a_hash_collision():
    assert all(marks({"order": f"ORD-{number}"} for number in range(800)))


def test_slow_drift_adds_up():
    found = marks([{"level": 100}, *({"level": Increment(5)} for _ in range(70))])
    assert [105 + 5 * step for step, marked in enumerate(found) if marked] == [195, 380]


def test_a_growing_log_neither_makes_checkpoints_nor_hides_them():
    ticks = [{"log": Append(f"tick {number}: all is well")} for number in range(300)]
    found = marks([{"hotel": "H-17", "log": Append("tick 0: all is well")}, *ticks, {**ticks[0], "hotel": "H-9"}])
    assert found == [False] * 300 + [True]
    assert any(marks(ticks + [{"log": Append("motor fault on axle A-2")}] * 3)[-3:])


def test_the_threshold_and_the_caller_decide():
    deltas = [{"x": 100}, {"x": 110}, {"x": 1000}]
    assert marks(deltas) == [False, True]
    assert marks(deltas, checkpoint_threshold=0.999) == [True, True]
    assert marks(deltas, checkpoint_threshold=0) == [False, False]
    for wrong in (1.5, -1, "high", float("nan")):
        with pytest.raises(InvalidValue, match="checkpoint_threshold"):
            Replica(":memory:", checkpoint_threshold=wrong)
    with Replica(":memory:") as replica:
        flow = replica.flow("x")
        nodes = [
            flow.update({"x": 1}),
            flow.update({"x": 1}, checkpoint=True),
            flow.update({"x": 100}, checkpoint=False),
            flow.update({"x": 1000}, non_deterministic=True),
            flow.update({}),  # the first that may mark what those two changed
        ]
        assert [node.id for node in flow.checkpoints()] == [nodes[0], nodes[1], nodes[4]]
        assert [flow.get(node)["x"] for node in nodes] == [1, 1, 100, 1000, 1000]


def test_after_a_rewind_the_comparison_is_with_the_checkpoint_in_effect():
    with Replica(":memory:") as replica:
        flow = replica.flow("x")
        first = flow.update({"hotel": "H-17"})
        flow.update({"hotel": "H-9"})
        flow.rewind(first)
        assert [flow.node(flow.update({"hotel": name})).checkpoint for name in ("H-17", "H-9")] == [False, True]


def test_writers_that_lag_behind_each_other_do_not_read_the_history_again(monkeypatch):
    with Replica(":memory:") as replica:
        writers = [replica.flow("x") for _ in range(3)]
        writers[0].update({"x": 100})
        monkeypatch.setattr(type(writers[0]), "history", lambda *_, **__: pytest.fail("the history was read"))
        nodes = [writers[turn % 3].update({"x": 100 if turn < 6 else 900}) for turn in range(1, 9)]
        assert [writers[0].node(node).checkpoint for node in nodes] == [False] * 5 + [True, False, False]


def test_an_embedder_compares_text_by_meaning():
    def embedder(texts):
        return [[1.0, 0.0] if text in ("car", "automobile") else [0.0, 1.0] for text in texts]

    deltas = [{"by": "car"}, {"by": "automobile"}, {"by": "boat"}]
    assert marks(deltas, checkpoint_embedder=embedder) == [False, True]
    with pytest.raises(UsageError, match="embedder"):
        marks(deltas, checkpoint_embedder=lambda texts: [])


def test_every_kind_of_value_can_follow_every_other():
    odd = [
        10**5000, -(10**400), float("inf"), Decimal("NaN"), Decimal("1e999"), "\ud800", b"\xff", "", [], (), {}, set(),
        {10**5000}, [10**5000, "a"], [[None]], {1.5: 2}, date.min, datetime.max, np.float32(1), np.array(2),
        np.full(99, np.inf), np.arange(999), np.ones(99, complex), list(range(99)), Text("a"), np.zeros((0, 3)),
    ]  # fmt: skip
    assert any(
        marks(
            {f"x{n}": value for n, value in enumerate(odd[shift:] + odd[:shift])}
            for turn in range(len(odd))
            for shift in (0, turn)
        )
    )


def test_a_restart_changes_no_decision(tmp_path):
    rng = random.Random(1)
    choices = [
        lambda: {"level": Increment(rng.uniform(-5, 9))},
        lambda: {"pose": {"x": rng.uniform(10, 22), "y": rng.uniform(10, 22)}},
        lambda: {"pose": DELETE} if rng.random() < 0.2 else {},
        lambda: {"log": Append(*rng.choices(["all is well", "all is quiet", "fault F-17"], k=rng.choice([1, 5])))},
        lambda: {"seen": rng.choice([Add, Discard])(rng.randrange(4))},
        lambda: {"note": Text(" ".join(rng.sample("abcdef", 4)))},
    ]
    deltas = [rng.choice(choices)() for _ in range(160)]
    restarted = []
    for start in range(0, len(deltas), 2):
        with Replica(tmp_path, durability="normal") as replica:
            flow = replica.flow("x")
            restarted += [flow.node(flow.update(delta)).checkpoint for delta in deltas[start : start + 2]]
    assert restarted[1:] == marks(deltas)
    assert 15 < sum(restarted) < 80


def test_rewinds_change_no_decision_from_that_on_the_path_alone():
    rng = random.Random(2)
    with Replica(":memory:") as replica:
        flow = replica.flow("x")
        paths, marked = {flow.update({"level": 100}): [{"level": 100}]}, []
        for _ in range(60):
            delta = rng.choice([{"level": Increment(30)}, {"level": Increment(-9)}, {"seen": Add(rng.randrange(3))}])
            path = [*paths[flow.base], delta]
            paths[node := flow.update(delta)] = path
            marked.append(flow.node(node).checkpoint)
            assert marked[-1] == marks(path)[-1]
            if rng.random() < 0.6:
                target = rng.choice(list(paths)[-12:])
                paths[flow.rewind(target)] = paths[target]
    assert 5 < sum(marked) < 40
