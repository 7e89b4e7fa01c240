"""A recorded call as steps: one written before the function runs, and one for its outcome."""

import copy
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..log import Draft
from ..messages.neutral import as_text
from ..messages.steps import Origin, Step

Status = Literal["ok", "error", "outcome unknown", "erased", "not stored"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    status: Status
    output: Any
    error: str | None
    duration_s: float | None
    side_effects: bool
    non_deterministic: bool

    @property
    def repeatable(self) -> bool:
        """Whether calling again is known to be harmless and to give the same output."""
        return self.status == "ok" and not self.side_effects and not self.non_deterministic


@dataclass(frozen=True)
class Options:
    name: str
    side_effects: bool = True
    non_deterministic: bool = False
    origin: Origin = "tool"
    replay: bool = True
    in_context: bool = True


def status_of(end: Step | None) -> Status:
    if end is None or end.details["outcome"].get("unknown"):
        return "outcome unknown"
    if end.details["outcome"].get("error") is not None:
        return "error"
    return "erased" if end.erased else "not stored" if end.details["outcome"].get("lost") else "ok"


def describe(start: Step, end: Step | None) -> ToolCall:
    call, outcome = start.details["call"], end.details["outcome"] if end else {}
    status = status_of(end)
    return ToolCall(
        start.id,
        str(call.get("name")),
        copy.deepcopy(call.get("arguments", {})),
        status,
        copy.deepcopy(outcome.get("output", end.content)) if end and status in ("ok", "not stored") else None,
        outcome.get("error"),
        outcome.get("duration_s"),
        bool(call.get("side_effects")),
        start.non_deterministic,
    )


def recorded(steps: Iterable[Step]) -> list[tuple[Step, Step | None]]:
    """Each call's step with its latest outcome's, oldest first."""
    steps = list(steps)
    ends = {str(step.details["outcome"].get("of")): step for step in steps if "outcome" in step.details}
    return [(step, ends.get(step.id)) for step in steps if "call" in step.details]


def stored_arguments(draft: Draft, arguments: dict[str, Any]) -> dict[str, Any]:
    redacted = draft.redacted(arguments)
    return redacted if isinstance(redacted, dict) else dict.fromkeys(arguments, redacted)


def begin_call(draft: Draft, options: Options, arguments: dict[str, Any], **identity: Any) -> Step:
    arguments = stored_arguments(draft, arguments)
    function = {"name": options.name, "arguments": as_text(arguments)}
    # Random, or a call that sync brings in meanwhile could have the same id and take this one's result.
    call = {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function}
    return draft.step(
        "message",
        "agent",
        {"role": "assistant", "content": None, "tool_calls": [call]},
        non_deterministic=options.non_deterministic,
        on_path=options.in_context,
        call={
            "name": options.name,
            "arguments": arguments,
            "side_effects": options.side_effects,
            "origin": options.origin,
            **identity,
        },
    )


def end_call(
    draft: Draft,
    start: Step,
    output: object,
    error: str | None,
    duration_s: float | None,
    *,
    shown: bool = True,
    **more: Any,
) -> Step:
    call, output, error = start.details["call"], draft.redacted(output), draft.redacted(error)
    outcome = {"of": start.id, "error": error, "duration_s": duration_s, **more}
    if not isinstance(output, str):  # text is in the message already
        outcome["output"] = output
    if more.get("unknown"):
        content = f"[outcome unknown: it may have taken effect] {error}"
    else:
        content = as_text(output) if error is None else f"Error: {error}"
    return draft.step(
        "message",
        call["origin"],
        {"role": "tool", "tool_call_id": start.calls[0].id, "content": content},
        non_deterministic=start.non_deterministic,
        on_path=shown and "hidden" not in start.details,
        outcome=outcome,
    )
