"""Taking a whole flow off a device: one that is idle, or one that it relayed for others.

One transaction makes the flow evicted. Deleting rows takes room in SQLite's log, so on a disk that is nearly full the
rows that it leaves over go a few at a time. A setting lists them meanwhile, and they go before any node comes back.
"""

from __future__ import annotations

from ...proto.identity import flow_digest
from ...proto.limits import DIGEST_BYTES
from ..graph.ancestry import GENERATION
from ..storage.heads import Eviction, manifest
from ..storage.relayed import is_relayed
from .host import Host
from .open_flow import OpenFlow

_SMALL_TABLES = "segments", "heads", "writers", "erasures", "deferred_erasures", "warrants", "incomplete"
_LEFTOVERS = "leftovers"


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
    database.skip_zeroing()
    lines = sorted(flow.graph.unseen(flow.tips()).values())
    _note_leftovers(host, flow.name, lines)
    for table in _SMALL_TABLES:
        database.run(f"DELETE FROM {table} WHERE flow = ?", flow.number)
    sql = """UPDATE flows SET evicted = ?, manifest = ?, shared = NULL, receipt = NULL, lacking = 0, audited = 0
             WHERE id = ?"""
    evicted = record.seal(database.vault, flow.name)
    database.run(sql, evicted, manifest(database.vault, flow.number, flow.name, 0, 0), flow.number)
    flow.revise()
    delete_leftovers(host, flow, database.rows_at_once())
    host.listener.revised()


def finish_evictions(host: Host) -> None:
    database = host.database
    while leftovers := host.store.setting(_LEFTOVERS):
        with database.write(durable=False):
            delete_leftovers(host, host.ensure(leftovers[0][0]), database.rows_at_once())


def delete_leftovers(host: Host, flow: OpenFlow, most_rows: int | None) -> None:
    """In the caller's transaction. With `most_rows`, some may be left still."""
    database = host.database
    lines = next((lines for name, lines in host.store.setting(_LEFTOVERS) or () if name == flow.name), None)
    if lines is None:
        return
    database.skip_zeroing()
    # Nodes have no index by flow, and chunks' data is found through their list.
    rows = [(table, "position BETWEEN ? AND ?", line) for line in lines for table in ("nodes", "packed")]
    rows.append(("chunk_data", "number IN (SELECT number FROM chunks WHERE flow = ?)", [flow.number]))
    rows += [(table, "flow = ?", [flow.number]) for table in ("chunks", "partial_chunks", "packs")]
    left = most_rows or 1 << 62
    for table, condition, parameters in rows:
        sql = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} LIMIT ?)"
        left -= database.run(sql, *parameters, left)
        if not left:
            return
    _note_leftovers(host, flow.name, None)
    if is_relayed(database, flow.name):  # nobody waits for it to come back
        database.run("UPDATE flows SET evicted = NULL WHERE id = ?", flow.number)
    flow.forget()


def _note_leftovers(host: Host, name: str, lines: list[tuple[int, int]] | None) -> None:
    entries = [entry for entry in host.store.setting(_LEFTOVERS) or () if entry[0] != name]
    if entries := entries + ([] if lines is None else [[name, lines]]):
        host.store.set_setting(_LEFTOVERS, entries)
    else:
        host.database.run("DELETE FROM settings WHERE name = ?", _LEFTOVERS)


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
