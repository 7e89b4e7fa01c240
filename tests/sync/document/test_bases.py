"""Logs that start from a base against the naive replay of the whole history: a state is right, or raises."""

import random
from collections import Counter
from contextlib import suppress

import pytest
from oracle import Oracle
from random_changes import CHANGES, FIRST_SEED, MIXES, PATHS, SEEDS, assert_matches, shrink_caches, value_at
from raw_nodes import seeded_replica

from flowstate.edge import Evicted, InvalidValue, Text, UnknownFlow
from flowstate.sync.history.bases import cuts, trimming
from flowstate.sync.history.bases.cuts import Cut


def deliver(source, target, rng, most=None):
    """Node by node, in a random causal order. Returns whether all were taken."""
    theirs, ours = source.internal.flow, target.internal.flow
    nodes = [node for span in theirs.graph.unseen(theirs.tips()).values() for _, node in theirs.sealed(*span)]
    waiting = sorted((node for node in nodes if node.id not in target.taken), key=lambda node: node.header.generation)
    for _ in range(len(waiting) if most is None else min(most, len(waiting))):
        node = rng.choice([one for one in waiting[:6] if target.taken.issuperset(one.header.parents)])
        parents = [ours.position_of(parent) for parent in node.header.parents]
        try:
            with ours.database.write():
                if not all(parents):
                    return False
                ours.check_new(node.id, parents)
                ours.add([node], parents)
                ours.check_present()
        except Evicted:
            return False
        waiting.remove(node)
        target.taken.add(node.id)
    return True


def opened(seed, author):
    flow = seeded_replica(seed).flow("f")
    flow.taken = set()
    flow.internal.host.store.set_setting("former keys", [author.host.signer.key])  # so that it verifies
    return flow


def write(rng, flow, mix, paths):
    base = flow.get(flow.base)
    delta = {p: CHANGES[rng.choice(MIXES[mix])](rng, value_at(base, p)) for p in rng.sample(paths, rng.randint(1, 2))}
    with suppress(InvalidValue):
        flow.update(delta)


@pytest.mark.parametrize("mix", MIXES)
def test_a_trimmed_log_gives_the_whole_historys_state_or_raises(mix, monkeypatch):
    counts = Counter()
    shrink_caches(monkeypatch)
    for seed in range(FIRST_SEED, FIRST_SEED + max(SEEDS // 2, 1)):
        print("seed", seed)
        rng = random.Random(f"{seed} {mix}")
        monkeypatch.setattr(cuts, "WINDOW_NODES", rng.choice([0, 3, 100]))
        monkeypatch.setattr(trimming, "_REPLAYED_NODES", rng.choice([2, 100]))
        whole = seeded_replica(seed)
        writers = [whole.flow("f") for _ in range(rng.randint(2, 4))]
        reading = [rng.choice([0, 0.3, 0.9]) for _ in writers]
        paths = PATHS if mix in ("everything", "dicts", "counters", "sets") else PATHS[1:3]
        rewinding, branching = rng.choice([0, 0, 0.1]), rng.choice([0, 0, 0.1])
        short, seen, states = opened(f"{seed} short", whole), [], []
        for step in range(60):
            n = rng.randrange(len(writers))
            flow, roll = writers[n], rng.random()
            if rng.random() < reading[n]:
                states.append(flow.get().id)
            if roll < rewinding:
                flow.rewind(rng.choice([node.id for node in flow.history(limit=6)] or ["root"]))
            elif roll > 1 - branching / 2:
                writers[n] = flow.branch(rng.choice(["main", "b"]))
            elif roll > 1 - branching:
                with suppress(UnknownFlow):
                    flow.merge(rng.choice(["main", "b"]))
            else:
                own = [(f"own {n}",), (f"own {n}", "x")]
                write(rng, flow, mix, own if not reading[n] and rng.random() < 0.9 else paths)
            if rng.random() < 0.6:
                if not deliver(flow, short, rng, rng.choice([None, 2, 1])):
                    counts["late"] += 1
                    short = opened(f"{seed} {step}", whole)
                    deliver(flow, short, rng)
                counts["merged above a base"] += bool(short.internal.flow.trims)
                seen += [(short.branch(name) if name != "main" else short).get() for name in short.branches()]
            if rng.random() < 0.25:
                store, host = short.internal.flow, short.internal.host
                top = max((tip & 0xFFFFFFFF for tip in store.tips()), default=0)
                tips = [store.positions([bytes.fromhex(one.base)]) for one in writers if is_held(short, one.base)]
                cut = Cut(generation=top - rng.choice([0, 1, 3, 8]), writes=tips, slack=False)
                counts["trims"] += bool(trimming.trim(host, store, cut))
                if rng.random() < 0.7:
                    trimming.sweep(host)
        short.verify()
        oracle = Oracle(writers[0])
        for state in seen:
            with suppress(Evicted):
                assert_matches(oracle, state)
                counts["states"] += 1
        for state_id in states:
            with suppress(Evicted, LookupError):
                if all(bytes.fromhex(node) in short.taken for node in state_id.split("+") if node != "root"):
                    assert_matches(oracle, short.get(state_id))
        for name in short.branches():
            assert_matches(oracle, (short.branch(name) if name != "main" else short).get())
    print(counts)
    assert counts["trims"] > SEEDS and counts["merged above a base"] > SEEDS and counts["states"] > 5 * SEEDS


def is_held(flow, state_id):
    return len(state_id) == 64 and flow.internal.flow.position_of(bytes.fromhex(state_id))


def test_an_edit_of_a_text_that_a_trimmed_rewind_undid_is_never_taken_for_a_plain_one():
    whole = seeded_replica(1)
    editor, short, rng = whole.flow("f"), opened("short", whole), random.Random(1)
    first = editor.update({"other": 1})
    editor.update({"text": Text("one two three")})
    editor.update({"text": Text("one 2 three")})
    whole.flow("f").rewind(first)
    deliver(editor, short, rng)
    store = short.internal.flow
    cut = Cut(writes=[store.positions([bytes.fromhex(editor.base)])], slack=False)
    assert trimming.trim(short.internal.host, store, cut) == 4
    editor.update({"text": Text("one 2 3")})
    deliver(editor, short, rng)
    assert_matches(Oracle(editor), short.get())
