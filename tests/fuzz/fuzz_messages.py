"""Messages behind their signature: to the aggregator, from it, between devices, and the bodies of signed nodes.

A real sync is recorded. Each of its messages is a mode, in which the harness signs the input in that message's place.
"""

from contextlib import suppress
from functools import partial
from hashlib import sha256

from fuzz_history import environment, frozen, populated, read_all
from fuzz_mutations import pack

from flowstate.cloud import Aggregator
from flowstate.cloud.restore_signs import forget_progress
from flowstate.edge import Corrupted, FlowStateError, Replica
from flowstate.proto.claims import Action
from flowstate.proto.messages import MESSAGE, REQUESTS, Message, MessageKind, open_message
from flowstate.proto.nodes import NODE, SealedNode, node_id
from flowstate.proto.packing import compress, decompress
from flowstate.proto.parcels import Parcel, Run, runs_in_columns
from flowstate.proto.records import Body


def _read_columns(data):
    """Behind the compression, which would refuse nearly every change."""
    Parcel.read([[], [], b"\x02" + compress(data)])


class Target:
    def __init__(self, folder):
        fleet, ann, bob = populated(folder)
        ann.sync()
        self._hub, self._asked = frozen(ann), []
        self._folder, self._fleet, self._bob = folder, fleet.cloud.host.signer, bob.host.signer
        self._device = frozen(bob)
        self._modes, self.seeds, self._script, self._clouds = [], [], [], {}
        enrolment = self._opened(next(data for data in fleet.requests if self._opened(data).sender == self._bob.key))
        self._add(partial(self._request, frozen(fleet.cloud), enrolment), pack(enrolment.body()))
        fleet.on_request, fleet.on_reply = partial(self._note_request, fleet), self._note_reply
        bob.sync()
        level, last = frozen(fleet.cloud), self._last_request
        self._add(partial(self._envelope, level), last.seal(self._bob, self._fleet.key)[:-64])
        self._add(lambda data: self._handle(level, last._replace(payload=data)), last.payload)
        for action in Action:
            claim = ["trip", int(action), bytes(16), pack(["tasks", 1]), 5000, 0, b""]
            self._add(partial(self._request, level, last._replace(kind=MessageKind.CLAIM)), pack(claim))
        for kind, body in [(MessageKind.REFUSAL, ["busy", "wait", 5]), (MessageKind.NOTICE, [["trip"], None])]:
            self._add(partial(self._reply, 0, kind), pack(body))
        for kind in (*REQUESTS, MessageKind.HELLO):
            receiver = self._fleet.key if kind == MessageKind.HELLO else ann.host.signer.key
            self._modes.append(partial(self._from_peer, last._replace(kind=kind, receiver=receiver)))
            bodies = [request.body() for request in self._asked if request.kind == kind] or [[True]]
            self.seeds += [(len(self._modes) - 1, pack(body)) for body in bodies[-3:]]
        flow = bob.host.find("trip")
        nodes = [node for span in flow.graph.unseen(flow.tips()).values() for _, node in flow.sealed(*span)]
        self._parent = next(node for node in nodes if node.header.author == self._bob.key)
        self._modes.append(partial(self._node, level))
        self.seeds += [(len(self._modes) - 1, node.body) for node in nodes]
        poses = [self._parent._replace(body=pack([n, n / 8, n / 1000])) for n in range(20)]
        columns = runs_in_columns([Run.of(poses)], bytes(1 << 20))
        self._add(_read_columns, decompress(columns[1:], 1 << 20, "it"))
        fleet.close()

    def run(self, mode, data):
        self._modes[mode](data)

    def close(self):
        for cloud in self._clouds.values():
            cloud.close()

    def _add(self, mode, seed):
        self.seeds.append((len(self._modes), seed))
        self._modes.append(mode)

    def _opened(self, data, receiver=None):
        return open_message(data, self._fleet.key, receiver or self._fleet.key)

    def _note_request(self, fleet, data):
        self._last_request = request = self._opened(data)
        self._asked.append(request)
        self._add(partial(self._request, frozen(fleet.cloud), request), pack(request.body()))
        return data

    def _note_reply(self, data):
        reply = self._opened(data, self._bob.key)
        self._add(partial(self._reply, len(self._script), reply.kind), pack(reply.body()))
        self._script.append((reply.kind, reply.payload))
        return data

    def _request(self, database, request, body):
        self._handle(database, request._replace(payload=b"\x00" + body))

    def _envelope(self, database, data):
        self._handle(database, data + self._bob.sign(MESSAGE, self._fleet.key + sha256(data).digest()))

    def _node(self, database, body):
        """Bob signs a node with this body, concurrent with Ann's."""
        parent = self._parent
        header = parent.header._replace(
            parents=[parent.id], generation=parent.header.generation + 1, records=Body.decode(body).digest()
        )
        node = node_id(header.encode())
        run = Run.of([SealedNode(node, header, body, self._bob.sign(NODE, node))])
        request = self._last_request._replace(kind=MessageKind.EXCHANGE)
        self._request(database, request, pack([4096, [["trip", [], [], False, [], [[], [], [run]]]]]))

    def _handle(self, database, request):
        """Whatever the aggregator takes must leave it readable and sound."""
        cloud = self._clouds.pop(database, None)
        forget_progress(self._folder / "cloud")  # or an earlier database would count as restored, and offer nothing
        cloud = cloud or Aggregator(self._folder / "cloud", environment=environment(connect=database))
        store = cloud.host
        changes, tips = store.database._connection.total_changes, store.store.summaries()
        try:
            cloud.internal.handle(request if type(request) is bytes else request.seal(self._bob, self._fleet.key))
        finally:
            if store.database._connection.total_changes == changes:
                self._clouds[database] = cloud
            else:
                with cloud:
                    cloud.devices()
                    self._check(cloud, tips)

    def _check(self, holder, before):
        moved = [name for name, now in holder.host.store.summaries().items() if now != before.get(name)]
        for name in moved:
            read_all(holder.flow(name))
        try:
            _ = moved and holder.verify()
        except Corrupted as error:
            raise AssertionError("a message corrupted its receiver") from error

    def _reply(self, step, kind, body):
        network = Scripted(self._fleet, [*self._script[:step], (kind, b"\x00" + body)])
        with Replica(self._folder / "bob", environment=environment(connect=self._device, network=network)) as bob:
            before = bob.host.store.summaries()
            with suppress(FlowStateError):
                bob.sync()
            bob.status()
            for name, now in bob.host.store.summaries().items():
                if now != before.get(name):
                    read_all(bob.flow(name))

    def _from_peer(self, message, body):
        """Bob speaks to Ann while the aggregator is away."""
        network = Scripted(self._fleet, [])
        with Replica(self._folder / "ann", environment=environment(connect=self._hub, network=network)) as ann:
            ann.start_sync()
            machine, before = network.machine, ann.host.store.summaries()
            machine.unreachable("no responders", 0), machine.poll_peers(0)
            machine.receive(message._replace(payload=b"\x00" + body).seal(self._bob, self._fleet.key), 1)
            machine.poll_peers(1)
            self._check(ann, before)


class Scripted:
    """A network that signs the given replies to whatever is asked, and then falls silent."""

    def __init__(self, fleet, replies):
        self._fleet, self._replies = fleet, replies

    def attach(self, machine, url):
        self.machine = machine
        return self

    def wait(self, done, timeout_s):
        key, now = self._fleet.key, 0.0
        while (data := self.machine.poll(now := now + 0.1)) and self._replies:
            request, (kind, payload) = open_message(data, key, key), self._replies.pop(0)
            reply = Message(kind, key, request.sender, request.link, request.request, b"", payload)
            self.machine.receive(reply.seal(self._fleet, key), now)
        self.machine.unreachable("the script has ended", now)
        return done()

    wake = close = lambda self: None
