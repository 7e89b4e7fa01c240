"""The flows that a device holds only for other devices, as their hub. It does not follow them or show them.

A flow that is dropped keeps its empty row and its mark, since another process may still know it by its number.
"""

from __future__ import annotations

from ...proto.errors import Corrupted
from .database import Database


def is_relayed(database: Database, name: str) -> bool:
    return bool(_checked(database, database.rows("SELECT name, tag FROM relayed WHERE name = ?", name)))


def relayed_names(database: Database) -> set[str]:
    return _checked(database, database.rows("SELECT name, tag FROM relayed"))


def _checked(database: Database, rows: list[tuple[str, bytes]]) -> set[str]:
    """A mark hides its flow, so nobody without the folder's key may add one."""
    if any(tag != database.vault.tag(b"relayed", str(name).encode()) for name, tag in rows):
        raise Corrupted(f"the list of relayed flows in {database.path} was altered")
    return {name for name, _ in rows}


def held_for_others(database: Database) -> list[str]:
    """The relayed flows that are not empty."""
    sql = """SELECT name FROM relayed CROSS JOIN flows USING (name)
             WHERE EXISTS (SELECT 1 FROM heads WHERE flow = flows.id)
                OR EXISTS (SELECT 1 FROM chunks WHERE flow = flows.id)
             ORDER BY name"""
    return [name for (name,) in database.rows(sql)]


def mark_relayed(database: Database, name: str) -> None:
    """In the caller's transaction, before the flow is made."""
    tag = database.vault.tag(b"relayed", name.encode())
    database.run("INSERT INTO relayed VALUES (?, ?) ON CONFLICT DO NOTHING", name, tag)


def unmark_relayed(database: Database, name: str) -> bool:
    """In the caller's transaction. Returns whether the flow was relayed."""
    return bool(database.run("DELETE FROM relayed WHERE name = ?", name))
