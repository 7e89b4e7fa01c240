"""An event loop for a connection's own thread, which can always be stopped at once."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        """On a daemon thread. The default executor is joined at exit, and a look-up with no network takes long."""
        found: Future[Any] = Future()
        found.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                found.set_result(socket.getaddrinfo(host, port, **hints))
            except Exception as error:
                found.set_exception(error)

        threading.Thread(target=look_up, name="flowstate-dns", daemon=True).start()
        return await asyncio.wrap_future(found)


def new_loop() -> asyncio.AbstractEventLoop:
    return _Loop()


def run_loop(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, None]) -> None:
    """Run `main`, cancel what it leaves behind, and close the loop, without ever waiting for the network."""
    try:
        loop.run_until_complete(main)
    finally:
        for _ in range(10):  # a cancellation can be swallowed, and sockets close one turn after their abort
            tasks = asyncio.all_tasks(loop)
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=0.05) if tasks else asyncio.sleep(0))
            if not tasks:
                break
        loop.close()


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: object) -> None:
    """From any thread. Does nothing once the loop is closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)
