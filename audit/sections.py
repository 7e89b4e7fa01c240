"""Checking nodes that cannot enter an ordinary store: parts of them are withheld, or no past is known."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from ..proto.bundles import MAX_CHOSEN_NODES
from ..proto.errors import ForgedMessage, MalformedMessage
from ..proto.identity import check_signature
from ..proto.limits import CHUNK_BYTES, MAX_ERASED_BODY_BYTES
from ..proto.nodes import NODE, Header, NodeKind, SealedNode, node_id
from ..proto.packing import array_of, fields, pack, unpack
from ..proto.parcels import Parcel, Run, continues
from ..proto.records import Body, Operation
from ..proto.values import Path
from ..proto.warrants import Warrant, read_warrant
from ..sync.document.source import Decoder
from ..sync.graph.ancestry import Heads, size, top_generation
from ..sync.history.erasing.warrants import Warrants
from ..sync.history.host import Host
from ..sync.history.lines import Line
from ..sync.history.open_flow import OpenFlow
from .disclosure import Decoys
from .signed_nodes import check_readable

SHOWN_TABLE = """CREATE TABLE shown (
    flow INTEGER, position INTEGER, header BLOB, body BLOB, withheld BLOB, revoked INTEGER, UNIQUE (flow, position))"""
PART_TABLE = "CREATE TABLE runs (number INTEGER PRIMARY KEY, flow INTEGER, data BLOB)"
_HEADER_TYPES = int, str, str, list, int, bytes, int, int, int, int, int, bytes


class Disclosed(OpenFlow):
    """It stores headers as any flow does, and gives the engine decoys for what is withheld."""

    def __init__(self, host: Host, name: str, heads: list[bytes] | None, paths: Sequence[Path]) -> None:
        super().__init__(host.database, host.ensure(name).number, name)
        self.count = self.erased = 0
        self.warrants: set[bytes] = set()
        self._store, self._fleet, self._head_ids = host, host.fleet or b"", heads
        self.fleet = lambda: host.fleet
        self._decoys = Decoys(os.urandom(16), paths)
        self._uncovered: SealedNode | None = None
        self._members = {self._fleet}
        self._chosen: dict[bytes, tuple[int, bytes, int]] = {}
        self._warrant = lru_cache(maxsize=64)(self._read_warrant)

    def may_have_claims(self) -> bool:
        return True

    def take(self, item: list[Any]) -> None:
        data, stored, signature, revoked = fields(
            item, "a node", bytes, (bytes, list, type(None)), (bytes, type(None)), bool
        )
        header = Header(*fields(unpack(data, "a header"), "a header", *_HEADER_TYPES))
        header.check()
        node = SealedNode(node_id(data), header, b"", signature)
        if header.encode() != data or header.flow != self.name:
            raise MalformedMessage(f"{_short_name(node)} is another flow's, or is not in its one valid encoding")
        self._check_author(node)
        if stored is not None:
            check_readable(header)
            self._show(node, self._decode(node, stored), revoked)

    def _check_author(self, node: SealedNode) -> None:
        author = node.header.author
        if author not in self._members:
            if not any(one.may_write(self.name) for one in self._store.store.certificates(self._fleet, author)):
                raise ForgedMessage(f"the author of {_short_name(node)} has no certificate to write to {self.name!r}")
            self._members.add(author)
        if self._uncovered and not continues(self._uncovered, node):
            raise ForgedMessage(f"no signature covers {_short_name(self._uncovered)}")
        if node.signature is not None:
            check_signature(author, node.signature, NODE, node.id, _short_name(node))
        self._uncovered = node if node.signature is None else None

    def _decode(self, node: SealedNode, stored: bytes | list[Any]) -> Body:
        if isinstance(stored, list):
            self._require(node, array_of(stored, "a body's chunks", bytes, MAX_ERASED_BODY_BYTES // CHUNK_BYTES, 32))
        body = Body.decode(stored if isinstance(stored, bytes) else self.chunks.join(stored))
        if body.digest() != node.header.records:
            raise ForgedMessage(f"the records of {_short_name(node)} are not those that were signed")
        self._require(node, list(body.chunks()))
        return body

    def _require(self, node: SealedNode, chunks: list[bytes]) -> None:
        if not all(map(self.chunks.has, chunks)):
            raise MalformedMessage(f"{_short_name(node)} lacks a chunk")

    def _read_warrant(self, chunk: bytes) -> Warrant:
        return read_warrant(bytes(self.chunks.content(chunk)), self._fleet, self.name)

    def _show(self, node: SealedNode, body: Body, revoked: bool) -> None:
        header, absent = node.header, body.erased()
        warrants = () if header.kind == NodeKind.ERASE else map(self._warrant, body.warrants)
        withheld = absent.difference(*(one.parts(node.id, header.author, len(body.parts)) for one in warrants))
        self.erased += len({part // 2 for part in absent - withheld})
        self.warrants.update(body.warrants if absent - withheld else ())
        self.count += 1
        if self._head_ids is None:
            if self.count > MAX_CHOSEN_NODES:
                raise MalformedMessage(f"it has more than {MAX_CHOSEN_NODES} nodes without their history")
            if node.id in self._chosen:
                raise MalformedMessage(f"{_short_name(node)} comes twice")
            self._chosen[node.id] = header.generation, node.id, self.count
            position = self.count
        else:
            self._decoys.admit(body, withheld)
            parents = [self.position_of(parent) or 0 for parent in header.parents]
            if not all(parents) or self.position_of(node.id) or header.generation != top_generation(parents) + 1:
                raise MalformedMessage(f"{_short_name(node)} lacks a parent, comes twice, or has the wrong generation")
            position = self.add([node], parents)
        row = self.number, position, header.encode(), body.encode(), pack(sorted(withheld)), revoked
        self.database.run("INSERT INTO shown VALUES (?, ?, ?, ?, ?, ?)", *row)

    def conclude(self) -> Heads | None:
        """The state's heads, once it is known that nothing withheld affects it."""
        if self._uncovered:
            raise ForgedMessage(f"no signature covers {_short_name(self._uncovered)}")
        if self._head_ids is None:
            return None
        heads = find_heads(self, self._head_ids)
        if size(self.graph.unseen(heads)) != self.count:
            raise MalformedMessage("it has nodes that are no part of its state")
        self._decoys.check(self.engine.root(heads), self)
        return heads

    def operations(self, first: int, last: int) -> Iterator[tuple[int, Sequence[Operation], int]]:
        sql = "SELECT header, body, withheld FROM shown WHERE flow = ? AND position = ?"
        for position in range(first, last + 1):
            ((encoded, data, withheld),) = self.database.rows(sql, self.number, position)
            body = self.decode_body(Header.decode(encoded), data)
            yield position, self._decoys.operations(body, set(unpack(withheld, "it"))), len(data)

    def undecoded(self, first: int, last: int) -> Iterator[tuple[int, Decoder, int]]:
        for position, operations, size_bytes in self.operations(first, last):
            yield position, partial(_all_of, operations), size_bytes

    def shown(self) -> Iterator[tuple[bytes, Header, Body, set[int], bool]]:
        """Parents first, in whatever order the exporter put them."""
        sql = "SELECT header, body, withheld, revoked FROM shown WHERE flow = ? AND position = ?"
        spans = self.graph.in_order(self.graph.unseen(self.tips()))
        chosen = (position for *_, position in sorted(self._chosen.values()))
        for position in chain(chosen, *(range(first, last + 1) for first, last in spans)):
            ((encoded, data, withheld, revoked),) = self.database.rows(sql, self.number, position)
            header = Header.decode(encoded)
            yield (
                node_id(encoded),
                header,
                self.decode_body(header, data),
                set(unpack(withheld, "it")),
                bool(revoked),
            )

    def is_revoked(self, position: int) -> bool:
        sql = "SELECT revoked FROM shown WHERE flow = ? AND position = ?"
        return bool(self.database.value(sql, self.number, position))


class Part:
    """A stretch of a history. Each run is checked as on arrival, except for its parents."""

    def __init__(self, host: Host, flow: OpenFlow) -> None:
        self._host, self._flow, self._warrants = host, flow, Warrants(host, flow)

    def take(self, item: list[Any]) -> int:
        """Returns the number of its nodes."""
        host, flow, fleet = self._host, self._flow, self._host.fleet or b""
        (run,) = Parcel.read([[], [], item]).runs
        certificates = host.store.certificates(fleet, run.author)
        if run.author != fleet and not any(one.may_write(flow.name) for one in certificates):
            raise ForgedMessage(f"the author of a node has no certificate to write to {flow.name!r}")
        if not all(flow.chunks.has(one) for step in run.steps if isinstance(step.body, list) for one in step.body):
            raise MalformedMessage("a node lacks a chunk")
        line = Line.of(flow.name, run, flow.chunks.join)
        for node in (node for node in line.nodes if node.id in line.unusual):
            body, chunks = line.unusual[node.id]
            if not all(bulk or flow.chunks.has(chunk) for chunk, bulk in chunks.items()):
                raise MalformedMessage(f"{_short_name(node)} lacks a chunk")
            if body.erased().difference(*(self._warrants.parts(one, node, body) for one in body.warrants)):
                raise ForgedMessage(f"{_short_name(node)} has records left out that no warrant erases")
        host.database.run("INSERT INTO runs (flow, data) VALUES (?, ?)", flow.number, pack(run))
        return len(line.nodes)

    def runs(self) -> Iterator[Run]:
        number, sql = 0, "SELECT number, data FROM runs WHERE flow = ? AND number > ? ORDER BY number LIMIT 1"
        while rows := self._host.database.rows(sql, self._flow.number, number):
            ((number, data),) = rows
            yield from Parcel.read([[], [], [unpack(data, "a run")]]).runs


def find_heads(flow: OpenFlow, ids: list[bytes]) -> Heads:
    positions = [flow.position_of(node) or 0 for node in ids]
    if not all(positions):
        raise MalformedMessage(f"it lacks a head of the state of {flow.name!r} that it names")
    return flow.graph.reduce(positions)


def _all_of(operations: Sequence[Operation], overwritten: set[bytes]) -> Sequence[Operation]:
    return operations


def _short_name(node: SealedNode) -> str:
    return f"node {node.id.hex()[:12]}"
