"""The commands that add a node to a flow. On an aggregator's folder, its author is `cloud`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..arguments import Args, Commands
from ..display.output import plural, say, say_json
from ..display.states import format_value, short
from ..display.values import format_path, is_absent, parse_path, parse_value, path_to_json, to_json
from ..folders import open_either, read_flow
from ..mistakes import Mistake

if TYPE_CHECKING:
    from ...edge import Candidate
    from ...sync.flow.writer import FlowWriter

_MIN_ID_DIGITS = 6


def register(commands: Commands) -> None:
    parser = commands.add(
        "resolve",
        _resolve,
        "settle a conflict",
        details="It writes one node, which reaches the other devices with the next sync.",
        example="flowstate resolve robot-1 trip hotel.name --take robot-2\n"
        "flowstate resolve robot-1 trip hotel.name --value '\"Casa Azul\"'",
    )
    parser.add_folder()
    parser.add_flow()
    parser.add_argument("path", metavar="PATH", help="the path, as `flowstate conflicts` prints it")
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--take", metavar="SIDE", help="keep one side, named by its author or its node's id")
    choice.add_argument("--value", metavar="JSON", help="write this value")
    choice.add_argument("--delete", action="store_true", help="delete the path")
    parser.add_branch()

    parser = commands.add(
        "rewind",
        _rewind,
        "take a flow back to an earlier state",
        details="It writes one node. History is kept, so a rewind can itself be rewound.",
        example="flowstate rewind robot-1 trip 3fa9c1d2",
    )
    parser.add_folder()
    parser.add_flow()
    parser.add_argument("state", metavar="STATE", help="a state id, or its first 6 or more digits")
    parser.add_branch()


@contextmanager
def _open_flow(args: Args) -> Iterator[FlowWriter]:
    with open_either(args.folder) as holder:
        yield read_flow(holder, args.flow, args.branch)


def _resolve(args: Args) -> None:
    from ...edge import DELETE

    path = parse_path(args.path)
    value = DELETE if args.value is None else parse_value(args.value)
    with _open_flow(args) as flow:
        candidates = flow.get().conflicts.get(path)
        if not candidates:
            raise Mistake(f"{format_path(path)} is not in conflict", "`flowstate conflicts DIR FLOW` lists what is")
        if args.take is not None:
            value = _side(candidates, args.take)
        node = flow.resolve(path, value)
    if args.json:
        say_json({"node": node, "path": path_to_json(path), "value": to_json(value)})
    else:
        outcome = "deleted" if is_absent(value) else f"now {format_value(value)}"
        say(f"{format_path(path)} is {outcome} (node {short(node)}).")


def _side(candidates: Sequence[Candidate], name: str) -> Any:
    # Never by position: a sync between `conflicts` and `resolve` could change which side is the second.
    chosen = [c for c in candidates if c.author == name or (len(name) >= _MIN_ID_DIGITS and c.node.startswith(name))]
    if len(chosen) != 1:
        sides = ", ".join(f"{short(c.node)} by {c.author}" for c in candidates)
        raise Mistake(f"{name!r} names {plural(len(chosen), 'side')} of the conflict", f"give one id of: {sides}")
    return chosen[0].value


def _rewind(args: Args) -> None:
    with _open_flow(args) as flow:
        before = flow.get().id
        target = flow.get(args.state).id
        node = flow.rewind(target)
    if args.json:
        say_json({"node": node, "target": target, "before": before})
    else:
        say(f"Rewound {args.flow} to {short(target)} (node {short(node)}). To undo that, rewind to {short(before)}.")
