"""A FlowState device with live sync."""

import time
from concurrent.futures import ThreadPoolExecutor

from arrivals import PAUSE_S, Arrivals
from store_flowstate import SYNC_TIMEOUT_S, FlowState
from stores import DOCUMENT, timed

PERIOD_S = 0.01


class Device(FlowState, Arrivals):
    def go_live(self, token: str, name: str) -> None:
        self.join(token, name)
        self.select(DOCUMENT)
        self.replica.start_sync()
        self.replica.sync(SYNC_TIMEOUT_S)

    def write_after_pause(self, n: int) -> float:
        time.sleep(PAUSE_S)
        start = time.perf_counter()
        self.write_steps(range(n, n + 1))
        return start

    def listen(self) -> None:
        super().listen()
        self._watch = self.flow.watch(lambda change: self.arrived(change.state["turn"]))

    def write_idle(self, own: str, count: int) -> list[tuple[float, float]]:
        self.start(own)
        self._own, self._written = own, 1
        self.write_steps(range(1))
        return self._write_paced(lambda done: done >= count)

    def write_catching_up(self, token: str, name: str, nodes: int) -> list[tuple[float, float]]:
        self.replica.join(token, name, timeout=120)
        self.replica.sync(SYNC_TIMEOUT_S)  # what it has written so far is not part of the catch-up
        held = self.replica.status().nodes
        self.replica.follow(DOCUMENT)
        self.replica.start_sync()
        with ThreadPoolExecutor(1) as pool:
            level = pool.submit(self.replica.sync, SYNC_TIMEOUT_S)
            costs = self._write_paced(lambda done: done > 0 and level.done())
            level.result()
        self.expect(self.replica.status().nodes, held + len(costs) + nodes)
        return costs

    def _write_paced(self, ended) -> list[tuple[float, float]]:
        """For each write, how long it took, and how long after it was due it had returned."""
        costs, due = [], time.perf_counter()
        while not ended(len(costs)):
            due += PERIOD_S
            time.sleep(max(due - time.perf_counter(), 0))
            [(took, _)] = self.write_steps(range(self._written, self._written + 1))
            costs.append((took, time.perf_counter() - due))
            self._written += 1
        return costs

    def check_own_and(self, others: dict[str, range]) -> None:
        self.check_stored({self._own: range(self._written), **others})

    def fill(self, token: str, flows: int) -> None:
        self.join(token, "robot")
        for n in range(flows):
            self.select(f"run/{n}")
            self.write_steps(range(n, n + 1))
        self.expect(self.replica.sync(SYNC_TIMEOUT_S).sent, flows)
        self.replica.start_sync()  # it was live when it lost the link
        self.replica.sync(SYNC_TIMEOUT_S)
        self.close()

    def reconnect(self, nats: str, flows: int) -> float:
        def come_back():
            self.open(nats)
            self.replica.start_sync()
            return self.replica.sync(SYNC_TIMEOUT_S)

        seconds, report = timed(come_back)
        self.replica.stop_sync()
        self.expect((report.sent, report.received, len(self.replica.flows())), (0, 0, flows))
        self.close()
        return seconds
