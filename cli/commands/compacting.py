"""`flowstate compact`: a folder gives disk back, and loses the last traces of what was erased."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import click

from ...edge import Compaction
from ...sync.history.host import Host
from ..arguments import (
    duration,
    folder_argument,
    size,
)
from ..command import command
from ..display.output import format_bytes, format_names, plural, say, say_json, warn
from ..display.progress import Progress
from ..errors import CommandError
from ..folders import is_aggregator, open_aggregator, open_device


@command("flowstate compact robot-1", "flowstate compact robot-1 --max-bytes 1GB --idle 12h")
@folder_argument()
@click.option(
    "--max-bytes", metavar="SIZE", type=size, help="while a device is larger, evict tensors, idle flows and old history"
)
@click.option(
    "--idle",
    metavar="DURATION",
    type=duration,
    default="1h",
    help="a flow is idle when it is open nowhere, and was not used or changed for this long",
)
def compact(folder: str, max_bytes: int | None, idle: int, as_json: bool) -> int:
    """Every state reads the same afterwards, and only what the aggregator has confirmed is evicted. It also removes the
    old copies that an erasure left. It exits with 1 if a reader prevents that, or if the folder is still too large."""
    if is_aggregator(folder):
        return _compact_aggregator(folder, max_bytes, as_json)
    with open_device(folder) as replica:
        with Progress("compacting") as progress:
            done = replica.compact(max_bytes, idle_s=idle, progress=progress.update)
        traces = _has_traces(replica.host)
    if as_json:
        say_json(vars(done) | {"traces": traces})
        return int(done.excess_bytes > 0 or traces)
    _say_sizes(folder, done.bytes_before, done.bytes_after, traces)
    if done.evicted_chunks or done.evicted_flows:
        evicted = f"{plural(done.evicted_chunks, 'chunk')} of tensors and {plural(len(done.evicted_flows), 'flow')}"
        say(f"Evicted {evicted}. They are fetched again when they are read.")
    if done.trimmed_nodes:
        say(f"Trimmed {plural(done.trimmed_nodes, 'node')} of history, which the aggregator still has.")
    if done.skipped_flows:
        skipped = f"{plural(len(done.skipped_flows), 'flow')}, first {done.skipped_flows[0]!r}"
        warn(f"Skipped {skipped}: damaged, or of a newer format. `flowstate verify` says which.")
    if done.excess_bytes:
        warn(f"It is still {format_bytes(done.excess_bytes)} over. {_why_over(done)}")
    return int(done.excess_bytes > 0 or traces)


def _why_over(done: Compaction) -> str:
    causes = (
        (done.unacknowledged_flows, "Unacknowledged", "sync first"),
        (done.open_flows, "Open in a program", "close the handles, or stop it"),
        (done.recent_flows, "Used or changed lately", "lower --idle"),
    )
    found = [f"{cause}: {format_names(names)}; {remedy}." for names, cause, remedy in causes if names]
    return " ".join(found) or "The rest is the folder's own tables and its smallest flows: raise --max-bytes."


def _compact_aggregator(folder: str, max_bytes: int | None, as_json: bool) -> int:
    from ...cloud.settings import read_settings

    if max_bytes is not None:
        raise CommandError("an aggregator evicts nothing", "leave out --max-bytes")
    if read_settings(Path(folder)).database:
        raise CommandError(f"{folder} keeps its data in PostgreSQL", "use that server's VACUUM")
    with open_aggregator(folder, with_data=True) as aggregator, Progress("compacting"):
        before = _database_bytes(folder)
        aggregator.compact()
        after, traces = _database_bytes(folder), _has_traces(aggregator.host)
    if as_json:
        say_json({"bytes_before": before, "bytes_after": after, "traces": traces})
    else:
        _say_sizes(folder, before, after, traces)
    return int(traces)


def _database_bytes(folder: str) -> int:
    total = 0
    for path in Path(folder).glob("flowstate.db*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def _has_traces(store: Host) -> bool:
    return not store.cleanup.finish(look=True) or store.store.setting("fragments") is not None


def _say_sizes(folder: str, before: int, after: int, traces: bool) -> None:
    say(f"Compacted {folder} from {format_bytes(before)} to {format_bytes(after)}.")
    if traces:
        warn("Its files may still hold erased data, because a process was reading them: run this again.")
