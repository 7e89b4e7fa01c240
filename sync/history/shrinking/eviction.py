"""Taking a whole flow off a device: one that is idle, or one that it relayed for others.

One transaction makes the flow evicted. On a disk that is nearly full it leaves rows over, which go before any node
comes back.
"""

from __future__ import annotations

from ....proto.identity import flow_digest
from ....proto.limits import DIGEST_BYTES
from ...graph.ancestry import GENERATION
from ...storage import leftovers
from ...storage.heads import Eviction, manifest
from ...storage.relayed import is_relayed
from ..host import Host
from ..open_flow import OpenFlow

LOG_TABLES = (
    *("segments", "heads", "writers", "erasures", "deferred_erasures", "warrants", "incomplete"),
    *("bases", "unswept", "staged"),
)
"""With the nodes and chunks, and the state cache, they hold all of a flow's log."""


def first_nodes(flow: OpenFlow) -> list[bytes]:
    """Those without parents."""
    lines = flow.graph.unseen(flow.tips()).values()
    return sorted(flow.id_of(first) for first, _ in lines if first & GENERATION == 1)


def eviction_of(flow: OpenFlow) -> Eviction:
    tips = sorted(flow.tips().values())
    return Eviction(flow_digest(flow.name, tips)[:DIGEST_BYTES], tips, first_nodes(flow))


def evict_flow(host: Host, flow: OpenFlow) -> None:
    """In the caller's transaction, which `finish_evictions` must follow. The tips tell when all of it is back."""
    database, record = host.database, eviction_of(flow)
    is_empty = leftovers.delete_rows(host.store, flow.number)
    for table in LOG_TABLES:
        database.run(f"DELETE FROM {table} WHERE flow = ?", flow.number)
    sql = """UPDATE flows SET evicted = ?, manifest = ?, shared = NULL, receipt = NULL, lacking = 0, audited = 0,
             trims = 0 WHERE id = ?"""
    evicted = record.seal(database.vault, flow.name)
    database.run(sql, evicted, manifest(database.vault, flow.number, flow.name, 0, 0), flow.number)
    flow.revise()
    if is_empty:
        _emptied(host, flow)
    host.listener.revised()


def finish_evictions(host: Host) -> None:
    database = host.database
    while numbers := leftovers.flows_with_leftovers(host.store):
        leftovers.finish_removals(host.store)
        with database.write(durable=False):
            if name := database.value("SELECT name FROM flows WHERE id = ?", numbers[0]):
                delete_leftovers(host, host.existing(name), database.rows_at_once())


def delete_leftovers(host: Host, flow: OpenFlow, most_rows: int | None) -> None:
    """In the caller's transaction. With `most_rows`, some may be left still."""
    if leftovers.delete_leftovers(host.store, flow.number, most_rows):
        _emptied(host, flow)


def _emptied(host: Host, flow: OpenFlow) -> None:
    if is_relayed(host.database, flow.name):  # nobody waits for it to come back
        host.database.run("UPDATE flows SET evicted = NULL WHERE id = ?", flow.number)
    flow.forget()


def drop_relayed(host: Host, name: str) -> None:
    """Drop a flow that was held for others, unless it has gained a node that the aggregator lacks, or a follower."""
    database = host.database
    finish_evictions(host)
    with database.write(durable=False):
        flow = host.find(name)
        if flow is None or not is_relayed(database, name):
            return
        if database.value("SELECT 1 FROM heads WHERE flow = ? AND unsent = 1", flow.number):
            return
        evict_flow(host, flow)
    finish_evictions(host)
    database.shrink()  # no erasure reaches the flow here any more, so nothing of it may stay in the log
