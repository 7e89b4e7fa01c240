"""Carries one side's changes to a channel over to the other side, through the channel's own reducer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel
from langgraph.channels.binop import _get_overwrite
from langgraph.graph.message import REMOVE_ALL_MESSAGES


class Unmergeable(Exception):
    """Only the application can say what the channel should hold. Never leaves the merge."""


def same(one: Any, other: Any) -> bool:
    """Equality that tells 1 from True and copes with arrays."""
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    try:
        return bool(one == other or (one != one and other != other))
    except ValueError:  # an array inside an object
        return hasattr(one, "__dict__") and same(vars(one), vars(other))


def apply(spec: BaseChannel[Any, Any, Any], value: Any, updates: Sequence[Any]) -> Any:
    # Reducers may change their arguments.
    channel = spec.from_checkpoint(value if value is MISSING else deepcopy(value))
    try:
        for update in deepcopy(updates):
            channel.update([_without_repeated_removals(update, channel)])
    except Exception as error:
        raise Unmergeable(f"its reducer raised {error!r}") from error
    return channel.get() if channel.is_available() else MISSING


def _listed(update: Any) -> list[Any]:
    return update if isinstance(update, list) else [update]


def _without_repeated_removals(update: Any, channel: BaseChannel[Any, Any, Any]) -> Any:
    """Both sides may have trimmed the same message, and add_messages refuses to remove it twice."""
    if not any(isinstance(item, RemoveMessage) for item in _listed(update)):
        return update
    held = {_field(item, "id") for item in [*channel.get(), *_listed(update)] if not isinstance(item, RemoveMessage)}
    return [item for item in _listed(update) if not isinstance(item, RemoveMessage) or item.id in held]


def _wipes(update: Any) -> bool:
    clears = any(isinstance(item, RemoveMessage) and item.id == REMOVE_ALL_MESSAGES for item in _listed(update))
    return clears or _get_overwrite(update)[0]


def _are_messages(value: Any) -> bool:
    """Whether it is a list of messages, each with an id of its own."""
    if not isinstance(value, list):
        return False
    return len({message.id for message in value if isinstance(message, BaseMessage) and message.id}) == len(value)


def _news(before: Any, update: Any) -> Any:
    """A subgraph returns all of its state. What it only passed on must not undo the other side's changes."""
    if type(before) is dict and type(update) is dict:
        return {key: value for key, value in update.items() if not same(before.get(key, MISSING), value)}
    if type(update) is list and _are_messages(before):
        old = {message.id: message for message in before}
        return [item for item in update if not (isinstance(item, BaseMessage) and same(old.get(item.id), item))]
    return update


def _guesses(before: Any, after: Any) -> Iterator[list[Any]]:
    """Updates that might lead from one value to the other."""
    if isinstance(before, list | str) and isinstance(after, type(before)) and same(after[: len(before)], before):
        yield [after[len(before) :]]
        yield list(after[len(before) :])
    elif isinstance(before, list) and isinstance(after, list):
        if _are_messages(before) and _are_messages(after):
            old, kept = {message.id: message for message in before}, {message.id for message in after}
            removed = [RemoveMessage(id=gone) for gone in old if gone not in kept]
            yield [removed + [message for message in after if not same(old.get(message.id), message)]]
    elif isinstance(before, dict) and isinstance(after, dict):
        yield [{key: value for key, value in after.items() if not same(before.get(key, MISSING), value)}]
    elif hasattr(before, "__sub__") and (type(before) is type(after) or {type(before), type(after)} == {int, float}):
        with suppress(TypeError, ValueError):
            yield [after - before]
    if not isinstance(after, list | dict | set):
        yield [after]


def _explain(spec: BaseChannel[Any, Any, Any], before: Any, after: Any, recorded: list[Any]) -> list[Any]:
    """The updates that one step made, checked by running the reducer.

    LangGraph does not always save them (durability="exit", updates to a past checkpoint), and then they are
    worked out from the two values.
    """
    candidates = list(_guesses(before, after))
    # Replayed, a wipe would also take what its writer never saw. Messages can be removed one by one instead.
    if not any(map(_wipes, recorded)):
        candidates[:0] = [_news(before, update) for update in recorded], recorded
    elif not (isinstance(before, list) and isinstance(after, list)):
        raise Unmergeable("one side replaced its whole value")
    for updates in candidates:
        try:
            result = apply(spec, before, updates)
        except Unmergeable:
            continue
        if same(result, after) or (type(after) is float and type(result) is float and _close(result, after)):
            return updates
    raise Unmergeable("one side changed it in a way that its reducer cannot repeat")


def repeat(spec: BaseChannel[Any, Any, Any], value: Any, before: Any, after: Any, recorded: list[Any]) -> Any:
    """Change `value` as one step changed `before` into `after`."""
    try:
        updates = _explain(spec, before, after, recorded)
    except Unmergeable:
        if all(map(_are_messages, (value, before, after))):
            return _rewrite(value, before, after)
        raise
    return apply(spec, value, updates)


def _rewrite(value: list[BaseMessage], before: list[BaseMessage], after: list[BaseMessage]) -> list[BaseMessage]:
    """For a step that put messages ahead of those that it kept, as a summary does. No update can say that."""
    old, new = {message.id: message for message in before}, {message.id: message for message in after}
    kept = [key for key in new if key in old]
    if kept != [key for key in old if key in new]:
        raise Unmergeable("one side reordered its messages")
    merged = {message.id: message for message in value if message.id in new or message.id not in old}
    order, at, ahead = list(merged), 0, bool(kept)
    for key, message in new.items():
        if key in merged:
            at = order.index(key) + 1
        if not same(old.get(key), message):
            if key not in merged:
                order.insert(at if ahead else len(order), key)
                at += 1
            merged[key] = message
        ahead = ahead and key != kept[-1]
    return [merged[key] for key in order]


def _close(one: float, other: float) -> bool:
    return abs(one - other) <= 1e-12 * abs(other)


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, dict) else getattr(message, name, None)


def _calls(message: Any) -> list[Any]:
    calls = _field(message, "tool_calls")
    return [_field(call, "id") for call in calls] if isinstance(calls, list) else []


def keep_results_beside_calls(messages: list[Any]) -> list[Any]:
    """Move each tool result up to its call. Where both sides ran one call, equal results count once."""
    ordered: list[Any] = []
    for message in messages:
        call = _field(message, "tool_call_id")
        # Models reuse call ids, so a result belongs to the nearest call before it.
        callers = (at for at in reversed(range(len(ordered))) if call in _calls(ordered[at]))
        start = next(callers, None) if isinstance(call, str) else None
        if start is None:
            ordered.append(message)
            continue
        end = start + 1
        while end < len(ordered) and _field(ordered[end], "tool_call_id") is not None:
            end += 1
        twins = [result for result in ordered[start + 1 : end] if _field(result, "tool_call_id") == call]
        if len(twins) < _calls(ordered[start]).count(call):
            ordered.insert(end, message)
        elif not same(_field(twins[0], "content"), _field(message, "content")):
            raise Unmergeable(f"the tool call {call!r} has two different results")
    return ordered
