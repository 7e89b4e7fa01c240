"""Every shell block in the README and the docs runs, or says in its first line that it does not.

A page's blocks run in order in one folder, with its example hosts and ports replaced by free ones on loopback.
To be quick, `flowstate` runs in this process unless it stays running.
"""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.request
from collections import defaultdict
from pathlib import Path

import psycopg
import pytest
from commands import run, run_json, write
from postgres import PostgresServer
from servers import accepts, free_broker_port, free_port, wait_until

from flowstate.cloud import Aggregator, Service, postgres_schema

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
NOT_RUN = "# Not run by the tests: ", "make "
READY = {
    "flowstate cloud serve": "serving fleet",
    "--watch": "Logins:",
    "nats-server -c": "Server is ready",
    "flowstate ui": "http://",
    "flowstate mcp": "http://",
}
"""The commands that stay running, and what each prints once it is up."""


def blocks(page, *languages):
    return [block[3] for block in FENCE.finditer(PAGES[page]) if block[2] in languages]


def to_run(page):
    return [block for block in blocks(page, "sh") if not block.lstrip().startswith(NOT_RUN)]


class Terminal(contextlib.ExitStack):
    def __init__(self, monkeypatch):
        super().__init__()
        self.set, self.database = monkeypatch.setenv, None
        self._brokers, self._ports = defaultdict(free_broker_port), defaultdict(free_port)
        self._numbers = itertools.count()
        self._running = self.enter_context(contextlib.ExitStack())

    def run_block(self, block):
        lines = self._on_loopback(block).replace("\\\n", "").strip().splitlines()
        if any("cloud init fleet" in line for line in lines):
            self._running.close()
            for folder in ("fleet", "probe"):
                shutil.rmtree(folder, ignore_errors=True)
        for line in lines:
            line = re.sub(r"\s+# .*", "", line).strip()
            ready = next((sign for start, sign in READY.items() if start in line and "--token" not in line), None)
            if ready:
                assert line.endswith("&") or line in lines[-1], f"a reader would never get past {line}"
                self._start(line.removesuffix("&"), ready)
            else:
                for command in line.split(" && "):
                    self._output(command)
        if any("cloud serve fleet" in line for line in lines):
            run("join", "probe", run("cloud", "invite", "fleet").strip(), "--name", "probe")

    def _on_loopback(self, block):
        block = re.sub(r"postgresql://\S+", lambda _: self.database, block)
        block = re.sub(r"\b(8080|7357|8765)\b", lambda port: str(self._ports[port[0]]), block)
        block = re.sub(r"(\w+)\.example\.com(:4222)?", lambda host: f"127.0.0.1:{self._brokers[host[1]]}", block)
        assert set(re.findall(r"://(?:\S+@)?([^:/\s]+)", block)) <= {"127.0.0.1"}
        return block.replace("/media/usb/", "").replace("--seeds 200", "--seeds 1")

    def _output(self, command):
        command = re.sub(r"\$\((.*?)\)", lambda inner: self._output(inner[1]).strip(), command)
        program, *words = shlex.split(re.sub(r"\$(\w+)", lambda name: os.environ[name[1]], command))
        if program == "flowstate":
            return run(*words)
        if program == "export" or "=" in program:
            return self.set(*(words[0] if words else program).split("=", 1))
        if program == "curl":  # which need not be installed
            _, header, url = words
            request = urllib.request.Request(url, headers=dict([header.split(": ")]))
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as answer:
                return answer.read().decode()
        return subprocess.run([program, *words], check=True, capture_output=True, text=True).stdout

    def _start(self, line, ready):
        if line.startswith("flowstate ui"):
            line += f" --http 127.0.0.1:{self._ports['7357']}"
        log = Path(f"{next(self._numbers)}.log")
        with log.open("w") as file:
            process = subprocess.Popen(["sh", "-c", line], stdout=file, stderr=file, start_new_session=True)
        self._running.callback(process.wait)
        self._running.callback(end, process)
        wait_until(lambda: process.poll() is not None or ready in log.read_text(), 60, line)
        assert process.poll() is None, log.read_text()
        for port in re.findall(r"--http (?:127.0.0.1:)?(\d+)", line):
            wait_until(lambda port=port: accepts(int(port)), 60, line)


def end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with Terminal(monkeypatch) as terminal:
        yield terminal


def with_a_fleet(request, terminal, device, flow):
    """What a page takes for granted: a fleet that is being served, and a member that has written."""
    terminal.set(
        "KEY", run_json("cloud", "init", "fleet", "--nats", request.getfixturevalue("nats_server").url)["fleet"]
    )
    terminal.enter_context(Service(terminal.enter_context(Aggregator("fleet"))))
    write(device, flow, {"hotel": "H-17"})
    run("join", device, run("cloud", "invite", "fleet").strip(), "--name", device)
    run("sync", device)


@pytest.mark.parametrize("page", [page for page in PAGES if to_run(page) and page != "operations.md"])
def test_the_shell_blocks_of_a_page_run(page, terminal, request):
    if page == "README.md":
        write("robot-1", "trip/42", {"hotel": "H-17"})
    elif page == "simulator.md":
        Path("my-fleet.toml").write_text(blocks(page, "toml")[0].replace('"20m"', '"11m"').replace('"30s"', '"5m"'))
    elif page in ("audit.md", "security.md"):
        with_a_fleet(request, terminal, "robot-1", "trip" if page == "audit.md" else "trip/42")
    for block in to_run(page):
        terminal.run_block(block)


def test_the_blocks_of_the_operations_page_run(terminal, monkeypatch):
    monkeypatch.setattr(postgres_schema, "PARTITIONS", 2)  # fewer are made sooner
    postgres = terminal.enter_context(PostgresServer())
    terminal.database = postgres.url
    *deploying, moving = to_run("operations.md")
    for block in deploying:
        terminal.run_block(block)

    monkeypatch.delenv("FLOWSTATE_DATABASE")
    terminal.run_block("flowstate cloud init fleet")
    terminal.run_block(moving)

    [sql] = blocks("operations.md", "sql")
    sql = re.sub("--.*", "", sql).replace("0123456789abcdef", run_json("status", "fleet")["fleet"][:16])
    postgres.administer("ALTER ROLE flowstate SUPERUSER")
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        for statement in sql.strip().removesuffix(";").split(";"):
            connection.execute(statement)


@pytest.mark.parametrize("page", PAGES)
def test_no_command_hides_in_a_block_of_another_kind(page):
    others = blocks(page, "", "text", "bash", "shell", "console")
    assert [block for block in others if re.match(r"\s*(\$ )?(flowstate|python|pip) ", block)] == []
