"""How a command is declared, and the arguments that mean the same in every command."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from .mistakes import Mistake

Args = argparse.Namespace
Run = Callable[[Args], int | None]
"""A command. It returns its exit status (None is 0), and raises a FlowStateError for a mistake."""


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog)
        self._action_max_length = 17  # argparse measures commands without their indent, and wraps the longest


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, every new flag would break somebody's script.
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **options)
        self.subcommands: dict[str, Parser] = {}
        self.summary = ""
        self._single_pass = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Plain argparse refuses `show DIR FLOW --json STATE`. Its intermixed mode calls back into this method.
        if self._single_pass or self._subparsers is not None:
            return super().parse_known_args(args, namespace)
        self._single_pass = True
        try:
            if "--" in (args or ()):
                namespace, extra = super().parse_known_args(args, namespace)
            else:
                namespace, extra = self.parse_known_intermixed_args(args, namespace)
        finally:
            self._single_pass = False
        if extra:
            self.error(f"unrecognized arguments: {' '.join(extra)}")
        return namespace, extra

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if self.subcommands and action.choices is not None and value not in action.choices:
            from difflib import get_close_matches

            close = get_close_matches(value, self.subcommands, n=1)
            if close:
                raise Mistake(f"there is no command {value!r}", f"did you mean `{self.prog} {close[0]}`?")
            self.error(f"there is no command {value!r}")
        super()._check_value(action, value)

    def error(self, message: str) -> NoReturn:
        raise Mistake(message, f"see `{self.prog} --help`")

    def add_version(self) -> None:
        self.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")

    def add_folder(self, help: str = "a device's or an aggregator's folder") -> None:
        """Also adds --secret-file, which `main` applies."""
        self.add_argument("folder", metavar="DIR", type=folder_name, help=help)
        self.add_argument_group("encryption").add_argument(
            "--secret-file",
            metavar="FILE",
            type=file_name,
            help="the folder's secret (default: FLOWSTATE_SECRET_FILE or FLOWSTATE_SECRET, if one is set)",
        )

    def add_flow(self) -> None:
        self.add_argument("flow", metavar="FLOW", help="the flow's name")

    def add_branch(self) -> None:
        self.add_argument("--branch", metavar="NAME", default="main", help="the branch (default: main)")

    def add_nats(self, help: str) -> None:
        self.add_argument("--nats", metavar="URL", type=_url, help=help)

    def add_timeout(self, group: argparse._ActionsContainer | None = None) -> None:
        (group or self).add_argument(
            "--timeout", metavar="SECONDS", type=seconds, default=30.0, help="how long to keep trying (default: 30)"
        )


class Commands:
    """The commands under `flowstate`, or under a group such as `flowstate cloud`."""

    def __init__(self, parser: Parser, *, listed: bool = True) -> None:
        """Unless they are `listed`, --help leaves the commands to the parser's description."""

        def no_command(args: Args) -> int:
            parser.print_help(sys.stderr)
            return 2

        parser.set_defaults(run=no_command)
        self._parent = parser
        self._groups: dict[str, Commands] = {}
        shown: dict[str, Any] = {"title": "commands"} if listed else {"help": argparse.SUPPRESS}
        self._choices = parser.add_subparsers(metavar="COMMAND", parser_class=Parser, **shown)

    def add(self, name: str, run: Run, summary: str, *, example: str, details: str = "", json: bool = True) -> Parser:
        """Declare a command. `example` is one command line, or several. With `json` it gets the flag --json."""
        lines = "".join(f"\n  {line}" for line in example.splitlines())
        parser = self._add(name, summary, details, f"example:{lines}")
        parser.set_defaults(run=run)
        if json:
            parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    def group(self, name: str, summary: str, *, example: str) -> Commands:
        lines = "".join(f"\n  {line}" for line in example.splitlines())
        self._groups[name] = Commands(self._add(name, summary, "", f"example:{lines}"))
        return self._groups[name]

    def subgroup(self, name: str) -> Commands:
        """A group that an earlier module declared."""
        return self._groups[name]

    def _add(self, name: str, summary: str, details: str, epilog: str) -> Parser:
        description = f"{summary[0].upper()}{summary[1:]}.\n\n{details}".strip()
        parser = self._choices.add_parser(name, help=summary, description=description, epilog=epilog)
        self._parent.subcommands[name], parser.summary = parser, summary
        return parser


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def duration(text: str) -> int:
    """In seconds."""
    match = re.fullmatch(r"([1-9][0-9]{0,5})([smhd])", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m, 12h or 7d")
    return int(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def count(text: str) -> int:
    try:
        value = int(text)
    except ValueError:
        value = 0
    if not 0 < value < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {(1 << 31) - 1}")
    return value


def size(text: str) -> int:
    """In bytes. A small b could mean bits, so it is refused."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kKMGT])(i?))?B?", text)
    if match is None or (not match[2] and "." in text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500kB, 1.5GB or 2GiB")
    power = " KMGT".index((match[2] or " ").upper())
    return round(float(match[1]) * math.pow(1024 if match[3] else 1000, power))


def file_name(text: str) -> str:
    if not text or "\0" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a file")
    name = os.path.expanduser(text)
    return os.path.abspath(name) if name.startswith("~") else name  # so that nothing tries to expand it again


def folder_name(text: str) -> str:
    # An unset shell variable must not mean the current folder.
    if not text or text == ":memory:" or "\0" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a folder")
    if (name := os.path.expanduser(text)).startswith("~"):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is in nobody's home folder")
    return name


def _url(text: str) -> str:
    from ..sync.nats.address import check_url, embed_ca

    check_url(url := embed_ca(text))
    return url


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"flowstate {version('flowstate-sync')}")
        parser.exit()
