"""The same API with `await`. Each call runs in a worker thread; properties and the reading of a state do not.

Cancelling a call does not take it back: a write is then either whole or absent, and `get` tells which.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

from ..proto.errors import FlowStateError, UsageError
from ..proto.values import Path
from ..sync.flow.leases import Lease
from ..sync.flow.state import State
from ..sync.flow.watching import POLL_S, Change, Watch, log
from ..sync.flow.writable import Delta
from ..sync.storage.folder.key_file import Secret
from .checkpoints.policy import DEFAULT_THRESHOLD
from .checkpoints.similarity import Embedder
from .flow import CancellableGet
from .following import Tensors
from .redaction.policy import Redaction
from .replica import Flow, Replica

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
_WRITER_THREADS = 4  # writes take turns, but one may be fetching an evicted flow


class _Wrapper(Generic[T]):
    def _wrapped(self) -> T:
        raise NotImplementedError


async def _in_own_thread(function: Callable[[], R]) -> R:
    """For calls that wait on the network. In the loop's small pool, they would hold up writes."""
    outcome: Future[R] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="flowstate-wait", daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _awaitable(
    method: Callable[Concatenate[T, P], R], networked: bool = False
) -> Callable[Concatenate[_Wrapper[T], P], Coroutine[Any, Any, R]]:
    async def call(self: _Wrapper[T], /, *args: P.args, **kwargs: P.kwargs) -> R:
        def work() -> R:
            return method(self._wrapped(), *args, **kwargs)

        return await (_in_own_thread(work) if networked else asyncio.to_thread(work))

    functools.update_wrapper(call, method)
    return call


def _writing(
    method: Callable[Concatenate[Flow, P], R],
) -> Callable[Concatenate[AsyncFlow, P], Coroutine[Any, Any, R]]:
    async def call(self: AsyncFlow, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._replica._write(lambda: method(self._flow, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


async def _watch_on_loop(
    begin: Callable[[Callable[[Change], object]], Watch], callback: Callable[[Change], object]
) -> Watch:
    loop = asyncio.get_running_loop()

    watch: Watch | None = None
    abandoned = False

    def ended() -> bool:
        return abandoned or loop.is_closed() or (watch is not None and watch.cancelled)

    async def deliver(change: Change) -> None:
        try:
            if not ended() and inspect.isawaitable(result := callback(change)):
                await result
        except Exception:
            log.exception("a watcher of flow %r failed", change.flow)

    def hand_over(change: Change) -> None:
        # Waiting keeps the calls in order, and lets changes that come meanwhile be reported as one.
        if not ended():
            finished = threading.Event()
            asyncio.run_coroutine_threadsafe(deliver(change), loop).add_done_callback(lambda _: finished.set())
            while not finished.wait(POLL_S) and not ended():
                pass

    def start() -> Watch:
        nonlocal watch
        watch = begin(hand_over if callable(callback) else callback)
        if abandoned:
            watch.cancel()
        return watch

    try:
        return await asyncio.to_thread(start)
    except asyncio.CancelledError:  # nobody gets the watch, so nobody else could end it
        abandoned = True
        if watch is not None:
            watch.cancel()
        raise


class AsyncLease(_Wrapper[Lease]):
    """Made by `AsyncFlow.claim`. See `Lease`."""

    def __init__(self, lease: Lease, replica: AsyncReplica) -> None:
        self.blocking, self._replica = lease, replica
        self.path: Path = lease.path
        self.token = lease.token

    def _wrapped(self) -> Lease:
        return self.blocking

    @property
    def remaining_s(self) -> float:
        return self.blocking.remaining_s

    renew = _awaitable(Lease.renew, networked=True)
    release = _awaitable(Lease.release, networked=True)

    async def update(self, delta: Delta, **options: Any) -> str:
        """See `Lease.update`."""
        return await self._replica._write(lambda: self.blocking.update(delta, **options))

    async def __aenter__(self) -> AsyncLease:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._replica._end_cancelled_writes()  # or the release could overtake one
        await self.release()


class AsyncFlow(_Wrapper[Flow]):
    """Made by `AsyncReplica.flow`. See `Flow`."""

    def __init__(self, flow: Flow, replica: AsyncReplica) -> None:
        self._flow = flow
        self._replica = replica

    @property
    def replica(self) -> AsyncReplica:
        return self._replica

    def _wrapped(self) -> Flow:
        return self._flow

    @property
    def blocking(self) -> Flow:
        """The same handle, for code that does not await."""
        return self._flow

    @property
    def name(self) -> str:
        return self._flow.name

    @property
    def branch_name(self) -> str:
        return self._flow.branch_name

    @property
    def base(self) -> str:
        return self._flow.base

    @property
    def revision(self) -> int:
        return self._flow.revision

    rewind = _writing(Flow.rewind)
    undo = _writing(Flow.undo)
    digest = _awaitable(Flow.digest)
    matches = _awaitable(Flow.matches)
    pin_history = _awaitable(Flow.pin_history)
    resolve = _writing(Flow.resolve)
    history = _awaitable(Flow.history)
    checkpoints = _awaitable(Flow.checkpoints)
    node = _awaitable(Flow.node)
    diff = _awaitable(Flow.diff)
    branches = _awaitable(Flow.branches)
    merge = _writing(Flow.merge)
    erase = _writing(Flow.erase)
    verify = _awaitable(Flow.verify)
    queue = _awaitable(Flow.queue)
    claims = _awaitable(Flow.claims)

    async def claim(self, path: Any, ttl_s: float | None = None, *, take_over: bool = False) -> AsyncLease:
        """See `Flow.claim`. If it is cancelled, a lease that is granted all the same is released."""
        granted: Future[Lease] = Future()

        def release(done: Future[Lease]) -> None:
            with suppress(FlowStateError):
                done.result().release()

        try:
            await _in_own_thread(lambda: granted.set_result(self._flow.claim(path, ttl_s, take_over=take_over)))
        except asyncio.CancelledError:
            granted.add_done_callback(lambda done: threading.Thread(target=release, args=[done], daemon=True).start())
            raise
        return AsyncLease(granted.result(), self._replica)

    async def get(self, state_id: str | None = None) -> State:
        """See `Flow.get`. If it is cancelled, the base stays where it was."""
        if state_id is not None:
            return await asyncio.to_thread(self._flow.get, state_id)
        await self._replica._end_cancelled_writes()
        reading = CancellableGet(self._flow)
        try:
            return await asyncio.to_thread(reading.run)
        except asyncio.CancelledError:
            reading.cancel()
            raise

    async def peek(self) -> State:
        """See `Flow.peek`."""
        await self._replica._end_cancelled_writes()
        return await asyncio.to_thread(self._flow.peek)

    async def update(
        self,
        first: str | Delta,
        second: Delta | None = None,
        /,
        *,
        checkpoint: bool | None = None,
        meta: dict[Any, Any] | None = None,
        origin: str = "agent",
        non_deterministic: bool = False,
        key: str | None = None,
    ) -> str:
        """`update(delta)` or `update(state_id, delta)`. See `Flow.update`."""
        update: Callable[..., str] = self._flow.update
        options = {"checkpoint": checkpoint, "meta": meta, "origin": origin, "non_deterministic": non_deterministic}
        return await self._replica._write(lambda: update(first, second, key=key, **options))

    async def branch(self, name: str, at: str | None = None) -> AsyncFlow:
        return AsyncFlow(await self._replica._write(lambda: self._flow.branch(name, at)), self._replica)

    async def watch(self, callback: Callable[[Change], object]) -> Watch:
        """Like `Flow.watch`, but `callback` runs on this event loop, and may be a coroutine function."""
        return await _watch_on_loop(self._flow.watch, callback)


class AsyncReplica(_Wrapper[Replica]):
    """See `Replica`. The folder is opened by `async with`, or by the first call."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        nats: str | None = None,
        durability: Literal["full", "normal"] = "full",
        create: bool = True,
        secret: Secret | None = None,
        redact: Redaction | None = None,
        types: Iterable[type] = (),
        quota_bytes: int | None = None,
        uplink_bytes_per_s: float | None = None,
        checkpoint_threshold: float = DEFAULT_THRESHOLD,
        checkpoint_embedder: Embedder | None = None,
    ) -> None:
        self._open = functools.partial(
            Replica,
            path,
            nats=nats,
            durability=durability,
            create=create,
            secret=secret,
            redact=redact,
            types=types,
            quota_bytes=quota_bytes,
            uplink_bytes_per_s=uplink_bytes_per_s,
            checkpoint_threshold=checkpoint_threshold,
            checkpoint_embedder=checkpoint_embedder,
        )
        self._replica: Replica | None = None
        self._opening = threading.Lock()
        self._closed = False
        self._writers: ThreadPoolExecutor | None = ThreadPoolExecutor(_WRITER_THREADS, "flowstate-write")
        self._cancelled_writes: set[Future[Any]] = set()

    async def _write(self, work: Callable[[], R]) -> R:
        """Writes may wait long for another process. In the loop's small pool, they would hold up reads."""
        if self._writers is None:
            raise UsageError("the replica is closed")
        write = self._writers.submit(contextvars.copy_context().run, work)
        try:
            return await asyncio.wrap_future(write)
        except asyncio.CancelledError:
            self._cancelled_writes.add(write)
            write.add_done_callback(self._cancelled_writes.discard)
            raise

    async def _end_cancelled_writes(self) -> None:
        """Nobody else awaits them, and a read that overtook one would say that it had not been made."""
        if writes := list(self._cancelled_writes):
            await _in_own_thread(lambda: wait(writes))

    def _wrapped(self) -> Replica:
        with self._opening:
            if self._replica is None:
                if self._closed:
                    raise UsageError("the replica is closed")
                self._replica = self._open()
            return self._replica

    @property
    def blocking(self) -> Replica:
        """The same replica, for code that does not await."""
        return self._wrapped()

    @property
    def key(self) -> str:
        return self._wrapped().key

    @property
    def name(self) -> str | None:
        return self._wrapped().name

    @property
    def redaction(self) -> Redaction | None:
        return self._wrapped().redaction

    @staticmethod
    async def replace_key(
        path: str | os.PathLike[str],
        token: str,
        name: str | None = None,
        *,
        nats: str | None = None,
        secret: Secret | None = None,
        timeout: float = 30,
    ) -> str:
        """See `Replica.replace_key`."""
        return await _in_own_thread(
            lambda: Replica.replace_key(path, token, name, nats=nats, secret=secret, timeout=timeout)
        )

    flows = _awaitable(Replica.flows)
    versions = _awaitable(Replica.versions)
    follow = _awaitable(Replica.follow)
    unfollow = _awaitable(Replica.unfollow)
    drop = _awaitable(Replica.drop)
    join = _awaitable(Replica.join, networked=True)
    sync = _awaitable(Replica.sync, networked=True)
    start_sync = _awaitable(Replica.start_sync)
    stop_sync = _awaitable(Replica.stop_sync)
    status = _awaitable(Replica.status)
    verify = _awaitable(Replica.verify)
    compact = _awaitable(Replica.compact)
    change_secret = _awaitable(Replica.change_secret)
    clear_indexes = _awaitable(Replica.clear_indexes)

    async def flow(
        self, name: str, *, create: bool = True, tensors: Tensors | None = None, keep_s: float | None = None
    ) -> AsyncFlow:
        return AsyncFlow(
            await asyncio.to_thread(lambda: self._wrapped().flow(name, create=create, tensors=tensors, keep_s=keep_s)),
            self,
        )

    async def watch(self, pattern: str, callback: Callable[[Change], object]) -> Watch:
        """Like `Replica.watch`, but `callback` runs on this event loop, and may be a coroutine function."""
        return await _watch_on_loop(lambda hand_over: self._wrapped().watch(pattern, hand_over), callback)

    async def close(self) -> None:
        await asyncio.shield(self._start_closing())

    def _start_closing(self) -> asyncio.Future[None]:
        writers, self._writers = self._writers, None
        if writers:
            writers.shutdown(wait=False)
        return asyncio.get_running_loop().run_in_executor(None, self._close)

    def _close(self) -> None:
        with self._opening:
            self._closed = True
        if self._replica is not None:
            self._replica.close()

    async def __aenter__(self) -> AsyncReplica:
        try:
            await asyncio.to_thread(self._wrapped)
        except asyncio.CancelledError:  # the opening goes on, and no `__aexit__` will follow
            self._start_closing()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
