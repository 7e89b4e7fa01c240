"""Which flows' summaries may have changed, so that a comparison need not read them all.

Triggers note the flows' numbers, so no code that writes can forget to. In SQLite they are temporary and see this
connection alone: after another process's commit everything counts as changed. In PostgreSQL they see every writer.
"""

from __future__ import annotations

from ..sync.storage.database import Database

# With a table and its column that holds the flow's number.
_WATCHED = (
    ("heads", "flow", "INSERT"),
    ("heads", "flow", "DELETE"),
    ("heads", "flow", "UPDATE OF id, tip"),
    ("flows", "id", "DELETE"),
    ("flows", "id", "UPDATE OF lacking, deleted"),
)


def _row(event: str) -> str:
    return "OLD" if event == "DELETE" else "NEW"


def postgres_triggers() -> list[str]:
    """Each row has its transaction's id, since transactions do not commit in the order of any counter."""
    statements = [
        "CREATE TABLE IF NOT EXISTS touched (flow int8 PRIMARY KEY, xid int8 NOT NULL)",
        "CREATE INDEX IF NOT EXISTS touched_by_xid ON touched (xid)",
    ]
    for n, (table, column, event) in enumerate(_WATCHED):
        statements += [
            f"""CREATE OR REPLACE FUNCTION touch_{n}() RETURNS trigger LANGUAGE plpgsql
                SET search_path FROM CURRENT AS $$ BEGIN
                INSERT INTO touched VALUES ({_row(event)}.{column}, txid_current())
                ON CONFLICT (flow) DO UPDATE SET xid = excluded.xid WHERE touched.xid != excluded.xid;
                RETURN NULL; END $$""",
            f"DROP TRIGGER IF EXISTS touch_{n} ON {table}",
            f"CREATE TRIGGER touch_{n} AFTER {event} ON {table} FOR EACH ROW EXECUTE FUNCTION touch_{n}()",
        ]
    return statements


class ChangedFlows:
    """For one reader, which holds the database's lock, outside any transaction."""

    def __init__(self, database: Database, is_postgres: bool) -> None:
        self._database, self._is_postgres = database, is_postgres
        self._mark: object = None
        self._resets = 0

    def reset(self) -> None:
        """The database may have come back without its last commits. It finds that out inside any statement."""
        self._mark, self._resets = None, self._resets + 1

    def take(self) -> list[str] | None:
        """Their names, since the last call. None if any may have changed, or one is gone."""
        mark, self._mark = self._mark, None  # so that after a failure nothing is taken as unchanged
        now, names = self._from_postgres(mark) if self._is_postgres else self._from_sqlite(mark)
        self._mark = now
        return None if names is None or None in names else names

    def _from_sqlite(self, mark: object) -> tuple[object, list[str] | None]:
        database = self._database
        if (now := database.foreign_commits()) != mark:  # it may also be a new connection
            database.run("CREATE TEMP TABLE IF NOT EXISTS touched (flow INTEGER PRIMARY KEY)")
            for n, (table, column, event) in enumerate(_WATCHED):
                database.run(
                    f"""CREATE TEMP TRIGGER IF NOT EXISTS touch_{n} AFTER {event} ON main.{table} BEGIN
                        INSERT INTO touched VALUES ({_row(event)}.{column}) ON CONFLICT DO NOTHING; END"""
                )
        if rows := database.rows("SELECT name FROM touched LEFT JOIN flows ON flows.id = flow"):
            database.run("DELETE FROM touched")
        return now, [name for (name,) in rows] if now == mark else None

    def _from_postgres(self, mark: object) -> tuple[object, list[str] | None]:
        """A transaction that this statement cannot see yet has an id from the snapshot's `xmin` on."""
        sql = """SELECT txid_snapshot_xmin(seen), ARRAY(
                     SELECT name FROM touched LEFT JOIN flows ON flows.id = flow
                     WHERE xid >= ?::int8 AND xid < txid_snapshot_xmax(seen))
                 FROM txid_current_snapshot() AS seen"""
        resets = self._resets
        ((now, names),) = self._database.rows(sql, mark)
        return now, names if mark is not None and resets == self._resets else None
