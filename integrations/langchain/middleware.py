"""Middleware for `create_agent`: the flow keeps the conversation, and the model is handed a bounded context."""

import asyncio
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    PrivateStateAttr,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.config import get_config
from langgraph.runtime import Runtime
from langgraph.types import Command

from ...edge import Flow, InvalidValue, Replica, UsageError
from ...memory import Memory
from .._chat import MemoryFactory, check_budget
from ..tools import Toolbox
from ..tools.catalogue import PREFIX, TOOLS, object_of
from .conversation import Conversation
from .messages import bounded_messages
from .outcomes import Outcome

MAX_OPEN_THREADS = 256
MAX_EDITS = 64  # different arguments with which one tool call is run
THREAD_PREFIX = "langchain/"

_NOBODY = AIMessage("", id="")


class RecordedState(AgentState[Any]):
    flowstate_cursor: NotRequired[Annotated[str | None, PrivateStateAttr]]
    """The id of the last message that the flow has been given."""


class FlowStateMiddleware(AgentMiddleware[RecordedState, Any, Any]):
    """Records messages and tool calls, and replaces the model's messages with at most `budget` tokens of context.

    Given a Flow it keeps one conversation; given a Replica, one for each `thread_id`. `tools` names the Toolbox tools
    to offer the model. What `untrusted_tools` return is labelled so. `read_only_tools` have no side effects, so
    they may run again after a crash. List this middleware first, so that the others see the bounded context.
    """

    state_schema = RecordedState

    def __init__(
        self,
        target: Flow | Replica,
        *,
        budget: int = 4000,
        tools: Iterable[str] = (),
        untrusted_tools: Iterable[str] = (),
        read_only_tools: Iterable[str] = (),
        memory_factory: MemoryFactory = Memory,
    ) -> None:
        if not isinstance(target, Flow | Replica):
            raise InvalidValue(f"FlowStateMiddleware needs a Flow or a Replica, not {type(target).__name__}")
        self._target, self._budget, self._memory_factory = target, check_budget(budget), memory_factory
        self._untrusted, self._read_only = _names(untrusted_tools), _names(read_only_tools)
        self._open: OrderedDict[str, tuple[Conversation, Toolbox]] = OrderedDict()
        self._lock = threading.Lock()
        self.tools = [self._tool(name) for name in _names(tools)]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        return _with_cursor(request, handler(self._bounded(request)))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ExtendedModelResponse[Any]:
        return _with_cursor(request, await handler(await asyncio.to_thread(self._bounded, request)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Outcome]) -> Outcome:
        conversation = self._record(request.state)
        if self._is_own(request):
            return handler(_keyed(request))
        return conversation.call(request.tool_call, _keys(conversation, request), lambda: handler(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Outcome]]
    ) -> Outcome:
        conversation = await asyncio.to_thread(self._record, request.state)
        if self._is_own(request):
            return await handler(_keyed(request))
        keys = await asyncio.to_thread(_keys, conversation, request)
        return await conversation.acall(request.tool_call, keys, lambda: handler(request))

    def after_agent(self, state: RecordedState, runtime: Runtime[Any]) -> dict[str, Any]:
        self._record(state)
        return {"flowstate_cursor": state["messages"][-1].id if state["messages"] else None}

    async def aafter_agent(self, state: RecordedState, runtime: Runtime[Any]) -> dict[str, Any]:
        return await asyncio.to_thread(self.after_agent, state, runtime)

    def _record(self, state: Any) -> Conversation:
        conversation, _ = self._current()
        conversation.record(state["messages"], state.get("flowstate_cursor"))
        return conversation

    def _bounded(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        # The model's answer is recorded only when it is acted on, by which time a reviewer may have edited it.
        conversation = self._record({**request.state, "messages": request.messages})
        messages: list[Any] = bounded_messages(conversation.memory, self._budget)
        return request.override(messages=messages)

    def _is_own(self, request: ToolCallRequest) -> bool:
        return any(request.tool is tool for tool in self.tools)

    def _current(self) -> tuple[Conversation, Toolbox]:
        name = ""
        if isinstance(self._target, Replica):
            if (thread_id := get_config().get("configurable", {}).get("thread_id")) is None:
                raise UsageError('pass {"configurable": {"thread_id": …}} to the agent, or give the middleware a Flow')
            name = f"{THREAD_PREFIX}{thread_id}"
        with self._lock:
            if name not in self._open:
                flow = self._target.flow(name) if isinstance(self._target, Replica) else self._target
                conversation = Conversation(self._memory_factory(flow), self._untrusted, self._read_only)
                self._open[name] = conversation, Toolbox(flow, memory_factory=self._memory_factory)
                if len(self._open) > MAX_OPEN_THREADS:
                    self._open.popitem(last=False)
            self._open.move_to_end(name)
            return self._open[name]

    def _tool(self, name: str) -> BaseTool:
        if name not in TOOLS:
            raise InvalidValue(f"there is no tool {name!r}; choose from {', '.join(TOOLS)}")

        def run(**arguments: Any) -> str:
            result = self._current()[1].call(PREFIX + name, arguments)
            if result.is_error:
                raise ToolException(result.text)
            return result.text

        tool = TOOLS[name]
        schema = object_of(tool.properties, tool.required)
        return StructuredTool(
            name=PREFIX + name, description=tool.description, args_schema=schema, func=run, handle_tool_error=True
        )


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]


def _with_cursor(request: ModelRequest[Any], response: ModelResponse[Any]) -> ExtendedModelResponse[Any]:
    cursor = request.messages[-1].id if request.messages else None
    return ExtendedModelResponse(response, Command(update={"flowstate_cursor": cursor}))


def _keyed(request: ToolCallRequest) -> ToolCallRequest:
    """A call of the Toolbox is not recorded, so an idempotency key is what stops a replay from writing again."""
    call = request.tool_call
    if not TOOLS[call["name"].removeprefix(PREFIX)].writes:
        return request
    return request.override(tool_call={**call, "args": {**call["args"], "idempotency_key": _call_key(request)}})


def _asking(request: ToolCallRequest) -> AIMessage:
    return next((message for message in reversed(request.state["messages"]) if isinstance(message, AIMessage)), _NOBODY)


def _call_key(request: ToolCallRequest) -> str:
    """Models reuse call ids, so the asking message counts too. The arguments do not: a key outlasts their erasure."""
    call, asking = request.tool_call, _asking(request)
    namesakes = [other["args"] for other in asking.tool_calls if other["id"] == call["id"]]
    identity = [asking.id, call["id"], namesakes.index(call["args"]) if call["args"] in namesakes else 0]
    # Letters, in which no redaction's detector finds anything.
    return "".join(chr(ord("a") + byte % 26) for byte in hashlib.sha256(json.dumps(identity).encode()).digest()[:18])


def _keys(conversation: Conversation, request: ToolCallRequest) -> list[str]:
    """The keys to try in turn: a call whose arguments were edited after it had run is another call."""
    identity = [_asking(request).id, request.tool_call["id"], request.tool_call["args"]]
    old = hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()  # of release 0.1
    # Only where the record answers: a new call under that key would store a hash of its arguments.
    calls = conversation.memory.calls_with_key(request.tool_call["name"], old)
    if any(call.status in ("ok", "erased") or (call.side_effects and call.status != "error") for call in calls):
        return [old]
    key = _call_key(request)
    return [key + "+" * edits for edits in range(MAX_EDITS)]
