"""A proxy with the rate and delay of a satellite link, and bare TCP through it. Run it in a `Worker`."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

PACKET_BYTES = 16 << 10


def _in_thread(work, *arguments) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class SlowLink:
    """Each direction is one queue, which never drops. A new connection waits a round trip, as for TCP's handshake."""

    def __init__(self, bytes_per_s: float, delay_s: float) -> None:
        self._bytes_per_s, self._delay_s = bytes_per_s, delay_s
        self._first_request_at = self._carried_bytes = 0

    def forward(self, port: int) -> int:
        """Returns the port that leads there."""
        listener = socket.create_server(("127.0.0.1", 0))
        _in_thread(self._accept, listener, port)
        return listener.getsockname()[1]

    def last_connection(self) -> tuple[float, int]:
        """When it first published to NATS, and the bytes that it has carried both ways."""
        return self._first_request_at, self._carried_bytes

    def time_bare(self, size_bytes: int, connecting: bool) -> float:
        """From the first byte sent to the last received, or with `connecting` from the handshake to a reply."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, start = self.forward(listener.getsockname()[1]), time.perf_counter()
            with socket.create_connection(("127.0.0.1", port)) as near, listener.accept()[0] as far:
                start = start if connecting else time.perf_counter()
                _in_thread(near.sendall, bytes(size_bytes))
                far.recv(size_bytes, socket.MSG_WAITALL)
                if connecting:
                    far.sendall(b".")
                    near.recv(1)
                return time.perf_counter() - start

    def _accept(self, listener: socket.socket, port: int) -> None:
        while True:
            near, _ = listener.accept()
            self._first_request_at = self._carried_bytes = 0
            time.sleep(2 * self._delay_s)
            far = socket.create_connection(("127.0.0.1", port))
            for source, sink in (near, far), (far, near):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _in_thread(self._take, source, packets := SimpleQueue())
                _in_thread(self._deliver, packets, sink)

    def _take(self, source: socket.socket, packets: SimpleQueue) -> None:
        free_at = 0.0
        with suppress(OSError):
            while data := source.recv(PACKET_BYTES):
                now = time.perf_counter()
                if not self._first_request_at and b"PUB " in data:
                    self._first_request_at = now
                self._carried_bytes += len(data)
                free_at = max(free_at, now) + len(data) / self._bytes_per_s
                packets.put((free_at + self._delay_s, data))
        packets.put(None)

    def _deliver(self, packets: SimpleQueue, sink: socket.socket) -> None:
        with suppress(OSError):
            for arrives_at, data in iter(packets.get, None):
                time.sleep(max(arrives_at - time.perf_counter(), 0))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
