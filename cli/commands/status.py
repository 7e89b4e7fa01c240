"""`flowstate status` and `verify`: the condition of a whole folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...edge import Replica
from ...sync.nats.address import redact
from ..arguments import (
    folder_argument,
)
from ..command import command
from ..display.output import Piece, Styled, format_names, format_time, plural, say, say_json, say_table
from ..display.progress import Progress
from ..folders import open_either
from .devices import device_to_json

if TYPE_CHECKING:
    from ...cloud import Aggregator


@command("flowstate status robot-1")
@folder_argument()
def status(folder: str, as_json: bool) -> None:
    """It does not use the broker."""
    with open_either(folder) as holder:
        if isinstance(holder, Replica):
            _device_status(holder, as_json)
        else:
            _aggregator_status(holder, as_json)


def _device_status(replica: Replica, as_json: bool) -> None:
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
                "revoked": status.revoked,
                "cloned": status.cloned,
                "peers": status.peers,
                "unsent_chunks": status.unsent_chunks,
                "awaited_chunks": status.awaited_chunks,
                "held_back": status.held_back,
            }
        )
        return
    waiting = sum(status.unacknowledged.values())
    rows: list[list[Piece]] = [
        ["device", f"{status.name or '(not joined)'}, key {status.key:.8}"],
        ["fleet", f"{status.fleet:.8} at {nats}" if status.fleet else "none yet; see `flowstate join --help`"],
        ["holds", f"{plural(status.flows, 'flow')}, {plural(status.nodes, 'node')}"],
        ["last sync", format_time(status.last_sync)],
    ]
    if status.revoked:
        rows.append(["revoked", Styled("get a new invitation, and run `flowstate rekey DIR TOKEN`", "red")])
    if status.cloned:
        advice = "its key is in use in two places; give the copy `flowstate rekey DIR TOKEN --name NAME`"
        rows.append(["cloned", Styled(advice, "red")])
    if status.last_error:
        rows.append(["last error", Styled(status.last_error, "red")])
    if status.held_back:
        waiting_for = f"{format_names(status.held_back)}: late work waits for the aggregator"
        rows.append(["held back", Styled(waiting_for, "yellow")])
    if status.peers:
        rows.append(["peers", format_names(status.peers)])
    if status.unsent_chunks or status.awaited_chunks:
        pending = f"{plural(status.unsent_chunks, 'chunk')} to send, {status.awaited_chunks:,} to receive"
        rows.append(["tensors", Styled(pending, "yellow")])
    rows.append(["unacknowledged", Styled(plural(waiting, "node"), "yellow" if waiting else "green")])
    say_table(rows)
    say_table(([flow, f"{number:,}"] for flow, number in sorted(status.unacknowledged.items())), indent="  ")


def _aggregator_status(aggregator: Aggregator, as_json: bool) -> None:
    nats, flows, devices = redact(aggregator.nats), len(aggregator.flows()), aggregator.devices()
    restore = aggregator.restore_status()
    if as_json:
        say_json(
            {
                "role": "aggregator",
                "fleet": aggregator.fleet,
                "nats": nats,
                "managed": aggregator.managed,
                "database": aggregator.database_path,
                "flows": flows,
                "devices": list(map(device_to_json, devices)),
                "restore": restore and vars(restore) | {"noticed": restore.noticed.isoformat()},
            }
        )
        return
    revoked = sum(device.revoked for device in devices)
    counts = {
        "behind": sum(bool(device.backlog) and not device.revoked for device in devices),
        "cloned": sum(device.cloned for device in devices),
        "revoked": revoked,
    }
    members = [plural(len(devices) - revoked, "member"), *(f"{n:,} {what}" for what, n in counts.items() if n)]
    say_table(
        [
            ["aggregator", f"of fleet {aggregator.fleet:.8}"],
            ["broker", f"{nats}{', started by `flowstate cloud serve`' if aggregator.managed else ''}"],
            ["database", aggregator.database_path],
            ["holds", plural(flows, "flow")],
            ["devices", f"{', '.join(members)}; see `flowstate cloud devices`" if devices else "none yet"],
            *([["held", str(restore)]] if restore else []),
        ]
    )


@command("flowstate verify robot-1")
@folder_argument()
def verify(folder: str, as_json: bool) -> None:
    """If anything was altered, it names it and exits with 4."""
    with open_either(folder) as holder, Progress("verifying") as progress:
        nodes, flows = holder.verify(progress=progress.update), len(holder.flows())
    if as_json:
        say_json({"nodes": nodes, "flows": flows})
    else:
        say(f"Verified {plural(nodes, 'node')} in {plural(flows, 'flow')}.")
