"""Devices that share a broker while the aggregator is away."""

import numpy as np
import pytest

from flowstate.edge import Append, Revoked
from flowstate.proto.identity import Certificate
from flowstate.simulations import Simulation
from flowstate.sync.protocol.election import Peer, best


def peer(key, *patterns):
    return Peer(Certificate(1, key, key.encode(), patterns, patterns, (), b""), b"")


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [("site/*", "b"), ("site/a/*", "b"), ("other", "d"), ("*/log", "e"), ("*", None), ("site*", None)],
)
def test_the_widest_peer_that_covers_a_pattern_is_chosen(pattern, chosen):
    peers = [peer("a", "site/a/*"), peer("c", "site/*"), peer("b", "site/*"), peer("d", "o*r"), peer("e", "*/log")]
    found = best(pattern, peers)
    assert (found and found.certificate.name) == chosen


def log_of(sim, name, flow="f"):
    return sorted(sim[name].flow(flow).get().get("log", []))


def test_a_site_goes_on_and_one_device_carries_its_work_up():
    with Simulation(devices=["a", "b", "c"], seed=1) as sim:
        for name in "abc":
            sim[name].flow("f")
        sim.settle()
        sim.partition(["a", "b", "c"], ["cloud"])
        scan = np.random.default_rng(1).random((50_000, 4))
        sim["a"].flow("f").update({"log": Append("a"), "scan": scan})
        sim["b"].flow("f").update({"log": Append("b")})
        sim.run(10)
        assert [log_of(sim, name) for name in "abc"] == [["a", "b"]] * 3
        assert sorted(len(sim[name].status().peers) for name in "abc") == [1, 1, 2]
        assert sim["a"].status().unacknowledged == {"f": 2}
        for name in "abc":  # live, whichever of them is the hub
            sim[name].flow("f").update({"last": name})
            sim.run(0.5)
            assert [sim[other].flow("f").get()["last"] for other in "abc"] == [name] * 3
        sim.partition(["a"], ["b"], ["c", "cloud"])
        sim.run(70)
        assert (log_of(sim, "cloud"), sim["c"].status().peers) == (["a", "b"], ())
        assert np.array_equal(sim.cloud.flow("f").get()["scan"], scan)


@pytest.mark.parametrize("seed", range(3))
def test_the_rest_find_each_other_when_the_hub_leaves(seed):
    with Simulation(devices=list("abcd"), seed=seed) as sim:
        sim.partition(list("abcd"), ["cloud"])
        for name in "abcd":
            sim[name].flow("f").update({"log": Append(name)})
        sim.run(10)
        hub = max("abcd", key=lambda name: len(sim[name].status().peers))
        sim.cut(hub)
        rest = [name for name in "abcd" if name != hub]
        for name in rest:
            sim[name].flow("f").update({"log": Append("late")})
        sim.run(30)
        assert [log_of(sim, name) for name in rest] == [[*"abcd", "late", "late", "late"]] * 3


def test_a_device_can_keep_to_itself():
    with Simulation(devices=["a", "b"], seed=1) as sim:
        sim["b"].start_sync(peers=False)
        sim.partition(["a", "b"], ["cloud"])
        for name in "ab":
            sim[name].flow("f").update({"log": Append(name)})
        sim.run(60)
        assert [log_of(sim, name) for name in "ab"] == [["a"], ["b"]]


@pytest.mark.parametrize("seed", range(4))
def test_peers_keep_to_invitations_and_revocations(seed):
    with Simulation(devices=["wide", "thief"], seed=seed) as sim:
        narrow = [sim.add_device(name, allow=["site/*"]) for name in ("n1", "n2")]
        sim.cloud.revoke("thief")
        sim.settle()
        with pytest.raises(Revoked):
            sim["thief"].sync()
        sim.partition(["wide", "thief", "n1", "n2"], ["cloud"])
        for name in "wide", "thief", "n1", "n2":
            sim[name].follow("*")
            sim[name].flow("site/f").update({"log": Append(name)})
        sim["wide"].flow("secret").update({"k": 1})
        sim.run(90)
        assert [log_of(sim, name, "site/f") for name in ("wide", "n1", "n2")] == [["n1", "n2", "wide"]] * 3
        assert [device.flows() for device in (*narrow, sim["thief"])] == [["site/f"]] * 3
        assert log_of(sim, "thief", "site/f") == ["thief"]


@pytest.mark.parametrize("seed", range(4))
def test_a_revocation_spreads_although_the_revoked_device_is_the_hub(seed):
    with Simulation(devices=["thief", "unaware", "knows"], seed=seed) as sim:
        sim.partition(["thief", "unaware"], ["knows", "cloud"])
        sim["thief"].flow("f").update({"log": Append("thief")})
        sim.run(20)
        sim.cloud.revoke("thief")
        sim["knows"].sync()
        sim.partition(["thief", "unaware", "knows"], ["cloud"])
        sim["unaware"].flow("f").update("root", {"log": Append("unaware")})
        sim["knows"].flow("f").update({"log": Append("knows")})
        sim.run(90)
        assert log_of(sim, "knows") == log_of(sim, "unaware") == ["knows", "unaware"]
