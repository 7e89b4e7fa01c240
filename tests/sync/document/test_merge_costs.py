"""Merges cost what was written. Work is counted in Python calls, at one size and at four times that."""

import cProfile

import pytest
from raw_nodes import seeded_replica

from flowstate.edge import DELETE, Add, Append, Discard, Increment, Text
from flowstate.sync.document import engine
from flowstate.sync.document.text import merge as text


def calls(action):
    with cProfile.Profile() as profile:
        action()
    return sum(entry.callcount for entry in profile.getstats())


def line(flow, state, deltas):
    for delta in deltas:
        state = flow.update(state, delta, checkpoint=False)
    return state


def kept(n):
    return {"k": {"same": 0, "n": n, "count": Increment(1), "log": Append(n)}}


SIDES = {
    "appends against assignments": (lambda n: {"l": Append(n)}, lambda n: {"l": [n]}),
    "adds against assignments": (lambda n: {"s": Add(n)}, lambda n: {"s": {-n}}),
    "adds against discards": (lambda n: {"s": Add(0, n)}, lambda n: {"s": Discard(0)}),
    "increments against assignments": (lambda n: {"n": Increment(1)}, lambda n: {"n": n}),
    "new keys against deletions": (lambda n: {("k", n): 1}, lambda n: {"k": DELETE}),
    "a kept dict against deletions": (kept, lambda n: {"k": DELETE}),
    "a kept dict against edits and deletions": (kept, lambda n: {("k", "same"): n} if n % 2 else {"k": DELETE}),
    "many kept dicts against deletions": (lambda n: {("k", n // 2): {"a": 0, "b": n}}, lambda n: {"k": DELETE}),
}


@pytest.mark.parametrize("sides", SIDES)
def test_merging_two_long_branches_is_linear(monkeypatch, sides):
    monkeypatch.setattr(engine, "SLICE_GENERATIONS", 8)

    def cost(length):
        flow = seeded_replica(0).flow("f")
        fork = line(flow, "root", [kept(-1), {"n": Increment(1), "s": Add(0)}])
        for side in SIDES[sides]:
            line(flow, fork, map(side, range(length)))
        flow.internal.flow.engine.rebuild(())
        return calls(flow.get)

    assert cost(240) < 5.5 * cost(60)


def test_merging_two_long_lines_of_edits_does_not_visit_every_earlier_edit_for_each():
    def cost(length):
        flow = seeded_replica(0).flow("f")
        fork = flow.update({"t": Text("a " * length + "| " + "b " * length)})
        for old in "ab":
            text = flow.get(fork)["t"]
            line(flow, fork, ({"t": Text(text.replace(old, old.upper(), n + 1))} for n in range(length)))
        work = calls(flow.get)
        assert flow.get()["t"] == text.upper()
        return work

    assert cost(400) < 6 * cost(100)


WRITERS = {
    "one key": lambda n: [{"k": n}],
    "their own keys of a new dict": lambda n: [{("new", n): 1}],
    "a list that each starts": lambda n: [{"l": []}, {"l": Append(n)}],
    "one set, assigned": lambda n: [{"s": {n}}],
    "one element": lambda n: [{"s": Add(1)}],
    "a counter that each starts": lambda n: [{"n": 0}, {"n": Increment(1)}],
    "a text that each starts": lambda n: [{"t": Text(str(n))}],
    "deleting or keeping a dict": lambda n: [{"k": DELETE} if n % 2 else kept(n)],
}


@pytest.mark.parametrize("writes", WRITERS)
def test_reading_many_heads_is_linear(writes):
    def cost(writers):
        flow = seeded_replica(0).flow("f")
        fork = flow.update(kept(-1))
        for n in range(writers):
            line(flow, fork, WRITERS[writes](n))
        flow.internal.flow.engine.rebuild(())
        return calls(lambda: (flow.get().to_dict(), flow.get().conflicts))

    assert cost(200) < 5.5 * cost(50)


def test_one_process_reads_the_window_of_writers_who_never_meet_for_all_later_ones(tmp_path):
    with seeded_replica(0, tmp_path) as replica:
        flow = replica.flow("f")
        for who in "ab":
            line(flow, "root", ({who: n} for n in range(400)))
        flow.get()
        flow.update("root", {"c": "last"})  # a new writer, since the others' backlogs spare reading the window
    costs = []
    for n in range(2):
        with seeded_replica(n, tmp_path) as replica:
            costs.append(calls(replica.flow("f").get))
            assert replica.flow("f").get() == {"a": 399, "b": 399, "c": "last"}
    assert costs[1] < costs[0] / 20


@pytest.mark.parametrize("undone", [{"other": 1}, {"t": Text("[a0] undone [b0]")}], ids=["another key", "an edit"])
def test_text_merges_do_not_grow_after_a_rewind(monkeypatch, undone):
    monkeypatch.setattr(text, "_KEPT_VERSIONS", 4)
    flow = seeded_replica(0).flow("f")
    start = flow.update({"t": Text("[a0] [b0]")})
    abandoned = flow.update(undone)
    flow.rewind(start)
    flow.update(abandoned, {"t": Text(flow.get(abandoned)["t"] + ".")})
    costs = []
    for n in range(160):
        state = flow.get()
        for who in "ab":
            flow.update(state.id, {"t": Text(state["t"].replace(f"{who}{n}", f"{who}{n + 1}"))}, checkpoint=False)
        costs.append(calls(flow.get))
    assert flow.get()["t"] == "[a160] [b160]."
    assert sum(costs[128:]) < 1.2 * sum(costs[20:52])


@pytest.mark.parametrize("company", [False, True], ids=["alone", "beside another writer"])
def test_rewinding_to_one_checkpoint_again_and_again_costs_the_same(company):
    flow = seeded_replica(0).flow("f")
    checkpoint = flow.update({"k": 0})

    def attempt():
        tried = flow.update({"k": 1}, checkpoint=False)
        flow.rewind(checkpoint)
        if company:
            flow.update(tried, {"j": 1}, checkpoint=False)
        assert flow.get() == ({"k": 0, "j": 1} if company else {"k": 0})

    costs = [calls(attempt) for _ in range(150)]
    assert sum(costs[120:]) < 1.3 * sum(costs[10:40])
