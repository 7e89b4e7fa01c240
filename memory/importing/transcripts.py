"""Reads recorded agent runs as OpenAI-style chat messages.

A file is one JSON value or several in a row, as in JSON Lines. Each is a message, a list of messages, a run (a dict
that holds its messages), a list of runs, or a log of API exchanges. The whole file is read and checked before any is
returned.
"""

import codecs
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...edge import InvalidValue
from ..errors import InvalidTranscript
from ..messages.steps import Message, as_text, check_message, content_text

MAX_FILE_BYTES = 512 << 20
MAX_DEPTH = 32

_RUN_KEYS = ("messages", "traj", "history", "conversations", "conversation")
_ROLES = {"human": "user", "ai": "assistant", "gpt": "assistant", "model": "assistant", "agent": "assistant"}
_KEPT = ("role", "content", "name", "tool_calls", "tool_call_id", "is_error")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLANK = re.compile(r"[\s\ufeff]*")
_FENCED_COMMAND = re.compile(r"```bash[ \t]*\r?\n(.*?)\r?\n```", re.DOTALL)


@dataclass(frozen=True)
class Transcript:
    """One run. `name` is its id in the file, if it has one."""

    name: str | None
    messages: list[Message]


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    """The runs in a file. Raises InvalidTranscript, which says where the file broke."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidTranscript(f"cannot read {path}: {error.strerror}") from None
    try:
        if len(raw) > MAX_FILE_BYTES:
            raise InvalidTranscript(f"it is larger than {MAX_FILE_BYTES >> 20} MB; split it")
        values = list(_values(_decode(raw)))
        if len(values) == 1 and isinstance(values[0][1], list):
            values = _numbered("item", values[0][1])
        elif len(values) == 1:
            values = [("", values[0][1])]
        runs = _runs(values)
        if not any(run.messages for run in runs):
            raise InvalidTranscript("it holds no messages")
    except InvalidTranscript as error:
        raise InvalidTranscript(f"{path}: {error}") from None
    return runs


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _BOMS if raw.startswith(mark)), None) or json.detect_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidTranscript(f"line {line}: not {encoding.upper()} text; save the file as UTF-8") from None


def _values(text: str) -> Iterator[tuple[str, Any]]:
    decoder, at, line = json.JSONDecoder(), 0, 1
    while True:
        blank = _BLANK.match(text, at)
        assert blank
        if blank.end() == len(text):
            return
        line += blank.group().count("\n")
        try:
            value, at = decoder.raw_decode(text, blank.end())
        except json.JSONDecodeError as error:
            began = f" (in the value that starts on line {line})" if error.lineno != line else ""
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise InvalidTranscript(f"line {error.lineno}, column {error.colno}: not JSON: {cause}{began}") from None
        except (RecursionError, ValueError):
            raise InvalidTranscript(f"line {line}: nested too deeply, or a number is too long") from None
        yield f"line {line}", value
        line += text.count("\n", blank.end(), at)


def _numbered(noun: str, items: list[Any], within: str = "") -> list[tuple[str, Any]]:
    return [(f"{within}, {noun} {number}".lstrip(", "), item) for number, item in enumerate(items, 1)]


def _is_run(value: object) -> bool:
    if isinstance(value, dict) and "role" not in value:
        return any(isinstance(value.get(key), list) for key in (*_RUN_KEYS, "steps"))
    return isinstance(value, list)


def _runs(values: list[tuple[str, Any]]) -> list[Transcript]:
    if values and all(isinstance(value, dict) and isinstance(value.get("request"), dict) for _, value in values):
        return _exchanges(values)
    if values and _is_run(values[0][1]):
        return [_run(where, value) for where, value in values]
    return [Transcript(None, _messages(values))]


def _run(where: str, run: Any) -> Transcript:
    if not _is_run(run):
        raise InvalidTranscript(f"{where}: expected a run, with its messages under one of {', '.join(_RUN_KEYS)}")
    if isinstance(run, list):
        return Transcript(None, _messages(_numbered("message", run, where)))
    key = next((key for key in _RUN_KEYS if isinstance(run.get(key), list)), None)
    if key is None:
        items = [(at, message) for at, step in _numbered("step", run["steps"], where) for message in _atif(at, step)]
    else:
        items = _numbered("message", run[key], where)
    if run.get("system") and isinstance(run["system"], str | list):
        items.insert(0, (f"{where}, system".lstrip(", "), {"role": "system", "content": run["system"]}))
    messages = _messages(items)
    if str(run.get("trajectory_format")).startswith("mini-swe-agent"):
        _lift_commands(messages)
    name = next((run[key] for key in ("id", "instance_id", "session_id") if isinstance(run.get(key), str | int)), None)
    return Transcript(None if name is None else str(name), messages)


def _exchanges(values: list[tuple[str, Any]]) -> list[Transcript]:
    """Each request repeats the conversation so far, so one that does not begins another run."""
    runs: list[Transcript] = []
    asked: list[Message] = []
    for where, exchange in values:
        messages = _run(f"{where}, request".lstrip(", "), exchange["request"]).messages
        if runs and messages[: len(asked)] == asked:
            runs.pop()
        asked, response = messages, exchange.get("response")
        if isinstance(response, dict) and isinstance(response.get("choices"), list) and response["choices"]:
            choice = response["choices"][0]
            response = choice.get("message") if isinstance(choice, dict) else choice
        failed = response is None or (isinstance(response, dict) and "error" in response and "role" not in response)
        runs.append(Transcript(None, messages + ([] if failed else _messages([(f"{where}, response", response)]))))
    return runs


def _call(call_id: object, name: object, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": as_text(arguments)}}


def _dicts(where: str, what: str, value: object) -> list[dict[str, Any]]:
    if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise InvalidTranscript(f"{where}: {what} must be a list of objects")
    return value or []


def _atif(where: str, step: Any) -> list[Message]:
    if not isinstance(step, dict) or "source" not in step:
        raise InvalidTranscript(f"{where}: an ATIF step needs a source")
    calls = [
        _call(call.get("tool_call_id"), call.get("function_name"), call.get("arguments", {}))
        for call in _dicts(where, "tool_calls", step.get("tool_calls"))
    ]
    observation = step.get("observation") or {}
    results = _dicts(where, "results", observation.get("results") if isinstance(observation, dict) else observation)
    only = calls[0]["id"] if len(calls) == 1 else None
    return [
        {"role": step["source"], "content": step.get("message"), "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": r.get("source_call_id") or only, "content": r.get("content")}
            for r in results
        ),
    ]


def _lift_commands(messages: list[Message]) -> None:
    """mini-swe-agent writes a command as a fenced block and its output as the user's turn. The user said neither."""
    for number, (message, answer) in enumerate(zip(messages, [*messages[1:], None], strict=False), 1):
        text = content_text(message.get("content"))
        commands = _FENCED_COMMAND.findall(text)
        if message["role"] == "assistant" and len(commands) == 1 and not message.get("tool_calls"):
            message["content"] = _FENCED_COMMAND.sub("", text).strip()
            message["tool_calls"] = [_call(f"call_{number}", "bash", {"command": commands[0]})]
            if answer and answer["role"] == "user":
                answer.update(role="tool", tool_call_id=f"call_{number}")


def _messages(items: list[tuple[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    for where, item in items:
        try:
            _check_depth(item, MAX_DEPTH)
            messages += map(check_message, _convert(item))
        except InvalidValue as error:
            raise InvalidTranscript(f"{where}: {error}".lstrip(": ")) from None
    return messages


def _check_depth(value: object, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise InvalidValue(f"a message may nest {MAX_DEPTH} deep at most")
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, room - 1)


def _convert(item: Any) -> list[Message]:
    if isinstance(item, dict) and "role" not in item and {"from", "value"} <= item.keys():
        item = {"role": item["from"], "content": item["value"]}
    if not isinstance(item, dict) or "role" not in item:
        found = f"an object with {', '.join(list(item)[:6]) or 'no keys'}" if isinstance(item, dict) else as_text(item)
        raise InvalidValue(f"expected a chat message with a role, found {found:.80}")
    if not {"content", "tool_calls", "function_call", "refusal"} & item.keys() and len(item.keys() - _KEPT) > 0:
        raise InvalidValue(f"the message has no content; its keys are {', '.join(item):.80}")
    message = {key: item[key] for key in _KEPT if key in item and (key == "content" or item[key] not in (None, []))}
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role.strip().lower(), role.strip().lower())
    if isinstance(item.get("tool_call_ids"), list) and item["tool_call_ids"]:
        message.setdefault("tool_call_id", item["tool_call_ids"][0])
    if isinstance(call := item.get("function_call"), dict):
        message.setdefault("tool_calls", [_call(None, call.get("name"), call.get("arguments", {}))])
    if message.get("role") == "function":
        message["role"] = "tool"
    content = message.setdefault("content", None)
    if item.get("refusal") and not content:
        message["content"] = as_text(item["refusal"])
    elif isinstance(content, dict | int | float):
        message["content"] = as_text(content)
    return _split_blocks(message) if isinstance(content, list) else [message]


def _split_blocks(message: Message) -> list[Message]:
    """Anthropic puts calls and their results among the content's blocks, and the results in the user's turn."""
    results, calls, rest = [], [], []
    for block in message["content"]:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_use":
            calls.append(_call(block.get("id"), block.get("name"), block.get("input", {})))
        elif kind == "tool_result":
            text = ("Error: " if block.get("is_error") else "") + content_text(_parts(block.get("content")))
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
        else:
            rest.append(block)
    if all(isinstance(block, dict) and block.get("type") == "text" for block in rest):
        message["content"] = content_text(rest) or None
    else:
        message["content"] = rest
    if calls:
        message["tool_calls"] = calls
    return results + ([message] if rest or calls or not results else [])


def _parts(content: object) -> object:
    if isinstance(content, list):
        return [part if isinstance(part, dict) else as_text(part) for part in content]
    return content
