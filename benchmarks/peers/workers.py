"""Runs one object in a fresh process, so that its imports, garbage and peak memory are its own."""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

is_trial = False
"""Set for a run so small that it only shows that the rows work. Its processes are forked, to spare their imports."""


class BenchmarkError(Exception):
    pass


def peak_bytes(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def cpu_s(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) makes it


def load(name: str) -> type:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


class Forked:
    """As much of a `Popen` as a trial needs. `work` is given the other ends of `stdin` and `stdout`."""

    def __init__(self, work: Callable) -> None:
        requests, answers, self.returncode = os.pipe(), os.pipe(), None
        gc.freeze()  # or the child's first collection copies the whole heap
        self.pid = os.fork()
        ours, theirs = (requests[1], answers[0]), (requests[0], answers[1])
        for descriptor in theirs if self.pid else ours:
            os.close(descriptor)
        if not self.pid:
            try:
                work(os.fdopen(theirs[0], "rb"), os.fdopen(theirs[1], "wb"))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        self.stdin, self.stdout = os.fdopen(ours[0], "wb"), os.fdopen(ours[1], "rb")

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, options))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self) -> int | None:
        return self.poll(0)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class Worker:
    """`Worker("module:Class", …).method(…)` calls it there. Several may start up at once: `ready` waits for that."""

    def __init__(self, name: str, *arguments) -> None:
        self._name, self._started = name, False
        if is_trial:
            load(name)
            self._process = Forked(_serve)
        else:
            self._process = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._send(name, arguments)

    def ready(self) -> None:
        if not self._started:
            self._receive()
            self._started = True

    def peak(self) -> int:
        return peak_bytes(self._process.pid)

    def __getattr__(self, method: str):
        return partial(self._call, method)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process.stdin, self._process.stdout:
            self._process.wait()

    def _call(self, method: str, *arguments):
        self.ready()
        self._send(method, arguments)
        return self._receive()

    def _send(self, *message) -> None:
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _receive(self):
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise BenchmarkError(f"the process of {self._name} ended with status {self._process.wait()}") from None


def _serve(requests, answers) -> None:
    sys.stdout = sys.stderr
    name, arguments = pickle.load(requests)
    target, answer = load(name)(*arguments), None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        try:
            method, arguments = pickle.load(requests)
        except EOFError:
            return
        answer = getattr(target, method)(*arguments)


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
