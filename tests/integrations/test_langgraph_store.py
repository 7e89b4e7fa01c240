"""The BaseStore, with LangGraph's InMemoryStore as the oracle."""

import asyncio
import random
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore

from flowstate.edge import DELETE, InvalidValue
from flowstate.integrations.langgraph import FlowStateStore
from flowstate.simulations import Simulation

USER = ("users", "ada")


def letters(texts):
    return [[text.count(letter) for letter in "abc"] for text in texts]


INDEX = {"dims": 3, "embed": letters, "fields": ["text", "tags[*]"]}


def test_random_operations_match_the_reference_store(replica):
    rng, ours, reference = random.Random(3), FlowStateStore(replica), InMemoryStore()
    filters = [None, {"n": 2}, {"n": {"$gte": 1, "$lt": 3}}, {"n": {"$ne": 0}}, {"deep": {"tags": ["x"]}}]
    for _ in range(150):
        namespace, key = tuple(rng.choices("ab", k=rng.randint(1, 3))), rng.choice(["k", "", "a.b"])
        value = {"n": rng.randrange(4), "deep": {"tags": [rng.choice("xy")]}} if rng.random() < 0.7 else None
        prefix, wanted, seen = namespace[: rng.randrange(3)], rng.choice(filters), []
        for store in (ours, reference):
            store.batch([PutOp(namespace, key, value)])
            found = store.search(prefix, filter=wanted, limit=100)
            item = store.get(namespace, key)
            seen.append((item and item.value, {(each.namespace, each.key): each.value for each in found}))
        assert seen[0] == seen[1]
    for options in ({}, {"prefix": ("a", "*")}, {"suffix": ("b",), "max_depth": 2}, {"offset": 2, "limit": 3}):
        filled = InMemoryStore()  # the reference goes on listing a namespace that was emptied
        filled.batch([PutOp(item.namespace, item.key, item.value) for item in reference.search((), limit=100)])
        assert ours.list_namespaces(**options) == filled.list_namespaces(**options) != []


def test_numbers_in_text_are_ordered_as_numbers_and_other_text_as_text(replica):
    ours, reference = FlowStateStore(replica), InMemoryStore()

    def found(store, wanted):
        return {item.key for item in store.search(USER, filter={"n": wanted})}

    for store in (ours, reference):
        store.batch([PutOp(USER, repr(n), {"n": n}) for n in ("10", "9", "-1.5", 10, 9.5)])
    for wanted in ({name: n} for name in ("$gt", "$gte", "$lt", "$lte", "$eq", "$ne") for n in (5, "9", 10)):
        assert found(ours, wanted) == found(reference, wanted)
    ours.put(USER, "day", {"n": "2026-05-01"})
    assert "day" in found(ours, {"$gt": "2026-04-30"}) - found(ours, {"$gt": 5})


def test_semantic_search_ranks_by_the_best_field(replica):
    async def embed(texts):
        return letters(texts)

    store = FlowStateStore(replica, index=INDEX)
    store.put(USER, "mixed", {"text": "ab"})
    store.put(USER, "tagged", {"text": "c", "tags": ["b", "aaa"]})
    store.put(USER, "unindexed", {"text": "a"}, index=False)
    store.put(USER, "changed", {"text": "a"})
    later = FlowStateStore(replica, index={**INDEX, "embed": embed})
    asyncio.run(later.aput(USER, "changed", {"text": "b"}))
    for found in (store.search(USER, query="a"), asyncio.run(later.asearch(USER, query="a"))):
        scores = [(item.key, item.score and round(item.score, 2)) for item in found]
        assert scores == [("tagged", 1), ("mixed", 0.71), ("changed", 0), ("unindexed", None)]
    assert [item.key for item in store.search(USER, query="a", offset=1, limit=1)] == ["mixed"]
    changed = store.get(USER, "changed")
    assert changed.created_at < changed.updated_at


@pytest.mark.parametrize(
    "bad",
    [
        PutOp(USER, "bad", {"x": object()}),
        PutOp(USER, "bad", "text"),
        PutOp(USER, "bad", {}, ttl=5),
        PutOp(USER, "bad", {"text": "of another size"}),
        "put",
    ],
)
def test_a_batch_with_a_bad_put_stores_nothing(replica, bad):
    store = FlowStateStore(replica, index={**INDEX, "dims": 4})
    with pytest.raises(InvalidValue):
        store.batch([PutOp(USER, "good", {"x": 1}), bad])
    assert store.search(()) == []


def test_what_a_graph_remembers_reaches_other_devices_and_conflicts_show():
    def remember(state, *, store):
        store.put(USER, "seat", {"is": state["seat"]})
        store.put(USER, "meal", {"is": "vegan"})
        store.put(USER, state["seat"], {})

    with Simulation(devices=["a", "b"], seed=1) as sim:
        a, b = FlowStateStore(sim["a"]), FlowStateStore(sim["b"])
        a.put(USER, "note", {"is": "old"})
        sim.settle()
        builder = StateGraph(TypedDict("State", {"seat": str})).add_node(remember).add_edge(START, "remember")
        builder.compile(store=a).invoke({"seat": "aisle"})
        builder.compile(store=b).invoke({"seat": "window"})
        a.delete(USER, "note")
        b.put(USER, "note", {"is": "new"})
        sim.settle()
        assert a.search(USER) == b.search(USER)
        assert {item.key for item in a.search(USER)} == {"seat", "meal", "note", "aisle", "window"}
        assert {key: {side.author: side.value for side in sides} for (_, key), sides in a.conflicts().items()} == {
            "seat": {"a": {"is": "aisle"}, "b": {"is": "window"}},
            "note": {"a": DELETE, "b": {"is": "new"}},
        }
        a.put(USER, "seat", {"is": "aisle"})
        a.delete(USER, "note")
        sim.settle()
        assert (b.conflicts(), b.get(USER, "seat").value, b.get(USER, "note")) == ({}, {"is": "aisle"}, None)
