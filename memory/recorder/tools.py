"""Records tool calls, and answers them from the record when a run is resumed.

A call is two nodes: one before the function runs, one after. A crash between them leaves "outcome unknown". The nth
call that a Memory sees with some name and arguments is the nth that is recorded with them, not counting those that
failed. A call with a key is filed under its name and key alone, and stays filed when its steps are abandoned.
"""

import asyncio
import copy
import functools
import hashlib
import inspect
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from ...edge import Append, InvalidValue, UsageError
from ..errors import OutcomeUnknown, OutputErased, OutputNotStored
from ..log import Draft, Log
from ..messages.steps import Origin, Step, as_text, check_text
from ..messages.words import shorten

P = ParamSpec("P")
R = TypeVar("R")

Status = Literal["ok", "error", "outcome unknown", "erased", "not stored"]

MAX_ERROR_CHARS = 4000
CALLS, KEYED = "_calls", "_keyed"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    status: Status
    output: Any
    error: str | None
    duration_s: float | None
    side_effects: bool
    non_deterministic: bool

    @property
    def repeatable(self) -> bool:
        """Whether calling again is known to be harmless and to give the same output."""
        return self.status == "ok" and not self.side_effects and not self.non_deterministic


@dataclass(frozen=True)
class Options:
    name: str
    side_effects: bool = True
    non_deterministic: bool = False
    origin: Origin = "tool"
    replay: bool = True
    in_context: bool = True


@dataclass(frozen=True)
class Slot:
    """Where a call's attempts are listed. No step holds these hashes, so erasing the list leaves none."""

    table: str
    name: str
    request: str | None = None  # a keyed call's arguments

    def file(self, draft: Draft, start: Step, end: Step | None) -> None:
        entry = [start.id, end.id if end else None, self.request]
        draft.delta[draft.log.key, self.table, self.name] = Append(entry if self.request else entry[:2])


@dataclass(frozen=True)
class Attempt:
    start: Step
    slot: Slot | None


def _status(end: Step | None) -> Status:
    if end is None:
        return "outcome unknown"
    if end.details["outcome"].get("error") is not None:
        return "error"
    return "erased" if end.erased else "not stored" if end.details["outcome"].get("lost") else "ok"


def describe(start: Step, end: Step | None) -> ToolCall:
    call, outcome = start.details["call"], end.details["outcome"] if end else {}
    status = _status(end)
    return ToolCall(
        start.id,
        str(call.get("name")),
        copy.deepcopy(call.get("arguments", {})),
        status,
        copy.deepcopy(outcome.get("output", end.content)) if end and status in ("ok", "not stored") else None,
        outcome.get("error"),
        outcome.get("duration_s"),
        bool(call.get("side_effects")),
        start.non_deterministic,
    )


def recorded(steps: Iterable[Step]) -> list[tuple[Step, Step | None]]:
    """Each call's step with its outcome's, oldest first."""
    steps = list(steps)
    ends = {str(step.details["outcome"].get("of")): step for step in steps if "outcome" in step.details}
    return [(step, ends.get(step.id)) for step in steps if "call" in step.details]


def _fingerprint(value: object) -> str:
    """Equal for equal arguments in every process, which repr is not for sets and not enough for arrays."""
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{_fingerprint(k)}:{_fingerprint(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "set(" + ",".join(sorted(map(_fingerprint, value))) + ")"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}(" + ",".join(map(_fingerprint, value)) + ")"
    if type(value) is int:
        return hex(value)
    if type(value).__module__ == "numpy":
        array: Any = value
        return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    return ascii(value)


def _slot(name: str, arguments: dict[str, Any], key: str | None) -> Slot:
    def digest(*parts: object) -> str:
        return hashlib.sha256(_fingerprint(list(parts)).encode()).hexdigest()[:24]

    try:
        request = digest(name, arguments, key)
    except RecursionError:
        raise InvalidValue(f"the arguments of {name} contain themselves or nest too deeply") from None
    return Slot(CALLS, request) if key is None else Slot(KEYED, digest(name, key), request)


def _entries(listed: object) -> list[list[Any]]:
    """Other writers share the flow, so whatever is no entry is passed over."""
    entries = listed if isinstance(listed, Sequence) else ()
    return [entry for entry in entries if isinstance(entry, list) and len(entry) in (2, 3)]


def _filed(log: Log, table: str) -> Iterator[tuple[str, list[list[Any]]]]:
    slots = log.view(table)
    for name in slots if isinstance(slots, Mapping) else ():
        yield name, _entries(log.view(table, name))


def keyed_since(present: Log, past: Log) -> dict[Any, Any]:
    """The delta that tells `past` of the calls that have been made with a key since."""
    delta = {}
    for name, entries in _filed(present, KEYED):
        known = _entries(past.view(KEYED, name))
        if missing := [entry for entry in entries if entry not in known]:
            delta[past.key, KEYED, name] = Append(*missing)
    return delta


def begin_call(draft: Draft, options: Options, arguments: dict[str, Any]) -> Step:
    redacted = draft.redacted(arguments)
    arguments = redacted if isinstance(redacted, dict) else dict.fromkeys(arguments, redacted)
    function = {"name": options.name, "arguments": as_text(arguments)}
    # Random, or a call that sync brings in meanwhile could have the same id and take this one's result.
    call = {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function}
    return draft.step(
        "message",
        "agent",
        {"role": "assistant", "content": None, "tool_calls": [call]},
        non_deterministic=options.non_deterministic,
        on_path=options.in_context,
        call={
            "name": options.name,
            "arguments": arguments,
            "side_effects": options.side_effects,
            "origin": options.origin,
        },
    )


def end_call(
    draft: Draft,
    start: Step,
    output: object,
    error: str | None,
    duration_s: float | None,
    *,
    shown: bool = True,
    **more: Any,
) -> Step:
    call, output, error = start.details["call"], draft.redacted(output), draft.redacted(error)
    outcome = {"of": start.id, "error": error, "duration_s": duration_s, **more}
    if not isinstance(output, str):  # text is in the message already
        outcome["output"] = output
    content = as_text(output) if error is None else f"Error: {error}"
    return draft.step(
        "message",
        call["origin"],
        {"role": "tool", "tool_call_id": start.calls[0].id, "content": content},
        non_deterministic=start.non_deterministic,
        on_path=shown and "hidden" not in start.details,
        outcome=outcome,
    )


class Recorder:
    """`find` gives a step that the present state may no longer hold."""

    def __init__(
        self,
        edit: Callable[[], AbstractContextManager[Draft]],
        tidy: Callable[[Draft], None],
        find: Callable[[Log, str], Step | None],
    ) -> None:
        self._edit, self._tidy, self._find = edit, tidy, find
        self._seen: set[str] = set()
        self._cursors: dict[str, tuple[int, object]] = {}  # how far each list of attempts is used up, and by what

    def start(self, options: Options, arguments: dict[str, Any], key: str | None) -> Attempt | ToolCall:
        """The recorded call to answer with, or a new attempt that is now due."""
        slot = _slot(options.name, arguments, key)
        with self._edit() as draft:
            if key is not None:
                call = self._replay_keyed(draft.log, options.name, slot, key)
            else:
                call = self._replay_next(draft.log, options.name, slot) if options.replay else None
            if call:
                return call
            step, filed = begin_call(draft, options, arguments), options.replay or key is not None
            if filed:
                slot.file(draft, step, None)
            draft.commit(checkpoint=False, meta={"tool": {"name": options.name, "call": step.id, "status": "started"}})
            if filed and key is None:
                self._seen.add(step.id)
            return Attempt(step, slot if filed else None)

    def _replay_next(self, log: Log, name: str, slot: Slot) -> ToolCall | None:
        attempts = log.view(CALLS, slot.name)
        if not isinstance(attempts, Sequence) or not attempts:
            return None
        used, last = self._cursors.get(slot.name, (0, None))
        if not 0 < used <= len(attempts) or attempts[used - 1] != last:
            used = 0
        unseen = [entry for entry in _entries(attempts[used:]) if str(entry[0]) not in self._seen]
        for call in _binding(name, unseen, log.get):
            self._seen.add(_answer(call).id)
            return call
        self._cursors[slot.name] = (len(attempts), attempts[-1])
        return None

    def _replay_keyed(self, log: Log, name: str, slot: Slot, key: str) -> ToolCall | None:
        entries = _entries(log.view(KEYED, slot.name))
        requests = {str(entry[0]): entry[-1] for entry in entries}
        calls = list(_binding(name, entries, functools.partial(self._anywhere, log)))
        same = [call for call in calls if requests[call.id] == slot.request]
        if calls and not same:
            raise UsageError(f"the key {key!r} was used for a call of {name} with other arguments; choose a new one")
        # Devices that were apart may each have made the call. One that has an output answers for all.
        return _answer(min(same, key=lambda call: call.status != "ok")) if same else None

    def _anywhere(self, log: Log, step_id: object) -> Step | None:
        return log.get(step_id) or self._find(log, step_id) if isinstance(step_id, str) else None

    def finish(
        self, attempt: Attempt, output: object, error: str | None, duration_s: float | None, **more: Any
    ) -> None:
        start = attempt.start
        with self._edit() as draft:
            end = end_call(draft, start, output, error, duration_s, **more)
            if attempt.slot:
                attempt.slot.file(draft, start, end)
            self._tidy(draft)
            status = "ok" if error is None else "error"
            about = {
                "name": start.details["call"]["name"],
                "call": start.id,
                "status": status,
                "duration_s": duration_s,
            }
            draft.commit(meta={"tool": about})

    def returned(self, attempt: Attempt, output: object, began: float) -> None:
        duration_s = time.perf_counter() - began
        try:
            self.finish(attempt, output, None, duration_s)
        except InvalidValue:  # the call did happen, so its caller gets the output and the record says what it can
            with self._edit() as draft:  # no path of a redaction can reach into a repr
                told = f"<{type(output).__name__}>" if draft.policy else shorten(repr(output), MAX_ERROR_CHARS)
            self.finish(attempt, told, None, duration_s, lost=True)

    def raised(self, attempt: Attempt, error: Exception, began: float) -> None:
        text = shorten(f"{type(error).__name__}: {error}", MAX_ERROR_CHARS)
        self.finish(attempt, None, text, time.perf_counter() - began)

    def settle(self, log: Log, steps: Iterable[Step], call_id: str, output: object, error: str | None) -> None:
        """`steps` are those in effect. A keyed call can be settled even if it is not among them."""
        slot, entries = _filed_under(log, call_id)
        start, end = next((call for call in recorded(steps) if call[0].id == call_id), (None, None))
        awaited = start is not None and end is None  # a call has one result in the context
        if slot and slot.table == KEYED:
            start, end = self._anywhere(log, call_id), self._anywhere(log, _ends(entries)[call_id])
        if start is None or "call" not in start.details or _status(end) in ("ok", "error"):
            raise UsageError(f"{call_id!r} is not a call whose outcome is unknown, erased or not stored")
        self.finish(Attempt(start, slot), output, error, None, shown=awaited)


def _filed_under(log: Log, call_id: str) -> tuple[Slot | None, list[list[Any]]]:
    for table in (KEYED, CALLS):
        for name, entries in _filed(log, table):
            if own := [entry for entry in entries if entry[0] == call_id]:
                return Slot(table, name, *own[0][2:]), own
    return None, []


def _ends(entries: Iterable[list[Any]]) -> dict[str, object]:
    """The id of each attempt's newest outcome, in the order in which the attempts began."""
    ends: dict[str, object] = {}
    for start_id, end_id, *_ in entries:
        ends[str(start_id)] = end_id or ends.get(str(start_id))
    return ends


def _binding(name: str, entries: Iterable[list[Any]], get: Callable[[object], Step | None]) -> Iterator[ToolCall]:
    """The attempts that stand in the way of calling again."""
    for start_id, end_id in _ends(entries).items():
        start, end = get(start_id), get(end_id)
        end = end if end and "outcome" in end.details else None
        if start is None or "call" not in start.details:
            if end and _status(end) != "error":  # erased by its name, stand-in and all
                raise OutputErased(name, start_id)
            continue
        call = describe(start, end)
        if call.status in ("ok", "erased") or (call.side_effects and call.status != "error"):
            yield call


def _answer(call: ToolCall) -> ToolCall:
    errors = {"outcome unknown": OutcomeUnknown, "erased": OutputErased, "not stored": OutputNotStored}
    if call.status in errors:
        raise errors[call.status](call.name, call.id)
    return call


class Tool(Generic[P, R]):
    """The type of a decorated function. It is a plain function, so that frameworks can inspect it."""

    __call__: Callable[P, R]
    with_key: Callable[[str], Callable[P, R]]


def _is_receiver(function: object, name: str, value: object) -> bool:
    """Whether a first argument is the instance or the class of a method that was decorated in its class's body."""
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    if name not in ("self", "cls") or inspect.ismethod(function):
        return False
    return any(kind.__qualname__ == owner for kind in (value if isinstance(value, type) else type(value)).__mro__)


def wrap(function: Callable[P, R], recorder: Recorder, options: Options) -> Tool[P, R]:
    signature = inspect.signature(function)
    target: Any = function
    inner = target
    while isinstance(inner, functools.partial):
        inner = inner.func
    bodies = (inner, type(inner).__call__)
    if any(inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in bodies):
        raise UsageError("a generator has no output to record; return a list")
    own_name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    options = replace(options, name=options.name or str(own_name))

    def keyed(key: str | None) -> Any:
        def start(args: Any, kwargs: Any) -> Attempt | ToolCall:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = list(bound.arguments.items())
            if arguments and _is_receiver(function, *arguments[0]):
                del arguments[0]
            return recorder.start(options, dict(arguments), key)

        # Only an Exception is an outcome. After an interrupt or a cancellation nobody knows what happened.
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            attempt, began = start(args, kwargs), time.perf_counter()
            if isinstance(attempt, ToolCall):
                return attempt.output
            try:
                output = target(*args, **kwargs)
            except Exception as error:
                recorder.raised(attempt, error, began)
                raise
            if inspect.isawaitable(output):  # a replay could not know that it would be awaited
                refusal = UsageError(f"{options.name} returned an awaitable; record an `async def` that awaits it")
                if inspect.iscoroutine(output):  # it has not begun. A task has, so its outcome stays unknown
                    output.close()
                    recorder.raised(attempt, refusal, began)
                raise refusal
            recorder.returned(attempt, output, began)
            return output

        @functools.wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            # Writing waits for the disk and perhaps a summariser. A known outcome is written even if cancelled then.
            attempt, began = await asyncio.to_thread(start, args, kwargs), time.perf_counter()
            if isinstance(attempt, ToolCall):
                return attempt.output
            try:
                output = await target(*args, **kwargs)
            except Exception as error:
                await asyncio.shield(asyncio.to_thread(recorder.raised, attempt, error, began))
                raise
            await asyncio.shield(asyncio.to_thread(recorder.returned, attempt, output, began))
            return output

        return call_async if any(map(inspect.iscoroutinefunction, bodies)) else call

    tool: Tool[P, R] = keyed(None)
    tool.with_key = lambda key: keyed(check_text("a key", key))
    return tool
