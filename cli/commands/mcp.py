"""`flowstate mcp`: a device's flows as tools for any MCP client."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from ...proto.errors import NetworkError
from ..arguments import Args, Commands, folder_name
from ..display.output import warn
from ..mistakes import Mistake
from ..signals import on_stop

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from ...integrations.tools import Toolbox

TOKEN_VARIABLE = "FLOWSTATE_MCP_TOKEN"
MAX_CONNECTIONS = 256
LAST_SYNC_S = 1.5  # a client gives its server about two seconds to leave


def register(commands: Commands) -> None:
    parser = commands.add(
        "mcp",
        _mcp,
        "offer a device's flows to an MCP client",
        example=f"flowstate mcp laptop --flow trip/42\n{TOKEN_VARIABLE}=$(openssl rand -hex 32) "
        "flowstate mcp laptop --http 127.0.0.1:8765",
        details="It speaks over standard input and output unless --http is given. A device that has joined a fleet\n"
        "syncs while it serves.",
        json=False,
    )
    parser.add_folder("the device's folder, made on first use")
    parser.add_argument("--flow", metavar="FLOW", help="offer only this flow (default: all, and each call names one)")
    parser.add_argument("--read-only", action="store_true", help="leave out the tools that write")
    parser.add_argument(
        "--snapshots", metavar="DIR", type=folder_name, help="write signed snapshots there, not into the answers"
    )
    parser.add_argument(
        "--http",
        metavar="HOST:PORT",
        type=_address,
        help=f"serve Streamable HTTP at /mcp, to clients that bring the bearer token in ${TOKEN_VARIABLE}",
    )
    parser.add_nats("the broker, in place of the one in the invitation")


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8765")
    return host.strip("[]") or "127.0.0.1", int(port)


def _mcp(args: Args) -> None:
    from ...integrations.mcp import check_token, create_http_app
    from ...integrations.tools import Toolbox
    from ...proto.names import check_flow_name
    from ..folders import open_device

    if args.flow is not None:
        check_flow_name(args.flow)  # before the folder is made
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if args.http:
        if not token:
            raise Mistake("--http needs a bearer token", f"set {TOKEN_VARIABLE}, say to `openssl rand -hex 32`")
        check_token(token)
    with open_device(args.folder, create=not args.read_only, as_program=True, nats=args.nats) as replica:
        target = replica if args.flow is None else replica.flow(args.flow)
        toolbox = Toolbox(target, read_only=args.read_only, require_keys=bool(args.http), snapshots=args.snapshots)
        if replica.name is not None:
            replica.start_sync()
        if args.http:
            _serve_http(create_http_app(toolbox, token=token), *args.http)
        else:
            _serve_stdio(toolbox)
        if replica.name is not None and replica.status().unacknowledged:
            try:
                replica.sync(timeout=LAST_SYNC_S)
            except NetworkError:
                warn("some writes are only on this device; they go out with the next sync")


def _serve_stdio(toolbox: Toolbox) -> None:
    import asyncio
    import signal

    from ...integrations.mcp import serve_stdio

    # A KeyboardInterrupt would wait for the thread that reads the input. Every answered write is on disk already.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        asyncio.run(serve_stdio(toolbox))
    finally:
        signal.signal(signal.SIGINT, previous)


def _serve_http(app: ASGIApp, host: str, port: int) -> None:
    import ipaddress
    import socket

    import uvicorn

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        raise Mistake(f"cannot listen on {host}:{port} ({error})", "choose another --http address") from None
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
