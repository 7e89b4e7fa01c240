"""A memory after erasure, under redaction and under a secret."""

import gc
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from chat import assistant, calling, chatter, result, user
from direct_network import DirectFleet
from traces import traces

from flowstate.edge import Redaction, Replica
from flowstate.memory import Memory, OutputErased

MAIL = "jane.quillzebrowski@example.com"
SECRET = bytes(range(32))


def is_paired(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if not waiting or waiting.pop(0) != message["tool_call_id"]:
                return False
        elif waiting:
            return False
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    return not waiting


def holds(root, text):
    """Whether a string that the object keeps alive, short of its flow, holds the text."""
    seen, stack = {id(root.flow)}, [root]
    while stack:
        found = stack.pop()
        if id(found) not in seen and not isinstance(found, type) and not callable(found):
            seen.add(id(found))
            if isinstance(found, str) and text in found:
                return True
            stack += gc.get_referents(found)
    return False


@pytest.mark.parametrize("seed", range(3))
def test_erasing_takes_only_the_steps_that_hold_the_text(memory, seed, tmp_path):
    rng, said = random.Random(seed), []
    for number in range(45):
        one, other = (MAIL if rng.random() < 0.2 else f"REF-{number}{side}" for side in "AB")
        said += rng.choice([[user(f"Use {one}."), assistant(other)], [calling("find", q=one), result({"id": other})]])
    memory.extend(said)
    assert memory.recall("quillzebrowski") and MAIL in memory.context(600).text

    memory.flow.erase(MAIL)

    kept = memory.messages()
    assert is_paired(kept)
    for before, after in zip(said, kept, strict=True):
        assert (
            (after["role"], after["content"]) == (before["role"], "[erased]")
            if MAIL in str(before)
            else after == before
        )
    for budget in 100, 600, 20_000:
        context = memory.context(budget)
        assert "quillzebrowski" not in context.text and context.tokens <= budget and is_paired(context.messages)
    assert len(context.messages) == len(said)
    assert memory.recall("quillzebrowski", abandoned=True) == [] and not traces(tmp_path, "quillzebrowski")
    memory.add(user("Go on."))
    assert len(memory.flow.get().view("memory", "_path")) < 70 and len(memory.tree().children) == len(said) + 1


def test_an_erased_summary_does_not_take_the_other_facts_with_it(memory):
    hotel = memory.begin("Book the hotel")
    memory.add(user(f"Mail {MAIL}."))
    memory.grow("reserve", {"booking_id": "HB-48213"})
    memory.compress()
    memory.flow.erase(MAIL)
    text = memory.context().text
    assert 'Finished subgoal "Book the hotel"' in text and "HB-48213" in text and "quillzebrowski" not in text
    memory.revise(hint="Too dear.")
    assert [(step.id == hotel.id, step.erased) for step in memory.steps()] == [(1, 0), (0, 0), (0, 1)]


def test_a_hint_and_the_abandoned_steps_are_erased_too(memory, tmp_path):
    memory.begin("Write")
    memory.grow("send", {"to": MAIL}, side_effects=True)
    assert MAIL in memory.revise(hint="Wrong person.").hint and memory.recall("quillzebrowski", abandoned=True)
    memory.flow.erase(MAIL)
    assert memory.recall("quillzebrowski", abandoned=True) == [] and "quillzebrowski" not in memory.context().text
    assert not traces(tmp_path, "quillzebrowski")


@pytest.mark.parametrize("side_effects", [True, False])
def test_a_call_whose_output_is_erased_is_neither_replayed_nor_made_again(flow, side_effects):
    made = []

    def run(who="ada"):
        def look_up(name):
            made.append(name)
            return {"mail": MAIL} if name == "ada" else "unknown"

        return Memory(flow, run="r").tool(side_effects=side_effects)(look_up)(who)

    run()
    flow.erase(MAIL)
    with pytest.raises(OutputErased) as raised:
        run()
    memory = Memory(flow)
    assert [(call.status, call.output) for call in memory.calls()] == [("erased", None)]
    memory.settle(raised.value.call_id, output={"mail": None})
    assert run() == {"mail": None} and len(made) == 1 and is_paired(memory.messages())


def test_an_erasure_that_comes_by_sync_empties_the_caches(tmp_path):
    fleet = DirectFleet(tmp_path)
    a, b = fleet.device("a"), fleet.device("b")
    Memory(a.flow("f")).extend([user(f"I am {MAIL}."), *chatter(70)])
    memory = Memory(b.flow("f"))
    a.sync(), b.sync()
    assert MAIL in memory.context(100).text and memory.recall("quillzebrowski") and holds(memory, MAIL)
    a.flow("f").erase(MAIL)
    a.sync(), b.sync()
    assert not traces(tmp_path, "quillzebrowski")
    assert len(memory.messages(1)) == 1 and not holds(memory, "quillzebrowski")
    assert "quillzebrowski" not in memory.context(100).text and memory.recall("quillzebrowski") == []
    fleet.close()


def test_under_a_secret_no_word_is_on_disk_and_another_process_can_erase(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWSTATE_SECRET", SECRET.hex())
    with Replica(tmp_path, durability="normal") as replica:
        memory = Memory(replica.flow("f"), embedder=lambda texts: [[1.0, len(text)] for text in texts])
        memory.extend([user(f"I am {MAIL}."), *chatter(70)])
        assert MAIL in memory.recall("quillzebrowski")[0].step.text and MAIL in memory.context(100).text
        assert not traces(tmp_path, "quillzebrowski") and not traces(tmp_path, "looked at the weather")
        code = "import sys, flowstate.edge as e; r = e.Replica(sys.argv[1]); r.flow('f').erase(sys.argv[2]); r.close()"
        subprocess.run([sys.executable, "-c", code, tmp_path, MAIL], check=True)
        assert "quillzebrowski" not in memory.context(100).text + str(memory.recall("quillzebrowski"))
        with replica.index(memory._recall._name) as db:
            assert db.execute("SELECT count(*) FROM words WHERE words MATCH 'quillzebrowski'").fetchone() == (0,)


def test_erasing_does_not_wait_for_a_recall_that_waits_for_it(flow, tmp_path):
    searching, erased = threading.Event(), threading.Event()

    def embed(texts):
        searching.set()
        assert erased.wait(20)
        return [[1.0]] * len(texts)

    memory = Memory(flow, embedder=embed)
    memory.add(user(MAIL))
    with ThreadPoolExecutor() as pool:
        search = pool.submit(memory.recall, "quillzebrowski")
        assert searching.wait(20)
        flow.erase(MAIL)
        erased.set()
        assert search.result() == []
    assert not traces(tmp_path, "quillzebrowski")


def test_a_memory_that_was_wholly_erased_starts_afresh(memory):
    memory.extend([user("Hello."), *chatter(70)])
    memory.flow.erase(everything=True)
    assert memory.context().messages == [] and memory.recall("weather", abandoned=True) == []
    memory.add(user("Again."))
    assert memory.messages() == [user("Again.")]


def test_redaction_reaches_what_was_said_and_nothing_that_holds_it_together(tmp_path):
    policy, heard = Redaction(["**.id", "**.name", "**.pin"], custom={"digits": r"\d+"}), []

    def summarise(request):
        heard.extend(step.text for step in request.steps)
        return "Nothing new."

    with Replica(tmp_path, durability="normal", redact=policy) as replica:

        def run():
            memory = Memory(replica.flow("f"), summariser=summarise, run="r")
            return memory, memory.tool(name="log_in")(lambda who, pin: {"pin": pin, "ok": True})(MAIL, "opensesame")

        memory, first = run()
        calls = [calling("find", "c1", q=MAIL), result("one", "c1"), calling("find", "c2"), result("two", "c2")]
        memory.extend([user(f"I am {MAIL}."), *calls, *chatter(70)])
        assert first["pin"] == "opensesame" and run()[1] == {"pin": "[redacted]", "ok": True}
        kept = memory.messages()
        assert len(kept) == 77 and kept[2] == user("I am [email].") and kept[5:7] == calls[2:] and is_paired(kept)
        assert len(memory.context(20_000).messages) == 77 and heard and "quillzebrowski" not in str(heard)
        memory.recall("email")
        assert not traces(tmp_path, "quillzebrowski") and not traces(tmp_path, "opensesame")


@pytest.mark.parametrize("how", [{}, {"run": "r"}, {"key": "k"}])
def test_a_call_whose_arguments_are_erased_leaves_no_trace_of_them_and_is_not_made_again(tmp_path, how):
    """What stays is the same whichever PIN it was, but for random ids, so nothing in it can confirm a guess."""
    made, left = [], []

    def run(flow, pin):
        memory = Memory(flow, run=how.get("run"))
        unlock = memory.tool(name="unlock")(lambda pin: made.append(pin) or "open")
        return memory, unlock.with_key(how["key"]) if "key" in how else unlock

    with Replica(tmp_path, durability="normal") as replica, pytest.MonkeyPatch.context() as patch:
        patch.setattr("secrets.token_hex", lambda size: "0" * 2 * size)
        patch.setattr("time.perf_counter", lambda: 0.0)
        for pin in ("482913", "771020"):
            flow = replica.flow(pin[0])
            run(flow, pin)[1](pin)
            flow.erase(pin)
            left.append(re.sub("[0-9a-f]{64}", "", str([(node.operations, node.meta) for node in flow.history()])))
        patch.undo()
        assert left[0] == left[1] and "unlock" in left[0]
        memory, unlock = run(flow, pin)
        if "key" not in how:
            with pytest.raises(OutputErased) as raised:
                unlock(pin)
            memory.settle(raised.value.call_id, output="open")
        assert unlock(pin) == "open" and len(made) == 2


def test_calls_that_differ_only_in_what_is_redacted_are_different_calls(tmp_path):
    with Replica(tmp_path, durability="normal", redact=Redaction(key=SECRET)) as replica:
        flow, sent = replica.flow("f"), []

        def send(to):
            sent.append(to)
            return len(sent)

        def tool():
            return Memory(flow, run=f"for {MAIL}").tool(name="send")(send)

        assert [tool()(to) for to in (MAIL, "bob@example.com", MAIL, "bob@example.com")] == [1, 2, 1, 2]
        assert [tool().with_key(key)("x") for key in (MAIL, "bob@example.com", MAIL)] == [3, 4, 3]
        assert not traces(tmp_path, "quillzebrowski")
        flow.erase("anything")
        with pytest.raises(OutputErased):
            tool()(MAIL)


def test_signed_thinking_keeps_no_checksum_of_an_erased_message(flow):
    """The same conversation twice: a plain checksum would be stored alike both times."""
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    bindings = []
    for name in "ab":
        memory = Memory(flow.replica.flow(name))
        memory.add(user("My PIN is 482913."))
        memory.context()
        bindings.append(memory.add(assistant([thought, {"type": "text", "text": "Noted."}])).details["after"])
        assert thought in Memory(memory.flow).context().messages[-1]["content"]
        memory.flow.erase("482913")
        assert not any(node.meta for node in memory.flow.history()) and "c2ln" not in str(memory.context().messages)
    assert bindings[0] != bindings[1]
