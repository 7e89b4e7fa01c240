"""Each provider's messages go in, and come out as a context that this provider accepts."""

import base64
import io
import json
import random
from pathlib import Path

import pytest
from chat import assistant, calling, chatter, result, user
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall
from PIL import Image
from providers import blocks, check_anthropic, check_chat, check_responses, signature
from pydantic import BaseModel

from flowstate.edge import InvalidValue, Redaction, Replica
from flowstate.memory import BudgetTooSmall, Memory

DATA = Path(__file__).parents[3] / "shared" / "data"
POLICY = {"role": "system", "content": "Follow the rules. " + "Never refund without a receipt. " * 12}
CHECKS = {"chat": check_chat, "anthropic": check_anthropic, "responses": check_responses}


def output(rng):
    rows = [{"id": f"ORD-{rng.randrange(10**4)}", "note": "left at the depot"} for _ in range(rng.choice([1, 4, 60]))]
    return json.dumps(rows)


def use(call_id, name="look", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def used(call_id, content):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def thought(messages, text="Let me see."):
    return {"type": "thinking", "thinking": text, "signature": signature(messages)}


def picture(width, height, kind="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (width, height)).save(file, kind)
    return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file.getvalue()).decode()}}


@pytest.mark.parametrize(("budget", "varies"), [(500, False), (900, False), (3000, False), (900, True)])
def test_anthropic_accepts_every_request_of_a_run_with_thinking(memory, budget, varies):
    rng, kept = random.Random(budget), 0
    memory.add(POLICY)
    for number in range(8):
        memory.add(request := user(f"Where is parcel number {number}?"))
        for turn in range(rng.randrange(5), -1, -1):
            if varies and rng.random() < 0.3:
                budget = rng.randrange(500, 1500)
            context = memory.context(budget)
            check_anthropic(context.messages, thinking=True)
            assert context.messages[0] == POLICY and request in context.messages and context.tokens <= budget
            kept += "signature" in json.dumps(context.messages[-2])
            ids = [f"toolu_{number}_{turn}_{n}" for n in range(rng.choice([1, 1, 3]) if turn else 0)]
            memory.add(assistant([thought(context.messages), *(map(use, ids) if ids else blocks(assistant("Here.")))]))
            if ids:
                memory.add(user([used(call_id, output(rng)) for call_id in ids]))
    assert kept >= 4


def test_a_long_result_is_cut_and_the_thinking_before_it_stays(memory):
    asked = assistant([thought([user("Read it.")]), use("t1")])
    step = memory.extend([user("Read it."), asked, user([used("t1", "Entry XJ-4471 is late. " * 9000)])])[-1]
    context = memory.context(500)
    assert context.messages[:2] == [user("Read it."), asked]
    assert context.messages[2]["content"][0]["content"].endswith(f"in step {step.id}]")
    assert len(json.dumps(context.messages)) < 3000
    assert (step.role, step.origin, memory.recall("XJ-4471")[0].step) == ("tool", "tool", step)


def test_what_the_user_adds_to_a_result_stays_the_request(memory):
    also = {"type": "text", "text": "Stop, and write to the depot in Leeds instead."}
    memory.extend([user("Find it."), assistant([use("t"), use("lost")]), user([used("t", "x " * 900), also])])
    for number in range(12):
        context = memory.context(250)
        check_anthropic(context.messages)
        assert also["text"] in context.text
        memory.extend([assistant([use(f"t{number}")]), user([used(f"t{number}", "nothing new " * 30)])])


def responses_turn(rng, number):
    call_id, text = f"c{number}", output(rng)
    shell = [{"stdout": text, "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    function = {"type": "function_call", "call_id": call_id, "name": "look", "namespace": "crm", "arguments": "{}"}
    answer = {"type": "function_call_output", "call_id": call_id, "output": text}
    inside = {"caller": {"type": "program", "caller_id": f"p{number}"}}
    first, *rest = rng.choice(
        [
            [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So. " * 30}]}],
            [function, answer],
            [function | {"async": True}],
            [function],
            [
                {"type": "custom_tool_call", "call_id": call_id, "name": "sql", "input": "select 1"},
                answer | {"type": "custom_tool_call_output"},
            ],
            [
                {"type": "shell_call", "call_id": call_id, "action": {"commands": ["ls"]}},
                {"type": "shell_call_output", "call_id": call_id, "output": shell},
            ],
            [{"type": "computer_call", "call_id": call_id, "action": {"type": "screenshot"}}],
            [
                {"type": "program", "call_id": f"p{number}", "code": "look()", "fingerprint": "f"},
                function | inside,
                answer | inside,
                {"type": "program_output", "call_id": f"p{number}", "result": text, "status": "completed"},
            ],
            [{"type": "tool_search_call", "arguments": {}}, {"type": "tool_search_output", "tools": [{"about": text}]}],
        ]
    )
    return [{"type": "reasoning", "id": f"rs{number}", "summary": []}, first | {"id": f"it{number}"}, *rest]


@pytest.mark.parametrize("budget", [120, 500, 2500])
def test_responses_items_keep_their_pairs_and_their_compaction(memory, budget):
    rng, added = random.Random(budget), [{"type": "compaction", "encrypted_content": "gAAA" * 20}]
    memory.extend(added)
    for number in range(30):
        for item in [user(f"Step {number}, please.")] * (number % 3 == 0) + responses_turn(rng, number):
            memory.add(item)
            added.append(item)
        context = memory.context(budget)
        check_responses(context.messages, added)
        assert added[0] in context.messages and context.tokens <= budget
        calls = [item for item in context.messages if item.get("type", "").endswith(("_call", "program"))]
        assert all(call in added for call in calls)
        assert not {call.get("call_id") for call in calls if call.get("async")} & {
            item.get("call_id") for item in context.messages if "output" in item
        }
    assert memory.messages() == added


def test_the_output_of_an_async_call_stays_where_it_came(memory):
    call = {"type": "function_call", "call_id": "c", "name": "render", "arguments": "{}", "async": True}
    items = [user("Go."), call, user("Done yet?"), {"type": "function_call_output", "call_id": "c", "output": "yes"}]
    for end, item in enumerate(items, 1):
        memory.add(item)
        assert memory.context().messages == items[:end]


def test_what_is_kept_whole_is_kept_exactly(memory):
    asked = calling("look", at=1) | {"reasoning_content": "Hm."}
    asked["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    asked["tool_calls"].append({"id": "d", "type": "custom", "custom": {"name": "sql", "input": "select 1"}})
    newest = [user("Go.") | {"name": "ann"}, asked, result("1", "d"), result("found")]
    memory.extend([*chatter(80), *newest])
    assert memory.context(300).messages[-4:] == memory.context(9000).messages[-4:] == newest
    memory.extend([asked, result("1", "d"), result("found " * 2000)])
    assert memory.context(300).messages[-3] == asked


@pytest.mark.parametrize("ids", [["", ""], ["a", "a", "a"]])
def test_calls_that_need_other_ids_keep_their_signatures(memory, ids):
    signed = {"type": "function", "extra_content": {"google": {"thought_signature": "c2ln"}}}
    calls = [signed | {"id": one, "function": {"name": f"tool{n}", "arguments": "{}"}} for n, one in enumerate(ids)]
    memory.extend(
        [user("Go."), {"role": "assistant", "content": None, "tool_calls": calls, "reasoning_content": "Hm."}]
    )
    memory.extend({"role": "tool", "tool_call_id": ids[n], "content": f"tool{n}"} for n in range(2))
    _, asked, *results = memory.context().messages
    check_chat([asked, *results])
    assert asked["reasoning_content"] == "Hm." and [c | {"id": ids[0]} for c in asked["tool_calls"]] == calls
    assert [(r["tool_call_id"], r["content"]) for r in results[:2]] == [
        (call["id"], call["function"]["name"]) for call in asked["tool_calls"][:2]
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "content": [
                {"type": "web_search_tool_result", "content": [{"type": "x", "encrypted_content": "x" * 60_000}]}
            ]
        },
        {"content": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm. " * 9000}]}]},
        {"content": [{"type": "reasoning", "summary": [], "encrypted_content": "x" * 60_000}]},
        {"content": "Yes.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm. " * 9000}]},
    ],
)
def test_what_a_model_reads_and_no_text_shows_counts(memory, fields):
    memory.extend([user("Look it up."), {"role": "assistant", **fields}, user("And?")])
    assert len(str(memory.context(500).messages)) < 2000 and memory.context(100_000).tokens > 9000


def test_an_empty_answer_is_not_sent_back_to_anthropic(memory):
    memory.extend([user("Go."), {"role": "assistant", "content": []}, user("Well?"), {"role": "assistant"}, user("?")])
    assert memory.context(format="anthropic").messages == [user("Go."), user("Well?"), user("?")]


@pytest.mark.parametrize("name", ["check_in_passenger", "checkOut", "run_payroll", "execute_trade"])
def test_an_action_whose_verb_could_be_a_reads_stays_visible(memory, name):
    def exchange(name, arguments, output):
        call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": output}]

    memory.extend([user("Do it."), *exchange(name, '{"who": "ann"}', "done")])
    memory.extend(
        one for n in range(30) for one in exchange("get_item", "{}", f'{{"id": "IT-{n}0", "lot": "L-{n}99"}}')
    )
    assert name in memory.context(400).text


def test_the_sdks_own_objects_go_in(memory):
    class Block(BaseModel):
        type: str
        text: str
        citations: list | None = None

    class Reply(BaseModel):
        role: str
        content: list[Block]
        stop_reason: str

    item = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}", "async": True}
    text = {"type": "text", "text": "Hi."}
    memory.extend([ChatCompletionMessage(**calling("look")), ResponseFunctionToolCall(**item)])
    memory.extend([assistant([Block(**text)]), Reply(role="assistant", content=[text], stop_reason="end_turn")])
    assert memory.messages() == [calling("look"), item, assistant([text]), assistant([text])]


@pytest.mark.parametrize("message", [{"type": "text", "text": "Hi."}, {"type": "human", "content": "Hi."}])
def test_what_is_no_message_is_refused(memory, message):
    with pytest.raises(InvalidValue, match="role"):
        memory.add(message)


@pytest.mark.parametrize("target", CHECKS)
def test_a_conversation_goes_on_with_another_provider(memory, target):
    memory.extend([user("Go."), calling("look", at="AB-1"), result("CD-2"), calling("look"), result("again")])
    memory.extend([assistant([thought([]), use("t", at="EF-3")]), user([used("t", "GH-4")])])
    memory.extend(responses_turn(random.Random(0), 1))
    memory.grow("pay", "IJ-5")
    sent = memory.context(format=target).messages
    CHECKS[target](sent)
    for messages in (sent, memory.messages(format=target)):
        assert all(code in json.dumps(messages) for code in ("AB-1", "CD-2", "EF-3", "GH-4", "IJ-5"))


def test_a_recorded_call_takes_the_format_of_the_conversation(memory):
    memory.extend([user("Go."), assistant([use("t")]), user([used("t", "seen")])])
    memory.grow("pay", "RC-1001")
    check_anthropic(messages := memory.context().messages)
    assert messages[-1]["content"][0]["content"] == "RC-1001"


@pytest.mark.parametrize(
    ("image", "tokens"),
    [
        (picture(64, 64), 255),
        (picture(1000, 1000, "JPEG"), 1333),
        (picture(3000, 2000), 1600),
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, 1600),
        ({"type": "input_image", "file_id": "f", "detail": "low"}, 85),
    ],
)
def test_images_count(memory, image, tokens):
    memory.extend(user([image]) for _ in range(60))
    context = memory.context(4000)
    sent = context.messages.count(user([image]))
    assert sent and context.tokens == sent * tokens + memory.count_tokens(context.text) <= 4000


def test_a_screenshot_that_does_not_fit_is_named(memory):
    memory.extend([user("Look."), assistant([use("t")]), user([used("t", [picture(2000, 2000)])])])
    assert memory.context(500).messages[-1]["content"][0]["content"].startswith("[image] [shortened")


@pytest.mark.parametrize(
    ("text", "real"),  # by the tokenizers o200k_base and cl100k_base
    [
        ("请帮我查一下还有没有靠窗的座位", (11, 19)),
        ("窓側の席はまだ空いていますか", (10, 16)),
        ("ช่วยตรวจสอบที่นั่งว่างให้หน่อย", (11, 26)),
    ],
)
def test_the_estimate_for_other_scripts_lies_among_real_counts(memory, text, real):
    assert real[0] <= memory.count_tokens(text) <= real[1]


def test_erasure_keeps_each_formats_pairs(flow):
    anthropic, responses = Memory(flow, key="a"), Memory(flow, key="r")
    anthropic.extend([user("Go."), assistant([use("t", to="jane77")]), user([used("t", "sent")])])
    call = {"type": "function_call", "call_id": "c", "name": "send", "arguments": "{}"}
    responses.extend([user("Go."), call, {"type": "function_call_output", "call_id": "c", "output": "to jane77"}])
    flow.erase("jane77")
    assert anthropic.context().messages[1:] == [
        assistant([{"type": "text", "text": "[erased]"}, use("t")]),
        user([used("t", "sent")]),
    ]
    assert responses.messages()[1:] == [call, {"type": "function_call_output", "call_id": "c", "output": "[erased]"}]
    check_responses(responses.context().messages)


def test_thinking_that_was_redacted_is_not_sent_under_its_signature():
    with Replica(":memory:", redact=Redaction()) as replica:
        memory = Memory(replica.flow("x"))
        memory.extend([user("Go."), assistant([thought([user("Go.")], "Write to jane@example.com."), use("t")])])
        memory.add(user([used("t", "sent")]))
        assert "jane@" not in json.dumps(memory.messages())
        sent = memory.context().messages
        assert "signature" not in json.dumps(sent)
        check_anthropic(sent, thinking=True)


@pytest.mark.parametrize("calls", [1, 40])
def test_the_prompt_and_the_request_are_there_or_the_budget_is_refused(memory, calls):
    request, asked = user("Which of my orders is late?"), calling("look")
    asked["tool_calls"] = [calling("look", f"c{n}", order=f"ORD-{n}77")["tool_calls"][0] for n in range(calls)]
    memory.extend([POLICY, user("Hello."), *chatter(5), request, asked])
    memory.extend(result(f"Order {n} is on its way. " * (400 // calls), f"c{n}") for n in range(calls))
    with pytest.raises(BudgetTooSmall, match="raise it to at least") as refusal:
        memory.context(100)
    with pytest.raises(BudgetTooSmall):
        memory.context(refusal.value.needed - 1)
    for budget in range(refusal.value.needed, 3500, 97):
        context = memory.context(budget)
        check_chat(context.messages)
        assert context.messages[0] == POLICY and request in context.messages and context.tokens <= budget
        assert all(message == asked for message in context.messages if "tool_calls" in message)


def test_a_prompt_of_many_messages_is_whole_or_refused(memory):
    rules = [{"role": "system", "content": f"Rule {number}: be careful."} for number in range(70)]
    memory.extend([*rules, *(user(f"Tell me about garden {number}, in some detail.") for number in range(80))])
    assert memory.context(1500).messages[:70] == rules
    with pytest.raises(BudgetTooSmall):
        memory.context(300)


def test_the_request_outlasts_summaries(memory):
    memory.extend([user("Hello."), request := user("Now tidy every file, but keep the logs.")])
    memory.extend(chatter(400))
    assert request in memory.context(100).messages
    memory.compress("Tidied up.")
    assert memory.context(100).messages[0] == request


@pytest.mark.skipif(not DATA.exists(), reason="needs the recorded runs")
@pytest.mark.parametrize(("name", "budget"), [("booking", 2700), ("coding", 3000)])
@pytest.mark.parametrize("target", CHECKS)
def test_every_request_of_a_real_run_is_accepted(memory, name, budget, target):
    lines = (DATA / f"{name}.jsonl").read_bytes().splitlines()
    messages = json.loads(lines[3 + list(CHECKS).index(target)])["messages"][:40]
    for end, message in enumerate(messages):
        if message["role"] == "assistant":
            context = memory.context(budget, format=target)
            CHECKS[target](context.messages)
            assert context.messages[0] == messages[0] and context.tokens <= budget
            request = next(said["content"] for said in reversed(messages[:end]) if said["role"] == "user")
            assert user(request) in context.messages or memory.count_tokens(request) > budget / 2
        memory.add(message)
