"""A flow's Text as a pycrdt document."""

import os
import random
import subprocess
import sys

import pycrdt
import pytest

from flowstate.edge import DELETE, FlowStateError, LimitExceeded, Redaction, Replica, Text, UnknownState
from flowstate.integrations.yjs import TextBinding

SEEDS = range(int(os.environ.get("FLOWSTATE_TEST_SEEDS", 4)))
PIECES = ["go", "stop", " ", " ", "\n", "é", "😀", "😁", "東京", "\r\n"]


@pytest.fixture
def flow():
    with Replica(":memory:") as replica:
        flow = replica.flow("trip")
        flow.update({"plan": Text("fly on Monday for 120 euros")})
        yield flow


def copy_of(binding):
    doc = pycrdt.Doc()
    doc.apply_update(binding.doc.get_update())
    return doc, doc.get("text", type=pycrdt.Text)


def splice(rng, text):
    """In bytes, as pycrdt counts."""
    old = str(text)
    start = rng.randint(0, len(old))
    at, removed = len(old[:start].encode()), len(old[start : start + rng.randint(0, 3)].encode())
    if removed:
        del text[at : at + removed]
    text.insert(at, "".join(rng.choices(PIECES, k=rng.randint(1, 4))))


@pytest.mark.parametrize("seed", SEEDS)
def test_edits_from_every_side_and_restarts_keep_all_equal(flow, seed):
    rng, binding = random.Random(seed), TextBinding(flow, "plan")
    doc, text = copy_of(binding)
    for _ in range(40):
        before, kind = doc.get_state(), rng.choice(["editor", "offline", "agent", "direct"])
        edited = {"agent": copy_of(binding)[1], "direct": binding.text}.get(kind, text)
        for _ in range(rng.randint(1, 4)):
            splice(rng, edited)
        expected = str(edited)
        if kind == "editor":
            binding.apply(doc.get_update(before))
        elif kind == "offline":
            binding = TextBinding(flow, "plan", resume=doc.get_update())
        elif kind == "agent":
            flow.update(flow.get().id, {"plan": Text(expected)})
        binding.sync()
        doc.apply_update(binding.doc.get_update(doc.get_state()))
        assert (str(text), flow.get()["plan"], flow.get().conflicts) == (expected, expected, {})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_update_is_refused_whole_or_leaves_a_sound_document(flow, seed):
    rng, binding = random.Random(seed), TextBinding(flow, "plan")
    outcomes = set()
    for _ in range(150):
        doc, text = copy_of(binding)
        state, before = doc.get_state(), binding.doc.get_update()
        for _ in range(3):
            splice(rng, text)
        data = bytearray(doc.get_update(state))
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1])] = [rng.choice([rng.randrange(256), (data[at] + 1) % 256])]
        try:
            binding.apply(bytes(data))
        except FlowStateError:
            outcomes.add("refused")
            assert binding.doc.get_update() == before
        else:
            outcomes.add("taken")
            binding.sync()
            assert flow.get()["plan"] == str(binding.text)
            # Yjs orders an item between neighbours that never were adjacent by when it arrives.
            assert sorted(copy_of(binding)[1]) == sorted(binding.text)
    assert outcomes == {"refused", "taken"}


def conflicted(flow):
    base = flow.get().id
    for price in "135", "150":
        flow.update(base, {"plan": Text(f"fly on Monday for {price} euros")})
    return base


def test_resolving_settles_only_the_sides_that_were_seen(flow):
    base = conflicted(flow)
    binding = TextBinding(flow, "plan")
    seen, shown = binding.conflict, str(binding.text)
    assert shown == flow.get()["plan"] and len(seen["sides"]) == 2
    flow.update(base, {"plan": Text(late := "fly on Monday for 99 euros")})
    binding.resolve("nonsense")
    assert len(binding.conflict["sides"]) == 3
    binding.resolve(seen["id"])
    assert {side["text"] for side in binding.conflict["sides"]} == {shown, late}
    binding.resolve(binding.conflict["id"])
    assert (binding.conflict, flow.get().conflicts, flow.get()["plan"]) == (None, {}, shown)


@pytest.mark.parametrize("deleted", [("notes",), ("notes", "today")])
def test_a_deletion_during_an_edit_is_a_conflict(flow, deleted):
    flow.update({"notes": {"today": Text("call Bo")}})
    binding = TextBinding(flow, ("notes", "today"))
    flow.update({deleted: DELETE})
    for word in " at", " noon":
        binding.text += word
        binding.sync()
        assert {side["text"] for side in binding.conflict["sides"]} == {str(binding.text), None}
    binding.resolve(binding.conflict["id"])
    assert (binding.conflict, flow.get()["notes"]) == (None, {"today": "call Bo at noon"})


def test_an_erasure_takes_the_sides_of_a_conflict_and_the_edits_under_way(flow):
    conflicted(flow)
    binding = TextBinding(flow, "plan")
    binding.text += " today"
    flow.erase("Monday")
    binding.sync()
    assert b"Monday" not in binding.doc.get_update() and "plan" not in flow.get()
    assert "erased" in binding.doc.get("flowstate", type=pycrdt.Map)["notice"]


def test_an_erased_save_that_the_editor_never_heard_of_does_not_come_back(flow):
    binding = TextBinding(flow, "plan")
    doc, text = copy_of(binding)
    text += " PIN-4711"
    binding.apply(doc.get_update())
    binding.sync()
    flow.erase("PIN-4711")
    with pytest.raises(UnknownState, match="erased"):
        TextBinding(flow, "plan", resume=doc.get_update())


def test_a_redaction_reaches_the_document():
    with Replica(":memory:", redact=Redaction()) as replica:
        binding = TextBinding(flow := replica.flow("trip"), "plan")
        for keys in "write to ada@exam", "ple.com soon", " and wait":
            binding.text += keys
            binding.sync()
        assert str(binding.text) == flow.get()["plan"] and str(binding.text).endswith(" soon and wait")
        assert b"ada@" not in binding.doc.get_update()


def test_writes_to_other_paths_leave_the_document_alone(flow):
    conflicted(flow)
    binding = TextBinding(flow, "plan")
    before = binding.doc.get_update()
    flow.update({"battery": 80})
    binding.sync()
    assert binding.doc.get_update() == before


def test_a_second_copy_of_the_text_or_too_much_of_it_is_refused(flow):
    binding = TextBinding(flow, "plan")
    with pytest.raises(FlowStateError, match="two copies"):
        binding.apply(TextBinding(flow, "plan").doc.get_update())
    doc, text = copy_of(binding)
    text += "x" * (1 << 20)
    with pytest.raises(LimitExceeded, match="1048576 bytes"):
        binding.apply(doc.get_update())
    assert not binding.edited


def test_a_device_does_not_load_pycrdt():
    code = "import sys, flowstate.edge, flowstate.integrations; assert 'pycrdt' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
