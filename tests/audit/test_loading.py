"""Sync by USB stick."""

import gc
import io
import os
import tracemalloc

import numpy
import pytest
from bundles import checked, exported, history, signed_again, taken_apart
from oracle import canonical

from flowstate import audit
from flowstate.audit import InvalidBundle, loading
from flowstate.edge import Append, DiskFull, Evicted, Increment, InvalidValue, NotAllowed, Replica, UsageError
from flowstate.proto.bundles import Tag
from flowstate.proto.message_bodies import Notice


def dump(holder):
    tables = holder.host.database.rows("SELECT name FROM sqlite_master WHERE type = 'table'")
    return [holder.host.database.rows(f"SELECT * FROM {name}") for (name,) in tables]


def test_a_device_enrols_and_syncs_both_ways_without_any_network(fleet, tmp_path):
    cloud, base = fleet.cloud, fleet.device("base")
    base.flow("survey/1").update({"route": ["a"], "samples": Increment(1)}), base.flow("payroll").update({"x": 1})
    base.sync()
    with Replica(tmp_path / "rover", secret=os.urandom(32)) as rover:
        rover.flow("survey/1").update({"samples": Increment(2), "scan": numpy.arange(60_000)})
        rover.flow("survey/1").branch("idea").update({"dig": True})
        rover.flow("diary").update({"private": True})
        audit.certify(cloud, rover.key, "rover", stick := tmp_path / "stick.fsb", allow=["survey/*"])
        assert audit.load(rover, stick, fleet=cloud.fleet).joined == "rover"

        assert audit.export_history(rover, stick).flows == ("survey/1",)
        assert audit.load(cloud, stick).nodes == {"survey/1": 3}
        assert audit.load(cloud, stick).nodes == {"survey/1": 0}
        assert audit.export_history(cloud, stick, device="rover").flows == ("survey/1",)
        assert rover.status().unacknowledged["survey/1"] == 3
        assert audit.load(rover, stick).nodes == {"survey/1": 1}
        assert "survey/1" not in rover.status().unacknowledged and not rover.status().unsent_chunks
        assert audit.load(rover, history(cloud)).skipped == ("payroll",)

        base.sync()
        here, there = rover.flow("survey/1").get(), base.flow("survey/1").get()
        assert (here.id, here["samples"]) == (there.id, 3) and canonical(here.to_dict()) == canonical(there.to_dict())
        assert base.flow("survey/1").branch("idea").get()["dig"] and rover.verify() and cloud.verify()
        with pytest.raises(NotAllowed, match="stays on this device"):
            history(rover, ["diary"])


def test_a_welcome_is_for_one_key_of_one_fleet(fleet):
    cloud, rover, other = fleet.cloud, fleet.device("rover", join=False), fleet.device("other", join=False)
    audit.certify(cloud, rover.key, "rover", welcome := io.BytesIO())
    for holder, file, key, cause in [
        (other, welcome, cloud.fleet, "key is not this folder's"),
        (rover, welcome, None, "give the fleet's key"),
        (rover, welcome, other.key, "from the fleet"),
        (rover, history(cloud), cloud.fleet, "load its welcome"),
        (cloud, welcome, other.key, "another fleet"),
    ]:
        with pytest.raises(UsageError, match=cause):
            audit.load(holder, io.BytesIO(file.getvalue()), fleet=key)
    assert rover.name is other.name is None
    for key, name, cause in [(other.key, "rover", "already named"), (bytes(32), "zero", "not a usable")]:
        with pytest.raises(InvalidValue, match=cause):
            audit.certify(cloud, key, name, io.BytesIO())
    audit.load(rover, io.BytesIO(welcome.getvalue()), fleet=cloud.fleet)
    rover.flow("f").update({"x": 1})
    assert rover.sync().sent == 1  # should a network turn up


def test_a_history_shows_each_of_its_states_and_can_end_at_one(fleet):
    ann, bob = fleet.device("ann"), fleet.device("bob")
    first, second, _ = (ann.flow("f").update({"n": n}) for n in range(3))
    with audit.check(history(ann), fleet.cloud.fleet) as bundle:
        assert [bundle.proof("f", state).values for state in (first, None)] == [{"n": 0}, {"n": 2}]
    assert audit.load(bob, history(ann, "f", state_id=second)).nodes == {"f": 2}
    assert bob.flow("f").get().id == second
    with pytest.raises(UsageError, match="is a snapshot"):
        audit.load(bob, io.BytesIO(exported(audit.export_state, ann.flow("f"))))


def files_hold(folder, text):
    return any(text in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_an_old_bundle_brings_no_erased_data_back_and_a_new_one_carries_the_erasure(fleet):
    ann, bob, cy = map(fleet.device, ("ann", "bob", "cy"))
    flow, secret = ann.flow("f"), os.urandom(12).hex()
    flow.update({"mail": secret, "scan": os.urandom(30_000) + secret.encode(), "kept": 1})
    old = history(ann).getvalue()
    audit.load(cy, io.BytesIO(old))
    assert files_hold(fleet.folder / "cy", secret.encode())
    flow.erase(path="mail"), flow.erase(path="scan")
    for holder, name in ((bob, "bob"), (cy, "cy"), (fleet.cloud, "cloud"), (ann, "ann")):
        audit.load(holder, history(ann))
        audit.load(holder, io.BytesIO(old))
        assert holder.flow("f").get().to_dict() == {"kept": 1} and holder.verify() == 3
        assert not files_hold(fleet.folder / name, secret.encode())


def test_revocations_travel_by_stick_and_a_revoked_devices_bundle_is_refused(fleet):
    cloud, (ann, bob) = fleet.cloud, map(fleet.device, ("ann", "bob"))
    ann.flow("f").update({"n": 1}), ann.sync(), cloud.revoke("ann")
    ann.flow("f").update({"n": 2})
    audit.load(bob, history(ann))
    assert bob.flow("f").get()["n"] == 2  # it has not heard yet
    audit.load(bob, history(cloud))
    assert bob.flow("f").get()["n"] == 1
    for holder in bob, cloud:
        with pytest.raises(InvalidBundle, match="'ann' is revoked"):
            audit.load(holder, history(ann))
    audit.load(cloud, history(bob))
    assert (cloud.flow("f").get()["n"], cloud.set_aside("ann")) == (1, {"f": 1})


def test_a_device_cannot_smuggle_in_a_flow_that_it_may_not_use(fleet):
    ann, narrow = fleet.device("ann"), fleet.device("narrow", allow=["other"])
    ann.flow("f").update({"x": 1})
    manifest = taken_apart(history(narrow).getvalue(), fleet.cloud.fleet)[0]
    items = taken_apart(history(ann).getvalue(), fleet.cloud.fleet)[1]
    with pytest.raises(InvalidBundle, match="'narrow' may not use the flow 'f'"):
        audit.load(fleet.cloud, io.BytesIO(signed_again(manifest, items, narrow.host.signer)))


def test_a_bundle_that_is_broken_at_its_end_or_meets_a_full_disk_imports_nothing(fleet, monkeypatch):
    ann, bob = fleet.device("ann"), fleet.device("bob")
    ann.flow("a").update({"big": os.urandom(600_000)}), ann.flow("b").update({"big": os.urandom(20_000)})
    data, before = history(ann).getvalue(), dump(bob)
    manifest, items = taken_apart(data, fleet.cloud.fleet)
    assert items[-2][0] == Tag.CHUNK
    for broken, cause in [
        (data[:-1], "cut short"),
        (data + b"\n", "goes on after its end"),
        (data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "frame at byte .* does not verify"),
        (signed_again(manifest, items[:-2] + items[-1:], ann.host.signer), "lacks a chunk"),
    ]:
        with pytest.raises(InvalidBundle, match=cause):
            audit.load(bob, io.BytesIO(broken))
    deliver = loading.deliver

    def fill_disk(host, key, name, *arguments):
        if name == "b":
            raise DiskFull("full")
        return deliver(host, key, name, *arguments)

    monkeypatch.setattr(loading, "deliver", fill_disk)
    with pytest.raises(DiskFull):
        audit.load(bob, io.BytesIO(data))
    assert dump(bob) == before and bob.flows() == []
    monkeypatch.undo()
    assert audit.load(bob, io.BytesIO(data)).nodes == {"a": 1, "b": 1} and bob.verify() == 2


def test_every_changed_byte_of_a_bundle_and_any_cut_is_caught(fleet):
    flow = fleet.device("ann").flow("f")
    flow.update({"x": 1}), flow.update({"x": 2})
    data = exported(audit.export_state, flow)
    flips = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data))]
    for broken in flips + [data[:at] for at in range(0, len(data), 7)]:
        with pytest.raises(InvalidBundle):
            checked(broken, fleet.cloud.fleet)


def test_memory_does_not_grow_with_the_bundle(fleet, tmp_path):
    ann, bob = fleet.device("ann"), fleet.device("bob")
    for _ in range(50):
        ann.flow("f").update({"frames": Append(os.urandom(300_000))}, checkpoint=False)
    tracemalloc.start()
    try:
        size = audit.export_history(ann, tmp_path / "big.fsb").size_bytes
        assert audit.load(bob, tmp_path / "big.fsb").nodes == {"f": 50}
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 15_000_000 > 3 * peak


def test_live_devices_hear_of_what_the_aggregator_loads(fleet):
    ann, bob = fleet.device("ann"), fleet.device("bob")
    bob.flow("f"), bob.start_sync(), bob.sync(), fleet.cloud.internal.poll()
    ann.flow("f").update({"x": 1})
    audit.load(fleet.cloud, history(ann))
    [(_, data)] = fleet.cloud.internal.poll()
    assert Notice.read(fleet.opened(data, bob).body()) == Notice(["f"])


def test_what_was_evicted_is_fetched_for_a_snapshot_and_left_out_of_a_stick(fleet):
    ann, scan = fleet.device("ann"), numpy.arange(90_000)
    ann.flow("f").update({"scan": scan}), ann.sync()
    gc.collect(), ann.compact(0, idle_s=0)
    assert audit.export_history(ann, io.BytesIO()).flows == ()
    with audit.check(history(ann, "f"), fleet.cloud.fleet) as bundle, pytest.raises(Evicted, match="not here"):
        _ = bundle.proof().values
    with checked(exported(audit.export_state, ann.flow("f")), fleet.cloud.fleet) as bundle:
        assert (bundle.proof().values["scan"] == scan).all()
