"""Transactions, and undoing some nodes while the others stand."""

import random
from contextlib import suppress

import pytest

from flowstate.edge import Add, Append, Increment, InvalidValue, Replica, UsageError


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


def test_every_handle_goes_on_after_a_transaction_that_failed(flow):
    first = flow.update({"a": 1})
    writer, reader = flow.replica.flow(flow.name), flow.replica.flow(flow.name)
    with pytest.raises(KeyError), flow.transaction():
        writer.update({"b": 1}), reader.get()
        opened = flow.replica.flow(flow.name)
        raise KeyError
    flow.update({"c": 1})
    assert writer.base == reader.base == first
    writer.update({"d": 1}), reader.update({"e": 1}), opened.update({"f": 1})
    assert flow.get() == dict.fromkeys("acdef", 1) and flow.verify() == 5


def test_half_of_an_inner_transaction_is_never_committed(flow):
    def write(*inner):
        with flow.transaction():
            flow.update({"outer": 1})
            with suppress(KeyError), flow.transaction():
                for key in inner:
                    flow.update({key: 1})
                raise KeyError

    with pytest.raises(UsageError, match="nothing is committed"):
        write("inner")
    assert flow.get() == {}
    write()
    assert flow.get() == {"outer": 1}
