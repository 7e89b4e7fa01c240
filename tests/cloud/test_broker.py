import os
import signal
import subprocess
import sys

import pytest
from servers import accepts, free_port, wait_until
from wire import BareClient

from flowstate.cloud import broker as broker_module
from flowstate.cloud.broker import LocalBroker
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
    program = f"from flowstate.cloud.broker import *; LocalBroker('127.0.0.1:{port}').start(); print(); input()"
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
