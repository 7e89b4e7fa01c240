import numpy
import pytest
from raw_nodes import copy_nodes

from flowstate.edge import DELETE, Atomic, Increment, InvalidValue, Text
from flowstate.memory import Memory


def disagree(replica, name, *values, key="k"):
    for handle, value in [(replica.flow(name), value) for value in values]:
        handle.update({key: value})
    return replica.flow(name)


def test_flows_are_searched_and_paged_by_name(api, replica):
    names = ["..", "a/1", "a/2", "A/3", "b?x=1&y#z", "100%", "Été"]
    for name in names:
        replica.flow(name).update({"k": 1})
    replica.flow("empty")
    listed, after = [], None
    while not listed or after:
        page = api.get("flows", limit=3, after=after)
        listed, after = listed + [(flow["name"], flow["nodes"]) for flow in page["items"]], page["next"]
    assert listed == sorted([*((name, 1) for name in names), ("empty", 0)])
    for search, found in {"a/": ["A/3", "a/1", "a/2"], "%": ["100%"], "éTÉ": ["Été"], "_": []}.items():
        assert [flow["name"] for flow in api.get("flows", search=search)["items"]] == found
    assert api.get("graph", flow="empty")["rows"] == []


def test_conflicts_are_found_under_later_writes_and_on_branches(api, replica):
    def troubled():
        while (page := api.get("fleet/conflicts"))["unchecked"]:
            pass
        return [(one["flow"], one["branch"], one["paths"]) for one in page["items"]]

    disagree(replica, "agreed", 1, 1)
    assert troubled() == []
    flow = disagree(replica, "f", 1, 2)
    flow.update({"later": 1})
    assert troubled() == [("f", "main", ["k"])]
    flow.branch("side")
    flow.resolve("k", 3)
    assert troubled() == [("f", "side", ["k"])]
    assert [(one["name"], one["conflicts"]) for one in api.get("flow", flow="f")["branches"]] == [
        ("main", 0),
        ("side", 1),
    ]


def test_checking_goes_on_from_one_request_to_the_next(api, replica, monkeypatch):
    monkeypatch.setattr("flowstate.inspector.fleet._CHECKING_S", 0)
    for name in "abc":
        disagree(replica, name, 1, 2)
    pages = [api.get("fleet/conflicts") for _ in range(3)]
    assert [(page["conflicts"], page["unchecked"]) for page in pages] == [(1, 2), (2, 1), (3, 0)]


def test_each_way_of_resolving_writes_the_exact_value(api, replica):
    tensor = numpy.arange(9000, dtype="float32")
    for number, (choice, wanted) in enumerate(
        [
            ({"take": "tensor"}, tensor),
            ({"take": "deleted"}, DELETE),
            ({"delete": True}, DELETE),
            ({"value": None}, None),
            ({"value": 1.0}, 1.0),
            ({"value": {"$tuple": [2**70, "\ud800"]}}, (2**70, "\ud800")),
        ]
    ):
        replica.flow(name := f"f{number}").update({("a.b", 7): "before"})
        flow = disagree(replica, name, tensor, DELETE, "text", key=("a.b", 7))
        listed = api.get("conflicts", flow=name)
        (conflict,) = listed["items"]
        if "take" in choice:
            choice = {"take": [side["value"]["type"] for side in conflict["candidates"]].index(choice["take"])}
        reply = api.resolve(flow=name, state=listed["state"], path=conflict["path"], **choice)
        assert (reply.status, reply.json["origin"], reply.json["id"]) == (201, "user", flow.get().id)
        found = flow.get().get("a.b", {}).get(7, DELETE)
        assert not flow.get().conflicts and type(found) is type(wanted) and repr(found) == repr(wanted)


def test_a_resolution_replaces_only_what_was_read(api, replica):
    flow = disagree(replica, "f", 1, 2)
    seen, late = flow.get().id, flow.history()[0].id
    flow.update({"spent": Increment(5)})
    asked = {"flow": "f", "state": seen, "path": "k"}
    for mistake in ({}, {"take": 0, "delete": True}, {"take": -1}, {"value": {"$nothing": 1}}, {"take": 0, "tak": 1}):
        assert api.resolve(**asked, **mistake).status == 400
    assert api.resolve(**asked, take=2).status == api.resolve(**asked | {"path": "spent"}, take=0).status == 404
    assert api.send("POST", "/api/resolutions", "{").status == 400

    flow.update(late, {"k": "unseen"})
    assert api.resolve(**asked, take=0).json["error"] == "ConflictChanged"
    asked["state"] = flow.get().id
    flow.update({"spent": Increment(1)})
    assert api.resolve(**asked, value=9).status == 201
    assert api.resolve(**asked, value=8).status == 409
    assert flow.get() == {"k": 9, "spent": 6} and len(flow.history()) == 6


def test_devices_are_listed_as_the_core_reports_them(fleet, inspect):
    api, devices = inspect(fleet.cloud), {name: fleet.device(name, allow=["site/*"]) for name in ("a", "b", "c")}
    for device in devices.values():
        device.flow("site/1").update({"n": Increment()})
        device.sync()
    fleet.cloud.revoke("a")
    first = api.get("devices", limit=2)
    listed = first["items"] + api.get("devices", after=first["next"])["items"]
    assert [(one["name"], one["revoked"]) for one in listed] == [("b", False), ("c", False), ("a", True)]
    assert all(one["last_contact"] and one["allow"] == ["site/*"] for one in listed)
    assert [one["name"] for one in api.get("devices", search=devices["c"].key[:10])["items"]] == ["c"]
    assert [flow["name"] for flow in api.get("flows")["items"]] == ["site/1"]

    devices["b"].flow("site/1").update({"n": Increment()})
    own = inspect(devices["b"])
    assert [(one["name"], one["backlog"]) for one in own.get("devices")["items"]] == [("b", 1)]
    assert own.get("fleet")["fleet"] == api.get("fleet")["fleet"] == fleet.cloud.fleet


def test_set_aside_work_is_shown_apart_until_it_is_readmitted(fleet, inspect):
    api, honest, stolen = inspect(fleet.cloud), fleet.device("honest"), fleet.device("stolen")
    for device in (honest, stolen):
        device.flow("f").update({"by": device.name})
    copy_nodes(stolen.flow("f"), honest.flow("f"))
    fleet.cloud.revoke("stolen")
    honest.sync()

    def seen():
        rows = {row["node"]["author"]: row["node"]["set_aside"] for row in api.get("graph", flow="f")["rows"]}
        return rows, api.get("flow", flow="f")["set_aside"], api.get("fleet/conflicts")["conflicts"]

    assert seen() == ({"honest": False, "stolen": True}, 1, 0)
    fleet.cloud.readmit("stolen")
    assert seen() == ({"cloud": False, "honest": False, "stolen": False}, 0, 1)


def test_what_is_erased_is_gone_from_every_answer(fleet, inspect):
    api, device = inspect(fleet.cloud), fleet.device("a")
    flow = disagree(device, "f", "jane@example.com", "nobody")
    Memory(flow).add({"role": "user", "content": "I am jane@example.com"})
    node = flow.get().id
    device.sync()
    routes = ("graph", f"nodes/{node}", "state", "state/exact", "diff", "memory", "context", "conflicts")

    def telling():
        return [route for route in routes if "jane@" in str(api.get(route, flow="f", before="root"))]

    assert len(telling()) >= 7
    device.flow("f").erase("jane@example.com")
    device.sync()
    assert telling() == []
    erased = api.get(f"nodes/{node}", flow="f")
    assert (erased["node"]["erased"], erased["signature"]["status"]) == (1, "valid")
    assert [step["erased"] for step in erased["steps"] + api.get("memory", flow="f")["steps"]] == [True, True]
    assert api.get("graph", flow="f")["rows"][0]["node"]["summary"].startswith("erase records of ")
    assert node[:8] in api.get("graph", flow="f")["rows"][0]["node"]["summary"]


def test_looking_at_a_compacted_device_fetches_nothing(fleet, inspect):
    device = fleet.device("a")
    api, held = inspect(device), device.flow("held")
    device.flow("idle").update({"n": 1})
    ids = [held.update({"n": n}) for n in range(300)]
    node = held.update({"scan": numpy.random.default_rng(1).random((20_000, 4))})
    device.sync()
    held.update({"n": 300})  # unacknowledged, so the flow itself stays
    before = api.get("graph", flow="held", start=250)["rows"], api.get("graph", flow="idle")["total"]
    del held  # or its present tensor would stay
    assert device.compact(max_bytes=0, idle_s=0).evicted_flows == ("idle",)

    asked = len(fleet.requests)
    assert [flow["evicted"] for flow in api.get("flows")["items"]] == [False, True]
    assert api.ask("graph", flow="idle").json["error"] == "Evicted"
    assert inspect(device).get("graph", flow="held", start=250)["rows"] == before[0]
    assert api.get(f"nodes/{ids[0]}", flow="held")["signature"]["status"] == "valid"
    assert [entry["value"]["type"] for entry in api.get("state", flow="held")["entries"]] == ["int", "unavailable"]
    assert api.get(f"nodes/{node}", flow="held")["records"]["items"][0]["value"]["type"] == "unavailable"
    assert len(fleet.requests) == asked

    device.flow("idle")
    assert api.get("graph", flow="idle")["total"] == before[1]


def test_a_side_is_not_taken_by_a_number_that_an_erasure_has_shifted(api, replica):
    flow = disagree(replica, "f", "aaa", "bbb", "ccc")
    listed = api.get("conflicts", flow="f")
    first, wanted, _ = (side["value"]["text"] for side in listed["items"][0]["candidates"])
    flow.erase(first)
    assert api.resolve(flow="f", state=listed["state"], revision=listed["revision"], path="k", take=1).status == 409
    listed = api.get("conflicts", flow="f")
    assert api.resolve(flow="f", state=listed["state"], revision=listed["revision"], path="k", take=0).status == 201
    assert flow.get()["k"] == wanted


def test_a_side_that_has_grown_can_be_taken_but_not_overruled_unseen(api, replica):
    growing, other = replica.flow("f"), replica.flow("f")
    growing.update({"k": {"a": 1}}), other.update({"k": "plain"})
    asked = {"flow": "f", "state": other.get().id, "path": "k"}
    growing.update({("k", "b"): 2})
    assert api.resolve(**asked, take=1).status == api.resolve(**asked, delete=True).status == 409
    assert api.resolve(**asked, take=0).status == 201
    assert other.get() == {"k": {"a": 1, "b": 2}} and not other.get().conflicts


def test_taking_a_dict_does_not_settle_a_conflict_inside_it(api, replica):
    flow = disagree(replica, "f", {"id": 1}, {"id": 2}, "plain")
    reply = api.resolve(flow="f", state=flow.get().id, path="k", take=0)
    assert reply.status == 400 and "at k.id" in reply.json["message"]
    assert api.resolve(flow="f", state=flow.get().id, path="k.id", value=2).status == 201
    assert api.resolve(flow="f", state=flow.get().id, path="k", take=0).status == 201
    assert flow.get() == {"k": {"id": 2}} and not flow.get().conflicts


@pytest.mark.parametrize("take", [0, 1])
def test_a_text_or_an_atomic_value_that_is_taken_stays_one(api, replica, take):
    text = disagree(replica, "text", Text("one two three"), Text("four five six"))
    whole = disagree(replica, "whole", Atomic({"a": 1}), Atomic({"a": 2}))
    wanted = [flow.get().conflicts["k",][take].value for flow in (text, whole)]
    for flow in text, whole:
        assert api.resolve(flow=flow.name, state=flow.get().id, path="k", take=take).status == 201
    edited = disagree(replica, "text", Text(f"start {wanted[0]}"), Text(f"{wanted[0]} end")).get()
    assert (edited["k"], edited.conflicts, whole.get()["k"]) == (f"start {wanted[0]} end", {}, wanted[1])
    with pytest.raises(InvalidValue, match="stored as one value"):
        whole.update({("k", "b"): 1})
