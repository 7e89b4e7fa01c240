import os
import signal
import subprocess
import sys

import inside
import pytest
from servers import accepts, free_port, wait_until
from wire import BareClient

from flowstate.cloud import Aggregator, Service
from flowstate.cloud.broker import process as broker_module
from flowstate.cloud.broker.process import LocalBroker, own_broker
from flowstate.edge import Replica
from flowstate.proto.errors import NetworkError, UsageError


@pytest.fixture
def port():
    return free_port()


def test_it_serves_from_start_to_stop(port):
    with LocalBroker(f"localhost:{port}") as broker, BareClient(port, "x") as client:
        client.publish("x", b"hello")
        assert client.next() == b"hello"
        pid = broker.pid
    assert broker.pid is None and not accepts(port)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_it_is_restarted_each_time_it_dies(port, caplog):
    with LocalBroker(f"127.0.0.1:{port}") as broker:
        for deaths, number in enumerate([signal.SIGKILL, signal.SIGTERM], 1):
            os.kill(broker.pid, number)
            wait_until(lambda deaths=deaths: broker.restarts == deaths)
            assert accepts(port)
    assert "nats-server ended with status -9" in caplog.text
    assert not accepts(port)


def test_a_server_that_ignores_the_request_to_stop_is_killed(port, monkeypatch):
    monkeypatch.setattr(broker_module, "STOP_S", 0.3)
    with LocalBroker(f"127.0.0.1:{port}") as broker:
        os.kill(broker.pid, signal.SIGSTOP)
    wait_until(lambda: not accepts(port))


def test_it_does_not_outlive_an_owner_that_is_killed(port, tmp_path):
    program = f"from flowstate.cloud.broker.process import *; LocalBroker('127.0.0.1:{port}').start(); print(); input()"
    command = [sys.executable, "-u", "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path) as owner:
        owner.stdout.readline()
        assert accepts(port)
        owner.kill()
    wait_until(lambda: not accepts(port), what="the orphan to end")


def test_a_port_that_is_taken_is_an_error_even_if_nats_answers_there(nats_server, monkeypatch):
    monkeypatch.setattr(broker_module, "PORT_WAIT_S", 0)
    with pytest.raises(NetworkError, match=f"the port is taken.*--nats {nats_server.url}"):
        LocalBroker(nats_server.url).start()
    assert accepts(nats_server.port)


def test_a_missing_binary_is_an_error_with_its_remedy(port, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"nats-server is not on PATH.*--nats"):
        LocalBroker(f"127.0.0.1:{port}").start()


def test_a_binary_that_fails_is_quoted(port, monkeypatch, tmp_path):
    monkeypatch.setattr(broker_module, "PORT_WAIT_S", 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "nats-server").write_text("#!/bin/sh\necho wrong architecture >&2\n")
    (tmp_path / "nats-server").chmod(0o755)
    with pytest.raises(NetworkError, match=r"did not start.*wrong architecture"):
        LocalBroker(f"127.0.0.1:{port}").start()


@pytest.mark.parametrize("url", ["0.0.0.0", "broker.invalid", "tls://localhost", "me:p@localhost", "localhost,[::1]"])
def test_only_one_plain_loopback_address_is_accepted(url):
    with pytest.raises(UsageError, match="loopback"):
        LocalBroker(url)


@pytest.mark.parametrize(
    ("fleets", "managed", "nats", "listen", "binds", "reached"),
    [
        ("nats://127.0.0.1:9", True, None, None, "127.0.0.1:9", "nats://127.0.0.1:9"),
        ("tls://127.0.0.2:9", True, None, None, "127.0.0.2:9", "tls://127.0.0.2:9"),
        ("tls://a.invalid:9", True, None, None, "0.0.0.0:9", "tls://127.0.0.1:9"),
        ("tls://a.invalid:9", True, None, "[::]:8", "[::]:8", "tls://[::1]:8"),
        ("nats://127.0.0.1:9", True, "tls://a.invalid:9", "0.0.0.0:8", "0.0.0.0:8", "tls://127.0.0.1:8"),
        ("nats://127.0.0.1:9", False, None, "127.0.0.2:8", "127.0.0.2:8", "tls://127.0.0.2:8"),
        ("nats://127.0.0.1:9", True, "nats://127.0.0.1:8", None, None, None),
        ("tls://a.invalid:9", False, None, None, None, None),
    ],
)
def test_a_fleets_own_broker_is_open_only_at_a_plain_loopback_address(
    tmp_path, fleets, managed, nats, listen, binds, reached
):
    with Aggregator.create(tmp_path, nats=fleets, managed=managed) as aggregator:
        broker = own_broker(aggregator, nats=nats, listen=listen)  # never started
    if binds is None:
        assert broker is None
    else:
        assert (broker.url, *inside.bind_and_security(broker)) == (reached, binds, reached.startswith("tls"))


@pytest.mark.parametrize(
    ("fleets", "listen", "cause"),
    [("nats://a.invalid", None, "a tls:// address"), ("nats://127.0.0.1", "0.0.0.0:4222", "add --nats tls://")],
)
def test_an_address_that_would_be_open_or_useless_to_other_machines_is_refused(tmp_path, fleets, listen, cause):
    with Aggregator.create(tmp_path, nats=fleets, managed=True) as aggregator, pytest.raises(UsageError, match=cause):
        own_broker(aggregator, listen=listen)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_a_second_service_leaves_the_first_ones_broker_alone_and_can_share_it(tmp_path, port, host, monkeypatch):
    monkeypatch.setattr(broker_module, "PORT_WAIT_S", 0)
    url, elsewhere = f"tls://127.0.0.1:{port}", f"{host}:{free_port()}"
    with Aggregator.create(tmp_path / "fleet", url, managed=True) as one, Aggregator(tmp_path / "fleet") as other:
        with Service(one), Replica(tmp_path / "robot") as robot:
            written = {path: path.read_bytes() for path in (one.folder / "broker").iterdir()}
            with pytest.raises(UsageError, match=f"runs this fleet's broker.*--nats {url}"):
                Service(other, listen=elsewhere).start().stop()
            assert {path: path.read_bytes() for path in written} == written
            with Service(other, nats=url) as second:
                assert second.wait_connected(20)
                robot.join(one.invite(), name="robot")
        with Service(other, listen=elsewhere) as successor:
            assert successor.wait_connected(20)
