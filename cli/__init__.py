"""The `flowstate` command.

Each module in `_SECTIONS` has a `register(commands)`. It imports the library inside its commands, never at its top, so
that `--help` answers at once.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from ..proto.errors import FlowStateError
from .arguments import Commands, Parser
from .commands.completion import complete
from .commands.secret import using_secret
from .display.output import drop_unwritable_output, prepare_streams, warn
from .mistakes import explain

__all__ = ["main"]

_SECTIONS: dict[str, tuple[str, ...]] = {
    # in the order of --help
    "getting started": ("demo", "simulate", "completion"),
    "joining and running a fleet": ("syncing", "cloud", "devices", "broker"),
    "looking into flows": ("reading", "ui"),
    "changing flows": ("writing", "importing", "threads", "mcp"),
    "looking after a folder": ("health", "compacting", "secret"),
    "bundles and repair": ("auditing",),
    "personal data": ("privacy",),
}


def _build_parser() -> Parser:
    parser = Parser(
        prog="flowstate",
        epilog="`flowstate COMMAND --help` shows a command's flags and an example.",
    )
    parser.add_version()
    commands = Commands(parser, listed=False)
    lines = ["Execution memory for agents and robots that keeps working when the network", "does not."]
    for title, modules in _SECTIONS.items():
        earlier = len(parser.subcommands)
        for module in modules:
            import_module(".demo.command" if module == "demo" else f".commands.{module}", __name__).register(commands)
        added = list(parser.subcommands.items())[earlier:]
        lines += "", f"{title}:", *(f"  {name:<14}  {child.summary}" for name, child in added)
    parser.usage, parser.description = "%(prog)s [-h] [--version] COMMAND ...", "\n".join(lines)
    return parser


def _run(words: Sequence[str]) -> int:
    parser = _build_parser()
    if words and words[0] == "__complete":
        return complete(parser, words[1:])
    if words and words[0] == "help":  # as in git
        words = [*words[1:], "--help"]
    try:
        args = parser.parse_args(words)
    except SystemExit as stop:  # --help and --version
        return int(stop.code or 0)
    with using_secret(getattr(args, "secret_file", None)):
        return args.run(args) or 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    prepare_streams()
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader has what it wanted
        status = 141
    except (FlowStateError, OSError) as error:
        line, status = explain(error)
        with suppress(OSError):
            warn(f"flowstate: {line}")
    drop_unwritable_output()
    return status
