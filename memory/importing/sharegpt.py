"""ShareGPT: turns of `from` and `value`, with the `function_call` and `observation` turns of LLaMA-Factory."""

import re

from .conversation import Conversation, Transcript, call
from .records import Record, embedded

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def recognises(record: Record) -> bool:
    return record.has("from", "value") and not record.has("role")


def read(records: list[Record]) -> list[Transcript]:
    conversation, calls = Conversation(), 0
    for record in records:
        if not recognises(record):
            raise record.expected("a ShareGPT turn, with from and value")
        speaker, value = record.text("from").strip().lower(), record.get("value")
        if speaker == "function_call":
            calls = _add_calls(conversation, record)
        elif speaker == "observation":
            outputs = embedded(value) if isinstance(value, str) and calls > 1 else value
            one_each = calls > 1 and isinstance(outputs, list) and len(outputs) == calls
            for output in outputs if one_each else [value]:
                conversation.result(record, None, output)
            calls = 0
        else:
            conversation.add(record, speaker, value)
    return [conversation.transcript()]


def _add_calls(conversation: Conversation, record: Record) -> int:
    value, reasoning = record.get("value"), None
    if isinstance(value, str):
        if thought := _THOUGHT.match(value):
            value, reasoning = value[thought.end() :], thought[1].strip()
        value = embedded(value)
    stated = Record(record.where, value if isinstance(value, list) else [value]).items("call")
    for made in stated:
        if not made.has("name"):
            raise made.expected("a call in JSON, with a name and arguments")
    calls = [call(None, made.get("name"), made.first("arguments", "parameters")) for made in stated]
    conversation.add(record, "assistant", None, calls, reasoning_content=reasoning)
    return len(calls)
