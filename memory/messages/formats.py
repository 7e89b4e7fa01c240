"""Takes a message of any provider's format, and reads, changes or translates it in the way of that format."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...edge import InvalidValue, check_size
from . import chat, responses
from .neutral import FORMATS, Format, Message, Neutral

MAX_OBJECT_DEPTH = 6  # at which an SDK's objects are looked for inside a dict


def to_data(message: object) -> Message:
    check_size(dict(message) if isinstance(message, Mapping) else message)
    data = _plain(message, 0)
    if not isinstance(data, Mapping):
        raise InvalidValue(f"a message must be a dict with a role, not {type(message).__name__}")
    if not isinstance(message, Mapping) and "stop_reason" in data:  # Anthropic's whole response
        data = {name: data.get(name) for name in ("role", "content")}
    return dict(data)


def check_message(message: object) -> Message:
    """The message as plain data. Raises InvalidValue unless it is a chat message or a Responses item."""
    return check_stored(to_data(message))


def check_stored(message: object) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidValue(f"a message must be a dict with a role, not {type(message).__name__}")
    (responses.check if responses.is_item(message) else chat.check)(message)
    return dict(message)


def _plain(value: Any, depth: int) -> Any:
    """An SDK's object becomes what that SDK would send for it."""
    if callable(getattr(value, "model_dump", None)):
        left_out = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=left_out)
    if depth < MAX_OBJECT_DEPTH and type(value) is list:
        return [_plain(item, depth + 1) for item in value]
    if depth < MAX_OBJECT_DEPTH and type(value) is dict:
        return {name: _plain(item, depth + 1) for name, item in value.items()}
    return value


def check_format(format: object) -> Format | None:
    for known in (None, *FORMATS):
        if format == known:
            return known
    raise InvalidValue(f"the format must be one of {', '.join(FORMATS)}, not {format!r:.40}")


def read(message: Mapping[str, Any]) -> Neutral:
    return responses.read(message) if responses.is_item(message) else chat.read(message)


def outline(message: Mapping[str, Any]) -> Message:
    """What is left of an erased message: its shape, its ids and its tools' names."""
    return responses.outline(message) if responses.is_item(message) else chat.outline(message)


def edited(message: Message, cuts: Mapping[int, str], mark: str) -> Message | None:
    """With the results numbered in `cuts` replaced and `mark` before its text. None if it has no place for text."""
    return responses.edited(message, cuts, mark) if responses.is_item(message) else chat.edited(message, cuts, mark)


def for_provider(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in chat.ADAPTER_FIELDS}


def write(neutral: Neutral, format: Format) -> list[Message]:
    """Text, calls and results in `format`. Nothing else carries over from one provider to another."""
    if not (neutral.said or neutral.calls or neutral.results):
        return []
    calls = tuple(replace(call, name=re.sub(r"[^A-Za-z0-9_-]", "_", call.name)) for call in neutral.calls)
    neutral = replace(neutral, calls=calls)
    if format == "responses":
        return responses.write(neutral)
    if format == "chat" and neutral.results:
        return chat.write_results(neutral.results) + write(replace(neutral, results=()), format)
    return [chat.write(neutral, format)]


def translate(message: Message, format: Format) -> list[Message]:
    """The message itself if it is in `format`, or else its equivalent."""
    items = message.get("openai_agents")  # version 0.1 stored a session's items inside chat messages
    if format == "responses" and isinstance(items, list) and items and all(isinstance(i, dict) for i in items):
        return items
    neutral = read(message)
    return [for_provider(message)] if format in neutral.formats else write(neutral, format)
