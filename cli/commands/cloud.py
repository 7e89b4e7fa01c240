"""`flowstate cloud`: the commands of whoever runs the aggregator."""

from __future__ import annotations

import argparse
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...proto.errors import UsageError
from ..arguments import Args, Commands, Parser, count, duration, folder_name
from ..display.output import plural, say, say_json, send_logs_to_stderr, warn
from ..folders import is_aggregator, is_device, open_aggregator
from ..mistakes import Mistake
from ..signals import Stop, until_stopped

if TYPE_CHECKING:
    from ...cloud import Aggregator, Copied

_WATCH_S = 0.25
_SERVICE_OPTIONS = "nats", "listen", "http", "requests_per_s", "bytes_per_s"


def register(commands: Commands) -> None:
    cloud = commands.group(
        "cloud",
        "set up and run the aggregator: init, serve, invite, backup",
        example="flowstate cloud init fleet\nflowstate cloud serve fleet",
    )
    parser = cloud.add(
        "init",
        _init,
        "create a fleet",
        details="Without --nats the fleet gets a broker of its own on this machine's loopback, which `serve` starts.",
        example="flowstate cloud init fleet\nflowstate cloud init fleet --nats tls://nats.example.com:4222",
    )
    parser.add_folder("the aggregator's folder, made if it is missing")
    parser.add_nats("a broker that you run, and that the devices can reach")
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="run the fleet's own broker for other machines, which reach it here"
    )
    parser.add_argument("--database", metavar="URL", help="keep the data in PostgreSQL (default: FLOWSTATE_DATABASE)")

    parser = cloud.add(
        "serve",
        _serve,
        "run the aggregator",
        details="It logs to standard error, and stops cleanly on Ctrl-C or SIGTERM.\n"
        "Each flag can be given in the environment instead: FLOWSTATE_LOG_FORMAT for --log-format, and so on.",
        example="flowstate cloud serve fleet --http 127.0.0.1:8080",
        json=False,
    )
    parser.add_folder("the aggregator's folder")
    parser.add_nats("the broker to use this time (default: the fleet's)")
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="where the fleet's own broker listens (default: at the fleet's address)"
    )
    parser.add_argument("--database", metavar="URL", help="PostgreSQL as this machine sees it (default: the fleet's)")
    parser.add_argument("--http", metavar="HOST:PORT", help="serve health, metrics and the inspector at this address")
    parser.add_argument("--requests-per-s", metavar="N", type=count, help="each device's limit (default: 500)")
    parser.add_argument("--bytes-per-s", metavar="N", type=count, help="each device's limit (default: 67108864)")
    parser.add_argument("--log-format", metavar="FORMAT", type=_log_format, help="text or json (default: text)")
    parser.add_argument("--log-level", metavar="LEVEL", type=_log_level, help="debug, info (default), warning or error")
    parser.set_defaults(parser=parser)

    parser = cloud.add(
        "invite",
        _invite,
        "print a token with which a device can join",
        details="The token is a secret. The aggregator need not be running.",
        example="flowstate cloud invite fleet --allow 'site-a/*' --uses 20 --expires 12h",
    )
    parser.add_folder("the aggregator's folder")
    parser.add_argument(
        "--allow",
        metavar="PATTERN",
        action="append",
        help="the flows that the device may read and write, as a glob; can be repeated (default: all)",
    )
    parser.add_argument("--uses", metavar="N", type=count, default=1, help="how many devices may join (default: 1)")
    parser.add_argument(
        "--expires", metavar="DURATION", type=duration, default="7d", help="such as 90s, 30m or 12h (default: 7d)"
    )
    parser.add_argument("--may-erase", action="store_true", help="certify the device to erase what others wrote")
    parser.add_nats("the broker's address as the device sees it (default: the fleet's)")

    parser = cloud.add(
        "backup",
        _backup,
        "copy the fleet, as it is at one moment, to a new folder",
        details="The aggregator may be running. The copy is a fleet's folder on SQLite: serve it, or migrate it.",
        example="flowstate cloud backup fleet backups/monday",
    )
    parser.add_folder("the aggregator's folder")
    parser.add_argument("out", metavar="OUT", type=folder_name, help="the folder to make")
    parser.add_argument("--no-key", action="store_true", help="leave out fleet.key, without which it cannot be opened")

    parser = cloud.add(
        "migrate",
        _migrate,
        "move a fleet, or a backup, from SQLite to PostgreSQL",
        details="Stop the aggregator first. Devices notice nothing.",
        example="flowstate cloud migrate fleet --database postgresql://flowstate@db.example.com/flowstate",
    )
    parser.add_folder("the aggregator's folder")
    parser.add_argument("--database", metavar="URL", help="where to (default: FLOWSTATE_DATABASE)")
    parser.add_argument("--empty", action="store_true", help="the data is lost: make tables for the devices to refill")

    parser = cloud.add(
        "changes",
        _changes,
        "list every node of the fleet once, parents first",
        details="Each line starts with a cursor, and ends with the state to read. Keep the last cursor that\n"
        "you have dealt with, and go on with --after.",
        example="flowstate cloud changes fleet --watch --json",
    )
    parser.add_folder("the aggregator's folder")
    parser.add_argument("--after", metavar="CURSOR", help="start after this change (default: at the first)")
    parser.add_argument("--watch", action="store_true", help="wait for more, until Ctrl-C or SIGTERM")


def _one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in words:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(words)}")
        return text.lower()

    return read


_log_format, _log_level = _one_of("text", "json"), _one_of("debug", "info", "warning", "error")


def _fill_from_environment(args: Args, parser: Parser) -> None:
    """A flag comes first. An empty variable counts as unset."""
    for action in parser._actions:
        variable = f"FLOWSTATE_{action.dest.upper()}"
        text = os.environ.get(variable, "").strip()
        if text and action.dest in (*_SERVICE_OPTIONS, "log_format", "log_level") and vars(args)[action.dest] is None:
            try:
                setattr(args, action.dest, action.type(text) if callable(action.type) else text)
            except (argparse.ArgumentTypeError, UsageError) as error:
                raise Mistake(f"{variable}: {error}", "correct it, or unset it") from None


def _database(args: Args) -> str | None:
    url: str | None = args.database
    return (os.environ.get("FLOWSTATE_DATABASE") or None) if url is None else url


def _init(args: Args) -> None:
    from ...cloud import Aggregator
    from ...cloud.broker.process import find_nats_server, free_port, listen_url
    from ...sync.nats.address import redact

    if is_device(args.folder):
        raise Mistake(f"{args.folder} is a device's folder", "give the aggregator a folder of its own")
    if Path(args.folder, "fleet.key").exists():
        raise Mistake(
            f"{args.folder} holds a fleet already", "run it with `flowstate cloud serve`, or name a new folder"
        )
    if args.nats is not None and args.listen is not None:
        raise Mistake("--nats names a broker that you run, and --listen one that `serve` runs", "give one of them")
    managed, database = args.nats is None, _database(args)
    # On loopback too, or every user of this machine could read what passes.
    nats = args.nats or listen_url(f"127.0.0.1:{free_port()}" if args.listen is None else args.listen)
    with Aggregator.create(args.folder, nats=nats, managed=managed, database=database) as aggregator:
        fleet, where = aggregator.fleet, aggregator.database_path
    if args.json:
        say_json({"fleet": fleet, "nats": redact(nats), "managed": managed, "database": database and where})
    else:
        folder = shlex.quote(args.folder)
        reach = "with TLS and logins" if args.listen else "for devices on this machine only"
        say(f"Created fleet {fleet:.8} in {args.folder}. Back up fleet.key: without it every device must join again.")
        say(f"Broker: {redact(nats)}{f', started by `serve`, {reach}' if managed else ''}.")
        if database:
            say(f"Database: {where}.")
        say(f"Next: flowstate cloud serve {folder}")
        say(f"Then: flowstate cloud invite {folder}")
    if managed and find_nats_server() is None:
        warn("There is no nats-server on PATH, and `serve` needs it: install it with your package manager.")


def _serve(args: Args) -> None:
    from ...cloud.service import serve

    _fill_from_environment(args, args.parser)
    args.database = _database(args)  # so a folder from before `migrate` is refused, and not served from an empty file
    options: dict[str, Any] = {name: value for name in _SERVICE_OPTIONS if (value := getattr(args, name)) is not None}
    with ExitStack() as stack:
        stack.enter_context(_logging(args.log_format or "text", args.log_level or "info"))
        aggregator = stack.enter_context(_open(args))
        if args.http is not None:
            from ...inspector import create_app, load_token
            from ...inspector.access import check_token

            token = options["token"] = load_token(args.folder)
            if for_metrics := os.environ.get("FLOWSTATE_METRICS_TOKEN", "").strip():
                options["metrics_token"] = check_token(for_metrics, "FLOWSTATE_METRICS_TOKEN")
            # On a connection of its own, so that a slow page does not hold up the devices.
            options["app"] = create_app(stack.enter_context(_open(args)), token)
            logging.getLogger("flowstate.cloud").info(
                "the inspector is at / of the HTTP address; `flowstate ui %s --token` prints its token",
                shlex.quote(args.folder),
            )
        serve(aggregator, **options)


def _open(args: Args) -> Aggregator:
    from ...cloud import Aggregator

    if args.database is None or not is_aggregator(args.folder):
        return open_aggregator(args.folder)
    return Aggregator(args.folder, database=args.database)


@contextmanager
def _logging(form: str, level: str) -> Iterator[None]:
    from ...cloud.serving.logs import JsonFormatter

    ours = logging.getLogger("flowstate")
    with ExitStack() as stack:
        stack.callback(ours.setLevel, ours.level)
        if form == "json":  # at the root, so that no library writes a line of another shape
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(JsonFormatter())
            logging.root.addHandler(handler)
            stack.callback(logging.root.removeHandler, handler)
        else:
            stack.enter_context(send_logs_to_stderr())
        ours.setLevel(level.upper())
        yield


def _invite(args: Args) -> None:
    allow = tuple(args.allow or ["*"])
    with open_aggregator(args.folder) as aggregator:
        token = aggregator.invite(
            allow=allow, uses=args.uses, expires_s=args.expires, may_erase=args.may_erase, nats=args.nats
        )
    if args.json:
        say_json({"token": token})
    else:
        say(token)


def _backup(args: Args) -> None:
    from ...cloud import backup

    with open_aggregator(args.folder, with_data=True) as aggregator:
        copied = backup(aggregator, args.out, key=not args.no_key)
    if args.json:
        say_json(vars(copied))
    else:
        say(f"Copied {_amounts(copied)} to {args.out}.")
        say("Put fleet.key there to open it." if args.no_key else "It holds the fleet's key: keep it as safe as that.")


def _migrate(args: Args) -> None:
    from ...cloud.copying import migrate

    if (database := _database(args)) is None:
        raise Mistake("there is no database to move to", "give --database URL, or set FLOWSTATE_DATABASE")
    copied = migrate(args.folder, database, empty=args.empty)
    if args.json:
        say_json(vars(copied))
    elif args.empty:
        say("Made empty tables. Serve the fleet, and its devices refill them.")
    else:
        say(f"Moved {_amounts(copied)} to PostgreSQL, and verified them there.")


def _amounts(copied: Copied) -> str:
    return f"{plural(copied.nodes, 'node')}, {plural(copied.flows, 'flow')} and {plural(copied.devices, 'device')}"


def _changes(args: Args) -> None:
    from ...cloud.feed import MAX_PAGE

    cursor = args.after
    # Only a watch ends well by a signal: a list that is cut short must not exit with 0.
    stopping = until_stopped() if args.watch else nullcontext(Stop())
    with open_aggregator(args.folder, with_data=True) as aggregator, stopping as stop:
        while not stop.asked:
            page = aggregator.changes(cursor, limit=MAX_PAGE)
            for change in page:
                if args.json:
                    say_json(change.to_json(), stream=True)
                else:
                    state = "+".join(head[:12] for head in change.state.split("+"))
                    say(
                        "  ".join([change.cursor, change.kind, change.flow, change.branch, change.author, state]),
                        flush=True,
                    )
                cursor = change.cursor
            if not page and (not args.watch or stop.wait(_WATCH_S)):
                return
