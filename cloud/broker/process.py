"""A fleet's own nats-server, restarted when it dies and never left behind.

It is open only on loopback. Anywhere else it runs from a generated configuration, with TLS and logins.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ...proto.errors import FlowStateError, NetworkError, UsageError
from ...sync.nats.address import parse_url
from ...sync.storage.folder.files import disk_error
from ...sync.storage.folder.locks import take_lock
from .config import Endpoint
from .folder import BrokerFolder, Needs

if TYPE_CHECKING:
    from ..aggregator import Aggregator

START_S = 20.0
STOP_S = 3.0
PORT_WAIT_S = 1.0
"""The server of an owner that was just killed may hold the port a moment longer."""
MIN_RESTART_S = 0.1
MAX_RESTART_S = 5.0
RELOAD_S = 5.0
"""How long `refresh` waits for the server to confirm."""
MAX_REST_S = 10.0
"""A reload checks every login and connection again, so the next waits four times as long as it took, up to this."""

# The shell becomes the server, and leaves a child that waits on our pipe. However we end, even by kill -9, the pipe
# closes and the child ends the server. A line on the pipe dismisses it.
_TETHER = 'exec 3<&0; { read -r _ <&3 || kill -KILL $$; } >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
# A new key is refused until the next refresh, and a site's password is random.
_ROUTINE = (b"[INF]", b"authentication error", b"Plaintext passwords", b"TLS handshake error: EOF")
_DEBIAN_PATH = "/usr/sbin/nats-server"

_log = logging.getLogger("flowstate.cloud")


def find_nats_server() -> str | None:
    return shutil.which("nats-server")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listen_url(listen: str) -> str:
    """The URL of a fleet whose own broker other machines reach at HOST:PORT."""
    endpoint = Endpoint.parse(listen)
    if endpoint.is_wildcard:
        raise UsageError(f"devices cannot connect to {endpoint.host}: give this machine's name or address")
    return f"tls://{endpoint}"


def own_broker(aggregator: Aggregator, *, nats: str | None = None, listen: str | None = None) -> LocalBroker | None:
    """The broker to start for a fleet, or None if the user runs it.

    `listen` asks for one in any case, and says where it listens; `nats` is then where devices reach it.
    """
    if listen is None and (nats is not None or not aggregator.managed):
        return None
    url = nats or aggregator.nats
    if listen is None and all(address.scheme == "nats" for address in parse_url(url)):
        return LocalBroker(url)
    known = Endpoint.all_of(url)
    asked = known[0] if listen is None else Endpoint.parse(listen)
    if all(endpoint.is_loopback for endpoint in known) and asked not in known:
        if asked.is_wildcard and nats is None:
            raise UsageError("the fleet's address is on loopback: add --nats tls://HOST:PORT, as devices will see it")
        if not asked.is_wildcard:
            _log.warning("the fleet's address is %s: invite and sync with --nats tls://%s", known[0], asked)
    bind = asked.to_bind()
    local = Endpoint({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bind.host, bind.host), bind.port)
    names = ",".join(str(endpoint) for endpoint in (asked, local) if not endpoint.is_wildcard)
    path = aggregator.folder / "broker"
    folder = BrokerFolder(aggregator, path, f"{names},{url}", listen=str(bind), aliases=True, leaves=None)
    return LocalBroker(f"tls://{local}", folder)


def _open_endpoint(url: str) -> Endpoint:
    address, *others = parse_url(url)
    endpoint = None if others or address.scheme != "nats" or address.user is not None else Endpoint.all_of(url)[0]
    if endpoint is None or not endpoint.is_loopback:
        raise UsageError(
            "a broker without logins listens only at one plain loopback address such as nats://127.0.0.1:4222: "
            "for other machines give the fleet a tls:// address, as `flowstate cloud init --listen` does"
        )
    return endpoint


@contextlib.contextmanager
def _sole_owner(folder: Path, url: str) -> Iterator[None]:
    """A second owner would rewrite the configuration under the first one's server. The lock file holds its address."""
    path = folder.with_name(f"{folder.name}.lock")  # outside, since the folder may be deleted and written again
    with contextlib.ExitStack() as stack:
        try:
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, lock)
            if not take_lock(lock, PORT_WAIT_S):
                theirs = os.read(lock, 1024).decode(errors="replace") or "URL"
                raise UsageError(
                    f"another `serve` runs this fleet's broker from {folder}: stop it, "
                    f"or share its broker with --nats {theirs} and no --listen"
                )
            os.ftruncate(lock, 0)
            with contextlib.suppress(OSError):  # a full disk costs only the hint
                os.write(lock, url.encode())
        except OSError as error:
            raise disk_error(error, f"lock {path}") from error
        yield


class LocalBroker:
    """Open to all at the loopback address `url`, or else as `folder` says, and reached from here at `url`."""

    def __init__(self, url: str = "nats://127.0.0.1:4222", folder: BrokerFolder | None = None) -> None:
        self._folder = folder
        if folder is None:
            self._bind = (endpoint := _open_endpoint(url)).to_bind()
            self.url = f"nats://{endpoint}"
        else:
            ((self._config, self._bind),) = folder.binds.items()
            self.url = url
        self.restarts = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: threading.Thread | None = None
        self._stopping = threading.Event()
        self._launching = threading.Lock()
        self._listening: subprocess.Popen[bytes] | None = None  # before that, a SIGHUP could end it
        self._refreshing = threading.Lock()
        self._needs = Needs.NOTHING
        self._reloaded = threading.Event()
        self._rest_until = 0.0
        self._complaint = ""
        self._owning = contextlib.ExitStack()

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process is not None and process.poll() is None else None

    def start(self) -> Self:
        """Return once it accepts clients. Raises UsageError without a nats-server, NetworkError if it cannot start."""
        if self._supervisor is not None:
            return self
        self._stopping.clear()
        with contextlib.ExitStack() as stack:
            if self._folder is not None:
                stack.enter_context(_sole_owner(self._folder.path, self.url))
                self._folder.refresh()
            process = self._launch_once_the_port_is_free()
            self._owning = stack.pop_all()
        where = self.url if self._folder is None else f"{self._bind}, with TLS and logins"
        _log.info("started nats-server at %s (pid %d)", where, process.pid)
        self._supervisor = threading.Thread(target=self._supervise, args=[process], name="flowstate-broker")
        self._supervisor.daemon = True
        self._supervisor.start()
        return self

    def refresh(self) -> None:
        """Have the server follow invitations, enrolments and revocations. Call it once a second. It never raises."""
        with self._refreshing:
            started_at = time.monotonic()
            if self._folder is None or started_at < self._rest_until:
                return
            try:
                self._needs = max(self._needs, self._folder.refresh())
                self._complaint = ""
            except FlowStateError as error:
                if self._complaint != (complaint := str(error)):
                    _log.error("the broker's logins cannot be brought up to date: %s", complaint)
                self._complaint = complaint
            process = self._listening
            if not self._needs or process is None or process.poll() is not None:
                return
            needs, self._needs = self._needs, Needs.NOTHING
            if needs == Needs.RESTART:
                _log.info("the fleet's sites have changed, so the broker restarts")
                self._listening = None
                process.terminate()
                return
            self._reloaded.clear()
            process.send_signal(signal.SIGHUP)
            self._reloaded.wait(RELOAD_S)
            self._rest_until = time.monotonic() + min(4 * (time.monotonic() - started_at), MAX_REST_S)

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
        self._owning.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _launch_once_the_port_is_free(self) -> subprocess.Popen[bytes]:
        give_up_at = time.monotonic() + PORT_WAIT_S
        while True:
            try:
                return self._launch()
            except NetworkError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(MIN_RESTART_S)

    def _launch(self) -> subprocess.Popen[bytes]:
        binary = find_nats_server()
        if binary is None:
            remedy = "install it (`apt install nats-server` or `brew install nats-server`)"
            if os.path.exists(_DEBIAN_PATH):
                remedy = f"add {os.path.dirname(_DEBIAN_PATH)} to PATH"
            raise UsageError(f"nats-server is not on PATH: {remedy}, or pass --nats with the URL of a running one")
        options = ["--addr", self._bind.host, "--port", str(self._bind.port)]
        if self._folder is not None:
            options = ["--config", self._config]
        with self._launching:
            if self._stopping.is_set():
                raise NetworkError("the broker is stopping")
            try:
                process = self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _TETHER, "sh", os.path.abspath(binary), *options],
                    cwd=None if self._folder is None else self._folder.path,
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
        self._listening = process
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
        if "assign requested address" in last_words:
            raise NetworkError(
                f"cannot start nats-server at {self._bind}, which is not an address of this machine. "
                f"Behind a router or in a container, add --listen 0.0.0.0:{self._bind.port}"
            )
        if "address already in use" in last_words and f":{self._bind.port}" in last_words:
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
                routine = any(words in line for words in _ROUTINE)
                _log.log(logging.DEBUG if routine else logging.WARNING, "nats-server: %s", _text(line))
                if b"Reloaded server configuration" in line or b"Failed to reload" in line:
                    self._reloaded.set()
            _reap(process)
            if self._stopping.is_set():
                return
            if self._listening is process:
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
