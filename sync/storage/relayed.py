"""The flows that a device holds only for other devices, as their hub. It does not follow them or show them.

A flow that is dropped keeps its empty row and its mark, since another process may still know it by its number.
"""

from __future__ import annotations

from .sqlite import Database


def is_relayed(database: Database, name: str) -> bool:
    return bool(database.value("SELECT 1 FROM relayed WHERE name = ?", name))


def relayed_names(database: Database) -> set[str]:
    return {name for (name,) in database.rows("SELECT name FROM relayed")}


def held_for_others(database: Database) -> list[str]:
    """The relayed flows that are not empty."""
    sql = """SELECT name FROM relayed CROSS JOIN flows USING (name)
             WHERE EXISTS (SELECT 1 FROM heads WHERE flow = flows.id)
                OR EXISTS (SELECT 1 FROM chunks WHERE flow = flows.id)
             ORDER BY name"""
    return [name for (name,) in database.rows(sql)]


def mark_relayed(database: Database, name: str) -> None:
    """In the caller's transaction, before the flow is made."""
    database.run("INSERT INTO relayed VALUES (?) ON CONFLICT DO NOTHING", name)


def unmark_relayed(database: Database, name: str) -> bool:
    """In the caller's transaction. Returns whether the flow was relayed."""
    return bool(database.run("DELETE FROM relayed WHERE name = ?", name))
