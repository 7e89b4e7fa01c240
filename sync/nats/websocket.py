"""NATS over a WebSocket, as a transport for nats-py.

Its own hides the socket inside aiohttp. Then a stalled connection could not be aborted, nor a slow one told from a dead
one. Here `websockets` only frames the bytes.
"""

from __future__ import annotations

import base64
import logging
import ssl
from collections.abc import Callable
from urllib.parse import unquote, urlparse
from urllib.request import getproxies, proxy_bypass

from nats.aio.transport import TcpTransport
from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State
from websockets.uri import parse_uri

from ...proto.errors import NetworkError
from .address import Address

MAX_FRAME_BYTES = 64 << 20
"""nats-server puts all that waits for a client into one frame, and by default lets this much wait."""
_READ_BYTES = 1 << 16
_NEVER_S = 10**9
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # at DEBUG `websockets` logs each frame, and one holds the login


class WebSocketTransport(TcpTransport):
    """`on_partial` is called when bytes have come that complete no frame."""

    def __init__(self, address: Address, on_partial: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._address, self._on_partial = address, on_partial
        self._framing = ClientProtocol(parse_uri(str(address)), max_size=MAX_FRAME_BYTES, logger=_SILENT)
        self._received = bytearray()

    async def open(self, context: ssl.SSLContext | None) -> None:
        if context is not None and (proxy := getproxies().get("https")) and not _is_direct(self._address):
            await self._tunnel(proxy if "://" in proxy else f"http://{proxy}")
        else:
            await self.connect(urlparse(str(self._address)), _READ_BYTES, _NEVER_S)
        if context is not None:
            await self.connect_tls(self._address.host, context, _READ_BYTES, _NEVER_S)
        self._framing.send_request(self._framing.connect())
        self._flush()
        while self._framing.state is State.CONNECTING and self._framing.handshake_exc is None:
            await self._receive()
        if isinstance(error := self._framing.handshake_exc, InvalidStatus):
            raise NetworkError(f"it answered the WebSocket request with HTTP {error.response.status_code}")
        if error is not None:
            raise NetworkError(
                "it does not speak WebSocket on this port" + ("" if context else ", or takes only wss://")
            )

    async def _tunnel(self, url: str) -> None:
        try:
            proxy = urlparse(url)
            if proxy.scheme != "http" or not proxy.hostname:
                raise ValueError
            await self.connect(proxy if proxy.port else urlparse(f"http://{proxy.netloc}:80"), _READ_BYTES, _NEVER_S)
        except ValueError:
            raise NetworkError("HTTPS_PROXY must be http://[USER:PASSWORD@]HOST:PORT") from None
        except OSError as error:
            raise NetworkError(f"the proxy in HTTPS_PROXY is not reached: {error.strerror or error}") from None
        target = self._address.authority.encode("idna").decode()
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if proxy.username is not None:
            login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
            lines.append(f"Proxy-Authorization: Basic {login}")
        assert self._io_writer is not None and self._io_reader is not None
        self._io_writer.write("\r\n".join([*lines, "", ""]).encode())
        status = (await self._io_reader.readuntil(b"\r\n\r\n")).decode("latin-1").partition(" ")[2].splitlines()
        if not status or not status[0].startswith("2"):
            raise NetworkError(f"the proxy in HTTPS_PROXY answered {''.join(status[:1])}")

    def write(self, payload: bytes) -> None:
        if self._framing.state is State.OPEN:
            self._framing.send_binary(payload)
            self._flush()

    def writelines(self, payload: list[bytes]) -> None:
        self.write(b"".join(payload))

    async def read(self, buffer_size: int) -> bytes:
        while not self._received and not self.at_eof():
            await self._receive()
        return self._take(len(self._received))

    async def readline(self) -> bytes:
        while b"\n" not in self._received[:_READ_BYTES] and len(self._received) < _READ_BYTES and self._is_open:
            await self._receive()
        return self._take(self._received.find(b"\n") + 1 or len(self._received))

    def at_eof(self) -> bool:
        return not self._received and not self._is_open

    @property
    def _is_open(self) -> bool:
        return self._framing.state is State.OPEN and self._framing.parser_exc is None

    def _take(self, size_bytes: int) -> bytes:
        data = bytes(self._received[:size_bytes])
        del self._received[:size_bytes]
        return data

    async def _receive(self) -> None:
        if data := await super().read(_READ_BYTES):
            self._framing.receive_data(data)
        else:
            self._framing.receive_eof()
        if not (events := self._framing.events_received()):
            self._on_partial()
        for event in events:
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._received += event.data
        self._flush()

    def _flush(self) -> None:
        if (data := b"".join(self._framing.data_to_send())) and self._io_writer is not None:
            self._io_writer.write(data)


def _is_direct(address: Address) -> bool:
    return address.host in ("localhost", "127.0.0.1", "::1") or bool(proxy_bypass(address.authority))
