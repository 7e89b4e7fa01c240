"""A scope is the list of flows and patterns that a device follows.

It only grows, and each addition is named by a hash over the one before. So a request names any scope in 16 bytes, and
clones or restored copies of a device never mistake one another's.
"""

from __future__ import annotations

from hashlib import sha256
from typing import NamedTuple

from rpds import HashTrieSet

from ...proto.errors import LimitExceeded, MalformedMessage
from ...proto.limits import MAX_FOLLOWED_PATTERNS, MAX_FOLLOWS
from ...proto.message_bodies import Follow, read_follows
from ...proto.names import FLEET_FLOW, matches
from ...proto.packing import pack, unpack
from ..history.port import SyncPort

_CACHED_SCOPES = 16_384


def extend_scope(scope: bytes, added: list[Follow]) -> bytes:
    return sha256(pack([scope, added])).digest()[:16]


class Scope(NamedTuple):
    names: HashTrieSet[str]
    patterns: tuple[str, ...]

    def covers(self, flow: str) -> bool:
        return flow in self.names or flow == FLEET_FLOW or matches(flow, self.patterns)

    def extended(self, added: list[Follow]) -> Scope:
        names = self.names.update([one.text for one in added if not one.is_pattern])
        return Scope(names, self.patterns + tuple(one.text for one in added if one.is_pattern))


class Scopes:
    """Those of the devices that this side answers."""

    def __init__(self, port: SyncPort) -> None:
        self._tables = port.follows
        self._cache: dict[tuple[bytes, bytes], Scope] = {}

    def get(self, device: bytes, scope_id: bytes) -> Scope | None:
        additions, at = [], scope_id
        while at and (device, at) not in self._cache:
            if (step := self._tables.scope_step(device, at)) is None:
                return None
            previous, packed = step
            try:
                additions.append(added := read_follows(unpack(packed, "a scope")))
                if extend_scope(previous, added) != at:
                    raise MalformedMessage("a scope was altered")
            except (MalformedMessage, TypeError):
                self._tables.drop_scopes(device)
                return None
            at = previous
        scope = self._cache.pop((device, at), None) or Scope(HashTrieSet(), ())
        for added in reversed(additions):
            scope = scope.extended(added)
        self._cache[device, scope_id] = scope
        if len(self._cache) > _CACHED_SCOPES:
            del self._cache[next(iter(self._cache))]
        return scope

    def extend(self, device: bytes, scope_id: bytes, added: list[Follow]) -> Scope | None:
        """None if the scope to extend is not known here."""
        if (scope := self.get(device, scope_id)) is None:
            return None
        scope = scope.extended(added)
        if len(scope.names) > MAX_FOLLOWS or len(scope.patterns) > MAX_FOLLOWED_PATTERNS:
            raise LimitExceeded(f"a device follows at most {MAX_FOLLOWS} flows and {MAX_FOLLOWED_PATTERNS} patterns")
        self._tables.add_scope(device, extend_scope(scope_id, added), scope_id, added)
        return scope

    def clear(self) -> None:
        self._cache.clear()
        self._tables.drop_all_scopes()
