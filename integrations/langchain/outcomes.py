"""What a tool returned, as the record keeps it and as it is given back on a replay.

A message is kept as its content, which is text or a list. A Command is kept as a dict.
"""

import json
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.types import Command
from pydantic_core import to_jsonable_python

from .messages import from_stored, to_stored

Outcome = ToolMessage | Command[Any]

_NOT_KEPT = "This call was made before, so it was not made again. Its change to the agent's state could not be kept."


class ToolError(Exception):
    """Carries an error message through the recorder, which takes only an exception for a failure."""


def to_output(outcome: Outcome, call: ToolCall) -> Any:
    if not isinstance(outcome, ToolMessage):
        return _describe(outcome, call)
    if outcome.status == "error":
        raise ToolError(outcome.text)
    return _content(outcome)


def _content(message: ToolMessage) -> Any:
    return message.content if isinstance(message.content, str) else to_jsonable_python(message.content, fallback=repr)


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
    answers = (_content(m) for m in messages if isinstance(m, ToolMessage) and m.tool_call_id == call["id"])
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
    return described | {"command": copied, "messages": [to_stored(message) for message in messages]}


def is_whole(output: Any) -> bool:
    return not isinstance(output, dict) or "command" in output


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
