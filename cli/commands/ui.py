"""`flowstate ui`: the web inspector for one folder."""

from __future__ import annotations

import shlex
import socket
import sys
from contextlib import suppress
from ipaddress import ip_address

import click

from ...edge import Replica
from ...proto.errors import NetworkError
from ..arguments import (
    folder_argument,
)
from ..command import command
from ..display.output import is_terminal, say, say_json, warn
from ..errors import CommandError
from ..folders import is_aggregator, is_device, open_either
from ..signals import until_stopped

_USUAL_ADDRESS = "127.0.0.1:7357"
_PAUSE_S = 0.1


@command("flowstate ui robot-1", "flowstate ui fleet --http 8080", "flowstate ui fleet --token")
@folder_argument()
@click.option("--http", metavar="HOST:PORT", help=f"where to listen (default: {_USUAL_ADDRESS}, or else a free port)")
@click.option("--sync", is_flag=True, help="keep a device in step with its fleet meanwhile")
@click.option("--token", "print_token", is_flag=True, help="print the folder's token, and serve nothing")
def ui(folder: str, http: str | None, sync: bool, print_token: bool, as_json: bool) -> None:
    """On a terminal it prints a link that signs you in. Anywhere else the token is left out, so that it cannot reach a
    log. It stops on Ctrl-C or SIGTERM."""
    from ...cloud.serving.http import serving
    from ...inspector import create_app, load_token

    # The token needs neither the database nor its secret. For a wrong folder, opening it says what is wrong.
    if print_token and (is_device(folder) or is_aggregator(folder)):
        token = load_token(folder)
        say_json({"token": token}) if as_json else say(token)
        return
    with open_either(folder) as holder:
        token = load_token(folder)
        if sync:
            if not isinstance(holder, Replica):
                raise CommandError(
                    "--sync is for a device's folder", "an aggregator syncs with `flowstate cloud serve`"
                )
            holder.start_sync()
        app = create_app(holder, token)
        with _listen(http) as listener, until_stopped() as stop, serving(app, listener):
            _announce(folder, token, as_json, *listener.getsockname()[:2])
            while not stop.wait(_PAUSE_S):
                pass


def _listen(address: str | None) -> socket.socket:
    from ...cloud.serving.http import listen

    if address is None:
        with suppress(NetworkError):
            return listen(_USUAL_ADDRESS)
    return listen("0" if address is None else address)


def _announce(folder: str, token: str, as_json: bool, host: str, port: int) -> None:
    address = ip_address(host)
    shown = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    url = f"http://{shown}:{port}/"
    if as_json:
        say_json({"url": url}, stream=True)
    elif is_terminal(sys.stdout):
        say(f"Inspecting {folder}. Ctrl-C stops it. This link signs you in:")
        say(f"{url}#token={token}", flush=True)
    else:
        say(f"Inspecting {folder} at {url}")
        say(f"To sign in: flowstate ui {shlex.quote(folder)} --token", flush=True)
    if not address.is_loopback:
        warn("Other machines can reach this address, and HTTP is not encrypted: put a TLS proxy in front of it.")
