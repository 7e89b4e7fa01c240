"""Moving what remains of a damaged database into a sound one, through the checks that sync applies."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ..proto.errors import Evicted, FlowStateError, NotAllowed, PeerError
from ..proto.identity import read_certificate
from ..proto.limits import MAX_RUN_NODES
from ..proto.names import FLEET_FLOW
from ..proto.nodes import NODE, SealedNode
from ..proto.parcels import Run, continues
from ..proto.records import Body
from ..sync.history.carrying import deliver, deliver_tensors
from ..sync.history.host import Host
from ..sync.storage.chunks import Held
from .recovered_rows import Found, RecoveredRows
from .signed_nodes import Record, read_records

MAX_LISTED_LOSSES = 1000


class Loss(NamedTuple):
    flow: str
    id: str
    """Of the node, or of the chunk of a tensor."""
    reason: str
    records: tuple[Record, ...]
    """What the node wrote, if that can still be read, so that it can be written again."""


class Salvage:
    def __init__(self, rows: RecoveredRows, host: Host) -> None:
        self._rows, self._store = rows, host
        self._own = host.store.own_certificate()
        self._failed: dict[tuple[str, bytes], Loss | None] = {}
        self.saved = 0

    def run(self) -> None:
        host, rows = self._store, self._rows
        with host.database.write():
            for sealed in sorted(rows.certificates) if host.fleet else ():
                with suppress(PeerError):
                    host.store.add_certificate(read_certificate(host.fleet, sealed))
            for name in sorted(rows.flows(), key=lambda name: name != FLEET_FLOW):
                for found in rows.nodes(name):
                    if not self._holds(name, found.node.id):
                        self._save(name, found)
            for flow in map(host.ensure, host.store.names()):
                for state in Held.WANTED, Held.ELSEWHERE:
                    deliver_tensors(host, flow, rows.chunk, state)
                flow.chunks.drop_unused()
        host.cleanup.finish()
        for name, node in rows.named():
            self._fail(name, node, "its row is damaged or gone")
        for name, chunk in rows.unsent_chunks():
            held = host.find(name)
            if held and held.chunks.state(chunk) == Held.WANTED:
                self._fail(name, chunk, "this chunk of a tensor is damaged, and the aggregator lacks it")

    def losses(self) -> tuple[int, list[Loss]]:
        """Their number, and the first of them."""
        left = [loss for key, loss in self._failed.items() if not self._holds(*key)]
        return len(left), [loss for loss in left if loss]

    def _holds(self, name: str, node: bytes) -> bool:
        flow = self._store.find(name)
        return bool(flow and flow.position_of(node))

    def _save(self, name: str, found: Found) -> None:
        host, node = self._store, found.node
        key = host.signer.key
        parents = [parent for parent in node.header.parents if not self._holds(name, parent)]
        for parent in parents:
            self._fail(name, parent, "its row is damaged or gone")
        if parents:
            return self._fail(name, node.id, "it is sound, but follows a node that is lost", node)
        # What a device wrote before joining, or outside its invitation, needs no certificate to stay on it.
        unlicensed = node.header.author == key and not (self._own and self._own.may_write(name))
        fleet = key if unlicensed or host.fleet is None else host.fleet
        try:
            self.saved += deliver(host, fleet, name, [Run.of(self._signed(found))], (), self._rows.chunk)
        except (PeerError, NotAllowed, Evicted) as error:
            self._fail(name, node.id, str(error), node)

    def _signed(self, found: Found) -> list[SealedNode]:
        """The node, and those after it up to the signature that covers it."""
        signer, run = self._store.signer, [found.node]
        if found.authentic and found.node.header.author == signer.key:
            return [found.node._replace(signature=signer.sign(NODE, found.node.id))]  # the old signature may be damaged
        while run[-1].signature is None and len(run) < MAX_RUN_NODES:
            later = [one.node for one in self._rows.at(found.position + len(run)) if continues(run[-1], one.node)]
            if not later:
                break
            run.append(later[0])
        return run

    def _fail(self, name: str, node: bytes, reason: str, sealed: SealedNode | None = None) -> None:
        if (name, node) not in self._failed and not self._holds(name, node):
            listed = len(self._failed) < MAX_LISTED_LOSSES
            self._failed[name, node] = Loss(name, node.hex(), reason, _records(sealed)) if listed else None


def _records(node: SealedNode | None) -> tuple[Record, ...]:
    with suppress(FlowStateError):
        if node and isinstance(node.body, bytes) and (body := Body.decode(node.body)).digest() == node.header.records:
            return tuple(read_records(body, lambda reference, unreadable: unreadable))
    return ()
