"""The transport on a real nats-server, beyond what the conformance suite asks of every network."""

import contextlib
import json
import logging
import os
import socket
import ssl
import subprocess
import sys
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from servers import NatsServer, Proxy, free_port, wait_until
from wire import FLEET, BareClient, ScriptedMachine

from flowstate.cloud.broker.credentials import server_pem
from flowstate.proto.errors import UsageError
from flowstate.proto.identity import Signer
from flowstate.sync.nats.connection import Connection
from flowstate.sync.nats.network import NatsNetwork
from flowstate.sync.nats.tls import certify
from flowstate.sync.nats.tuning import NatsTuning

INBOX = "test.device.a"


@pytest.fixture
def attach():
    attachments = []

    def attach(machine, url, **tuning):
        attachments.append(NatsNetwork(NatsTuning(**tuning)).attach(machine, url))
        return attachments[-1]

    yield attach
    for attachment in attachments:
        attachment.close()


def transport_threads():
    return {thread for thread in threading.enumerate() if thread.name == "flowstate-nats"}


@pytest.fixture(params=["plain", "tls"])
def any_server(request, tmp_path):
    """With TLS it shows a certificate from the scripted machines' fleet, which they are never handed."""
    (tmp_path / "a.pem").write_bytes(server_pem(FLEET, ["127.0.0.1"]))
    tls = 'tls { cert_file: "a.pem", key_file: "a.pem" }'
    with configured(tmp_path, tls if request.param == "tls" else "max_payload: 1MB") as server:
        yield server


@pytest.fixture
def responder(nats_server):
    with BareClient(nats_server.port, "test.cloud", respond) as client:
        yield client


def respond(data):
    """Answers a request that starts with a number with that many bytes."""
    return [(INBOX, b"re:" + bytes(int(data[:8])))]


def request(answer_bytes=0, padding_bytes=0):
    return b"%8d" % answer_bytes + bytes(padding_bytes)


def configured(tmp_path, text):
    (tmp_path / "nats.conf").write_text(text)
    return NatsServer(config=tmp_path / "nats.conf")


def first_reason(attach, url):
    machine = ScriptedMachine()
    assert attach(machine, url).wait(lambda: machine.reasons, 20)
    return machine.reasons[0]


def test_a_bad_url_is_the_callers_mistake():
    with pytest.raises(UsageError):
        NatsNetwork().attach(ScriptedMachine(), "http://localhost")


def test_a_closed_port_is_named_with_its_cause(attach):
    url = f"nats://127.0.0.1:{free_port()}"
    assert first_reason(attach, url) == f"cannot reach the broker at {url}: connection refused"


def test_something_that_is_not_nats_is_reported(attach):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        machine = ScriptedMachine()
        attachment = attach(machine, f"127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as peer:
            peer.sendall(b"220 mail INFO\r\n")
            assert attachment.wait(lambda: machine.reasons, 20)
    assert machine.reasons[0].startswith("cannot reach the broker")


@pytest.mark.parametrize(
    ("rule", "credentials"), [('user: me, password: "se,cr@et"', "me:se%2Ccr@et"), ("token: secret", "secret")]
)
def test_credentials_log_in_and_never_reach_a_log_or_an_error(attach, tmp_path, caplog, rule, credentials):
    caplog.set_level(logging.DEBUG)
    with configured(tmp_path, f"authorization {{ {rule} }}") as server:
        machine = ScriptedMachine()
        machine.outbox.append(b"x")
        attachment = attach(machine, f"nats://{credentials}@127.0.0.1:{server.port}")
        assert attachment.wait(lambda: machine.connections and machine.reasons, 20)
        refusal = first_reason(attach, f"nats://{credentials}-wrong@127.0.0.1:{server.port}")
    assert "authorization violation" in refusal.lower()
    assert attachment.wait(lambda: "refused" in machine.reasons[-1], 20)
    everything = caplog.text + refusal + "".join(machine.reasons)
    assert server.url in caplog.text
    assert not any(part in everything for part in ("secret", "cr@et", "se%2C"))


def test_a_subject_that_the_broker_denies_is_reported(attach, tmp_path):
    users = 'authorization { users = [{user: me, password: p, permissions: {subscribe: {deny: "test.all"}}}] }'
    with configured(tmp_path, users) as server:
        assert "permissions violation" in first_reason(attach, f"me:p@127.0.0.1:{server.port}")


def test_a_broker_that_cannot_carry_a_full_message_is_reported(attach, tmp_path):
    with configured(tmp_path, "max_payload: 65536") as server:
        assert "max_payload is 65536" in first_reason(attach, server.url)


def test_tls_works_with_a_trusted_certificate_and_is_never_downgraded(attach, tmp_path, monkeypatch, nats_server):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with configured(tmp_path, f'tls {{ cert_file: "{certificate}", key_file: "{key}" }}') as server:
        url = f"tls://localhost:{server.port}"
        assert "certificate verify failed" in first_reason(attach, url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        machine = ScriptedMachine()
        machine.outbox.append(bytes(100_000))
        assert attach(machine, url).wait(lambda: machine.reasons, 20)
        assert "no aggregator" in machine.reasons[0]
    assert "secure connection" in first_reason(attach, f"tls://localhost:{nats_server.port}")


def test_a_stray_reply_subject_or_header_does_not_cost_the_connection(attach, nats_server):
    machine = ScriptedMachine()
    attachment = attach(machine, nats_server.url)
    assert attachment.wait(lambda: machine.connections, 20)
    with BareClient(nats_server.port) as client:
        client.publish(INBOX, b"one", reply=b"\xff\xfe")
        client.send(b"HPUB %s 2 5\r\n\xff\xfetwo\r\n" % INBOX.encode())
        client.publish(INBOX, b"three")
        assert attachment.wait(lambda: len(machine.received) == 3, 20)
    assert (machine.received, machine.connections) == ([b"one", b"two", b"three"], 1)


@pytest.mark.parametrize("message", [request(padding_bytes=200_000), request(answer_bytes=200_000)], ids=["up", "down"])
def test_a_slow_transfer_is_neither_dropped_nor_sent_twice(attach, any_server, message):
    machine = ScriptedMachine(timeout_s=0.5)
    with Proxy(any_server.port) as proxy, BareClient(any_server.port, "test.cloud", respond):
        attachment = attach(machine, proxy.url, silence_s=0.7)
        assert attachment.wait(lambda: machine.connections, 20)
        proxy.throttle(150_000)
        machine.outbox.append(message)
        assert attachment.wait(lambda: machine.received, 30)
        assert (len(machine.sent), proxy.connections, machine.reasons) == (1, 1, [])


@pytest.mark.parametrize("any_server", ["tls"], indirect=True)
def test_one_tls_record_that_takes_longer_than_every_time_out_is_waited_for(attach, any_server):
    machine = ScriptedMachine(timeout_s=0.3)
    with Proxy(any_server.port) as proxy, BareClient(any_server.port, "test.cloud", respond):
        attachment = attach(machine, proxy.url, silence_s=0.7)
        machine.outbox.append(request(answer_bytes=200_000))  # the server's first records are small
        assert attachment.wait(lambda: machine.received, 20)
        proxy.throttle(12_000)
        machine.outbox.append(request(answer_bytes=15_000))
        assert attachment.wait(lambda: len(machine.received) == 2, 30)
        assert (len(machine.sent), proxy.connections, machine.reasons) == (2, 1, [])


def test_other_messages_do_not_pass_for_a_slow_answer_and_delay_a_time_out(attach, any_server):
    machine = ScriptedMachine(timeout_s=0.1)
    machine.outbox.append(b"x")
    with BareClient(any_server.port, "test.cloud", lambda data: [(INBOX, b"a notice")] * 20):
        assert attach(machine, any_server.url, transfer_grace_s=3600).wait(lambda: machine.unanswered >= 2, 10)


def test_peers_are_served_while_a_time_out_is_held_back(attach, nats_server, monkeypatch):
    monkeypatch.setattr(Connection, "transferring", lambda *_: True)
    machine = ScriptedMachine(timeout_s=0.01)
    machine.outbox.append(b"x")
    with BareClient(nats_server.port, "test.cloud") as client:
        attach(machine, nats_server.url)
        assert client.next() == b"x"
        machine.peer_outbox.append(("test.cloud", b"for a peer"))
        assert client.next() == b"for a peer"


def test_what_waits_for_a_stalled_broker_is_bounded(attach, any_server):
    machine = ScriptedMachine()
    attachment = attach(machine, any_server.url, max_backlog_bytes=1 << 20)
    assert attachment.wait(lambda: machine.connections, 20)
    any_server.pause()
    machine.peer_outbox.extend([(INBOX, bytes(250_000))] * 200)
    polls = machine.polls
    assert attachment.wait(lambda: not machine.peer_outbox and machine.polls > polls + 1, 20)
    any_server.resume()
    wait_until(lambda: machine.peer_outbox.append((INBOX, b"end")) or b"end" in machine.received)
    assert 4 <= sum(data != b"end" for data in machine.received) < 100  # the kernel's buffers hold some too


@pytest.mark.parametrize("nonce", ["flowstate certificate\0" + "a" * 20, "0" * 65, "", "abcdefghijklmn\n", 7])
def test_a_broker_cannot_have_anything_but_a_nonce_signed(attach, nonce):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        machine = ScriptedMachine()
        attachment = attach(machine, f"127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as peer:
            peer.sendall(b"INFO %s\r\n" % json.dumps({"auth_required": True, "nonce": nonce}).encode())
            assert attachment.wait(lambda: machine.reasons, 20)
            with contextlib.suppress(ConnectionResetError):
                assert peer.recv(4096) == b""
    assert "not a nonce" in machine.reasons[0]


def test_a_certificate_of_another_fleet_or_for_another_host_is_refused(attach, tmp_path):
    for signer, host in [(Signer(bytes(32)), "127.0.0.1"), (FLEET, "127.0.0.2")]:
        (tmp_path / "a.pem").write_bytes(server_pem(signer, [host]))
        with configured(tmp_path, 'tls { cert_file: "a.pem", key_file: "a.pem" }') as server:
            assert "certificate verify failed" in first_reason(attach, server.url)


def test_a_certificate_that_only_names_the_fleet_as_its_issuer_is_refused(attach, tmp_path):
    key = Signer(bytes(32))
    forged = certify(key.key, FLEET.key, key, [x509.DNSName("localhost")])
    private = Ed25519PrivateKey.from_private_bytes(bytes(32))
    pem = private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    (tmp_path / "a.pem").write_text(ssl.DER_cert_to_PEM_cert(forged) + pem)
    with configured(tmp_path, 'tls { cert_file: "a.pem", key_file: "a.pem" }') as server:
        assert "signature failure" in first_reason(attach, f"tls://localhost:{server.port}")


def test_a_connection_that_is_asked_for_proof_survives_while_bytes_move(attach, proxy, responder):
    machine = ScriptedMachine(timeout_s=0.3)
    attachment = attach(machine, proxy.url, transfer_grace_s=0, silence_s=0.7)
    assert attachment.wait(lambda: machine.connections, 20)
    proxy.throttle(100_000)
    machine.outbox.append(request(answer_bytes=200_000))
    assert attachment.wait(lambda: machine.received, 30)
    assert len(machine.sent) > 1
    assert (proxy.connections, machine.reasons) == (1, [])


def test_a_connection_that_a_nat_forgot_is_replaced(attach, proxy, responder):
    machine = ScriptedMachine(timeout_s=0.2)
    attachment = attach(machine, proxy.url, silence_s=0.7)
    assert attachment.wait(lambda: machine.connections, 20)
    proxy.forget()
    machine.outbox.append(request())
    assert attachment.wait(lambda: machine.received, 20)
    assert machine.reasons[0] == f"lost the broker at {proxy.url}: no answer in 0.7 s"


def test_patience_grows_with_each_silent_attempt(attach, proxy):
    proxy.stall()
    machine = ScriptedMachine()
    assert attach(machine, proxy.url, silence_s=0.1).wait(lambda: len(machine.reasons) >= 3, 20)
    assert [reason.split()[-2] for reason in machine.reasons[:3]] == ["0.1", "0.2", "0.4"]


@pytest.mark.parametrize("state", ["absent", "connecting", "connected", "buffers full"])
def test_close_leaves_no_thread_or_socket_whatever_the_network_does(nats_server, state, caplog):
    if state == "connecting":
        nats_server.pause()
    machine = ScriptedMachine(timeout_s=0.001)
    before, threads = set(os.listdir("/dev/fd")), transport_threads()
    attachment = NatsNetwork(NatsTuning(transfer_grace_s=0)).attach(
        machine, f"127.0.0.1:{free_port()}" if state == "absent" else nats_server.url
    )
    attachment.wait(lambda: machine.connections or machine.reasons, 0.2 if state == "connecting" else 20)
    if state == "buffers full":
        nats_server.pause()
        machine.outbox.append(bytes(250_000))
        assert attachment.wait(lambda: len(machine.sent) > 120, 20)
    assert transport_threads() - threads
    attachment.close()
    assert transport_threads() <= threads
    assert len(os.listdir("/dev/fd")) <= len(before)
    assert not caplog.records


def test_a_name_lookup_that_hangs_holds_up_neither_close_nor_exit():
    program = """
import socket, threading
from flowstate.sync.nats.network import NatsNetwork
from wire import ScriptedMachine
asked = threading.Event()
socket.getaddrinfo = lambda *_, **__: (asked.set(), threading.Event().wait())
attachment = NatsNetwork().attach(ScriptedMachine(), "localhost:1")
asked.wait()
attachment.close()
assert "flowstate-nats" not in [thread.name for thread in threading.enumerate()]
"""
    support = os.path.dirname(sys.modules["wire"].__file__)
    done = subprocess.run([sys.executable, "-c", program], cwd=support, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_close_releases_a_waiting_thread_and_may_be_called_by_the_machine(attach, nats_server):
    machine, others = ScriptedMachine(), transport_threads()
    attachment = attach(machine, nats_server.url)
    (thread,) = transport_threads() - others
    assert attachment.wait(lambda: machine.connections, 20)
    machine.receive = lambda data, now: attachment.close()
    with BareClient(nats_server.port) as client:
        threading.Timer(0.1, client.publish, [INBOX, b"stop"]).start()
        assert attachment.wait(lambda: False, float("inf")) is False
    wait_until(lambda: not thread.is_alive())


def test_wake_sends_without_waiting_for_the_timer(attach, nats_server, responder):
    machine = ScriptedMachine()
    attachment = attach(machine, nats_server.url, poll_s=3600)
    assert attachment.wait(lambda: machine.connections, 20)
    for _ in range(200):
        machine.outbox.append(request())
        attachment.wake()
        assert attachment.wait(lambda: not machine.outbox, 20)


def test_an_idle_machine_is_still_polled_and_costs_no_traffic(attach, proxy):
    machine = ScriptedMachine()
    attachment = attach(machine, proxy.url)
    assert attachment.wait(lambda: machine.connections, 20)
    assert attachment.wait(lambda: machine.polls > 5, 20)  # its subscriptions leave after it is told of the connection
    polls, traffic = machine.polls, proxy.bytes_up
    assert attachment.wait(lambda: machine.polls > polls + 5, 20)
    assert proxy.bytes_up - traffic <= len(b"PING\r\nPONG\r\n")


def test_a_machine_that_raises_is_logged_and_driven_on(attach, nats_server, caplog):
    machine = ScriptedMachine()
    machine.receive = lambda data, now: machine.received.append(1 / len(data))
    attachment = attach(machine, nats_server.url)
    assert attachment.wait(lambda: machine.connections, 20)
    with BareClient(nats_server.port) as client:
        client.publish(INBOX, b"")
        client.publish(INBOX, b"x")
        assert attachment.wait(lambda: machine.received, 20)
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(KeyError):
        attachment.wait(lambda: {}["the caller's own mistake"], 20)
