"""Messages with a role: OpenAI's Chat Completions and Anthropic's Messages."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ...edge import InvalidValue
from .attachments import encrypted_tokens
from .neutral import ERASED, FORMATS, Call, Format, Message, Neutral, Result, as_text
from .parts import THINKING, attached_tokens, content_text, thought_text, typed, with_mark

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
ADAPTER_FIELDS = ("langchain", "openai_agents")  # where a framework's own form of the message is kept
_SIGNED = ("thinking", "redacted_thinking")
_CHAT_PARTS = ("image_url", "input_audio", "file", "refusal")
_RESPONSES_PARTS = ("input_text", "output_text", "input_image", "input_file")


def check(message: Mapping[str, Any]) -> None:
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str) or role not in ROLES:
        raise InvalidValue(f"a message's role must be one of {', '.join(ROLES)}, not {role!r:.40}")
    if not isinstance(content, str | list | None):
        raise InvalidValue(f"a message's content must be text, a list of parts or None, not {type(content).__name__}")
    if isinstance(content, list) and not all(isinstance(part, str | Mapping) for part in content):
        raise InvalidValue("each part of a message's content must be text or a dict")
    if not isinstance(message.get("tool_call_id"), str | None):
        raise InvalidValue("tool_call_id must be a string")
    if not isinstance(calls, list | None):
        raise InvalidValue(f"tool_calls must be a list, not {type(calls).__name__}")
    for number, call in enumerate(calls or (), 1):
        tool = call.get(_tool_field(call)) if isinstance(call, Mapping) else None
        if not isinstance(tool, Mapping) or not isinstance(tool.get("name"), str):
            raise InvalidValue(f"tool call {number} needs a function with a name")
        if not isinstance(call.get("id"), str | None):
            raise InvalidValue(f"the id of tool call {number} must be a string")


def _tool_field(call: Mapping[str, Any]) -> str:
    return "custom" if "custom" in call and not call.get("function") else "function"


def _blocks(message: Mapping[str, Any], *kinds: str) -> list[Mapping[str, Any]]:
    return [part for part in typed(message.get("content")) if part.get("type") in kinds]


def _calls(message: Mapping[str, Any]) -> list[Call]:
    if message["role"] != "assistant":
        return []
    calls = []
    for call in message.get("tool_calls") or ():
        tool = call[_tool_field(call)]
        calls.append(Call(call.get("id") or "", tool["name"], as_text(tool.get("arguments", tool.get("input", "{}")))))
    if isinstance(old := message.get("function_call"), Mapping) and not calls:  # answered by name
        calls.append(Call(str(old.get("name")), str(old.get("name")), as_text(old.get("arguments", "{}")), "function"))
    return calls or [
        Call(str(block.get("id") or ""), str(block.get("name")), as_text(block.get("input", {})))
        for block in _blocks(message, "tool_use")
    ]


def _results(message: Mapping[str, Any]) -> list[Result]:
    if message["role"] == "tool":
        return [Result(message.get("tool_call_id") or "", content_text(message.get("content")))]
    if message["role"] == "function":
        return [Result(str(message.get("name")), content_text(message.get("content")), "function")]
    return [
        Result(str(block.get("tool_use_id")), content_text(block.get("content")), failed=bool(block.get("is_error")))
        for block in (_blocks(message, "tool_result") if message["role"] == "user" else ())
    ]


def _formats(message: Mapping[str, Any]) -> frozenset[Format]:
    parts = typed(message.get("content"))
    kinds = {as_text(part.get("type")) for part in parts}
    if message["role"] in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        return frozenset(["chat"])
    if "langchain" in message and parts:  # that framework translates its blocks itself
        return frozenset(["chat"])
    if "type" in message or not kinds.isdisjoint(_RESPONSES_PARTS):
        return frozenset(["responses"])
    if not kinds.isdisjoint(_CHAT_PARTS) or message.keys() - {"role", "content", *ADAPTER_FIELDS}:
        return frozenset(["chat"])
    if kinds - {"text"}:
        return frozenset(["anthropic"])
    formats = set(FORMATS)
    if parts or message.get("content") is None:
        formats.discard("responses")
    if message["role"] == "developer":
        formats.discard("anthropic")
    return frozenset(formats)


def read(message: Mapping[str, Any]) -> Neutral:
    content, results = message.get("content"), _results(message)
    thoughts = [*_blocks(message, *THINKING), *typed(message.get("thinking_blocks"))]
    thoughts += typed(message.get("reasoning_details"))
    thinking: list[object] = list(filter(None, map(thought_text, thoughts)))
    thinking = thinking or [message.get("reasoning_content") or message.get("reasoning")]
    said = "" if message["role"] in ("tool", "function") else content_text(content)
    return Neutral(
        "tool" if results and message["role"] == "user" else message["role"],
        _formats(message),
        said or content_text(message.get("refusal")),
        tuple(_calls(message)),
        tuple(results),
        thinking="\n".join(map(as_text, filter(None, thinking))),
        opaque_tokens=attached_tokens(content) + sum(encrypted_tokens(thought.get("data")) for thought in thoughts),
        signed=any(thought.get("type") in _SIGNED for thought in thoughts),
        compaction=bool(_blocks(message, "compaction")),
        item="message" if "type" in message else "",
    )


def edited(message: Message, cuts: Mapping[int, str], mark: str) -> Message:
    """With the results numbered in `cuts` replaced, and with `mark` before each result, or else before the text."""
    is_item = _formats(message) == {"responses"}
    text_type = ("output_text" if message["role"] == "assistant" else "input_text") if is_item else "text"

    def edit(holder: Mapping[str, Any], number: int) -> dict[str, Any]:
        content = cuts.get(number, holder.get("content"))
        return {**holder, "content": with_mark(content, mark, text_type) if mark else content}

    if message["role"] != "user" or not _results(message):
        return edit(message, 0)
    content, number = [], 0
    for part in message["content"]:
        is_result = isinstance(part, Mapping) and part.get("type") == "tool_result"
        content.append(edit(part, number) if is_result and (mark or number in cuts) else part)
        number += is_result
    return {**message, "content": content}


def without_signed_thinking(message: Message) -> Message:
    kept = {name: value for name, value in message.items() if name != "thinking_blocks"}
    if signed := _blocks(message, *_SIGNED):
        kept["content"] = [part for part in message["content"] if part not in signed]
    return kept


def with_call_ids(messages: Sequence[Message], prefix: str) -> list[Message]:
    """One turn's chat messages, with an id of its own for each call. All else stays, such as Gemini's signatures."""
    waiting, renamed = defaultdict[str, list[str]](list), []
    for message in messages:
        if message["role"] == "tool":
            message = {**message, "tool_call_id": waiting[message.get("tool_call_id") or ""].pop(0)}
        elif calls := message.get("tool_calls"):
            for number, call in enumerate(calls):
                waiting[call.get("id") or ""].append(f"{prefix}{number}")
            message = {**message, "tool_calls": [{**call, "id": f"{prefix}{n}"} for n, call in enumerate(calls)]}
        renamed.append(message)
    return renamed


def outline(message: Mapping[str, Any]) -> Message:
    """The same shape, ids and tools' names, with nothing that anybody said."""
    kept = {name: message[name] for name in ("role", "tool_call_id") if name in message} | {"content": ERASED}
    if message.get("type") == "message" and message["role"] == "assistant" and "id" in message:
        content = [{"type": "output_text", "text": ERASED, "annotations": []}]
        return kept | {"type": "message", "id": message["id"], "status": "completed", "content": content}
    if calls := message.get("tool_calls"):
        return kept | {"tool_calls": [_outline_call(call) for call in calls]}
    return write(erased(read(message)), "anthropic") if _blocks(message, "tool_use", "tool_result") else kept


def _outline_call(call: Mapping[str, Any]) -> dict[str, Any]:
    field = _tool_field(call)
    tool = {"name": call[field]["name"]} | ({"input": ERASED} if field == "custom" else {"arguments": "{}"})
    return {"id": call.get("id"), "type": field, field: tool}


def erased(neutral: Neutral) -> Neutral:
    calls = tuple(Call(call.id, call.name, "{}") for call in neutral.calls)
    results = tuple(Result(result.call_id, ERASED, failed=result.failed) for result in neutral.results)
    return Neutral(neutral.role, neutral.formats, "" if results else ERASED, calls, results)


def _input(arguments: str) -> dict[str, Any]:
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"input": arguments}


def write(neutral: Neutral, format: Format) -> Message:
    """One message. In the chat format, `neutral` holds either results or anything else: see `write_results`."""
    role = {"tool": "user", "function": "user"}.get(neutral.role, neutral.role)
    if format == "chat":
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in neutral.calls
        ]
        return {"role": role, "content": neutral.said} | ({"tool_calls": calls} if calls else {})
    blocks: list[dict[str, Any]] = [
        {"type": "tool_result", "tool_use_id": result.call_id, "content": result.text}
        | ({"is_error": True} if result.failed else {})
        for result in neutral.results
    ]
    blocks += [{"type": "text", "text": neutral.said}] if neutral.said.strip() else []
    blocks += [{"type": "tool_use", "id": c.id, "name": c.name, "input": _input(c.arguments)} for c in neutral.calls]
    content = blocks if neutral.calls or neutral.results else neutral.said
    return {"role": "system" if role == "developer" else role, "content": content}


def write_results(results: Sequence[Result]) -> list[Message]:
    return [{"role": "tool", "tool_call_id": result.call_id, "content": result.told} for result in results]
