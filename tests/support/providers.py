"""The rules by which each provider refuses a request, as its SDK and its documentation state them."""

import hashlib
import itertools
import json

OUTPUTS = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "shell_call": "shell_call_output",
    "computer_call": "computer_call_output",
    "program": "program_output",
    "tool_search_call": "tool_search_output",
}


def check_chat(messages):
    waiting = []
    for message in messages:
        assert "type" not in message
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls") or ()]
            assert len(set(waiting)) == len(waiting)
            assert waiting or message["content"] is not None
    assert not waiting


def signature(messages):
    return hashlib.sha256(json.dumps(messages, sort_keys=True).encode()).hexdigest()


def blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_anthropic(messages, *, thinking=False):
    """With `thinking`, a block's signature must be that of the messages before it."""
    waiting, used = [], set()
    for at, message in enumerate(messages):
        assert message.keys() == {"role", "content"} and message["content"]
        assert message["role"] in ("system", "user", "assistant")
        for block in blocks(message):
            if block["type"] == "tool_result":
                assert message["role"] == "user"
                waiting.remove(block["tool_use_id"])
            elif block["type"] == "tool_use":
                assert block["id"] not in used and isinstance(block["input"], dict)
                used.add(block["id"])
            else:
                assert not waiting
                assert not thinking or block["type"] != "thinking" or block["signature"] == signature(messages[:at])
        waiting += [block["id"] for block in blocks(message) if block["type"] == "tool_use"]
    assert not waiting
    for message in reversed(messages) if thinking else ():
        kinds = [block["type"] for block in blocks(message)]
        if message["role"] == "user" and "tool_result" not in kinds:
            break
        assert "tool_use" not in kinds or kinds[0] == "thinking"


def check_responses(items, added=()):
    """Reasoning and the item after it in `added` come together or not at all."""
    waiting, may_wait = [], []
    for item in items:
        kind = item.get("type", "message")
        if kind == "message":
            assert item["role"] != "tool" and not item.keys() & {"name", "tool_calls"}
        elif kind in OUTPUTS.values():
            waiting.remove((kind, item.get("call_id")))
        elif kind in OUTPUTS:
            waiting.append((OUTPUTS[kind], item.get("call_id")))
            may_wait += waiting[-1:] if item.get("async") or kind == "program" else []
    assert set(waiting) <= set(may_wait)
    ids = [item.get("id") for item in items]
    assert not items or items[-1].get("type") != "reasoning"
    for first, second in itertools.pairwise(added):
        if first.get("type") == "reasoning" and (first["id"] in ids or second["id"] in ids):
            assert ids[ids.index(first["id"]) + 1] == second["id"]
