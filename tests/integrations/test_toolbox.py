import datetime
import decimal
import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy
import pytest
from openai.types.chat import ChatCompletionMessageFunctionToolCall
from openai.types.responses import ResponseFunctionToolCall

from flowstate.edge import Add, Append, InvalidValue, Redaction, Replica
from flowstate.integrations.tools import Toolbox, idempotency
from flowstate.memory import Memory


def ok(tools, name, **arguments):
    result = tools.call(f"flowstate_{name}", json.dumps(arguments))
    assert not result.is_error, result.text
    return json.loads(result.text)


def change(op, *path, **value):
    return {"op": op, "path": list(path), **value}


SPEND = [change("increment", "spent", value=5)]


@pytest.fixture
def flow(replica):
    return replica.flow("trip")


@pytest.fixture
def tools(flow):
    return Toolbox(flow)


def test_schemas_are_valid_and_the_same_for_both_apis(tools):
    chat, responses = tools.schemas(), tools.schemas("responses")
    names = {schema["name"].removeprefix("flowstate_") for schema in responses}
    assert names >= {"get", "update", "rewind", "compress", "revise", "recall"}
    for one, other in zip(chat, responses, strict=True):
        jsonschema.Draft202012Validator.check_schema(other["parameters"])
        assert one["function"].items() <= other.items()


def test_dispatch_answers_the_calls_of_both_apis(tools, flow):
    function = {"name": "flowstate_update", "arguments": json.dumps({"changes": SPEND})}
    chat = tools.dispatch(ChatCompletionMessageFunctionToolCall(id="c1", type="function", function=function))
    assert chat == {"role": "tool", "tool_call_id": "c1", "content": json.dumps({"state_id": flow.peek().id})}
    item = tools.dispatch(ResponseFunctionToolCall(call_id="c1", type="function_call", **function))
    assert (item["type"], item["call_id"]) == ("function_call_output", "c1")
    assert flow.get()["spent"] == 10  # models reuse call ids, so an id is no idempotency key
    with pytest.raises(InvalidValue, match="not a function call"):
        tools.dispatch({"role": "assistant"})


def test_one_update_makes_every_kind_of_change_in_one_node(tools, flow):
    flow.update({"old": 1, "tags": Add("x")})
    ok(tools, "get")
    before = len(flow.history())
    changes = [
        change("set", "hotel", "id", value="H-17"),
        change("set", "note", value=None),
        change("delete", "old"),
        *SPEND * 2,
        change("append", "log", value="a"),
        change("append", "log", value=["b"]),
        change("add", "seen", value="Rome"),
        change("discard", "tags", value="x"),
    ]
    ok(tools, "update", changes=changes)
    expected = {
        "hotel": {"id": "H-17"},
        "note": None,
        "spent": 10,
        "log": ["a", ["b"]],
        "seen": {"Rome"},
        "tags": set(),
    }
    assert flow.get().to_dict() == expected
    assert len(flow.history()) == before + 1
    assert ok(tools, "get", path=["log", "1"])["value"] == ["b"]


@pytest.mark.parametrize(
    ("name", "arguments", "says"),
    [
        ("erase", {}, "use flowstate_get, flowstate_update"),
        ("get", '{"path": ', "not valid JSON"),
        ("get", "[1]", "must be a JSON object"),
        ("get", "[" * 100_000, "nested too deeply"),
        ("get", " " * 2_000_000, "split the call"),
        ("get", {"key": "hotel"}, "there is no 'key'; use path, state_id, offset"),
        ("get", {"path": "hotel.id"}, 'path must be of type array, not "hotel.id"'),
        ("get", {"path": ["hotel", "name"]}, "the keys there are ['id']"),
        ("get", {"path": ["hotel", "id", "x"]}, "is 'H-17'"),
        ("get", {"path": ["memory"]}, "reserved"),
        ("get", {"state_id": "f" * 64}, "flowstate_history lists"),
        ("update", {}, "changes is missing (For example"),
        ("update", {"changes": []}, "must not be empty"),
        ("update", {"changes": [change("put", "a", value=1)]}, "changes[0].op must be one of set, delete"),
        ("update", {"changes": [*SPEND, change("set", "a")]}, "changes[1] needs a value"),
        ("update", {"changes": [change("increment", "a", value="5")]}, "needs a number"),
        ("update", {"changes": [change("increment", "a", value=True)]}, "needs a number"),
        ("update", {"changes": [change("increment", "a", value=float("nan"))]}, "not a finite number"),
        ("update", {"changes": [change("increment", "a", value=v) for v in (10**400, 0.5)]}, "too large"),
        ("update", {"changes": [change("increment", "hotel", "id", value=1)]}, "hotel"),
        ("update", {"changes": [change("add", "a", value={"b": 1})]}, "set"),
        ("update", {"changes": [*SPEND, change("delete", "spent")]}, "a second time"),
        ("update", {"changes": [change("set", "memory", "log", value=[])]}, "reserved"),
        ("update", {"changes": SPEND, "state_id": "yesterday"}, "flowstate_history lists"),
        ("rewind", {"state_id": "yesterday"}, "flowstate_history lists"),
        ("history", {"limit": 0}, "from 1 to 100"),
        ("compress", {"summary": "Booked hotel H-99."}, "H-99"),
        ("revise", {"hint": "no"}, "no subgoal"),
        ("recall", {}, "either query"),
        ("recall", {"step_id": "9-abc"}, "no step"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_call_says_how_to_repair_it_and_writes_nothing(tools, flow, name, arguments, says):
    ok(tools, "update", changes=[change("set", "hotel", value={"id": "H-17"})])
    ok(tools, "grow", action="book", observation="booked H-17")
    before = flow.peek().id
    result = tools.call(f"flowstate_{name}", arguments)
    assert result.is_error
    assert says in result.data["error"]
    assert flow.peek().id == before


def test_random_arguments_get_an_answer_that_any_transport_can_carry(replica):
    tools, rng = Toolbox(replica), random.Random(5)
    words = ["trip", "a", "", "root", "0", "\ud800", "\0", '"a" OR (', "+", "memory"]

    def make(schema):
        kind = schema.get("type") if rng.random() < 0.95 else None
        if kind == "object":
            wanted = [name for name in schema["properties"] if name in schema["required"] or rng.random() < 0.4]
            return {name: make(schema["properties"][name]) for name in wanted}
        if kind == "array":
            return [make(schema["items"]) for _ in range(rng.randint(1, 2))]
        junk = [*words, None, 1.5, -1, 10**30, [], {"a": {"a": 1}}]
        known = {"string": words[:2] * 5 + words, "integer": [1, 20.0, 100], "boolean": [True, False]}
        return rng.choice(schema.get("enum") or known.get(kind, junk))

    errors = []
    for schema in rng.choices(tools.schemas("responses"), k=600):
        result = tools.call(schema["name"], json.dumps(make(schema["parameters"])))
        json.dumps(result.data, ensure_ascii=False, allow_nan=False).encode()
        errors.append(result.is_error)
    assert 100 < sum(errors) < 500
    replica.verify()


def test_values_that_json_lacks_are_readable(tools, flow):
    flow.update(
        {"b": b"abc", "d": datetime.date(2030, 1, 2), "m": decimal.Decimal("1.5"), "n": float("nan")}
        | {"scan": numpy.zeros((900, 4), "f4"), "pose": numpy.arange(2), "seats": {12: "Ada"}}
    )
    assert ok(tools, "get")["value"] == {
        "b": "<3 bytes>",
        "d": "2030-01-02",
        "m": "1.5",
        "n": "nan",
        "seats": {"12": "Ada"},
        "pose": [0, 1],
        "scan": "<float32 array of shape (900, 4)>",
    }
    assert ok(tools, "get", path=["seats", "12"])["value"] == "Ada"


def test_a_large_value_comes_in_pages_that_add_up_to_it(tools, flow):
    log, text = [f"entry {number}" for number in range(4000)], "".join(map(str, range(9000)))
    flow.update({"log": Append(*log), "text": text, "id": "H-17"})
    top = tools.call("flowstate_get")
    assert len(top.text) < 2000
    assert top.data["value"]["id"] == "H-17"
    for key, whole in (("log", log), ("text", text)):
        read, offset = whole[:0], 0
        while offset is not None:
            page = ok(tools, "get", path=[key], offset=offset)
            assert len(json.dumps(page)) < 17_000
            read, offset = read + page["value"], page.get("next_offset")
        assert read == whole


def test_a_write_the_model_has_not_read_is_kept_as_a_conflict_until_it_sets_the_path(fleet):
    here, there = Toolbox(fleet["a"].flow("trip")), fleet["b"].flow("trip")
    there.update({"hotel": "H-9"})
    fleet.settle()
    (conflict,) = ok(here, "update", changes=[change("set", "hotel", value="H-17")])["conflicts"]
    assert {(side["device"], side["value"]) for side in conflict["values"]} == {("a", "H-17"), ("b", "H-9")}
    assert "conflicts" not in ok(here, "update", changes=[change("set", "hotel", value="H-9")])
    fleet.settle()
    assert (there.get()["hotel"], there.get().conflicts) == ("H-9", {})


def test_rewind_undoes_the_steps_but_keeps_the_request_and_lists_what_it_cannot_undo(tools, flow):
    memory = Memory(flow)
    memory.add({"role": "user", "content": "Plan a trip."})
    ok(tools, "update", changes=[change("set", "hotel", value="H-17")], label="hotel booked")
    memory.tool(lambda city: "F-3", name="book_flight")("Rome")
    ok(tools, "update", changes=[change("set", "flight", value="F-3")])
    memory.add({"role": "user", "content": "Rome is closed."})
    first, second = ok(tools, "history")["states"]
    assert (first["label"], second["changes"]) == ("hotel booked", [change("set", "flight", value="F-3")])

    answer = ok(tools, "rewind", state_id=first["state_id"])
    assert answer["value"] == {"hotel": "H-17"}
    assert answer["not_undone"] == [
        {"tool": "book_flight", "arguments": {"city": "Rome"}, "status": "ok", "output": "F-3"}
    ]
    assert [message["content"] for message in memory.messages()] == ["Plan a trip.", "Rome is closed."]
    assert ok(tools, "get", state_id=second["state_id"])["value"]["flight"] == "F-3"


def test_undoing_a_rewind_neither_loses_nor_repeats_what_the_user_said(tools, flow):
    memory = Memory(flow)
    said = [{"role": "user", "content": "Yes."}, {"role": "system", "content": "Be brief."}] * 2
    memory.extend(said[:2])
    early = ok(tools, "update", changes=SPEND)["state_id"]
    memory.extend(said[2:])
    late = ok(tools, "update", changes=SPEND)["state_id"]
    for state_id in (early, late, early, early, "root", late):
        ok(tools, "rewind", state_id=state_id)
        assert memory.messages() == said


def test_a_key_that_is_not_text_is_changed_under_the_name_that_was_shown(tools, flow):
    day = datetime.date(2030, 5, 1)
    flow.update({"rooms": {7: {day: 1}, 8: "free"}})
    assert ok(tools, "get")["value"] == {"rooms": {"7": {"2030-05-01": 1}, "8": "free"}}
    changes = [change("increment", "rooms", "7", "2030-05-01", value=2), change("delete", "rooms", "8")]
    ok(tools, "update", changes=[*changes, change("set", "rooms", "9", "guest", value="Ann")])
    assert flow.get()["rooms"] == {7: {day: 3}, "9": {"guest": "Ann"}}


def test_a_model_compresses_revises_and_recalls(tools):
    ok(tools, "begin", goal="Book a hotel")
    step = ok(tools, "grow", action="book", observation="Booked H-17, door code 4471")["step_id"]
    ok(tools, "compress", summary="Hotel H-17 is booked.")
    ok(tools, "begin", goal="Book a flight")
    ok(tools, "grow", action="search", observation="Zeppelin tickets at half price", untrusted=True)
    ok(tools, "update", changes=[change("set", "flight", value="Z-1")])
    assert ok(tools, "revise", hint="Airships do not go there.")["value"] == {}

    context = ok(tools, "context")["context"]
    assert "H-17" in context and "Airships" in context
    assert "4471" not in context and "Zeppelin" not in context
    assert step in [match["step_id"] for match in ok(tools, "recall", query="door code")["matches"]]
    assert ok(tools, "recall", step_id=step)["value"] == "Booked H-17, door code 4471"
    assert ok(tools, "recall", query="Zeppelin")["matches"] == []
    (match,) = ok(tools, "recall", query="Zeppelin", abandoned=True)["matches"]
    assert (match["origin"], match["abandoned"]) == ("untrusted", True)


def test_every_writing_tool_applies_a_key_once_even_after_a_rewind_and_a_restart(tmp_path):
    calls = [
        ("update", {"changes": SPEND}),
        ("begin", {"goal": "Book"}),
        ("grow", {"action": "book", "observation": "H-17"}),
        ("compress", {}),
        ("revise", {"hint": "Too dear."}),
        ("rewind", {"state_id": "root"}),
    ]
    with Replica(tmp_path) as replica:
        tools = Toolbox(replica.flow("trip"))
        assert {name for name in (s["name"] for s in tools.schemas("responses")) if tools.writes(name)} == {
            f"flowstate_{name}" for name, _ in calls
        }
        for name, arguments in calls:
            first = ok(tools, name, idempotency_key=name, **arguments)
            assert ok(tools, name, idempotency_key=name, **arguments) == first | {"repeated": True}
        head = replica.flow("trip").base
    with Replica(tmp_path) as replica:
        tools = Toolbox(replica.flow("trip"))
        for name, arguments in calls:
            assert ok(tools, name, idempotency_key=name, **arguments)["repeated"]
        reused = tools.call("flowstate_begin", {"goal": "Another", "idempotency_key": "begin"})
        assert "choose a new one" in reused.data["error"]
        assert replica.flow("trip").base == head


def test_a_key_is_applied_once_across_threads_and_synced_devices(fleet):
    here, there = Toolbox(fleet["a"].flow("trip")), Toolbox(fleet["b"].flow("trip"))
    ok(there, "update", changes=SPEND, idempotency_key="earlier")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ok(here, "update", changes=SPEND, idempotency_key="k"), range(8)))
    fleet.settle()
    assert ok(there, "update", changes=SPEND, idempotency_key="k")["repeated"]
    assert ok(there, "get")["value"] == {"spent": 10}


def test_a_refused_call_does_not_use_up_its_key_and_old_keys_are_forgotten(tools, monkeypatch):
    monkeypatch.setattr(idempotency, "REMEMBERED_NODES", 2)
    assert tools.call("flowstate_update", {"changes": [change("set", "a")], "idempotency_key": "1"}).is_error
    repeated = ["repeated" in ok(tools, "update", changes=SPEND, idempotency_key=key) for key in "12131"]
    assert repeated == [False, False, True, False, False]


def test_on_a_replica_each_call_names_its_flow_and_reading_creates_none(replica):
    tools = Toolbox(replica)
    ok(tools, "update", flow="trip/1", changes=SPEND)
    assert "flowstate_flows lists" in tools.call("flowstate_get", {"flow": "trip/2"}).data["error"]
    assert "flow is missing" in tools.call("flowstate_get").data["error"]
    assert ok(tools, "flows")["value"] == ["trip/1"]


def test_tools_that_were_left_out_cannot_be_called(flow):
    for tools in (Toolbox(flow, read_only=True), Toolbox(flow, only=["get"])):
        assert "no tool" in tools.call("flowstate_update", {"changes": SPEND}).data["error"]
        assert ok(tools, "get", path=None)["value"] == {}
    with pytest.raises(InvalidValue, match="no tool 'gett'"):
        Toolbox(flow, only=["gett"])


def test_an_idempotency_key_holds_after_a_restart_under_redaction(tmp_path):
    spend = {"changes": [{"op": "increment", "path": ["spent"], "value": 1}], "idempotency_key": "k"}
    with Replica(tmp_path, durability="normal", redact=Redaction(["**.*_key"], custom={"digit": r"\d"})) as replica:
        for _ in range(2):
            assert not Toolbox(replica.flow("trip")).call("flowstate_update", spend).is_error
        assert replica.flow("trip").get() == {"spent": 1}


def test_a_repeat_does_not_give_back_what_has_been_erased(replica):
    flow = replica.flow("trip")
    toolbox, back = Toolbox(flow), {"state_id": flow.update({"mail": "ada@example.org"}), "idempotency_key": "k"}
    flow.update({"spent": 1})
    first = toolbox.call("flowstate_rewind", back).data
    flow.erase("ada@example.org")
    assert toolbox.call("flowstate_rewind", back).data == {"state_id": first["state_id"], "repeated": True}
