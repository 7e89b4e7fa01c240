"""Concurrent edits of a Text merge as in diff3: a merge never makes a word that nobody wrote."""

import random
import re

import pytest
from raw_nodes import copy_nodes, edits_of_version_1, seeded_replica, write_raw

from flowstate.edge import Text
from flowstate.proto import values
from flowstate.proto.records import Kind, Operation
from flowstate.sync.history import authoring

SEEDS = range(6)  # node ids decide the order of concurrent edits, and must decide nothing else

MERGED = [
    ("Dose 10 mg", "Dose 100 mg", "Dose 100 mg", "Dose 100 mg"),
    ("Dose 10 mg now", "Give 100 mg now", "Dose 100 mg later", "Give 100 mg later"),
    ("Dose 10 mg", "Give 10 mg", "Dose 20 mg", "Give 20 mg"),
    ("Meet on Monday", "Meet on Friday", "Meet on Monday at noon", "Meet on Friday at noon"),
    ("Monday is fine", "Friday is fine", "Next Monday is fine", "Next Friday is fine"),
    ("Count: 5", "Count: 7", "Count: 5\nDone", "Count: 7\nDone"),
    ("red,green,blue", "pink,green,blue", "red,green,cyan", "pink,green,cyan"),
    ("a very good day", "a good day", "a very bad day", "a bad day"),
    ("Buy eggs\n", "Buy milk\nBuy eggs\n", "Get eggs\n", "Buy milk\nGet eggs\n"),
    ("one\ntwo\n", "one more\ntwo\n", "one\nand\ntwo\n", "one more\nand\ntwo\n"),
    ("a\nb\nc\nd\n", "a\nd\n", "a\nb\n", "a\n"),
    ("log\n", "log\nup\n", "log\nup\ndown\n", "log\nup\ndown\n"),
    ("log\n", "log\nup\n", "log\nup\n", "log\nup\n"),
    ("log", "log\r\nup", "log\r\nup", "log\r\nup"),
    ("我们星期一在北京开会", "我们星期五在北京开会", "我们星期一在上海开会", "我们星期五在上海开会"),
    ("服用十毫克", "服用一百毫克", "服用一百毫克", "服用一百毫克"),
    ("月曜日に東京で会う", "金曜日に東京で会う", "月曜日に大阪で会う", "金曜日に大阪で会う"),
    ("ประชุมวันจันทร์ที่กรุงเทพ", "ประชุมวันศุกร์ที่กรุงเทพ", "ประชุมวันจันทร์ที่เชียงใหม่", "ประชุมวันศุกร์ที่เชียงใหม่"),
]
CONFLICTS = [
    ("Pay 100", "Pay 150", "Pay 200"),
    ("Meet on Monday.", "Meet on Friday.", "Meet on Sunday."),
    ("Dose 10.5 mg", "Dose 20.5 mg", "Dose 10.7 mg"),
    ("Pay 1,000", "Pay 2,000", "Pay 1,500"),
    ("Pay 1 000", "Pay 2 000", "Pay 1 500"),
    ("Pay 1\u202f000", "Pay 2\u202f000", "Pay 1\u202f500"),
    ("１，０００円", "２，０００円", "１，５００円"),  # noqa: RUF001
    ("١٠٫٥", "٢٠٫٥", "١٠٫٧"),  # noqa: RUF001
    ("Move \u22125 m", "Move 5 m", "Move \u22127 m"),
    ("Ask ann+x@a.org", "Ask bob+x@a.org", "Ask ann+y@a.org"),
    ("On 2026-01-05", "On 2027-01-05", "On 2026-01-09"),
    ("Move 5 m", "Move -5 m", "Move 5.5 m"),
    ("Pay $", "Pay EUR", "Pay $5"),
    ("Ask ann@a.org", "Ask bob@a.org", "Ask ann@a.com"),
    ("Pack a coat", "Pack a red coat", "Pack a warm coat"),
    ("Pack a coat", "Pack a", "Pack a hat"),
    ("Go\nStop", "Go", "Go\nStop now"),
    ("cafe\u0301 open", "safe\u0301 open", "cafe\u0300 open"),
    ("key " + "0" * 64, "key 1" + "0" * 63, "key " + "0" * 63 + "1"),
    ("付一百元", "付一百五十元", "付二百元"),
    ("星期一见", "礼期一见", "星期五见"),
    ("ミリグラム", "キログラム", "ミリグラフ"),
    ("วันจันทร์", "วันศุกร์", "วันเสาร์"),
]


def apart(seed, base, *sides):
    flow = seeded_replica(seed).flow("f")
    fork = flow.update({"t": Text(base)})
    for side in sides:
        flow.update(fork, {"t": Text(side)})
    return flow


def texts(state):
    return [one.value for one in state.conflicts["t",]] if state.conflicts else [state["t"]]


@pytest.mark.parametrize(("base", "ours", "theirs", "both"), MERGED)
def test_equal_edits_apply_once_and_edits_of_different_words_merge(base, ours, theirs, both):
    for seed in SEEDS:
        flow = apart(seed, base, ours, theirs)
        assert texts(flow.get()) == [both]
        assert texts(flow.get(flow.update({"t": Text(f"{both} end")}))) == [f"{both} end"]


@pytest.mark.parametrize(("base", "ours", "theirs"), CONFLICTS)
def test_different_edits_of_one_word_or_at_one_place_conflict_as_whole_texts(base, ours, theirs):
    for seed in SEEDS:
        flow = apart(seed, base, ours, theirs)
        assert sorted(texts(flow.get())) == sorted([ours, theirs])
        assert texts(flow.get(flow.resolve("t", min))) == [min(ours, theirs)]


@pytest.mark.parametrize(("base", "form"), [("log\n", "log\n{}\n"), ("log", "log\n{}"), ("a\nz", "a\n{}\nz")])
def test_lines_that_are_added_at_one_place_are_all_kept(base, form):
    for seed in SEEDS:
        (text,) = texts(apart(seed, base, *map(form.format, ["ann came", "bob came"])).get())
        assert text in map(form.format, ["ann came\nbob came", "bob came\nann came"])


def test_two_writers_that_each_build_on_an_equal_edit_keep_it_once():
    for seed in SEEDS:
        flow = apart(seed, "top\nend\n", "top\nnew\nend\n", "top\nnew\nend\n")
        merged = flow.get().id
        flow.update(merged, {"t": Text("TOP\nnew\nend\n")})
        flow.update(merged, {"t": Text("top\nnew\nend\nmore\n")})
        assert texts(flow.get()) == ["TOP\nnew\nend\nmore\n"]


@pytest.mark.parametrize(("later", "wanted"), [("Send 150", ["Send 100"]), ("Pay 155", ["Pay 155", "Pay 100"])])
def test_a_rewind_merges_with_an_edit_that_it_had_not_seen_or_conflicts_with_it(later, wanted):
    flow = seeded_replica(0).flow("f")
    start, undone = flow.update({"t": Text("Pay 100")}), flow.update({"t": Text("Pay 150")})
    flow.rewind(start)
    flow.update(undone, {"t": Text(later)})
    assert texts(flow.get()) == wanted


def test_no_state_has_a_word_that_nobody_wrote():
    for seed in range(12):
        rng, flows = random.Random(seed), [seeded_replica(f"{seed} {n}").flow("f") for n in range(3)]
        start = "\n".join(" ".join(str(rng.randrange(100, 999)) for _ in range(6)) for _ in range(6))
        flows[0].update({"t": Text(start)})
        written, merges = set(start.split()), 0
        for flow in flows[1:]:
            copy_nodes(flows[0], flow)
        for _ in range(40):
            flow = rng.choice(flows)
            copy_nodes(rng.choice(flows), flow)
            state = flow.get()
            assert set(" ".join(texts(state)).split()) <= written
            merges += len(state.heads) > 1 and not state.conflicts
            if rng.random() < 0.1:
                flow.rewind(rng.choice(flow.history()[-3:]).id)
                continue
            at = rng.choice([found.start() for found in re.finditer(r"\S", state["t"])])
            text = state["t"][:at] + rng.choice(["", "0", "7", " ", "\n"]) + state["t"][at + rng.randrange(2) :]
            written |= set(text.split())
            flow.update({"t": Text(text)})
        assert merges


def test_edits_of_version_1_keep_the_meaning_that_they_were_signed_with():
    with edits_of_version_1():
        flow = apart(0, "Pay 100", "Pay 150", "Pay 200")
    assert texts(flow.get()) == ["Pay 250"]
    assert texts(flow.get(flow.update({"t": Text("Pay 250 now")}))) == ["Pay 250 now"]


def test_an_edit_by_words_in_a_node_of_version_1_is_skipped_as_its_release_skips_it(monkeypatch):
    flow = seeded_replica(0).flow("f")
    first = bytes.fromhex(flow.update({"t": Text("Pay 100")}))
    monkeypatch.setattr(authoring, "node_version", lambda operations: 1)
    edit = values.encode([first, [first], [[4, 3, "200"]], [], True])
    node = write_raw(flow, [Operation(Kind.EDIT, ("t",), edit)])
    assert flow.get()["t"] == "Pay 100" and flow.node(node).skipped
