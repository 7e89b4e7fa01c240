"""A stored value comes back as it was, or an error names it."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from graphs import THREAD
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from pydantic import AfterValidator, BaseModel, Field, RootModel, SecretStr, create_model

from flowstate.edge import InvalidValue
from flowstate.integrations.langgraph import FlowStateSaver, TypeNotAllowed


class Level(IntEnum):
    HIGH = 2


class Point(NamedTuple):
    x: int
    rest: tuple


class Tags(list):
    pass


@dataclass
class Order:
    cents: int
    total: int = field(init=False)

    def __post_init__(self):
        self.cents *= 100
        self.total = self.cents + 1


@dataclass
class Discounted:
    cents: int
    off: InitVar[int] = 0

    def __post_init__(self, off):
        self.due = self.cents - off


class Guest(BaseModel):
    name: Annotated[str, AfterValidator(lambda name: f"Dr {name}")] = Field(alias="fullName")
    anything: Any = None
    said: list[BaseMessage] = []
    password: SecretStr | None = None


class Patch(BaseModel):
    name: Annotated[str, AfterValidator(lambda name: f"Dr {name}")]
    seat: str = Field("none", alias="seatNumber")
    meal: str | None = None
    client: Any = Field(None, exclude=True)


class Moment(datetime):
    pass


class Recent(deque):
    pass


class Seats(RootModel[set[int]]):
    pass


class Trip(BaseModel):
    guest: Guest
    turns: int = 0


def put(saver, value):
    checkpoint = generate_checkpoint(channel_values={"x": value}, channel_versions={"x": 1})
    saver.put(THREAD, checkpoint, {}, {"x": 1})


def got(saver):
    return saver.get_tuple(THREAD).checkpoint["channel_values"]["x"]


def shown(value):
    return type(value), repr(value), getattr(value, "__dict__", None)


def test_values_keep_their_class_and_content(replica):
    allowed = [Level, Point, Tags, Order, Guest, Seats]
    tags, order = Tags("ab"), Order(3)
    tags.owner, order.total = "ada", 7
    guest = Guest(fullName="Ada", anything={"at": Point(1, ()), "order": order}, said=[AIMessage("hi")], password="x")
    values = [{(1, 2)}, frozenset({(1, (2,))}), {(1, 2): (3,)}, Counter("aab"), OrderedDict(b=1, a=2), deque([1], 3)]
    values += [defaultdict(list, a=[1]), defaultdict(Tags), 2**70, "\ud800", Level.HIGH, tags, order, guest, Seats({1})]
    values += [datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Rome")), time(1), timedelta(1), Path("a")]
    values += [Decimal("1.10"), np.float64(1.5), np.zeros(2, [("at", "M8[s]"), ("n", "<i2")]), np.eye(3)[:2].T]
    values += [Send("node", (1,), timeout=5), AIMessage("hi", additional_kwargs={"at": (1, 2)})]
    for value in values:
        put(saver := FlowStateSaver(replica, allow=allowed), [value, {"in": value}])
        for reader in saver, saver, FlowStateSaver(replica, allow=allowed):
            one, other = got(reader)
            assert shown(one) == shown(other["in"]) == shown(value)
    put(saver, AIMessage("hi").text)
    assert got(saver) == "hi"
    put(saver := FlowStateSaver(replica), AIMessage("hi", response_metadata={"seats": Seats({1})}))
    assert got(saver) == AIMessage("hi", response_metadata={"seats": {1}})


@pytest.mark.parametrize(
    ("value", "error", "named"),
    [
        (defaultdict(lambda: 1), InvalidValue, "defaultdict"),
        (np.array([{}]), InvalidValue, "array"),
        (Moment(2026, 1, 1), InvalidValue, "Moment"),
        (Recent([1], 2), InvalidValue, "Recent"),
        (np.ma.array([1], mask=[1]), InvalidValue, "MaskedArray"),
        (Discounted(100, 10), InvalidValue, "Discounted.*'due'"),
        (Tags(), TypeNotAllowed, "Tags"),
        ({"deep": {Level.HIGH}}, TypeNotAllowed, "Level"),
    ],
)
def test_what_could_not_come_back_is_refused_when_it_is_written(replica, value, error, named):
    with pytest.raises(error, match=f"'x'.*{named}"):
        put(saver := FlowStateSaver(replica), value)
    assert saver.get_tuple(THREAD) is None


def test_a_model_that_lacks_an_optional_field_keeps_the_others_and_which_were_set(replica):
    put(saver := FlowStateSaver(replica, allow=[Patch]), Patch(name="Ada", seatNumber="3A"))
    assert got(saver).model_dump(exclude_unset=True) == {"name": "Dr Ada", "seat": "3A"}
    saver.serde = JsonPlusSerializer()
    put(saver, Patch(name="Ada", seatNumber="3A"))
    assert got(FlowStateSaver(replica, allow=[Patch])).seat == "3A"


@pytest.mark.parametrize("kind", ["dataclass", "model"])
def test_a_class_that_has_changed_or_gone_is_named(replica, kind, monkeypatch):
    def define(**fields):
        if kind == "model":
            cls = create_model("Later", __module__=__name__, **fields)
        else:
            cls = make_dataclass(
                "Later", [(name, int, field(default=v)) if v is not ... else name for name, (_, v) in fields.items()]
            )
            cls.__module__ = __name__
        monkeypatch.setattr(sys.modules[__name__], "Later", cls, raising=False)
        return cls

    saver = FlowStateSaver(replica, allow=[(__name__, "Later")])
    put(saver, define(a=(int, ...))(a=1))
    assert define(a=(int, ...), b=(int, 2))(a=1) == got(saver)
    define(a=(int, ...), gained=(int, ...))
    with pytest.raises(InvalidValue, match=r"Later.*gained"):
        got(saver)
    monkeypatch.delattr(sys.modules[__name__], "Later")
    with pytest.raises(TypeNotAllowed, match=r"Later.*cannot be imported"):
        got(saver)


def test_what_langgraphs_serializer_stored_is_read_too(replica):
    writer = FlowStateSaver(replica)
    writer.serde = JsonPlusSerializer()
    value = [{(1, 2), (3, 4)}, {(1, 2): 3}, Order(3), datetime(2026, 1, 2), Send("node", 1), deque([1])]
    put(writer, value)
    assert got(FlowStateSaver(replica, allow=[Order])) == value


def test_pydantic_state_is_refused_at_the_first_turn_or_taken_from_the_attached_graph(replica):
    def build():
        builder = StateGraph(Trip).add_node("n", lambda state: {"turns": state.turns + 1}).add_edge(START, "n")
        return builder.compile(checkpointer=FlowStateSaver(replica))

    guest = Guest(fullName="Ada")
    with pytest.raises(TypeNotAllowed, match=r"Trip.*attach"):
        build().invoke(Trip(guest=guest), THREAD)
    assert build().get_state(THREAD).values == {}
    for turn, given in enumerate([Trip(guest=guest), {}], 1):
        graph = build()
        assert graph.checkpointer.attach(graph).invoke(given, THREAD) == {"guest": guest, "turns": turn}
