"""The y-websocket server: sockets and their bounds. Documents and flows are touched by one worker thread alone."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from ...edge import Flow, NetworkError, Replica
from .access import PROTOCOL, Access
from .rooms import TRY_AGAIN, Address, Connection, Rooms

MAX_EDITORS = 64
MAX_MESSAGE_BYTES = 8 << 20
MAX_UNSENT_BYTES = 16 << 20
_TICK_S = 0.1
_CLOSE_S = 5
_REASON_BYTES = 123  # all that a close frame holds


class YjsApp:
    """An ASGI application that serves the text at each `FLOW/KEY/…` to y-websocket clients.

    `flows` is a replica, or a function from a name to a flow. `read_token` admits editors that may only read.
    `origins` are the other sites whose pages may connect, and `hosts` the names of a proxy on this machine.
    """

    def __init__(
        self,
        flows: Replica | Callable[[str], Flow],
        token: str,
        *,
        read_token: str | None = None,
        origins: Iterable[str] = (),
        hosts: Iterable[str] = (),
    ) -> None:
        self._access = Access(token, read_token, hosts, origins)
        self._rooms = Rooms(partial(flows.flow, create=False) if isinstance(flows, Replica) else flows)
        self._worker = ThreadPoolExecutor(1, "flowstate-yjs")
        self._editors = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await PlainTextResponse("connect with y-websocket", 426, {"Upgrade": "websocket"})(scope, receive, send)
        elif scope["type"] == "websocket":
            with suppress(WebSocketDisconnect, OSError):
                await self._admit(WebSocket(scope, receive, send))

    async def _admit(self, socket: WebSocket) -> None:
        if not self._access.admits_site(socket):
            return await socket.close()
        # A browser tells its page nothing of a refused handshake, so other refusals come as close codes.
        await socket.accept(PROTOCOL if PROTOCOL in socket.scope.get("subprotocols", ()) else None)
        writable, address = self._access.may_write(socket), _address(socket.scope)
        if writable is None:
            await socket.close(4401, "pass protocols: ['flowstate', 'bearer.' + encodeURIComponent(token)]")
        elif len(address) < 2 or not all(address):
            await socket.close(4404, "name the room FLOW/KEY, with each part URL-encoded")
        elif self._editors >= MAX_EDITORS:
            await socket.close(TRY_AGAIN, f"{MAX_EDITORS} editors are connected already")
        else:
            self._editors += 1
            try:
                await self._serve(socket, address, writable)
            finally:
                self._editors -= 1

    async def _serve(self, socket: WebSocket, address: Address, writable: bool) -> None:
        loop, outbox = asyncio.get_running_loop(), _Outbox()
        work = partial(loop.run_in_executor, self._worker)

        def post(function: Callable[..., None], *arguments: object) -> None:
            with suppress(RuntimeError):  # the loop has closed, and the last edits must still be saved
                loop.call_soon_threadsafe(function, *arguments)

        connection = Connection(address, writable, partial(post, outbox.put), partial(post, outbox.close))

        async def read() -> None:
            while (message := await socket.receive())["type"] == "websocket.receive":
                await work(self._rooms.receive, connection, message.get("bytes") or b"")

        async def write() -> None:
            with suppress(WebSocketDisconnect, OSError, RuntimeError):
                while True:
                    await socket.send_bytes(await outbox.get())
            await asyncio.Future()  # what the editor sent before it went is still to be read

        async def tick() -> None:
            while True:
                await asyncio.sleep(_TICK_S)
                await work(self._rooms.tick, connection)

        self._rooms.greet(connection)
        tasks: list[asyncio.Future[Any]] = [asyncio.create_task(job()) for job in (read, write, tick)]
        try:
            await asyncio.wait([*tasks, outbox.closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.shield(work(self._rooms.leave, connection))
        if outbox.closed.done():
            with suppress(asyncio.TimeoutError, RuntimeError):
                await asyncio.wait_for(socket.close(*outbox.closed.result()), _CLOSE_S)


class _Outbox:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._bytes = 0
        self.closed: asyncio.Future[tuple[int, str]] = asyncio.Future()

    def put(self, message: bytes) -> None:
        self._bytes += len(message)
        if self._bytes > MAX_UNSENT_BYTES:
            self.close(TRY_AGAIN, "the editor does not keep up")
        elif not self.closed.done():
            self._queue.put_nowait(message)

    async def get(self) -> bytes:
        self._bytes -= len(message := await self._queue.get())
        return message

    def close(self, code: int, reason: str) -> None:
        if not self.closed.done():
            self.closed.set_result((code, reason.encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore")))


def _address(scope: Scope) -> Address:
    """From the raw path, since a name may hold an encoded slash."""
    parts = scope["raw_path"].decode("latin-1").split("/")
    return tuple(map(unquote, parts[scope.get("root_path", "").count("/") + 1 :]))


@contextmanager
def serve(app: YjsApp, host: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
    """Serve from a background thread, by default on a free port, and give the URL. Leaving saves the last edits."""
    import uvicorn

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise NetworkError(f"cannot listen on {host}:{port}: {error}") from error
    with listener:
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=_CLOSE_S,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="flowstate-yjs-server", daemon=True)
        thread.start()
        try:
            yield f"ws://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
