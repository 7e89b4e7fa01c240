"""Both ends of a transport, with none of the product's logic: a scripted Machine, and a bare NATS client."""

import base64
import contextlib
import json
import math
import queue
import select
import socket
import ssl
import threading
from collections import deque

from flowstate.proto.identity import Signer
from flowstate.sync.nats.login import nkey

FLEET = Signer(b"f" * 32)


class ScriptedMachine:
    """Sends what is put in `outbox`, one at a time, repeats it after `timeout_s`, and records every call."""

    request_subject, broadcast_subject = "test.cloud", "test.all"
    login, fleet = Signer(b"l" * 32), FLEET.key

    def __init__(self, name="a", timeout_s=math.inf):
        self.inbox_subject = f"test.device.{name}"
        self.timeout_s = timeout_s
        self.unanswered = self.polls = self.connections = 0
        self.outbox, self.peer_outbox = deque(), deque()
        self.sent, self.received, self.reasons, self.times = [], [], [], []
        self.threads = set()
        self.in_flight = False
        self.due = -math.inf

    def _note(self, now):
        self.times.append(now)
        self.threads.add(threading.get_ident())

    def poll(self, now):
        self._note(now)
        self.polls += 1
        if not self.outbox or now < self.due:
            return None
        self.unanswered += self.in_flight
        self.in_flight, self.due = True, now + self.timeout_s
        self.sent.append((now, self.outbox[0]))
        return self.outbox[0]

    def poll_peers(self, now):
        self._note(now)
        return [self.peer_outbox.popleft() for _ in range(len(self.peer_outbox))]

    def deadline(self):
        return self.due if self.outbox else math.inf

    @property
    def times_out_at(self):
        return self.due if self.in_flight else math.inf

    def receive(self, data, now):
        self._note(now)
        self.received.append(data)
        if self.in_flight and data.startswith(b"re:"):
            self.outbox.popleft()
            self.in_flight, self.due, self.unanswered = False, -math.inf, 0

    def connected(self, now):
        self._note(now)
        self.connections += 1
        self.in_flight, self.due = False, -math.inf

    def unreachable(self, reason, now):
        self._note(now)
        self.reasons.append(reason)
        self.in_flight, self.due = False, now + 0.2


class BareClient:
    """Speaks the NATS text protocol itself, so that it shares no code with what it tests.

    A message goes to `handle`, which returns (subject, data) pairs to publish; without one, to `messages`.
    It logs in with the Signer `login`, or the fields in `options`. What the server objects to goes to `errors`, and
    `ended` is set when it hangs up. It takes TLS if that is offered, from any certificate.
    """

    def __init__(self, port, subject=None, handle=None, *, login=None, **options):
        self.messages, self.errors, self.ended = queue.Queue(), [], threading.Event()
        self._handle = handle
        self._pongs = queue.Queue()
        self._writing = threading.Lock()
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._socket.makefile("rb", buffering=0) as stream:
            info = json.loads(stream.readline().removeprefix(b"INFO"))
        if info.get("tls_required"):
            self._socket = _through_tls(self._socket)
        if login is not None:
            signature = base64.b64encode(login.sign(b"", info["nonce"].encode())).decode()
            options |= {"nkey": nkey(login.key), "sig": signature}
        threading.Thread(target=self._read, daemon=True).start()
        self.send(b"CONNECT %s\r\n" % json.dumps({"verbose": False, "headers": True, **options}).encode())
        self._subscriptions = 0
        if subject:
            self.subscribe(subject)
        self.flush()

    def send(self, data):
        with self._writing, contextlib.suppress(ConnectionError):  # `ended` tells
            self._socket.sendall(data)

    def subscribe(self, subject):
        """`subject` may be followed by a space and a queue group."""
        self._subscriptions += 1
        self.send(b"SUB %s %d\r\n" % (subject.encode(), self._subscriptions))

    def publish(self, subject, data, reply=b""):
        self.send(b"PUB %s %s %d\r\n%s\r\n" % (subject.encode(), reply, len(data), data))

    def flush(self):
        self.send(b"PING\r\n")
        if not self.ended.is_set():
            self._pongs.get(timeout=20)

    def next(self):
        return self.messages.get(timeout=20)

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _read(self):
        with contextlib.suppress(OSError), self._socket.makefile("rb") as stream:
            for line in stream:
                if line.startswith(b"PING"):
                    self.send(b"PONG\r\n")
                elif line.startswith(b"PONG"):
                    self._pongs.put(None)
                elif line.startswith(b"-ERR"):
                    self.errors.append(line.decode())
                elif line.startswith(b"MSG"):
                    data = stream.read(int(line.split()[-1]) + 2)[:-2]
                    if self._handle is None:
                        self.messages.put(data)
                    else:
                        for subject, answer in self._handle(data):
                            self.publish(subject, answer)
        self.ended.set()
        self._pongs.put(None)


def _through_tls(outer):
    """A plain socket to use in its place: an SSLSocket cannot be read by one thread while another writes."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    secure, (inner, plain) = context.wrap_socket(outer), socket.socketpair()
    secure.settimeout(0.02)  # it is also readable for records that hold no data

    def relay():
        with secure, inner, contextlib.suppress(OSError):
            while True:
                source = secure if secure.pending() else select.select([secure, inner], [], [])[0][0]
                with contextlib.suppress(TimeoutError):
                    if not (data := source.recv(65536)):
                        return
                    (inner if source is secure else secure).sendall(data)

    threading.Thread(target=relay, daemon=True).start()
    return plain
