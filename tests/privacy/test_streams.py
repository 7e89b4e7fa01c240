"""Data that arrives in pieces under a policy, and keys that later updates must name again."""

import random
import re

import pytest
from traces import traces

from flowstate.edge import (
    DELETE,
    UNREADABLE,
    Add,
    Append,
    Atomic,
    Discard,
    Increment,
    InvalidValue,
    Redacted,
    Replica,
    Text,
)
from flowstate.edge.redaction.policy import Redaction

CARD, MAIL = "4929173650284716", "ada.lovelace@engine.example.org"
CARD = next(CARD[:-1] + last for last in "0123456789" if Redaction().value(CARD[:-1] + last) == "[card]")
DATA = {
    "card": CARD,
    "grouped": " ".join(CARD[n : n + 4] for n in range(0, 16, 4)),
    "email": MAIL,
    "phone": "+44 20 7946 0958",
    "api_key": "sk-Zq81Lm4Xw7Rt2Vb9Kc5Hn3Jd6Fg0PyQs4Ue8Wa1Yi7Oo",
}
KEY = b"k" * 16


def own_text(flow, sent, piece):
    flow.update({"reply": Text(sent + piece)})


def read_back(flow, sent, piece):
    flow.update({"reply": Text(flow.get().get("reply", "") + piece)})


def assigned(flow, sent, piece):
    flow.update({"reply": sent + piece})


def appended(flow, sent, piece):
    flow.update({"reply": Append(piece)})


def stream(flow, text, write, sizes=(1,), seed=0):
    rng, at = random.Random(seed), 0
    while at < len(text):
        size = rng.choice(sizes)
        write(flow, text[:at], text[at : at + size])
        at += size


def leaks(flow, data, size=5):
    """The stretches of the data that any past state or any record shows."""
    nodes = flow.history()
    shown = "\n".join(["".join(flow.get(node.id).get("reply", "")) + repr(node.operations) for node in nodes])
    return {data[at : at + size] for at in range(len(data) - size + 1) if data[at : at + size] in shown}


@pytest.mark.parametrize("write", [own_text, read_back, assigned, appended])
@pytest.mark.parametrize("kind", DATA)
def test_a_stream_ends_as_the_whole_text_would_and_history_keeps_no_piece(kind, write):
    text = f"Use {DATA[kind]} or {DATA[kind]}, thanks."
    for sizes, key in ((1,), None), ((1, 2, 3, 7), KEY):
        with Replica(":memory:", redact=(policy := Redaction(key=key))) as replica:
            stream(flow := replica.flow("f"), text, write, sizes)
            assert "".join(flow.get()["reply"]) == policy.value(text)
            assert leaks(flow, DATA[kind]) == set()
            replica.verify()


@pytest.mark.parametrize("order", ["forwards", "backwards", "corrected"])
def test_an_edit_in_the_middle_of_a_text(order):
    versions = {
        "forwards": [CARD[:n] for n in range(17)],
        "backwards": [CARD[n:] for n in range(16, -1, -1)],
        "corrected": ["", CARD[:7] + "1" + CARD[8:], CARD],
    }
    with Replica(":memory:", redact=Redaction()) as replica:
        flow = replica.flow("f")
        ids = [flow.update({"reply": Text(f"Dear guest, card {one} is on file."), "n": 1}) for one in versions[order]]
        assert flow.get()["reply"] == "Dear guest, card [card] is on file."
        assert leaks(flow, CARD) == set()
        assert flow.get(ids[0])["reply"] == "Dear guest, card  is on file."
        assert all(flow.get(one)["n"] == 1 for one in ids)


def test_the_pieces_leave_every_folder_of_the_fleet_even_across_a_restart(fleet):
    a, b = fleet.device("a", options={"redact": Redaction()}), fleet.device("b")
    b.flow("f")
    a.flow("f").update({"reply": Text(f"card {CARD[:15]}"), "log": Append("paid", f"by {CARD[:15]}")})
    for device in a, b:
        device.sync()
    assert traces(fleet.folder / "b", CARD[:15])
    a.close()
    a = fleet.device("a", join=False, options={"redact": Redaction()})
    a.flow("f").update({"reply": Text(f"card {CARD}"), "log": Append(f"{CARD[15]}.")})
    for device in a, b:
        device.sync()
    assert b.flow("f").get().to_dict() == {"reply": "card [card]", "log": ["paid", "by [card]", "."]}
    assert traces(fleet.folder, CARD[:15]) == []


def test_what_only_looks_alike_is_not_erased():
    with Replica(":memory:", redact=Redaction()) as replica:
        flow = replica.flow("f")
        for line in "mail to adam smith", "mail to ada@example.org", "paid", "ada", "bob@example.org":
            flow.update({"status": line, "note": Text(line), "log": Append(line)})
        assert flow.get()["log"] == ["mail to adam smith", "mail to [email]", "paid", "ada", "[email]"]
        assert {node.kind for node in flow.history()} == {"update"}


@pytest.mark.parametrize(
    "items",
    [
        [CARD[n : n + 4] for n in range(0, 16, 4)],
        ["+123.456", "-12.500", "-3.100"],
        [f"order {CARD[:8]}", f"{CARD[8:]} shipped"],
        ["see you", "@john.doe"],
        ["def f():", "    return x", "@app.route"],
    ],
)
def test_a_list_of_whole_values_is_not_taken_for_a_stream(items):
    with Replica(":memory:", redact=(policy := Redaction())) as replica:
        assert policy.value("".join(items)) != "".join(items)
        flow = replica.flow("f")
        flow.update({"together": Append(*items)})
        for item in items:
            flow.update({"singly": Append(item)})
        assert flow.get().to_dict() == {"together": items, "singly": items}


@pytest.mark.parametrize("items", [["no.", ":", *CARD], re.findall("..?.?", CARD), ["ada", "@", "engine", ".org"]])
def test_a_stream_of_nothing_but_the_data_is_redacted(items):
    with Replica(":memory:", redact=(policy := Redaction())) as replica:
        flow = replica.flow("f")
        for item in items:
            flow.update({"reply": Append(item)})
        assert "".join(flow.get()["reply"]) == policy.value("".join(items))


def test_digits_are_a_card_only_under_a_key_that_says_so():
    with Replica(":memory:", redact=Redaction()) as replica:
        flow = replica.flow("f")
        for digit in CARD:
            flow.update({"ratings": Append(digit), "card_number": Append(digit)})
        flow.update({"ages": Append(*(ages := re.findall("..", CARD)))})
        flow.update({"rooms": Append(*(rooms := ["378", "282", "246", "310", "005"]))})  # a valid card, joined
        state = flow.get()
        assert state["rooms"] == rooms
        assert (state["ratings"], state["ages"], "".join(state["card_number"])) == (list(CARD), ages, "[card]")


def test_a_refused_update_erases_nothing():
    with Replica(":memory:", redact=Redaction()) as replica:
        flow = replica.flow("f")
        before = flow.update({"log": Append("card ", CARD[:15])})
        with pytest.raises(InvalidValue):
            flow.update({"log": Append(CARD[15]), "bad": object()})
        assert (flow.base, flow.get()["log"]) == (before, ["card ", CARD[:15]])


def test_anothers_edit_of_an_earlier_version_is_not_lost(fleet):
    a, b = fleet.device("a", options={"redact": Redaction()}), fleet.device("b")
    flow = a.flow("f")
    flow.update({"reply": Text(f"Hello. Card {CARD[:9]}")})
    b.flow("f")
    for device in a, b:
        device.sync()
    b.flow("f").update({"reply": Text(f"Hello Bob. Card {CARD[:9]}")})
    for device in b, a:
        device.sync()
    flow.update({"reply": Text(f"Hello. Card {CARD}")})
    state = flow.get()
    assert any("Bob" in one for one in [state["reply"], *(side.value for side in state.conflicts.get(("reply",), ()))])


def test_an_edit_that_arrives_after_its_version_was_erased_is_shown_in_a_conflict(fleet):
    a, b = fleet.device("a", options={"redact": Redaction()}), fleet.device("b")
    b.flow("f")
    a.flow("f").update({"reply": Text(f"Hello. Card {CARD[:15]}")})
    for device in a, b:
        device.sync()
    edit = b.flow("f").update({"reply": Text(f"Hello Bob. Card {CARD[:15]}")})
    a.flow("f").update({"reply": Text(f"Hello. Card {CARD}")})
    for device in a, b, a:
        device.sync()
    for device in a, b:
        kept, late = device.flow("f").get().conflicts["reply",]
        assert (kept.value, late.value, late.node, late.author) == ("Hello. Card [card]", UNREADABLE, edit, "b")
        assert "Bob" in repr(device.flow("f").node(edit).operations)
    assert traces(fleet.folder, CARD[:15]) == []
    b.flow("f").resolve("reply", Text("Hello Bob. Card [card]"))
    assert not b.flow("f").get().conflicts


@pytest.mark.parametrize(
    "delta",
    [
        {("consent", MAIL): DELETE},
        {"consent": {MAIL: True}},
        {("visits", MAIL): Increment(1)},
        {"list": Discard(MAIL)},
        {"list": Add((1, MAIL))},
        {"list": {MAIL.encode()}},
        {"whole": Atomic({"[email:abcdefghijkl]": True, MAIL: False})},
    ],
)
def test_without_a_key_a_name_that_holds_data_is_refused(delta):
    with Replica(":memory:", redact=Redaction()) as replica:
        with pytest.raises(InvalidValue, match=r"Redaction\(key=") as caught:
            replica.flow("f").update(delta)
        assert "lovelace" not in str(caught.value)
        assert replica.flow("f").history() == []


def test_without_a_key_names_inside_one_value_stay_distinct_and_old_tags_can_be_removed():
    with Replica(":memory:", redact=(policy := Redaction())) as replica:
        flow, people = replica.flow("f"), {MAIL: 1, "bob@example.org": 2}
        flow.update({"out": Append(people), "old": {"[email:abcdefghijkl]": True}})
        flow.update({("old", "[email:abcdefghijkl]"): DELETE})
        assert (sorted(flow.get()["out"][0].values()), flow.get()["old"]) == ([1, 2], {})
        for use in lambda: policy.key(MAIL), lambda: flow.update(Redacted({"people": policy.value(people)})):
            with pytest.raises(InvalidValue, match="without a key"):
                use()


def test_with_a_key_consent_is_withdrawn_after_a_restart_and_from_another_device(fleet):
    def opened(name, join):
        return fleet.device(name, join, options={"redact": Redaction(key=KEY)})

    with opened("a", True) as a:
        a.flow("f").update({("consent", MAIL): True, "list": Add(MAIL), ("visits", MAIL): Increment(1)})
    a, b = opened("a", False), opened("b", True)
    a.flow("f").update({("consent", MAIL): DELETE, ("visits", MAIL): Increment(1)})
    b.flow("f")
    for device in a, b:
        device.sync()
    b.flow("f").update({"list": Discard(MAIL), ("visits", MAIL): Increment(1)})
    assert b.flow("f").get().to_dict() == {"consent": {}, "list": set(), "visits": {b.redaction.key(MAIL): 3}}


@pytest.mark.parametrize(
    "delta",
    [
        {("consent", MAIL): DELETE},
        {("consent", "bob@example.org"): True},
        {("visits", MAIL, "n"): Increment(1)},
        {"list": Discard(MAIL)},
        {MAIL: 2},
    ],
)
def test_another_key_is_refused_after_a_restart_and_on_another_device(fleet, delta):
    other = {"redact": Redaction(key=b"o" * 16)}
    with fleet.device("a", options={"redact": Redaction(key=KEY)}) as a:
        a.flow("f").update({("consent", MAIL): True, "list": Add(MAIL), ("visits", MAIL, "n"): Increment(1)})
        a.flow("f").update({MAIL: 1}, meta={"why": "signed up"})
        assert [node.meta for node in a.flow("f").history() if node.meta] == [{"why": "signed up"}]
        a.sync()
    for device in fleet.device("a", False, other), fleet.device("b", True, other):
        device.follow("f")
        device.sync()
        with pytest.raises(InvalidValue, match="another redaction key"):
            device.flow("f").update(delta)
        assert len(device.flow("f").history()) == 2


def test_keys_that_meet_after_working_apart_are_refused_until_one_keys_tags_are_removed(fleet):
    a, b = (fleet.device(name, options={"redact": Redaction(key=name.encode() * 16)}) for name in "ab")
    for device in a, b:
        for address in MAIL, "bob@example.org", "eve@example.org":
            device.flow("f").update({("consent", address): True})
    for device in a, b, a:
        device.sync()
    for device in a, b:
        with pytest.raises(InvalidValue, match="another redaction key"):
            device.flow("f").update({("consent", MAIL): DELETE})
    flow, kept = a.flow("f"), {a.redaction.key(one) for one in (MAIL, "bob@example.org", "eve@example.org")}
    mixed = flow.base
    for name in flow.get()["consent"].keys() - kept:
        flow.update({("consent", name): DELETE})
    flow.update({("consent", MAIL): DELETE})
    assert flow.get()["consent"].keys() == kept - {a.redaction.key(MAIL)}
    flow.rewind(mixed)
    with pytest.raises(InvalidValue, match="another redaction key"):
        flow.update({("consent", MAIL): DELETE})
