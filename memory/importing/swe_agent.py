"""SWE-agent's and mini-swe-agent's trajectories.

Without function calling, a command is a fenced block and its output is the user's turn. The user said neither.
"""

import re

from . import responses
from .conversation import Conversation, Transcript, call, role_of
from .records import Record

_FENCED = re.compile(r"^```(\w*)[ \t]*\r?\n(.*?)\r?\n```", re.DOTALL | re.MULTILINE)
_MINI_FENCED = re.compile(r"```(bash|mswea_bash_command)[ \t]*\r?\n(.*?)\r?\n```", re.DOTALL)
_OUTPUT = re.compile(r"\A<returncode>-?\d+</returncode>|^\(Current directory: .*\)\r?\nbash-\$\s*\Z", re.MULTILINE)
_FROM_THE_USER = ("UserInterruption", "UserNewTask", "UserRejection")


def recognises(record: Record) -> bool:
    """Only a whole trajectory, or a history that SWE-agent has marked: in a chat, a fenced block is just text."""
    said = record.get("content") if record.get("role") == "user" else None
    is_output = isinstance(said, str) and _OUTPUT.search(said) is not None
    return _is_trajectory(record) or record.has("role", "thought", "action") or is_output


def read(records: list[Record]) -> list[Transcript]:
    if not _is_trajectory(records[0]):
        return [_run(Record("", {}), records)]
    for record in records:
        if not _is_trajectory(record):
            raise record.expected("a SWE-agent trajectory")
    return [_run(record, _history(record)) for record in records]


def _is_mini(record: Record) -> bool:
    has_version = Record(record.where, record.get("info")).has("mini_version")
    return has_version or str(record.get("trajectory_format")).startswith("mini-swe-agent")


def _is_trajectory(record: Record) -> bool:
    marked = any(map(record.has, ("environment", "history", "exit_status", "info"))) and not record.has("messages")
    has_steps = isinstance(record.get("trajectory"), list) or record.has("history", "environment", "info")
    return _is_mini(record) or (marked and has_steps)


def _history(run: Record) -> list[Record]:
    """Some files have only steps, or have the messages in the steps' place."""
    if messages := run.children("messages" if _is_mini(run) else "history", "message"):
        return messages
    for step in run.children("trajectory", "step"):
        if step.has("role"):
            content = step.first("content", "text", "system_prompt")
            messages.append(Record(step.where, {**step.value, "content": content}))
        elif step.has("action"):
            messages.append(Record(step.where, {**step.value, "role": "assistant", "content": step.get("response")}))
            messages.append(Record(step.where, {"role": "user", "content": step.get("observation")}))
        else:
            raise step.expected("a step with an action")
    return messages


def _run(run: Record, messages: list[Record]) -> Transcript:
    conversation, started = Conversation(run.first("id", "instance_id", "session_id")), False
    for message in messages:
        role = role_of(message.text("role"))
        from_the_user = message.child("extra").get("interrupt_type") in _FROM_THE_USER
        if role == "exit" or (role == "user" and started and not from_the_user):
            conversation.result(message, None, message.get("content"))
        elif role == "assistant" and not message.get("tool_calls") and (found := _command(message, _is_mini(run))):
            conversation.add(message, role, found[0], [call(None, "bash", {"command": found[1]})])
        else:
            responses.add_item(conversation, message)
        started = role not in ("system", "user") or (started and role == "user")
        started = started and not message.get("is_demo")  # the task follows the demonstration
    last = (run.children("trajectory", "step") or [Record("", {})])[-1]
    if (
        messages
        and last.get("observation")
        and last.text("action").strip() == messages[-1].text("action").strip() != ""
    ):
        conversation.result(last, None, last.get("observation"))  # the history ends before the last output
    return conversation.transcript()


def _command(message: Record, mini: bool) -> tuple[str, str] | None:
    """What the agent said, and the command that was run."""
    content = message.get("content")
    blocks = content if isinstance(content, list) else [content]
    texts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
    text = "\n".join(text for text in texts if isinstance(text, str))
    if action := message.text("action").strip():
        return (message.text("thought") if message.has("thought") else text).strip(), action
    found = list((_MINI_FENCED if mini else _FENCED).finditer(text))
    if not found or (mini and len(found) > 1):  # mini-swe-agent refuses several, and SWE-agent runs the last
        return None
    return (text[: found[-1].start()] + text[found[-1].end() :]).strip(), found[-1][2]
