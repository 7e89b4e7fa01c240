"""What a context that cannot hold everything still says, and what it costs."""

import itertools
import json
import random

import pytest
from chat import assistant, calling, result, user

from flowstate.memory import Memory


def parcel(rng, **more):
    scans = [{"depot": f"DEP{rng.randrange(999)}", "hour": rng.randrange(24)} for _ in range(6)]
    return result({**more, "scans": scans, "note": "handled with the usual care"})


def support(rng, orders):
    for _ in range(orders):
        order = f"ORD-{rng.randrange(10**6)}"
        yield from (user(f"Where is {order}?"), calling("track", order=order), parcel(rng), assistant("On its way."))


@pytest.mark.parametrize("earlier", [0, 200])
def test_a_context_mostly_grows_by_appending_and_a_restart_gives_the_same(flow, earlier):
    memory, sent = Memory(flow), []
    memory.extend(support(random.Random(0), earlier))
    for message in support(random.Random(1), 30):
        if message["role"] == "assistant":
            sent.append(memory.context(2500))
            if len(sent) % 30 == 0:
                assert Memory(flow).context(2500) == sent[-1]
        memory.add(message)
    repeated = [
        sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a.text, b.text, strict=False)))
        for a, b in itertools.pairwise(sent)
    ]
    assert max(context.tokens for context in sent) > 2300
    assert sum(repeated) > 0.8 * sum(len(context.text) for context in sent)


@pytest.mark.parametrize("later", [3, 40])
def test_what_was_done_stays_with_its_latest_outcome(memory, later):
    rng = random.Random(later)
    memory.extend([user("Sort out my parcels."), calling("get_parcel", parcel="PX-7001"), parcel(rng, status="due")])
    memory.extend([calling("cancel_parcel", parcel="PX-7001"), parcel(rng, status="cancelled")])
    memory.extend([calling("redirect", parcel="PX-7002", to="Leeds"), result("Error: the depot is closed")])
    memory.extend([calling("redirect", parcel="PX-7002", to="York"), parcel(rng, status="redirected")])
    memory.extend([calling("send_parcel", to="Hull"), parcel(rng, parcel="PX-7003")])
    memory.extend([calling("refund", parcel="PX-7004"), result({"parcel": "PX-7004", "error": "too late"})])
    memory.extend(support(rng, later))
    for budget in range(60, 700, 45):
        text = memory.context(budget).text
        assert "get_parcel" not in text or "cancelled" in text
        assert "the depot is closed" not in text or "redirected" in text
        assert "refund" not in text or "too late" in text
        assert budget < 450 or all(said in text for said in ('"cancelled"', '"redirected"', "PX-7003", "too late"))


def test_a_declared_side_effect_counts_whatever_the_tool_is_called(memory):
    for number in range(30):
        memory.grow("use it", {"ticket": f"TK-{number}77"}, side_effects=number == 3)
    assert "TK-377" in memory.context(150).text


def test_an_excerpt_of_json_is_json_with_nothing_invented(memory):
    record = {"id": "PX-7001", "price": 12.5, "to": {"city": "York", "zip": "YO1-7HH"}, "terms": "small print " * 900}
    memory.extend([calling("get_parcel"), result(record)])
    excerpts = {memory.context(budget).messages[-1]["content"] for budget in range(70, 150, 5)}
    assert len(excerpts) > 2
    for excerpt in excerpts:
        shown = json.loads(excerpt.partition(" … [shortened")[0])
        assert shown.pop("to", {}).items() <= record["to"].items()
        assert all(value == record[key] for key, value in shown.items() if key != "terms")


def test_long_arguments_are_never_shortened_inside_a_call(memory):
    memory.extend([user("Save it."), calling("write", path="a/b.py", text="x = 1\n" * 900), result("Saved 900 lines.")])
    context = memory.context(200)
    assert not any("tool_calls" in message for message in context.messages)
    assert all(part in context.text for part in ("write", "a/b.py", "Saved 900 lines.", "[shortened"))
