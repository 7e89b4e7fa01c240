"""A flow's records as they are stored, for a search that must miss none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....proto import values
from ....proto.errors import PeerError
from ....proto.nodes import NodeKind, SealedNode
from ....proto.records import Body, Form, Kind, Operation, is_reference, read_reference
from ....proto.values import Path
from ...document.routes.display import is_of_item
from ...history.open_flow import OpenFlow
from ...history.values import Values

_NO_SEED = bytes(16)

_WITHOUT_TEXT = Kind.PATCH, Kind.ALLOT, Kind.SPEND, Kind.GIVE
"""They hold numbers, and devices' names, which every certificate shows. Erasing a part of a stock would falsify it."""


class Record(NamedTuple):
    position: int
    number: int
    author: bytes
    key: bytes | None
    stored: bytes | None
    """Its value, or a reference to chunks. None, like the key, once erased."""
    operation: Operation | None
    """None if every replica skips it."""

    @property
    def path(self) -> Path:
        """Less the id of a list's item, which is random and no user's text."""
        if self.operation is None:
            return ()
        return self.operation.path[:-1] if is_of_item(self.operation) else self.operation.path


def records(flow: OpenFlow) -> Iterator[Record]:
    """Every kept record that is not wholly erased, ancestors first: on any branch, undone or set aside."""
    for span in flow.graph.in_order(flow.held(flow.graph.unseen(flow.tips()))):
        for position, node in flow.sealed(*span):
            yield from records_of(flow, position, node)


def records_of(flow: OpenFlow, position: int, node: SealedNode) -> Iterator[Record]:
    body = flow.readable(node)[0]
    if node.header.kind == NodeKind.ERASE:
        return
    parts = body.parts if body.seed is not None else [part[1] if part[1:] else None for part in body.parts]
    for number in range(len(parts) // 2):
        key, stored = pair = parts[2 * number : 2 * number + 2]
        if key is not None or stored is not None:
            operations = Body(_NO_SEED, pair).operations()[0]
            kind = operations[0].kind if operations else None
            if kind is Kind.LEASE or (kind is Kind.CLAIM and node.header.author == flow.fleet()):
                continue  # only numbers, and without them a stale write would count
            yield Record(position, number, node.header.author, key, stored, next(iter(operations), None))


def content(source: Values, record: Record) -> Any:
    """What a record's value says: for an edit, the strings that it inserts. What cannot be decoded comes as bytes."""
    data = record.stored
    if record.operation and record.operation.kind in (Kind.LIST, Kind.PLACE):
        return None  # only numbers that the library chose
    if not data or (record.operation and record.operation.kind in _WITHOUT_TEXT):
        return None
    try:
        if is_reference(data):
            reference = read_reference(data)
            if reference.form == Form.NUMBERS:  # it holds no text and may not be here
                return None
            data = source.join(reference.chunks)
        value = values.decode_checked(data)
    except PeerError:
        return data
    return [splice[2] for splice in value[2]] if record.operation and record.operation.kind is Kind.EDIT else value
