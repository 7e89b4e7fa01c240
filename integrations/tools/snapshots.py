"""The tool that answers with a signed snapshot, for a user who wants proof and not the model's word."""

import base64
import hashlib
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ... import audit
from ...edge import Flow, LimitExceeded, Node, StorageError, UsageError
from ...memory import Memory, Step
from .answers import MAX_LISTED

MAX_INLINE_BYTES = 12_000  # 16,000 characters in base64
MAX_FILE_BYTES = 16 << 20
MAX_FILES = 1000
SEARCHED_NODES = 10_000
_PROVES = {
    "state": "These were the values at this state, and these devices wrote them.",
    "nodes": "These devices signed these writes. It does not show that nothing has replaced them.",
}


class Snapshots:
    """With a `folder`, each bundle is a file there. Otherwise it is in the answer."""

    def __init__(self, flow: Flow, memory: Memory, folder: Path | None) -> None:
        self._flow, self._memory, self._folder = flow, memory, folder
        self._max_bytes = MAX_INLINE_BYTES if folder is None else MAX_FILE_BYTES

    def of_values(self, state_id: str, paths: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
        """The proof of a state grows with its history. That of the writes behind it does not, but shows less."""
        with _narrowing():
            writers = audit.writers_of(self._flow, state_id, paths)
            with suppress(LimitExceeded):
                return self._answer("state", writers, audit.export_state, state_id, paths)
            return self._answer("nodes", writers, audit.export_nodes, writers, paths)

    def of_step(self, step: Step) -> dict[str, Any]:
        """A tool's result comes with the call that it answers, and a call with its results."""
        window = 64
        while True:
            nodes = self._flow.history(limit=window)
            entries = [(node.id, entry) for node in nodes for entry in self._entries(node)]
            place = next((n for n, (_, entry) in enumerate(entries) if entry["_"].get("id") == step.id), None)
            last = len(nodes) < window or window == SEARCHED_NODES
            if place is not None and (place >= 4 * MAX_LISTED or last):
                break
            if last:
                raise UsageError(f"that step is not among the newest {SEARCHED_NODES:,} nodes of this branch")
            window = min(8 * window, SEARCHED_NODES)
        found, near = {entries[place][0]}, 4 * MAX_LISTED
        earlier, later = entries[max(place - near, 0) : place][::-1], entries[place : place + near]
        for result in step.results:
            asking = (n for n, entry in earlier if any(c.id == result.call_id for c in self._step(entry).calls))
            found.update(itertools.islice(asking, 1))
        for call in step.calls:
            answering = (n for n, entry in later if any(r.call_id == call.id for r in self._step(entry).results))
            found.update(itertools.islice(answering, 1))
        ids = [node.id for node in nodes if node.id in found]
        with _narrowing():
            return self._answer("nodes", ids, audit.export_nodes, ids, [(self._memory.key, "log")])

    def _step(self, entry: dict[str, Any]) -> Step:
        """Other writers share the flow, so an entry may be no step. It then has neither calls nor results."""
        try:
            return self._memory.step(entry["_"].get("id"))
        except UsageError:
            return Step("", "message", "untrusted")

    def _entries(self, node: Node) -> Iterable[dict[str, Any]]:
        appended = (value for _, path, value in node.operations if path == (self._memory.key, "log"))
        return (entry for entry in appended if isinstance(entry, dict) and isinstance(entry.get("_"), dict))

    def _answer(
        self, scope: str, writers: list[str], export: Callable[..., audit.Exported], what: object, paths: object
    ) -> dict[str, Any]:
        fleet = export(self._flow, buffer := io.BytesIO(), what, paths=paths, max_bytes=self._max_bytes).fleet
        nodes = map(self._flow.node, writers[-MAX_LISTED:])
        return {
            "proves": _PROVES[scope],
            "written": [{"node": one.id, "device": one.author, "time": one.time.isoformat()} for one in nodes],
            "fleet": fleet,
            "to_check": "flowstate check FILE --fleet KEY, with the key from the fleet's operator",
            **self._deliver(buffer.getvalue()),
        }

    def _deliver(self, bundle: bytes) -> dict[str, str]:
        if self._folder is None:
            return {"bundle": base64.b64encode(bundle).decode()}
        path = self._folder / f"{hashlib.sha256(bundle).hexdigest()[:16]}.fsb"
        draft = path.with_suffix(".part")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if sum(1 for _ in self._folder.glob("*.fsb")) >= MAX_FILES:
                raise UsageError(f"{self._folder} holds {MAX_FILES:,} snapshots: tell the user to remove some")
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(bundle)
            draft.replace(path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise StorageError(f"cannot write {path}: {error.strerror}") from error
        return {"file": str(path)}


@contextmanager
def _narrowing() -> Iterator[None]:
    try:
        yield
    except LimitExceeded as error:
        raise LimitExceeded(f"{error}; ask for a narrower path, or tell the user to run `flowstate export`") from None
