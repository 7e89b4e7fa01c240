"""Replacing a flow's log by one that starts from another base, or from the root.

That is how a device joins at the present, takes in work that reaches below its base, and gets trimmed history back.
It is one transaction, so the flow is never unreadable in between, and a failure leaves it as it was.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ....proto import values
from ....proto.bases import Base, BaseLine, BaseState, read_base
from ....proto.errors import FlowStateError, MalformedMessage
from ....proto.identity import read_certificate
from ....proto.parcels import Parcel
from ....proto.records import is_reference, read_reference
from ...document import cache_codec
from ...document.base import Visitor, check_state, encode_state, pages_of
from ...graph.ancestry import GENERATION, NEVER, spans_after
from ...storage.chunks import Held
from ...storage.heads import manifest
from ...storage.held_base import save_base
from ...storage.leftovers import stored_lines
from ...storage.sync_state import AggregatorState
from ..admission import Arrival, accept
from ..erasing.erasure import forget_deltas
from ..host import Host
from ..open_flow import OpenFlow
from ..parcels import offer_nodes
from ..shrinking.eviction import LOG_TABLES
from ..verification import acknowledged_tips
from .trimming import start_from

_PARCEL_BYTES = 1 << 20


def install(
    host: Host,
    flow: OpenFlow,
    sealed: bytes,
    parcels: Iterable[Parcel],
    holds: Collection[bytes],
    target: Collection[bytes],
) -> None:
    """Start again from the sealed base, or with none from the root, and add the parcels, which must reach `target`.

    Their chunks must be here. The old log's nodes after `holds` are added again. Raises Trimmed if the present would
    then need a trimmed node, and PeerError for a base that is not genuine.
    """
    database, fleet = host.database, host.fleet or b""
    base, certificates = read_base(fleet, flow.name, sealed) if sealed else (None, [])
    with database.write(flows=[flow.name]):
        host.refresh(flow)
        later, warrants, had_nodes = _parcels_after(host, flow, holds), _warrants(flow), bool(flow.tips())
        unsent = flow.chunks.listed(Held.UNSENT, 0, NEVER)
        last_chunk = database.value("SELECT max(number) FROM chunks WHERE flow = ?", flow.number) or 0
        _clear(flow)
        for certificate in certificates:
            host.store.add_certificate(read_certificate(fleet, certificate))
        places = _start(host, flow, base, unsent) if base else None
        for parcel in parcels:
            _admit(host, flow, fleet, parcel)
        if base and places and flow.base:
            states = [places.state(state) for state in base.states]
            above = [(flow.position_of(node) or 0, node) for _, node in base.above]
            save_base(database, flow.number, flow.name, flow.base.content._replace(states=states, above=above))
            flow.forget()
        for parcel in later:
            _admit(host, flow, host.signer.key, parcel)
        if not all(shared := [flow.position_of(node) or 0 for node in target]):
            raise MalformedMessage(f"the history of flow {flow.name!r} that came with its base is cut short")
        flow.check_present()
        if not all(map(flow.position_of, acknowledged_tips(flow, fleet))):  # otherwise it lets a quota trim again
            database.run("UPDATE flows SET receipt = NULL WHERE id = ?", flow.number)
        if not host.is_aggregator:
            AggregatorState(host.store).note_shared(flow, flow.graph.reduce(shared))
        database.run("DELETE FROM staged WHERE flow = ?", flow.number)
        database.run("UPDATE chunks SET uses = uses - 1 WHERE flow = ? AND number <= ?", flow.number, last_chunk)
        flow.chunks.drop_unused()
        if _warrants(flow) - warrants:
            forget_deltas(flow)
            if had_nodes:  # the old log held what these erase
                host.cleanup.schedule()
        host.listener.revised()


def _parcels_after(host: Host, flow: OpenFlow, holds: Collection[bytes]) -> list[Parcel]:
    spans, parcels = flow.graph.unseen(flow.tips(), filter(None, map(flow.position_of, holds))), []
    while spans:
        offer = offer_nodes(host, flow, host.fleet or b"", spans, _PARCEL_BYTES)
        parcels.append(offer.parcel._replace(pieces=[]))
        spans = spans_after(flow.graph, spans, offer.positions[-1])
    return parcels


def _warrants(flow: OpenFlow) -> set[bytes]:
    listed = {chunk for (chunk,) in flow.database.rows("SELECT id FROM warrants WHERE flow = ?", flow.number)}
    return listed.union(flow.base.warrants if flow.base else ())


def _clear(flow: OpenFlow) -> None:
    """Chunks stay for the nodes that come back. Each has one use meanwhile, or an erase node would sweep it away."""
    database, number = flow.database, flow.number
    spans = [(number, *line) for line in stored_lines(database, number)]
    for table in "nodes", "packed":
        database.run_many(f"DELETE FROM {table} WHERE flow = ? AND position BETWEEN ? AND ?", spans)
    for table in {*LOG_TABLES, "packs"} - {"staged"}:
        database.run(f"DELETE FROM {table} WHERE flow = ?", number)
    database.run("UPDATE chunks SET uses = 1 WHERE flow = ?", number)
    sql = """UPDATE flows SET manifest = ?, shared = NULL, evicted = NULL, trims = 0,
             revision = revision + 1 WHERE id = ?"""
    database.run(sql, manifest(database.vault, number, flow.name, 0, 0), number)
    flow.state_cache.delete_all()
    flow.forget()


def _start(host: Host, flow: OpenFlow, base: Base, unsent: list[tuple[int, bytes]]) -> _Places:
    """All but the states, which refer to nodes that are still to come."""
    database, places = flow.database, _Places(flow, base)
    if not all(bulk or flow.chunks.has(chunk) for chunk, bulk in base.chunks):
        raise flow.trimmed()  # a compaction has taken one meanwhile
    place = places.place
    lines = [
        BaseLine(place(start), place(last), list(map(place, parents)), anchor and place(anchor))
        for start, last, parents, anchor in base.lines
    ]
    named = [one._replace(position=place(one.position)) for one in base.named]
    start_from(flow, base._replace(lines=lines, named=named, open=list(map(place, base.open)), states=[]), unsent)
    tips = {line.last for line in lines}.difference(parent for line in lines for parent in line.parents)
    heads = host.trust.heads(flow, tips, {})
    flow.head_table.replace({at: (flow.id_of(at), branch) for at, branch in heads.items()}, tips)
    flow.head_table.count_segments(len(lines))
    database.run_many("INSERT INTO writers VALUES (?, ?)", [(key, flow.number) for key in sorted(set(base.writers))])
    waiting = {(flow.number, node, one.chunk) for one in base.warrants for node in one.waiting}
    database.run_many("INSERT INTO erasures VALUES (?, ?, ?)", sorted(waiting))
    return places


def _admit(host: Host, flow: OpenFlow, sender: bytes, parcel: Parcel) -> None:
    accept(host, host.fleet or b"", sender, [arrival := Arrival(flow.name, parcel)])
    if arrival.error or len(arrival.ends) < len(parcel.runs):
        raise arrival.error or flow.trimmed()


class _Places(Visitor):
    """From the positions of a base's maker to this store's."""

    def __init__(self, flow: OpenFlow, base: Base) -> None:
        self._flow, self._above = flow, dict(base.above)
        self._lines = {line.start >> 32: (line, flow.database.next_number("segments")) for line in base.lines}
        self._chunks = dict(base.chunks)

    def place(self, position: int) -> int:
        line, number = self._lines.get(position >> 32, (None, 0))
        if line and line.start <= position <= line.last:
            return number << 32 | position & GENERATION
        if position in self._above and (found := self._flow.position_of(self._above[position])):
            return found
        raise MalformedMessage("a base refers to a node that did not come with it")

    def value(self, stored: bytes) -> None:
        if not is_reference(stored):
            values.decode_checked(stored)
        elif not all(chunk in self._chunks for chunk in read_reference(stored).chunks):
            raise MalformedMessage("a base does not list all its chunks")

    def state(self, state: BaseState) -> BaseState:
        self.items_of = pages_of(state)
        try:
            check_state(*(decoded := cache_codec.decode(state.document)))
            return encode_state(tuple(state.heads), *decoded, self)
        except FlowStateError:
            raise
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise MalformedMessage("a base has a state that cannot be read") from error
