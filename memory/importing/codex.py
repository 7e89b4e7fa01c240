"""Codex's session logs, `rollout-*.jsonl`: Responses items among events that repeat them for the screen."""

from . import responses
from .conversation import Conversation, Transcript
from .records import Record

_INSERTED = (
    *("<environment_context>", "<user_instructions>", "# AGENTS.md instructions", "<user_shell_command>"),
    *("<turn_aborted>", "<subagent_notification>", "<skill>"),
)
_SETTINGS = ("event_msg", "turn_context", "world_state", "ghost_snapshot")


def recognises(record: Record) -> bool:
    wrapped = record.has("payload") and record.get("type") in ("session_meta", "response_item")
    return wrapped or record.get("record_type") == "state"


def read(records: list[Record]) -> list[Transcript]:
    conversation = Conversation()
    for record in records:
        kind, payload = record.text("type"), record.child("payload")
        if kind == "session_meta" or (not kind and record.has("id", "timestamp")):  # early logs wrap nothing
            _begin(conversation, payload if kind else record)
        elif kind == "compacted":
            if summary := payload.text("message"):
                conversation.add(record, "assistant", summary)
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            _roll_back(conversation, payload)
        elif kind not in _SETTINGS and not record.has("record_type"):
            item = payload if kind == "response_item" else record
            if item.get("role") == "user":
                conversation.user_turn(item, item.get("content"), _INSERTED)
            elif item.get("type") not in _SETTINGS:
                responses.add_item(conversation, item)
    return [conversation.transcript()]


def _begin(conversation: Conversation, session: Record) -> None:
    if conversation.name is None:  # a fork's log goes on to repeat its parent's first line
        conversation.name = session.get("id")
        instructions = session.first("base_instructions", "instructions")
        if text := instructions.get("text") if isinstance(instructions, dict) else instructions:
            conversation.add(session, "system", text)


def _roll_back(conversation: Conversation, event: Record) -> None:
    if not isinstance(turns := event.get("num_turns"), int) or turns < 0:
        raise event.error("num_turns must be a whole number")
    starts = [at for at, message in enumerate(conversation.messages) if message.get("role") == "user"]
    if turns and starts:
        cut = starts[-turns:][0]
        conversation.leave_out("message that was taken back", len(conversation.messages) - cut)
        del conversation.messages[cut:]
