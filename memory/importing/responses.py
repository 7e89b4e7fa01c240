"""Items of OpenAI's Responses API, which the Agents SDK and Codex store too."""

from . import chat
from .conversation import Conversation, Transcript, call
from .records import Record

_BOOKKEEPING = ("type", "id", "call_id", "status", "name", "provider_data")
_OUTPUTS = ("output", "outputs", "result", "results", "error")


def recognises(record: Record) -> bool:
    kind = record.get("type")
    is_item = isinstance(kind, str) and (
        kind in ("reasoning", "compaction") or kind.endswith(("_call", "_call_output"))
    )
    is_response = record.get("object") == "response" and not isinstance(record.get("input"), list)  # or a whole run
    return (is_item and not record.has("role")) or is_response


def read(records: list[Record]) -> list[Transcript]:
    conversation = Conversation()
    for record in records:
        add_item(conversation, record)
    return [conversation.transcript()]


def add_item(conversation: Conversation, item: Record) -> None:
    kind = item.text("type")
    if item.get("object") == "response":
        for inner in item.children("output", "item"):
            add_item(conversation, inner)
    elif item.get("role") == "assistant" and kind == "message":
        last = conversation.messages[-1] if conversation.messages else {}
        conversation.add(item, "assistant", item.get("content"), join=not last.get("content"))
    elif item.has("role") or not kind:
        chat.add_message(conversation, item)
    elif kind == "reasoning":
        parts = item.children("content", "part") or item.children("summary", "part")
        if text := "\n".join(part.text("text") for part in parts):
            conversation.add(item, "assistant", None, join=True, reasoning_content=text)
        elif item.get("encrypted_content"):
            conversation.leave_out("encrypted reasoning")
    elif kind.endswith("_call") or kind == "program":
        _add_call(conversation, item, kind.removesuffix("_call"))
    elif kind.endswith("_output"):
        output = item.get("output") if item.has("output") else item.without(*_BOOKKEEPING)
        conversation.result(item, item.first("call_id", "id"), [output] if _is_block(output) else output)
    elif kind == "compaction":  # the only record of what it replaced
        conversation.keep(item)
        conversation.notes["encrypted compaction, kept but not read"] += 1
    elif item.has("encrypted_content"):
        conversation.leave_out(f"encrypted item of type {kind[:40]!r}")
    else:
        conversation.result(item, None, conversation.unknown("item", kind, item.value), paired=False)


def _is_block(output: object) -> bool:
    return isinstance(output, dict) and "type" in output


def _add_call(conversation: Conversation, item: Record, tool: str) -> None:
    """A call that the provider ran has no `call_id`, and holds its own output if the file has that."""
    call_id, arguments = item.first("call_id", "id"), item.first("arguments", "input")
    if arguments is None:
        arguments = item.without(*_BOOKKEEPING, *_OUTPUTS)
    conversation.add(item, "assistant", None, [made := call(call_id, item.get("name") or tool, arguments)], join=True)
    if (output := item.first(*_OUTPUTS)) is not None:
        if tool == "image_generation":
            output = [{"type": "image", "data": output}]
        conversation.result(item, made["id"], output, failed=bool(item.get("error")))
    elif not item.get("call_id") and item.get("status") in ("completed", "failed"):
        conversation.result(item, made["id"], {"status": item.get("status")})
