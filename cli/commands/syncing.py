"""The commands that connect a device to its fleet."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...proto.errors import NetworkError
from ..arguments import Args, Commands, size
from ..display.output import format_bytes, format_names, plural, say, say_json, warn
from ..display.progress import Progress
from ..folders import check_device, open_device
from ..mistakes import Mistake
from ..signals import until_stopped

if TYPE_CHECKING:
    from ...edge import Replica, SyncReport

_NATS_HELP = "the broker to use this time (default: the one in the invitation)"
_TOKEN_HELP = "from `flowstate cloud invite`; - reads it from standard input"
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
    parser.add_argument("token", metavar="TOKEN", help=_TOKEN_HELP)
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
    parser.add_argument(
        "--tensors",
        choices=("all", "on-demand"),
        help="from now on, whether the tensors of the flows in --follow come unasked (the default) or when read",
    )
    parser.add_argument("--uplink", metavar="SIZE", type=size, help="send at most this much a second, such as 200kB")
    parser.add_nats(_NATS_HELP)
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument("--live", action="store_true", help="keep syncing, through outages, until Ctrl-C or SIGTERM")
    parser.add_timeout(duration)
    parser.add_argument(
        "--no-peers",
        action="store_true",
        help="with --live: never sync with other devices while the aggregator is away",
    )

    parser = commands.add(
        "rekey",
        _rekey,
        "give a device a new key, and keep its flows",
        details="Under the same name, the old key sends what it has and is then revoked. Under\n"
        "another, as for a clone, it stays a member. Stop whatever uses the folder first.",
        example='flowstate rekey robot-1 "$(flowstate cloud invite fleet)"\n'
        "flowstate rekey robot-1-copy - --name robot-2 < token.txt",
    )
    parser.add_folder("a device's folder")
    parser.add_argument("token", metavar="TOKEN", help=_TOKEN_HELP)
    parser.add_argument("--name", metavar="NAME", help="the device's name from now on (default: the same)")
    parser.add_nats(_NATS_HELP)
    parser.add_timeout()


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
        moving = "still under way" in str(error)
        cure = "run it again to go on from there" if moving else "check that `flowstate cloud serve` is running"
        raise NetworkError(f"{error}; {cure}, or raise --timeout") from error


def _join(args: Args) -> None:
    from ...proto.invitations import Invitation
    from ...proto.names import check_name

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


def _rekey(args: Args) -> None:
    from ...edge import Replica

    check_device(args.folder)
    token = _read_token() if args.token == "-" else args.token
    with open_device(args.folder) as replica:
        waiting = sum(replica.status().unacknowledged.values())
    with _waiting_for_aggregator("replacing the key"):
        Replica.replace_key(args.folder, token, args.name, nats=args.nats, timeout=args.timeout)
    with open_device(args.folder) as replica:
        status = replica.status()
    if args.json:
        say_json({"name": status.name, "key": status.key, "fleet": status.fleet})
        return
    say(f"{status.name} now has the key {status.key:.8}.")
    if waiting:
        say(f"The old key had {plural(waiting, 'node')} unsent.")
        say("If it was revoked before it could send them, they are set aside until `flowstate cloud readmit`.")


def _read_token() -> str:
    from ...proto.limits import MAX_TOKEN_CHARS

    data = sys.stdin.buffer.read(4 * MAX_TOKEN_CHARS)
    # PowerShell's > writes UTF-16.
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")


def _sync(args: Args) -> None:
    from ...proto.limits import MIN_UPLINK_BYTES_PER_S

    if args.tensors and not args.follow:
        raise Mistake("--tensors is for the flows that --follow names", "for all of them, add --follow '*'")
    if args.no_peers and not args.live:
        raise Mistake("only a live sync uses peers", "leave out --no-peers, or add --live")
    if args.uplink is not None and args.uplink < MIN_UPLINK_BYTES_PER_S:
        raise Mistake(f"--uplink is under {MIN_UPLINK_BYTES_PER_S} bytes a second", "give a size such as 20kB")
    with open_device(args.folder, nats=args.nats, uplink_bytes_per_s=args.uplink) as replica:
        if replica.name is None:
            raise Mistake(f"{args.folder} has not joined a fleet", "run `flowstate join` with an invitation first")
        if args.follow:
            replica.follow(*args.follow, tensors=args.tensors)
        if args.live:
            _sync_live(replica, args.json, peers=not args.no_peers)
            return
        with _waiting_for_aggregator("syncing") as progress:
            report = replica.sync(args.timeout, progress=_meter(replica, progress) if progress.visible else None)
        status = replica.status()
    if status.cloned:
        warn("This device's key is in use in two places; see `flowstate status`.")
    if args.json:
        say_json({key: getattr(report, key) for key in ("sent", "received", "bytes_sent", "bytes_received")})
        return
    say(f"Up to date: sent {plural(report.sent, 'node')}, received {report.received:,}.")
    if status.awaited_chunks:
        warn(f"The aggregator does not have {plural(status.awaited_chunks, 'chunk')} of tensors yet.")
    if not status.flows and not args.follow:
        warn("This device holds no flows. It receives only those that it follows: try --follow '*'.")


def _meter(replica: Replica, progress: Progress) -> Callable[[SyncReport], None]:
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
        while not stop.wait(_LOOK_EVERY_S):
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
