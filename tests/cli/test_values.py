import json
import random
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy
import pytest
from commands import strict_json

from flowstate.cli.display.states import format_value
from flowstate.cli.display.values import parse_path, parse_value, to_json
from flowstate.edge import DELETE, UNREADABLE, TypedValue, UsageError
from flowstate.proto.values import encode
from flowstate.sync.document.json_form import format_path

KEYS = ["a", "", "a.b", "[0]", "$set", "7", "-x", "é", "a b", "\x1b[2J", 7, None, b"k", (1, "a"), UUID(int=5)]
LEAVES = [
    *KEYS,
    *(True, -0.0, 1.0, float("nan"), float("-inf"), 2**64 - 1, 2**64, -(10**5000), "\ud800", Decimal("NaN")),
    *(datetime(2030, 1, 2, 3, 4, 5, 6, UTC), datetime.min, date.max, {1, "a", (2,)}, set()),
    numpy.array([[0.1, numpy.nan], [numpy.inf, 3]], "float32").T,
    numpy.array([2**64 - 1], ">u8"),
    numpy.zeros((0, 3)),
    numpy.array([1j]),
    numpy.array(["2030-01-02"], "datetime64[ns]"),
    numpy.array([(1, [2, 3])], [("a", "i2"), ("b", "f4", (2,))]),
    *(numpy.array(5), numpy.float64(0.1), numpy.float16(0.1), numpy.bool_(True), numpy.str_("a")),
]


def any_value(rng, depth=0):
    kind = rng.randrange(6) if depth < 3 else 5
    items = [any_value(rng, depth + 1) for _ in range(rng.randrange(3) if kind < 3 else 0)]
    return (items, tuple(items), {rng.choice(KEYS): item for item in items}, rng.choice(LEAVES))[min(kind, 3)]


def test_every_value_comes_back_from_json_with_its_type_and_bits():
    rng = random.Random(1)
    for value in [*LEAVES, *(any_value(rng) for _ in range(1000))]:
        text = json.dumps(to_json(value))
        strict_json(text)
        assert encode(parse_value(text)) == encode(value), text
        assert "\n" not in format_value(value)


def test_every_printed_path_can_be_typed_back():
    for path in [(first, *rest) for first in KEYS for rest in [(), *((key,) for key in KEYS)]]:
        assert parse_path(format_path(path)) == path
        assert not format_path(path).startswith("-")


def test_the_manuals_table_of_values_is_true():
    table = (Path(__file__).parents[2] / "docs" / "cli.md").read_text().partition("## Values in JSON")[2]
    rows = re.findall(r"^\| `([^`]+)`.* \| `(.+)` \|$", table, re.M)
    assert len(rows) == 23
    names = {"datetime": datetime, "date": date, "Decimal": Decimal, "UUID": UUID, "numpy": numpy}
    names |= {"DELETE": DELETE, "UNREADABLE": UNREADABLE, "timedelta": timedelta, "TypedValue": TypedValue}
    for source, form in rows:
        assert to_json(eval(source, names)) == json.loads(form.replace("\\|", "|"))


@pytest.mark.parametrize(
    "text",
    [
        "Miramar",
        "[" * 5000,
        '{"$nope": 1}',
        '{"$bytes": "!"}',
        '{"$uuid": 1}',
        '{"$decimal": "x"}',
        '{"$set": [[1]]}',
        '{"$tuple": "ab"}',
        '{"$array": {}}',
        '{"$array": {"dtype": "u1", "shape": [3], "data": [1]}}',
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_value_is_a_mistake(text):
    with pytest.raises(UsageError, match="is not"):
        parse_value(text)


@pytest.mark.parametrize("text", ["", "[]", "[[1]]", "[1.5]", "[oops"])
def test_a_malformed_path_is_a_mistake(text):
    with pytest.raises(UsageError, match="is not"):
        parse_path(text)
