"""Drives yjs/editors.js in Node.js."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

_names = count()


def eventually(read, expected=True):
    deadline = time.monotonic() + 30
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert found == expected, f"{found!r} is not {expected!r}"


@contextmanager
def node_process(folder):
    assert shutil.which("node") and shutil.which("npm"), "node or npm is not on PATH: `make test` installs them"
    shutil.copytree(Path(__file__).with_name("yjs"), folder, dirs_exist_ok=True)
    options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    done = subprocess.run(["npm", "install", *options], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(["node", "editors.js"], cwd=folder, **pipes) as process:
        yield process


class JsEditor:
    def __init__(self, process, url, room, token, headers=None):
        self._process, self._name = process, next(_names)
        self([url, room, token, headers or {}])

    def __call__(self, code):
        print(json.dumps([self._name, code]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def text(self):
        return self("text.toString()")

    def conflict(self):
        return json.loads(self("status.get('conflict')") or "null")

    def closed(self):
        eventually(lambda: bool(self("closed")))
        return self("[closed.code, closed.reason]")

    def replace(self, old, new):
        old, new = json.dumps(old), json.dumps(new)
        assert self(f"text.toString().includes({old})")
        self(
            f"doc.transact(() => {{ const at = text.toString().indexOf({old}); text.delete(at, {old}.length); "
            f"text.insert(at, {new}) }})"
        )

    def type(self, keys, after):
        """One update for each character."""
        after = json.dumps(after)
        self(
            f"let at = text.toString().indexOf({after}) + {after}.length; "
            f"for (const key of {json.dumps(keys)}) {{ text.insert(at, key); at += key.length }}"
        )

    def put_cursor(self, before):
        self(f"editor.cursor = Y.createRelativePositionFromTypeIndex(text, text.toString().indexOf('{before}')); 0")

    def after_cursor(self):
        return self("text.toString().slice(Y.createAbsolutePositionFromRelativePosition(cursor, doc).index)")

    def disconnect(self):
        self("provider.disconnect()")

    def connect(self):
        self("provider.connect()")
        eventually(lambda: self("provider.synced || !!closed"))

    def delay(self):
        self("editor.late = []")

    def deliver(self):
        self("const waiting = late; editor.late = null; waiting.forEach(deliver => deliver())")
