"""A session's scheduling, on simulated networks."""

import random
from contextlib import suppress

from flowstate.edge import Append, NetworkError
from flowstate.simulations import Simulation


def test_a_device_that_keeps_opening_flows_still_sends_them():
    with Simulation(["a"], seed=1) as sim:
        sim.shape("a", delay_s=0.15)
        for n in range(60):
            sim["a"].flow(f"chat/{n}").update({"n": n})
            sim.run(0.1)
        assert len(sim.cloud.flows()) > 45


def test_repeated_one_shot_syncs_get_through_a_slow_link():
    with Simulation(["a", "b"], seed=1, live=False) as sim:
        rng, flow = random.Random(0), sim["a"].flow("f")
        for _ in range(20):
            flow.update({"l": Append(rng.randbytes(8000))}, checkpoint=False)
        sim["a"].sync()
        sim.shape("b", bandwidth_kbps=16)
        sim["b"].flow("f")
        for _ in range(5):
            with suppress(NetworkError):
                sim["b"].sync()
            sim.run(120)
        assert sim["b"].status().nodes == 20
        assert sim.bytes_received("b") < 2 * 20 * 8000
