import pytest
from chat import assistant, calling, chatter, result, user

from flowstate.edge import UsageError
from flowstate.memory import Memory, MiniLM, ModelError
from flowstate.simulations import Simulation


def texts(hits):
    return [hit.step.text for hit in hits]


def test_a_compressed_step_is_found_exactly(memory):
    found = "filler " * 200 + "the locker code is LK-7731 " + "filler " * 200
    step = memory.extend([calling("ask"), result(found), assistant("LK-7732 and LK-7733 are taken."), *chatter(200)])[1]
    for query in ("LK-7731", "what were the lockers' codes?"):
        hit = memory.recall(query)[0]
        assert (hit.step.id, hit.step.text, hit.abandoned) == (step.id, found, False)
        assert "LK-7731" in hit.excerpt
        assert len(hit.excerpt) < 310


def test_abandoned_steps_are_left_out_unless_asked_for(memory):
    memory.add(user("start"))
    before = memory.flow.get().id
    memory.add(assistant("try the ferry"))
    after = memory.flow.get().id
    assert texts(memory.recall("ferry")) == ["try the ferry"]
    memory.flow.rewind(before)
    assert memory.recall("ferry") == []
    assert [hit.abandoned for hit in memory.recall("ferry", abandoned=True)] == [True]
    memory.flow.rewind(after)
    assert texts(memory.recall("ferry")) == ["try the ferry"]
    memory.pop()
    assert memory.recall("ferry") == []
    memory.clear()
    assert memory.recall("start") == []


@pytest.mark.parametrize("query", ['"', "a AND (", "NEAR(x", "*", "text: -x ^", "", "\0\ud800", "'; DROP TABLE steps"])
def test_a_query_is_text_and_never_syntax(memory, query):
    memory.add(user("plain \ud800\0 words"))
    assert memory.recall(query) == []
    assert len(memory.recall(f"{query} words")) == 1


def test_text_without_spaces_and_escaped_json_can_be_searched(memory):
    memory.extend([user("京都のホテルを予約して"), calling("write", text="first\nZürich")])
    assert texts(memory.recall("ホテル")) == ["京都のホテルを予約して"]
    assert len(memory.recall("zurich")) == 1


def test_memories_do_not_see_each_other_and_a_cleared_index_is_rebuilt(flow):
    memories = [Memory(flow), Memory(flow, key="other"), Memory(flow.replica.flow("another"))]
    for number, memory in enumerate(memories):
        memory.add(user(f"secret {number}"))
    for _ in range(2):
        assert [texts(memory.recall("secret")) for memory in memories] == [[f"secret {n}"] for n in range(3)]
        flow.replica.clear_indexes()


def test_steps_from_another_device_are_found():
    with Simulation(devices=["a", "b"], seed=1) as sim:
        here, there = (Memory(sim[name].flow("x")) for name in "ab")
        here.add(user("the gate is north"))
        assert len(here.recall("gate")) == 1
        there.add(user("the gate is locked"))
        sim.settle()
        assert sorted(texts(here.recall("gate"))) == ["the gate is locked", "the gate is north"]


def test_vectors_find_a_step_that_shares_no_word_with_the_query(flow):
    Memory(flow).extend([user("Peanuts make me very ill."), user("Our train leaves at noon."), *chatter(5)])
    assert Memory(flow).recall("food allergy") == []
    assert Memory(flow, embedder=lambda batch: [[1.0, len(text)] for text in batch]).recall("food allergy")
    memory = Memory(flow, embedder=MiniLM())  # another model's vectors are replaced
    assert texts(memory.recall("food allergy", limit=1)) == ["Peanuts make me very ill."]
    memory.add(user("Bring an umbrella."))
    assert texts(memory.recall("rain protection", limit=1)) == ["Bring an umbrella."]


def test_a_broken_embedder_is_named(flow, tmp_path):
    with pytest.raises(UsageError, match="one finite vector for each text"):
        Memory(flow, embedder=lambda batch: [1.0, 2.0]).recall("x")
    with pytest.raises(ModelError, match="cannot load"):
        MiniLM(tmp_path)


@pytest.mark.parametrize("stored", ["Montr\u00e9al", "Montre\u0301al"])
@pytest.mark.parametrize("query", ["Montr\u00e9al", "Montre\u0301al", "montreal"])
def test_an_accent_matches_however_it_is_written(memory, stored, query):
    memory.add(user("Other matters come first. " * 40 + f"The depot is in {stored}."))
    assert "Montr\u00e9al" in memory.recall(query)[0].excerpt
