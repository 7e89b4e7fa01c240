"""ChatGPT's `conversations.json`. Each conversation is a tree, of which we take the branch that was on the screen."""

from itertools import groupby
from typing import Any

from ..messages.neutral import as_text
from .conversation import Conversation, Transcript, call
from .records import Record

_TEXT_FIELDS = {
    **dict.fromkeys(("code", "execution_output", "audio_transcription"), ("text",)),
    **dict.fromkeys(("tether_quote", "sonic_webpage"), ("title", "url", "text")),
    "tether_browsing_display": ("summary", "result"),
    "system_error": ("name", "text"),
    "user_editable_context": ("user_profile", "user_instructions"),
    "model_editable_context": ("model_set_context",),
}


def recognises(record: Record) -> bool:
    return isinstance(record.get("mapping"), dict) and not record.has("role")


def read(records: list[Record]) -> list[Transcript]:
    return [_conversation(record) for record in records]


def _conversation(record: Record) -> Transcript:
    if not recognises(record):
        raise record.expected("a ChatGPT conversation, with a mapping")
    conversation, mapping = Conversation(record.first("conversation_id", "id")), record.child("mapping")
    nodes = {node_id: mapping.child(node_id) for node_id in mapping.value}
    branch = _current_branch(record, nodes)
    others = sum(bool(node.get("message")) for node_id, node in nodes.items() if node_id not in branch)
    conversation.leave_out("message on another branch", others)
    messages = [node.child("message") for node in reversed(branch.values()) if node.get("message")]
    for (role, name), turn in groupby(messages, _author):
        if role == "tool":  # a tool answers one call with several messages, such as one for each page
            outputs = list(turn)
            parts = [part for output in outputs for part in _parts(conversation, output.child("content"))]
            calls = conversation.messages[-1].get("tool_calls") if conversation.messages else None
            if parts or calls:
                conversation.add(outputs[0], role, parts, name=name, tool_call_id=calls and calls[-1]["id"])
        else:
            for message in turn:
                _add(conversation, role, message)
    return conversation.transcript()


def _current_branch(record: Record, nodes: dict[str, Record]) -> dict[str, Record]:
    """Newest first."""
    at, branch = record.text("current_node"), dict[str, Record]()
    if not at:
        leaves = nodes.keys() - {node.text("parent") for node in nodes.values()}
        if len(leaves) > 1:
            raise record.error("the conversation has several branches, and no current_node to choose one")
        at = next(iter(leaves or nodes), "")
    while at:
        if at in branch or at not in nodes:
            raise record.error(f"the message {at[:40]!r} is {'its own ancestor' if at in branch else 'missing'}")
        branch[at] = nodes[at]
        at = nodes[at].text("parent")
    return branch


def _author(message: Record) -> tuple[str, str]:
    return message.child("author").text("role"), message.child("author").text("name")


def _add(conversation: Conversation, role: str, message: Record) -> None:
    content, recipient = message.child("content"), message.text("recipient")
    last = conversation.messages[-1] if conversation.messages else {}
    join = not last.get("content") and not last.get("tool_calls")  # only reasoning so far
    for attachment in message.child("metadata").children("attachments", "attachment"):
        if not attachment.text("mime_type").startswith("image/"):
            conversation.leave_out("uploaded file that the export only names")
    if content.get("content_type") == "thoughts":
        thoughts = [
            thought.text("content") or thought.text("summary") for thought in content.children("thoughts", "part")
        ]
        if any(thoughts):
            conversation.add(message, role, None, join=join, reasoning_content="\n".join(thoughts))
    elif content.get("content_type") != "reasoning_recap":  # "Thought for 3 seconds"
        parts = _parts(conversation, content)
        if role == "assistant" and recipient not in ("", "all"):
            conversation.add(message, role, None, [call(None, recipient, "\n".join(map(as_text, parts)))], join=join)
        elif parts:
            conversation.add(message, role, parts, join=join)


def _parts(conversation: Conversation, content: Record) -> list[Any]:
    if not isinstance(content.get("parts"), list):
        return _part(conversation, content) if content.value else []
    return [
        part
        for inner in Record(content.where, content.get("parts")).items("part")
        for part in _part(conversation, inner)
    ]


def _part(conversation: Conversation, part: Record) -> list[Any]:
    kind = part.text("content_type")
    if not isinstance(part.value, dict):
        return [as_text(part.value)] if part.value else []
    if kind in _TEXT_FIELDS:
        return list(filter(None, map(part.text, _TEXT_FIELDS[kind])))
    if kind.endswith("asset_pointer"):
        return [{"type": "image" if kind.startswith("image") else "audio", **part.without("type")}]
    return [conversation.unknown("content", kind, part.value)]
