"""A step: one immutable entry of the memory, and the checks on what goes into it."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from ...edge import InvalidValue

Origin = Literal["user", "agent", "tool", "untrusted"]
Message = dict[str, Any]

ORIGINS: tuple[Origin, ...] = ("user", "agent", "tool", "untrusted")  # most trusted first
ROLE_ORIGINS: dict[str, Origin] = {
    "system": "user",
    "developer": "user",
    "user": "user",
    "assistant": "agent",
    "tool": "tool",
    "function": "tool",
}
ERASED = "[erased]"
KINDS = ("message", "subgoal", "summary", "hint")


def least_trusted(origins: Iterable[Origin]) -> Origin:
    return max(origins, key=ORIGINS.index, default="agent")


def check_origin(origin: object) -> Origin:
    for known in ORIGINS:
        if origin == known:
            return known
    raise InvalidValue(f"the origin must be one of {', '.join(ORIGINS)}, not {origin!r}")


def check_text(what: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidValue(f"{what} must be a string that is not empty")
    return text


def check_message(message: object) -> Message:
    """Raises InvalidValue unless this is an OpenAI-style chat message."""
    if not isinstance(message, Mapping):
        raise InvalidValue(f"a message must be a dict with a role, not {type(message).__name__}")
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str) or role not in ROLE_ORIGINS:
        raise InvalidValue(f"a message's role must be one of {', '.join(ROLE_ORIGINS)}, not {role!r:.40}")
    if not isinstance(content, str | list | None):
        raise InvalidValue(f"a message's content must be text, a list of parts or None, not {type(content).__name__}")
    if isinstance(content, list) and not all(isinstance(part, str | Mapping) for part in content):
        raise InvalidValue("each part of a message's content must be text or a dict")
    if not isinstance(message.get("tool_call_id"), str | None):
        raise InvalidValue("tool_call_id must be a string")
    if not isinstance(calls, list | None):
        raise InvalidValue(f"tool_calls must be a list, not {type(calls).__name__}")
    for number, call in enumerate(calls or (), 1):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InvalidValue(f"tool call {number} needs a function with a name")
        if not isinstance(call.get("id"), str | None):
            raise InvalidValue(f"the id of tool call {number} must be a string")
    return dict(message)


def as_text(value: object) -> str:
    """Any stored value, as a model should read it."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        with suppress(ValueError, RecursionError):
            return repr(value)
        return f"<{type(value).__name__}>"


def content_text(content: object) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    return "\n".join(
        part if isinstance(part, str) else as_text(part.get("text") or f"[{part.get('type', 'attachment')}]")
        for part in content
    )


@dataclass(frozen=True)
class Call:
    """A tool call as a message states it."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Step:
    """A message, the opening of a subgoal, a summary, or a hint left by an abandoned branch."""

    id: str
    kind: str
    origin: Origin
    message: Message | None = field(default=None, compare=False)
    note: str = ""  # the goal, summary or hint
    non_deterministic: bool = False
    device: str = ""
    details: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # bookkeeping: see entries.py

    @property
    def role(self) -> str | None:
        return str(self.message["role"]) if self.message else None

    @property
    def erased(self) -> bool:
        """Whether only its place, its role and the ids of its calls are left."""
        return bool(self.details.get("erased"))

    @cached_property
    def content(self) -> str:
        """The text without the tool calls."""
        return content_text(self.message.get("content")) if self.message else self.note

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        stated = self.message.get("tool_calls") if self.message and self.role == "assistant" else None
        return tuple(
            Call(call.get("id") or "", call["function"]["name"], as_text(call["function"].get("arguments", "{}")))
            for call in stated or ()
        )

    @cached_property
    def text(self) -> str:
        """All that the step says, tool calls included."""
        return "\n".join(filter(None, [self.content, *(f"{call.name} {call.arguments}" for call in self.calls)]))

    def to_dict(self) -> dict[str, Any]:
        fields = ("id", "kind", "role", "text", "origin", "non_deterministic", "device", "erased")
        return {name: getattr(self, name) for name in fields}


@dataclass
class Turn:
    """A step with the results of the calls that it makes. A turn is shown, summarised and dropped as one."""

    step: Step
    results: list[Step | None]

    @property
    def steps(self) -> list[Step]:
        return [self.step, *(result for result in self.results if result)]


def pair(steps: Iterable[Step]) -> list[Turn]:
    """Groups steps into turns, ordered by their last step.

    Real runs reuse call ids, so a result answers the nearest call before it that has its id and no result yet.
    """
    turns: dict[str, Turn] = {}
    waiting: dict[str, tuple[Turn, list[int]]] = {}
    for step in steps:
        answers = (step.message or {}).get("tool_call_id") or ""
        if step.role == "tool" and answers in waiting and waiting[answers][1]:
            turn, slots = waiting[answers]
            turn.results[slots.pop(0)] = step
            turns[turn.step.id] = turns.pop(turn.step.id)
            continue
        turn = turns[step.id] = Turn(step, [None] * len(step.calls))
        for slot, call in enumerate(step.calls):
            if call.id not in waiting or waiting[call.id][0] is not turn:
                waiting[call.id] = (turn, [])
            waiting[call.id][1].append(slot)
    return list(turns.values())
