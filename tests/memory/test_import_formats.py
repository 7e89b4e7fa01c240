"""One conversation, written as each program writes it, reads as the same steps."""

import copy
import json
import random

import pytest
from chat import assistant, user
from langchain_core import messages as lc
from langchain_core.load import dumpd
from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock

from flowstate.cli import main
from flowstate.edge import Replica
from flowstate.memory import InvalidTranscript, Memory, read_transcripts

ASK, THOUGHT, SEEN, DONE = "Is the gate shut?", "I will look.", "gate: öffen", "It is open."
ARGUMENTS = {"command": "gatectl show"}
STATED = json.dumps(ARGUMENTS)
CALL = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": STATED}}


def text(words, kind="text"):
    return [{"type": kind, "text": words}]


def responses_items():
    return [
        {"type": "message", "role": "user", "content": text(ASK, "input_text")},
        {"type": "reasoning", "id": "rs_1", "summary": text("Ask the controller.", "summary_text")},
        {"type": "message", "role": "assistant", "content": text(THOUGHT, "output_text")},
        {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "bash", "arguments": STATED},
        {"type": "function_call_output", "call_id": "c1", "output": SEEN},
        {"type": "message", "role": "assistant", "content": text(DONE, "output_text")},
    ]


def codex_log(items):
    lines = [{"type": "session_meta", "payload": {"id": "s"}}, {"type": "turn_context", "payload": {"cwd": "/"}}]
    lines.append({"type": "event_msg", "payload": {"type": "user_message", "message": ASK}})
    return lines + [{"type": "response_item", "payload": item} for item in items]


def entry(uuid, parent, role, content, reply=None, **more):
    message = {"role": role, "content": content, **({"id": reply} if reply else {})}
    return {"type": role, "uuid": uuid, "parentUuid": parent, "sessionId": "s", "message": message, **more}


def use(call_id):
    return [{"type": "tool_use", "id": call_id, "name": "bash", "input": ARGUMENTS}]


def answer(call_id, content=SEEN):
    return [{"type": "tool_result", "tool_use_id": call_id, "content": content}]


def node(parent, role, content, name=None, recipient="all"):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    message = {"author": {"role": role, "name": name}, "content": content, "recipient": recipient}
    return {"parent": parent, "message": message}


def langchain_messages():
    calls = [{"id": "c1", "name": "bash", "args": ARGUMENTS}]
    acting = lc.AIMessage(text(THOUGHT) + use("c1"), tool_calls=calls)
    return [lc.HumanMessage(ASK), acting, lc.ToolMessage(SEEN, tool_call_id="c1"), lc.AIMessage(DONE)]


def llamaindex_messages():
    made = ToolCallBlock(tool_call_id="c1", tool_name="bash", tool_kwargs=ARGUMENTS)
    messages = [
        ChatMessage(ASK),
        ChatMessage(role="assistant", blocks=[TextBlock(text=THOUGHT), made], additional_kwargs={"tool_calls": [CALL]}),
        ChatMessage(SEEN, role="tool", additional_kwargs={"tool_call_id": "c1"}),
        ChatMessage(DONE, role="assistant"),
    ]
    return [message.model_dump(mode="json") for message in messages]


def letta_messages():
    returned = {"tool_call_id": "c1", "status": "success", "func_response": SEEN}
    return [
        {"role": "user", "content": text(json.dumps({"type": "user_message", "message": ASK, "time": "noon"}))},
        {"role": "assistant", "content": text(THOUGHT), "tool_calls": [CALL], "tool_returns": []},
        {"role": "tool", "content": text(SEEN), "tool_call_id": "c1", "tool_returns": [returned]},
        {"role": "assistant", "content": text(DONE), "tool_calls": None},
    ]


def fenced(language):
    return [user(ASK), assistant(f"{THOUGHT}\n```{language}\ngatectl show\n```"), user(SEEN), assistant(DONE)]


SAMPLES = {
    "mini-swe-agent-version": {"info": {"mini_version": "1.0"}, "messages": fenced("bash")},
    "swe-agent-no-steps": {"environment": "swe_main", "info": {}, "history": fenced("")},
    "responses-run": {"object": "response", "input": responses_items()[:-1], "output": responses_items()[-1:]},
    "chat-completion": {
        "messages": [
            {"role": "user", "content": "", "parts": text(ASK)},
            assistant([*text(THOUGHT), {"type": "tool_use", "id": "c1", "name": "bash", "parameters": ARGUMENTS}]),
            user([{"type": "tool_result", "tool_use_id": "c1", "result": SEEN}]),
        ],
        "choices": [{"message": {"role": "assistant", "content": None, "audio": {"transcript": DONE}}}],
    },
    "responses": responses_items(),
    "responses-exchange": {
        "request": {"input": responses_items()[:-1]},
        "response": {"object": "response", "error": None, "output": responses_items()[-1:]},
    },
    "codex": codex_log(responses_items()),
    "codex-early": [{"id": "s", "timestamp": "noon"}, {"record_type": "state"}, *responses_items()],
    "claude-code": [
        {"type": "summary", "summary": "Gate", "leafUuid": "e"},
        entry("a", None, "user", ASK),
        entry("b", "a", "assistant", text(THOUGHT), "m1"),
        entry("c", "b", "assistant", use("c1"), "m1"),
        entry("d", "c", "user", answer("c1")),
        entry("x", "d", "assistant", text("An answer that was taken back."), "m2"),
        entry("e", "d", "assistant", text(DONE), "m3"),
    ],
    "chatgpt": [
        {
            "id": "s",
            "current_node": "e",
            "mapping": {
                "e": node("d", "assistant", DONE),
                "root": {"parent": None, "message": None},
                "s": node("root", "system", ""),
                "a": node("s", "user", ASK),
                "b": node("a", "assistant", THOUGHT),
                "c": node("b", "assistant", {"content_type": "code", "text": STATED}, recipient="bash"),
                "d": node("c", "tool", {"content_type": "execution_output", "text": SEEN}, name="bash"),
                "x": node("d", "assistant", "An answer that was made again."),
            },
        }
    ],
    "sharegpt": [
        {
            "conversations": [
                {"from": "human", "value": ASK},
                {"from": "gpt", "value": THOUGHT},
                {"from": "function_call", "value": json.dumps({"name": "bash", "arguments": ARGUMENTS})},
                {"from": "observation", "value": SEEN},
                {"from": "gpt", "value": DONE},
            ],
            "tools": "[]",
        }
    ],
    "langchain": lc.messages_to_dict(langchain_messages()),
    "langchain-dumpd": {"messages": dumpd(langchain_messages())},
    "llamaindex": {"store": {"s": llamaindex_messages()}, "class_name": "SimpleChatStore"},
    "openhands": [
        {"id": 0, "source": "user", "action": "message", "args": {"content": ASK, "image_urls": None}},
        {"id": 1, "source": "environment", "observation": "agent_state_changed", "content": "", "extras": {}},
        {
            "id": 2,
            "source": "agent",
            "action": "run",
            "args": {**ARGUMENTS, "thought": THOUGHT, "blocking": False},
            "tool_call_metadata": {
                "function_name": "bash",
                "tool_call_id": "c1",
                "model_response": {"id": "r", "choices": [{"message": {"tool_calls": [CALL]}}]},
            },
        },
        {"id": 3, "source": "user", "cause": 2, "observation": "run", "content": SEEN, "extras": {}},
        {"id": 4, "source": "agent", "action": "finish", "args": {"final_thought": DONE, "outputs": {}}},
    ],
    "openhands-sdk": [
        {"kind": "MessageEvent", "source": "user", "llm_message": user(text(ASK))},
        {
            "kind": "ActionEvent",
            "source": "agent",
            "thought": text(THOUGHT),
            "tool_name": "bash",
            "tool_call_id": "c1",
            "tool_call": {"id": "c1", "name": "bash", "arguments": STATED},
        },
        {
            "kind": "ObservationEvent",
            "source": "environment",
            "tool_call_id": "c1",
            "observation": {"content": text(SEEN)},
        },
        {"kind": "MessageEvent", "source": "agent", "llm_message": assistant(text(DONE))},
    ],
    "letta": {"agents": [{"name": "s", "block_ids": [], "messages": letta_messages()}], "blocks": []},
    "letta-early": {"name": "s", "core_memory": [], "messages": letta_messages()},
    "swe-agent": {"environment": "main", "trajectory": [], "history": fenced("")},
    "swe-agent-history": {
        "history": [
            user(ASK),
            {**assistant("<command>gatectl show</command>"), "thought": THOUGHT, "action": "gatectl show\n"},
            *fenced("")[2:],
        ]
    },
    "mini-swe-agent": {"trajectory_format": "mini-swe-agent-1.1", "messages": fenced("mswea_bash_command")},
    "values": [
        user([{"type": "text", "value": ASK}]),
        {**assistant([{"type": "text", "text": {"value": THOUGHT}}]), "function_call": CALL["function"]},
        {"role": "function", "name": "bash", "content": SEEN},
        assistant({"type": "text", "content": DONE}),
    ],
}


def save(tmp_path, document):
    (tmp_path / "run.json").write_text(json.dumps(document))
    return tmp_path / "run.json"


def said(run):
    return [(message["role"], message["content"]) for message in run.messages]


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_gives_the_same_words_origins_and_paired_call(tmp_path, name):
    assert main(["import", str(tmp_path / "device"), "run", str(save(tmp_path, SAMPLES[name]))]) == 0
    with Replica(tmp_path / "device") as replica:
        memory = Memory(replica.flow("run"))
        steps, context = memory.steps(), memory.context(10**5)
    spoken = [(step.origin, step.content) for step in steps if step.content]
    assert spoken == [("user", ASK), ("agent", THOUGHT), ("tool", SEEN), ("agent", DONE)]
    [made] = [made for step in steps for made in step.calls]
    assert (made.name, json.loads(made.arguments)) == ("bash", ARGUMENTS)
    assert [message["tool_call_id"] for message in context.messages if message["role"] == "tool"] == [made.id]
    assert "outcome unknown" not in context.text


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_field_of_the_wrong_type_is_read_or_refused_and_never_crashes(tmp_path, name):
    refused = 0
    for *path, last in random.Random(1).sample(list(places(SAMPLES[name]))[1:], 12):
        for wrong in (None, 7, "x", [[]], {"type": {}}):
            holder = document = copy.deepcopy(SAMPLES[name])
            for key in path:
                holder = holder[key]
            holder[last] = wrong
            try:
                read_transcripts(save(tmp_path, document))
            except InvalidTranscript:
                refused += 1
    assert refused


def test_what_cannot_be_read_is_kept_and_reported_and_is_not_the_users_word(tmp_path, capsys):
    image, odd = {"type": "image_url", "image_url": {"url": "gate.png"}}, {"type": "hologram", "shows": "a gate"}
    file = save(tmp_path, [user([*text(ASK), image, odd]), assistant([{"type": "text", "words": DONE}])])
    assert said(*read_transcripts(file)) == [
        ("tool", json.dumps(odd)),
        ("user", [*text(ASK), image]),
        ("assistant", json.dumps({"type": "text", "words": DONE})),
    ]
    assert main(["import", str(tmp_path / "device"), "run", str(file)]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  attachment of type 'image_url', kept but not read: 1",
        "  block of unknown type 'hologram', kept as JSON text: 1",
        "  block of unknown type 'text', kept as JSON text: 1",
    ]


def test_content_in_a_field_that_is_not_read_is_reported(tmp_path):
    messages = [{**user(ASK), "images": ["aGk="], "metadata": {"cost": 1}}]
    [run] = read_transcripts(save(tmp_path, {"messages": messages, "response": DONE}))
    assert run.notes == {"message's field 'images', left out": 1, "run's field 'response', left out": 1}


def test_results_without_ids_find_their_calls_by_name_and_odd_output_is_kept(tmp_path):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("look", "ping", "ask")]
    messages = [{"role": "assistant", "content": "", "thinking": THOUGHT, "tool_calls": calls}]
    messages += [{"role": "tool", "tool_name": name, "content": name} for name in ("ping", "look")]
    [run] = read_transcripts(save(tmp_path, [*messages, user([{"type": "tool_result", "stdout": "ask"}])]))
    names = {made["id"]: made["function"]["name"] for made in run.messages[0]["tool_calls"]}
    results = {names[message["tool_call_id"]]: message["content"] for message in run.messages[1:]}
    assert results == {"look": "look", "ping": "ping", "ask": '{"stdout": "ask"}'}
    assert run.messages[0]["reasoning_content"] == THOUGHT


def test_an_openhands_delegates_answer_is_its_output(tmp_path):
    event = {"observation": "delegate", "content": "", "extras": {"outputs": {"gate": "open"}}}
    assert said(*read_transcripts(save(tmp_path, [event]))) == [("tool", '{"gate": "open"}')]


def test_claude_code_keeps_parallel_calls_and_what_was_compacted_and_gives_a_subagent_its_own_run(tmp_path):
    log = [
        entry("a", None, "user", text("<system-reminder>Be brief.</system-reminder>") + text(ASK)),
        entry("b", "a", "assistant", use("c1"), "m1"),
        entry("c", "b", "assistant", use("c2"), "m1"),
        entry("s", None, "user", "Look at the gate.", isSidechain=True, agentId="scout"),
        entry("d", "c", "user", answer("c2", "second")),
        entry("e", "b", "user", answer("c1", "first")),
        {"type": "system", "uuid": "f", "parentUuid": None, "logicalParentUuid": "e"},
        entry("g", "f", "user", "So far: a gate.", isCompactSummary=True),
        entry("h", "g", "user", "<bash-stdout>open</bash-stdout>"),
    ]
    run, subagent = read_transcripts(save(tmp_path, log))
    assert [role for role, _ in said(run)] == ["tool", "user", "assistant", "tool", "tool", "assistant", "tool"]
    assert [made["id"] for made in run.messages[2]["tool_calls"]] == ["c1", "c2"]
    assert [(m["tool_call_id"], m["content"]) for m in run.messages[3:5]] == [("c2", "second"), ("c1", "first")]
    assert (run.name, subagent.name, said(subagent)) == ("s", "scout", [("tool", "Look at the gate.")])


def test_a_claude_code_message_of_an_unknown_type_is_not_passed_over(tmp_path):
    with pytest.raises(InvalidTranscript, match="item 2: the type of a message's entry"):
        read_transcripts(save(tmp_path, [entry("a", None, "user", ASK), entry("b", "a", "Assistant", DONE)]))


def test_codex_leaves_out_turns_that_were_rolled_back_and_says_so(tmp_path):
    setting = "<environment_context>/</environment_context>"
    items = [
        user(text(setting)),
        user(ASK),
        {"type": "reasoning", "encrypted_content": "00"},
        user("No."),
        assistant("?"),
    ]
    log = [*codex_log(items), {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}]
    [run] = read_transcripts(save(tmp_path, log))
    assert said(run) == [("tool", setting), ("user", ASK)]
    assert run.notes == {"encrypted reasoning, left out": 1, "message that was taken back, left out": 2}


def test_every_kind_of_responses_call_is_paired(tmp_path):
    items = [
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+ shut"},
        {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}, "status": "completed"},
        {"type": "shell_call_output", "call_id": "b", "output": [{"stdout": "gate"}]},
        {"type": "custom_tool_call_output", "call_id": "a", "output": text("applied", "input_text")},
        {"type": "mcp_call", "id": "c", "name": "ping", "arguments": "{}", "output": None, "error": "down"},
    ]
    [run] = read_transcripts(save(tmp_path, items))
    assert [made["function"] for made in run.messages[0]["tool_calls"]] == [
        {"name": "patch", "arguments": '{"input": "+ shut"}'},
        {"name": "shell", "arguments": '{"action": {"commands": ["ls"]}}'},
    ]
    results = {m["tool_call_id"]: m["content"] for m in run.messages if m["role"] == "tool"}
    assert results == {"a": "applied", "b": '[{"stdout": "gate"}]', "c": "Error: down"}


def test_a_compaction_is_kept_as_it_came(tmp_path):
    items = [{"type": "compaction", "id": "cmp_1", "encrypted_content": "00"}, user(ASK)]
    assert main(["import", str(tmp_path / "device"), "run", str(save(tmp_path, items))]) == 0
    with Replica(tmp_path / "device") as replica:
        assert Memory(replica.flow("run")).messages() == items


def test_letta_keeps_memory_blocks_and_a_heartbeat_is_not_the_users(tmp_path):
    beat = json.dumps({"type": "heartbeat", "reason": "timer"})
    agent = {"system": "Guard.", "core_memory": [{"label": "human", "value": "Ada"}], "messages": [user(text(beat))]}
    assert said(*read_transcripts(save(tmp_path, agent))) == [("system", "Guard.\nhuman: Ada"), ("tool", beat)]


@pytest.mark.parametrize("output", ["<returncode>0</returncode>\nopen", "open\n(Current directory: /)\nbash-$"])
def test_a_trajectory_that_was_cut_down_to_its_messages_is_known_by_its_outputs(tmp_path, output):
    [run] = read_transcripts(save(tmp_path, {"messages": [*fenced("bash")[:2], user(output)]}))
    assert said(run) == [("user", ASK), ("assistant", THOUGHT), ("tool", output)]
    assert run.messages[2]["tool_call_id"] == run.messages[1]["tool_calls"][0]["id"]


def test_a_fenced_block_in_an_ordinary_chat_stays_text(tmp_path):
    assert read_transcripts(save(tmp_path, fenced("bash")))[0].messages == fenced("bash")


def test_a_chatgpt_tree_with_no_clear_branch_is_refused(tmp_path):
    tree = {"a": node("b", "user", ASK), "b": node("a", "assistant", DONE)}
    with pytest.raises(InvalidTranscript, match="its own ancestor"):
        read_transcripts(save(tmp_path, {"mapping": tree, "current_node": "a"}))
    with pytest.raises(InvalidTranscript, match="several branches"):
        read_transcripts(save(tmp_path, {"mapping": {"a": node(None, "user", ASK), "b": node(None, "user", ASK)}}))
