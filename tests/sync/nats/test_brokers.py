"""Brokers as people run them: WebSockets, TLS first, client certificates and .creds files, on real servers."""

import base64
import binascii
import json
import random
import socket
import subprocess
import threading
import time
from contextlib import closing, suppress

import pytest
from servers import FLOWSTATE, NatsServer, Proxy, current_nats_server, free_broker_port, free_port
from wire import ScriptedMachine

from flowstate.cloud import Aggregator, Service
from flowstate.edge import Replica, UsageError
from flowstate.proto.identity import Signer
from flowstate.sync.nats.address import embed_ca
from flowstate.sync.nats.network import NatsNetwork
from flowstate.sync.nats.tuning import NatsTuning

OPERATOR, ACCOUNT, USER, STRANGER = (bytes([n]) * 32 for n in range(4))
NO_AGGREGATOR = "no aggregator"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with an authority, a server's and a client's certificate from it, and one that signs itself."""
    folder = tmp_path_factory.mktemp("pem")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1,DNS:broker.test"
    for name, how in [("ca", ""), ("server", signed), ("client", signed), ("other", "")]:
        command = f"{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {how}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def encoded(prefix, key):
    data = prefix + key
    return base64.b32encode(data + binascii.crc_hqx(data, 0).to_bytes(2, "little")).decode().rstrip("=")


def public(letter, seed):
    return encoded(bytes([(ord(letter) - ord("A")) << 3]), Signer(seed).key)


def jwt(issuer, subject, kind, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    unlimited = {"subs": -1, "data": -1, "payload": -1}
    nats = {"type": kind, "version": 2, **unlimited, "limits": {**unlimited, "conn": -1}}
    claims |= {"iss": public(*issuer), "sub": public(*subject), "iat": 1, "name": kind, "nats": nats}
    signed = b".".join(part(json.dumps(one).encode()) for one in [{"typ": "JWT", "alg": "ed25519-nkey"}, claims])
    return (signed + b"." + part(Signer(issuer[1]).sign(b"", signed))).decode()


def creds(account=ACCOUNT, **claims):
    seed = encoded(bytes([18 << 3 | 20 >> 2, (20 & 3) << 6]), USER)  # "SU"
    return (
        f"-----BEGIN NATS USER JWT-----\n{jwt(('A', account), ('U', USER), 'user', **claims)}\n"
        f"------END NATS USER JWT------\n\n**** IMPORTANT ****\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n"
    )


class Broker:
    """`url` reaches a server with these features. `url_at` gives the same for a proxy's port."""

    def __init__(self, features, pem):
        words, self._ca, websocket_port = features.split(), pem / "ca.pem", free_port()
        tls = f'cert_file: "{pem}/server.pem", key_file: "{pem}/server.key", timeout: 20'
        tls += f', verify: true, ca_file: "{self._ca}"' * ("mutual" in words)
        tls += ", handshake_first: true" * ("first" in words)
        websocket = f'websocket {{ listen: "127.0.0.1:{websocket_port}", %s }}'
        self._scheme, self._first = words[0], "first" in words
        settings = {
            "nats": "",
            "tls": f"tls {{ {tls} }}",
            "ws": websocket % "no_tls: true",
            "wss": websocket % f"tls {{ {tls} }}",
        }[self._scheme]
        if "password" in words:
            settings += "\nauthorization { user: me, password: secret }"
        if "token" in words:
            settings += "\nauthorization { token: secret }"
        if "creds" in words:
            settings += f"""
                operator: "{jwt(("O", OPERATOR), ("O", OPERATOR), "operator")}"
                resolver: MEMORY
                resolver_preload: {{ {public("A", ACCOUNT)}: "{jwt(("O", OPERATOR), ("A", ACCOUNT), "account")}" }}"""
        self.server = NatsServer(settings=settings, program=current_nats_server() if self._first else None)
        self.port = websocket_port if self._scheme.startswith("ws") else self.server.port
        self.url = self.url_at(self.port)

    def url_at(self, port, host="127.0.0.1"):
        url = f"{self._scheme}://{host}:{port}" + "/nats" * self._scheme.startswith("ws")
        secure = self._scheme in ("tls", "wss")
        return embed_ca(f"{url}{'?tls_first&' if self._first else '?'}ca={self._ca}") if secure else url


@pytest.fixture
def show(monkeypatch, tmp_path, pem):
    """Sets the environment as a user would, to show a certificate or the text of a .creds file."""

    def show(certificate=None, text=None):
        if certificate:
            monkeypatch.setenv("FLOWSTATE_NATS_CERT", str(pem / f"{certificate}.pem"))
            monkeypatch.setenv("FLOWSTATE_NATS_KEY", str(pem / f"{certificate}.key"))
        if text:
            (tmp_path / "user.creds").write_bytes(text if isinstance(text, bytes) else text.encode())
            monkeypatch.setenv("FLOWSTATE_NATS_CREDS", str(tmp_path / "user.creds"))

    return show


def attached(machine, url, **tuning):
    return closing(NatsNetwork(NatsTuning(**tuning)).attach(machine, url))


def outcome(url, **tuning):
    """The first thing that a device is told, which on a good connection is that no aggregator is there."""
    machine = ScriptedMachine()
    machine.outbox.append(b"x")
    with attached(machine, url, **tuning) as attachment:
        assert attachment.wait(lambda: machine.reasons, 20)
    return machine.reasons[0]


def check_a_write_travels(tmp_path, aggregator):
    value = random.Random(1).randbytes(400_000)
    with Replica(tmp_path / "a") as a, Replica(tmp_path / "b") as b:
        for replica, name in [(a, "a"), (b, "b")]:
            replica.join(aggregator.invite(), name=name)
        a.flow("f").update({"value": value})
        a.sync()
        flow = b.flow("f")
        b.sync()
        assert flow.get()["value"] == value


@pytest.mark.parametrize(
    "features", ["ws", "wss", "tls mutual", "tls first", "nats creds", "wss mutual creds", "tls first mutual creds"]
)
def test_devices_and_the_service_sync_through(features, tmp_path, pem, show):
    show("client" if "mutual" in features else None, creds() if "creds" in features else None)
    broker = Broker(features, pem)
    with broker.server, Aggregator.create(tmp_path / "fleet", nats=broker.url) as aggregator, Service(aggregator):
        check_a_write_travels(tmp_path, aggregator)


@pytest.mark.parametrize(
    ("features", "certificate", "text", "cause"),
    [
        *[(kind, None, None, "demands a client certificate") for kind in ("tls mutual", "wss mutual")],
        ("tls first mutual", None, None, "demands a client certificate"),
        ("tls mutual", "other", None, "does not accept the client certificate in"),
        ("nats password", None, None, "wants a login in the URL"),
        ("ws password", None, creds(), "wants a login in the URL"),
        ("nats creds", None, None, "needs FLOWSTATE_NATS_CREDS"),
        ("nats creds", None, creds(exp=1000), "user.creds have expired"),
        ("nats creds", None, creds(STRANGER), "of an account that it lacks"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refused_login_names_its_cause(pem, show, features, certificate, text, cause):
    show(certificate, text)
    broker = Broker(features, pem)
    with broker.server:
        assert cause in outcome(broker.url)


@pytest.mark.parametrize(
    ("features", "url", "cause"),
    [
        ("tls first", "tls://{}", "add ?tls_first"),
        ("ws", "nats://{}", "use wss:// or ws://"),
        ("nats", "tls://{}?tls_first", "leave out ?tls_first"),
        ("nats", "ws://{}", "does not speak WebSocket"),
        ("ws", "wss://{}", "does not start with TLS"),
        ("wss", "ws://{}", "takes only wss://"),
        ("wss", "wss://{}", "certificate verify failed"),
        ("nats password", "me:wrong@{}", "does not take the user and password"),
    ],
)
def test_a_url_that_does_not_fit_its_broker_names_the_cause(pem, features, url, cause):
    broker = Broker(features, pem)
    with broker.server:
        assert cause in outcome(
            url.format(f"127.0.0.1:{broker.port}"), silence_s=1 if "://" in cause or "add" in cause else 5
        )


def test_renewed_credentials_are_used_without_a_restart(pem, show):
    show(text=creds(exp=1000))
    broker, machine = Broker("nats creds", pem), ScriptedMachine()
    with broker.server, attached(machine, broker.url) as attachment:
        assert attachment.wait(lambda: machine.reasons, 20)
        show(text=creds(exp=int(time.time()) + 3600).replace("\n", " \r\n").encode("utf-16"))
        assert attachment.wait(lambda: machine.connections, 20)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"CREDS": "missing"}, "No such file"),
        ({"CREDS": "ca.pem"}, "must hold one user's JWT and seed"),
        ({"KEY": "client.key"}, "set without FLOWSTATE_NATS_CERT"),
        ({"CERT": "client.pem"}, "a private key"),
        ({"CERT": "client.pem", "KEY": "other.key"}, "is not that of the certificate"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_at_once(monkeypatch, tmp_path, pem, files, cause):
    for variable, name in files.items():
        monkeypatch.setenv(f"FLOWSTATE_NATS_{variable}", str(pem / name))
    with Aggregator.create(tmp_path / "fleet", nats=f"127.0.0.1:{free_port()}") as aggregator:
        with pytest.raises(UsageError, match=cause):
            Service(aggregator)
        with Replica(tmp_path / "a") as replica, pytest.raises(UsageError, match=cause):
            replica.join(aggregator.invite(), name="a")


@pytest.mark.parametrize("secret", [creds(), base64.b64encode(creds().encode()).decode(), creds().split()[-5]], ids=len)
def test_a_secret_given_in_place_of_its_file_is_not_shown(monkeypatch, secret):
    monkeypatch.setenv("FLOWSTATE_NATS_CREDS", secret)
    with pytest.raises(UsageError, match="cannot read its value, which must name a file"):
        outcome(f"127.0.0.1:{free_port()}")


def test_a_websocket_does_not_log_its_frames_which_hold_the_login(pem, caplog):
    broker = Broker("ws token", pem)
    with broker.server, caplog.at_level("DEBUG"):
        assert NO_AGGREGATOR in outcome(broker.url.replace("://", "://secret@"))
    assert "BINARY" not in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize("features", ["ws", "wss"])
def test_a_websocket_waits_for_a_slow_frame_and_replaces_a_dead_connection(pem, features):
    broker, machine = Broker(features, pem), ScriptedMachine(timeout_s=0.3)
    machine.request_subject = machine.inbox_subject  # so that each request is its own answer
    with (
        broker.server,
        Proxy(broker.port) as proxy,
        attached(machine, broker.url_at(proxy.port), silence_s=0.7, transfer_grace_s=1.5) as attachment,
    ):
        assert attachment.wait(lambda: machine.connections, 20)
        proxy.throttle(100_000)
        machine.outbox.append(b"re:" + bytes(100_000))
        assert attachment.wait(lambda: machine.received, 20)
        assert (len(machine.sent), machine.connections) == (1, 1)
        proxy.forget()
        machine.outbox.append(b"re:again")
        assert attachment.wait(lambda: b"re:again" in machine.received, 20)
        assert machine.connections == 2


@pytest.mark.parametrize(("status", "cause"), [("200 OK", NO_AGGREGATOR), ("407 Login", "HTTPS_PROXY answered 407")])
def test_wss_goes_through_the_networks_proxy(pem, monkeypatch, status, cause):
    broker, asked = Broker("wss", pem), []

    def copy(source, target):
        with source, closing(target):
            while data := source.recv(65536):
                target.sendall(data)

    def serve():
        while True:
            client = listener.accept()[0]
            asked.append(client.recv(4096).decode())
            client.sendall(f"HTTP/1.1 {status}\r\n\r\n".encode())
            server = socket.create_connection(("127.0.0.1", broker.port))
            for ends in (client, server), (server, client):
                in_background(copy, *ends)

    with broker.server, socket.create_server(("127.0.0.1", 0)) as listener:
        in_background(serve)
        monkeypatch.setenv("https_proxy", f"http://me:p%40ss@127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "elsewhere.test")
        assert cause in outcome(broker.url_at(443, "broker.test"))
    assert asked[0].startswith("CONNECT broker.test:443 ") and base64.b64encode(b"me:p@ss").decode() in asked[0]


def in_background(work, *arguments):
    def run():
        with suppress(OSError):
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()


def test_a_generated_broker_takes_a_websocket_port_with_the_fleets_own_logins(tmp_path):
    port, websocket_port, folder = free_broker_port(), free_port(), tmp_path / "nats"
    with Aggregator.create(tmp_path / "fleet", nats=f"tls://127.0.0.1:{port}") as aggregator:
        token = aggregator.invite(nats=f"wss://127.0.0.1:{websocket_port}")
        subprocess.run([*FLOWSTATE, "cloud", "broker-config", tmp_path / "fleet", folder], check=True)
        tls = 'tls { cert_file: "server.pem", key_file: "server.pem" }'
        (folder / "own.conf").write_text(
            f'include "nats.conf"\nwebsocket {{ listen: "127.0.0.1:{websocket_port}", {tls} }}'
        )
        with NatsServer(port, folder / "own.conf"), Service(aggregator), Replica(tmp_path / "a") as replica:
            replica.join(token, name="a")
            assert [device.name for device in aggregator.devices()] == ["a"]
            assert "does not list this key" in outcome(
                embed_ca(f"wss://127.0.0.1:{websocket_port}?ca={folder}/fleet-ca.pem")
            )
