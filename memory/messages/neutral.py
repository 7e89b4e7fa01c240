"""What a message says, whichever provider's shape it has. Counting, digests and recall read only this."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

Message = dict[str, Any]
Format = Literal["chat", "anthropic", "responses"]

FORMATS: tuple[Format, ...] = ("chat", "anthropic", "responses")
ERASED = "[erased]"


def as_text(value: object) -> str:
    """Any stored value, as a model should read it."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        with suppress(ValueError, RecursionError):
            return repr(value)
        return f"<{type(value).__name__}>"


@dataclass(frozen=True)
class Call:
    """A tool call as a message states it."""

    id: str
    name: str
    arguments: str
    kind: str = "function_call"  # the type of the Responses item
    may_wait: bool = False  # the provider accepts it without a result


@dataclass(frozen=True)
class Result:
    call_id: str
    text: str
    kind: str = "function_call"  # of the call
    failed: bool = False  # the message says so outside the text

    @property
    def told(self) -> str:
        return f"Error: {self.text}" if self.failed and not self.text.lower().startswith("error") else self.text


@dataclass(frozen=True)
class Neutral:
    role: str  # "tool" for whatever holds results
    formats: frozenset[Format]  # those that take the message as it is
    said: str = ""  # the text beside the calls and the results
    calls: tuple[Call, ...] = ()
    results: tuple[Result, ...] = ()
    thinking: str = ""  # counted, but neither quoted nor recalled
    opaque_tokens: int = 0  # an estimate for attachments and encrypted content
    signed: bool = False  # holds thinking that is valid only after the messages that preceded it
    compaction: bool = False  # the provider's only record of the messages that it replaced
    item: str = ""  # the type of a Responses item
    caller: str = ""  # the id of the call that this item belongs to
