import json
import os
import signal
import subprocess
import sys

import pytest
from commands import Background, refused, run, run_json
from manual import assert_documented
from servers import wait_until

from flowstate.cloud import Service
from flowstate.cloud.aggregator import Aggregator


def descendants(pid):
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    parents = dict(map(int, line.split()) for line in table.splitlines())
    found = {pid}
    while more := {child for child, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {pid}


def running(pids):
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(map(str, pids))], capture_output=True, text=True)
    return [state for state in states.stdout.split() if not state.startswith("Z")]


@pytest.fixture
def demo(tmp_path):
    (tmp_path / "temp").mkdir()
    with Background(tmp_path / "demo", "demo", env={**os.environ, "TMPDIR": str(tmp_path / "temp")}) as demo:
        yield demo


def test_the_demo_tells_its_story_and_leaves_nothing_behind(demo, tmp_path):
    started = set()
    while demo.process.poll() is None:
        started |= descendants(demo.process.pid)
        try:
            demo.process.wait(0.3)
        except subprocess.TimeoutExpired:
            continue
    assert (demo.process.returncode, demo.err) == (0, "")
    story = [
        "nats-server at",
        "link is cut",
        "rewinds",
        "link heals",
        "(undone)",
        "spent: 520",
        "1 true conflict",
        "lost 3",
    ]
    places = [demo.out.index(part) for part in story]
    assert places == sorted(places)
    assert max(map(len, demo.out.splitlines())) <= 80
    assert len(started) >= 3
    wait_until(lambda: not running(started), what="the demo's processes to end")
    assert not list((tmp_path / "temp").iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_demo_that_is_stopped_midway_leaves_no_process(demo, tmp_path, number):
    demo.expect("1. Online")
    demo.process.send_signal(signal.SIGSTOP)
    started = descendants(demo.process.pid)
    demo.process.send_signal(number)
    status = demo.stop(signal.SIGCONT)
    assert len(started) >= 2
    wait_until(lambda: not running(started), what="the demo's processes to end")
    assert demo.err == ""
    if number == signal.SIGTERM:
        assert status == 130 and not list((tmp_path / "temp").iterdir())


def test_a_device_that_waits_for_an_answer_ends_when_the_demo_does(tmp_path, nats_server):
    with Aggregator.create(tmp_path / "cloud", nats=nats_server.url) as aggregator:
        token = aggregator.invite()
    command = [sys.executable, "-P", "-m", "flowstate.cli.demo.device", tmp_path / "laptop"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as device:
        try:
            with Aggregator(tmp_path / "cloud") as aggregator, Service(aggregator):
                print(json.dumps(["join", token, "laptop"]), file=device.stdin, flush=True)
                assert json.loads(device.stdout.readline()) == {"result": None}
            assert device.communicate(json.dumps(["sync", 3600]) + "\n", timeout=60) == ("", "")
        finally:
            device.kill()


@pytest.mark.parametrize("network", ["nats", "in-process"])
def test_what_the_demo_reports_is_in_the_folders_that_it_keeps(tmp_path, monkeypatch, network):
    if network == "in-process":
        monkeypatch.setenv("PATH", "")
    outcome = run_json("demo", "--keep", tmp_path / "kept")
    assert_documented("demo", outcome)
    assert outcome["network"] == network
    assert sorted(outcome["values"]["booked"]) == ["flight", "museum", "train"]
    assert [conflict["path"] for conflict in outcome["conflicts"]] == [["hotel", "name"]]
    lost = {(write["author"], write["value"]) for write in outcome["lost_to_last_write_wins"]}
    assert lost == {("laptop", "train"), ("laptop", 60), ("laptop", "Miramar")}
    for name in ("laptop", "phone", "cloud"):
        assert run_json("log", tmp_path / "kept" / name, "trip") == outcome["nodes"]
        assert run_json("verify", tmp_path / "kept" / name)["nodes"] == len(outcome["nodes"])


def test_without_a_broker_the_demo_says_so_and_its_suggestions_work(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    out = run("demo", "--keep", "kept")
    assert "no nats-server on PATH" in out
    suggested = [line.split()[1:] for line in out.splitlines() if line.startswith("   flowstate ")]
    assert len(suggested) == 2
    for words in suggested:
        run(*words)
    assert run_json("conflicts", "kept/laptop") == []


def test_the_demo_never_writes_into_a_folder_in_use(tmp_path):
    (tmp_path / "mine").touch()
    assert "new or empty" in refused("demo", "--keep", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
