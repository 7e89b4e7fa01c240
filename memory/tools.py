"""Records tool calls, and answers them from the record when a run is resumed.

A call is two nodes: one before the function runs, one after. A crash between them leaves "outcome unknown". The nth
call that a Memory sees with some name and arguments is the nth that is recorded with them, not counting those that
failed.
"""

import asyncio
import copy
import functools
import hashlib
import inspect
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from ..edge import Append, InvalidValue, UsageError
from .errors import OutcomeUnknown, OutputErased
from .log import Draft
from .steps import Origin, Step, as_text
from .words import shorten

P = ParamSpec("P")
R = TypeVar("R")

MAX_ERROR_CHARS = 4000


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    status: Literal["ok", "error", "outcome unknown", "erased"]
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


def describe(start: Step, end: Step | None) -> ToolCall:
    call, outcome = start.details["call"], end.details["outcome"] if end else {}
    error = outcome.get("error")
    returned = end is not None and error is None
    return ToolCall(
        start.id,
        str(call.get("name")),
        copy.deepcopy(call.get("arguments", {})),
        "outcome unknown" if end is None else "error" if not returned else "erased" if end.erased else "ok",
        copy.deepcopy(outcome.get("output", end.content)) if end and returned and not end.erased else None,
        error,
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


def begin_call(draft: Draft, options: Options, arguments: dict[str, Any], slot: str | None = None) -> Step:
    redacted = draft.redacted(arguments)
    arguments = redacted if isinstance(redacted, dict) else dict.fromkeys(arguments, redacted)
    function = {"name": options.name, "arguments": as_text(arguments)}
    # Random, or a call that sync brings in meanwhile could have the same id and take this one's result.
    call = {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function}
    start = draft.step(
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
            "slot": slot,
        },
    )
    if slot:
        draft.delta[draft.log.key, "_calls", slot] = Append([start.id, None])
    return start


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
    end = draft.step(
        "message",
        call["origin"],
        {"role": "tool", "tool_call_id": start.calls[0].id, "content": content},
        non_deterministic=start.non_deterministic,
        on_path=shown and "hidden" not in start.details,
        outcome=outcome,
    )
    if call["slot"]:
        draft.delta[draft.log.key, "_calls", call["slot"]] = Append([start.id, end.id])
    return end


class Recorder:
    def __init__(self, edit: Callable[[], AbstractContextManager[Draft]], tidy: Callable[[Draft], None]) -> None:
        self._edit, self._tidy = edit, tidy
        self._seen: set[str] = set()
        self._cursors: dict[str, tuple[int, object]] = {}  # how far each list of attempts is used up, and by what

    def start(self, options: Options, arguments: dict[str, Any], key: str | None) -> Step | ToolCall:
        """The recorded call to answer with, or the step of a new call that is now due."""
        try:
            slot = hashlib.sha256(_fingerprint([options.name, arguments, key]).encode()).hexdigest()[:24]
        except RecursionError:
            raise InvalidValue(f"the arguments of {options.name} contain themselves or nest too deeply") from None
        with self._edit() as draft:
            replay = options.replay or key is not None
            if replay and (call := self._replay(draft, options.name, slot, keyed=key is not None)):
                return call
            step = begin_call(draft, options, arguments, slot if replay else None)
            draft.commit(checkpoint=False, meta={"tool": {"name": options.name, "call": step.id, "status": "started"}})
            if replay and key is None:
                self._seen.add(step.id)
            return step

    def _replay(self, draft: Draft, name: str, slot: str, *, keyed: bool) -> ToolCall | None:
        attempts = draft.log.view("_calls", slot)
        if not isinstance(attempts, Sequence):
            return None
        used, last = self._cursors.get(slot, (0, None))
        if not 0 < used <= len(attempts) or attempts[used - 1] != last:
            used = 0
        rest = [entry for entry in attempts[used:] if isinstance(entry, list) and len(entry) == 2]
        ends = {str(start_id): end_id for start_id, end_id in rest if end_id}
        unknown = None
        for start_id in dict.fromkeys(str(start_id) for start_id, _ in rest):
            start = None if start_id in self._seen else draft.log.get(start_id)
            end = None if start_id in self._seen else draft.log.get(ends.get(start_id))
            if start is None or "call" not in start.details:
                if end and end.details.get("outcome", {}).get("error") is None:  # erased by its name, stand-in and all
                    raise OutputErased(name, start_id)
                continue
            call = describe(start, end if end and "outcome" in end.details else None)
            if call.status == "erased":
                raise OutputErased(name, start_id)
            if end and end.details.get("outcome", {}).get("lost"):
                raise InvalidValue(f"{call.name} was called before, but its output could not be stored: {end.content}")
            if call.status == "outcome unknown" and call.side_effects:
                unknown = unknown or call
                if not keyed:
                    break
            elif call.status == "ok":
                if not keyed:
                    self._seen.add(start_id)
                return call
        if unknown:
            raise OutcomeUnknown(unknown.name, unknown.id)
        if attempts and not keyed:
            self._cursors[slot] = (len(attempts), attempts[-1])
        return None

    def finish(self, start: Step, output: object, error: str | None, duration_s: float | None, **more: Any) -> Step:
        with self._edit() as draft:
            end = end_call(draft, start, output, error, duration_s, **more)
            self._tidy(draft)
            status = "ok" if error is None else "error"
            about = {
                "name": start.details["call"]["name"],
                "call": start.id,
                "status": status,
                "duration_s": duration_s,
            }
            draft.commit(meta={"tool": about})
            return end

    def returned(self, start: Step, output: object, began: float) -> None:
        duration_s = time.perf_counter() - began
        try:
            self.finish(start, output, None, duration_s)
        except InvalidValue:  # the call did happen, so its caller gets the output and the record says what it can
            self.finish(start, shorten(repr(output), MAX_ERROR_CHARS), None, duration_s, lost=True)

    def raised(self, start: Step, error: Exception, began: float) -> None:
        text = shorten(f"{type(error).__name__}: {error}", MAX_ERROR_CHARS)
        self.finish(start, None, text, time.perf_counter() - began)


class Tool(Generic[P, R]):
    """The type of a decorated function. It is a plain function, so that frameworks can inspect it."""

    __call__: Callable[P, R]
    with_key: Callable[[str], Callable[P, R]]


def wrap(function: Callable[P, R], recorder: Recorder, options: Options) -> Tool[P, R]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError("a generator has no output to record; return a list")
    options = replace(options, name=options.name or getattr(function, "__name__", type(function).__name__))
    signature = inspect.signature(function)
    target: Any = function

    def keyed(key: str | None) -> Any:
        def start(args: Any, kwargs: Any) -> Step | ToolCall:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = {name: value for name, value in bound.arguments.items() if name not in ("self", "cls")}
            return recorder.start(options, arguments, key)

        # Only an Exception is an outcome. After an interrupt or a cancellation nobody knows what happened.
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            step, began = start(args, kwargs), time.perf_counter()
            if isinstance(step, ToolCall):
                return step.output
            try:
                output = target(*args, **kwargs)
            except Exception as error:
                recorder.raised(step, error, began)
                raise
            recorder.returned(step, output, began)
            return output

        @functools.wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            # Writing waits for the disk and perhaps a summariser. A known outcome is written even if cancelled then.
            step, began = await asyncio.to_thread(start, args, kwargs), time.perf_counter()
            if isinstance(step, ToolCall):
                return step.output
            try:
                output = await target(*args, **kwargs)
            except Exception as error:
                await asyncio.shield(asyncio.to_thread(recorder.raised, step, error, began))
                raise
            await asyncio.shield(asyncio.to_thread(recorder.returned, step, output, began))
            return output

        return call_async if inspect.iscoroutinefunction(function) else call

    tool: Tool[P, R] = keyed(None)
    tool.with_key = keyed
    return tool
