"""The dispatcher: from a model's tool call to an answer, with mistakes as answers too."""

import copy
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...edge import Flow, InvalidValue, Replica, UnknownFlow, UnknownState, UsageError
from ...memory import Memory
from .._chat import MemoryFactory
from .actions import Actions
from .answers import brief, dumps, page
from .arguments import read_arguments
from .catalogue import FLOW, FLOWS, IDEMPOTENCY_KEY, PREFIX, TOOLS, Schema, Tool, object_of

MAX_OPEN_FLOWS = 256


@dataclass(frozen=True)
class ToolResult:
    """A tool's answer. After a mistake `is_error` is true, `data` is `{"error": …}` and nothing was written."""

    data: dict[str, Any]
    is_error: bool = False

    @property
    def text(self) -> str:
        return dumps(self.data)


class Toolbox:
    """The tools for one flow, or for every flow of a replica, in which case each call names its flow.

    `only` picks tools by their short names, such as ("get", "recall"). With `require_keys` each write must bring an
    idempotency key. With `snapshots`, signed snapshots are files in that folder and not text in the answer.
    Calls from several threads run one at a time.
    """

    def __init__(
        self,
        target: Flow | Replica,
        *,
        only: Iterable[str] | None = None,
        read_only: bool = False,
        require_keys: bool = False,
        snapshots: str | os.PathLike[str] | None = None,
        memory_factory: MemoryFactory = Memory,
    ) -> None:
        if not isinstance(target, Flow | Replica):
            raise InvalidValue(f"a Toolbox needs a Flow or a Replica, not {type(target).__name__}")
        tools = TOOLS | {"flows": FLOWS} if isinstance(target, Replica) else TOOLS
        chosen = list(tools) if only is None else [only] if isinstance(only, str) else list(only)
        if unknown := [name for name in chosen if name not in tools]:
            raise InvalidValue(f"there is no tool {unknown[0]!r}; choose from {', '.join(tools)}")
        self._tools = {PREFIX + name: tools[name] for name in chosen if not (read_only and tools[name].writes)}
        self._memory_factory, self._require_keys = memory_factory, require_keys
        self._snapshots = None if snapshots is None else Path(os.path.expanduser(snapshots)).absolute()
        self._actions = target if isinstance(target, Replica) else Actions(target, memory_factory, self._snapshots)
        self._open: OrderedDict[str, Actions] = OrderedDict()
        self._lock = threading.Lock()

    def writes(self, name: str) -> bool:
        return name in self._tools and self._tools[name].writes

    def schemas(self, api: str = "chat") -> list[dict[str, Any]]:
        """The `tools` of a request, for `api` "chat" (Chat Completions) or "responses"."""
        if api not in ("chat", "responses"):
            raise InvalidValue(f'api must be "chat" or "responses", not {api!r}')
        functions = [
            {"name": name, "description": tool.description, "parameters": copy.deepcopy(self._schema(tool))}
            for name, tool in self._tools.items()
        ]
        if api == "chat":
            return [{"type": "function", "function": function} for function in functions]
        # Strict mode cannot express "any JSON value".
        return [{"type": "function", **function, "strict": False} for function in functions]

    def call(self, name: str, arguments: str | Mapping[str, Any] | None = None) -> ToolResult:
        """Run one tool. A mistake of the model's is returned; a failure of the disk is raised."""
        try:
            if name not in self._tools:
                raise UsageError(f"there is no tool {name!r:.80}; use {', '.join(self._tools)}")
            checked = read_arguments(arguments, self._schema(self._tools[name]))
            with self._lock:
                return ToolResult(self._run(name, checked))
        except UsageError as error:
            cures = {UnknownState: "history", UnknownFlow: "flows"}
            tool = PREFIX + cures.get(type(error), "")
            cure = f"; {tool} lists those that exist" if tool in self._tools else ""
            return ToolResult({"error": brief(f"{error}{cure}", 2000)}, is_error=True)

    def dispatch(self, tool_call: Any) -> dict[str, Any]:
        """Answer a call from either OpenAI API, as a dict or an SDK object, with the message to send back."""
        call = tool_call.model_dump() if hasattr(tool_call, "model_dump") else tool_call
        match call:
            case {"function": {"name": str(name)} as function, "id": call_id}:
                result = self.call(name, function.get("arguments"))
                return {"role": "tool", "tool_call_id": call_id, "content": result.text}
            case {"name": str(name), "call_id": call_id}:
                result = self.call(name, call.get("arguments"))
                return {"type": "function_call_output", "call_id": call_id, "output": result.text}
        raise InvalidValue(f"this is not a function call of the Chat Completions or Responses API: {call!r:.120}")

    def _schema(self, tool: Tool) -> Schema:
        properties, required = dict(tool.properties), tool.required
        if isinstance(self._actions, Replica) and tool is not FLOWS:
            properties, required = {"flow": FLOW} | properties, ("flow", *required)
        if tool.writes:
            properties["idempotency_key"] = IDEMPOTENCY_KEY
            required += ("idempotency_key",) * self._require_keys
        return object_of(properties, required)

    def _run(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        short = name.removeprefix(PREFIX)
        actions = self._actions
        if isinstance(actions, Replica):
            if short == "flows":
                return page(sorted(actions.flows()), arguments.get("offset", 0))
            actions = self._open_flow(actions, arguments.pop("flow"), create=short in ("update", "begin", "grow"))
        action = getattr(actions, short)
        if key := arguments.pop("idempotency_key", None):
            return actions.keyed.once(key, [name, arguments], lambda: action(**arguments))
        return dict(action(**arguments))

    def _open_flow(self, replica: Replica, name: str, *, create: bool) -> Actions:
        actions = self._open.pop(name, None) or Actions(
            replica.flow(name, create=create), self._memory_factory, self._snapshots
        )
        self._open[name] = actions
        if len(self._open) > MAX_OPEN_FLOWS:
            self._open.popitem(last=False)
        return actions
