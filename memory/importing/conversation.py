"""What every reader builds: OpenAI-style chat messages, in which each result names its call.

A message's origin follows from its role. So whatever a program wrote in the user's turn gets the role `tool`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...edge import InvalidValue
from ..messages.formats import check_message
from ..messages.neutral import Message, as_text
from .records import Record, embedded

MAX_DEPTH = 32

Call = dict[str, Any]
Part = str | dict[str, Any]

_ROLES = {
    **dict.fromkeys(("ai", "gpt", "chatgpt", "model", "agent", "chatbot"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
    "human": "user",
}
_TEXTS = ("", "text", "input_text", "output_text", "summary_text", "refusal")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "server_tool_call", "function_call")
_BLOCK_LABELS = ("type", "id", "call_id", "tool_use_id", "tool_call_id", "name", "is_error", "cache_control")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "redacted_reasoning", "omitted_reasoning")
_ATTACHMENTS = (
    *("image", "image_url", "input_image", "computer_screenshot", "audio", "input_audio", "video"),
    *("file", "input_file", "document"),
)


@dataclass(frozen=True)
class Transcript:
    """One run. `name` is its id in the file, if it has one. `notes` counts what could not be read as text."""

    name: str | None
    messages: list[Message]
    notes: Mapping[str, int] = field(default_factory=dict)


def call(call_id: object, name: object, arguments: object) -> Call:
    """Providers want a JSON object for the arguments, so free text becomes `{"input": text}`."""
    if isinstance(arguments, str) and not isinstance(embedded(arguments), dict):
        arguments = {"input": arguments} if arguments else None
    arguments = as_text({} if arguments is None else arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def role_of(name: str) -> str:
    return _ROLES.get(name.strip().lower(), name.strip().lower())


class Conversation:
    """Each method takes the record that it reads, to say where a file is wrong."""

    def __init__(self, name: object = None) -> None:
        self.name = name
        self.messages: list[Message] = []
        self.notes: Counter[str] = Counter()
        self._waiting: list[Call] = []  # the last turn's calls that have no result yet
        self._calls = 0

    def transcript(self) -> Transcript:
        name = str(self.name) if isinstance(self.name, str | int) and self.name != "" else None
        return Transcript(name, self.messages, dict(self.notes))

    def add(
        self,
        record: Record,
        role: str,
        content: object,
        calls: Iterable[Call] = (),
        *,
        join: bool = False,
        **fields: Any,
    ) -> None:
        """Adds a message. With `join`, an assistant's continues the assistant's message just before it.

        Content may be a list of blocks, among which Anthropic and others put calls and their results.
        """
        _check_depth(record, [content, calls := list(calls), fields], MAX_DEPTH)
        role, fields = role_of(role), {key: value for key, value in fields.items() if value not in (None, "")}
        if role == "tool" or not isinstance(content, list):
            self._append(record, role, self._content(content), calls, join, fields)
            return
        parts: list[Part] = []
        inline: list[Call] = []
        for block in Record(record.where, content).items("block"):
            kind = block.text("type")
            if kind in _CALLS:
                arguments = _payload(block, "input", "args", "arguments", "parameters")
                inline.append(call(block.first("call_id", "id"), block.get("name"), arguments))
            elif kind.endswith(("tool_result", "tool_return")):
                if role == "assistant" and (parts or inline):  # the provider ran the tool in mid-turn
                    self._append(record, role, _joined(parts), inline, join, {})
                    parts, inline = [], []
                answers = block.first("tool_use_id", "tool_call_id")
                output = _payload(block, "content", "output", "result", "text")
                self.result(block, answers, output, failed=bool(block.get("is_error")))
            elif (part := self._part(block.value)) is not None:
                parts.append(part)
            elif role == "assistant":
                parts.append(self.unknown("block", kind, block.value))
            else:  # it may be a tool's output, which must not pass for the user's words
                self.result(block, None, self.unknown("block", kind, block.value), paired=False)
        stated = [made.get("id") for made in calls if isinstance(made, dict)]  # LangChain states a call in both places
        calls += [made for made in inline if made["id"] not in stated]
        if parts or calls or fields.get("reasoning_content") or not content:
            self._append(record, role, _joined(parts), calls, join, fields)

    def result(
        self, record: Record, call_id: object, content: object, *, failed: bool = False, paired: bool = True
    ) -> None:
        """Adds a tool's output. With no id it answers the first call that waits, unless it is not `paired`."""
        _check_depth(record, content, MAX_DEPTH)
        content = self._content(content) or ""
        if failed:
            content = f"Error: {content}" if isinstance(content, str) else [_block("Error:"), *content]
        self._append(record, "tool", content, [], False, {"tool_call_id": call_id} if call_id else {}, paired)

    def user_turn(self, record: Record, content: object, inserted: tuple[str, ...]) -> None:
        """Adds a user's turn in which a program has put texts of its own, that start with one of `inserted`."""
        own = []
        for block in content if isinstance(content, list) else [content]:
            text = block.get("text") if isinstance(block, dict) else block
            if isinstance(text, str) and text.lstrip().startswith(inserted):
                self.result(record, None, text, paired=False)
            else:
                own.append(block)
        if own:
            self.add(record, "user", own)

    def keep(self, item: Record) -> None:
        """Adds a Responses item as it came."""
        _check_depth(item, item.value, MAX_DEPTH)
        try:
            self.messages.append(check_message(item.value))
        except InvalidValue as error:
            raise item.error(str(error)) from None

    def unknown(self, noun: str, kind: str, value: object) -> str:
        """The value as JSON text, for what we do not know how to read."""
        self.notes[f"{noun} of unknown type {kind[:40]!r}, kept as JSON text"] += 1
        return as_text(value)

    def leave_out(self, what: str, count: int = 1) -> None:
        if count:
            self.notes[f"{what}, left out"] += count

    def _content(self, content: object) -> str | list[Any] | None:
        if isinstance(content, dict) and len(content) == 2 and isinstance(part := self._part(content), str):
            return part  # one block, and not in a list
        if not isinstance(content, list):
            return None if content is None else as_text(content)
        parts = [self._part(block) for block in content]
        if all(part is None for part in parts):  # a tool's own list, not blocks
            return as_text(content) if content else ""
        return _joined([as_text(block) if part is None else part for block, part in zip(content, parts, strict=True)])

    def _part(self, block: object) -> Part | None:
        """A block's text, or the block itself if it is kept as it came, or None if it is unknown."""
        if not isinstance(block, dict):
            return block if isinstance(block, str) else None
        kind = block.get("type", "")
        if kind in _TEXTS and (kind or block.keys() == {"text"}):
            text = Record("", block).first("text", "value", "content", "refusal")
            text = text.get("value") if isinstance(text, dict) else text  # OpenAI's Assistants API
            return text if isinstance(text, str) else None
        if kind in _ATTACHMENTS:
            self.notes[f"attachment of type {kind!r}, kept but not read"] += 1
        return block if kind in _ATTACHMENTS or kind in _REASONING else None

    def _append(
        self,
        record: Record,
        role: str,
        content: object,
        calls: list[Call],
        join: bool,
        fields: dict[str, Any],
        paired: bool = True,
    ) -> None:
        for made in calls:
            self._calls += 1
            made["id"] = made.get("id") or f"call_{self._calls}"
        try:
            message = check_message(
                {"role": role, "content": content, **fields, **({"tool_calls": calls} if calls else {})}
            )
        except InvalidValue as error:
            raise record.error(str(error)) from None
        if role == "tool" and paired:
            self._pair(message)
        if join and role == "assistant" and self.messages and self.messages[-1].get("role") == role:
            message = _merged(self.messages.pop(), message)
        if role == "assistant":
            self._waiting = list(message.get("tool_calls", ()))
        self.messages.append(message)

    def _pair(self, result: Message) -> None:
        if call_id := result.get("tool_call_id"):
            answered = [made for made in self._waiting if made["id"] == call_id]
        else:
            answered = [made for made in self._waiting if result.get("name") in (None, made["function"]["name"])]
        if answered:
            result["tool_call_id"] = answered[0]["id"]
            self._waiting.remove(answered[0])


def _payload(block: Record, *keys: str) -> object:
    """A call's arguments or a result's output. If it has none of the usual keys, whatever else the block holds."""
    found = block.first(*keys)
    return (block.without(*_BLOCK_LABELS) or None) if found is None else found


def _check_depth(record: Record, value: object, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise record.error(f"a message may nest {MAX_DEPTH} deep at most")
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(record, inner, room - 1)


def _block(part: Part) -> dict[str, Any]:
    return {"type": "text", "text": part} if isinstance(part, str) else part


def _joined(parts: Sequence[Part]) -> str | list[Any] | None:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(filter(None, texts)) or None
    return [_block(part) for part in parts if part]


def _merged(first: Message, second: Message) -> Message:
    contents = [first["content"] or [], second["content"] or []]
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    merged = {**first, **second, "content": _joined(parts)}
    if calls := [*first.get("tool_calls", ()), *second.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if "reasoning_content" in first and "reasoning_content" in second:
        merged["reasoning_content"] = f"{first['reasoning_content']}\n{second['reasoning_content']}"
    return merged
