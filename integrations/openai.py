"""For the OpenAI Agents SDK: a Session, and the Toolbox as function tools."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any, cast

from ..edge import InvalidValue, Replica
from ..memory import Memory
from ._chat import MemoryFactory, Message, as_text, bounded_messages, check_budget, text_of, tool_call
from ._extras import needs_extra

with needs_extra("openai"):
    from agents import FunctionTool, Tool, TResponseInputItem
    from agents.memory import SessionSettings, await_session_mutation, coerce_session_settings, resolve_session_limit

from .tools import Toolbox

__all__ = ["FlowStateSession", "function_tools"]

Item = dict[str, Any]

_ORIGINAL = "openai_agents"
# The calls that the SDK runs itself. Each is answered by an item of its type with "_output" added.
_CALLS = ("function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call", "computer_call")
_OUTPUTS = tuple(f"{kind}_output" for kind in _CALLS)


class FlowStateSession:
    """A conversation, kept in the flow named `session_id`. It takes the place of `SQLiteSession`.

    With a `budget` the model is handed a context of at most that many tokens, and not the whole conversation.
    """

    def __init__(
        self,
        session_id: str,
        replica: Replica,
        *,
        budget: int | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
        memory_factory: MemoryFactory = Memory,
    ) -> None:
        if not isinstance(replica, Replica):
            raise InvalidValue(f"a FlowStateSession needs a Replica, not {type(replica).__name__}")
        self._budget = None if budget is None else check_budget(budget)
        self.session_id = session_id
        self.session_settings: SessionSettings | None = coerce_session_settings(session_settings or {})
        self.flow = replica.flow(session_id)
        self.memory = memory_factory(self.flow)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The items, oldest first. A limit gives exactly the newest so many, whatever the budget."""
        items = await asyncio.to_thread(self._read, resolve_session_limit(limit, self.session_settings))
        return cast(list[TResponseInputItem], items)

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        if items:
            await await_session_mutation(asyncio.to_thread(self._add, _checked(items)))

    async def pop_item(self) -> TResponseInputItem | None:
        return cast(TResponseInputItem | None, await await_session_mutation(asyncio.to_thread(self._pop)))

    async def clear_session(self) -> None:
        """Empty the conversation. The flow's history keeps it."""
        await await_session_mutation(asyncio.to_thread(self.memory.clear))

    def _add(self, items: list[Item]) -> None:
        # Redacted first: once a hosted tool's fields are written out as words, no path can reach them.
        items = self.memory.as_stored({_ORIGINAL: items})[_ORIGINAL]
        self.memory.extend(map(_message, _grouped(items)))

    def _read(self, limit: int | None) -> list[Item]:
        if limit is not None and limit <= 0:
            return []
        if limit is None and self._budget is not None:
            messages = _matched(bounded_messages(self.memory, self._budget))
        else:
            messages = self.memory.messages(limit=limit)
        items = [item for message in messages for item in _items(message)]
        return items[-limit:] if limit else items

    def _pop(self) -> Item | None:
        for message in self.memory.messages(limit=1):
            *rest, last = _items(message)
            self.memory.pop(leaving=_message(rest) if rest else None)
            return last
        return None


def function_tools(toolbox: Toolbox) -> list[Tool]:
    """The toolbox's tools, for `Agent(tools=…)`."""

    def tool(schema: dict[str, Any]) -> FunctionTool:
        async def invoke(context: object, arguments: str) -> str:
            return (await asyncio.to_thread(toolbox.call, schema["name"], arguments)).text

        return FunctionTool(
            name=schema["name"],
            description=schema["description"],
            params_json_schema=schema["parameters"],
            on_invoke_tool=invoke,
            strict_json_schema=False,
        )

    return [tool(schema) for schema in toolbox.schemas("responses")]


def _checked(items: object) -> list[Item]:
    try:
        copied = json.loads(json.dumps(items))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"a session's items must be JSON data: {error}") from None
    if not isinstance(copied, list) or not all(isinstance(item, dict) for item in copied):
        raise InvalidValue("a session's items must be a list of dicts")
    return copied


def _role(item: Item) -> str:
    if item.get("type") in _OUTPUTS:
        return "tool"
    return str(item["role"]) if item.get("role") in ("user", "system", "developer") else "assistant"


def _grouped(items: Iterable[Item]) -> list[list[Item]]:
    """One group for each response of the model: the API refuses reasoning without the item that followed it."""
    groups: list[list[Item]] = []
    for item in items:
        if groups and _role(item) == _role(groups[-1][-1]) == "assistant":
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def _message(group: list[Item]) -> Message:
    first = group[0]
    message: Message = {"role": _role(first), _ORIGINAL: group}
    if message["role"] == "tool":
        return message | {"content": _output_text(first), "tool_call_id": str(first.get("call_id"))}
    words, calls = [], []
    for item in group:
        kind = item.get("type", "message")
        if kind == "function_call":
            calls.append(tool_call(item.get("call_id"), str(item.get("name")), item.get("arguments", "{}")))
        elif kind in _CALLS:
            asked = {name: item[name] for name in ("input", "action", "actions", "operation") if item.get(name)}
            calls.append(tool_call(item.get("call_id"), str(item.get("name") or kind.removesuffix("_call")), asked))
        elif kind == "message":
            words.append(text_of(item.get("content")))
        elif kind != "reasoning":
            # Hosted tools: written out, so that they count against the budget and can be recalled.
            told = {name: value for name, value in item.items() if name not in ("id", "type", "encrypted_content")}
            if kind == "image_generation_call":
                told["result"] = "[image]"
            words.append(f"[{kind}] {as_text(told)}")
    return message | {"content": "\n".join(words)} | ({"tool_calls": calls} if calls else {})


def _output_text(item: Item) -> str:
    if item["type"] == "computer_call_output":
        return "[screenshot]"
    return as_text(item.get("output")) if item["type"] == "shell_call_output" else text_of(item.get("output"))


def _matched(messages: list[Message]) -> list[Message]:
    """The API wants a call and its output of one type. What was cut is told as a function's, so its turn must be."""
    turns: list[list[Message]] = []
    for message in messages:
        if turns and message["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    for turn in turns:
        kinds = {item.get("type") for message in turn for item in _items(message)}
        if kinds & {*_CALLS[1:], *_OUTPUTS[1:]} and not all(_ORIGINAL in message for message in turn):
            turn[:] = [{name: value for name, value in message.items() if name != _ORIGINAL} for message in turn]
    return [message for turn in turns for message in turn]


def _items(message: Message) -> list[Item]:
    """The original items; for a message of the context's or of another framework's, their equivalent."""
    original = message.get(_ORIGINAL)
    if isinstance(original, list) and original and all(isinstance(item, dict) for item in original):
        return original
    text = text_of(message.get("content"))
    if message["role"] in ("tool", "function"):
        return [{"type": "function_call_output", "call_id": message.get("tool_call_id") or "", "output": text}]
    calls = [
        {
            "type": "function_call",
            "call_id": call.get("id") or "",
            "name": call["function"]["name"],
            "arguments": as_text(call["function"].get("arguments", "{}")),
        }
        for call in message.get("tool_calls") or ()
    ]
    return [{"role": message["role"], "content": text}, *calls] if text or not calls else calls
