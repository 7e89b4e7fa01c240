"""Accidents after which nothing may be lost. `check` adds convergence, silence and the other invariants."""

import itertools

import inside
import pytest

from flowstate.edge import Append, Increment
from flowstate.proto import values
from flowstate.proto.records import Kind
from flowstate.simulations import Simulation, lost_to_last_write_wins

YEAR_S = 365 * 86400


@pytest.fixture
def sim():
    with Simulation(["a", "b"]) as sim:
        write(sim, "a", "first")
        sim["b"].flow("f")
        sim.settle()
        yield sim


def write(sim, name, word):
    sim[name].flow("f").update({"log": Append(word), "n": Increment(1)})


def assert_everywhere(sim, *words):
    sim.check()
    for name in ["cloud", *sim.devices]:
        state = sim[name].flow("f").get()
        assert (sorted(state["log"]), state["n"]) == (sorted(words), len(words)), name


def test_any_one_message_can_be_dropped():
    for victim in itertools.count():
        with Simulation([]) as sim:
            numbers = itertools.count()
            sim.internal.broker.intercept = lambda name, way, data, n=numbers, v=victim: None if next(n) == v else data
            for name in "ab":
                sim.add_device(name)
                write(sim, name, name)
            sim.run(0.5)
            sim["a"].flow("f").update({"large": sim.random.randbytes(70_000)})
            write(sim, "a", "again")
            sim.run(3)
            if next(numbers) <= victim:
                break
            sim.internal.broker.intercept = None
            sim.run(65)  # and by its own retries, before `check` repairs anything
            assert sim["b"].flow("f").get()["n"] == 3, victim
            assert_everywhere(sim, "a", "b", "again")
    assert victim > 20


@pytest.mark.parametrize("name", ["a", "b", "cloud"])
def test_a_crash_at_any_commit_boundary_loses_nothing(name):
    for boundary in itertools.count():
        with Simulation(["a", "b"]) as sim:
            write(sim, "a", "a")
            sim["a"].flow("f").update({"large": sim.random.randbytes(70_000)})
            write(sim, "b", "b")
            sim.crash(name, boundary=boundary)
            sim.run(3)
            if not any(fault.startswith("crash") for fault in sim.faults):
                assert sim["a"].flow("f").get()["n"] == 2 and "large" in sim["b"].flow("f").get()  # all were tried
                break
            sim.run(17)
            assert_everywhere(sim, "a", "b")
    assert boundary >= 4


def test_three_devices_booted_from_one_folder_keep_all_their_writes(sim):
    write(sim, "a", "not yet sent")
    sim.clone("a", "a2")
    sim.clone("a", "a3")
    assert sim["a"].key == sim["a2"].key == sim["a3"].key
    for name in ("a", "a2", "a3"):
        write(sim, name, "the same")
    assert_everywhere(sim, "first", "not yet sent", *["the same"] * 3)


def test_a_device_restored_from_an_old_backup_gets_its_own_writes_back(sim):
    backup = sim.backup("a")
    write(sim, "a", "after the backup")
    sim.settle()
    sim.cut("a")
    sim.restore("a", backup)
    assert sim["a"].flow("f").get()["log"] == ["first"]
    write(sim, "a", "after the restore")
    assert_everywhere(sim, "first", "after the backup", "after the restore")


def test_a_write_whose_only_copy_was_destroyed_is_reported_and_excused(sim):
    backup = sim.backup("a")
    write(sim, "a", "never sent")
    sim.restore("a", backup)
    assert_everywhere(sim, "first")
    assert sim.report().writes_destroyed == 1


@pytest.mark.parametrize("emptied", [False, True])
def test_devices_refill_an_aggregator_that_was_restored_or_emptied(sim, emptied):
    backup = sim.backup("cloud")
    write(sim, "a", "acknowledged")
    sim.settle()
    sim.cut("a")  # so b must hand over what a wrote
    sim.empty_aggregator() if emptied else sim.restore("cloud", backup)
    assert sim.cloud.verify() == (0 if emptied else 1)
    sim.settle()
    assert sim.cloud.flow("f").get()["log"] == ["first", "acknowledged"]
    sim.add_device("late").flow("f")
    assert_everywhere(sim, "first", "acknowledged")


def test_sync_resumes_when_the_broker_is_back(sim):
    sim.stop_broker()
    write(sim, "a", "meanwhile")
    sim.run(600)
    assert sim["a"].status().last_error
    assert_everywhere(sim, "first", "meanwhile")


@pytest.mark.parametrize("name", ["a", "cloud"])
@pytest.mark.parametrize("clock", [{"rate": 0}, {"offset_s": -10 * YEAR_S}, {"offset_s": -80 * YEAR_S}])
def test_a_clock_that_is_frozen_or_years_behind_decides_nothing(sim, name, clock):
    sim.set_clock(name, **clock)
    sim.run(10)
    sim["b"].flow("f").update({"k": "old"})
    sim.settle()
    sim["a"].flow("f").update({"k": "new"})
    write(sim, "a", "second")
    assert_everywhere(sim, "first", "second")
    state = sim["b"].flow("f").get()
    assert (state["k"], state.conflicts) == ("new", {})
    assert ("new" in [lost.value for lost in lost_to_last_write_wins(sim["b"].flow("f"))]) == (name == "a")


def test_a_members_edit_of_a_text_that_never_existed_reads_alike_everywhere(sim):
    sim["a"].flow("f").update({"plan": {"step": 1}})
    sim.settle()
    sim.go_rogue("b")
    edit = [values.encode([int(Kind.EDIT), "plan"]), values.encode([bytes(32), [bytes(32)], [[6, 6, "x"]], []])]
    node = inside.send_as_rogue(sim, "b", "f", [bytes.fromhex(sim["b"].flow("f").base)], edit)
    sim.run(1)
    assert_everywhere(sim, "first")
    assert ["plan" in sim[name].flow("f").get(node.id.hex()) for name in ("a", "b", "cloud")] == [False] * 3
