import io
import json
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import pytest
from commands import Background, attempt, invite, on_terminal, refused, run, run_json, strict_json, write
from servers import NatsServer, accepts, free_port, wait_until


def test_init_and_serve_are_a_whole_deployment_that_comes_back_on_its_port(tmp_path):
    fleet = run_json("cloud", "init", "fleet")
    port, http = int(fleet["nats"].removeprefix("tls://127.0.0.1:")), free_port()
    write("a", "trip", {"x": 1})
    with Background(tmp_path / "first", "cloud", "serve", "fleet", "--http", f"127.0.0.1:{http}") as serve:
        serve.expect("serving fleet")
        with urlopen(f"http://127.0.0.1:{http}/healthz") as answer:
            assert answer.status == 200
        assert run_json("join", "a", invite(), "--name", "robot-a")["fleet"] == fleet["fleet"]
        run("sync", "a")
        assert serve.stop() == 0 and serve.out == ""
    assert not accepts(port)
    with Background(tmp_path / "second", "cloud", "serve", "fleet") as serve:
        serve.expect("serving fleet")
        assert "as robot-b" in run("join", "b", invite(), "--name", "robot-b")
        assert "--follow" in attempt("sync", "b").err
        assert run_json("sync", "b", "--follow", "t*")["received"] == 1
        assert run_json("show", "b", "trip") == run_json("show", "fleet", "trip") == run_json("show", "a", "trip")
        assert [device["name"] for device in run_json("status", "fleet")["devices"]] == ["robot-a", "robot-b"]
        assert serve.stop(signal.SIGINT) == 0 and "Traceback" not in serve.err


def test_an_invitation_limits_flows_and_uses_and_a_pattern_is_remembered(served):
    token = invite("--allow", "a/*", "--allow", "b/*", "--uses", 2)
    run("join", "one", token, "--name", "one")
    run("join", "two", token, "--name", "two")
    assert "used" in refused("join", "three", token, "--name", "three")
    assert run_json("status", "fleet")["devices"][0]["allow"] == ["a/*", "b/*"]
    run("sync", "two", "--follow", "a/*")
    write("one", "a/1", {"x": 1})
    write("one", "b/1", {"x": 1})
    assert run("sync", "one") == "Up to date: sent 2 nodes, received 0.\n"
    run("sync", "two")
    assert [flow["flow"] for flow in run_json("flows", "two")] == ["a/1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_is_read_from_standard_input_however_it_was_saved(served, monkeypatch, encoding):
    token = run_json("cloud", "invite", "fleet")["token"]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{token[:70]}\r\n{token[70:]}\r\n".encode(encoding)))
    )
    assert run_json("join", "a", "-", "--name", "a")["name"] == "a"


def test_an_unreachable_broker_is_one_line_and_status_remembers_it(served, nats_server):
    run("join", "a", invite(), "--name", "a")
    write("a", "trip", {"x": 1})
    nats_server.kill()
    assert "cloud serve" in refused("sync", "a", "--timeout", 0.3, status=3)
    status = run_json("status", "a")
    assert status["unacknowledged"] == {"trip": 1} and status["last_error"]
    assert "last error" in run("status", "a")
    shown = on_terminal("sync", "a", "--timeout", 1.5)
    assert "\rsyncing " in shown and "\r\x1b[Kflowstate: " in shown


def test_live_sync_carries_other_processes_writes_through_an_outage(served, nats_server, tmp_path):
    run("join", "a", invite(), "--name", "a")
    with Background(tmp_path / "live", "sync", "a", "--live", "--json") as live:
        live.expect('"connected": true')
        nats_server.kill()
        node = write("a", "trip", {"x": 1})
        live.expect('"connected": false')
        nats_server.start()
        live.expect('"connected": true', times=2)
        wait_until(lambda: served.flows() == ["trip"] and served.flow("trip").get().id == node)
        assert live.stop() == 0
    assert strict_json(live.out.splitlines()[-1]) == {"connected": True, "error": None, "peers": []}


def test_a_slip_in_join_or_init_leaves_no_folder():
    run("cloud", "init", "fleet")
    assert "not an invitation" in refused("join", "a", "hello", "--name", "a")
    assert "cut short" in refused("join", "a", invite()[:-9], "--name", "a")
    assert "device's name" in refused("join", "a", invite(), "--name", "")
    refused("join", "a", invite(), "--name", "a", "--nats", "http://127.0.0.1")
    refused("cloud", "init", "a", "--nats", "http://127.0.0.1")
    assert "cloud init" in refused("cloud", "serve", "a")
    assert "cloud init" in refused("cloud", "invite", "a")
    assert not Path("a").exists()


def test_one_kind_of_folder_is_never_taken_for_the_other():
    fleet = run_json("cloud", "init", "fleet")["fleet"]
    write("a", "trip", {"x": 1})
    assert "already" in refused("cloud", "init", "fleet")
    assert "aggregator's folder" in refused("join", "fleet", invite(), "--name", "a")
    for command in ("init", "serve", "invite"):
        assert "device's folder" in refused("cloud", command, "a")
    assert "flowstate join" in refused("sync", "a")
    assert run_json("status", "fleet")["fleet"] == fleet


def test_serve_says_when_its_port_is_taken():
    port = int(run_json("cloud", "init", "fleet")["nats"].rpartition(":")[2])
    with NatsServer(port):
        line = refused("cloud", "serve", "fleet", status=3)
    assert "port is taken" in line and "is running" not in line


def test_a_brokers_password_is_never_printed():
    printed = run("cloud", "init", "fleet", "--nats", f"nats://user:hunter2@127.0.0.1:{free_port()}")
    printed += run("status", "fleet") + json.dumps(run_json("status", "fleet"))
    printed += refused("join", "a", invite(), "--name", "a", "--timeout", 0.2, status=3)
    assert printed.count("127.0.0.1") >= 3 and "hunter2" not in printed


@pytest.mark.parametrize("folder", ["ann", "cloud"])
def test_verify_counts_the_nodes_and_notices_an_altered_one(ids, folder):
    assert run_json("verify", folder) == {"nodes": 8, "flows": 2}
    with closing(sqlite3.connect(Path(folder, "flowstate.db"))) as database, database:
        database.execute("UPDATE nodes SET body = (SELECT min(body) FROM nodes)")
    assert "node" in refused("verify", folder, status=4)
