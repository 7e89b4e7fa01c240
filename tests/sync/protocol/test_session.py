"""A session's scheduling, on simulated networks."""

import random
from contextlib import suppress

import pytest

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


@pytest.mark.parametrize("kbps", [2, 32])
def test_sync_goes_on_while_data_moves_unless_it_is_given_a_deadline(kbps):
    with Simulation(["a"], seed=1, live=False) as sim:
        sim.shape(bandwidth_kbps=kbps)
        sim["a"].flow("f").update({"blob": random.Random(0).randbytes(kbps * 125 * 200)})
        with pytest.raises(NetworkError, match="within 40 s: it is still under way"):
            sim["a"].sync(40)
        assert sim.now == pytest.approx(40)
        sim["a"].sync()
        assert sim.now > 200 and not sim["a"].status().unsent_chunks


@pytest.mark.parametrize("fault", ["cut", "silence", "full disk"])
def test_sync_gives_up_half_a_minute_after_data_last_moved(fault):
    with Simulation(["a"], seed=1, live=False) as sim:
        sim.shape(bandwidth_kbps=64)
        sim["a"].flow("f").update({"blob": random.Random(0).randbytes(2_000_000)})
        direction = "both" if fault == "cut" else "down"
        sim.at(50, lambda: sim.fill_disk("cloud") if fault == "full disk" else sim.cut("a", direction=direction))
        with pytest.raises(NetworkError, match="nothing moved for 30 s"):
            sim["a"].sync()
        assert 75 < sim.now < 85
