"""Makes a repeated write a no-op.

The key's hash is signed into the node that the call writes, so write and key are committed together. Being history
and not state, it survives restarts and rewinds, and it syncs. The key itself might hold personal data.

Metadata is redacted, so the hashes are numbers, which no detector reads, and their name is not one like "*_key".
"""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...edge import Flow, UsageError

REMEMBERED_NODES = 10_000
_STAMP = "once"


@dataclass(frozen=True)
class _Applied:
    request: int
    answer: dict[str, Any]


def _digest(data: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(data, sort_keys=True).encode()).digest()[:8])


class KeyedFlow:
    """A flow whose writes carry the key of the call in progress, whether a tool or its Memory makes them."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._stamp: dict[str, list[int]] = {}
        self._applied: OrderedDict[int, _Applied] = OrderedDict()
        self._read_up_to: str | None = None
        self._revision = flow.revision

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow, name)

    def update(self, *arguments: Any, meta: dict[str, Any] | None = None, **options: Any) -> str:
        return self._flow.update(*arguments, meta=(meta or {}) | self._stamp or None, **options)

    def rewind(self, state_id: str, *, meta: dict[str, Any] | None = None, **options: Any) -> str:
        return self._flow.rewind(state_id, meta=(meta or {}) | self._stamp or None, **options)

    def once(self, key: str, call: object, write: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The answer of `write`, which runs only if the key is new. The caller lets one thread in at a time."""
        name, request = _digest(key), _digest(call)
        self._catch_up()
        if applied := self._applied.get(name):
            if applied.request != request:
                raise UsageError(f"the idempotency_key {key!r} was used for another call; choose a new one")
            return applied.answer | {"repeated": True}
        self._stamp = {_STAMP: [name, request]}
        try:
            answer = write()
        finally:
            self._stamp = {}
        self._remember(name, _Applied(request, answer))
        return answer

    def _catch_up(self) -> None:
        if (revision := self._flow.revision) != self._revision:  # an answer may quote what has been erased
            self._revision = revision
            for key, applied in list(self._applied.items()):
                ids = {name: value for name, value in applied.answer.items() if name in ("state_id", "step_id")}
                self._applied[key] = _Applied(applied.request, ids)
        present = self._flow.peek().id
        if present == self._read_up_to:
            return
        found = {}
        for node in self._flow.history(present, since=self._read_up_to, limit=REMEMBERED_NODES):
            match (node.meta or {}).get(_STAMP):
                case [int(key), int(request)] if key not in self._applied:
                    found[key] = _Applied(request, {"state_id": node.id})  # a call's last node counts
        for key, applied in found.items():
            self._remember(key, applied)
        self._read_up_to = present

    def _remember(self, key: int, applied: _Applied) -> None:
        self._applied[key] = applied
        if len(self._applied) > REMEMBERED_NODES:
            self._applied.popitem(last=False)
