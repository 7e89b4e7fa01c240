"""The devices that are listening right now, filed by the flows that they follow, and the nodes pushed to them.

One that is forgotten misses notices until its next heartbeat, and nothing more. A notice that carries the nodes that it
announces spares its receiver a round trip.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...proto.identity import Certificate
from ...proto.limits import MAX_PUSHED_BYTES
from ...proto.messages import Message
from ...proto.names import FLEET_FLOW, literal_start
from ...proto.records import may_refer
from ..history.port import Arrival, Offer, SyncPort
from .scopes import Scope

LEASE_S = 180
"""Three of the slowest heartbeats."""
MAX_LISTENERS = 100_000
_MAX_FILED_NAMES = 64
"""A device that follows more is asked about every flow, which costs less than filing all its names at each change."""

Key = tuple[bytes, bytes]
"""A device's key, and its link."""


class Listener(NamedTuple):
    certificate: Certificate
    link: bytes
    scope: Scope
    heard_at: float

    @property
    def key(self) -> Key:
        return self.certificate.key, self.link


class Listeners:
    """A commit costs what its audience does, however large the fleet."""

    def __init__(self, most: int = MAX_LISTENERS, most_filed_names: int = _MAX_FILED_NAMES) -> None:
        self._most, self._most_filed_names = most, most_filed_names
        self.heard: dict[Key, int] = {}
        """Since the other aggregators were last told, each with the size of its scope."""
        self._all: OrderedDict[Key, Listener] = OrderedDict()
        self._by_prefix: dict[str, dict[Key, None]] = {}
        self._lengths: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._all)

    def get(self, key: Key) -> Listener | None:
        return self._all.get(key)

    def clear(self) -> None:
        for key in list(self._all):
            self._remove(key)

    def listen(self, listener: Listener) -> None:
        self._remove(key := listener.key)
        self._all[key], self.heard[key] = listener, _size(listener)
        for prefix in _prefixes(listener, self._most_filed_names):
            if prefix not in self._by_prefix:
                self._by_prefix[prefix] = {}
                self._lengths[len(prefix)] += 1
            self._by_prefix[prefix][key] = None
        self.expire(listener.heard_at)

    def hand_over(self, key: Key, size: int) -> None:
        """Another aggregator has heard from it. Scopes only grow, so the size says who knows the newer."""
        listener = self._all.get(key)
        if listener is not None and key not in self.heard and _size(listener) <= size:
            self._remove(key)

    def expire(self, now: float) -> None:
        while self._all:
            key, oldest = next(iter(self._all.items()))
            if len(self._all) <= self._most and now - oldest.heard_at <= LEASE_S:
                return
            self._remove(key)

    def at_most(self, flow: str) -> int:
        """A quick bound on the size of a flow's audience."""
        return len(self._all) if flow == FLEET_FLOW else sum(map(len, self._filed(flow)))

    def to_tell(self, flows: Sequence[str], now: float) -> Iterator[tuple[Listener, list[str]]]:
        self.expire(now)
        moved: dict[Key, list[str]] = {}
        for flow in flows:
            for key in self._all if flow == FLEET_FLOW else {key: None for keys in self._filed(flow) for key in keys}:
                listener = self._all[key]
                if listener.scope.covers(flow) and listener.certificate.may_read(flow):
                    moved.setdefault(key, []).append(flow)
        return iter([(self._all[key], names) for key, names in moved.items()])

    def _filed(self, flow: str) -> list[dict[Key, None]]:
        ended = flow + "\0"
        found = (self._by_prefix.get(ended[:length]) for length in self._lengths if length <= len(ended))
        return [keys for keys in found if keys]

    def _remove(self, key: Key) -> None:
        self.heard.pop(key, None)
        listener = self._all.pop(key, None)
        for prefix in _prefixes(listener, self._most_filed_names) if listener else ():
            del self._by_prefix[prefix][key]
            if not self._by_prefix[prefix]:
                del self._by_prefix[prefix]
                self._lengths -= Counter([len(prefix)])


def _size(listener: Listener) -> int:
    return len(listener.scope.names) + len(listener.scope.patterns)


def _prefixes(listener: Listener, most_names: int) -> set[str]:
    """Every flow that it may be told of starts with one of these. A whole name ends in NUL."""
    scope = listener.scope
    names = [name + "\0" for name in scope.names] if len(scope.names) <= most_names else [""]
    prefixes = {*names, *map(literal_start, scope.patterns)}
    return set(map(literal_start, listener.certificate.read)) if "" in prefixes else prefixes


def offer_to_push(port: SyncPort, arrivals: Sequence[Arrival], flows: Sequence[str]) -> Offer | None:
    """The nodes that have just arrived, if they are few, of the one flow to announce, and need no chunk."""
    moved = [arrival for arrival in arrivals if arrival.new_nodes]
    if len(moved) != 1 or list(flows) != [moved[0].flow] or FLEET_FLOW in flows:
        return None
    offer = port.offer_arrived(moved[0], MAX_PUSHED_BYTES)
    if offer is None or offer.more or offer.size_bytes > MAX_PUSHED_BYTES:
        return None
    bodies = (step.body for run in offer.parcel.runs for step in run.steps)
    return offer if all(isinstance(body, bytes) and not may_refer(body) for body in bodies) else None


class PushBudgets:
    """Nobody asked for pushed bytes, so a device gets no more between two requests than the last one had room for."""

    def __init__(self) -> None:
        self._room_bytes: dict[Key, int] = {}

    def renew(self, request: Message, room_bytes: int) -> None:
        if len(self._room_bytes) >= MAX_LISTENERS:
            self._room_bytes.clear()
        self._room_bytes[request.sender, request.link] = room_bytes

    def spend(self, key: Key, size_bytes: int) -> bool:
        """False if the device has no room for that much."""
        if self._room_bytes.get(key, 0) < size_bytes:
            return False
        self._room_bytes[key] -= size_bytes
        return True
