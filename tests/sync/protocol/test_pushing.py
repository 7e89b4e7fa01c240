"""Notices that carry their nodes, on simulated networks."""

import random

import pytest

from flowstate.edge import Append
from flowstate.proto.limits import MAX_PUSHED_BYTES
from flowstate.simulations import Simulation
from flowstate.sync.history.verification import acknowledged_tips

DELAY_S = 0.2


@pytest.fixture
def sim():
    with Simulation(["a", "b", "c"], seed=1) as sim:
        sim["a"].flow("f").update({"x": 0}), sim["b"].flow("f")
        sim.settle()
        for name in "ab":
            sim.shape(name, delay_s=DELAY_S)
        sim.run(100)
        yield sim


def hops_until_seen(sim, value):
    sim["a"].flow("f").update({"x": value})
    for hops in range(1, 20):
        sim.run(DELAY_S * 1.05)
        if sim["b"].flow("f").get()["x"] == value:
            return hops
    return None


@pytest.mark.parametrize(
    ("value", "hops"), [(1, 2), (random.Random(0).randbytes(MAX_PUSHED_BYTES), 4)], ids=["small", "large"]
)
def test_a_small_write_needs_no_request_from_its_reader(sim, value, hops):
    assert hops_until_seen(sim, value) == hops
    sim.run(1)
    b = sim["b"]
    assert b.status().unacknowledged == {}
    assert [tip.hex() for tip in acknowledged_tips(b.flow("f").internal.flow, b.host.fleet)] == [b.flow("f").get().id]


def test_a_device_that_has_missed_a_revocation_takes_no_pushed_node(sim):
    sim.shape("b", loss=1, delay_s=DELAY_S)
    sim.cloud.revoke("c")
    sim.run(2)
    sim.shape("b", loss=0, delay_s=DELAY_S)
    assert hops_until_seen(sim, 1) > 4
    assert sim["b"].host.trust.revoked


def test_a_device_that_asks_for_nothing_is_soon_sent_no_more_nodes(sim):
    sim.cut("b", direction="up")
    sim.shape("a", delay_s=0.001)
    flow, rng = sim["a"].flow("f"), random.Random(0)
    for _ in range(40):
        flow.update({"log": Append(rng.randbytes(2000))})
        sim.run(0.04)
    sim.run(DELAY_S)
    assert len(sim.cloud.flow("f").get()["log"]) == 40
    assert 2 <= len(sim["b"].flow("f").get()["log"]) <= 8  # its last request had room for 16 KiB


def test_a_notice_that_is_lost_after_a_push_is_made_up_for_within_seconds(sim):
    assert hops_until_seen(sim, 1) == 2
    sim.run(1)
    sim.shape("b", loss=1, delay_s=DELAY_S)
    sim["a"].flow("f").update({"x": 2})
    sim.run(0.5)
    sim.shape("b", loss=0, delay_s=DELAY_S)
    sim.run(4)
    assert sim["b"].flow("f").get()["x"] == 2


def test_with_many_heads_pushed_nodes_are_confirmed_seldom(sim):
    flow = sim["a"].flow("f")
    for n in range(200):
        flow.branch(f"branch {n}")
    sim.heal(), sim.settle()
    before = sim.bytes_sent("b")
    for n in range(30):
        flow.update({"x": n})
        sim.run(0.2)
    assert sim.bytes_sent("b") - before < 6 * 200 * 34
