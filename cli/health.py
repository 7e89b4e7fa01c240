"""The commands that say how a whole folder stands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .arguments import Args, Commands
from .folders import open_either
from .output import Piece, Styled, plural, say, say_json, say_table
from .progress import Progress

if TYPE_CHECKING:
    from ..cloud.aggregator import Aggregator
    from ..edge import Replica


def register(commands: Commands) -> None:
    parser = commands.add(
        "status",
        _status,
        "print what a device has yet to sync, or an aggregator's devices",
        example="flowstate status robot-1",
    )
    parser.add_folder()
    parser = commands.add(
        "verify", _verify, "check every stored node's hash and signature", example="flowstate verify robot-1"
    )
    parser.add_folder()


def _status(args: Args) -> None:
    from ..edge import Replica

    with open_either(args.folder) as holder:
        if isinstance(holder, Replica):
            _device_status(holder, args.json)
        else:
            _aggregator_status(holder, args.json)


def _device_status(replica: Replica, as_json: bool) -> None:
    from ..sync.broker_client import redact

    status = replica.status()
    nats = status.nats and redact(status.nats)
    if as_json:
        say_json(
            {
                "role": "device",
                "name": status.name,
                "key": status.key,
                "fleet": status.fleet,
                "nats": nats,
                "flows": status.flows,
                "nodes": status.nodes,
                "unacknowledged": status.unacknowledged,
                "last_sync": status.last_sync and status.last_sync.isoformat(),
                "last_error": status.last_error,
            }
        )
        return
    waiting = sum(status.unacknowledged.values())
    rows: list[list[Piece]] = [
        ["device", f"{status.name or '(not joined)'}, key {status.key:.8}"],
        ["fleet", f"{status.fleet:.8} at {nats}" if status.fleet else "none yet; see `flowstate join --help`"],
        ["holds", f"{plural(status.flows, 'flow')}, {plural(status.nodes, 'node')}"],
        ["last sync", f"{status.last_sync:%Y-%m-%dT%H:%M:%SZ}" if status.last_sync else "never"],
    ]
    if status.last_error:
        rows.append(["last error", Styled(status.last_error, "red")])
    rows.append(["unacknowledged", Styled(plural(waiting, "node"), "yellow" if waiting else "green")])
    say_table(rows)
    say_table(([flow, f"{number:,}"] for flow, number in sorted(status.unacknowledged.items())), indent="  ")


def _aggregator_status(aggregator: Aggregator, as_json: bool) -> None:
    from ..sync.broker_client import redact

    nats, flows, devices = redact(aggregator.nats), len(aggregator.flows()), aggregator.devices()
    if as_json:
        say_json(
            {
                "role": "aggregator",
                "fleet": aggregator.fleet,
                "nats": nats,
                "managed": aggregator.managed,
                "flows": flows,
                "devices": [{"name": d.name, "key": d.key, "allow": list(d.allow)} for d in devices],
            }
        )
        return
    say_table(
        [
            ["aggregator", f"of fleet {aggregator.fleet:.8}"],
            ["broker", f"{nats}{', started by `flowstate cloud serve`' if aggregator.managed else ''}"],
            ["holds", plural(flows, "flow")],
            ["devices", f"{len(devices):,}"],
        ]
    )
    say_table(([d.name, f"key {d.key:.8}", f"allowed {' '.join(d.allow)}"] for d in devices), indent="  ")


def _verify(args: Args) -> None:
    with open_either(args.folder) as holder, Progress("verifying"):
        nodes, flows = holder.verify(), len(holder.flows())
    if args.json:
        say_json({"nodes": nodes, "flows": flows})
    else:
        say(f"Verified {plural(nodes, 'node')} in {plural(flows, 'flow')}.")
