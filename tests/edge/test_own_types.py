"""Users' classes, and the standard types that came with node version 2."""

import asyncio
import json
import threading
from array import array
from collections import Counter, namedtuple
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import datetime, timedelta, timezone
from enum import Enum, Flag, IntEnum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pydantic
import pytest
from raw_nodes import copy_nodes, write_raw

from flowstate import audit
from flowstate.cli.display.states import format_value
from flowstate.edge import (
    Add,
    Advance,
    Append,
    AsyncReplica,
    Discard,
    Insert,
    InvalidValue,
    LimitExceeded,
    Redacted,
    Redaction,
    Replica,
    TypedValue,
    UsageError,
)
from flowstate.inspector.previews import Previewer
from flowstate.proto import values
from flowstate.proto.records import Body, Kind, Operation, node_version
from flowstate.simulations import Simulation
from flowstate.sync.document.json_form import from_json, to_json

Mode = Enum("Mode", "IDLE BUSY")
Level = IntEnum("Level", "LOW HIGH")
Doors = Flag("Doors", "FRONT BACK")
Pair = namedtuple("Pair", "a b")


class Pose(NamedTuple):
    x: float
    y: float = 0.0


@dataclass(frozen=True, slots=True)
class Goal:
    pose: Pose
    mode: Mode = Mode.IDLE
    note: Any = ""


@dataclass
class Turn:
    angle: float
    steps: list["Turn"] = field(default_factory=list)
    count: int = field(init=False, default=0)

    def __post_init__(self):
        self.angle *= 2


class Order(pydantic.BaseModel):
    order_id: int = pydantic.Field(alias="id", gt=0)
    goals: dict[Mode, Goal | Turn] = {}
    file: Path | None = None
    token: pydantic.SecretStr | None = None

    @pydantic.field_validator("order_id")
    @classmethod
    def shifted(cls, value):
        return value + 100


TYPES = [Order, Level, Doors, Pair]
GOAL = Goal(Pose(1, 2.5), Mode.BUSY, {"deep": [Level.HIGH]})
STANDARD = [
    *(timedelta(days=-3, microseconds=1), frozenset({1, (2, frozenset("a"))}), bytearray(b"\0ab"), memoryview(b"")),
    *(array("d", [0.5]), array("l", [-1]), memoryview(bytes(range(12))).cast("H", [2, 3]), memoryview(b"abcd")[::2]),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Rome")),
    datetime(2026, 7, 1, tzinfo=timezone(timedelta(hours=2), "CEST")),
]
OWN = [
    *(GOAL, Level.LOW, Doors.FRONT | Doors.BACK, Pair(1, [Pair(2, 3)]), Turn(1.5, [Turn(2)]), {Mode.IDLE: {Pose(1)}}),
    Order(id=1, goals={Mode.IDLE: GOAL, Mode.BUSY: Turn(1)}, file=Path("a/b")),
]


def flow_with(types=TYPES, **options):
    return Replica(":memory:", types=types, **options).flow("f")


@pytest.mark.parametrize("value", STANDARD + OWN, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_itself_by_every_way(value):
    flow, stranger = flow_with(), flow_with(())
    node = flow.update({"v": value, "log": Append(value), "tree": {"leaf": value}}, meta={"m": value})
    with flow.queue() as queue:
        queue.put({"queued": value})
    copy_nodes(flow, stranger)
    marked = stranger.get()["v"]
    stranger.update({"again": from_json(json.loads(json.dumps(to_json(marked))))})
    assert format_value(marked) and Previewer().page(marked).text and to_json(value) == to_json(marked)
    copy_nodes(stranger, flow)
    state, written = flow.get(), flow.node(node)
    found = [state["v"], state.view("log")[0], state["tree"]["leaf"], state["queued"], state["again"]]
    for back in *found, written.meta["m"], written.operations[0][2], flow.diff("root")[("v",)].after:
        assert type(back) is type(value) and back == value
        assert type(value) is memoryview or repr(back) == repr(value)


def test_an_instance_is_never_torn_and_a_side_can_be_chosen():
    one, other = flow_with(), flow_with()
    one.update({"p": Pose(5, 0), "modes": Add(Mode.IDLE, Mode.BUSY)})
    other.update({"p": Pose(0, 7)})
    copy_nodes(other, one)
    assert {side.value for side in one.get().conflicts[("p",)]} == {Pose(5, 0), Pose(0, 7)}
    one.resolve("p", max)
    one.update({"modes": Discard(Mode.IDLE)})
    assert type(one.get()["p"]) is Pose and one.get().to_dict() == {"p": Pose(5, 0), "modes": {Mode.BUSY}}


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ([("x", float), ("y", float), ("z", float, 9.0)], True),
        ([("x", float), ("y", float), ("z", float)], False),
        ([("x", float)], False),
        ([("x", str), ("y", float)], False),
    ],
)
def test_a_class_that_no_longer_fits_gives_the_marked_data(fields, fits):
    later = make_dataclass("Pose", fields)
    writer, reader = flow_with(), flow_with([later])
    writer.update({"p": Pose(1.0, 2.0)})
    copy_nodes(writer, reader)
    assert reader.get()["p"] == (later(1.0, 2.0) if fits else TypedValue("Pose", {"x": 1.0, "y": 2.0}))


def test_what_would_not_come_back_is_refused_with_the_cause():
    flow, loop = flow_with(), Turn(1)
    loop.steps.append(loop)
    for value, cause in [
        (make_dataclass("Other", ["n"])(1), r"types=\[Other\]"),
        (Pose("far"), "x: Input should be a valid number"),
        (Order(id=1, token="hunter2"), "reading changes token"),
        (array("u", "a"), "format"),
        ({memoryview(b"a")}, "memoryview cannot"),
        ({(memoryview(b"a"),): 1}, "memoryview cannot"),
        (Add(bytearray(1)), "cannot be an element"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            flow.update({"v": value})
    with pytest.raises(LimitExceeded):
        flow.update({"v": loop})
    assert flow.history() == []
    for types, cause in (Goal, "list of"), ([int], "no dataclass"), ([Goal, Enum("Pose", "A")], "rename one"):
        with pytest.raises(UsageError, match=cause):
            Replica(":memory:", types=types)


SECRET = "ada@example.com"


@pytest.mark.parametrize(
    "value",
    [
        *(Goal(Pose(1), note=[Pair(1, SECRET)]), frozenset({SECRET}), bytearray(SECRET.encode())),
        *(memoryview(SECRET.encode()), array("B", SECRET.encode())),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_secret_inside_is_redacted_and_erased(value):
    redacting, plain = flow_with(redact=Redaction(key=bytes(16))), flow_with()
    node = redacting.update({"v": value})
    assert type(redacting.get()["v"]) is type(value)
    assert SECRET.encode() not in b"".join(record.value for record in redacting.node(node).internal.records)
    plain.update({"v": value, "other": GOAL})
    plain.erase(SECRET)
    assert plain.get().to_dict() == {"other": GOAL}


def test_a_path_reaches_a_field():
    redacting, plain = flow_with(redact=Redaction(["goal.note"])), flow_with()
    redacting.update({"goal": GOAL}), plain.update({"goal": GOAL})
    assert redacting.get()["goal"] == Goal(GOAL.pose, GOAL.mode, "[redacted]")
    plain.erase(path=("goal", "note"))
    assert "goal" not in plain.get()


def test_a_field_may_hold_an_array_and_the_queue_copies_it():
    scan = make_dataclass("Scan", [("ranges", np.ndarray), ("raw", bytearray)])

    async def main():
        async with AsyncReplica(":memory:", types=[scan]) as replica:
            flow, value = await replica.flow("f"), scan(np.ones(9000), bytearray(1))
            with await flow.queue() as queue:
                queue.put({"scan": value})
                value.ranges[0] = value.raw[0] = 7
            return (await flow.get())["scan"]

    back = asyncio.run(main())
    assert back.ranges.sum() == 9000 and back.raw == b"\0"


@pytest.mark.parametrize("name", ["Mars/Olympus", "Asia/Tokyo", "Europe"])
def test_the_stored_offset_wins_over_this_machines_zones(name):
    data = msgpack.packb(msgpack.ExtType(15, msgpack.packb([10**16, 3600 * 10**6, 0, name, True])))
    time = values.decode_checked(data)
    assert (time.utcoffset(), time.tzinfo.key, values.encode(time)) == (timedelta(hours=1), name, data)


def test_nonsense_is_skipped_and_so_are_new_types_in_a_node_of_version_1():
    flow = flow_with()
    inner = [(16, [1, 2]), (16, ["a"]), (11, [0.5, 0, 0]), (14, ["d", [2], b"1"]), (13, ["O", [0], b""])]
    inner += [(15, [0, 0, 0, "../x", True]), (10, [[1]])]
    bad = [msgpack.packb(msgpack.ExtType(code, msgpack.packb(one))) for code, one in inner]
    write_raw(flow, [Operation(Kind.SET, (n,), data) for n, data in enumerate(bad)])
    assert flow.get().to_dict() == {} and len(flow.history()[0].skipped) == len(bad)
    for padding in "", "x" * 200:
        new = [Operation(kind, ("v",), values.encode((padding, timedelta(1)))) for kind in (Kind.SET, Kind.ADD)]
        assert node_version(new) == 2 and Body.build(bytes(16), new)._replace(version=1).operations()[0] == []
    assert node_version([Operation(Kind.SET, ("v",), values.encode([b"\xd4\x0a"]))]) == 1
    large = flow.update({"v": ["x" * 40_000, timedelta(1)]})
    assert flow.internal.flow.header(flow.internal.position_of(large)).version == 2


def test_a_delta_that_skips_redaction_takes_no_instance():
    flow = flow_with(redact=Redaction())
    with pytest.raises(InvalidValue, match="Redacted"):
        flow.update(Redacted({"v": [Pair(1, SECRET)]}))
    flow.update(Redacted({"v": SECRET}))
    assert flow.get()["v"] == SECRET


def test_a_class_that_changes_its_lists_does_so_once():
    kind = make_dataclass("Route", ["stops"], namespace={"__post_init__": lambda self: self.stops.append("dock")})
    flow, route = flow_with([kind]), kind(["a"])
    flow.update({"v": route})
    assert route.stops == flow.get()["v"].stops == ["a", "dock"]


def test_an_instance_goes_under_a_lease_into_a_route_a_base_and_a_proof(tmp_path):
    with Simulation(["a", "b"]) as sim:
        flow = sim.reopen("a", types=TYPES).flow("f")
        flow.update({"route": [GOAL]})
        with flow.claim("route") as lease:
            lease.update({"route": Insert(0, Pose(3))})
        for n in range(200):
            flow.update({"n": n})
        sim.run(60)
        late = sim.reopen("b", types=TYPES).flow("f", keep_s=0)
        sim.settle()
        assert sim["b"].status().nodes < 200 and late.get()["route"] == [Pose(3), GOAL]
        audit.export_state(flow, tmp_path / "proof", flow.get().id)
        with audit.check(tmp_path / "proof", sim.cloud.fleet) as bundle:
            assert bundle.proof().values["route"][0] == TypedValue("Pose", {"x": 3, "y": 0.0})
        sim.check()


class Loose(pydantic.BaseModel):
    anything: Any = None


@pytest.mark.parametrize("held", [Level.HIGH, [Level.HIGH], {"a": Counter(b=1)}, {Level.LOW: 1}, Pair(1, 2)])
def test_a_model_does_not_turn_an_unlisted_class_into_plain_data(held):
    flow = Replica(":memory:", types=[Loose]).flow("f")
    with pytest.raises(InvalidValue, match="list it in types"):
        flow.update({"v": Loose(anything=held)})


def test_a_class_that_would_import_what_the_data_names_is_refused():
    fields = [("plugins", list[pydantic.ImportString])]
    model = pydantic.create_model("Plugin", plugin=(Annotated[Any, pydantic.ImportString()], None))
    plain, checked = make_dataclass("Plain", fields), pydantic.dataclasses.dataclass(make_dataclass("Checked", fields))
    for kind in model, plain, checked, make_dataclass("Holder", [("plugin", model)]):
        with pytest.raises(UsageError, match="would import"):
            Replica(":memory:", types=[kind])


@dataclass
class Tour:
    stops: dict[str, list[int]]
    speed: InitVar[int] = 1

    def __post_init__(self, speed):
        self.stops["all"].append(0)
        self.pace, self.lock = 60 // speed, threading.Lock()

    @cached_property
    def length(self):
        return len(self.stops["all"])


def test_a_class_changes_neither_what_was_given_nor_what_is_read():
    flow, tour = Replica(":memory:", types=[Tour]).flow("f"), Tour({"all": [1]})
    assert tour.length == 2
    flow.update({"v": tour})
    assert flow.get()["v"].stops == tour.stops == {"all": [1, 0]}


def test_data_outside_the_fields_is_not_silently_lost():
    flow, noted = Replica(":memory:", types=[Tour]).flow("f"), Tour({"all": []})
    noted.note = "fragile"
    for tour, name in (noted, "note"), (Tour({"all": []}, speed=2), "pace"):
        with pytest.raises(InvalidValue, match=f"{name} is not stored: make it a field"):
            flow.update({"v": tour})


def test_a_model_may_hold_instances_that_have_no_equality():
    point = make_dataclass("Point", [("x", int)], eq=False)
    flow = Replica(":memory:", types=[Loose, point]).flow("f")
    flow.update({"v": Loose(anything=[point(1)])})
    assert flow.get()["v"].anything[0].x == 1


def test_an_enum_gives_the_stages_of_progress():
    with Simulation(["a", "b"], live=False) as sim:
        a, b = (sim[name].flow("f") for name in "ab")
        low, high = TypedValue("Level", "LOW"), TypedValue("Level", "HIGH")
        a.update({"t": Advance(high, (low, high))}), b.update({"t": Advance(low, (low, high))})
        sim["a"].sync(), sim["b"].sync()
        assert b.get()["t"] == high and not b.get().conflicts
        sim.check()
    flow = Replica(":memory:", types=[Level], redact=Redaction()).flow("f")
    flow.update({"t": Level.LOW})
    flow.update({"t": Advance(Level.HIGH, order=Level)})
    flow.update({"t": Advance(Level.LOW, order=(Level.LOW, Level.HIGH))})
    assert flow.get()["t"] is Level.HIGH
    with pytest.raises(InvalidValue, match="types="):
        flow.update({"u": Advance(Mode.IDLE, order=Mode)})
