"""What each device follows, and which devices are listening right now."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rpds import HashTrieSet

from ...proto.errors import LimitExceeded, MalformedMessage
from ...proto.identity import Certificate
from ...proto.limits import MAX_FOLLOWED_PATTERNS, MAX_FOLLOWS
from ...proto.names import FLEET_FLOW, is_name, matches
from ...proto.packing import array_of, fields, pack, unpack
from ..storage.database import Database
from .scopes import extend_scope

LEASE_S = 180
"""Three of the slowest heartbeats."""
MAX_LISTENERS = 100_000
_CACHED_SCOPES = 4096


class Scope(NamedTuple):
    names: HashTrieSet[str]
    patterns: tuple[str, ...]

    def covers(self, flow: str) -> bool:
        return flow in self.names or flow == FLEET_FLOW or matches(flow, self.patterns)

    def extended(self, added: Sequence[Sequence[Any]]) -> Scope:
        names = self.names.update([text for is_pattern, text in added if not is_pattern])
        return Scope(names, self.patterns + tuple(text for is_pattern, text in added if is_pattern))


class Listener(NamedTuple):
    certificate: Certificate
    link: bytes
    scope: Scope
    heard_at: float


class Followers:
    """Listeners live in memory: one that is forgotten misses notices until its next heartbeat, and nothing more."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._scopes: dict[tuple[bytes, bytes], Scope] = {}
        self._listeners: dict[tuple[bytes, bytes], Listener] = {}

    def scope(self, device: bytes, scope_id: bytes) -> Scope | None:
        additions, at = [], scope_id
        while at and (device, at) not in self._scopes:
            rows = self._database.rows("SELECT previous, added FROM scopes WHERE device = ? AND id = ?", device, at)
            if not rows:
                return None
            try:
                additions.append(unpack(rows[0][1], "a scope"))
                if extend_scope(rows[0][0], additions[-1]) != at:
                    raise MalformedMessage("a scope was altered")
            except (MalformedMessage, TypeError):
                with self._database.write(durable=False):  # the device then sends it again
                    self._database.run("DELETE FROM scopes WHERE device = ?", device)
                return None
            at = rows[0][0]
        scope = self._scopes.pop((device, at), None) or Scope(HashTrieSet(), ())
        for added in reversed(additions):
            scope = scope.extended(added)
        self._scopes[device, scope_id] = scope
        if len(self._scopes) > _CACHED_SCOPES:
            del self._scopes[next(iter(self._scopes))]
        return scope

    def extend(self, device: bytes, scope_id: bytes, added: Any) -> Scope | None:
        """None if the scope to extend is not known here."""
        for entry in array_of(added, "the flows to follow", list, MAX_FOLLOWS):
            if not is_name(fields(entry, "a flow to follow", bool, str)[1]):
                raise MalformedMessage("a flow to follow has an impossible name")
        scope = self.scope(device, scope_id)
        if scope is None:
            return None
        scope = scope.extended(added)
        if len(scope.names) > MAX_FOLLOWS or len(scope.patterns) > MAX_FOLLOWED_PATTERNS:
            raise LimitExceeded(f"a device follows at most {MAX_FOLLOWS} flows and {MAX_FOLLOWED_PATTERNS} patterns")
        with self._database.write(durable=False):
            # Clones leave lists behind. A device whose list is gone sends it again.
            if self._database.value("SELECT count(*) FROM scopes WHERE device = ?", device) > 2 * MAX_FOLLOWS:
                self._database.run("DELETE FROM scopes WHERE device = ?", device)
            row = device, extend_scope(scope_id, added), scope_id, pack(added)
            self._database.run("INSERT INTO scopes VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)
        return scope

    def listen(self, listener: Listener) -> None:
        key = listener.certificate.key, listener.link
        self._listeners.pop(key, None)
        self._listeners[key] = listener
        while True:
            oldest, first = next(iter(self._listeners.items()))
            if len(self._listeners) <= MAX_LISTENERS and listener.heard_at - first.heard_at <= LEASE_S:
                return
            del self._listeners[oldest]

    def scope_of(self, device: bytes, link: bytes) -> Scope | None:
        listener = self._listeners.get((device, link))
        return listener.scope if listener else None

    def to_tell(self, flows: Sequence[str], now: float) -> Iterator[tuple[Listener, list[str]]]:
        for listener in self._listeners.values():
            if now - listener.heard_at <= LEASE_S:
                moved = [flow for flow in flows if listener.scope.covers(flow) and listener.certificate.may_read(flow)]
                if moved:
                    yield listener, moved
