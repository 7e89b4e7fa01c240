"""One conversation of an agent: brings the memory level with the graph's messages, and records its tool calls."""

import inspect
import itertools
import json
import keyword
import threading
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolCall, ToolMessage

from ...memory import ERASED, BudgetTooSmall, KeyReused, Memory, OutcomeUnknown, OutputErased, OutputNotStored
from .._chat import Message, text_of
from .messages import from_stored, stored_id, to_stored
from .outcomes import Outcome, ToolError, answer, from_output, is_whole, to_output

_SLACK = 64  # messages from elsewhere that may have arrived since the last model call
_UNKNOWN = (
    "Outcome unknown: this call was started before and may have taken effect, so it was not made again. "
    "Check whether it did before you repeat it."
)
_REFUSALS = (KeyReused, OutcomeUnknown, OutputErased, OutputNotStored)
_GONE = "This call was made before and its output was erased or could not be kept, so it was not made again."


class Conversation:
    def __init__(self, memory: Memory, untrusted: Collection[str], repeatable: Collection[str]) -> None:
        self.memory, self._untrusted, self._repeatable = memory, untrusted, repeatable
        self._lock = threading.Lock()

    def record(self, messages: Sequence[BaseMessage], cursor: str | None) -> None:
        """Add the messages that are new. Those up to `cursor` are not, even if a rewind has dropped them since."""
        with self._lock:
            new = self._unrecorded(messages, cursor)
            if not new:
                return
            names = {c["id"]: c["name"] for m in messages if isinstance(m, AIMessage) for c in m.tool_calls}
            entries: list[tuple[Message, bool, str | None]] = [(*result, None) for result in self._salvaged(new)]
            for message in new:
                message.id = message.id or str(uuid.uuid4())
                tool = names.get(message.tool_call_id, message.name) if isinstance(message, ToolMessage) else None
                # A key outlasts erasure, so the graph's copy cannot bring a message back. A prompt may well come again.
                key = None if isinstance(message, SystemMessage) else message.id
                entries.append((to_stored(message), tool in self._untrusted, key))
            for untrusted, run in itertools.groupby(entries, key=lambda entry: entry[1]):
                stored, _, keys = zip(*run, strict=True)
                self.memory.extend(stored, origin="untrusted" if untrusted else None, keys=keys)

    def _unrecorded(self, messages: Sequence[BaseMessage], cursor: str | None) -> list[BaseMessage]:
        ids = [message.id for message in messages]
        if cursor is not None and cursor in ids:
            new = messages[ids.index(cursor) + 1 :]
            known = set(map(stored_id, self.memory.messages(limit=len(new) + _SLACK))) - {None} if new else set()
            return [message for message in new if message.id not in known]
        # A caller may put a fresh prompt before the old messages, so the prompt is compared apart.
        prompt = list(itertools.takewhile(lambda message: isinstance(message, SystemMessage), messages))
        said = messages[len(prompt) :]
        has_history = any(isinstance(message, AIMessage) for message in said)
        stored = self.memory.messages(limit=None if has_history else len(said) + _SLACK)
        known = set(map(stored_id, stored)) - {None}
        start = max((index + 1 for index, message in enumerate(said) if message.id in known), default=0)
        if start:  # an erased message has lost its id
            ids = list(map(stored_id, stored))
            after = stored[ids.index(said[start - 1].id) + 1 :]
            stored = list(itertools.takewhile(lambda message: message.get("content") == ERASED, after))
        start += _retold(map(self._as_stored, said[start:]), stored)
        if prompt and self._is_in_force([m for m in (*prompt, *said[:start]) if isinstance(m, SystemMessage)]):
            prompt = []
        return [*prompt, *said[start:]]

    def _as_stored(self, message: BaseMessage) -> Message:
        return self.memory.as_stored(to_stored(message))

    def _is_in_force(self, instructions: Sequence[BaseMessage]) -> bool:
        """Whether these are the newest system messages. The context has those at hand, however old they are."""
        texts = [text_of(self._as_stored(message)["content"]) for message in instructions]
        # Of its own: the memory takes its last context for the one that the model was given.
        reader = Memory(self.memory.flow, self.memory.count_tokens, key=self.memory.key)
        try:
            context = reader.context(format="chat")
        except BudgetTooSmall as error:
            context = reader.context(2 * error.needed, format="chat")
        shown = [message["content"] for message in context.messages if message["role"] in ("system", "developer")]
        return Counter(map(text_of, shown[-len(texts) :])) == Counter(texts)

    def _salvaged(self, new: Sequence[BaseMessage]) -> list[tuple[Message, bool]]:
        """The results of calls that finished just before a run died, and that no message of the graph will bring."""
        last = next(iter(self.memory.messages(limit=1)), {})
        if not last.get("tool_calls") or isinstance(new[0], ToolMessage):
            return []
        if isinstance(new[0], AIMessage) and last.get("content") == ERASED:  # the same call, which is being resumed
            return []
        since = {s.id for s in itertools.takewhile(lambda s: s.message != last, reversed(self.memory.steps()))}
        finished = [call for call in self.memory.calls() if call.id in since and call.status == "ok"]
        asked = from_stored(last)
        results = []
        for call in asked.tool_calls if isinstance(asked, AIMessage) else ():
            for done in finished:
                if (done.name, done.arguments) == (call["name"], _arguments(call)):
                    finished.remove(done)
                    results.append((to_stored(answer(call, done.output)), done.name in self._untrusted))
                    break
        return results

    def call(self, call: ToolCall, keys: Sequence[str], run: Callable[[], Outcome]) -> Outcome:
        """Run a tool, unless the record holds this very call already."""
        outcomes: list[Outcome] = []
        began: list[str] = []

        def attempt(**arguments: Any) -> Any:
            began.append(key)
            outcomes.append(run())
            return to_output(outcomes[0], call, self._redacted)

        for key in keys:
            try:
                output = self._recorded(attempt, call, key)(**_arguments(call))
                break
            except ToolError:
                return outcomes[0]
            except _REFUSALS as error:
                if began:  # the tool's own, from a call that it records itself
                    raise
                if not isinstance(error, KeyReused) or key == keys[-1]:
                    return _not_repeated(call, error)
        if outcomes:
            return outcomes[0]
        return run() if self._runs_again(call, output) else from_output(output, call)

    async def acall(self, call: ToolCall, keys: Sequence[str], run: Callable[[], Awaitable[Outcome]]) -> Outcome:
        outcomes: list[Outcome] = []
        began: list[str] = []

        async def attempt(**arguments: Any) -> Any:
            began.append(key)
            outcomes.append(await run())
            return to_output(outcomes[0], call, self._redacted)

        for key in keys:
            try:
                output = await self._recorded(attempt, call, key)(**_arguments(call))
                break
            except ToolError:
                return outcomes[0]
            except _REFUSALS as error:
                if began:
                    raise
                if not isinstance(error, KeyReused) or key == keys[-1]:
                    return _not_repeated(call, error)
        if outcomes:
            return outcomes[0]
        return await run() if self._runs_again(call, output) else from_output(output, call)

    def _redacted(self, output: Any) -> Any:
        policy = self.memory.flow.replica.redaction
        return policy.value(output, (self.memory.key, "log", "says", "content")) if policy else output

    def _runs_again(self, call: ToolCall, output: Any) -> bool:
        return call["name"] in self._repeatable and not is_whole(output)

    def _recorded(self, attempt: Any, call: ToolCall, key: str) -> Callable[..., Any]:
        # The recorder names the arguments from the signature.
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in _arguments(call)]
        attempt.__signature__ = inspect.Signature(parameters)
        decorate = self.memory.tool(
            name=call["name"],
            side_effects=call["name"] not in self._repeatable,
            origin="untrusted" if call["name"] in self._untrusted else "tool",
            in_context=False,  # the graph's own messages bring the call and its result
        )
        return decorate(attempt).with_key(key)


def _not_repeated(call: ToolCall, error: Exception) -> ToolMessage:
    return answer(call, _UNKNOWN if isinstance(error, OutcomeUnknown) else _GONE, "error")


def _retold(messages: Iterable[Message], stored: list[Message]) -> int:
    """How many leading messages repeat the transcript, as when a caller keeps the history itself, without ids."""
    transcript = ((message.get("role"), text_of(message.get("content"))) for message in stored)
    count = 0
    for index, message in enumerate(messages):
        forms = (message["role"], text_of(message["content"])), (message["role"], ERASED)
        if not any(one in forms for one in transcript):  # consumes it, so the order must match
            break
        if message["role"] != "user":  # a user may well say the same thing twice
            count = index + 1
    return count


def _arguments(call: ToolCall) -> dict[str, Any]:
    arguments: dict[str, Any] = json.loads(json.dumps(call["args"], default=repr))
    usable = all(
        name.isidentifier() and not keyword.iskeyword(name) and name not in ("self", "cls") for name in arguments
    )
    return arguments if usable else {"arguments": arguments}
