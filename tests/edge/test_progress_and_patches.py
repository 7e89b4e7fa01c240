"""Max, Min, Advance and Patch, and how the tools show them."""

from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from direct_network import DirectFleet

from flowstate.edge import (
    DELETE,
    UNREADABLE,
    Advance,
    Allot,
    Increment,
    InvalidValue,
    Max,
    Min,
    Patch,
    Redaction,
    Replica,
)

STAGES = "open", "claimed", "done"


@pytest.fixture
def flow(tmp_path):
    with Replica(tmp_path / "robot", durability="normal") as replica:
        yield replica.flow("f")


def apart(flow, *deltas):
    start = flow.get().id
    for delta in deltas:
        flow.update(start, delta)
    return flow.get()


def test_progress_never_goes_back(flow):
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    earlier = datetime(2026, 1, 1, 13, tzinfo=timezone(timedelta(hours=2)))
    start = flow.update({"task": "open", "best": 4})
    state = apart(
        flow,
        {"task": Advance("done", STAGES), "best": Max(3), "low": Min(np.float32(2.5)), "seen": Max(noon)},
        {"task": Advance("claimed", order=STAGES), "best": Max(1), "low": Min(7), "seen": Max(earlier)},
    )
    assert (state, state.conflicts) == ({"task": "done", "best": 4, "low": 2.5, "seen": noon}, {})
    assert flow.get(flow.update({"task": Advance("open", STAGES)}))["task"] == "done"
    assert flow.get(flow.update({"task": "open"}))["task"] == "open"
    assert flow.get(flow.rewind(start)) == {"task": "open", "best": 4}


def test_progress_on_different_scales_is_a_conflict(flow):
    state = apart(flow, {"x": Max(3)}, {"x": Min(1)}, {"x": Increment(2)})
    assert [side.value for side in state.conflicts["x",]] == [2, 3, 1]


@pytest.mark.parametrize("shape", [(6, 8), (200, 100), (600, 500)])
def test_patches_of_different_cells_merge_and_one_cell_conflicts(flow, shape):
    wanted = np.zeros(shape, "f4")
    start = flow.update({"grid": wanted})
    state = apart(flow, {"grid": Patch(np.s_[1:4, 5], [1, 2, 3])}, {"grid": Patch(np.s_[3], 3)})
    wanted[1:4, 5], wanted[3] = [1, 2, 3], 3
    assert np.array_equal(state["grid"], wanted) and not state.conflicts
    assert np.array_equal(flow.diff(start, state.id)["grid",].after, wanted)

    sides = apart(flow, *({"grid": Patch(([3, n], [5, 0]), n + 7)} for n in range(3))).conflicts["grid",]
    assert sorted(side.value[3, 5] for side in sides) == [7, 8, 9]
    assert all(side.value[:3, 0].tolist() == [7, 8, 9] for side in sides)
    assert all(flow.get(side.node)["grid"][3, 5] == side.value[3, 5] for side in sides)
    assert not flow.get(flow.update({"grid": Patch((3, 5), 0)})).conflicts
    assert not flow.get(flow.rewind(start))["grid"].any()


def test_a_patch_does_what_numpy_does(flow):
    rng, wanted = np.random.default_rng(1), np.zeros((30, 40, 5), ">i8")
    flow.update({"grid": wanted})
    mask = rng.random(wanted.shape) < 0.5
    for index in np.s_[..., 2], np.s_[::-3, 1:], mask, ([1, 1, -1], [2, 2, 0]), np.s_[-1, None], (0, 0, 0), np.s_[:]:
        wanted[index] = cells = rng.integers(1000, size=wanted[index].shape)
        assert np.array_equal(flow.get(flow.update({"grid": Patch(index, cells)}))["grid"], wanted)


def test_a_patch_of_a_replaced_array_is_shown(flow):
    flow.update({"same": np.zeros(3), "other": np.zeros(3)})
    state = apart(flow, {"same": np.ones(3), "other": np.ones(4)}, dict.fromkeys(("same", "other"), Patch(1, 5)))
    assert [side.value.tolist() for side in state.conflicts["same",]] == [[1, 5, 1], [1, 1, 1]]
    assert all(flow.get(side.node)["same"][1] == side.value[1] for side in state.conflicts["same",])
    assert state.conflicts["other",][1].value is UNREADABLE


@pytest.mark.parametrize("new", [{"x": 1}, np.ones(3), "gone"])
def test_assigning_the_dict_above_settles_a_patchs_conflict(flow, new):
    flow.update({("maps", "floor"): np.zeros(3)})
    state = apart(flow, {("maps", "floor"): new}, {("maps", "floor"): Patch(1, 5)})
    assert state.conflicts and not flow.get(flow.update({"maps": state["maps"]})).conflicts


def test_equal_first_arrays_and_their_patches_merge(flow):
    flow.update("root", {"grid": np.zeros(3), ("grid",): Patch(0, 1)})
    later = flow.update(flow.update("root", {"n": 1}), {"grid": np.zeros(3)})
    flow.update(later, {"grid": Patch(2, 3)})
    assert flow.get()["grid"].tolist() == [1, 0, 3] and not flow.get().conflicts


@pytest.mark.parametrize("deleted", [("maps", "floor"), ("maps",)])
def test_a_patch_against_the_deletion_of_its_array_is_a_conflict(flow, deleted):
    flow.update({("maps", "floor"): np.zeros(3)})
    state = apart(flow, {deleted: DELETE}, {("maps", "floor"): Patch(1, 5)})
    patch, deletion = state.conflicts[deleted]
    assert state["maps"]["floor"] is UNREADABLE and deletion.value is DELETE
    assert flow.get(patch.node)["maps"]["floor"].tolist() == [0, 5, 0]
    state = flow.get(flow.update({deleted: DELETE}))
    assert not state.get("maps") and not state.conflicts


@pytest.mark.parametrize("shape", [(4, 4), (90, 70), (700, 400)])
@pytest.mark.parametrize("restarts", [False, True])
def test_patches_make_the_checkpoints_that_whole_arrays_would(tmp_path, shape, restarts):
    grid, made = np.ones(shape, "f4"), {"patched": [], "whole": []}
    with Replica(tmp_path, durability="normal") as replica:
        for name in made:
            replica.flow(name).update({"grid": grid})
        for index, value in (np.s_[-1, 1], 1.1), (np.s_[:, 1:], 900), (np.s_[2, 2], 901), (np.s_[::2], -9000):
            grid[index] = value
            for name, change in ("patched", Patch(index, value)), ("whole", grid):
                flow = replica.flow(name)
                if restarts:
                    flow.internal.flow.forget()
                made[name].append(flow.node(flow.update({"grid": change})).checkpoint)
    assert made["patched"] == made["whole"] == [False, True, False, True]


@pytest.mark.parametrize("size", [100, 2_000_000])
def test_assigning_the_first_array_again_drops_its_patches(flow, size):
    flow.update({"maps": {"floor": np.zeros(size, "u1")}})
    flow.update({("maps", "floor"): Patch(1, 5)})
    assert not flow.get(flow.update({"maps": {"floor": np.zeros(size, "u1")}}))["maps"]["floor"].any()


def test_a_patch_travels_at_its_own_size_and_is_erased_for_good(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        a, b = (fleet.device(name).flow("f") for name in "ab")
        grid = np.random.default_rng(1).integers(100, size=(920, 920), dtype="i1")
        a.update({"grid": grid})
        a.replica.sync()
        fleet.requests.clear()
        a.update({"grid": Patch(np.s_[:, 5], grid[0])})
        a.replica.sync()
        assert sum(map(len, fleet.requests)) < 3000
        b.replica.sync()
        assert np.array_equal(b.get()["grid"][:, 5], grid[0])
        a.erase(path="grid")
        a.replica.sync()
        b.replica.sync()
        assert b.get() == {} and not any(node.operations for node in b.history())


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        ({"n": Max(float("nan"))}, "other than NaN"),
        ({"n": Max("a")}, "does not compare"),
        ({"top": Min(1)}, "changed in another way"),
        ({"top": Increment()}, "holds a Max"),
        ({"task": Advance("lost", STAGES)}, "one of them"),
        ({"task": Advance("open", set(STAGES))}, "list or tuple"),
        ({"task": Advance("open", STAGES[::-1])}, "changed in another way"),
        ({"n": Patch(0, 1)}, "no array of numbers"),
        ({"missing": Patch(0, 1)}, "no array of numbers"),
        ({"grid": Patch((4, 0), 1)}, "out of bounds"),
        ({"grid": Patch(np.s_[4:9], 1)}, "no cell"),
        ({"grid": Patch(0, [1, 2])}, r"values have shape \(2,\)"),
        *(({"grid": Patch(0, value)}, "uint8, cannot hold") for value in (256, -1, 0.5, "1", None, float("nan"))),
    ],
)
def test_wrong_use_writes_nothing(flow, delta, cause):
    before = flow.update({"n": 1, "top": Max(1), "task": Advance("open", STAGES), "grid": np.zeros((4, 4), "u1")})
    with pytest.raises(InvalidValue, match=cause):
        flow.update(delta)
    assert flow.get().id == before


def test_a_queue_copies_them(flow):
    cells, rows, order, shares = np.array([1, 2]), [0, 2], list(STAGES), {"a": 3}
    flow.update({"grid": np.zeros((3, 1), int)})
    with flow.queue() as queue:
        queue.put({"grid": Patch(np.s_[rows, ..., 0], cells), "task": Advance("done", order), "n": Allot(shares)})
        cells[:], rows[:], order[:], shares["a"] = 9, [1, 1], [], 9
    state = flow.get()
    assert (state["grid"].tolist(), state["task"], state["n"]) == ([[1], [0], [2]], "done", 3)


def test_redaction_lets_no_personal_data_through(tmp_path):
    with Replica(tmp_path, durability="normal", redact=Redaction(["secret"])) as replica:
        flow = replica.flow("f")
        for change in Max("ada@example.com"), Advance("a", ["a", "ada@example.com"]):
            with pytest.raises(InvalidValue, match="personal data"):
                flow.update({"x": change})
        flow.update({"x": Max("b"), "secret": Patch(0, 1)})
        assert flow.get() == {"x": "b", "secret": "[redacted]"}


def test_a_patched_map_can_be_patched_offline_without_its_cells(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        a, b = fleet.device("a").flow("f"), fleet.device("b").flow("f", tensors="on-demand")
        a.update({"grid": np.zeros((600, 500), "f4")})
        a.update({"grid": Patch((0, 0), 1)})
        a.replica.sync()
        b.replica.sync()
        b.get()
        fleet.requests.clear()
        b.update({"grid": Patch((0, 1), 2)})
        assert not fleet.requests
        assert b.get()["grid"][0, :3].tolist() == [1, 2, 0]
