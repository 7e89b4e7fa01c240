"""What each erasure must remove and must keep, worked out from the records before it. It shares no code with `erase`.

A record must go if it plainly holds the text, and must stay if it plainly does not. In between, as with escaped text,
bytes, or any edit of a Text, either is right.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...proto.errors import Evicted, UnknownState
from ...sync.flow.node import Node
from ...sync.history.host import Host as FlowHost
from ..observing import ELSEWHERE, ERASED, Record, leaves, observed, records
from ..violations import ERASURE, NOTHING_ELSE
from .holdings import Holdings
from .revocations import Revocations

MIN_SEARCHED_BYTES = 8
"""A shorter text could be in a file by chance."""
_Marks = defaultdict[bytes, set[bytes]]


@dataclass
class Order:
    """One call of `erase`. The path () stands for everything."""

    flow: str
    text: str | None
    paths: list[tuple[Any, ...]]
    required: _Marks = field(default_factory=lambda: defaultdict(set))

    def must_take(self, record: Record) -> bool:
        if self.text is not None:
            return any(type(leaf) is str and self.text in leaf for leaf in leaves([record.path, record.value]))
        has_value = record.kind not in ("delete", "dict")
        return any(record.path[: len(path)] == path and (record.path != path or has_value) for path in self.paths)

    def keeps_place(self, record: Record) -> bool:
        """An erased value must go on replacing what it replaced, unless its path is itself what is erased."""
        if self.text is None:
            return bool(record.path) and [path for path in self.paths if record.path[: len(path)] == path] == [
                record.path
            ]
        return all(_lacks(leaf, self.text.casefold()) for leaf in leaves(record.path))

    def may_take(self, record: Record) -> bool:
        if self.text is None:
            may_contain = bool(record.path) and (type(record.value) is dict or record.value is ELSEWHERE)
            return any(
                record.path[: len(path)] == path or (may_contain and record.path == path[: len(record.path)])
                for path in self.paths
            )
        if record.kind in ("text", "edit"):
            return True
        return not all(_lacks(leaf, self.text.casefold()) for leaf in leaves([record.path, record.value]))


def _lacks(leaf: Any, text: str) -> bool:
    if type(leaf) is str:
        return leaf.isascii() and "\\" not in leaf and "%" not in leaf and text not in leaf.casefold()
    return leaf is None or (type(leaf) in (bool, int, float) and not abs(leaf) > 1e300 and str(leaf) != text)


class Erasures:
    def __init__(self, ledger: Holdings, revocations: Revocations) -> None:
        self._ledger, self._revocations = ledger, revocations
        self.orders: dict[bytes, Order] = {}
        """By the erase node."""
        self._written: _Marks = defaultdict(set)
        self._allowed: _Marks = defaultdict(set)
        self._places: defaultdict[bytes, set[tuple[Any, ...]]] = defaultdict(set)
        """The paths that each node wrote. Those in `_unplaced` may be erased themselves."""
        self._unplaced: defaultdict[bytes, set[tuple[Any, ...]]] = defaultdict(set)

    def predict(self, order: Order, machine: str, store: FlowHost, any_author: bool) -> None:
        """Call it just before the machine erases."""
        if store.is_aggregator:  # it erases inside its base, where records cannot be listed
            for node in self._ledger.held[machine][order.flow] & self._ledger.trimmed[machine]:
                self._allowed[node] |= {b"records in a base", *self._written[node]}
                self._unplaced[node] |= self._places[node]
        with observed(store, order.flow) as reader:
            for node in self._ledger.stored(machine, order.flow):
                entitled = any_author or self._ledger.headers[node].author == self._ledger.keys[machine]
                described = reader.node(node.hex())
                if entitled and described.skipped:
                    self._allowed[node].add(b"records that make no sense")
                for record in records(described):
                    if entitled and order.may_take(record) and not order.keeps_place(record):
                        self._unplaced[node].add(record.path)
                    self._places[node].add(record.path)
                    if record.value is not ERASED:
                        self._written[node].add(record.mark)
                        if entitled and order.may_take(record):
                            self._allowed[node].add(record.mark)
                        if entitled and order.must_take(record):
                            order.required[node].add(record.mark)

    def ignored(self, order: Order, machine: str) -> None:
        self._ledger.violate(ERASURE, f"{machine} was to erase records of {order.flow!r}, and wrote no erase node")

    def in_force(self, machine: str, flow: str) -> list[Order]:
        """The erasures that the machine holds, except those of a revoked key."""
        if not (held := self.orders.keys() & self._ledger.held[machine][flow]):
            return []
        return [self.orders[node] for node in sorted(held - self._revocations.judge(machine, flow).flagged)]

    def withdrawn(self, machine: str, flow: str) -> bool:
        """Whether the machine ignores an erasure that others applied before they learnt of its author's revocation."""
        return sum(order.flow == flow for order in self.orders.values()) > len(self.in_force(machine, flow))

    def check_records(self, machine: str, store: FlowHost, flow: str, nodes: Collection[bytes]) -> None:
        orders = self.in_force(machine, flow)
        with observed(store, flow) as reader:
            for node in sorted(nodes):
                described = reader.node(node.hex())
                left, place = records(described), f"{described.id[:12]} of {flow!r}"
                marks = {one.mark for one in left}
                if self._places[node] - self._unplaced[node] - {one.path for one in left} - {()}:
                    self._ledger.violate(ERASURE, f"on {machine}, what an erased value of {place} replaced is back")
                if any(marks.intersection(order.required.get(node, ())) for order in orders):
                    self._ledger.violate(ERASURE, f"{machine} has a record in {place} that was erased")
                if self._written[node] - marks - self._allowed[node]:
                    self._ledger.violate(NOTHING_ELSE, f"{machine} lacks a record of {place} that nobody erased")
                self.check_untouched(machine, flow, [described])

    def check_untouched(self, machine: str, flow: str, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.erased and not self._allowed.get(bytes.fromhex(node.id)):
                detail = f"{machine} lacks a record of {node.id[:12]} of {flow!r} that nobody erased"
                self._ledger.violate(NOTHING_ELSE, detail)

    def check_arrivals(self, machine: str, store: FlowHost, flow: str, nodes: list[bytes]) -> None:
        """Soon after each commit, so that data which comes back for a while is noticed too."""
        named = {node for one in nodes if one in self.orders for node in self.orders[one].required}
        named.update(node for node in nodes if self._allowed.get(node))
        if named := named & self._ledger.stored(machine, flow):
            self.check_records(machine, store, flow, named)

    def check(self, machine: str, store: FlowHost, folder: Path, flows: Collection[str], whole: FlowHost) -> None:
        """`whole` has the nodes that the machine has trimmed."""
        for flow in sorted({order.flow for order in self.orders.values()}.intersection(flows)):
            self.check_records(machine, store, flow, self._ledger.stored(machine, flow))
            for text in sorted({order.text for order in self.in_force(machine, flow) if order.text}):
                place = next(self._places_holding(machine, store, folder, flow, text), None)
                if place and not self._explained(machine, store, whole, flows, text):
                    self._ledger.violate(
                        ERASURE, f"{machine} still has a text that was erased from {flow!r}, in {place}"
                    )

    def _places_holding(self, machine: str, store: FlowHost, folder: Path, flow: str, text: str) -> Iterator[str]:
        if len(encoded := text.encode(errors="replace")) >= MIN_SEARCHED_BYTES:
            for file in sorted(folder.rglob("*")):
                if file.is_file() and not file.name.endswith(("-shm", ".lock")) and encoded in file.read_bytes():
                    yield f"the file {os.path.relpath(file, folder)}"
        touched = {node for order in self.orders.values() if order.text == text for node in order.required}
        with observed(store, flow) as reader:
            for node in [*sorted(touched & self._ledger.stored(machine, flow))[:8], None]:
                with suppress(Evicted):
                    state = reader.get(node.hex() if node else None)
                    shown = [state.to_dict(), [one.value for sides in state.conflicts.values() for one in sides]]
                    if any(type(leaf) is str and text in leaf for leaf in leaves(shown)):
                        yield f"the state {state.id[:12]}"

    def _explained(self, machine: str, store: FlowHost, whole: FlowHost, flows: Collection[str], text: str) -> bool:
        """Whether something that no erasure took holds the text: a name, or a record that it did not know or reach."""
        names = [
            *self._ledger.keys,
            *(name for one in self._ledger.headers.values() for name in (one.flow, one.branch)),
        ]
        names += [sql or "" for (sql,) in store.database.rows("SELECT sql FROM sqlite_master")]
        if any(text in name for name in names):
            return True
        encoded = text.encode(errors="replace")
        for flow in flows:
            for node in self._ledger.held[machine][flow]:
                try:
                    with observed(whole if node in self._ledger.trimmed[machine] else store, flow) as reader:
                        found = list(leaves([(one.path, one.value) for one in records(reader.node(node.hex()))]))
                except UnknownState:  # a restore took it from the aggregator
                    return True
                if any(
                    (type(leaf) is str and text in leaf) or (type(leaf) is bytes and encoded in leaf) for leaf in found
                ):
                    return True
        return False
