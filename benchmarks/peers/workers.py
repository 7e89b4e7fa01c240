"""Runs one object in a fresh process, so that its imports, garbage and peak memory are its own."""

import importlib
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path


class BenchmarkError(Exception):
    pass


def peak_bytes(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def cpu_s(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) makes it


def load(name: str) -> type:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


class Worker:
    """`Worker("module:Class", …).method(…)` calls it there. Several may start up at once: `ready` waits for that."""

    def __init__(self, name: str, *arguments) -> None:
        self._name, self._started = name, False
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
        with suppress(BrokenPipeError), self._process:
            pass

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


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    name, arguments = pickle.load(sys.stdin.buffer)
    target, answer = load(name)(*arguments), None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer = getattr(target, method)(*arguments)


if __name__ == "__main__":
    _serve()
