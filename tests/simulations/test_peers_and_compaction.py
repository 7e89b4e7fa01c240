"""Sites that have lost the cloud, and devices that give disk back: honest runs pass, and planted bugs are caught."""

import itertools
from contextlib import suppress

import inside
import pytest

from flowstate.edge import Evicted, Increment, UsageError
from flowstate.simulations import BrokenInvariant, Crashed, Simulation, simulate, violations
from flowstate.sync.history.shrinking import compaction
from flowstate.sync.history.shrinking.eviction_policy import Evictor
from flowstate.sync.protocol.peers import Peers
from flowstate.sync.storage.chunks import Held


def broken(sim):
    with pytest.raises(BrokenInvariant) as caught:
        sim.check()
    return {violation.invariant for violation in caught.value.violations}


def count(sim, *names):
    for name in names:
        sim[name].flow("f").update({"n": Increment(1), name: True})


def writers(sim, name):
    return "".join(sorted(set(sim[name].flow("f").get()) - {"n"}))


def test_each_side_of_a_partition_converges_by_itself_and_one_device_carries_its_site_up():
    with Simulation(list("abcdef")) as sim:
        sim.partition(["a", "b"], ["c", "d"], ["e"], ["f", "cloud"])
        count(sim, *sim.devices)
        sim.settle()
        assert [writers(sim, name) for name in (*sim.devices, "cloud")] == ["ab", "ab", "cd", "cd", "e", "f", "f"]
        assert sim["a"].status().peers == ("b",)
        assert sim["a"].status().unacknowledged == {"f": 2}
        sim.heal("a")
        sim.settle()
        assert writers(sim, "cloud") == "abf"
        sim.check()


def test_devices_go_on_with_each_other_while_the_aggregator_is_down_unless_told_not_to():
    with Simulation(list("abc")) as sim:
        sim["c"].start_sync(peers=False)
        sim.crash("c", down_s=1)
        sim.crash("cloud", down_s=float("inf"))
        sim.run(2)
        count(sim, *sim.devices)
        sim.settle()
        assert [writers(sim, name) for name in sim.devices] == ["ab", "ab", "c"]
        sim.check()


def test_a_site_outlives_its_hub():
    with Simulation(list("abc")) as sim:
        sim.partition(sim.devices)
        count(sim, *sim.devices)
        sim.settle()
        (hub,) = [name for name in sim.devices if len(sim[name].status().peers) == 2]
        sim.crash(hub, down_s=float("inf"))
        one, other = sorted(set(sim.devices) - {hub})
        count(sim, one)
        sim.settle()
        assert sim[other].flow("f").get()["n"] == 4
        sim.check()


def test_devices_look_for_peers_when_one_time_out_is_followed_by_no_responders():
    with Simulation(["a", "b"]) as sim:
        sim.run(1)
        sim.partition(sim.devices)
        for port in (sim.internal.device(name).port for name in sim.devices):
            port.site = port.site._replace(noticed_s=sim.now + 1)
        count(sim, "a", "b")
        sim.settle(60)
        assert writers(sim, "a") == "ab"


def test_two_former_hubs_that_choose_each_other_still_take_in_a_third_device():
    with Simulation(list("abc")) as sim:
        *hubs, late = sorted(sim.devices, key=lambda name: sim[name].key)
        sim.partition(sim.devices)
        sim.cut(late)
        sim.shape(delay_s=0.8)  # so that both offer themselves before either hears the other
        count(sim, *sim.devices)
        sim.settle()
        assert all(inside.has_offered_to_be_hub(sim, name) for name in hubs)
        sim.stop_broker()
        sim.start_broker()
        sim.run(60)
        sim.internal.broker.unblock(late)
        sim.settle(120)
        assert writers(sim, late) == "abc"


def test_a_tensor_is_fetched_over_a_link_on_which_one_reply_takes_long():
    with Simulation(["a", "b"]) as sim:
        scan, flow = sim.random.randbytes(400_000), sim["b"].flow("f", tensors="on-demand")
        sim["a"].flow("f").update({"scan": scan, "map": sim.random.randbytes(3_000_000)})
        sim.settle()
        assert flow.get()["map"]  # on a fast link, which teaches it to ask for large replies
        sim.shape(bandwidth_kbps=64)
        assert flow.get()["scan"] == scan


def test_a_site_that_never_finds_its_peers_is_caught(monkeypatch):
    monkeypatch.setattr(Peers, "take", lambda *arguments: None)
    with Simulation(["a", "b"]) as sim:
        sim.partition(sim.devices)
        count(sim, "a", "b")
        with pytest.raises(BrokenInvariant, match=violations.CONVERGENCE):
            sim.settle(120)


def site_traffic(devices):
    """Messages sent and received by all, for an election, five writes that all follow, and half a quiet minute."""
    with Simulation([f"d{n}" for n in range(devices)]) as sim:
        for name in sim.devices:
            sim[name].flow("f")
        sim.settle()
        wires = [sim.internal.device(name).port.wire for name in sim.devices]
        before = sum(sum(wire.messages.values()) for wire in wires)
        sim.partition(sim.devices)
        for name in sim.devices[:5]:
            count(sim, name)
            sim.run(5)
        sim.run(30)
        assert {sim[name].flow("f").get()["n"] for name in sim.devices} == {5}
        return sum(sum(wire.messages.values()) for wire in wires) - before


def test_traffic_among_peers_grows_in_proportion_to_their_number():
    assert site_traffic(20) / 20 < 1.25 * site_traffic(5) / 5  # all-to-all would make it four times as much


def fill(sim):
    for n in range(3):
        sim["a"].flow("old").update({"scan": sim.random.randbytes(70_000), "n": Increment(n)})
    sim.settle()
    sim.cut("a")
    for _ in range(5):
        sim["a"].flow("new").update({"scan": sim.random.randbytes(70_000), "n": Increment(1)})
    return {name: sim["a"].flow(name).get().to_dict() for name in ("old", "new")}


def test_a_crash_at_any_commit_of_a_compaction_loses_nothing():
    for boundary in itertools.count():
        with Simulation(["a"]) as sim:
            expected = fill(sim)
            sim.crash("a", boundary=boundary, down_s=1)
            with suppress(Crashed):
                assert sim["a"].compact(0, idle_s=0).evicted_flows == ("old",)
                break
            sim.check()
            assert {name: sim["a"].flow(name).get().to_dict() for name in expected} == expected
    assert boundary >= 6


def evict_unconfirmed_flows(patch):
    patch.setattr(compaction, "acknowledged_tips", lambda flow, fleet: sorted(flow.tips().values()))
    patch.setattr(compaction, "shared_tips", lambda flow: tuple(flow.tips()))


def evict_unconfirmed_chunks(patch):
    evict = Evictor.evict

    def careless(self, *arguments):
        with self.host.database.write():
            self.host.database.run("UPDATE chunks SET state = ? WHERE state = ?", int(Held.SENT), int(Held.UNSENT))
        evict(self, *arguments)

    patch.setattr(Evictor, "evict", careless)


@pytest.mark.parametrize(
    ("plant", "value"), [(evict_unconfirmed_flows, 1), (evict_unconfirmed_chunks, bytes(70_000))], ids=["flow", "chunk"]
)
def test_a_compaction_that_drops_the_only_copy_is_caught(monkeypatch, plant, value):
    plant(monkeypatch)
    with Simulation(["a"]) as sim:
        sim.cut("a")
        sim["a"].flow("f").update({"k": value})
        sim["a"].compact(0, idle_s=0)
        assert violations.ONLY_COPY in broken(sim)


def test_what_was_evicted_and_then_lost_by_the_aggregator_is_reported_and_excused():
    with Simulation(["a"]) as sim:
        sim["a"].flow("idle").update({"k": 1})
        busy = sim["a"].flow("busy")
        scanned = busy.update({"scan": sim.random.randbytes(70_000)})
        busy.update({"scan": None, "k": 2})
        sim.settle()
        sim["a"].compact(0, idle_s=0)
        sim.clone("a", "copy")
        sim.empty_aggregator()
        sim.check()
        report = sim.report()
        assert (report.writes_destroyed, report.faults["large value lost with its only copy"]) == (1, 1)
        assert sim.cloud.flow("busy").get()["k"] == 2
        with pytest.raises(Evicted):
            busy.get(scanned)["scan"]


def test_a_conflict_with_a_tensor_that_never_came_is_no_violation():
    with Simulation(["a", "b"]) as sim:
        backup, other = sim.backup("a"), sim["b"].flow("f")
        sim.shape("a", bandwidth_kbps=64)
        sim["a"].flow("f").update({"scan": sim.random.randbytes(900_000)})
        other.update({"scan": None})
        sim.run(10)
        sim.restore("a", backup)
        sim.check()
        assert sorted(repr(side.value) for side in other.get().conflicts["scan",]) == ["None", "UNREADABLE"]
        assert sim.report().passed


def test_a_quota_lasts_through_a_reboot():
    with Simulation(["a"]) as sim:
        with pytest.raises(UsageError, match="did you mean 'quota_bytes'"):
            sim.reopen("a", quota_byte=1)
        sim.reopen("a", quota_bytes=600_000)
        sim.crash("a", down_s=1)
        for _ in range(12):
            sim.run(5)
            sim["a"].flow("f").update({"scan": sim.random.randbytes(100_000)})
        sim.check()
        assert sim.faults["compaction: chunk evicted"] > 0


def test_a_scenario_compacts(tmp_path):
    (tmp_path / "s.toml").write_text(
        'devices = ["a"]\nduration = 60\n[[work]]\nflow = "f"\nevery = 10\nblob = { scan = 70000 }\n'
        '[[fault]]\nkind = "compact"\nat = 55\nmax_bytes = 0\n'
    )
    report = simulate(tmp_path / "s.toml")
    assert report.violations == []
    assert report.faults["compaction: chunk evicted"] >= 4


def test_a_hub_that_writes_nothing_stops_naming_a_guest_that_has_left():
    with Simulation(list("abc")) as sim:
        sim.partition(sim.devices)
        count(sim, *sim.devices)
        sim.settle()
        (hub,) = [name for name in sim.devices if len(sim[name].status().peers) == 2]
        gone, staying = sorted(set(sim.devices) - {hub})
        sim.crash(gone, down_s=float("inf"))
        sim.run(250)
        assert sim[hub].status().peers == (staying,)
