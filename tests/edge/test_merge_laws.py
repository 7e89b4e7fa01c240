"""The merge laws of docs/concepts.md, each on two replicas that get the other's nodes afterwards."""

import json
from pathlib import Path

import pycrdt
import pytest
from raw_nodes import copy_nodes, seeded_replica

from flowstate.edge import (
    DELETE,
    Add,
    Append,
    Atomic,
    Discard,
    Increment,
    InvalidValue,
    Replica,
    Text,
    UnknownState,
    UsageError,
)

MERGES = Path(__file__).parents[3] / "shared" / "data" / "merges.jsonl"


def pair(*shared, seed=0):
    one, other = (seeded_replica(f"{seed} {side}").flow("f") for side in "ab")
    states = [one.update(delta) for delta in shared]
    copy_nodes(one, other)
    other.get()
    return one, other, states


def healed(one, other):
    copy_nodes(one, other)
    copy_nodes(other, one)
    state, twin = one.get(), other.get()
    assert (state.id, state.to_dict(), state.conflicts) == (twin.id, twin.to_dict(), twin.conflicts)
    return state


def merged(shared, left, right, seed=0):
    one, other, _ = pair(*shared, seed=seed)
    for flow, deltas in (one, left), (other, right):
        for delta in deltas:
            flow.update(delta)
    return healed(one, other)


def sides(state):
    return {path: sorted(repr(one.value) for one in found) for path, found in state.conflicts.items()}


XY = {"k": {"x": 1, "y": 1}}
AGREEMENTS = {
    "different keys of a new dict": ([], [{("a", "x"): 1}], [{("a", "y"): 2}], {"a": {"x": 1, "y": 2}}),
    "two new dicts": ([], [{"a": {"x": 1}}], [{"a": {"y": 2}}], {"a": {"x": 1, "y": 2}}),
    "different leaves of an assigned dict": ([XY], [{"k": {"x": 2, "y": 1}}], [{"k": {"x": 1}}], {"k": {"x": 2}}),
    "equal writes": ([], [{"k": 1}], [{"k": 1}], {"k": 1}),
    "equal large writes": ([], [{"k": "x" * 20_000}], [{"k": "x" * 20_000}], {"k": "x" * 20_000}),
    "both delete": ([{"k": 1}], [{"k": DELETE}], [{"k": DELETE}], {}),
    "increments": ([], [{"n": Increment(2)}], [{"n": Increment(3)}], {"n": 5}),
    "floats sum exactly": ([{"n": 1e16}], [{"n": Increment(1.0)}] * 3, [{"n": Increment(-1e16)}], {"n": 3.0}),
    "both start a counter": ([], [{"n": 0}, {"n": Increment(2)}], [{"n": 0}, {"n": Increment(3)}], {"n": 5}),
    "a counter is assigned": ([{"n": Increment(7)}], [{"n": 100}], [{"n": Increment(3)}], {"n": 103}),
    "a counter is deleted": ([{"n": 5}, {"n": Increment(7)}], [{"n": DELETE}], [{"n": Increment(3)}], {"n": 3}),
    "a list is assigned": ([{"l": Append(1)}], [{"l": [8]}], [{"l": Append(2)}], {"l": [8, 2]}),
    "a list is deleted": ([{"l": Append(1)}], [{"l": DELETE}], [{"l": Append(2)}], {"l": [2]}),
    "a set is assigned": ([{"s": Add(1)}], [{"s": {8}}], [{"s": Add(2)}], {"s": {8, 2}}),
    "a set is deleted": ([{"s": {1}}], [{"s": DELETE}], [{"s": Add(2)}], {"s": {2}}),
    "add beats discard": ([{"s": Add(1, 2)}], [{"s": Discard(1, 2)}], [{"s": Add(1)}], {"s": {1}}),
    "an emptied set stays": ([{"s": Add(1, 2)}], [{"s": Discard(1)}], [{"s": Discard(2)}], {"s": set()}),
    "text edits": (
        [{"t": Text("é😀 a red box, a green ball")}],
        [{"t": Text("é😀 a blue box, a green ball!")}],
        [{"t": Text("é😀 a red box, a big ball")}],
        {"t": "é😀 a blue box, a big ball!"},
    ),
}
CONFLICTS = {
    "different writes": ([], [{"k": 1}], [{"k": 2}], None, [1, 2]),
    "1 and True": ([], [{"k": 1}], [{"k": True}], None, [1, True]),
    "0.0 and -0.0": ([], [{"k": 0.0}], [{"k": -0.0}], None, [0.0, -0.0]),
    "atomic dicts": ([], [{"k": Atomic({"x": 1})}], [{"k": Atomic({"y": 1})}], None, [{"x": 1}, {"y": 1}]),
    "assigned lists": ([], [{"k": [1]}], [{"k": [2]}], None, [[1], [2]]),
    "assigned sets": ([], [{"k": {1}}], [{"k": {2}}], None, [{1}, {2}]),
    "delete and write": ([{"k": 1}], [{"k": DELETE}], [{"k": 2}], 2, [DELETE]),
    "delete and assign a dict": ([XY], [{"k": DELETE}], [{"k": {"x": 1, "y": 2}}], {"x": 1, "y": 2}, [DELETE]),
    "edit, delete, and assign a dict": ([XY], [{("k", "x"): 9}, {"k": DELETE}], [XY], {"x": 1, "y": 1}, [DELETE]),
    "scalar and assign a dict": ([XY], [{"k": 5}], [{"k": {"x": 1, "y": 2}}], {"x": 1, "y": 2}, [5]),
    "delete and write below": ([XY], [{"k": DELETE}], [{("k", "y"): 2}], {"y": 2}, [DELETE]),
    "scalar and write below": ([XY], [{"k": 5}], [{("k", "y"): 2}], {"y": 2}, [5]),
    "text over a counter": ([{"k": 1}], [{"k": "off"}], [{"k": Increment(3)}], None, ["off", 3]),
    "first texts": ([], [{"k": Text("a")}], [{"k": Text("b")}], None, ["a", "b"]),
    "assign against an edit": ([{"k": Text("a b")}], [{"k": "z"}], [{"k": Text("a b c")}], None, ["z", "a b c"]),
    "delete against an edit": ([{"k": Text("a b")}], [{"k": DELETE}], [{"k": Text("a b c")}], "a b c", [DELETE]),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("law", AGREEMENTS)
def test_compatible_changes_merge_without_conflict(law, seed):
    *history, wanted = AGREEMENTS[law]
    state = merged(*history, seed)
    assert repr(state.to_dict()) == repr(wanted)
    assert state.conflicts == {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("law", CONFLICTS)
def test_incompatible_changes_are_both_kept(law, seed):
    *history, provisional, others = CONFLICTS[law]
    state = merged(*history, seed)
    assert sides(state) == {("k",): sorted(map(repr, others if provisional is None else [provisional, *others]))}
    assert len({candidate.author for candidate in state.conflicts["k",]}) == 2
    assert state["k"] == state.conflicts["k",][0].value
    assert provisional is None or state["k"] == provisional


@pytest.mark.parametrize("start", [[], [{"l": []}]])
@pytest.mark.parametrize("seed", range(4))
def test_each_side_of_appends_stays_in_one_piece(start, seed):
    left, right = ([*start, {"l": Append(f"{s}1", f"{s}2")}, {"n": 1}, {"l": Append(f"{s}3")}] for s in "ab")
    state = merged([], left, right, seed)
    assert " ".join(state["l"]) in ("a1 a2 a3 b1 b2 b3", "b1 b2 b3 a1 a2 a3")
    assert state.conflicts == {}


def test_a_rewind_undoes_what_it_saw_and_keeps_what_it_did_not():
    one, other, states = pair(
        {"k": 1, "n": 10, "l": Append("a")}, {"k": 2, "j": 2, "n": Increment(5), "l": Append("b")}
    )
    one.rewind(states[0])
    other.update({"k": 3, "n": Increment(1), "l": Append("c")})
    state = healed(one, other)
    assert (state.to_dict(), state.conflicts) == ({"k": 3, "n": 11, "l": ["a", "c"]}, {})


def test_an_edit_on_an_abandoned_edit_stands():
    one, other, states = pair({"t": Text("go north")}, {"t": Text("do not go north")})
    one.rewind(states[0])
    other.update({"t": Text("do not go north today")})
    assert healed(one, other)["t"] == "go north today"
    one.update({"t": Text("go south today")})
    other.update({"t": Text("go north tomorrow")})
    state = healed(one, other)
    assert (state["t"], state.conflicts) == ("go south tomorrow", {})


def test_concurrent_rewinds_undo_each_step_once():
    one, other, states = pair({"n": 1}, {"n": Increment(10)}, {"n": Increment(100)})
    one.rewind(states[0])
    other.rewind(states[1])
    assert healed(one, other)["n"] == 1


def test_a_rewind_can_be_rewound():
    flow, _, states = pair({"k": 1}, {"k": 2, "j": 1})
    assert flow.get(flow.rewind(states[0])) == {"k": 1}
    assert flow.get(flow.rewind(states[1])) == {"k": 2, "j": 1}
    assert [node.undone for node in flow.history() if node.kind == "update"] == [False, False]


def test_a_write_replaces_only_what_its_handle_had_read():
    one, other, _ = pair({"k": 0})
    other.update({"k": "theirs"})
    copy_nodes(other, one)
    assert one.peek()["k"] == "theirs"
    one.update({"k": "ours"})
    assert sides(one.get()) == {("k",): ["'ours'", "'theirs'"]}
    assert one.get(one.update({"k": "settled"})).conflicts == {}


def test_a_conflict_lasts_until_its_path_or_a_dict_above_is_assigned():
    one, other, _ = pair({"a": {"n": 0, "d": {"x": 1}}})
    one.update({("a", "n"): 10, ("a", "d"): DELETE})
    other.update({("a", "n"): 20, ("a", "d", "x"): 2})
    healed(one, other)
    one.update({("a", "n"): Increment(1), ("a", "d", "x"): 3, "elsewhere": 1})
    state = one.get()
    assert sides(state) == {("a", "n"): ["11", "21"], ("a", "d"): ["DELETE", "{'x': 3}"]}
    after = one.get(one.update({"a": state["a"]}))
    assert (after["a"], after.conflicts) == (state["a"], {})


@pytest.mark.parametrize(("theirs", "left"), [(DELETE, {}), (5, 5)])
def test_deleting_the_last_key_of_a_dict_that_outlived_a_deletion_leaves_it_or_its_rival(theirs, left):
    one, other, _ = pair(XY)
    one.update({("k", "y"): 2})
    other.update({"k": theirs})
    healed(one, other)
    state = one.get(one.update({("k", "y"): DELETE}))
    assert (state.to_dict(), state.conflicts) == ({"k": left}, {})


def test_resolving_writes_the_choice():
    one, other, _ = pair()
    one.update({"k": 1, "j": 1})
    other.update({"k": 2, "j": 2})
    copy_nodes(other, one)
    one.resolve("k", max)
    one.resolve(("j",), DELETE)
    state = healed(one, other)
    assert (state.to_dict(), state.conflicts) == ({"k": 2}, {})
    with pytest.raises(UsageError, match="no conflict"):
        one.resolve("k", max)


def test_a_branch_stays_apart_until_merged_and_brings_its_rewinds():
    one, other, states = pair({"k": 1}, {"j": 1})
    plan = one.branch("plan")
    plan.rewind(states[0])
    on_plan = plan.update({"p": 1})
    other.branch("plan").update({"q": 1})
    assert healed(one, other) == {"k": 1, "j": 1}
    assert plan.get() == {"k": 1, "p": 1, "q": 1}
    for refused in (lambda: one.update(on_plan, {}), lambda: one.rewind(on_plan)):
        with pytest.raises(UnknownState, match="not part of the branch"):
            refused()
    one.merge("plan")
    assert healed(one, other) == {"k": 1, "p": 1, "q": 1}


def test_more_heads_than_a_node_can_name_are_folded():
    flow, _, (start,) = pair({"n": 0})
    for n in range(300):
        flow.update(start, {"n": Increment(1), "l": Append(n)})
    before = flow.get()
    flow.update({"k": 1})
    after = flow.get()
    assert (len(before.heads), len(after.heads), after["n"], after["l"]) == (300, 1, 300, before["l"])
    assert flow.get(flow.rewind(before.id)) == before
    assert flow.verify() == len(flow.history())


def test_a_thousand_writers_converge_whatever_the_order_of_arrival():
    one, other, (start,) = pair({"n": 0})
    for n in range(1000):
        delta = {"n": Increment(1), "log": Append(n), ("robots", n): {"ready": True}, "last": n}
        (one, other)[n % 3 == 0].update(start, delta, checkpoint=False)
    one.get(), other.get()
    state = healed(one, other)
    assert (state["n"], sorted(state["log"]), len(state["robots"])) == (1000, list(range(1000)), 1000)
    assert sorted(candidate.value for candidate in state.conflicts["last",]) == list(range(1000))


def test_edits_in_different_places_merge_as_they_do_in_yjs():
    words = [f"w{n}" for n in range(12)]
    base = " ".join(words)
    first = pycrdt.Doc()
    first.get("t", type=pycrdt.Text).insert(0, base)
    second = pycrdt.Doc()
    second.apply_update(first.get_update())
    histories = [], []
    for n, word in reversed(list(enumerate(words))):
        text = (first, second)[n % 2].get("t", type=pycrdt.Text)
        at = base.index(word)
        del text[at : at + len(word)]
        text.insert(at, "ABC"[n % 3] * (n % 4))
        histories[n % 2].append({"t": Text(str(text))})
    first.apply_update(second.get_update())
    assert merged([{"t": Text(base)}], *histories)["t"] == str(first.get("t", type=pycrdt.Text))


def same(one, other):
    return json.dumps(one, sort_keys=True, default=str) == json.dumps(other, sort_keys=True, default=str)


def three_way(base, left, right, path, conflicts):
    """The key-wise merge; None where the sides conflict. A missing key is DELETE."""
    if same(left, right) or same(base, right):
        return left
    if same(base, left):
        return right
    if type(left) is dict and type(right) is dict:
        base = base if type(base) is dict else {}
        found = {
            key: three_way(*(side.get(key, DELETE) for side in (base, left, right)), (*path, key), conflicts)
            for key in {*base, *left, *right}
        }
        return {key: value for key, value in found.items() if value is not DELETE}
    conflicts[path] = [left, right]
    return None


@pytest.mark.skipif(not MERGES.exists(), reason="the public data is not here")
def test_real_merges_equal_the_key_wise_three_way_merge():
    conflicting = 0
    for line in MERGES.read_text().splitlines():
        case, conflicts = json.loads(line), {}
        wanted = three_way(case["base"], case["left"], case["right"], ("file",), conflicts)
        state = merged([{"file": case["base"]}], [{"file": case["left"]}], [{"file": case["right"]}])
        assert state.conflicts.keys() == conflicts.keys()
        for path, (left, right) in conflicts.items():
            found = [candidate.value for candidate in state.conflicts[path]]
            assert found in ([left, right], [right, left])
            holder = wanted
            for key in path[1:-1]:
                holder = holder[key]
            holder[path[-1]] = found[0]
        assert state["file"] == wanted
        conflicting += bool(conflicts)
    assert conflicting == 100


def test_a_side_that_is_taken_merges_as_it_did_before():
    with Replica(":memory:") as replica:
        for word, flow in zip(("one", "two"), [replica.flow("f"), replica.flow("f")], strict=True):
            flow.update({"note": Text(f"{word} is here"), "pose": Atomic({"x": word, "y": word})})
        flow.resolve("note", max)
        flow.resolve("pose", lambda sides: max(sides, key=str))
        one, other = replica.flow("f"), replica.flow("f")
        one.update({"note": Text("now two is here")})
        other.update({"note": Text("two is here too")})
        assert one.get()["note"] == "now two is here too"
        with pytest.raises(InvalidValue, match="stored as one value"):
            one.update({("pose", "x"): 1})
