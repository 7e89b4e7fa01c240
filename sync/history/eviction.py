"""Taking a whole flow off a device: one that is idle, or one that it relayed for others."""

from __future__ import annotations

from ...proto.identity import flow_digest
from ..protocol.range_digests import DIGEST_BYTES
from ..storage.flow_log import FlowStore
from ..storage.heads import Eviction, manifest
from ..storage.relayed import is_relayed
from ..storage.store import Store

_FLOW_TABLES = "packs", "segments", "heads", "chunks", "partial_chunks", "writers", "erasures", "deferred_erasures"


def evict_flow(store: Store, flow: FlowStore) -> None:
    """In the caller's transaction. An idle flow keeps its tips, which tell when all of it is back."""
    database, tips = store.database, sorted(flow.tips().values())
    database.run("DELETE FROM chunk_data WHERE number IN (SELECT number FROM chunks WHERE flow = ?)", flow.number)
    lines = flow.graph.unseen(flow.tips()).values()
    for table in "nodes", "packed":  # which have no index by flow
        database.run_many(f"DELETE FROM {table} WHERE position BETWEEN ? AND ?", lines)
    for table in _FLOW_TABLES:
        database.run(f"DELETE FROM {table} WHERE flow = ?", flow.number)
    sql = """UPDATE flows SET evicted = ?, manifest = ?, shared = NULL, receipt = NULL, lacking = 0, audited = 0
             WHERE id = ?"""
    evicted = Eviction(flow_digest(flow.name, tips)[:DIGEST_BYTES], tips).seal(database.vault, flow.name)
    empty = manifest(database.vault, flow.number, flow.name, 0, 0)
    database.run(sql, None if is_relayed(database, flow.name) else evicted, empty, flow.number)
    flow.revise()
    store.on_revised()


def drop_relayed(store: Store, name: str) -> None:
    """Drop a flow that was held for others, unless it has gained a node that the aggregator lacks, or a follower."""
    database = store.database
    with database.write(durable=False):
        flow = store.find(name)
        if flow is None or not is_relayed(database, name):
            return
        if database.value("SELECT 1 FROM heads WHERE flow = ? AND unsent = 1", flow.number):
            return
        evict_flow(store, flow)
