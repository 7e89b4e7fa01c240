"""A fleet without a broker whose requests go to two aggregators of one database, at random."""

import random
import threading
from contextlib import ExitStack
from dataclasses import replace

from flowstate.cloud import Aggregator
from flowstate.edge import Replica
from flowstate.sync.environment import Environment


class SharedFleet(ExitStack):
    def __init__(self, root, database, secret=None, durability="normal"):
        super().__init__()
        self.root, self.folder, self.now = root, root / "cloud", 1_800_000_000.0
        self.environment = Environment(clock=lambda: self.now)
        self._options = {"durability": durability, "secret": secret, "environment": self.environment}
        self._random = random.Random(1)
        self.first = self.enter_context(
            Aggregator.create(self.folder, "nats://127.0.0.1:1", database=database, **self._options)
        )
        self.second = self.open()
        self.serving = [self.first, self.second]
        self.pinned = threading.local()

    def open(self, folder=None):
        return self.enter_context(Aggregator(folder or self.folder, **self._options))

    def replica(self, name):
        environment = replace(Environment(), network=self)
        return self.enter_context(Replica(self.root / name, durability="normal", environment=environment))

    def device(self, name, **invitation):
        replica = self.replica(name)
        replica.join(self.serving[0].invite(**invitation), name=name)
        return replica

    def sync_at(self, aggregator, replica):
        self.pinned.aggregator = aggregator
        try:
            return replica.sync()
        finally:
            del self.pinned.aggregator

    def handle(self, request):
        return (getattr(self.pinned, "aggregator", None) or self._random.choice(self.serving)).internal.handle(request)

    def attach(self, machine, url):
        return _Attachment(self, machine)


class _Attachment:
    def __init__(self, fleet, machine):
        self._fleet, self._machine, self._now = fleet, machine, 0.0

    def wait(self, done, timeout_s):
        machine, end = self._machine, self._now + timeout_s
        while self._now < end:
            request = machine.poll(self._now)
            if done():
                return True
            self._now = self._now + 0.01 if request else max(self._now + 0.01, machine.deadline())
            for subject, data in self._fleet.handle(request) if request else ():
                if subject == machine.inbox_subject:
                    machine.receive(data, self._now)
        return done()

    def wake(self):
        pass

    def close(self):
        pass
