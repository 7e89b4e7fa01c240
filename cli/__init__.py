"""The `flowstate` command.

Each module in `_GROUPS` has a `register(commands)`. It imports the library inside its commands, never at its top, so
that `--help` answers at once.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..proto.errors import FlowStateError
from .arguments import Commands, Parser
from .mistakes import explain
from .output import prepare_streams, warn

__all__ = ["main"]

_GROUPS: tuple[str, ...] = (
    # in the order of --help
    "demo",
    "cloud",
    "broker",
    "syncing",
    "health",
    "reading",
    "writing",
    "importing",
    "auditing",
    "privacy",
    "ui",
    "simulate",
    "mcp",
)


def _build_parser() -> Parser:
    parser = Parser(
        prog="flowstate",
        description="Execution memory for agents and robots that keeps working when the network does not.",
        epilog="Start with `flowstate demo`. `flowstate COMMAND --help` shows a command's flags and an example.",
    )
    parser.add_version()
    commands = Commands(parser)
    for group in _GROUPS:
        import_module(f".{group}", __name__).register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    prepare_streams()
    try:
        try:
            args = _build_parser().parse_args(argv)
            status: int = args.run(args) or 0
        except SystemExit as stop:  # --help and --version
            status = int(stop.code or 0)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FlowStateError, OSError) as error:
        line, status = explain(error)
        warn(f"flowstate: {line}")
    return status
