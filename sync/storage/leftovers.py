"""Deleting the nodes and chunks of a flow that was evicted or removed.

That takes room in SQLite's log, so on a disk that is nearly full they go a few at a time. A setting lists the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

from .database import Database
from .store import LAST_GENERATION, Store

_SETTING = "leftovers"
Lines = Sequence[tuple[int, int]]


def delete_rows(store: Store, flow: int) -> bool:
    """In the caller's transaction, before the flow's segments go. False if some are left for `delete_leftovers`."""
    lines = [*_listed(store).get(flow, ()), *stored_lines(store.database, flow)]
    return _delete(store, flow, lines, store.database.rows_at_once())


def stored_lines(database: Database, flow: int) -> Lines:
    """Spans that hold all the flow's rows of nodes."""
    segments = database.rows("SELECT id FROM segments WHERE flow = ?", flow)
    unswept = database.rows("SELECT position, last FROM unswept WHERE flow = ?", flow)
    return [*unswept, *((segment << 32, segment << 32 | LAST_GENERATION) for (segment,) in segments)]


def delete_leftovers(store: Store, flow: int, most_rows: int | None) -> bool:
    """In the caller's transaction. Returns whether that was the last of some."""
    lines = _listed(store).get(flow)
    return lines is not None and _delete(store, flow, lines, most_rows)


def flows_with_leftovers(store: Store) -> list[int]:
    return list(_listed(store))


def finish_removals(store: Store) -> None:
    """Delete the leftovers of the flows that are no longer listed."""
    database = store.database
    for flow in _listed(store):
        while flow in _listed(store) and not database.value("SELECT 1 FROM flows WHERE id = ?", flow):
            with database.write(durable=False):
                delete_leftovers(store, flow, database.rows_at_once())


def _listed(store: Store) -> dict[int, Lines]:
    return dict(store.setting(_SETTING) or ())


def _delete(store: Store, flow: int, lines: Lines, most_rows: int | None) -> bool:
    database, left = store.database, most_rows
    database.skip_zeroing()
    # Nodes have no index by flow, and chunks' data is found through their list.
    spans, whole = [[flow, *line] for line in lines], [[flow]]
    for table, condition, each in (
        *((table, "flow = ? AND position BETWEEN ? AND ?", spans) for table in ("nodes", "packed")),
        ("chunk_data", "number IN (SELECT number FROM chunks WHERE flow = ?)", whole),
        *((table, "flow = ?", whole) for table in ("chunks", "partial_chunks", "packs")),
    ):
        if left is None:
            database.run_many(f"DELETE FROM {table} WHERE {condition}", each)
            continue
        sql = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} LIMIT ?)"
        for parameters in each:
            left -= left and database.run(sql, *parameters, left)
    listed = [entry for entry in _listed(store).items() if entry[0] != flow] + [(flow, lines)] * (left == 0)
    if listed:
        store.set_setting(_SETTING, listed)
    else:
        database.run("DELETE FROM settings WHERE name = ?", _SETTING)
    return left != 0
