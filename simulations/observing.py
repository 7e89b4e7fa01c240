"""Looking at a machine without disturbing it: nothing is fetched, followed or sent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from ..proto.errors import Evicted
from ..proto.names import MAIN
from ..proto.records import Kind
from ..sync.reader import FlowReader, Node

if TYPE_CHECKING:
    from ..sync.store import Store

ERASED, ELSEWHERE = object(), object()


class Record(NamedTuple):
    kind: str
    """As in `Node.operations`, or "meta"."""
    path: tuple[Any, ...]
    value: Any
    """ERASED, or ELSEWHERE if a large value of the node is not on this machine."""
    mark: bytes
    """The same for the same record on every machine."""


def records(node: Node) -> list[Record]:
    try:
        values: Iterator[Any] = (value for _, _, value in node.operations)
    except Evicted:
        values = iter(())
    found = []
    for kind, path, stored in node._records:
        if kind is not Kind.ERASE:
            value = ERASED if stored is None else next(values, ELSEWHERE) if path else node.meta
            mark = b"" if stored is None else sha256(repr((int(kind), path)).encode() + stored).digest()
            found.append(Record("dict" if kind is Kind.KEEP else kind.name.lower(), tuple(path), value, mark))
    return found


@contextmanager
def observed(store: Store, flow: str, branch: str = MAIN) -> Iterator[FlowReader]:
    """Under the database's lock a read never waits for the network: what is not there raises Evicted."""
    with store.database.lock:
        found = store.find(flow)
        assert found is not None
        yield FlowReader(store, found, branch)
