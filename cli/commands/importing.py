"""`flowstate import`: a recorded agent run becomes a flow's memory."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ..arguments import Args, Commands, count
from ..display.output import plural, say, say_json
from ..display.progress import Progress
from ..folders import open_device
from ..mistakes import Mistake

if TYPE_CHECKING:
    from ...memory import Transcript


def register(commands: Commands) -> None:
    parser = commands.add(
        "import", _import, "read a recorded agent run into a flow", example="flowstate import robot-1 trip run.json"
    )
    parser.add_folder("the device's folder, made if it is missing")
    parser.add_flow()
    parser.add_argument("file", metavar="FILE", help="chat messages or an agent's trajectory, as JSON or JSON Lines")
    parser.add_argument(
        "--run", dest="number", type=count, metavar="N", help="of a file with several runs, only the Nth"
    )
    parser.add_argument("--append", action="store_true", help="add to a flow that holds messages already")


def _import(args: Args) -> None:
    from ...memory import Memory, read_transcripts

    runs = read_transcripts(args.file)
    if args.number is not None:
        if args.number > len(runs):
            raise Mistake(f"{args.file} holds {plural(len(runs), 'run')}", f"give --run 1 to {len(runs)}")
        runs = [runs[args.number - 1]]
    plan = {name: run for name, run in zip(_flow_names(args.flow, runs), runs, strict=True) if run.messages}
    _rehearse(args.file, plan)
    imported, done = [], 0
    with open_device(args.folder, create=True) as replica:
        for name in sorted(plan.keys() & set(replica.flows())):
            if Memory(replica.flow(name)).steps(1) and not args.append:
                raise Mistake(f"the flow {name!r} holds messages already", "name another flow, or give --append")
        with Progress("importing", total=sum(len(run.messages) for run in plan.values())) as progress:
            for name, run in plan.items():
                memory = Memory(replica.flow(name))
                for message in run.messages:
                    memory.add(message)
                    progress.update(done := done + 1)
                calls = sum(len(message.get("tool_calls") or ()) for message in run.messages)
                imported.append((name, len(run.messages), calls, run.notes))
    if args.json:
        say_json([dict(zip(("flow", "messages", "tool_calls", "notes"), row, strict=True)) for row in imported])
    else:
        for name, messages, calls, notes in imported:
            say(f"imported {plural(messages, 'message')} with {plural(calls, 'tool call')} into {name}")
            for note, times in notes.items():
                say(f"  {note}: {times:,}")


def _flow_names(flow: str, runs: list[Transcript]) -> list[str]:
    """Several runs get a flow each, named by their ids if those tell them apart, or else numbered."""
    if len(runs) == 1:
        return [flow]
    uses = Counter(run.name for run in runs)
    named = all(name and uses[name] == 1 and name.isprintable() and len(name.encode()) <= 128 for name in uses)
    return [f"{flow}/{run.name if named else number}" for number, run in enumerate(runs, 1)]


def _rehearse(file: str, plan: dict[str, Transcript]) -> None:
    """Each message is a node of its own, so whatever a replica would refuse has to be found before the first."""
    from ...edge import Append, InvalidValue, Replica

    for name, run in plan.items():
        with Replica(":memory:") as scratch:
            flow = scratch.flow(name)
            for number, message in enumerate(run.messages, 1):
                try:
                    flow.update({("memory", "log"): Append({"says": message})}, checkpoint=False)
                except InvalidValue as error:
                    raise InvalidValue(f"{file}: message {number} of {name} cannot be stored: {error}") from None
