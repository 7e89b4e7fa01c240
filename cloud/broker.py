"""A nats-server on loopback, restarted when it dies and never left behind."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from typing import Self

from ..proto.errors import NetworkError, UsageError
from ..sync.broker_address import Address, parse_url

__all__ = ["LocalBroker", "find_nats_server", "free_port"]

START_S = 20.0
STOP_S = 3.0
PORT_WAIT_S = 1.0
"""The server of an owner that was just killed may hold the port a moment longer."""
MIN_RESTART_S = 0.1
MAX_RESTART_S = 5.0

# The shell becomes the server, and leaves a child that waits on our pipe. However we end, even by kill -9, the pipe
# closes and the child ends the server. A line on the pipe dismisses it.
_TETHER = 'exec 3<&0; { read -r _ <&3 || kill -KILL $$; } >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_DEBIAN_PATH = "/usr/sbin/nats-server"

_log = logging.getLogger("flowstate.cloud")


def find_nats_server() -> str | None:
    return shutil.which("nats-server")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _loopback_address(url: str) -> Address:
    address, *others = parse_url(url)
    try:
        loopback = address.host == "localhost" or ipaddress.ip_address(address.host).is_loopback
    except ValueError:
        loopback = False
    if others or not loopback or address.scheme != "nats" or address.user is not None:
        raise UsageError(
            "a local broker has no authentication, so it listens only at one plain loopback address such as "
            "nats://127.0.0.1:4222: for anything else, run nats-server yourself and pass --nats"
        )
    return address


class LocalBroker:
    def __init__(self, url: str = "nats://127.0.0.1:4222") -> None:
        self._address = _loopback_address(url)
        self.url = str(self._address)
        self.restarts = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: threading.Thread | None = None
        self._stopping = threading.Event()
        self._launching = threading.Lock()

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process is not None and process.poll() is None else None

    def start(self) -> Self:
        """Return once it accepts clients. Raises UsageError without a nats-server, NetworkError if it cannot start."""
        if self._supervisor is not None:
            return self
        self._stopping.clear()
        give_up_at = time.monotonic() + PORT_WAIT_S
        while True:
            try:
                process = self._launch()
                break
            except NetworkError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(MIN_RESTART_S)
        _log.info("started nats-server at %s (pid %d)", self.url, process.pid)
        self._supervisor = threading.Thread(target=self._supervise, args=[process], name="flowstate-broker")
        self._supervisor.daemon = True
        self._supervisor.start()
        return self

    def stop(self) -> None:
        with self._launching:
            self._stopping.set()
        supervisor, self._supervisor = self._supervisor, None
        if supervisor is None or self._process is None:
            return
        self._process.terminate()
        supervisor.join(STOP_S)
        self._process.kill()
        supervisor.join(STOP_S)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _launch(self) -> subprocess.Popen[bytes]:
        binary = find_nats_server()
        if binary is None:
            remedy = "install it (`apt install nats-server` or `brew install nats-server`)"
            if os.path.exists(_DEBIAN_PATH):
                remedy = f"add {os.path.dirname(_DEBIAN_PATH)} to PATH"
            raise UsageError(f"nats-server is not on PATH: {remedy}, or pass --nats with the URL of a running one")
        host = "127.0.0.1" if self._address.host == "localhost" else self._address.host
        with self._launching:
            if self._stopping.is_set():
                raise NetworkError("the broker is stopping")
            try:
                process = self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _TETHER, "sh", binary, "--addr", host, "--port", str(self._address.port)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    start_new_session=True,  # Ctrl-C must reach the owner alone, which stops things in order
                )
            except OSError as error:
                raise NetworkError(f"nats-server could not be started: {error}") from error
        try:
            self._await_listening(process)
        except BaseException:
            _reap(process)
            raise
        return process

    def _await_listening(self, process: subprocess.Popen[bytes]) -> None:
        """Goes by its log: a connection to the port could be answered by somebody else's server."""
        assert process.stderr is not None
        last_words = "it said nothing"
        timer = threading.Timer(START_S, process.kill)
        timer.start()
        try:
            for line in process.stderr:
                if b"Listening for client connections" in line:
                    return
                last_words = _text(line)
        finally:
            timer.cancel()
        if "address already in use" in last_words:
            raise NetworkError(
                f"cannot start nats-server at {self.url}: the port is taken. Stop what listens there, "
                f"or, if that is a NATS server, use it with --nats {self.url}"
            )
        raise NetworkError(f"nats-server did not start at {self.url}: {last_words}")

    def _supervise(self, process: subprocess.Popen[bytes]) -> None:
        delay_s = MIN_RESTART_S
        while True:
            started_at = time.monotonic()
            assert process.stderr is not None
            for line in process.stderr:
                _log.log(logging.DEBUG if b"[INF]" in line else logging.WARNING, "nats-server: %s", _text(line))
            _reap(process)
            if self._stopping.is_set():
                return
            _log.warning("nats-server ended with status %d; restarting it", process.returncode)
            if time.monotonic() - started_at > MAX_RESTART_S:
                delay_s = MIN_RESTART_S
            while True:
                if self._stopping.wait(delay_s):
                    return
                delay_s = min(delay_s * 2, MAX_RESTART_S)
                try:
                    process = self._launch()
                    break
                except (NetworkError, UsageError) as error:
                    if not self._stopping.is_set():
                        _log.error("%s", error)
            self.restarts += 1
            _log.info("restarted nats-server at %s (pid %d)", self.url, process.pid)


def _text(line: bytes) -> str:
    """A line of the server's log, without the process id, time and level before it."""
    text = line.decode(errors="replace").strip().split("] ", 2)[-1]
    return "".join(c if c.isprintable() else "?" for c in text[:300])


def _reap(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(OSError):
        process.communicate(b"\n")
