"""The commands that connect a device to its fleet."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import click

from ...edge import Replica, SyncReport
from ...proto.errors import NetworkError
from ...proto.invitations import Invitation
from ...proto.limits import MAX_TOKEN_CHARS, MIN_UPLINK_BYTES_PER_S
from ...proto.names import check_name
from ..arguments import duration, folder_argument, nats_option, seconds, size, timeout_option
from ..command import command
from ..display.output import format_bytes, format_names, plural, say, say_json, warn
from ..display.progress import Progress
from ..errors import CommandError
from ..folders import check_device, open_device
from ..signals import until_stopped

_token_argument = click.argument("token", help="from `flowstate cloud invite`; - reads it from standard input")
_POLL_S = 0.25


@contextmanager
def _waiting_for_aggregator(label: str) -> Iterator[Progress]:
    try:
        with Progress(label) as progress:
            yield progress
    except NetworkError as error:
        if "does not list this key" in str(error):
            raise NetworkError(
                f"{error}; see `flowstate cloud devices`: a revoked device needs `flowstate rekey`"
            ) from error
        if "refused by the broker" in str(error) or "client certificate" in str(error):
            raise  # it names its remedy, and waiting is none
        moving = "still under way" in str(error)
        cure = "run it again to go on from there" if moving else "check that `flowstate cloud serve` is running"
        raise NetworkError(f"{error}; {cure}{', or raise --timeout' if ' within ' in str(error) else ''}") from error


@command(
    'flowstate join robot-1 "$(flowstate cloud invite fleet)" --name robot-1',
    "flowstate join robot-1 - --name robot-1 < token.txt",
)
@folder_argument("the device's folder")
@_token_argument
@click.option("--name", metavar="NAME", required=True, help="the device's name in the fleet")
@nats_option()
@timeout_option
def join(folder: str, token: str, name: str, nats: str | None, timeout: float, as_json: bool) -> None:
    """DIR is made if it is missing. What it holds already is synced too."""
    # All that can be checked without a folder comes first, so that a typing error leaves none behind.
    token = _read_token() if token == "-" else token
    Invitation.from_token(token)
    check_name(name, "device's name")
    with open_device(folder, create=True, nats=nats) as replica:
        with _waiting_for_aggregator("joining"):
            replica.join(token, name=name, timeout=timeout)
        status = replica.status()
    if as_json:
        say_json({"name": status.name, "key": status.key, "fleet": status.fleet})
    else:
        say(f"Joined fleet {status.fleet!s:.8} as {status.name}.")


@command(
    'flowstate rekey robot-1 "$(flowstate cloud invite fleet)"',
    "flowstate rekey robot-1-copy - --name robot-2 < token.txt",
)
@folder_argument("the device's folder")
@_token_argument
@click.option("--name", metavar="NAME", help="the device's name from now on (default: the same)")
@nats_option()
@timeout_option
def rekey(folder: str, token: str, name: str | None, nats: str | None, timeout: float, as_json: bool) -> None:
    """Under the same name, the old key sends what it has and is then revoked. Under another, as for a clone, it stays a
    member. Stop whatever uses the folder first."""
    check_device(folder)
    token = _read_token() if token == "-" else token
    with open_device(folder) as replica:
        waiting = sum(replica.status().unacknowledged.values())
    with _waiting_for_aggregator("replacing the key"):
        Replica.replace_key(folder, token, name, nats=nats, timeout=timeout)
    with open_device(folder) as replica:
        status = replica.status()
    if as_json:
        say_json({"name": status.name, "key": status.key, "fleet": status.fleet})
        return
    say(f"{status.name} now has the key {status.key:.8}.")
    if waiting:
        say(f"The old key had {plural(waiting, 'node')} unsent.")
        say("If it was revoked before it could send them, they are set aside until `flowstate cloud readmit`.")


def _read_token() -> str:
    data = sys.stdin.buffer.read(4 * MAX_TOKEN_CHARS)
    return data.decode(json.detect_encoding(data), errors="replace")  # PowerShell's > writes UTF-16


def _kept_seconds(text: str) -> float:
    return math.inf if text == "all" else 0 if text in ("0", "0s") else duration(text)


@command(
    "flowstate sync robot-1 --follow 'trip/*'", "flowstate sync robot-1 --live", at_most_one=["--live", "--timeout"]
)
@folder_argument("the device's folder")
@click.option("--follow", metavar="PATTERN", multiple=True, default=[], help="from now on, also receive these flows")
@click.option(
    "--tensors",
    type=click.Choice(["all", "on-demand"]),
    help="from now on, whether the tensors of the flows in --follow come unasked (the default) or when read",
)
@click.option(
    "--keep",
    metavar="DURATION",
    type=_kept_seconds,
    help="from now on, how much history of the flows in --follow to hold: such as 12h, 0 for only the present, or all",
)
@click.option("--uplink", metavar="SIZE", type=size, help="send at most this much a second, such as 200kB")
@click.option("--live", is_flag=True, help="keep syncing, through outages, until Ctrl-C or SIGTERM")
@click.option("--no-peers", is_flag=True, help="with --live: use no other devices while the aggregator is away")
@nats_option()
@click.option(
    "--timeout", metavar="SECONDS", type=seconds, help="a deadline; without it, it goes on until nothing moves for 30 s"
)
def sync(
    folder: str,
    follow: Sequence[str],
    tensors: Literal["all", "on-demand"] | None,
    keep: float | None,
    uplink: int | None,
    live: bool,
    no_peers: bool,
    nats: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """A device sends all that the aggregator lacks, whichever process wrote it. It receives the flows that it has
    opened or that it follows."""
    if (tensors or keep is not None) and not follow:
        option = "--tensors" if tensors else "--keep"
        raise CommandError(f"{option} is for the flows that --follow names", "for all of them, add --follow '*'")
    if no_peers and not live:
        raise CommandError("only a live sync uses peers", "leave out --no-peers, or add --live")
    if uplink is not None and uplink < MIN_UPLINK_BYTES_PER_S:
        raise CommandError(f"--uplink is under {MIN_UPLINK_BYTES_PER_S} bytes a second", "give a size such as 20kB")
    with open_device(folder, nats=nats, uplink_bytes_per_s=uplink) as replica:
        if replica.name is None:
            raise CommandError(f"{folder} has not joined a fleet", "run `flowstate join` with an invitation first")
        if follow:
            replica.follow(*follow, tensors=tensors, keep_s=keep)
        if live:
            _sync_live(replica, as_json, peers=not no_peers)
            return
        with _waiting_for_aggregator("syncing") as progress:
            report = replica.sync(timeout, progress=_progress_callback(replica, progress) if progress.visible else None)
        status = replica.status()
    if status.cloned:
        warn("This device's key is in use in two places; see `flowstate status`.")
    if as_json:
        say_json({key: getattr(report, key) for key in ("sent", "received", "bytes_sent", "bytes_received")})
        return
    say(f"Up to date: sent {plural(report.sent, 'node')}, received {report.received:,}.")
    if status.awaited_chunks:
        warn(f"The aggregator does not have {plural(status.awaited_chunks, 'chunk')} of tensors yet.")
    if not status.flows and not follow:
        warn("This device holds no flows. It receives only those that it follows: try --follow '*'.")


def _progress_callback(replica: Replica, progress: Progress) -> Callable[[SyncReport], None]:
    """The bar is of the nodes to send and the chunks to move. Nobody says beforehand how many nodes will arrive."""

    def left() -> int:
        status = replica.status()
        return sum(status.unacknowledged.values()) + status.unsent_chunks + status.awaited_chunks

    done, before = 0, left()

    def show(report: SyncReport) -> None:
        nonlocal done, before
        now = left()
        done, before = done + max(before - now, 0), now
        moved = format_bytes(report.bytes_sent + report.bytes_received)
        progress.update(done, done + now if now else 0, f"sent {report.sent:,}, received {report.received:,}, {moved}")

    return show


def _sync_live(replica: Replica, as_json: bool, *, peers: bool) -> None:
    """Prints a line when the link comes up, fails or fails differently, and when the peers change."""
    with until_stopped() as stop:
        before = replica.status().last_sync
        replica.start_sync(peers=peers)
        warn("Syncing live. Ctrl-C stops.")
        reported: object = None
        while not stop.wait(_POLL_S):
            status = replica.status()
            error, names = news = status.last_error, status.peers
            if news == reported or (error is None and status.last_sync == before):
                continue
            reported = news
            if as_json:
                say_json({"connected": error is None, "error": error, "peers": names}, stream=True)
            elif error is not None and names:
                say(f"The aggregator is away. Syncing with {format_names(names)}.", flush=True)
            else:
                say("Up to date." if error is None else f"Retrying: {error}", flush=True)
