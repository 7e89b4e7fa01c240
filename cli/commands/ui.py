"""`flowstate ui`: the web inspector for one folder."""

from __future__ import annotations

import shlex
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from ...proto.errors import NetworkError
from ..arguments import Args, Commands
from ..display.output import is_terminal, say, say_json, warn
from ..folders import is_aggregator, is_device, open_either
from ..mistakes import Mistake
from ..signals import until_stopped

if TYPE_CHECKING:
    import socket

_USUAL_ADDRESS = "127.0.0.1:7357"
_PAUSE_S = 0.1


def register(commands: Commands) -> None:
    parser = commands.add(
        "ui",
        _ui,
        "look at a folder's flows in a browser",
        details="On a terminal it prints a link that signs you in. Anywhere else the token is left out, so that it\n"
        "cannot reach a log. It stops on Ctrl-C or SIGTERM.",
        example="flowstate ui robot-1\nflowstate ui fleet --http 8080\nflowstate ui fleet --token",
    )
    parser.add_folder()
    parser.add_argument(
        "--http", metavar="HOST:PORT", help=f"where to listen (default: {_USUAL_ADDRESS}, or else a free port)"
    )
    parser.add_argument("--sync", action="store_true", help="keep a device in step with its fleet meanwhile")
    parser.add_argument("--token", action="store_true", help="print the folder's token, and serve nothing")


def _ui(args: Args) -> None:
    from ...cloud.serving.http import serving
    from ...edge import Replica
    from ...inspector import create_app, load_token

    # The token needs neither the database nor its secret. For a wrong folder, opening it says what is wrong.
    if args.token and (is_device(args.folder) or is_aggregator(args.folder)):
        token = load_token(args.folder)
        say_json({"token": token}) if args.json else say(token)
        return
    with open_either(args.folder) as holder:
        token = load_token(args.folder)
        if args.sync:
            if not isinstance(holder, Replica):
                raise Mistake("--sync is for a device's folder", "an aggregator syncs with `flowstate cloud serve`")
            holder.start_sync()
        app = create_app(holder, token)
        with _listen(args.http) as listener, until_stopped() as stop, serving(app, listener):
            _announce(args, *listener.getsockname()[:2], token=token)
            while not stop.wait(_PAUSE_S):
                pass


def _listen(address: str | None) -> socket.socket:
    from ...cloud.serving.http import listen

    if address is None:
        with suppress(NetworkError):
            return listen(_USUAL_ADDRESS)
    return listen("0" if address is None else address)


def _announce(args: Args, host: str, port: int, *, token: str) -> None:
    from ipaddress import ip_address

    address = ip_address(host)
    shown = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    url = f"http://{shown}:{port}/"
    if args.json:
        say_json({"url": url}, stream=True)
    elif is_terminal(sys.stdout):
        say(f"Inspecting {args.folder}. Ctrl-C stops it. This link signs you in:")
        say(f"{url}#token={token}", flush=True)
    else:
        say(f"Inspecting {args.folder} at {url}")
        say(f"To sign in: flowstate ui {shlex.quote(args.folder)} --token", flush=True)
    if not address.is_loopback:
        warn("Other machines can reach this address, and HTTP is not encrypted: put a TLS proxy in front of it.")
