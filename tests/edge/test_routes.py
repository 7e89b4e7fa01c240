"""Insert, Remove and Move."""

import io
import random
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from direct_network import DirectFleet
from raw_nodes import copy_nodes, seeded_replica, write_raw

from flowstate import audit
from flowstate.edge import DELETE, Append, Evicted, Insert, InvalidValue, Move, Redaction, Remove, Replica, UsageError
from flowstate.proto import values
from flowstate.proto.records import Kind, Operation
from flowstate.proto.routes import ITEM_PREFIX, MAX_PLACE
from flowstate.sync.environment import Environment

MAIL = "ada@example.org"
STARTS = {
    "assigned": [list("abcd")],
    "appended": [Append("a", "b"), Append("c"), Append("d")],
    "both": [list("ab"), Append("c", "d")],
    "edited": [list("acd"), Insert(1, "b")],
}


def pair(start=STARTS["assigned"]):
    one, other = (seeded_replica(seed).flow("f") for seed in "12")
    for change in start:
        one.update({"r": change})
    meet(one, other)
    return one, other


def meet(one, other):
    copy_nodes(one, other)
    copy_nodes(other, one)
    assert sides(one) == sides(other)
    return sides(one)


def sides(flow):
    state = flow.get()
    found = [one.value for one in state.conflicts.get(("r",), ())] or [state["r"]]
    assert found[0] == state["r"] == list(state.view("r")) and set(state.conflicts) <= {("r",)}
    return ["".join(one) if type(one) is list else str(one) for one in found]


def edit(rng, route, new):
    """Changes the list as the returned edit should."""
    index, roll = rng.randrange(len(route) or 1), rng.random()
    if roll < 0.4 and route:
        route.insert(to := rng.randrange(len(route)), route.pop(index))
        return Move(index, to)
    if roll < 0.7 and len(route) > 5:
        del route[index]
        return Remove(index)
    if roll > 0.9:
        route.append(new)
        return Append(new)
    route.insert(index, new)
    return Insert(index, new)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(
    ("mine", "theirs", "wanted"),
    [
        ([Insert(1, "x")], [Remove(2)], [{"axbd"}]),
        ([Remove(1)], [Remove(1, 2)], [{"ad"}]),
        ([Remove(0, 4)], [Insert(2, "x")], [{"x"}]),
        ([Insert(1, "x", "y")], [Insert(1, "p", "q")], [{"axypqbcd"}, {"apqxybcd"}]),
        ([Insert(0, "x")], [Insert(0, "x")], [{"xxabcd"}]),
        ([Move(0, 3)], [Move(2, 1)], [{"cbda"}]),
        ([Move(0, 2)], [Move(0, 2)], [{"bcad"}]),
        ([Move(0, 1)], [Move(0, -1)], [{"bacd", "bcda"}]),
        ([Move(0, 2)], [Remove(0)], [{"bcad", "bcd"}]),
        ([Move(3, 0)], [Append("x")], [{"dabcx"}]),
        ([Append("x"), Remove(0)], [Append("y"), Remove(1)], [{"cdxy"}, {"cdyx"}]),
        ([Move(0, 1), Remove(3)], [list("xy")], [{"bac", "xy"}]),
        ([Move(0, 1)], [list("xy"), Move(0, 1)], [{"bacd", "yx"}]),
        ([Move(0, 1)], [DELETE], [{"bacd", "DELETE"}]),
    ],
)
def test_concurrent_edits(start, mine, theirs, wanted):
    flows = pair(STARTS[start])
    for flow, changes in zip(flows, (mine, theirs), strict=True):
        for change in changes:
            flow.update({"r": change})
    assert set(meet(*flows)) in wanted


def test_one_writer_gets_what_a_python_list_gives():
    rng, flow, route = random.Random(1), seeded_replica(1).flow("f"), []
    for n in range(200):
        assert flow.get(flow.update({("a", "r"): edit(rng, route, n)}))["a"]["r"] == route
    for _ in range(401):  # at one place, until there is no rank left between its neighbours
        route.insert(1, route.pop(2))
        assert flow.get(flow.update({("a", "r"): Move(2, 1)}, checkpoint=False))["a"]["r"] == route


@pytest.mark.parametrize("seed", range(5))
def test_no_item_is_doubled_or_lost(seed):
    rng, (one, other) = random.Random(seed), pair(STARTS["both"])
    added, removed = set("abcd"), set()
    for n in range(60):
        flow = rng.choice([one, other])
        before = flow.get()["r"]
        flow.update({"r": edit(rng, after := list(before), f"{n},")})
        added |= set(after)
        removed |= set(before) - set(after)
        if rng.random() < 0.15:
            meet(one, other)
    meet(one, other)
    state = one.get()
    versions = [side.value for side in state.conflicts.get(("r",), ())] or [state["r"]]
    assert all(max(Counter(route).values()) == 1 and set(route) >= added - removed for route in versions)


def test_a_conflict_outlasts_edits_of_other_items_and_ends_with_its_own():
    one, other = pair()
    one.update({"r": Move(0, 2)})
    other.update({"r": Remove(0)})
    meet(one, other)
    assert [one.node(side.node).operations[0][0] for side in one.get().conflicts["r",]] == ["move", "remove"]
    one.update({"r": Insert(0, "x")})
    assert sides(one) == ["xbcad", "xbcd"]
    one.update({"r": Remove(3)})
    assert sides(one) == ["xbcd"]


@pytest.mark.parametrize("start", STARTS)
def test_rewinding_an_edit_loses_nothing_of_a_concurrent_one(start):
    one, other = pair(STARTS[start])
    before = one.base
    one.update({"r": Remove(1)})
    meet(one, other)
    other.update({"r": Move(2, 0)})
    one.rewind(before)
    assert sides(one) == ["abcd"]
    assert meet(one, other) == ["dabc"]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("then", [[DELETE], [["z"]], [DELETE, Append("a", "b", "c", "d")]])
def test_so_does_a_long_rewind_after_the_list_was_replaced(start, then):
    one, other = pair(STARTS[start])
    before = one.base
    one.update({"r": Remove(1)})
    meet(one, other)
    other.update({"r": Move(2, 0)})
    for change in then:
        one.update({"r": change})
    with one.queue() as queue:
        for n in range(260):
            queue.put({"n": n}, checkpoint=False)
    one.rewind(before)
    assert meet(one, other) == ["dabc"]


def test_branches_the_queue_the_log_and_differences():
    flow = pair()[0]
    start, plan = flow.base, flow.branch("plan")
    plan.update({"r": Move(-1, 0)})
    with flow.queue() as queue:
        queue.put({"r": Insert(1, item := ["x"], "y")})
        item.clear()
        queue.put({"r": Remove(3, 2)})
    flow.get()
    assert [node.operations for node in flow.history()[-2:]] == [
        [("insert", ("r",), [1, 2]), ("item", ("r",), ["x"]), ("item", ("r",), "y")],
        [("remove", ("r",), [3, 2])],
    ]
    assert flow.history()[-1].paths == [("r",)]
    assert flow.get(flow.merge("plan"))["r"] == ["d", "a", ["x"], "y"]
    assert list(flow.diff(start, flow.base)) == [("r",)]


@pytest.mark.parametrize(
    ("delta", "reason"),
    [
        ({"r": Insert(5, "x")}, "index 5 is out of range for a list of 4"),
        ({"r": Remove(4)}, "out of range"),
        ({"r": Remove(-5)}, "out of range"),
        ({"r": Remove(2, 3)}, "count must be from 0 to 2"),
        ({"r": Move(0, 4)}, "out of range"),
        ({"r": Move(True, 0)}, "must be an int"),
        ({"none": Remove(0)}, "a list of 0"),
        ({"n": Insert(0, 1)}, "holds a int, not a list"),
        ({"r": Insert(0, object())}, "object"),
    ],
)
def test_wrong_use_writes_nothing(delta, reason):
    flow = pair()[0]
    before = flow.update({"n": 1})
    with pytest.raises(InvalidValue, match=reason):
        flow.update({"other": 1, **delta})
    assert flow.get().id == before


def test_a_list_in_conflict_with_another_is_not_edited():
    one, other = pair()
    one.update({"r": ["x"]})
    other.update({"r": ["y"]})
    meet(one, other)
    with pytest.raises(InvalidValue, match="Resolve it first"):
        one.update({"r": Remove(0)})


def test_a_faulty_members_places_do_not_stop_later_edits():
    one, other = pair([Insert(0, "a")])
    for n, rank in enumerate([MAX_PLACE, MAX_PLACE + 1, "far"]):
        path = ("r", ITEM_PREFIX + bytes([n]) * 12)
        place = Operation(Kind.PLACE, path, values.encode([0, rank, 0, False]))
        write_raw(one, [place, Operation(Kind.ITEM, path, values.encode("z"))])
    one.update({"r": Insert(2, "b")})
    assert meet(one, other) == ["azb"]


def test_large_items_are_moved_without_being_stored_again():
    flow, scan = seeded_replica(1).flow("f"), np.random.default_rng(1).random(2_000_000)
    flow.update({"r": ["a", "b" * 40_000]})
    flow.update({"r": Insert(0, scan)})
    flow.update({"r": Move(0, 2)})
    *texts, moved = flow.get()["r"]
    assert texts == ["a", "b" * 40_000] and np.array_equal(moved, scan)
    assert flow.internal.flow.database.value("SELECT total(length(data)) FROM chunk_data") < 1.1 * scan.nbytes


def test_erasure_takes_every_copy_of_an_item_and_no_other(tmp_path):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        for change in Append("a", MAIL, "b"), Move(1, 0), Insert(1, "c"), Move(0, 3):
            flow.update({"r": change})
        flow.erase(MAIL)
        assert flow.get()["r"] == ["c", "a", "b"]
        assert not any(MAIL.encode() in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
        assert MAIL not in repr([flow.get(node.id)["r"] for node in flow.history()])
        flow.erase(path="r")
        assert flow.get() == {}
        assert flow.get(flow.update({"r": Insert(0, "d")})) == {"r": ["d"]}


def test_an_erasure_between_two_first_edits_doubles_nothing(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        one, other = (fleet.device(name, may_erase=True).flow("f") for name in "ab")
        one.update({"r": Append("a", MAIL, "b", "c")})
        level(one, other)
        one.erase(MAIL)
        one.update({"r": Move(0, 2)})
        other.update({"r": Remove(1)})
        level(one, other)
        assert sides(one) == sides(other) == ["bca"]


def test_inserted_items_are_redacted():
    with Replica(":memory:", redact=Redaction()) as replica:
        flow = replica.flow("f")
        flow.update({"r": Insert(0, f"call {MAIL}", "dock")})
        assert flow.get(flow.update({"r": Move(0, 1)}))["r"] == ["dock", "call [email]"]


def test_a_proof_withholds_a_removed_item():
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        for change in ["a", MAIL], Insert(0, "b"), Remove(2), Move(0, 1):
            flow.update({"r": change})
        audit.export_state(flow, file := io.BytesIO())
        file.seek(0)
        with audit.check(file, replica.key) as bundle:
            proof = bundle.proof()
            assert proof.values == {"r": ["a", "b"]} and {one.path for one in proof.writers()} == {("r",)}
            assert MAIL not in repr(list(proof.nodes()))


def level(*flows):
    for flow in flows * 2:
        flow.replica.sync()
        flow.get()


def test_a_route_is_trimmed_to_the_same_size_at_any_age_and_edited_offline(tmp_path):
    now, rng, sizes = [1e9], random.Random(1), []
    with closing(DirectFleet(tmp_path, Environment(clock=lambda: now[0], random=rng.randbytes))) as fleet:
        robot = fleet.device("robot").flow("f", keep_s=0)
        for n in range(8):
            robot.update({"r": Append(n)})
        for _ in range(3):
            with robot.transaction():
                for n in range(100):
                    for change in Remove(0), Move(2, 1), Append(n):
                        robot.update({"r": change}, checkpoint=False)
                for n in range(100):
                    robot.update({"n": n}, checkpoint=False)
            robot.replica.sync()
            now[0] += 1000
            assert robot.replica.compact().trimmed_nodes > 300
            sizes.append(sum(len(state.document) for state in robot.internal.flow.base_states.values()))
        assert sizes[-1] < 1.2 * sizes[0]
        route, dispatcher = robot.get()["r"], fleet.cloud.flow("f")
        fleet.on_request = lambda data: b""
        robot.update({"r": Move(-1, 0)})
        dispatcher.update({"r": Remove(0)})
        fleet.on_request = lambda data: data
        level(robot)
        assert robot.get()["r"] == dispatcher.get()["r"] == [route[-1], *route[1:-1]]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("late", [Move(0, 1), Remove(0), Append("y"), ["y"]])
def test_an_edit_cannot_make_a_stale_write_the_value(tmp_path, start, late):
    with closing(DirectFleet(tmp_path)) as fleet:
        one, other = (fleet.device(name).flow("f") for name in "ab")
        for change in STARTS[start]:
            one.update({"r": change})
        level(one, other)
        lease = one.claim("r", ttl_s=None)
        fleet.on_request = lambda data: b""
        lease.update({"r": late})
        with pytest.raises(UsageError, match=r"under a lease.*Sync first"):
            one.update({"r": Insert(0, "x")})
        lease.update({"r": Insert(0, "z")})
        fleet.on_request = lambda data: data
        fleet.cloud.break_claim("f", "r")
        level(one, other)
        one.update({"r": Insert(0, "x")})
        level(one, other)
        assert sides(one) == sides(other) == ["xabcd"]


def test_anyone_edits_on_a_leased_write_that_the_aggregator_has(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        one, other = (fleet.device(name).flow("f") for name in "ab")
        one.claim("r").update({"r": list("abc")})
        level(one, other)
        fleet.on_request = lambda data: b""
        for flow, change in (one, Remove(0)), (other, Move(2, 1)), (fleet.cloud.flow("f"), Insert(3, "x")):
            flow.update({"n": 1})
            flow.update({"r": change})
        fleet.on_request = lambda data: data
        level(one, other)
        assert sides(one) == ["cbx"]


def trim(fleet, robot, now):
    with robot.transaction():
        for n in range(200):
            robot.update({"n": n}, checkpoint=False)
    robot.replica.sync()
    now[0] += 1000
    assert robot.replica.compact().trimmed_nodes


def test_an_erasure_in_trimmed_appends_doubles_nothing(tmp_path):
    now = [1e9]
    with closing(DirectFleet(tmp_path, Environment(clock=lambda: now[0]))) as fleet:
        robot = fleet.device("robot", may_erase=True).flow("f", keep_s=0)
        robot.update({"r": Append("a", "b", MAIL, "c")})
        robot.erase(MAIL)
        trim(fleet, robot, now)
        trim(fleet, robot, now)
        fleet.on_request = lambda data: b""
        robot.update({"r": Insert(3, "x")})
        fleet.cloud.flow("f").update({"r": Remove(1)})
        fleet.on_request = lambda data: data
        level(robot)
        assert sides(robot) == ["acx"]


def test_the_first_edit_of_a_long_trimmed_list_fetches_its_history(tmp_path):
    now = [1e9]
    with closing(DirectFleet(tmp_path, Environment(clock=lambda: now[0]))) as fleet:
        robot = fleet.device("robot").flow("f", keep_s=0)
        with robot.transaction():
            for n in range(300):
                robot.update({"r": Append(n)}, checkpoint=False)
        trim(fleet, robot, now)
        fleet.on_request = lambda data: b""
        with pytest.raises(Evicted, match="assign the list"):
            robot.update({"r": Remove(0)})
        fleet.on_request = lambda data: data
        robot.update({"r": Remove(0)})
        fleet.cloud.flow("f").update({"r": Remove(1)})
        level(robot)
        assert robot.get()["r"] == list(range(2, 300))


@pytest.mark.parametrize("where", ["after the first", "before the last", "in the middle"])
def test_many_edits_at_one_spot_disturb_no_concurrent_edit(where):
    one, other = pair([Insert(0, *"abcd")])
    route = list("bc")
    with one.transaction():
        for n in range(220):
            index = {"after the first": 1, "before the last": len(route) - 1}.get(where, len(route) // 2)
            route.insert(index, n)
            one.update({"r": Insert(index + 1, n)}, checkpoint=False)
    other.update({"r": Insert(1, "x")})
    other.update({"r": Insert(4, "y")})
    copy_nodes(other, one)
    assert one.get()["r"] == ["a", "x", *route, "y", "d"]
    assert {len(node.internal.records) for node in one.history()[1:]} == {3}


@pytest.mark.parametrize("start", ["assigned", "appended"])
def test_a_rewind_that_cannot_repeat_its_copies_is_refused(start):
    one = pair(STARTS[start])[0]
    mine, theirs = one.base, one.update("root", {"r": 1})
    one.update(mine, {"r": Move(0, 1)})
    present = one.get().id
    with pytest.raises(InvalidValue, match=r"in conflict there.*Rewind to"):
        one.rewind(f"{mine}+{theirs}")
    assert one.get().id == present
    assert one.get(one.rewind(mine))["r"] == list("abcd")


def test_a_rewind_with_too_much_to_repeat_is_refused():
    flow, keys = seeded_replica(1).flow("f"), "ab"
    before = flow.update({key: [key * 16_000] * 550 for key in keys})
    for key in keys:
        present = flow.update({key: Remove(0)})
    with pytest.raises(InvalidValue, match="more than one node holds"):
        flow.rewind(before)
    assert flow.get().id == present
