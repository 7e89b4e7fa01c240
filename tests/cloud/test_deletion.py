"""The operator deletes flows for the whole fleet."""

import hashlib
import json

import numpy
import pytest
from shared_fleet import SharedFleet

from flowstate import audit
from flowstate.cli import main
from flowstate.cloud import backup
from flowstate.edge import NotAllowed, UnknownFlow

NAME = "patients/jane-doe"


def write(replica, name, **delta):
    replica.flow(name).update(delta)
    replica.sync()


def shows_name(folder):
    data = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return NAME.encode() in data or hashlib.sha256(NAME.encode()).digest()[:8] in data or b"diagnosis" in data


def feed(aggregator, after=None, limit=2):
    changes = []
    while page := aggregator.changes(after, limit=limit):
        changes, after = changes + page, page[-1].cursor
    return changes


def test_a_deleted_flow_goes_from_every_replica_with_its_name(shared):
    writer, _, evicter, dropper = devices = [shared.device(name) for name in "abcd"]
    write(writer, "kept", n=1)
    write(writer, NAME, diagnosis=1, scan=numpy.arange(50_000.0))
    for device in devices[1:]:
        device.follow("pat*")
        device.sync()
    evicter.compact(1, idle_s=0)
    dropper.drop(NAME)
    write(writer, NAME, diagnosis=2)
    shared.first.internal.poll()
    feed(shared.first)
    handles = writer.flow(NAME), shared.second.flow(NAME)
    assert shared.first.delete_flows(match="patients/*", dry_run=True) == {NAME: 2}
    with pytest.raises(UnknownFlow):
        shared.first.delete_flows(NAME, "mistyped")
    assert shared.second.flows() == ["kept", NAME]
    assert shared.first.delete_flows(NAME) == {NAME: 2}
    for device in devices:
        device.sync()
        assert NAME not in device.flows() and device.verify() == len(device.flows())
    for handle in handles:
        with pytest.raises(UnknownFlow, match="deleted by the operator"):
            handle.get()
    assert shared.second.flows() == ["kept"] and shared.second.verify() == 1
    backup(shared.first, shared.root / "copy")  # which shows what PostgreSQL holds
    assert [folder.name for folder in shared.root.iterdir() if shows_name(folder)] == []


def test_an_earlier_revocation_no_longer_confirms_the_name(shared):
    thief, member = shared.device("thief"), shared.device("member")
    write(thief, NAME, n=1)
    write(thief, "kept", n=1)
    shared.first.revoke("thief")
    write(member, "kept", m=1)
    assert shows_name(shared.root / "member")
    write(keeper := shared.device("keeper"), NAME, k=1)
    keeper.flow(NAME).update("root", {"unsent": 1})
    shared.first.delete_flows(NAME)
    with pytest.raises(NotAllowed, match="never acknowledged"):
        keeper.sync()
    assert dict(keeper.flow(NAME).get()) == {"n": 1, "k": 1, "unsent": 1}
    (newcomer := shared.device("newcomer")).follow("*")
    for device in member, newcomer:
        device.sync()
        assert dict(device.flow("kept").get()) == {"n": 1, "m": 1} and device.verify()
    backup(shared.second, shared.root / "copy")
    assert {folder.name for folder in shared.root.iterdir() if shows_name(folder)} == {"thief", "keeper"}


def test_unacknowledged_work_stays_on_its_device_and_apart_from_a_later_flow_of_the_name(shared):
    stale, other = shared.device("stale"), shared.device("other")
    write(stale, NAME, old=1)
    flow = stale.flow(NAME)
    flow.update({"late": 1})
    shared.first.delete_flows(NAME)
    write(other, NAME, new=1)
    stale.flow("other").update({"n": 1})
    for refused in stale.sync, stale.sync, lambda: flow.update({"n": 1}), lambda: stale.drop(NAME):
        with pytest.raises(NotAllowed, match=r"operator deleted.*never acknowledged"):
            refused()
    assert dict(stale.flow(NAME).get()) == {"old": 1, "late": 1} and NAME in stale.status().unacknowledged
    assert dict(shared.first.flow(NAME).get()) == {"new": 1} and shared.first.flow("other").get()["n"] == 1
    audit.export_history(stale, shared.root / "late.bundle", [NAME])
    assert audit.load(shared.first, shared.root / "late.bundle").skipped == (NAME,)
    stale.drop(NAME, discard=True)
    flow = stale.flow(NAME)
    stale.sync()
    assert dict(flow.get()) == {"new": 1}


def test_a_device_that_ignores_deletions_is_refused_that_flow_alone(shared, monkeypatch):
    old = shared.device("old")
    monkeypatch.setattr(old.internal, "applies_deletions", False)
    write(old, NAME, old=1)
    old.flow(NAME).update({"late": "x" * 100_000})
    shared.first.delete_flows(NAME)
    with pytest.raises(NotAllowed, match="upgrade"):
        write(old, "other", n=1)
    assert shared.first.flows() == ["other"]
    old.close()
    with pytest.raises(NotAllowed, match="never acknowledged"):
        shared.replica("old").flow(NAME).update({"n": 1})


def test_neither_a_bundle_nor_a_restore_brings_it_back(shared):
    robot, stale = shared.device("robot"), shared.device("stale")
    write(robot, NAME, diagnosis=1)
    write(stale, NAME, diagnosis=2)
    audit.export_history(shared.first, shared.root / "old.bundle", [NAME])
    backup(shared.first, shared.root / "copy")
    shared.first.delete_flows(NAME)
    robot.sync()
    for holder in robot, shared.first:
        assert audit.load(holder, shared.root / "old.bundle").skipped == (NAME,) and holder.flows() == []
    shared.serving = [restored := shared.open(shared.root / "copy")]
    assert restored.flows() == [NAME] and restored.restore_status()
    robot.sync()
    stale.sync()
    assert restored.flows() == robot.flows() == stale.flows() == []
    assert not shows_name(shared.root / "copy")


def test_the_feed_tells_of_it_without_its_name_and_every_cursor_still_works(shared):
    robot = shared.device("robot")
    for name in "kept", NAME, NAME, NAME, NAME, "kept", NAME, NAME, NAME:
        write(robot, name, n=1)
        before = feed(shared.first)
    shared.first.delete_flows(NAME)
    robot.sync()
    write(robot, NAME, n=2)
    later = shared.first.flow(NAME).get().id
    for n, change in enumerate(before):
        expected = [one.node for one in before[n + 1 :] if one.flow == "kept"]
        assert [one.node for one in feed(shared.second, change.cursor)] == [*expected, "", later]
    deletion, again = feed(shared.first, before[-1].cursor)
    assert (deletion.kind, deletion.flow, deletion.flow_id) == ("deleted", "", before[-1].flow_id)
    assert deletion.time.timestamp() == shared.now and again.flow_id != deletion.flow_id


def test_the_command_has_a_dry_run(tmp_path, capsys):
    with SharedFleet(tmp_path, None) as fleet:
        write(fleet.device("robot"), NAME, n=1)
        command = ["cloud", "delete", str(fleet.folder), "--match", "patients/*"]
        assert main([*command, "--dry-run", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["flows"] == [{"flow": NAME, "nodes": 1}]
        assert fleet.first.flows() == [NAME]
        assert main(command) == 0
        assert "Deleted 1 flow" in capsys.readouterr().out and fleet.first.flows() == []
        assert main(command[:3]) != 0
