"""Looking at a machine without disturbing it: nothing is fetched, followed or sent."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from ..proto.errors import Evicted, UnknownState
from ..proto.names import MAIN
from ..proto.nodes import node_id
from ..proto.records import Kind, is_reference
from ..proto.value_types.typed_value import TypedValue
from ..proto.values import decode
from ..sync.document.reading import Marker
from ..sync.document.routes.display import is_of_item
from ..sync.flow.branch import Branch
from ..sync.flow.node import Node
from ..sync.flow.reader import FlowReader
from ..sync.flow.state import State
from ..sync.history.host import Host as FlowHost
from ..sync.storage.chunks import Held
from ..sync.storage.held_base import open_base
from ..sync.storage.vault import Vault

_OF_LISTS = "insert", "remove", "move", "item"
ERASED, ELSEWHERE = object(), object()
Query = Callable[[str], Iterable[Any]]
Chunk = tuple[str, bytes]
"""Its flow and its id."""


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
        values: Iterator[Any] = (value for kind, _, value in node.operations if kind not in _OF_LISTS)
    except Evicted:
        values = iter(())
    found = []
    for record in node.internal.records:
        kind, path, stored = record
        if kind not in (Kind.ERASE, Kind.CLAIM, Kind.LEASE):
            if stored is not None and (kind is Kind.LIST or is_of_item(record)):  # `operations` leaves some out
                value = ELSEWHERE if is_reference(stored) else decode(stored) if stored else None
            else:
                value = ERASED if stored is None else next(values, ELSEWHERE) if path else node.meta
            value = decode(stored) if stored and kind is Kind.CLAIMED else value
            mark = b"" if stored is None else sha256(repr((int(kind), path)).encode() + stored).digest()
            found.append(Record("dict" if kind is Kind.KEEP else kind.name.lower(), tuple(path), value, mark))
    return found


@contextmanager
def without_classes(*stores: FlowHost) -> Iterator[None]:
    """Meanwhile instances read as their data, as they do on every machine."""
    listed = [store.classes for store in stores]
    try:
        for store in stores:
            store.classes = None
        yield
    finally:
        for store, classes in zip(stores, listed, strict=True):
            store.classes = classes


@contextmanager
def observed(store: FlowHost, flow: str, branch: str = MAIN) -> Iterator[FlowReader]:
    """Under the database's lock a read never waits for the network: what is not there raises Evicted."""
    with store.database.lock, without_classes(store):
        found = store.find(flow)
        if found is None:
            raise UnknownState(f"there is no flow {flow!r}")
        yield FlowReader(Branch(store, found, branch))


def left_flows(store: FlowHost) -> set[str]:
    """Those that a device does not sync: it has dropped them, or keeps them though they were deleted."""
    sql = "SELECT name FROM dropped UNION SELECT name FROM flows WHERE deleted = 1"
    return {name for (name,) in store.database.rows(sql)}


def is_evicted(store: FlowHost, flow: str) -> bool:
    return store.database.value("SELECT evicted FROM flows WHERE name = ?", flow) is not None


def incomplete_nodes(store: FlowHost, flow: str) -> set[bytes]:
    with store.database.lock:
        found = store.find(flow)
        return set(map(found.id_of, found.incomplete)) if found else set()


def held_chunks(query: Query) -> set[Chunk]:
    sql = "SELECT name, chunks.id FROM chunks JOIN chunk_data USING (number) JOIN flows ON flows.id = chunks.flow"
    return set(query(sql))


def awaited_chunks(query: Query) -> set[Chunk]:
    sql = "SELECT name, chunks.id FROM chunks JOIN flows ON flows.id = flow WHERE uses > 0 AND state = "
    return set(query(f"{sql}{int(Held.WANTED)}"))


class Nodes(NamedTuple):
    """What a database has."""

    stored: set[bytes]
    based: set[bytes]
    """These and their ancestors are in a base."""
    late: set[bytes]


def held_nodes(query: Query, vault: Vault) -> Nodes:
    def ids(sql: str) -> set[bytes]:
        return {node for (node,) in query(sql)}

    based = set[bytes]()
    for name, trims, stored in list(query("SELECT name, trims, data FROM flows JOIN bases ON flow = id")):
        based.update(node_id(one.header) for one in open_base(vault, name, trims, stored).named)
    late = ids("SELECT id FROM late") if list(query("SELECT 1 FROM sqlite_master WHERE name = 'late'")) else set()
    return Nodes(ids("SELECT id FROM nodes UNION ALL SELECT id FROM packed"), based, late)


def certified_keys(database: Path) -> set[bytes]:
    """In a database that is not running, and that may be missing or empty."""
    if database.exists():
        with closing(sqlite3.connect(database)) as connection, suppress(sqlite3.OperationalError):
            return {key for (key,) in connection.execute("SELECT key FROM certificates")}
    return set()


def shown(state: State) -> dict[Any, Any]:
    """A state's values. What rests on a large value that is out of reach is ELSEWHERE."""
    document = dict.fromkeys(state, ELSEWHERE)
    for key in document:
        with suppress(Evicted):
            document[key] = state[key]
    return document


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, list, tuple, set, frozenset):
        for item in value.items() if type(value) is dict else value:
            yield from leaves(item)
    elif type(value) is TypedValue:
        yield from leaves(value.data)
    else:
        yield value


def is_unreadable(value: Any) -> bool:
    return any(leaf is Marker.UNREADABLE for leaf in leaves(value))
