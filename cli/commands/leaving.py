"""`flowstate unfollow`, `drop` and `cloud delete`: flows leave a device, or the whole fleet."""

from __future__ import annotations

import click

from ...sync.flow.threads.view import is_deleted_thread
from ..arguments import aggregator_argument, folder_argument
from ..command import command
from ..display.output import format_bytes, format_names, plural, say, say_json, say_table, warn
from ..errors import CommandError
from ..folders import open_aggregator, open_device


@command("flowstate unfollow robot-1 'missions/*'")
@folder_argument("a device's folder")
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True, help="as it was followed")
def unfollow(folder: str, patterns: tuple[str, ...], as_json: bool) -> None:
    """The flows that have arrived stay, and go on syncing, until you drop them."""
    with open_device(folder) as replica:
        replica.unfollow(*patterns)
    if as_json:
        say_json({"unfollowed": patterns})
    else:
        say(f"No longer following {format_names(patterns)}.")


@command("flowstate drop robot-1 missions/17")
@folder_argument("a device's folder")
@click.argument("flow", help="the flow's name")
@click.option("--discard", is_flag=True, help="also if it has work that the aggregator lacks, which is then lost")
def drop(folder: str, flow: str, discard: bool, as_json: bool) -> None:
    """The rest of the fleet keeps it. It comes back only when a program opens it by name."""
    with open_device(folder) as replica:
        before = replica.host.database.file_bytes()
        replica.drop(flow, discard=discard)
        freed_bytes = max(before - replica.host.database.file_bytes(), 0)
    if as_json:
        say_json({"dropped": flow, "freed_bytes": freed_bytes})
    else:
        say(f"Dropped {flow}, which freed {format_bytes(freed_bytes)}.")


@command("flowstate cloud delete fleet --match 'missions/2024-*' --dry-run", "flowstate cloud delete fleet missions/17")
@aggregator_argument
@click.argument("flows", metavar="[FLOW]...", nargs=-1, help="whole names")
@click.option("--match", "patterns", metavar="PATTERN", multiple=True, help="also the flows that match this glob")
@click.option("--deleted-threads", is_flag=True, help="of these, only the LangGraph threads that a saver has deleted")
@click.option("--dry-run", is_flag=True, help="list them, and change nothing")
def delete(
    folder: str, flows: tuple[str, ...], patterns: tuple[str, ...], deleted_threads: bool, dry_run: bool, as_json: bool
) -> int:
    """Nothing undoes it. Each device removes them when it next syncs, unless it has unacknowledged work in one. It
    exits with 1 if the folder's files may still hold some of them."""
    if not flows and not patterns:
        raise CommandError("there is nothing to delete", "name flows, or give --match PATTERN")
    with open_aggregator(folder, with_data=True) as aggregator:
        where = is_deleted_thread if deleted_threads else None
        counts = aggregator.delete_flows(*flows, match=patterns, where=where, dry_run=dry_run)
        traces = not dry_run and not aggregator.host.cleanup.finish(look=True)
    if as_json:
        listed = [{"flow": name, "nodes": nodes} for name, nodes in counts.items()]
        say_json({"flows": listed, "dry_run": dry_run, "traces": traces})
        return int(traces)
    say_table([name, plural(nodes, "node")] for name, nodes in counts.items())
    say(f"{'Would delete' if dry_run else 'Deleted'} {plural(len(counts), 'flow')}.")
    if traces:
        warn("A process was reading the files, which may still hold some of it: run `flowstate compact`.")
    return int(traces)
