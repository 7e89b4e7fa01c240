"""The invariant on restores, with the bugs that it must catch."""

from contextlib import suppress

import inside
import pytest

from flowstate.edge import Evicted, InvalidToken
from flowstate.simulations import Simulation, violations
from flowstate.sync.protocol.tasks import Tasks

PIN = "493817"


def restore_behind_a_revocation_and_an_erasure(sim):
    sim["a"].flow("f").update({"pin": PIN})
    sim.settle()
    token, backup = sim.cloud.invite(), sim.backup("cloud")
    sim.revoke("thief")
    sim["a"].flow("f").erase(PIN)
    sim.settle()
    sim.cut("a"), sim.cut("b")
    sim.restore("cloud", backup)
    loot = sim["thief"].flow("f")
    sim.run(70)
    stolen = loot.get().get("pin")
    with suppress(InvalidToken):
        sim.add_device("intruder", join=False).join(token, name="intruder")
    sim.heal()
    sim.run(70)
    return stolen


def details(sim):
    return [one.detail for one in sim.internal.ledger.violations if one.invariant == violations.RESTORE]


def test_members_that_come_back_end_the_hold_without_an_operator():
    with Simulation(["a", "b", "thief"]) as sim:
        assert restore_behind_a_revocation_and_an_erasure(sim) is None
        assert sim.cloud.restore_status() is None and sim.cloud.flow("f").get() == {}
        sim.check()


def test_a_restore_that_goes_unnoticed_is_caught(monkeypatch):
    inside.overlook_restores(monkeypatch)
    with Simulation(["a", "b", "thief"]) as sim:
        assert restore_behind_a_revocation_and_an_erasure(sim) == PIN
        assert details(sim)[:2] == [
            "it handed out 'f' when 1 of 3 members had reported",
            "a device enrolled with an invitation from before the restore",
        ]


@pytest.mark.parametrize("planted", [False, True])
def test_a_member_that_reports_before_it_has_sent_its_erasures_is_caught(monkeypatch, planted):
    with Simulation(["a"]) as sim:
        sim["a"].flow("f").update({"pin": PIN})
        sim.settle()
        backup = sim.backup("cloud")
        sim["a"].flow("f").erase(PIN)
        sim.settle()
        if planted:
            monkeypatch.setattr(Tasks, "add_flow", lambda self, name, round_number: None)
        sim.restore("cloud", backup)
        sim.run(10)
        monkeypatch.undo()
        sim.cut("a")
        flow = sim.add_device("new").flow("f")
        sim.run(10)
        assert ("pin" in flow.get()) == bool(details(sim)) == planted


def test_the_check_ends_a_hold_that_only_keeps_a_value_from_being_read_on_demand():
    blob = bytes(range(256)) * 700
    with Simulation(["writer", "reader"]) as sim:
        sim["reader"].follow("*", tensors="on-demand")
        sim["writer"].flow("f").update({"blob": blob})
        sim.settle()
        sim.empty_aggregator()
        sim.run(70)
        assert sim.cloud.restore_status().members == 0  # so no majority can end the hold
        with pytest.raises(Evicted, match="cloud confirm"):
            sim["reader"].flow("f").get()["blob"]
        sim.check()
        assert sim.cloud.restore_status() is None and sim["reader"].flow("f").get()["blob"] == blob
