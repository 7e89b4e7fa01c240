import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy
import pytest

from flowstate.edge import DELETE, Append, Atomic, Text
from flowstate.memory import Memory, read_transcripts

REAL_RUNS = Path(__file__).parents[3] / "shared" / "data" / "originals"

AWKWARD = {
    "numbers": [10**5000, -0.0, float("nan"), float("inf"), Decimal("sNaN"), numpy.float16(2), 2**64],
    "text": "\0\ud800\u202e<b>",
    "bytes": b"\xff" * 30_000,
    "other": (None, True, datetime(2030, 1, 2, tzinfo=UTC), UUID(int=1), {1, "a", (2, 3)}, {}, []),
    "keys": {"a.b": 1, "": 2, "[": 3, "1": 4, 1: 5, None: 6, b"k": 7, (1, "x"): 8, "\udc00": 9, "\x7f": 10, 2**70: 11},
    "atomic": Atomic({1.5: "float", True: "bool", "$int": {"$int": 1}}),
    "deep": [[[[[[["far"]]]]]]],
    "tensors": [
        numpy.zeros((0, 3)),
        numpy.array(3),
        numpy.full((20, 2), numpy.nan),
        numpy.array([1.7e308, -1.7e308, numpy.inf] * 3),
        numpy.ones((2, 3, 4, 5), bool),
        numpy.ones((3, 9, 9), "u1"),
        numpy.ones((1, 5000), "i8"),
        numpy.array(["<i>", "\ud800"]),
        numpy.array([1j, 2]),
        numpy.zeros(2, [("x", "f4"), ("t", "M8[s]")]),
    ],
}


def test_every_part_of_every_kind_of_value_can_be_reached_by_its_path(api, replica):
    node = replica.flow("f").update(AWKWARD)
    seen, waiting = {}, [""]
    while waiting:
        value = api.get("state", flow="f", path=(path := waiting.pop()))
        assert value["path"] == path and path not in seen
        seen[path] = value
        waiting += [entry["value"]["path"] for entry in value["entries"] or ()]
    assert sorted(int(seen[e["value"]["path"]]["text"]) for e in seen["keys"]["entries"]) == list(range(1, 12))
    assert seen["text"]["text"] == "\\u0000\\ud800\\u202e<b>"
    assert seen['["deep", 0, 0, 0, 0, 0, 0, 0]']["text"] == "far"
    assert [entry["value"]["number"] for entry in seen["numbers"]["entries"]] == [0, 1, 0, 0, 0, 1, 1]
    assert seen['["tensors", 3]']["tensor"]["statistics"] == {
        "min": "-1.7e+308",
        "max": "1.7e+308",
        "mean": "0",
        "not finite": "3",
    }
    assert api.get("state/exact", flow="f", path="text") == AWKWARD["text"]
    assert api.get("diff", flow="f", before="root")["total"] == len(AWKWARD)
    assert api.get(f"nodes/{node}", flow="f")["node"]["problem"] is None


def test_large_values_come_in_pages(api, replica):
    text = "".join(f"{n} " for n in range(9000))
    node = replica.flow("f").update(
        {"list": Append(*range(250)), "text": text, "dict": dict.fromkeys(range(130), 0)}, meta={"m": text}
    )

    def pages(route, **parameters):
        start = 0
        while start is not None:
            yield (page := api.get(route, flow="f", start=start, **parameters))
            start = page["next"]

    assert len(api.ask("state", flow="f").body) < 10_000
    assert [e["value"]["text"] for page in pages("state", path="list") for e in page["entries"]] == list(
        map(str, range(250))
    )
    assert [len(page["entries"]) for page in pages("state", path="dict")] == [100, 30]
    assert "".join(page["text"] for page in pages("state", path="text")) == text
    assert "".join(page["text"] for page in pages(f"nodes/{node}/value", path="m")) == text
    records = [record for page in pages(f"nodes/{node}/records") for record in page["items"]]
    assert [record["kind"] for record in records] == [kind for kind, _, _ in replica.flow("f").node(node).operations]
    assert "".join(page["text"] for page in pages(f"nodes/{node}/value", record=250)) == text
    assert api.get("state/exact", flow="f", path="list") == list(range(250))


def test_a_tensor_has_its_shape_statistics_and_a_small_picture(api, replica):
    ramp = numpy.arange(480 * 640, dtype="float32").reshape(480, 640)
    replica.flow("f").update({"depth": ramp, "cloud": ramp.reshape(-1, 4), "photo": ramp.reshape(320, 320, 3)})
    depth, cloud, photo = (api.get("state", flow="f", path=path)["tensor"] for path in ("depth", "cloud", "photo"))
    assert (depth["dtype"], depth["shape"], depth["corner"][1][:2]) == ("float32", [480, 640], ["640", "641"])
    assert depth["statistics"] == {"min": "0", "max": "3.072e+05", "mean": "1.536e+05"}
    assert [one["picture"] for one in (depth, cloud, photo)] == ["heat", "points", "image"]
    assert (depth["samples"][0][0], depth["samples"][-1][-1]) == (0, 1) and len(depth["samples"][0]) <= 48


def test_a_difference_shows_only_where_lists_and_texts_part(api, replica):
    flow, lines = replica.flow("f"), [f"line {n}" for n in range(3000)]
    before = flow.update({"log": Append(*range(500)), "notes": Text("\n".join(lines)), "gone": 1, "same": 1, "n": 1})
    lines[1500] = "changed"
    flow.update({"log": Append("new"), "notes": Text("\n".join(lines)), "gone": DELETE, "n": True})
    changes = {change["path"]: change for change in api.get("diff", flow="f", before=before[:8])["items"]}
    assert sorted(changes) == ["gone", "log", "n", "notes"]
    assert changes["gone"]["after"] is None and [changes["n"][side]["text"] for side in ("before", "after")] == [
        "1",
        "true",
    ]
    assert [(e["key"], e["value"]["text"]) for e in changes["log"]["after"]["entries"]] == [("500", "new")]
    assert [(line["kind"], line["text"]) for line in changes["notes"]["lines"] if line["kind"] != "same"] == [
        ("gap", "line 1499"),
        ("removed", "line 1500"),
        ("added", "changed"),
    ]


def test_the_memory_is_shown_as_it_was(api, replica):
    flow = replica.flow("f")
    memory = Memory(flow, key="mind")
    memory.add({"role": "user", "content": "Book Kyoto."})
    memory.begin("Hotel")
    memory.tool(name="reserve")(lambda city: {"id": "HB-48213"})("Kyoto")
    called, context = flow.get().id, memory.context(300)
    memory.compress("Reserved HB-48213.")
    memory.add({"role": "user", "content": "long " * 40_000})

    tree = api.get("memory", flow="f")
    assert [(step["role"] or step["kind"], step["depth"], step["compressed"]) for step in tree["steps"]] == [
        ("user", 0, False),
        ("subgoal", 0, False),
        ("assistant", 1, True),
        ("tool", 1, True),
        ("summary", 1, False),
        ("user", 0, False),
    ]
    assert tree["steps"][-1]["cut"] == 196_000 and api.get("memory", flow="f", limit=2)["start"] == 4
    assert api.get("memory", flow="f", state=called)["steps"][1]["open"]
    shown = api.get("context", flow="f", state=called, budget=300)
    assert (shown["text"], shown["tokens"], len(shown["messages"])) == (
        context.text,
        context.tokens,
        len(context.messages),
    )
    node = api.get(f"nodes/{called}", flow="f")
    assert (node["tool"]["name"], node["tool"]["status"]) == ("reserve", "ok")
    assert [step["text"] for step in node["steps"]] == ['{"id": "HB-48213"}']
    summaries = [row["node"]["summary"] for row in api.get("graph", flow="f")["rows"]]
    assert summaries[-3:] == ['calls reserve {"city": "Kyoto"}', "subgoal: Hotel", "user: Book Kyoto."]
    assert "erased" not in summaries[0]


def test_a_log_of_something_else_is_no_memory(api, replica):
    replica.flow("f").update({"memory": {"log": Append("text")}})
    assert api.get("memory", flow="f")["keys"] == []
    assert api.ask("context", flow="f").status == 404


@pytest.mark.skipif(not REAL_RUNS.exists(), reason="the recorded runs are not shipped")
def test_each_step_of_a_real_run_has_the_context_that_the_agent_had(api, replica):
    flow, contexts = replica.flow("f"), {}
    memory = Memory(flow)
    for message in read_transcripts(REAL_RUNS / "openai_messages_tau_airline.json")[0].messages:
        memory.add(message)
        contexts[flow.get().id] = memory.context().text
    assert {state: api.get("context", flow="f", state=state)["text"] for state in contexts} == contexts


def test_looking_writes_nothing(api, replica):
    flow = replica.flow("f")
    Memory(flow).add({"role": "user", "content": "Hello"})
    node, before = flow.get().id, replica.status()
    asked = {"node": node, "before": "root", "path": "memory", "conflict": "k", "candidate": 0, "state": node}
    for route, methods in api.get("openapi.json")["paths"].items():
        for name, branch in (("f", "main"), ("f", "new"), ("new", "main")) if "get" in methods else ():
            reply = api.ask(route.removeprefix("/api/").format(node=node), flow=name, branch=branch, **asked)
            assert reply.status in (200, 400, 404), (route, reply.body)
    assert (replica.status(), replica.flows(), flow.branches()) == (before, ["f"], ["main"])


def test_a_mistake_is_named(api, replica):
    replica.flow("f").update({"k": 1})
    for route, parameters, status, error in [
        ("graph", {"flow": "nope"}, 404, "UnknownFlow"),
        ("graph", {"flow": "a\0b"}, 400, "InvalidValue"),
        ("graph", {"flow": "f", "limit": 10**6}, 400, "InvalidRequest"),
        ("graph", {"flow": "f", "start": 10**30}, 400, "InvalidRequest"),
        ("graph", {}, 400, "InvalidRequest"),
        ("nodes/abcdef", {"flow": "f"}, 404, "UnknownState"),
        ("state", {"flow": "f", "state": "<b>"}, 404, "UnknownState"),
        ("state", {"flow": "f", "path": "k.below"}, 404, "UnknownPath"),
        ("state", {"flow": "f", "path": "[[1]]"}, 400, "InvalidValue"),
        ("state", {"flow": "f", "path": "[" * 2000}, 400, "InvalidValue"),
        ("state", {"flow": "f", "path": json.dumps([{"$set": 1}])}, 400, "InvalidValue"),
        ("nothing", {}, 404, "NotFound"),
    ]:
        reply = api.ask(route, **parameters)
        assert (reply.status, reply.json["error"]) == (status, error) and reply.json["message"]


def test_a_huge_tensor_is_loaded_only_when_it_is_opened(api, replica, monkeypatch):
    monkeypatch.setattr("flowstate.inspector.previews._LOADED_UNASKED_BYTES", 1 << 20)
    node = replica.flow("f").update({"map": numpy.full((1200, 1000), 7, "u1")})
    listed = api.get("state", flow="f")["entries"] + api.get(f"nodes/{node}/records", flow="f")["items"]
    assert [(one["value"]["text"], one["value"]["tensor"]) for one in listed] == [("uint8[1200, 1000]", None)] * 2
    assert api.get("state", flow="f", path="map")["tensor"]["statistics"]["max"] == "7"


def test_an_exact_value_has_a_limit_on_its_tensors(api, replica, monkeypatch):
    monkeypatch.setattr("flowstate.inspector.previews.MAX_EXACT_ELEMENTS", 5)
    replica.flow("f").update({"a": numpy.arange(3), "b": {"c": [(numpy.arange(3),)]}})
    assert api.get("state/exact", flow="f", path="b")["c"][0]["$tuple"][0]["$array"]["data"] == [0, 1, 2]
    assert api.ask("state/exact", flow="f").json["error"] == "LimitExceeded"


def test_invisible_characters_are_shown_and_their_paths_still_lead_there(api, replica):
    hidden, family = "a\u200bb\U000e0041", "👩\u200d👧"
    replica.flow("f").update({hidden: hidden + family})
    (entry,) = api.get("state", flow="f")["entries"]
    assert entry["value"]["text"] == "a\\u200bb\\udb40\\udc41" + family
    assert api.get("state/exact", flow="f", path=entry["value"]["path"]) == hidden + family


@pytest.mark.parametrize(
    ("delta", "summary"),
    [
        ({"cart": {}, "n": 1}, "cart = {}, n = 1"),
        ({"a": {"b": {}}}, "a.b = {}"),
        ({"a": [set(), {}]}, "a = [set(), {}]"),
        ({"a": [[[[]]]]}, "a = [[[[]]]]"),
    ],
)
def test_a_summary_shows_what_is_empty_as_empty(api, replica, delta, summary):
    node = replica.flow("f").update(delta)
    assert api.get(f"nodes/{node}", flow="f")["node"]["summary"] == summary
