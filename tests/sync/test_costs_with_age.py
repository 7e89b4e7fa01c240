"""A round costs the same at ten times the age. Work is counted in nodes read, steps through the graph and queries."""

import random
from collections import Counter

import pytest
from raw_nodes import copy_nodes, seeded_replica

from flowstate.edge import DELETE, Append, Increment
from flowstate.proto import values
from flowstate.sync.document import engine
from flowstate.sync.graph.ancestry import Graph, size
from flowstate.sync.history.open_flow import OpenFlow
from flowstate.sync.storage import flow_log
from flowstate.sync.storage.sqlite import SqliteDatabase

YOUNG, OLD = 60, 600
COUNTED = {"nodes": (OpenFlow, "body"), "steps": (Graph, "segment"), "queries": (SqliteDatabase, "rows")}


@pytest.fixture
def work(monkeypatch):
    counts = Counter()

    def count(name, owner, attribute):
        function = getattr(owner, attribute)

        def call(*arguments, **options):
            counts[name] += 1
            return function(*arguments, **options)

        monkeypatch.setattr(owner, attribute, call)

    for name, place in {**COUNTED, "values": (values, "decode_checked")}.items():
        count(name, *place)

    def measure(action):
        before = counts.copy()
        action()
        return counts - before

    return measure


def costs_at_both_ages(work, one_round, rounds=20):
    """`one_round` takes the round's number, and whether it is measured."""
    costs = {YOUNG: Counter(), OLD: Counter()}
    for n in range(OLD + rounds):
        if (age := next((age for age in costs if age <= n < age + rounds), None)) is None:
            one_round(n, False)
        else:
            costs[age] += work(lambda: one_round(n, True))  # noqa: B023
    return costs[YOUNG], costs[OLD]


def send(writer, delta, receiver):
    """Write a node, and hand over that one alone."""
    theirs, ours = writer.internal.flow, receiver.internal.flow
    node = theirs.node(theirs.position_of(bytes.fromhex(writer.update(delta, checkpoint=False))))
    with ours.database.write():
        ours.add([node], [ours.position_of(parent) for parent in node.header.parents])


def assert_flat(young, old):
    for name in COUNTED:
        assert 0 < old[name] <= 1.5 * young[name], (name, young, old)


FLEETS = {  # what the sensor writes, what the controller writes, and the values after the sensor's nth round
    "values": (
        lambda n: {"pose": {"x": n, "frame": "map"}, "mode": "auto"},
        lambda n: {"speed": n, "mode": "auto"},
        lambda n: {"pose": {"x": n - 1, "frame": "map"}, "mode": "auto", "speed": n - 1},
    ),
    "increments": (lambda n: {"n": Increment(1)}, lambda n: {"n": Increment(10)}, lambda n: {"n": 11 * n}),
    "appends": (lambda n: {"log": Append(0)}, lambda n: {"log": Append(0)}, lambda n: {"log": [0] * 2 * n}),
    "a consumed queue": (
        lambda n: {"queue": Append(n), "alarm": True},
        lambda n: {"queue": [], "alarm": DELETE},
        lambda n: {"queue": []},
    ),
    "a corrected reading": (lambda n: {"n": 5}, lambda n: {"n": Increment(1)}, lambda n: {"n": 5 + n}),
}


@pytest.mark.parametrize("fleet", FLEETS)
def test_a_controller_beside_a_sensor_that_never_reads(work, fleet):
    sensed, commanded, wanted = FLEETS[fleet]
    sensor, controller = (seeded_replica(n).flow("f") for n in range(2))

    def one_round(n, measured):
        send(sensor, sensed(n), controller)
        controller.get()
        controller.update(commanded(n), checkpoint=False)

    assert_flat(*costs_at_both_ages(work, one_round))
    assert controller.get() == wanted(OLD + 20)


def test_sensors_that_are_slower_than_their_controller(work):
    replica = seeded_replica(0)
    controller, *sensors = (replica.flow("f") for _ in range(3))

    def one_round(n, measured):
        sensors[n % 2].update({"n": Increment(1), n % 2: n}, checkpoint=False)
        controller.get()
        controller.update({"n": Increment(10)}, checkpoint=False)

    assert_flat(*costs_at_both_ages(work, one_round))
    assert controller.get() == {"n": 11 * (OLD + 20), 0: OLD + 18, 1: OLD + 19}


def test_a_slow_sensor_finds_its_unsent_node_without_a_walk_through_all_that_it_received(work):
    sensor, controller = (seeded_replica(n).flow("f") for n in range(2))
    log, steps = sensor.internal.flow, []

    def find_unsent():
        assert size(log.graph.unseen(log.tips(), sent)) == 1

    for n in range(240):
        controller.get()
        sent = list(log.tips())
        send(sensor, {"sensed": n}, controller)
        steps.append(work(find_unsent)["steps"])
        for key in "ab":  # they arrive after the sensor has written again, so its line is never forked at its tip
            send(controller, {key: n}, sensor)
    assert 0 < sum(steps[216:]) <= 1.5 * sum(steps[24:48])


@pytest.mark.parametrize("fleet", ["values", "increments", "appends"])
def test_a_controller_that_has_just_restarted(monkeypatch, tmp_path, work, fleet):
    monkeypatch.setattr(engine, "SAVE_WEIGHT", 6000)  # so that both ages have cached states to start from
    sensed, commanded, wanted = FLEETS[fleet]
    sensor, replicas = seeded_replica(0).flow("f"), [seeded_replica(1, tmp_path)]

    def one_round(n, measured):
        if measured:
            replicas.pop().close()
            replicas.append(seeded_replica(n, tmp_path))
        controller = replicas[0].flow("f")
        send(sensor, sensed(n), controller)
        controller.get()
        controller.update(commanded(n), checkpoint=False)

    assert_flat(*costs_at_both_ages(work, one_round))
    with replicas[0] as replica:
        assert replica.flow("f").get() == wanted(OLD + 20)


@pytest.mark.parametrize("target", ["a random state", "the last state"])
def test_an_update_and_a_rewind(work, target):
    flow, rng = seeded_replica(0).flow("f"), random.Random(0)
    counts = {flow.update({"tries": 1000}): 1000}
    states = list(counts)

    def one_round(n, measured):
        before = flow.base
        states.append(flow.update({"tries": Increment(1)}))
        counts[states[-1]] = counts[before] + 1
        chosen = rng.choice(states) if target == "a random state" else before
        counts[flow.rewind(chosen)] = counts[chosen]
        assert flow.get()["tries"] == counts[chosen]

    assert_flat(*costs_at_both_ages(work, one_round, 60))


def test_a_first_read_does_not_decode_values_that_were_overwritten(work):
    writer, reader = (seeded_replica(n).flow("f") for n in range(2))
    for n in range(400):
        writer.update({"pose": {"x": [n], "y": [-n]}, "battery": f"{n / 4}%"}, checkpoint=False)
    copy_nodes(writer, reader)
    cost = work(reader.get)
    assert cost["nodes"] == 400 and 3 <= cost["values"] < 40
    assert reader.get() == {"pose": {"x": [399], "y": [-399]}, "battery": "99.75%"}


def test_the_first_read_of_more_siblings_than_there_are_cached_ids_is_linear(monkeypatch, work):
    monkeypatch.setattr(flow_log, "_CACHED_IDS", 16)

    def queries(siblings):
        flow = seeded_replica(0).flow("f")
        for n in range(siblings):
            flow.update("root", {"k": n, "log": Append(n)}, checkpoint=False)
        flow.internal.flow.forget()
        return work(flow.get)["queries"]

    assert 0 < queries(400) < 4.1 * queries(100) < 4.1 * 4 * 100
