"""The items of OpenAI's Responses API, other than messages."""

from collections.abc import Mapping
from typing import Any

from ...edge import InvalidValue
from .attachments import ATTACHMENTS, IMAGE_TOKENS, encrypted_tokens
from .neutral import ERASED, Call, Format, Message, Neutral, Result, as_text
from .parts import TEXTS, attached_tokens, content_text, typed, with_mark, written_out

_ONLY: frozenset[Format] = frozenset(["responses"])
# The kind of call that an output answers, where its type is not that kind with "_output" added.
_ANSWERS = {"tool_search_output": "tool_search_call", "mcp_approval_response": "mcp_approval_request"}
_MAY_WAIT = ("program", "mcp_approval_request")
_SETTINGS = ("additional_tools", "configuration_update")  # in force from there on, as a system message is
_BLOCKS = (*TEXTS, *ATTACHMENTS, "tool_use", "tool_result", "thinking", "redacted_thinking")
STRUCTURE = (
    *("type", "id", "role", "call_id", "approval_request_id", "name", "namespace", "server_label"),
    *("status", "execution", "async", "caller", "approve", "fingerprint", "phase"),
)
_SHELL_OUTPUT = {"stdout": ERASED, "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
# What the API requires of an item beside its structure.
_ERASED_FIELDS: dict[str, dict[str, Any]] = {
    "function_call": {"arguments": "{}"},
    "custom_tool_call": {"input": ERASED},
    "shell_call": {"action": {"commands": []}},
    "shell_call_output": {"output": [_SHELL_OUTPUT]},
    "program": {"code": ERASED},
    "program_output": {"result": ERASED},
    "tool_search_call": {"arguments": {}},
    "tool_search_output": {"tools": []},
    "mcp_approval_request": {"arguments": "{}"},
    "mcp_approval_response": {},
    "reasoning": {"summary": []},
}


def is_item(message: Mapping[str, Any]) -> bool:
    if message.keys() == {"id"}:  # a reference to an item that the provider has stored
        return True
    kind = message.get("type")
    return isinstance(kind, str) and kind != "message" and (kind in _SETTINGS or "role" not in message)


def check(item: Mapping[str, Any]) -> None:
    kind = item.get("type")
    if kind in _BLOCKS:
        raise InvalidValue(f"a {kind} block is a part of a message: put it in the content of one that has a role")
    if "content" in item and kind != "reasoning":
        raise InvalidValue(f"a message needs a role; this one has only the type {kind!r:.40}")
    if kind in ("function_call", "custom_tool_call") and not isinstance(item.get("name"), str):
        raise InvalidValue(f"a {kind} needs a name")
    if not isinstance(item.get("call_id"), str | None):
        raise InvalidValue("call_id must be a string")


def _answers(kind: str) -> str | None:
    return _ANSWERS.get(kind) or (kind.removesuffix("_output") if kind.endswith("_output") else None)


def _payload(item: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in item.items() if name not in STRUCTURE and value not in (None, [])}


def read(item: Mapping[str, Any]) -> Neutral:
    kind = item.get("type") or "item_reference"
    caller = item["caller"].get("caller_id") if isinstance(item.get("caller"), Mapping) else None
    about: dict[str, Any] = {"item": kind, "caller": str(caller or item.get("approval_request_id") or "")}
    opaque = encrypted_tokens(item.get("encrypted_content"))
    if answers := _answers(kind):
        result = _result(item, answers)
        return Neutral("tool", _ONLY, results=(result,), opaque_tokens=attached_tokens(item.get("output")), **about)
    if "call_id" in item or kind in ("tool_search_call", "mcp_approval_request"):
        return Neutral("assistant", _ONLY, calls=(_call(item, kind),), **about)
    if kind == "reasoning":
        thinking = content_text([*typed(item.get("summary")), *typed(item.get("content"))])
        return Neutral("assistant", _ONLY, thinking=thinking, opaque_tokens=opaque, **about)
    if kind == "image_generation_call":
        item, opaque = {**item, "result": None}, IMAGE_TOKENS
    role = "developer" if kind in _SETTINGS else "assistant"
    said = written_out({**item, "type": kind})
    return Neutral(role, _ONLY, said, opaque_tokens=opaque, compaction=kind == "compaction", **about)


def _call(item: Mapping[str, Any], kind: str) -> Call:
    name = ".".join(str(part) for part in (item.get("namespace"), item.get("name")) if part)
    arguments = item.get("arguments", item.get("input", _payload(item)))
    hosted = kind != "function_call" and item.get("status") == "in_progress" and bool(item.get("caller"))
    may_wait = item.get("async") is True or kind in _MAY_WAIT or hosted
    call_id = item.get("id") if kind == "mcp_approval_request" else item.get("call_id")
    return Call(str(call_id or ""), name or kind.removesuffix("_call"), as_text(arguments), kind, may_wait)


def _result(item: Mapping[str, Any], kind: str) -> Result:
    output = item.get("output", item.get("result", _payload(item)))
    failed = item.get("status") == "failed"
    text = content_text(output)
    if kind == "mcp_approval_request":
        text = " ".join(["approved" if item.get("approve") else "denied", as_text(item.get("reason") or "")]).strip()
    elif kind == "shell_call" and (commands := typed(output)):
        text = "\n".join(as_text(one[name]) for one in commands for name in ("stdout", "stderr") if one.get(name))
        failed = any(one.get("outcome", _SHELL_OUTPUT["outcome"]) != _SHELL_OUTPUT["outcome"] for one in commands)
    own_id = item.get("id") if kind == "local_shell_call" else None
    return Result(str(item.get("call_id") or item.get("approval_request_id") or own_id or ""), text, kind, failed)


def edited(item: Message, cuts: Mapping[int, str], mark: str) -> Message | None:
    """As `chat.edited`. None if the item has no place for text."""
    field = "result" if item.get("type") == "program_output" else "output"
    output = item.get(field)
    if item.get("type") == "shell_call_output" and (commands := typed(output)):
        first, *rest = [{**commands[-1], "stdout": cuts[0], "stderr": ""}] if cuts else commands
        return {**item, field: [{**first, "stdout": f"{mark} {first.get('stdout', '')}"} if mark else first, *rest]}
    if not _answers(item.get("type") or "") or not isinstance(output, str | list):
        return None
    output = cuts.get(0, output)
    return {**item, field: with_mark(output, mark, "input_text") if mark else output}


def outline(item: Mapping[str, Any]) -> Message:
    neutral = read(item)
    if neutral.item not in _ERASED_FIELDS and not neutral.calls and not neutral.results:
        return {"role": "assistant", "content": ERASED}
    required = _ERASED_FIELDS.get(neutral.item, {"output": ERASED} if neutral.results else {})
    return {name: item[name] for name in STRUCTURE if name in item} | required


def write(neutral: Neutral) -> list[Message]:
    items: list[Message] = [
        {"type": _output_type(result.kind), "call_id": result.call_id, "output": result.told}
        for result in neutral.results
    ]
    if neutral.said or not (neutral.calls or neutral.results):
        items.append({"role": "user" if neutral.results else neutral.role, "content": neutral.said})
    return items + [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
        for call in neutral.calls
    ]


def _output_type(kind: str) -> str:
    return "custom_tool_call_output" if kind == "custom_tool_call" else "function_call_output"
