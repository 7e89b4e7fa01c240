import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from flowstate.cli import main
from flowstate.edge import Replica, StorageError
from flowstate.integrations.mcp import create_server
from flowstate.integrations.tools import Toolbox

TOKEN = "a-token-for-these-tests"
COMMAND = [sys.executable, "-m", "flowstate.cli", "mcp"]
SPEND = {"changes": [{"op": "increment", "path": ["spent"], "value": 5}]}


async def ok(client, name, **arguments):
    result = await client.call_tool(f"flowstate_{name}", arguments)
    assert not result.is_error, result.content
    return result.structured_content


async def refusal(client, name, **arguments):
    result = await client.call_tool(f"flowstate_{name}", arguments)
    assert result.is_error
    return result.content[0].text


def over_stdio(*arguments):
    return Client(stdio_client(StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *map(str, arguments)])))


@asynccontextmanager
async def over_http(url, mode="auto", **headers):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}", **headers}, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


@contextmanager
def http_server(folder):
    environment = os.environ | {"FLOWSTATE_MCP_TOKEN": TOKEN}
    command = [*COMMAND, folder, "--http", "127.0.0.1:0"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("serving MCP at http://127.0.0.1:"), line
            yield line.split()[-1], process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with http_server(tmp_path_factory.mktemp("mcp")) as (url, _):
        yield url


def test_the_client_sees_the_same_tools_and_gets_errors_that_it_can_act_on(replica):
    async def talk():
        toolbox = Toolbox(replica.flow("trip"))
        async with Client(create_server(toolbox)) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert {name: tool.input_schema for name, tool in tools.items()} == {
                schema["name"]: schema["parameters"] for schema in toolbox.schemas("responses")
            }
            assert [tools[f"flowstate_{name}"].annotations.read_only_hint for name in ("get", "update")] == [
                True,
                False,
            ]
            assert "changes must be of type array" in await refusal(client, "update", changes="spent += 5")
            assert "use flowstate_get" in await refusal(client, "put")
            await ok(client, "update", **SPEND)

    asyncio.run(talk())
    assert replica.flow("trip").get()["spent"] == 5


def test_a_failure_of_the_disk_is_not_blamed_on_the_call(replica, monkeypatch):
    def fail(*arguments, **options):
        raise StorageError("the disk is gone")

    async def talk():
        flow = replica.flow("trip")
        monkeypatch.setattr(type(flow), "update", fail)
        async with Client(create_server(Toolbox(flow))) as client:
            assert "not at fault: the disk is gone" in await refusal(client, "update", **SPEND)

    asyncio.run(talk())


def test_an_agent_stops_on_one_device_and_goes_on_from_another(tmp_path, nats_server, capsys, monkeypatch):
    def flowstate(*arguments):
        assert main([*map(str, arguments)]) == 0
        return capsys.readouterr().out.strip()

    async def talk():
        async with over_stdio(tmp_path / "a", "--flow", "trip") as client:
            await ok(client, "grow", action="book Rome", observation="booked H-17")
            await ok(client, "update", **SPEND)
        flowstate("sync", tmp_path / "a")
        async with over_stdio(tmp_path / "b", "--flow", "trip") as client, asyncio.timeout(60):
            while not (await ok(client, "get"))["value"]:  # the server syncs by itself
                await asyncio.sleep(0.05)
            assert "booked H-17" in (await ok(client, "context"))["context"]
            await ok(client, "update", **SPEND)
            assert (await ok(client, "get"))["value"] == {"spent": 10}

    async def write_and_leave(toolbox):
        toolbox.call("flowstate_update", SPEND)

    flowstate("cloud", "init", tmp_path / "cloud", "--nats", nats_server.url)
    serve = [*COMMAND[:-1], "cloud", "serve", tmp_path / "cloud", "--http", "127.0.0.1:0"]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL) as aggregator:
        try:
            for name in "ab":
                flowstate("join", tmp_path / name, flowstate("cloud", "invite", tmp_path / "cloud"), "--name", name)
            asyncio.run(talk())

            monkeypatch.setattr("flowstate.integrations.mcp.serve_stdio", write_and_leave)
            monkeypatch.setattr("flowstate.cli.commands.mcp.LAST_SYNC_S", 60)
            flowstate("mcp", tmp_path / "a", "--flow", "parting")
            assert '"spent": 5' in flowstate("show", tmp_path / "cloud", "parting", "--json")
        finally:
            aggregator.kill()
    monkeypatch.setattr("flowstate.cli.commands.mcp.LAST_SYNC_S", 0.1)
    assert main(["mcp", str(tmp_path / "a"), "--flow", "parting"]) == 0
    assert "only on this device" in capsys.readouterr().err


def test_ctrl_c_ends_a_server_that_waits_for_input(tmp_path):
    with subprocess.Popen([*COMMAND, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert b'"result"' in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_over_http_a_write_needs_a_key_and_is_applied_once(url, mode):
    async def talk():
        async with over_http(url, mode) as client:
            assert "idempotency_key is missing" in await refusal(client, "update", flow=mode, **SPEND)
            retries = [ok(client, "update", flow=mode, idempotency_key="k", **SPEND) for _ in range(5)]
            assert len({answer["state_id"] for answer in await asyncio.gather(*retries)}) == 1
        async with over_http(url, mode, **{"Idempotency-Key": "from-header"}) as client:
            for _ in range(2):
                await ok(client, "update", flow=mode, **SPEND)
            assert (await ok(client, "get", flow=mode))["value"] == {"spent": 10}

    asyncio.run(talk())


def test_requests_without_the_token_from_a_web_page_or_too_large_are_refused(url):
    def status(headers, padding=""):
        params = {"name": "flowstate_begin", "arguments": {"flow": "guarded", "goal": "x", "idempotency_key": "k"}}
        body = {"jsonrpc": "2.0", "id": f"1{padding}", "method": "tools/call", "params": params}
        headers = {"Accept": "application/json, text/event-stream", **headers}
        return httpx2.post(url, json=body, headers=headers, trust_env=False).status_code

    async def flows():
        async with over_http(url) as client:
            return (await ok(client, "flows"))["value"]

    good = {"Authorization": f"Bearer {TOKEN}"}
    for wrong in ("Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é".encode()):
        assert status({"Authorization": wrong}) == 401
    assert status({}) == 401
    assert status(good | {"Origin": "https://example.com"}) == 403
    assert status(good, padding="x" * (4 << 20)) == 413
    assert "guarded" not in asyncio.run(flows())
    assert status(good) == 200
    assert "guarded" in asyncio.run(flows())


def test_a_retry_after_the_server_was_killed_is_not_applied_again(tmp_path):
    async def spend(url):
        async with over_http(url) as client:
            return await ok(client, "update", flow="trip", idempotency_key="k", **SPEND)

    with http_server(tmp_path) as (url, _):
        first = asyncio.run(spend(url))
    with http_server(tmp_path) as (url, process):
        assert asyncio.run(spend(url)) == first | {"repeated": True}
        process.terminate()
        assert (process.wait(30), process.stderr.read()) == (0, "")
    with Replica(tmp_path) as replica:
        assert replica.flow("trip").get()["spent"] == 5


@pytest.mark.parametrize(
    ("token", "arguments", "says"),
    [
        ("", ["--http", "127.0.0.1:0"], "set FLOWSTATE_MCP_TOKEN"),
        ("short", ["--http", "127.0.0.1:0"], "16 to 1,024"),
        (TOKEN, ["--http", "localhost"], "not HOST:PORT"),
        (TOKEN, ["--read-only"], "does not exist"),
    ],
)
def test_a_mistake_on_the_command_line_is_one_line_and_makes_no_folder(
    tmp_path, monkeypatch, capsys, token, arguments, says
):
    monkeypatch.setenv("FLOWSTATE_MCP_TOKEN", token)
    assert main(["mcp", str(tmp_path / "device"), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line
    assert not (tmp_path / "device").exists()


def test_a_port_in_use_is_one_line(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLOWSTATE_MCP_TOKEN", TOKEN)
    assert main(["mcp", str(tmp_path), "--http", url.split("/")[2]]) == 2
    assert "choose another --http address" in capsys.readouterr().err
