"""`flowstate cloud claims` and `cloud break`: who holds which path, and ending that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ...edge import Claim
from ...sync.document.json_form import format_path
from ..arguments import aggregator_argument, flow_argument
from ..command import command
from ..display.output import format_time, say, say_json, say_table
from ..display.values import Path, parse_path, path_to_json
from ..folders import open_aggregator


@command("flowstate cloud claims fleet")
@aggregator_argument
@click.argument("flow", required=False, help="one flow (default: all)")
def claims(folder: str, flow: str | None, as_json: bool) -> None:
    """Those that have expired, or whose holder is revoked, are free and are not listed."""
    with open_aggregator(folder, with_data=True) as aggregator:
        found = aggregator.claims(flow)
    if as_json:
        return say_json(_to_json(found))
    if not found:
        return say("Nothing is claimed.")
    rows = [
        [one.flow, _path(one), one.holder, str(one.token), format_time(one.expires) if one.expires else "never"]
        for one in found
    ]
    say_table(rows, header=["FLOW", "PATH", "HOLDER", "TOKEN", "EXPIRES"])


@command("flowstate cloud break fleet depot tasks.t7")
@aggregator_argument
@flow_argument
@click.argument("path", type=parse_path, help="the leases at and below this path end")
def break_claim(folder: str, flow_name: str, path: Path, as_json: bool) -> None:
    """What the holder has not yet sent under the lease is kept as stale, and does not become the value."""
    with open_aggregator(folder, with_data=True) as aggregator:
        ended = aggregator.break_claim(flow_name, path)
    if as_json:
        return say_json(_to_json(ended))
    for one in ended:
        say(f"Ended the lease of {one.holder} on {_path(one)}.")


def _path(claim: Claim) -> str:
    return format_path(claim.path) if claim.path else "(erased)"


def _to_json(found: Sequence[Claim]) -> list[dict[str, Any]]:
    return [
        {**vars(one), "path": path_to_json(one.path), "expires": one.expires and one.expires.isoformat()}
        for one in found
    ]
