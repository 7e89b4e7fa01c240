"""Erasure and revocation in a simulation: honest runs pass, and each planted bug is caught."""

import inside
import pytest

from flowstate.edge import Append, Increment, Text
from flowstate.proto import values, warrants
from flowstate.proto.nodes import NodeKind
from flowstate.proto.records import Kind
from flowstate.simulations import BrokenInvariant, Simulation, simulate, violations
from flowstate.sync.flow.erase import search as finding
from flowstate.sync.history import admission
from flowstate.sync.history import revocations as trust
from flowstate.sync.history.erasing import erasure, recovery
from flowstate.sync.history.erasing import warrants as stored_warrants
from flowstate.sync.storage.sqlite import SqliteDatabase

SECRET = "jane@example.com"


def broken(sim):
    with pytest.raises(BrokenInvariant) as caught:
        sim.check()
    return {violation.invariant for violation in caught.value.violations}


def erase_while_a_device_is_away(sim):
    sim["b"].flow("f")
    sim["a"].flow("f").update({"guest": "nobody"})
    sim["a"].flow("f").update({"guest": SECRET, "room": 12, "log": Append("in", SECRET), "n": Increment(1)})
    sim.settle()
    sim.cut("b")
    sim["a"].flow("f").erase(SECRET)
    sim.settle()


@pytest.mark.parametrize("encrypted", [[], ["a", "b", "cloud"]])
def test_an_erasure_reaches_a_device_that_was_away_and_outlives_a_restore(encrypted):
    with Simulation(["a", "b"], encrypted=encrypted) as sim:
        erase_while_a_device_is_away(sim)
        assert (SECRET.encode() in b"".join(data for _, data in sim.backup("b").files.values())) == (not encrypted)
        sim.cut("a")
        sim.empty_aggregator()
        sim.heal("b")
        sim.settle()
        assert sim.cloud.flow("f").get()["guest"] == SECRET  # from the stale device, until the erasure is back too
        sim.check()
        for name in ("a", "b", "cloud"):
            assert sim[name].flow("f").get().to_dict() == {"room": 12, "log": ["in"], "n": 1}


def test_a_member_cannot_put_a_value_into_the_state_that_no_erasure_reaches():
    with Simulation(["a", "b"]) as sim:
        sim["b"].flow("f")
        base = sim["a"].flow("f").update({"room": 12})
        sim.settle()
        sim.go_rogue("b")
        parts = [values.encode([int(Kind.SET), "planted"]), values.encode(1)]
        node = inside.send_as_rogue(sim, "b", "f", [bytes.fromhex(base)], parts, kind=int(NodeKind.ERASE)).id.hex()
        sim.run(1)
        sim.go_rogue("b", rogue=False)
        sim.settle()
        sim.cloud.flow("f").erase(path="planted")
        sim.settle()
        for name in ("a", "b", "cloud"):
            flow = sim[name].flow("f")
            assert flow.get(node).to_dict() == {"room": 12}
            assert flow.node(node).skipped == ("record 0: SET cannot be in an erase node",)
        sim.check()


def leave_it_in_the_log_of_pages(patch):
    patch.setattr(SqliteDatabase, "scrub", lambda self: True)
    patch.setattr(SqliteDatabase, "rewrite", lambda self: None)  # it empties the log too


def ignore_erasures_that_arrive(patch):
    patch.setattr(admission, "Eraser", type("Deaf", (erasure.Eraser,), {"honour": lambda self, position: None}))


def find_nothing(patch):
    patch.setattr(finding, "locate", lambda *arguments, **options: [])


def erase_the_whole_node(patch):
    parts = warrants.Warrant.parts
    patch.setattr(
        warrants.Warrant, "parts", lambda self, node, by, count: parts(self, node, by, count) and set(range(count))
    )


@pytest.mark.parametrize(
    ("plant", "invariant"),
    [
        (leave_it_in_the_log_of_pages, violations.ERASURE),
        (ignore_erasures_that_arrive, violations.ERASURE),
        (find_nothing, violations.ERASURE),
        (inside.erase_the_path_with_its_value, violations.ERASURE),
        (erase_the_whole_node, violations.NOTHING_ELSE),
    ],
)
def test_a_planted_bug_in_erasure_is_caught(monkeypatch, plant, invariant):
    plant(monkeypatch)
    with Simulation(["a", "b"]) as sim:
        erase_while_a_device_is_away(sim)
        assert invariant in broken(sim)


@pytest.mark.parametrize("planted", [False, True])
def test_a_stale_copy_that_comes_after_its_erasure_does_not_bring_the_data_back(monkeypatch, planted):
    if planted:
        monkeypatch.setattr(erasure.Eraser, "on_arrival", lambda self, node, body: body)
    with Simulation(["a", "b"], may_erase=["a"]) as sim:
        stale, writer = sim["a"].flow("f"), sim["b"].flow("f")
        sim.settle()
        backup = sim.backup("cloud")
        sim.cut("b", direction="down")  # it hears no acknowledgement, and so will send the node again
        writer.update({"guest": SECRET})
        sim.settle()
        sim.partition(["a"], ["b"])
        sim.restore("cloud", backup)
        stale.erase(SECRET)  # its base is the root, so the erase node can travel alone
        with monkeypatch.context() as patch:
            inside.admit_only_erase_nodes(patch)
            sim.heal("a")
            sim.run(10)
            sim.cut("a")
        assert [node.kind for node in sim.cloud.flow("f").history()] == ["erase"]
        sim.heal("b")
        sim.settle()
        assert ("guest" in sim.cloud.flow("f").get()) == planted
        assert [one.invariant for one in sim.internal.ledger.violations] == [violations.ERASURE] * planted


def test_a_member_that_erases_without_the_right_is_caught(monkeypatch):
    read = warrants.read_warrant
    monkeypatch.setattr(stored_warrants, "read_warrant", lambda *arguments: read(*arguments)._replace(any_author=True))
    with Simulation(["a", "b"]) as sim:
        sim["a"].flow("f").update({"k": 1})
        sim.settle()
        sim.go_rogue("b")
        sim.run(90)
        assert violations.NOTHING_ELSE in broken(sim)


def test_a_copy_that_the_erasure_could_not_know_or_touch_is_no_violation():
    with Simulation(["a", "b"]) as sim:
        sim["a"].flow("f").update({"own": SECRET, "escaped": SECRET.replace("@", "%40"), "notes": Text(SECRET)})
        sim["a"].flow("other").update({"copy": SECRET})
        sim["b"].flow("f").update({"theirs": SECRET, "word": "settings"})
        sim.settle()
        assert len(sim["a"].flow("f").erase(SECRET).refused) == 1
        sim["b"].flow("f").erase("settings")  # also the name of a table
        sim.check()
        assert sim.cloud.flow("f").get().to_dict() == {"theirs": SECRET}


def work_after_a_revocation(sim):
    """The aggregator forgets for a while that it has revoked the thief, and only the witness remembers."""
    for name in sim.devices:
        sim[name].flow("f")
    sim["thief"].flow("f").update({"before": 1})
    sim.settle()
    backup = sim.backup("cloud")
    sim.revoke("thief")
    sim.settle()
    sim.cut("witness")
    sim.cut("member")
    sim.restore("cloud", backup)
    sim.cloud.confirm_restore()  # too early
    sim.add_device("unaware").flow("f")
    sim["thief"].flow("f").update({"built on": 1})
    sim.settle()
    sim["unaware"].flow("f").update({"member's": 1})
    sim.settle()
    sim["thief"].flow("f").update({"aside": 1})
    sim.settle()
    sim.heal()
    sim.settle()


def test_a_revocation_keeps_members_work_and_sets_the_rest_aside_until_it_is_readmitted():
    with Simulation(["thief", "witness", "member"]) as sim:
        work_after_a_revocation(sim)
        sim.check()
        assert set(sim["member"].flow("f").get()) == {"before", "built on", "member's"}
        sim.readmit("thief")
        sim.check()
        assert set(sim["unaware"].flow("f").get()) == {"before", "built on", "member's", "aside"}
        assert sim["thief"].status().revoked


def set_nothing_aside(patch):
    patch.setattr(trust.Trust, "frontier", lambda self, flow, tips: list(tips))


def depend_on_the_order_of_arrival(patch):
    patch.setattr(admission, "apply_revocations", lambda store: store.trust.reload() or [])


def drop_what_members_built_on_it(patch):
    patch.setattr(
        trust.Trust,
        "frontier",
        lambda self, flow, tips: (
            [flow.position_of(node) for key in self.revoked for node in self.named(key, flow.name)] or list(tips)
        ),
    )


@pytest.mark.parametrize("plant", [set_nothing_aside, depend_on_the_order_of_arrival, drop_what_members_built_on_it])
def test_a_planted_bug_in_revocation_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    with Simulation(["thief", "witness", "member"]) as sim:
        work_after_a_revocation(sim)
        assert violations.REVOCATION in broken(sim)


def obey_a_revoked_key(sim):
    sim["peer"].flow("f")
    sim["thief"].flow("f").update({"guest": SECRET})
    sim.settle()
    sim.partition(["thief", "peer"])
    sim.revoke("thief")
    sim["thief"].flow("f").erase(SECRET)


def test_a_peer_that_obeyed_a_revoked_keys_erasure_gets_the_records_back_until_that_is_readmitted():
    with Simulation(["thief", "peer"]) as sim:
        obey_a_revoked_key(sim)
        sim.check()
        assert sim["peer"].flow("f").get()["guest"] == sim.cloud.flow("f").get()["guest"] == SECRET
        sim.readmit("thief")
        sim.check()
        assert "guest" not in sim["peer"].flow("f").get()


def test_a_peer_that_goes_on_without_those_records_is_caught(monkeypatch):
    monkeypatch.setattr(recovery.Recovery, "review", lambda self, nodes: False)
    with Simulation(["thief", "peer"]) as sim:
        obey_a_revoked_key(sim)
        assert violations.ONE_VALUE in broken(sim)


def test_a_revocation_waits_for_the_aggregator():
    with Simulation(["a"]) as sim:
        sim.crash("cloud", down_s=30)
        sim.revoke("a")
        sim.run(60)
        assert [device.revoked for device in sim.cloud.devices()] == [True]


def test_a_write_at_the_aggregator_is_announced_by_its_poll():
    with Simulation(["a"]) as sim:
        sim["a"].flow("f").update({"k": 1})
        sim.run(600)
        sim.cloud.flow("f").update({"k": 2})
        sim.run(1.5)
        assert sim["a"].flow("f").get()["k"] == 2


def test_a_scenario_erases_and_revokes(tmp_path):
    (tmp_path / "s.toml").write_text(
        'devices = ["a", "b"]\nencrypted = ["a", "cloud"]\nmay_erase = "a"\nduration = 60\n'
        '[[work]]\nflow = "f"\nset = { who = "{device}@example.com", k = "{device}", gone = "{device}" }\n'
        '[[work]]\nflow = "f"\ndevices = "a"\nat = 10\nerase = "@example.com"\n'
        '[[work]]\nflow = "f"\ndevices = "cloud"\nat = 20\nerase_path = "gone"\n'
        '[[fault]]\nkind = "revoke"\ndevices = "b"\nat = 30\n'
        '[[work]]\nflow = "f"\ndevices = "b"\nat = 40\nset = { k = "too late" }\n'
        '[[fault]]\nkind = "readmit"\ndevices = "b"\nat = 50\n'
    )
    report = simulate(tmp_path / "s.toml")
    assert report.violations == []
    assert [conflict["path"] for conflict in report.conflicts] == ["k"]
    assert {"erasure, device", "erasure, aggregator", "revoked, device", "encrypted folder, device"} <= set(
        report.faults
    )
