"""Bases in the simulator: planted bugs are caught, also where no replica had the whole history at the time."""

import pytest

from flowstate.edge import Increment
from flowstate.simulations import BrokenInvariant, Simulation, simulate, violations
from flowstate.sync.document import base
from flowstate.sync.document.cells import Cell
from flowstate.sync.environment import Tuning
from flowstate.sync.history.bases import keeping


@pytest.fixture
def forgetful_bases(monkeypatch):
    """They leave out the counters' totals."""
    monkeypatch.setattr(base, "Cell", lambda writes, total, *rest: Cell(writes, None, *rest))


def broken(sim):
    with pytest.raises(BrokenInvariant) as caught:
        sim.check()
    return {one.invariant for one in caught.value.violations}


def test_the_storms_catch_a_base_that_forgets_something(forgetful_bases):
    caught = ({one["invariant"] for one in simulate("chaos", seed).violations} for seed in range(1, 40))
    assert any(violations.ONE_VALUE in invariants for invariants in caught)


def test_a_wrong_base_that_all_replicas_shared_meets_the_archive(forgetful_bases):
    with Simulation(["a"], tuning=Tuning(base_slack=0)) as sim:
        sim["a"].flow("f").update({"n": Increment(), "m": 1})
        sim.settle()
        sim["a"].drop("f")
        sim.run(2)
        assert sim.cloud.retain("*", 0, wait_s=0, archive=sim.internal.archive)[0].nodes == 1
        sim["a"].flow("f")
        assert violations.ONE_VALUE in broken(sim)


def test_trimming_what_the_aggregator_never_had_is_caught(monkeypatch):
    monkeypatch.setattr(keeping, "acknowledged_tips", lambda flow, fleet: flow.tips().values())
    monkeypatch.setattr(keeping.sync_state, "shared_tips", lambda flow: tuple(flow.tips()))
    with Simulation(["a"]) as sim:
        sim.cut("a")
        sim["a"].flow("f", keep_s=0).update({"n": 1})
        assert sim["a"].compact().trimmed_nodes == 1
        monkeypatch.undo()
        assert violations.ONLY_COPY in broken(sim)
