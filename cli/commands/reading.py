"""The commands that look into flows. They take a device's folder or an aggregator's, and write nothing."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ...edge import DELETE, Node, State
from ...proto.errors import Evicted, UnknownFlow
from ...sync.document.json_form import format_path
from ...sync.document.reading import equal
from ...sync.flow.reader import FlowReader
from ...sync.flow.threads.view import compare, open_state, root_for
from ..arguments import COUNT, branch_option, every_flow_argument, flow_argument, folder_argument, state_argument
from ..command import command
from ..completion import complete_states
from ..display import diagrams
from ..display.output import Styled, plural, say, say_json, say_table, warn
from ..display.states import (
    conflicts_to_json,
    format_value,
    node_line,
    node_to_json,
    say_conflict,
    say_history,
    say_values,
    short,
)
from ..display.threads import is_conversation, say_thread, say_turns
from ..display.values import Path, parse_path, path_to_json, stand_in, to_json
from ..errors import CommandError
from ..folders import is_evicted, open_either, preview_flow
from ..signals import until_stopped

_WATCH_EVERY_S = 0.2
_state_or_present = state_argument("state_id", metavar="[STATE]", required=False, help="a state (default: the present)")


@command("flowstate flows robot-1")
@folder_argument()
def flows(folder: str, as_json: bool) -> None:
    listed: list[dict[str, Any]] = []
    with open_either(folder) as holder:
        for name in holder.flows():
            if is_evicted(holder, name):
                listed.append({"flow": name, "evicted": True, "state": None, "conflicts": None, "branches": None})
                continue
            flow = preview_flow(holder, name)
            state = flow.get()
            about = {"state": state.id, "conflicts": len(state.conflicts), "branches": flow.branches()}
            listed.append({"flow": name, "evicted": False, **about})
    if as_json:
        say_json(listed)
    elif listed:
        say_table(
            (
                [flow["flow"], Styled("(evicted)", "dim"), "", ""]
                if flow["evicted"]
                else [
                    flow["flow"],
                    Styled(short(flow["state"]), "yellow"),
                    Styled(str(flow["conflicts"]), "red") if flow["conflicts"] else "0",
                    ", ".join(flow["branches"]),
                ]
                for flow in listed
            ),
            header=["FLOW", "STATE", "CONFLICTS", "BRANCHES"],
        )
    else:
        warn("No flows.")


@command("flowstate show robot-1 trip", "flowstate show robot-1 trip 3fa9c1d2 --path hotel.name --json")
@folder_argument()
@flow_argument
@_state_or_present
@click.option("--path", metavar="PATH", type=parse_path, help="only this part of the state, such as hotel.name")
@click.option("--fetch", is_flag=True, help="get the tensors that are not on this device")
@branch_option
def show(
    folder: str, flow_name: str, state_id: str | None, path: Path | None, fetch: bool, branch: str, as_json: bool
) -> None:
    path = path or ()
    with open_either(folder) as holder:
        state, thread = open_state(preview_flow(holder, flow_name, branch, whole=as_json, fetch=fetch), state_id)
        if thread and not as_json:  # a long message is a large value
            state, thread = open_state(preview_flow(holder, flow_name, branch, whole=True, fetch=fetch), state_id)
        value, inside = _follow(root_for(path, state, thread), path)
        if inside and (tensor := stand_in(value)) and tensor.here:  # a dict that is stored whole, with an array in it
            value, inside = _follow(preview_flow(holder, flow_name, branch, whole=True).get(state.id), path)
        if inside and stand_in(value):
            raise Evicted(
                f"{format_path(path[: -len(inside)])} is not on this device; `flowstate show --fetch` gets it"
            )
        if inside:
            missing = format_path(path[: len(path) - len(inside) + 1])
            raise CommandError(f"the state has no {missing}", "leave out --path to see what it has")
        if as_json and path:
            say_json(to_json(value))
        elif as_json:
            say_json(
                {
                    "flow": flow_name,
                    "state": state.id,
                    "heads": list(state.heads),
                    "values": to_json(state.to_dict() if thread else value),
                    **({"thread": to_json(value)} if thread else {}),
                    "conflicts": conflicts_to_json(state),
                }
            )
        elif not path:
            note = f", {plural(len(state.conflicts), 'conflict')}" if state.conflicts else ""
            say(Styled(f"# {flow_name} at {short(state.id)}{note}", "yellow"))
            if thread:
                say_thread(value)
            else:
                say_values(value, state.conflicts)
        elif thread and is_conversation(value):
            say_turns(value)
        elif thread and type(value) is dict and value:
            say_thread(value)
        elif isinstance(value, Mapping) and value:
            say_values(value, state.conflicts, path)
        else:
            say(format_value(value))
        if path in state.conflicts:
            warn(f"{format_path(path)} is in conflict, so this value is provisional; see `flowstate conflicts`")


def _follow(state: Mapping[Any, Any], path: Path) -> tuple[Any, Path]:
    """The value as far down the path as there is one, and the rest of the path."""
    if not path:
        return state.to_dict() if hasattr(state, "to_dict") else state, ()
    value: Any = state
    for depth, key in enumerate(path):
        if not isinstance(value, Mapping) or key not in value:
            return value, path[depth:]
        # A view reads nothing beside the path, so --fetch gets no more than was asked for.
        value = value.view(key) if hasattr(value, "view") and depth < len(path) - 1 else value[key]
    return value, ()


@command(
    "flowstate log robot-1 trip --graph --limit 20", "flowstate log robot-1 trip --format dot | dot -Tsvg > trip.svg"
)
@folder_argument()
@flow_argument
@_state_or_present
@click.option("--graph", is_flag=True, help="draw how the nodes fork and merge")
@click.option("--format", "form", type=click.Choice(["text", "mermaid", "dot"]), default="text", help="what to write")
@click.option("-n", "--limit", metavar="N", type=COUNT, help="only the newest N nodes")
@click.option("--since", metavar="STATE", shell_complete=complete_states, help="leave out this state's history")
@click.option("--set-aside", is_flag=True, help="only the nodes that a revocation has set aside")
@branch_option
def log(
    folder: str,
    flow_name: str,
    state_id: str | None,
    graph: bool,
    form: str,
    limit: int | None,
    since: str | None,
    set_aside: bool,
    branch: str,
    as_json: bool,
) -> None:
    """The order is causal. The time is only what the author's clock said."""
    if form != "text" and (as_json or graph):
        raise CommandError(f"--format {form} draws the graph already", "leave out --json and --graph")
    if set_aside and (state_id is not None or since is not None or branch != "main"):
        raise CommandError("what is set aside is in no state and on no branch", "leave out STATE, --since and --branch")
    with open_either(folder) as holder:
        flow = preview_flow(holder, flow_name, branch, whole=as_json)
        state, since = _set_aside(flow) if set_aside else (state_id, since)
        nodes = _kept_history(flow, state, since, limit)
        if as_json:
            say_json([node_to_json(node) for node in reversed(nodes)])
        elif form != "text":
            _say_diagram(nodes, form)
        elif nodes:
            say_history(nodes, lanes=graph)
        else:
            warn("No nodes.")


def _kept_history(flow: FlowReader, state: str | None, since: str | None, limit: int | None) -> list[Node]:
    try:
        return flow.history(state, since=since, limit=limit)
    except Evicted as error:
        stored = flow.internal.flow
        with stored.database.lock:
            ends = [stored.id_of(last).hex() for last in stored.base.lasts.values()] if stored.base else []
        if not ends:
            raise
        warn(f"The oldest nodes are left out: {error}")
        return flow.history(state, since="+".join([*ends, *filter(None, [since] * (since != "root"))]), limit=limit)


def _say_diagram(nodes: Sequence[Node], language: str) -> None:
    lines = list(diagrams.dot(nodes) if language == "dot" else diagrams.mermaid(nodes))
    for line in lines:
        say(line)
    if language == "mermaid" and not diagrams.fits_mermaid(lines):
        warn("Mermaid does not draw so large a graph by default: give --limit 200, or --format dot.")


@command("flowstate diff robot-1 trip 3fa9c1d2")
@folder_argument()
@flow_argument
@state_argument("before", help="a state; root is the empty one")
@state_argument("after", required=False, help="another (default: the present)")
@branch_option
def diff(folder: str, flow_name: str, before: str, after: str | None, branch: str, as_json: bool) -> None:
    with open_either(folder) as holder:
        flow = preview_flow(holder, flow_name, branch, whole=as_json)
        if not as_json and (open_state(flow, after)[1] or open_state(flow, before)[1]):
            flow = preview_flow(holder, flow_name, branch, whole=True)
        _say_differences(compare(flow, before, after), as_json)


def _say_differences(differences: Mapping[Path, tuple[Any, Any]], as_json: bool) -> None:
    if as_json:
        say_json(
            [
                {"path": path_to_json(path), "before": to_json(before), "after": to_json(after)}
                for path, (before, after) in differences.items()
            ]
        )
        return
    for path, (before, after) in differences.items():
        place = format_path(path)
        if before is DELETE and is_conversation(after):
            before = []
        if type(before) is list and type(after) is list and _starts_with(after, before):
            for index in range(len(before), len(after)):
                say(Styled(f"+ {place}[{index}]: {format_value(after[index])}", "green"))
            continue
        if before is not DELETE:
            say(Styled(f"- {place}: {format_value(before)}", "red"))
        if after is not DELETE:
            say(Styled(f"+ {place}: {format_value(after)}", "green"))


def _starts_with(items: list[Any], start: list[Any]) -> bool:
    return equal(items[: len(start)], start)  # == would take 1 for True


@command("flowstate conflicts robot-1")
@folder_argument()
@every_flow_argument
@branch_option
def conflicts(folder: str, flow_name: str | None, branch: str, as_json: bool) -> None:
    listed = []
    found = False
    with open_either(folder) as holder:
        if flow_name is None:
            held = holder.flows()
            names = [name for name in held if not is_evicted(holder, name)]
            if evicted := len(held) - len(names):
                warn(f"Left out {plural(evicted, 'evicted flow')}. Naming one fetches it.")
            names = [name for name in names if branch == "main" or branch in preview_flow(holder, name).branches()]
            if not names and branch != "main":
                raise UnknownFlow(f"no flow has a branch {branch!r}")
        else:
            names = [flow_name]
        for name in names:
            state = preview_flow(holder, name, branch, whole=as_json).get()
            found = found or bool(state.conflicts)
            for one in state.stale:
                warn(f"{name}: {one.author} wrote {short(one.node)} too late for its lease; see `flowstate log`.")
            if as_json:
                listed += [{"flow": name, **conflict} for conflict in conflicts_to_json(state)]
            else:
                for path, candidates in state.conflicts.items():
                    say_conflict(f"{name}: {format_path(path)}", candidates)
    if as_json:
        say_json(listed)
    elif not found:
        warn("No conflicts.")


@command("flowstate watch robot-1 trip")
@folder_argument()
@flow_argument
@branch_option
def watch(folder: str, flow_name: str, branch: str, as_json: bool) -> None:
    """It looks at the folder five times a second and does not sync: run `flowstate sync --live` beside it."""
    # Polling, since it works on an aggregator's folder too, and prints from the thread that Ctrl-C interrupts.
    with until_stopped() as stop, open_either(folder) as holder:
        flow = preview_flow(holder, flow_name, branch, whole=as_json)
        seen = flow.get()
        warn(f"Watching {flow_name} from {short(seen.id)}. Ctrl-C stops.")
        while not stop.wait(_WATCH_EVERY_S):
            state = flow.get()
            if state.id != seen.id:
                _say_changes(flow, seen, state, as_json)
                seen = state


def _say_changes(flow: FlowReader, seen: State, state: State, as_json: bool) -> None:
    nodes = flow.history(state.id, since=seen.id)
    if as_json:
        news = {"state": state.id, "nodes": list(map(node_to_json, nodes)), "conflicts": conflicts_to_json(state)}
        say_json(news, stream=True)
        return
    for node in nodes:
        say(*node_line(node), flush=True)
    for path, candidates in state.conflicts.items():
        if [each.node for each in candidates] != [each.node for each in seen.conflicts.get(path, ())]:
            say_conflict(f"conflict at {format_path(path)}", candidates)
    for path in seen.conflicts:
        if path not in state.conflicts:
            say(Styled(f"resolved {format_path(path)}", "green"))
    sys.stdout.flush()


def _set_aside(reader: FlowReader) -> tuple[str, str]:
    """Two states, whose histories differ by the nodes that revocations have set aside."""
    with reader.internal.lock:
        flow = reader.internal.flow
        held, admitted = flow.tips().values(), map(flow.id_of, flow.head_table.admitted())
        return "+".join(node.hex() for node in held) or "root", "+".join(node.hex() for node in admitted) or "root"
