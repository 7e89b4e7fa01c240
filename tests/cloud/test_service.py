"""The service around a real aggregator, on a real nats-server."""

import logging
import random
import shutil
import socket
import sqlite3
import threading
from contextlib import closing

import pytest
from process_fleet import health
from servers import free_port, wait_until
from wire import BareClient

from flowstate.cloud import Aggregator
from flowstate.cloud import http as http_module
from flowstate.cloud import service as service_module
from flowstate.cloud.service import Service
from flowstate.edge import NetworkError, Replica, UsageError
from flowstate.sync import broker_client
from flowstate.sync.environment import Environment

HEALTHY = (200, {"status": "ok", "broker": "ok", "database": "ok"})


@pytest.fixture
def aggregator(tmp_path, nats_server):
    with Aggregator.create(tmp_path / "cloud", nats=nats_server.url) as aggregator:
        yield aggregator


@pytest.fixture
def service(aggregator):
    with Service(aggregator, http="0") as service:
        assert service.wait_connected(20)
        yield service


@pytest.fixture
def device(tmp_path, aggregator, service):
    with Replica(tmp_path / "a") as replica:
        replica.join(aggregator.invite(), name="a")
        yield replica


@pytest.fixture
def client(nats_server):
    with BareClient(nats_server.port, "answers") as client:
        yield client


class Gate:
    """Stands in for `handle`, and holds each request until it is opened."""

    def __init__(self, aggregator):
        self.requests, self.opened = [], threading.Event()
        aggregator.handle = self

    def __call__(self, data):
        self.requests.append(data)
        self.opened.wait(30)
        return [("answers", data)]


def check_it_serves(device, aggregator):
    node = device.flow("trip").update({"x": 1})
    device.sync()
    assert aggregator.flow("trip").get().id == node


def test_a_live_write_is_relayed_to_a_follower(tmp_path, aggregator, device):
    with Replica(tmp_path / "b") as b:
        b.join(aggregator.invite(), name="b")
        mine, theirs = device.flow("trip"), b.flow("trip")
        device.start_sync(), b.start_sync()
        for number in range(20):
            mine.update({"n": number})
            wait_until(lambda number=number: theirs.peek().get("n") == number)


def test_bad_messages_cannot_flood_the_log_and_the_others_are_served(aggregator, service, device, client, caplog):
    for junk in [b"", b"\xc1", b"\x1b[2J" * 100, bytes(300_000)] * 10:
        client.publish(aggregator.subject, junk, reply=b"answers")
    client.publish(aggregator.subject, b"x", reply=b"\xff")
    client.flush()
    check_it_serves(device, aggregator)
    assert 0 < caplog.text.count("rejected a message") <= 10
    assert client.messages.empty()
    assert health(service.http_address) == HEALTHY
    caplog.set_level(logging.INFO)
    service.stop()
    assert "41 rejected" in caplog.text and "lost the broker" not in caplog.text


def test_a_request_that_raises_is_logged_and_the_next_is_served(aggregator, service, device, client, caplog):
    aggregator.handle = lambda data: 1 / 0
    client.publish(aggregator.subject, b"x")
    wait_until(lambda: "ZeroDivisionError" in caplog.text)
    del aggregator.handle
    check_it_serves(device, aggregator)


def test_it_starts_without_a_broker_and_follows_it_coming_and_going(aggregator, nats_server, caplog):
    caplog.set_level(logging.DEBUG)
    nats_server.kill()
    with Service(aggregator, nats=f"nats://me:secret@127.0.0.1:{nats_server.port}", http="0") as service:
        for _ in range(2):
            wait_until(lambda: "refused" in health(service.http_address)[1]["broker"])
            status, body = health(service.http_address)
            assert (status, body["status"], body["database"]) == (503, "unavailable", "ok")
            nats_server.start()
            wait_until(lambda: health(service.http_address) == HEALTHY)
            nats_server.kill()
    assert "secret" not in caplog.text + str(body) + service.url


def test_the_watchdog_replaces_a_silent_connection_and_announces_again(aggregator, proxy, client, monkeypatch):
    monkeypatch.setattr(broker_client, "PATIENCE_S", 0.5)
    monkeypatch.setattr(service_module, "PROBE_EVERY_S", 0.1)
    aggregator.announce = lambda: [("answers", b"here")]
    with Service(aggregator, nats=proxy.url):
        assert client.next() == b"here"
        proxy.forget()
        assert client.next() == b"here"
        assert proxy.connections >= 2


def test_two_services_share_the_requests(aggregator, service, client):
    gate = Gate(aggregator)
    gate.opened.set()
    with Service(aggregator) as second:
        assert second.wait_connected(20)
        for number in range(64):
            client.publish(aggregator.subject, b"%d" % number)
        assert sorted(int(client.next()) for _ in range(64)) == list(range(64))
    assert len(gate.requests) == 64
    assert service._counts["answered"] and second._counts["answered"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_QUEUED_REQUESTS", 5), ("MAX_QUEUED_BYTES", 55)])
def test_the_queue_is_bounded(aggregator, service, client, monkeypatch, caplog, limit, value):
    monkeypatch.setattr(service_module, limit, value)
    gate = Gate(aggregator)
    client.publish(aggregator.subject, b"first")
    wait_until(lambda: gate.requests)
    for number in range(20):
        client.publish(aggregator.subject, b"%10d" % number)
    wait_until(lambda: service._counts["dropped"] == 15)
    gate.opened.set()
    assert [client.next() for _ in range(6)] == [b"first", *(b"%10d" % number for number in range(5))]
    assert "overloaded" in caplog.text
    client.publish(aggregator.subject, b"room again")
    assert client.next() == b"room again"


def test_stop_answers_the_request_in_hand_and_leaves_the_rest(aggregator, service, client):
    gate = Gate(aggregator)
    client.publish(aggregator.subject, b"in hand")
    client.publish(aggregator.subject, b"waiting")
    wait_until(lambda: gate.requests)
    threading.Thread(target=lambda: (wait_until(service._stopping.is_set), gate.opened.set())).start()
    service.stop()
    assert (client.next(), gate.requests) == (b"in hand", [b"in hand"])
    assert not service.connected


def test_stop_does_not_wait_for_a_frozen_broker(service, nats_server, monkeypatch):
    monkeypatch.setattr(service_module, "FLUSH_S", 0.1)
    monkeypatch.setattr(service._connection, "_patience_s", 3600)
    nats_server.pause()
    service.stop()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("flowstate-service")]


def test_health_answers_during_a_write_and_reports_one_that_never_ends(aggregator, service, client, monkeypatch):
    gate = Gate(aggregator)
    with closing(sqlite3.connect(aggregator.database_path, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        client.publish(aggregator.subject, b"x")
        wait_until(lambda: gate.requests)
        assert health(service.http_address) == HEALTHY
    monkeypatch.setattr(service_module, "STUCK_S", 0)
    assert "has been waiting" in health(service.http_address)[1]["database"]
    gate.opened.set()
    wait_until(lambda: health(service.http_address) == HEALTHY)


def test_health_reports_a_database_that_was_removed_or_replaced(tmp_path, aggregator, service):
    moved = shutil.move(aggregator.database_path, tmp_path / "moved")
    status, body = health(service.http_address)
    assert (status, body["broker"], body["database"]) == (503, "ok", "cannot be read: No such file or directory")
    shutil.copy(moved, aggregator.database_path)
    assert "replaced" in health(service.http_address)[1]["database"]


def test_health_reports_a_full_disk(service, monkeypatch):
    monkeypatch.setattr(http_module, "MIN_FREE_BYTES", 1 << 62)
    assert health(service.http_address)[1]["database"] == "the disk is full"


def test_health_reports_failing_writes_until_one_succeeds(tmp_path, aggregator):
    connections = []

    def connect(path):
        connections.append(Environment().connect(path))
        return connections[-1]

    with (
        Aggregator(tmp_path / "cloud", environment=Environment(connect=connect)) as cramped,
        Service(cramped, http="0") as service,
        Replica(tmp_path / "a") as device,
    ):
        device.join(cramped.invite(), name="a")
        connections[0].execute("PRAGMA max_page_count = 1")  # SQLite raises it to the present size
        device.flow("map").update({"scan": random.Random(1).randbytes(100_000)})
        device.start_sync()
        wait_until(lambda: health(service.http_address)[1]["database"] == "the last write failed with DiskFull")
        assert device.status().unacknowledged == {"map": 1}
        connections[0].execute("PRAGMA max_page_count = 1000000")
        device.sync()
        assert health(service.http_address) == HEALTHY


def test_http_answers_nothing_else_and_outlives_bad_and_idle_clients(service):
    address = service.http_address
    assert health(address, path="/")[0] == 404
    assert health(address, "POST")[0] == 405
    assert health(address, "HEAD", "/healthz?x=1") == (200, None)
    with socket.create_connection(address) as peer:
        peer.sendall(b"\xff\x00\r\n\r\n")
        assert peer.recv(100).startswith(b"HTTP/1.1 400")
    idle = [socket.create_connection(address) for _ in range(http_module.MAX_CLIENTS + 5)]
    idle[-1].sendall(b"GET /" + b"x" * 20_000)
    assert health(address) == HEALTHY
    service.stop()
    for peer in idle:
        peer.close()


@pytest.mark.parametrize("address", ["", "localhost", "127.0.0.1:65536", "http://127.0.0.1:80", "127.0.0.1:-1"])
def test_a_bad_http_address_is_refused(aggregator, address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        Service(aggregator, http=address).start()


def test_a_start_that_fails_names_the_port_and_leaves_nothing_running(tmp_path, aggregator, nats_server):
    with pytest.raises(NetworkError, match=f"{nats_server.port}: address already in use"):
        Service(aggregator, http=f":{nats_server.port}").start()
    port = free_port()
    with Aggregator.create(tmp_path / "managed", nats=nats_server.url, managed=True) as managed:
        with pytest.raises(NetworkError, match="the port is taken"):
            Service(managed, http=f":{port}").start()
        with Service(managed, nats=nats_server.url, http=f":{port}") as service:
            assert service.wait_connected(20)
