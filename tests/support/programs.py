"""Small Python programs in processes of their own, as a user of the device library would write them."""

import subprocess
import sys
from contextlib import contextmanager
from textwrap import dedent

_PRELUDE = "import os, sys\nfrom flowstate.edge import *\n"


@contextmanager
def program(source, *arguments):
    command = [sys.executable, "-Puc", _PRELUDE + dedent(source), *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """Closes its input, and returns the rest of its output as lines."""
    process.stdin.close()
    lines = process.stdout.read().splitlines()
    assert process.wait(60) == 0
    return lines


def run_program(source, *arguments):
    with program(source, *arguments) as process:
        return finish(process)
