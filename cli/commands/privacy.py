"""The commands that find and erase personal data. Neither prints it unless asked to."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..arguments import Args, Commands
from ..display.output import plural, say, say_json, say_table, warn
from ..display.progress import Progress
from ..display.values import Path, format_path, parse_path, path_to_json
from ..folders import open_either, read_flow
from ..mistakes import Mistake

if TYPE_CHECKING:
    from ...edge.redaction.scan import Scanner

_DETECTORS = ("email", "phone", "card", "api_key")
_MAX_TEXT_BYTES = 1 << 16
_MAX_ROWS = 50


def register(commands: Commands) -> None:
    parser = commands.add(
        "scan",
        _scan,
        "find personal data and secrets in what is stored",
        details="It searches every branch and all of history, and exits with 1 if it finds anything.",
        example="flowstate scan robot-1\nflowstate scan robot-1 trip --pattern 'passport=P[0-9]{8}'",
    )
    parser.add_folder()
    parser.add_argument("flow", metavar="FLOW", nargs="?", help="one flow (default: all)")
    parser.add_argument(
        "--detector",
        metavar="NAME",
        action="append",
        choices=_DETECTORS,
        help=f"use only this one of {', '.join(_DETECTORS)}; may be repeated",
    )
    parser.add_argument(
        "--pattern",
        metavar="NAME=REGEX",
        action="append",
        type=_pattern,
        default=[],
        help="also look for a regular expression; may be repeated",
    )
    parser.add_argument("--reveal", action="store_true", help="print what was found in full")

    parser = commands.add(
        "erase",
        _erase,
        "remove data from a flow and its history, for good",
        details="It covers every branch, and reaches the other devices as they sync. Nothing undoes it.\n"
        "It exits with 1 if this device may not erase some of the records.",
        example="flowstate erase robot-1 trip --text - --dry-run\nflowstate erase fleet trip --path guest.passport",
    )
    parser.add_folder()
    parser.add_flow()
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--text",
        metavar="TEXT",
        help="every record that holds this text, in any case; - reads it from standard input or asks for it",
    )
    what.add_argument("--path", metavar="PATH", help="all that was ever at or below this path")
    what.add_argument("--everything", action="store_true", help="every record of the flow")
    what.add_argument("--missing", action="store_true", help="on the aggregator: what only a revoked key has erased")
    parser.add_argument("--dry-run", action="store_true", help="list the records, and erase nothing")


def _pattern(text: str) -> tuple[str, str]:
    name, _, pattern = text.partition("=")
    if not pattern:
        raise argparse.ArgumentTypeError("write a name and a regular expression, as in 'passport=P[0-9]{8}'")
    return name, pattern


def _scan(args: Args) -> int:
    from ...edge.redaction.scan import Finding, Scanner
    from ...sync.flow.reader import fetching

    for name, uses in Counter(name for name, _ in args.pattern).items():
        if uses > 1:
            raise Mistake(f"{uses} patterns are named {name!r}", "give each a name of its own")
    scanner = Scanner(detectors=args.detector or _DETECTORS, custom=dict(args.pattern))
    scan = fetching(lambda reader: scanner.scan(reader._flow))
    found: list[tuple[str, Path | None, Finding]] = []
    with open_either(args.folder) as holder:
        names = holder.flows() if args.flow is None else [args.flow]
        with Progress("scanning", len(names)) as progress:
            for done, name in enumerate(names, 1):
                flow = read_flow(holder, name)
                found += [(name, None, Finding(kind, (), {data: None})) for kind, data in scanner.inside(name)]
                found += [(name, finding.path, finding) for finding in scan(flow)]
                progress.update(done)

    def shown(key: Any) -> Any:
        return key if args.reveal else _masked_key(scanner, key)

    rows = [
        (
            shown(name),
            path and tuple(map(shown, path)),
            finding,
            [data if args.reveal else _masked(data) for data in finding.data],
        )
        for name, path, finding in found
    ]
    if args.json:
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
            [name, _place(path), finding.detector, f"{len(finding.nodes):,}", _several(data, args.reveal)]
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


def _erase(args: Args) -> int:
    from ...edge import Replica
    from ...sync.flow.erase.strings import Sought

    path = None if args.path is None else parse_path(args.path)
    with open_either(args.folder) as holder:
        flow = read_flow(holder, args.flow)
        text = _read_text() if args.text == "-" else args.text
        with Progress("erasing"):
            if not args.missing:
                erasure = flow.erase(text, path=path, everything=args.everything, dry_run=args.dry_run)
            elif isinstance(holder, Replica):
                raise Mistake("only the aggregator can give up missing records", "run this on its folder")
            else:
                erasure = holder.erase_missing(flow.name, dry_run=args.dry_run)

    sought = Sought(text) if text else None

    def shown(keys: Path) -> Path:
        """Keys that are erased are data too."""
        if sought:
            return tuple("…" if sought.in_value(key) else key for key in keys)
        return keys if args.dry_run else keys[: len(path or ())]

    if erasure.unsearched:
        warn(f"{plural(erasure.unsearched, 'large value')} could not be fetched and searched; erase those by --path.")
    if erasure.traces:
        warn(f"The files of {args.folder} may still hold old copies: `flowstate compact DIR` removes them.")
    if args.json:
        erased, refused = (
            [{"node": one.node, "path": path_to_json(shown(one.path)), "author": one.author} for one in records]
            for records in (erasure.records, erasure.refused)
        )
        say_json(
            {
                "dry_run": args.dry_run,
                "records": erased,
                "refused": refused,
                "traces": erasure.traces,
                "unsearched": erasure.unsearched,
            }
        )
        return int(bool(refused))
    amount = f"{plural(len(erasure.records), 'record')} in {plural(len({one.node for one in erasure.records}), 'node')}"
    if erasure.records and args.dry_run:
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
        from getpass import getpass

        try:
            return getpass("Text to erase (not shown): ")
        except EOFError:
            return ""
    data = sys.stdin.buffer.read(_MAX_TEXT_BYTES + 1)
    if len(data) > _MAX_TEXT_BYTES:
        raise Mistake(f"the text is over {_MAX_TEXT_BYTES:,} bytes", "a part of it finds the same records")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").strip()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise Mistake("the text on standard input is not UTF-8", "save it in that encoding")
    if "\n" in text or "\r" in text:
        raise Mistake("standard input has several lines", "erase one text at a time")
    return text
