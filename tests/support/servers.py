"""Real servers for tests, all on loopback: nats-server, and a proxy that makes a bad link of a good one."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

from wire import BareClient

FLOWSTATE = [str(Path(sys.executable).parent / "flowstate")]
_recent_ports = deque(maxlen=256)


def free_port():
    """Never one of the last few, whose servers may not have started yet."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _recent_ports:
            _recent_ports.append(port)
            return port


def free_broker_port():
    """With the two ports above it that a generated configuration takes for routes and leaf nodes."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)  # below those that the kernel hands out
        with contextlib.suppress(OSError):
            for offset in (0, 2000, 3200):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port + offset))
            if not {port + offset for offset in (0, 1200, 2000, 3200, -1200, -2000, -3200)} & set(_recent_ports):
                _recent_ports.append(port)
                return port


def wait_until(predicate, timeout_s=20, what=None):
    give_up_at = time.monotonic() + timeout_s
    while not (value := predicate()):
        assert time.monotonic() < give_up_at, f"waited {timeout_s} s for {what or predicate}"
        time.sleep(0.01)
    return value


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def current_nats_server():
    """For what the one on PATH may be too old to do. `make test` runs the broker tests on it as well."""
    root = Path(__file__).parents[2]
    program = root / "build" / "current-nats" / "nats-server"
    if not program.exists():
        subprocess.run(["sh", root / "scripts" / "current_nats.sh", program], check=True)
    return program


class NatsServer:
    """`config` is the path of a configuration file, in whose folder it runs. With `leaves` it accepts leaf nodes."""

    def __init__(self, port=None, config=None, *, leaves=False, settings="", program=None):
        self._program = program
        self.port = port or free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.leaf_port = free_port() if leaves else None
        self._config = config and Path(config).absolute()
        self._settings = settings + (f'\nleafnodes {{ listen: "127.0.0.1:{self.leaf_port}" }}' if leaves else "")
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        binary = self._program or shutil.which("nats-server")
        assert binary, "nats-server is not on PATH: `make test` installs it"
        with tempfile.NamedTemporaryFile("w", suffix=".conf") as own, tempfile.TemporaryFile() as log:
            print(self._settings, "max_payload: 1MB", sep="\n", file=own, flush=True)
            config = self._config or Path(own.name)
            command = [binary, "--config", str(config), "--addr", "127.0.0.1", "--port", str(self.port)]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=config.parent)
            wait_until(lambda: not self.running or accepts(self.port), what="nats-server to listen")
            assert self.running, f"{command} did not start: {os.pread(log.fileno(), 4096, 0).decode()}"
        return self

    def reload(self):
        os.kill(self.pid, signal.SIGHUP)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def restart(self):
        self.kill()
        self.start()

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class NatsLeaf(NatsServer):
    """A site's broker, linked to `hub`, a `NatsServer(leaves=True)`. It finds a restarted hub within about a second."""

    def __init__(self, hub):
        super().__init__(settings=f'leafnodes {{ remotes: [{{ url: "nats://127.0.0.1:{hub.leaf_port}" }}] }}')
        self.hub = hub

    def start(self):
        super().start()
        if self.hub.running:
            wait_linked(self.hub, self)
        return self


class NatsCluster:
    """Servers in a full mesh. `url` lists them all. After restarting one, `wait_routed` waits for it to be back in."""

    def __init__(self, size=3):
        ports = [free_port() for _ in range(size)]
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
        self.servers = [
            NatsServer(settings=f'cluster {{ name: test, listen: "127.0.0.1:{port}", routes: [{routes}] }}')
            for port in ports
        ]
        self.url = ",".join(server.url for server in self.servers)

    def start(self):
        try:
            for server in self.servers:
                server.start()
            self.wait_routed()
        except BaseException:
            self.kill()
            raise
        return self

    def wait_routed(self):
        for one, other in itertools.combinations([server for server in self.servers if server.running], 2):
            wait_linked(one, other)

    def kill(self):
        for server in self.servers:
            server.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def wait_linked(one, other):
    """Until a message published at `one` arrives at `other`."""
    with BareClient(one.port) as sender, BareClient(other.port, "test.linked") as receiver:
        wait_until(lambda: sender.publish("test.linked", b"") or receiver.messages.qsize(), what="two servers to link")


class Proxy:
    """Forwards to a loopback port until told to cut, stall or throttle."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.connections = self.bytes_up = self.bytes_down = 0
        self._cut = self._closed = False
        self._rate = None
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = set()
        self._dead = set()
        self._listener = socket.socket()
        # A small window, as on a real slow link: otherwise this side's kernel would swallow a whole message at once.
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen(64)
        self.port = self._listener.getsockname()[1]
        self.url = f"nats://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Reset every connection, and each new one."""
        self._cut = True
        for sock in self._sockets.copy():
            _reset(sock)

    def stall(self):
        """A black hole: connections stay open, new ones are accepted, and nothing moves."""
        self._flowing.clear()

    def forget(self):
        """Like a NAT that lost its table: the open connections carry nothing ever again, and new ones work."""
        self._dead |= self._sockets

    def throttle(self, bytes_per_s):
        self._rate = bytes_per_s

    def heal(self):
        self._cut, self._rate = False, None
        self._flowing.set()

    def close(self):
        self._closed = True
        _reset(self._listener)
        self.cut()
        self._flowing.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while not self._closed:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server:
            self._sockets |= {client, server}
            if not self._cut and server.connect_ex(("127.0.0.1", self.target_port)) == 0:
                down = threading.Thread(target=self._pump, args=[server, client, "bytes_down"], daemon=True)
                down.start()
                self._pump(client, server, "bytes_up")
                down.join()
            self._sockets -= {client, server}

    def _pump(self, source, sink, counter):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while source.recv(1, socket.MSG_PEEK):  # the rate may change during this wait
                rate = self._rate
                data = source.recv(max(1, rate // 50) if rate else 65536)
                if rate:
                    time.sleep(len(data) / rate)
                self._flowing.wait()
                if source not in self._dead:
                    sink.sendall(data)
                    setattr(self, counter, getattr(self, counter) + len(data))
        self._flowing.wait()
        if source not in self._dead:
            _reset(sink)


def _reset(sock):
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.shutdown(socket.SHUT_RDWR)
