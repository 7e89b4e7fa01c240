"""GET /healthz: whether this aggregator can do its job right now."""

from __future__ import annotations

import asyncio
import json
import os
import re
import shutil
import socket
import sqlite3
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path

import aiosqlite

from ..proto.errors import NetworkError, UsageError

__all__ = ["OK", "DatabaseCheck", "HealthServer", "listen"]

OK = "ok"
MAX_REQUEST_BYTES = 8 << 10
MAX_CLIENTS = 64
REQUEST_S = 5.0
MIN_FREE_BYTES = 1 << 20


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


class DatabaseCheck:
    """Reads through a connection of its own, so that it never queues behind the aggregator's writes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()
        self._inode = self._path.stat().st_ino

    async def __call__(self) -> str:
        """OK, or what is wrong. It names no path, since anyone who reaches the port may ask."""
        try:
            if self._path.stat().st_ino != self._inode:
                return "the file was replaced while in use: restart the aggregator"
            if shutil.disk_usage(self._path).free < MIN_FREE_BYTES:
                return "the disk is full"
            async with aiosqlite.connect(f"{self._path.as_uri()}?mode=ro", uri=True, timeout=1) as database:
                tables = await database.execute_fetchall("SELECT 1 FROM sqlite_master LIMIT 1")
            return OK if tables else "it is empty: restart the aggregator"
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        except sqlite3.Error as error:
            return f"cannot be read: {error}"


class HealthServer:
    def __init__(self, check: Callable[[], Awaitable[dict[str, str]]]) -> None:
        self._check = check
        self._clients: dict[asyncio.StreamWriter, asyncio.Task[object]] = {}

    async def serve(self, listener: socket.socket) -> None:
        """Until cancelled."""
        server = await asyncio.start_server(self._client, sock=listener, limit=MAX_REQUEST_BYTES)
        try:
            await asyncio.Future()
        finally:
            server.close()
            for writer in self._clients:
                writer.transport.abort()
            if self._clients:  # cancelling a check would leave its database connection open
                await asyncio.wait(self._clients.values(), timeout=REQUEST_S)

    async def _client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            # The oldest goes, so that idle connections cannot make a healthy service look dead.
            next((w for w in self._clients if not w.is_closing()), writer).transport.abort()
        task = asyncio.current_task()
        assert task is not None
        self._clients[writer] = task
        try:
            async with asyncio.timeout(REQUEST_S):
                head = await reader.readuntil(b"\r\n\r\n")
            writer.write(await self._respond(head))
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            pass
        finally:
            del self._clients[writer]
            writer.close()

    async def _respond(self, head: bytes) -> bytes:
        request = re.match(rb"([A-Z]+) ([^ ?]+)\S* HTTP/1\.[01]\r\n", head)
        if request is None:
            status, body = HTTPStatus.BAD_REQUEST, {"error": "not an HTTP request"}
        elif request[2] != b"/healthz":
            status, body = HTTPStatus.NOT_FOUND, {"error": "not found: try /healthz"}
        elif request[1] not in (b"GET", b"HEAD"):
            status, body = HTTPStatus.METHOD_NOT_ALLOWED, {"error": "use GET"}
        else:
            parts = await self._check()
            healthy = all(part == OK for part in parts.values())
            status = HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE
            body = {"status": OK if healthy else "unavailable", **parts}
        content = json.dumps(body).encode() + b"\n"
        lines = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\nAllow: GET, HEAD\r\nCache-Control: no-store\r\n"
            "Connection: close\r\n\r\n"
        )
        return lines.encode() + (b"" if head.startswith(b"HEAD ") else content)
