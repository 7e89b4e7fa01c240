"""Makes a repeated write a no-op.

The key is signed into the metadata of the node that the call writes, so write and key are committed together. Being
history and not state, it survives restarts and rewinds, and it syncs. It is stored as a dict's key, which a redaction
keeps distinct and an erasure finds, and its value is a `Flow.digest` of the call.
"""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...edge import Flow, UsageError

REMEMBERED_NODES = 10_000
_STAMP = "once"


@dataclass(frozen=True)
class _Applied:
    request: list[int] | int
    answer: dict[str, Any]


class _AppliedMeanwhile(Exception):
    """Another toolbox or process has used the key since it was looked up."""


def _old_hash(data: object) -> int:
    """Release 0.1 stamped a node with this of the key and this of the call."""
    return int.from_bytes(hashlib.sha256(json.dumps(data, sort_keys=True).encode()).digest()[:8], "big")


class KeyedFlow:
    """A flow whose writes carry the key of the call in progress, whether a tool or its Memory makes them."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._stamp: dict[str, dict[str, list[int]]] = {}
        self._unwritten: str | None = None  # the key, until the call's first write
        self._applied: OrderedDict[str | int, _Applied] = OrderedDict()
        self._read_up_to: str | None = None
        self._revision = flow.revision

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flow, name)

    def update(self, *arguments: Any, **options: Any) -> str:
        return self._stamped(self._flow.update, *arguments, **options)

    def rewind(self, *arguments: Any, **options: Any) -> str:
        return self._stamped(self._flow.rewind, *arguments, **options)

    def _stamped(
        self, write: Callable[..., str], *arguments: Any, meta: dict[str, Any] | None = None, **options: Any
    ) -> str:
        meta, key, self._unwritten = (meta or {}) | self._stamp or None, self._unwritten, None
        if key is None:
            return write(*arguments, meta=meta, **options)
        with self._flow.transaction():
            if any(found == key for found, _ in self._stamps(self._flow.peek().id)):
                raise _AppliedMeanwhile
            return write(*arguments, meta=meta, **options)

    def once(self, key: str, call: object, write: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The answer of `write`, which runs only if the key is new. The caller lets one thread in at a time."""
        name, request = self._as_stored(key), json.dumps(call, sort_keys=True).encode()
        self._catch_up()
        if applied := self._applied.get(name) or self._applied.get(_old_hash(key)):
            known = applied.request
            same = known == _old_hash(call) if isinstance(known, int) else self._flow.matches(known, request)
            if same is False:  # after an erasure nobody can tell, and the key is believed
                raise UsageError(f"the idempotency_key {key!r} was used for another call; choose a new one")
            return applied.answer | {"repeated": True}
        digest = self._flow.digest(request)
        self._stamp, self._unwritten = {_STAMP: {key: digest}}, name
        try:
            answer = write()
        except _AppliedMeanwhile:
            return self.once(key, call, write)
        finally:
            self._stamp, self._unwritten = {}, None
        self._remember(name, _Applied(digest, answer))
        return answer

    def _as_stored(self, key: str) -> str:
        policy = self._flow.replica.redaction
        if policy and not policy.keeps(("meta", _STAMP, key)):
            raise UsageError(
                f"the replica's redaction would remove the idempotency_key from meta.{_STAMP}, and a repeat would then "
                f"be applied again; redact narrower paths, such as meta.label"
            )
        return str(policy.key(key)) if policy else key

    def _stamps(self, present: str) -> Iterator[tuple[str | int, _Applied]]:
        for node in self._flow.history(present, since=self._read_up_to, limit=REMEMBERED_NODES):
            match node.meta.get(_STAMP):
                case [int(key), int(request)]:
                    yield key, _Applied(request, {"state_id": node.id})
                case dict(stamp):
                    yield from ((name, _Applied(digest, {"state_id": node.id})) for name, digest in stamp.items())

    def _catch_up(self) -> None:
        if (revision := self._flow.revision) != self._revision:  # a key or an answer may hold what has been erased
            self._revision, self._read_up_to = revision, None
            self._applied.clear()
        present = self._flow.peek().id
        if present != self._read_up_to:
            for key, applied in dict(self._stamps(present)).items():  # a call's last node counts
                if key not in self._applied:
                    self._remember(key, applied)
            self._read_up_to = present

    def _remember(self, key: str | int, applied: _Applied) -> None:
        self._applied[key] = applied
        if len(self._applied) > REMEMBERED_NODES:
            self._applied.popitem(last=False)
