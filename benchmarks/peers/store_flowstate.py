"""FlowState with its defaults, through its public API."""

import json
import os
import time

from stores import DOCUMENT, Store, timed

from flowstate.edge import Append, Replica

SYNC_TIMEOUT_S = 3600


class FlowState(Store):
    def open(self, nats: str | None = None) -> None:
        self.replica = Replica(self.folder, nats=nats, durability="full" if self.durable else "normal")

    def select(self, document: str) -> None:
        self.flow = self.replica.flow(document)

    def write(self, item, variables: dict) -> None:
        self.flow.update({"log": Append(item), **variables})

    def version(self) -> str:
        return self.flow.base

    def read(self, version=None, whole: bool = True) -> dict:
        state = self.flow.get(version)
        if whole:
            return state.to_dict()
        return {key: [state.view(key)[-1]] if key == "log" else state[key] for key in state}

    def compact(self) -> None:
        self.replica.compact()

    def close(self) -> None:
        self.replica.close()

    def diverge(self, ours: range, theirs: range) -> str:
        """Store both sides. Returns what `time_merge` needs: the state of one."""
        self.start()
        for self.flow, steps in [(self.replica.flow(DOCUMENT), side) for side in (theirs, ours)]:
            self.write_steps(steps)
        version = self.version()
        self.close()
        return version

    def time_merge(self, ours: str) -> float:
        self.open()
        opening, _ = timed(self.select, DOCUMENT)
        self.read(ours, False)
        return opening + timed(self.read, None, False)[0]

    def write_lagging(self, rounds: int) -> list[float]:
        self.start()
        self.write_steps(range(1))
        lines, costs = [[self.version()] * 6 for _ in range(3)], []
        for n in range(1, 3 * rounds + 1):
            own, delta = lines[n % 3], {"log": Append(self.workload.item(n)), **self.workload.variables(n)}
            state_id = "+".join(line[-1 if line is own else -6] for line in lines)
            seconds, written = timed(self.flow.update, state_id, delta)
            own.append(written)
            costs.append(seconds)
        return costs

    def check_lagging(self, rounds: int) -> None:
        logs = self.read()["log"], self.workload.state(range(3 * rounds + 1))["log"]
        self.expect(*(sorted(json.dumps(item, sort_keys=True) for item in log) for log in logs))

    def _poses(self) -> list:
        import numpy  # which the other rows must not be charged for

        return list(numpy.array(self.workload.items))

    def put_paced(self, count: int, rate_hz: float) -> tuple[list[float], list[float]]:
        """How long each call took, and how long each write waited until it was durable."""
        self.start("paced")
        poses, puts, delays, start = self._poses(), [], [], time.perf_counter()
        with self.flow.queue() as queue:
            for n in range(count):
                time.sleep(max(start + n / rate_hz - time.perf_counter(), 0))
                at = time.perf_counter()
                seconds, future = timed(queue.put, {"tick": n, "pose": poses[n % len(poses)]})
                future.add_done_callback(lambda _, at=at: delays.append(time.perf_counter() - at))
                puts.append(seconds)
        self.expect(self.flow.verify(), count)
        return puts, delays

    def put_flood(self, count: int) -> tuple[float, float]:
        self.select("flood")
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # the queue's thread inherits it
        poses, (wall, cpu) = self._poses(), self.clocks()
        with self.flow.queue() as queue:
            for n in range(count):
                queue.put({"tick": n, "pose": poses[n % len(poses)]}, timeout=None)
        wall_after, cpu_after = self.clocks()
        last = self.workload.item(count - 1)
        self.expect((self.flow.verify(), self.flow.get()["pose"].tolist()), (count, last))
        return wall_after - wall, cpu_after - cpu

    def join(self, token: str, name: str) -> None:
        self.open()
        self.replica.join(token, name, timeout=120)

    def catch_up(self, sent: int, received: int) -> dict:
        """One `sync`, from connecting until both sides are level."""
        self.select(DOCUMENT)
        cpu = time.process_time()
        seconds, report = timed(self.replica.sync, SYNC_TIMEOUT_S)
        self.expect((report.sent, report.received), (sent, received))
        return {"time": seconds, "CPU": time.process_time() - cpu}
