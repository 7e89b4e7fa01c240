"""Work that reaches below what the aggregator has trimmed. It cannot be merged, so it is kept for the operator.

The aggregator remembers a few bytes of each trimmed node's id. So it can tell a node that comes again from a new one,
and a device that is far behind from one that has what a restore lost.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from ...proto.errors import NotAllowed, PeerError
from ...proto.identity import read_certificate
from ...proto.limits import MAX_WANTS
from ...proto.nodes import Header, NodeKind, SealedNode, time_of
from ...proto.packing import pack, unpack
from ...proto.parcels import Run, Want
from ...proto.records import Kind, read_reference
from ...sync.history.admission import Arrival, accept
from ...sync.history.erasing.recovery import store_body
from ...sync.history.erasing.warrants import Warrants
from ...sync.history.host import Host
from ...sync.history.lines import Line
from ...sync.history.open_flow import OpenFlow
from ...sync.storage.chunks import Trimmed
from ...sync.storage.flow_log import chunks_of

LATE_TABLES = (
    "CREATE TABLE trimmed (flow INTEGER, prefix INTEGER, PRIMARY KEY (flow, prefix)) WITHOUT ROWID",
    """CREATE TABLE late (
        number INTEGER PRIMARY KEY, flow INTEGER NOT NULL, id BLOB NOT NULL, author BLOB NOT NULL,
        time_ms INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (flow, id))""",
)
_NODES_AT_ONCE = 256


@dataclass(frozen=True)
class LateWork:
    flow: str
    author: str
    nodes: int
    first: datetime
    last: datetime
    """By its author's clock, as is `first`."""


def list_late_work(host: Host) -> list[LateWork]:
    sql = """SELECT name, author, count(*), min(time_ms), max(time_ms) FROM late JOIN flows ON flows.id = flow
             GROUP BY name, author ORDER BY name, author"""
    return [
        LateWork(name, host.store.author_name(author), nodes, time_of(first), time_of(last))
        for name, author, nodes, first, last in host.database.rows(sql)
    ]


def late_error(name: str) -> NotAllowed:
    return NotAllowed(
        f"this device's work in flow {name!r} reaches into history that the aggregator has trimmed. The aggregator "
        "keeps it, and the flow syncs again once the operator has brought it in: see `flowstate cloud late`"
    )


class LateNodes:
    """Of one flow. Methods that change something run in the caller's transaction."""

    def __init__(self, host: Host, flow: OpenFlow) -> None:
        self._host, self._flow, self._database = host, flow, host.database

    def note_trimmed(self, nodes: Iterable[bytes]) -> None:
        rows = sorted((self._flow.number, _prefix(node)) for node in nodes)
        self._database.run_many("INSERT INTO trimmed VALUES (?, ?) ON CONFLICT DO NOTHING", rows)

    def was_trimmed(self, node: bytes) -> bool:
        sql = "SELECT 1 FROM trimmed WHERE flow = ? AND prefix = ?"
        return bool(self._flow.trims and self._database.value(sql, self._flow.number, _prefix(node)))

    def is_late(self, node: bytes) -> bool:
        return bool(self._database.value("SELECT 1 FROM late WHERE flow = ? AND id = ?", self._flow.number, node))

    def knows(self, node: bytes) -> bool:
        return bool(self._flow.position_of(node)) or self.was_trimmed(node) or self.is_late(node)

    def take_rest(self, sender: bytes, arrival: Arrival) -> None:
        """Go on, run by run, where the admission of a parcel has stopped. It needs no transaction."""
        host, flow, parcel = self._host, self._flow, arrival.parcel
        arrival.error, arrival.wants = None, []
        for run in parcel.runs[len(arrival.ends) :]:
            step = Arrival(flow.name, parcel._replace(runs=[run]))
            line = None
            if all(flow.chunks.has(one) for each in run.steps if isinstance(each.body, list) for one in each.body):
                line = Line.of(flow.name, run, flow.chunks.join)
                if not (new := [node for node in line.nodes if not self.knows(node.id)]):
                    arrival.ends += line.ends
                    continue
                step.parcel = parcel._replace(runs=[Run.of(new)])
            accept(host, host.signer.key, sender, [step])
            arrival.new_nodes += step.new_nodes
            if not step.ends:
                arrival.wants, arrival.error = step.wants, None if isinstance(step.error, Trimmed) else step.error
                if not line or step.wants or arrival.error or not self._keep(new, sender, arrival):
                    return
            arrival.ends += step.ends or (line.ends if line else [])

    def _keep(self, nodes: list[SealedNode], sender: bytes, arrival: Arrival) -> bool:
        """False if their past is missing for another reason than trimming, or if `arrival` now wants a chunk."""
        host, flow = self._host, self._flow
        with self._database.write(flows=[flow.name]):
            host.refresh(flow)
            if not flow.trims or not all(map(self.knows, nodes[0].header.parents)):
                return False
            # After an erasure, chunks are taken only with their node, and so were rolled back with it.
            needed = {chunk for node in nodes for chunk, bulk in self.chunks_of(node).items() if not bulk}
            for piece in (piece for piece in arrival.parcel.pieces if piece.chunk in needed):
                flow.chunks.receive(sender, piece)
            if lacking := sorted(chunk for chunk in needed if not flow.chunks.has(chunk))[:MAX_WANTS]:
                for chunk in lacking:
                    flow.chunks.expect(sender, chunk)
                arrival.wants = [Want(chunk, len(flow.chunks.partial(sender, chunk))) for chunk in lacking]
                return False
            for sealed in arrival.parcel.certificates:
                host.store.add_certificate(read_certificate(host.signer.key, sealed))
            for node in nodes:
                if not self.is_late(node.id):
                    flow.chunks.use(self.chunks_of(node))
                    about = flow.number, node.id, node.header.author, node.header.time_ms, self._sealed(node)
                    self._database.run(
                        "INSERT INTO late VALUES (?, ?, ?, ?, ?, ?)", self._database.next_number("late"), *about
                    )
                    if node.header.kind == NodeKind.ERASE and node.header.author not in host.trust.revoked:
                        self._honour(node)
        return True

    def _honour(self, erase_node: SealedNode) -> None:
        """On the late nodes. The others are left until it is brought in."""
        flow, warrants = self._flow, Warrants(self._host, self._flow)
        for kind, _, value in flow.body(erase_node)[0].operations()[0]:
            with suppress(PeerError):  # nonsense, which every replica skips
                chunk = read_reference(value).chunks[0] if kind is Kind.ERASE and value else b""
                if chunk and warrants.get(chunk).key == erase_node.header.author:
                    self.strike(chunk)

    def strike(self, warrant: bytes) -> None:
        """Take out of the late nodes what the warrant in this chunk erases."""
        flow, warrants = self._flow, Warrants(self._host, self._flow)
        for node in filter(None, map(self._node, warrants.get(warrant).bounds)):
            body = flow.body(node)[0]
            if parts := warrants.parts(warrant, node, body) - body.erased():
                left = node._replace(body=store_body(flow, node.body, body.without(parts, warrant)))
                flow.chunks.use(self.chunks_of(left))
                self._release(node)
                sql = "UPDATE late SET data = ? WHERE flow = ? AND id = ?"
                self._database.run(sql, self._sealed(left), flow.number, node.id)
                self._host.cleanup.schedule()

    def nodes(self) -> Iterator[SealedNode]:
        """Parents first."""
        number, sql = 0, "SELECT number, id, data FROM late WHERE flow = ? AND number > ? ORDER BY number LIMIT ?"
        while rows := self._database.rows(sql, self._flow.number, number, _NODES_AT_ONCE):
            yield from (self._opened(*row[1:]) for row in rows)
            number = rows[-1][0]

    def runs(self) -> Iterator[list[SealedNode]]:
        """A run's nodes were stored together, and its last has the signature."""
        run: list[SealedNode] = []
        for node in self.nodes():
            run.append(node)
            if node.signature is not None:
                yield run
                run = []

    def remove(self, nodes: Collection[SealedNode]) -> None:
        for node in nodes:
            self._release(node)
            self._database.run("DELETE FROM late WHERE flow = ? AND id = ?", self._flow.number, node.id)

    def chunks_of(self, node: SealedNode) -> dict[bytes, bool]:
        return chunks_of(node.body, self._flow.body(node)[0])

    def _release(self, node: SealedNode) -> None:
        self._flow.chunks.release(chunks := self.chunks_of(node))
        self._flow.chunks.drop_unused(chunks)

    def _node(self, node: bytes) -> SealedNode | None:
        stored = self._database.value("SELECT data FROM late WHERE flow = ? AND id = ?", self._flow.number, node)
        return None if stored is None else self._opened(node, stored)

    def _sealed(self, node: SealedNode) -> bytes:
        return self._database.vault.seal(b"late" + node.id, pack([node.header.encode(), node.body, node.signature]))

    def _opened(self, node: bytes, stored: bytes) -> SealedNode:
        if (data := self._database.vault.open(b"late" + node, stored)) is None:
            raise self._flow.altered(node)
        header, body, signature = unpack(data, "a late node")
        return SealedNode(node, Header.decode(header), body, signature)


def _prefix(node: bytes) -> int:
    return int.from_bytes(node[:8], "big", signed=True)
