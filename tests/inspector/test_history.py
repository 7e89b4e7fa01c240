import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from flowstate.edge import Append, Increment
from flowstate.sync.storage.sqlite import SqliteDatabase


def grow(flows, rng, steps):
    for _ in range(steps):
        flow, roll = rng.choice(flows), rng.random()
        if roll < 0.12:
            flow.replica.sync()
            flow.get()
        elif roll < 0.18 and (nodes := flow.history(flow.base)):
            flow.rewind(rng.choice(nodes).id)
        elif roll < 0.22:
            flow.branch("side").update({"side": Increment()})
        elif roll < 0.26 and "side" in flow.branches():
            flow.merge("side")
        else:
            for _ in range(rng.randint(1, 4)):
                flow.update({"n": Increment()}, checkpoint=rng.random() < 0.15)
    for flow in flows:
        flow.replica.sync()


def whole_graph(api, limit, **parameters):
    pages = [api.get("graph", flow="f", limit=limit, **parameters)]
    pages += [
        api.get("graph", flow="f", limit=limit, start=at, **parameters) for at in range(limit, pages[0]["total"], limit)
    ]
    return pages, [row for page in pages for row in page["rows"]]


@pytest.mark.parametrize("seed", range(3))
def test_the_pages_of_a_growing_graph_equal_the_history(fleet, inspect, seed):
    rng, api = random.Random(seed), inspect(fleet.cloud)
    flows = [fleet.device(name).flow("f") for name in "abc"]
    for _ in range(2):
        grow(flows, rng, 30)
        nodes = {
            node.id: node
            for branch in flows[-1].branches()
            for node in fleet.cloud.flow("f", branch).history()
            if node.branch == branch
        }
        pages, rows = whole_graph(api, 17)
        order = [row["node"]["id"] for row in rows]
        assert order == sorted(nodes, key=lambda node: (nodes[node].generation, node), reverse=True)
        assert [row["node"]["undone"] for row in rows] == [nodes[node].undone for node in order]
        lanes = [(lane["author"], lane["branch"]) for lane in pages[0]["lanes"]]
        assert [lanes[row["lane"]] for row in rows] == [(nodes[node].author, nodes[node].branch) for node in order]

        links = {(row, order.index(parent)) for row, node in enumerate(order) for parent in nodes[node].parents}
        for page in pages:
            start, stop = page["start"], page["start"] + len(page["rows"])
            crossing = {(child, parent) for child, parent in links if child < stop and parent >= start}
            assert {(edge["child"], edge["parent"]) for edge in page["edges"]} == crossing
            for edge in page["edges"]:
                passed = {row["column"] for row in rows[edge["child"] + 1 : edge["parent"]]}
                assert edge["via"] == "beside" or edge[f"{edge['via']}_column"] not in passed
                restores = order[edge["parent"]] in (nodes[order[edge["child"]]].target or "")
                assert (edge["kind"] == "restore") == restores

        _, folded = whole_graph(api, 17, fold=True)
        kept = {row["node"]["id"]: row["folded"] for row in folded}
        children = Counter(parent for node in nodes.values() for parent in node.parents)
        hidden = Counter()
        for node in nodes.keys() - kept.keys():
            assert nodes[node].kind == "update" and not nodes[node].checkpoint and children[node] == 1
            while node not in kept:
                (node,) = nodes[node].parents
            hidden[node] += 1
        assert hidden and hidden == {node: count for node, count in kept.items() if count}


def test_one_devices_concurrent_lines_run_side_by_side(api, replica):
    handles = [replica.flow("f") for _ in range(5)]
    for number, handle in enumerate(handles * 2):
        handle.update({f"k{number % 5}": number})
    page = api.get("graph", flow="f")
    columns = {}
    for row in page["rows"]:
        columns.setdefault(row["node"]["summary"][:2], set()).add(row["column"])
    assert sorted(map(sorted, columns.values())) == [[0], [1], [2], [2], [2]]
    assert (page["columns"], len(page["lanes"])) == (3, 1)


def test_folded_steps_can_be_found_and_unfolded(api, replica):
    flow = replica.flow("f")
    ids = [flow.update({"n": n}, checkpoint=n in (0, 5)) for n in range(9)]

    def shown(**parameters):
        page = api.get("graph", flow="f", fold=True, **parameters)
        return [(ids.index(row["node"]["id"]), row["folded"], row["unfolded"]) for row in page["rows"]]

    assert shown() == [(8, 0, False), (5, 2, False), (0, 4, False)]
    assert shown(unfold=[ids[6]]) == [(8, 0, False), (7, 0, False), (6, 0, False), (5, 2, True), (0, 4, False)]
    assert api.get("graph", flow="f", fold=True, find=ids[3][:8])["found"] == 2
    found = api.get("graph", flow="f", find=ids[1], limit=3)
    assert (found["found"], found["start"]) == (7, 6)
    assert api.get("graph", flow="f", start=50)["rows"] == []


def test_a_page_reads_only_its_own_nodes(api, replica, monkeypatch):
    flow = replica.flow("f")
    for n in range(700):
        flow.update({"n": n})
    api.get("graph", flow="f", limit=1)
    flow.update({"n": "one more"})
    read, rows = [], SqliteDatabase.rows
    monkeypatch.setattr(SqliteDatabase, "rows", lambda *query: read.append(rows(*query)) or read[-1])
    page = api.get("graph", flow="f", start=201, limit=20)["rows"]
    assert [row["node"]["summary"] for row in page] == [f"n = {n}" for n in range(499, 479, -1)]
    assert 20 < sum(map(len, read)) < 150


def test_a_number_is_followed_through_history(api, replica):
    flow = replica.flow("f")
    flow.update({"other": 1})
    kept = flow.update({"a": {"spent": Increment(5)}, "list": Append(7)})
    flow.update({("a", "spent"): Increment(2.5)})
    flow.rewind(kept)
    flow.update({("a", "spent"): "unknown"})
    points = api.get("series", flow="f", path="a.spent")["points"]
    assert [(p["value"], p["undone"]) for p in points] == [
        (None, False),
        (5, False),
        (7.5, True),
        (5, False),
        (None, False),
    ]
    assert [p["value"] for p in api.get("series", flow="f", path='["list", 0]', first=2, last=3)["points"]] == [7, 7]
    sample = api.get("series", flow="f", path="a.spent", limit=3)
    assert (sample["nodes"], [point["generation"] for point in sample["points"]]) == (5, [1, 3, 5])


def test_a_signature_is_checked_through_its_run(fleet, inspect):
    device, api = fleet.device("a"), inspect(fleet.cloud)
    ids = [device.flow("f").update({"n": n}) for n in range(3)]
    device.sync()
    signature = api.get(f"nodes/{ids[0]}", flow="f")["signature"]
    assert (signature["status"], signature["certified"], signature["signed_node"]) == ("valid", True, ids[2])

    with closing(sqlite3.connect(fleet.folder / "cloud" / "flowstate.db")) as database, database:
        database.execute("UPDATE nodes SET signature = zeroblob(64) WHERE id = ?", [bytes.fromhex(ids[2])])
    assert [api.get(f"nodes/{node}", flow="f")["signature"]["status"] for node in ids] == ["invalid"] * 3


def test_altered_records_spoil_only_their_own_row(api, replica, tmp_path):
    ids = [replica.flow("f").update({"n": n}) for n in range(3)]
    with closing(sqlite3.connect(tmp_path / "alone" / "flowstate.db")) as database, database:
        sql = "UPDATE nodes SET body = (SELECT body FROM nodes WHERE id = ?) WHERE id = ?"
        database.execute(sql, [bytes.fromhex(node) for node in ids[:2]])
    rows = [row["node"] for row in api.get("graph", flow="f")["rows"]]
    assert [(row["summary"], bool(row["problem"])) for row in rows] == [
        ("n = 2", False),
        ("cannot be read", True),
        ("n = 0", False),
    ]
    assert api.get(f"nodes/{ids[1]}", flow="f")["signature"]["status"] == "invalid"
    unjoined = api.get(f"nodes/{ids[0]}", flow="f")["signature"]
    assert (unjoined["status"], unjoined["certified"]) == ("valid", False)
