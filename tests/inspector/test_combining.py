"""Stock, progress and patches as the tools show them: the inspector, the command line and a proof."""

import json

import numpy as np
from bundles import checked, exported
from commands import run
from oracle import canonical

from flowstate import audit
from flowstate.edge import Advance, Allot, Give, Max, Patch, Spend


def depot(replica):
    flow = replica.flow("f")
    flow.update({"bolts": Allot({"ann": 10}), "map": np.zeros((200, 200), "u1"), "old": Max(1)})
    before = flow.update({"old": 0, "bolts": Give(3, "bob")})
    flow.update({"bolts": Spend(2), "task": Advance("done", ["open", "done"]), "map": Patch(np.s_[0, :2], 7)})
    return flow, before


def test_the_inspector_and_the_log_say_what_was_written(fleet, inspect):
    flow, before = depot(fleet.device("ann"))
    api, folder = inspect(flow.replica), fleet.folder / "ann"
    summaries = " ".join(row["node"]["summary"] for row in api.get("graph", flow="f")["rows"])
    for listing in summaries, run("log", folder, "f"):
        for said in "bolts: allot 10 to", "bolts: give 3 to", "bolts: spend 2", "task: advance to", "patch 2 cells":
            assert said in listing
    assert api.get("state", flow="f", path="map")["tensor"]["statistics"]["max"] == "7"
    assert [one["path"] for one in api.get("diff", flow="f", before=before)["items"]] == ["bolts", "map", "task"]
    assert len(api.get(f"nodes/{flow.base}", flow="f")["records"]["items"]) == 3
    assert "7, 7, 0" in run("diff", folder, "f", before)


def test_the_command_line_counts_spending_and_writes_under_a_lease(fleet):
    flow, _ = depot(fleet.device("ann"))
    flow.claim("task").update({"task": "mine", "bolts": Spend(1)})
    shown = json.loads(run("show", fleet.folder / "ann", "f", "--json"))
    assert (shown["values"]["task"], shown["values"]["bolts"]) == ("mine", 7)


def test_a_proof_shows_them(fleet):
    flow, _ = depot(fleet.device("ann"))
    with checked(exported(audit.export_state, flow, flow.base), fleet.cloud.fleet) as bundle:
        proof = bundle.proof()
        assert canonical(proof.values) == canonical(flow.get().to_dict()) and proof.values["bolts"] == 8
        assert ("max", ("old",), audit.Missing.WITHHELD) in next(iter(proof.nodes())).records
        assert {one.path for one in proof.writers() if one.node == flow.base} == {("bolts",), ("map",), ("task",)}
