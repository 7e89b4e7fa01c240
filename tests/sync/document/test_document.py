"""The fast document against the naive replay, on random histories."""

import random
from contextlib import nullcontext, suppress

import pytest
from oracle import Oracle, canonical
from random_changes import CHANGES, COMBINING, FIRST_SEED, MIXES, PATHS, SEEDS, assert_matches, shrink_caches, value_at
from raw_nodes import copy_nodes, edits_of_version_1, seeded_replica, write_raw

from flowstate.edge import (
    DELETE,
    Add,
    Append,
    Atomic,
    Discard,
    Increment,
    Insert,
    InvalidValue,
    Move,
    Remove,
    Text,
    UnknownFlow,
)
from flowstate.proto import values
from flowstate.proto.records import Kind, Operation
from flowstate.proto.routes import ITEM_PREFIX
from flowstate.sync.document import engine
from flowstate.sync.history.open_flow import OpenFlow


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    shrink_caches(monkeypatch)


@pytest.fixture
def erase(monkeypatch):
    """Erases parts of a node on every replica, below the store's checks, so that any mixture can be tried."""
    erased, body = {}, OpenFlow.body

    def without(store, node, by_tag=False):
        whole, size = body(store, node, by_tag)
        return whole.without(erased[node.id]) if node.id in erased else whole, size

    def erase(flows, node, parts):
        erased.setdefault(bytes.fromhex(node), set()).update(parts)
        for flow in flows:
            flow.internal.flow.forget()
            flow.internal.flow.engine.rebuild(())

    monkeypatch.setattr(OpenFlow, "body", without)
    return erase


def nonsense_in_a_list(rng):
    path, step = rng.choice(PATHS), rng.choice([ITEM_PREFIX + bytes(12), ITEM_PREFIX + b"x" * 12, "x"])
    place = [rng.choice([0, 0, 1]), rng.randrange(3), rng.randrange(2), rng.random() < 0.5]
    records = [
        Operation(Kind.LIST, path, values.encode([rng.choice([0, 0, 1]), 1, 0, 1])),
        Operation(Kind.PLACE, (*path, step), values.encode(place)),
        Operation(Kind.ITEM, (*path, step), values.encode(rng.randrange(3))),
        Operation(rng.choice([Kind.ITEM, Kind.SET, Kind.APPEND]), (*path, step), values.encode(1)),
        Operation(Kind.DELETE, (*path, step), b""),
    ]
    return records[:3] if rng.random() < 0.5 else rng.sample(records, rng.randint(1, 4))


def nonsense(rng, flow):
    if rng.random() < 0.2:
        return nonsense_in_a_list(rng)
    ids = [bytes.fromhex(node.id) for node in flow.history()] or [bytes(32)]
    edit = [
        rng.choice(ids),
        [rng.choice(ids[-3:])],
        [[rng.randrange(20), rng.randrange(3), "!"]],
        rng.sample(ids, rng.randrange(2)),
        *[True] * rng.randrange(2),
    ]
    choices = {Kind.EDIT: edit, Kind.TEXT: "some text", Kind.INCREMENT: 5, Kind.SET: 3, Kind.APPEND: 4, Kind.ADD: 1}
    choices |= {Kind.ALLOT: [2, "p"], Kind.SPEND: [1, "p"], Kind.MAX: 2, Kind.ADVANCE: ["t", ["s", "t"]]}
    choices[Kind.PATCH] = ["<i2", [3, 4], [1, 2, 2], rng.randbytes(8), rng.randrange(9)]
    kinds = [rng.choice([kind for kind in Kind if kind is not Kind.ERASE]) for _ in range(rng.randint(1, 3))]
    encoded = {kind: values.encode(value) for kind, value in choices.items()}
    return [
        Operation(kind, rng.choice(PATHS), encoded.get(kind, b"") if rng.random() < 0.9 else b"\xff\xff")
        for kind in kinds
    ]


def random_history(seed, mix, faulty, erase=None):
    rng = random.Random(f"{seed} {mix}")
    replicas = [seeded_replica(f"{seed} {n}") for n in range(rng.randint(2, 4))]
    flows = [replica.flow("f") for replica in replicas]
    paths = PATHS if mix in ("everything", "dicts", "counters", "sets") else PATHS[1:3]
    rewinding, syncing, seen = rng.choice([0, 0.05, 0.2]), rng.choice([0.15, 0.4]), []
    of_version_1 = rng.choice([0, 0, 0.5, 1])
    for _ in range(rng.randint(20, 80)):
        n = rng.randrange(len(flows))
        flow, roll = flows[n], rng.random()
        if rng.random() < syncing:
            copy_nodes(rng.choice(flows), flow, rng, rng.choice([None, None, 3]))
        if rng.random() < 0.8:
            seen.append(flow.get())
        past = [node.id for node in flow.history()] or ["root"]
        if erase and past != ["root"] and rng.random() < 0.1:
            record = rng.randrange(3)
            erase(flows, rng.choice(past[-12:]), {2 * record + 1, 2 * record + rng.choice([0, 1, 1])})
            seen.clear()
        if roll < rewinding:
            target = rng.choice(
                past[-8:] if rng.random() < 0.7 else [*past, "root", *past[1:2] * len(past), "+".join(past[-2:])]
            )
            try:
                assert canonical(flow.get(flow.rewind(target)).to_dict()) == canonical(flow.get(target).to_dict())
            except InvalidValue as error:
                assert "is in conflict there" in str(error) and flow.get(target).conflicts
        elif roll > 0.95:
            flows[n] = flow.branch(rng.choice(["main", "b", "c"]))
        elif roll > 0.9:
            try:
                flow.merge(rng.choice(["main", "b", "c"]))
            except UnknownFlow:
                continue
        elif faulty and roll > 0.65:
            write_raw(flow, nonsense(rng, flow))
        else:
            base = flow.get(rng.choice(past) if rng.random() < 0.07 else flow.base)
            delta = {
                p: CHANGES[rng.choice(MIXES[mix])](rng, value_at(base, p)) for p in rng.sample(paths, rng.randint(1, 2))
            }
            try:
                with edits_of_version_1() if rng.random() < of_version_1 else nullcontext():
                    after = flow.get(flow.update(base.id, delta))
            except InvalidValue:
                continue
            path, value = list(delta.items())[-1]
            if type(value) not in (Insert, Remove, Move, *COMBINING, Increment, Append, Add, Discard):
                wanted = value.text if type(value) is Text else value.value if type(value) is Atomic else value
                assert canonical(value_at(after, path)) == canonical(None if value is DELETE else wanted)
                assert not [conflict for conflict in after.conflicts if conflict[: len(path)] == path]
            seen.append(after)
    return rng, flows, seen


@pytest.mark.parametrize("writers", ["honest", "faulty", "erasing"])
@pytest.mark.parametrize("mix", MIXES)
def test_every_state_equals_the_naive_replay(mix, writers, erase):
    for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
        print("seed", seed)
        erasing = writers == "erasing"
        faulty = writers == "faulty" or (erasing and seed % 3 == 2)
        rng, flows, seen = random_history(f"{seed}{' e' * erasing}", mix, faulty, erase if erasing else None)
        late = seeded_replica("late").flow("f")
        for flow in flows:
            copy_nodes(flow, late, rng)
        copy_nodes(late, flows[0], rng)
        oracle = Oracle(late)
        everything = "+".join(tip.hex() for tip in late.internal.flow.tips().values())
        for state in [*rng.sample(seen, min(len(seen), 12)), flows[0].get(everything), late.get(everything)]:
            assert_matches(oracle, state)
            again = late.get(state.id)
            assert_matches(oracle, again)
            nodes = [{path: [one.node for one in found] for path, found in s.conflicts.items()} for s in (state, again)]
            assert nodes[0] == nodes[1]
        for node in rng.sample(nodes := late.history(everything), min(len(nodes), 4)):
            assert_matches(oracle, late.get(node.id))
        undone = {bytes.fromhex(node.id) for node in late.history(everything) if node.undone}
        assert undone == oracle.headers.keys() - oracle.in_effect(late.internal.flow.tips().values())
        for branch in late.branches():
            named = {node for node, header in oracle.headers.items() if header.branch == branch}
            heads = {node.hex() for node in named if not any(node in oracle.past[other] for other in named - {node})}
            assert set(late.branch(branch).get().heads) == heads


def random_delta(rng, state, mix, paths):
    return {path: CHANGES[rng.choice(MIXES[mix])](rng, value_at(state, path)) for path in rng.sample(paths, 1)}


@pytest.mark.parametrize("mix", MIXES)
def test_sensors_that_never_read_merge_as_in_the_naive_replay(mix):
    for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
        print("seed", seed)
        rng = random.Random(f"sensors {seed} {mix}")
        controller, watcher, *sensors = (seeded_replica(f"{seed} {n}").flow("f") for n in range(rng.randint(3, 4)))
        paths = PATHS if mix in ("everything", "dicts", "counters", "sets") else PATHS[1:3]
        # A writer that keeps to a few paths and kinds of change lets a backlog serve for longer.
        habits = {
            flow: (rng.choice([mix, mix, "counters", "lists"]), rng.sample(paths, rng.randint(1, len(paths))))
            for flow in (controller, *sensors)
        }
        pace, rewinding, seen = [rng.choice([1, 3]) for _ in habits], rng.choice([0, 0, 0.1]), []
        for _ in range(70):
            (flow,) = rng.choices(list(habits), pace)
            if flow is controller or rng.random() < 0.02:
                for other in habits:
                    copy_nodes(other, flow, rng, rng.choice([None, None, 1]))
                seen.append(flow.get())
            with suppress(InvalidValue):
                if rng.random() < rewinding and (past := flow.history(flow.base, limit=8)):
                    flow.rewind(rng.choice(past).id)
                else:
                    flow.update(random_delta(rng, flow.get(flow.base), *habits[flow]))
            for reader, share in (controller, 0.5), (watcher, 0.2):
                if rng.random() < share:
                    copy_nodes(flow, reader, rng)
                    if rng.random() < 0.2:
                        reader.internal.flow.forget()  # as after a restart
                    seen.append(reader.peek())
        for flow in habits:
            copy_nodes(flow, watcher, rng)
        oracle = Oracle(watcher)
        for state in [*rng.sample(seen, min(len(seen), 25)), watcher.get()]:
            assert_matches(oracle, state)


ONE, XY = Increment(1), {"x": 1, "y": 1}
MISSED = {  # changes of one key by the sensor, the controller and a late writer; or their reads and rewinds
    "a kept dict after a deletion": [("s", XY), ("c", DELETE), ("s", {"x": 1, "y": 2})],
    "a kept dict after an assignment": [("s", XY), ("c", 5), ("s", {"x": 1, "y": 2})],
    "a deletion after a kept dict": [("s", XY), ("c", {"x": 1, "y": 2}), ("s", DELETE)],
    "a dict after increments": [("s", ONE), ("c", ONE), ("s", XY)],
    "resets of a shared counter": [("c", ONE), ("s", 5), ("c", ONE), ("s", 6), ("s", ONE), ("s", 7)],
    "a deletion after a write": [("s", 1), ("c", 2), ("c", DELETE), ("c", 3), ("s", DELETE)],
    "writes after deletions": [("s", 1), ("c", DELETE), ("s", 2), ("c", DELETE), ("s", 3), ("s", 4)],
    "a write from before the sensor last read": [("c", 1), ("s", "read"), ("late", 2), ("s", 3)],
    "a deletion after an undone write": [("s", []), ("c", Append(1)), ("c", "undone"), ("s", DELETE)],
}


@pytest.mark.parametrize("case", MISSED)
def test_what_a_sensor_has_missed_still_counts_several_rounds_later(monkeypatch, case):
    monkeypatch.setattr(engine, "CACHED_STATES", 32)  # or the writers push each other's states out
    replica = seeded_replica(0)
    flows, states = {who: replica.flow("f") for who in ("s", "c", "late")}, []
    sensor, controller = flows["s"], flows["c"]
    for who, change in [("s", "read"), *MISSED[case]]:
        if change == "read":
            controller.update({"commanded": -1}), sensor.update({"sensed": -1}), sensor.get()
        elif change == "undone":
            before = controller.base
            controller.update({"k": 2}), controller.rewind(before)
        else:
            flows[who].update({"k": change})
        for _ in range(3):
            states.append(controller.get())
            controller.update({"commanded": len(states)})
            sensor.update({"sensed": len(states)})
        states.append(controller.get())
    oracle = Oracle(controller)
    for state in states:
        assert_matches(oracle, state)


@pytest.mark.parametrize("mix", ["everything", "counters", "lists"])
def test_a_tree_search_beside_another_writer_merges_as_in_the_naive_replay(mix):
    for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
        print("seed", seed)
        rng = random.Random(f"search {seed} {mix}")
        flow = seeded_replica(seed).flow("f")
        nodes, states = ["root"], []
        for _ in range(30):
            with suppress(InvalidValue):
                nodes.append(flow.update(random_delta(rng, flow.get(flow.base), mix, PATHS)))
            if rng.random() < 0.7:
                nodes.append(flow.rewind(rng.choice(nodes if rng.random() < 0.6 else nodes[-3:])))
        for n in range(8):
            other = flow.update(rng.choice(nodes), {"other": n})
            states += (flow.get(f"{other}+{node}") for node in rng.sample(nodes[1:], 2))
        oracle = Oracle(flow)
        for state in [*states, flow.get()]:
            assert_matches(oracle, state)
        assert flow.verify() == len(oracle.headers)


ERASURES = {
    "a value": ([1, 2], {}, 3, 3),
    "a text's first version": ([Text("a"), DELETE, Text("b"), Text("b c")], {}, Text("b c d"), "b c d"),
    "an edit": ([Text("a"), Text("a b"), Text("a b c")], {}, Text("a b c d"), "a b c d"),
    "an increment": ([1, Increment(10), Increment(100)], {"k": 101}, Increment(5), 106),
    "a counter's start": ([1, 10, Increment(100)], {"k": 100}, Increment(5), 105),
    "an item": ([Append(1), Append(2), Append(3)], {"k": [1, 3]}, Append(4), [1, 3, 4]),
    "an element": ([Add(1), Add(2), Add(3)], {"k": {1, 3}}, Add(2), {1, 2, 3}),
    "a value that is written again": (["old", "secret"], {}, {"x": 1}, {"x": 1}),
}


@pytest.mark.parametrize("case", ERASURES)
def test_an_erased_value_is_absent_and_its_path_can_be_written_again(erase, case):
    changes, left, later, wanted = ERASURES[case]
    flow = seeded_replica(0).flow("f")
    nodes = [flow.update({"k": change}) for change in changes]
    erase([flow], nodes[max(len(nodes) - 2, 1)], {1})
    assert flow.get() == left
    flow.update({"k": later})
    assert (flow.get()["k"], flow.get().conflicts) == (wanted, {})
    assert flow.get(flow.rewind(nodes[-1])) == left
