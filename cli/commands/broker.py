"""`flowstate cloud broker-config`: the configuration of a nats-server that the user runs."""

from __future__ import annotations

import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..arguments import Args, Commands, duration, folder_name
from ..display.output import plural, say, say_json, send_logs_to_stderr, warn
from ..folders import open_aggregator
from ..mistakes import Mistake

if TYPE_CHECKING:
    from ...cloud.broker.folder import BrokerFolder, Needs
    from ...cloud.broker.roster import Roster

WATCH_S = 1.0
RELOAD_S = 120
MAX_RETRY_S = 60.0


def register(commands: Commands) -> None:
    parser = commands.subgroup("cloud").add(
        "broker-config",
        _broker_config,
        "write a nats-server's configuration, with TLS and logins",
        details="It lists the fleet's devices and invitations, so write it again when they change, or leave\n"
        "--watch running. Several addresses make a cluster, with one file for each server.",
        example="flowstate cloud broker-config fleet nats --watch --reload 'systemctl reload nats-server'\n"
        "flowstate cloud broker-config fleet depot --site depot --nats tls://depot.example.com:4222",
    )
    parser.add_folder("the aggregator's folder")
    parser.add_argument(
        "out",
        metavar="OUT",
        nargs="?",
        type=folder_name,
        help="the folder to write, made if it is missing; --remove-site and --recover do without",
    )
    parser.add_nats("this broker's address as devices see it (default: the fleet's)")
    parser.add_argument("--listen", metavar="HOST:PORT", help="where it listens (default: at that address)")
    parser.add_argument("--cert", metavar="FILE", type=Path, help="your own certificate chain, in PEM")
    parser.add_argument("--key", metavar="FILE", type=Path, help="its private key (default: in the same file)")
    parser.add_argument("--leaves", action="store_true", help="accept sites' leaf nodes, at the port plus 3200")
    parser.add_argument("--site", metavar="NAME", help="write the leaf node of this site, and add it to the fleet")
    parser.add_argument("--hub", metavar="URL", help="the fleet's broker as the site sees it (default: the fleet's)")
    parser.add_argument("--remove-site", metavar="NAME", help="take away a site's login for good")
    parser.add_argument(
        "--recover",
        metavar="DURATION",
        type=lambda text: 0 if text == "off" else duration(text),
        help="for this long, let in devices that the fleet has forgotten: such as 30d, or off",
    )
    parser.add_argument("--watch", action="store_true", help="keep the folder up to date, until Ctrl-C or SIGTERM")
    parser.add_argument("--reload", metavar="COMMAND", help="a shell command to run now, and after each change")


def _broker_config(args: Args) -> None:
    from ...cloud.broker.folder import BrokerFolder
    from ...cloud.broker.roster import update_roster
    from ...sync.nats.address import parse_url

    _check_flags(args)
    with send_logs_to_stderr(), open_aggregator(args.folder) as aggregator:
        if args.out is None:
            logins, now = aggregator._logins(), time.time()
            _report(args, None, update_roster(aggregator.folder, logins, now, lambda old: _edited(old, args)), None)
            return
        url = args.nats or aggregator.nats
        if args.site is not None and aggregator.managed and parse_url(args.hub or aggregator.nats)[0].scheme != "tls":
            raise Mistake("the fleet's own broker serves only this machine", "see --listen of `flowstate cloud serve`")
        if Path(args.out).resolve() in (aggregator.folder.resolve(), aggregator.folder.resolve() / "broker"):
            raise Mistake(f"{args.out} is the aggregator's own", "give the broker a folder of its own")
        certificate = None if args.cert is None else (args.cert, args.key or args.cert)
        folder = BrokerFolder(
            aggregator,
            args.out,
            url,
            listen=args.listen,
            leaves=args.leaves,
            site=args.site,
            hub=args.hub,
            certificate=certificate,
        )
        was_written = any((folder.path / name).exists() for name in folder.binds)

        def edit(roster: Roster) -> Roster:
            folder.check(roster := _edited(roster, args))
            return roster

        roster = update_roster(aggregator.folder, aggregator._logins(), time.time(), edit)
        needs = folder.refresh()
        _report(args, folder, roster, needs if was_written else None)
        if any(address.scheme != "tls" for address in parse_url(url)):
            warn("The address starts with nats://, so devices would also accept a broker without TLS: use tls://.")
        if roster.sites and args.site is None and not args.leaves:
            warn("The fleet has sites, and without --leaves this broker does not accept them.")
        if args.watch:
            _watch(folder, args.reload)
        elif args.reload is not None and (failure := _run(args.reload)):
            raise Mistake(f"the files are written, but {failure}", "reload the broker yourself")


def _check_flags(args: Args) -> None:
    describes_files = args.watch or args.leaves or any((args.nats, args.listen, args.cert, args.site, args.reload))
    if args.out is None and (describes_files or (args.remove_site is None and args.recover is None)):
        raise Mistake("OUT is missing", "name the folder to write")
    if args.key is not None and args.cert is None:
        raise Mistake("--key goes with --cert", "name both, or neither for a certificate from the fleet key")
    if args.site is None and args.hub is not None:
        raise Mistake("--hub goes with --site", "for the fleet's own broker, the address is --nats")
    if args.site is not None and args.nats is None:
        raise Mistake("a site has an address of its own", "add --nats tls://HOST:PORT, as its devices see it")
    if args.site is not None and (args.leaves or args.remove_site is not None):
        raise Mistake("--leaves and --remove-site are for the fleet's broker, not a site's", "leave out --site")


def _edited(roster: Roster, args: Args) -> Roster:
    from dataclasses import replace

    if args.site is not None:
        roster = roster.with_site(args.site)
    if args.remove_site is not None:
        roster = roster.without_site(args.remove_site)
    if args.recover is not None:
        roster = replace(roster, recovery_until=args.recover and int(time.time()) + args.recover)
    return roster


def _report(args: Args, folder: BrokerFolder | None, roster: Roster, needs: Needs | None) -> None:
    """`needs` is None for a new folder."""
    counts = {"devices": len(roster.devices), "invitations": len(roster.invitations), "sites": len(roster.sites)}
    advice = None if folder is None else "start" if needs is None else needs.name.lower()
    if args.json:
        configs = [] if folder is None else [str(folder.path / name) for name in folder.binds]
        say_json({"configs": configs, **counts, "recovery": roster.recovery_until > 0, "needs": advice}, stream=True)
        return
    say("Logins: {}, {} and {}.".format(*(plural(number, what[:-1]) for what, number in counts.items())))
    if roster.recovery_until:
        say(time.strftime("The recovery login is open until %Y-%m-%dT%H:%M:%SZ.", time.gmtime(roster.recovery_until)))
    if folder is not None and advice in ("start", "restart"):
        for name, bind in folder.binds.items():
            say(f"{advice.capitalize()} the server for {bind}: cd {shlex.quote(args.out)} && nats-server -c {name}")
        if advice == "restart":
            say("Until then it may refuse every reload.")
    elif advice == "reload":
        say(f"Rewrote {args.out}." + (" A running server takes the change on SIGHUP." if args.reload is None else ""))
    elif advice == "nothing":
        say(f"{args.out} was up to date.")
    if needs is None and args.site is not None:
        say("`serve` lets the site into its own broker. One that you run needs --leaves, and its new logins.")
    elif folder is None:
        say("`serve` and --watch pass this on to the fleet's broker. Without either, write its configuration again.")


def _watch(folder: BrokerFolder, command: str | None) -> None:
    import logging

    from ...cloud.broker.folder import Needs
    from ...proto.errors import FlowStateError
    from ..signals import until_stopped

    sys.stdout.flush()
    log = logging.getLogger("flowstate.cloud")
    due_at: float | None = 0.0  # an earlier run may have written the files and never reloaded
    delay_s, complaint = WATCH_S, ""
    with until_stopped() as stop:
        while not stop.asked:
            try:
                if needs := folder.refresh():
                    due_at = due_at or 0.0
                    log.info("rewrote %s", folder.path)
                if needs == Needs.RESTART:
                    log.warning("a site was removed: restart the broker to end its connection")
                complaint = ""
            except FlowStateError as error:
                if complaint != str(error):
                    log.error("%s; trying again", complaint := str(error))
            if command is not None and due_at is not None and time.monotonic() >= due_at:
                if failure := _run(command):
                    log.error("%s; trying again in %g s", failure, delay_s)
                    due_at, delay_s = time.monotonic() + delay_s, min(2 * delay_s, MAX_RETRY_S)
                else:
                    due_at, delay_s = None, WATCH_S
            stop.wait(WATCH_S)


def _run(command: str) -> str | None:
    """What went wrong, if anything. The command is not quoted: it may hold a password."""
    import subprocess

    try:
        status = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, stdout=2, timeout=RELOAD_S).returncode
    except subprocess.TimeoutExpired:
        return f"the --reload command took over {RELOAD_S} s"
    return f"the --reload command ended with status {status}" if status else None
