"""The commands for bundles (`export`, `check`, `load`, `cloud certify`), and `repair`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..arguments import Args, Commands
from ..display.output import Piece, Styled, format_time, plural, say, say_json, say_table, warn
from ..display.progress import Progress
from ..folders import is_aggregator, open_aggregator, open_device, open_either, read_flow
from ..mistakes import Mistake

if TYPE_CHECKING:
    from ...audit import Exported, Proof
    from ...audit.signed_nodes import Record

_FLEET_HELP = "the fleet's public key: `fleet` in `flowstate status DIR --json`"
_PROVES = {
    "state": "the state {state}",
    "history": "its history, up to {state}",
    "nodes": "these nodes, and not that their values still hold",
}


def register(commands: Commands) -> None:
    parser = commands.add(
        "export",
        _export,
        "write a signed bundle of a state or of whole flows, or a graph as JSON",
        details="With STATE or --path it is a snapshot for an auditor, which withholds the values that the state does\n"
        "not consist of. Otherwise it holds whole histories, and `flowstate load` takes it. It is not encrypted.",
        example="flowstate export robot-1 trip 3fa9c1d2 -o purchase.fsb\n"
        "flowstate export fleet --for rover -o /media/usb/down.fsb\n"
        "flowstate export robot-1 trip --format json > trip.json",
    )
    parser.add_folder()
    parser.add_argument("flow", metavar="FLOW", nargs="?", help="the flow's name (default: every flow)")
    parser.add_argument("state", metavar="STATE", nargs="?", help="a state id, its first 6 or more digits, or `now`")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write (default: standard output)")
    parser.add_argument("--format", choices=("bundle", "json"), default="bundle", help="json has no proofs")
    parser.add_argument("--path", metavar="PATH", action="append", help="only this part of the state; can be repeated")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--history", action="store_true", help="with STATE: all that led to it, withholding nothing")
    scope.add_argument("--node", metavar="ID", action="append", help="only what this node wrote; can be repeated")
    parser.add_argument("--match", metavar="PATTERN", action="append", help="the flows that match; can be repeated")
    parser.add_argument("--for", dest="device", metavar="NAME", help="only the flows that this device may read")
    parser.add_branch()

    parser = commands.add(
        "check",
        _check,
        "verify a bundle offline, and print its values and who wrote them",
        details="It needs no folder. Get the key from the fleet's operator, not from whoever gave you the bundle.",
        example='flowstate check purchase.fsb --fleet "$KEY"',
    )
    parser.add_argument("file", metavar="BUNDLE", help="a bundle or its base64; - is standard input")
    parser.add_argument("--fleet", metavar="KEY", required=True, help=_FLEET_HELP)
    parser.add_argument("--flow", metavar="FLOW", help="of several flows, the one to print")
    parser.add_argument("--state", metavar="STATE", help="of a history, the state to print (default: the present)")
    parser.add_argument("--nodes", action="store_true", help="also print every node, with all that is disclosed")

    parser = commands.add(
        "load", _load, "import a bundle, as a sync would", example="flowstate load rover /media/usb/down.fsb"
    )
    parser.add_folder()
    parser.add_argument("file", metavar="BUNDLE", help="from `flowstate export`; - is standard input")
    parser.add_argument("--fleet", metavar="KEY", help=f"for a device that has not joined, {_FLEET_HELP}")

    parser = commands.subgroup("cloud").add(
        "certify",
        _certify,
        "enrol a device that no network reaches",
        details="`flowstate key DIR` prints the device's key. It joins by loading the file that this writes.",
        example='flowstate cloud certify fleet "$KEY" --name rover -o /media/usb/welcome.fsb',
    )
    parser.add_folder("the aggregator's folder")
    parser.add_argument("key", metavar="KEY", help="the device's public key")
    parser.add_argument("--name", metavar="NAME", required=True, help="the device's name")
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the welcome to write")
    parser.add_argument("--allow", metavar="PATTERN", action="append", help="as for `cloud invite` (default: all)")
    parser.add_argument("--may-erase", action="store_true", help="certify the device to erase what others wrote")

    parser = commands.add("key", _key, "print a device's public key", example="flowstate key rover")
    parser.add_folder("the device's folder, made if it is missing")

    parser = commands.add(
        "repair",
        _repair,
        "rebuild a damaged device from the aggregator",
        details="It keeps every node of the old database that still verifies. Stop whatever uses the folder first.",
        example="flowstate repair robot-1",
    )
    parser.add_folder("the device's folder")
    parser.add_argument("--follow", metavar="PATTERN", action="append", help="also fetch these flows; can be repeated")
    parser.add_nats("the broker, in place of the one in the invitation")
    parser.add_timeout()


def _export(args: Args) -> None:
    from ... import audit
    from ...proto.names import matches
    from ..display.values import parse_path

    _check_flags(args)
    paths, file = [parse_path(path) for path in args.path or ()], _output(args)
    with open_either(args.folder) as holder, Progress("exporting"):
        flow = None if args.flow is None else read_flow(holder, args.flow, args.branch)
        state = flow.get().id if flow and args.state == "now" else args.state
        if flow and args.format == "json":
            nodes = audit.export_json(flow, file, state)
            return say_json({"nodes": nodes}) if args.json else None
        if flow and args.node:
            exported = audit.export_nodes(flow, file, args.node, paths=paths)
        elif flow and (paths or state is not None) and not args.history:
            exported = audit.export_state(flow, file, state, paths=paths)
        else:
            names = [args.flow] if flow else args.match and [one for one in holder.flows() if matches(one, args.match)]
            if names == []:
                raise Mistake("no flow matches", "`flowstate flows DIR` lists them")
            exported = audit.export_history(holder, file, names, state_id=state, device=args.device)
    _say_exported(args, exported)


def _check_flags(args: Args) -> None:
    of_one_flow = args.path or args.node or args.history or args.format == "json" or args.branch != "main"
    if args.flow is None and of_one_flow:
        raise Mistake("--path, --node, --history, --branch and --format json are for one flow", "name it")
    if args.flow is not None and (args.match or args.device):
        raise Mistake("--match and --for choose among all flows", "leave out FLOW")
    if args.path and (args.history or args.format == "json"):
        raise Mistake("a history holds every path", "leave out --path")
    if args.node and (args.state or args.format == "json"):
        raise Mistake("--node makes a bundle of those nodes alone", "leave out STATE and --format")
    if args.branch != "main" and args.state is None and not args.path:
        raise Mistake("a whole history holds every branch", "give the STATE `now` for this branch's present")


def _output(args: Args) -> str | IO[bytes]:
    if args.output not in (None, "-"):
        if Path(os.path.expanduser(args.output)).resolve().is_relative_to(Path(args.folder).resolve()):
            raise Mistake(f"{args.output} is inside {args.folder}", "write it elsewhere, where it can replace no key")
        return str(args.output)
    if args.json or (getattr(args, "format", "bundle") == "bundle" and sys.stdout.isatty()):
        raise Mistake("the export cannot go to a terminal, or share standard output with --json", "give -o FILE")
    return sys.stdout.buffer


def _say_exported(args: Args, exported: Exported) -> None:
    flows, nodes, size_bytes, fleet = exported.flows, exported.nodes, exported.size_bytes, exported.fleet
    if args.json:
        say_json({"flows": flows, "nodes": nodes, "bytes": size_bytes, "fleet": fleet, "state": exported.state_id})
    else:
        warn(f"Exported {plural(nodes, 'node')} of {plural(len(flows), 'flow')}, in {plural(size_bytes, 'byte')}.")
        warn(f"The key that checks it is {fleet}.")


def _check(args: Args) -> int:
    from ... import audit

    try:
        with Progress("checking"):
            bundle = audit.check(sys.stdin.buffer if args.file == "-" else args.file, args.fleet)
    except audit.InvalidBundle as error:
        warn(f"flowstate: {error}")
        return 1
    with bundle:
        asked = args.flow is not None or args.state is not None or args.nodes
        proof = bundle.proof(args.flow, args.state) if asked or len(bundle.flows) == 1 else None
        if args.json:
            about = {"fleet": bundle.fleet, "exporter": bundle.exporter, "time": bundle.time.isoformat()}
            shown = proof and _proof_to_json(proof, args.nodes)
            say_json(about | {"flows": bundle.flows, "nodes": bundle.nodes, "proof": shown})
            return 0
        held = f"{plural(bundle.nodes, 'node')} of {plural(len(bundle.flows), 'flow')}"
        say(Styled("Genuine", "green"), f": {held}, exported by {bundle.exporter} at {format_time(bundle.time)}.")
        if proof:
            _say_proof(proof, args.nodes)
        elif bundle.flows:
            say_table(([name] for name in bundle.flows), indent="  ")
            warn("Give --flow to see one.")
    return 0


def _proof_to_json(proof: Proof, with_nodes: bool) -> dict[str, Any]:
    from ...audit.signed_nodes import node_to_json
    from ..display.states import conflicts_to_json
    from ..display.values import path_to_json, to_json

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
    from ..display.states import say_conflict, say_values, short
    from ..display.values import format_path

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
    from ...audit import Missing
    from ..display.states import format_value
    from ..display.values import format_path

    for kind, path, value in records:
        silent = path is None or (value is None and kind in ("delete", "dict", "keep", "erase"))
        shown = "" if silent else f"({value.value})" if isinstance(value, Missing) else format_value(value)
        say("  ", " ".join(filter(None, [kind, format_path(path) if path else "", shown])))


def _author(name: str, revoked: bool) -> Styled:
    return Styled(f"{name} (revoked)", "red") if revoked else Styled(name, "cyan")


def _load(args: Args) -> None:
    from ... import audit

    with (open_aggregator if is_aggregator(args.folder) else open_device)(args.folder) as holder, Progress("loading"):
        loaded = audit.load(holder, sys.stdin.buffer if args.file == "-" else args.file, fleet=args.fleet)
    if args.json:
        say_json({"nodes": loaded.nodes, "skipped": loaded.skipped, "joined": loaded.joined})
    elif loaded.joined:
        say(f"Joined as {loaded.joined}.")
    else:
        say(f"Loaded {plural(sum(loaded.nodes.values()), 'new node')} from {plural(len(loaded.nodes), 'flow')}.")
        if loaded.skipped:
            warn(f"Left out {plural(len(loaded.skipped), 'flow')} that this device may not read.")


def _certify(args: Args) -> None:
    from ... import audit

    with open_aggregator(args.folder) as aggregator:
        rights = {"allow": args.allow or ["*"], "may_erase": args.may_erase}
        fleet = audit.certify(aggregator, args.key, args.name, _output(args), **rights).fleet
    if args.json:
        say_json({"name": args.name, "fleet": fleet})
    else:
        warn(f"Certified {args.name}. On the device, run `flowstate load DIR {args.output} --fleet {fleet}`.")


def _key(args: Args) -> None:
    with open_device(args.folder, create=True) as replica:
        key = replica.key
    if args.json:
        say_json({"key": key})
    else:
        say(key)


def _repair(args: Args) -> int:
    from ... import audit
    from ...audit.signed_nodes import record_to_json

    with Progress("repairing"):
        done = audit.repair(args.folder, follow=args.follow or (), nats=args.nats, timeout=args.timeout)
    if args.json:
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
