"""Reads and searches the store's items at one state."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np
from langgraph.store.base import ListNamespacesOp, MatchCondition, SearchOp

from ...edge import Candidate, State
from .filters import compile_filter
from .items import Version, is_record
from .threads.thread import view

Key = tuple[str, str]  # the namespace, joined by dots, and the key


def wall_clock() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


@dataclass
class Held:
    """An item at one state: the record of each put that no other has replaced, the latest first."""

    key: Key
    records: list[dict[str, Any]]
    sides: list[Candidate]
    touched: datetime
    ttl: timedelta | None

    @cached_property
    def version(self) -> Version:
        return Version.merged(self.sides)

    @property
    def value(self) -> dict[str, Any]:
        return self.records[0]["value"] if len(self.sides) == 1 else self.version.value

    def has_expired(self) -> bool:
        return self.ttl is not None and wall_clock() - self.touched >= self.ttl

    def fields(self) -> dict[str, Any]:
        return {
            "namespace": tuple(self.key[0].split(".")),
            "key": self.key[1],
            "value": self.value,
            "created_at": min(record["created_at"] for record in self.records),
            "updated_at": self.records[0]["updated_at"],
        }


class Items:
    """The store at one state."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.diverged = {(path[1], path[2]): sides for path, sides in state.conflicts.items() if _is_item_path(path)}

    def get(self, key: Key) -> Held | None:
        sides = self.diverged.get(key) or [Candidate(self._in("items", key[0]).get(key[1]), "", "")]
        records = [side.value for side in sides if is_record(side.value)]
        if not records:
            return None
        records.sort(key=lambda record: record["updated_at"], reverse=True)
        touched, ttl = records[0]["updated_at"], None
        if all(isinstance(end := record.get("expires_at"), datetime) and end.tzinfo for record in records):
            ttl = max(record["expires_at"] - record["updated_at"] for record in records)
        if ttl and isinstance(read := self._in("refreshed", key[0]).get(key[1]), datetime) and read.tzinfo:
            touched = max(touched, read)
        return Held(key, records, sides, touched, ttl)

    def alive(self, key: Key) -> Held | None:
        held = self.get(key)
        return None if held is None or held.has_expired() else held

    def keys(self, prefix: Sequence[str] = ()) -> Iterator[Key]:
        for name in self.names():
            if name.split(".")[: len(prefix)] == list(prefix):
                yield from self.keys_in(name)

    def names(self) -> list[str]:
        return [name for name in self._in("items") if isinstance(name, str)]

    def keys_in(self, name: str) -> Iterator[Key]:
        return ((name, key) for key in self._in("items", name) if isinstance(key, str))

    def _in(self, *path: str) -> Mapping[Any, Any]:
        return view(self.state, Mapping, *path) or {}


def _is_item_path(path: tuple[Any, ...]) -> bool:
    return len(path) == 3 and path[0] == "items"


def _score(held: Held, query: Any) -> float | None:
    """An item that was merged is found by the vectors of either side, until its next put."""
    scores = [
        float((vectors @ query).max())
        for vectors in (record.get("vectors") for record in held.records if query is not None)
        # Another device may have used no embedder, or one of another size.
        if isinstance(vectors, np.ndarray)
        and vectors.dtype == np.float32
        and vectors.shape[1:] == query.shape
        and vectors.size
    ]
    return max(scores, default=None)


def search(items: Items, op: SearchOp, query: Any) -> list[tuple[float | None, Held]]:
    wanted = compile_filter(op.filter or {})
    every = filter(None, map(items.alive, items.keys(op.namespace_prefix)))
    found = [(_score(held, query), held) for held in every if wanted(held.value)]
    found.sort(key=lambda one: (-2.0 if one[0] is None else one[0], one[1].records[0]["updated_at"]), reverse=True)
    return found[op.offset : op.offset + op.limit]


def _fits(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    size = len(condition.path)
    labels = namespace[:size] if condition.match_type == "prefix" else namespace[max(len(namespace) - size, 0) :]
    return len(labels) == size and all(want in ("*", label) for want, label in zip(condition.path, labels, strict=True))


def list_namespaces(items: Items, op: ListNamespacesOp) -> list[tuple[str, ...]]:
    every = (tuple(name.split(".")) for name in items.names() if any(map(items.alive, items.keys_in(name))))
    fitting = (name for name in every if all(_fits(name, each) for each in op.match_conditions or ()))
    return sorted({name[: op.max_depth] for name in fitting})[op.offset : op.offset + op.limit]
