"""What a service counts. No label holds a device's or a flow's name, so the number of series is fixed."""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ...proto.messages import MessageKind

OUTCOMES = ("answered", "limited", "busy", "rejected", "failed")
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class _Total(Collector):
    def __init__(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._name, self._description, self._read = name, description, read

    def collect(self) -> list[CounterMetricFamily]:
        return [CounterMetricFamily(self._name, self._description, value=self._read())]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.outcomes: Tally[str] = Tally()
        requests = Counter("flowstate_requests", "Requests, by what became of them", ["outcome"], registry=registry)
        self._requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        self._work = Histogram(
            "flowstate_request_seconds", "Time in the worker", ["kind"], buckets=_BUCKETS_S, registry=registry
        )
        self._wait = Histogram("flowstate_queue_seconds", "Time in the queue", buckets=_BUCKETS_S, registry=registry)
        self.received_bytes = Counter("flowstate_received_bytes", "Bytes from the broker", registry=registry)
        self.sent_bytes = Counter("flowstate_sent_bytes", "Bytes to the broker", registry=registry)
        self.unsent = Counter("flowstate_unsent_messages", "Messages that the broker could not take", registry=registry)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(f"flowstate_{name}", description, registry=self._registry).set_function(read)

    def total(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._registry.register(_Total(f"flowstate_{name}", description, read))

    def count(self, outcome: str, requests: int = 1) -> None:
        self.outcomes[outcome] += requests
        self._requests[outcome].inc(requests)

    def timed(self, kind: int, wait_s: float, work_s: float) -> None:
        self._wait.observe(wait_s)
        self._work.labels(MessageKind(kind).name.lower()).observe(work_s)

    def render(self) -> bytes:
        return generate_latest(self._registry)
