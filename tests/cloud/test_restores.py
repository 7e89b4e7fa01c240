"""A database that has gone back in time: however that came about, it hands nothing out until it has caught up."""

import json
import os
import shutil
import subprocess

import numpy
import pytest
from postgres import find_program
from process_fleet import health
from servers import free_port, wait_until
from shared_fleet import SharedFleet

from flowstate.cli import main
from flowstate.cloud import Aggregator, Service, backup, migrate
from flowstate.edge import Evicted, InvalidToken, InvalidValue, PeerError, Replica, Revoked, UsageError

PIN = "493817"
HELD = "restored.*hands none out.*flowstate cloud confirm"


def stop(fleet):
    for aggregator in fleet.serving:
        aggregator.close()


def start(fleet, folder=None):
    fleet.serving = [fleet.open(folder), fleet.open(folder)]
    return fleet.serving[0]


def copied(fleet):
    stop(fleet)
    copy = shutil.copytree(fleet.folder, fleet.root / "copy")
    start(fleet)
    return copy


# Each way takes a copy of the fleet, and returns what puts it back. That returns the folder to serve, if it is another.


def by_backup(fleet, postgres):
    backup(fleet.serving[0], fleet.root / "copy")
    return lambda: fleet.root / "copy"


def by_backup_and_migrate(fleet, postgres):
    backup(fleet.serving[0], fleet.root / "copy")
    return lambda: migrate(fleet.root / "copy", postgres.url) and fleet.root / "copy"


def by_replacing_the_folder(fleet, postgres):
    copy = copied(fleet)
    return lambda: shutil.rmtree(fleet.folder) or shutil.copytree(copy, fleet.folder)


def by_copying_over_the_folder(fleet, postgres):
    copy = copied(fleet)
    return lambda: shutil.copytree(copy, fleet.folder, dirs_exist_ok=True)


def by_copying_over_the_file(fleet, postgres):
    copy = copied(fleet)
    return lambda: shutil.copy(copy / "flowstate.db", fleet.folder) and None


def by_pg_dump(fleet, postgres):
    """To a machine that has only the key and the settings."""
    command = [find_program("pg_dump"), "--schema", f"flowstate_{fleet.first.fleet[:16]}", postgres.url]
    dump = subprocess.run(command, check=True, capture_output=True).stdout

    def load():
        command = [find_program("psql"), "-v", "ON_ERROR_STOP=1", postgres.url]
        drop = f"DROP SCHEMA flowstate_{fleet.first.fleet[:16]} CASCADE;".encode()
        subprocess.run(command, input=drop + dump, check=True, capture_output=True)
        (fleet.root / "new").mkdir()
        for name in ("fleet.key", "fleet.json"):
            shutil.copy(fleet.folder / name, fleet.root / "new")
        return fleet.root / "new"

    return load


WAYS = [by_backup, by_backup_and_migrate, by_replacing_the_folder, by_copying_over_the_folder, by_copying_over_the_file]


@pytest.mark.parametrize("way", [*WAYS, by_pg_dump])
def test_a_restore_voids_invitations_and_keeps_an_erased_value_from_a_revoked_key(tmp_path, postgres, way):
    with SharedFleet(tmp_path, postgres.url if way is by_pg_dump else None) as fleet:
        a, b, thief = map(fleet.device, ["a", "b", "thief"])
        a.flow("crm").update({"pin": PIN, "name": "Jane"})
        a.sync()
        token = fleet.first.invite()
        restore = way(fleet, postgres)
        assert fleet.serving[0].restore_status() is None
        late = fleet.replica("late")
        late.join(token, name="late")
        fleet.serving[0].revoke("thief")
        fleet.serving[0].flow("crm").erase(PIN)
        a.sync()
        stop(fleet)
        cloud = start(fleet, restore())

        with pytest.raises(InvalidToken, match="void"):
            fleet.replica("intruder").join(token, name="intruder")
        loot = thief.flow("crm")
        with pytest.raises(PeerError, match=HELD):
            thief.sync()
        assert loot.get() == {} and (cloud.restore_status().reported, cloud.restore_status().members) == (1, 3)
        late.flow("new").update({"n": 1})
        late.sync(), a.sync()
        assert cloud.flow("new").get() == {"n": 1} and cloud.flow("crm").get() == {"name": "Jane"}
        assert (cloud.restore_status().reported, cloud.restore_status().members) == (1, 2)
        with pytest.raises(Revoked):
            thief.sync()
        crm = b.flow("crm")
        b.sync()  # whose report ends the hold
        assert crm.get() == {"name": "Jane"} and cloud.restore_status() is None
        cloud.revoke("late")
        with pytest.raises(Revoked):
            late.sync()
        fleet.device("invited-since").sync()
        stop(fleet)
        assert start(fleet, cloud.folder).restore_status() is None


def test_all_of_a_large_backlog_is_taken_in_and_no_tensor_is_handed_out(tmp_path):
    with SharedFleet(tmp_path, None) as fleet:
        a, reader, *_ = map(fleet.device, "abcd")
        scan, flow = numpy.arange(50_000.0), a.flow("f")
        past = reader.flow("f").update({"theirs": scan + 1})
        reader.flow("f").update({"theirs": None})  # the present state is never evicted
        reader.sync(), a.sync()
        a.compact(0, idle_s=0)
        reader.flow("f").update({"later": 1})
        reader.sync()
        restore = by_backup(fleet, None)
        cloud = start(fleet, restore())
        for number in range(40):
            flow.update({number: os.urandom(9000)})
        flow.update({"ours": scan})
        with pytest.raises(PeerError, match=HELD):
            a.sync()
        assert not a.status().unacknowledged and not a.status().unsent_chunks and "later" not in flow.get()
        assert (cloud.flow("f").get()["ours"] == scan).all() and cloud.restore_status().reported == 1
        with pytest.raises(Evicted, match=HELD):
            flow.get(past)["theirs"]
        cloud.confirm_restore()
        a.sync()
        assert flow.get()["later"] == 1 and (flow.get(past)["theirs"] == scan + 1).all()


@pytest.mark.parametrize("forgotten", ["device", "revocation"])
def test_a_snapshot_of_the_whole_machine_is_noticed_by_what_a_device_brings(tmp_path, forgotten):
    with SharedFleet(tmp_path, None) as fleet:
        witness, *_ = map(fleet.device, ["a", "b", "c", "thief"])
        copy = copied(fleet)
        if forgotten == "device":
            witness = fleet.device("late")
        else:
            fleet.serving[0].revoke("thief")
        witness.sync()
        stop(fleet)
        for path in fleet.folder.glob("progress-*"):
            path.unlink()
        shutil.copytree(copy, fleet.folder, dirs_exist_ok=True)
        cloud = start(fleet)
        assert cloud.restore_status() is None
        witness.sync()
        assert cloud.restore_status().cause == f"it had forgotten a {forgotten}"


def test_a_device_that_enrolled_after_the_backup_is_revoked_before_it_returns_or_returns_without_a_new_hold(shared):
    restore = by_backup(shared, None)
    by_name, by_key, honest = map(shared.device, ["by-name", "by-key", "honest"])
    cloud = start(shared, restore())
    with pytest.raises(UsageError, match="--unseen"):
        cloud.revoke("by-name")
    cloud.revoke("by-name", unseen=True), cloud.revoke(by_key.key, unseen=True)
    honest.sync()
    assert cloud.restore_status().members == 0  # so only the operator can end it
    cloud.confirm_restore()
    for device in (by_name, by_key):
        with pytest.raises(Revoked):
            device.sync()
    with pytest.raises(InvalidValue, match="choose another name"):
        shared.replica("other").join(cloud.invite(), name="by-name")
    assert cloud.restore_status() is None


def test_a_lost_database_is_a_restore_and_a_restart_a_rename_or_a_move_to_postgres_is_none(tmp_path, postgres):
    with SharedFleet(tmp_path, None) as fleet:
        fleet.device("a").sync()
        token = fleet.first.invite()
        fleet.first.compact()
        stop(fleet)
        keys = shutil.copytree(fleet.folder, tmp_path / "keys", ignore=shutil.ignore_patterns("flowstate.*", "prog*"))
        Aggregator(keys).close()
        assert fleet.open(keys).restore_status().cause == "its database was lost"
        folder = fleet.folder.rename(tmp_path / "renamed")
        for path in folder.iterdir():
            path.chmod(0o640), os.utime(path)
        assert start(fleet, folder).restore_status() is None
        stop(fleet)
        migrate(folder, postgres.url)
        assert start(fleet, folder).restore_status() is None
        fleet.replica("b").join(token, name="b")


def test_a_fleet_with_logins_lets_a_later_device_back_in_and_says_that_it_holds_back(tmp_path, caplog, capsys):
    with Replica(tmp_path / "early") as early, Replica(tmp_path / "late") as late:
        with Aggregator.create(tmp_path / "fleet", f"tls://127.0.0.1:{free_port()}", managed=True) as cloud:
            token = cloud.invite(uses=2)
            with Service(cloud):
                early.join(token, name="early")
                early.flow("f").update({"early": 1}), early.sync()
                backup(cloud, tmp_path / "copy")
                late.join(token, name="late")
        flow = late.flow("f")
        flow.update({"late": 1})
        with Aggregator(tmp_path / "copy") as cloud, Service(cloud, http="127.0.0.1:0") as service:
            late.start_sync(peers=False)
            wait_until(lambda: "late" in cloud.flow("f").get() and "restored" in (late.status().last_error or ""), 60)
            status, parts = health(service.http_address, path="/readyz")
            assert status == 503 and "cloud confirm" in parts["restore"] and "early" not in flow.peek()
            assert "was restored (it is a backup)" in caplog.text
            assert main(["cloud", "confirm", str(tmp_path / "copy"), "--json"]) == 0
            assert json.loads(capsys.readouterr().out) == {"confirmed": True}
            wait_until(lambda: "early" in flow.peek() and health(service.http_address)[0] == 200)
