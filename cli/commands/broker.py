"""`flowstate cloud broker-config`: the configuration of a nats-server that the user runs."""

from __future__ import annotations

import logging
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from ...cloud.broker.folder import BrokerFolder, Needs
from ...cloud.broker.roster import Roster, update_roster
from ...proto.errors import FlowStateError
from ...sync.nats.address import parse_url
from ..arguments import FOLDER, FileName, aggregator_argument, duration, nats_option
from ..command import command
from ..display.output import plural, say, say_json, send_logs_to_stderr, warn
from ..errors import CommandError
from ..folders import open_aggregator
from ..signals import until_stopped

WATCH_S = 1.0
RELOAD_S = 120
MAX_RETRY_S = 60.0


@dataclass(frozen=True)
class _Flags:
    out: str | None
    nats: str | None
    listen: str | None
    cert: Path | None
    key: Path | None
    leaves: bool
    site: str | None
    hub: str | None
    remove_site: str | None
    recover: int | None
    watch: bool
    reload: str | None
    as_json: bool


@command(
    "flowstate cloud broker-config fleet nats --watch --reload 'systemctl reload nats-server'",
    "flowstate cloud broker-config fleet depot --site depot --nats tls://depot.example.com:4222",
)
@aggregator_argument
@click.argument("out", required=False, type=FOLDER, help="the folder to write; --remove-site and --recover do without")
@nats_option(help="this broker's address as devices see it (default: the fleet's)")
@click.option("--listen", metavar="HOST:PORT", help="where it listens (default: at that address)")
@click.option("--cert", metavar="FILE", type=FileName(path_type=Path), help="your own certificate chain, in PEM")
@click.option("--key", metavar="FILE", type=FileName(path_type=Path), help="its private key (default: in that file)")
@click.option("--leaves", is_flag=True, help="accept sites' leaf nodes, at the port plus 3200")
@click.option("--site", metavar="NAME", help="write the leaf node of this site, and add it to the fleet")
@click.option("--hub", metavar="URL", help="the fleet's broker as the site sees it (default: the fleet's)")
@click.option("--remove-site", metavar="NAME", help="take away a site's login for good")
@click.option(
    "--recover",
    metavar="DURATION",
    type=lambda text: 0 if text == "off" else duration(text),
    help="for this long, let in devices that the fleet has forgotten: such as 30d, or off",
)
@click.option("--watch", is_flag=True, help="keep the folder up to date, until Ctrl-C or SIGTERM")
@click.option(
    "--reload", metavar="COMMAND", help=f"a shell command to run now and after each change, for {RELOAD_S} s at most"
)
def broker_config(folder: str, **given: Any) -> None:
    """It lists the fleet's devices and invitations, so write it again when they change, or leave --watch running.
    Several addresses make a cluster, with one file for each server."""
    flags = _Flags(**given)

    _check_flags(flags)
    with send_logs_to_stderr(), open_aggregator(folder) as aggregator:
        if flags.out is None:
            logins, now = aggregator.internal.logins(), time.time()
            _report(flags, None, update_roster(aggregator.folder, logins, now, lambda old: _edited(old, flags)), None)
            return
        url = flags.nats or aggregator.nats
        if flags.site is not None and aggregator.managed and parse_url(flags.hub or aggregator.nats)[0].scheme != "tls":
            raise CommandError(
                "the fleet's own broker serves only this machine", "see --listen of `flowstate cloud serve`"
            )
        if Path(flags.out).resolve() in (aggregator.folder.resolve(), aggregator.folder.resolve() / "broker"):
            raise CommandError(f"{flags.out} is the aggregator's own", "give the broker a folder of its own")
        certificate = None if flags.cert is None else (flags.cert, flags.key or flags.cert)
        broker = BrokerFolder(
            aggregator,
            flags.out,
            url,
            listen=flags.listen,
            leaves=flags.leaves,
            site=flags.site,
            hub=flags.hub,
            certificate=certificate,
        )
        was_written = any((broker.path / name).exists() for name in broker.binds)

        def edit(roster: Roster) -> Roster:
            broker.check(roster := _edited(roster, flags))
            return roster

        roster = update_roster(aggregator.folder, aggregator.internal.logins(), time.time(), edit)
        needs = broker.refresh()
        _report(flags, broker, roster, needs if was_written else None)
        if any(address.scheme != "tls" for address in parse_url(url)):
            warn("The address starts with nats://, so devices would also accept a broker without TLS: use tls://.")
        if roster.sites and flags.site is None and not flags.leaves:
            warn("The fleet has sites, and without --leaves this broker does not accept them.")
        if flags.watch:
            _watch(broker, flags.reload)
        elif flags.reload is not None and (failure := _run(flags.reload)):
            raise CommandError(f"the files are written, but {failure}", "reload the broker yourself")


def _check_flags(flags: _Flags) -> None:
    describes_files = (
        flags.watch or flags.leaves or any((flags.nats, flags.listen, flags.cert, flags.site, flags.reload))
    )
    if flags.out is None and (describes_files or (flags.remove_site is None and flags.recover is None)):
        raise CommandError("OUT is missing", "name the folder to write")
    if flags.key is not None and flags.cert is None:
        raise CommandError("--key goes with --cert", "name both, or neither for a certificate from the fleet key")
    if flags.site is None and flags.hub is not None:
        raise CommandError("--hub goes with --site", "for the fleet's own broker, the address is --nats")
    if flags.site is not None and flags.nats is None:
        raise CommandError("a site has an address of its own", "add --nats tls://HOST:PORT, as its devices see it")
    if flags.site is not None and (flags.leaves or flags.remove_site is not None):
        raise CommandError("--leaves and --remove-site are for the fleet's broker, not a site's", "leave out --site")


def _edited(roster: Roster, flags: _Flags) -> Roster:
    if flags.site is not None:
        roster = roster.with_site(flags.site)
    if flags.remove_site is not None:
        roster = roster.without_site(flags.remove_site)
    if flags.recover is not None:
        roster = replace(roster, recovery_until=flags.recover and int(time.time()) + flags.recover)
    return roster


def _report(flags: _Flags, folder: BrokerFolder | None, roster: Roster, needs: Needs | None) -> None:
    """`needs` is None for a new folder."""
    counts = {"devices": len(roster.devices), "invitations": len(roster.invitations), "sites": len(roster.sites)}
    advice = None if folder is None else "start" if needs is None else needs.name.lower()
    if flags.as_json:
        configs = [] if folder is None else [str(folder.path / name) for name in folder.binds]
        say_json({"configs": configs, **counts, "recovery": roster.recovery_until > 0, "needs": advice}, stream=True)
        return
    say("Logins: {}, {} and {}.".format(*(plural(number, what[:-1]) for what, number in counts.items())))
    if roster.recovery_until:
        say(time.strftime("The recovery login is open until %Y-%m-%dT%H:%M:%SZ.", time.gmtime(roster.recovery_until)))
    if folder is not None and advice in ("start", "restart"):
        out = shlex.quote(str(flags.out))
        for name, bind in folder.binds.items():
            say(f"{advice.capitalize()} the server for {bind}: cd {out} && nats-server -c {name}")
        if advice == "restart":
            say("Until then it may refuse every reload.")
    elif advice == "reload":
        say(f"Rewrote {flags.out}." + (" A running server takes the change on SIGHUP." if flags.reload is None else ""))
    elif advice == "nothing":
        say(f"{flags.out} was up to date.")
    if needs is None and flags.site is not None:
        say("`serve` lets the site into its own broker. One that you run needs --leaves, and its new logins.")
    elif folder is None:
        say("`serve` and --watch pass this on to the fleet's broker. Without either, write its configuration again.")


def _watch(folder: BrokerFolder, reload: str | None) -> None:
    sys.stdout.flush()
    log = logging.getLogger("flowstate.cloud")
    due_at: float | None = 0.0  # an earlier run may have written the files and never reloaded
    delay_s, last_error = WATCH_S, ""
    with until_stopped() as stop:
        while not stop.asked:
            try:
                if needs := folder.refresh():
                    due_at = due_at or 0.0
                    log.info("rewrote %s", folder.path)
                if needs == Needs.RESTART:
                    log.warning("a site was removed: restart the broker to end its connection")
                last_error = ""
            except FlowStateError as error:
                if last_error != str(error):
                    log.error("%s; trying again", last_error := str(error))
            if reload is not None and due_at is not None and time.monotonic() >= due_at:
                if failure := _run(reload):
                    log.error("%s; trying again in %g s", failure, delay_s)
                    due_at, delay_s = time.monotonic() + delay_s, min(2 * delay_s, MAX_RETRY_S)
                else:
                    due_at, delay_s = None, WATCH_S
            stop.wait(WATCH_S)


def _run(line: str) -> str | None:
    """What went wrong, if anything. The command is not quoted: it may hold a password."""
    try:
        status = subprocess.run(line, shell=True, stdin=subprocess.DEVNULL, stdout=2, timeout=RELOAD_S).returncode
    except subprocess.TimeoutExpired:
        return f"the --reload command took over {RELOAD_S} s"
    return f"the --reload command ended with status {status}" if status else None
