"""LangChain's messages, as `messages_to_dict`, `dumpd` or `model_dump` writes them."""

from . import chat
from .conversation import Conversation, Transcript, call
from .records import Record

_KINDS = ("human", "ai", "system", "tool", "function", "chat")


def recognises(record: Record) -> bool:
    return _kind(record) in _KINDS and _fields(record).has("content") and not record.has("role")


def read(records: list[Record]) -> list[Transcript]:
    conversation = Conversation()
    for record in records:
        if (kind := _kind(record)) in _KINDS and _fields(record).has("content"):
            _add(conversation, kind, _fields(record))
        elif record.has("role"):
            chat.add_message(conversation, record)
        else:
            raise record.expected(f"a LangChain message of type {', '.join(_KINDS)}")
    return [conversation.transcript()]


def _kind(record: Record) -> str:
    path = record.get("id")
    name = path[-1] if record.has("lc") and isinstance(path, list) and path else record.get("type")
    return str(name).removesuffix("Chunk").removesuffix("Message").lower()


def _fields(record: Record) -> Record:
    return next((record.child(key) for key in ("data", "kwargs") if isinstance(record.get(key), dict)), record)


def _add(conversation: Conversation, kind: str, message: Record) -> None:
    if kind == "tool":
        failed = message.get("status") == "error"
        conversation.result(message, message.get("tool_call_id"), message.get("content"), failed=failed)
        conversation.leave_out("tool's artifact, which no model saw", message.get("artifact") is not None)
        return
    stated = message.children("tool_calls", "tool call") + message.children("invalid_tool_calls", "invalid call")
    plain = {
        **message.child("additional_kwargs").value,  # old versions keep the calls here
        "role": message.get("role") if kind == "chat" else kind,
        "content": message.get("content"),
        "name": message.get("name"),
    }
    if stated:
        plain["tool_calls"] = [call(made.get("id"), made.get("name") or "", made.get("args")) for made in stated]
    chat.add_message(conversation, Record(message.where, plain))
