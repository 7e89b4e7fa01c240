"""Both ends of a transport, with none of the product's logic: a scripted Machine, and a bare NATS client."""

import contextlib
import math
import queue
import socket
import threading
from collections import deque


class ScriptedMachine:
    """Sends what is put in `outbox`, one at a time, repeats it after `timeout_s`, and records every call."""

    request_subject, broadcast_subject = "test.cloud", "test.all"

    def __init__(self, name="a", timeout_s=math.inf):
        self.inbox_subject = f"test.device.{name}"
        self.timeout_s = timeout_s
        self.unanswered = self.polls = self.connections = 0
        self.outbox = deque()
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

    def deadline(self):
        return self.due if self.outbox else math.inf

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
    """

    def __init__(self, port, subject=None, handle=None):
        self.messages = queue.Queue()
        self._handle = handle
        self._pongs = queue.Queue()
        self._writing = threading.Lock()
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._read, daemon=True).start()
        self.send(b'CONNECT {"verbose":false,"headers":true}\r\n')
        if subject:
            self.send(b"SUB %s 1\r\n" % subject.encode())
        self.flush()

    def send(self, data):
        with self._writing:
            self._socket.sendall(data)

    def publish(self, subject, data, reply=b""):
        self.send(b"PUB %s %s %d\r\n%s\r\n" % (subject.encode(), reply, len(data), data))

    def flush(self):
        self.send(b"PING\r\n")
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
                elif line.startswith(b"MSG"):
                    data = stream.read(int(line.split()[-1]) + 2)[:-2]
                    if self._handle is None:
                        self.messages.put(data)
                    else:
                        for subject, answer in self._handle(data):
                            self.publish(subject, answer)
