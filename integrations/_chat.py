"""What the chat adapters share."""

import json
from collections.abc import Callable
from typing import Any

from ..edge import Flow, InvalidValue, UsageError
from ..memory import Memory

Message = dict[str, Any]
MemoryFactory = Callable[[Flow], Memory]

MIN_BUDGET = 16  # the memory's, which it does not export; a test holds the two together


def check_budget(budget: int) -> int:
    """Refuses at once what `Memory.context` would refuse in the middle of a run."""
    if isinstance(budget, bool) or not isinstance(budget, int) or budget < MIN_BUDGET:
        raise UsageError(f"the budget must be a whole number, {MIN_BUDGET} or more, not {budget!r}")
    return budget


def check_flow(flow: object) -> Flow:
    if not isinstance(flow, Flow):
        raise InvalidValue(f"flow must be a Flow, from Replica.flow(name), not {type(flow).__name__}")
    return flow


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def text_of(content: object) -> str:
    """The words of a message's content. An attachment is named, and reasoning is left out."""
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    words = []
    for part in content:
        if not isinstance(part, dict):
            words.append(as_text(part))
        elif isinstance(text := part.get("text", part.get("refusal")), str):
            words.append(text)
        elif not any(kind in str(part.get("type")) for kind in ("reasoning", "thinking", "tool_use", "_call")):
            words.append(f"[{part.get('type', 'attachment')}]")
    return "\n".join(words)


def tool_call(call_id: str | None, name: str, arguments: object) -> Message:
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": as_text(arguments)}}
