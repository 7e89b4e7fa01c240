"""`flowstate cloud retain` and `cloud late`: the aggregator trims old history, and keeps work that comes too late."""

from __future__ import annotations

import shlex

import click

from ..arguments import aggregator_argument, duration
from ..command import command
from ..display.output import format_names, format_time, plural, say, say_json, say_table, warn
from ..errors import CommandError
from ..folders import open_aggregator


@command("flowstate cloud retain fleet 'robots/*' --keep 30d --archive cold", "flowstate cloud retain fleet")
@aggregator_argument
@click.argument("pattern", required=False, help="a glob of flows (default: apply and list what is set)")
@click.option("--keep", metavar="DURATION", type=duration, help="how much history stays, such as 12h or 30d")
@click.option(
    "--wait",
    metavar="DURATION",
    type=duration,
    help="how much more for a member that has not synced (default: as much again)",
)
@click.option("--archive", metavar="FOLDER", help="first write what goes here, as bundles")
@click.option("--off", is_flag=True, help="stop trimming these flows")
@click.option("--dry-run", is_flag=True, help="say what would go, and change nothing")
def retain(
    folder: str,
    pattern: str | None,
    keep: int | None,
    wait: int | None,
    archive: str | None,
    off: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """It trims now, and a running aggregator goes on doing so. The present state always stays. It exits with 1 if a
    flow could not be trimmed."""
    if (keep is not None) + off != (pattern is not None) or (keep is None and (wait or archive or dry_run)):
        raise CommandError("these options do not go together", "give a pattern with --keep or with --off, or nothing")
    with open_aggregator(folder, with_data=True) as aggregator:
        if pattern is None:
            done = aggregator.apply_retention()
        else:
            done = aggregator.retain(pattern, keep, wait_s=wait, archive=archive, dry_run=dry_run)
        policies = aggregator.retention()
    if as_json:
        say_json({"policies": list(map(vars, policies)), "flows": list(map(vars, done)), "dry_run": dry_run})
    else:
        rows = [[one.pattern, _span(one.keep_s), _span(one.wait_s), one.archive or "none"] for one in policies]
        if rows:
            say_table(rows, header=["PATTERN", "KEEP", "WAIT", "ARCHIVE"])
        trimmed = f"{plural(sum(one.nodes for one in done), 'node')} of {plural(len(done), 'flow')}"
        say(f"{'Would trim' if dry_run else 'Trimmed'} {trimmed}." if rows or dry_run else "All history is kept.")
        if behind := sorted({name for one in done for name in one.waits_for}):
            say(f"More is kept for {format_names(behind)}, which must sync first.")
        for one in (one for one in done if one.error):
            warn(f"flowstate: {one.flow} was not trimmed: {one.error}")
    return int(any(one.error for one in done))


def _span(seconds: float) -> str:
    unit, size_s = next((one for one in (("d", 86400), ("h", 3600), ("m", 60)) if not seconds % one[1]), ("s", 1))
    return f"{seconds / size_s:g}{unit}"


@command("flowstate cloud late fleet", "flowstate cloud late fleet --bring-in robots/7")
@aggregator_argument
@click.option(
    "--bring-in", "flow", metavar="FLOW", help="load this flow's trimmed history again, and merge its late work"
)
@click.option(
    "--from",
    "history",
    metavar="PATH",
    multiple=True,
    help="a bundle or a folder with that history, besides the archive",
)
@click.option(
    "--rewrite", is_flag=True, help="without the history: write the late updates anew, on the oldest kept state"
)
def late(folder: str, flow: str | None, history: tuple[str, ...], rewrite: bool, as_json: bool) -> None:
    """Until it is brought in, its writer can send that flow but receives nothing of it."""
    if (flow is None and (history or rewrite)) or (history and rewrite):
        raise CommandError("these options do not go together", "give --bring-in FLOW, with --from or with --rewrite")
    with open_aggregator(folder, with_data=True) as aggregator:
        count = 0 if flow is None else aggregator.bring_in(flow, history, rewrite=rewrite)
        left = aggregator.late_work()
    if as_json:
        listed = [{**vars(one), "first": one.first.isoformat(), "last": one.last.isoformat()} for one in left]
        return say_json({"brought_in": count, "late": listed})
    if flow is not None:
        say(f"Brought in {plural(count, 'late node')} of {flow}.")
    if not left:
        return say("No late work is waiting.")
    rows = [[one.flow, one.author, str(one.nodes), format_time(one.first), format_time(one.last)] for one in left]
    say_table(rows, header=["FLOW", "WRITTEN BY", "NODES", "FROM", "TO"])
    warn(f"Merge it with `flowstate cloud late {shlex.quote(folder)} --bring-in FLOW`.")
