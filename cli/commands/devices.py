"""`flowstate cloud devices`, `revoke`, `readmit` and `confirm`: who is in the fleet. The aggregator may be running."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

from ..arguments import Args, Commands
from ..display.output import Piece, Styled, format_time, plural, say, say_json, say_table, warn
from ..folders import open_aggregator
from ..mistakes import Mistake

if TYPE_CHECKING:
    from ...cloud import Aggregator, Device

_FOLDER_HELP = "the aggregator's folder"
_DEVICE_HELP = "the device's name, or the first 8 or more digits of its key"


def register(commands: Commands) -> None:
    cloud = commands.subgroup("cloud")
    parser = cloud.add(
        "devices",
        _devices,
        "list the devices, and which are behind, revoked or cloned",
        example="flowstate cloud devices fleet",
    )
    parser.add_folder(_FOLDER_HELP)

    parser = cloud.add(
        "revoke",
        _revoke,
        "refuse a device's key from now on",
        details="What the aggregator holds of its work stays. What arrives later, through other\n"
        "devices, is set aside. Nothing undoes it: the device needs `flowstate rekey`.",
        example="flowstate cloud revoke fleet robot-1",
    )
    parser.add_folder(_FOLDER_HELP)
    parser.add_argument("device", metavar="DEVICE", help=_DEVICE_HELP)
    parser.add_argument(
        "--unseen", action="store_true", help="a restore has forgotten it: give its whole key, or retire its name"
    )

    parser = cloud.add(
        "readmit",
        _readmit,
        "admit a revoked device's work that was set aside",
        details="Its erasures are carried out too. The key stays revoked.",
        example="flowstate cloud readmit fleet robot-1 --dry-run\nflowstate cloud readmit fleet robot-1 --flow trip",
    )
    parser.add_folder(_FOLDER_HELP)
    parser.add_argument("device", metavar="DEVICE", help=_DEVICE_HELP)
    parser.add_argument("--flow", metavar="FLOW", action="append", help="only in this flow; can be repeated")
    parser.add_argument("--dry-run", action="store_true", help="list the work, and admit nothing")

    parser = cloud.add(
        "confirm",
        _confirm,
        "let a restored aggregator hand data out again",
        details="Repeat the revocations and erasures from after the backup first. Without this\n"
        "command, it waits until most members have synced and so brought them back.",
        example="flowstate cloud confirm fleet",
    )
    parser.add_folder(_FOLDER_HELP)


def _devices(args: Args) -> None:
    with open_aggregator(args.folder, with_data=True) as aggregator:
        listed = [(device, _set_aside(aggregator, device)) for device in aggregator.devices()]
        if restore := aggregator.restore_status():
            warn(f"Note that {restore}.")
    if args.json:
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
                " ".join(device.allow) + ", may erase" * device.may_erase,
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


def _revoke(args: Args) -> None:
    with open_aggregator(args.folder, with_data=True) as aggregator:
        members = {device.key for device in aggregator.devices() if not device.revoked}
        aggregator.revoke(args.device, unseen=args.unseen)
        revoked = [device for device in aggregator.devices() if device.revoked and device.key in members]
    if args.json:
        say_json({"revoked": list(map(device_to_json, revoked))})
        return
    for device in revoked:
        say(f"Revoked {device.name}, key {device.key:.8}. It keeps what it has already received.")
        if device.backlog:
            say(f"It last reported {plural(device.backlog, 'node')} that it had yet to send.")
    if not revoked:
        say(f"{args.device} is refused from now on." if args.unseen else f"{args.device} was revoked already.")


def _confirm(args: Args) -> None:
    with open_aggregator(args.folder, with_data=True) as aggregator:
        restore = aggregator.restore_status()
        aggregator.confirm_restore()
    if args.json:
        say_json({"confirmed": restore is not None})
    elif restore is None:
        say("The aggregator holds nothing back.")
    else:
        reported = f"{restore.reported:,} of {plural(restore.members, 'member')} had synced since the restore"
        say(f"The aggregator hands data out again. {reported}.")


def _readmit(args: Args) -> None:
    with open_aggregator(args.folder, with_data=True) as aggregator:
        for name in args.flow or ():
            aggregator.flow(name)  # a misspelt one must not pass for a flow with nothing set aside
        if args.dry_run:
            aside = aggregator.set_aside(args.device)
            if not aside and not any(one.revoked and _is_named(one, args.device) for one in aggregator.devices()):
                raise Mistake(f"{args.device} is not revoked, so none of its work is set aside", "check the name")
            counts = {flow: nodes for flow, nodes in aside.items() if args.flow is None or flow in args.flow}
        else:
            counts = aggregator.readmit(args.device, args.flow)
    if args.json:
        say_json({"dry_run": args.dry_run, "nodes": counts})
        return
    if not counts:
        say("Nothing is set aside.")
        return
    say_table(([flow, f"{nodes:,}"] for flow, nodes in counts.items()), header=["FLOW", "NODES"])
    amount = f"{plural(sum(counts.values()), 'node')} in {plural(len(counts), 'flow')}"
    if args.dry_run:
        say(f"Would readmit {amount}. Nothing was changed.")
        say(f"To read them: flowstate log {shlex.quote(args.folder)} FLOW --set-aside")
    else:
        say(f"Readmitted {amount}. The key stays revoked.")


def _is_named(device: Device, name: str) -> bool:
    return device.name == name or (len(name) >= 8 and device.key.startswith(name.lower()))
