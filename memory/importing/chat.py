"""Chat messages as OpenAI and Anthropic take them."""

from .conversation import Conversation, Transcript, call
from .records import Record

_SAYS = ("content", "tool_calls", "function_call", "refusal")
_FIELDS = ("name", "tool_call_id", "is_error", "reasoning_content")
_OTHER_NAMES = {"name": ("tool_name",), "reasoning_content": ("reasoning", "thinking")}  # Ollama's and OpenRouter's
_READ = {"role", "tool_call_ids", "tool_returns", *_SAYS, *_FIELDS}
_SETTINGS = {"metadata", "extra", "usage", "cache_control", "logprobs", "provider_specific_fields"}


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
    for key, names in _OTHER_NAMES.items():
        fields[key] = fields[key] or next((text for text in map(record.get, names) if isinstance(text, str)), None)
    if isinstance(ids := record.get("tool_call_ids"), list) and ids:  # SWE-agent
        fields["tool_call_id"] = fields["tool_call_id"] or ids[0]
    content = record.get("content")
    unread = {key: value for key, value in record.without(*_READ, *_SETTINGS).items() if isinstance(value, list | dict)}
    if not content:
        spoken = Record(record.where, record.get("audio")).get("transcript")
        content = record.get("refusal") or unread.pop("parts", None) or spoken or content
    for key, value in unread.items():
        conversation.leave_out(f"message's field {key[:40]!r}", bool(value))
    conversation.add(record, record.text("role"), content, calls, **fields)
