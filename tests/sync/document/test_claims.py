"""Leases against the naive replay, on random histories with rewinds, restored aggregators and faulty members."""

import random
from contextlib import suppress

import pytest
from oracle import Oracle
from random_changes import CHANGES, FIRST_SEED, MIXES, PATHS, SEEDS, assert_matches, shrink_caches, value_at
from raw_nodes import copy_nodes, seeded_replica, write_raw

from flowstate.edge import InvalidValue, UsageError
from flowstate.proto import values
from flowstate.proto.records import Kind, Operation
from flowstate.sync.document.claims import Claims


def record(kind, value):
    return Operation(kind, (), values.encode(value))


def in_fleet(seed, fleet=None):
    """A handle whose replica takes `fleet`, or else its own key, for the fleet's."""
    replica = seeded_replica(seed)
    flow, key = replica.flow("f"), fleet or bytes.fromhex(replica.key)
    replica.host.store.fleet, replica.host.store.author_name = key, lambda author: author.hex()[:12]
    with replica.host.database.write():  # as admission would
        replica.host.database.run("INSERT INTO writers VALUES (?, ?)", key, flow.internal.flow.number)
    return flow


def live(state):
    return set(Claims(state.internal.root).live)


def random_history(seed, mix):
    rng = random.Random(f"{seed} {mix}")
    cloud = in_fleet(f"{seed} cloud")
    fleet = cloud.internal.host.fleet
    flows = [cloud, *(in_fleet(f"{seed} {n}", fleet) for n in range(rng.randint(1, 3)))]
    rewinding, syncing, forgetting = rng.choice([0, 0.1]), rng.choice([0.3, 0.7]), rng.choice([0, 0.3])
    tokens, seen = [1], []
    for number in range(2, rng.randint(30, 80)):
        flow, roll = rng.choice(flows), rng.random()
        if rng.random() < syncing:
            copy_nodes(rng.choice([cloud, *flows]), flow, rng, rng.choice([None, None, 3]))
        if rng.random() < 0.85:
            seen.append(flow.get())
        past = [node.id for node in flow.history()] or ["root"]
        held = sorted(live(flow.get(flow.base)))
        if roll < rewinding:
            flow.rewind(rng.choice(past[-8:]))
        elif roll > (0.2 if flow is cloud else 0.97):  # a member's decision is nonsense
            if rng.random() < forgetting:
                flow.update(rng.choice(past[-6:]), {})
                held = sorted(live(flow.get(flow.base)))
            token, ends = rng.choice([number, number, 0, *held[:1]]), rng.sample(held, min(len(held), rng.randrange(2)))
            path = [record(Kind.CLAIMED, list(rng.choice(PATHS)))] * (token == number)
            write_raw(flow, [record(Kind.CLAIM, [number, token, fleet, bytes(16), 0, ends, "a"]), *path])
            tokens += [number] * (token == number)
        else:
            base, paths = flow.get(flow.base), rng.sample(PATHS[: 3 if mix != "everything" else None], 2)
            delta = {path: CHANGES[rng.choice(MIXES[mix])](rng, value_at(base, path)) for path in paths}
            options = flow.internal.options(None, None, "agent", False)
            if rng.random() < 0.6:
                options.meta.append(record(Kind.LEASE, rng.choice(held if held and rng.random() < 0.8 else tokens)))
            with suppress(InvalidValue, UsageError):  # as for a list that rests on another lease
                seen.append(flow.get(flow.internal.submit(None, delta, options)))
    return rng, flows, seen


@pytest.mark.parametrize("mix", MIXES)
def test_stale_writes_and_live_leases_equal_the_naive_replay(mix, monkeypatch):
    shrink_caches(monkeypatch)
    stale = 0
    for seed in range(FIRST_SEED, FIRST_SEED + max(SEEDS // 2, 2)):
        print("seed", seed)
        rng, flows, seen = random_history(seed, mix)
        late = in_fleet("late", flows[0].internal.host.fleet)
        for flow in flows:
            copy_nodes(flow, late, rng)
        copy_nodes(late, flows[1], rng)
        oracle = Oracle(late)
        for state in [*rng.sample(seen, min(len(seen), 10)), flows[1].get(), late.get()]:
            for read in state, late.get(state.id):
                assert_matches(oracle, read)
                assert {bytes.fromhex(one.node) for one in read.stale} == oracle.stale
                assert live(read) == oracle.leases
        stale += len(oracle.stale)
    assert stale
