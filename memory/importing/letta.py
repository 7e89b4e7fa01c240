"""Letta's agent files, `.af`: one agent, or several under `agents`."""

from . import chat
from .conversation import Conversation, Transcript
from .records import Record, embedded

_SYSTEM_EVENTS = ("heartbeat", "login", "system_alert", "system_message")


def recognises(record: Record) -> bool:
    return record.has("agents", "blocks") or record.has("messages", "core_memory")


def read(records: list[Record]) -> list[Transcript]:
    runs = []
    for record in records:
        if not recognises(record):
            raise record.expected("a Letta agent file")
        for agent in record.children("agents", "agent") if record.has("agents") else [record]:
            ids = agent.get("block_ids")
            shared = [b for b in record.children("blocks", "block") if isinstance(ids, list) and b.get("id") in ids]
            runs.append(_agent(agent, shared + agent.children("core_memory", "block")))
    return runs


def _agent(agent: Record, blocks: list[Record]) -> Transcript:
    conversation, messages = Conversation(agent.first("name", "id")), agent.children("messages", "message")
    prompt = "\n".join(_text(message) for message in messages if message.get("role") == "system")
    # Letta writes the memory blocks into its system message, but may have changed them since.
    missing = [f"{block.text('label')}: {block.text('value')}" for block in blocks if block.text("value") not in prompt]
    if parts := list(filter(None, ["" if prompt else agent.text("system"), *missing])):
        conversation.add(agent, "system", parts)
    for message in messages:
        _add(conversation, message)
    return conversation.transcript()


def _text(message: Record) -> str:
    if isinstance(message.get("content"), str):
        return message.text("content")
    return "\n".join(block.text("text") for block in message.children("content", "block"))


def _add(conversation: Conversation, message: Record) -> None:
    role = message.get("role")
    returns = [given for given in message.children("tool_returns", "result") if given.get("func_response") is not None]
    if role == "tool" and returns:
        for given in returns:
            call_id = given.get("tool_call_id") or message.get("tool_call_id")
            conversation.result(given, call_id, given.get("func_response"), failed=given.get("status") == "error")
    elif role == "approval" and not message.get("tool_calls"):
        answer = {key: message.get(key) for key in ("approve", "denial_reason", "approvals")}
        conversation.add(message, "user", Record(message.where, answer).without())
    elif role == "user" and (packed := Record(message.where, embedded(_text(message)))).has("type"):
        if packed.get("type") in _SYSTEM_EVENTS:
            conversation.result(message, None, message.get("content"), paired=False)
        else:
            plain = packed.get("type") == "user_message" and not _has_attachments(message)
            conversation.add(message, "user", packed.get("message") if plain else message.get("content"))
    else:
        role = "assistant" if role in ("approval", "summary") else role
        chat.add_message(conversation, Record(message.where, {**message.value, "role": role}))


def _has_attachments(message: Record) -> bool:
    return isinstance(content := message.get("content"), list) and len(content) > 1
