"""The commands that look into flows. They take a device's folder or an aggregator's, and write nothing."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...proto.errors import Evicted, UnknownFlow
from ..arguments import Args, Commands, count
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
from ..display.values import Path, format_path, is_absent, parse_path, path_to_json, stand_in, to_json
from ..folders import glance, is_evicted, open_either
from ..mistakes import Mistake
from ..signals import until_stopped

if TYPE_CHECKING:
    from ...edge import Node, State
    from ...sync.flow.reader import FlowReader

_STATE_HELP = "a state id, or its first 6 or more digits"
_WATCH_EVERY_S = 0.2


def register(commands: Commands) -> None:
    parser = commands.add("flows", _flows, "list the flows in a folder", example="flowstate flows robot-1")
    parser.add_folder()

    parser = commands.add(
        "show",
        _show,
        "print a flow's state, now or in the past",
        example="flowstate show robot-1 trip\nflowstate show robot-1 trip 3fa9c1d2 --path hotel.name --json",
    )
    parser.add_folder()
    parser.add_flow()
    parser.add_argument("state", metavar="STATE", nargs="?", help=f"{_STATE_HELP} (default: the present)")
    parser.add_argument("--path", metavar="PATH", help="only this part of the state, such as hotel.name")
    parser.add_argument("--fetch", action="store_true", help="get the tensors that are not on this device")
    parser.add_branch()

    parser = commands.add(
        "log",
        _log,
        "print a flow's history, newest first, or draw it",
        example="flowstate log robot-1 trip --graph --limit 20\n"
        "flowstate log robot-1 trip --format dot | dot -Tsvg > trip.svg",
    )
    parser.add_folder()
    parser.add_flow()
    parser.add_argument("state", metavar="STATE", nargs="?", help=f"{_STATE_HELP} (default: the present)")
    parser.add_argument("--graph", action="store_true", help="draw how the nodes fork and merge")
    parser.add_argument("--format", choices=("text", "mermaid", "dot"), default="text", help="text, or a diagram")
    parser.add_argument("-n", "--limit", metavar="N", type=count, help="only the newest N nodes")
    parser.add_argument("--since", metavar="STATE", help="leave out this state's history")
    parser.add_argument("--set-aside", action="store_true", help="only the nodes that a revocation has set aside")
    parser.add_branch()

    parser = commands.add(
        "diff", _diff, "print what differs between two states", example="flowstate diff robot-1 trip 3fa9c1d2"
    )
    parser.add_folder()
    parser.add_flow()
    parser.add_argument("before", metavar="BEFORE", help=f"{_STATE_HELP}; root is the empty state")
    parser.add_argument("after", metavar="AFTER", nargs="?", help="another (default: the present)")
    parser.add_branch()

    parser = commands.add(
        "conflicts",
        _conflicts,
        "list open conflicts, with each side's value and author",
        example="flowstate conflicts robot-1",
    )
    parser.add_folder()
    parser.add_argument("flow", metavar="FLOW", nargs="?", help="the flow's name (default: every flow)")
    parser.add_branch()

    parser = commands.add(
        "watch",
        _watch,
        "print a flow's nodes and conflicts as they arrive",
        details="It watches the folder and does not sync: run `flowstate sync --live` beside it. Ctrl-C stops it.",
        example="flowstate watch robot-1 trip",
    )
    parser.add_folder()
    parser.add_flow()
    parser.add_branch()


def _flows(args: Args) -> None:
    listed: list[dict[str, Any]] = []
    with open_either(args.folder) as holder:
        for name in holder.flows():
            if is_evicted(holder, name):
                listed.append({"flow": name, "evicted": True, "state": None, "conflicts": None, "branches": None})
                continue
            flow = glance(holder, name)
            state = flow.get()
            about = {"state": state.id, "conflicts": len(state.conflicts), "branches": flow.branches()}
            listed.append({"flow": name, "evicted": False, **about})
    if args.json:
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


def _show(args: Args) -> None:
    from ...sync.flow.threads.view import open_state, root_for

    path = () if args.path is None else parse_path(args.path)
    with open_either(args.folder) as holder:
        state, thread = open_state(
            glance(holder, args.flow, args.branch, whole=args.json, fetch=args.fetch), args.state
        )
        if thread and not args.json:  # a long message is a large value
            state, thread = open_state(glance(holder, args.flow, args.branch, whole=True, fetch=args.fetch), args.state)
        value, inside = _follow(root_for(path, state, thread), path)
        if inside and (tensor := stand_in(value)) and tensor.here:  # a dict that is stored whole, with an array in it
            value, inside = _follow(glance(holder, args.flow, args.branch, whole=True).get(state.id), path)
        if inside and stand_in(value):
            raise Evicted(
                f"{format_path(path[: -len(inside)])} is not on this device; `flowstate show --fetch` gets it"
            )
        if inside:
            missing = format_path(path[: len(path) - len(inside) + 1])
            raise Mistake(f"the state has no {missing}", "leave out --path to see what it has")
        if args.json and path:
            say_json(to_json(value))
        elif args.json:
            say_json(
                {
                    "flow": args.flow,
                    "state": state.id,
                    "heads": list(state.heads),
                    "values": to_json(state.to_dict() if thread else value),
                    **({"thread": to_json(value)} if thread else {}),
                    "conflicts": conflicts_to_json(state),
                }
            )
        elif not path:
            conflicts = f", {plural(len(state.conflicts), 'conflict')}" if state.conflicts else ""
            say(Styled(f"# {args.flow} at {short(state.id)}{conflicts}", "yellow"))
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


def _log(args: Args) -> None:
    if args.format != "text" and (args.json or args.graph):
        raise Mistake(f"--format {args.format} draws the graph already", "leave out --json and --graph")
    if args.set_aside and (args.state is not None or args.since is not None or args.branch != "main"):
        raise Mistake("what is set aside is in no state and on no branch", "leave out STATE, --since and --branch")
    with open_either(args.folder) as holder:
        flow = glance(holder, args.flow, args.branch, whole=args.json)
        state, since = _set_aside(flow) if args.set_aside else (args.state, args.since)
        nodes = flow.history(state, since=since, limit=args.limit)
        if args.json:
            say_json([node_to_json(node) for node in reversed(nodes)])
        elif args.format != "text":
            _say_diagram(nodes, args.format)
        elif nodes:
            say_history(nodes, lanes=args.graph)
        else:
            warn("No nodes.")


def _say_diagram(nodes: Sequence[Node], language: str) -> None:
    lines = list(diagrams.dot(nodes) if language == "dot" else diagrams.mermaid(nodes))
    for line in lines:
        say(line)
    if language == "mermaid" and not diagrams.fits_mermaid(lines):
        warn("Mermaid does not draw so large a graph by default: give --limit 200, or --format dot.")


def _diff(args: Args) -> None:
    from ...sync.flow.threads.view import compare, open_state

    with open_either(args.folder) as holder:
        flow = glance(holder, args.flow, args.branch, whole=args.json)
        if not args.json and (open_state(flow, args.after)[1] or open_state(flow, args.before)[1]):
            flow = glance(holder, args.flow, args.branch, whole=True)
        _say_differences(compare(flow, args.before, args.after), args.json)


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
        if is_absent(before) and is_conversation(after):
            before = []
        if type(before) is list and type(after) is list and _starts_with(after, before):
            for index in range(len(before), len(after)):
                say(Styled(f"+ {place}[{index}]: {format_value(after[index])}", "green"))
            continue
        if not is_absent(before):
            say(Styled(f"- {place}: {format_value(before)}", "red"))
        if not is_absent(after):
            say(Styled(f"+ {place}: {format_value(after)}", "green"))


def _starts_with(items: list[Any], start: list[Any]) -> bool:
    from ...sync.document.reading import equal

    return equal(items[: len(start)], start)  # == would take 1 for True


def _conflicts(args: Args) -> None:
    listed = []
    found = False
    with open_either(args.folder) as holder:
        if args.flow is None:
            held = holder.flows()
            names = [name for name in held if not is_evicted(holder, name)]
            if evicted := len(held) - len(names):
                warn(f"Left out {plural(evicted, 'evicted flow')}. Naming one fetches it.")
            names = [name for name in names if args.branch == "main" or args.branch in glance(holder, name).branches()]
            if not names and args.branch != "main":
                raise UnknownFlow(f"no flow has a branch {args.branch!r}")
        else:
            names = [args.flow]
        for name in names:
            state = glance(holder, name, args.branch, whole=args.json).get()
            found = found or bool(state.conflicts)
            if args.json:
                listed += [{"flow": name, **conflict} for conflict in conflicts_to_json(state)]
            else:
                for path, candidates in state.conflicts.items():
                    say_conflict(f"{name}: {format_path(path)}", candidates)
    if args.json:
        say_json(listed)
    elif not found:
        warn("No conflicts.")


def _watch(args: Args) -> None:
    # Polling, since it works on an aggregator's folder too, and prints from the thread that Ctrl-C interrupts.
    with until_stopped() as stop, open_either(args.folder) as holder:
        flow = glance(holder, args.flow, args.branch, whole=args.json)
        seen = flow.get()
        warn(f"Watching {args.flow} from {short(seen.id)}. Ctrl-C stops.")
        while not stop.wait(_WATCH_EVERY_S):
            state = flow.get()
            if state.id != seen.id:
                _say_news(flow, seen, state, args.json)
                seen = state


def _say_news(flow: FlowReader, seen: State, state: State, as_json: bool) -> None:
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
    with reader._lock:
        flow = reader._flow
        held, admitted = flow.tips().values(), map(flow.id_of, flow.head_table.admitted())
        return "+".join(node.hex() for node in held) or "root", "+".join(node.hex() for node in admitted) or "root"
