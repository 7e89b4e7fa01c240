"""`flowstate mcp`: a device's flows as tools for any MCP client."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import signal
import socket
from typing import TYPE_CHECKING

import click

from ...proto.errors import NetworkError
from ...proto.names import check_flow_name
from ..arguments import (
    FOLDER,
    folder_argument,
    nats_option,
)
from ..command import command
from ..completion import complete_flows
from ..display.output import warn
from ..errors import CommandError
from ..folders import open_device
from ..signals import on_stop

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from ...integrations.tools import Toolbox

TOKEN_VARIABLE = "FLOWSTATE_MCP_TOKEN"
MAX_CONNECTIONS = 256
LAST_SYNC_S = 1.5  # a client gives its server about two seconds to leave


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16):
        raise click.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8765")
    return host.strip("[]") or "127.0.0.1", int(port)


@command(
    "flowstate mcp laptop --flow trip/42",
    f"{TOKEN_VARIABLE}=$(openssl rand -hex 32) flowstate mcp laptop --http 127.0.0.1:8765",
    json=False,
)
@folder_argument("the device's folder, made on first use")
@click.option("--flow", "flow_name", metavar="FLOW", shell_complete=complete_flows, help="offer only this flow")
@click.option("--read-only", is_flag=True, help="leave out the tools that write")
@click.option("--snapshots", metavar="DIR", type=FOLDER, help="write signed snapshots there, not into the answers")
@click.option("--http", metavar="HOST:PORT", type=_address, help=f"serve at /mcp, with the token in {TOKEN_VARIABLE}")
@nats_option()
def mcp(
    folder: str,
    flow_name: str | None,
    read_only: bool,
    snapshots: str | None,
    http: tuple[str, int] | None,
    nats: str | None,
) -> None:
    """It needs the `mcp` extra, and speaks over standard input and output, or Streamable HTTP with a bearer token. A
    device that has joined a fleet syncs while it serves."""
    from ...integrations.mcp import check_token, create_http_app
    from ...integrations.tools import Toolbox

    if flow_name is not None:
        check_flow_name(flow_name)  # before the folder is made
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if http:
        if not token:
            raise CommandError("--http needs a bearer token", f"set {TOKEN_VARIABLE}, say to `openssl rand -hex 32`")
        check_token(token)
    with open_device(folder, create=not read_only, as_program=True, nats=nats) as replica:
        target = replica if flow_name is None else replica.flow(flow_name)
        toolbox = Toolbox(target, read_only=read_only, require_keys=bool(http), snapshots=snapshots)
        if replica.name is not None:
            replica.start_sync()
        if http:
            _serve_http(create_http_app(toolbox, token=token), *http)
        else:
            _serve_stdio(toolbox)
        if replica.name is not None and replica.status().unacknowledged:
            try:
                replica.sync(timeout=LAST_SYNC_S)
            except NetworkError:
                warn("some writes are only on this device; they go out with the next sync")


def _serve_stdio(toolbox: Toolbox) -> None:
    from ...integrations.mcp import serve_stdio

    # A KeyboardInterrupt would wait for the thread that reads the input. Every answered write is on disk already.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        asyncio.run(serve_stdio(toolbox))
    finally:
        signal.signal(signal.SIGINT, previous)


def _serve_http(app: ASGIApp, host: str, port: int) -> None:
    import uvicorn

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        raise CommandError(f"cannot listen on {host}:{port} ({error})", "choose another --http address") from None
    with listener:
        address, port = listener.getsockname()[:2]
        config = uvicorn.Config(
            app, log_level="warning", ws="none", limit_concurrency=MAX_CONNECTIONS, timeout_graceful_shutdown=5
        )
        server = uvicorn.Server(config)
        # Uvicorn sends itself the signal again once it has stopped, which must not end us before the replica closes.
        with on_stop(lambda: setattr(server, "should_exit", True)):
            warn(f"serving MCP at http://{f'[{host}]' if ':' in host else host}:{port}/mcp")
            if not ipaddress.ip_address(address).is_loopback:
                warn("this is plain HTTP, so the token can be read on the way: put a TLS proxy in front")
            server.run([listener])
