from decimal import Decimal

import pytest
from commands import refused, run, run_json

from flowstate.edge import DELETE, Replica, Text


@pytest.mark.parametrize(
    ("flags", "hotel"),
    [
        (["--take", "bob"], {"name": "Casa Azul", "nights": 2}),
        (["--take", "ann"], {"name": "Miramar", "nights": 2}),
        (["--value", '{"$decimal": "1.5"}'], {"name": Decimal("1.5"), "nights": 2}),
        (["--value", "null"], {"name": None, "nights": 2}),
        (["--delete"], {"nights": 2}),
    ],
)
def test_resolve_settles_the_conflict_with_one_node(ids, flags, hotel):
    node = run_json("resolve", "ann", "trip", "hotel.name", *flags)["node"]
    with Replica("ann") as replica:
        state = replica.flow("trip").get()
        assert (state.id, state["hotel"], state.conflicts) == (node, hotel, {})
    assert run_json("status", "ann")["unacknowledged"] == {"trip": 1}


def test_resolve_takes_a_side_by_id_when_one_author_wrote_both(tmp_path):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        base = flow.update({7: Text("a")})
        flow.update({7: "b"})
        deletion = flow.update(base, {7: DELETE})
    assert deletion[:8] in refused("resolve", tmp_path, "f", "[7]", "--take", "nobody")
    assert run("resolve", tmp_path, "f", "[7]", "--take", deletion[:8]).startswith("[7] is deleted")
    assert run_json("show", tmp_path, "f")["values"] == {}


def test_rewind_prints_the_id_that_undoes_it(ids):
    before = run_json("show", "ann", "trip")
    undo = run("rewind", "ann", "trip", ids["first"][:8]).split()[-1].rstrip(".")
    assert run_json("show", "ann", "trip")["values"] == run_json("show", "ann", "trip", ids["first"])["values"]
    assert run_json("rewind", "ann", "trip", undo)["target"] == before["state"]
    after = run_json("show", "ann", "trip")
    assert (after["values"], after["conflicts"]) == (before["values"], before["conflicts"])


def test_on_an_aggregators_folder_the_cloud_is_the_author(ids):
    resolved = run_json("resolve", "cloud", "trip", "hotel.name", "--take", "bob")["node"]
    assert run_json("conflicts", "cloud") == []
    rewound = run_json("rewind", "cloud", "trip", ids["first"])["node"]
    assert run_json("show", "cloud", "trip", "--path", "spent") == 10
    newest = [(node["id"], node["author"]) for node in run_json("log", "cloud", "trip", "-n", 2)]
    assert newest == [(rewound, "cloud"), (resolved, "cloud")]


def test_rewind_on_a_branch_leaves_main_alone(ids):
    main = run_json("show", "ann", "trip")
    run("rewind", "ann", "trip", "root", "--branch", "plan-b")
    assert run_json("show", "ann", "trip", "--branch", "plan-b")["values"] == {}
    assert run_json("show", "ann", "trip") == main


def test_a_refused_write_writes_nothing(ids):
    assert "not in conflict" in refused("resolve", "ann", "trip", "spent", "--value", "1")
    assert "double quotes" in refused("resolve", "ann", "trip", "hotel.name", "--value", "Miramar")
    assert "by bob" in refused("resolve", "ann", "trip", "hotel.name", "--take", "eve")
    assert "flowstate log" in refused("rewind", "ann", "trip", "00000000")
    assert "flowstate flows" in refused("rewind", "ann", "tirp", "root")
    status = run_json("status", "ann")
    assert (status["flows"], status["unacknowledged"]) == (2, {})
