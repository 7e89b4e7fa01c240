"""One connection to NATS at a time, for ever, as devices and the aggregator both need it.

Rules:
- nats-py never reconnects by itself. Each attempt has a fresh client, and a lost one is aborted, never closed:
  closing flushes, which hangs on a black hole.
- A connection is given up only when it owes an answer and no byte has moved for a while. Slow is not dead.
- Publishing never waits. What does not fit in the backlog is dropped, as the broker itself may drop it.

This module and websocket.py alone touch private attributes of nats-py.
"""

from __future__ import annotations

import asyncio
import fcntl
import random
import socket
import ssl
import sys
import termios
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, Protocol

from nats import errors as nats_errors
from nats.aio.client import Client, Srv
from nats.protocol.parser import Parser

from ...proto.errors import NetworkError
from ...proto.limits import MAX_MESSAGE_BYTES
from .address import Address
from .causes import REFUSED, UNLISTED, describe, why_not_opened, why_refused
from .login import Login, nkey
from .tuning import NatsTuning

_CHECK_S = 0.1
_SMALL_BYTES = 512
_NEVER_S = 10**9
_NO_RESPONDERS = b"NATS/1.0 503"
_NO_GREETING = "it sent no greeting (for handshake_first add ?tls_first, for a WebSocket port use wss:// or ws://)"


class Listener(Protocol):
    """Called on the connection's loop."""

    def on_connected(self, connection: Connection) -> None:
        """Whatever is sent from now on reaches the broker after the subscriptions."""

    def on_lost(self, reason: str) -> None:
        """An attempt failed or a connection ended. Another attempt follows."""

    def on_message(self, subject: str, data: bytes) -> None: ...

    def on_no_responders(self) -> None:
        """Nobody was subscribed to the subject of a request."""


class _CountingParser(Parser):
    """Shows that a large message is still arriving, which the client reports only once it is whole."""

    received_bytes = 0
    delivering = False
    """Meanwhile its buffer holds whole messages too."""

    async def parse(self, data: bytes = b"") -> None:
        self.received_bytes += len(data)
        self.delivering = True
        try:
            await super().parse(data)
        finally:
            self.delivering = False


class _DirectClient(Client):
    """Hands messages straight over: no second queue that drops in silence, and no decoding of a sender's reply
    subject or headers, where one stray byte would end the read loop."""

    def __init__(
        self,
        deliver: Callable[[int, bytes, bytes | None], None],
        on_partial: Callable[[], None],
        address: Address,
        login: Login,
    ):
        super().__init__()
        self._ps = self.parser = _CountingParser(self)
        self._deliver, self._on_partial, self._address, self._login = deliver, on_partial, address, login

    @property
    def ssl_context(self) -> ssl.SSLContext:
        from .tls import client_context  # a plain connection does not pay for X.509

        return client_context(self._login.fleet, self._address.ca, self._login.files)

    async def _connect_to_server(self, s: Srv) -> None:
        if not self._address.is_websocket:
            return await super()._connect_to_server(s)
        from .websocket import WebSocketTransport

        if self._transport is not None:  # of the attempt before
            self._transport.close()  # type: ignore[no-untyped-call]
        self._transport = transport = WebSocketTransport(self._address, self._on_partial)
        self._transport_encrypted = self._address.scheme == "wss"
        await transport.open(self.ssl_context if self._transport_encrypted else None)

    def _connect_command(self) -> bytes:
        # The stream is not told that it now runs over TLS, and asyncio would print a warning at each hang-up.
        transport: Any = self._transport
        transport._io_writer._protocol._over_ssl = self._transport_encrypted
        return super()._connect_command()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self._deliver(sid, data, headers)


class Connection:
    """One TCP connection to one broker. Use it from its loop only."""

    def __init__(
        self, address: Address, listener: Listener, tuning: NatsTuning, login: Login, silence_s: float
    ) -> None:
        self.address = address
        self.timed_out = False
        self.successor: Address | None = None
        self._login = login
        self._listener = listener
        self._silence_s, self._max_backlog_bytes = silence_s, tuning.max_backlog_bytes
        self._client = _DirectClient(self._deliver, self._note_partial, address, login)
        self._expires_s = 0.0
        self._subjects: dict[int, str] = {}
        self._error: Exception | None = None
        self._probe_due = False
        self._woken = asyncio.Event()
        self._received_bytes = 0
        self._record_arriving = False
        self._unsent_bytes = 0
        self._moved_at = time.monotonic()
        self._transfer_at = float("-inf")

    def send(self, subject: str, data: bytes, reply: str = "") -> bool:
        """Write a message at once, without waiting for the network. False if it was dropped."""
        return bool(self.send_all([(subject, data)], reply))

    def send_all(self, messages: Iterable[tuple[str, bytes]], reply: str = "") -> list[bytes]:
        """`send` for several, in one system call. Returns those that were not dropped."""
        transport, client = self._transport("_io_writer"), self._client
        if transport is None or transport.is_closing() or not client.is_connected or client._transport is None:
            return []
        sent, commands, room_bytes = [], [], self._max_backlog_bytes - self._backlog_bytes()
        for subject, data in messages:
            if len(data) <= min(client.max_payload, room_bytes):
                commands.append(b"PUB %s %s %d\r\n%s\r\n" % (subject.encode(), reply.encode(), len(data), data))
                sent.append(data)
                room_bytes -= len(data)
        client._transport.write(b"".join(commands))
        return sent

    def leave_for(self, address: Address) -> None:
        self.successor = address
        self._error = NetworkError(f"it is cut off from the aggregator, which {address} reaches")
        self._woken.set()

    def probe(self) -> None:
        """Have the broker prove that it is still there. The connection ends if it cannot."""
        self._probe_due = True
        self._woken.set()

    def transferring(self, within_s: float) -> bool:
        """Whether part of a message, in either direction, was seen to move in the last `within_s`. Call it often."""
        if not self._client.parser.delivering:
            self._measure()
        return time.monotonic() - self._transfer_at < within_s

    async def flush(self) -> None:
        """Return once the broker has taken all that was sent. Raises NetworkError if the connection ends first."""
        await self._while_alive(self._client.rtt(_NEVER_S))

    async def open(self, subjects: Sequence[str], queue: str) -> None:
        user, password = self.address.user, self.address.password
        login, jwt = self._login if user is None else None, None
        if login is not None and (credentials := login.files.user()):
            signer, jwt, self._expires_s = credentials
            login = login._replace(signer=signer)
        if login is not None:
            self._client._public_nkey = nkey(login.signer.key)
        connecting = self._client.connect(
            str(self.address),
            name="flowstate",
            user=None if password is None else user,
            password=password,
            token=user if password is None else None,
            signature_cb=None if login is None else login.answer,
            user_jwt_cb=None if jwt is None else lambda: jwt,
            tls_handshake_first=self.address.tls_first,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            pending_size=0,
            connect_timeout=_NEVER_S,
            ping_interval=_NEVER_S,
            error_cb=self._on_error,
        )
        await self._while_alive(connecting)
        if (limit := self._client.max_payload) < MAX_MESSAGE_BYTES:
            raise NetworkError(f"its max_payload is {limit}, and FlowState needs {MAX_MESSAGE_BYTES}")
        assert self._client._reading_task is not None
        self._client._reading_task.add_done_callback(lambda _: self._woken.set())
        self._notice_records()
        self._subjects = dict(enumerate(subjects, 1))
        assert self._client._transport is not None
        self._client._transport.write(
            "".join(f"SUB {one} {queue} {n}\r\n" for n, one in self._subjects.items()).encode()
        )
        if queue:  # a device need not wait: the broker takes its subscriptions before any request that follows them
            await self.flush()

    async def watch(self, probe_every_s: float | None) -> None:
        """Raises NetworkError when the connection ends."""
        while True:
            try:
                async with asyncio.timeout(probe_every_s):
                    await self._woken.wait()
            except TimeoutError:
                self._probe_due = True
            self._woken.clear()
            self._check()
            if self._probe_due:
                self._probe_due = False
                await self._while_alive(self._client.rtt(_NEVER_S))

    def explain(self, error: Exception) -> str:
        """Why `open` failed. Call it before `abort`."""
        client, address = self._client, self.address
        awaits_greeting = self._transport() and not (client._server_info or address.is_websocket)
        if awaits_greeting and address.tls_first and self.timed_out:
            return f"it sent no greeting (without handshake_first, leave out ?tls_first); {describe(error)}"
        if awaits_greeting and not address.tls_first and (self.timed_out or "empty response" in str(error)):
            return f"{_NO_GREETING}; {describe(error if self.timed_out else None)}"
        demands_certificate = bool(client._server_info.get("tls_verify")) and not client._reading_task
        return why_not_opened(error, address, self._login.files, demands_certificate)

    def why_refused(self) -> str:
        return why_refused(self.address, self._login.files, self._client._server_info, self._expires_s)

    def abort(self) -> None:
        client = self._client
        client._status = Client.CLOSED
        for task in (client._reading_task, client._flusher_task, client._ping_interval_task):
            if task is not None:
                task.cancel()
        if (transport := self._transport()) is not None:
            transport.abort()

    def _notice_records(self) -> None:
        """TLS shows nothing of a record until all its 16 KB are there, which on a slow link looks like silence."""
        transport = self._transport()
        if transport is not None and isinstance(protocol := transport.get_protocol(), asyncio.BufferedProtocol):
            decrypt = protocol.buffer_updated

            def buffer_updated(size_bytes: int) -> None:
                self._note_partial()
                decrypt(size_bytes)

            protocol.buffer_updated = buffer_updated  # type: ignore[method-assign,assignment]

    def _note_partial(self) -> None:
        self._record_arriving = True

    def _deliver(self, sid: int, data: bytes, headers: bytes | None) -> None:
        if headers and not data and headers.startswith(_NO_RESPONDERS):
            self._listener.on_no_responders()
        elif sid in self._subjects:
            self._listener.on_message(self._subjects[sid], data)

    async def _on_error(self, error: Exception) -> None:
        # A denied subject is reported only here, and would otherwise look like an aggregator that never answers.
        self._error = error
        self._woken.set()

    def _check(self) -> None:
        reader = self._client._reading_task
        if reader is not None and (reader.done() or self._error is not None or not self._client.is_connected):
            raise NetworkError(describe(self._client.last_error or self._error))

    async def _while_alive(self, work: Coroutine[Any, Any, object]) -> None:
        """Await `work` for as long as bytes move. It has its own task, because nats-py can swallow a cancellation."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # it may fail just as we are cancelled
        self._moved_at = time.monotonic()
        try:
            while True:
                await asyncio.wait([task], timeout=_CHECK_S)
                if task.done():
                    task.result()
                    return self._check()
                self._check()
                self._measure()
                if time.monotonic() - self._moved_at > self._silence_s:
                    self.timed_out = True
                    raise NetworkError(f"no answer in {self._silence_s:g} s")
        except nats_errors.NoServersError:
            raise self._error or NetworkError(describe(None)) from None
        finally:
            task.cancel()

    def _measure(self) -> None:
        now, parser, unsent = time.monotonic(), self._client.parser, self._backlog_bytes() + self._kernel_bytes()
        # Only a backlog that shrinks counts. A stalled proxy takes small retries whole, and that proves nothing.
        if _SMALL_BYTES < unsent < self._unsent_bytes:
            self._moved_at = self._transfer_at = now
        if parser.received_bytes > self._received_bytes:
            self._moved_at = now
            if parser.buf:
                self._transfer_at = now
        elif self._record_arriving:
            self._moved_at = self._transfer_at = now
        self._received_bytes, self._unsent_bytes, self._record_arriving = parser.received_bytes, unsent, False

    def _transport(self, layer: str = "_bare_io_writer") -> asyncio.WriteTransport | None:
        """The socket's, or with "_io_writer" the topmost, which is that of TLS if there is any."""
        writer: asyncio.StreamWriter | None = getattr(self._client._transport, layer, None)
        return None if writer is None else writer.transport

    def _backlog_bytes(self) -> int:
        layers = {self._transport(), self._transport("_io_writer")}
        return sum(one.get_write_buffer_size() for one in layers if one is not None and not one.is_closing())

    def _kernel_bytes(self) -> int:
        """Written, and not yet acknowledged by the peer's TCP. The kernel takes a whole message at once."""
        transport = self._transport()
        if transport is None or transport.is_closing():
            return 0
        sock = transport.get_extra_info("socket")
        try:
            if sys.platform == "darwin":
                return int(sock.getsockopt(socket.SOL_SOCKET, 0x1024))  # SO_NWRITE
            return int.from_bytes(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        except OSError:
            return 0


def _retry_delays(tuning: NatsTuning) -> Iterator[float]:
    """Jittered, so that a fleet does not come back all at once."""
    delay_s = tuning.first_reconnect_s
    while True:
        yield delay_s * random.SystemRandom().uniform(0.5, 1)
        delay_s = min(delay_s * 1.5, tuning.max_reconnect_s)


async def stay_connected(
    addresses: Sequence[Address],
    subjects: Sequence[str],
    listener: Listener,
    login: Login,
    tuning: NatsTuning,
    *,
    queue: str = "",
    probe_every_s: float | None = None,
    on_refused: Callable[[Address], None] = lambda address: None,
) -> None:
    """Keep `listener` subscribed to `subjects` at one of `addresses` until cancelled.

    `login` is used at an address that has no credentials. `on_refused` is told of a broker that does not list its key.
    """
    delays, silence_s = _retry_delays(tuning), dict.fromkeys(addresses, tuning.silence_s)
    untried = _shuffled(addresses)
    while True:
        address = untried.pop()
        connection, opened_at = Connection(address, listener, tuning, login, silence_s[address]), None
        try:
            await connection.open(subjects, queue)
            opened_at = time.monotonic()
            listener.on_connected(connection)
            await connection.watch(probe_every_s)
        except Exception as error:  # whatever a stranger on that port makes nats-py raise, the remedy is the same
            verb, cause = ("lost", describe(error)) if opened_at else ("cannot reach", connection.explain(error))
            if REFUSED in cause.lower():
                verb, cause = "refused by", f"{REFUSED}: {connection.why_refused()}"
                if cause.endswith(UNLISTED):
                    on_refused(address)
            listener.on_lost(f"{verb} the broker at {address}: {cause}")
        finally:
            connection.abort()
        lasted_s = 0.0 if opened_at is None else time.monotonic() - opened_at
        if lasted_s > tuning.stable_s:
            delays, untried = _retry_delays(tuning), _shuffled([other for other in addresses if other != address])
        if lasted_s > silence_s[address] + tuning.max_silence_s:
            silence_s[address] = tuning.silence_s
        elif connection.timed_out:
            silence_s[address] = min(silence_s[address] * 2, tuning.max_silence_s)
        if connection.successor is not None:
            untried = [connection.successor]
        elif not untried:
            await asyncio.sleep(next(delays))
            untried = _shuffled(addresses)


def _shuffled(addresses: Sequence[Address]) -> list[Address]:
    """So that a fleet spreads over a cluster, and the clients of a lost server over the rest."""
    return random.SystemRandom().sample(addresses, len(addresses))
