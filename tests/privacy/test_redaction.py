"""The policy, through every kind of delta."""

import copy
import json
import random
import re

import msgpack
import numpy as np
import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from traces import traces

from flowstate.edge import DELETE, Add, Append, Atomic, Discard, Increment, InvalidValue, LimitExceeded, Replica, Text
from flowstate.edge.redaction.policy import Redaction
from flowstate.memory import Memory

ADA, BOB = "ada@example.org", "bob@example.org"
KEY = b"k" * 16


def test_every_kind_of_delta_is_redacted_and_the_callers_is_not_changed():
    def delta(mail):
        return {
            "plain": f"to {mail}.",
            "nested": {"list": [(mail, 1)], "log": Append({"to": mail}, Atomic([mail]))},
            ("a", "text"): Text(f"Dear {mail}"),
            "whole": Atomic({"to": mail}),
            "others": [4111111111111111, 1.5, None],
            "count": Increment(2),
            "gone": DELETE,
        }

    given = delta(ADA)
    assert Redaction().delta(given) == delta("[email]")
    assert given == delta(ADA)
    assert Redaction().meta({"by": [ADA]}) == {"by": ["[email]"]}
    assert Redaction().value(np.array([["x", ADA]])).tolist() == [["x", "[email]"]]


def test_keys_and_elements_that_differed_still_differ():
    policy = Redaction(key=KEY)
    delta = policy.delta({("users", ADA): 1, "users": {BOB: 2}, "in": Add(ADA, BOB), "out": Discard(ADA), "s": {BOB}})
    ada, bob = delta["in"].items
    assert ada != bob
    assert re.fullmatch(r"\[email:[a-z]{12}\]", ada)
    assert delta == {("users", ada): 1, "users": {bob: 2}, "in": Add(ada, bob), "out": Discard(ada), "s": {bob}}
    assert len(policy.value({ADA.encode(), BOB.encode()}) - {ADA.encode(), BOB.encode()}) == 2


def test_tags_agree_between_policies_only_under_one_key():
    assert Redaction(key=KEY).value([ADA]) == list(Redaction(key=KEY).value({ADA}))
    assert Redaction(key=KEY).value(ADA) != Redaction(key=KEY * 2).value(ADA)
    assert Redaction().value({ADA}) != Redaction().value({ADA})


@pytest.mark.parametrize(
    ("pattern", "delta", "expected"),
    [
        ("user.ssn", {"user": {"ssn": 1, "age": 2}, "ssn": 3}, {"user": {"ssn": "[redacted]", "age": 2}, "ssn": 3}),
        ("user.ssn", {"user": Atomic({"SSN": [1]})}, {"user": Atomic({"SSN": "[redacted]"})}),
        ("user", {("user", "a", "b"): 1, ("user", "c"): DELETE}, {("user",): "[redacted]"}),
        ("user.**", {"user": {"a": {"b": 1}}}, {"user": {"a": "[redacted]"}}),
        ("*", {"a": Append(1), "b": Increment(), "c": Text("x")}, dict.fromkeys("abc", "[redacted]")),
        ("*", {"a": DELETE, "b": Discard(1), "c": None}, {"a": DELETE, "c": None}),
        ("*.dob", {"a": {"dob": 1, "b": {"dob": 2}}}, {"a": {"dob": "[redacted]", "b": {"dob": 2}}}),
        ("**.*_pin", {"a_pin": 1, "b": [{"c_pin": 2}]}, {"a_pin": "[redacted]", "b": [{"c_pin": "[redacted]"}]}),
        ("all.dob", {"all": Append({"dob": 1})}, {"all": Append({"dob": "[redacted]"})}),
        ("all.*.dob", {"all": [{"dob": 1}]}, {"all": [{"dob": "[redacted]"}]}),
        (("a.b", 12), {("a.b", 12): 1, ("a.b", 13): 2}, {("a.b", 12): "[redacted]", ("a.b", 13): 2}),
        ("**.dob", {"out": '{"dob" : {"y": ["]"]}, "n": 1.10}'}, {"out": '{"dob" : "[redacted]", "n": 1.10}'}),
    ],
)
def test_paths(pattern, delta, expected):
    assert Redaction([pattern]).delta(delta) == expected


def test_a_number_is_redacted_under_a_key_that_says_what_it_is():
    card = 4111111111111111
    given = {"phone": 4155550123, "cardNumber": card, "cards": [card], "order": card, "card": 12345678, "tel": 112}
    assert Redaction().value(given) == {**given, "phone": "[phone]", "cardNumber": "[card]", "cards": ["[card]"]}


def test_paths_reach_metadata():
    assert Redaction(["meta.user"]).meta({"user": 1, "step": 2}) == {"user": "[redacted]", "step": 2}
    assert Redaction(["meta"]).meta({"user": 1}) == {}


def random_value(rng, depth=0):
    if depth > 3 or rng.random() < 0.3:
        return rng.choice([ADA, f'"\n{BOB}\\', "é]", "", "{", 1.5, None, True, "+44 20 7946 0958", json.dumps([ADA])])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else dict(zip(rng.sample(["a", "pin", BOB, "}"], 3), items, strict=False))


def test_json_text_is_redacted_as_its_value_would_be_and_only_once():
    rng, policy = random.Random(1), Redaction(["**.pin", "a.*.a"], key=KEY)
    for _ in range(300):
        value = [random_value(rng)]
        style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 1])}
        redacted = policy.value(value)
        assert json.loads(policy.value(json.dumps(value, **style))) == redacted
        assert json.loads(policy.value(json.dumps(value, **style).encode())) == redacted
        assert "example" not in repr(redacted)
        assert policy.value(copy.deepcopy(redacted)) == redacted


def test_json_stays_json_when_a_number_or_an_escape_is_found():
    assert Redaction().value('[4111111111111111, "ada\\u0040example.org"]') == '["[card]", "[email]"]'


def test_bytes_change_only_if_they_are_text_and_keep_their_length():
    assert Redaction().value("\n\x20to zoë@example.org".encode()) == b"\n\x20to " + b"*" * 16
    for binary in (msgpack.packb([ADA]), b"\x01" + ADA.encode()):
        assert Redaction().value(binary) == binary


def test_packed_messages_still_load():
    def message(mail):
        return AIMessage(f"to {mail}", id="1", tool_calls=[{"name": "send", "args": {"to": mail}, "id": "2"}])

    serde = JsonPlusSerializer()
    form, data = serde.dumps_typed({"messages": [message(ADA)], "seen": {ADA}})
    loaded = serde.loads_typed((form, Redaction().packed(data)))
    assert loaded["messages"] == [message("[email]")]
    assert ADA not in loaded["seen"]
    with pytest.raises(InvalidValue, match="msgpack"):
        Redaction().packed(b"\xc1")


def test_detectors_can_be_chosen_and_added():
    custom = {"passport": r"P\d{8}", "word": lambda text: [m.span() for m in re.finditer("port", text)]}
    policy = Redaction(detectors=["card"], custom=custom)
    once = policy.value(f"P12345678 {ADA} port")
    assert once == policy.value(once) == f"[passport] {ADA} [word]"


@pytest.mark.parametrize(
    "options",
    [
        {"paths": "user.ssn"},
        {"paths": ["a..b"]},
        {"paths": [["a"]]},
        {"detectors": "email"},
        {"detectors": ["mail"]},
        {"custom": {"id": "("}},
        {"custom": {"id": b"x"}},
        {"custom": {"email": "x"}},
        {"custom": ["x"]},
        {"key": b"short"},
    ],
)
def test_a_wrong_policy_is_refused(options):
    with pytest.raises(InvalidValue):
        Redaction(**options)


def test_a_wrong_detector_or_an_endless_value_is_refused():
    with pytest.raises(InvalidValue, match="'wild'"):
        Redaction(custom={"wild": lambda text: [(2, 99)]}).value("short")
    endless = []
    endless += endless, endless
    with pytest.raises(LimitExceeded):
        Redaction().delta({"a": endless})


def test_deep_json_from_a_tool_is_redacted_and_not_refused():
    for depth in 300, 5000:
        assert Redaction().value("[" * depth + f'"{ADA}"' + "]" * depth) == "[" * depth + '"[email]"' + "]" * depth
    quoted = ADA
    for _ in range(400):
        quoted = '"' + quoted.replace("\\", "\\u005c").replace('"', "\\u0022") + '"'
    assert "example" not in Redaction().value(quoted)


def test_a_replica_with_a_policy_stores_none_of_it(tmp_path):
    mail = "ada.lovelace.byron@analytical-engine.example"
    with Replica(tmp_path, redact=Redaction(["**.pin"])) as replica:
        flow = replica.flow("trip")
        first = flow.update({"to": mail, "note": Text(mail), "users": Append({mail: {mail}})}, meta={"by": mail})
        flow.update({"note": Text(f"{flow.get()['note']}, {mail}"), "large": "word " * 9000 + mail})
        assert flow.get()["note"] == "[email], [email]"
        flow.rewind(first, meta={"by": mail})
        memory = Memory(flow)
        memory.begin(f"write to {mail}")
        look_up = memory.tool(lambda address: {"to": address, "pin": "9f3a-77c1-secret", "booking": "ZFA04Y"})
        assert look_up(mail)["to"] == mail
        memory.compress()
        assert memory.calls()[0].output == {"to": "[email]", "pin": "[redacted]", "booking": "ZFA04Y"}
        assert memory.recall("ZFA04Y")
        assert traces(tmp_path, "ZFA04Y")
        assert traces(tmp_path, mail) == traces(tmp_path, "9f3a-77c1-secret") == []


def test_a_path_names_a_flat_key_with_dots_too():
    policy = Redaction(["span.user.dob", "**.secret"])
    given = {"span": {"user.dob": 1, "user.dob.year": 2, "user.age": 3}, "a.b.secret": 4, "user.dob": 5}
    assert policy.delta(given) == {
        "span": {"user.dob": "[redacted]", "user.dob.year": "[redacted]", "user.age": 3},
        "a.b.secret": "[redacted]",
        "user.dob": 5,
    }


def test_numpy_records_and_bytes_are_redacted_and_their_other_fields_kept():
    policy, columns = Redaction(["rows.dob"]), [("to", "U20"), ("dob", "i4"), ("at", "f4", (2,)), ("raw", "S20")]
    rows = np.array([(ADA, 1990, (1.5, 2), BOB.encode())], columns)
    for redacted in policy.value(rows, ("rows",))[0], policy.value(rows[0], ("rows",)):
        assert [redacted[name].tolist() for name in rows.dtype.names] == ["[email]", 0, [1.5, 2], b"*" * 15]
    assert rows["to"][0] == ADA and policy.value(np.bytes_(ADA.encode())) == b"*" * 15
    clean = np.zeros(3, columns)
    assert policy.value(clean) is clean


def test_the_coloured_output_of_a_command_is_redacted():
    output = "\x1b[1;32m4111111111111111\x1b[0m \x1b[4mada@example.org\x1b[0m"
    assert Redaction().value(output) == "\x1b[1;32m[card]\x1b[0m \x1b[4m[email]\x1b[0m"
    assert Redaction().value(output.encode()) == f"\x1b[1;32m{'*' * 16}\x1b[0m \x1b[4m{'*' * 15}\x1b[0m".encode()


def test_msgpack_with_a_map_for_a_key_is_refused():
    with pytest.raises(InvalidValue, match="only msgpack"):
        Redaction().packed(b"\x81\x80\x01")
