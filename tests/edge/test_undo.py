"""Transactions, and undoing some nodes while the others stand."""

import random

import pytest

from flowstate.edge import Add, Append, Increment, InvalidValue, Replica


@pytest.fixture
def flow(tmp_path):
    with Replica(tmp_path, durability="normal") as replica:
        yield replica.flow("f")


@pytest.mark.parametrize("seed", range(12))
def test_undoing_nodes_leaves_what_the_others_alone_would_have_made(flow, seed):
    rng, expected, chosen = random.Random(seed), flow.replica.flow("expected"), []
    for number in range(40):
        delta = {"n": Increment(number), "log": Append(number), "seen": Add(number), ("at", rng.randrange(5)): number}
        node = flow.update(delta)
        if rng.random() < 0.5:
            chosen.append(node)
        else:
            expected.update(delta)
    rng.shuffle(chosen)
    state = flow.get(flow.undo(chosen))
    assert state.to_dict() == expected.get().to_dict() and not state.conflicts
    assert {node.id for node in flow.history() if node.undone} == set(chosen)
    flow.update({"n": Increment(1)})
    assert flow.get()["n"] == expected.get()["n"] + 1 and flow.verify()


def test_only_updates_can_be_undone(flow):
    first = flow.update({"n": 1})
    rewind = flow.rewind("root")
    for given in ([first, rewind], first, [flow.branch("other").update({"n": 2})]):
        with pytest.raises(InvalidValue):
            flow.undo(given)
    assert flow.get().id == rewind


def test_a_transaction_that_fails_leaves_nothing_and_the_handle_goes_on(flow):
    first = flow.update({"n": Increment(1)})
    with pytest.raises(KeyboardInterrupt), flow.transaction():
        flow.update({"n": Increment(10)})
        flow.undo([first])
        assert flow.peek()["n"] == 10
        raise KeyboardInterrupt
    assert flow.base == flow.peek().id == first
    with flow.transaction():
        flow.update({"n": Increment(2)}), flow.update({"n": Increment(4)})
    assert flow.get()["n"] == 7 and flow.verify() == 3
