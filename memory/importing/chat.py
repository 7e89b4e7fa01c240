"""Chat messages as OpenAI and Anthropic take them."""

from .conversation import Conversation, Transcript, call
from .records import Record

_SAYS = ("content", "tool_calls", "function_call", "refusal")
_FIELDS = ("name", "tool_call_id", "is_error", "reasoning_content")


def recognises(record: Record) -> bool:
    return record.has("role")


def read(records: list[Record]) -> list[Transcript]:
    conversation = Conversation()
    for record in records:
        add_message(conversation, record)
    return [conversation.transcript()]


def add_message(conversation: Conversation, record: Record) -> None:
    if not record.has("role"):
        raise record.expected("a chat message with a role")
    if not any(map(record.has, _SAYS)) and record.value.keys() - {"role", *_FIELDS}:
        raise record.error(f"the message has no content; its keys are {', '.join(record.value):.80}")
    calls = [made.value for made in record.children("tool_calls", "tool call")]
    for number, made in enumerate(calls):
        if isinstance(custom := made.get("custom"), dict):
            calls[number] = call(made.get("id"), custom.get("name"), custom.get("input"))
    if not calls and (legacy := record.child("function_call")).value:
        calls = [call(None, legacy.get("name"), legacy.get("arguments"))]
    fields = {key: record.get(key) for key in _FIELDS}
    if isinstance(ids := record.get("tool_call_ids"), list) and ids:  # SWE-agent
        fields["tool_call_id"] = fields["tool_call_id"] or ids[0]
    content = record.get("content")
    if not content and record.get("refusal"):
        content = record.get("refusal")
    conversation.add(record, record.text("role"), content, calls, **fields)
