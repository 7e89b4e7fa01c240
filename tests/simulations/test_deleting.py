"""Deleted flows in the simulator: among peers, and with a planted bug."""

import pytest

from flowstate.cloud.core import Core
from flowstate.edge import NotAllowed
from flowstate.edge.device import Device
from flowstate.simulations import BrokenInvariant, Simulation, violations


def share(sim):
    for name in sim.devices:
        sim[name].follow("*")
    sim["a"].flow("f").update({"n": 1})
    sim.settle()


def test_a_stale_peer_learns_of_the_deletion_and_hands_nothing_back():
    with Simulation(list("abc")) as sim:
        share(sim)
        sim.partition(["b", "c"])
        sim.cut("c")
        sim["c"].flow("f").update({"late": 1})
        sim.cloud.delete_flows("f")
        sim.run(5)
        sim.partition(["a", "b"])
        sim.run(30)
        sim.heal("c")
        sim.partition(list("abc"))
        sim.run(30)
        assert sim["a"].flows() == sim["b"].flows() == []
        assert sim["c"].flow("f").get()["late"] == 1
        with pytest.raises(NotAllowed, match="never acknowledged"):
            sim["c"].flow("f").update({"late": 2})
        sim.check()
        assert sim.cloud.flows() == []


@pytest.mark.parametrize("ignoring", [[Device], [Device, Core]])
def test_a_deleted_flow_that_stays_or_comes_back_is_caught(monkeypatch, ignoring):
    for kind in ignoring:
        monkeypatch.setattr(kind, "applies_deletions", False)
    with Simulation(["a"]) as sim:
        share(sim)
        sim.cloud.delete_flows("f")
        with pytest.raises(BrokenInvariant) as caught:
            sim.check()
        assert violations.DELETION in {one.invariant for one in caught.value.violations}
