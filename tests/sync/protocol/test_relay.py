"""A hub holds the flows of others only while a guest needs it to, and never after a mere restart of the aggregator."""

import sqlite3
from contextlib import ExitStack, closing

import pytest
from servers import NatsServer, wait_until

from flowstate.cloud import Aggregator, Service
from flowstate.edge import Append, Corrupted, Replica, UnknownFlow
from flowstate.simulations import BrokenInvariant, Simulation, violations
from flowstate.sync.environment import Tuning
from flowstate.sync.history.port import SyncPort
from flowstate.sync.protocol.relay import Relay


def stored(folder):
    """The flows of which the folder has a node or a chunk, whatever the replica shows."""
    sql = "SELECT name FROM flows WHERE id IN (SELECT flow FROM nodes UNION SELECT flow FROM chunks) ORDER BY name"
    with closing(sqlite3.connect(folder / "flowstate.db")) as database:
        return [name for (name,) in database.execute(sql)]


def cut_off(sim):
    """The hub, and then its guests. Each has a flow of its own name."""
    for name in sim.devices:
        sim[name].flow(name).update({"log": Append("early")})
    sim.settle()
    sim.partition(sim.devices)
    sim.run(30)
    names = sorted(sim.devices, key=lambda name: -len(sim[name].status().peers))
    assert len(sim[names[0]].status().peers) == len(names) - 1
    return names


def test_a_restart_of_the_aggregator_on_a_real_broker_leaves_each_device_with_its_own(tmp_path):
    with ExitStack() as stack:
        server = stack.enter_context(NatsServer())
        aggregator = stack.enter_context(Aggregator.create(tmp_path / "fleet", nats=server.url))
        devices = {name: stack.enter_context(Replica(tmp_path / name, durability="normal")) for name in "abcd"}

        def write(word):
            for name, device in devices.items():
                for flow in name, "shared":
                    device.flow(flow).update({"log": Append(word)})

        with Service(aggregator):
            for name, device in devices.items():
                device.join(aggregator.invite(), name=name)
                device.start_sync()
            write("before")
            wait_until(lambda: not any(device.status().unacknowledged for device in devices.values()))
        write("during")
        wait_until(lambda: all(len(device.flow("shared").get()["log"]) == 8 for device in devices.values()))
        assert all(device.status().peers for device in devices.values())
        with Service(aggregator):
            write("after")
            for name, device in devices.items():
                device.sync()
                assert device.flows() == stored(tmp_path / name) == [name, "shared"]
                assert aggregator.flow(name).get()["log"] == ["before", "during", "after"]


def test_a_restart_moves_no_private_node_even_if_one_device_follows_everything():
    with Simulation([*"abcde", "desk"]) as sim:
        sim["desk"].follow("*")
        sim.settle()
        sim.crash("cloud", down_s=45)
        for name in "abcde":
            sim[name].flow(name).update({"scan": sim.random.randbytes(10_000)})
        sim.run(44)
        assert all(sim[name].status().peers for name in sim.devices)
        assert [stored(sim.folder(name)) for name in "abcde"] == [[name] for name in "abcde"]
        assert max(sim.bytes_received(name) for name in "abcde") < 30_000
        sim.check()


@pytest.mark.parametrize("seed", range(3))
def test_a_hub_passes_on_what_two_guests_share_and_drops_it_once_acknowledged(seed):
    with Simulation(list("abc"), seed) as sim:
        hub, writer, reader = cut_off(sim)
        scan = sim.random.randbytes(300_000)
        sim[writer].flow("pair").update({"scan": scan})
        sim.run(200)
        assert stored(sim.folder(hub)) == [hub]
        pair = sim[reader].flow("pair")
        sim.run(3)
        assert pair.get()["scan"] == scan
        assert (stored(sim.folder(hub)), sim[hub].flows(), sim[hub].status().flows) == ([hub, "pair"], [hub], 1)
        with pytest.raises(UnknownFlow):
            sim[hub].flow("pair", create=False)
        sim.heal(hub)
        sim.run(30)
        assert (sim.cloud.flow("pair").get()["scan"], stored(sim.folder(hub))) == (scan, [hub])
        assert not any(scan[1000:1032] in path.read_bytes() for path in sim.folder(hub).glob("flowstate.db*"))
        sim.heal()
        pair.update({"later": 1})
        sim.check()
        assert sim.reopen(hub).verify() == 1
        with closing(sqlite3.connect(sim.folder(hub) / "flowstate.db")) as database:
            assert database.execute("SELECT name FROM flows UNION ALL SELECT added FROM scopes").fetchall() == [(hub,)]


def test_a_hub_carries_up_only_flows_with_unacknowledged_work_and_receives_none_of_them():
    with Simulation(list("abc")) as sim:
        hub, busy, _ = cut_off(sim)
        sim[busy].flow(busy).update({"log": Append("late")})
        sim.cloud.flow(busy).update({"orders": sim.random.randbytes(15_000)})
        sim.run(500)
        assert stored(sim.folder(hub)) == [hub]
        sim.run(300)
        assert stored(sim.folder(hub)) == sorted([hub, busy])
        sim.crash(hub, down_s=1)
        sim.run(2)
        before = sim.bytes_received(hub)
        sim.heal(hub)
        sim.run(30)
        assert sim.cloud.flow(busy).get()["log"] == ["early", "late"]
        assert (stored(sim.folder(hub)), sim[hub].status().unacknowledged) == ([hub], {})
        assert sim.bytes_received(hub) - before < 10_000
        sim.check()


@pytest.mark.parametrize("ask", [lambda hub: hub.flow("pair"), lambda hub: hub.follow("p*")], ids=["open", "follow"])
def test_a_relayed_flow_that_the_hub_asks_for_becomes_its_own(ask):
    with Simulation(list("abc")) as sim:
        hub, writer, reader = cut_off(sim)
        scan = sim.random.randbytes(100_000)
        sim[reader].flow("pair", tensors="on-demand")
        sim[writer].flow("pair").update({"scan": scan})
        sim.run(60)
        assert "pair" in stored(sim.folder(hub))
        ask(sim[hub])
        sim.check()
        sim.cut(hub)
        assert sim[hub].flow("pair", create=False).get()["scan"] == scan


def test_a_hub_passes_on_tensors_that_it_leaves_on_demand_itself():
    with Simulation(list("abc")) as sim:
        hub, writer, reader = cut_off(sim)
        sim[hub].flow("f", tensors="on-demand")
        scan, flow = sim.random.randbytes(300_000), sim[reader].flow("f")
        sim[writer].flow("f").update({"scan": scan})
        sim.run(5)
        assert flow.get()["scan"] == scan
        sim.check()


@pytest.mark.parametrize("fault", ["takes all", "takes at once", "keeps"])
def test_a_hub_that_takes_or_keeps_too_much_is_caught(monkeypatch, fault):
    if planted := {"takes all": (Relay, "refusal"), "keeps": (SyncPort, "drop_relayed")}.get(fault):
        monkeypatch.setattr(*planted, lambda *_: None)
        monkeypatch.setattr(SyncPort, "is_wanted", lambda *_: True)  # which would refuse it a second time
    with Simulation(list("abc"), tuning=None if planted else Tuning(relay_after_s=1)) as sim:
        _, *guests = cut_off(sim)
        for guest in guests:
            sim[guest].flow("pair").update({guest: 1})
        with pytest.raises(BrokenInvariant) as caught:
            sim.check()
        assert violations.ONLY_ITS_OWN in {one.invariant for one in caught.value.violations}


def test_a_flow_cannot_be_hidden_as_relayed_without_the_folders_key(tmp_path):
    with Replica(tmp_path) as replica:
        replica.flow("f").update({"k": 1})
        with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database, database:
            database.execute("INSERT INTO relayed VALUES ('f', x'00')")
        for call in replica.flows, replica.verify:
            with pytest.raises(Corrupted, match="relayed"):
                call()
