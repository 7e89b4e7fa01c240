"""A LangGraph thread's messages as the steps that a memory has, so that one view shows both."""

from __future__ import annotations

from typing import Any

from ..sync.flow.threads.objects import as_messages, calls_of, text_of
from ..sync.flow.threads.parts import ERASED
from ..sync.flow.threads.view import ThreadView
from .models import Call, MemoryTree, Step
from .previews import UnknownPath
from .text import clip, visible

_STEP_CHARS, _CALLS = 4000, 32


def conversation(view: ThreadView, key: str | None, start: int | None, limit: int) -> MemoryTree:
    """The keys are the channels that hold messages, in each head and subgraph."""
    channels = dict(_channels(view.to_dict(), ""))
    if key is not None and key not in channels:
        raise UnknownPath(f"this thread has no messages under {key!r:.80}")
    key = key or ("messages" if "messages" in channels else next(iter(channels), None))
    rows, turn = list[Any](), 0
    for message in channels[key] if key else ():
        rows += [turn := turn + 1, message] if message["role"] == "user" else [message]
    start = max(len(rows) - limit, 0) if start is None else start
    steps = [as_step(number, row) for number, row in enumerate(rows[start : start + limit], start)]
    return MemoryTree(keys=list(channels), key=key, total=len(rows), start=start, steps=steps)


def _channels(shown: dict[str, Any], within: str) -> list[tuple[str, list[dict[str, Any]]]]:
    listed = ((name, as_messages(value)) for name, value in shown.get("channels", {}).items() if type(value) is list)
    found = [(visible(within + name), messages) for name, messages in listed if messages]
    for ns, inner in shown.get("subgraphs", {}).items():
        found += _channels(inner, f"{within}{ns}: ")
    for number, head in enumerate(shown.get("other_heads", ()), 2):
        found += _channels(head, f"head {number}: ")
    return found


def as_step(number: int, message: int | dict[str, Any]) -> Step:
    if isinstance(message, int):
        return Step(id=str(number), kind="turn", text=f"Turn {message:,}")
    text, answers = text_of(message), message.get("name") or message.get("tool_call_id")
    return Step(
        id=str(number),
        kind="message",
        role=clip(message["role"], 80),
        erased=text == ERASED,
        text=visible(text[:_STEP_CHARS]),
        cut=max(len(text) - _STEP_CHARS, 0),
        calls=[
            Call(name=clip(name, 200), arguments=clip(given, _STEP_CHARS)) for name, given in calls_of(message)[:_CALLS]
        ],
        result_of=clip(answers, 80) if message["role"] == "tool" and type(answers) is str else None,
    )
