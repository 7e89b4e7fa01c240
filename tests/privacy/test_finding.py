"""Which parts `locate` names."""

import json
import random
import unicodedata
from datetime import date
from urllib.parse import quote_plus
from uuid import UUID

import msgpack
import numpy as np
import pytest
from raw_nodes import copy_nodes, seeded_replica, write_raw

from flowstate.edge import DELETE, Add, Append, Atomic, Discard, Increment, Text
from flowstate.proto.limits import CHUNK_BYTES
from flowstate.proto.records import Kind, Operation
from flowstate.sync.flow.erase.search import locate
from flowstate.sync.history.values import IfAbsent, Values

NAME = 'Zoë "Z" O\'Hara/😀'
MAIL = "ada@example.org"


@pytest.fixture
def flow():
    with seeded_replica(1) as replica:
        yield replica.flow("trip")


def found(flow, **what):
    """{(node, path, whether the key goes too)}"""
    listed = set()
    with flow.internal.lock:
        for position, parts, paths, *_ in locate(Values(flow.internal.flow, IfAbsent.FETCH), **what):
            for number, path in zip(sorted({part // 2 for part in parts}), paths, strict=True):
                listed.add((flow.internal.flow.id_of(position).hex(), path, 2 * number in parts))
    return listed


def nodes(flow, **what):
    return {node for node, _, _ in found(flow, **what)}


@pytest.mark.parametrize(
    "value",
    [
        f"dear {NAME},",
        NAME.upper(),
        unicodedata.normalize("NFD", NAME),
        json.dumps({"name": NAME}),
        json.dumps(json.dumps({"name": NAME.upper()})).replace("/", "\\/"),
        repr([NAME]),
        "https://example.org/?q=" + quote_plus(NAME),
        [1, ({"deep": [NAME]},)],
        Atomic({NAME: 1}),
        msgpack.packb({"content": "x" * 130 + NAME}),
        np.array(["a", NAME]),
        np.array([(1, NAME)], dtype=[("id", "i4"), ("name", "U20")]),
        "x" * (CHUNK_BYTES - 12) + NAME + "y" * 100,
        b"\xff" * ((1 << 20) - 5) + NAME.encode() + b"\xff" * 2000,
        Append(NAME),
        Add(NAME),
        Text(NAME),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_text_is_found_however_it_is_stored(flow, value):
    node = flow.update({"before": "Zoë", "held": value, "after": "O'Hara"})
    assert found(flow, text=NAME) == {(node, ("held",), False)}


def test_numbers_dates_and_uuids_match_only_whole(flow):
    ident = UUID(int=5551234)
    node = flow.update(
        {
            "phone": 5551234,
            "packed": msgpack.packb(["value", msgpack.packb(msgpack.ExtType(5, msgpack.packb({"n": 5551234})))]),
            "longer": 95551234,
            "born": date(1990, 1, 2),
            "id": ident,
            "pixels": np.frombuffer(b"5551234", "u1"),
            "huge": 1 << 20_000,
        }
    )
    assert found(flow, text="5551234") == {(node, ("phone",), False), (node, ("packed",), False)}
    assert found(flow, text="1990-01-02") == {(node, ("born",), False)}
    assert found(flow, text=str(ident).upper()) == {(node, ("id",), False)}
    assert found(flow, text="1990") == set()


def test_a_key_goes_only_where_it_holds_the_text(flow):
    first = flow.update({"users": {MAIL: {"age": 36}, "bob": {"friend": MAIL}}}, meta={"by": MAIL})
    second = flow.update({("users", MAIL): DELETE})
    assert found(flow, text=MAIL) == {
        (first, ("users", MAIL), True),
        (first, ("users", MAIL, "age"), True),
        (first, ("users", "bob", "friend"), False),
        (first, (), False),
        (second, ("users", MAIL), True),
    }


def test_other_branches_undone_nodes_discards_and_nonsense_are_searched(flow):
    start = flow.update({"seen": Add("x")})
    holding = {flow.branch("side").update({"a": MAIL}), flow.update({"seen": Discard(MAIL)})}
    flow.rewind(start)
    holding.add(write_raw(flow, [Operation(Kind.SET, ("b",), b"\xc4\xff" + MAIL.encode())]))
    assert nodes(flow, text=MAIL) == holding


def test_a_text_typed_in_pieces_goes_from_its_first_piece_on(flow):
    steps = ["Notes.", "Notes. To: ", "Notes. To: ada@", "Hi. Notes. To: ada@", f"Hi. Notes. To: {MAIL}", "Hi."]
    written = [flow.update({"note": Text(step), "other": Text(step[:5])}) for step in steps]
    flow.update({"note": DELETE})
    flow.update({"note": Text("A fresh start")})
    assert found(flow, text=MAIL) == {(node, ("note",), False) for node in written[2:]}


def test_a_text_that_a_deletion_joins_is_found(flow):
    written = [flow.update({"note": Text(step)}) for step in ("To", "To ada@ (at) example.org", f"To {MAIL}")]
    assert nodes(flow, text=MAIL) == set(written[1:])


@pytest.mark.parametrize("edited_away", [False, True])
def test_a_text_that_only_a_merge_shows_is_found(flow, edited_away):
    start = flow.update({"note": Text("To: @ today")})
    sides = {flow.update(start, {"note": Text(text)}) for text in ("To: ada@ today", "To: @example.org today")}
    assert MAIL in flow.get()["note"]
    if edited_away:
        sides.add(flow.update({"note": Text("To: nobody today")}))
    assert nodes(flow, text=MAIL) == {start, *sides}


@pytest.mark.parametrize("seed", range(25))
def test_every_version_that_a_reader_could_see_the_text_in_is_found(seed):
    rng = random.Random(seed)
    with seeded_replica(seed) as one, seeded_replica(seed + 100) as other:
        flows, states = [one.flow("f"), other.flow("f")], []
        flows[0].update({"note": Text("....")})
        copy_nodes(*flows)
        for _ in range(25):
            flow = rng.choice(flows)
            text = flow.get()["note"]
            at = rng.randrange(len(text) + 1)
            if rng.random() < 0.1:
                flow.rewind(rng.choice(flow.history()).id)
            else:
                flow.update(
                    {"note": Text(text[:at] + rng.choice(["a", "b", "ab", "."]) + text[at + rng.randrange(2) :])}
                )
            states.append(flow.base)
            if rng.random() < 0.4:
                copy_nodes(*rng.sample(flows, 2))
        copy_nodes(flows[1], flows[0])
        flow, listed = flows[0], nodes(flows[0], text="aba")
        for state in [*states, flow.get().id]:
            if "aba" in flow.get(state)["note"]:
                writes = flow.internal.flow.engine.root(flow.internal.heads_of(state)).at(("note",)).writes
                assert {flow.internal.flow.id_of(write.position).hex() for write in writes} <= listed
        assert nodes(flow, text="abc") == set()


def test_a_path_takes_its_values_all_below_it_and_whole_values_around_it(flow):
    whole = flow.update({"user": Atomic({"card": {"number": 1}, "name": "Ada"})})
    flow.update({"user": Atomic({"name": "Ada"})})
    spread = flow.update({"user": {"card": {"number": 2}, "cards": 1}}, meta={"card": 1})
    flow.update({("user", "card"): DELETE})
    counted = flow.update({("user", "card"): Increment(1)})
    assert found(flow, path=("user", "card")) == {
        (whole, ("user",), False),
        (spread, ("user", "card"), False),
        (spread, ("user", "card", "number"), True),
        (counted, ("user", "card"), False),
    }


def test_everything_is_every_part(flow):
    flow.update({"a": {"b": 1}, "c": DELETE}, meta={"m": 1})
    with flow.internal.lock:
        assert [target.parts for target in locate(Values(flow.internal.flow, IfAbsent.FETCH))] == [set(range(8))]


def test_a_key_stays_while_it_hides_a_record_that_may_not_be_erased(flow):
    with seeded_replica(2) as replica:
        theirs = replica.flow("trip")
        old = theirs.update({"user": {"card": "old"}})
        copy_nodes(theirs, flow)
    flow.get()
    new = flow.update({("user", "card"): "new", ("user", "name"): "Ada"})
    mine = bytes.fromhex(flow.node(new).author_key)
    assert found(flow, path=("user",), may_erase=mine.__eq__) == {
        (old, ("user",), False),
        (old, ("user", "card"), True),
        (new, ("user", "card"), False),
        (new, ("user", "name"), True),
    }


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("Ada Lovelace", "https://example.org/?q=Ada+Lovelace"),
        (MAIL, "/login?next=" + quote_plus("/find?to=" + quote_plus(MAIL))),
        (NAME, quote_plus(quote_plus(NAME))),
        (NAME, repr(NAME.encode())),
        (NAME, ascii(NAME)),
    ],
)
def test_a_text_is_found_behind_each_kind_of_escape(flow, text, stored):
    node = flow.update({"held": stored, "other": "Ada+Byron \\U00110000 \\xff%"})
    assert found(flow, text=text) == {(node, ("held",), False)}


def test_numpy_scalars_match_like_plain_numbers_and_dates(flow):
    wide, narrow = flow.update({"a": np.float64(48.8566)}), flow.update({"b": np.float32(48.8566)})
    born = flow.update({"born": np.datetime64("1990-01-02"), "never": np.datetime64("NaT", "s")})
    flow.update({"array": np.array([48.8566]), "nan": np.float16("nan")})
    assert nodes(flow, text="48.8566") == {wide, narrow}
    assert nodes(flow, text="1990-01-02") == {born}
