"""A Memory with `await`. Cancelling a call does not take it back: a write is then either whole or absent."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

from ..edge import AsyncFlow, UsageError
from .memory import Memory
from .messages.steps import Origin, Step
from .messages.words import CountTokens
from .recorder.tools import is_async
from .revision import Revision
from .summaries import SummaryRequest

P = ParamSpec("P")
R = TypeVar("R")

_Validator = Callable[[str, Sequence[Step]], Sequence[str] | Awaitable[Sequence[str]]]


class AsyncTool(Generic[P, R]):
    """The type of a function that an AsyncMemory has decorated: a plain `async def`."""

    __call__: Callable[P, Coroutine[Any, Any, R]]
    with_key: Callable[[str], Callable[P, Coroutine[Any, Any, R]]]


def _awaitable(
    method: Callable[Concatenate[Memory, P], R],
) -> Callable[Concatenate["AsyncMemory", P], Coroutine[Any, Any, R]]:
    async def call(self: "AsyncMemory", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._run(lambda: method(self.blocking, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


class AsyncMemory:
    """See `Memory`. The summariser, validator, embedder and `restore` may be coroutine functions.

    Calls take turns in a thread of this memory's own, so one that waits for a summariser holds up nothing else.
    """

    def __init__(
        self,
        flow: AsyncFlow,
        count_tokens: CountTokens | None = None,
        *,
        summariser: Callable[[SummaryRequest], str | Awaitable[str]] | None = None,
        validator: _Validator | None = None,
        embedder: Callable[[list[str]], Any] | None = None,
        restore: Callable[[Revision], object] | None = None,
        key: str = "memory",
        run: str | None = None,
    ) -> None:
        if not isinstance(flow, AsyncFlow):
            raise UsageError(
                f"an AsyncMemory needs an AsyncFlow, from `await AsyncReplica.flow(name)`, not {type(flow).__name__}"
            )
        self.flow, self._restore = flow, restore
        self._caller = _Caller()
        self._worker = ThreadPoolExecutor(1, "flowstate-memory")
        self.blocking = Memory(
            flow.blocking,
            count_tokens,
            summariser=self._caller.blocking(summariser),
            validator=self._caller.blocking(validator),
            embedder=self._caller.blocking(embedder),
            restore=functools.partial(_note_revision, self._caller.blocking(restore)),
            key=key,
            run=run,
        )
        """The same memory, for code that does not await."""
        self.key, self.run, self.count_tokens = self.blocking.key, self.blocking.run, self.blocking.count_tokens

    async def _run(self, work: Callable[[], R]) -> R:
        loop = self._caller.enter()
        return await loop.run_in_executor(self._worker, contextvars.copy_context().run, work)

    async def _revising(self, work: Callable[[], R]) -> R:
        """The hook runs once the memory is free again, so that it can use it, and even if the caller is cancelled."""

        async def then_restore() -> R:
            _revisions.set(revisions := list[Revision]())
            result = await self._run(work)
            _revisions.set(None)
            for revision in revisions if self._restore else ():
                assert self._restore
                if is_async(self._restore):
                    await _awaited(self._restore(revision))
                else:
                    await _awaited(await asyncio.to_thread(self._restore, revision))
            return result

        return await asyncio.shield(then_restore())

    add = _awaitable(Memory.add)
    extend = _awaitable(Memory.extend)
    as_stored = _awaitable(Memory.as_stored)
    context = _awaitable(Memory.context)
    steps = _awaitable(Memory.steps)
    messages = _awaitable(Memory.messages)
    step = _awaitable(Memory.step)
    pop = _awaitable(Memory.pop)
    clear = _awaitable(Memory.clear)
    begin = _awaitable(Memory.begin)
    grow = _awaitable(Memory.grow)
    compress = _awaitable(Memory.compress)
    rewind = _awaitable(Memory.rewind)
    recall = _awaitable(Memory.recall)
    tree = _awaitable(Memory.tree)
    calls = _awaitable(Memory.calls)
    calls_with_key = _awaitable(Memory.calls_with_key)
    settle = _awaitable(Memory.settle)

    async def revise(self, to: str | None = None, hint: str = "") -> Revision:
        """See `Memory.revise`."""
        return await self._revising(lambda: self.blocking.revise(to, hint))

    async def maintain(
        self,
        summary_id: str | None = None,
        *,
        on_failure: Literal["summarise", "revise"] = "summarise",
        validator: _Validator | None = None,
    ) -> list[str]:
        """See `Memory.maintain`."""
        validate = self._caller.blocking(validator)
        return await self._revising(
            lambda: self.blocking.maintain(summary_id, on_failure=on_failure, validator=validate)
        )

    @overload
    def tool(self, function: Callable[P, Awaitable[R]], /) -> AsyncTool[P, R]: ...

    @overload
    def tool(self, function: Callable[P, R], /) -> AsyncTool[P, R]: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = ...,
        side_effects: bool = ...,
        non_deterministic: bool = ...,
        origin: Origin = ...,
        replay: bool = ...,
        in_context: bool = ...,
    ) -> Callable[[Callable[P, Any]], AsyncTool[P, Any]]: ...

    def tool(self, function: Any = None, /, **options: Any) -> Any:
        """As `Memory.tool`, but every call is awaited. A plain function runs in a thread."""
        decorate = self.blocking.tool(**options)

        def record(function: Any) -> Any:
            recorded = decorate(function)
            tool = self._awaiting(function, recorded)
            tool.with_key = lambda key: self._awaiting(function, recorded.with_key(key))
            return tool

        return record if function is None else record(function)

    def _awaiting(self, function: Any, recorded: Any) -> Any:
        @functools.wraps(function)
        async def call(*args: Any, **kwargs: Any) -> Any:
            loop = self._caller.enter()
            if is_async(function):
                return await recorded(*args, **kwargs)
            # Not the loop's pool: calls that wait for the memory would fill it, and its summariser may need it.
            thread = ThreadPoolExecutor(1, "flowstate-tool")
            try:
                work = functools.partial(recorded, *args, **kwargs)
                return await loop.run_in_executor(thread, contextvars.copy_context().run, work)
            finally:
                thread.shutdown(wait=False)

        return call


_revisions: contextvars.ContextVar[list[Revision] | None] = contextvars.ContextVar("revisions", default=None)
_hook: contextvars.ContextVar[object] = contextvars.ContextVar("hook", default=None)


def _note_revision(restore: Callable[[Revision], object] | None, revision: Revision) -> None:
    if (revisions := _revisions.get()) is not None:
        revisions.append(revision)
    elif restore:  # the revision was made through `blocking`
        restore(revision)


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


class _Caller:
    """Runs the application's coroutines on its event loop, for the memory's thread."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._waiting: set[object] = set()  # one for each hook that is being awaited

    def enter(self) -> asyncio.AbstractEventLoop:
        """The loop of a call that is about to wait for the memory."""
        if _hook.get() in self._waiting:
            raise UsageError("a summariser, validator or embedder cannot await the memory, which is waiting for it")
        self.loop = asyncio.get_running_loop()
        return self.loop

    def blocking(self, hook: Callable[..., Any] | None) -> Callable[..., Any] | None:
        return None if hook is None else lambda *arguments: self._result(hook(*arguments))

    def _result(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        if self.loop is None or not self.loop.is_running() or _is_on_a_loop():
            if inspect.iscoroutine(result):
                result.close()
            raise UsageError("a coroutine function needs the event loop free: await the AsyncMemory's own methods")
        outer = _hook.set(hook := object())  # the coroutine inherits it
        self._waiting.add(hook)
        try:
            return asyncio.run_coroutine_threadsafe(_awaited(result), self.loop).result()
        finally:
            self._waiting.remove(hook)
            _hook.reset(outer)


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
