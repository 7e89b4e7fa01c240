"""Wraps a function, so that each of its calls goes through the recorder."""

import asyncio
import contextvars
import functools
import inspect
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Generic, ParamSpec, TypeVar

from ...edge import UsageError
from .calls import Options, ToolCall
from .filing import check_name
from .identity import owner_of
from .recorder import Attempt, Recorder

P = ParamSpec("P")
R = TypeVar("R")

_Start = Callable[[Any, Any], Attempt | ToolCall]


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


def _bodies(function: Any) -> tuple[Any, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function, type(function).__call__


def is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, _bodies(function)))


def wrap(function: Callable[P, R], recorder: Recorder, options: Options, worker: Executor) -> Tool[P, R]:
    """`worker` does the writing for an `async def`."""
    signature, bodies = inspect.signature(function), _bodies(function)
    inner = bodies[0]
    if any(inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in bodies):
        raise UsageError("a generator has no output to record; return a list")
    is_named = bool(options.name)
    own_name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    options = replace(options, name=options.name or str(own_name))

    def keyed(key: str | None) -> Any:
        def start(args: Any, kwargs: Any) -> Attempt | ToolCall:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = list(bound.arguments.items())
            receiver = arguments.pop(0)[1] if arguments and _is_receiver(function, *arguments[0]) else None
            # A name says which tool this is. One that is given in a class's body cannot say which instance.
            told = is_named and receiver is None
            return recorder.start(options, dict(arguments), key, lambda: None if told else owner_of(function, receiver))

        if is_async(function):
            return functools.wraps(function)(_awaiting(function, recorder, start, worker))
        return functools.wraps(function)(_blocking(function, recorder, start))

    tool: Tool[P, R] = keyed(None)
    tool.with_key = lambda key: keyed(check_name("a key", key))
    return tool


def _blocking(function: Any, recorder: Recorder, start: _Start) -> Any:
    """Only an Exception is an outcome. After an interrupt or a cancellation nobody knows what happened."""

    def call(*args: Any, **kwargs: Any) -> Any:
        attempt, began, handled = start(args, kwargs), time.perf_counter(), sys.exc_info()[1]
        if isinstance(attempt, ToolCall):
            return attempt.output
        try:
            try:
                output = function(*args, **kwargs)
            except Exception as error:
                recorder.raised(attempt, error, handled, began)
                raise
            if inspect.isawaitable(output):  # a replay could not know that it would be awaited
                name = attempt.start.details["call"]["name"]
                refusal = UsageError(f"{name} returned an awaitable; record an `async def` that awaits it")
                if inspect.iscoroutine(output):  # it has not begun. A task has, so its outcome stays unknown
                    output.close()
                    recorder.raised(attempt, refusal, handled, began)
                raise refusal
            recorder.returned(attempt, output, began)
            return output
        finally:
            recorder.ended(attempt)

    return call


def _awaiting(function: Any, recorder: Recorder, start: _Start, worker: Executor) -> Any:
    """Writing waits for the disk and perhaps a summariser, so it runs in a thread, which no cancellation stops."""

    def in_thread(work: Callable[..., Any], *arguments: Any) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(worker, contextvars.copy_context().run, work, *arguments)

    async def finish(attempt: Attempt, write: Callable[..., None], *arguments: Any) -> None:
        def work() -> None:
            try:
                write(attempt, *arguments)
            finally:
                recorder.ended(attempt)

        await asyncio.shield(in_thread(work))

    async def call(*args: Any, **kwargs: Any) -> Any:
        starting, handled = in_thread(start, args, kwargs), sys.exc_info()[1]
        try:
            attempt, began = await asyncio.shield(starting), time.perf_counter()
        except asyncio.CancelledError:  # the function has not begun, so the outcome is known
            await asyncio.wait([starting])
            if not starting.cancelled() and not starting.exception() and isinstance(due := starting.result(), Attempt):
                await finish(due, recorder.raised, UsageError("cancelled before it began"), None, time.perf_counter())
            raise
        if isinstance(attempt, ToolCall):
            return attempt.output
        try:
            output = await function(*args, **kwargs)
        except Exception as error:
            await finish(attempt, recorder.raised, error, handled, began)
            raise
        except BaseException:
            recorder.ended(attempt)
            raise
        await finish(attempt, recorder.returned, output, began)
        return output

    return call
