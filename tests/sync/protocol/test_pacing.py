"""A device under an aggregator that asks for a gap between live writes, on a simulated network."""

import pytest

from flowstate.edge import Append
from flowstate.simulations import Simulation

GAP_S = 0.4


@pytest.fixture
def sim():
    with Simulation(["a", "b"], seed=1) as sim:
        sim["a"].flow("f").update({"log": Append(-1)}), sim["b"].flow("f")
        sim.cloud.internal.responder.gap_s = GAP_S
        sim.settle()
        sim.run(100)
        yield sim


@pytest.mark.parametrize("delay_s", [0.001, 0.1])
def test_live_writes_gather_for_the_gap_and_no_longer(sim, monkeypatch, delay_s):
    responder, exchanges, flow = sim.cloud.internal.responder, [], sim["a"].flow("f")
    exchange = responder.exchange
    monkeypatch.setattr(responder, "exchange", lambda *asked: exchanges.append(asked[1].name) or exchange(*asked))
    sim.shape("a", delay_s=delay_s)
    for n in range(200):  # 4 s at 50 Hz
        flow.update({"log": Append(n)})
        sim.run(0.02)
        assert sim.cloud.flow("f").get()["log"][-1] >= n - (GAP_S + delay_s) * 50 - 2
    sim.run(GAP_S + 2 * delay_s + 0.05)
    assert sim["b"].flow("f").get()["log"] == list(range(-1, 200))
    assert 10 <= exchanges.count("a") <= 16 and exchanges.count("b") <= 16  # heartbeats add a few


def test_a_first_write_and_a_sync_do_not_wait(sim):
    sim.shape("a", delay_s=0.001)
    flow = sim["a"].flow("f")
    flow.update({"x": 1})
    sim.run(0.02)
    flow.update({"x": 2})
    sim.run(0.02)
    assert sim.cloud.flow("f").get()["x"] == 1
    before = sim.now
    sim["a"].sync()
    assert sim.cloud.flow("f").get()["x"] == 2 and sim.now - before < 0.05
