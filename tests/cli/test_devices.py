import shutil
from datetime import UTC, datetime

import pytest
from commands import Background, attempt, invite, refused, run, run_json, write
from servers import wait_until

from flowstate.edge import Replica


def device(name):
    return [one for one in run_json("cloud", "devices", "fleet") if one["name"] == name]


def join(*names):
    for name in names:
        run("join", name, invite(), "--name", name)
        run("sync", name, "--follow", "*")


def test_a_running_aggregator_refuses_a_revoked_device_and_announces_what_the_operator_writes(tmp_path, nats_server):
    run("cloud", "init", "fleet", "--nats", nats_server.url)
    with Background(tmp_path / "serve", "cloud", "serve", "fleet") as serve:
        serve.expect("serving fleet")
        first = write("ann", "trip", {"x": 1})
        join("ann", "bob")
        assert "Revoked ann" in run("cloud", "revoke", "fleet", "ann")
        write("ann", "trip", {"x": 2})
        line = refused("sync", "ann")
        assert "revoked" in line and line.count("flowstate rekey") == 1
        assert run_json("status", "ann")["revoked"] and "flowstate rekey" in run("status", "ann")
        assert run_json("show", "fleet", "trip")["state"] == first
        with Replica("bob") as bob:
            bob.start_sync()
            bob.sync()
            rewound = run_json("rewind", "fleet", "trip", "root")["node"]
            wait_until(lambda: bob.flow("trip").get().id == rewound)
        assert serve.stop() == 0 and "Traceback" not in serve.err
    assert [(one["name"], one["revoked"]) for one in run_json("cloud", "devices", "fleet")] == [
        ("ann", True),
        ("bob", False),
    ]
    assert "1 member, 1 revoked" in run("status", "fleet")
    assert run_json("cloud", "revoke", "fleet", "ann") == {"revoked": []}


def test_work_that_is_set_aside_can_be_counted_read_and_readmitted_flow_by_flow(served):
    write("ann", "trip", {"x": 1})
    join("ann")
    old = run_json("status", "ann")["key"]
    late = [write("ann", "trip", {"x": 2}), write("ann", "trip", {"x": 3}), write("ann", "notes", {"y": 1})]
    assert [one["key"] for one in run_json("cloud", "revoke", "fleet", old[:8])["revoked"]] == [old]
    assert "had 3 nodes unsent" in run("rekey", "ann", invite())
    run("sync", "ann")

    aside = {"notes": 1, "trip": 2}
    assert [(one["revoked"], one["set_aside"]) for one in device("ann")] == [(False, {}), (True, aside)]
    assert "revoked, 3 nodes set aside" in run("cloud", "devices", "fleet")
    assert run_json("cloud", "readmit", "fleet", "ann", "--dry-run") == {"dry_run": True, "nodes": aside}
    assert run_json("show", "fleet", "trip")["values"] == {"x": 1}
    listed = run_json("log", "fleet", "trip", "--set-aside")
    assert [(node["id"], node["revoked"]) for node in listed] == [(late[1], True), (late[0], True)]
    assert run("log", "fleet", "trip", "--set-aside").count("(revoked key") == 2

    assert "no flow 'tirp'" in refused("cloud", "readmit", "fleet", "ann", "--flow", "tirp")
    assert run_json("cloud", "readmit", "fleet", "ann", "--flow", "trip", "--dry-run")["nodes"] == {"trip": 2}
    assert "Readmitted 2 nodes in 1 flow" in run("cloud", "readmit", "fleet", "ann", "--flow", "trip")
    assert run_json("show", "fleet", "trip")["values"] == {"x": 3}
    assert run_json("log", "fleet", "trip", "--set-aside") == []
    assert device("ann")[1]["set_aside"] == {"notes": 1}


def test_devices_shows_contact_and_rights(served):
    assert attempt("cloud", "devices", "fleet")[:2] == (0, "")
    run("join", "ann", invite("--allow", "a/*", "--may-erase"), "--name", "ann")
    assert device("ann")[0]["last_contact"] is None
    before = datetime.now(UTC).replace(microsecond=0)
    run("sync", "ann")
    (ann,) = device("ann")
    assert before <= datetime.fromisoformat(ann["last_contact"]) <= datetime.now(UTC)
    assert (ann["allow"], ann["may_erase"], ann["backlog"]) == (["a/*"], True, 0)
    assert run("cloud", "devices", "fleet").splitlines()[1].endswith("a/*, may erase  member")


def test_rekey_sends_the_old_keys_work_and_revokes_it(served):
    join("ann")
    old, node = run_json("status", "ann")["key"], write("ann", "trip", {"x": 1})
    assert "not an invitation" in refused("rekey", "ann", "hello")
    with Replica("ann"):
        assert "open" in refused("rekey", "ann", invite())
    new = run_json("rekey", "ann", invite())["key"]
    assert [(one["key"], one["revoked"]) for one in device("ann")] == [(new, False), (old, True)]
    assert run_json("show", "fleet", "trip")["state"] == node


def test_a_clone_is_shown_on_both_sides_and_a_new_name_parts_the_two(served):
    join("ann")
    shutil.copytree("ann", "copy")
    for number in range(3):
        for folder in ("ann", "copy"):
            write(folder, "trip", {folder: number})
            last = attempt("sync", folder)
    assert "two places" in last.err and "two places" in run("status", "copy")
    assert device("ann")[0]["cloned"] and "cloned" in run("cloud", "devices", "fleet")
    assert run_json("rekey", "copy", invite(), "--name", "bob")["name"] == "bob"
    assert not run_json("status", "copy")["cloned"] and not device("ann")[0]["revoked"]


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_only_a_revoked_device_can_be_readmitted(ids, flags):
    assert "not revoked" in refused("cloud", "readmit", "cloud", "ann", *flags)
    assert "cloud devices" in refused("cloud", "readmit", "cloud", "eve", *flags)
    run("cloud", "revoke", "cloud", "ann")
    assert run("cloud", "readmit", "cloud", "ann", *flags) == "Nothing is set aside.\n"
