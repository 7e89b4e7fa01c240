"""The BaseStore, with LangGraph's InMemoryStore as the oracle."""

import asyncio
import random
import time
from datetime import datetime
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from traces import traces

from flowstate.edge import DELETE, Atomic, InvalidValue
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
        PutOp(USER, "bad", {}, ttl=-5),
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


def change(store, **fields):
    store.put(USER, "profile", store.get(USER, "profile").value | fields)


def pair(sim, **profile):
    a, b = FlowStateStore(sim["a"]), FlowStateStore(sim["b"])
    a.put(USER, "profile", profile)
    sim.settle()
    return a, b


def sides(store):
    return [{side.author: side.value for side in found} for found in store.conflicts().values()]


def test_fields_that_were_changed_apart_merge(sim):
    a, b = pair(sim, name="Ada", old=1, home={"city": "Rome", "zip": 1})
    a.put(USER, "profile", {"name": "Ada", "allergy": "nuts", "home": {"city": "Oslo", "zip": 1}})
    change(b, seat="aisle", home={"city": "Rome", "zip": 2})
    sim.settle()
    merged = {"name": "Ada", "allergy": "nuts", "seat": "aisle", "home": {"city": "Oslo", "zip": 2}}
    assert a.get(USER, "profile").value == b.get(USER, "profile").value == merged and not a.conflicts()
    assert len(b.search(USER, filter={"allergy": "nuts", "seat": "aisle"})) == 1


def test_a_put_spares_what_arrived_since_its_get(sim):
    a, b = pair(sim, seat="any", meal="any")
    read = a.get(USER, "profile").value
    change(b, allergy="nuts", seat="aisle", meal="fish")
    sim.settle()
    a.put(USER, "profile", read | {"meal": "vegan"})
    sim.settle()
    merged = {"seat": "aisle", "allergy": "nuts"}
    assert sides(b) == [{"a": merged | {"meal": "vegan"}, "b": merged | {"meal": "fish"}}]


def test_a_conflict_stays_through_ordinary_puts_until_its_sides_were_seen(sim):
    a, b = pair(sim, seat="any")
    change(a, seat="aisle"), change(b, seat="window")
    sim.settle()
    assert sides(a) == [{"a": {"seat": "aisle"}, "b": {"seat": "window"}}]
    change(a, meal="fish")
    FlowStateStore(sim["a"]).put(USER, "profile", a.get(USER, "profile").value | {"meal": "vegan"})
    sim.settle()
    assert sides(b) == [{"a": {"seat": "aisle", "meal": "vegan"}, "b": {"seat": "window", "meal": "vegan"}}]
    b.put(USER, "profile", {"seat": "aisle", "meal": "vegan"})
    sim.settle()
    assert (a.conflicts(), a.get(USER, "profile").value) == ({}, {"seat": "aisle", "meal": "vegan"})


def test_items_of_the_release_merge_too(sim):
    for name, value in ("a", {"allergy": "nuts"}), ("b", {"seat": "aisle"}):
        now = datetime.now().astimezone()
        item = Atomic({"value": {"name": "Ada"} | value, "created_at": now, "updated_at": now})
        sim[name].flow("langgraph/store").update({("items", "users.ada", "profile"): item})
    sim.settle()
    store = FlowStateStore(sim["a"])
    change(store, name="Ada L.")
    assert store.get(USER, "profile").value == {"name": "Ada L.", "allergy": "nuts", "seat": "aisle"}
    assert not store.conflicts()


def test_no_value_goes_unless_a_writer_had_read_it(sim):
    rng, stores, standing = random.Random(8), {name: FlowStateStore(sim[name]) for name in "abc"}, set()
    for number in range(80):
        name, field = rng.choice("abc"), rng.choice("xyz")
        if rng.random() < 0.2:
            stores[name] = FlowStateStore(sim[name])
        item = stores[name].get(USER, "profile")
        value = item.value if item else {}
        if rng.random() < 0.3:
            sim.settle()
        standing.discard((field, value.pop(field, None)))
        if rng.random() < 0.8:
            standing.add((field, value.setdefault(field, number)))
        stores[name].put(USER, "profile", value)
    sim.settle()
    for store in stores.values():
        values = [side.value for found in store.conflicts().values() for side in found]
        assert {pair for value in [*values, store.get(USER, "profile").value] for pair in value.items()} == standing
        assert store.get(USER, "profile").value == stores["a"].get(USER, "profile").value


def test_filters_follow_dots_and_groups_and_refuse_what_is_unknown(replica):
    ours = FlowStateStore(replica)
    with pytest.raises(InvalidValue, match=r"\$regex"):
        ours.search(USER, filter={"user": {"tier": {"$regex": "g"}}})
    with pytest.raises(InvalidValue, match="takes a list"):
        ours.search(USER, filter={"$or": {"n": 1}})

    def found(store, wanted):
        return "".join(sorted(item.key for item in store.search(USER, filter=wanted)))

    for key, tier, age in ("a", "gold", 30), ("b", "gold", 50), ("c", "tin", 50):
        ours.put(USER, key, {"user": {"tier": tier, "age": age}})
    ours.put(USER, "d", {"user.tier": "gold"})
    assert (found(ours, {"user.tier": "gold"}), found(ours, {"user.age": {"$gt": 40}})) == ("abd", "bc")
    assert found(ours, {"$or": [{"user.tier": "tin"}, {"user": {"age": 30}}]}) == "ac"
    assert found(ours, {"$and": [{"user.age": {"$in": [50]}}, {"user.tier": {"$nin": ["tin"]}}]}) == "b"


def test_an_item_expires_unless_it_is_read_and_then_goes_from_the_disk(replica, tmp_path, monkeypatch):
    def after(minutes):
        monkeypatch.setattr("time.time", lambda: started + 60 * minutes)

    started = time.time()
    store = FlowStateStore(replica, ttl={"default_ttl": 10})
    store.put(("gone",), "k", {"to": "quillzebrowski"})
    store.put(USER, "read", {})
    store.put(USER, "kept", {}, ttl=None)
    after(9)
    assert store.get(USER, "read") and store.get(("gone",), "k", refresh_ttl=False)
    after(11)
    assert store.get(("gone",), "k") is None and store.list_namespaces() == [USER]
    assert {item.key for item in store.search((), refresh_ttl=False)} == {"read", "kept"}
    assert traces(tmp_path, "quillzebrowski") and store.sweep_ttl() == 1 and not traces(tmp_path, "quillzebrowski")
    after(20)
    assert [item.key for item in store.search(())] == ["kept"]


@pytest.mark.parametrize(("reads", "at"), [(False, 1), (False, 3), (True, 1)])
def test_a_put_that_is_no_edit_of_a_read_means_every_field(fleet, reads, at):
    a, b = pair(fleet, on=True, at=1)
    if reads:
        a.get(USER, "profile")
    change(b, on=False)
    fleet.settle()
    a.put(USER, "profile", {"on": True, "at": at})
    assert a.get(USER, "profile").value == {"on": True, "at": at}
    assert sides(a) == [{"a": {"on": True, "at": at}, "b": {"on": False, "at": at}}]
