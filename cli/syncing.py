"""The commands that connect a device to its fleet."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..proto.errors import NetworkError
from .arguments import Args, Commands
from .folders import open_device
from .mistakes import Mistake
from .output import plural, say, say_json, warn
from .progress import Progress
from .signals import until_stopped

if TYPE_CHECKING:
    from ..edge import Replica

_NATS_HELP = "the broker to use this time (default: the one in the invitation)"
_LOOK_EVERY_S = 0.25


def register(commands: Commands) -> None:
    parser = commands.add(
        "join",
        _join,
        "enrol a device in a fleet",
        details="DIR is made if it is missing. What it holds already is synced too.",
        example='flowstate join robot-1 "$(flowstate cloud invite fleet)" --name robot-1\n'
        "flowstate join robot-1 - --name robot-1 < token.txt",
    )
    parser.add_folder("the device's folder")
    parser.add_argument("token", metavar="TOKEN", help="from `flowstate cloud invite`; - reads it from standard input")
    parser.add_argument("--name", metavar="NAME", required=True, help="the device's name in the fleet")
    parser.add_nats(_NATS_HELP)
    parser.add_timeout()

    parser = commands.add(
        "sync",
        _sync,
        "exchange nodes with the aggregator",
        details="A device sends all that the aggregator lacks, and receives the flows that it follows.",
        example="flowstate sync robot-1 --follow 'trip/*'\nflowstate sync robot-1 --live",
    )
    parser.add_folder("a device's folder")
    parser.add_argument(
        "--follow",
        metavar="PATTERN",
        action="append",
        default=[],
        help="from now on, also receive the flows that match this glob; can be repeated",
    )
    parser.add_nats(_NATS_HELP)
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument("--live", action="store_true", help="keep syncing, through outages, until Ctrl-C or SIGTERM")
    parser.add_timeout(duration)


@contextmanager
def _waiting_for_aggregator(label: str) -> Iterator[None]:
    try:
        with Progress(label):
            yield
    except NetworkError as error:
        raise NetworkError(f"{error}; check that `flowstate cloud serve` is running, or raise --timeout") from error


def _join(args: Args) -> None:
    from ..proto.invitations import Invitation
    from ..proto.names import check_name

    # All that can be checked without a folder comes first, so that a slip of the hand leaves none behind.
    token = _read_token() if args.token == "-" else args.token
    Invitation.from_token(token)
    check_name(args.name, "device's name")
    with open_device(args.folder, create=True, nats=args.nats) as replica:
        with _waiting_for_aggregator("joining"):
            replica.join(token, name=args.name, timeout=args.timeout)
        status = replica.status()
    if args.json:
        say_json({"name": status.name, "key": status.key, "fleet": status.fleet})
    else:
        say(f"Joined fleet {status.fleet!s:.8} as {status.name}.")


def _read_token() -> str:
    from ..proto.limits import MAX_TOKEN_CHARS

    data = sys.stdin.buffer.read(4 * MAX_TOKEN_CHARS)
    # PowerShell's > writes UTF-16.
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")


def _sync(args: Args) -> None:
    with open_device(args.folder, nats=args.nats) as replica:
        if replica.name is None:
            raise Mistake(f"{args.folder} has not joined a fleet", "run `flowstate join` with an invitation first")
        if args.follow:
            replica.follow(*args.follow)
        if args.live:
            _sync_live(replica, args.json)
            return
        with _waiting_for_aggregator("syncing"):
            report = replica.sync(timeout=args.timeout)
        is_empty = not replica.flows()
    if args.json:
        say_json({key: getattr(report, key) for key in ("sent", "received", "bytes_sent", "bytes_received")})
        return
    say(f"Up to date: sent {plural(report.sent, 'node')}, received {report.received:,}.")
    if is_empty and not args.follow:
        warn("This device holds no flows. It receives only those that it follows: try --follow '*'.")


def _sync_live(replica: Replica, as_json: bool) -> None:
    """Prints a line when the link comes up, fails, or fails differently."""
    with until_stopped() as stop:
        before = replica.status().last_sync
        replica.start_sync()
        warn("Syncing live. Ctrl-C stops.")
        reported: str | None = ""
        while not stop.wait(_LOOK_EVERY_S):
            status = replica.status()
            if status.last_error == reported or (status.last_error is None and status.last_sync == before):
                continue
            reported = status.last_error
            if as_json:
                say_json({"connected": reported is None, "error": reported}, stream=True)
            else:
                say("Up to date." if reported is None else f"Retrying: {reported}", flush=True)
