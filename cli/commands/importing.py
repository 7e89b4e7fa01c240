"""`flowstate import` and `import-threads`: recorded agent runs, ROS 2 bags and LangGraph threads become flows."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from ...edge import Append, InvalidValue, Replica
from ...memory import Memory, Transcript, read_transcripts
from ..arguments import (
    COUNT,
    FILE,
    flow_argument,
    folder_argument,
)
from ..command import command
from ..display.output import plural, say, say_json, warn
from ..display.progress import Progress
from ..errors import CommandError
from ..folders import open_device


@command("flowstate import robot-1 trip run.json")
@folder_argument("the device's folder, made if it is missing")
@flow_argument
@click.argument("file", type=FILE, help="an agent's messages as JSON or JSON Lines, an MCAP file, or a ROS 2 bag")
@click.option("--run", "number", metavar="N", type=COUNT, help="of a file with several runs, only the Nth")
@click.option("--append", is_flag=True, help="add to a flow that holds messages already")
@click.option("--topic", "topics", metavar="GLOB", multiple=True, help="of a bag, only these topics")
@click.option("--exclude", metavar="GLOB", multiple=True, help="of a bag, not these topics")
@click.option("--definitions", metavar="DIR", type=FILE, multiple=True, help=".msg files, for a bag that has none")
@click.option("--distro", metavar="NAME", help="whose standard messages such a bag has (default: humble)")
def import_file(
    folder: str, flow_name: str, file: str, number: int | None, append: bool, as_json: bool, **for_bags: Any
) -> None:
    """Each message becomes a node. Several runs get a flow each, FLOW/ID. A broken file imports nothing. A bag needs
    the `ros` extra; if its import is stopped, run it again to go on."""
    from ...integrations.ros import is_bag

    if is_bag(file):
        if number is not None:
            raise CommandError(f"{file} is read as a bag, which has no runs", "leave out --run")
        _import_bag(folder, flow_name, file, as_json, append=append, **for_bags)
    elif any(for_bags.values()):
        raise CommandError(
            f"{file} is not named like a bag", "leave out --topic, --exclude, --definitions and --distro"
        )
    else:
        _import_runs(folder, flow_name, file, number, append, as_json)


def _import_bag(folder: str, flow_name: str, file: str, as_json: bool, **options: Any) -> None:
    from ...integrations.ros import import_bag

    with open_device(folder, create=True) as replica, Progress("importing") as progress:

        def report(stage: str, done: int, total: int | None) -> None:
            progress.update(done, total, f"checked {done:,}" if stage == "checking" else "")

        imported = import_bag(replica, flow_name, file, progress=report, **options)
    if as_json:
        return say_json({"flow": flow_name, **asdict(imported)})
    say(f"imported {plural(imported.added, 'message')} of {plural(len(imported.topics), 'topic')} into {flow_name}")


def _import_runs(folder: str, flow_name: str, file: str, number: int | None, append: bool, as_json: bool) -> None:
    runs = read_transcripts(file)
    if number is not None:
        if number > len(runs):
            raise CommandError(f"{file} holds {plural(len(runs), 'run')}", f"give --run 1 to {len(runs)}")
        runs = [runs[number - 1]]
    plan = {name: run for name, run in zip(_flow_names(flow_name, runs), runs, strict=True) if run.messages}
    _check_storable(file, plan)
    imported, done = [], 0
    with open_device(folder, create=True) as replica:
        for name in sorted(plan.keys() & set(replica.flows())):
            if Memory(replica.flow(name)).steps(1) and not append:
                raise CommandError(f"the flow {name!r} holds messages already", "name another flow, or give --append")
        with Progress("importing", total=sum(len(run.messages) for run in plan.values())) as progress:
            for name, run in plan.items():
                memory = Memory(replica.flow(name))
                for message in run.messages:
                    memory.add(message)
                    progress.update(done := done + 1)
                calls = sum(len(message.get("tool_calls") or ()) for message in run.messages)
                imported.append((name, len(run.messages), calls, run.notes))
    if as_json:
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


def _check_storable(file: str, plan: dict[str, Transcript]) -> None:
    """Each message is a node of its own, so whatever a replica would refuse has to be found before the first."""
    for name, run in plan.items():
        with Replica(":memory:") as scratch:
            flow = scratch.flow(name)
            for number, message in enumerate(run.messages, 1):
                try:
                    flow.update({("memory", "log"): Append({"says": message})}, checkpoint=False)
                except InvalidValue as error:
                    raise InvalidValue(f"{file}: message {number} of {name} cannot be stored: {error}") from None


@command("flowstate import-threads robot-1 checkpoints.sqlite")
@folder_argument("the device's folder, made if it is missing")
@click.argument("file", type=FILE, help="the SqliteSaver's database, which is only read")
@click.option("--prefix", metavar="PREFIX", default="langgraph/threads/", help="your FlowStateSaver's prefix")
def import_threads(folder: str, file: str, prefix: str, as_json: bool) -> None:
    """It needs the `langgraph` extra, but none of your classes. Run it again to add what is new. Each copy is compared
    with its original: a thread that differs is named, the others are still copied, and the status is 2."""
    from ...integrations.langgraph.importing import ThreadsNotImported
    from ...integrations.langgraph.sqlite_file import open_sqlite_file

    with open_sqlite_file(file) as saved, open_device(folder, create=True) as replica:
        try:
            with Progress("importing checkpoints") as progress:
                threads = saved.import_into(replica, prefix, progress.update)
        except ThreadsNotImported as error:
            threads = error.threads
    failed = [thread for thread in threads if thread.problem]
    if as_json:
        say_json([thread._asdict() for thread in threads])
    else:
        for thread in threads:
            if thread.problem or thread.skipped:
                warn(f"{thread.thread_id}: {thread.problem or thread.skipped}")
        matching = sum(not (thread.problem or thread.skipped) for thread in threads)
        added = plural(sum(thread.added for thread in threads), "checkpoint")
        say(f"added {added}; {matching:,} of {plural(len(threads), 'thread')} compared equal")
    if failed:
        raise CommandError(f"{plural(len(failed), 'thread')} failed", f"keep {file}; the other threads are in")
