"""The commands that find and erase personal data. Neither prints it unless asked to."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from getpass import getpass
from typing import Any

import click

from ...edge import Replica
from ...edge.redaction.scan import Finding, Scanner
from ...sync.document.json_form import format_path
from ...sync.flow.erase.strings import Sought
from ...sync.flow.reader import fetching
from ..arguments import every_flow_argument, flow_argument, folder_argument
from ..command import command
from ..display.output import plural, say, say_json, say_table, warn
from ..display.progress import Progress
from ..display.values import Path, parse_path, path_to_json
from ..errors import CommandError
from ..folders import open_either, read_flow

_DETECTORS = ("email", "phone", "card", "api_key")
_MAX_TEXT_BYTES = 1 << 16
_MAX_ROWS = 50


def _pattern(text: str) -> tuple[str, str]:
    name, _, pattern = text.partition("=")
    if not pattern:
        raise click.BadParameter("write a name and a regular expression, as in 'passport=P[0-9]{8}'")
    return name, pattern


@command("flowstate scan robot-1", "flowstate scan robot-1 trip --pattern 'passport=P[0-9]{8}'")
@folder_argument()
@every_flow_argument
@click.option("--detector", "detectors", type=click.Choice(_DETECTORS), multiple=True, help="use only these")
@click.option(
    "--pattern", "patterns", metavar="NAME=REGEX", type=_pattern, multiple=True, default=[], help="also look for these"
)
@click.option("--reveal", is_flag=True, help="print what was found in full, not at most four characters of it")
def scan(
    folder: str,
    flow_name: str | None,
    detectors: Sequence[str],
    patterns: Sequence[tuple[str, str]],
    reveal: bool,
    as_json: bool,
) -> int:
    """It searches every branch and all of history, and exits with 1 if it finds anything."""
    for name, uses in Counter(name for name, _ in patterns).items():
        if uses > 1:
            raise CommandError(f"{uses} patterns are named {name!r}", "give each a name of its own")
    scanner = Scanner(detectors=detectors or _DETECTORS, custom=dict(patterns))
    search = fetching(lambda reader: scanner.scan(reader.internal.flow))
    found: list[tuple[str, Path | None, Finding]] = []
    with open_either(folder) as holder:
        names = holder.flows() if flow_name is None else [flow_name]
        with Progress("scanning", len(names)) as progress:
            for done, name in enumerate(names, 1):
                flow = read_flow(holder, name)
                found += [(name, None, Finding(kind, (), {data: None})) for kind, data in scanner.inside(name)]
                found += [(name, finding.path, finding) for finding in search(flow)]
                progress.update(done)

    def shown(key: Any) -> Any:
        return key if reveal else _masked_key(scanner, key)

    rows = [
        (
            shown(name),
            path and tuple(map(shown, path)),
            finding,
            [data if reveal else _masked(data) for data in finding.data],
        )
        for name, path, finding in found
    ]
    if as_json:
        findings = [
            {
                "flow": name,
                "path": None if path is None else path_to_json(path),
                "detector": finding.detector,
                "found": data,
                "nodes": list(finding.nodes),
            }
            for name, path, finding, data in rows
        ]
        say_json({"flows": len(names), "findings": findings})
    elif rows:
        table = (
            [name, _place(path), finding.detector, f"{len(finding.nodes):,}", _several(data, reveal)]
            for name, path, finding, data in rows
        )
        say_table(table, header=["FLOW", "PATH", "DETECTOR", "NODES", "FOUND"])
        different = len({data for _, _, finding in found for data in finding.data})
        flows = len({name for name, _, _ in found})
        say(f"Found {plural(different, 'item')} in {flows:,} of {plural(len(names), 'flow')}; see `flowstate erase`.")
    else:
        say(f"Found nothing in {plural(len(names), 'flow')}.")
    return int(bool(found))


def _masked(data: str) -> str:
    """Enough to tell findings apart: at most a quarter of it, and four characters."""
    ends = min(len(data) // 8, 2)
    return f"{data[:ends]}…{data[len(data) - ends :]}"


def _masked_key(scanner: Scanner, key: Any) -> Any:
    if not scanner.inside(key):
        return key
    if type(key) is not str or not (spans := scanner.find(key)):
        return "…"
    for start, stop, _ in reversed(spans):
        key = key[:start] + _masked(key[start:stop]) + key[stop:]
    return key


def _several(data: Sequence[str], every: bool) -> str:
    return ", ".join(data) if every or len(data) <= 3 else f"{', '.join(data[:3])} and {len(data) - 3:,} more"


def _place(path: Path | None) -> str:
    return "(its name)" if path is None else format_path(path) if path else "(metadata)"


@command(
    "flowstate erase robot-1 trip --text - --dry-run",
    "flowstate erase fleet trip --path guest.passport",
    exactly_one=["--text", "--path", "--everything", "--missing"],
)
@folder_argument()
@flow_argument
@click.option("--text", help="every record that holds this text, in any case; - asks for it, or reads standard input")
@click.option("--path", metavar="PATH", type=parse_path, help="all that was ever at or below this path")
@click.option("--everything", is_flag=True, help="every record of the flow")
@click.option("--missing", is_flag=True, help="on the aggregator: what only a revoked key has erased")
@click.option("--dry-run", is_flag=True, help="list the records, and erase nothing")
def erase(
    folder: str,
    flow_name: str,
    text: str | None,
    path: Path | None,
    everything: bool,
    missing: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """It covers every branch, and reaches the other devices as they sync. Nothing undoes it. If this device may not
    erase some of the records, it erases the rest and exits with 1."""
    with open_either(folder) as holder:
        flow = read_flow(holder, flow_name)
        text = _read_text() if text == "-" else text
        with Progress("erasing"):
            if not missing:
                erasure = flow.erase(text, path=path, everything=everything, dry_run=dry_run)
            elif isinstance(holder, Replica):
                raise CommandError("only the aggregator can give up missing records", "run this on its folder")
            else:
                erasure = holder.erase_missing(flow.name, dry_run=dry_run)

    sought = Sought(text) if text else None

    def shown(keys: Path) -> Path:
        """Keys that are erased are data too."""
        if sought:
            return tuple("…" if sought.in_value(key) else key for key in keys)
        return keys if dry_run else keys[: len(path or ())]

    if erasure.unsearched:
        warn(
            f"{plural(erasure.unsearched, 'part')} could not be fetched and searched. Erase a large value by --path,"
            " and trimmed history on the aggregator."
        )
    if erasure.traces:
        warn(f"The files of {folder} may still hold old copies: `flowstate compact DIR` removes them.")
    if as_json:
        erased, refused = (
            [{"node": one.node, "path": path_to_json(shown(one.path)), "author": one.author} for one in records]
            for records in (erasure.records, erasure.refused)
        )
        say_json(
            {
                "dry_run": dry_run,
                "records": erased,
                "refused": refused,
                "traces": erasure.traces,
                "unsearched": erasure.unsearched,
            }
        )
        return int(bool(refused))
    amount = f"{plural(len(erasure.records), 'record')} in {plural(len({one.node for one in erasure.records}), 'node')}"
    if erasure.records and dry_run:
        _list(erasure.records, shown)
        say(f"Would erase {amount}. Nothing was changed.")
    elif erasure.records:
        say(f"Erased {amount}. The other devices erase them as they sync.")
    elif not erasure.refused:
        say("Found nothing to erase.")
    if erasure.refused:
        authors = ", ".join(sorted({one.author for one in erasure.refused}))
        say(
            f"This device may not erase {plural(len(erasure.refused), 'record')} by {authors}; "
            "run the same command on the aggregator's folder."
        )
    return int(bool(erasure.refused))


def _list(records: Sequence[Any], shown: Callable[[Path], Path]) -> None:
    counts = Counter((_place(shown(one.path)), one.author) for one in records)
    rows = [[place, author, f"{count:,}"] for (place, author), count in counts.most_common(_MAX_ROWS)]
    say_table(rows, header=["PATH", "AUTHOR", "RECORDS"])
    if len(counts) > _MAX_ROWS:
        say(f"and {len(counts) - _MAX_ROWS:,} more; --json lists them all")


def _read_text() -> str:
    if sys.stdin.isatty():
        try:
            return getpass("Text to erase (not shown): ")
        except EOFError:
            return ""
    data = sys.stdin.buffer.read(_MAX_TEXT_BYTES + 1)
    if len(data) > _MAX_TEXT_BYTES:
        raise CommandError(f"the text is over {_MAX_TEXT_BYTES:,} bytes", "a part of it finds the same records")
    try:
        text = data.decode(json.detect_encoding(data)).strip()
    except UnicodeDecodeError:
        raise CommandError("the text on standard input is not UTF-8", "save it in that encoding") from None
    if set(text) & set("\r\n\0"):
        raise CommandError("standard input is not one line of text", "erase one text at a time, saved as UTF-8")
    return text
