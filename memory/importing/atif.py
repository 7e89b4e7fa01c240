"""The Agent Trajectory Interchange Format: steps, each with its calls and what was observed."""

from .conversation import Conversation, Transcript, call
from .records import Record


def recognises(record: Record) -> bool:
    return isinstance(record.get("steps"), list) and not any(map(record.has, ("role", "messages")))


def read(records: list[Record]) -> list[Transcript]:
    return [_run(record) for record in records]


def _run(run: Record) -> Transcript:
    if not recognises(run):
        raise run.expected("an ATIF trajectory, with steps")
    conversation = Conversation(run.first("id", "instance_id", "session_id"))
    for step in run.children("steps", "step"):
        if not step.has("source"):
            raise step.error("an ATIF step needs a source")
        calls = [
            call(made.get("tool_call_id"), made.get("function_name"), made.get("arguments"))
            for made in step.children("tool_calls", "tool call")
        ]
        reasoning = step.get("reasoning_content")
        conversation.add(step, step.text("source"), step.get("message"), calls, reasoning_content=reasoning)
        listed = isinstance(step.get("observation"), list)
        for seen in (
            step.children("observation", "result")
            if listed
            else step.child("observation").children("results", "result")
        ):
            conversation.result(seen, seen.get("source_call_id"), seen.get("content"), paired=len(calls) == 1)
    return conversation.transcript()
