"""`flowstate cloud devices`, `revoke`, `readmit` and `confirm`: who is in the fleet. The aggregator may be running."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from ..arguments import (
    aggregator_argument,
)
from ..command import command
from ..completion import complete_devices, complete_flows
from ..display.output import Piece, Styled, describe_rights, format_time, plural, say, say_json, say_table, warn
from ..errors import CommandError
from ..folders import open_aggregator

if TYPE_CHECKING:
    from ...cloud import Aggregator, Device

_device_argument = click.argument(
    "name",
    metavar="DEVICE",
    shell_complete=complete_devices,
    help="the device's name, or the first 8 or more digits of its key",
)


@command("flowstate cloud devices fleet")
@aggregator_argument
def devices(folder: str, as_json: bool) -> None:
    """A device's backlog is the nodes that it had yet to send at its last report."""
    with open_aggregator(folder, with_data=True) as aggregator:
        listed = [(device, _set_aside(aggregator, device)) for device in aggregator.devices()]
        if restore := aggregator.restore_status():
            warn(f"Note that {restore}.")
    if as_json:
        say_json([device_to_json(device) | {"set_aside": aside} for device, aside in listed])
        return
    if not listed:
        warn("No devices. `flowstate cloud invite` prints a token with which one can join.")
        return
    say_table(
        (
            [
                Styled(device.name, "cyan"),
                device.key[:8],
                format_time(device.last_contact),
                "-" if device.backlog is None else f"{device.backlog:,}",
                describe_rights(device.allow, device.read, device.may_erase),
                _standing(device, aside),
            ]
            for device, aside in listed
        ),
        header=["DEVICE", "KEY", "LAST CONTACT", "BACKLOG", "ALLOWED", "STANDING"],
    )
    if any(device.cloned for device, _ in listed):
        warn("A cloned key writes from two places: give the copy `flowstate rekey --name NAME`, or revoke the key.")
    if any(aside for _, aside in listed):
        warn("`flowstate cloud readmit DIR DEVICE --dry-run` lists the work that is set aside.")


def _set_aside(aggregator: Aggregator, device: Device) -> dict[str, int]:
    return aggregator.set_aside(device.key) if device.revoked else {}


def _standing(device: Device, aside: dict[str, int]) -> Piece:
    if device.revoked:
        return Styled("revoked" + (f", {plural(sum(aside.values()), 'node')} set aside" if aside else ""), "red")
    return Styled("cloned", "red") if device.cloned else "member"


def device_to_json(device: Device) -> dict[str, Any]:
    return vars(device) | {"last_contact": device.last_contact and device.last_contact.isoformat()}


@command("flowstate cloud revoke fleet robot-1")
@aggregator_argument
@_device_argument
@click.option("--unseen", is_flag=True, help="a restore has forgotten it: give its whole key, or retire its name")
def revoke(folder: str, name: str, unseen: bool, as_json: bool) -> None:
    """What the aggregator holds of its work stays. What arrives later, through other devices, is set aside. Nothing
    undoes it: the device needs `flowstate rekey`."""
    with open_aggregator(folder, with_data=True) as aggregator:
        members = {device.key for device in aggregator.devices() if not device.revoked}
        aggregator.revoke(name, unseen=unseen)
        revoked = [device for device in aggregator.devices() if device.revoked and device.key in members]
    if as_json:
        say_json({"revoked": list(map(device_to_json, revoked))})
        return
    for device in revoked:
        say(f"Revoked {device.name}, key {device.key:.8}. It keeps what it has already received.")
        if device.backlog:
            say(f"It last reported {plural(device.backlog, 'node')} that it had yet to send.")
    if not revoked:
        say(f"{name} is refused from now on." if unseen else f"{name} was revoked already.")


@command("flowstate cloud confirm fleet")
@aggregator_argument
def confirm(folder: str, as_json: bool) -> None:
    """Repeat the revocations and erasures from after the backup first. Without this command, it waits until most
    members have synced and so brought them back."""
    with open_aggregator(folder, with_data=True) as aggregator:
        restore = aggregator.restore_status()
        aggregator.confirm_restore()
    if as_json:
        say_json({"confirmed": restore is not None})
    elif restore is None:
        say("The aggregator holds nothing back.")
    else:
        reported = f"{restore.reported:,} of {plural(restore.members, 'member')} had synced since the restore"
        say(f"The aggregator hands data out again. {reported}.")


@command("flowstate cloud readmit fleet robot-1 --dry-run", "flowstate cloud readmit fleet robot-1 --flow trip")
@aggregator_argument
@_device_argument
@click.option("--flow", "flows", metavar="FLOW", multiple=True, shell_complete=complete_flows, help="only these flows")
@click.option("--dry-run", is_flag=True, help="count the work, and admit nothing")
def readmit(folder: str, name: str, flows: Sequence[str], dry_run: bool, as_json: bool) -> None:
    """Its erasures are carried out too. The key stays revoked."""
    with open_aggregator(folder, with_data=True) as aggregator:
        for flow in flows:
            aggregator.flow(flow, create=False)  # a misspelt one must not pass for one with nothing set aside
        if dry_run:
            aside = aggregator.set_aside(name)
            if not aside and not any(one.revoked and _is_named(one, name) for one in aggregator.devices()):
                raise CommandError(f"{name} is not revoked, so none of its work is set aside", "check the name")
            counts = {flow: nodes for flow, nodes in aside.items() if not flows or flow in flows}
        else:
            counts = aggregator.readmit(name, flows or None)
    if as_json:
        say_json({"dry_run": dry_run, "nodes": counts})
        return
    if not counts:
        say("Nothing is set aside.")
        return
    say_table(([flow, f"{nodes:,}"] for flow, nodes in counts.items()), header=["FLOW", "NODES"])
    amount = f"{plural(sum(counts.values()), 'node')} in {plural(len(counts), 'flow')}"
    if dry_run:
        say(f"Would readmit {amount}. Nothing was changed.")
        say(f"To read them: flowstate log {shlex.quote(folder)} FLOW --set-aside")
    else:
        say(f"Readmitted {amount}. The key stays revoked.")


def _is_named(device: Device, name: str) -> bool:
    return device.name == name or (len(name) >= 8 and device.key.startswith(name.lower()))
