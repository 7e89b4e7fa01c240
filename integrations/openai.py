"""For the OpenAI Agents SDK: a Session, and the Toolbox as function tools."""

import asyncio
import json
from typing import Any, cast

from ..edge import InvalidValue, Replica
from ..memory import Memory
from ._chat import MemoryFactory, check_budget
from ._extras import needs_extra

with needs_extra("openai"):
    from agents import FunctionTool, Tool, TResponseInputItem
    from agents.memory import SessionSettings, await_session_mutation, coerce_session_settings, resolve_session_limit

from .tools import Toolbox

__all__ = ["FlowStateSession", "function_tools"]

Item = dict[str, Any]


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
            await await_session_mutation(asyncio.to_thread(self.memory.extend, _checked(items)))

    async def pop_item(self) -> TResponseInputItem | None:
        return cast(TResponseInputItem | None, await await_session_mutation(asyncio.to_thread(self._pop)))

    async def clear_session(self) -> None:
        """Empty the conversation. The flow's history keeps it."""
        await await_session_mutation(asyncio.to_thread(self.memory.clear))

    def _read(self, limit: int | None) -> list[Item]:
        if limit is not None and limit <= 0:
            return []
        if limit is None and self._budget is not None:
            return self.memory.context(self._budget, format="responses").messages
        return self.memory.messages(limit, format="responses")[-(limit or 0) :]

    def _pop(self) -> Item | None:
        # A message of another format, or one that release 0.1 stored, can be several items.
        items = self.memory.messages(1, format="responses")
        popped = self.memory.pop(leaving=items[:-1])
        return items[-1] if items else popped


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
