"""Runs the `flowstate` command: in this process for speed, in the background, or on a terminal."""

import contextlib
import io
import json
import os
import pty
import signal
import subprocess
from typing import NamedTuple

import click
from servers import FLOWSTATE, wait_until

from flowstate.cli import main
from flowstate.cli.commands import flowstate
from flowstate.edge import Replica


def _leaves(command, words=()):
    if not isinstance(command, click.Group):
        yield " ".join(words), command
    for name in getattr(command, "commands", ()):
        yield from _leaves(command.resolve_command(click.Context(command), [name])[1], (*words, name))


COMMANDS = dict(_leaves(flowstate))
"""Each click command, by its words."""


def flags_of(name):
    return {flag: one for one in COMMANDS[name].params if isinstance(one, click.Option) for flag in one.opts}


class Result(NamedTuple):
    status: int
    out: str
    err: str


def attempt(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


def run(*arguments):
    result = attempt(*arguments)
    assert result.status == 0, result.err
    return result.out


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def run_json(*arguments):
    return strict_json(run(*arguments, "--json"))


def refused(*arguments, status=2):
    """The one line that a failing command prints."""
    result = attempt(*arguments)
    assert (result.status, result.out) == (status, ""), result
    assert result.err.startswith("flowstate: ") and result.err.count("\n") == 1, result.err
    return result.err


def invite(*flags):
    """A token of the fleet in the folder `fleet`."""
    (token,) = run("cloud", "invite", "fleet", *flags).splitlines()
    return token


def write(folder, flow, delta):
    with Replica(folder) as replica:
        return replica.flow(flow).update(delta)


class Background:
    """A command in its own process, with its output in files that start with `prefix`."""

    def __init__(self, prefix, *arguments, env=None):
        self._out, self._err = prefix.with_suffix(".out"), prefix.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen([*FLOWSTATE, *map(str, arguments)], stdout=out, stderr=err, env=env)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def expect(self, text, times=1):
        def printed():
            ended = self.process.poll() is not None
            found = (self.out + self.err).count(text) >= times
            assert found or not ended, f"it ended without printing {text!r}: {self.out}{self.err}"
            return found

        wait_until(printed, timeout_s=60, what=repr(text))

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def on_terminal(*arguments, **env):
    """What the command writes to a terminal, on both streams."""
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}
    data = b""
    with subprocess.Popen([*FLOWSTATE, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux ends a terminal with EIO
            while chunk := os.read(ours, 65536):
                data += chunk
    os.close(ours)
    return data.decode().replace("\r\n", "\n")
