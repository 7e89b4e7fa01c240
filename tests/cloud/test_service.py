"""The service around a real aggregator, on a real nats-server."""

import logging
import random
import shutil
import signal
import socket
import sqlite3
import threading
from contextlib import closing, contextmanager

import pytest
from members import Member
from process_fleet import fetch, health, metrics
from servers import free_port, wait_until
from wire import BareClient

from flowstate.cloud import Aggregator, Service
from flowstate.cloud.service import serve
from flowstate.cloud.serving import http as http_module
from flowstate.cloud.serving.tuning import ServiceTuning
from flowstate.edge import NetworkError, Replica, UsageError
from flowstate.proto.identity import Signer
from flowstate.proto.message_bodies import Refusal
from flowstate.proto.messages import MessageKind, broadcast_subject, error_of, open_message
from flowstate.sync.environment import Environment
from flowstate.sync.nats.tuning import NatsTuning
from flowstate.sync.protocol.requests import is_transient
from flowstate.sync.storage.folder.key_file import read_keys

TOKEN = "a-token-for-these-tests"
HEALTHY = (200, {"status": "ok", "broker": "ok", "database": "ok"})


@pytest.fixture
def aggregator(tmp_path, nats_server):
    with Aggregator.create(tmp_path / "cloud", nats=nats_server.url) as aggregator:
        yield aggregator


@pytest.fixture
def service(aggregator, request):
    tuning = getattr(request, "param", None)
    with Service(aggregator, http="0", token=TOKEN, metrics_token="only-for-the-metrics", tuning=tuning) as service:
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


@pytest.fixture
def members(aggregator):
    return [Member(aggregator).enrol(f"member-{number}") for number in range(3)]


def tuned(**tuning):
    return pytest.mark.parametrize("service", [ServiceTuning(**tuning)], indirect=True, ids=["tuned"])


class HeldWork:
    """Stands in for the aggregator's work, holds each request until it is opened, and answers with its id."""

    def __init__(self, aggregator):
        self.requests, self.opened = [], threading.Event()
        self._fleet = bytes.fromhex(aggregator.fleet)
        aggregator.internal.answer = self

    def __call__(self, request):
        self.requests.append(request.message.request)
        self.opened.wait(30)
        return [("answers", request.message.request)]

    def id_of(self, data):
        return open_message(data, self._fleet, self._fleet).request


def counted(service, outcome):
    return metrics(service.http_address, TOKEN)[f'flowstate_requests_total{{outcome="{outcome}"}}']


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
        client.publish(aggregator.internal.subject, junk, reply=b"answers")
    client.publish(aggregator.internal.subject, b"x", reply=b"\xff")
    client.flush()
    check_it_serves(device, aggregator)
    assert 0 < caplog.text.count("rejected a message") <= 10
    assert client.messages.empty()
    assert health(service.http_address) == HEALTHY
    caplog.set_level(logging.INFO)
    service.stop()
    assert "41 rejected" in caplog.text and "lost the broker" not in caplog.text


def test_a_request_that_raises_is_logged_and_the_next_is_served(aggregator, service, device, client, caplog):
    aggregator.internal.answer = lambda request: 1 / 0
    client.publish(aggregator.internal.subject, Member(aggregator).compare())
    wait_until(lambda: "ZeroDivisionError" in caplog.text)
    del aggregator.internal.answer
    check_it_serves(device, aggregator)


def test_it_starts_without_a_broker_and_follows_it_coming_and_going(aggregator, nats_server, caplog):
    caplog.set_level(logging.DEBUG)
    nats_server.kill()
    with Service(aggregator, nats=f"nats://me:secret@127.0.0.1:{nats_server.port}", http="0") as service:
        for _ in range(2):
            wait_until(lambda: "refused" in health(service.http_address)[1]["broker"])
            status, body = health(service.http_address)
            assert (status, body["status"], body["database"]) == (503, "unavailable", "ok")
            assert health(service.http_address, path="/livez") == (200, {"status": "ok", "worker": "ok"})
            nats_server.start()
            wait_until(lambda: health(service.http_address) == HEALTHY)
            nats_server.kill()
    assert "secret" not in caplog.text + str(body) + service.nats


def test_the_watchdog_replaces_a_silent_connection_and_announces_again(aggregator, proxy, nats_server):
    fleet, tuning = bytes.fromhex(aggregator.fleet), ServiceTuning(NatsTuning(silence_s=0.5), probe_every_s=0.1)
    with (
        BareClient(nats_server.port, broadcast_subject(fleet)) as client,
        Service(aggregator, nats=proxy.url, tuning=tuning),
    ):
        assert open_message(client.next(), fleet, fleet).kind == MessageKind.ANNOUNCE
        proxy.forget()
        assert open_message(client.next(), fleet, fleet).kind == MessageKind.ANNOUNCE
        assert proxy.connections >= 2


def test_two_services_share_the_requests(aggregator, service, client, members):
    work = HeldWork(aggregator)
    work.opened.set()
    with Service(aggregator, http="0", token=TOKEN) as second:
        assert second.wait_connected(20)
        for _ in range(40):
            client.publish(aggregator.internal.subject, request := members[0].compare())
            assert client.next() == work.id_of(request)
        shares = counted(service, "answered"), counted(second, "answered")
    assert len(work.requests) == sum(shares) == 40 and all(shares)


@tuned(max_queued_requests=1)
def test_a_full_queue_refuses_at_once(aggregator, service, client, members, nats_server):
    work, (a, b, c) = HeldWork(aggregator), members
    client.publish(aggregator.internal.subject, first := a.compare())
    wait_until(lambda: work.requests)
    with BareClient(nats_server.port, c.inbox) as inbox:
        for request in (second := b.compare(), c.compare()):
            client.publish(aggregator.internal.subject, request)
        refusal = error_of(Refusal.read(c.open(inbox.next()).body()))
    assert is_transient(refusal) and "busy" in str(refusal)
    assert counted(service, "busy") == 1
    assert metrics(service.http_address, TOKEN)["flowstate_queued_bytes"] == len(second)
    work.opened.set()
    assert [client.next(), client.next()] == [work.id_of(first), work.id_of(second)]
    client.publish(aggregator.internal.subject, again := c.compare())
    assert client.next() == work.id_of(again)


def test_a_noisy_device_is_refused_and_strangers_cannot_spend_a_quiet_ones_allowance(
    aggregator, client, members, nats_server, caplog
):
    (noisy, quiet, _), stranger = members, Member(aggregator)
    stranger.certificate = quiet.certificate
    with (
        Service(aggregator, http="0", token=TOKEN, requests_per_s=1) as service,
        BareClient(nats_server.port, noisy.inbox) as noisy_inbox,
        BareClient(nats_server.port, quiet.inbox) as quiet_inbox,
    ):
        assert service.wait_connected(20)
        client.publish(aggregator.internal.subject, overheard := quiet.compare())
        assert quiet.open(quiet_inbox.next()).kind == MessageKind.REPLY
        for _ in range(100):
            for request in (noisy.compare(), stranger.compare(), overheard):
                client.publish(aggregator.internal.subject, request)
        client.publish(aggregator.internal.subject, quiet.compare())
        assert quiet.open(quiet_inbox.next()).kind == MessageKind.REPLY
        while (answer := noisy.open(noisy_inbox.next())).kind != MessageKind.REFUSAL:
            pass
        assert is_transient(refusal := error_of(Refusal.read(answer.body()))) and "rate limit" in str(refusal)
        assert counted(service, "rejected") == 100 and counted(service, "limited") > 80
    assert "'member-0' is over its rate limit" in caplog.text and "member-1" not in caplog.text


def test_a_device_that_is_held_to_its_rate_still_gets_everything_through(tmp_path, aggregator, client):
    scan = random.Random(1).randbytes(400_000)
    with (
        Service(aggregator, http="0", token=TOKEN, bytes_per_s=300_000) as service,
        Replica(tmp_path / "a") as device,
    ):
        device.join(aggregator.invite(), name="a")
        device.flow("map").update({"scan": scan})
        twin = Member(aggregator, Signer(read_keys(tmp_path / "a" / "device.key", None).seed)).enrol("a")

        def is_refused():
            """Another program with the device's key spends the bytes that they share, in a few large requests."""
            for _ in range(4):
                client.publish(aggregator.internal.subject, twin.request(MessageKind.COMPARE, scan[:200_000]))
            return counted(service, "limited")

        wait_until(is_refused)
        device.sync()
    assert aggregator.flow("map").get()["scan"] == scan


def test_stop_answers_the_request_in_hand_and_leaves_the_rest(aggregator, service, client, members):
    work = HeldWork(aggregator)
    client.publish(aggregator.internal.subject, in_hand := members[0].compare())
    client.publish(aggregator.internal.subject, members[1].compare())
    wait_until(lambda: work.requests)
    stopping = threading.Thread(target=service.stop)
    stopping.start()
    wait_until(lambda: health(service.http_address, path="/readyz")[1]["broker"] == "the service is stopping")
    work.opened.set()
    stopping.join()
    assert [client.next()] == work.requests == [work.id_of(in_hand)]
    assert not service.connected


def test_metrics_need_a_token_and_count_what_happened(aggregator, service, device):
    for token in (None, "wrong", "\xe9"):
        assert fetch(service.http_address, "/metrics", token)[0] == 401
    check_it_serves(device, aggregator)
    found = metrics(service.http_address, "only-for-the-metrics")
    assert found['flowstate_request_seconds_count{kind="enrol"}'] >= 1
    assert found["flowstate_broker_connected"] == found["flowstate_committed_nodes_total"] == 1
    assert found["flowstate_sent_bytes_total"] > 0 and found["flowstate_received_bytes_total"] > 0
    with Service(aggregator, http="0") as without_a_token:
        assert [fetch(without_a_token.http_address, "/metrics", token)[0] for token in (None, " ", "None")] == [401] * 3


@tuned(flush_s=0.1, nats=NatsTuning(silence_s=3600))
def test_stop_does_not_wait_for_a_frozen_broker(service, nats_server):
    nats_server.pause()
    service.stop()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("flowstate-service")]


def test_health_answers_during_a_write(aggregator, service, client):
    work = HeldWork(aggregator)
    with closing(sqlite3.connect(aggregator.database_path, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        client.publish(aggregator.internal.subject, Member(aggregator).compare())
        wait_until(lambda: work.requests)
        assert health(service.http_address) == HEALTHY
    work.opened.set()


@tuned(stuck_s=0)
def test_health_reports_a_request_that_never_ends(aggregator, service, client):
    work = HeldWork(aggregator)
    client.publish(aggregator.internal.subject, Member(aggregator).compare())
    wait_until(lambda: work.requests)
    assert "has been waiting" in health(service.http_address, path="/readyz")[1]["database"]
    assert health(service.http_address, path="/livez")[0] == 503
    work.opened.set()
    wait_until(lambda: health(service.http_address) == HEALTHY)


def test_health_reports_a_database_that_was_removed_or_replaced(tmp_path, aggregator, service):
    moved = shutil.move(aggregator.database_path, tmp_path / "moved")
    status, body = health(service.http_address)
    assert (status, body["broker"], body["database"]) == (503, "ok", "cannot be read: No such file or directory")
    shutil.copy(moved, aggregator.database_path)
    assert "replaced" in health(service.http_address)[1]["database"]


@tuned(min_free_bytes=1 << 62)
def test_health_reports_a_full_disk(service):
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
        assert device.status().unsent_chunks
        connections[0].execute("PRAGMA max_page_count = 1000000")
        device.sync()
        assert health(service.http_address) == HEALTHY


def test_http_answers_nothing_else_and_outlives_bad_and_idle_clients(service):
    address = service.http_address
    assert fetch(address, "/")[0] == 404
    assert fetch(address, "/healthz", method="POST")[0] == 405
    assert health(address, "HEAD", "/healthz?x=1") == (200, None)
    with socket.create_connection(address) as peer:
        peer.sendall(b"\xff\x00\r\n\r\n")
        assert peer.recv(100).startswith(b"HTTP/1.1 400")
    idle = [socket.create_connection(address) for _ in range(http_module.MAX_CLIENTS + 5)]
    idle[-1].sendall(b"GET /" + b"x" * 20_000)
    assert health(address) == HEALTHY
    assert idle[0].recv(1) == b""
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


def test_after_one_signal_either_ends_it_at_once(monkeypatch):
    @contextmanager
    def signalled(_):
        signal.raise_signal(signal.SIGTERM)
        yield
        assert signal.getsignal(signal.SIGINT) == signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    monkeypatch.setattr("flowstate.cloud.service.Service", signalled)
    serve(None)
