from random import Random

import pytest

from flowstate.edge import Append, Increment
from flowstate.simulations import Simulation, lost_to_last_write_wins


def lost_when_apart(*writes):
    with Simulation(["a", "b"]) as sim:
        sim.partition(["a"], ["b"])
        for name, delta in writes:
            sim.run(1)
            flow = sim[name].flow("f")
            flow.rewind("root") if delta == "rewind" else flow.update(delta)
        sim.check()
        return [(w.author, w.path, w.value, w.winner) for w in lost_to_last_write_wins(sim.cloud.flow("f"))]


def test_the_older_of_two_concurrent_writes_is_lost():
    assert lost_when_apart(("a", {"k": 0}), ("a", {"k": 1}), ("b", {"k": 2})) == [("a", ("k",), 1, "b")]


def test_different_paths_equal_values_and_undone_writes_lose_nothing():
    assert lost_when_apart(("a", {"d": {"x": 1}, "k": 1}), ("b", {"d": {"y": 1}, "k": 1})) == []
    assert lost_when_apart(("a", {"k": 1}), ("a", "rewind"), ("b", {"k": 2})) == []


def test_a_counter_loses_the_whole_of_one_side():
    one = {"n": Increment(1)}
    assert lost_when_apart(("b", one), ("a", one), ("a", one), ("b", one)) == [("a", ("n",), 1, "b")] * 2


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_real_last_write_wins_store(seed):
    random = Random(seed)
    store = dict.fromkeys(["a", "b", "c", "cloud"], (0, []))
    with Simulation(["a", "b", "c"], live=False) as sim:
        for item in range(40):
            sim.run(1)
            name = random.choice("abc")
            sim[name].flow("f").update({"log": Append(item)})
            store[name] = sim.now, [*store[name][1], item]
            if random.random() < 0.4:
                sim[name].sync()
                store[name] = store["cloud"] = max(store[name], store["cloud"])
        sim.check()
        lost = [write.value for write in lost_to_last_write_wins(sim.cloud.flow("f"))]
    assert lost
    assert sorted(lost) == sorted(set(range(40)) - set(max(store.values())[1]))
