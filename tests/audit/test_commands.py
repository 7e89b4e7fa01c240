import json
import subprocess

import pytest
from commands import Background, attempt, refused, run, run_json
from damage import execute
from servers import FLOWSTATE

from flowstate.edge import Replica


@pytest.fixture
def key(tmp_path, monkeypatch, nats_server):
    """Enters a folder with a fleet, and a rover that enrolled by stick. Returns the fleet's key."""
    monkeypatch.chdir(tmp_path)
    run("cloud", "init", "fleet", "--nats", nats_server.url)
    key = run_json("cloud", "certify", "fleet", run("key", "rover").strip(), "--name", "rover", "-o", "hello.fsb")[
        "fleet"
    ]
    assert run("load", "rover", "hello.fsb", "--fleet", key) == "Joined as rover.\n"
    with Replica("rover") as rover:
        rover.flow("trip").update({"order": {"item": "draft"}, "card": "4111"})
        rover.flow("trip").update({"order": {"item": "H-17\x1b[2J"}})
        rover.flow("other").update({"x": 1})
    return key


def test_export_check_and_load(key, tmp_path):
    run("export", "rover", "trip", "now", "--path", "order", "-o", "a.fsb")
    text = run("check", "a.fsb", "--fleet", key, "--nodes")
    assert 'item: "H-17\\u001b[2J"' in text and "set card (withheld)" in text and "4111" not in text
    proof = run_json("check", "a.fsb", "--fleet", key)["proof"]
    assert (proof["values"], proof["writers"][0]["author"]) == ({"order": {"item": "H-17\x1b[2J"}}, "rover")
    run("export", "rover", "trip", "--node", proof["state"][:8], "-o", "node.fsb")
    assert "not that their values still hold" in run("check", "node.fsb", "--fleet", key)
    assert "is a snapshot" in refused("load", "fleet", "a.fsb")
    assert "from the fleet" in refused("check", "a.fsb", "--fleet", run("key", "rover").strip(), status=1)

    assert run_json("export", "rover", "--match", "tr*", "-o", "b.fsb")["flows"] == ["trip"]
    assert run_json("load", "fleet", "b.fsb")["nodes"] == {"trip": 2}
    piped = subprocess.run([*FLOWSTATE, "export", "rover"], capture_output=True, check=True).stdout
    (tmp_path / "all.fsb").write_bytes(piped)
    assert run("load", "fleet", "all.fsb") == "Loaded 1 new node from 2 flows.\n"
    assert run_json("check", "all.fsb", "--fleet", key, "--flow", "other")["proof"]["values"] == {"x": 1}
    run("export", "fleet", "trip", "--format", "json", "-o", "trip.json")
    assert len(json.loads((tmp_path / "trip.json").read_text())["nodes"]) == 2

    for words, cause in [
        ("rover trip -o rover/device.key", "inside rover"),
        ("rover --format json -o x", "for one flow"),
        ("rover trip --json", "give -o FILE"),
        ("rover trip now --history --path a -o x", "leave out --path"),
        ("rover --match z* -o x", "no flow matches"),
        ("fleet --for nobody -o x", "no device named"),
    ]:
        assert cause in refused("export", *words.split())
    assert not (tmp_path / "x").exists()


def test_repair_through_a_real_broker(key, tmp_path):
    with Background(tmp_path / "serve", "cloud", "serve", "fleet"):
        run("sync", "rover")
        with Replica("rover") as rover:
            saved, lost, _ = (rover.flow("trip").update({"late": n}) for n in range(3))
        execute(tmp_path / "rover", f"DELETE FROM nodes WHERE position & 255 = 1 OR id = x'{lost}'")
        assert "is missing" in refused("verify", "rover", status=4)
        status, out, err = attempt("repair", "rover")
    assert status == 1 and "3 nodes from the aggregator, and 1 that" in out and "set late 2" in out
    assert lost[:12] in out and "damaged-1.db" in err
    assert run_json("show", "rover", "trip")["state"] == saved and run_json("verify", "rover")["nodes"] == 4


def test_export_says_which_flows_it_leaves_out_because_they_were_evicted(fleet, tmp_path):
    with fleet.device("ann") as ann:
        ann.flow("old").update({"x": 1})
        ann.sync()
        assert ann.compact(0, idle_s=0).evicted_flows == ("old",)
        ann.flow("new").update({"x": 2})
    command = "export", str(fleet.folder / "ann"), "-o", str(tmp_path / "all.fsb")
    exported = run_json(*command)
    assert (exported["flows"], exported["evicted_flows"]) == (["new"], ["old"])
    said = subprocess.run([*FLOWSTATE, *command], capture_output=True, text=True, check=True).stderr
    assert "lacks 1 evicted flow, such as 'old'" in said
