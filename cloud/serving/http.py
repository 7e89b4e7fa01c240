"""The service's HTTP port: health for anyone; metrics, the change feed and a further app for holders of the token."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ...proto.errors import FlowStateError, NetworkError, UsageError
from ..feed import Committed
from .bearer import bears_token
from .health import OK

MAX_CLIENTS = 256
MAX_HEAD_BYTES = 16 << 10
STOP_S = 2
_FRESH = {"Cache-Control": "no-store"}


class Observed(Protocol):
    async def liveness(self) -> dict[str, str]: ...

    async def readiness(self) -> dict[str, str]: ...

    def metrics(self) -> bytes: ...

    def changes(self, after: str | None, limit: int) -> list[Committed]: ...


def create_app(service: Observed, token: str | None, metrics_token: str | None, app: ASGIApp | None) -> ASGIApp:
    """`app` gets every other path, and guards itself."""

    def health(check: Callable[[], Awaitable[dict[str, str]]]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(_: Request) -> Response:
            parts = await check()
            well = all(part == OK for part in parts.values())
            return JSONResponse({"status": OK if well else "unavailable", **parts}, 200 if well else 503, _FRESH)

        return answer

    async def metrics(request: Request) -> Response:
        refusal = _refusal(request, [token, metrics_token])
        return refusal or Response(service.metrics(), headers=_FRESH, media_type=CONTENT_TYPE_LATEST)

    def changes(request: Request) -> Response:
        if refusal := _refusal(request, [token]):
            return refusal
        after, limit = request.query_params.get("after") or None, request.query_params.get("limit", "100")
        try:
            page = service.changes(after, int(limit) if re.fullmatch(r"[0-9]{1,9}", limit) else 0)
        except FlowStateError as error:
            status = 400 if isinstance(error, UsageError) else 503
            return JSONResponse({"error": type(error).__name__, "message": str(error)}, status, _FRESH)
        body = {"items": [change.to_json() for change in page], "next": page[-1].cursor if page else after}
        return JSONResponse(body, headers=_FRESH)

    routes = [
        Route("/livez", health(service.liveness)),
        Route("/readyz", health(service.readiness)),
        Route("/healthz", health(service.readiness)),
        Route("/metrics", metrics),
        Route("/changes", changes),
    ]
    return Starlette(routes=[*routes, *([] if app is None else [Mount("", app)])])


def _refusal(request: Request, tokens: Sequence[str | None]) -> Response | None:
    if any(token and bears_token(request.headers.get("authorization"), token) for token in tokens):
        return None
    body = {"error": "Unauthorized", "message": "send `Authorization: Bearer TOKEN`"}
    return JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})


def listen(address: str) -> socket.socket:
    """Bind HOST:PORT. Without a host it is loopback, so that nothing is exposed by accident."""
    match = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.-]*):)?([0-9]{1,5})", address.strip(), re.ASCII)
    if match is None or int(match[2]) > 65535:
        raise UsageError(f"{address!r:.80} is not an HTTP address: write HOST:PORT, such as 127.0.0.1:8080")
    host, port = (match[1] or "127.0.0.1").strip("[]"), int(match[2])
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "unknown host"
        raise NetworkError(f"cannot listen for HTTP at {host}:{port}: {cause}") from error


class _Relay(logging.Filter):
    """uvicorn's warnings go the way of ours, in their format and under their limit."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            logging.getLogger("flowstate.cloud").handle(record)
        return False


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """On a thread of its own, so that health is answered however busy the broker's connection is."""
    clients: dict[H11Protocol, None] = {}

    class Bounded(H11Protocol):
        """The oldest idle client makes room, so that idle connections cannot make a healthy service look dead."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(clients) >= MAX_CLIENTS:
                idle = (one for one in clients if one.cycle is None or one.cycle.response_complete)
                oldest = next(idle, next(iter(clients)))
                del clients[oldest]
                oldest.transport.abort()
            clients[self] = None

        def connection_lost(self, exc: Exception | None) -> None:
            clients.pop(self, None)
            super().connection_lost(exc)

    config = uvicorn.Config(
        app,
        http=Bounded,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=STOP_S,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), name="flowstate-http", daemon=True)
    log, relay = logging.getLogger("uvicorn.error"), _Relay()
    log.addFilter(relay)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * STOP_S)
        log.removeFilter(relay)
