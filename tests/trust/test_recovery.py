"""A revoked key's erasure that reached members who had not heard: one state id still has one value."""

import random
import sqlite3
from contextlib import closing, suppress

import pytest
from commands import run
from raw_nodes import hand_over
from traces import traces

from flowstate import audit
from flowstate.cloud import Aggregator
from flowstate.edge import Corrupted, Evicted, Increment, Text
from flowstate.proto.errors import PeerError
from flowstate.proto.names import FLEET_FLOW
from flowstate.sync.history.erasing.erasure import Eraser

LACKS = "lacks records that a revoked key erased"
SECRET = "jane.roe@example.com"


def value(holder, state_id=None):
    return holder.flow("f").get(state_id).to_dict()


def obeyed(fleet, delta, erase, **invitation):
    """x's first node is with everybody. Once revoked it erases from it, and a obeys and builds on that."""
    x, a, b = fleet.device("x", **invitation), fleet.device("a"), fleet.device("b")
    x.flow("f").update(delta)
    for device in x, a, b:
        device.flow("f")
        device.sync()
    fleet.cloud.revoke("x")
    assert x.flow("f").erase(**erase).records
    hand_over(x, a, "f")
    a.flow("f").update({"paid": Increment(1)})
    return x, a, b


def offline(fleet):
    fleet.on_reply = lambda data: b""


NOISE = random.Random(1).randbytes(400_000)
DELTAS = {
    "small": {},
    "large values": {"list": [NOISE], "text": Text(NOISE.hex()), "bulk": NOISE},
    "large body": {f"k{n}": NOISE[20 * n : 20 * n + 20] for n in range(9000)},
}


@pytest.mark.parametrize("tensors", ["all", "on-demand"])
@pytest.mark.parametrize("kind", DELTAS)
def test_one_sync_brings_the_records_back(fleet, kind, tensors):
    _, a, b = obeyed(fleet, {"paid": Increment(100), **DELTAS[kind]}, {"everything": True})
    held = a.flow("f", tensors=tensors).get()
    assert held["paid"] == 1  # it has not heard
    a.sync()
    b.sync()
    assert a.status().awaited_chunks == 0
    assert held["paid"] == 101
    assert value(a, held.id) == value(b, held.id) == value(fleet.cloud, held.id)
    assert len(value(a)) == 1 + len(DELTAS[kind])
    assert a.verify() == b.verify() == 3


def test_until_then_it_raises_and_verify_tells(fleet, tmp_path):
    _, a, _ = obeyed(fleet, {"paid": Increment(100)}, {"path": "paid"})
    flow = a.flow("f")
    held = flow.get()
    hand_over(fleet.cloud, a, FLEET_FLOW)
    offline(fleet)
    for use in held.to_dict, lambda: flow.update({"k": 1}), lambda: audit.export_state(flow, tmp_path / "s.fsb"):
        with pytest.raises(Evicted, match=LACKS):
            use()
    assert flow.erase("anything").unsearched == 1
    a.compact(0)
    a.close()
    a = fleet.device("a", join=False)
    with pytest.raises(Corrupted, match=LACKS):
        a.verify()
    fleet.on_reply = lambda data: data
    assert value(a) == {"paid": 101}  # a read fetches them, as it does a tensor
    assert a.verify() == 3


def test_a_folder_that_had_diverged_before_its_upgrade_is_mended(fleet, monkeypatch):
    _, a, _ = obeyed(fleet, {"paid": Increment(100)}, {"path": "paid"})
    with monkeypatch.context() as patch:
        patch.setattr(Eraser, "withdraw_revoked", lambda self: None)
        a.sync()
    assert value(a) == {"paid": 1}
    a.close()
    with closing(sqlite3.connect(fleet.folder / "a" / "flowstate.db")) as database:  # as the migration leaves it
        database.executescript("DELETE FROM warrants; INSERT INTO unlisted_warrants SELECT id FROM flows")
    assert value(fleet.device("a", join=False)) == {"paid": 101}


def test_a_bundle_brings_them_back_too(fleet, tmp_path):
    _, a, _ = obeyed(fleet, {"paid": Increment(100), "list": [NOISE]}, {"everything": True})
    offline(fleet)
    audit.export_history(fleet.cloud, tmp_path / "down.fsb")
    audit.load(a, tmp_path / "down.fsb")
    assert value(a) == {"paid": 101, "list": [NOISE]}


def test_what_a_member_erased_meanwhile_does_not_come_back(fleet):
    _, a, _ = obeyed(fleet, {"paid": Increment(100), "guest": SECRET}, {"path": "paid"}, may_erase=True)
    officer = fleet.device("officer", may_erase=True)
    officer.flow("f")
    officer.sync()
    officer.flow("f").erase(SECRET)
    hand_over(officer, a, "f")
    hand_over(fleet.cloud, a, FLEET_FLOW)
    assert value(a) == {"paid": 101}
    assert value(fleet.cloud)["guest"] == SECRET  # so the body that came had it
    assert traces(fleet.folder / "a", SECRET) == []


def test_a_readmitted_erasure_holds_again(fleet):
    _, a, b = obeyed(fleet, {"paid": Increment(100)}, {"path": "paid"})
    a.sync()
    fleet.cloud.readmit("x")
    for device in a, b:
        device.sync()
        assert value(device) == value(fleet.cloud) == {"paid": 1}


def test_an_erasure_from_before_the_revocation_holds_for_a_newcomer(fleet):
    x = fleet.device("x")
    x.flow("f").update({"guest": SECRET, "k": 1})
    x.flow("f").erase(SECRET)
    x.sync()
    fleet.cloud.revoke("x")
    late = fleet.device("late")
    late.flow("f")
    late.sync()
    assert (value(late), late.verify(), late.status().awaited_chunks) == ({"k": 1}, 2, 0)


def unsent_and_erased(fleet, author):
    """The aggregator gets a node only in the form that x left it in, while `keeper` has it whole."""
    devices = {name: fleet.device(name, may_erase=name == "x") for name in ("x", "a", "keeper")}
    x, a, keeper = devices.values()
    fleet.cloud.revoke("x")
    devices[author].flow("f").update({"paid": Increment(100), "list": [NOISE]})
    for device in devices.values():
        hand_over(devices[author], device, "f")
    x.flow("f").erase(everything=True)
    hand_over(x, a, "f")
    a.flow("f").update({"paid": Increment(1)})
    a.sync()
    return a, keeper


def test_a_members_unsent_records_are_waited_for(fleet):
    a, keeper = unsent_and_erased(fleet, "keeper")
    for holder in a, fleet.cloud:
        with pytest.raises(Evicted, match=LACKS):
            value(holder)
    keeper.sync()
    a.sync()
    assert a.status().awaited_chunks == 0
    assert value(a) == value(keeper) == value(fleet.cloud) == {"paid": 101, "list": [NOISE]}


def test_the_operator_can_give_them_up(fleet):
    a, keeper = unsent_and_erased(fleet, "keeper")
    assert [record.author for record in fleet.cloud.erase_missing("f", dry_run=True).records] == ["keeper"] * 2
    assert "Erased 2 records" in run("erase", fleet.folder / "cloud", "f", "--missing")
    for device in a, keeper:
        device.sync()
        assert (value(device), device.verify(), device.status().awaited_chunks) == ({"paid": 1}, 4, 0)


def test_the_revoked_keys_own_late_records_are_not_waited_for(fleet):
    a, keeper = unsent_and_erased(fleet, "x")
    keeper.sync()
    assert value(a) == value(keeper) == value(fleet.cloud) == {"paid": 1}


def test_an_erasure_that_the_revocation_cut_short_is_finished(fleet):
    x, a = fleet.device("x"), fleet.device("a")
    x.flow("f").update({"guest": SECRET, "k": 1})
    hand_over(x, a, "f")
    x.flow("f").erase(SECRET)
    assert hand_over(x, fleet.cloud, "f", room_bytes=1) == 1  # the shortened node, and not the erase node
    fleet.cloud.revoke("x")
    a.sync()
    assert value(a) == value(fleet.cloud) == {"k": 1}


def test_a_restored_aggregators_hold_is_named_as_the_cause_and_confirming_ends_it(fleet):
    _, a, b = obeyed(fleet, {"paid": Increment(100)}, {"path": "paid"})
    hand_over(fleet.cloud, a, FLEET_FLOW)
    fleet.cloud.close()
    (fleet.folder / "cloud" / "flowstate.db").unlink()
    fleet.cloud = Aggregator(fleet.folder / "cloud")
    for device in b, a:
        with suppress(PeerError):
            device.sync()
    assert value(fleet.cloud) == {"paid": 101}  # so nothing is lost, and there is nothing to give up
    with pytest.raises(Evicted, match=f"{LACKS}.*flowstate cloud confirm"):
        value(a)
    fleet.cloud.confirm_restore()
    a.sync()
    assert (value(a), a.verify()) == ({"paid": 101}, 3)
