"""`cloud init` and `cloud serve` with nothing else, through the command line alone."""

import os
import re
import signal

import pytest
from process_fleet import Served, flowstate, health
from servers import accepts, wait_until

from flowstate.edge import Replica


def broker_of(served):
    port, pid = re.findall(r"started nats-server at \S+:(\d+), with TLS and logins \(pid (\d+)\)", served.log)[-1]
    return int(port), int(pid)


def test_a_write_reaches_another_device_although_the_supervised_broker_is_killed(tmp_path):
    cloud, a, b = (tmp_path / name for name in ("cloud", "a", "b"))
    flowstate("cloud", "init", cloud)
    token = flowstate("cloud", "invite", cloud, "--uses", 2).strip()
    with Served(cloud, tmp_path / "log") as served:
        with Replica(a) as replica:
            replica.flow("trip").update({"hotel": "Miramar"})
        flowstate("join", a, token, "--name", "a")
        os.kill(broker_of(served)[1], signal.SIGKILL)
        flowstate("sync", a)
        flowstate("join", b, token, "--name", "b")
        flowstate("sync", b, "--follow", "*")
        assert "Miramar" in flowstate("show", b, "trip")
        assert "restarted nats-server" in served.log
        assert health(served.address) == (200, {"status": "ok", "broker": "ok", "database": "ok"})


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_however_serve_ends_its_broker_ends_too(tmp_path, number, status):
    flowstate("cloud", "init", tmp_path / "cloud")
    with Served(tmp_path / "cloud", tmp_path / "log") as served:
        port, _ = broker_of(served)
        assert accepts(port)
        served.process.send_signal(number)
        assert served.process.wait(30) == status
        wait_until(lambda: not accepts(port), what="nats-server to end")
        assert ("stopped: 0 requests answered" in served.log) == (status == 0)
        assert "Traceback" not in served.log
