"""LangGraph's long-term memory in one flow: items {"name.space": {key: item}}."""

import asyncio
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    validate_op_namespace,
)
from langgraph.store.base.embed import ensure_embeddings, get_text_at_path

from ...edge import DELETE, AsyncReplica, Atomic, Candidate, InvalidValue, Redacted, Replica, State
from .redacting import redact_key
from .reducers import same
from .thread import blocking, view

_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


class FlowStateStore(BaseStore):
    """A BaseStore that works offline and syncs. `index` turns on semantic search, as in LangGraph's own stores."""

    def __init__(
        self, replica: Replica | AsyncReplica, *, flow: str = "langgraph/store", index: IndexConfig | None = None
    ) -> None:
        self._flow = blocking(replica).flow(flow)
        self._policy = self._flow.replica.redaction
        self._lock = threading.Lock()
        self._index = index or {}
        self._embeddings = ensure_embeddings(index.get("embed")) if index else None

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Reads see the store as it was before the batch. Its puts are stored together or not at all."""
        ops = list(map(self._admit, ops))
        texts, queries = self._to_embed(ops)
        documents, asked = [], []
        if self._embeddings:
            documents = self._embeddings.embed_documents(texts) if texts else []
            asked = [self._embeddings.embed_query(query) for query in queries]
        return self._run(ops, self._vectors(texts, documents), self._vectors(queries, asked))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(map(self._admit, ops))
        texts, queries = self._to_embed(ops)
        documents, asked = [], []
        if self._embeddings:
            documents = await self._embeddings.aembed_documents(texts) if texts else []
            asked = await asyncio.gather(*map(self._embeddings.aembed_query, queries))
        return await asyncio.to_thread(self._run, ops, self._vectors(texts, documents), self._vectors(queries, asked))

    def conflicts(self) -> dict[tuple[tuple[str, ...], str], list[Candidate]]:
        """The items that devices changed apart, by (namespace, key). The next put or delete settles one."""
        found = {}
        for path, candidates in self._flow.peek().conflicts.items():
            match path:
                case ("items", str(name), str(key)):
                    sides = [
                        Candidate(side.value["value"] if _is_item(side.value) else DELETE, side.author, side.node)
                        for side in candidates
                    ]
                    if not all(same(side.value, sides[0].value) for side in sides):
                        found[tuple(name.split(".")), key] = sides
        return found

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

    def _texts(self, op: PutOp) -> list[str]:
        if not self._embeddings or op.value is None or op.index is False:
            return []
        fields = (self._index.get("fields") or ["$"]) if op.index is None else op.index
        return [text for field in fields for text in get_text_at_path(op.value, field)]

    def _to_embed(self, ops: Sequence[Op]) -> tuple[list[str], list[str]]:
        texts = {text for op in ops if isinstance(op, PutOp) for text in self._texts(op)}
        queries = {op.query for op in ops if isinstance(op, SearchOp) and op.query and self._embeddings}
        return sorted(texts), sorted(queries)

    def _vectors(self, texts: Sequence[str], embedded: Sequence[Sequence[float]]) -> dict[str, Any]:
        """Unit vectors by text."""
        vectors = [np.asarray(vector, dtype=np.float32) for vector in embedded]
        shape = (self._index.get("dims") or (vectors[0].size if vectors else 0),)
        if len(vectors) != len(texts) or not all(v.shape == shape and np.isfinite(v).all() for v in vectors):
            raise InvalidValue(f"the embedder must return one vector of {shape[0]} finite numbers for each text")
        return {text: vector / (np.linalg.norm(vector) or 1) for text, vector in zip(texts, vectors, strict=True)}

    def _run(self, ops: Sequence[Op], documents: Mapping[str, Any], queries: Mapping[str, Any]) -> list[Result]:
        with self._lock:
            state = self._flow.peek()
            results: list[Result] = []
            delta: dict[Any, Any] = {}
            for op in ops:
                result: Result = None
                if isinstance(op, SearchOp):
                    result = _search(state, op, queries.get(op.query or ""))
                elif isinstance(op, ListNamespacesOp):
                    result = _list_namespaces(state, op)
                else:
                    name, key = ".".join(op.namespace), str(op.key)
                    stored = _namespace(state, name).get(key)
                    if isinstance(op, GetOp):
                        result = Item(**_fields(op.namespace, key, stored)) if _is_item(stored) else None
                    elif op.value is not None:
                        delta["items", name, key] = self._item(op, stored, documents)
                    elif stored is not None:
                        delta["items", name, key] = DELETE
                    else:
                        delta.pop(("items", name, key), None)
                results.append(result)
            if delta:
                self._flow.update(state.id, Redacted(delta))
            return results

    def _item(self, op: PutOp, stored: Any, documents: Mapping[str, Any]) -> Atomic:
        now = datetime.now(UTC)
        item = {"value": dict(op.value or {}), "created_at": stored["created_at"] if _is_item(stored) else now}
        if texts := self._texts(op):
            item["vectors"] = np.stack([documents[text] for text in texts])
        # One indivisible value: a mixture of two puts is something that nobody wrote, and fits neither's vectors.
        return Atomic({**item, "updated_at": now})


def _check(op: Op) -> None:
    if not isinstance(op, GetOp | PutOp | SearchOp | ListNamespacesOp):
        raise InvalidValue(f"{type(op).__name__} is not an operation of a store")
    validate_op_namespace(op)
    if isinstance(op, PutOp) and not (op.value is None or isinstance(op.value, Mapping)):
        raise InvalidValue(f"an item's value is a dict, not {type(op.value).__name__}")
    if isinstance(op, PutOp) and op.ttl is not None:
        raise InvalidValue("FlowStateStore has no time to live: devices do not share a clock")
    if isinstance(op, SearchOp | ListNamespacesOp) and min(op.limit, op.offset) < 0:
        raise InvalidValue("limit and offset cannot be negative")


def _is_item(stored: Any) -> bool:
    match stored:
        case {"value": dict(), "created_at": datetime(), "updated_at": datetime()}:
            return bool(stored["updated_at"].tzinfo)
    return False


def _fields(namespace: tuple[str, ...], key: str, stored: Any) -> dict[str, Any]:
    return {"namespace": namespace, "key": key} | {name: stored[name] for name in ("value", "created_at", "updated_at")}


def _namespace(state: State, *name: str) -> Mapping[Any, Any]:
    return view(state, Mapping, "items", *name) or {}


def _namespaces(state: State) -> Iterator[tuple[str, ...]]:
    return (tuple(name.split(".")) for name in _namespace(state) if isinstance(name, str) and _namespace(state, name))


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        if any(str(key).startswith("$") for key in wanted):
            return all(_compares(value, name, operand) for name, operand in wanted.items())
        return isinstance(value, dict) and all(_matches(value.get(key), inner) for key, inner in wanted.items())
    if isinstance(wanted, list | tuple):
        return isinstance(value, list | tuple) and len(value) == len(wanted) and all(map(_matches, value, wanted))
    return not isinstance(value, np.ndarray) and bool(value == wanted)


def _compares(value: Any, name: str, operand: Any) -> bool:
    if name in ("$eq", "$ne"):
        return (not isinstance(value, np.ndarray) and bool(value == operand)) == (name == "$eq")
    if name not in _ORDERINGS:
        raise InvalidValue(f"unknown filter operator {name!r}; use $eq, $ne, {', '.join(_ORDERINGS)}")
    if isinstance(value, str) or isinstance(operand, str):
        with suppress(TypeError, ValueError, OverflowError):  # LangGraph's own store reads "10" as a number
            value, operand = float(value), float(operand)
    try:
        return bool(_ORDERINGS[name](value, operand))
    except (TypeError, ValueError):
        return False


def _score(stored: Any, query: Any) -> float | None:
    vectors = stored.get("vectors")
    # Another device may have used no embedder, or one of another size.
    if query is None or not isinstance(vectors, np.ndarray) or vectors.dtype != np.float32:
        return None
    return float((vectors @ query).max()) if vectors.shape[1:] == query.shape and vectors.size else None


def _search(state: State, op: SearchOp, query: Any) -> list[SearchItem]:
    found = [
        SearchItem(**_fields(namespace, key, stored), score=_score(stored, query))
        for namespace in _namespaces(state)
        if namespace[: len(op.namespace_prefix)] == tuple(op.namespace_prefix)
        for key, stored in _namespace(state, ".".join(namespace)).items()
        if _is_item(stored) and all(_matches(stored["value"].get(k), v) for k, v in (op.filter or {}).items())
    ]
    found.sort(key=lambda item: (-2.0 if item.score is None else item.score, item.updated_at), reverse=True)
    return found[op.offset : op.offset + op.limit]


def _fits(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    size = len(condition.path)
    labels = namespace[:size] if condition.match_type == "prefix" else namespace[max(len(namespace) - size, 0) :]
    return len(labels) == size and all(want in ("*", label) for want, label in zip(condition.path, labels, strict=True))


def _list_namespaces(state: State, op: ListNamespacesOp) -> list[tuple[str, ...]]:
    fitting = (name for name in _namespaces(state) if all(_fits(name, each) for each in op.match_conditions or ()))
    return sorted({name[: op.max_depth] for name in fitting})[op.offset : op.offset + op.limit]
