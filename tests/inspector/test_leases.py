"""Leases and stale writes as the inspector shows them."""


def test_the_graph_says_who_held_what_and_which_write_came_too_late(fleet, inspect):
    flow = fleet.device("ann").flow("f")
    lease = flow.claim("task")
    late = lease.update({"task": "late"})
    fleet.cloud.break_claim("f", "task")
    flow.claim("task").update({"task": "in time"})
    flow.replica.sync()
    nodes = {row["node"]["id"]: row["node"] for row in inspect(flow.replica).get("graph", flow="f")["rows"]}
    summaries = " ".join(node["summary"] for node in nodes.values())
    assert f"to ann as {lease.token}" in summaries and f"ended lease {lease.token} of ann" in summaries
    assert [one for one, node in nodes.items() if node["undone"]] == [late]
    assert nodes[late]["summary"].startswith("stale") and summaries.count("stale") == 1
