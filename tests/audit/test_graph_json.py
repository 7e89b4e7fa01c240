import io
import json
import struct
from array import array
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import jsonschema
import numpy
import pytest
from bundles import exported
from commands import strict_json
from direct_network import DirectFleet
from raw_nodes import write_raw

from flowstate import audit
from flowstate.audit.signed_nodes import node_to_json
from flowstate.edge import (
    DELETE,
    Add,
    Advance,
    Allot,
    Append,
    Atomic,
    Discard,
    Give,
    Increment,
    Insert,
    Max,
    Min,
    Patch,
    Replica,
    Spend,
    Text,
    TypedValue,
)
from flowstate.proto import values
from flowstate.proto.nodes import NodeKind
from flowstate.proto.records import Kind, Operation

VALUES = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**64, -(10**5000), 1.0, -0.0, 1e-320, float("inf"), float("nan")),
    struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0],
    *(
        "",
        "é\0\x7f😀",
        "\ud83d",
        "\ud83d\ude00",
        b"\xff",
        [],
        (),
        (1, [2]),
        {},
        {"b": 1, "a": 2},
        [set(), {1, "a", (2,)}],
    ),
    *({1: 2, None: 3, (1, 2): 4, 1.5: 5}, {"$set": 1}, {"$set": 1, "$int": 2}, {"\ud83d\ude00": 1}),
    *(datetime.min, datetime(2030, 10, 27, 2, 30, fold=1), datetime(2030, 1, 2, 3, 4, 5, 6, UTC), date.max),
    datetime(2030, 1, 2, tzinfo=timezone(-timedelta(hours=3, seconds=1, microseconds=1))),
    *(
        timedelta(-1, 2, 3),
        frozenset({1}),
        bytearray(b"a"),
        memoryview(b"a"),
        array("d", [1]),
        TypedValue("P", {"x": (1,)}),
    ),
    datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=1), "CET")),
    *(Decimal("1.50"), Decimal("-0E+3"), Decimal("sNaN12"), UUID(int=1)),
    *(numpy.float32(0.1), numpy.bool_(True), numpy.str_("é"), numpy.datetime64("2030-01-02"), numpy.zeros((0, 3))),
    numpy.array([[2**64 - 1]], ">u8"),
    numpy.array([1j, numpy.nan]),
    numpy.frombuffer(bytes.fromhex("0100807f"), "<f4"),  # a signalling NaN
    numpy.frombuffer(b"\x02", "?"),
    numpy.ones(2, [("a", "<i2", (2,)), ("b", [("c", "S3")])]),
    numpy.ones(9000, "<f2"),
]
VALIDATOR = jsonschema.Draft202012Validator(audit.graph_schema(), format_checker=jsonschema.FormatChecker())


def graph_of(flow, *state):
    graph = strict_json(exported(audit.export_json, flow, *state))
    VALIDATOR.validate(graph)
    return graph


@pytest.fixture
def flow():
    with Replica(":memory:") as replica:
        yield replica.flow("trip")


def test_every_type_of_value_comes_back_bit_for_bit(flow):
    flow.update({"all": Append(*VALUES), ("keys", 7, b"k", None, UUID(int=2), (1, date.min)): Atomic(1)})
    [node] = graph_of(flow)["nodes"]
    found = [audit.from_json(record["value"]) for record in node["records"] if record["kind"] == "append"]
    assert list(map(values.encode, found)) == list(map(values.encode, VALUES))
    assert audit.from_json(node["records"][-1]["path"]) == ["keys", 7, b"k", None, UUID(int=2), (1, date.min)]


@pytest.fixture
def member(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet.device("robot", may_erase=True).flow("f")


def test_every_kind_of_node_and_record_is_exported_parents_first(member):
    flow = member
    first = flow.update(
        {"d": {"a": 1, "b": 2}, "n": Increment(1), "s": Add(1), "t": Text("a b"), "r": Insert(0, 1)}, meta={"m": 1}
    )
    flow.update({"d": {"a": 1, "b": 3}, "n": DELETE, "s": Discard(1), "t": Text("a c b"), "l": Append("jane@x.org")})
    flow.update({"jane@x.org": 1}), flow.erase("jane@x.org")
    write_raw(flow, [Operation(Kind.INCREMENT, ("n",), b"\xc0")])
    flow.branch("b").rewind(first), flow.merge("b")
    flow.update({"stock": Allot({"robot": 3}), "hi": Max(1), "lo": Min(1), "grid": numpy.zeros(3)})
    flow.update({"stock": Spend(1), "stage": Advance("a", order=("a", "b")), "grid": Patch(1, 5)})
    flow.claim("task").update({"stock": Give(1, "other")})
    for n in range(17):
        flow.update(first, {"fork": n})
    flow.update(flow.get().id, {"fork": 0})
    graph, seen = graph_of(flow), set()
    for node in graph["nodes"]:
        assert seen >= set(node["parents"])
        known = flow.node(node["id"])
        assert (node["kind"], node["author"], node["parents"]) == (known.kind, known.author, list(known.parents))
        assert datetime.fromisoformat(node["time"]) == known.time
        seen.add(node["id"])
    assert seen == {node.id for node in flow.history()}
    assert graph["heads"] == {"b": list(flow.branch("b").get().heads), "main": list(flow.get().heads)}
    records = [record for node in graph["nodes"] for record in node["records"]]
    assert {node["kind"] for node in graph["nodes"]} == {kind.name.lower() for kind in NodeKind}
    assert {record["kind"] for record in records} == {kind.name.lower() for kind in Kind} | {"erased", "invalid"}
    assert {"kind": "append", "path": ["l"], "missing": "erased"} in records and "jane" not in json.dumps(graph)
    assert [node["id"] for node in graph_of(flow, first)["nodes"]] == [first]
    with audit.check(io.BytesIO(exported(audit.export_state, flow)), flow.internal.host.fleet.hex()) as bundle:
        VALIDATOR.validate(graph | {"nodes": [node_to_json(node) for node in bundle.proof().nodes()]})


@pytest.mark.parametrize(
    "change",
    [{"id": "abc"}, {"kind": "commit"}, {"extra": 1}, {"records": [{"kind": "set"}]}]
    + [
        {"records": [{"kind": "set", "path": ["x"], "value": value}]}
        for value in ({"$sett": []}, [{"a": {"$int": 5}}], {"$array": {"dtype": "<i2", "shape": []}})
    ],
)
def test_the_schema_refuses_what_an_export_never_holds(flow, change):
    VALIDATOR.check_schema(audit.graph_schema())
    flow.update({"x": 1})
    graph = graph_of(flow)
    graph["nodes"][0] |= change
    assert not VALIDATOR.is_valid(graph)
