"""A FlowState device at the far end of a slow link."""

import hashlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

from live_flowstate import Device

PERIOD_S = 0.1


class FarDevice(Device):
    def write_blob(self, flow: str, size_bytes: int) -> None:
        self.replica.flow(flow).update({"blob": random.Random(flow).randbytes(size_bytes)})

    def check_blob(self, flow: str, size_bytes: int) -> None:
        blobs = self.replica.flow(flow).get()["blob"], random.Random(flow).randbytes(size_bytes)
        self.expect(*(hashlib.sha256(blob).hexdigest() for blob in blobs))

    def write_flows(self, count: int) -> None:
        for n in range(count):
            self.select(f"run/{n}")
            self.write_steps(range(n, n + 1))

    def move_to(self, nats: str, *follows: str) -> None:
        self.close()
        self.open(nats)
        if follows:
            self.replica.follow(*follows)

    def time_sync(self, sent: int, received: int) -> tuple[float, float]:
        """Its start and its end."""
        start, report = time.perf_counter(), self.replica.sync()
        end = time.perf_counter()
        self.expect((report.sent, report.received), (sent, received))
        return start, end

    def stay_live(self, flow: str) -> None:
        self.select(flow)
        self.replica.start_sync()
        self.replica.sync()

    def write_live(self, first: int, count: int, upload_bytes: int) -> list[float]:
        """When each write began. With an upload, they go on for as long as it does."""
        starts = []
        with ThreadPoolExecutor(1) as pool:
            if upload_bytes:
                self.write_blob("beside", upload_bytes)
            upload, due = pool.submit(self.replica.sync if upload_bytes else int), time.perf_counter()
            while len(starts) < count or not upload.done():
                time.sleep(max((due := due + PERIOD_S) - time.perf_counter(), 0))
                starts.append(time.perf_counter())
                self.write_steps(range(first + len(starts) - 1, first + len(starts)))
            upload.result()
        return starts

    def all_seen_at(self, steps: range) -> list[float]:
        """Steps that arrive together are seen together."""
        times = []
        while len(times) < len(steps):
            n, at = self._arrivals.get(timeout=120)
            times += [at] * (n + 1 - steps.start - len(times))
        return times
