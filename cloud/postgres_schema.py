"""PostgreSQL's tables, worked out from SQLite's, so that the two cannot drift apart."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from ..sync.storage.migrations import Migrations, statements_since

PARTITIONS = 16
_TYPES = {"INTEGER": "int8", "REAL": "float8", "BLOB": "bytea", "TEXT": 'text COLLATE "C"'}


class Column(NamedTuple):
    name: str
    kind: str
    required: bool
    default: str | None


class Table(NamedTuple):
    name: str
    columns: list[Column]
    key: list[str]
    unique: list[list[str]]
    indexes: list[str]
    """Each as the text after `ON table`."""
    numbered: str | None
    """The column that SQLite fills in when an insert leaves it out."""

    @property
    def by_flow(self) -> bool:
        return any(column.name == "flow" and column.kind == "INTEGER" for column in self.columns)


def read_tables(schema: Sequence[str]) -> list[Table]:
    with closing(sqlite3.connect(":memory:")) as model:
        for statement in schema:
            model.execute(statement)
        names = model.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
        return [_read_table(model, name) for (name,) in names.fetchall()]


def _read_table(model: sqlite3.Connection, name: str) -> Table:
    rows = model.execute('SELECT name, type, "notnull", dflt_value, pk FROM pragma_table_info(?)', [name]).fetchall()
    columns = [Column(column, kind, bool(required), default) for column, kind, required, default, _ in rows]
    key = [row[0] for row in sorted(rows, key=lambda row: row[4]) if row[4]]
    origins = dict(model.execute("SELECT name, origin FROM pragma_index_list(?)", [name]).fetchall())
    unique = [
        [column for (column,) in model.execute("SELECT name FROM pragma_index_info(?) ORDER BY seqno", [index])]
        for index, origin in origins.items()
        if origin == "u"
    ]
    indexes = []
    for (sql,) in model.execute("SELECT sql FROM sqlite_master WHERE type = 'index' AND tbl_name = ?", [name]):
        if sql is not None:
            found = re.fullmatch(r"CREATE INDEX \w+\s+ON \w+\s*(\(.*)", sql, re.DOTALL)
            assert found, f"declare a unique index in its table: {sql}"
            # With the flow last, a plan may prefer the primary key, and read the whole flow to find one id.
            indexes.append(re.sub(r"^\((substr\(.*\)), flow\)", r"(flow, \1)", found[1]))
    return Table(name, columns, key, unique, indexes, key[0] if key and "pk" not in origins.values() else None)


def type_names(table: Table) -> list[str]:
    return [_TYPES[column.kind].split()[0] for column in table.columns]


def statements(tables: Sequence[Table]) -> Iterator[str]:
    """What creates the tables in the first schema of the search path."""
    for table in tables:
        yield f"CREATE SEQUENCE {table.name}_numbers"
        parts = [_definition(table, column) for column in table.columns]
        for word, columns in [("PRIMARY KEY", table.key), *(("UNIQUE", columns) for columns in table.unique)]:
            if columns:  # a partitioned table's keys must hold the column that it is partitioned by
                named = ["flow", *columns] if table.by_flow and "flow" not in columns else columns
                parts.append(f"{word} ({', '.join(named)})")
        yield f"CREATE TABLE {table.name} ({', '.join(parts)}){' PARTITION BY HASH (flow)' * table.by_flow}"
        for number in range(PARTITIONS * table.by_flow):
            yield (
                f"CREATE TABLE {table.name}_{number:02} PARTITION OF {table.name} "
                f"FOR VALUES WITH (MODULUS {PARTITIONS}, REMAINDER {number})"
            )
        yield from _indexes_and_statistics(table.name, table.indexes, table.columns)


def migration_statements(migrations: Migrations, version: int) -> Iterator[str]:
    """What brings the tables from `version` to the newest. Each of SQLite's statements is read by what it changes."""
    done = statements_since(migrations[:version], 0)
    before = {table.name: table for table in read_tables(done)}
    for statement in statements_since(migrations, version):
        done.append(statement)
        after = {table.name: table for table in read_tables(done)}
        if after == before:
            yield statement  # it changes rows
        for name in before.keys() - after.keys():
            yield from (f"DROP TABLE {name}", f"DROP SEQUENCE {name}_numbers")
        for name, table in after.items():
            yield from _growth(before[name], table) if name in before else statements([table])
        assert before.keys() <= after.keys() or after.keys() <= before.keys(), f"cannot rename a table: {statement}"
        before = after


def _growth(old: Table, new: Table) -> Iterator[str]:
    kept = len(old.columns)
    assert new.columns[:kept] == old.columns and set(old.indexes) <= set(new.indexes), f"{new.name} may only grow"
    for column in new.columns[kept:]:
        yield f"ALTER TABLE {new.name} ADD {_definition(new, column)}"
    indexes = [index for index in new.indexes if index not in old.indexes]
    yield from _indexes_and_statistics(new.name, indexes, new.columns[kept:])


def _definition(table: Table, column: Column) -> str:
    name, kind, required, default = column
    default = f"nextval('{table.name}_numbers')" if name == table.numbered else default
    return f'"{name}" {_TYPES[kind]}{" NOT NULL" * required}{f" DEFAULT {default}" if default else ""}'


def _indexes_and_statistics(table: str, indexes: Sequence[str], columns: Sequence[Column]) -> Iterator[str]:
    for index in indexes:
        yield f"CREATE INDEX ON {table} {index}"
    for column in columns:
        if column.name in ("body", "data"):  # statistics would keep samples of values that have been erased
            yield f'ALTER TABLE {table} ALTER "{column.name}" SET STATISTICS 0'
