"""The window of requests, on simulated links. Times are the simulator's."""

import os
import random
import statistics
from itertools import pairwise

import pytest

from flowstate.edge import Append
from flowstate.proto.limits import MAX_BATCH_BYTES, MAX_WINDOW_BYTES
from flowstate.proto.messages import Message
from flowstate.simulations import Simulation
from flowstate.sync.protocol.responder import Responder

SATELLITE = {"delay_s": 0.3, "bandwidth_kbps": 20_000}
ROUND_TRIP_S, BYTES_PER_S = 0.6, 2.5e6
SEEDS = int(os.environ.get("FLOWSTATE_TEST_SEEDS", 2))


def one_value(device, rng):
    device.flow("f").update({"blob": rng.randbytes(4_000_000)})


def long_history(device, rng):
    flow = device.flow("f")
    for _ in range(500):
        flow.update({"log": Append(rng.randbytes(rng.randrange(16_000)))}, checkpoint=False)


def many_flows(device, rng):
    for n in range(280):
        device.flow(f"run/{n}").update({"n": rng.randbytes(14_000)})


def large_nodes(device, rng):
    for _ in range(20):
        device.flow("f").update({"log": Append({"page": rng.randbytes(100_000).hex()})}, checkpoint=False)


def timed_sync(sim, name):
    start = sim.now
    sim[name].sync(600)
    return sim.now - start


@pytest.mark.parametrize("write", [one_value, long_history, many_flows, large_nodes])
def test_four_megabytes_fill_a_long_link_both_ways_and_travel_once(write):
    with Simulation(["a", "b"], seed=1, live=False) as sim:
        sim.shape(**SATELLITE)
        write(sim["a"], random.Random(0))
        sim["b"].follow("*")
        for name in "ab":
            assert timed_sync(sim, name) < 4e6 / BYTES_PER_S + 9 * ROUND_TRIP_S
            assert sim.bytes_sent(name) + sim.bytes_received(name) < 4.7e6
        assert all(sim["b"].flow(name).get() == sim["a"].flow(name).get() for name in sim.cloud.flows()[-3:])
        assert sim["b"].status().nodes == sim["a"].status().nodes and not sim["a"].status().unacknowledged


def test_an_aggregator_of_the_first_release_is_asked_one_thing_at_a_time_and_nothing_new(monkeypatch):
    asked = []

    def exchange(responder, request, device, body, answer=Responder.exchange):
        asked.append(sim.now)
        assert not body.columns and not any(flow.page or flow.asks_tips for flow in body.flows)
        return answer(responder, request, device, body)

    monkeypatch.setattr(Message, "with_gap", lambda message, gap_s: message)
    monkeypatch.setattr(Responder, "exchange", exchange)
    with Simulation(["a", "b"], seed=1, live=False) as sim:
        sim.shape(**SATELLITE)
        for n in range(100):
            sim["a"].flow("f").update({"log": Append(random.Random(n).randbytes(10_000))}, checkpoint=False)
        sim["a"].sync(), sim["b"].follow("f"), sim["b"].sync()
        assert sim["b"].flow("f").get() == sim["a"].flow("f").get()
    assert len(asked) > 12 and min(later - at for at, later in pairwise(asked)) >= ROUND_TRIP_S


def live_delays(sim, count):
    flow, written_at, delays = sim["a"].flow("live"), [], []
    watch = (
        sim["b"]
        .flow("live")
        .watch(lambda change: delays.extend(sim.now - at for at in written_at[len(delays) : change.state["n"] + 1]))
    )
    for n in range(count):
        written_at.append(sim.now)
        flow.update({"n": n})
        sim.run(0.1)
    sim.run(30)
    assert watch and len(delays) == count
    return delays


@pytest.mark.parametrize(("upload_bytes", "most"), [(0, 1.3), (10_000_000, 2)])
def test_live_writes_wait_neither_for_acknowledgements_nor_for_an_upload(upload_bytes, most):
    with Simulation(["a", "b"], seed=1) as sim:
        sim.shape("a", **SATELLITE)
        sim["a"].flow("live"), sim["b"].flow("live"), sim.run(5)
        sim["a"].flow("bulk").update({"blob": random.Random(0).randbytes(upload_bytes)})
        assert statistics.median(live_delays(sim, 50)) < most * SATELLITE["delay_s"]


def test_the_envelopes_of_live_writes_do_not_fill_a_narrow_link():
    with Simulation(["a", "b"], seed=1) as sim:
        sim.shape("a", delay_s=0.3, bandwidth_kbps=32)
        sim["a"].flow("live"), sim["b"].flow("live"), sim.run(5)
        assert statistics.median(live_delays(sim, 400)) < 1
        assert sim.bytes_sent("a") < 0.35 * 4000 * 40


def test_no_more_than_a_window_is_sent_into_a_link_that_has_stopped():
    with Simulation(["a"], seed=1) as sim:
        sim.shape(delay_s=1, bandwidth_kbps=1_000_000)
        sim["a"].flow("f").update({"blob": random.Random(0).randbytes(16_000_000)})
        while sim.bytes_sent("a") < 6e6:
            sim.run(0.5)
        sim.cut("a", direction="down")
        before = sim.bytes_sent("a")
        sim.run(60)
        assert sim.bytes_sent("a") - before < MAX_WINDOW_BYTES + 6 * MAX_BATCH_BYTES


@pytest.mark.parametrize("seed", range(SEEDS))
def test_long_transfers_survive_loss_reordering_and_writes_on_both_sides(seed):
    rng = random.Random(seed)
    with Simulation(["a", "b", "c"], seed=seed) as sim:
        faults = {name: rng.choice([0, 0.02, 0.15]) for name in ("loss", "duplication", "reordering")}
        sim.shape(**SATELLITE, **faults)
        sim.cut("c")
        flows, written = [sim[name].flow("f") for name in "abc"], []

        def write(flow):
            size_bytes = rng.choice([10, 10, 3000, 12_000, 12_000]) if rng.random() < 0.98 else 150_000
            written.append(rng.randbytes(size_bytes).hex()[:size_bytes])
            extra = {"blob": rng.randbytes(400_000)} if rng.random() < 0.01 else {}
            flow.update({"log": Append(written[-1]), **extra}, checkpoint=False)

        for flow in flows[:2]:
            for _ in range(100):
                write(flow)
        sim.run(rng.choice([1, 30]))
        sim.heal("c")
        if rng.random() < 0.3:
            sim.flap(rng.choice("abc"), up_s=3, down_s=2)
        for _ in range(30):
            write(rng.choice(flows))
            sim.run(rng.expovariate(4))
        sim.check()
        assert all(sorted(flow.get()["log"]) == sorted(written) for flow in flows)
