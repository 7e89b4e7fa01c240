"""The `flowstate` command, built on click.

`commands` lists every command and holds their code, `arguments` has what they share, and `display` prints.
Start-up imports none of the library: a command's module is loaded only when that command is used.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from ..proto.errors import FlowStateError
from .commands import flowstate
from .display.output import drop_unwritable_output, prepare_streams, warn
from .errors import explain

__all__ = ["main"]


def _run(words: list[str]) -> int:
    if instruction := os.environ.get("_FLOWSTATE_COMPLETE"):
        from .completion import answer_shell

        return answer_shell(instruction)
    if words[:1] == ["help"]:  # as in git
        words = [*words[1:], "--help"]
    try:
        # Not click's own main(), which exits with 1 on Ctrl-C and on a closed pipe.
        with flowstate.make_context("flowstate", words) as context:
            return flowstate.invoke(context) or 0
    except click.exceptions.Exit as stop:  # --help and --version
        return stop.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    prepare_streams()
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader has what it wanted
        status = 141
    except (FlowStateError, OSError, click.UsageError) as error:
        line, status = explain(error)
        with suppress(OSError):
            warn(f"flowstate: {line}")
    drop_unwritable_output()
    return status
