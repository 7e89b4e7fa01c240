"""`flowstate cloud`: the commands of whoever runs the aggregator."""

from __future__ import annotations

import shlex
from pathlib import Path

from .arguments import Args, Commands, count, duration
from .folders import is_device, open_aggregator
from .mistakes import Mistake
from .output import say, say_json, send_logs_to_stderr, warn


def register(commands: Commands) -> None:
    cloud = commands.group(
        "cloud",
        "set up and run the aggregator: init, serve, invite",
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

    parser = cloud.add(
        "serve",
        _serve,
        "run the aggregator",
        details="It logs to standard error, and stops cleanly on Ctrl-C or SIGTERM.",
        example="flowstate cloud serve fleet --http 127.0.0.1:8080",
        json=False,
    )
    parser.add_folder("the aggregator's folder")
    parser.add_nats("the broker to use this time (default: the fleet's)")
    parser.add_argument("--http", metavar="HOST:PORT", help="answer /healthz at this address")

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


def _init(args: Args) -> None:
    from ..cloud.aggregator import Aggregator
    from ..cloud.broker import find_nats_server, free_port
    from ..sync.broker_client import redact

    if is_device(args.folder):
        raise Mistake(f"{args.folder} is a device's folder", "give the aggregator a folder of its own")
    if Path(args.folder, "fleet.key").exists():
        raise Mistake(
            f"{args.folder} holds a fleet already", "run it with `flowstate cloud serve`, or name a new folder"
        )
    managed = args.nats is None
    nats = f"nats://127.0.0.1:{free_port()}" if managed else args.nats
    with Aggregator.create(args.folder, nats=nats, managed=managed) as aggregator:
        fleet = aggregator.fleet
    if args.json:
        say_json({"fleet": fleet, "nats": redact(nats), "managed": managed})
    else:
        folder = shlex.quote(args.folder)
        say(f"Created fleet {fleet:.8} in {args.folder}. Back up fleet.key: without it every device must join again.")
        say(f"Broker: {redact(nats)}{', started by `serve`, for devices on this machine only' if managed else ''}.")
        say(f"Next: flowstate cloud serve {folder}")
        say(f"Then: flowstate cloud invite {folder}")
    if managed and find_nats_server() is None:
        warn("There is no nats-server on PATH, and `serve` needs it: install it with your package manager.")


def _serve(args: Args) -> None:
    from ..cloud.service import serve

    with send_logs_to_stderr(), open_aggregator(args.folder) as aggregator:
        serve(aggregator, nats=args.nats, http=args.http)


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
