"""Clients that are given every server of a real cluster."""

import contextlib

import pytest
from servers import NatsCluster, NatsServer, free_port, wait_until
from wire import BareClient, ScriptedMachine

from flowstate.cloud import Aggregator, Service
from flowstate.edge import Append, Replica
from flowstate.sync.nats.network import NatsNetwork
from flowstate.sync.nats.tuning import NatsTuning


@pytest.fixture
def cluster():
    with NatsCluster() as cluster:
        yield cluster


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def attach(stack, machine, url, **tuning):
    attachment = stack.enter_context(contextlib.closing(NatsNetwork(NatsTuning(**tuning)).attach(machine, url)))
    assert attachment.wait(lambda: machine.connections, 20)
    return attachment


def port_of(attachment):
    return attachment.address.port


def test_a_fleet_syncs_live_through_whichever_server_is_left(cluster, stack, tmp_path):
    aggregator = stack.enter_context(Aggregator.create(tmp_path / "fleet", nats=cluster.url))
    stack.enter_context(Service(aggregator))
    flows = []
    for name in "ab":
        replica = stack.enter_context(Replica(tmp_path / name))
        replica.join(aggregator.invite(), name=name)
        flows.append(replica.flow("shared"))
        replica.start_sync()
    written = []
    for survivor in cluster.servers:  # each is once the only one, so every client has to move at least twice
        if not survivor.running:
            survivor.start()
            cluster.wait_routed()
        for server in cluster.servers:
            if server is not survivor:
                server.kill()
        for flow in flows:
            written.append(len(written))
            flow.update({"log": Append(written[-1])})
        wait_until(lambda: all(sorted(flow.get()["log"]) == written for flow in flows))
    wait_until(lambda: sorted(aggregator.flow("shared").get()["log"]) == written)  # peers may have been quicker


def test_clients_spread_over_the_servers_that_are_up_and_reach_each_other(cluster, stack):
    machines = [ScriptedMachine(str(number)) for number in range(48)]
    attachments = [attach(stack, machine, f"127.0.0.1:{free_port()},{cluster.url}") for machine in machines]
    assert set(map(port_of, attachments)) == {server.port for server in cluster.servers}
    with BareClient(cluster.servers[0].port) as client:
        wait_until(lambda: client.publish("test.all", b"x") or all(machine.received for machine in machines))


def test_a_client_leaves_a_server_that_hangs(cluster, stack):
    machine = ScriptedMachine(timeout_s=0.2)
    attachment = attach(stack, machine, cluster.url, silence_s=0.5)
    hung, other, _ = sorted(cluster.servers, key=lambda server: server.port != port_of(attachment))
    stack.enter_context(BareClient(other.port, "test.cloud", lambda data: [(machine.inbox_subject, b"re:")]))
    hung.pause()
    machine.outbox.append(b"x")
    assert attachment.wait(lambda: machine.received, 20)
    assert port_of(attachment) != hung.port


def test_a_client_leaves_a_server_that_is_cut_off_but_only_for_one_with_an_aggregator(stack):
    servers = [stack.enter_context(NatsServer()) for _ in range(3)]  # as a cluster is once its routes are lost
    machine = ScriptedMachine()
    attachment = attach(
        stack, machine, ",".join(server.url for server in servers), first_failover_s=0.05, max_failover_s=0.05
    )
    machine.outbox.append(b"x")
    assert attachment.wait(lambda: len(machine.reasons) >= 5, 20)
    assert machine.connections == 1
    other = next(server for server in servers if server.port != port_of(attachment))
    stack.enter_context(BareClient(other.port, "test.cloud", lambda data: [(machine.inbox_subject, b"re:" + data)]))
    assert attachment.wait(lambda: machine.received == [b"re:x"], 20)
    assert (machine.connections, port_of(attachment)) == (2, other.port)
