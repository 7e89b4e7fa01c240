"""A network that hands each request straight to an aggregator, with hooks for tampering on the way."""

import sqlite3
from contextlib import closing
from dataclasses import replace

from flowstate.cloud import Aggregator
from flowstate.edge import PeerError, Replica
from flowstate.proto.messages import open_message
from flowstate.sync.environment import Environment


def sql(folder, statement):
    """Run it on a folder's database, as another process would. Returns the first value, if any."""
    with closing(sqlite3.connect(folder / "flowstate.db")) as database, database:
        return next((value for value, *_ in database.execute(statement)), None)


class DirectFleet:
    def __init__(self, folder, environment=None, secret=None):
        self.folder = folder
        self._environment = replace(environment or Environment(), network=self)
        self.cloud = Aggregator.create(
            folder / "cloud", "nats://127.0.0.1:1", durability="normal", secret=secret, environment=environment
        )
        self.requests, self.replies, self.dropped = [], [], []
        self.on_request = self.on_reply = lambda data: data
        self._replicas = []

    def device(self, name, join=True, options=None, **invitation):
        replica = Replica(self.folder / name, durability="normal", environment=self._environment, **options or {})
        self._replicas.append(replica)
        if join:
            replica.join(self.cloud.invite(**invitation), name=name)
        return replica

    def opened(self, data, receiver=None):
        fleet = bytes.fromhex(self.cloud.fleet)
        return open_message(data, fleet, bytes.fromhex(receiver.key) if receiver else fleet)

    def request_ids(self, kind):
        return [request.request for request in map(self.opened, self.requests) if request.kind == kind]

    def attach(self, machine, url):
        return _Attachment(self, machine)

    def close(self):
        for one in [*self._replicas, self.cloud]:
            one.close()


class _Attachment:
    def __init__(self, fleet, machine):
        self._fleet, self._machine, self._now = fleet, machine, 0.0

    def wait(self, done, timeout_s):
        fleet, machine, end = self._fleet, self._machine, self._now + timeout_s
        while self._now < end:
            request = machine.poll(self._now)
            if done():
                return True
            if request is None:
                self._now = max(self._now + 0.01, machine.deadline())
                continue
            self._now += 0.01
            fleet.requests.append(request)
            try:
                outgoing = fleet.cloud.internal.handle(fleet.on_request(request))
            except PeerError as error:
                fleet.dropped.append(error)
                continue
            for subject, data in outgoing:
                if subject == machine.inbox_subject:
                    fleet.replies.append(data)
                    machine.receive(fleet.on_reply(data), self._now)
        return done()

    def wake(self):
        pass

    def close(self):
        pass
