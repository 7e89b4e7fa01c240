"""The commands that add a node to a flow. On an aggregator's folder, its author is `cloud`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ...edge import DELETE, Candidate
from ...sync.document.json_form import format_path
from ..arguments import (
    branch_option,
    flow_argument,
    folder_argument,
    state_argument,
)
from ..command import command
from ..display.output import plural, say, say_json
from ..display.states import format_value, short
from ..display.values import Path, parse_path, parse_value, path_to_json, to_json
from ..errors import CommandError
from ..folders import open_either, read_flow

_MIN_ID_DIGITS = 6


@command(
    "flowstate resolve robot-1 trip hotel.name --take robot-2",
    """flowstate resolve robot-1 trip hotel.name --value '"Casa Azul"'""",
    exactly_one=["--take", "--value", "--delete"],
)
@folder_argument()
@flow_argument
@click.argument("path", type=parse_path, help="a path in conflict, as `flowstate conflicts` prints it")
@click.option("--take", metavar="SIDE", help="keep one side, named by its author or its node's id")
@click.option("--value", "text", metavar="JSON", help="write this value")
@click.option("--delete", is_flag=True, expose_value=False, help="delete the path")
@branch_option
def resolve(
    folder: str, flow_name: str, path: Path, take: str | None, text: str | None, branch: str, as_json: bool
) -> None:
    """It writes one node, which reaches the other devices with the next sync."""
    value = DELETE if text is None else parse_value(text)
    with open_either(folder) as holder:
        flow = read_flow(holder, flow_name, branch)
        candidates = flow.get().conflicts.get(path)
        if not candidates:
            raise CommandError(
                f"{format_path(path)} is not in conflict", "`flowstate conflicts DIR FLOW` lists what is"
            )
        if take is not None:
            value = _side(candidates, take)
        node = flow.resolve(path, value)
    if as_json:
        say_json({"node": node, "path": path_to_json(path), "value": to_json(value)})
    else:
        outcome = "deleted" if value is DELETE else f"now {format_value(value)}"
        say(f"{format_path(path)} is {outcome} (node {short(node)}).")


def _side(candidates: Sequence[Candidate], name: str) -> Any:
    # Never by position: a sync between `conflicts` and `resolve` could change which side is the second.
    chosen = [c for c in candidates if c.author == name or (len(name) >= _MIN_ID_DIGITS and c.node.startswith(name))]
    if len(chosen) != 1:
        sides = ", ".join(f"{short(c.node)} by {c.author}" for c in candidates)
        raise CommandError(f"{name!r} names {plural(len(chosen), 'side')} of the conflict", f"give one id of: {sides}")
    return chosen[0].value


@command("flowstate rewind robot-1 trip 3fa9c1d2")
@folder_argument()
@flow_argument
@state_argument("state")
@branch_option
def rewind(folder: str, flow_name: str, state: str, branch: str, as_json: bool) -> None:
    """It writes one node. History is kept, and the command prints the id that undoes it."""
    with open_either(folder) as holder:
        flow = read_flow(holder, flow_name, branch)
        before = flow.get().id
        target = flow.get(state).id
        node = flow.rewind(target)
    if as_json:
        say_json({"node": node, "target": target, "before": before})
    else:
        say(f"Rewound {flow_name} to {short(target)} (node {short(node)}). To undo that, rewind to {short(before)}.")
