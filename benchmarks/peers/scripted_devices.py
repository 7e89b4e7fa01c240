"""Devices that send a real device's requests, with real keys and nodes, and do none of its other work.

A hundred real ones at 50 Hz would take more cores than the aggregator that is being measured.
"""

import os
import time

from workers import BenchmarkError

from flowstate.cloud import Aggregator
from flowstate.edge import Append, Replica
from flowstate.proto import message_bodies as bodies
from flowstate.proto import messages
from flowstate.proto.identity import Signer
from flowstate.proto.limits import MAX_BATCH_BYTES, MAX_RUN_NODES
from flowstate.proto.messages import Message, MessageKind
from flowstate.proto.packing import unpack
from flowstate.proto.parcels import Parcel, Run
from flowstate.sync.history.port import SyncPort
from flowstate.sync.protocol.range_digests import RangeDigests
from flowstate.sync.protocol.scopes import extend_scope

HEARTBEAT_S = 2.0
"""Of a device that keeps writing."""


def read_reply(data: bytes) -> Message:
    """Without the check of its signature, which is the device's cost."""
    reply = Message(*unpack(data[:-64], "a reply")[1:])
    if reply.kind == MessageKind.REFUSAL and reply.body()[0] != "busy":
        raise BenchmarkError(f"the aggregator refused a request: {reply.body()}")
    return reply


class Device:
    def __init__(self, cloud: Aggregator, name: str, follows: list[str], signer: Signer | None = None) -> None:
        self.signer, self.link, self._fleet = signer or Signer(os.urandom(32)), os.urandom(8), cloud.host.signer.key
        self._certificate = cloud.internal.membership.certify(self.signer.key, name, ("*",), False).sealed
        self._follows, self._scope, self._trail = follows, b"", [os.urandom(bodies.MARK_BYTES)]
        summaries = SyncPort(cloud.host, self._fleet).summaries(follows, ())
        self._digest = RangeDigests(summaries, lambda name: True).digest(b"")

    def _request(self, kind: MessageKind, body) -> bytes:
        route = self.signer.key, self._fleet, self.link, os.urandom(12), self._certificate
        return Message(kind, *route, messages.payload(body)).seal(self.signer, self._fleet)

    def follow(self) -> list[bytes]:
        requests = []
        for start in range(0, len(self._follows), 500):
            added = [bodies.Follow(False, name) for name in self._follows[start : start + 500]]
            requests.append(self._request(MessageKind.FOLLOW, bodies.FollowRequest(self._scope, True, added)))
            self._scope = extend_scope(self._scope, added)
        return requests

    def heartbeat(self) -> bytes:
        ranges, report = [bodies.RangeDigest(b"", self._digest)], bodies.DeviceReport(0, self._trail)
        return self._request(MessageKind.COMPARE, bodies.CompareRequest(self._scope, True, 16_384, ranges, report))


class Writer(Device):
    """Its nodes are signed beforehand, and fall due at `rate_hz`. It has one request in flight, and keeps the gap."""

    def __init__(self, cloud: Aggregator, name: str, workload, nodes: int, rate_hz: float) -> None:
        with Replica(":memory:") as replica:
            flow, host = replica.flow(name), replica.internal.host
            for n in range(nodes):
                flow.update({"log": Append(workload.item(n)), **workload.variables(n)})
            with host.database.lock:
                (last,) = (log := host.find(name)).tips()
                self.nodes = [node for _, node in log.sealed(last - nodes + 1, last)]
        super().__init__(cloud, name, [name], host.signer)
        self.name, self.lags_s, self._rate_hz = name, [], rate_hz
        self._sent = self._held = 0
        self._start = self._asked_at = self._free_at = self._heartbeat_at = 0.0

    def start(self, at: float) -> None:
        self._start, self._free_at, self._heartbeat_at = at, at, at + HEARTBEAT_S

    @property
    def due_at(self) -> float | None:
        """Of its next request; None when all its nodes are acknowledged."""
        return max(self._free_at, self._start + self._held / self._rate_hz) if self._held < len(self.nodes) else None

    def next_request(self) -> bytes:
        now, held = time.monotonic(), self._held
        if now >= self._heartbeat_at:
            self._heartbeat_at, self._trail = now + HEARTBEAT_S, [*self._trail[-3:], os.urandom(bodies.MARK_BYTES)]
            return self.heartbeat()
        due = self.nodes[held : max(int((now - self._start) * self._rate_hz), held) + 1]
        runs = [Run.of(due[at : at + MAX_RUN_NODES]) for at in range(0, len(due), MAX_RUN_NODES)]
        self._asked_at, self._sent = now, held + len(due)
        shared, parcel = [self.nodes[held - 1].id] if held else [], Parcel([self._certificate], [], runs)
        body = bodies.ExchangeRequest(MAX_BATCH_BYTES, [bodies.FlowRequest(self.name, shared, [], True, [], parcel)])
        return self._request(MessageKind.EXCHANGE, body)

    def take(self, reply: Message, now: float) -> None:
        if reply.kind == MessageKind.REFUSAL:
            self._sent, self._free_at = self._held, now + bodies.Refusal.read(reply.body()).wait_ms / 1000
        elif self._sent > self._held:
            if not bodies.ExchangeReply.read(reply.body()).flows[0].receipt:
                raise BenchmarkError(f"the aggregator did not acknowledge the nodes of {self.name}")
            self.lags_s += [now - self._start - n / self._rate_hz for n in range(self._held, self._sent)]
            self._held, self._free_at = self._sent, self._asked_at + reply.gap_s
