"""A memory for the chains and agents of `langchain_classic`."""

from typing import Annotated, Any

from langchain_classic.base_memory import BaseMemory
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from pydantic import BeforeValidator, Field, PrivateAttr

from ...edge import Flow, UsageError
from ...memory import Memory
from .._chat import MemoryFactory, as_text, check_budget, check_flow
from .messages import bounded_messages, to_stored

_BLOCKS = {
    "text",
    "thinking",
    "redacted_thinking",
    "reasoning",
    "image",
    "image_url",
    "audio",
    "input_audio",
    "video",
    "file",
}


class FlowStateMemory(BaseMemory):
    """Takes the place of `ConversationBufferMemory`, and gives the prompt at most `budget` tokens of the past."""

    flow: Annotated[Flow, BeforeValidator(check_flow)] = Field(exclude=True)
    budget: Annotated[int, BeforeValidator(check_budget)] = 2000
    memory_key: str = "history"
    input_key: str | None = None
    output_key: str | None = None
    return_messages: bool = False
    memory_factory: MemoryFactory = Field(default=Memory, exclude=True)
    _memory: Memory = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        self._memory = self.memory_factory(self.flow)

    @property
    def memory(self) -> Memory:
        return self._memory

    @property
    def memory_variables(self) -> list[str]:
        return [self.memory_key]

    def load_memory_variables(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self.return_messages:
            return {self.memory_key: bounded_messages(self._memory, self.budget)}
        return {self.memory_key: self._memory.context(budget=self.budget).text}

    def save_context(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
        """Record one exchange in one node, with an agent's tool calls if it returns its intermediate steps."""
        asked = _pick(inputs, self.input_key, "input", ignored=(self.memory_key, "stop"))
        answered = _pick(outputs, self.output_key, "output", ignored=("intermediate_steps",))
        messages = [to_stored(message) for message in _messages(asked, HumanMessage)]
        for number, (action, observation) in enumerate(outputs.get("intermediate_steps", ())):
            call_id = getattr(action, "tool_call_id", f"call_{number}")
            arguments = action.tool_input if isinstance(action.tool_input, dict) else {"input": action.tool_input}
            messages += [
                to_stored(AIMessage("", tool_calls=[{"id": call_id, "name": action.tool, "args": arguments}])),
                {"role": "tool", "tool_call_id": call_id, "content": as_text(observation)},
            ]
        self._memory.extend(messages + [to_stored(message) for message in _messages(answered, AIMessage)])

    def clear(self) -> None:
        """Empty the memory. The flow's history keeps it."""
        self._memory.clear()


def _pick(values: dict[str, Any], key: str | None, side: str, *, ignored: tuple[str, ...]) -> Any:
    names = [name for name in values if name not in ignored]
    key = key or (names[0] if len(names) == 1 else side)
    if key not in values:
        raise UsageError(f"cannot tell which {side} to remember: set {side}_key to one of {names}")
    return values[key]


def _messages(value: object, kind: type[HumanMessage] | type[AIMessage]) -> list[BaseMessage]:
    if isinstance(value, BaseMessage):
        return [value]
    if isinstance(value, list) and value and all(isinstance(item, BaseMessage) for item in value):
        return value
    if isinstance(value, list) and value and all(_is_block(item) for item in value):
        return [kind(value)]
    return [kind(as_text(value))]


def _is_block(item: object) -> bool:
    """Whether this is a part of a message's content, as some models answer with, and not data that has a type."""
    return isinstance(item, dict) and isinstance(item.get("type"), str) and item["type"] in _BLOCKS
