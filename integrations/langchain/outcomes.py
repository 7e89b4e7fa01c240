"""What a tool returned, as the record keeps it and as it is given back on a replay.

A message is kept as its content, which is text or a list. A Command is kept as a dict.
"""

import json
import re
import zlib
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.types import Command

from .messages import as_data, from_stored, stored_id, to_stored

Outcome = ToolMessage | Command[Any]

_NOT_KEPT = "This call was made before, so it was not made again. Its change to the agent's state could not be kept."
_NO_ANSWER = re.compile(
    r"Timeout\w*[(:]|timed out|Connection(Reset|Aborted)?Error|BrokenPipe|[Cc]onnection (reset|lost)"
)


class ToolError(Exception):
    """Carries an error message through the recorder, which takes only an exception for a failure."""


class ToolTimeout(ToolError, TimeoutError):
    """An error message that tells of a time-out or a broken connection, after which the outcome is unknown."""


def to_output(outcome: Outcome, call: ToolCall, redacted: Callable[[Any], Any]) -> Any:
    if not isinstance(outcome, ToolMessage):
        described = _describe(outcome, call)
        # A checksum of what redaction takes out would confirm a guess at it.
        return described if is_whole(redacted(described)) else {"content": described["content"]}
    if outcome.status == "error":
        raise (ToolTimeout if _NO_ANSWER.search(outcome.text) else ToolError)(outcome.text)
    return as_data(outcome.content)


def _describe(command: Command[Any], call: ToolCall) -> dict[str, Any]:
    """What the Command told the model, and the Command itself if it is only JSON data and messages."""
    if not isinstance(command, Command) or not isinstance(command.update, dict | None):
        return {"content": ""}
    update = dict(command.update or {})
    given = update.pop("messages", [])
    try:
        messages = convert_to_messages(given if isinstance(given, list) else [given])
    except (ValueError, NotImplementedError):
        return {"content": ""}
    answers = (as_data(m.content) for m in messages if isinstance(m, ToolMessage) and m.tool_call_id == call["id"])
    described = {"content": next(answers, "")}
    fields = {"update": update, "goto": command.goto or [], "graph": command.graph, "resume": command.resume}
    try:
        copied = json.loads(json.dumps(fields))
    except (TypeError, ValueError, RecursionError):
        return described
    if copied != fields or not all(
        isinstance(m, AIMessage | HumanMessage | SystemMessage | ToolMessage) for m in messages
    ):
        return described
    whole = described | {"command": copied, "messages": [to_stored(message) for message in messages]}
    return whole | {"links": _links(whole)}


def _links(output: dict[str, Any]) -> int:
    """A checksum of the names and ids in a Command. Redaction may change them, and the graph could not follow it."""
    command = output["command"]
    ids = [
        [
            message["role"],
            stored_id(message),
            message.get("tool_call_id"),
            [c["id"] for c in message.get("tool_calls", ())],
        ]
        for message in output["messages"]
    ]
    return zlib.crc32(json.dumps([command["goto"], command["graph"], sorted(command["update"].keys()), ids]).encode())


def is_whole(output: Any) -> bool:
    try:
        return not isinstance(output, dict) or output["links"] == _links(output)
    except (KeyError, TypeError, AttributeError):  # it was not kept, or a part of it reads "[redacted]"
        return False


def from_output(output: Any, call: ToolCall) -> Outcome:
    if not isinstance(output, dict):
        return answer(call, output)
    if not is_whole(output):
        return answer(call, f"{_NOT_KEPT} It answered: {output.get('content') or '(nothing)'}", "error")
    fields, messages = output["command"], [from_stored(message) for message in output["messages"]]
    update = fields["update"] | ({"messages": messages} if messages else {})
    return Command(update=update or None, goto=fields["goto"] or (), graph=fields["graph"], resume=fields["resume"])


def answer(call: ToolCall, output: Any, status: str = "success") -> ToolMessage:
    content = output.get("content", "") if isinstance(output, dict) else output
    return ToolMessage(content, tool_call_id=call["id"] or "", name=call["name"], status=status)
