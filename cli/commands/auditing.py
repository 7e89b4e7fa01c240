"""The commands for bundles (`export`, `check`, `load`, `cloud certify`), and `repair`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import click

from ... import audit
from ...audit import Missing, Proof
from ...audit.signed_nodes import Record, node_to_json, record_to_json
from ...proto.names import matches
from ...sync.document.json_form import format_path
from ..arguments import (
    FILE,
    aggregator_argument,
    branch_option,
    every_flow_argument,
    folder_argument,
    nats_option,
    state_argument,
    timeout_option,
)
from ..command import command
from ..completion import complete_devices
from ..display.output import Piece, Styled, format_time, plural, say, say_json, say_table, warn
from ..display.progress import Progress
from ..display.states import conflicts_to_json, format_value, say_conflict, say_values, short
from ..display.values import parse_path, path_to_json, to_json
from ..errors import CommandError
from ..folders import is_aggregator, open_aggregator, open_device, open_either, read_flow

_FLEET_HELP = "the fleet's public key: `fleet` in `flowstate status DIR --json`"
_PROVES = {
    "state": "the state {state}",
    "history": "its history, up to {state}",
    "nodes": "these nodes, and not that their values still hold",
}


@command(
    "flowstate export robot-1 trip 3fa9c1d2 -o purchase.fsb",
    "flowstate export fleet --for rover -o /media/usb/down.fsb",
    "flowstate export robot-1 trip --format json > trip.json",
    at_most_one=["--history", "--node"],
)
@folder_argument()
@every_flow_argument
@state_argument("state", required=False, help="a state id, its first 6 or more digits, or `now`")
@click.option("-o", "--output", metavar="FILE", type=FILE, help="the file to write (default: standard output)")
@click.option("--format", "form", type=click.Choice(["bundle", "json"]), default="bundle", help="json has no proofs")
@click.option("--path", "paths", metavar="PATH", type=parse_path, multiple=True, help="only these parts of the state")
@click.option("--history", is_flag=True, help="with STATE: all that led to it, withholding nothing")
@click.option("--node", "nodes", metavar="ID", multiple=True, help="only what these nodes wrote")
@click.option("--match", metavar="PATTERN", multiple=True, help="the flows that match any of these")
@click.option("--for", "device", metavar="NAME", shell_complete=complete_devices, help="what this device may read")
@branch_option
def export(
    folder: str,
    flow_name: str | None,
    state: str | None,
    output: str | None,
    form: str,
    paths: Sequence[Any],
    history: bool,
    nodes: Sequence[str],
    match: Sequence[str],
    device: str | None,
    branch: str,
    as_json: bool,
) -> None:
    """With STATE or --path it is a snapshot for an auditor, which withholds the values that the state does not consist
    of. Otherwise it holds whole histories, and `flowstate load` takes it. It is not encrypted."""
    if flow_name is None and (paths or nodes or history or form == "json" or branch != "main"):
        raise CommandError("--path, --node, --history, --branch and --format json are for one flow", "name it")
    if flow_name is not None and (match or device):
        raise CommandError("--match and --for choose among all flows", "leave out FLOW")
    if paths and (history or form == "json"):
        raise CommandError("a history holds every path", "leave out --path")
    if nodes and (state or form == "json"):
        raise CommandError("--node makes a bundle of those nodes alone", "leave out STATE and --format")
    if branch != "main" and state is None and not paths:
        raise CommandError("a whole history holds every branch", "give the STATE `now` for this branch's present")
    file = _destination(output, folder, as_json, binary=form == "bundle")
    with open_either(folder) as holder, Progress("exporting"):
        flow = None if flow_name is None else read_flow(holder, flow_name, branch)
        state = flow.get().id if flow and state == "now" else state
        if flow and form == "json":
            written = audit.export_json(flow, file, state)
            return say_json({"nodes": written}) if as_json else None
        if flow and nodes:
            exported = audit.export_nodes(flow, file, nodes, paths=paths)
        elif flow and (paths or state is not None) and not history:
            exported = audit.export_state(flow, file, state, paths=paths)
        else:
            names = [one for one in holder.flows() if matches(one, match)] if match else None
            if names == []:
                raise CommandError("no flow matches", "`flowstate flows DIR` lists them")
            exported = audit.export_history(
                holder, file, [flow_name] if flow_name else names, state_id=state, device=device
            )
    flows, count, size_bytes, fleet = exported.flows, exported.nodes, exported.size_bytes, exported.fleet
    if as_json:
        state_and_rest = {"state": exported.state_id, "evicted_flows": exported.evicted_flows}
        say_json({"flows": flows, "nodes": count, "bytes": size_bytes, "fleet": fleet, **state_and_rest})
    else:
        warn(f"Exported {plural(count, 'node')} of {plural(len(flows), 'flow')}, in {plural(size_bytes, 'byte')}.")
        warn(f"The key that checks it is {fleet}.")
        if evicted := exported.evicted_flows:
            warn(
                f"It lacks {plural(len(evicted), 'evicted flow')}, such as {evicted[0]!r}, which only the aggregator "
                "holds. To include them, export there, or fetch them with --match '*'."
            )


def _destination(output: str | None, folder: str, as_json: bool, *, binary: bool = True) -> str | IO[bytes]:
    if output is not None and output != "-":
        if Path(output).resolve().is_relative_to(Path(folder).resolve()):
            raise CommandError(f"{output} is inside {folder}", "write it elsewhere, where it can replace no key")
        return output
    if as_json or (binary and sys.stdout.isatty()):
        raise CommandError("the export cannot go to a terminal, or share standard output with --json", "give -o FILE")
    return sys.stdout.buffer


@command('flowstate check purchase.fsb --fleet "$KEY"')
@click.argument("file", metavar="BUNDLE", type=FILE, help="a bundle or its base64; - is standard input")
@click.option("--fleet", metavar="KEY", required=True, help=_FLEET_HELP)
@click.option("--flow", "flow_name", metavar="FLOW", help="of several flows, the one to print")
@click.option("--state", "state_id", metavar="STATE", help="of a history, the state to print (default: the present)")
@click.option("--nodes", is_flag=True, help="also print every node, with all that is disclosed")
def check(file: str, fleet: str, flow_name: str | None, state_id: str | None, nodes: bool, as_json: bool) -> int:
    """Get the key from the fleet's operator, not from whoever gave you the bundle. It exits with 1 if it refuses it."""
    try:
        with Progress("checking"):
            bundle = audit.check(sys.stdin.buffer if file == "-" else file, fleet)
    except audit.InvalidBundle as error:
        warn(f"flowstate: {error}")
        return 1
    with bundle:
        asked = flow_name is not None or state_id is not None or nodes
        parts = bundle.internal.parts
        proof = bundle.proof(flow_name, state_id) if asked or (len(bundle.flows) == 1 and not parts) else None
        if as_json:
            about = {"fleet": bundle.fleet, "exporter": bundle.exporter, "time": bundle.time.isoformat()}
            shown = proof and _proof_to_json(proof, nodes)
            say_json(about | {"flows": bundle.flows, "nodes": bundle.nodes, "proof": shown})
            return 0
        held = f"{plural(bundle.nodes, 'node')} of {plural(len(bundle.flows), 'flow')}"
        say(Styled("Genuine", "green"), f": {held}, exported by {bundle.exporter} at {format_time(bundle.time)}.")
        if proof:
            _say_proof(proof, nodes)
        elif bundle.flows:
            say_table(([name, "a part of its history" * (name in parts)] for name in bundle.flows), indent="  ")
            if len(parts) < len(bundle.flows):
                warn("Give --flow to see one.")
    return 0


def _proof_to_json(proof: Proof, with_nodes: bool) -> dict[str, Any]:
    form: dict[str, Any] = {"flow": proof.flow, "scope": proof.scope, "state": proof.state_id, "erased": proof.erased}
    form |= {"erasers": list(proof.erasers), "branches": list(proof.branches)}
    form["paths"] = list(map(path_to_json, proof.paths))
    if proof.scope != "nodes":
        form |= {"values": to_json(proof.values), "conflicts": conflicts_to_json(proof)}  # type: ignore[arg-type]
        form["writers"] = [
            one._asdict() | {"path": path_to_json(one.path), "time": one.time.isoformat()} for one in proof.writers()
        ]
    if with_nodes or proof.scope == "nodes":
        form["nodes"] = list(map(node_to_json, proof.nodes()))
    return form


def _say_proof(proof: Proof, with_nodes: bool) -> None:
    only = f", at {', '.join(map(format_path, proof.paths))} alone" if proof.paths else ""
    say(f"Of {proof.flow} it proves {_PROVES[proof.scope].format(state=proof.state_id)}{only}.")
    if proof.branches not in ((), ("main",)):
        say(Styled(f"That state was written on {', '.join(proof.branches)}, and need not be main's.", "yellow"))
    if proof.erased:
        erased = f"{plural(proof.erased, 'record')} erased, on the word of {', '.join(proof.erasers)} alone"
        say(Styled(f"{erased}: values may be missing, or older ones shown in their place.", "yellow"))
    if proof.scope != "nodes":
        say()
        say_values(proof.values, proof.conflicts)
        for path, candidates in proof.conflicts.items():
            say_conflict(f"conflict at {format_path(path)}", candidates)
        say()
        rows: list[list[Piece]] = [
            [
                format_path(one.path),
                Styled(short(one.node), "yellow"),
                _author(one.author, one.revoked),
                format_time(one.time),
            ]
            for one in proof.writers()
        ]
        say_table(rows, header=["PATH", "NODE", "WRITTEN BY", "AT, BY ITS CLOCK"] if rows else ())
    for node in proof.nodes() if with_nodes or proof.scope == "nodes" else ():
        say()
        say(
            Styled(node.id, "yellow"),
            f" {node.kind} by ",
            _author(node.author, node.revoked),
            f" at {format_time(node.time)}",
        )
        _say_records(node.records)


def _say_records(records: Iterable[Record]) -> None:
    for kind, path, value in records:
        silent = path is None or (value is None and kind in ("delete", "dict", "keep", "erase"))
        shown = "" if silent else f"({value.value})" if isinstance(value, Missing) else format_value(value)
        say("  ", " ".join(filter(None, [kind, format_path(path) if path else "", shown])))


def _author(name: str, revoked: bool) -> Styled:
    return Styled(f"{name} (revoked)", "red") if revoked else Styled(name, "cyan")


@command("flowstate load rover /media/usb/down.fsb")
@folder_argument()
@click.argument("file", metavar="BUNDLE", type=FILE, help="from `flowstate export`; - is standard input")
@click.option("--fleet", metavar="KEY", help=f"for a device that has not joined, {_FLEET_HELP}")
def load(folder: str, file: str, fleet: str | None, as_json: bool) -> None:
    """It imports all of the bundle or nothing."""
    with (open_aggregator if is_aggregator(folder) else open_device)(folder) as holder, Progress("loading"):
        loaded = audit.load(holder, sys.stdin.buffer if file == "-" else file, fleet=fleet)
    if as_json:
        say_json({"nodes": loaded.nodes, "skipped": loaded.skipped, "joined": loaded.joined})
    elif loaded.joined:
        say(f"Joined as {loaded.joined}.")
    else:
        say(f"Loaded {plural(sum(loaded.nodes.values()), 'new node')} from {plural(len(loaded.nodes), 'flow')}.")
        if loaded.skipped:
            warn(f"Left out {plural(len(loaded.skipped), 'flow')} that this device may not read, or that were deleted.")


@command('flowstate cloud certify fleet "$KEY" --name rover -o /media/usb/welcome.fsb')
@aggregator_argument
@click.argument("public_key", metavar="KEY", help="the device's public key")
@click.option("--name", metavar="NAME", required=True, help="the device's name")
@click.option("-o", "--output", metavar="FILE", type=FILE, required=True, help="the welcome to write")
@click.option("--allow", metavar="PATTERN", multiple=True, help="as for `cloud invite` (default: all, without --read)")
@click.option("--read", metavar="PATTERN", multiple=True, help="flows that the device may only read")
@click.option("--may-erase", is_flag=True, help="certify the device to erase what others wrote")
def certify(
    folder: str,
    public_key: str,
    name: str,
    output: str,
    allow: Sequence[str],
    read: Sequence[str],
    may_erase: bool,
    as_json: bool,
) -> None:
    """`flowstate key DIR` prints the device's key. It joins by loading the file that this writes."""
    with open_aggregator(folder) as aggregator:
        file = _destination(output, folder, as_json)
        fleet = audit.certify(
            aggregator, public_key, name, file, allow=allow or None, read=read, may_erase=may_erase
        ).fleet
    if as_json:
        say_json({"name": name, "fleet": fleet})
    else:
        warn(f"Certified {name}. On the device, run `flowstate load DIR {output} --fleet {fleet}`.")


@command("flowstate key rover")
@folder_argument("the device's folder, made if it is missing")
def key(folder: str, as_json: bool) -> None:
    with open_device(folder, create=True) as replica:
        public_key = replica.key
    if as_json:
        say_json({"key": public_key})
    else:
        say(public_key)


@command("flowstate repair robot-1")
@folder_argument("the device's folder")
@click.option("--follow", metavar="PATTERN", multiple=True, help="also fetch the flows that match any of these")
@nats_option()
@timeout_option
def repair(folder: str, follow: Sequence[str], nats: str | None, timeout: float, as_json: bool) -> int:
    """It keeps every node of the old database that still verifies, and exits with 1 if something could not be saved.
    It gives up after --timeout without progress. Stop whatever uses the folder first."""
    with Progress("repairing"):
        done = audit.repair(folder, follow=follow, nats=nats, timeout=timeout)
    if as_json:
        losses = [one._asdict() | {"records": list(map(record_to_json, one.records))} for one in done.losses]
        say_json(vars(done) | {"losses": losses, "kept": done.kept and str(done.kept)})
        return int(done.lost > 0)
    say(f"Repaired: {plural(done.fetched, 'node')} from the aggregator, and {done.salvaged:,} that were only here.")
    if done.lost:
        say(Styled(f"Could not save {done.lost:,}:", "red"))
    for loss in done.losses:
        say(f"{loss.flow} ", Styled(loss.id[:12], "yellow"), f": {loss.reason}")
        _say_records(loss.records)
    if not done.certain:
        warn("The old file was missing or broken, so unacknowledged work may be gone without a trace.")
        warn(f"The device follows these patterns now: {' '.join(done.patterns) or 'none'}")
    if done.kept:
        warn(f"The old file is now {done.kept}. Erasure does not reach it: delete it when you are done with it.")
    return int(done.lost > 0)
