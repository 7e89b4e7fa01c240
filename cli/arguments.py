"""The arguments, flags and kinds of value that mean the same in every command."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import click

from ..proto.errors import UsageError
from .completion import complete_branches, complete_flows, complete_states

_Function = TypeVar("_Function", bound=Callable[..., Any])


class FileName(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value or "\0" in value:
            self.fail(f"{value!r} is not the name of a file")
        name = os.path.expanduser(value)
        # Made absolute so that nothing tries to expand it again.
        return self.coerce_path_result(os.path.abspath(name) if name.startswith("~") else name)


class _FolderName(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        # An unset shell variable must not mean the current folder.
        if not value or value == ":memory:" or "\0" in value:
            self.fail(f"{value!r} is not the name of a folder")
        if (name := os.path.expanduser(value)).startswith("~"):
            self.fail(f"{value!r:.80} is in nobody's home folder")
        return name


FILE, FOLDER, COUNT = FileName(), _FolderName(file_okay=False), click.IntRange(1, (1 << 31) - 1)


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 10**9:  # click.FloatRange lets nan through
            return float(text)
    raise click.BadParameter(f"{text!r} is not a number of seconds above 0")


def duration(text: str) -> int:
    """In seconds."""
    match = re.fullmatch(r"([1-9][0-9]{0,5})([smhd])", text)
    if match is None:
        raise click.BadParameter(f"{text!r} is not a duration such as 90s, 30m, 12h or 7d")
    return int(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def size(text: str) -> int:
    """In bytes. A small b could mean bits, so it is refused."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kKMGT])(i?))?B?", text)
    if match is None or (not match[2] and "." in text):
        raise click.BadParameter(f"{text!r} is not a size such as 500kB, 1.5GB or 2GiB")
    power = " KMGT".index((match[2] or " ").upper())
    return round(float(match[1]) * math.pow(1024 if match[3] else 1000, power))


def nats_url(text: str) -> str:
    from ..sync.nats.address import check_url, embed_ca

    try:
        check_url(url := embed_ca(text))
    except UsageError as error:
        raise click.BadParameter(str(error)) from None
    return url


def folder_argument(help: str = "a device's or an aggregator's folder") -> Callable[[_Function], _Function]:
    """DIR, and its --secret-file, which `Command` applies."""
    folder = click.argument("folder", metavar="DIR", type=FOLDER, help=help)
    about = "the folder's secret (default: FLOWSTATE_SECRET_FILE or FLOWSTATE_SECRET, if one is set)"
    return lambda function: folder(click.option("--secret-file", type=FILE, metavar="FILE", help=about)(function))


aggregator_argument = folder_argument("the aggregator's folder")
flow_argument = click.argument("flow_name", metavar="FLOW", shell_complete=complete_flows, help="the flow's name")
every_flow_argument = click.argument(
    "flow_name", metavar="[FLOW]", required=False, shell_complete=complete_flows, help="one flow (default: all)"
)
state_argument = partial(
    click.argument, shell_complete=complete_states, help="a state id, or its first 6 or more digits"
)
branch_option = click.option(
    "--branch", metavar="NAME", default="main", shell_complete=complete_branches, help="the branch"
)
nats_option = partial(
    click.option, "--nats", metavar="URL", type=nats_url, help="the broker, in place of the one in the invitation"
)
timeout_option = click.option(
    "--timeout", metavar="SECONDS", type=seconds, default=30.0, help="how long to keep trying"
)
