import json
from pathlib import Path

import pytest
from chat import assistant, chatter, completion, endpoint, user

from flowstate.edge import UsageError
from flowstate.memory import Memory, ModelError, OpenAISummariser, Step, SummaryRequest
from flowstate.memory.summaries import extract, validate

DATA = Path(__file__).parents[3] / "shared" / "data"
SOURCE = {"order": {"order_id": "ORD-48213", "code": "IFOYYZ"}, "total": 1200.5, "log": "see\nsrc/app.py"}
STEPS = [Step("0-a", "message", "tool", {"role": "tool", "content": json.dumps(SOURCE)})]


@pytest.mark.parametrize(
    "summary",
    ["Order ORD-48213 (IFOYYZ) cost $1,200.50.", "1. Edit app.py\n2. And/or src/app.py", "order.order_id=ORD-48213"],
)
def test_the_validator_accepts_what_the_steps_say(summary):
    assert validate(summary, STEPS) == []


@pytest.mark.parametrize("invented", ["ORD-48214", "ORD-4821", "IFOYYX", "1200", "7", "src/main.py", "a@example.com"])
def test_the_validator_names_what_they_do_not(invented):
    assert validate(f"It was {invented}, it seems.", STEPS) == [f"{invented} appears nowhere in the steps"]


@pytest.mark.skipif(not DATA.exists(), reason="needs the recorded runs")
@pytest.mark.parametrize("name", ["booking", "coding"])
def test_the_default_summary_of_real_runs_passes_the_default_validator(name):
    for line in (DATA / f"{name}.jsonl").read_bytes().splitlines()[::9]:
        messages = json.loads(line)["messages"][1:40]
        steps = [Step(str(n), "message", "user" if m["role"] == "user" else "agent", m) for n, m in enumerate(messages)]
        summary = extract(SummaryRequest("", steps))
        assert validate(summary, steps) == []
        assert messages[0]["content"][:15] in summary


def test_a_model_hears_why_its_summary_was_rejected(flow):
    answers = iter(["Receipt RC-9999.", "Receipt RC-1001."])
    with endpoint(lambda body: completion(assistant(next(answers)))) as (url, requests):
        memory = Memory(flow, summariser=OpenAISummariser(url, "small", api_key="secret"))
        memory.begin("Pay the bill")
        memory.grow("pay", {"receipt": "RC-1001"})
        assert memory.compress().text == "Receipt RC-1001."
    first, second = requests
    assert (first["path"], first["key"], first["model"]) == ("/v1/chat/completions", "Bearer secret", "small")
    assert "Pay the bill" in first["messages"][1]["content"]
    assert "RC-1001" in first["messages"][1]["content"]
    assert "RC-9999 appears nowhere" in second["messages"][1]["content"]


def test_a_summariser_that_keeps_inventing_gives_way_to_an_extract(flow):
    memory = Memory(flow, summariser=lambda request: "Receipt RC-9999.")
    memory.grow("pay", {"receipt": "RC-1001"})
    assert '"receipt": "RC-1001"' in memory.compress().text


@pytest.mark.parametrize("reply", [500, 302, b"<html>", {"choices": []}, completion(assistant(None))])
def test_a_broken_endpoint_fails_compress_but_loses_no_message(flow, reply, caplog):
    with endpoint(lambda body: reply) as (url, requests):
        memory = Memory(flow, summariser=OpenAISummariser(url, "small"))
        memory.extend([user("Hello"), *chatter(70)])
        with pytest.raises(ModelError, match=url):
            memory.compress()
    assert len(requests) == 2
    assert len(memory.messages()) == 71
    assert "the summariser failed" in caplog.text


def test_an_endpoint_must_be_http():
    with pytest.raises(UsageError, match="http"):
        OpenAISummariser("localhost:11434", "small")
