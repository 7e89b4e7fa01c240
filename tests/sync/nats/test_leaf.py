"""Devices at a real leaf node whose hub is lost: once with open brokers, once under the generated permissions."""

import contextlib

import pytest
from secured import SecuredFleet
from servers import NatsLeaf, NatsServer, free_broker_port, wait_until

from flowstate.cloud import Aggregator, Service
from flowstate.edge import Append, Replica
from flowstate.proto import messages
from flowstate.proto.message_bodies import Hello
from flowstate.proto.messages import MessageKind
from flowstate.sync.environment import Environment, Tuning

ALLOWED = {"a": "*", "b": "*", "narrow": "public/*", "stolen": "*"}


class Depot:
    """The devices in ALLOWED, live at `leaf`. "stolen" is revoked, and the leaf still lets it in."""

    def __init__(self, stack, root, secured, **tuning):
        environment = Environment(tuning=Tuning(hello_delay_s=0.2, **tuning))
        if secured:
            self.fleet = fleet = stack.enter_context(SecuredFleet(root))
            self.aggregator, port = fleet.aggregator, free_broker_port()
            url = f"tls://127.0.0.1:{port}"
            tokens = self._invite(url)
            fleet.configure("depot", "--site", "depot", "--nats", url)
            fleet.configure("hub", "--leaves")
            self.hub = fleet.run_server("hub/nats.conf", fleet.ports[0])
            self.leaf = fleet.run_server("depot/nats.conf", port)
        else:
            self.hub = stack.enter_context(NatsServer(leaves=True))
            self.leaf = stack.enter_context(NatsLeaf(self.hub))
            self.aggregator = stack.enter_context(Aggregator.create(root / "fleet", nats=self.hub.url))
            tokens = self._invite(self.leaf.url)
        stack.enter_context(Service(self.aggregator))
        self.devices = {name: stack.enter_context(Replica(root / name, environment=environment)) for name in ALLOWED}
        for name, device in self.devices.items():
            device.join(tokens[name], name=name)
        if secured:
            fleet.configure("depot", "--site", "depot", "--nats", url, "--reload", f"kill -HUP {self.leaf.pid}")
        self.aggregator.revoke("stolen")
        for name, device in self.devices.items():
            device.follow("*")
            if name != "stolen":
                device.sync()
                device.start_sync()

    def _invite(self, url):
        return {name: self.aggregator.invite([allow], nats=url) for name, allow in ALLOWED.items()}

    def write(self, name, flow):
        self.devices[name].flow(flow).update({"log": Append(name)})


def log_of(holder, flow):
    return sorted(holder.flow(flow).get().get("log", [])) if flow in holder.flows() else []


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("secured", [False, True], ids=["open", "generated"])
def test_devices_keep_syncing_by_the_fleets_rules_and_one_carries_all_their_work_up(stack, tmp_path, secured):
    depot = Depot(stack, tmp_path, secured)
    a, b, narrow, stolen = depot.devices.values()
    if secured:
        listener = depot.fleet.client(depot.fleet.signer("narrow"), depot.leaf.port)
        listener.subscribe(messages.broadcast_subject(depot.fleet.key))
    depot.hub.kill()
    stolen.start_sync()  # it has not heard of its revocation
    for name in ALLOWED:
        depot.write(name, "public/map")
    for name in ("a", "b", "stolen"):
        depot.write(name, "private")
    wait_until(lambda: all(log_of(one, "public/map") == ["a", "b", "narrow"] for one in (a, b, narrow)))
    wait_until(lambda: log_of(a, "private") == log_of(b, "private") == ["a", "b"])
    if secured:
        heard = [
            messages.open_message(data, depot.fleet.key, depot.fleet.key) for data in list(listener.messages.queue)
        ]
        assert {one.kind for one in heard} - {MessageKind.ANNOUNCE} == {MessageKind.HELLO}
        assert all(Hello.read(one.body()) for one in heard if one.kind == MessageKind.HELLO), "it names no flow"

    depot.leaf.restart()  # a site must also come up with no hub
    depot.write("a", "private")
    depot.write("a", "public/map")
    wait_until(lambda: log_of(b, "private") == ["a", "a", "b"])
    wait_until(lambda: all(len(log_of(one, "public/map")) == 4 for one in (b, narrow)))
    assert narrow.flows() == ["public/map"]
    assert log_of(stolen, "private") == log_of(stolen, "public/map") == ["stolen"]
    assert b.status().peers and b.status().unacknowledged == {"private": 3, "public/map": 4}
    assert depot.aggregator.flows() == []

    a.close(), narrow.close()
    depot.hub.start()
    wait_until(lambda: not b.status().unacknowledged and not b.status().peers)
    assert log_of(depot.aggregator, "private") == ["a", "a", "b"]
    assert log_of(depot.aggregator, "public/map") == ["a", "a", "b", "narrow"]


def test_devices_find_each_other_when_the_uplink_only_falls_silent(stack, tmp_path):
    depot = Depot(stack, tmp_path, secured=True, min_timeout_s=0.4)
    a, b, *_ = depot.devices.values()
    depot.hub.pause()  # the leaf still thinks that somebody listens up there
    depot.write("a", "private"), depot.write("b", "private")
    wait_until(lambda: log_of(a, "private") == log_of(b, "private") == ["a", "b"])
    assert depot.aggregator.flows() == []
    depot.hub.resume()
    wait_until(lambda: log_of(depot.aggregator, "private") == ["a", "b"])
