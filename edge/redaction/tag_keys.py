"""Noticing tags that were made with another redaction key. The same data would get a second name beside them.

A tag does not tell its key, so a node that names one carries a fingerprint of the key. That is a second record of
metadata, and only a node's first shows as its `meta`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from ...proto import values
from ...proto.errors import InvalidValue
from ...proto.nodes import NodeKind
from ...proto.records import Kind, Operation
from ...proto.values import Path, show_path
from ...sync.document import reading
from ...sync.document.cells import Cell
from ...sync.graph.ancestry import Heads
from ...sync.history.open_flow import OpenFlow
from .policy import Redaction, has_tag

_FINGERPRINT_BYTES = 8
_RECORD_START = values.encode({"_tag_key": bytes(_FINGERPRINT_BYTES)})[:-_FINGERPRINT_BYTES]
_MAX_REMEMBERED_PATHS = 256

_clean: WeakKeyDictionary[OpenFlow, dict[Path, tuple[int, list[bytes]]]] = WeakKeyDictionary()
"""For a dict or a set, the flow's revision and the heads' ids when it last had no tag of another key."""


def with_fingerprint(
    policy: Redaction, flow: OpenFlow, base: Heads, operations: Sequence[Operation]
) -> Sequence[Operation]:
    """An update's records as they are stored. Raises InvalidValue if it names data beside another key's tags."""
    named = _tagged_names(operations) if policy.has_key else {}
    if not named:
        return operations
    own = _RECORD_START + policy.keyed(b"fingerprint")[:_FINGERPRINT_BYTES]
    replaced = {path for kind, path, _ in operations if kind in (Kind.SET, Kind.DELETE)}
    all_own = True
    for path, names in named.items():
        foreign = set() if path in replaced else _foreign_names(flow, base, path, own)
        removed = {name for name, removes in names.items() if removes}
        if foreign - removed and names.keys() - foreign:
            raise InvalidValue(
                f"the tags {f'at {show_path(path)}' if path else 'of this flow'} were made with another redaction key, "
                "so this update would miss them. Use that key, or remove them first by the names that they are read as"
            )
        all_own &= foreign.isdisjoint(names.keys() - removed)
    if not all_own:
        return operations
    has_meta = any(one.kind is Kind.META for one in operations)
    records = [own] if has_meta else [values.encode({}), own]
    return [*operations, *(Operation(Kind.META, (), one) for one in records)]


def _tagged_names(operations: Sequence[Operation]) -> dict[Path, dict[Any, bool]]:
    """For each dict or set, the keys or elements with a tag that the records name, and whether they remove each."""
    named: dict[Path, dict[Any, bool]] = {}
    for kind, path, value in operations:
        for depth, key in enumerate(path):
            if has_tag(key):
                named.setdefault(path[:depth], {})[key] = kind is Kind.DELETE and depth == len(path) - 1
        if kind in (Kind.ADD, Kind.DISCARD) and value and has_tag(element := values.decode(value)):
            named.setdefault(path, {})[element] = kind is Kind.DISCARD
    return named


def _foreign_names(flow: OpenFlow, base: Heads, path: Path, own: bytes) -> set[Any]:
    cell, clean = flow.engine.root(base).at(path), _clean.setdefault(flow, {})
    revision, ids = clean.pop(path, (None, []))
    foreign: set[Any] = set()
    if revision != flow.revision or not _is_still_clean(
        flow, base, ids, len(cell.children) + len(cell.members or ()), own
    ):
        foreign = {name for name, position in _writers(flow, cell) if _is_foreign(flow, position, position, own)}
    if not foreign:
        clean[path] = flow.revision, list(map(flow.id_of, base))
        if len(clean) > _MAX_REMEMBERED_PATHS:
            del clean[next(iter(clean))]
    return foreign


def _is_still_clean(flow: OpenFlow, base: Heads, ids: list[bytes], most_nodes: int, own: bytes) -> bool:
    """Judged by the nodes since then, if they are fewer than the names: filling a dict must not be quadratic."""
    then = [flow.position_of(one) or 0 for one in ids]  # a transaction may have been rolled back
    if not all(then) or not flow.graph.includes(base, then):
        return False
    spans = flow.graph.unseen(base, then).values()
    if sum(last + 1 - first for first, last in spans) > most_nodes or any(flow.is_trimmed(at) for at, _ in spans):
        return False
    headers = map(flow.header, chain.from_iterable(range(first, last + 1) for first, last in spans))
    return all(one.kind != NodeKind.REWIND for one in headers) and not any(
        _is_foreign(flow, *span, own) for span in spans
    )


def _writers(flow: OpenFlow, cell: Cell) -> Iterator[tuple[Any, int]]:
    """Each key or element with a tag, and a node that wrote it."""
    for key, child in cell.children.items():
        if child.visible and has_tag(key):
            yield key, reading.writer(child, child.options()[0], flow)
    for member, adders in cell.members.items() if cell.members else ():
        if member and has_tag(element := values.decode(member)):
            yield from ((element, adder) for adder in adders)


def _is_foreign(flow: OpenFlow, first: int, last: int, own: bytes) -> bool:
    """Whether one of these nodes has another key's fingerprint."""
    records: Iterable[Operation] = (one for _, found, _ in flow.operations(first, last) for one in found[-1:])
    if first == last and flow.base and first in flow.base.named:
        records = [Operation(Kind.META, (), flow.base.named[first].note)]
    return any(
        kind is Kind.META and value and value != own and value.startswith(_RECORD_START) for kind, _, value in records
    )
