"""The graph's walks against sets of ancestors, on random histories whose writers go at different speeds."""

import random

import pytest
from raw_nodes import seeded_replica

from flowstate.sync.graph.ancestry import GENERATION


@pytest.mark.parametrize("seed", range(3))
def test_walks_find_what_the_sets_of_ancestors_say(seed):
    rng, replica = random.Random(seed), seeded_replica(seed)
    handles = [replica.flow("f") for _ in range(4)]
    log, past = handles[0].internal.flow, {}
    for _ in range(300):
        (writer,) = rng.choices(range(4), [6, 6, 1, 1])
        if writer < 2 and rng.random() < 0.5:
            handles[writer].get()
        node = log.position_of(bytes.fromhex(handles[writer].update({"k": 1}, checkpoint=False)))
        past[node] = {node}.union(*(past[parent] for parent in log.graph.parents(node)))
    nodes = list(past)
    for _ in range(300):
        at = rng.randrange(10, len(nodes))
        heads, view = (rng.sample(nodes[at - 10 : at], rng.randint(1, 3)) for _ in range(2))
        floor = rng.choice([0, 0, rng.randrange(40)])
        ours, theirs = (set().union(*map(past.get, state)) for state in (heads, view))
        spans = log.graph.unseen(heads, view, floor=floor).values()
        found = {node for first, last in spans for node in range(first, last + 1)}
        assert found == {node for node in ours - theirs if node & GENERATION > floor}
        assert log.graph.includes(heads, view) == (theirs <= ours)
        assert set(log.graph.reduce(heads)) == {one for one in heads if sum(one in past[top] for top in heads) == 1}
