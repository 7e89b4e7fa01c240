"""Automerge through its JavaScript package, in a Node process: its Python package wraps a much older core.

It is charged for the time inside Node, and not for the pipe. An item is one immutable string of JSON, which is its
cheapest form for what is never edited.
"""

import base64
import json
import subprocess
import time
from pathlib import Path

from stores import UpdateLog
from workers import BenchmarkError, peak_bytes

PACKAGES = Path(__file__).absolute().parents[2] / "build" / "automerge"


class Automerge(UpdateLog):
    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        if not (PACKAGES / "node_modules").is_dir():
            raise BenchmarkError("Automerge is not installed: run `make build/automerge`, or leave it out of --peers")
        command = ["node", Path(__file__).with_suffix(".cjs"), PACKAGES]
        self._node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._uncharged = 0.0, 0.0
        self._call("warmUp")

    def __del__(self) -> None:
        if node := getattr(self, "_node", None):
            node.communicate()

    def _call(self, method: str, *arguments):
        wall, cpu = super().clocks()
        self._node.stdin.write(json.dumps([method, *arguments], default=_text).encode() + b"\n")
        self._node.stdin.flush()
        if not (line := self._node.stdout.readline()):
            raise BenchmarkError(f"Automerge's process ended with status {self._node.wait()}")
        result, is_bytes, inside_s, inside_cpu_s = json.loads(line)
        result = base64.b64decode(result) if is_bytes else result
        self._uncharged = (
            self._uncharged[0] + time.perf_counter() - wall - inside_s,
            self._uncharged[1] + time.process_time() - cpu - inside_cpu_s,
        )
        return result

    def clocks(self) -> tuple[float, float]:
        wall, cpu = super().clocks()
        return wall - self._uncharged[0], cpu - self._uncharged[1]

    def timed(self, action, *arguments) -> tuple[float, object]:
        start = self.clocks()[0]
        result = action(*arguments)
        return self.clocks()[0] - start, result

    def peak_bytes(self) -> int:
        return peak_bytes(self._node.pid)

    def load(self, updates: list[bytes]) -> None:
        self._call("load", b"".join(updates))

    def edit(self, item, variables: dict) -> bytes:
        return self._call("edit", item, variables)

    def version(self) -> list[str]:
        return self._call("heads")

    known = version

    def read(self, version=None, whole: bool = True) -> dict:
        return self._call("read", version, whole)

    def apply(self, update: bytes) -> None:
        self._call("apply", update)

    def snapshot(self) -> bytes:
        return self._call("save")

    def since(self, known=None) -> bytes:
        return self.snapshot() if known is None else self._call("since", known)


def _text(data: bytes) -> dict:
    return {"$bytes": base64.b64encode(data).decode()}
