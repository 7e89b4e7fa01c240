"""An operator's day, through the command line: serve, scrape, back up, move to PostgreSQL, scale out, lose parts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands import refused, run
from postgres import PostgresServer, quick_folder
from process_fleet import Served, fetch, health, metrics
from servers import wait_until

from flowstate.cloud import Aggregator
from flowstate.edge import Replica

TOKEN, METRICS_TOKEN = "a-token-for-this-test", "another-only-for-metrics"


def test_a_fleet_is_backed_up_moved_to_postgres_and_served_twice(tmp_path, nats_server, monkeypatch):
    cloud, copy = tmp_path / "cloud", tmp_path / "copy"
    settings = {"LOG_FORMAT": "json", "LOG_LEVEL": "DEBUG", "INSPECTOR_TOKEN": TOKEN, "METRICS_TOKEN": METRICS_TOKEN}
    for name, value in {**settings, "HTTP": "a flag comes first"}.items():
        monkeypatch.setenv(f"FLOWSTATE_{name}", value)
    with Aggregator.create(cloud, nats_server.url) as aggregator:
        token = aggregator.invite(uses=2)
    with Replica(tmp_path / "a") as a, Replica(tmp_path / "b") as b, PostgresServer() as postgres:
        mine, theirs = a.flow("trip"), b.flow("trip")
        with Served(cloud, tmp_path / "sqlite.log") as served:
            a.join(token, name="a"), b.join(token, name="b")
            first = mine.update({"n": -1})
            a.sync()
            for path in ("/api/flows", "/changes"):
                assert [fetch(served.address, path, one)[0] for one in (None, METRICS_TOKEN, TOKEN)] == [401, 401, 200]
            page = json.loads(fetch(served.address, "/changes?limit=5", TOKEN)[1])
            assert [item["node"] for item in page["items"]] == [first]
            assert fetch(served.address, "/changes?limit=-1", TOKEN)[0] == 400
            copied = json.loads(run("cloud", "backup", str(cloud), str(copy), "--json"))
            assert copied == {"flows": 1, "nodes": 1, "devices": 2}
        lines = [json.loads(line) for line in served.log.splitlines()]
        assert any((line.get("device"), line.get("flow"), line.get("nodes")) == ("a", "trip", 1) for line in lines)

        run("cloud", "migrate", str(copy), "--database", postgres.url)
        with Served(copy, tmp_path / "one.log") as one, Served(copy, tmp_path / "two.log") as two:
            a.start_sync(), b.start_sync()
            for number in range(6):
                mine.update({"n": number})
                wait_until(lambda number=number: theirs.peek().get("n") == number)
            postgres.crash()
            last = mine.update({"n": "later"})
            wait_until(lambda: health(one.address, path="/readyz")[0] == 503)
            assert health(one.address, path="/livez")[0] == 200
            postgres.start()
            wait_until(lambda: theirs.peek().get("n") == "later")
            wait_until(lambda: health(one.address)[0] == health(two.address)[0] == 200)
            assert sum(metrics(s.address, METRICS_TOKEN)["flowstate_committed_nodes_total"] for s in (one, two)) == 7
        fed = run("cloud", "changes", str(copy), "--after", page["next"], "--json").splitlines()
        assert len(fed) == 7 and json.loads(fed[-1])["node"] == last
    logs = served.log + one.log + two.log
    assert all(map(json.loads, logs.splitlines())) and '"exception"' not in logs
    assert not [secret for secret in (postgres.password, TOKEN, METRICS_TOKEN) if secret in logs]
    assert not [path for path in copy.iterdir() if path.stat().st_mode & 0o077]


@pytest.mark.parametrize(
    ("words", "variable", "cause"),
    [
        ("serve fleet", "FLOWSTATE_LOG_FORMAT=xml", "FLOWSTATE_LOG_FORMAT: 'xml' is not one of 'text', 'json'"),
        ("serve fleet", "FLOWSTATE_NATS=http://me:hunter2@x", "FLOWSTATE_NATS: the NATS URL is not valid"),
        ("serve fleet", "FLOWSTATE_BYTES_PER_S=5", "at least 1 request and 131072 bytes"),
        ("serve fleet --http 0", "FLOWSTATE_METRICS_TOKEN=hunter2", "FLOWSTATE_METRICS_TOKEN must be"),
        ("serve fleet --database postgresql://127.0.0.1:1/x", "", "flowstate cloud migrate"),
        ("serve fleet", "FLOWSTATE_DATABASE=postgresql://127.0.0.1:1/x", "flowstate cloud migrate"),
        ("init new", "FLOWSTATE_DATABASE=hunter2", "the database URL is not valid"),
        ("init new --nats nats://127.0.0.1:1 --listen 127.0.0.1:1", "", "give one of them"),
        ("migrate fleet", "", "give --database URL"),
        ("backup fleet fleet", "", "exists already"),
        ("changes fleet --after 7", "", "not a cursor"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, words, variable, cause):
    monkeypatch.chdir(tmp_path)
    Aggregator.create("fleet", "nats://127.0.0.1:1").close()
    if variable:
        monkeypatch.setenv(*variable.split("="))
    line = refused("cloud", *words.split())
    assert cause in line and "hunter2" not in line and not (tmp_path / "new").exists()


def test_the_load_benchmark_passes_at_a_small_size():
    script = Path(__file__).parents[2] / "benchmarks" / "load.py"
    options = "--devices 12 --backlog 40 --idle 0 --timeout 200 --json"
    environment = {**os.environ, "TMPDIR": quick_folder()}
    done = subprocess.run([sys.executable, script, *options.split()], env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    checks = json.loads(done.stdout)["checks"]
    del checks["every_fault_came_during_the_storm"]  # so small a storm can be over first
    assert len(checks) == 6 and all(checks.values()), checks
