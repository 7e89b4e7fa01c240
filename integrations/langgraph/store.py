"""LangGraph's long-term memory in one flow.

items      {"name.space": {key: record}}    `items.py` says how the records of one item merge
refreshed  {"name.space": {key: time}}      when an item with a time to live was last read
"""

import asyncio
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import timedelta
from typing import Any

import numpy as np
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)
from langgraph.store.base.embed import ensure_embeddings, get_text_at_path

from ...edge import (
    DELETE,
    AsyncReplica,
    Atomic,
    Candidate,
    InvalidValue,
    NotAllowed,
    Redacted,
    Replica,
    check_size,
)
from .encoding.redacting import redact_key
from .items import Put, Shown, Version, put_of
from .searching import Held, Items, Key, list_namespaces, search, wall_clock
from .threads.thread import blocking

REMEMBERED_READS = 10_000
MAX_TTL_MINUTES = 100 * 366 * 24 * 60
_SWEEP_MINUTES = 60
_DELETIONS_IN_A_NODE = 10_000
_REFRESH_SHARE = 0.01  # of its time to live, which an item must have used before a read writes to renew it
_NOTHING = Shown({}, frozenset())


class FlowStateStore(BaseStore):
    """A BaseStore that works offline and syncs. `index` and `ttl` are as for LangGraph's own stores."""

    supports_ttl = True

    def __init__(
        self,
        replica: Replica | AsyncReplica,
        *,
        flow: str = "langgraph/store",
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        if unknown := (ttl or {}).keys() - TTLConfig.__annotations__.keys():
            raise InvalidValue(f"ttl has no setting {min(unknown)!r}; use {', '.join(TTLConfig.__annotations__)}")
        _duration((ttl or {}).get("default_ttl"))
        self.ttl_config = ttl
        self._sweep_every = _duration((ttl or {}).get("sweep_interval_minutes") or _SWEEP_MINUTES) or timedelta()
        self._flow = blocking(replica).flow(flow)
        self._flow.pin_history()
        self._policy = self._flow.replica.redaction
        self._lock = threading.RLock()
        self._index = index or {}
        self._embeddings = ensure_embeddings(index.get("embed")) if index else None
        self._writer, self._count = os.urandom(8), 0
        self._shown: OrderedDict[Key, Shown] = OrderedDict()
        self._items: tuple[tuple[str, int], Items] | None = None
        self._sweeps, self._next_sweep = bool(ttl), 0.0

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Reads see the store as it was before the batch. Its puts are stored together or not at all."""
        ops = list(map(self._admit, ops))
        embedder, queries = self._embeddings, self._queries(ops)
        asked = self._vectors(queries, [embedder.embed_query(query) for query in queries] if embedder else [])
        documents: dict[str, Any] = {}
        while isinstance(done := self._run(ops, documents, asked), set):
            assert embedder
            texts = sorted(done)
            documents |= self._vectors(texts, embedder.embed_documents(texts))
        return done

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(map(self._admit, ops))
        embedder, queries = self._embeddings, self._queries(ops)
        asked = self._vectors(queries, await asyncio.gather(*map(embedder.aembed_query, queries)) if embedder else [])
        documents: dict[str, Any] = {}
        while isinstance(done := await asyncio.to_thread(self._run, ops, documents, asked), set):
            assert embedder
            texts = sorted(done)
            documents |= self._vectors(texts, await embedder.aembed_documents(texts))
        return done

    def conflicts(self) -> dict[tuple[tuple[str, ...], str], list[Candidate]]:
        """The items of which devices changed one field apart, by (namespace, key), with each side's whole value.

        A put that follows this call settles the item's conflict. One that follows a `get` leaves it.
        """
        with self._lock:
            items, found = self._present(), {}
            for held in filter(None, map(items.alive, items.keys())):
                if sides := held.version.sides():
                    self._remember(held.key, held.version.shown(with_conflicts=True))
                    found[tuple(held.key[0].split(".")), held.key[1]] = [
                        Candidate(value, *self._origin(held.key, put, value is DELETE)) for value, put in sides
                    ]
            return found

    def _origin(self, key: Key, put: Put, is_deletion: bool) -> tuple[str, str]:
        """The author and the node of a put. Empty if it has been erased."""
        limit = 16
        while True:
            nodes = self._flow.history(limit=limit)
            for node in reversed(nodes):
                records = (value for _, path, value in node.operations if path == ("items", *key))
                if node.id == put[1].hex() if is_deletion else put in map(put_of, records):
                    return node.author or node.author_key, node.id
            if len(nodes) < limit:
                return "", ""
            limit *= 8

    def sweep_ttl(self) -> int:
        """Delete the items that have expired, erase their history as far as this device may, and count them."""
        with self._lock:
            self._next_sweep = time.monotonic() + self._sweep_every.total_seconds()
            if not self._expired():
                return 0
            with self._flow.transaction():  # or a put that came between the deletion and the erasure would go too
                self._flow.get()
                expired = self._expired()
                paths = [(top, *key) for key in expired for top in ("items", "refreshed")]
                for start in range(0, len(paths), _DELETIONS_IN_A_NODE):
                    self._flow.update(Redacted(dict.fromkeys(paths[start : start + _DELETIONS_IN_A_NODE], DELETE)))
                self._flow.erase(paths=paths, finish=False)
            self._flow.erase(paths=[])
            return len(expired)

    def _expired(self) -> list[Key]:
        items = self._present()
        return [held.key for held in map(items.get, items.keys()) if held and held.has_expired()]

    def _admit(self, op: Op) -> Op:
        """Names are redacted in reads too, or an item could not be found again; values before they are embedded."""
        _check(op)
        if (policy := self._policy) is None or isinstance(op, ListNamespacesOp):
            return op
        if isinstance(op, SearchOp):
            return op._replace(namespace_prefix=tuple(redact_key(policy, label) for label in op.namespace_prefix))
        if isinstance(op, PutOp) and op.value is not None:
            op = op._replace(value=policy.value(dict(op.value)))
        namespace = tuple(redact_key(policy, label) for label in op.namespace)
        return op._replace(namespace=namespace, key=redact_key(policy, str(op.key)))

    def _texts(self, op: PutOp, value: dict[str, Any]) -> list[str]:
        if not self._embeddings or op.index is False:
            return []
        fields = (self._index.get("fields") or ["$"]) if op.index is None else op.index
        return [text for field in fields for text in get_text_at_path(value, field)]

    def _queries(self, ops: Sequence[Op]) -> list[str]:
        return sorted({op.query for op in ops if isinstance(op, SearchOp) and op.query and self._embeddings})

    def _vectors(self, texts: Sequence[str], embedded: Sequence[Sequence[float]]) -> dict[str, Any]:
        """Unit vectors by text."""
        vectors = [np.asarray(vector, dtype=np.float32) for vector in embedded]
        shape = (self._index.get("dims") or (vectors[0].size if vectors else 0),)
        if len(vectors) != len(texts) or not all(v.shape == shape and np.isfinite(v).all() for v in vectors):
            raise InvalidValue(f"the embedder must return one vector of {shape[0]} finite numbers for each text")
        return {text: vector / (np.linalg.norm(vector) or 1) for text, vector in zip(texts, vectors, strict=True)}

    def _present(self) -> Items:
        revision, state = self._flow.revision, self._flow.peek()
        if self._items is None or self._items[0] != (state.id, revision):
            self._items = (state.id, revision), Items(state)
        return self._items[1]

    def _remember(self, key: Key, shown: Shown) -> None:
        self._shown[key] = shown
        self._shown.move_to_end(key)
        if len(self._shown) > REMEMBERED_READS:
            self._shown.popitem(last=False)

    def _run(
        self, ops: Sequence[Op], documents: Mapping[str, Any], queries: Mapping[str, Any]
    ) -> list[Result] | set[str]:
        """The results; or, with nothing done, the texts that it needs embedded. Those follow from the merged values."""
        with self._lock:
            self._sweeps = self._sweeps or any(isinstance(op, PutOp) and op.ttl is not None for op in ops)
            if self._sweeps and time.monotonic() >= self._next_sweep:
                with suppress(NotAllowed):
                    self.sweep_ttl()
            items = self._present()
            puts = {(".".join(op.namespace), str(op.key)): op for op in ops if isinstance(op, PutOp)}
            made = {key: self._record(items, key, op) for key, op in puts.items() if op.value is not None}
            texts = {key: self._texts(puts[key], record["value"]) for key, (record, _) in made.items()}
            if missing := {text for some in texts.values() for text in some} - documents.keys():
                return missing
            results, read = zip(*(self._read(items, op, queries) for op in ops), strict=True) if ops else ((), ())
            delta: dict[Any, Any] = {}
            for key, (record, _) in made.items():
                vectors = {"vectors": np.stack([documents[text] for text in texts[key]])} if texts[key] else {}
                delta["items", *key] = Atomic(record | vectors)
            for key in puts:
                if key not in made and items.get(key):
                    delta |= {("items", *key): DELETE, ("refreshed", *key): DELETE}
            now, written = wall_clock(), bool(delta)
            for op, found in zip(ops, read, strict=True):
                for held in found if getattr(op, "refresh_ttl", False) else ():
                    if held.ttl and now - held.touched > held.ttl * _REFRESH_SHARE and held.key not in puts:
                        delta["refreshed", *held.key] = now
            if delta:
                with suppress(*() if written else (NotAllowed,)):
                    self._flow.update(items.state.id, Redacted(delta))
            for held in (held for found in read for held in found):
                self._remember(held.key, held.version.shown())
            for key in puts:
                self._remember(key, made[key][1] if key in made else _NOTHING)
            for op, result in zip(ops, results, strict=True):
                if (
                    isinstance(op, GetOp)
                    and result is None
                    and (key := (".".join(op.namespace), str(op.key))) not in puts
                ):
                    self._remember(key, _NOTHING)
            return list(results)

    def _read(self, items: Items, op: Op, queries: Mapping[str, Any]) -> tuple[Result, list[Held]]:
        if isinstance(op, GetOp) and (held := items.alive((".".join(op.namespace), str(op.key)))):
            return Item(**deepcopy(held.fields())), [held]
        if isinstance(op, SearchOp):
            found = search(items, op, queries.get(op.query or ""))
            return [SearchItem(**deepcopy(one.fields()), score=score) for score, one in found], [
                one for _, one in found
            ]
        return list_namespaces(items, op) if isinstance(op, ListNamespacesOp) else None, []

    def _record(self, items: Items, key: Key, op: PutOp) -> tuple[dict[str, Any], Shown]:
        """A put of an item that was never read here replaces the value that a `get` would give."""
        held, now = items.get(key), wall_clock()
        version, shown = held.version if held else Version(), self._shown.get(key)
        if held is None or held.has_expired():
            shown = version.shown(with_conflicts=True)._replace(values={})
        self._count = max(self._count, *version.seen.values(), 0) + 1
        version, shown = version.after(op.value or {}, shown or version.shown(), (self._count, self._writer))
        created = held.fields()["created_at"] if held and not held.has_expired() else now
        record = version.record() | {"created_at": created, "updated_at": now}
        return record | ({} if op.ttl is None else {"expires_at": now + timedelta(minutes=op.ttl)}), shown


def _duration(minutes: Any) -> timedelta | None:
    if minutes is not None and not (type(minutes) in (int, float) and 0 < minutes <= MAX_TTL_MINUTES):
        raise InvalidValue(
            f"a time to live or an interval is a number of minutes above 0, up to a century, not {minutes!r}"
        )
    return None if minutes is None else timedelta(minutes=minutes)


def _check(op: Op) -> None:
    if not isinstance(op, GetOp | PutOp | SearchOp | ListNamespacesOp):
        raise InvalidValue(f"{type(op).__name__} is not an operation of a store")
    validate_op_namespace(op)
    if isinstance(op, PutOp) and not (op.value is None or isinstance(op.value, Mapping)):
        raise InvalidValue(f"an item's value is a dict, not {type(op.value).__name__}")
    if isinstance(op, PutOp) and op.value is not None:
        _duration(op.ttl)
        check_size(dict(op.value))
    if isinstance(op, SearchOp | ListNamespacesOp) and min(op.limit, op.offset) < 0:
        raise InvalidValue("limit and offset cannot be negative")
