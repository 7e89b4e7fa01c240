"""`flowstate cloud`: the commands of whoever runs the aggregator."""

from __future__ import annotations

import logging
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click

from ...cloud import Aggregator, Copied, copying
from ...cloud.broker.process import find_nats_server, free_port, listen_url
from ...cloud.feed import MAX_PAGE
from ...proto.invitations import check_rights
from ...sync.nats.address import redact
from ..arguments import COUNT, FOLDER, aggregator_argument, duration, folder_argument, nats_option
from ..command import command
from ..display.output import plural, say, say_json, send_logs_to_stderr, warn
from ..errors import CommandError
from ..folders import is_aggregator, is_device, open_aggregator
from ..signals import Stop, until_stopped

_WATCH_S = 0.25


class _Setting(click.Option):
    """A flag that the environment can give instead: FLOWSTATE_LOG_FORMAT for --log-format."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.envvar, self.show_envvar = f"FLOWSTATE_{self.name.upper()}", True

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return (super().resolve_envvar_value(ctx) or "").strip() or None


_setting = partial(click.option, cls=_Setting)
_database_option = partial(click.option, "--database", metavar="URL", envvar="FLOWSTATE_DATABASE", show_envvar=True)


@command("flowstate cloud init fleet", "flowstate cloud init fleet --nats tls://nats.example.com:4222")
@folder_argument("the aggregator's folder, made if it is missing")
@nats_option(help="a broker that you run, and that the devices can reach")
@click.option(
    "--listen", metavar="HOST:PORT", help="run the fleet's own broker for other machines, which reach it here"
)
@_database_option(help="keep the data in PostgreSQL, not in SQLite")
def init(folder: str, nats: str | None, listen: str | None, database: str | None, as_json: bool) -> None:
    """Without --nats or --listen, `serve` starts a broker for this machine only. Back up DIR/fleet.key: without it
    every device must join again."""
    if is_device(folder):
        raise CommandError(f"{folder} is a device's folder", "give the aggregator a folder of its own")
    if Path(folder, "fleet.key").exists():
        raise CommandError(
            f"{folder} holds a fleet already", "run it with `flowstate cloud serve`, or name a new folder"
        )
    if nats is not None and listen is not None:
        raise CommandError("--nats names a broker that you run, and --listen one that `serve` runs", "give one of them")
    managed = nats is None
    # On loopback too, or every user of this machine could read what passes.
    nats = nats or listen_url(f"127.0.0.1:{free_port()}" if listen is None else listen)
    with Aggregator.create(folder, nats=nats, managed=managed, database=database) as aggregator:
        fleet, where = aggregator.fleet, aggregator.database_path
    if as_json:
        say_json({"fleet": fleet, "nats": redact(nats), "managed": managed, "database": database and where})
    else:
        quoted = shlex.quote(folder)
        reach = "with TLS and logins" if listen else "for devices on this machine only"
        say(f"Created fleet {fleet:.8} in {folder}. Back up fleet.key: without it every device must join again.")
        say(f"Broker: {redact(nats)}{f', started by `serve`, {reach}' if managed else ''}.")
        if database:
            say(f"Database: {where}.")
        say(f"Next: flowstate cloud serve {quoted}")
        say(f"Then: flowstate cloud invite {quoted}")
    if managed and find_nats_server() is None:
        warn("There is no nats-server on PATH, and `serve` needs it: install it with your package manager.")


@command("flowstate cloud serve fleet --http 127.0.0.1:8080", json=False)
@aggregator_argument
@nats_option(cls=_Setting, help="the broker to use this time (default: the fleet's)")
@_setting("--listen", metavar="HOST:PORT", help="where the fleet's own broker listens (default: at its address)")
@_database_option(help="PostgreSQL as this machine sees it (default: the fleet's)")
@_setting("--http", metavar="HOST:PORT", help="serve health, metrics and the inspector at this address")
@_setting("--requests-per-s", metavar="N", type=COUNT, help="each device's limit (default: 500)")
@_setting("--bytes-per-s", metavar="N", type=COUNT, help="each device's limit (default: 67108864)")
@_setting("--log-format", type=click.Choice(["text", "json"], False), help="the log's form (default: text)")
@_setting(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], False),
    help="the least that is logged (default: info)",
)
def serve(folder: str, database: str | None, log_format: str | None, log_level: str | None, **settings: Any) -> None:
    """It logs to standard error, and stops cleanly on Ctrl-C or SIGTERM."""
    from ...cloud import service

    def open_folder() -> Aggregator:
        # With the URL, a folder from before `migrate` is refused, and not served from an empty file.
        return (
            Aggregator(folder, database=database)
            if database is not None and is_aggregator(folder)
            else open_aggregator(folder)
        )

    options = {name: value for name, value in settings.items() if value is not None}
    with ExitStack() as stack:
        stack.enter_context(_logging(log_format or "text", log_level or "info"))
        aggregator = stack.enter_context(open_folder())
        if "http" in options:
            from ...inspector import create_app, load_token
            from ...inspector.access import check_token

            token = options["token"] = load_token(folder)
            if for_metrics := os.environ.get("FLOWSTATE_METRICS_TOKEN", "").strip():
                options["metrics_token"] = check_token(for_metrics, "FLOWSTATE_METRICS_TOKEN")
            # On a connection of its own, so that a slow page does not hold up the devices.
            options["app"] = create_app(stack.enter_context(open_folder()), token)
            logging.getLogger("flowstate.cloud").info(
                "the inspector is at / of the HTTP address; `flowstate ui %s --token` prints its token",
                shlex.quote(folder),
            )
        service.serve(aggregator, **options)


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


@command("flowstate cloud invite fleet --allow 'site-a/*' --uses 20 --expires 12h")
@aggregator_argument
@click.option(
    "--allow",
    metavar="PATTERN",
    multiple=True,
    help="flows that the device may read and write (default: all, without --read)",
)
@click.option("--read", metavar="PATTERN", multiple=True, help="flows that the device may only read")
@click.option("--uses", metavar="N", type=COUNT, default=1, help="how many devices may join")
@click.option(
    "--expires", metavar="DURATION", type=duration, default="7d", help="how long it lasts, such as 30m or 12h"
)
@click.option("--may-erase", is_flag=True, help="certify the device to erase what others wrote")
@nats_option(help="the broker's address as the device sees it (default: the fleet's)")
def invite(
    folder: str,
    allow: Sequence[str],
    read: Sequence[str],
    uses: int,
    expires: int,
    may_erase: bool,
    nats: str | None,
    as_json: bool,
) -> None:
    """The token is a secret. What it grants goes to standard error. The aggregator need not be running."""
    writable, read = check_rights(allow or None, read, may_erase)
    with open_aggregator(folder) as aggregator:
        token = aggregator.invite(writable, read=read, uses=uses, expires_s=expires, may_erase=may_erase, nats=nats)
    if as_json:
        say_json(
            {
                "token": token,
                "allow": writable,
                "read": read,
                "may_erase": may_erase,
                "uses": uses,
                "expires_s": expires,
            }
        )
    else:
        say(token)
        rights = {"read and write": writable, "erase others' data in": writable * may_erase, "read": read}
        granted = (
            f"{verb} {', '.join('every flow' if one == '*' else repr(one) for one in to)}"
            for verb, to in rights.items()
            if to
        )
        until = (datetime.now(UTC) + timedelta(seconds=min(expires, 10**11))).strftime("%Y-%m-%d %H:%M UTC")
        warn(f"Until {until}, {plural(uses, 'device')} may join with it, to {' and to '.join(granted)}.")


@command("flowstate cloud backup fleet backups/monday")
@aggregator_argument
@click.argument("out", type=FOLDER, help="the folder to make")
@click.option("--no-key", is_flag=True, help="leave out fleet.key, without which it cannot be opened")
def backup(folder: str, out: str, no_key: bool, as_json: bool) -> None:
    """The aggregator may be running. The copy is a fleet's folder on SQLite: serve it, or migrate it."""
    with open_aggregator(folder, with_data=True) as aggregator:
        copied = copying.backup(aggregator, out, key=not no_key)
    if as_json:
        say_json(vars(copied))
    else:
        say(f"Copied {_amounts(copied)} to {out}.")
        say("Put fleet.key there to open it." if no_key else "It holds the fleet's key: keep it as safe as that.")


@command("flowstate cloud migrate fleet --database postgresql://flowstate@db.example.com/flowstate")
@aggregator_argument
@_database_option(help="where to")
@click.option("--empty", is_flag=True, help="the data is lost: make tables for the devices to refill")
def migrate(folder: str, database: str | None, empty: bool, as_json: bool) -> None:
    """Stop the aggregator first. Devices notice nothing."""
    if database is None:
        raise CommandError("there is no database to move to", "give --database URL, or set FLOWSTATE_DATABASE")
    copied = copying.migrate(folder, database, empty=empty)
    if as_json:
        say_json(vars(copied))
    elif empty:
        say("Made empty tables. Serve the fleet, and its devices refill them.")
    else:
        say(f"Moved {_amounts(copied)} to PostgreSQL, and verified them there.")


def _amounts(copied: Copied) -> str:
    return f"{plural(copied.nodes, 'node')}, {plural(copied.flows, 'flow')} and {plural(copied.devices, 'device')}"


@command("flowstate cloud changes fleet --watch --json")
@aggregator_argument
@click.option("--after", "cursor", metavar="CURSOR", help="start after this change (default: at the first)")
@click.option("--watch", is_flag=True, help="wait for more, until Ctrl-C or SIGTERM")
def changes(folder: str, cursor: str | None, watch: bool, as_json: bool) -> None:
    """Each line is a cursor, kind, flow, branch, author and the state to read. Keep the last cursor that you have dealt
    with, and go on with --after."""
    # Only a watch ends well by a signal: a list that is cut short must not exit with 0.
    stopping = until_stopped() if watch else nullcontext(Stop())
    with open_aggregator(folder, with_data=True) as aggregator, stopping as stop:
        while not stop.asked:
            page = aggregator.changes(cursor, limit=MAX_PAGE)
            for change in page:
                if as_json:
                    say_json(change.to_json(), stream=True)
                else:
                    state = "+".join(head[:12] for head in change.state.split("+"))
                    say(
                        "  ".join([change.cursor, change.kind, change.flow, change.branch, change.author, state]),
                        flush=True,
                    )
                cursor = change.cursor
            if not page and (not watch or stop.wait(_WATCH_S)):
                return
